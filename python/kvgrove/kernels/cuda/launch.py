"""Turns the calls of the kernel interface into grids and arguments.

Kernels run on the calling thread's current stream. A `StreamSerializer` keeps them in call order.

The tensors made here are freed while their kernels are still queued. That is safe, since torch
reuses their memory only for later work on the stream that both were given to.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.errors import InvalidArgumentError
from kvgrove.kernels.backend import (
    FP8,
    MIN_SHARING_ROWS,
    Indirection,
    Pages,
    RmsNorm,
    Rows,
    StepKind,
    check_pairs,
    check_rows,
    measure_planes,
)
from kvgrove.kernels.cuda import compiler, deterministic
from kvgrove.kernels.cuda.driver import Gpu, Library, StreamSerializer, Upload, serializer_for
from kvgrove.kernels.cuda.programs import (
    COPY_SLOTS,
    GATE_ELEMENTS,
    MERGE_PARTS,
    MOVE_PIECES,
    QUANTIZE_SLOTS,
    ROTATE_AND_WRITE,
    SILU_AND_MUL,
    WARP,
    WRITE_SLOTS,
    AttentionArguments,
    CopyArguments,
    GateArguments,
    Layer,
    MoveArguments,
    RotateArguments,
    Shape,
    Source,
    Tiling,
    WriteArguments,
)
from kvgrove.kernels.cuda.tasks import (
    MIN_SHARED_QUERIES,
    Schedule,
    Window,
    enlarged,
    fixed_parts,
    fixed_schedule,
    schedule,
)

_LATENT_GROUP = 4
"""A latent keeps the GPU as busy as one KV head for every so many of its query heads."""

_EXPONENT_BITS = {torch.float32: 0x7F800000, torch.bfloat16: 0x7F807F80, torch.float16: 0x7C007C00}

PIECE_BYTES = 32 << 10
"""Planes are cut into pieces of at most this width, and a thread block copies one of one block."""

_Addresses = NDArray[np.int64]
"""`[pieces, 2]`: a piece's address in the first block or row, and the stride to the next."""


class HeadGrouping(NamedTuple):
    """What layers must have in common to share a plan. `group` is query heads per KV head."""

    group: int
    is_latent: bool


class Plan(NamedTuple):
    """The arguments that are the same in every layer, and the counts that size the grids."""

    arguments: AttentionArguments
    upload: Upload
    tiled_tasks: int
    decode_tasks: int
    merged_tokens: int
    parts: int


class Libraries(Protocol):
    """Where a launcher gets its programs."""

    def pages(self) -> Library: ...

    def quantizer(self, dtype: torch.dtype) -> Library: ...

    def fused_layer(self, dtype: torch.dtype, is_fp8: bool) -> Library: ...

    def attention(self, shape: Shape) -> tuple[Library, Tiling]: ...


