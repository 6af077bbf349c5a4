"""Linear layers on the CPU, with weights that are packed for kvgrove's own kernel.

A matrix product first rearranges its weights for the processor's registers, and with few rows that
costs as much as the product. kvgrove's kernel keeps them rearranged.
"""

import math
import sys
from collections.abc import Iterable
from functools import cache

import torch

from kvgrove._native import CpuLinear, cpu_isas
from kvgrove.kernels.backend import DTYPES
from kvgrove.storage.memory import free_bytes

_FEW_ROWS = 128
"""With more, rearranging is a small part of the work."""

_MIN_WEIGHTS = 1 << 16
"""With fewer, the cost of a call outweighs the gain."""

_MAX_SHARE_OF_FREE_MEMORY = 0.25


class PackedWeights:
    """Makes a model's matrices. After an update of the weights, ask it for each one again."""

    def linear(self, *linears: torch.nn.Module) -> CpuLinear:
        """Return linear layers that take the same input, with their outputs side by side."""
        return CpuLinear(list(map(weight_and_bias, linears)), *_settings())

    def experts(self, weight: torch.nn.Parameter) -> list[CpuLinear]:
        """Return a matrix of one part for each expert in `[experts, outputs, inputs]`."""
        return [CpuLinear([(each, None)], *_settings()) for each in weight.detach()]


def _settings() -> tuple[str, int]:
    return cpu_isas()[0], torch.get_num_threads()


class PackedForward:
    """Becomes the `forward` of one linear layer."""

    def __init__(self, linear: torch.nn.Module, is_deterministic: bool = False) -> None:
        self._linear, self._stock = linear, linear.forward
        self._is_deterministic = is_deterministic
        vars(linear)["forward"] = self
        self.refresh()

    def refresh(self) -> None:
        """Pack the weights again, since they have changed."""
        weight, bias = weight_and_bias(self._linear)
        self._packed = CpuLinear([(weight, bias)], *_settings())
        self._dtype, (self._outputs, self._inputs) = weight.dtype, weight.shape

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        rows = math.prod(x.shape[:-1])
        is_plain = x.dtype == self._dtype and not x.requires_grad and x.shape[-1] == self._inputs
        if not (is_plain and rows and (self._is_deterministic or rows <= max_rows(self._dtype))):
            stock: torch.Tensor = self._stock(x)
            return stock
        y = self._packed.apply(x.reshape(rows, -1), torch.get_num_threads())
        return torch.from_numpy(y).view(self._dtype).view(*x.shape[:-1], self._outputs)


def pack(parts: Iterable[torch.nn.Module]) -> list[PackedForward]:
    """Give the large linear layers among `parts` a packed `forward`, if there is room."""
    linears = [part for part in parts if is_packable(part) and _size(part) >= _MIN_WEIGHTS]
    return list(map(PackedForward, linears)) if has_room(linears) else []


def is_packable(part: torch.nn.Module) -> bool:
    return is_plain_linear(part) and part.get_parameter("weight").is_cpu


def is_plain_linear(part: torch.nn.Module) -> bool:
    """Say whether a module is a linear layer that does no more than its dense weight says."""
    from transformers.pytorch_utils import Conv1D

    return (
        type(part) in (torch.nn.Linear, Conv1D)
        and "forward" not in vars(part)
        and type(weight := part.weight) is torch.nn.Parameter
        and weight.layout == torch.strided
        and weight.numel() > 0
        and weight.dtype in DTYPES
    )


def has_room(linears: Iterable[torch.nn.Module]) -> bool:
    size_bytes = sum(linear.get_parameter("weight").nbytes for linear in linears)
    return size_bytes <= _MAX_SHARE_OF_FREE_MEMORY * free_bytes(torch.device("cpu"))


@cache
def max_rows(dtype: torch.dtype) -> int:
    """Return the most rows for which our kernel is the faster: torch's may have matrix units."""
    is_matched = cpu_isas()[0] != "portable"
    has_units = dtype != torch.float32 and torch.cpu._is_amx_tile_supported()  # noqa: SLF001
    return sys.maxsize if is_matched and not has_units else _FEW_ROWS


def weight_and_bias(linear: torch.nn.Module) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return `[outputs, inputs]`, and the bias in float32."""
    weight, bias = linear.get_parameter("weight").detach(), getattr(linear, "bias", None)
    weight = weight if isinstance(linear, torch.nn.Linear) else weight.T
    return weight, None if bias is None else bias.detach().float()


def _size(linear: torch.nn.Module) -> int:
    return linear.get_parameter("weight").numel()
