"""The Rust core and the CPU kernels. Private: use the classes that `kvgrove` exports."""

from collections.abc import Callable
from typing import Any, Literal, Protocol, Self, TypeAlias, final
from weakref import ref

import numpy as np
import torch
from numpy.typing import NDArray

__version__: str

# The cache

MAX_BLOCKS: int
MAX_WIDTH: int
MAX_DRAFT_TOKENS: int

_Integers: TypeAlias = list[int] | NDArray[np.integer[Any]]
"""Each is from 0 to 2**31 - 1. An array is flat, contiguous, and int64 or int32."""

_Sequences: TypeAlias = tuple[SequenceBase, ...]

_Scope: TypeAlias = tuple[bytes | None, bytes | None, list[tuple[int, int, bytes]]]
"""The salt, the adapter, and the start, the end and the digest of each span of media."""

_Claims: TypeAlias = tuple[list[tuple[int, int, int, float]], tuple[int, float] | None]
"""The ranges, each a start, an end, a priority and a duration, and then the claim for decoding."""

_Reason: TypeAlias = Literal[
    "end_of_prompt",
    "max_reuse",
    "differs",
    "evicted",
    "never_seen",
    "block_border",
    "not_resumable",
    "reuse_off",
]

_Event: TypeAlias = tuple[str, dict[str, Any]]
"""An event's kind and its fields. Tokens are packed as native 32-bit integers. A tier is a
number: the device, the host, and then each store."""

_Transfer: TypeAlias = tuple[int, NDArray[np.int64] | None, NDArray[np.int64] | None]
"""A transfer's number, offloads and loads. The last two are `[n, 2]`: device block, host block."""

class _Config(Protocol):
    @property
    def tokens_per_block(self) -> int: ...
    @property
    def reuse(self) -> bool: ...
    @property
    def partial_reuse(self) -> bool: ...
    @property
    def eviction(self) -> str: ...
    @property
    def offload_min_priority(self) -> int: ...

def copy_tokens(tokens: _Integers) -> NDArray[np.int32]:
    """Return a copy of the token ids, if they are token ids."""

