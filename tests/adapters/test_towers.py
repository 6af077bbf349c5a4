"""A request's images go through its adapter's tower weights, or the request is refused."""

import asyncio
from itertools import combinations

import pytest
import torch

import kvgrove as kg
from tests.adapters.support import RANK_BYTES, check, make_adapter, peft_oracle, train_adapter
from tests.images.tiny import picture, tiny_image_model, tiny_processor, user
from tests.support import greedy

CHAT = [user("Look at", picture(1), "and say what it is.")]
TOKENS = 6
TOWERS = {
    "qwen3_5": (["qkv", "linear_fc2"], ["merger"]),
    "gemma3": (["fc1", "out_proj"], ["multi_modal_projector"]),
}
"""Linear layers of the tower, and its projector. Qwen3.5's folder loads its tower apart."""


async def check_chat(engine, oracles, processor):
    results = await asyncio.gather(
        *(engine.generate(CHAT, greedy(TOKENS, logprobs=0), adapter=name) for name in oracles)
    )
    inputs = processor.apply_chat_template(
        CHAT, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    ).to(torch.float32)
    options = {"max_new_tokens": TOKENS, "output_logits": True, "return_dict_in_generate": True}
    for oracle, result in zip(oracles.values(), results, strict=True):
        logits = oracle.generate(**inputs, do_sample=False, **options).logits
        best = torch.cat(logits).log_softmax(-1).max(-1)
        assert result.outputs[0].token_ids == best.indices.tolist()
        assert result.outputs[0].logprobs == pytest.approx(best.values.tolist(), abs=1e-3)
    for one, other in combinations((result.outputs[0].logprobs for result in results), 2):
        assert one != pytest.approx(other, abs=1e-2)
    return results


@pytest.mark.parametrize("family", TOWERS)
async def test_one_picture_under_several_adapters(family, tmp_path):
    stock, processor = tiny_image_model(family), tiny_processor(family)
    for part in stock, processor:
        part.save_pretrained(tmp_path)
    linears, projector = TOWERS[family]
    configs = {
        "text": {"target_modules": ["down_proj"], "modules_to_save": ["embed_tokens"]},
        "tower": {"target_modules": linears, "lora_alpha": 32},
        "dora": {"target_modules": [*linears, "down_proj"], "use_dora": True},
        "projector": {"target_modules": linears[:1], "modules_to_save": projector},
    }
    options = {"dtype": "float32", "device": "cpu", "cache": kg.CacheConfig(max_tokens=2048)}
    scheduler = kg.SchedulerConfig(max_step_tokens=100)
    async with kg.Engine.from_pretrained(tmp_path, scheduler=scheduler, **options) as engine:
        oracles = {None: stock}
        for seed, (name, config) in enumerate(configs.items()):
            oracles[name] = train_adapter(stock, tmp_path / name, seed, **config)
            await engine.load_adapter(name, tmp_path / name)
        await check_chat(engine, oracles, processor)
        assert all(result.cached_tokens for result in await check_chat(engine, oracles, processor))

        new = tiny_image_model(family, seed=1)
        await engine.update_weights(new.state_dict())
        await check_chat(engine, {"dora": peft_oracle(new, tmp_path / "dora")}, processor)


async def test_a_change_that_the_tower_cannot_take_refuses_only_images(tmp_path):
    stock, processor = tiny_image_model("gemma3"), tiny_processor("gemma3")
    targets = {"target_modules": ["patch_embedding", "q_proj"]}
    cache = kg.CacheConfig(max_tokens=1024)
    async with kg.Engine.from_pretrained(stock, processor=processor, cache=cache) as engine:
        oracle = train_adapter(stock, tmp_path, **targets)
        await engine.load_adapter("a", tmp_path)
        with pytest.raises(kg.InvalidArgumentError, match=r"no images: .*patch_embedding.*Conv2d"):
            await engine.generate(CHAT, greedy(TOKENS), adapter="a")
        await check(engine, "a", oracle, [1, 2, 3])
        await engine.unload_adapter("a")
        assert engine.adapters.used_host_bytes == 0

        train_adapter(stock, tmp_path, target_modules=["patch_embedding"])
        with pytest.raises(kg.UnsupportedAdapterError, match="patch_embedding"):
            await engine.load_adapter("a", tmp_path)

        # Training on text leaves the tower's factors at zero, and those take no memory.
        make_adapter(
            stock,
            tmp_path,
            init_lora_weights=True,
            target_modules=["q_proj", "v_proj", "patch_embedding"],
        )
        await engine.load_adapter("a", tmp_path)
        await check_chat(engine, {"a": stock}, processor)
        assert engine.adapters.used_host_bytes == 4 * RANK_BYTES

        train_adapter(stock, tmp_path)
        await engine.load_adapter("a", tmp_path)
        assert engine.adapters.used_host_bytes == 4 * RANK_BYTES + 2 * 2 * 4 * (32 + 32) * 4


async def test_an_adapter_for_a_tower_that_was_left_out_says_so(tmp_path):
    train_adapter(stock := tiny_image_model("gemma3"), tmp_path, target_modules=["fc1"])
    cache = kg.CacheConfig(max_tokens=1024)
    async with kg.Engine.from_pretrained(stock, language_model_only=True, cache=cache) as engine:
        with pytest.raises(kg.UnsupportedAdapterError, match="its tower is not loaded"):
            await engine.load_adapter("a", tmp_path)
