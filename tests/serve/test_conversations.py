"""Conversations' names and their ends, and turns that are held back."""

import asyncio
import gc
import json
import tracemalloc
from contextlib import ExitStack, closing

import anthropic
import openai
import pytest

import kvgrove as kg
from tests.serve.support import Server, eventually, greedy, outgrowing_turns, serving
from tests.support import random_tokens, until
from tests.tiny import stock_greedy

KEYS = {"api_key": ["first", "second"]}
POOL_TOKENS = 1024


@pytest.fixture
def engine(stock, tokenizer):
    cache = kg.CacheConfig(max_tokens=POOL_TOKENS, eviction="lru")
    return kg.Engine.from_pretrained(stock, tokenizer=tokenizer, cache=cache)


def user(text):
    return {"model": "tiny", "messages": [{"role": "user", "content": text}], "max_tokens": 1}


async def completions(clients, text, name, key="first", **extra):
    answer = await clients.with_key(key).completions.create(
        **greedy(text, 1, prompt_cache_key=name, **extra)
    )
    return answer.usage.prompt_tokens_details.cached_tokens


async def chat(clients, text, name):
    client = clients.with_key("first")
    answer = await client.chat.completions.create(**user(text), prompt_cache_key=name)
    return answer.usage.prompt_tokens_details.cached_tokens


async def responses(clients, text, name):
    answer = await clients.with_key("first").responses.create(
        model="tiny", input=text, max_output_tokens=1, prompt_cache_key=name
    )
    return answer.usage.input_tokens_details.cached_tokens


async def messages(clients, text, name):
    client = clients.anthropic.with_options(api_key="first")
    answer = await client.messages.create(**user(text), metadata={"user_id": name, "other": 1})
    return answer.usage.cache_read_input_tokens


async def end(clients, name, key="first", **fields):
    body = {"conversation": name, **fields}
    assert await clients.with_key(key).post("/end_conversation", body=body, cast_to=object) == {}


async def evict_a_third(clients):
    """Take the room of one of three short prompts, and leave the newest unless it has ended."""
    await clients.complete("first", random_tokens(POOL_TOKENS - 2 * 160, 0), 1)


@pytest.mark.parametrize("ask", [completions, chat, responses, messages])
async def test_the_conversations_of_an_ended_name_are_evicted_first(engine, ask):
    names = {"A": "oldest", "B": None, "C": "café", "D": "café"}
    async with serving(engine, is_strict=True, **KEYS) as clients:
        for letter, name in names.items():
            await ask(clients, letter * 130, name)
        await end(clients, "café")
        await evict_a_third(clients)
        hits = [await ask(clients, letter * 130, name) for letter, name in names.items()]
    assert min(hits[:2]) >= 128
    assert max(hits[2:]) < 64


@pytest.mark.parametrize("share_cache", [False, True])
@pytest.mark.parametrize(
    ("key", "ending", "is_ended"),
    [
        ("first", {"cache_salt": "salt"}, True),
        ("first", {}, False),
        ("first", {"cache_salt": "pepper"}, False),
        ("second", {"cache_salt": "salt"}, False),
    ],
)
async def test_only_its_tenant_and_salt_end_a_conversation(
    engine, share_cache, key, ending, is_ended
):
    async with serving(engine, tenants=kg.TenantConfig(share_cache=share_cache), **KEYS) as clients:
        for letter, name in ("A", ""), ("B", None), ("C", "task"):
            await completions(clients, letter * 150, name, cache_salt="salt")
        await end(clients, "task", key, **ending)
        await evict_a_third(clients)
        hit = await completions(clients, "C" * 150, "task", cache_salt="salt")
    assert (hit < 64) if is_ended else (hit == 144)


@pytest.mark.parametrize(("key", "is_continued"), [("first", True), ("second", False)])
async def test_only_its_tenant_continues_a_conversation(engine, key, is_continued):
    """What a first turn computes was never evicted, so it does not count as recomputed."""
    async with serving(engine, **KEYS) as clients:
        await completions(clients, "A" * 320, "task")
        await clients.complete("first", random_tokens(POOL_TOKENS - 1, 0), 1)
        assert await completions(clients, "A" * 340, "task", key) == 0
        counts = await clients.counts()
    assert counts["kvgrove:recomputed_tokens_total", "0", "tiny"] == 320 * is_continued


