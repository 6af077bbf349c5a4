"""Llama 4's chunks and query scales, and Gemma 4's shared and wide heads, beside other features."""

import asyncio
from dataclasses import replace
from inspect import signature

import pytest
import torch
import transformers

import kvgrove as kg
from kvgrove.models.footprint import read_footprint
from kvgrove.models.loader import load
from tests.adapters.support import check, make_adapter
from tests.matrix.models import FP8, FP8_SCALE, RoundingCache
from tests.models.paged import assert_stock_logits
from tests.support import greedy, random_tokens
from tests.tiny import CONTEXT, VOCAB_SIZE, WINDOW, tiny_model

both = pytest.mark.parametrize("family", ["llama4_text", "gemma4_text"])
PROMPT = random_tokens(3 * WINDOW - 5, seed=0)


def test_llama_4_at_its_published_size_has_chunks_and_its_whole_context(tmp_path):
    transformers.Llama4TextConfig(num_hidden_layers=4).save_pretrained(tmp_path)
    footprint, full = read_footprint(str(tmp_path)), kg.Attention(8, 128)
    assert footprint.layers == (*[replace(full, window=8192, chunked=True)] * 3, full)
    assert footprint.max_context == 131_072


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_last_layers_of_gemma_4_store_nothing(device, dtype):
    model, _ = load(tiny_model("gemma4_text"), device=device, dtype=dtype)
    sliding, full = kg.Attention(2, 16, window=WINDOW), kg.Attention(2, 512)
    shared = replace(sliding, kv_source=0), replace(full, kv_source=1)
    assert (model.layers, model.max_context) == ((sliding, full, *shared), CONTEXT)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
        (
            "gemma3n_text",
            {
                "num_hidden_layers": 4,
                "head_dim": 16,
                "sliding_window": WINDOW,
                "layer_types": ["sliding_attention", "full_attention"] * 2,
                "num_kv_shared_layers": 2,
                "vocab_size_per_layer_input": VOCAB_SIZE,
                "hidden_size_per_layer_input": 16,
                "activation_sparsity_pattern": [0.0] * 4,
            },
        ),
    ],
)
def test_other_ways_of_sharing_equal_stock(family, overrides, device):
    stock = tiny_model(family, **overrides)
    model, _ = load(stock, device=device)
    assert [layer.kv_source for layer in model.layers] == [None, None, 0, 1]
    assert_stock_logits(model, stock, 60, tolerance=1e-3)


@both
async def test_an_adapter_beside_the_base_model_with_drafts(family, device, tmp_path):
    stock = tiny_model(family).to(device)
    adapted = make_adapter(stock, tmp_path, lora_alpha=1)
    options = {"cache": kg.CacheConfig(max_tokens=512), "speculative": kg.ModelDraft(stock, 5)}
    async with kg.Engine.from_pretrained(stock, **options) as engine:
        await engine.load_adapter("a", tmp_path)
        oracles = {"a": adapted, None: stock}
        asks = (check(engine, name, oracle, PROMPT, 12) for name, oracle in oracles.items())
        first, second = await asyncio.gather(*asks)
    assert first.outputs[0].token_ids != second.outputs[0].token_ids
    assert 0 < engine.stats().accepted_tokens < engine.stats().draft_tokens


@both
async def test_fp8_equals_stock_with_rounded_keys_and_values(family, device):
    stock = tiny_model(family).to(device)
    scales = [FP8_SCALE] * stock.config.num_hidden_layers
    cache = kg.CacheConfig(max_tokens=512, kv_dtype=FP8, kv_scales=scales)
    async with kg.Engine.from_pretrained(stock, cache=cache) as engine:
        output = (await engine.generate(PROMPT, greedy(8))).outputs[0]
    keyword = "cache" if "cache" in signature(stock.forward).parameters else "past_key_values"
    expected = stock.generate(
        torch.tensor([PROMPT], device=device),
        max_new_tokens=8,
        do_sample=False,
        **{keyword: RoundingCache(config=stock.config)},
    )
    assert output.token_ids == expected[0, len(PROMPT) :].tolist()
