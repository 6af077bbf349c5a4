"""Packed linear layers give stock answers, also after the weights have changed."""

import pytest
import torch

from kvgrove.models import cpu_linear
from kvgrove.models.loader import load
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


def test_nothing_is_packed_where_memory_is_short(monkeypatch):
    monkeypatch.setattr(cpu_linear, "free_bytes", lambda _: 4 << 20)
    stock = large_model("granite")
    model, _ = load(stock)
    assert packed_layers(model.module) == 0
    assert_stock_logits(model, stock, 20)
