"""Tool loops and output formats, with the real clients and a real agent framework."""

import copy
import json
import random
from contextlib import suppress

import anthropic
import openai
import pydantic
import pydantic_ai
import pytest
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.chat.support import Scripted, hermes_call
from tests.serve.support import serving

SYSTEM, QUESTION = "Use the tools.", "Where is it dry?"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's weather.", "parameters": CITY}
CHAT_TOOLS = [{"type": "function", "function": WEATHER}]
RESPONSES_TOOLS = [{"type": "function", **WEATHER}]
MESSAGES_TOOLS = [{"name": "weather", "description": "Today's weather.", "input_schema": CITY}]
USER = [{"role": "user", "content": QUESTION}]

ANSWERS = [
    "<think>\nFirst the north.\n</think>\n\n" + hermes_call("weather", city="Tromsø"),
    f"Two more.\n{hermes_call('weather', city='Oslo')}\n{hermes_call('weather', city='Rome')}",
    "<think>\nThat settles it.\n</think>\n\nIt is dry in Rome.",
]
TURNS = [
    ("First the north.", "", ["Tromsø"]),
    ("", "Two more.", ["Oslo", "Rome"]),
    ("That settles it.", "It is dry in Rome.", []),
]


class Place(pydantic.BaseModel):
    city: str


def weather(city: str) -> str:
    """Today's weather."""
    return f"Rain in {city}" if city != "Rome" else "Sun"


@pytest.fixture
def model():
    return Scripted()


@pytest.fixture
async def clients(model):
    async with serving(model.engine(), is_strict=True) as clients:
        yield clients


