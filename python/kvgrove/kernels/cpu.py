"""The CPU back end: the kernels of `rust/kernels`, on torch's threads and without the GIL."""

import ctypes
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove import checks
from kvgrove._native import CpuPlanes, CpuPool, CpuStep, cpu_arithmetic, cpu_isas
from kvgrove.errors import InvalidArgumentError
from kvgrove.kernels.backend import (
    FP8,
    Pages,
    Rows,
    StepKernels,
    StepKind,
    check_rows,
    measure_planes,
)

_OMP_PAUSE_SOFT = 1


def end_openmp_pool() -> None:
    """End the calling thread's OpenMP pool, which comes back if that thread needs it again."""
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


# A child would inherit GNU OpenMP's pool without its threads, and wait for them for ever.
os.register_at_fork(before=end_openmp_pool)


class CpuKernels:
    """`Kernels` for pages in host memory.

    `dtype` is that of Q, K, V and the result, by default the pages'. `isa` is one of the
    processor's instruction sets, by default the fastest.
    """

    def __init__(
        self, pages: Sequence[Pages], dtype: torch.dtype | None = None, *, isa: str | None = None
    ) -> None:
        kinds = {(p.data.device.type, p.data.dtype, p.tokens_per_block, _window(p)) for p in pages}
        if [device for device, *_ in kinds] != ["cpu"]:
            raise InvalidArgumentError(
                "the layers must be on the CPU, and agree in dtype, tokens per block, window and "
                f"sink tokens: {kinds}"
            )
        _, stored, tokens_per_block, window = kinds.pop()
        self._dtype, is_fp8 = dtype or stored, stored == FP8
        if self._dtype == FP8 or not (is_fp8 or stored == self._dtype):
            raise InvalidArgumentError(
                f"pages of {stored} cannot serve Q, K and V of {self._dtype}"
            )
        layers = [
            (
                _bytes(p),
                p.num_heads,
                p.key_dim,
                p.value_dim,
                p.is_latent,
                p.scales if is_fp8 else None,
            )
            for p in pages
        ]
        isa = isa or cpu_isas()[0]
        is_deterministic = any(p.is_deterministic for p in pages)
        self._pool = CpuPool(
            layers, str(self._dtype), tokens_per_block, window, isa, is_deterministic
        )
        self.arithmetic = cpu_arithmetic(isa)

    def plan(self, rows: Rows) -> StepKernels:
        beams, trees = rows.indirection, rows.trees
        step = self._pool.plan(
            rows.query_starts,
            rows.seq_lens,
            rows.block_table,
            rows.slots,
            rows.shared_prefixes,
            None if beams is None else (beams.table, beams.starts),
            None if trees is None else (trees.starts, trees.masks, trees.positions),
        )
        return CpuStepKernels(step, self._dtype)

    def tables(self, rows: Rows, kind: StepKind = StepKind.DECODE) -> dict[str, NDArray[Any]]:
        return {}

    def plan_fixed(self, rows: Rows, tables: Mapping[str, torch.Tensor]) -> StepKernels:
        return self.plan(rows)

    def catch_up(self) -> None:
        """Nothing is ever queued."""

    def copy_slots(self, pairs: NDArray[np.int64]) -> None:
        self._pool.copy_slots(pairs, torch.get_num_threads())

    def move_slots(self, pairs: NDArray[np.int64], starts: NDArray[np.int64]) -> None:
        self._pool.move_slots(pairs, starts, torch.get_num_threads())


class CpuMover:
    """`Mover` for planes in host memory."""

    def __init__(self, planes: Sequence[torch.Tensor]) -> None:
        self.num_blocks, self.row_bytes = measure_planes(planes)
        self._device = planes[0].device
        if self._device.type != "cpu":
            raise InvalidArgumentError(f"the planes must be on the CPU, not on {self._device}")
        self._planes = CpuPlanes([plane.numpy() for plane in planes])

    def copy_blocks(self, pairs: NDArray[np.int64]) -> None:
        self._planes.copy_blocks(np.ascontiguousarray(pairs), torch.get_num_threads())

    def pack(self, pairs: NDArray[np.int64], rows: torch.Tensor) -> None:
        check_rows(rows, self.row_bytes, self._device)
        self._planes.pack(np.ascontiguousarray(pairs), rows.numpy())

    def unpack(self, pairs: NDArray[np.int64], rows: torch.Tensor) -> None:
        check_rows(rows, self.row_bytes, self._device)
        self._planes.unpack(np.ascontiguousarray(pairs), rows.numpy())

    def unpack_pieces(self, blocks: list[int], pieces: list[memoryview]) -> None:
        """Copy the rows of all pieces, end to end, into as many blocks."""
        self._planes.unpack_pieces(blocks, pieces)


@dataclass(eq=False, slots=True)
class CpuStepKernels:
    """`StepKernels` for pages in host memory."""

    native: CpuStep
    _dtype: torch.dtype

    def write(self, layer: int, k: torch.Tensor, v: torch.Tensor | None) -> None:
        self.native.write(layer, k, v, torch.get_num_threads())

    @property
    def non_finite_flags(self) -> torch.Tensor | None:
        flags = self.native.non_finite()
        return None if flags is None else torch.from_numpy(flags)

    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        scale: float,
        softcap: float | None,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        out = self.native.attend(layer, q, scale, softcap, sinks, torch.get_num_threads())
        return torch.from_numpy(out).view(self._dtype)


def _window(pages: Pages) -> tuple[int, int, bool] | None:
    if pages.window is None:
        return None
    size = checks.integer("window", pages.window, 1)
    return size, checks.integer("sink_tokens", pages.sink_tokens), pages.is_chunked


def _bytes(pages: Pages) -> NDArray[np.uint8]:
    data = pages.data
    if data.ndim != 2 or data.stride(1) != 1:
        raise InvalidArgumentError(
            f"pages must be [blocks, elements] with contiguous blocks, not {tuple(data.shape)} "
            f"with strides {data.stride()}"
        )
    # Handing out a numpy view also forbids torch to resize the memory under it.
    return data.view(torch.uint8).numpy()
