"""`deterministic=True`: whatever happens to a request, it gets the bits that it gets alone."""

import asyncio
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

import kvgrove as kg
from kvgrove.models.loader import load
from tests.adapters.support import train_adapter
from tests.support import greedy, random_tokens
from tests.tiny import stock_greedy, tiny_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDE_HEADS = {"head_dim": 64, "tie_word_embeddings": False}


def new_requests(rng, count, vocab_size, adapters=(None,)):
    """Prompts that share a prefix of any length, and repeat themselves so that n-grams draft."""
    common = random_tokens(100, rng.getrandbits(32), vocab_size)
    requests = []
    for index in range(count):
        phrase = random_tokens(rng.randint(2, 6), rng.getrandbits(32), vocab_size)
        prompt = common[: rng.randint(66, 100) if index % 3 else 0] + phrase * 4
        sampling = kg.Sampling(
            max_tokens=rng.randint(18, 24) if index % 3 else 36,
            temperature=index % 2,
            n=3 if index == 1 else 1,
            seed=index,
            logprobs=5,
            ignore_eos=True,
        )
        requests.append((prompt, sampling, rng.choice(adapters)))
    return requests


def bits(result):
    """Each output's tokens, and its log-probabilities with those of the five likeliest tokens."""
    return [
        (
            output.token_ids,
            torch.tensor(
                [
                    [own, *sorted(top.values())[-5:]]
                    for own, top in zip(output.logprobs, output.top_logprobs, strict=True)
                ]
            ),
        )
        for output in result.outputs
    ]


def is_same(ours, theirs):
    return all(a[0] == b[0] and torch.equal(a[1], b[1]) for a, b in zip(ours, theirs, strict=True))