def assert_each_turn_hits_the_last(usages):
    """Each usage has the prompt, the hit and the answer. The answer's EOS was never computed."""
    assert [hit for _, hit, _ in usages] == [
        0,
        *((prompt + answer - 1) // 16 * 16 for prompt, _, answer in usages[:-1]),
    ]


def last_prompt_tokens(model):
    """What transformers makes of the conversation before the last answer."""
    messages = [{"role": "system", "content": SYSTEM}, *USER]
    for reasoning, text, cities in TURNS[:-1]:
        calls = [{"function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
        answer = {"content": text, "reasoning_content": reasoning, "tool_calls": calls}
        messages += [{"role": "assistant", **answer}]
        messages += [{"role": "tool", "content": weather(city)} for city in cities]
    return model.tokenizer.apply_chat_template(
        messages, tools=CHAT_TOOLS, add_generation_prompt=True, return_dict=False
    )


@pytest.mark.parametrize("strict", [False, True])
async def test_each_protocol_enforces_a_strict_tool(model, clients, strict):
    model.say(*[hermes_call("weather", city=7)] * 3)
    request, tool = {"model": "tiny", "temperature": 0}, {"strict": strict}
    completion = await clients.openai.chat.completions.create(
        messages=USER, tools=[{"type": "function", "function": WEATHER | tool}], **request
    )
    response = await clients.openai.responses.create(
        input=USER, tools=[RESPONSES_TOOLS[0] | tool], **request
    )
    message = await clients.anthropic.messages.create(
        messages=USER, tools=[MESSAGES_TOOLS[0] | tool], model="tiny", max_tokens=200
    )
    calls = [
        json.loads(completion.choices[0].message.tool_calls[0].function.arguments),
        json.loads(response.output[0].arguments),
        message.content[0].input,
    ]
    assert [type(call["city"]) for call in calls] == [str if strict else int] * 3


async def chat_loop(clients, stream):
    messages = [{"role": "system", "content": SYSTEM}, *USER]
    while True:
        request = {"model": "tiny", "messages": messages, "tools": CHAT_TOOLS}
        if stream:
            request["stream_options"] = {"include_usage": True}
            async with clients.openai.chat.completions.stream(**request) as events:
                response = await events.get_final_completion()
        else:
            response = await clients.openai.chat.completions.create(**request)
        answer, usage = response.choices[0].message, response.usage
        calls = {call.id: json.loads(call.function.arguments) for call in answer.tool_calls or ()}
        assert response.choices[0].finish_reason == ("tool_calls" if calls else "stop")
        cities = [arguments["city"] for arguments in calls.values()]
        yield (
            (getattr(answer, "reasoning", ""), answer.content or "", cities),
            (
                usage.prompt_tokens,
                usage.prompt_tokens_details.cached_tokens,
                usage.completion_tokens,
            ),
        )
        if not calls:
            return
        messages.append(answer.model_dump())
        for call_id, arguments in calls.items():
            messages += [{"role": "tool", "tool_call_id": call_id, "content": weather(**arguments)}]


async def responses_loop(clients, stream):
    items = list(USER)
    while True:
        request = {"model": "tiny", "instructions": SYSTEM, "tools": RESPONSES_TOOLS}
        if stream:
            async with clients.openai.responses.stream(input=items, **request) as events:
                response = await events.get_final_response()
        else:
            response = await clients.openai.responses.create(input=items, **request)
        output, usage = response.output, response.usage
        calls = {c.call_id: json.loads(c.arguments) for c in output if c.type == "function_call"}
        reasoning = "".join(item.content[0].text for item in output if item.type == "reasoning")
        details = usage.input_tokens_details
        assert details.cached_tokens + details.cache_write_tokens == usage.input_tokens // 16 * 16
        assert usage.output_tokens_details.reasoning_tokens >= len(reasoning)
        assert response.status == "completed"
        yield (
            (reasoning, response.output_text, [arguments["city"] for arguments in calls.values()]),
            (usage.input_tokens, details.cached_tokens, usage.output_tokens),
        )
        if not calls:
            return
        items += output
        for call_id, arguments in calls.items():
            result = {"call_id": call_id, "output": weather(**arguments)}
            items.append({"type": "function_call_output", **result})


async def messages_loop(clients, stream):
    messages = list(USER)
    while True:
        request = {"model": "tiny", "system": SYSTEM, "messages": messages, "tools": MESSAGES_TOOLS}
        if stream:
            async with clients.anthropic.messages.stream(max_tokens=500, **request) as events:
                answer = await events.get_final_message()
        else:
            answer = await clients.anthropic.messages.create(max_tokens=500, **request)
        blocks, usage = answer.content, answer.usage
        calls = {block.id: block.input for block in blocks if block.type == "tool_use"}
        assert answer.stop_reason == ("tool_use" if calls else "end_turn")
        counted = (await clients.anthropic.messages.count_tokens(**request)).input_tokens
        assert counted == usage.input_tokens + usage.cache_read_input_tokens
        reasoning = "".join(block.thinking for block in blocks if block.type == "thinking")
        text = "".join(block.text for block in blocks if block.type == "text")
        yield (
            (reasoning, text, [arguments["city"] for arguments in calls.values()]),
            (counted, usage.cache_read_input_tokens, usage.output_tokens),
        )
        if not calls:
            return
        results = [
            {"type": "tool_result", "tool_use_id": call_id, "content": weather(**arguments)}
            for call_id, arguments in calls.items()
        ]
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("loop", [chat_loop, responses_loop, messages_loop])
async def test_each_turn_hits_the_previous_prompt_and_answer(model, loop, stream):
    model.say(*ANSWERS)
    async with serving(engine := model.engine(), is_strict=True) as clients:
        turns, usages = zip(*[turn async for turn in loop(clients, stream)], strict=True)
        expected = last_prompt_tokens(model)
        assert usages[-1][0] == len(expected)
        assert engine.cache.match(expected).tokens >= len(expected) // 16 * 16 - 1
    assert list(turns) == TURNS
    assert_each_turn_hits_the_last(usages)


async def test_an_answer_hits_only_as_far_as_the_template_reproduces_it(model, clients):
    respaced = hermes_call("weather", city="Oslo").replace('"city": ', '"city":')
    model.say(respaced, "Rain.")
    (_, (prompt, _, _)), (_, (_, hit, _)) = [turn async for turn in chat_loop(clients, False)]
    assert hit == (prompt + len(model.encode(respaced.partition('"Oslo')[0]))) // 16 * 16


async def test_anthropics_tool_runner_falls_back_from_threads(model, clients):
    @anthropic.beta_async_tool(name="weather")
    async def tool(city: str) -> str:
        """Today's weather."""
        return weather(city)

    model.say(*ANSWERS)
    runner = clients.anthropic.beta.messages.tool_runner(
        model="tiny", max_tokens=500, tools=[tool], messages=USER
    )
    answers = [answer async for answer in runner]
    assert answers[-1].content[-1].text == "It is dry in Rome."
    usages = []
    for usage in (answer.usage for answer in answers):
        hit = usage.cache_read_input_tokens
        prompt = usage.input_tokens + hit + usage.cache_creation_input_tokens
        usages.append((prompt, hit, usage.output_tokens))
    assert_each_turn_hits_the_last(usages)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel])
async def test_an_agent_framework_gets_typed_output_after_its_tools(model, clients, kind, stream):
    async def read_events(context, events):
        async for _ in events:
            pass

    calls = [hermes_call("weather", city=city) for city in ("Oslo", "Rome")]
    thought = "<think>\nFirst the north.\n</think>\n\n"
    model.say(thought + calls[0], calls[1], hermes_call("final_result", city="Rome"))
    llm = kind("tiny", provider=OpenAIProvider(openai_client=clients.openai))
    agent = pydantic_ai.Agent(llm, instructions=SYSTEM, tools=[weather], output_type=Place)
    result = await agent.run(QUESTION, event_stream_handler=read_events if stream else None)
    assert result.output == Place(city="Rome")
    usages = [turn.usage for turn in result.all_messages() if turn.kind == "response"]
    assert len(usages) == 3
    assert_each_turn_hits_the_last(
        [(usage.input_tokens, usage.cache_read_tokens, usage.output_tokens) for usage in usages]
    )


async def test_the_events_come_in_each_protocols_order(model, clients):
    def without_repeats(names):
        return [name for name, last in zip(names, ["", *names], strict=False) if name != last]

    model.say(*["<think>\nHm.\n</think>\n\nSee.\n" + hermes_call("weather", city="Oslo")] * 2)
    request = {"model": "tiny", "stream": True}
    stream = await clients.openai.responses.create(input=USER, tools=RESPONSES_TOOLS, **request)
    events = [event async for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    expected = ["created", "in_progress"]
    for kind in "reasoning_text", "output_text", "function_call_arguments":
        inner = [f"{kind}.delta", f"{kind}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if "text" in kind else inner
        expected += ["output_item.added", *inner, "output_item.done"]
    names = [event.type.removeprefix("response.") for event in events]
    assert without_repeats(names) == [*expected, "completed"]
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output

    stream = await clients.anthropic.messages.create(
        messages=USER, tools=MESSAGES_TOOLS, max_tokens=500, **request
    )
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    names = without_repeats([event.type async for event in stream])
    assert names == ["message_start", *block * 3, "message_delta", "message_stop"]


async def test_an_output_format_is_enforced_in_each_protocol(model, clients):
    model.say(*['{"city": "Rome", "extra": 1}'] * 3)
    chat = await clients.openai.chat.completions.parse(
        model="tiny", messages=USER, response_format=Place
    )
    response = await clients.openai.responses.parse(model="tiny", input=USER, text_format=Place)
    message = await clients.anthropic.messages.parse(
        model="tiny", messages=USER, max_tokens=99, output_format=Place
    )
    assert response.text.format.schema_["required"] == ["city"]  # LangChain parses by this.
    texts = chat.choices[0].message.content, response.output_text, message.content[0].text
    assert [json.loads(text) for text in texts] == [{"city": "Rome"}] * 3


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        ({"choice": ["dry"]}, "dry"),
        ({"regex": "w{3}"}, "www"),
        ({"grammar": 'start: "a" "b"'}, "ab"),
        ({"json": {"const": 7}}, "7"),
        ({"json": '{"const": 7}'}, "7"),
    ],
)
async def test_structured_outputs_for_samples_and_beams(clients, constraint, expected):
    for beams in False, True:
        fields = {"structured_outputs": constraint, "use_beam_search": beams}
        answer = await clients.openai.completions.create(
            model="tiny", prompt="a", extra_body=fields
        )
        assert answer.choices[0].text == expected


async def test_a_named_tool_is_called_once_whatever_the_model_prefers(model, clients):
    calls = "\n".join(hermes_call("weather", city=city) for city in ("Oslo", "Rome"))
    model.say(calls, calls, calls, "No call.", "No call.", "No call.")
    quick = {"chat_template_kwargs": {"enable_thinking": False}, "temperature": 0}
    for city in "Oslo", None:
        one = {"model": "tiny", "parallel_tool_calls": False, "extra_body": quick}
        named = {"type": "function", "function": {"name": "weather"}}
        chat = await clients.openai.chat.completions.create(
            messages=USER, tools=CHAT_TOOLS, tool_choice=named, **one
        )
        named = {"type": "function", "name": "weather"}
        response = await clients.openai.responses.create(
            input=USER, tools=RESPONSES_TOOLS, tool_choice=named, **one
        )
        named = {"type": "tool", "name": "weather", "disable_parallel_tool_use": True}
        message = await clients.anthropic.messages.create(
            model="tiny",
            max_tokens=500,
            messages=USER,
            tools=MESSAGES_TOOLS,
            tool_choice=named,
            extra_body=quick,
        )
        (call,), (item,), (block,) = (
            chat.choices[0].message.tool_calls,
            response.output,
            message.content,
        )
        for arguments in (
            json.loads(call.function.arguments),
            json.loads(item.arguments),
            block.input,
        ):
            assert Place(**arguments).city == (city or arguments["city"])


async def test_template_variables_and_continuing_the_last_message(model, clients):
    async def count(messages, **options):
        answer = await clients.anthropic.messages.count_tokens(
            model="tiny", messages=messages, **options
        )
        return answer.input_tokens

    def expected(messages, **options):
        return len(model.tokenizer.apply_chat_template(messages, return_dict=False, **options))

    begun = [*USER, {"role": "assistant", "content": "It is dry in"}]
    quick = expected(USER, add_generation_prompt=True, enable_thinking=False)
    assert await count(USER, thinking={"type": "disabled"}) == quick
    assert await count(begun) == expected(begun, continue_final_message=True)
    empty = [*USER, {"role": "assistant", "content": []}, *USER]
    turns = [*USER, {"role": "assistant", "content": ""}, *USER]
    assert await count(empty) == expected(turns, add_generation_prompt=True)
    for messages, fields, tokens in (
        (USER, {"chat_template_kwargs": {"enable_thinking": False}}, quick),
        (
            begun,
            {"continue_final_message": True, "add_generation_prompt": False},
            await count(begun),
        ),
    ):
        model.say(" Rome.")
        answer = await clients.openai.chat.completions.create(
            model="tiny", messages=messages, extra_body=fields
        )
        assert answer.usage.prompt_tokens == tokens
    assert answer.choices[0].message.content == " Rome."


async def test_each_protocol_says_why_an_answer_ended(model, clients):
    model.say(*["One, two, three."] * 4)
    for options, expected in (
        ({"max_tokens": 99, "stop_sequences": ["x", "o, "]}, ("One, tw", "stop_sequence", "o, ")),
        ({"max_tokens": 3}, ("One", "max_tokens", None)),
        ({"max_tokens": 0}, ("", "max_tokens", None)),
    ):
        answer = await clients.anthropic.messages.create(model="tiny", messages=USER, **options)
        text = "".join(block.text for block in answer.content)
        assert (text, answer.stop_reason, answer.stop_sequence) == expected
    stream = await clients.openai.responses.create(
        model="tiny", input=QUESTION, max_output_tokens=3, stream=True
    )
    *_, done, last = [event async for event in stream]
    assert (last.type, done.item.status) == ("response.incomplete", "incomplete")
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert last.response.output == [done.item]


@pytest.mark.parametrize(
    ("said", "stop", "expected"),
    [
        ("Hello", "end", ("end_turn", None)),  # It is part of the EOS's name.
        ("Hello", "o<", ("end_turn", None)),
        (hermes_call("weather", city="Oslo"), "|", ("tool_use", None)),
        (hermes_call("weather", city="Oslo"), "<|im_end|>", ("tool_use", None)),
        ("Hello<|im_start|>user", "o<|im_start|>", ("stop_sequence", "o<|im_start|>")),
    ],
)
async def test_only_a_stop_sequence_that_was_met_is_reported(model, clients, said, stop, expected):
    model.say(said)
    answer = await clients.anthropic.messages.create(
        model="tiny",
        max_tokens=99,
        messages=USER,
        tools=MESSAGES_TOOLS,
        stop_sequences=["im_", stop],
    )
    assert (answer.stop_reason, answer.stop_sequence) == expected


@pytest.mark.parametrize(("effort", "thinks"), [("none", False), ("low", True)])
async def test_an_effort_of_none_turns_reasoning_off(model, clients, effort, thinks):
    prompt = model.tokenizer.apply_chat_template(
        USER, add_generation_prompt=True, enable_thinking=thinks, return_dict=False
    )
    chat = await clients.openai.chat.completions.create(
        model="tiny", messages=USER, max_tokens=1, reasoning_effort=effort
    )
    response = await clients.openai.responses.create(
        model="tiny", input=USER, max_output_tokens=1, reasoning={"effort": effort}
    )
    assert chat.usage.prompt_tokens == response.usage.input_tokens == len(prompt)


async def test_what_we_lack_is_refused_by_name_in_each_protocols_shape(clients):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    orphan = {"type": "tool_result", "tool_use_id": "lost", "content": "a"}
    begun = [*USER, {"role": "assistant", "content": '{"city":'}]
    output_format = {"type": "json_schema", "schema": CITY}
    for fields, named in (
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "budget_tokens"),
        ({"tools": [{"type": "web_search_20250305", "name": "web", "max_uses": 1}]}, "tools[0]"),
        ({"messages": [{"role": "user", "content": [image]}]}, "cannot read image 0"),
        ({"messages": [{"role": "user", "content": [orphan]}]}, "lost"),
        ({"container": "a"}, "container"),
        ({"messages": begun, "output_config": {"format": output_format}}, "output format"),
        ({"tool_choice": {"type": "any", "name": "weather"}, "tools": MESSAGES_TOOLS}, "'tool'"),
        ({"cache_control": {"type": "ephemeral", "ttl": "2h"}}, "ttl"),
        ({"tool_choice": {"type": "tool", "name": "b"}, "tools": MESSAGES_TOOLS}, "'b'"),
    ):
        request = {"model": "tiny", "messages": USER, "max_tokens": 1} | fields
        with pytest.raises(anthropic.BadRequestError) as caught:
            await clients.anthropic.messages.create(**request)
        error = anthropic.types.ErrorResponse.model_validate(caught.value.body).error
        assert error.type == "invalid_request_error"
        assert named in error.message
    for fields, named in (
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\]"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"truncation": "auto"}, "truncation"),
        ({"text": {"verbosity": "low"}}, "verbosity"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "not"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format has a schema"),
    ):
        with pytest.raises(openai.BadRequestError, match=named):
            await clients.openai.responses.create(**{"model": "tiny", "input": "a"} | fields)
    with pytest.raises(openai.BadRequestError, match="at most 8192") as refusal:
        await clients.openai.responses.create(model="tiny", input=USER * 8193)
    assert refusal.value.param == "input"


