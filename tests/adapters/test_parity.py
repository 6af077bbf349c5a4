"""Outputs against PEFT's own, in float32."""

import asyncio
import json

import pytest
import torch

import kvgrove as kg
from kvgrove.cli.main import main
from kvgrove.models import lora
from kvgrove.models.loader import load
from tests.adapters.support import (
    RANK_BYTES,
    assert_all_differ,
    check,
    check_mixed,
    engine_for,
    load_trained,
    make_adapter,
    peft_oracle,
)
from tests.beams.oracles import assert_outputs, stock_search
from tests.decoding.test_text import byte_level
from tests.support import greedy, random_tokens
from tests.tiny import stock_greedy, tiny_model

THREE = {
    "a": {"r": 2, "lora_alpha": 6},
    "b": {"r": 8, "use_rslora": True, "target_modules": "all-linear"},
    "c": {
        "target_modules": ["k_proj", "down_proj", "lm_head", "embed_tokens"],
        "rank_pattern": {r"layers\.1\..*k_proj": 7, "k_proj": 1},
        "alpha_pattern": {"down_proj": 20, "embed_tokens": 0.5},
    },
}


@pytest.mark.parametrize("way", ["fused", "grouped", "masked"])
async def test_three_adapters_and_the_base_in_one_batch(way, device, tmp_path, monkeypatch):
    if way != "fused":
        monkeypatch.setattr("kvgrove.models.cpu_fused.fits", lambda *_: False)
        monkeypatch.setitem(lora._CALL_COST, device.type, 2**60 if way == "masked" else 0)
    stock = tiny_model("llama").to(device)
    async with engine_for(stock) as engine:
        oracles = await load_trained(engine, stock, tmp_path, THREE)
        assert_all_differ(oracles.values(), prompt := random_tokens(40, 0))
        results = await asyncio.gather(
            *(check(engine, *named, prompt) for named in oracles.items())
        )
        # None has waited for another's blocks, or used them.
        assert engine.stats().steps == 6
        assert [result.cached_tokens for result in results] == [0] * 4
        for named in oracles.items():
            assert (await check(engine, *named, prompt)).cached_tokens == 39
        await check_mixed(engine, oracles)


async def test_adapters_on_some_layers(device, tmp_path):
    stock, whole_path = tiny_model("llama").to(device), "model.layers.0.mlp.up_proj"
    configs = {
        "a": {"layers_to_transform": 0},
        "b": {"layers_to_transform": [1], "layers_pattern": ["h", "layers"]},
        "c": {"layers_to_transform": [1], "target_modules": ["q_proj", whole_path]},
    }
    async with engine_for(stock) as engine:
        await check_mixed(engine, await load_trained(engine, stock, tmp_path, configs))


async def test_beams_and_prompt_logprobs(device, tmp_path):
    stock, prompt = tiny_model("llama").to(device), random_tokens(21, 0)
    search = kg.BeamSearch(width=3, max_tokens=6)
    async with engine_for(stock, max_step_tokens=32) as engine:
        oracles = await load_trained(engine, stock, tmp_path, THREE)
        *results, scored = await asyncio.gather(
            *(engine.generate(prompt, search, adapter=name) for name in oracles),
            engine.generate(prompt, greedy(1, prompt_logprobs=0), adapter="c"),
        )
    for oracle, result in zip(oracles.values(), results, strict=True):
        assert_outputs(result.outputs, stock_search(oracle, prompt, search))
    logprobs = oracles["c"](torch.tensor([prompt], device=device)).logits[0].log_softmax(-1)
    expected = logprobs[range(20), prompt[1:]].tolist()
    assert scored.prompt_logprobs[1:] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("on_host", [20, 3])
