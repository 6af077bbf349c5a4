"""PEFT models whose every trainable weight has moved, and a check that a module stays as it was."""

import copy
import warnings
from contextlib import contextmanager

import pytest
import torch

peft = pytest.importorskip("peft")


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"]} | options)


def trained(stock, config, seed=0, **other_configs):
    """Return a `PeftModel` on a copy of `stock`, in which the first adapter is the active one."""
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(seed)
        model = peft.get_peft_model(copy.deepcopy(stock), copy.deepcopy(config))
        for name, other in other_configs.items():
            model.add_adapter(name, copy.deepcopy(other))
        for name, weight in model.named_parameters():
            if weight.requires_grad or other_configs.keys() & name.split("."):
                weight.data += 0.1 * torch.randn(weight.shape).to(weight)
    return model.eval()


@contextmanager
def assert_untouched(module):
    """Compare each part's class and attributes, what its containers hold, and every weight."""

    def describe(value):
        if isinstance(value, dict):
            return {key: describe(item) for key, item in value.items()}
        return list(map(id, value)) if isinstance(value, list) else id(value)

    def state():
        parts = [(path, type(part), describe(vars(part))) for path, part in module.named_modules()]
        return parts, [weight.requires_grad for weight in module.parameters()]

    before, weights = state(), [weight.detach().clone() for weight in module.parameters()]
    yield
    assert state() == before
    assert all(map(torch.equal, module.parameters(), weights))