def places(value):
    """Yield each container inside a body, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


async def test_no_damaged_conversation_gives_a_500(clients):
    mark = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    text, call = {"type": "text", "text": "a"}, {"name": "weather", "arguments": "{}"}
    output_format = {"type": "json_schema", "schema": CITY}
    chat = {"max_tokens": 1, "tools": CHAT_TOOLS, "tool_choice": CHAT_TOOLS[0]}
    chat["response_format"] = {"type": "json_schema", "json_schema": {"schema": CITY}}
    chat["messages"] = [
        {"role": "assistant", "reasoning": "a", "tool_calls": [{"id": "1", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": [text]},
    ]
    responses = {
        "max_output_tokens": 1,
        "tools": RESPONSES_TOOLS,
        "text": {"format": output_format},
    }
    responses["prompt_cache_options"] = {"comparison_response_id": "a", "ttl": "30m"}
    responses["input"] = [
        {"role": "user", "content": [text | {"type": "input_text"}]},
        {"type": "reasoning", "content": [text | {"type": "reasoning_text"}]},
        {"type": "function_call", "call_id": "1", **call},
        {"type": "function_call_output", "call_id": "1", "output": "a"},
    ]
    messages = {"max_tokens": 1, "system": [text], "tools": [MESSAGES_TOOLS[0] | mark]}
    messages |= {"tool_choice": {"type": "any"}, "output_config": {"format": output_format}}
    use = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text], "is_error": True}
    messages["messages"] = [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, use]},
        {"role": "user", "content": [result | {"cache_control": {"type": "ephemeral"}}, text]},
    ]
    odd = [
        None,
        True,
        -1,
        1.5,
        "",
        "a",
        "assistant",
        "<|im_end|>",
        [],
        [[]],
        [{}],
        {},
        {"type": []},
    ]
    rng = random.Random(0)
    for path, usual in (
        ("/chat/completions", chat),
        ("/responses", responses),
        ("/messages", messages),
    ):
        usual = json.loads(json.dumps(usual | {"model": "tiny"}))
        await clients.openai.post(path, body=usual, cast_to=object)
        for index, _ in enumerate(places(usual)):
            container, key = list(places(body := copy.deepcopy(usual)))[index]
            if not str(key).startswith("max_"):
                container[key] = rng.choice(odd)
            with suppress(openai.BadRequestError, openai.NotFoundError):
                await clients.openai.post(path, body=body, cast_to=object)