async def run_mixes(model, seed, folder, *, count, adapters=None, kv_dtype=None):
    """Return how many answers differ from those of a lone, cold request, and counts of events."""
    rng, adapters, events = random.Random(seed), adapters or {}, Counter()
    requests = new_requests(rng, count, model.vocab_size, (None, *adapters))
    roomy = kg.CacheConfig(max_tokens=4096, kv_dtype=kv_dtype)

    async def answers(order, **options):
        async with kg.Engine(model, **options) as engine:
            for name, path in adapters.items():
                await engine.load_adapter(name, path)
            found = {}
            for group in order:
                calls = (engine.generate(*requests[i][:2], adapter=requests[i][2]) for i in group)
                found |= zip(group, await asyncio.gather(*calls), strict=True)
                yield engine, {i: found[i] for i in group}
            stats, tiers = engine.stats(), engine.cache.stats().tiers
            events.update(
                recomputed=stats.preemptions - stats.suspensions,
                swapped=stats.suspensions,
                accepted=stats.accepted_tokens,
                **{name.partition(":")[0]: tier.hit_tokens for name, tier in tiers.items()},
            )

    alone = {}
    async for _, found in answers([[i] for i in range(count)], cache=replace(roomy, reuse=False)):
        alone |= {i: bits(result) for i, result in found.items()}

    tight = replace(roomy, max_tokens=192)
    drafts = kg.ModelDraft(model) if seed % 2 else kg.NGramDraft()
    mixes = [
        {"cache": replace(roomy, tokens_per_block=rng.choice([4, 32, 64]))},
        {"cache": replace(tight, reuse=False)},
        {"cache": replace(tight, host_bytes="256MiB")},
        {"cache": roomy, "speculative": drafts, "stores": [kg.DiskStore(folder)]},
        {"cache": roomy, "stores": [kg.DiskStore(folder)]},
    ]
    threads = torch.get_num_threads()
    try:
        for options in mixes:
            torch.set_num_threads(rng.choice([1, 2, 3]))
            scheduler = kg.SchedulerConfig(
                max_step_tokens=rng.choice([23, 50, 2048]), overlap=rng.random() < 0.5
            )
            order = [rng.sample(range(count), count), rng.sample(range(count), count // 2)]
            async for engine, found in answers(order, scheduler=scheduler, **options):
                for i, result in found.items():
                    events["different"] += not is_same(bits(result), alone[i])
                    events["hit"] += result.cached_tokens
                prompt, _, adapter = requests[i]
                tokens = [token_ids for token_ids, _ in alone[i]]
                scores = await engine.score(prompt, tokens, adapter=adapter)
                for score, (_, logprobs) in zip(scores, alone[i], strict=True):
                    events["different"] += not torch.tensor(score.logprobs).equal(logprobs[:, 0])
    finally:
        torch.set_num_threads(threads)
    return events


def assert_same_in_every_condition(events):
    assert events["different"] == 0
    assert all(events[name] for name in ("hit", "recomputed", "swapped", "accepted")), events
    assert all(events[tier] for tier in ("host", "disk")), events


@pytest.mark.weights
async def test_smollm2_in_bfloat16(tmp_path):
    model, _ = load(SMOL, device="cpu", dtype="bfloat16", deterministic=True)
    assert_same_in_every_condition(await run_mixes(model, 0, tmp_path, count=4))


@pytest.mark.parametrize(
    ("family", "config", "dtype", "kv_dtype"),
    [
        ("llama", WIDE_HEADS, "float32", None),
        ("qwen3", WIDE_HEADS, "bfloat16", None),
        ("qwen2", {}, "float16", None),
        ("mistral", WIDE_HEADS | {"sliding_window": 40}, "float32", None),
        ("llama", WIDE_HEADS, "bfloat16", torch.float8_e4m3fn),
    ],
)
async def test_random_mixes_with_adapters(family, config, dtype, kv_dtype, tmp_path):
    stock, adapters, events = tiny_model(family, **config), {}, Counter()
    for seed, name in enumerate(["plain", "dora"]):
        adapters[name] = tmp_path / name
        train_adapter(stock, adapters[name], seed, target_modules="all-linear", use_dora=seed > 0)
    model, _ = load(stock, dtype=dtype, deterministic=True)
    for seed in range(2):
        folder = tmp_path / f"store-{seed}"
        events += await run_mixes(
            model, seed, folder, count=6, adapters=adapters, kv_dtype=kv_dtype
        )
    assert_same_in_every_condition(events)


ROUTED = {"target_parameters": ["mlp.gate.weight", "experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.parametrize(
    ("family", "targets", "dtype"),
    [
        ("gemma2", {}, "float32"),
        ("qwen2_moe", ROUTED, "float32"),
        ("lfm2", {"target_modules": "all-linear"}, "bfloat16"),
    ],
)
async def test_softcaps_experts_and_convolutions(family, targets, dtype, tmp_path):
    stock, adapters = tiny_model(family), {"adapter": tmp_path / "adapter"}
    train_adapter(stock, adapters["adapter"], **targets)
    model, _ = load(stock, dtype=dtype, deterministic=True)
    events = await run_mixes(model, 1, tmp_path / "store", count=4, adapters=adapters)
    assert events["different"] == 0
    assert events["hit"]
    assert events["accepted"]


async def test_the_default_gives_other_bits(tmp_path):
    model, _ = load(tiny_model("llama", **WIDE_HEADS))
    assert (await run_mixes(model, 0, tmp_path, count=6))["different"] > 0


def deterministic_engine(stock, **options):
    cache = kg.CacheConfig(max_tokens=4096)
    return kg.Engine.from_pretrained(stock, cache=cache, **{"deterministic": True} | options)


async def test_answers_are_stock_and_beams_have_the_bits_of_their_scores():
    stock, prompt = tiny_model("llama", **WIDE_HEADS), random_tokens(150, 0)
    async with deterministic_engine(stock) as engine:
        result = await engine.generate(prompt, greedy(12))
        assert result.outputs[0].token_ids == stock_greedy(stock, prompt, 12)

        search = kg.BeamSearch(width=12, max_tokens=40)
        beams = (await engine.generate(prompt, search)).outputs
        scores = await engine.score(prompt, [beam.token_ids for beam in beams])
        assert [beam.logprobs for beam in beams] == [score.logprobs for score in scores]


async def test_blocks_of_an_ordinary_engine_are_never_hit(tmp_path):
    stock, prompt, hits = tiny_model("llama"), random_tokens(100, 0), []
    for deterministic in False, True, True, False:
        options = {"deterministic": deterministic, "stores": [kg.DiskStore(tmp_path)]}
        async with deterministic_engine(stock, **options) as engine:
            hits.append((await engine.generate(prompt, greedy(1))).cached_tokens)
    assert hits == [0, 0, 96, 96]


def test_a_model_that_torch_would_run_is_refused():
    hooked = tiny_model("llama")
    hooked.model.layers[0].register_forward_hook(lambda *_: None)
    for stock in tiny_model("gpt2"), hooked:
        with pytest.raises(kg.UnsupportedModelError, match="order of summation depends on"):
            deterministic_engine(stock)
    with pytest.raises(kg.ArgumentTypeError, match="deterministic"):
        deterministic_engine(tiny_model("llama"), deterministic="yes")


@pytest.mark.parametrize(
    "config", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["input_layernorm"]}]
)
async def test_an_adapter_that_torch_would_apply_is_refused(config, tmp_path):
    stock = tiny_model("llama", **WIDE_HEADS)
    train_adapter(stock, tmp_path, **config)
    async with deterministic_engine(stock) as engine:
        with pytest.raises(kg.UnsupportedAdapterError, match="deterministic=True"):
            await engine.load_adapter("a", tmp_path)
        assert engine.adapters.names == []
