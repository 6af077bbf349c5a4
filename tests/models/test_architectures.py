"""Through an engine, windows, sinks, recurrent state and latents never change an answer."""

import asyncio
from pathlib import Path
from typing import NamedTuple

import pytest

import kvgrove as kg
from tests.beams.oracles import assert_outputs, stock_search
from tests.models.families import tiny_family
from tests.support import greedy, random_tokens
from tests.tiny import WINDOW, stock_greedy, tiny_model

FAMILIES = {
    "gemma2": {},
    "gemma3_text": {},
    "gpt_oss": {},
    "mistral": {"sliding_window": WINDOW},
    "granitemoehybrid": {},
    "qwen3_next": {},
    "lfm2": {},
    "deepseek_v3": {},
}
SAVED = "Qwen3-VL", "Mistral Small 3", "Mistral Small 4", "Kimi K2.5", "Llama 4", "Gemma 4"
BLOCK = 16
NEW_TOKENS = 36
SEARCH = kg.BeamSearch(width=3, max_tokens=WINDOW + 4)
PROMPTS = [random_tokens(4 * WINDOW + 5, seed=1), random_tokens(3 * WINDOW + 2, seed=2)]


class Case(NamedTuple):
    """A model, and stock's answers: greedy for the first prompt, and beams for the second."""

    model: object
    tokens: list
    beams: list
    folder: Path | None = None
    """If the model has been saved, engines load it from here."""

    @classmethod
    def of(cls, model, folder=None):
        if folder:
            model.save_pretrained(folder)
        tokens = stock_greedy(model, PROMPTS[0], NEW_TOKENS)
        return cls(model, tokens, stock_search(model, PROMPTS[1], SEARCH), folder)

    def engine(self, *, step_tokens=2048, stores=(), **cache):
        return kg.Engine.from_pretrained(
            self.folder or self.model,
            device=self.model.device,
            dtype=self.model.dtype,
            cache=kg.CacheConfig(**{"max_tokens": 2048, "state_slots": 32} | cache),
            scheduler=kg.SchedulerConfig(max_step_tokens=step_tokens),
            stores=stores,
        )

    async def ask(self, engine):
        """Ask for both at once, compare them, and return how much of each prompt was computed."""
        results = await asyncio.gather(
            engine.generate(PROMPTS[0], greedy(NEW_TOKENS)),
            engine.generate(PROMPTS[1], SEARCH),
        )
        assert results[0].outputs[0].token_ids == self.tokens
        assert_outputs(results[1].outputs, self.beams)
        return [result.prompt_tokens - result.cached_tokens for result in results]


@pytest.fixture(scope="module", params=[*FAMILIES, *SAVED])
def case(request, device, tmp_path_factory):
    if request.param in SAVED:
        return Case.of(tiny_family(request.param).to(device), tmp_path_factory.mktemp("model"))
    return Case.of(tiny_model(request.param, **FAMILIES[request.param]).to(device))


async def test_cold_on_a_hit_and_in_a_second_turn(case):
    async with case.engine() as engine:
        assert await case.ask(engine) == list(map(len, PROMPTS))
        assert max(await case.ask(engine)) <= BLOCK

        first = PROMPTS[0] + case.tokens
        second = first + random_tokens(20, seed=3)
        result = await engine.generate(second, greedy(8))
        assert result.outputs[0].token_ids == stock_greedy(case.model, second, 8)
        assert result.cached_tokens >= len(first) - BLOCK
    assert engine.cache.stats().live_blocks == 0


async def test_chunked_and_then_from_disk(case, tmp_path):
    async with case.engine(step_tokens=13, stores=[kg.DiskStore(tmp_path, "16MiB")]) as engine:
        await case.ask(engine)
        await engine.cache.flush()
    async with case.engine(stores=[kg.DiskStore(tmp_path, "16MiB")]) as engine:
        assert max(await case.ask(engine)) <= BLOCK
        assert engine.cache.stats().tiers["disk"].hit_tokens > 6 * WINDOW


async def test_from_the_host(case):
    async with case.engine(max_tokens=320, state_slots=12, host_bytes="64MiB") as engine:
        await case.ask(engine)
        for seed in range(10, 18):
            await engine.generate(random_tokens(150, seed), greedy(2))
        assert max(await case.ask(engine)) <= BLOCK
        assert engine.cache.stats().tiers["host"].hit_tokens > 2 * WINDOW


@pytest.mark.parametrize("host_bytes", [0, "64MiB"], ids=["recomputed", "suspended"])
async def test_preempted(case, host_bytes):
    async with case.engine(max_tokens=256, step_tokens=128, host_bytes=host_bytes) as engine:
        # Each kind runs by itself, so that each is preempted. Salts keep the requests apart.
        asks = (engine.generate(PROMPTS[0], greedy(NEW_TOKENS), salt=salt) for salt in "abcdefg")
        for result in await asyncio.gather(*asks):
            assert result.outputs[0].token_ids == case.tokens
        preempted = engine.stats().preemptions
        asks = (engine.generate(PROMPTS[1], SEARCH, salt=salt) for salt in "abc")
        for result in await asyncio.gather(*asks):
            assert_outputs(result.outputs, case.beams)
    stats = engine.stats()
    assert 0 < preempted < stats.preemptions
    assert stats.suspensions == (stats.preemptions if host_bytes else 0)
    assert engine.cache.stats().live_blocks == 0


async def test_only_the_latent_is_cached_also_after_new_weights(device):
    model, new = (tiny_model("deepseek_v3", seed=seed).to(device) for seed in (0, 1))
    config, prompt = model.config, PROMPTS[0]
    token_bytes = config.num_hidden_layers * (config.kv_lora_rank + config.qk_rope_head_dim) * 4
    async with kg.Engine.from_pretrained(model, cache=kg.CacheConfig(max_tokens=512)) as engine:
        await engine.generate(prompt, greedy(8))
        await engine.update_weights(new.state_dict(), model_id="new")
        result = await engine.generate(prompt, greedy(8))
        assert result.outputs[0].token_ids == stock_greedy(new, prompt, 8)
        with engine.cache.open(random_tokens(64, seed=4)) as seq, engine.cache.prepare([seq]):
            assert engine.cache.stats().live_bytes == 64 * token_bytes
