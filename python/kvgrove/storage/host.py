"""The host's copy of a pool, and the copies between the two."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove import checks
from kvgrove.kernels.backend import Mover, check_pairs, check_rows
from kvgrove.kernels.cpu import CpuMover
from kvgrove.storage.memory import Memory, allocate_pinned

MAX_STAGING_BYTES = 256 << 20

_HOST = torch.device("cpu")


class Copier(Protocol):
    """Copies blocks between a pool and rows in host memory.

    Any thread may call `allocate` and `fence`. One thread makes the other calls, in order.
    `pairs` and `rows` are as for `Mover`, but the rows are in host memory, of any kind.
    """

    def allocate(self, count: int) -> torch.Tensor:
        """Return `count` rows in the memory that transfers are fastest with."""

    def fence(self) -> None:
        """Make later transfers wait for the work that this thread has queued on the device."""

    def read(self, pairs: NDArray[np.int64], rows: torch.Tensor) -> None:
        """Copy blocks to rows. On return the blocks may change; the rows may be on their way."""

    def write(self, pairs: NDArray[np.int64], rows: torch.Tensor) -> None:
        """Copy rows, as all earlier reads leave them, to blocks. On return they are there."""

    def write_pieces(self, blocks: list[int], pieces: list[memoryview]) -> None:
        """Do as `write` does, for the rows of several pieces of memory, end to end."""

    def drain(self) -> None:
        """Wait until the rows of all reads are there."""


def copier_for(mover: Mover, device: torch.device, row_bytes: int) -> Copier:
    """Return the copier for a mover whose planes lie on `device`."""
    if isinstance(mover, CpuMover):
        return CpuCopier(mover, row_bytes)
    return CudaCopier(mover, device, row_bytes)


class CpuCopier:
    """A `Copier` for a pool on the CPU. Each copy has ended when its call returns."""

    def __init__(self, mover: CpuMover, row_bytes: int) -> None:
        self._mover = mover
        self._row_bytes = row_bytes

    def allocate(self, count: int) -> torch.Tensor:
        return _new_rows(count, self._row_bytes)

    def fence(self) -> None:
        pass

    def read(self, pairs: NDArray[np.int64], rows: torch.Tensor) -> None:
        self._mover.pack(pairs, rows)

    def write(self, pairs: NDArray[np.int64], rows: torch.Tensor) -> None:
        self._mover.unpack(pairs, rows)

    def write_pieces(self, blocks: list[int], pieces: list[memoryview]) -> None:
        self._mover.unpack_pieces(blocks, pieces)

    def drain(self) -> None:
        pass


class Chunk(NamedTuple):
    """As much of a transfer as the staging buffer holds."""

    pairs: NDArray[np.int64]
    """`[n, 2]`: block, row of the staging buffer."""

    runs: list[tuple[slice, slice]]
    """Consecutive rows of the host, and where they are staged."""


def chunks(pairs: NDArray[np.int64], capacity: int) -> Iterator[Chunk]:
    """Cut a transfer into chunks of up to `capacity` rows. Each row is staged once, in order."""
    rows, ranks = np.unique(pairs[:, 1], return_inverse=True)
    for first in range(0, len(rows), capacity):
        staged = rows[first : first + capacity]
        borders = [0, *(np.flatnonzero(np.diff(staged) != 1) + 1).tolist(), len(staged)]
        runs = [
            (slice(int(staged[start]), int(staged[end - 1]) + 1), slice(start, end))
            for start, end in pairwise(borders)
        ]
        inside = (first <= ranks) & (ranks < first + capacity)
        yield Chunk(np.column_stack([pairs[inside, 0], ranks[inside] - first]), runs)


class CudaCopier:
    """Gathers blocks in a staging buffer, which crosses the bus in one copy for each run of rows.

    All of it runs on one side stream. That orders the uses of the buffer, and a write after reads.
    """

    def __init__(self, mover: Mover, device: torch.device, row_bytes: int) -> None:
        self._mover = mover
        self._device = device
        self._row_bytes = row_bytes
        # Its short kernels hold blocks up, so they go ahead of the model's. torch hands out 32
        # streams of each priority in turn, so at -1 this could be the one that captures graphs.
        self._stream = torch.cuda.Stream(device, priority=-2)
        self._fences: dict[int, torch.cuda.Event] = {}  # The latest of each stream.
        count = max(1, min(MAX_STAGING_BYTES // row_bytes, mover.num_blocks))
        # Once freed, torch reuses memory only behind the work of the stream that allocated it.
        with self._on_side_stream():
            staging = Memory(count * row_bytes, device, "the staging buffer of host transfers")
            self._staging = staging.bytes.view(count, row_bytes)
        self.fence()  # The pool may still be being zeroed.

    def allocate(self, count: int) -> torch.Tensor:
        return _new_rows(count, self._row_bytes, self._stream)

    def fence(self) -> None:
        stream = torch.cuda.current_stream(self._device)
        self._fences[stream.cuda_stream] = stream.record_event()

    def read(self, pairs: NDArray[np.int64], rows: torch.Tensor) -> None:
        self._begin(pairs, rows)
        packed = torch.cuda.Event(blocking=True)
        with self._on_side_stream():
            # Nothing would keep pageable rows alive under a copy that outlasts the call.
            is_pinned = rows.is_pinned()
            for chunk in chunks(pairs, len(self._staging)):
                self._mover.pack(chunk.pairs, self._staging)
                packed.record(self._stream)
                for host, staged in chunk.runs:
                    rows[host].copy_(self._staging[staged], non_blocking=is_pinned)
        packed.synchronize()

    def write(self, pairs: NDArray[np.int64], rows: torch.Tensor) -> None:
        self._begin(pairs, rows)
        with self._on_side_stream():
            if not rows.is_pinned():
                self.drain()  # The driver may read pageable rows at once, ahead of the stream.
            for chunk in chunks(pairs, len(self._staging)):
                for host, staged in chunk.runs:
                    self._staging[staged].copy_(rows[host], non_blocking=True)
                self._mover.unpack(chunk.pairs, self._staging)
        self.drain()

    def write_pieces(self, blocks: list[int], pieces: list[memoryview]) -> None:
        rows = torch.from_numpy(np.concatenate(pieces)).view(-1, self._row_bytes)
        self.write(np.column_stack([blocks, np.arange(len(blocks))]), rows)

    def drain(self) -> None:
        done = torch.cuda.Event(blocking=True)  # The thread sleeps, where it would spin.
        done.record(self._stream)
        done.synchronize()

    def _begin(self, pairs: NDArray[np.int64], rows: torch.Tensor) -> None:
        """Check a whole transfer before its first chunk, and queue it behind the fences."""
        check_rows(rows, self._row_bytes, _HOST)
        check_pairs(pairs, self._mover.num_blocks, "row", len(rows))
        while self._fences:
            self._stream.wait_event(self._fences.popitem()[1])

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        # The device and the stream are the thread's own. Inference mode may write to any tensor.
        with (
            torch.cuda.device(self._device),
            torch.cuda.stream(self._stream),
            torch.inference_mode(),
        ):
            yield


def _new_rows(count: int, row_bytes: int, stream: torch.cuda.Stream | None = None) -> torch.Tensor:
    """Return host rows, which are page-locked if a stream will copy them."""
    size_bytes = checks.integer("count", count) * row_bytes
    purpose = f"{count:,} blocks of {row_bytes:,} bytes"
    with torch.inference_mode(False):  # Or they could not be written outside it.
        if size_bytes == 0:
            memory = torch.empty(0, dtype=torch.uint8, device=_HOST)
        elif stream is not None:
            memory = allocate_pinned(size_bytes, stream, purpose)
        else:
            memory = Memory(size_bytes, _HOST, purpose).bytes
        return memory.view(count, row_bytes)


class RecordCopier(Protocol):
    """Copies the payloads of a store's records, each of which may have several blocks."""

    def copy_out(self, ids: list[int], on_host: bool, payloads: torch.Tensor) -> None: ...

    def copy_in(self, ids: list[int], payloads: list[memoryview]) -> None: ...


