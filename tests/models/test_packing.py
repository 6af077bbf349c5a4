"""Packed linear layers give stock answers, follow updates, and replace the weights."""

import copy
import ctypes
import gc

import psutil
import pytest
import torch

from kvgrove.models import cpu_linear
from kvgrove.models.identity import checkpoint_id
from kvgrove.models.loader import load
from kvgrove.models.packed_weight import PackedWeight
from tests.models.paged import assert_stock_logits
from tests.tiny import tiny_model

LARGE = {"num_hidden_layers": 1, "hidden_size": 256, "initializer_range": 0.05}
FAMILIES = {
    "gpt2": ({}, 5),
    "granite": ({"intermediate_size": 260, "num_key_value_heads": 4, "mlp_bias": True}, 8),
}
"""Settings, and how many layers they make large enough: `Conv1D`s, and `Linear`s."""


def large_model(family, seed=0):
    model = tiny_model(family, seed=seed, **LARGE, **FAMILIES[family][0])
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # They begin as zeros.
            parameter.detach().normal_(std=0.5, generator=generator)
    return model


def packed_layers(module):
    forwards = (vars(part).get("forward") for part in module.modules())
    return sum(isinstance(forward, cpu_linear.PackedForward) for forward in forwards)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("max_rows", [8, 1000])
def test_a_packed_model_equals_stock(family, max_rows, monkeypatch):
    monkeypatch.setattr(cpu_linear, "max_rows", lambda _: max_rows)
    stock = large_model(family)
    model, _ = load(stock)
    assert (packed_layers(model.module), packed_layers(stock)) == (FAMILIES[family][1], 0)
    assert_stock_logits(model, stock, 220)


@pytest.mark.parametrize("family", FAMILIES)
def test_new_weights_are_packed_again(family):
    model, _ = load(large_model(family))
    new = large_model(family, seed=1)
    model.load_weights(new.state_dict())
    assert packed_layers(model.module) == FAMILIES[family][1]
    assert_stock_logits(model, new, 20)


@pytest.mark.parametrize("is_shared", [False, True])
def test_only_a_second_copy_needs_room(is_shared, monkeypatch):
    monkeypatch.setattr(cpu_linear, "free_bytes", lambda _: 4 << 20)
    stock = large_model("granite")
    model, _ = load(stock, share_weights=is_shared)
    assert packed_layers(model.module) == (0 if is_shared else 8)
    assert_stock_logits(model, stock, 20)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_packing_changes_no_bit_of_the_weights_or_of_their_id(family, dtype):
    # In float32 the first fits bfloat16, and the second does not.
    first = tiny_model(family, **LARGE).bfloat16().to(dtype)
    second = tiny_model(family, seed=1, **LARGE).to(dtype)
    model, _ = load(first)
    assert isinstance(model.module.get_output_embeddings().weight, PackedWeight)
    for name in ["lm_head.weight", *second.state_dict()]:
        assert model.digest().startswith(checkpoint_id(first))
        model.load_weights({name: second.state_dict()[name]})
        first.load_state_dict({name: second.state_dict()[name]}, strict=False)
    assert model.digest().startswith(checkpoint_id(second))


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_empty_weights_are_not_taken_for_tied_ones():
    first, new = (
        tiny_model("qwen2_moe", seed=seed, shared_expert_intermediate_size=0) for seed in (0, 1)
    )
    model, _ = load(first)
    model.load_weights(new.state_dict())
    assert_stock_logits(model, new, 20)


def resident_bytes():
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return psutil.Process().memory_info().rss


@pytest.mark.parametrize(
    ("dtype", "quantization", "weight_bytes"),
    [(torch.float32, None, 4), (torch.bfloat16, None, 2), (torch.bfloat16, "int8", 1)],
)
def test_the_weights_are_in_memory_once(dtype, quantization, weight_bytes, wide_model):
    stock = copy.deepcopy(wide_model).to(dtype)
    load(tiny_model("llama").to(dtype), quantization=quantization)  # It makes the first imports.
    before = resident_bytes()
    model, _ = load(stock, quantization=quantization)
    assert model.fused
    # A second copy would take at least two more bytes for each weight.
    assert resident_bytes() - before < (weight_bytes + 1.5) * stock.num_parameters()


@pytest.fixture(scope="module")
def wide_model():
    return tiny_model("llama", hidden_size=512, intermediate_size=2048, num_hidden_layers=10)
