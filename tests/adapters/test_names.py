"""Adapters whose tensors are named for another class, or by an earlier release."""

import json
import re

import pytest
import torch
import transformers

import kvgrove as kg
from kvgrove.errors import UnsupportedAdapterError
from tests.adapters.support import (
    check,
    check_mixed,
    engine_for,
    peft_oracle,
    rewrite_tensors,
    train_adapter,
)
from tests.images.tiny import tiny_image_model
from tests.support import random_tokens
from tests.tiny import tiny_model

PROMPT = list(range(3, 40))


def renamed(*rules):
    def rename(name):
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return name

    return lambda tensors: {rename(name): tensor for name, tensor in tensors.items()}


def configure(folder, **fields):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


async def test_the_wrappers_adapter_on_the_text_model_and_the_reverse(device, tmp_path):
    wrapper = tiny_image_model("qwen3_5")
    wrapper.save_pretrained(tmp_path)
    text = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    wrapper, text = wrapper.to(device), text.to(device)
    oracles = {}
    for name, stock, prefix in ("a", wrapper, "model.language_model"), ("b", text, "model"):
        oracles[name] = train_adapter(
            stock,
            tmp_path / name,
            ord(name),
            target_modules=["q_proj", "v_proj", "down_proj", "qkv"],
            exclude_modules=[f"{prefix}.layers.0.mlp.down_proj"],
            rank_pattern={f"^{prefix}.layers.1.self_attn.q_proj": 2},
            modules_to_save=["embed_tokens"],
        )
    for stock in wrapper, text:
        async with engine_for(stock) as engine:
            for name in oracles:
                await engine.load_adapter(name, tmp_path / name)
            await check_mixed(engine, {None: stock} | oracles)


@pytest.mark.parametrize("family", ["gemma3", "mistral3"])
async def test_tower_weights_beside_leave_text_as_peft_has_it(family, device, tmp_path):

    stock = tiny_image_model(family).to(device)
    oracle = train_adapter(stock, tmp_path, modules_to_save=["multi_modal_projector"])
    for language_model_only in False, True:
        options = {"cache": kg.CacheConfig(max_tokens=512)}
        async with kg.Engine.from_pretrained(
            stock, language_model_only=language_model_only, **options
        ) as engine:
            await engine.load_adapter("a", tmp_path)
            await check(engine, "a", oracle, PROMPT)


async def test_the_names_of_transformers_4_in_an_image_text_model(device, tmp_path):
    stock = tiny_image_model("llava").to(device)
    oracle = train_adapter(stock, tmp_path, target_modules=["q_proj", "lm_head"])
    old = (r"model\.language_model", "language_model.model"), ("lm_head", "language_model.lm_head")
    rewrite_tensors(tmp_path, renamed(*old, (r"model\.vision_tower", "vision_tower.vision_model")))
    async with engine_for(stock) as engine:
        await engine.load_adapter("a", tmp_path)
        await check(engine, "a", oracle, PROMPT)


async def test_other_spellings_give_the_same_adapter(device, tmp_path):
    stock = tiny_model("llama").to(device)
    config = {"use_dora": True, "modules_to_save": ["lm_head"], "trainable_token_indices": [4]}
    spellings = [
        [],
        [(r"^base_model\.model\.", "")],
        [("magnitude_vector", "magnitude_vector.weight")],
        [(r"lm_head\.", "lm_head.modules_to_save.")],
        [
            (r"^base_model\.model\.", r"\g<0>_orig_mod."),
            (r"layers\.\d\.", r"\g<0>_fsdp_wrapped_module."),
        ],
        [
            ("lora_[AB]|tokens_delta", r"\g<0>.default"),
            ("magnitude_vector", "magnitude_vector.default.weight"),
            (r"lm_head\.", "lm_head.modules_to_save.default."),
        ],
    ]
    async with engine_for(stock) as engine:
        for index, rules in enumerate(spellings):
            oracle = train_adapter(stock, tmp_path, **config)
            rewrite_tensors(tmp_path, renamed(*rules))
            await engine.load_adapter(str(index), tmp_path)
        assert len(set(engine.adapters.keys.values())) == 1
        await check(engine, "1", oracle, PROMPT)


@pytest.mark.parametrize(
    ("family", "block", "projections"),
    [
        ("mixtral", "block_sparse_moe", ["w1", "w3", "w2"]),
        ("qwen3_moe", "mlp", ["gate_proj", "up_proj", "down_proj"]),
    ],
)
async def test_experts_that_were_modules_of_their_own(family, block, projections, device, tmp_path):
    sizes = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 48}
    stock = tiny_model(family, moe_intermediate_size=48, **sizes).to(device)
    train_adapter(stock, tmp_path)
    configure(tmp_path, target_modules=["q_proj", "v_proj", "gate", *projections])
    shapes = {"gate": (64, 3)} | {
        f"experts.{expert}.{name}": shape
        for expert in range(3)
        for name, shape in zip(projections, [(64, 48), (64, 48), (48, 64)], strict=True)
    }
    generator = torch.Generator().manual_seed(0)
    added = {
        f"base_model.model.model.layers.{layer}.{block}.{name}.lora_{letter}.weight": 0.2
        * torch.randn(shape, generator=generator)
        for layer in range(2)
        for name, (inputs, outputs) in shapes.items()
        for letter, shape in (("A", (4, inputs)), ("B", (outputs, 4)))
    }
    rewrite_tensors(tmp_path, lambda tensors: tensors | added)
    async with engine_for(stock) as engine:
        await engine.load_adapter("a", tmp_path)
        await check_mixed(engine, {None: stock, "a": peft_oracle(stock, tmp_path)})
        rewrite_tensors(tmp_path, renamed((r"experts\.2", "experts.3")))
        with pytest.raises(UnsupportedAdapterError, match=r"has no .*experts\.3"):
            await engine.load_adapter("a", tmp_path)


async def test_experts_factors_that_an_earlier_peft_had_the_other_way_round(device, tmp_path):
    def swap(tensors):
        for name in [name for name in tensors if "experts" in name and "lora_A" in name]:
            a, b = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
            tensors[name] = b.unflatten(1, (-1, 4)).permute(2, 1, 0).flatten(0, 1)
            tensors[other] = a.unflatten(0, (4, -1)).permute(2, 1, 0).flatten(1)
        return tensors

    stock = tiny_model("deepseek_v3").to(device)
    config = {"target_modules": [], "target_parameters": ["gate_up_proj", "experts.down_proj"]}
    oracle = train_adapter(stock, tmp_path, **config)
    rewrite_tensors(tmp_path, swap)
    async with engine_for(stock) as engine:
        await engine.load_adapter("a", tmp_path)
        await check(engine, "a", oracle, random_tokens(20, 0))

        train_adapter(stock, tmp_path, target_modules=[], target_parameters=["gate_up_proj"])
        configure(tmp_path, peft_version="0.18.1")
        with pytest.raises(UnsupportedAdapterError, match="square weights"):
            await engine.load_adapter("a", tmp_path)
