"""Which weights `quantization="int8"` rounds, and what it refuses."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from kvgrove import checks
from kvgrove.errors import InvalidArgumentError, UnsupportedModelError
from kvgrove.models.image_text import language_modules
from kvgrove.models.quantized_layers import has_quantized_layers

if TYPE_CHECKING:
    from transformers import PreTrainedModel

ID_SUFFIX = "+int8-2"
"""Part of the ids of stored blocks. The number grows with every change to the rounding."""

_ROUNDED_BYTES = 1 + 2 / 32
"""A weight, and its share of its group's scale."""

_STAYS_EXACT = re.compile(r"(^|\.)(gate|\w*router|indexer|lora_[AB])(\.|$)")
"""Layers that choose experts or tokens, where an error changes the choice, and PEFT's factors."""


def is_chosen(quantization: object) -> bool:
    """Check the option's value."""
    if quantization is None:
        return False
    checks.instance("quantization", quantization, str)
    if quantization != "int8":
        raise InvalidArgumentError(f"quantization must be 'int8' or None, not {quantization!r}")
    return True


def refuse_device(device: torch.device) -> None:
    if device.type != "cpu":
        raise UnsupportedModelError(
            f"quantization='int8' has kernels only for the CPU, and not for {device}: "
            "load a quantized checkpoint there"
        )


def refuse_module(module: torch.nn.Module) -> None:
    if has_quantized_layers(module):
        raise UnsupportedModelError("it is already quantized: leave out quantization='int8'")


def rounded_weights(module: Any) -> Iterator[torch.Tensor]:
    """Yield the weights of the language model's linear layers and stacked experts."""
    parts = set(language_modules(module))
    for path, part in module.named_modules():
        if part in parts and not _STAYS_EXACT.search(path):
            yield from [part.weight] if is_linear(part) else grouped_experts(part)


def rounded_bytes(module: "PreTrainedModel", itemsize: int) -> int:
    """Return the size of all weights, if those that are not rounded take `itemsize` each."""
    rounded = set(map(id, rounded_weights(module)))
    sizes = (
        weight.numel() * (_ROUNDED_BYTES if id(weight) in rounded else itemsize)
        for weight in module.parameters()
    )
    return round(sum(sizes))


def is_linear(part: torch.nn.Module) -> bool:
    from transformers.pytorch_utils import Conv1D

    return type(part) in (torch.nn.Linear, Conv1D) and "weight" in dict(part.named_parameters())


def grouped_experts(part: torch.nn.Module) -> list[torch.Tensor]:
    """Return the stacked weights of experts that follow transformers' common design."""
    if not hasattr(part, "is_transposed"):
        return []
    weights = part.named_parameters(recurse=False)
    return [weight for name, weight in weights if name.endswith("_proj") and weight.ndim == 3]
