"""Packed linear layers give stock answers, also after the weights have changed."""

import pytest
import torch

from kvgrove.models import packing
from kvgrove.models.loading import load
from tests.models.paged import assert_stock_logits
from tests.tiny import tiny_model

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")

LARGE = {
    "num_hidden_layers": 1,
    "hidden_size": 256,
    "intermediate_size": 260,
    "num_key_value_heads": 4,
    "initializer_range": 0.05,
}


def large_model(*, bias, seed=0):
    model = tiny_model("llama", seed=seed, attention_bias=bias, mlp_bias=bias, **LARGE)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # They begin as zeros.
            parameter.detach().normal_(std=0.5, generator=generator)
    return model


def packed_layers(module):
    return sum("forward" in vars(it) for it in module.modules() if type(it) is torch.nn.Linear)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("length", [20, 140])  # A step of 139 rows is too large to be packed.
def test_a_packed_model_equals_stock(bias, length):
    stock = large_model(bias=bias)
    model, _ = load(stock)
    assert (packed_layers(model.module), packed_layers(stock)) == (8, 0)
    assert_stock_logits(model, stock, length)


@pytest.mark.parametrize("bias", [False, True])
def test_new_weights_are_packed_again(bias):
    model, _ = load(large_model(bias=bias))
    new = large_model(bias=bias, seed=1)
    model.load_weights(new.state_dict())
    assert packed_layers(model.module) == 8
    assert_stock_logits(model, new, 20)


def test_nothing_is_packed_where_memory_is_short(monkeypatch):
    monkeypatch.setattr(packing, "free_bytes", lambda _: 4 << 20)
    stock = large_model(bias=False)
    model, _ = load(stock)
    assert packed_layers(model.module) == 0
    assert_stock_logits(model, stock, 20)
