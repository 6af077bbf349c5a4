"""Chats about images get stock transformers' answers, however the engine computes them."""

import asyncio
from functools import cache

import pytest

import kvgrove as kg
from kvgrove.models.cpu_fused import FusedModel
from tests.images.tiny import (
    FAMILIES,
    picture,
    stock_answers,
    tiny_image_model,
    tiny_processor,
    user,
)

TOKENS = 12
GREEDY = kg.Sampling(max_tokens=TOKENS, temperature=0)
KINDS = ["qwen3_vl", "gemma3", "qwen3_5"]
"""Axes with deepstack, images that attend both ways in windows, and axes with recurrent layers."""

CHATS = [
    [user("Here is the first picture.\n", picture(1), "And", picture(2, 32, 64), "Compare them.")],
    [user("Here is the first picture.\n", picture(3), "And", picture(2, 32, 64), "Compare them.")],
    [user(picture(4, 64, 24), "What is on it, and what is not on it?")],
    [user("This one has no picture at all, and shares the batch.")],
]


@cache
def stock(family):
    return tiny_image_model(family), tiny_processor(family)


@cache
def expected(family):
    return [stock_answers(*stock(family), chat, TOKENS)[0] for chat in CHATS]


def new_engine(family, **options):
    model, processor = stock(family)
    options.setdefault("cache", kg.CacheConfig(max_tokens=4096))
    return kg.Engine.from_pretrained(model, processor=processor, **options)


async def answers(engine, decoding=GREEDY):
    results = await asyncio.gather(*(engine.generate(chat, decoding) for chat in CHATS))
    return [result.outputs[0].token_ids for result in results], results


@pytest.mark.parametrize("family", FAMILIES)
async def test_a_checkpoint_gives_stock_answers_in_chunks_and_on_a_hit(family, tmp_path):
    for part in stock(family):
        part.save_pretrained(tmp_path)
    scheduler, cache = kg.SchedulerConfig(max_step_tokens=37), kg.CacheConfig(max_tokens=4096)
    options = {"dtype": "float32", "device": "cpu", "scheduler": scheduler, "cache": cache}
    async with kg.Engine.from_pretrained(tmp_path, **options) as engine:
        assert (await answers(engine))[0] == expected(family)
        tokens, results = await answers(engine)
        assert tokens == expected(family)
        assert all(result.cached_tokens > result.prompt_tokens - 32 for result in results[:3])
    assert expected(family)[0] != expected(family)[1]


@pytest.mark.parametrize("family", KINDS)
async def test_beams_and_samples(family):
    beams = stock_answers(*stock(family), CHATS[0], 6, num_beams=3, num_return_sequences=3)
    async with new_engine(family, scheduler=kg.SchedulerConfig(overlap=True)) as engine:
        searched, sampled, plain = await asyncio.gather(
            engine.generate(CHATS[0], kg.BeamSearch(width=3, max_tokens=6)),
            engine.generate(CHATS[1], kg.Sampling(n=3, top_k=1, max_tokens=TOKENS)),
            engine.generate(CHATS[2], GREEDY),
        )
        assert [output.token_ids for output in searched.outputs] == beams
        assert [output.token_ids for output in sampled.outputs] == [expected(family)[1]] * 3
        assert plain.outputs[0].token_ids == expected(family)[2]


@pytest.mark.parametrize("family", KINDS)
async def test_drafts(family):
    async with new_engine(family, speculative=kg.ModelDraft(stock(family)[0])) as engine:
        assert (await answers(engine))[0] == expected(family)
        assert engine.stats().accepted_tokens > 0


@pytest.mark.parametrize("host_bytes", [0, "8MiB"])
@pytest.mark.parametrize("family", KINDS)
async def test_preemption(family, host_bytes):
    scheduler = kg.SchedulerConfig(max_batch_size=1, max_step_tokens=24, overlap=True)
    cache = kg.CacheConfig(max_tokens=1024, host_bytes=host_bytes)
    async with new_engine(family, scheduler=scheduler, cache=cache) as engine:
        async with engine.stream(CHATS[0], GREEDY) as stream:
            await anext(aiter(stream))
            urgent = await engine.generate([user("Quick!")], GREEDY, urgency=5)
            result = await stream.result()
        assert engine.stats().preemptions == 1
        assert len(urgent.outputs[0].token_ids) == TOKENS
        assert result.outputs[0].token_ids == expected(family)[0]
        assert engine.cache.stats().live_blocks == 0


@pytest.mark.parametrize("family", KINDS)
async def test_a_store_serves_the_same_picture_and_no_other(family, tmp_path):
    results = []
    for chats in CHATS[:1], CHATS[1::-1]:
        async with new_engine(family, stores=[kg.DiskStore(tmp_path)]) as engine:
            results += [await engine.generate(chat, GREEDY) for chat in chats]
            first, second = await engine.media(CHATS[0])
    _, other, same = results
    assert other.cached_tokens <= first.start
    assert same.cached_tokens > second.start
    assert [result.outputs[0].token_ids for result in (same, other)] == expected(family)[:2]


@pytest.mark.parametrize("policy", ["max_utilization", "guaranteed_no_evict"])
async def test_whole_images_find_room_in_any_pool_that_takes_their_prompt(policy):
    scheduler, served = kg.SchedulerConfig(max_step_tokens=16, policy=policy), []
    for max_tokens in 128, 160, 192, 224, 320:
        cache = kg.CacheConfig(max_tokens=max_tokens)
        async with new_engine("gemma3", scheduler=scheduler, cache=cache) as engine:
            try:
                tokens, _ = await answers(engine)
            except (kg.RequestTooLargeError, kg.OutputTruncatedError):
                continue
        assert tokens == expected("gemma3")
        served.append(max_tokens)
    assert 128 < served[0] < 320


async def test_a_hit_may_end_anywhere_in_an_image_that_attends_both_ways():
    async with new_engine("gemma3", cache=kg.CacheConfig(max_tokens=4096)) as engine:
        chat = [user(picture(4, 64, 24), "What?")]
        await engine.generate(chat, GREEDY)
        result = await engine.generate(CHATS[2], GREEDY, partial_reuse=False)
        [span] = await engine.media(chat)
    assert span.start < result.cached_tokens < span.end
    assert result.outputs[0].token_ids == expected("gemma3")[2]


async def test_gemma3_runs_its_text_in_fused_layers_and_its_images_in_its_own_code(monkeypatch):
    steps, run = [], FusedModel.__call__
    async with new_engine("gemma3") as engine:
        monkeypatch.setattr(FusedModel, "__call__", lambda *args: steps.append(1) or run(*args))
        assert (await answers(engine))[0] == expected("gemma3")
    assert len(steps) >= TOKENS - 1


async def test_a_deterministic_engine_takes_text_and_refuses_images():
    async with new_engine("gemma3", deterministic=True) as engine:
        result = await engine.generate(CHATS[3], GREEDY)
        assert result.outputs[0].token_ids == expected("gemma3")[3]
        with pytest.raises(kg.KVGroveError, match="deterministic=True"):
            await engine.generate(CHATS[2], GREEDY)
