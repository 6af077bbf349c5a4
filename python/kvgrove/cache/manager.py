"""The cache for a user's own loop: the core's block ids joined to a pool, and its steps."""

import time
import traceback
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Literal, Self

import numpy as np
import torch

from kvgrove import checks
from kvgrove._native import MAX_BLOCKS
from kvgrove.cache.core import KVCacheCore, ModelId, Reservation
from kvgrove.cache.events import EventStream
from kvgrove.cache.forward import ForwardStep
from kvgrove.cache.inputs import (
    Accepted,
    Draft,
    Integers,
    Media,
    NativeIntegers,
    context,
    for_native,
    paths_of,
)
from kvgrove.cache.metadata import MAX_PADDED_ROWS, AttentionMetadata, require_padding
from kvgrove.cache.retention import DEFAULT_PRIORITY, Retention, claims
from kvgrove.cache.sequence import Sequence
from kvgrove.cache.stats import CacheStats, DecoderState, GroupStats, Match, StateStats
from kvgrove.cache.tiers import store_clients
from kvgrove.config import CacheConfig
from kvgrove.errors import ArgumentTypeError, InvalidArgumentError, KVGroveError, StaleStepError
from kvgrove.kernels.backend import DTYPES
from kvgrove.layers import Layer, checked_layers
from kvgrove.storage.memory import resolve_device
from kvgrove.storage.pool import KVPool
from kvgrove.stores.base import Store
from kvgrove.utils import call_into

_LAST = "last"


class Step(ForwardStep):
    """Room for some tokens of some sequences, and the tensors that describe them.

    `KVCacheManager.prepare` makes one. It has a *row* for each sequence, or for each beam of one,
    and its tokens are those of its rows, end to end. The tensors lie on the cache's device, are
    made on first use, and are valid until the step ends. Leaving a `with` block without a commit
    aborts the step.
    """

    def __init__(self, reservation: Reservation, pool: KVPool) -> None:
        super().__init__(None, pool)
        self.reservation = reservation

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_closed:
            return
        with self._lock:
            if not self._is_closed:
                try:
                    self.abort()
                except StaleStepError:  # Ctrl-C came just after the core had ended the step.
                    self._end()

    @cached_property
    def metadata(self) -> AttentionMetadata:
        """The step as plain data. A cache on the "meta" device often has no use for it."""
        return self.reservation.metadata

    def commit(
        self,
        next_tokens: Integers | None = None,
        *,
        parents: Integers | None = None,
        accepted: Accepted | None = None,
    ) -> None:
        """Publish the full blocks, and add the next tokens. Every layer must have been written.

        Without `parents`, `next_tokens` has one token for each row that reaches its sequence's last
        known token. With them it has any number, and `parents[j]` is the one of those rows that
        token `j` continues. A sequence's `j`-th token is its beam `j`, so this widens, reorders and
        narrows beams; a sequence that is given no token can only be closed.

        `accepted` lists for each sequence the draft tokens to keep, which are a path from the last
        known token. Its next token follows them, and the rest of its draft leaves no trace.

        A sequence whose K, V or state is NaN or infinite goes on, but nothing that it computes from
        this step on is reused or stored. A commit that raises changes nothing, and the step stays
        open. One that Ctrl-C interrupts has either happened whole or not at all.
        """
        tokens = None if next_tokens is None else for_native("next_tokens", next_tokens)
        rows = None if parents is None else for_native("parents", parents)
        paths = None if accepted is None else paths_of(accepted)
        pool, non_finite = self._pool, None
        with self._lock:
            if not pool.is_meta:
                pool.transfers.require_open()
                self.reservation.handle.check_commit(tokens, rows, paths)
                if (flags := self.check_writes()) is not None:
                    non_finite = self.metadata.non_finite_seqs(flags.numpy(force=True))
            with pool.transfers.lock:
                if self._states or (paths and not pool.is_meta):
                    commit = partial(
                        self.reservation.handle.commit, tokens, rows, paths, non_finite
                    )
                    self._commit_with_writes(commit, paths)
                else:
                    if pool.transfers.host_pools:
                        pool.fence()
                    self.reservation.handle.commit(tokens, rows, paths, non_finite)
                    self._end()
            if self.reservation.tiers.clients:
                self.reservation.tiers.save()

    def abort(self) -> None:
        """Give back the room, and leave the sequences as they were before the step."""
        with self._lock:
            self._pool.fence()
            self.reservation.abort()
            self._end()

    def _commit_with_writes(
        self, commit: Callable[[], None], paths: list[NativeIntegers] | None
    ) -> None:
        """Commit a step whose accepted draft tokens must move, or whose states must be stored.

        A new state may take its old one's slot, so it is written only once the core agrees. The
        caller holds the lock that keeps other steps and transfers from beginning in between.
        """
        committed: list[None] = []
        has_trees = self.metadata.tree_masks is not None
        try:
            if paths:
                self._move_accepted(paths)
            self._pool.fence()
            call_into(committed, commit)
            if self._states:
                self._scatter_states(paths)
        except BaseException:
            if committed and self._states:  # The core counts on them, even after Ctrl-C.
                self._write_states(paths)
            elif not committed and has_trees:  # A second commit would move the tokens again.
                self.abort()
            raise
        finally:
            if committed:
                self._end()

    def _end(self) -> None:
        self.reservation.seqs = ()  # Dropping a sequence closes it, so a stale step must keep none.
        self.close()