class Launcher:
    """Implements `Kernels`, given the programs."""

    def __init__(
        self, gpu: Gpu, libraries: Libraries, pages: Sequence[Pages], dtype: torch.dtype
    ) -> None:
        self.gpu = gpu
        self.libraries = libraries
        self.pages = tuple(pages)
        self.dtype = dtype
        self.is_fp8 = pages[0].data.dtype == FP8
        self.multiprocessors: float = gpu.multiprocessors
        """Contexts are split until they keep this many multiprocessors busy."""

        self.pages_library = libraries.pages()
        self.writer = (
            (libraries.quantizer(dtype), QUANTIZE_SLOTS)
            if self.is_fp8
            else (self.pages_library, WRITE_SLOTS)
        )
        self._window = Window.of(pages[0])
        self._is_deterministic = pages[0].is_deterministic
        self._fewest_heads = min(layer.num_heads for layer in pages)
        # A fixed plan is made before any queries are known, so it assumes a common group.
        is_latent = all(layer.is_latent for layer in pages)
        group = 16 if is_latent else MIN_SHARED_QUERIES // MIN_SHARING_ROWS
        self._fixed_grouping = HeadGrouping(group, is_latent)
        self._serializer = serializer_for(gpu, [p.data for p in pages])
        self.launch = self._serializer.launch

    @property
    def arithmetic(self) -> str:
        # The shared memory decides which shapes get tensor cores.
        return (
            f"CUDA order {deterministic.ORDER_VERSION}, {self.gpu.architecture}, "
            f"{self.gpu.max_shared_bytes} shared bytes, NVRTC {compiler.version()}"
        )

    def plan(self, rows: Rows) -> "CudaStepKernels":
        plan = functools.cache(functools.partial(self._new_plan, rows))
        return CudaStepKernels(self, self.gpu.upload(**_write_tables(rows)), plan)

    def tables(self, rows: Rows, kind: StepKind = StepKind.DECODE) -> dict[str, NDArray[Any]]:
        needed = StepKind.of(replace(rows, shared_prefixes=rows.shared_prefixes[:0]))
        if kind < needed:
            raise InvalidArgumentError(f"a {kind.name} graph cannot run a {needed.name} step")
        if self._is_deterministic:
            work = deterministic.fixed_schedule(rows, kind, self._window)
        else:
            group, per_head = self._fixed_grouping.group, self._per_head(self._fixed_grouping)
            work = fixed_schedule(rows, kind, group, per_head, self._window)
        tables = _attention_tables(rows, work)
        if kind is not StepKind.DECODE:
            beams = rows.indirection or Indirection(np.zeros((1, 1), np.int32), rows.seq_lens)
            starts = enlarged(beams.starts, len(rows.slots))
            tables |= {"beam_table": beams.table, "beam_starts": starts}
        return _write_tables(rows) | tables

    def plan_fixed(self, rows: Rows, tables: Mapping[str, torch.Tensor]) -> "CudaStepKernels":
        upload, per_head = self.gpu.adopt(tables), self._per_head(self._fixed_grouping)
        parts = fixed_parts(len(tables.get("merged_tokens", ())), "tiled_tasks" in tables, per_head)
        plan = self._plan_of(upload, {name: table.shape for name, table in tables.items()}, parts)
        return CudaStepKernels(self, upload, lambda _: plan)

    def catch_up(self) -> None:
        self._serializer.catch_up()

    def copy_slots(self, pairs: NDArray[np.int64]) -> None:
        self.move_slots(pairs, np.arange(len(pairs) + 1, dtype=np.int64))

    def move_slots(self, pairs: NDArray[np.int64], starts: NDArray[np.int64]) -> None:
        if len(pairs) == 0:
            return
        layers = np.frombuffer(b"".join(bytes(_layer(pages)) for pages in self.pages), np.uint8)
        upload = self.gpu.upload(layers=layers, pairs=pairs, starts=starts)
        arguments = CopyArguments(**upload.addresses, num_layers=len(self.pages))
        grids = {COPY_SLOTS: (len(starts) - 1) * len(self.pages)}
        self.launch(self.pages_library, grids, arguments, upload)

    def _new_plan(self, rows: Rows, grouping: HeadGrouping) -> Plan:
        if self._is_deterministic:
            work = deterministic.schedule(rows, self._window)
        else:
            work = schedule(rows, grouping.group, self._per_head(grouping), self._window)
        tables = _attention_tables(rows, work)
        shapes = {name: table.shape for name, table in tables.items()}
        return self._plan_of(self.gpu.upload(**tables), shapes, int(work.part_starts[-1]))

    def _plan_of(self, upload: Upload, shapes: Mapping[str, Sequence[int]], parts: int) -> Plan:
        """Describe uploaded tables. It reads none of their content, which a replay changes."""
        addresses = upload.addresses
        arguments = AttentionArguments(
            **{name: addresses[name] for name in shapes if hasattr(AttentionArguments, name)},
            block_table_stride=shapes["block_table"][1],
            beam_table_stride=shapes.get("beam_table", (0, 0))[1],
            sink_tokens=self._window.sink_tokens,
        )
        tiled, decode, merged = (
            shapes.get(name, (0,))[0] for name in ("tiled_tasks", "decode_tasks", "merged_tokens")
        )
        return Plan(arguments, upload, tiled, decode, merged, parts)

    def _per_head(self, grouping: HeadGrouping) -> float:
        """Return the multiprocessors for each KV head."""
        weight = max(1, grouping.group / _LATENT_GROUP) if grouping.is_latent else 1
        return self.multiprocessors / self._fewest_heads / weight


