"""DoRA, saved modules, trainable tokens and experts against PEFT, in float32."""

import asyncio

import pytest
import torch

import kvgrove as kg
from kvgrove.errors import AdapterTooLargeError, UnsupportedAdapterError
from kvgrove.models import hf, lora
from tests.adapters.support import (
    RANK_BYTES,
    check,
    check_mixed,
    engine_for,
    load_trained,
    peft_oracle,
    rewrite_tensors,
    train_adapter,
)
from tests.beams.oracles import assert_outputs, stock_search
from tests.support import greedy, random_tokens
from tests.tiny import tiny_model

ENDS = ["embed_tokens", "lm_head"]
TOKENS = list(range(255, 0, -2))
"""So many that every prompt and answer has some."""

EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
KINDS = {
    "plain": {},
    "dora": {"use_dora": True, "target_modules": "all-linear", "r": 2},
    "dora on the ends": {"use_dora": True, "target_modules": ["q_proj", *ENDS]},
    "saved ends": {"modules_to_save": ENDS},
    "tokens": {"trainable_token_indices": TOKENS},
}


def with_biases(model):
    """transformers starts biases at zero, which would hide a scale on them."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.copy_(0.3 * torch.randn(weight.shape, generator=generator))
    return model


@pytest.mark.parametrize("way", ["fused", "own code"])
async def test_kinds_in_one_batch_cold_on_hits_chunked_and_with_beams(
    way, device, tmp_path, monkeypatch
):
    if way != "fused":
        monkeypatch.setattr(hf.TransformersModel, "_fuse", lambda *_, **__: None)
    stock, prompt = with_biases(tiny_model("qwen2")).to(device), random_tokens(40, 0)
    async with engine_for(stock, max_step_tokens=64) as engine:
        oracles = await load_trained(engine, stock, tmp_path, KINDS)
        if way == "fused":
            monkeypatch.setattr(hf, "forward_packed", None)
        results = await asyncio.gather(*(check(engine, *each, prompt) for each in oracles.items()))
        assert {result.cached_tokens for result in results} == {0}
        assert len({tuple(result.outputs[0].logprobs) for result in results}) == len(oracles)
        for named in oracles.items():
            assert (await check(engine, *named, prompt)).cached_tokens == 39

        search, prompt = kg.BeamSearch(width=3, max_tokens=4), random_tokens(9, 1)
        *results, scored = await asyncio.gather(
            *(engine.generate(prompt, search, adapter=name) for name in oracles),
            engine.generate(prompt, greedy(1, prompt_logprobs=0), adapter="saved ends"),
        )
    for oracle, result in zip(oracles.values(), results, strict=True):
        assert_outputs(result.outputs, stock_search(oracle, prompt, search))
    logprobs = oracles["saved ends"](torch.tensor([prompt], device=device)).logits[0]
    expected = logprobs.log_softmax(-1)[range(8), prompt[1:]].tolist()
    assert scored.prompt_logprobs[1:] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
async def test_tied_embeddings(family, device, tmp_path):
    stock = tiny_model(family, tie_word_embeddings=True).to(device)
    moved = tiny_model(family, tie_word_embeddings=True).to(device)
    moved.lm_head.weight.data.mul_(0.8)
    tied, on_embedding = {"ensure_weight_tying": True}, {"target_modules": ["embed_tokens"]}
    configs = {
        "embedding": {"modules_to_save": ["embed_tokens"]},
        "head": {"modules_to_save": ["lm_head"]},
        "both": {"modules_to_save": ENDS, "save_embedding_layers": True},
        "tied": {"modules_to_save": ["embed_tokens"], **tied},
        "tied factors": on_embedding | tied,
        "moved base": on_embedding | {"base": moved, "use_dora": True},
        "only moved": {"base": moved, "save_embedding_layers": True},
        "tokens": {"trainable_token_indices": TOKENS},
        "tokens, moved": {
            "trainable_token_indices": TOKENS,
            "base": moved,
            "save_embedding_layers": True,
        },
        "tokens and factors": {"trainable_token_indices": TOKENS, "target_modules": ["lm_head"]},
        "other tokens": {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": [8, 2]}},
    }
    async with engine_for(stock) as engine:
        await check_mixed(engine, await load_trained(engine, stock, tmp_path, configs))


@pytest.mark.parametrize(
    ("family", "targets", "saved"),
    [
        ("qwen3", ["o_proj"], ["norm", "input_layernorm", "q_norm", "mlp"]),
        ("gemma3_text", ["q_proj", "embed_tokens"], ["k_norm", "post_feedforward_layernorm"]),
        ("gpt2", ["c_attn", "c_proj", "wpe"], ["ln_f", "c_fc", "wte"]),
        ("lfm2", ["in_proj", "q_proj"], ["out_proj"]),
        ("deepseek_v3", ["kv_b_proj", "q_b_proj"], ["kv_a_layernorm", "mlp"]),
    ],
)
async def test_dora_and_saved_modules_inside_layers(family, targets, saved, device, tmp_path):
    stock = with_biases(tiny_model(family)).to(device)
    common = {"target_modules": targets, "fan_in_fan_out": family == "gpt2"}
    configs = {
        "plain": common,
        "dora": common | {"use_dora": True},
        "saved": common | {"target_modules": targets[:1], "modules_to_save": saved},
    }
    async with engine_for(stock, max_step_tokens=48) as engine:
        oracles = await load_trained(engine, stock, tmp_path, configs)
        await check_mixed(engine, oracles)
        await check(engine, "saved", oracles["saved"], random_tokens(7, 99))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3", "llama4_text"])
async def test_experts_and_routers(family, device, tmp_path, monkeypatch):
    sizes = {
        "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
        "llama4_text": {"num_local_experts": 4, "head_dim": 16, "intermediate_size_mlp": 64}
        | {"attn_temperature_tuning": False},
    }
    stock = with_biases(tiny_model(family, **sizes.get(family, {}))).to(device)
    router = "gate" if family in ("qwen3_moe", "deepseek_v3") else "router"
    configs = {
        "both": EXPERTS | {"rank_pattern": {"experts.down_proj": 3}},
        "down": {"target_modules": [], "target_parameters": ["experts.down_proj"], "r": 1},
        "router": {"target_parameters": [f"{router}.weight", "o_proj.weight"]},
    }
    if family != "llama4_text":
        configs["all"] = {"target_modules": "all-linear"}
    async with engine_for(stock, max_step_tokens=48) as engine:
        oracles = await load_trained(engine, stock, tmp_path, configs)
        await check_mixed(engine, oracles)
        monkeypatch.setitem(lora._CALL_COST, device.type, 0)
        await check(engine, "both", oracles["both"], random_tokens(20, 99))


async def test_new_base_weights_give_dora_new_norms(device, tmp_path):
    old, new = (with_biases(tiny_model("qwen2", seed=seed)).to(device) for seed in range(2))
    configs = {name: KINDS[name] for name in ("dora", "saved ends", "tokens")}
    async with engine_for(old) as engine:
        await check_mixed(engine, await load_trained(engine, old, tmp_path, configs))
        await engine.update_weights(new.state_dict())
        oracles = {name: peft_oracle(new, tmp_path / name) for name in configs}
        await check_mixed(engine, {None: new} | oracles)


async def test_a_model_that_was_resized_takes_the_adapters_new_rows(device, tmp_path):
    def resized(seed):
        stock = tiny_model("llama")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            stock.resize_token_embeddings(260, mean_resizing=False)
        return stock.to(device)

    stock = resized(0)
    oracle = train_adapter(stock, tmp_path, base=resized(1), save_embedding_layers=True)
    async with engine_for(stock) as engine:
        await engine.load_adapter("a", tmp_path)
        prompt = [257, 3, 259]
        await asyncio.gather(check(engine, "a", oracle, prompt), check(engine, None, stock, prompt))


async def test_an_evicted_adapter_keeps_its_own_base_weights(device, tmp_path):
    stock, other = (tiny_model("llama", seed=seed).to(device) for seed in range(2))
    config = {"base": other, "save_embedding_layers": True}
    async with engine_for(stock, host_bytes=4 * RANK_BYTES + 2 * 256 * 64 * 4) as engine:
        await load_trained(engine, stock, tmp_path, {"a": config, "b": config})
        await engine.update_weights(other.state_dict())  # Now they equal the model's.
        await check(engine, "a", peft_oracle(other, tmp_path / "a"), [1, 2, 3])


async def test_budgets_count_all_weights(device, tmp_path):
    stock, plain = tiny_model("llama", tie_word_embeddings=True).to(device), 4 * RANK_BYTES
    matrix = 256 * 64 * 4
    cases = [
        ({"save_embedding_layers": True}, plain),
        ({"use_dora": True}, plain + 2 * (64 + 32) * 8),
        ({"trainable_token_indices": [1, 2]}, plain + 2 * (64 * 4 + 8)),
        ({"modules_to_save": ENDS, "ensure_weight_tying": True}, plain + matrix),
    ]
    async with engine_for(stock, plain + matrix) as engine:
        for config, size in cases:
            oracle = train_adapter(stock, tmp_path, **config)
            await engine.load_adapter("a", tmp_path)
            await check(engine, "a", oracle, [1, 2, 3], 1)
            assert engine.adapters.used_host_bytes == engine.adapters.used_device_bytes == size
        train_adapter(stock, tmp_path, modules_to_save=ENDS)
        with pytest.raises(AdapterTooLargeError, match=f"{plain + 2 * matrix:,}"):
            await engine.load_adapter("a", tmp_path)


async def test_every_tensor_and_token_id_is_part_of_the_key(device, tmp_path):
    stock = tiny_model("deepseek_v3").to(device)
    configs = [
        {"target_modules": ["kv_b_proj"], "use_dora": True, "modules_to_save": ["norm"]},
        {"target_modules": [], "target_parameters": ["gate.weight", "experts.down_proj"]},
        {"target_modules": ["o_proj"], "trainable_token_indices": [1, 2]},
        {"target_modules": ["o_proj"], "trainable_token_indices": [1, 3]},
    ]
    keys = []
    async with engine_for(stock) as engine:
        for config in configs:
            train_adapter(stock, tmp_path, **config)
            rewrite_tensors(tmp_path, lambda all_: {n: t * 0 + 1 for n, t in all_.items()})
            names = []
            rewrite_tensors(tmp_path, lambda all_, names=names: names.extend(all_) or all_)
            for name in (None, *names):
                rewrite_tensors(
                    tmp_path, lambda all_, name=name: {n: t + (n == name) for n, t in all_.items()}
                )
                await engine.load_adapter("a", tmp_path)
                keys.append(engine.adapters.keys["a"])
    assert len(set(keys)) == len(keys) > 20


async def test_plain_lora_has_the_key_under_which_its_blocks_were_stored(device, tmp_path):
    stock = tiny_model("llama").to(device)
    train_adapter(stock, tmp_path, target_modules=["q_proj", *ENDS])
    rewrite_tensors(
        tmp_path,
        lambda tensors: {
            name: torch.arange(t.numel()).view(t.shape) / 4 if "lora_" in name else t
            for name, t in tensors.items()
        },
    )
    async with engine_for(stock) as engine:
        await engine.load_adapter("a", tmp_path)
        assert (
            engine.adapters.keys["a"]
            == "lora-73f3e0ae4102884430e62beff1eb35607b7dea760af0598508f047f71e0ed15f"
        )


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("deepseek_v3", {"modules_to_save": ["kv_b_proj"]}, "folded into attention"),
        ("lfm2", {"modules_to_save": ["conv.conv"]}, "does not treat each token alone"),
        ("gpt_oss", {"target_parameters": ["down_proj_bias"]}, "down_proj_bias takes no adapter"),
    ],
)
async def test_what_cannot_be_applied_is_refused(family, config, reason, device, tmp_path):
    stock = tiny_model(family).to(device)
    train_adapter(stock, tmp_path, target_modules=["o_proj", "q_proj"], **config)
    async with engine_for(stock) as engine:
        with pytest.raises(UnsupportedAdapterError, match=reason):
            await engine.load_adapter("a", tmp_path)


@pytest.mark.parametrize("family", ["qwen2", "deepseek_v3"])
async def test_in_bfloat16_each_kind_is_as_near_to_peft_as_rounding_allows(
    family, device, tmp_path
):
    stock = with_biases(tiny_model(family, initializer_range=0.1)).to(device)
    configs = {"dora": {"use_dora": True, "target_modules": ["o_proj", "v_proj", "kv_b_proj"]}}
    configs["saved"] = {"target_modules": ["o_proj"], "modules_to_save": ["norm", *ENDS]}
    configs["tokens"] = KINDS["tokens"] | {"target_modules": ["o_proj"]}
    if family == "deepseek_v3":
        configs["experts"] = {"target_modules": [], **EXPERTS}
    prompt, cache = random_tokens(40, 0), kg.CacheConfig(max_tokens=512)

    def error(logprobs, oracle):
        logits = oracle(torch.tensor([prompt], device=device)).logits[0]
        expected = logits.log_softmax(-1)[range(39), prompt[1:]].cpu()
        return (torch.tensor(logprobs[1:]) - expected).abs().median()

    async with kg.Engine.from_pretrained(stock, dtype=torch.bfloat16, cache=cache) as engine:
        oracles = await load_trained(engine, stock, tmp_path, configs)
        decoding = greedy(1, prompt_logprobs=0)
        results = await asyncio.gather(
            *(engine.generate(prompt, decoding, adapter=n) for n in configs)
        )
    for name, result in zip(configs, results, strict=True):
        assert (
            error(result.prompt_logprobs, oracles[name]) < error(result.prompt_logprobs, stock) / 4
        )
