"""Conversations on hybrid models hit about as much as on a model with full attention alone."""

from dataclasses import replace

import pytest
import torch

import kvgrove as kg
from kvgrove.replay.callers import AGENT
from kvgrove.replay.closed_loop import Run, simulate
from kvgrove.replay.simulated_engine import StepCost
from tests.chat.support import TAGS, chat_tokenizer
from tests.layers.support import FULL, STATE, Mixed, new_cache, window
from tests.support import greedy, random_tokens
from tests.tiny import stock_greedy, tiny_model

BLOCK = 16
HYBRIDS = {
    "state": [FULL, STATE],
    "window": [FULL, window(24)],
    "both": [FULL, window(24), STATE],
}

_IS_KEPT = "'user' not in messages[loop.index:] | map(attribute='role')"
_QWEN = (
    "<|im_start|>system\nThink in <think> and </think>.<|im_end|>\n"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and " + _IS_KEPT + " %}<think>\n{{ m.reasoning_content }}\n"
    "</think>\n\n{% endif %}{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)
_GPT_OSS = (
    "{% for m in messages %}{% if m.reasoning_content and " + _IS_KEPT + " %}<|start|>assistant"
    "<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|>{% endif %}<|start|>{{ m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
TOKENIZERS = {
    "qwen": lambda: chat_tokenizer(_QWEN, ("<|im_end|>", "<|im_start|>"), TAGS),
    "gpt-oss": lambda: chat_tokenizer(
        _GPT_OSS, ("<|end|>", "<|start|>", "<|channel|>", "<|message|>"), ()
    ),
}


def agent_chats(name, roles):
    """Return a conversation's chats, which end with a message of a user (u) or of a tool (t)."""
    messages, chats = [], []
    for turn, role in enumerate(roles):
        text = f"{name} {turn}: " + "read this. " * (4 + turn % 3)
        messages.append({"role": "user" if role == "u" else "tool", "content": text})
        chats.append(kg.Chat(list(messages)))
        thought = f"Step {turn} needs some thought."
        messages.append({"role": "assistant", "reasoning_content": thought, "content": "Go on."})
    return chats


def assert_close(hits, full_hits):
    assert [
        full for hit, full in zip(hits, full_hits, strict=True) if full - hit >= 2 * BLOCK
    ] == []


@pytest.mark.parametrize("first_turn", [0, 3], ids=["from the start", "joined late"])
@pytest.mark.parametrize(
    ("family", "template", "form"),
    [
        ("qwen3_5_text", "qwen", "chat"),
        ("lfm3", "qwen", "text"),
        ("gpt_oss", "gpt-oss", "token ids"),
    ],
)
async def test_a_turn_resumes_before_the_reasoning_that_its_template_drops(
    family, template, form, first_turn
):
    tokenizer = TOKENIZERS[template]()
    chats = agent_chats("Ann", "uuttttutu")[first_turn:]

    async def hits(family):
        stock, found = tiny_model(family, vocab_size=len(tokenizer)), []
        sizes = kg.CacheConfig(max_tokens=1280, state_slots=7)
        async with kg.Engine.from_pretrained(stock, tokenizer=tokenizer, cache=sizes) as engine:
            for chat in chats:
                tokens = await engine.tokenize(chat)
                prompt = {"chat": chat, "text": tokenizer.decode(tokens), "token ids": tokens}[form]
                result = await engine.generate(prompt, greedy(2))
                if chat.messages[-1]["role"] == "user":
                    assert result.outputs[0].token_ids == stock_greedy(stock, tokens, 2)
                found.append(result.cached_tokens)
        return found

    full_hits = await hits("qwen3")
    assert min(full_hits[1:]) > 3 * BLOCK
    assert_close(await hits(family), full_hits)


async def _answer(engine, model, prompt, ending):
    """Return a turn's hit, and the part of its answer that the next prompt has."""
    expected = model.expected(prompt, 90)
    length = next(at for at in range(60, 90) if expected[at] not in expected[:at]) + 1
    stop = {"stop_token_ids": [expected[length - 1]]} if ending == "eos" else {}
    decoding = kg.Sampling(max_tokens=length if ending == "length" else 90, temperature=0, **stop)
    if ending == "stop string":
        text = engine.tokenizer.decode(expected[length - 4 : length])
        decoding, length = replace(decoding, stop=[text]), length - 4
    answer, hit = [], engine.cache.match(prompt).tokens
    async with engine.stream(prompt, decoding) as stream:
        async for delta in stream:
            answer += delta.token_ids
            if ending == "cancellation" and len(answer) >= length:
                break
    assert answer[:length] == expected[:length]
    return hit, answer[:length]


@pytest.mark.parametrize("mode", ["plain", "overlap", "drafts"])
@pytest.mark.parametrize("ending", ["eos", "length", "stop string", "cancellation"])
async def test_a_turn_resumes_at_the_last_answers_end_however_that_ended(ending, mode):
    tokenizer = chat_tokenizer()
    model, guesser = Mixed(HYBRIDS["both"]), Mixed(HYBRIDS["both"])
    guesser.table[::8] = guesser.table[::8].roll(1, 1)
    sizes = kg.CacheConfig(max_tokens=1024, state_slots=8)
    async with kg.Engine(
        model,
        tokenizer=tokenizer,
        cache=sizes,
        scheduler=kg.SchedulerConfig(overlap=mode == "overlap"),
        speculative=kg.ModelDraft(guesser, cache=sizes) if mode == "drafts" else None,
    ) as engine:
        history = []
        for turn in range(4):
            prompt = history + random_tokens(37, turn, 50)
            hit, answer = await _answer(engine, model, prompt, ending)
            assert hit > len(history) - 2 * BLOCK
            history = prompt + answer


async def _turn(engine, history, added, rewrites=False):
    """Add a turn to a history, and return how many tokens of that history missed."""
    known = len(history)
    history += added
    result = await engine.generate(history, greedy(5))
    if rewrites:
        history[-3:] = [50, 51, 52]
    else:
        history += result.outputs[0].token_ids
    return known - result.cached_tokens


@pytest.mark.parametrize("rewrites", [False, True])
@pytest.mark.parametrize("layers", HYBRIDS.values(), ids=HYBRIDS)
async def test_a_busy_conversation_leaves_the_others_their_checkpoints(layers, rewrites):
    # The pool has room for every history, but not for the windows of every turn.
    sizes = kg.CacheConfig(max_tokens=1500 if window(24) in layers else 4096, state_slots=18)
    async with kg.Engine(Mixed(layers), cache=sizes) as engine:
        *paused, busy = histories = [[] for _ in range(3)]
        for seed, history in enumerate(histories):
            await _turn(engine, history, random_tokens(100, seed, 50), rewrites)
        for seed in range(3, 28):
            assert await _turn(engine, busy, random_tokens(57, seed, 50), rewrites) < 2 * BLOCK
        for history in paused:
            assert await _turn(engine, history, [1, 2, 3]) < 2 * BLOCK


@pytest.mark.parametrize("layers", HYBRIDS.values(), ids=HYBRIDS)
async def test_a_system_prompt_outlasts_the_turns_of_the_conversations_that_share_it(layers):
    system = random_tokens(200, 0, 50)
    sizes = kg.CacheConfig(max_tokens=1100 if window(24) in layers else 4096, state_slots=16)
    async with kg.Engine(Mixed(layers), cache=sizes) as engine:
        histories = [list(system), list(system)]
        for seed in range(1, 25):
            missed = await _turn(engine, histories[seed % 2], random_tokens(50, seed, 50))
            assert missed < 2 * BLOCK or seed <= 2
        assert await _turn(engine, list(system), random_tokens(50, 99, 50)) < BLOCK


@pytest.mark.parametrize("layers", HYBRIDS.values(), ids=HYBRIDS)
def test_a_long_prompt_whose_last_part_changes_hits_most_of_the_rest(layers):
    cache, tokens = (
        new_cache(layers, 4800 if window(24) in layers else 8192, BLOCK),
        random_tokens(4800, 0),
    )
    for prompt in tokens, random_tokens(2400, 1):
        with cache.open(prompt) as seq:
            while (start := seq.num_computed) < len(seq):
                end = min(seq.next_snapshot or len(seq), start + 500)
                with cache.prepare([seq], [end - start]) as step:
                    step.commit()
    assert 4400 < cache.match(tokens[:4600] + [300] * 200).tokens <= 4600


async def test_a_short_turn_takes_no_more_steps_than_with_full_attention():
    steps = []
    for layers in [FULL], HYBRIDS["both"]:
        async with kg.Engine(Mixed(layers), cache=kg.CacheConfig(max_tokens=1024)) as engine:
            await _turn(engine, history := [], random_tokens(100, 0, 50))
            before = engine.stats().steps
            for seed in range(1, 9):
                await _turn(engine, history, random_tokens(14, seed, 50))
            steps.append(engine.stats().steps - before)
    assert steps[0] == steps[1]


@pytest.mark.parametrize("rewritten_tokens", [None, 4])
def test_agents_hit_nine_tenths_of_what_they_do_with_full_attention(rewritten_tokens):
    run = Run(
        callers=[replace(AGENT, rewritten_tokens=rewritten_tokens).scaled(128)] * 24,
        cache=kg.CacheConfig(max_tokens=16384, state_slots=96),
        cost=StepCost().scaled(128),
        warm_up_s=300,
        duration_s=600,
    )
    hybrid = replace(run, layers=[FULL, kg.Recurrent([[8]], [torch.float32])])
    assert simulate(hybrid).figures().hit_rate > 0.9 * simulate(run).figures().hit_rate