async def test_twenty_adapters_through_a_device_cache_of_two(on_host, device, tmp_path):
    stock, size = tiny_model("llama").to(device), 4 * RANK_BYTES
    async with engine_for(stock, 2 * size, on_host * size) as engine:
        oracles = await load_trained(
            engine, stock, tmp_path, {str(number): {} for number in range(20)}
        )

        async def ask(index, name):
            await check(engine, name, oracles[name], random_tokens(9, index), 2 + index % 4)
            assert engine.adapters.used_device_bytes <= 2 * size
            assert engine.adapters.used_host_bytes <= on_host * size

        await asyncio.gather(*(ask(*numbered) for numbered in enumerate(list(oracles) * 2)))


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt2", ["c_attn", "c_proj", "wpe", "lm_head"]),
        ("gemma3_text", ["q_proj", "embed_tokens"]),
        ("lfm2", ["in_proj", "out_proj", "q_proj"]),
        ("granitemoehybrid", ["in_proj", "v_proj"]),
        ("qwen3_5_text", ["in_proj_qkv", "in_proj_z", "out_proj", "o_proj"]),
        ("deepseek_v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
        ("deepseek_v3", ["kv_b_proj"]),
    ],
)
async def test_windows_mixers_and_latents(family, targets, device, tmp_path):
    stock = tiny_model(family).to(device)
    common = {"target_modules": targets, "fan_in_fan_out": family == "gpt2", "lora_alpha": 2}
    async with engine_for(stock, max_step_tokens=48) as engine:
        oracles = await load_trained(engine, stock, tmp_path, {"a": common, "b": common | {"r": 3}})
        await check_mixed(engine, oracles)


async def test_packed_linears_and_new_base_weights(device, tmp_path):
    shape = {"hidden_size": 256, "num_hidden_layers": 1, "initializer_range": 0.1}
    old, new = (tiny_model("llama", seed=seed, **shape).to(device) for seed in range(2))
    async with engine_for(old) as engine:
        await check_mixed(engine, await load_trained(engine, old, tmp_path, {"a": {}}))
        await engine.update_weights(new.state_dict(), model_id="new")
        await check_mixed(engine, {None: new, "a": peft_oracle(new, tmp_path / "a")})


@pytest.mark.parametrize("host_bytes", [0, "1MiB"], ids=["recompute", "suspend"])
async def test_preempted_requests_keep_their_adapters(host_bytes, device, tmp_path):
    stock, cache = (
        tiny_model("llama").to(device),
        kg.CacheConfig(max_tokens=64, host_bytes=host_bytes),
    )
    async with engine_for(stock, 8 * RANK_BYTES, cache=cache) as engine:
        oracles = await load_trained(engine, stock, tmp_path, {name: {} for name in "abc"})
        await asyncio.gather(
            *(check(engine, *named, random_tokens(10, 0), 30) for named in oracles.items())
        )
        assert engine.stats().preemptions


async def test_engines_that_share_a_model_do_not_share_adapters(device, tmp_path):
    stock, cache = tiny_model("llama").to(device), kg.CacheConfig(max_tokens=1024)
    model, _ = load(stock)
    async with kg.Engine(model, cache=cache) as left, kg.Engine(model, cache=cache) as right:
        await check(left, None, stock, [1, 2, 3])
        assert not any(
            isinstance(part.forward, lora.AdaptedForward) for part in model.module.modules()
        )
        ours = await load_trained(left, stock, tmp_path / "left", {"a": {}})
        theirs = await load_trained(right, stock, tmp_path / "right", {"a": {"r": 2}})
        await asyncio.gather(check_mixed(left, ours), check_mixed(right, theirs))


def test_the_command_takes_an_adapter(device, tmp_path, capsys):
    import transformers

    stock = tiny_model("llama", vocab_size=275)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level())
    oracle = make_adapter(stock, tmp_path / "adapter")
    stock.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    flags = ["generate", "Hello", "--model", str(tmp_path), "--device", str(device), "--json"]
    flags += ["--dtype", "float32", "--max-tokens", "6", "--cache-bytes", "1MiB", "--adapter"]
    assert main([*flags, str(tmp_path / "adapter")]) == 0
    tokens, prompt = json.loads(capsys.readouterr().out)[0]["outputs"][0]["token_ids"], "Hello"
    assert tokens == stock_greedy(oracle, tokenizer.encode(prompt), 6)
    assert tokens != stock_greedy(stock, tokenizer.encode(prompt), 6)
    assert main([*flags, str(tmp_path / "none")]) != 0
    assert "no such folder" in capsys.readouterr().err
