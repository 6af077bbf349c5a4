"""The host's view of the .cu files: their kernels, their constants and their structs.

Each kernel takes one struct by value, and runs on a one-dimensional grid, the only dimension that
may pass 65,535 thread blocks. The structs here mirror those in the sources, name for name.
"""

import math
from ctypes import Structure, c_double, c_float, c_int, c_longlong, c_uint, c_void_p
from dataclasses import KW_ONLY, dataclass

import torch

from kvgrove.kernels.backend import FP8, Pages

TILE = 64
"""The most tokens of a tiled task. The plain kernel takes so many queries and positions at once."""

# The queries and sums of more heads would not fit in a warp's registers.
_MAX_DECODE_HEADS = 8
_MAX_LATENT_HEADS = 2
_MAX_WIDE_HEADS = 2
_MAX_NARROW_DIM = 256  # Wider heads decode without tensor cores, whose sums would not fit either.
_MAX_MMA_SUMS = 256  # Nor would the sums of more dims, for a band of 16 queries.

GATE_ELEMENTS = 8
"""How many elements one thread of `SILU_AND_MUL` computes."""

WARP = 32
_MAX_DECODE_SHARED_BYTES = 72 << 10  # Two thread blocks fit a multiprocessor of an A100.
_MAX_LOAD_BYTES = 16
_ELEMENTS = {torch.float32: "float", torch.bfloat16: "__nv_bfloat16", torch.float16: "__half"}


class Layer(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("block_stride_bytes", c_longlong),
        ("num_heads", c_int),
        ("tokens_per_block", c_int),
        ("key_bytes", c_int),
        ("value_bytes", c_int),
    )


class Source(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("token_stride_bytes", c_longlong),
        ("head_stride_bytes", c_longlong),
    )


class WriteArguments(Structure):
    _fields_ = (
        ("layer", Layer),
        ("keys", Source),
        ("values", Source),
        ("slots", c_void_p),
        ("non_finite", c_void_p),
        ("exponent_bits", c_uint),
        ("key_scale", c_float),
        ("value_scale", c_float),
    )


class RotateArguments(Structure):
    _fields_ = (
        ("write", WriteArguments),
        ("queries", Source),
        ("rotated", c_void_p),
        ("cos", c_void_p),
        ("sin", c_void_p),
        ("query_norm", c_void_p),
        ("key_norm", c_void_p),
        ("query_epsilon", c_float),
        ("key_epsilon", c_float),
        ("num_query_heads", c_int),
        ("dim", c_int),
    )


class GateArguments(Structure):
    _fields_ = (
        ("gate", c_void_p),
        ("up", c_void_p),
        ("gate_stride", c_longlong),
        ("up_stride", c_longlong),
        ("output", c_void_p),
        ("width", c_int),
    )


class CopyArguments(Structure):
    _fields_ = (
        ("layers", c_void_p),
        ("pairs", c_void_p),
        ("starts", c_void_p),
        ("num_layers", c_int),
    )


class Piece(Structure):
    _fields_ = (
        ("from", c_void_p),
        ("from_stride_bytes", c_longlong),
        ("to", c_void_p),
        ("to_stride_bytes", c_longlong),
        ("size_bytes", c_longlong),
    )


class MoveArguments(Structure):
    _fields_ = (("pieces", c_void_p), ("pairs", c_void_p), ("num_pieces", c_int))


class Task(Structure):
    _fields_ = (
        ("row", c_int),
        ("first_token", c_int),
        ("num_tokens", c_int),
        ("position", c_int),
        ("begin", c_int),
        ("end", c_int),
        ("part", c_int),
        ("window", c_int),
        ("skipped", c_int),
        ("num_listed", c_int),
    )


