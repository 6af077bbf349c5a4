"""The cache as a scheduler sees it: its identity, sequences and reservations, and no tensors."""

import json
import secrets
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property, partial

from kvgrove import checks
from kvgrove._native import CacheHandle, StepHandle
from kvgrove.cache.inputs import (
    Accepted,
    Draft,
    Integers,
    Media,
    NativeIntegers,
    context,
    draft_handles,
    for_native,
    paths_of,
)
from kvgrove.cache.metadata import AttentionMetadata
from kvgrove.cache.retention import Retention, claims
from kvgrove.cache.sequence import Sequence
from kvgrove.cache.tiers import Tiers
from kvgrove.config import CacheConfig
from kvgrove.errors import CacheFullError, InvalidArgumentError
from kvgrove.layers import Indexer, Latent, Layer, Recurrent
from kvgrove.storage.pool import KVPool
from kvgrove.storage.transfers import Job, Transfer
from kvgrove.stores.client import StoreClient


@dataclass(eq=False)
class ModelId:
    """The weights that a cache's blocks belong to, from one reset to the next.

    People see the `label`. Stores, connectors and events go by the `key`, which is the label too
    unless there is a `digest` function. That function reads all the weights, so it is called only
    once the key `is_needed`.
    """

    label: str | None
    digest: Callable[[], str | None] | None = None
    is_needed: bool = True

    placeholder: str | None = None
    """The name that results show while the key has not been computed."""

    suffix: str = ""
    earlier_labels: set[str | None] = field(default_factory=set)

    @classmethod
    def of(cls, model_id: "str | ModelId | None") -> "ModelId":
        if isinstance(model_id, ModelId):
            return model_id
        return cls(None if model_id is None else checks.instance("model_id", model_id, str))

    @cached_property
    def key(self) -> str | None:
        base = self.digest() if self.digest else self.label
        return (base or "") + self.suffix if self.suffix else base

    @property
    def display_name(self) -> str | None:
        """What results call the weights. Reading this never starts a digest."""
        if self.label is not None:
            return self.label
        return self.key if self.is_needed else self.placeholder

    def after_reset(self, new: "str | ModelId | None", is_stored: bool) -> "ModelId":
        """Return the next id. `is_stored` says whether this one's blocks outlive the reset."""
        if isinstance(new, ModelId):
            new.is_needed |= self.is_needed
            return new
        label = self.label if new is None else checks.instance("model_id", new, str)
        if is_stored and (not new or new == self.display_name):
            raise InvalidArgumentError(
                f"stores or a connector still hold the blocks of {self.display_name!r}, so a reset "
                "needs a new model_id"
            )
        suffix = self.suffix if new is None else f"/{new}" if self.digest else ""
        if is_stored:
            self.earlier_labels.add(self.label)
            if label in self.earlier_labels:  # It may stand for other weights this time.
                suffix += f"/{secrets.token_hex(16)}"
        return replace(self, label=label, suffix=suffix)


@dataclass(eq=False, slots=True)
class Reservation:
    """The blocks that one step holds, until it commits or aborts.

    Reservations that share a sequence must commit oldest first and abort newest first. A call that
    raises changes nothing. Dropping a reservation aborts it, as `finished` if it could overlap.
    """

    seqs: tuple[Sequence, ...]
    handle: StepHandle
    tiers: Tiers

    @property
    def metadata(self) -> AttentionMetadata:
        """The step as plain data. Each read makes it anew, in one call into Rust."""
        fields = self.handle.metadata(bool(self.tiers.transfers.pending))
        return tuple.__new__(AttentionMetadata, fields)  # Its own constructor is slow.

    def commit(
        self,
        next_tokens: NativeIntegers | None = None,
        *,
        parents: NativeIntegers | None = None,
        accepted: Accepted | None = None,
        non_finite: NativeIntegers | None = None,
    ) -> None:
        """Publish the full blocks and add the next tokens, once `ForwardStep.finish` has returned.

        The first three arguments are those of `Step.commit`. `non_finite` has the indices of the
        sequences whose K, V, states or logits were not finite. Nothing that those compute from this
        step on is reused or stored.

        A row that followed another step is dropped if that step gave it no token, or if its
        sequence has been closed. It still takes its place in `next_tokens`.
        """
        paths = None if accepted is None else paths_of(accepted)
        self.handle.commit(next_tokens, parents, paths, non_finite)
        if self.tiers.clients:
            self.tiers.save()

    def abort(self, *, finished: bool = False) -> None:
        """Give back the room, and leave the sequences as they were before the step.

        `finished` says that `ForwardStep.finish` may have run. That can overwrite a sequence's old
        recurrent state, and such a sequence can then only be closed.
        """
        self.handle.abort(finished)