@final
class CacheHandle:
    """`kvgrove_core::Cache` behind a lock, which is awaited without the GIL."""

    def __new__(
        cls,
        fields: _Config,
        capacity: tuple[int, int, int, int],
        groups: list[tuple[int | None, int, bool]],
        store_min_priority: int | None,
        identity: bytes,
        clock: ref[Callable[[], float]],
    ) -> Self:
        """`capacity` is blocks and slots, of device and host. A group is a window and its sinks."""

    def open(
        self,
        tokens: _Integers,
        scope: _Scope,
        max_reuse: int | None,
        claims: _Claims | None,
        partial_reuse: bool = True,
        is_counted: bool = True,
        conversation: int = 0,
    ) -> SequenceHandle:
        """Open a sequence on the longest cached prefix."""

    def open_for_prefetch(
        self, tokens: _Integers, scope: _Scope, max_reuse: int | None, conversation: int
    ) -> SequenceHandle:
        """Open a sequence that counts for no statistic, and that the eviction policy ignores."""

    def peek(
        self, tokens: _Integers, scope: _Scope, max_reuse: int | None
    ) -> tuple[int, int, int, _Reason, int | None]:
        """Return the hit, its tokens on the host, its live blocks, and why and where it ends."""

    def store_lookup(
        self, tokens: _Integers, scope: _Scope, max_reuse: int | None, matched: int
    ) -> StoreLookup:
        """Return the blocks to ask the stores for, given `matched` tokens in memory."""

    def retain(self, tokens: _Integers, scope: _Scope, claims: _Claims, start: int) -> int:
        """Replace the claims on a prefix from `start` on. Return the cached tokens there."""

    def prefix_hit(
        self, tokens: _Integers, scope: _Scope, max_reuse: int | None
    ) -> tuple[int, int, int, int, bool]:
        """Return the first three of `peek`, the evicted tokens, and if it extends a prompt."""

    def releases(self) -> int:
        """Return the number of the last release."""

    def has_unused(self, blocks: int, slots: int, since: int, priority: int) -> bool:
        """Return whether so many are free, or at most of `priority` and unused since a release."""

    def end_conversation(self, conversation: int) -> None:
        """Give the lowest priority to the blocks that only this conversation has used."""

    def evict(self, tokens: _Integers, scope: _Scope, start: int) -> int:
        """Drop a prefix's unlocked blocks from `start` on. Return the blocks freed."""

    def priority(self, block: int) -> int:
        """Return a block's priority."""

    def subscribe(self, max_events: int, waker: Callable[[], object]) -> SubscriberHandle:
        """Start a queue of events. A call that sends any then calls `waker`, without the lock."""

    def prepare(
        self,
        sequences: _Sequences,
        counts: _Integers | None,
        supplied: list[int] | None,
        drafts: list[DraftHandle | None] | None,
        may_follow: bool,
    ) -> tuple[StepHandle, list[_Transfer]]:
        """Begin a step. If it `may_follow`, a sequence may be in one open step."""

    def sleep(self) -> _Transfer | None:
        """Suspend every sequence, evict every block, and refuse steps until `wake_up`."""

    def wake_up(self) -> None: ...
    def take_unsaved(
        self, size: int, sizes: list[int]
    ) -> tuple[_Transfer, list[ChainHandle]] | None:
        """Take waiting records up to `size` bytes. `sizes` has each part's record size."""

    def emit_saved(self, store: int, chain: ChainHandle) -> None: ...
    def emit_lost(self, store: int, digests: list[bytes]) -> None: ...
    def num_rows(self, sequences: _Sequences) -> int:
        """Return the rows that the sequences take in a step."""

    def cascade_order(self, sequences: _Sequences, counts: _Integers) -> list[int] | None:
        """Return the sequences' indices in the order that shares most, unless it is this one."""

    def headroom(self, sequences: _Sequences, may_follow: bool) -> int:
        """Return the blocks to spare if the sequences computed all their known tokens."""

    def chunked_headroom(self, sequences: _Sequences) -> int:
        """Return the headroom if the tokens may be computed in chunks, after any open steps."""

    def fit(
        self, sequences: _Sequences, counts: _Integers, supplied: list[int] | None
    ) -> list[int] | None:
        """Lower the counts until the step fits, and end each at its next snapshot."""

    def set_identity(self, identity: bytes) -> None:
        """Supply the identity before the first subscriber needs it."""

    def reset(self, identity: bytes) -> None:
        """Forget everything that is cached, and chain digests to `identity` from now on."""

    def stats(self) -> tuple[dict[str, int], list[tuple[int, int]]]:
        """Return the counts in both memories, and each group's live and cached blocks."""

    def decoder_state(self) -> tuple[int, int]:
        """Return the sequences that have cache indirection, and the bytes of their tables."""

    def check_invariants(self) -> None:
        """For tests: panic if an invariant is broken. It takes time in proportion to the pool."""

@final
class ChainHandle:
    """Records of one part of some blocks, on their way to the stores."""

    def __len__(self) -> int: ...
    @property
    def part(self) -> int: ...
    @property
    def keys(self) -> list[bytes]: ...
    @property
    def parents(self) -> list[bytes | None]: ...
    @property
    def priority(self) -> int: ...
    @property
    def memory_priority(self) -> int: ...
    @property
    def on_host(self) -> bool: ...
    @property
    def blocks(self) -> list[int]: ...

@final
class StoreLookup:
    """The whole blocks of a prompt that stores could supply."""

    def __len__(self) -> int: ...
    @property
    def known_blocks(self) -> int:
        """The number of leading blocks that are computed already."""

    def known_parts(self) -> list[list[int]]:
        """Return, for each part, the known blocks that a store needs for the later ones."""

    def keys(self, part: int, indices: list[int]) -> list[bytes]: ...
    def select(self, present: list[list[bool]]) -> tuple[int, list[list[int]]]:
        """Given which unknown blocks the stores have, return the hit and the blocks to read."""

@final
class PrefixHandle:
    """The whole blocks that a sequence had at one time. It does not hold them."""

    def save_again(self, first_block: int, min_priority: int) -> None:
        """Queue the blocks for the stores again, if they are still cached."""

@final
class SubscriberHandle:
    """A queue of events. Dropping it ends the subscription."""

    def next(self) -> _Event | None:
        """Take the oldest event, if there is one."""

    def snapshot(self) -> list[_Event]:
        """Empty the queue, and return events that describe the whole cache."""

    def close(self) -> None: ...