class CudaStepKernels:
    """Implements `FusedStepKernels`."""

    def __init__(
        self, launcher: Launcher, slots: Upload, plan: Callable[[HeadGrouping], Plan]
    ) -> None:
        self._launcher = launcher
        self._slots = slots
        self._plan = plan
        self.non_finite_flags = slots.tensors["non_finite"].view(torch.int32)
        """`[tokens]`, on the device: 1 once K or V with a NaN or an infinity has been written."""

    def write(self, layer: int, k: torch.Tensor, v: torch.Tensor | None) -> None:
        launcher = self._launcher
        k = _with_rows_aligned(k, k.itemsize)
        v = k if v is None else _with_rows_aligned(v, v.itemsize)  # A latent's V has no bytes.
        library, kernel = launcher.writer
        arguments = self._write_arguments(launcher.pages[layer], k, v)
        launcher.launch(library, {kernel: len(k)}, arguments, self._slots)

    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        scale: float,
        softcap: float | None,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        launcher = self._launcher
        pages = launcher.pages[layer]
        num_tokens, num_heads, _ = q.shape
        shape = Shape.of(pages, launcher.dtype, num_heads // pages.num_heads)
        library, tiling = launcher.libraries.attention(shape)
        plan, decoding = (
            self._plan(HeadGrouping(shape.group, pages.is_latent)),
            shape.decoding(tiling),
        )

        q = _with_rows_aligned(q, math.gcd(16, pages.key_dim * q.itemsize))
        output = q.new_empty((num_tokens, num_heads, pages.value_dim))
        parts = q.new_empty((plan.parts, num_heads, shape.part_floats), dtype=torch.float32)
        arguments = AttentionArguments.from_buffer_copy(plan.arguments)
        arguments.pool, arguments.num_kv_heads = pages.data.data_ptr(), pages.num_heads
        arguments.block_stride = pages.data.stride(0)
        arguments.queries = q.data_ptr()
        arguments.sinks = None if sinks is None else sinks.data_ptr()
        arguments.query_token_stride, arguments.query_head_stride, _ = q.stride()
        arguments.output, arguments.parts = output.data_ptr(), parts.data_ptr()
        key_scale, arguments.value_scale = _scales(pages)
        arguments.scale, arguments.softcap = scale * key_scale, softcap or 0.0
        grids = {
            tiling.kernel: plan.tiled_tasks * pages.num_heads * tiling.thread_blocks(shape.group),
            decoding.kernel: plan.decode_tasks * pages.num_heads * decoding.thread_blocks,
            MERGE_PARTS: plan.merged_tokens * num_heads,
        }
        launcher.launch(library, grids, arguments, plan.upload)
        return output

    def rotate_and_write(
        self,
        layer: int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        rotation: tuple[torch.Tensor, torch.Tensor],
        norms: tuple[RmsNorm, RmsNorm] | None = None,
    ) -> torch.Tensor:
        launcher = self._launcher
        pages, num_tokens = launcher.pages[layer], len(self.non_finite_flags)
        _, num_heads, dim = q.shape
        # A model hands these over without the checks of `Step.attend`, perhaps for a foreign cache.
        given = q.dtype, q.device, k.shape, v.shape, False
        room = [(num_tokens, pages.num_heads, width) for width in (pages.key_dim, pages.value_dim)]
        if given != (launcher.dtype, pages.data.device, *room, pages.is_latent):
            raise InvalidArgumentError(
                f"the model's K and V are {q.dtype} {list(k.shape)} on {q.device}, but the cache "
                f"takes {launcher.dtype} {list(room[0])} and {list(room[1])} on {pages.data.device}"
            )
        q, k, v = (_with_rows_aligned(x, x.itemsize) for x in (q, k, v))
        cos, sin = (x.contiguous() for x in rotation)
        rotated = q.new_empty(q.shape)
        arguments = RotateArguments(
            write=self._write_arguments(pages, k, v),
            queries=_source(q),
            rotated=rotated.data_ptr(),
            cos=cos.data_ptr(),
            sin=sin.data_ptr(),
            num_query_heads=num_heads,
            dim=dim,
        )
        weights = [norm.weight.contiguous() for norm in norms or ()]
        if norms is not None:
            arguments.query_norm, arguments.key_norm = (weight.data_ptr() for weight in weights)
            arguments.query_epsilon, arguments.key_epsilon = (norm.epsilon for norm in norms)
        per_token = -(-(num_heads + pages.num_heads) * WARP // ROTATE_AND_WRITE.threads)
        library = launcher.libraries.fused_layer(launcher.dtype, launcher.is_fp8)
        launcher.launch(library, {ROTATE_AND_WRITE: num_tokens * per_token}, arguments, self._slots)
        return rotated

    def silu_and_mul(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        launcher, (num_tokens, width) = self._launcher, gate.shape
        gate, up = (x if x.stride(1) == 1 else x.contiguous() for x in (gate, up))
        output = gate.new_empty(gate.shape)
        arguments = GateArguments(
            gate.data_ptr(), up.data_ptr(), gate.stride(0), up.stride(0), output.data_ptr(), width
        )
        per_token = -(-width // (SILU_AND_MUL.threads * GATE_ELEMENTS))
        library = launcher.libraries.fused_layer(launcher.dtype, launcher.is_fp8)
        launcher.gpu.launch(library, {SILU_AND_MUL: num_tokens * per_token}, arguments)
        return output

    def _write_arguments(self, pages: Pages, k: torch.Tensor, v: torch.Tensor) -> WriteArguments:
        return WriteArguments(
            _layer(pages),
            _source(k),
            _source(v),
            self._slots.tensors["slots"].data_ptr(),
            self.non_finite_flags.data_ptr(),
            _EXPONENT_BITS[self._launcher.dtype],
            *_scales(pages),
        )


def _layer(pages: Pages) -> Layer:
    return Layer(
        data=pages.data.data_ptr(),
        block_stride_bytes=pages.data.stride(0) * pages.data.itemsize,
        num_heads=pages.num_heads,
        tokens_per_block=pages.tokens_per_block,
        key_bytes=pages.key_dim * pages.data.itemsize,
        value_bytes=0 if pages.is_latent else pages.value_dim * pages.data.itemsize,
    )


def _scales(pages: Pages) -> tuple[float, float]:
    """Return what the stored K and V are multiplied by."""
    if pages.data.dtype != FP8:
        return 1.0, 1.0
    return pages.scales[0], pages.scales[0 if pages.is_latent else 1]


def _source(x: torch.Tensor) -> Source:
    return Source(x.data_ptr(), x.stride(0) * x.itemsize, x.stride(1) * x.itemsize)


def _with_rows_aligned(x: torch.Tensor, alignment_bytes: int) -> torch.Tensor:
    """Return `x`, or a copy if its rows are not dense and aligned. A model's own seldom need it."""
    token_stride, head_stride, dim_stride = x.stride()
    address_bits = x.data_ptr() | (token_stride | head_stride) * x.itemsize
    if dim_stride == 1 and address_bits % alignment_bytes == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _write_tables(rows: Rows) -> dict[str, NDArray[Any]]:
    """Return the slots and zeroed non-finite flags, so that no kernel has to clear those."""
    return {"slots": rows.slots, "non_finite": np.zeros(len(rows.slots), np.int32)}


def _attention_tables(rows: Rows, work: Schedule) -> dict[str, NDArray[Any]]:
    """Return the tables that are not empty, by their names in `AttentionArguments`."""
    tables = {
        "decode_tasks": work.decode_tasks[:, None].view(np.int32),
        "tiled_tasks": work.tiled_tasks[:, None].view(np.int32),
        "part_starts": work.part_starts,
        "merged_tokens": work.merged_tokens,
        "listed_places": work.listed_places,
        "block_table": rows.block_table,
    }
    if (beams := rows.indirection) is not None:
        tables |= {"beam_table": beams.table, "beam_starts": beams.starts}
    return {name: table for name, table in tables.items() if table.size}


class MoveLauncher:
    """Implements `Mover`, given the program for pages.

    Addresses are read at each call, since a pool that was released comes back elsewhere.
    """

    def __init__(self, gpu: Gpu, planes: Sequence[torch.Tensor], library: Library) -> None:
        self.num_blocks, self.row_bytes = measure_planes(planes)
        self._gpu = gpu
        self._planes = tuple(planes)
        self._library = library
        self._serializer = serializer_for(gpu, planes)
        pieces = [
            (index, offset, min(PIECE_BYTES, plane.shape[1] - offset), plane.shape[1])
            for index, plane in enumerate(planes)
            for offset in range(0, plane.shape[1], PIECE_BYTES)
        ]
        self._plane_of, self._offsets, self._sizes, self._widths = np.array(pieces, np.int64).T

    def copy_blocks(self, pairs: NDArray[np.int64]) -> None:
        check_pairs(pairs, self.num_blocks, "block", self.num_blocks)
        blocks = self._in_blocks()
        self._move(self._serializer, pairs, blocks, blocks)

    def pack(self, pairs: NDArray[np.int64], rows: torch.Tensor) -> None:
        self._check(pairs, rows)
        self._move(self._gpu, pairs, self._in_blocks(), self._in_rows(rows))

    def unpack(self, pairs: NDArray[np.int64], rows: torch.Tensor) -> None:
        self._check(pairs, rows)
        self._move(self._gpu, pairs[:, ::-1], self._in_rows(rows), self._in_blocks())

    def _check(self, pairs: NDArray[np.int64], rows: torch.Tensor) -> None:
        check_rows(rows, self.row_bytes, self._planes[0].device)
        check_pairs(pairs, self.num_blocks, "row", len(rows))

    def _in_blocks(self) -> _Addresses:
        starts = np.array([plane.data_ptr() for plane in self._planes], np.int64)
        return np.column_stack([starts[self._plane_of] + self._offsets, self._widths])

    def _in_rows(self, rows: torch.Tensor) -> _Addresses:
        addresses = rows.data_ptr() + self._sizes.cumsum() - self._sizes
        return np.column_stack([addresses, np.full_like(addresses, self.row_bytes)])

    def _move(
        self,
        queue: StreamSerializer | Gpu,
        pairs: NDArray[np.int64],
        source: _Addresses,
        to: _Addresses,
    ) -> None:
        if len(pairs) == 0:
            return
        pieces = np.column_stack([source, to, self._sizes])  # Each is a `Piece`.
        upload = self._gpu.upload(pieces=pieces, pairs=pairs)
        arguments = MoveArguments(**upload.addresses, num_pieces=len(pieces))
        queue.launch(self._library, {MOVE_PIECES: len(pairs) * len(pieces)}, arguments, upload)