class AttentionArguments(Structure):
    _fields_ = (
        ("decode_tasks", c_void_p),
        ("tiled_tasks", c_void_p),
        ("part_starts", c_void_p),
        ("merged_tokens", c_void_p),
        ("listed_places", c_void_p),
        ("block_table", c_void_p),
        ("beam_table", c_void_p),
        ("beam_starts", c_void_p),
        ("block_table_stride", c_longlong),
        ("beam_table_stride", c_longlong),
        ("pool", c_void_p),
        ("block_stride", c_longlong),
        ("queries", c_void_p),
        ("query_token_stride", c_longlong),
        ("query_head_stride", c_longlong),
        ("output", c_void_p),
        ("parts", c_void_p),
        ("sinks", c_void_p),
        ("num_kv_heads", c_int),
        ("sink_tokens", c_int),
        ("scale", c_float),
        ("value_scale", c_float),
        ("softcap", c_float),
    )


class SampleRow(Structure):
    _fields_ = (
        ("seed", c_longlong),
        ("top_p", c_double),
        ("logits_row", c_int),
        ("scores_row", c_int),
        ("counts_row", c_int),
        ("given_token", c_int),
        ("logprobs", c_int),
        ("sample", c_int),
        ("position", c_int),
        ("top_k", c_int),
        ("temperature", c_float),
        ("min_p", c_float),
        ("repetition_penalty", c_float),
        ("presence_penalty", c_float),
        ("frequency_penalty", c_float),
        ("is_processed", c_int),
        ("biases", c_int),
        ("prompt", c_int),
        ("answer", c_int),
        ("banned", c_int),
        ("mask", c_int),
        ("end", c_int),
    )


class SampleArguments(Structure):
    _fields_ = (
        ("rows", c_void_p),
        ("token_lists", c_void_p),
        ("previous_tokens", c_void_p),
        ("logits", c_void_p),
        ("logits_stride", c_longlong),
        ("scores", c_void_p),
        ("counts", c_void_p),
        ("tokens", c_void_p),
        ("logprobs", c_void_p),
        ("dtype", c_int),
        ("vocabulary", c_int),
        ("num_ranked", c_int),
    )


@dataclass(frozen=True, slots=True)
class Kernel:
    name: str
    threads: int
    arguments: type[Structure]
    shared_bytes: int = 0
    """Its dynamic shared memory."""


WRITE_SLOTS = Kernel("write_slots", 128, WriteArguments)
QUANTIZE_SLOTS = Kernel("quantize_slots", WRITE_SLOTS.threads, WriteArguments)
MOVE_PIECES = Kernel("move_pieces", WRITE_SLOTS.threads, MoveArguments)
COPY_SLOTS = Kernel("copy_slots", WRITE_SLOTS.threads, CopyArguments)
ROTATE_AND_WRITE = Kernel("rotate_and_write", 128, RotateArguments)
SILU_AND_MUL = Kernel("silu_and_mul", ROTATE_AND_WRITE.threads, GateArguments)
ATTEND_DECODE = Kernel("attend_decode", 128, AttentionArguments)
ATTEND_LATENT = Kernel("attend_latent", 256, AttentionArguments)
ATTEND_TILED = Kernel("attend_tiled", 256, AttentionArguments)
MERGE_PARTS = Kernel("merge_parts", 64, AttentionArguments)
SAMPLE_ROWS = Kernel("sample_rows", 1024, SampleArguments)


@dataclass(frozen=True, slots=True)
class Program:
    """What is compiled at once: a text that defines constants and includes .cu files."""

    text: str
    kernels: tuple[Kernel, ...]
    options: tuple[str, ...] = ()
    """What the compiler is told besides the usual."""


def _text(*files: str, **constants: object) -> str:
    lines = [f"#define {name} {value}\n" for name, value in constants.items()]
    return "".join(lines + [f'#include "{file}"\n' for file in files])


PAGES = Program(
    _text("pages.cu", COPY_THREADS=WRITE_SLOTS.threads), (WRITE_SLOTS, MOVE_PIECES, COPY_SLOTS)
)