class SequenceBase:
    """The base of `kvgrove.Sequence`, so that a batch's handles are read without running Python."""

    def __new__(cls, handle: SequenceHandle, *_for_init: object) -> Self: ...
    @property
    def handle(self) -> SequenceHandle: ...

@final
class SequenceHandle:
    """An open sequence. Dropping it closes the sequence. `kvgrove.Sequence` explains the rest."""

    def cached_tokens(self) -> int: ...
    def known_tokens(self) -> int: ...
    def computed_tokens(self) -> int: ...
    def width(self) -> int: ...
    def next_snapshot(self) -> int | None: ...
    def block_ids(self, group: int, first: int) -> list[int]: ...
    def append(self, tokens: _Integers) -> None: ...
    def rewind(self, count: int) -> None: ...
    def fork(self) -> SequenceHandle: ...
    def begin_gather(self, beam: int) -> list[NDArray[np.int64] | None]:
        """Keep one beam. Return each group's `[n, 2]` slots to copy before `end_gather`, if any."""

    def end_gather(self, copied: bool) -> None:
        """Free the other beams. Unless the slots were copied, the history is computed again."""

    def suspend(self) -> _Transfer | None: ...
    def restore(self) -> _Transfer | None: ...
    def awaited_transfer(self) -> int:
        """Return the last transfer that must end before its blocks are used, or 0."""

    def store_lookup(self) -> StoreLookup: ...
    def supply(
        self, lookup: StoreLookup, part: int, indices: list[int]
    ) -> tuple[_Transfer, list[int], int, int] | None:
        """Allocate blocks for records. Return the transfer, the blocks, records and hit tokens."""

    def set_branch_point(self, position: int) -> None:
        """Keep a snapshot at the position where the prompt branches from a stored prefix."""

    def set_rewrite_point(self, position: int) -> None:
        """Keep a checkpoint at the position from which a later turn will rewrite the prompt."""

    def prefix(self) -> PrefixHandle: ...
    def close(self) -> None: ...

@final
class StepHandle:
    """An open step. Dropping it aborts the step, once no later step follows it."""

    def metadata(self, has_transfers: bool) -> tuple[Any, ...]:
        """Return the fields of `AttentionMetadata`. Without transfers it awaits none."""

    def check_commit(
        self, tokens: _Integers | None, parents: _Integers | None, accepted: list[_Integers] | None
    ) -> None:
        """Raise what `commit` would raise, and change nothing."""

    def commit(
        self,
        tokens: _Integers | None,
        parents: _Integers | None,
        accepted: list[_Integers] | None,
        non_finite: _Integers | None,
    ) -> None: ...
    def abort(self, finished: bool) -> None: ...

# Drafts

@final
class DraftHandle:
    def __new__(cls, tokens: _Integers, parents: list[int | None]) -> Self: ...

@final
class NGrams:
    """An n-gram index of a growing text, which proposes drafts."""

    def __new__(cls) -> Self: ...
    def extend(self, tokens: _Integers) -> None: ...
    def propose(self, count: int, branches: bool) -> tuple[list[int], list[int]]:
        """Return up to `count` tokens, and the parent of each."""

# Plain paging

@final
class Allocator:
    """Hands out the ids from 1 to `capacity`, to any number of threads at once."""

    def __new__(cls, capacity: int) -> Self: ...
    def free(self) -> int: ...
    def lease(self) -> Lease: ...

@final
class Lease:
    """One holder's ids. Dropping it frees them."""

    def blocks(self) -> list[int]: ...
    def resize(self, count: int) -> bool:
        """Take ids, or free the last ones. Without enough free ones, return False and take none."""

# Records

RECORD_HEADER_BYTES: int

def seal_records(keys: list[bytes], payloads: NDArray[np.uint8]) -> list[bytes]:
    """Return a record for each key, with the payload in its row."""

def check_records(
    keys: list[bytes], records: list[memoryview], payload_bytes: int
) -> tuple[int, str | None]:
    """Count the leading records that are sound, and name the next one's fault."""

def record_fault(key: bytes, record: bytes | bytearray | memoryview) -> str | None:
    """Return what is wrong with a key's record, if anything is."""

# Beam search

@final
class Trie:
    """Token sequences, given end to end with the length of each."""

    def __new__(cls, tokens: _Integers, lengths: _Integers) -> Self: ...
    def __reduce__(self) -> tuple[type[Self], tuple[NDArray[np.int32], NDArray[np.int32]]]: ...
    @property
    def entries(self) -> int: ...
    @property
    def max_token(self) -> int: ...
    @property
    def max_length(self) -> int: ...
    @property
    def nbytes(self) -> int: ...