async def test_a_huge_name_counts_in_full_and_is_not_kept(engine):
    name = "n" * 2_000_000
    async with serving(engine, **KEYS) as clients:
        for letter, suffix in ("A", "a"), ("B", "b"), ("C", "c"):
            await completions(clients, letter * 150, name + suffix)
        await end(clients, name + "b")
        await evict_a_third(clients)
        assert await completions(clients, "C" * 150, name + "c") == 144
        assert await completions(clients, "B" * 150, name + "b") < 64
        tracemalloc.start()
        try:
            for suffix in "defgh":
                await completions(clients, suffix * 50, name + suffix)
            gc.collect()
            assert tracemalloc.get_traced_memory()[0] < 2 * len(name)
        finally:
            tracemalloc.stop()


async def test_bad_names_are_refused_in_each_protocols_terms(engine):
    async with serving(engine, **KEYS) as clients:
        for bad in 7, ["a"], {}, False:
            for ask in completions, chat, responses:
                with pytest.raises(openai.BadRequestError) as refusal:
                    await ask(clients, "A", bad)
                assert refusal.value.param == "prompt_cache_key"
            with pytest.raises(anthropic.BadRequestError, match=r"metadata\.user_id"):
                await messages(clients, "A", bad)
        client = clients.anthropic.with_options(api_key="first")
        with pytest.raises(anthropic.BadRequestError, match="metadata"):
            await client.messages.create(**user("A"), metadata="task")
        for bad in 7, None, "":
            with pytest.raises(openai.BadRequestError) as refusal:
                await end(clients, bad)
            assert refusal.value.param == "conversation"
            with pytest.raises(anthropic.BadRequestError, match="conversation: "):
                await client.post(
                    "/v1/end_conversation", body={"conversation": bad}, cast_to=object
                )
        with pytest.raises(openai.AuthenticationError):
            await end(clients, "task", "wrong")
        assert engine.stats().steps == 0


async def test_held_turns_get_a_503_when_the_engine_closes(engine):
    first_turns, second_turns = outgrowing_turns(POOL_TOKENS)
    async with serving(engine) as clients:
        await clients.complete("-", first_turns, 1)
        asked = [asyncio.create_task(clients.complete("-", turn, 200)) for turn in second_turns]
        await until(lambda: engine.stats().conversations_held)
        held = engine.stats().conversations_held
        await engine.__aexit__()
        answers = await asyncio.gather(*asked, return_exceptions=True)
        errors = [answer for answer in answers if isinstance(answer, Exception)]
        assert [error.status_code for error in errors] == [503] * len(errors)
        assert len(errors) >= held
        with pytest.raises(openai.InternalServerError, match="503"):
            await end(clients, "task")


def test_held_turns_end_with_their_connections_and_are_answered_in_a_drain(folder, stock):
    first_turns, second_turns = outgrowing_turns(POOL_TOKENS)

    def begin_second_turns(stack, max_tokens):
        assert server.ask("/v1/completions", {"model": "tiny", "prompt": first_turns})[0] == 200
        body = {"model": "tiny", "temperature": 0, "return_token_ids": True, "ignore_eos": True}
        bodies = [body | {"prompt": turn, "max_tokens": max_tokens} for turn in second_turns]
        begun = [stack.enter_context(closing(server.begin("/v1/completions", b))) for b in bodies]
        eventually(lambda: server.metric("kvgrove:num_conversations_held"))
        return begun

    flags = ["--cache-tokens", POOL_TOKENS, "--drain-s", 600, "--log-stats-s", 0.05]
    with Server(folder, *flags) as server:
        with ExitStack() as stack:
            begin_second_turns(stack, 700)
            eventually(lambda: server.metric("kvgrove:num_conversations_running"))
            eventually(lambda: "held back" in server.log)
        server.wait_until_idle()
        assert server.metric("kvgrove:num_conversations_held") == 0
        assert server.metric("vllm:request_success_total", finished_reason="abort") > 0
        with ExitStack() as stack:
            connections = begin_second_turns(stack, 60)
            server.process.terminate()
            for connection, turn in zip(connections, second_turns, strict=True):
                (choice,) = json.load(connection.getresponse())["choices"]
                assert len(choice["token_ids"]) == 60
                assert choice["token_ids"][:2] == stock_greedy(stock, turn, 2)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log