class KVCacheManager:
    """A paged KV cache that reuses prefixes to the token. Every method is thread-safe.

    `layers` says what each layer of the model stores. On `device="meta"` the cache keeps block
    tables without a pool, and its steps' tensors lie on the CPU. `model_id` names the weights that
    the cached K and V belong to. `clock` returns the seconds on which retention durations run.

    Published blocks are written to `stores` in the background, and `Sequence.ready` reads them
    back. `flush`, `aclose` and leaving an `async with` wait for the writes.

    It joins `core`, which has the block ids that a scheduler needs, and `pool`, which has the
    tensors that a runner needs.
    """

    def __init__(
        self,
        layers: Iterable[Layer],
        config: CacheConfig | None = None,
        *,
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
        model_id: str | ModelId | None = None,
        stores: Iterable[Store] = (),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._layers = checked_layers(layers)
        config = CacheConfig() if config is None else checks.instance("config", config, CacheConfig)
        checks.choice("dtype", checks.instance("dtype", dtype, torch.dtype), *DTYPES)
        self._config = config
        weights = ModelId.of(model_id)
        if not callable(clock):
            raise ArgumentTypeError(f"clock must be a function that returns seconds, not {clock!r}")
        clients, device = store_clients(stores, config.offload_min_priority), resolve_device(device)
        if clients and not weights.key:
            raise InvalidArgumentError("stores need a model_id, which names the model's weights")
        if clients and device.type == "meta":
            raise InvalidArgumentError('a cache on the "meta" device has no K or V to store')
        self.pool = self._new_pool(device, dtype, bool(clients))
        self.core = KVCacheCore(config, self.pool, clients, weights, clock)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self._layers

    @property
    def config(self) -> CacheConfig:
        return self._config

    @property
    def device(self) -> torch.device:
        return self.pool.device

    @property
    def dtype(self) -> torch.dtype:
        return self.pool.dtype

    @property
    def model_id(self) -> str | None:
        return (
            self.core.model_id.key if self.core.model_id.label is None else self.core.model_id.label
        )

    @property
    def identity(self) -> ModelId:
        """What `model_id` stands for. Every reset makes a new one."""
        return self.core.model_id

    @property
    def decoder_state(self) -> DecoderState:
        return DecoderState(self.core.native)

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
    ) -> Sequence:
        """Start a sequence, holding the longest prefix of its tokens in memory. It never waits.

        Prompts share K and V only if they agree in `salt`, which keeps tenants apart, and in
        `adapter`, which stands for the content of whatever changes the model's K and V. From a
        span of `media` on, they must agree in that too. The match is at most `max_reuse` tokens,
        leaves out the last one, whose logits are needed, and ends where every layer can resume.
        `retention` sets the priorities of its blocks, matched or new. Without `partial_reuse` it
        matches and leaves behind only whole blocks, so its work reveals nothing about part of one.
        """
        return self.core.open(
            tokens,
            salt=salt,
            adapter=adapter,
            media=media,
            retention=retention,
            max_reuse=max_reuse,
            partial_reuse=partial_reuse,
        )

    def match(
        self,
        tokens: Integers,
        *,
        salt: str | bytes | None = None,
        adapter: str | None = None,
        media: Iterable[Media] | None = None,
        max_reuse: int | None = None,
        timeout_s: float = 0.25,
    ) -> Match:
        """Return what `open` and `ready` would find, and why no more. Nothing is held or refreshed.

        It blocks for up to `timeout_s` while it asks the stores. With 0 it looks at memory alone.
        """
        limit = None if max_reuse is None else checks.integer("max_reuse", max_reuse)
        timeout_s = checks.real("timeout_s", timeout_s, 0, 3600)
        ids, scope = for_native("token ids", tokens), context(salt, adapter, media)
        count, on_host, live_blocks, reason, differs_at = self.core.native.peek(ids, scope, limit)
        tiers = {"device": count - on_host, "host": on_host}
        match = Match(
            tokens=count,
            tiers={name: tokens for name, tokens in tiers.items() if tokens},
            reason=reason,
            differs_at=differs_at,
            live_blocks=live_blocks,
        )
        if not (self.core.tiers.clients and timeout_s):
            return match
        lookup = self.core.native.store_lookup(ids, scope, limit, count)
        return self.core.tiers.fetcher.extend(match, lookup, len(ids), limit, timeout_s)

    def prepare(
        self,
        seqs: Iterable[Sequence],
        counts: Integers | None = None,
        *,
        drafts: Iterable[Draft | None] | None = None,
        logits: Literal["last", "all"] = "last",
        pad_to: int | None = None,
    ) -> Step:
        """Reserve room for the next `counts[i]` uncomputed tokens of each sequence, or for all.

        It is all or nothing, and a failure evicts nothing. `CacheFullError` means later,
        `RequestTooLargeError` never, and `SequenceBusyError` that another step holds a sequence.
        It brings in what the sequences have on the host, but never reads a store.
        With recurrent layers, end steps at `Sequence.next_snapshot`, or later prompts may miss.

        `drafts` has a `Draft` or `None` for each sequence, to be computed on trial after its end.

        `pad_to` adds rows of one token, which write only to the reserved block, until there are so
        many. The tensors of padded decode steps keep their addresses, for a CUDA graph to capture.
        """
        all_logits = logits is not _LAST and checks.choice("logits", logits, _LAST, "all") == "all"
        batch = _batch(seqs)
        if pad_to is not None:
            pad_to = checks.integer("pad_to", pad_to, 1, MAX_PADDED_ROWS)
            require_padding(self.core.native.num_rows(batch), pad_to)
        sizes = None if counts is None else for_native("counts", counts)
        step = None
        try:
            step = Step(self.core.reserve(batch, sizes, None, drafts, overlap=False), self.pool)
            if not self.pool.is_meta:
                step.begin()
            if pad_to is not None:
                step.pad(pad_to, all_logits)
            elif all_logits:
                step.request_logits(np.arange(len(step.metadata.tokens)))
        except BaseException as error:
            if step is not None:
                step.abort()
            elif not isinstance(error, KVGroveError):
                # After Ctrl-C the traceback would keep the reservation, which dropping it aborts.
                traceback.clear_frames(error.__traceback__)
            raise
        return step

    def headroom(self, seqs: Iterable[Sequence]) -> int:
        """Return the blocks left to spare if the sequences computed all their known tokens now.

        It is negative if `prepare(seqs)` would find no room. Nothing is reserved or evicted.
        """
        return self.core.native.headroom(_batch(seqs), False)

    def kv(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a layer's K and V, each a strided view `[blocks, tokens, heads, dim]`."""
        return self.pool.kv(layer)

    def retain(
        self,
        tokens: Integers,
        retention: Retention,
        *,
        start: int = 0,
        salt: str | bytes | None = None,
        adapter: str | None = None,
        media: Iterable[Media] | None = None,
    ) -> int:
        """Replace all claims on the cached blocks of a prefix. The new durations start now.

        Blocks that begin before the position `start` are left alone. Return how many of its tokens
        are cached in the others.
        """
        ids, scope = for_native("token ids", tokens), context(salt, adapter, media)
        count = self.core.native.retain(
            ids, scope, claims(retention), checks.integer("start", start)
        )
        self.core.tiers.save()
        return count

    def evict(
        self,
        tokens: Integers,
        *,
        start: int = 0,
        salt: str | bytes | None = None,
        adapter: str | None = None,
        media: Iterable[Media] | None = None,
    ) -> int:
        """Drop from memory the blocks of a prefix that nobody holds, whatever their priority.

        Blocks that begin before the position `start` are left alone. All that continues the others
        goes too, as nothing could reach it. Return the number of blocks that were freed.
        """
        ids, scope = for_native("token ids", tokens), context(salt, adapter, media)
        return self.core.native.evict(ids, scope, checks.integer("start", start))

    def get_priority_by_block_id(self, id: int) -> int:
        """Return a block's priority now. It is 35 for a block that is free or does not exist."""
        block = checks.any_integer("id", id)
        return self.core.native.priority(block) if 0 <= block <= MAX_BLOCKS else DEFAULT_PRIORITY

    def events(self, *, max_events: int = 4096) -> EventStream:
        """Subscribe to the changes to what is cached, through a queue of up to `max_events`."""
        count = checks.integer("max_events", max_events, 1)
        self.core.require_digests()
        return EventStream(self, self.core.native, count, self.core.tiers.names)

    def reset(self, *, model_id: str | ModelId | None = None) -> None:
        """Forget everything. Open sequences go on, but nothing of theirs is ever reused.

        Stores forget nothing, so with them it needs a new `model_id`. One that this cache has had
        before does not find its earlier blocks.
        """
        self.core.reset(model_id)

    def stats(self) -> CacheStats:
        """Count blocks and hits."""
        (counts, shares), pool = self.core.native.stats(), self.pool
        groups = tuple(
            GroupStats(
                layers=group.layers,
                window=group.window,
                chunked=group.chunked,
                live_blocks=live,
                cached_blocks=cached,
            )
            for group, (live, cached) in zip(pool.groups, shares, strict=True)
        )
        states = None
        if pool.slot_bytes:
            slots = {name: counts[name] for name in ("free_slots", "cached_slots", "live_slots")}
            states = StateStats(
                total_slots=pool.capacity.state_slots, slot_bytes=pool.slot_bytes, **slots
            )
        live_bytes, peak_live_bytes = (
            counts[f"{kind}_blocks"] * pool.block_bytes + counts[f"{kind}_slots"] * pool.slot_bytes
            for kind in ("live", "peak_live")
        )
        return CacheStats(
            total_blocks=counts["total_blocks"],
            free_blocks=counts["free_blocks"],
            cached_blocks=counts["cached_blocks"],
            live_blocks=counts["live_blocks"],
            peak_live_blocks=counts["peak_live_blocks"],
            live_bytes=live_bytes,
            peak_live_bytes=peak_live_bytes,
            hit_tokens=counts["hit_tokens"],
            query_tokens=counts["query_tokens"],
            tiers=self.core.tiers.stats(counts),
            groups=groups,
            states=states,
        )

    async def flush(self) -> None:
        """Wait until all that has been published is in the stores, or they have failed."""
        await self.core.tiers.flush()

    async def aclose(self) -> None:
        """Flush, and close the stores for good. The cache keeps working in memory."""
        await self.core.tiers.aclose()

    def _new_pool(self, device: torch.device, dtype: torch.dtype, has_stores: bool) -> KVPool:
        return KVPool(self._layers, self._config, device, dtype, has_stores=has_stores)


def _batch(seqs: Iterable[Sequence]) -> tuple[Sequence, ...]:
    """Return the sequences as a tuple. The core checks the items as it reads them."""
    return tuple(seqs) if type(seqs) is list else checks.items("seqs", seqs)
