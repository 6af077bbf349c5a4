"""Linear layers on the CPU, with weights that are packed for kvgrove's own kernel.

A matrix product first rearranges its weights for the processor's registers, and with few rows that
costs as much as the product. kvgrove's kernel keeps them rearranged, and with `quantization="int8"`
also rounded. Each parameter becomes a `PackedWeight` once it is packed, which frees its memory.
"""

import ctypes
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch

from kvgrove._native import CpuLinear, cpu_isas
from kvgrove.kernels.backend import DTYPES
from kvgrove.models import int8
from kvgrove.models.packed_weight import PackedWeight, as_rows, unpacked
from kvgrove.storage.memory import free_bytes

_FEW_ROWS = 128
"""With more, rearranging is a small part of the work."""

_MIN_WEIGHTS = 1 << 16
"""With fewer, the cost of a call outweighs the gain."""

_MAX_SHARE_OF_FREE_MEMORY = 0.25
"""For a second copy, of weights that cannot be replaced."""

_TRIM_BYTES = 32 << 20


class PackedWeights:
    """Makes a model's matrices. They stay valid through updates, each of which needs a `refresh`.

    Unless it `replaces` the module's parameters, the matrices are a second copy.
    """

    def __init__(self, module: torch.nn.Module, replaces: bool, is_int8: bool) -> None:
        self.is_int8 = is_int8
        self._replaces = replaces
        self._rounded = {id(weight) for weight in int8.rounded_weights(module)} if is_int8 else ()
        self._matrices: dict[tuple[int, ...], list[CpuLinear]] = {}
        self._places: dict[torch.nn.Module, tuple[CpuLinear, int]] = {}
        self._replaced: list[PackedWeight] = []
        self._copies: list[tuple[torch.Tensor, PackedWeight]] = []
        self._biases: list[tuple[torch.Tensor, CpuLinear, int]] = []
        self._untrimmed_bytes = 0

    def has_room(self, parts: Iterable[torch.nn.Module]) -> bool:
        """Say whether the matrices would take no more memory, or a small share of what is free."""
        if self._replaces or self.is_int8:
            return True
        size_bytes = sum(
            weight.nbytes
            for part in parts
            for weight in (part.parameters() if is_packable(part) else int8.grouped_experts(part))
        )
        return size_bytes <= _MAX_SHARE_OF_FREE_MEMORY * free_bytes(torch.device("cpu"))

    def linear(self, *linears: torch.nn.Module) -> CpuLinear:
        """Return linear layers that take the same input, with their outputs side by side."""
        if (key := tuple(map(id, linears))) not in self._matrices:
            weights = [linear.get_parameter("weight") for linear in linears]
            matrix = self._new_matrix(list(map(weight_and_bias, linears)), weights[0])
            self._matrices[key] = [matrix]
            for part, (linear, weight) in enumerate(zip(linears, weights, strict=True)):
                if isinstance(bias := getattr(linear, "bias", None), torch.Tensor):
                    self._biases.append((bias, matrix, part))
                # Another kind of module, such as a router, reads its weight whenever it runs.
                if is_linear := int8.is_linear(linear):
                    self._places.setdefault(linear, (matrix, part))
                self._follow(weight, [matrix], part, _is_transposed(linear), is_linear)
        return self._matrices[key][0]

    def experts(self, weight: torch.Tensor, is_transposed: bool = False) -> list[CpuLinear]:
        """Return a matrix for each of `[experts, outputs, inputs]`, or of its transpose."""
        if (key := (id(weight),)) not in self._matrices:
            self._matrices[key] = [
                self._new_matrix([(each, None)], weight)
                for each in (weight.detach().mT if is_transposed else weight.detach())
            ]
            self._follow(weight, self._matrices[key], 0, is_transposed, may_replace=True)
        return self._matrices[key]

    def redirect(self, parts: Iterable[torch.nn.Module], is_deterministic: bool) -> None:
        """Give a packed `forward` to the layers that have a matrix, and those that gain by one."""
        for part in parts:
            if part in self._places or (is_packable(part) and self._gains(part, is_deterministic)):
                if part not in self._places:
                    self.linear(part)
                is_always = is_deterministic or self.is_int8
                vars(part)["forward"] = PackedForward(part, *self._places[part], is_always)
            elif self.is_int8 and self._replaces:
                self._round_experts(part)
        self._trim()

    def refresh(self) -> None:
        """Follow a change of the parameters. Those that were replaced have packed themselves."""
        for weight, copy in self._copies:
            copy.copy_(weight)
        for bias, matrix, part in self._biases:
            matrix.set_bias(part, bias.detach().float())

    @contextmanager
    def keeping_reads(self) -> Iterator[None]:
        """Keep a dense copy of each weight that the model's code reads meanwhile, for all steps."""
        try:
            for weight in self._replaced:
                weight.keeps_reads = True
            yield
        finally:
            for weight in self._replaced:
                weight.keeps_reads = False

    def _round_experts(self, part: Any) -> None:
        for weight in int8.grouped_experts(part):
            self.experts(weight, part.is_transposed)

    def _gains(self, linear: torch.nn.Module, is_deterministic: bool) -> bool:
        weight = linear.get_parameter("weight")
        return is_deterministic or id(weight) in self._rounded or weight.numel() >= _MIN_WEIGHTS

    def _new_matrix(
        self, linears: list[tuple[torch.Tensor, torch.Tensor | None]], parameter: torch.Tensor
    ) -> CpuLinear:
        is_rounded = id(parameter) in self._rounded
        return CpuLinear(linears, cpu_isas()[0], torch.get_num_threads(), is_rounded)

    def _follow(
        self,
        weight: Any,
        matrices: Sequence[CpuLinear],
        part: int,
        is_transposed: bool,
        may_replace: bool,
    ) -> None:
        packed = PackedWeight.in_matrices(weight, matrices, part, is_transposed)
        packed.is_rounded = id(weight) in self._rounded
        if self._replaces and may_replace and not isinstance(weight, PackedWeight):
            with suppress(RuntimeError):  # Something holds a view of it, and would miss updates.
                torch.utils.swap_tensors(weight, packed)  # Ties and copies of the module follow.
                del packed
                self._replaced.append(weight)
                self._untrimmed_bytes += weight.nbytes
                if self._untrimmed_bytes >= _TRIM_BYTES:
                    self._trim()
                return
        self._copies.append((weight, packed))

    def _trim(self) -> None:
        """Have glibc return freed weights to the system. The matrices come from another heap."""
        if self._untrimmed_bytes and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)
        self._untrimmed_bytes = 0


