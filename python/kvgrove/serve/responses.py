"""OpenAI's Responses API. Nothing is stored, so each request has the whole conversation."""

import time
from itertools import count
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from kvgrove.images import ImageDetail
from kvgrove.models.tokenizer import Tokenizer
from kvgrove.outputs import Result
from kvgrove.params import Chat
from kvgrove.serve.diagnostics import Cause, Diagnosis
from kvgrove.serve.protocol import (
    MAX_TOOLS,
    BlockFormatter,
    ChatBuilder,
    ContentBlock,
    Count,
    Fields,
    Function,
    Json,
    OutputFormat,
    ProtocolRequest,
    ResponseId,
    effort_variables,
    named_event,
)
from kvgrove.serve.service import APIError, Breakpoint, Prompt

_TTLS_S = {"30m": 1800.0, "12h": 43200.0}
_EVENT_NAMES = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}
_MISS_REASONS: dict[Cause, str] = {
    "model_changed": "model_changed",
    "tools_changed": "tools_changed",
    "system_changed": "input_changed",
    "messages_changed": "input_changed",
}


class _Part(Fields):
    ignored = {"annotations", "logprobs", "parsed"}

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


_Parts = Annotated[list[_Part], Field(fail_fast=True)]


class _Image(Fields):
    type: Literal["input_image"]
    image_url: str = Field(repr=False)
    detail: ImageDetail = "auto"


_Content = Annotated[
    list[Annotated[_Part | _Image, Field(discriminator="type")]], Field(fail_fast=True)
]


class _Item(Fields):
    ignored = {"id", "status", "phase", "parsed_arguments"}


class _Message(_Item):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: str | _Content

    def add_to(self, chat: ChatBuilder) -> None:
        chat.add_content(self.role, _content(self.content))


class _Reasoning(_Item):
    type: Literal["reasoning"]
    content: _Parts = []
    summary: _Parts = []

    def add_to(self, chat: ChatBuilder) -> None:
        chat.add_reasoning("".join(part.text for part in self.content or self.summary))


