"""Applies an adapter to the towers and projectors of an image-text model.

A tower runs on one image at a time, and all its rows have one adapter. So an adapter gets its own
copy of the modules, which shares the model's weights.
"""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import torch

from kvgrove.lora.dora import Scales, find_scales
from kvgrove.lora.targets import Target
from kvgrove.lora.weights import Weights
from kvgrove.models.lora import Factors
from kvgrove.models.weights import shallow_copy

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def adapted_copy(
    module: "PreTrainedModel", weights: Weights, targets: Mapping[str, Target]
) -> "PreTrainedModel":
    """Return a copy of a whole stock model that has an adapter's `weights` for its towers."""
    adapted, scales = shallow_copy(module), find_scales(weights, targets)
    for path, override in weights.overrides.items():
        for name, tensor in override.saved.items():
            vars(adapted.get_submodule(path))[name] = tensor.to(module.device)
    for path, factors in weights.modules.items():
        on_device = Factors(*(factor.to(module.device) for factor in factors))
        hook = partial(_add, on_device, scales.get(path))
        adapted.get_submodule(path).register_forward_hook(hook, prepend=True)
    return adapted


def _add(
    factors: Factors,
    scales: Scales | None,
    _module: torch.nn.Module,
    args: tuple[torch.Tensor, ...],
    y: torch.Tensor,
) -> torch.Tensor:
    y = y + (args[0].to(factors.down.dtype) @ factors.down.T @ factors.up).to(y.dtype)
    if scales is None:
        return y
    scaled = y * scales.scale
    return (scaled if scales.shift is None else scaled + scales.shift).to(y.dtype)
