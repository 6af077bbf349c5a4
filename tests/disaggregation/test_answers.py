"""Split between two engines, a request gets stock's answer, and its prompt is computed once."""

import asyncio

import peft
import pytest
import torch

import kvgrove as kg
from tests.disaggregation.support import (
    BLOCK,
    REMOTE_DECODE,
    model_of,
    new_engine,
    pair,
    prefill,
    traffic,
    until_free,
    whole_blocks,
)
from tests.images.tiny import picture, stock_answers, tiny_image_model, tiny_processor, user
from tests.support import greedy, random_tokens
from tests.tiny import stock_greedy, tiny_model

PROMPT = random_tokens(101, 0)


async def decode(decoder, prompt, params, decoding=None, **options):
    decoding = decoding or greedy(6)
    result = await decoder.generate(prompt, decoding, kv_transfer_params=params, **options)
    assert result.kv_transfer_error is None
    assert result.cached_tokens == whole_blocks(prompt)
    return result


@pytest.mark.parametrize(
    "family",
    ["llama", "gemma3_text", "llama4_text", "gemma4_text", "lfm3", "qwen3_next", "deepseek_v32"],
)
async def test_the_decoder_computes_at_most_a_block(family):
    prompts = [random_tokens(length, length) for length in (5, 16, 17, 96, 97, 150)]
    prompts += [prompts[-1], prompts[-1][:70] + PROMPT[:50]]
    scheduler = kg.SchedulerConfig(max_step_tokens=40)
    async with pair(family, scheduler=scheduler) as (prefiller, decoder):

        async def answer(prompt):
            first = await prefiller.generate(prompt, greedy(1), kv_transfer_params=REMOTE_DECODE)
            result = await decode(decoder, prompt, first.kv_transfer_params)
            assert result.outputs[0].token_ids == stock_greedy(model_of(family), prompt, 6)
            assert first.outputs[0].token_ids == result.outputs[0].token_ids[:1]

        await asyncio.gather(*map(answer, prompts[:6]))
        for prompt in prompts[6:]:  # Both engines have a hit.
            await answer(prompt)
        tails = sum(len(prompt) - whole_blocks(prompt) for prompt in prompts)
        assert decoder.stats().computed_tokens == tails + 5 * len(prompts)


async def test_only_the_missing_blocks_are_sent():
    async with pair() as (prefiller, decoder):
        await decoder.generate(PROMPT[:40], greedy(1))
        for _ in range(2):  # The second time nothing is missing.
            await decode(decoder, PROMPT, await prefill(prefiller, PROMPT))
            await until_free(prefiller)
            assert traffic(decoder).read_blocks == traffic(prefiller).written_blocks == 4
            assert traffic(decoder).hit_tokens == 4 * BLOCK


async def test_blocks_behind_a_window_are_not_sent():
    async with pair("gemma3_text") as (prefiller, decoder):
        await decode(decoder, PROMPT, await prefill(prefiller, PROMPT))
        assert traffic(decoder).read_blocks == 6 + 2  # A window of 24 lies in two blocks.
        for length in range(BLOCK + 1, len(PROMPT), BLOCK):  # No hit may rest on any of the others.
            result = await decoder.generate(PROMPT[:length], greedy(4))
            expected = stock_greedy(model_of("gemma3_text"), PROMPT[:length], 4)
            assert result.outputs[0].token_ids == expected


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"cache": {"kv_dtype": torch.float8_e4m3fn}}),
        ("llama", {"speculative": kg.NGramDraft()}),
        ("lfm3", {"cache": {"reuse": False}}),
        ("lfm3", {"scheduler": kg.SchedulerConfig(overlap=True, max_step_tokens=40)}),
    ],
    ids=["fp8", "drafts", "no reuse", "overlap"],
)
async def test_samples_and_beams_equal_one_engines(family, options):
    decodings = [
        kg.Sampling(max_tokens=5, n=3, seed=1, logprobs=0),
        kg.BeamSearch(width=3, max_tokens=5),
    ]
    async with (
        new_engine(None, family, **options) as alone,
        pair(family, **options) as (prefiller, decoder),
    ):
        for seed, decoding in enumerate(decodings):
            prompt = random_tokens(90, seed)
            params = await prefill(prefiller, prompt, decoding)
            result = await decode(decoder, prompt, params, decoding)
            expected = await alone.generate(prompt, decoding)
            for output, other in zip(result.outputs, expected.outputs, strict=True):
                assert output.token_ids == other.token_ids
                assert output.logprobs == pytest.approx(other.logprobs, abs=1e-3)


@pytest.mark.parametrize("family", ["llama", "lfm3"])
async def test_small_pools_with_a_host_tier_keep_the_answers(family):
    prompts = [random_tokens(60 + 7 * seed, seed % 4) for seed in range(10)]
    cache = {"max_tokens": 256, "host_bytes": "1MiB"}
    async with pair(family, cache=cache) as (prefiller, decoder):

        async def answer(prompt):
            params = await prefill(prefiller, prompt)
            result = await decoder.generate(prompt, greedy(20), kv_transfer_params=params)
            return result.outputs[0].token_ids

        expected = [stock_greedy(model_of(family), prompt, 20) for prompt in prompts]
        for _ in range(2):
            assert await asyncio.gather(*map(answer, prompts)) == expected
        assert traffic(decoder).read_blocks


async def test_transfers_go_on_after_the_memory_was_released():
    async with pair() as (prefiller, decoder):
        lost = await prefill(prefiller, PROMPT)
        async with prefiller.paused(release_memory=True), decoder.paused(release_memory=True):
            pass
        result = await decoder.generate(PROMPT, greedy(6), kv_transfer_params=lost)
        assert "no longer holds" in result.kv_transfer_error
        prompt = random_tokens(70, 1)
        result = await decode(decoder, prompt, await prefill(prefiller, prompt))
        assert result.outputs[0].token_ids == stock_greedy(model_of("llama"), prompt, 6)


async def test_an_adapters_blocks_go_to_the_same_adapter_under_any_name():
    config = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny_model("llama"), config).eval()
    async with pair() as (prefiller, decoder):
        await prefiller.load_adapter("a", adapted)
        await decoder.load_adapter("b", adapted)
        params = await prefill(prefiller, PROMPT, adapter="a")
        result = await decode(decoder, PROMPT, params, adapter="b")
        assert result.outputs[0].token_ids == stock_greedy(adapted, PROMPT, 6)


async def test_an_images_blocks_go_only_to_the_same_image():
    """An image's tokens all see each other here, so no step can end inside one."""
    model, processor = tiny_image_model("gemma3"), tiny_processor("gemma3")
    question = "What is on it? Answer in a sentence that is longer than a block."
    async with pair(model, processor=processor) as (prefiller, decoder):
        for sent, asked, reason in [
            (user(picture(1), question), None, None),
            (user("Look at what I have found in the garden today.", picture(2)), None, None),
            (user(picture(3), question), user(picture(4), question), "another prompt"),
        ]:
            params, chat = await prefill(prefiller, [sent]), [asked or sent]
            result = await decoder.generate(chat, greedy(4), kv_transfer_params=params)
            assert [result.outputs[0].token_ids] == stock_answers(model, processor, chat, 4)
            if reason:
                assert reason in result.kv_transfer_error
            else:
                assert result.cached_tokens == params["remote_num_tokens"] > 0