class HostPool:
    """The host tier's blocks or state slots, and the copies to and from the device and stores.

    The core numbers the slots after the blocks. `before` is how many ids come before this one's, on
    the device and on the host, and `counts` how many it has there.
    """

    def __init__(
        self, mover: Mover, device: torch.device, before: tuple[int, int], counts: tuple[int, int]
    ) -> None:
        self.copier = copier_for(mover, device, mover.row_bytes)
        self._host = self.copier.allocate(counts[1] and counts[1] + 1)
        self._before = before
        self._ids = before[0] + 1, before[0] + counts[0]

    def offload(self, pairs: NDArray[np.int64]) -> None:
        """Copy to the host those pairs of a device id and a host id that lie in this pool."""
        if len(own := self._own(pairs)):
            self.copier.read(own, self._host)

    def load(self, pairs: NDArray[np.int64]) -> None:
        if len(own := self._own(pairs)):
            self.copier.write(own, self._host)

    def copy_out(self, ids: list[int], on_host: bool, payloads: torch.Tensor) -> None:
        """Copy rows of either memory, end to end. They are there once the copier has drained."""
        rows, numbers = payloads.view(len(ids), -1), np.subtract(ids, self._before[on_host])
        if on_host:
            self.copier.drain()
            np.take(self._host.numpy(), numbers, axis=0, out=rows.numpy(), mode="clip")
        else:
            self.copier.read(np.column_stack([numbers, np.arange(len(ids))]), rows)

    def copy_in(self, ids: list[int], payloads: list[memoryview]) -> None:
        self.copier.write_pieces(np.subtract(ids, self._before[0]).tolist(), payloads)

    def records_of(self, groups: Sequence[int]) -> RecordCopier:
        """Return the copier of records that have a block of each of these groups."""
        return self

    def close(self) -> None:
        """Free the host's rows and the staging buffer. No transfer may be under way."""
        del self._host, self.copier

    def _own(self, pairs: NDArray[np.int64]) -> NDArray[np.int64]:
        first, last = self._ids
        return pairs[(first <= pairs[:, 0]) & (pairs[:, 0] <= last)] - self._before