class PackedForward:
    """The `forward` of a linear layer. Unless it `is_always` used, torch takes large steps."""

    def __init__(
        self, linear: torch.nn.Module, matrix: CpuLinear, part: int, is_always: bool
    ) -> None:
        self._stock, self._matrix, self._part = linear.forward, matrix, part
        self._is_always = is_always
        weight = linear.get_parameter("weight")
        self._dtype = weight.dtype
        self._outputs, self._inputs = weight.shape[:: -1 if _is_transposed(linear) else 1]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        rows = math.prod(x.shape[:-1])
        is_plain = x.dtype == self._dtype and not x.requires_grad and x.shape[-1] == self._inputs
        if is_plain and not rows:
            return x.new_empty(*x.shape[:-1], self._outputs)
        if not (is_plain and (self._is_always or rows <= max_rows(self._dtype))):
            stock: torch.Tensor = self._stock(x)
            return stock
        y = self._matrix.apply(self._part, x.reshape(rows, -1), torch.get_num_threads())
        return as_rows(y, self._dtype).view(*x.shape[:-1], self._outputs)


def is_packable(part: torch.nn.Module) -> bool:
    return is_plain_linear(part) and part.get_parameter("weight").is_cpu


def is_plain_linear(part: torch.nn.Module) -> bool:
    """Say whether a module is a linear layer that does no more than its dense weight says."""
    return (
        int8.is_linear(part)
        and "forward" not in vars(part)
        and type(weight := part.get_parameter("weight")) in (torch.nn.Parameter, PackedWeight)
        and weight.layout == torch.strided
        and weight.numel() > 0
        and weight.dtype in DTYPES
    )


@cache
def max_rows(dtype: torch.dtype) -> int:
    """Return the most rows for which our kernel is the faster: torch's may have matrix units."""
    is_matched = cpu_isas()[0] != "portable"
    has_units = dtype != torch.float32 and torch.cpu._is_amx_tile_supported()  # noqa: SLF001
    return sys.maxsize if is_matched and not has_units else _FEW_ROWS


def weight_and_bias(linear: torch.nn.Module) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return `[outputs, inputs]`, and the bias in float32."""
    weight, bias = unpacked(linear.get_parameter("weight")).detach(), getattr(linear, "bias", None)
    weight = weight.T if _is_transposed(linear) else weight
    return weight, None if bias is None else bias.detach().float()


def _is_transposed(linear: torch.nn.Module) -> bool:
    from transformers.pytorch_utils import Conv1D

    return isinstance(linear, Conv1D)
