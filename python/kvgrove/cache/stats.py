"""A cache's statistics, and the result of a prefix lookup."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from kvgrove._native import CacheHandle

Reason: TypeAlias = Literal[
    "end_of_prompt",
    "max_reuse",
    "differs",
    "evicted",
    "never_seen",
    "block_border",
    "not_resumable",
    "reuse_off",
]


@dataclass(frozen=True, slots=True, kw_only=True)
class TierStats:
    """One tier at one moment, and this cache's traffic with it since the cache was made."""

    total_blocks: int | None = None
    free_blocks: int | None = None
    cached_blocks: int | None = None
    live_blocks: int | None = None
    """As in `CacheStats`. They are `None` for a store, which others may share."""

    hit_tokens: int = 0

    read_blocks: int = 0
    read_bytes: int = 0
    """What has come from the tier to the device."""

    written_blocks: int = 0
    written_bytes: int = 0
    """What has gone to the tier from the device."""

    dropped_blocks: int = 0
    """Blocks that did not reach a store: it failed, or they were evicted before their turn."""

    errors: int = 0
    """A store's failed or late calls, and its damaged records."""


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupStats:
    """One group of layers, and its share of the device's pool."""

    layers: tuple[int, ...]
    window: int | None
    chunked: bool
    live_blocks: int
    cached_blocks: int


@dataclass(frozen=True, slots=True, kw_only=True)
class StateStats:
    """The device's slots, each of which holds one state of all recurrent layers."""

    total_slots: int
    free_slots: int

    cached_slots: int
    """Snapshots that nobody holds."""

    live_slots: int
    slot_bytes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheStats:
    """The device's pool at one moment, and counters since the cache was made."""

    total_blocks: int
    """`free_blocks + cached_blocks + live_blocks`."""

    free_blocks: int
    """Blocks that hold nothing."""

    cached_blocks: int
    """Blocks that nobody holds, which can be reused or evicted."""

    live_blocks: int
    """Blocks that a sequence or a step holds."""

    peak_live_blocks: int
    live_bytes: int
    peak_live_bytes: int
    """Both include recurrent states."""

    hit_tokens: int
    """The `cached_tokens` of all sequences that were opened."""

    query_tokens: int
    """The tokens that they were opened with."""

    tiers: dict[str, TierStats] = field(default_factory=dict, hash=False)
    """By name: the device, the host if there is one, and each store."""

    groups: tuple[GroupStats, ...] = ()

    states: StateStats | None = None
    """`None` without recurrent layers."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Match:
    """What opening a prompt, and awaiting `ready`, would find."""

    tokens: int
    """The number of leading tokens that would need no compute."""

    tiers: dict[str, int]
    """How many of them lie in each tier that has any."""

    reason: Reason
    """Why there are no more: only the prompt's last token is left; `max_reuse` forbids it; what is
    cached goes on with another token; what comes next was evicted; it was never cached, or so long
    ago that the cache has forgotten; less than a block is left, and `partial_reuse` is off or the
    match ends in a store; a window's blocks or the recurrent state are missing for more; or
    `reuse` is off. Later versions may add reasons."""

    differs_at: int | None
    """The position of that other token, if the reason is "differs"."""

    live_blocks: int
    """The matched whole blocks that are held already and take no further room, windows' aside."""


class DecoderState:
    """The one owner of cache indirection, which lives in the core: `KVCacheManager.decoder_state`.

    A sequence takes a slot when it widens, with an input and an output table as large as its beams
    and their unshared positions. Each commit writes the output from the input and swaps the two.
    Closing the sequence or keeping a beam frees the slot. `Step.cache_indirection` shows the rows.
    """

    __slots__ = ("_native",)

    def __init__(self, native: CacheHandle) -> None:
        self._native = native

    @property
    def slots_in_use(self) -> int:
        """The number of sequences that have widened."""
        return self._native.decoder_state()[0]

    @property
    def nbytes(self) -> int:
        """The memory of their tables."""
        return self._native.decoder_state()[1]
