"""A parameter whose only copy is in the packed matrices of kvgrove's CPU kernel.

It keeps its shape, its dtype and its place in the module, so digests, updates, adapters and the
model's own code treat it as any other. Most operations unpack it for as long as they run. Those
that a step needs work on the matrices: an embedding's lookup, and the products of routed experts.

Only a write to the whole parameter reaches the matrices. A view of it is a view of a copy.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_map_only

from kvgrove._native import CpuLinear, cpu_isas

_NEED_NO_VALUES = {
    *("shape", "dtype", "device", "layout", "ndim", "itemsize", "nbytes", "requires_grad", "grad"),
    *("grad_fn", "size", "dim", "numel", "element_size", "requires_grad_", "__len__", "_version"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
}
_TAKE_ITS_TYPE = torch.Tensor.to, torch.Tensor.type_as


class PackedWeight(torch.Tensor):
    """One part of a matrix, or with three dimensions, of a matrix for each expert.

    The last dimensions are `[outputs, inputs]`, or if it `is_transposed`, `[inputs, outputs]`.
    """

    matrices: Sequence[CpuLinear]
    part: int
    is_transposed: bool

    is_rounded = False
    """Whether the matrices have 8 bits for each value."""

    keeps_reads = False
    """Whether to keep the dense values when they are next read, because each step reads them."""

    _kept: torch.Tensor | None = None
    _is_param = True  # This makes it an instance of `Parameter`.

    @staticmethod
    def in_matrices(
        like: torch.Tensor, matrices: Sequence[CpuLinear], part: int, is_transposed: bool
    ) -> "PackedWeight":
        weight = torch.Tensor._make_wrapper_subclass(  # noqa: SLF001
            PackedWeight, like.shape, dtype=like.dtype, device=torch.device("cpu")
        )
        weight.matrices, weight.part, weight.is_transposed = matrices, part, is_transposed
        return weight

    def unpack(self) -> torch.Tensor:
        """Return the values, which must not be changed."""
        if self._kept is not None:
            return self._kept
        if self.ndim == 3:
            dense = torch.stack(list(map(self.unpack_matrix, self.matrices)))
        else:
            dense = self.unpack_matrix(self.matrices[0])
        if self.keeps_reads:
            self._kept = dense
        return dense

    def unpack_matrix(self, matrix: CpuLinear) -> torch.Tensor:
        dense = as_rows(matrix.weight(self.part, torch.get_num_threads()), self.dtype)
        return dense.T if self.is_transposed else dense

    def assign(self, value: torch.Tensor) -> Self:
        value = unpacked(value).detach().to("cpu", self.dtype).expand(self.shape)
        by_output = value.mT if self.is_transposed else value
        weights = by_output if self.ndim == 3 else [by_output]
        for matrix, weight in zip(self.matrices, weights, strict=True):
            matrix.set_weight(self.part, weight, torch.get_num_threads())
        if self._kept is not None:
            self._kept = None
            self._kept = self.unpack()
        return self

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        flat = np.ascontiguousarray(indices.numpy().reshape(-1), np.int64)
        rows = as_rows(self.matrices[0].rows(self.part, flat), self.dtype)
        return rows.view(*indices.shape, rows.shape[1])

    def first_outputs(self) -> torch.Tensor:
        """Return the first output's weights in each matrix, as `[matrices, inputs]`."""
        first = np.zeros(1, np.int64)
        return torch.cat([as_rows(one.rows(self.part, first), self.dtype) for one in self.matrices])

    def round_like(self, rows: torch.Tensor) -> torch.Tensor:
        """Return what would be kept of `[outputs, inputs]`, if they were some of its weights."""
        if not self.is_rounded:
            return rows
        threads = torch.get_num_threads()
        matrix = CpuLinear([(rows.to(self.dtype), None)], cpu_isas()[0], threads, is_int8=True)
        return as_rows(matrix.weight(0, threads), self.dtype)

    def by_expert(self, x: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        """Multiply each run of rows by its expert. Rows after the last run give zeros."""
        y = x.new_zeros(len(x), self.shape[2])
        for matrix, (start, end) in zip(self.matrices, pairwise([0, *ends.tolist()]), strict=True):
            if start < end:
                bits = matrix.apply(self.part, x[start:end].detach(), torch.get_num_threads())
                y[start:end] = as_rows(bits, x.dtype)
        return y

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "")
        is_first = bool(args) and isinstance(args[0], PackedWeight)
        with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001
            if (
                name in _NEED_NO_VALUES
                or (name.startswith("is_") and len(args) == 1)
                or (func in _TAKE_ITS_TYPE and not is_first)
            ):
                return func(*args, **kwargs)
            match name, args:
                case "detach" | "data", [PackedWeight() as weight]:
                    return weight
                case "copy_" | "data", [PackedWeight() as weight, value]:
                    return weight.assign(value)
                case "embedding", [indices, PackedWeight(is_transposed=False) as weight]:
                    if kwargs.get("max_norm") is None:
                        return weight.rows(indices)
                case "__getitem__", [PackedWeight(ndim=3) as weight, int() | torch.Tensor(ndim=0)]:
                    return weight.unpack_matrix(weight.matrices[args[1]])
                case "transpose", [PackedWeight(ndim=3) as weight, -2, -1]:
                    like = torch.empty(weight.shape, dtype=weight.dtype, device="meta").mT
                    return cls.in_matrices(
                        like, weight.matrices, weight.part, not weight.is_transposed
                    )
                case "_grouped_mm", [x, PackedWeight(ndim=3, is_transposed=True) as weight]:
                    if x.ndim == 2 and [k for k, v in kwargs.items() if v is not None] == ["offs"]:
                        return weight.by_expert(x, kwargs["offs"])
                case _, [PackedWeight() as weight, *rest] if _is_in_place(name):
                    dense = weight.unpack().clone()
                    _on_dense(func, [dense, *rest], kwargs)
                    return weight.assign(dense)
            return _on_dense(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _on_dense(func, args, kwargs or {})


def unpacked(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor that has memory of its own, packed or not."""
    return tensor.unpack() if isinstance(tensor, PackedWeight) else tensor


def holds(weight: torch.Tensor, value: torch.Tensor) -> bool:
    """Say whether a weight, packed or not, is what it would be if it were given `value`."""
    if isinstance(weight, PackedWeight) and weight.is_rounded:
        own, value = (each.mT if weight.is_transposed else each for each in (weight, value))
        return weight.round_like(value.flatten(0, -2)).equal(own.flatten(0, -2))
    return value.equal(weight.cpu())


def as_rows(bits: "NDArray[np.integer[Any]]", dtype: torch.dtype) -> torch.Tensor:
    """View a kernel's `[rows, 1, width]` result as `[rows, width]`."""
    return torch.from_numpy(bits[:, 0]).view(dtype)


def _is_in_place(name: str) -> bool:
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _on_dense(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(PackedWeight, PackedWeight.unpack, (args, kwargs))
    return func(*args, **kwargs)
