"""Applies adapters to routed experts, whose weights are one parameter for all experts of a layer.

PEFT adds an adapter to the whole parameter in each pass, which reads every expert and serves one
adapter. Here the experts' products run once for the whole batch, and each token gains the low-rank
product of its adapter and its expert. That takes the place of the module's `forward`, so a module
is supported only if both give the same output without adapters.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch

from kvgrove.models.lora import (
    AdaptedModule,
    Factors,
    Groups,
    Rows,
    Stack,
    StackLayout,
    add_product,
)
from kvgrove.models.quantized_layers import is_quantized


def is_transposed(module: Any) -> bool:
    """Return whether the weights are `[experts, inputs, outputs]`."""
    return bool(getattr(module, "is_transposed", True))  # Only Llama 4's do not say.


def expert_parameters(module: Any) -> tuple[str, ...]:
    """Return the names of the weights before and after the activation, if these are experts."""
    names = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"
    weights = dict(module.named_parameters(recurse=False))
    return names if all(name in weights and weights[name].ndim == 3 for name in names) else ()


def gives_same_output(module: Any, args: Sequence[Any], expected: object) -> bool:
    """Return whether this file's code computes what the module did in one call."""
    if is_quantized(module):
        return False
    try:
        with torch.inference_mode():
            output = _forward(module, (), *args)
    except Exception:  # Each other design fails in its own way, and other modules still work.
        return False
    if not isinstance(expected, torch.Tensor) or output.shape != expected.shape:
        return False
    tolerance = max(1e-4, 4 * torch.finfo(expected.dtype).eps)
    return bool((output - expected).float().norm() <= tolerance * expected.float().norm())


class AdaptedExperts(AdaptedModule):
    """Stands in for the `forward` of a layer's experts."""

    def _overridden(
        self, groups: Groups, count: int, x: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if not (adapted := [group for group in groups if group[0].factors]):
            return super()._overridden(groups, count, x, *args, **kwargs)
        y = _forward(self._module, adapted, x, *args)
        saved = [group for group in groups if group[0].saved]
        return self._replace_rows(y, saved, count, x, *args, **kwargs)


def _forward(module: Any, groups: Groups, x: torch.Tensor, *routing: torch.Tensor) -> torch.Tensor:
    return _routed(module, groups, x, *routing) if routing else _unrouted(module, groups, x)


def _routed(
    module: Any, groups: Groups, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Run transformers' common design. `chosen` and `weights` are `[tokens, experts per token]`."""
    from transformers.integrations.moe import _grouped_linear

    experts, order = chosen.flatten().sort()
    places = order.argsort().view(chosen.shape)
    numbers = torch.arange(len(module.down_proj), device=x.device)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    is_foreign = None
    if getattr(module, "_is_expert_parallel", False):  # Other ranks' experts are numbered last.
        is_foreign = (experts == len(numbers))[:, None]
        experts = experts.clamp(max=len(numbers) - 1)
    own_places = [(override.factors, places[own].flatten()) for override, own in groups]

    def linear(name: str, inputs: torch.Tensor) -> torch.Tensor:
        bias = getattr(module, f"{name}_bias")[experts] if module.has_bias else None
        y = _grouped_linear(inputs, getattr(module, name), ends, bias, module.is_transposed)
        if is_foreign is not None:  # The product leaves their rows unwritten.
            y.masked_fill_(is_foreign, 0)
        for factors, own in own_places:
            if name in factors:
                y.index_add_(0, own, _product(inputs[own].to(y.dtype), experts[own], factors[name]))
        return y

    first, second = expert_parameters(module)
    activate: Callable[[torch.Tensor], torch.Tensor]
    activate = module._apply_gate if module.has_gate else module.act_fn  # noqa: SLF001
    y = linear(second, activate(linear(first, x[order // chosen.shape[1]])))
    if getattr(module, "has_post_expert_norm", False):
        y = module._apply_post_expert_norm(y, experts)  # noqa: SLF001
    return (y[places] * weights[..., None]).sum(dim=1).to(x.dtype)


def _unrouted(module: Any, groups: Groups, x: torch.Tensor) -> torch.Tensor:
    """Run Llama 4's design, in which each expert gets all tokens, and most of them as zeros."""

    def linear(name: str, inputs: torch.Tensor) -> torch.Tensor:
        y = torch.bmm(inputs, getattr(module, name))
        for override, own in groups:
            if factors := override.factors.get(name):
                y.index_add_(1, own, inputs[:, own] @ factors.down.mT @ factors.up)
        return y

    by_expert = x.view(len(module.down_proj), -1, x.shape[-1])
    gate, up = linear("gate_up_proj", by_expert).chunk(2, dim=-1)
    return linear("down_proj", up * module.act_fn(gate)).flatten(0, 1)


def _product(x: torch.Tensor, experts: torch.Tensor, factors: Factors) -> torch.Tensor:
    """Return the product of each row with its expert's factors."""
    down, up = factors
    if len(x) <= len(down):  # A copy for each row is then smaller than the factors of all experts.
        return (x[:, None] @ down[experts].mT @ up[experts])[:, 0]
    y, layout = x.new_zeros(len(x), up.shape[2]), _layout(*down.shape[:2], x.device)
    add_product(x, y, Stack(down.flatten(0, 1), up.flatten(0, 1), layout), Rows(experts))
    return y


@lru_cache(maxsize=16)
def _layout(experts: int, rank: int, device: torch.device) -> StackLayout:
    return StackLayout([rank] * experts, device)
