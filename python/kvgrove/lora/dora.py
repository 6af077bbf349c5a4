"""DoRA's scales: each output's magnitude, over the norm of its adapted weights.

The norm depends on the model's weights. So an adapter holds only magnitudes, and its scales are
found when a step first uses it, and again after the weights have changed.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from kvgrove.lora.targets import Target
from kvgrove.lora.weights import Weights
from kvgrove.models.quantized_layers import is_quantized

_CHUNK_ELEMENTS = 1 << 22
"""No more of a weight than this exists in float32 at a time."""


class Scales(NamedTuple):
    """A module's output becomes `output * scale + shift`, which leaves its bias as it was."""

    scale: torch.Tensor
    shift: torch.Tensor | None


def has_readable_weight(module: Any) -> bool:
    """Return whether a module's weight is dense, or of a quantized kind that can be made so."""
    return not is_quantized(module) or _dequantizer(getattr(module, "weight", None)) is not None


def _dequantizer(weight: Any) -> Callable[[], torch.Tensor] | None:
    if type(weight).__name__ == "Params4bit":
        from transformers.integrations.bitsandbytes import dequantize_bnb_weight

        return partial(dequantize_bnb_weight, weight)
    return weight.dequantize if type(weight).__module__.startswith("torchao.") else None


def _dense(weight: torch.Tensor) -> torch.Tensor:
    return dequantize() if (dequantize := _dequantizer(weight)) else weight


def find_scales(
    weights: Weights,
    targets: Mapping[str, Target],
    whole_norms: Callable[[str, torch.Tensor], torch.Tensor] = lambda _, norms: norms,
) -> dict[str, Scales]:
    """Return float32 scales by path, on the device of each module.

    `whole_norms` completes the norms of a module of which this rank has only some inputs.
    """
    scales = {}
    for path, magnitude in weights.magnitudes.items():
        target = targets[path]
        saved = weights.overrides[path].saved if path in weights.overrides else {}
        weight = saved["weight"] if "weight" in saved else _dense(target.module.weight)
        device = target.module.weight.device
        down, up = (factor.to(device, torch.float32) for factor in weights.modules[path])
        by_output = weight.T if target.is_transposed else weight
        count = max(1, _CHUNK_ELEMENTS // target.inputs)
        norms = [
            torch.addmm(rows.to(device, torch.float32), own, down).norm(dim=1)
            for rows, own in zip(by_output.split(count), up.T.split(count), strict=True)
        ]
        scale = magnitude.to(device) / whole_norms(path, torch.cat(norms))
        bias = saved.get("bias", getattr(target.module, "bias", None))
        scales[path] = Scales(scale, None if bias is None else (1 - scale) * bias.to(device))
    return scales