@final
class SearchState:
    """The state of one beam search, for one thread at a time. `early_stopping=None` is "never"."""

    def __new__(
        cls,
        width: int,
        max_tokens: int,
        length_penalty: float,
        early_stopping: bool | None,
        eos: tuple[int, ...],
        trie: Trie | None,
        exclude: tuple[int, ...],
    ) -> Self: ...
    def width(self) -> int:
        """Return the number of beams now: 1 at first, and 0 once the search has stopped."""

    def sums(self) -> NDArray[np.float32]:
        """Return each beam's sum of log-probabilities."""

    def allowed(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """With a trie, return the beam and the token of every candidate for the next step."""

    def candidates_needed(self) -> int:
        """Without a trie, return how many of the candidates with the highest sums are enough."""

    def advance(
        self, beams: _Integers, tokens: _Integers, logprobs: NDArray[np.float32], stopped: list[int]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Take a step. Return the parent and the token of each next beam.

        `stopped` has the indices of the candidates that complete a stop string.
        """

    def results(self, count: int) -> list[tuple[list[int], list[float], float, bool, int | None]]:
        """Return the best results: tokens, log-probabilities, score, whether cut off, entry."""

# The CPU kernels

def cpu_isas() -> list[str]:
    """The instruction sets that this processor can run the kernels in, fastest first."""

_Linear: TypeAlias = tuple[torch.Tensor, torch.Tensor | None]
"""A weight as `[outputs, inputs]`, and a float32 bias."""

_Norm: TypeAlias = tuple[torch.Tensor, float]
"""A float32 weight, and epsilon."""

_Stack: TypeAlias = (
    tuple[torch.Tensor, torch.Tensor, list[int]]
    | tuple[torch.Tensor, torch.Tensor, list[int], torch.Tensor, torch.Tensor | None]
)
"""Adapters' `down` and `up` for one linear layer, where their ranks start, and DoRA's tables."""

@final
class CpuLinear:
    """A packed copy of linear layers that take one input, with their outputs side by side."""

    def __new__(
        cls, linears: list[_Linear], isa: str, threads: int, is_int8: bool = False
    ) -> CpuLinear: ...
    def apply(self, part: int, x: torch.Tensor, threads: int) -> NDArray[np.integer[Any]]:
        """From `[rows, inputs]` to the bits of one layer's `[rows, 1, outputs]`, in its dtype."""

    def set_weight(self, part: int, weight: torch.Tensor, threads: int) -> None: ...
    def set_bias(self, part: int, bias: torch.Tensor) -> None: ...
    def weight(self, part: int, threads: int) -> NDArray[np.integer[Any]]:
        """The bits of one layer's `[outputs, 1, inputs]`."""

    def rows(self, part: int, rows: NDArray[np.int64]) -> NDArray[np.integer[Any]]:
        """Some rows of `weight`."""

_Attention: TypeAlias = tuple[
    tuple[int, int], list[_Norm | None], tuple[int, int, bool] | None, float, float | None
]
"""The heads of Q and of K, their norms, their rotation, and the scale and softcap of a score."""

_Conv: TypeAlias = tuple[torch.Tensor, torch.Tensor]
"""Float32 vectors: the filters, tap by tap, and the bias."""

_MLP: TypeAlias = tuple[CpuLinear, str, CpuLinear]
"""The gate with up, the activation, and down."""

_Router: TypeAlias = tuple[CpuLinear, bool, torch.Tensor | None, int, float | None, float]
"""Its matrix, whether it takes a softmax, its bias, top-k, the epsilon of its sum, and a scale."""

_Experts: TypeAlias = tuple[_Router, list[_MLP], _MLP | None, CpuLinear | None]
"""The router, the routed experts, the shared one and its gate."""

_Context: TypeAlias = tuple[CpuStep, int] | tuple[torch.Tensor, NDArray[np.uint8]]
"""A step and a layer's rank in its pool, or its old states and the bytes of its new ones."""

@final
class CpuDecoderLayer:
    """A mixer between two projections, and an MLP. A residual is two norms and a scale."""

    def __new__(
        cls,
        input: CpuLinear,
        mixer: _Attention | _Conv,
        output: CpuLinear,
        mlp: _MLP | _Experts,
        residuals: list[tuple[_Norm | None, _Norm | None, float]],
    ) -> CpuDecoderLayer: ...

def cpu_forward(
    layers: list[tuple[CpuDecoderLayer, list[_Stack | None], list[list[_Stack | None]]]],
    contexts: list[_Context],
    hidden: NDArray[np.float32],
    tables: list[list[NDArray[np.float32]]],
    starts: list[int],
    members: NDArray[np.int32] | None,
    threads: int,
) -> None:
    """Take `hidden` through layers in place. Each has stacks for its linear layers and experts.

    A table is the cosines and sines of each token's angles. `starts` are where the sequences begin,
    which only convolutions need, and `members` has each token's adapter or -1.
    """

def cpu_softcap(rows: NDArray[np.float32], cap: float, isa: str) -> None:
    """Replace each `x` by `cap * tanh(x / cap)`."""

def cpu_arithmetic(isa: str) -> str:
    """Name all that decides the bits of a result on an instruction set, besides the inputs."""

def cpu_normalize(rows: NDArray[np.float32], norm: _Norm, isa: str) -> None:
    """Apply an RMS norm to each row, in place."""

@final
class CpuPlanes:
    """Planes of `[blocks, width]` bytes. It keeps their arrays alive."""

    def __new__(cls, planes: list[NDArray[np.uint8]]) -> CpuPlanes: ...
    def copy_blocks(self, pairs: NDArray[np.int64], threads: int) -> None:
        """Copy blocks in every plane, or none if one is out of range."""

    def pack(self, pairs: NDArray[np.int64], rows: NDArray[np.uint8]) -> None:
        """Copy blocks to rows on this thread, or none if a block or a row is out of range."""

    def unpack_pieces(self, blocks: list[int], pieces: list[memoryview]) -> None:
        """Copy the rows of all pieces, end to end, into as many blocks."""

    def unpack(self, pairs: NDArray[np.int64], rows: NDArray[np.uint8]) -> None:
        """Copy rows to blocks, as `pack` does the other way."""

@final
class CpuPool:
    """The pages of every layer. It keeps their arrays alive."""

    def __new__(
        cls,
        layers: list[tuple[NDArray[np.uint8], int, int, int, bool, tuple[float, float] | None]],
        dtype: str,
        tokens_per_block: int,
        window: tuple[int, int, bool] | None,
        isa: str,
        is_deterministic: bool,
    ) -> CpuPool:
        """A layer is its `[blocks, bytes per block]`, its heads, its key dim and its value dim,
        whether it is a latent, and its scales if it is FP8.

        `dtype` is that of Q, K and V. `window` is its size, sink tokens and `chunked`.
        """

    def plan(
        self,
        query_starts: NDArray[np.int32],
        seq_lens: NDArray[np.int32],
        block_table: NDArray[np.int32],
        slots: NDArray[np.int64],
        shared_prefixes: NDArray[np.int32],
        indirection: tuple[NDArray[np.int32], NDArray[np.int32]] | None,
        trees: tuple[NDArray[np.int32], NDArray[np.uint64], NDArray[np.int32]] | None,
    ) -> CpuStep:
        """Copy and check the fields of `Rows`, with `Indirection` and `Trees` as tuples."""

    def move_slots(self, pairs: NDArray[np.int64], starts: NDArray[np.int64], threads: int) -> None:
        """Copy single tokens in every layer, in order within each run that `starts` delimits."""

    def copy_slots(self, pairs: NDArray[np.int64], threads: int) -> None:
        """Copy single tokens in every layer, or none if one is out of range."""

@final
class CpuStep:
    """A step whose indices have been checked. Tensors are `[tokens, heads, dim]`."""

    def write(self, layer: int, k: torch.Tensor, v: torch.Tensor | None, threads: int) -> None:
        """Store K and V in the step's slots. A latent has no V."""

    def non_finite(self) -> NDArray[np.bool_] | None:
        """Return for each token whether a K or V of it was not finite, or `None` if none was."""

    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        scale: float,
        softcap: float | None,
        sinks: torch.Tensor | None,
        threads: int,
    ) -> NDArray[np.int16] | NDArray[np.int32]:
        """Return the result's bits, as integers of the size of Q's dtype."""
