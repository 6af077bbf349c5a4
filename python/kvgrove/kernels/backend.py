"""What the cache asks of a back end, and the data that it hands over.

A *slot* is the place of one token: `block id * tokens_per_block + offset in the block`. A *row* is
one sequence, or one beam of it, in a step. Block 0 is reserved: it pads block tables, and like any
slot that holds no token of the row being computed it may contain anything, NaN included.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.errors import InvalidArgumentError

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
FP8 = torch.float8_e4m3fn

MIN_SHARING_ROWS = 8
"""In a CUDA graph, fewer rows read their common prefix one by one."""

RAGGED_TABLES = "block_table", "beam_table"
"""The int32 tables of a fixed plan that grow with the contexts. `DECODE` has only the first."""


@dataclass(frozen=True, slots=True)
class Pages:
    """One layer's K and V.

    `data` is `[blocks, elements per block]`. A block is contiguous: its K,
    `[heads, tokens, key_dim]`, followed by its V, `[heads, tokens, value_dim]`, so a kernel reads
    it front to back. Blocks may lie further apart than their size, with other layers' between them.
    The first starts on a 16-byte border.
    """

    data: torch.Tensor
    num_heads: int
    tokens_per_block: int
    key_dim: int
    value_dim: int

    _: KW_ONLY
    window: int | None = None
    """A query at `p` sees the positions above `p - window`, and those below `sink_tokens`. A block
    that holds neither for any query of a row may be the reserved one in that row's table."""

    sink_tokens: int = 0

    is_chunked: bool = False
    """Whether the window begins at `p - p % window` instead. There are then no sink tokens."""

    is_latent: bool = False
    """Whether a block has no V, and a value is the first `value_dim` elements of its key. A latent
    has one head, of up to 1,024 elements. Other heads have up to 512."""

    scales: tuple[float, float] = (1.0, 1.0)
    """If `data` is FP8, it holds K and V divided by these, saturated. A latent has the first."""

    is_deterministic: bool = False
    """Whether attention must sum in a fixed order. The bits of a token's result then depend only on
    its query, its position and the K and V that it sees, and not on the rest of the step."""

    def views(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return K and V as strided views, each `[blocks, tokens, heads, dim]`."""
        heads, tokens = self.num_heads, self.tokens_per_block
        border = heads * tokens * self.key_dim
        keys = self.data[:, :border].unflatten(1, (heads, tokens, self.key_dim))
        if self.is_latent:
            return keys.transpose(1, 2), keys.transpose(1, 2)[..., : self.value_dim]
        values = self.data[:, border:].unflatten(1, (heads, tokens, self.value_dim))
        return keys.transpose(1, 2), values.transpose(1, 2)


@dataclass(frozen=True, slots=True)
class Indirection:
    """Where beams find their histories, since reordering them moves no K or V.

    Row `r` reads a position `p >= starts[r]` through row `table[r, p - starts[r]]` of the block
    table, and earlier positions through its own. A beam has one query, and starts on a block
    border. Any other row starts at its length, so it never looks here.
    """

    table: NDArray[np.int32]
    starts: NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class Trees:
    """Draft tokens that lie in consecutive slots, but each continue some of those before them.

    From the place `starts[r]` on, row `r` holds up to 64 draft tokens. The query of one sees the
    place `starts[r] + j` if bit `j` of its mask is set, as its own bit is, and no window applies to
    those. It sees earlier places as a query at its `positions` entry would. Other queries are plain
    causal ones, and a row without drafts starts at its length. A row with drafts is no beam.
    """

    starts: NDArray[np.int32]

    masks: NDArray[np.uint64]
    """`[tokens]`. It is 0 for a token that is no draft. A draft's own bit is its highest."""

    positions: NDArray[np.int32]
    """`[tokens]`. A draft token's is at least `starts[r]`, and at most its place."""


@dataclass(frozen=True, slots=True)
class Rows:
    """A step's rows, in contiguous host arrays that nobody else changes."""

    query_starts: NDArray[np.int32]
    """`[rows + 1]`: where each row's tokens begin in the packed batch. No row is empty."""

    seq_lens: NDArray[np.int32]
    """`[rows]`, the step's tokens included. They are the row's last positions."""

    block_table: NDArray[np.int32]
    """`[rows or more, blocks]`. Rows past the step's own hold the blocks of dropped beams."""

    slots: NDArray[np.int64]
    """`[tokens]`: where each token's K and V go."""

    shared_prefixes: NDArray[np.int32]
    """`[n, 3]`: first row, number of rows (2 or more), and tokens that these rows have in common.

    The ranges ascend and do not overlap. Their rows have one query each, and the common tokens
    are one or more whole blocks that lie before every query and every indirection. This is a hint
    for speed: a kernel may read those blocks once for all the rows. Under a window, a row's table
    need hold only the common blocks that the row itself sees.
    """

    indirection: Indirection | None
    trees: Trees | None = None


class StepKind(IntEnum):
    """Which steps one CUDA graph can replay. Each kind includes those before it, and costs more."""

    DECODE = 0
    """Rows of one token, each of which reads its whole context itself."""

    SHARED = 1
    """Also beams, and common prefixes that are read once."""

    MIXED = 2
    """Also drafts and prefills."""

    @classmethod
    def of(cls, rows: Rows) -> "StepKind":
        """Return the cheapest kind that runs a step at its full speed."""
        if rows.trees is not None or len(rows.slots) > len(rows.seq_lens):
            return cls.MIXED
        is_sharing = (rows.shared_prefixes[:, 1] >= MIN_SHARING_ROWS).any()
        return cls.SHARED if is_sharing or rows.indirection is not None else cls.DECODE


class StepKernels(Protocol):
    """The kernels of one step.

    Tensors are `[tokens, heads, dim]`, of the kernels' dtype, on the pool's device, and detached.
    Their shapes have been checked. They may have any strides and any alignment.
    """

    def write(self, layer: int, k: torch.Tensor, v: torch.Tensor | None) -> None:
        """Store the step's K and V in their slots. `v` is `None` if the layer is a latent.

        FP8 pages get the bits of `(x.float() / scale).clamp(-448, 448).to(FP8)`.
        """

    @property
    def non_finite_flags(self) -> torch.Tensor | None:
        """`[tokens]` on the device, and not 0 where `write` was given a NaN or an infinity.

        It waits for nothing, and may be `None` if there is known to be no such token.
        """

    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        scale: float,
        softcap: float | None,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return causal attention over the stored K and V, `[tokens, query heads, value_dim]`.

        Query head `h` reads KV head `h // (query heads // KV heads)`. A score is `scale * q @ k`,
        then `softcap * tanh(score / softcap)`. `sinks` is contiguous float32 `[query heads]`, and
        may hold minus infinity. It adds `exp(sinks[h])` to the softmax's denominator.
        """


class RmsNorm(NamedTuple):
    weight: torch.Tensor
    epsilon: float


class FusedStepKernels(StepKernels, Protocol):
    """What a GPU's back end adds for Llama-style layers. Each call is one launch."""

    def rotate_and_write(
        self,
        layer: int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        rotation: tuple[torch.Tensor, torch.Tensor],
        norms: tuple[RmsNorm, RmsNorm] | None = None,
    ) -> torch.Tensor:
        """Rotate Q and K, `write` K and V, and return Q.

        `rotation` is the cosines and the sines, each `[tokens, dim]`. Dim `i` turns with dim
        `i + dim / 2`, by angle `i`. `norms` are first applied to each head of Q and of K.
        """

    def silu_and_mul(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        """Return `silu(gate) * up`. Each is `[tokens, width]`."""


class Kernels(Protocol):
    """A back end, made from the `Pages` of some layers and the dtype of Q, K, V and the result.

    The layers agree in dtype, blocks, tokens per block, window, sink tokens and determinism, and
    may differ in all else. Threads may run different steps at once.
    """

    @property
    def arithmetic(self) -> str:
        """Back ends that agree in this give the same bits for deterministic pages."""

    def plan(self, rows: Rows) -> StepKernels:
        """Do the work that all the layers of a step share."""

    def tables(self, rows: Rows, kind: StepKind = StepKind.DECODE) -> dict[str, NDArray[Any]]:
        """Return what `plan_fixed` needs on the device, for a step that `kind` includes.

        Their shapes depend only on the kind and the number of tokens, except in `RAGGED_TABLES`.
        """

    def plan_fixed(self, rows: Rows, tables: Mapping[str, torch.Tensor]) -> StepKernels:
        """Plan a step whose `tables` have been copied to these tensors, on the current stream.

        A CUDA graph can capture its kernels, and then runs whichever step the tensors hold. One
        of `RAGGED_TABLES` may lie in the first rows and columns of a larger, contiguous tensor.
        """

    def catch_up(self) -> None:
        """Put the current stream's later work behind all the kernels that have been queued."""

    def copy_slots(self, pairs: NDArray[np.int64]) -> None:
        """Copy single tokens in every layer. `pairs` is `[n, 2]`: source, destination.

        No destination is also a source, or a destination twice.
        """

    def move_slots(self, pairs: NDArray[np.int64], starts: NDArray[np.int64]) -> None:
        """Copy single tokens in every layer, in runs. `starts` is `[runs + 1]`, into `pairs`.

        Within a run the copies take effect in order, so a slot may be one pair's source and a later
        pair's destination. No run writes a slot that another one touches. A run may be empty.
        """


class Mover(Protocol):
    """Copies of whole blocks, made from planes. It knows nothing of what they hold.

    A *plane* is contiguous uint8 `[blocks, width]`, of any width, and starts on a 256-byte border.
    Here a *row* is one block of all planes, end to end. A call with an index out of range raises
    `InvalidArgumentError`, and writes nothing.
    """

    num_blocks: int
    """The blocks of a plane, the reserved one included."""

    row_bytes: int

    def copy_blocks(self, pairs: NDArray[np.int64]) -> None:
        """Copy blocks in every plane, in order with the `Kernels` of the same memory.

        `pairs` is `[n, 2]`: source, destination. No destination is also a source, or a destination
        twice.
        """

    def pack(self, pairs: NDArray[np.int64], rows: torch.Tensor) -> None:
        """Copy blocks to rows. `pairs` is `[n, 2]`: block, row. No row appears twice.

        `rows` is contiguous uint8 `[m, row_bytes]`, on the planes' device. The copy runs beside the
        model: on the calling thread alone, or on its current stream, which waits for no other.
        """

    def unpack(self, pairs: NDArray[np.int64], rows: torch.Tensor) -> None:
        """Copy rows to blocks, with the arguments of `pack`. No block appears twice."""


def kernels_for(pages: Sequence[Pages], dtype: torch.dtype | None = None) -> Kernels:
    """Return the kernels of the device that the pages lie on.

    `dtype` is that of Q, K, V and the result. It is the pages' own, unless they are FP8.
    """
    dtype = dtype or pages[0].data.dtype
    if pages[0].data.is_cuda:
        from kvgrove.kernels.cuda.backend import CudaKernels  # It needs the `cuda` extra.

        return CudaKernels(pages, dtype)
    from kvgrove.kernels.cpu import CpuKernels  # Each back end imports this module.

    return CpuKernels(pages, dtype)


def mover_for(planes: Sequence[torch.Tensor]) -> Mover:
    """Return the mover of the device that the planes lie on."""
    if any(plane.is_cuda for plane in planes):
        from kvgrove.kernels.cuda.backend import CudaMover

        return CudaMover(planes)
    from kvgrove.kernels.cpu import CpuMover

    return CpuMover(planes)


def require_alive(device: torch.device) -> None:
    """Raise `DeviceError` if a kernel has faulted on the device. This waits for the stream."""
    if device.type == "cuda":
        from kvgrove.kernels.cuda.driver import open_gpu

        open_gpu(device).require_alive()


def is_capturing() -> bool:
    """Say whether the calling thread's current stream is being captured into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def measure_planes(planes: Sequence[torch.Tensor]) -> tuple[int, int]:
    """Return the number of blocks and the bytes of a row, if these are planes of one pool."""
    if not planes:
        raise InvalidArgumentError("a mover needs a plane")
    first = planes[0]
    for plane in planes:
        if not _is_bytes(plane, first.device) or len(plane) != len(first) or not plane.numel():
            raise InvalidArgumentError(
                "planes must be contiguous uint8 [blocks, width], not empty, and agree in blocks "
                f"and device: the first is {_describe(first)}, and one is {_describe(plane)}"
            )
    return len(first), sum(plane.shape[1] for plane in planes)


def check_rows(rows: torch.Tensor, row_bytes: int, device: torch.device) -> None:
    if not _is_bytes(rows, device) or rows.shape[1] != row_bytes:
        raise InvalidArgumentError(
            f"rows must be contiguous uint8 [n, {row_bytes}] on {device}, not {_describe(rows)}"
        )


def check_pairs(pairs: NDArray[np.int64], num_blocks: int, other: str, num_others: int) -> None:
    """Check pairs of a block and another thing."""
    if pairs.dtype != np.int64 or pairs.shape[1:] != (2,):
        raise InvalidArgumentError(
            f"pairs must be int64 [n, 2], not {pairs.dtype} {list(pairs.shape)}"
        )
    counts = (num_blocks, num_others)
    outside = (pairs < 0) | (pairs >= counts)
    if outside.any():
        pair, side = np.argwhere(outside)[0]
        raise InvalidArgumentError(
            f"{other if side else 'block'} {pairs[pair, side]} is out of range: "
            f"there are {counts[side]}"
        )


def _is_bytes(x: torch.Tensor, device: torch.device) -> bool:
    return (x.dtype, x.ndim, x.device) == (torch.uint8, 2, device) and x.is_contiguous()


def _describe(x: torch.Tensor) -> str:
    return f"{x.dtype} {list(x.shape)} with strides {list(x.stride())} on {x.device}"