class _Call(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def add_to(self, chat: ChatBuilder) -> None:
        chat.add_call(self.call_id, self.name, self.arguments)


class _CallOutput(_Item):
    type: Literal["function_call_output"]
    call_id: str
    name: str | None = None
    output: str | _Content

    def add_to(self, chat: ChatBuilder) -> None:
        chat.add_result(self.call_id, _content(self.output))


_Input = Annotated[
    _Message | _Reasoning | _Call | _CallOutput,
    Field(discriminator="type"),
    BeforeValidator(lambda item: {"type": "message"} | item if isinstance(item, dict) else item),
]


class _Tool(Function):
    neutral = {"defer_loading": [False]}

    type: Literal["function"]


class _TextOptions(Fields):
    neutral = {"verbosity": ["medium"]}

    format: OutputFormat = OutputFormat(type="text")


class _ReasoningOptions(Fields):
    ignored = {"summary", "generate_summary"}  # The response has all the reasoning instead.

    effort: str | None = None


class _CacheOptions(Fields):
    neutral = {"mode": ["implicit"], "prewarm": [False]}

    comparison_response_id: ResponseId | None = None
    ttl: Literal["30m", "12h"] | None = None


class ResponsesRequest(ProtocolRequest):
    id_prefix = "resp_"
    neutral = {
        "background": [False],
        "include": [[], ["reasoning.encrypted_content"]],
        "stream_options": [{}, {"include_obfuscation": False}],
        "top_logprobs": [0],
        "truncation": ["disabled"],
    }

    input: str | Annotated[list[_Input], Field(fail_fast=True)]
    instructions: str | None = None
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning: _ReasoningOptions = _ReasoningOptions()
    chat_template_kwargs: Json = {}
    text: _TextOptions = _TextOptions()
    max_output_tokens: Count | None = None
    prompt_cache_options: _CacheOptions = _CacheOptions()

    @classmethod
    def refusal(cls, name: str) -> APIError:
        if name not in ("previous_response_id", "conversation"):
            return super().refusal(name)
        text = f"{name!r} is not supported: nothing is stored, so send the whole input each time"
        return APIError(400, text, name, "unsupported_parameter")

    def prompts(self) -> list[Prompt]:
        builder, choice, effort = ChatBuilder(), self.tool_choice, self.reasoning.effort
        if self.instructions:
            builder.add_content("system", [self.instructions])
        if isinstance(self.input, str):
            builder.add_content("user", [self.input])
        else:
            for item in self.input:
                item.add_to(builder)
        chat = Chat(
            builder.messages(),
            tools=[tool.for_template() for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else {"name": choice.name},
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=effort_variables(effort) | self.chat_template_kwargs,
        )
        return [chat]

    def sampling_options(self) -> Json:
        limit = {"max_tokens": self.max_output_tokens} if self.max_output_tokens else {}
        return super().sampling_options() | self.text.format.sampling_options("text.format") | limit

    def breakpoints(self) -> list[Breakpoint]:
        ttl = self.prompt_cache_options.ttl
        return [Breakpoint(None, _TTLS_S[ttl])] if ttl else []

    def comparison_id(self) -> str | None:
        return self.prompt_cache_options.comparison_response_id

    def formatter(self, response_id: str, tokenizer: Tokenizer | None) -> "_Formatter":
        return _Formatter(self, response_id)

    @classmethod
    def error_events(cls, error: APIError, events_sent: int) -> bytes:
        # The openai client's event type has these fields at the top, but the client raises only if
        # they are under "error". So they are sent in both places.
        body = cls.error_body(error)
        top = {name: body["error"][name] for name in ("code", "message", "param")}
        return named_event({"type": "error", "sequence_number": events_sent} | top | body)


class _Formatter(BlockFormatter):
    def __init__(self, request: ResponsesRequest, response_id: str) -> None:
        super().__init__(request.stream)
        self._sequence_numbers = count()
        echoed = {"tools", "tool_choice", "text", "instructions", "max_output_tokens"}
        self._head = {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": request.model,
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": request.parallel_tool_calls,
            "text": {"format": {"type": "text"}},
            "store": False,
            "error": None,
            "incomplete_details": None,
        } | request.model_dump(include=echoed, exclude_unset=True, by_alias=True)

    def encode(self, events: list[Json]) -> bytes:
        numbers = self._sequence_numbers
        return super().encode([event | {"sequence_number": next(numbers)} for event in events])

    def body(self, result: Result) -> Json:
        prefill, reason = self.prefill, result.outputs[0].finish_reason
        usage = {
            "input_tokens": result.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": prefill.cached_tokens,
                "cache_write_tokens": prefill.written_tokens,
            },
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": result.prompt_tokens + self.output_tokens,
        }
        output = [_item(block, "completed") for block in self.blocks]
        body = self._head | {"status": "completed", "output": output, "usage": usage}
        if reason != "stop":
            details = {"reason": "max_output_tokens" if reason else None}
            body |= {"status": "incomplete", "incomplete_details": details}
            if output and self.blocks[-1].kind != "call":
                output[-1]["status"] = "incomplete"
        if prefill.diagnosis is not None:
            body["prompt_cache_diagnostics"] = _diagnostics(prefill.diagnosis)
        return body

    def first_events(self) -> list[Json]:
        response = self._head | {"status": "in_progress", "output": []}
        names = "response.created", "response.in_progress"
        return [{"type": name, "response": response} for name in names]

    def opening_events(self, block: ContentBlock) -> list[Json]:
        item = _item(block, "in_progress")
        events = [{"type": "response.output_item.added", "output_index": block.index, "item": item}]
        if block.kind != "call":
            item["content"] = []
            events.append(_event("response.content_part.added", block, part=_part(block)))
        return events

    def delta_event(self, block: ContentBlock, text: str) -> Json:
        return _text_event("delta", block, delta=text)

    def closing_events(self, block: ContentBlock) -> list[Json]:
        if block.kind == "call":
            events = [_text_event("done", block, name=block.name, arguments=block.text)]
        else:
            events = [_text_event("done", block, text=block.text)]
            events.append(_event("response.content_part.done", block, part=_part(block)))
        item = _item(block, "incomplete" if self.is_incomplete else "completed")
        done = {"type": "response.output_item.done", "output_index": block.index, "item": item}
        return [*events, done]

    def last_events(self, result: Result) -> list[Json]:
        response = self.body(result)
        return [{"type": f"response.{response['status']}", "response": response}]


def _content(content: str | list[_Part | _Image]) -> list[str | Json]:
    if isinstance(content, str):
        return [content]
    return [
        part.text if isinstance(part, _Part) else {"type": "image", "url": part.image_url}
        for part in content
    ]


def _item(block: ContentBlock, status: str) -> Json:
    item = {"id": _item_id(block), "status": status}
    if block.kind == "call":
        call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
        return item | {"type": "function_call"} | call
    if block.kind == "reasoning":
        return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
    return item | {"type": "message", "role": "assistant", "content": [_part(block)]}


def _item_id(block: ContentBlock) -> str:
    return {"reasoning": "rs_", "text": "msg_", "call": "fc_"}[block.kind] + block.id


def _part(block: ContentBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}


def _event(kind: str, block: ContentBlock, **fields: object) -> Json:
    event = {"type": kind, "item_id": _item_id(block), "output_index": block.index} | fields
    return event if block.kind == "call" else event | {"content_index": 0}


def _text_event(stage: str, block: ContentBlock, **fields: object) -> Json:
    event = _event(f"{_EVENT_NAMES[block.kind]}.{stage}", block, **fields)
    return event | {"logprobs": []} if block.kind == "text" else event


def _diagnostics(diagnosis: Diagnosis) -> Json:
    """The protocol has no type for an eviction, so that is `unavailable` with a reason."""
    if diagnosis.cause is None:
        return {"type": "cache_hit"}
    if diagnosis.cause == "not_found":
        return {"type": "comparison_response_not_found"}
    return {
        "type": "cache_miss" if diagnosis.cause in _MISS_REASONS else "unavailable",
        "reason": _MISS_REASONS.get(diagnosis.cause, diagnosis.cause),
        "cache_missed_tokens": diagnosis.missed_tokens,
        "comparison_reusable_tokens": diagnosis.reusable_tokens,
        "matched_tokens": diagnosis.matched_tokens,
    }