SAMPLER = Program(_text("sample.cu", SAMPLE_THREADS=SAMPLE_ROWS.threads), (SAMPLE_ROWS,))


def quantizer(dtype: torch.dtype) -> Program:
    """Return the program that writes K and V of this dtype into pages of FP8."""
    text = _text("quantize.cu", ELEMENT=_ELEMENTS[dtype], COPY_THREADS=QUANTIZE_SLOTS.threads)
    return Program(text, (QUANTIZE_SLOTS,))


def fused_layer(dtype: torch.dtype, is_fp8: bool) -> Program:
    """Return the program for a Llama-style layer's rotation, cache write and activation."""
    text = _text(
        "layer.cu",
        ELEMENT=_ELEMENTS[dtype],
        IS_FP8=int(is_fp8),
        LAYER_THREADS=ROTATE_AND_WRITE.threads,
        GATE_ELEMENTS=GATE_ELEMENTS,
    )
    return Program(text, (ROTATE_AND_WRITE, SILU_AND_MUL))


@dataclass(frozen=True, slots=True)
class Decoding:
    """A kernel for decode tasks, and how it cuts a group of query heads."""

    file: str
    kernel: Kernel
    heads: int
    """The query heads of one warp."""

    thread_blocks: int
    """The thread blocks for one task and KV head."""


