"""The Rust core and the CPU kernels. Private: use the classes that `kvgrove` exports."""

from typing import final

import numpy as np
import torch
from numpy.typing import NDArray

__version__: str

# The books

# The CPU kernels

def cpu_isas() -> list[str]:
    """The instruction sets that this processor can run the kernels in, fastest first."""

@final
class CpuPool:
    """The pages of every layer. It keeps their arrays alive."""

    def __new__(
        cls,
        layers: list[tuple[NDArray[np.uint8], int, int, int]],
        dtype: str,
        tokens_per_block: int,
        isa: str,
    ) -> CpuPool:
        """A layer is its `[blocks, bytes per block]`, its heads, its key dim and its value dim."""

    def plan(
        self,
        query_starts: NDArray[np.int32],
        seq_lens: NDArray[np.int32],
        block_table: NDArray[np.int32],
        slots: NDArray[np.int64],
        shared_prefixes: NDArray[np.int32],
        indirection: tuple[NDArray[np.int32], NDArray[np.int32]] | None,
    ) -> CpuStep:
        """Copy and check the fields of `Rows`. `indirection` is its table and its starts."""

    def copy_blocks(self, pairs: NDArray[np.int64], threads: int) -> None:
        """Copy blocks in every layer, or none if one is out of range."""

    def copy_slots(self, pairs: NDArray[np.int64], threads: int) -> None:
        """Copy single tokens in every layer, or none if one is out of range."""

@final
class CpuStep:
    """A step whose indices have been checked. Tensors are `[tokens, heads, dim]`."""

    def write(self, layer: int, k: torch.Tensor, v: torch.Tensor, threads: int) -> None:
        """Store K and V in the step's slots."""

    def attend(
        self, layer: int, q: torch.Tensor, scale: float, softcap: float | None, threads: int
    ) -> NDArray[np.uint8]:
        """Return the bytes of the result, `[tokens, query heads, bytes per head]`."""