class KVCacheCore:
    """The Rust core, and the tiers that carry out its transfers. No method blocks.

    A sequence that is passed to a method may be in an open reservation. The method then considers
    its next tokens: the rest of its prompt, or the one token that has yet to be sampled.
    """

    def __init__(
        self,
        config: CacheConfig,
        pool: KVPool,
        stores: list[StoreClient],
        model_id: ModelId,
        clock: Callable[[], float],
    ) -> None:
        self.model_id = model_id
        self._identity_lock = threading.Lock()
        self._clock = partial(clock)  # Not every callable supports weak references.
        self.native = CacheHandle(
            config,
            astuple(pool.capacity),
            [(group.window, group.sink_tokens, group.chunked) for group in pool.groups],
            min((store.min_priority for store in stores), default=None),
            _identity(model_id, pool),
            weakref.ref(self._clock),
        )
        self.tiers = Tiers(self.native, pool, stores)

    def open(
        self,
        tokens: Integers,
        *,
        salt: str | bytes | None = None,
        adapter: str | None = None,
        media: Iterable[Media] | None = None,
        retention: Retention | None = None,
        max_reuse: int | None = None,
        partial_reuse: bool = True,
        counted: bool = True,
        conversation: int = 0,
    ) -> Sequence:
        """Do as `KVCacheManager.open`. Unless `counted`, no statistic counts its tokens or hits.

        `conversation` is the id of the named conversation of which it is a turn, or 0.
        """
        limit = None if max_reuse is None else checks.integer("max_reuse", max_reuse)
        ranges = None if retention is None else claims(retention)
        ids, scope = for_native("token ids", tokens), context(salt, adapter, media)
        if partial_reuse is not True:
            checks.instance("partial_reuse", partial_reuse, bool)
        handle = self.native.open(ids, scope, limit, ranges, partial_reuse, counted, conversation)
        return Sequence(handle, self.tiers)

    def reserve(
        self,
        seqs: Iterable[Sequence],
        counts: NativeIntegers | None = None,
        supplied: list[int] | None = None,
        drafts: Iterable[Draft | None] | None = None,
        *,
        overlap: bool = True,
    ) -> Reservation:
        """Reserve room for the next `counts[i]` tokens of each sequence, or for all of them.

        The first `supplied[i]` tokens of each count get their K and V from a connector. With
        `overlap`, a sequence may be in one open reservation, as a single row without a draft.
        """
        batch, handles = tuple(seqs), None if drafts is None else draft_handles(drafts)
        prepare = partial(self.native.prepare, batch, counts, supplied, handles, overlap)
        handle, _ = self.tiers.transfers.start(prepare, _jobs_of_step)
        return Reservation(batch, handle, self.tiers)

    def cascade_order(self, seqs: Iterable[Sequence], counts: list[int]) -> list[int] | None:
        """Return the order of a step's sequences in which kernels read common prefixes least.

        It is a list of their indices, or `None` if no order is better than this one. `counts` has
        the tokens that a row of each computes, its draft included.
        """
        return self.native.cascade_order(tuple(seqs), counts)

    def headroom(self, seqs: Iterable[Sequence]) -> int:
        """Return the blocks that `reserve(seqs)` would leave. It is negative if that would fail."""
        return self.native.headroom(tuple(seqs), True)

    def chunked_headroom(self, seqs: Iterable[Sequence]) -> int:
        """Return the headroom if the tokens may come in chunks, which helps sliding windows."""
        return self.native.chunked_headroom(tuple(seqs))

    def fit(
        self, seqs: Iterable[Sequence], counts: list[int], supplied: list[int] | None = None
    ) -> list[int] | None:
        """Lower the counts to fit the pool and end at snapshots. Return `None` if nothing fits."""
        return self.native.fit(tuple(seqs), counts, supplied)

    def start_loading(self, seq: Sequence) -> bool:
        """Start to bring a sequence's blocks from the host. Return whether any are on their way.

        If the device has no room for them now, the sequence's first step brings them in.
        """
        with suppress(CacheFullError):
            self.tiers.move(seq.handle.restore)
        pending = self.tiers.transfers.pending
        return bool(pending) and seq.handle.awaited_transfer() in pending

    def reset(self, model_id: str | ModelId | None) -> None:
        """Do as `KVCacheManager.reset`."""
        with self._identity_lock:
            self.model_id = self.model_id.after_reset(model_id, self.tiers.outlive_reset)
            self.native.reset(_identity(self.model_id, self.tiers.pool))

    def layout_identity(self) -> bytes:
        """Return all that its K and V depend on, apart from the weights."""
        return _identity(ModelId(None), self.tiers.pool)

    def require_digests(self) -> None:
        """Make the blocks' digests depend on the weights, which may read all the weights now."""
        with self._identity_lock:
            if not self.model_id.is_needed:
                self.model_id.is_needed = True
                self.native.set_identity(_identity(self.model_id, self.tiers.pool))


def _jobs_of_step(prepared: tuple[StepHandle, list[Transfer]]) -> list[Job]:
    return [(transfer, None) for transfer in prepared[1]]


def _identity(model_id: ModelId, pool: KVPool) -> bytes:
    """Return all that a cache's K and V and their layout depend on, each part delimited.

    Stored records are found by this, so it must never change for a cache that could be made before.
    """
    key = model_id.key if model_id.is_needed else None
    parts = [key, list(map(_describe, pool.layers)), str(pool.dtype), pool.tokens_per_block]
    more: dict[str, object] = {}
    if pool.kv_dtype != pool.dtype:
        more |= {"kv_dtype": str(pool.kv_dtype), "scales": pool.scales}
    if len(pool.groups) > 1:
        more["groups"] = [group.layers for group in pool.groups]
    if pool.is_deterministic:  # Blocks that were summed in another order would change its bits.
        more["deterministic"] = [kernels.arithmetic for kernels in pool.kernels]
    return json.dumps([*parts, more] if more else parts).encode()


def _describe(layer: Layer) -> list[object]:
    if isinstance(layer, Recurrent):
        return ["recurrent", layer.shapes, list(map(str, layer.dtypes))]
    if isinstance(layer, Indexer):
        return ["indexer", layer.dim, str(layer.dtype), layer.window, layer.group_size]
    if layer.kv_source is not None:
        return ["shared", layer.kv_source]
    window: list[object] = [layer.window, layer.sink_tokens] if layer.window else []
    if layer.chunked:
        window.append("chunked")
    if isinstance(layer, Latent):
        return ["latent", layer.dim, layer.value_dim, *window]
    return [layer.num_kv_heads, layer.head_dim, layer.value_dim, *window]