@dataclass(frozen=True, slots=True)
class Tiling:
    """A kernel for tiled tasks, and how it cuts them."""

    file: str
    kernel: Kernel
    queries: int
    """The queries of one thread block."""

    value_slices: int = 1
    constants: tuple[tuple[str, int], ...] = ()

    def thread_blocks(self, group: int) -> int:
        """Return how many it needs for one task and KV head."""
        return -(-TILE * group // self.queries) * self.value_slices


PLAIN = Tiling("tiled.cu", ATTEND_TILED, TILE)


@dataclass(frozen=True, slots=True)
class Shape:
    """What the attention kernels are specialised for."""

    dtype: torch.dtype
    """The dtype of the queries and the results."""

    key_dim: int
    value_dim: int
    tokens_per_block: int
    group: int
    """Query heads per KV head."""

    _: KW_ONLY
    is_windowed: bool = False
    is_latent: bool = False
    is_fp8: bool = False
    is_deterministic: bool = False
    block_alignment: int = _MAX_LOAD_BYTES
    """Every block starts at a multiple of so many elements."""

    @classmethod
    def of(cls, pages: Pages, dtype: torch.dtype, group: int) -> "Shape":
        return cls(
            dtype,
            pages.key_dim,
            pages.value_dim,
            pages.tokens_per_block,
            group,
            is_windowed=pages.window is not None,
            is_latent=pages.is_latent,
            is_fp8=pages.data.dtype == FP8,
            is_deterministic=pages.is_deterministic,
            block_alignment=math.gcd(pages.data.stride(0), _MAX_LOAD_BYTES // pages.data.itemsize),
        )

    @property
    def load_widths(self) -> tuple[int, int]:
        """The most elements of K, and of V, that one load can take and always be aligned."""
        # FP8 loads no more elements than the queries do, since each costs a lane registers.
        widest = math.gcd(self.block_alignment, _MAX_LOAD_BYTES // self.dtype.itemsize)
        if self.is_latent:
            return math.gcd(widest, self.key_dim), math.gcd(widest, self.key_dim)
        before_values = self.tokens_per_block * self.key_dim
        return math.gcd(widest, self.key_dim), math.gcd(widest, self.value_dim, before_values)

    def decoding(self, tiling: Tiling) -> Decoding:
        """Return the decode kernel that goes with a tiling: on tensor cores too, if it can be."""
        if self.is_latent:  # Each warp has heads of its own.
            warps = ATTEND_LATENT.threads // WARP
            slices = -(-self.group // (_MAX_LATENT_HEADS * warps))
            return Decoding("latent.cu", ATTEND_LATENT, -(-self.group // (slices * warps)), slices)
        itemsize = 1 if self.is_fp8 else self.dtype.itemsize
        is_wide = max(self.key_dim, self.value_dim) > _MAX_NARROW_DIM
        if is_wide or tiling == PLAIN or self.block_alignment * itemsize % _MAX_LOAD_BYTES:
            slices = -(-self.group // (_MAX_WIDE_HEADS if is_wide else _MAX_DECODE_HEADS))
            return Decoding("decode.cu", ATTEND_DECODE, -(-self.group // slices), slices)
        dims = self.key_dim + self.value_dim
        heads = 16 if self.group > 8 and dims <= _MAX_MMA_SUMS else 8
        run_bytes = WARP * (dims * itemsize + 2 * _MAX_LOAD_BYTES)
        warp_bytes = max(run_bytes, 4 * heads * self.part_floats)
        warps = 4 if 4 * warp_bytes <= _MAX_DECODE_SHARED_BYTES else 2
        kernel = Kernel("attend_decode_mma", warps * WARP, AttentionArguments, warps * warp_bytes)
        return Decoding("decode_mma.cu", kernel, heads, -(-self.group // heads))

    @property
    def part_floats(self) -> int:
        return self.value_dim + 2

    def tensor_tiling(self) -> Tiling | None:
        """Return the tiling on tensor cores, which take 16-bit rows of whole, aligned matrices."""
        value_slices = -(-self.value_dim // _MAX_MMA_SUMS)
        is_ragged = self.key_dim % 16 or self.value_dim % (16 * value_slices)
        if self.dtype.itemsize != 2 or self.load_widths != (8, 8) or is_ragged:
            return None
        dims = self.value_dim // value_slices
        # A second band in each warp halves the reads of shared memory, if a task can fill it.
        bands = 2 if self.group > 1 and 2 * dims <= _MAX_MMA_SUMS else 1
        queries, positions = bands * TILE, 64 if bands * dims <= 192 and self.key_dim <= 256 else 32
        elements = (queries + positions) * (self.key_dim + 8) + positions * (dims + 8)
        kernel = Kernel("attend_mma", 128, AttentionArguments, 2 * elements + 32 * positions)
        constants = {
            "MMA_QUERIES": queries,
            "MMA_POSITIONS": positions,
            "MMA_VALUE_DIM": dims,
            "SHARED_BYTES": kernel.shared_bytes,
        }
        return Tiling("mma.cu", kernel, queries, value_slices, tuple(constants.items()))

    def program(self, tiling: Tiling = PLAIN) -> Program:
        (key_width, value_width), decoding = self.load_widths, self.decoding(tiling)
        files = [tiling.file] if self.is_deterministic else [decoding.file, tiling.file, "merge.cu"]
        text = _text(
            *files,
            ELEMENT=_ELEMENTS[self.dtype],
            IS_WINDOWED=int(self.is_windowed),
            IS_LATENT=int(self.is_latent),
            IS_FP8=int(self.is_fp8),
            IS_DETERMINISTIC=int(self.is_deterministic),
            KEY_DIM=self.key_dim,
            VALUE_DIM=self.value_dim,
            KEY_WIDTH=key_width,
            VALUE_WIDTH=value_width,
            TOKENS_PER_BLOCK=self.tokens_per_block,
            GROUP=self.group,
            TILE=TILE,
            DECODE_HEADS=decoding.heads,
            DECODE_SHARED_BYTES=decoding.kernel.shared_bytes,
            DECODE_THREADS=decoding.kernel.threads,
            TILED_THREADS=tiling.kernel.threads,
            MERGE_THREADS=MERGE_PARTS.threads,
            **dict(tiling.constants),
        )
        if self.is_deterministic:
            # The compiler might fuse a product with a sum in only some copies of unrolled code.
            return Program(text, (tiling.kernel,), ("--fmad=false",))
        return Program(text, (decoding.kernel, tiling.kernel, MERGE_PARTS))
