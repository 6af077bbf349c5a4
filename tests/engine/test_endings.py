"""Only `max_tokens` and the context end an answer with "length". The pool's limit is an error."""

import asyncio
import logging
import pickle

import pytest

import kvgrove as kg
from tests.layers.support import Mixed, window
from tests.support import Checksum, advance, greedy, new_engine, random_tokens

PROMPT = random_tokens(40, 0, Checksum.vocab_size)
POLICIES = pytest.mark.parametrize("policy", ["max_utilization", "guaranteed_no_evict"])


def answers_of(result):
    return [(output.token_ids, output.finish_reason) for output in result.outputs]


@POLICIES
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("max_tokens", [26, 100, None])
async def test_an_answer_that_outgrows_the_pool_is_an_error_that_carries_it(
    device, policy, overlap, max_tokens
):
    model = Checksum(device)
    async with new_engine(model, 64, policy=policy, overlap=overlap) as engine:
        with pytest.raises(kg.OutputTruncatedError, match="after 25 tokens") as raised:
            await engine.generate(PROMPT, greedy(max_tokens))
        assert engine.cache.stats().live_blocks == 0
    error = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(error, kg.CacheFullError)
    assert answers_of(error.result) == [(model.expected(PROMPT, 25), None)]


async def test_an_answer_that_ends_on_the_pools_last_token_is_whole(device):
    model = Checksum(device)
    answer = model.expected(PROMPT, 25)
    last_new = max(at for at, token in enumerate(answer) if token not in answer[:at])
    async with new_engine(model, 64) as engine:
        assert answers_of(await engine.generate(PROMPT, greedy(25))) == [(answer, "length")]
        result = await engine.generate(PROMPT, greedy(None, eos_token_ids=answer[last_new]))
        assert answers_of(result) == [(answer[: last_new + 1], "stop")]
    model.max_context = 65
    async with new_engine(model, 64) as engine:
        assert answers_of(await engine.generate(PROMPT, greedy(None))) == [(answer, "length")]


async def test_a_stream_gives_its_tokens_and_then_raises(device):
    model, deltas = Checksum(device), []
    async with new_engine(model, 64) as engine, engine.stream(PROMPT, greedy(None)) as stream:
        for _ in range(25):
            deltas.append(await anext(stream))
        with pytest.raises(kg.OutputTruncatedError):
            await anext(stream)
    assert [delta.token_ids[0] for delta in deltas] == model.expected(PROMPT, 25)
    assert {delta.finish_reason for delta in deltas} == {None}


async def test_samples_that_end_by_themselves_keep_their_reason(device):
    sampling = kg.Sampling(n=6, seed=0, eos_token_ids=[0, 1], max_tokens=100)
    async with new_engine(Checksum(device)) as engine:
        whole = await engine.generate(PROMPT, sampling)
    async with new_engine(Checksum(device), 128) as engine:
        with pytest.raises(kg.OutputTruncatedError) as raised:
            await engine.generate(PROMPT * 2 + PROMPT[:1], kg.Sampling(n=2, max_tokens=100))
        assert {len(tokens) for tokens, _ in answers_of(raised.value.result)} == {48}
    cache = kg.CacheConfig(max_tokens=52, tokens_per_block=1)
    async with kg.Engine(Checksum(device), cache=cache) as engine:
        with pytest.raises(kg.OutputTruncatedError) as raised:
            await engine.generate(PROMPT, sampling)
    expected = [
        (tokens, reason) if len(tokens) <= 13 else (tokens[:13], None)
        for tokens, reason in answers_of(whole)
    ]
    assert answers_of(raised.value.result) == expected
    assert {reason for _, reason in expected} == {"stop", None}


async def test_a_search_that_outgrows_the_pool_is_an_error_unless_it_ends_before(device):
    async with new_engine(Checksum(device), 128) as engine:
        with pytest.raises(kg.OutputTruncatedError, match="after 9 tokens") as raised:
            await engine.generate(PROMPT, kg.BeamSearch(width=4, max_tokens=60))
        short = await engine.generate(PROMPT, kg.BeamSearch(width=4, max_tokens=9))
        assert answers_of(raised.value.result) == [(ids, None) for ids, _ in answers_of(short)]
        search = kg.BeamSearch(width=4, eos_token_ids=range(40), early_stopping=True)
        assert {reason for _, reason in answers_of(await engine.generate(PROMPT, search))} == {
            "stop"
        }


@POLICIES
async def test_an_answer_that_outgrows_what_a_pin_leaves_is_an_error(device, policy, monkeypatch):
    monkeypatch.setattr("kvgrove.scheduler.blocked.BLOCKED_TIMEOUT_S", 0.05)
    model = Checksum(device)
    async with new_engine(model, 256, policy=policy) as engine, asyncio.timeout(60):
        with engine.cache.open([60] * 192) as pinned:
            advance(engine.cache, pinned)
            with pytest.raises(
                kg.OutputTruncatedError, match="hold 12 of the cache's 16"
            ) as raised:
                await engine.generate(PROMPT, greedy(100))
    assert answers_of(raised.value.result) == [(model.expected(PROMPT, 25), None)]


async def test_the_limit_on_a_request_is_shown_at_start_up(device, caplog):
    with caplog.at_level(logging.INFO, "kvgrove"):
        async with new_engine(Checksum(device), 64) as engine:
            assert engine.max_request_tokens == len(PROMPT) + 25
    assert "up to 65 tokens" in caplog.text
    model = Mixed([window(8)], device)
    assert new_engine(model, 64).max_request_tokens is None
    model.max_context = 500
    assert new_engine(model, 64).max_request_tokens == 500


async def test_max_model_len_shortens_the_context():
    async with new_engine(Checksum(), max_model_len=45) as engine:
        assert engine.max_request_tokens == 45
        (output,) = (await engine.generate(PROMPT, greedy(100))).outputs
        assert (len(output.token_ids), output.finish_reason) == (5, "length")
        with pytest.raises(kg.RequestTooLargeError, match="80 tokens, but max_model_len is 45"):
            await engine.generate(2 * PROMPT)
    model = Checksum()
    model.max_context = 44
    with pytest.raises(kg.InvalidArgumentError, match="context length is 44"):
        new_engine(model, max_model_len=45)
