"""Writing published blocks to the stores, and loading blocks from them.

Blocks are copied out as they are published, up to a bound in bytes. Past it they wait in the cache,
where they can be evicted, and are copied as earlier writes end. So a slow store costs no request
any room.
"""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import cycle, filterfalse, islice
from typing import Any, NamedTuple

import anyio
import numpy as np
import torch

from kvgrove._native import (
    RECORD_HEADER_BYTES,
    CacheHandle,
    ChainHandle,
    PrefixHandle,
    SequenceHandle,
    StoreLookup,
    seal_records,
)
from kvgrove.cache.stats import Match, Reason
from kvgrove.errors import InvalidArgumentError
from kvgrove.storage.host import RecordCopier
from kvgrove.storage.pool import KVPool
from kvgrove.storage.transfers import Job, Transfer, Transfers
from kvgrove.stores.base import MAX_RECORD_BYTES, StoreEntry
from kvgrove.stores.client import StoreClient
from kvgrove.utils import Signal, watch


class Part(NamedTuple):
    """One of the pieces of a block that a store has a record for."""

    payload_bytes: int

    host_pool: RecordCopier | None
    """The object that copies the part, or `None` if it has no bytes."""


def parts_of(pool: KVPool, transfers: Transfers) -> list[Part]:
    """Return the groups without a window, even if there are none, each window's, and the state."""
    kinds: dict[tuple[int | None, int, bool], list[int]] = {(None, 0, False): []}
    for number, group in enumerate(pool.groups):
        kinds.setdefault((group.window, group.sink_tokens, group.chunked), []).append(number)
    host = transfers.host_blocks
    parts = [
        Part(len(own) * pool.block_bytes, host.records_of(own) if host and own else None)
        for own in kinds.values()
    ]
    return [*parts, Part(pool.slot_bytes, transfers.host_states)] if pool.slot_bytes else parts


def require_storable(parts: list[Part]) -> None:
    size_bytes = RECORD_HEADER_BYTES + max(part.payload_bytes for part in parts)
    if size_bytes > MAX_RECORD_BYTES:
        raise InvalidArgumentError(
            f"a block or a state would be a record of {size_bytes:,} bytes, but stores take up to "
            f"{MAX_RECORD_BYTES:,}: lower tokens_per_block, or use no stores"
        )


MAX_QUEUED_BYTES = 256 << 20
_WRITE_BYTES = 8 << 20

_MIN_RECORD_BYTES = 8 << 10
"""A smaller record counts as this size, so that the number of queued records is bounded too."""

_LINGER_S = 0.5
"""How long a small write waits for more blocks. A write costs much the same for any few."""

_READ_BYTES = 16 << 20
_MAX_READ_RECORDS = 1024
_READ_AHEAD = 3
_RECENT_HITS = 16


@dataclass(eq=False, slots=True)
class _PendingWrite:
    chains: list[ChainHandle] = field(default_factory=list)
    payloads: list[torch.Tensor] = field(default_factory=list)
    """The bytes of each chain, with a row for each record."""

    size: int = 0
    """The room that it has taken in the queue."""

    writers: int = 1


class Saver:
    """Takes blocks from the core, and gives each store's writer those that it wants."""

    def __init__(
        self,
        native: CacheHandle,
        transfers: Transfers,
        clients: list[StoreClient],
        parts: list[Part],
    ) -> None:
        self._native = native
        self._transfers = transfers
        self._parts = parts
        self._sizes = [max(part.payload_bytes, _MIN_RECORD_BYTES) for part in parts]
        self._room = MAX_QUEUED_BYTES
        self._writers = {
            client: _Writer(native, client, index) for index, client in enumerate(clients)
        }
        self._taken_records = 0

    def start_writes(self) -> bool:
        """Copy out as many waiting blocks as the queue has room for. Return whether that is all."""
        with self._transfers.lock:
            while self._room > 0 and self._transfers.new_closed_error is None:
                write, most = _PendingWrite(), min(self._room, _WRITE_BYTES)
                take = partial(self._native.take_unsaved, most, self._sizes)
                if (taken := self._transfers.start(take, partial(self._jobs, write))) is None:
                    return True
                size = sum(len(chain) * self._sizes[chain.part] for chain in taken[1])
                self._room, write.size = self._room - size, size
                self._taken_records += sum(map(len, taken[1]))
            return False

    async def flush(self, records: int) -> None:
        """Wait until all published blocks are written. At most `records` of them are waiting."""
        last = self._taken_records + records
        while True:
            has_all = self.start_writes() or self._taken_records >= last
            is_intact = await self._transfers.has_arrived()
            for writer in self._writers.values():
                await writer.flush()
            if has_all or not is_intact:
                return
            await asyncio.sleep(0.001)  # The room comes back in another thread.

    async def written(self, client: StoreClient) -> None:
        """On a client's own loop, wait for its queued writes, and let them linger."""
        await self._transfers.has_arrived()
        await self._writers[client].written()

    def _jobs(
        self, write: _PendingWrite, taken: tuple[Transfer, list[ChainHandle]] | None
    ) -> list[Job]:
        return [] if taken is None else [(taken[0], partial(self._copy_out, write, taken[1]))]

    def _copy_out(self, write: _PendingWrite, chains: list[ChainHandle]) -> None:
        """Copy blocks, and queue their writes. This runs in the transfers' thread, where no Ctrl-C
        can leave a lock of a store's client held."""
        shapes = [(len(chain), self._parts[chain.part].payload_bytes) for chain in chains]
        try:
            write.payloads = [torch.empty(shape, dtype=torch.uint8) for shape in shapes]
            write.chains = chains
        except (MemoryError, RuntimeError):  # The blocks in the pool are still sound.
            for client in self._writers:
                client.count(dropped_blocks=sum(map(len, chains)))
        for chain, payloads in zip(write.chains, write.payloads, strict=True):
            if host_pool := self._parts[chain.part].host_pool:
                host_pool.copy_out(chain.blocks, chain.on_host, payloads)
        self._transfers.drain()
        with self._transfers.lock:
            for writer in self._writers.values():
                if future := writer.submit(write):
                    write.writers += 1
                    future.add_done_callback(partial(self._end_write, write))
            self._end_write(write)

    def _end_write(self, write: _PendingWrite, _: object = None) -> None:
        with self._transfers.lock:
            write.writers -= 1
            if not write.writers:
                self._room += write.size
                self.start_writes()


class _Writer:
    """Writes one store's queue in order, and combines small writes."""

    def __init__(self, native: CacheHandle, client: StoreClient, index: int) -> None:
        self._native = native
        self._client = client
        self._index = index
        self._queue: deque[_PendingWrite] = deque()
        self._lock = asyncio.Lock()
        self._last: Future[None] | None = None
        self._flushes = 0
        self._changed = Signal()

    def submit(self, write: _PendingWrite) -> "Future[None] | None":
        if not (count := self._wanted_blocks([write])):
            return None
        if (future := self._client.submit(partial(self._write, write))) is None:
            self._client.count(dropped_blocks=count)
        self._last = future or self._last
        return future

    async def flush(self) -> None:
        if self._last is not None and not self._last.done():
            await self._client.result(self._client.submit(self._write_now))

    async def written(self) -> None:
        if self._last is not None:  # Writes end in their order.
            await watch(self._last)

    async def _write_now(self) -> None:
        self._flushes += 1
        self._changed.notify()
        try:
            await self.written()
        finally:
            self._flushes -= 1

    def _is_due(self) -> bool:
        return self._flushes > 0 or sum(queued.size for queued in self._queue) >= _WRITE_BYTES

    async def _write(self, write: _PendingWrite) -> None:
        self._queue.append(write)
        self._changed.notify()
        try:
            async with self._lock:
                if write not in self._queue:
                    return  # An earlier write has taken these blocks along.
                with anyio.move_on_after(_LINGER_S):
                    await self._changed.until(self._is_due)
                batch, count = [], 0
                while self._queue and count < _WRITE_BYTES:
                    batch.append(self._queue.popleft())
                    count += batch[-1].size
                await self._write_batch(batch)
        finally:
            if write in self._queue:
                self._queue.remove(write)
                self._client.count(dropped_blocks=self._wanted_blocks([write]))

    async def _write_batch(self, batch: list[_PendingWrite]) -> None:
        client, lost = self._client, None
        chains, entries = [], []
        if client.is_up:
            for write in batch:
                for chain, payloads in zip(write.chains, write.payloads, strict=True):
                    if chain.memory_priority >= client.min_priority:
                        chains.append(chain)
                        entries += _entries(chain, payloads)
            lost = await client.write(entries)
        if lost is None:
            client.count(dropped_blocks=self._wanted_blocks(batch))
            return
        size = sum(len(entry.record) - RECORD_HEADER_BYTES for entry in entries)
        client.count(written_blocks=len(entries), written_bytes=size)
        for chain in chains:
            self._native.emit_saved(self._index, chain)
        self._native.emit_lost(self._index, lost)

    def _wanted_blocks(self, writes: Iterable[_PendingWrite]) -> int:
        chains = (chain for write in writes for chain in write.chains)
        return sum(
            len(chain) for chain in chains if chain.memory_priority >= self._client.min_priority
        )


def _entries(chain: ChainHandle, payloads: torch.Tensor) -> list[StoreEntry]:
    keys, priority = chain.keys, chain.priority
    parts = zip(keys, seal_records(keys, payloads.numpy()), chain.parents, strict=True)
    return [
        StoreEntry(key=key, record=record, parent=parent, priority=priority)
        for key, record, parent in parts
    ]


class Fetcher:
    """Loads blocks from the stores. It verifies records first, so a bad one evicts nothing."""

    def __init__(
        self,
        transfers: Transfers,
        saver: Saver,
        clients: list[StoreClient],
        parts: list[Part],
        tokens_per_block: int,
    ) -> None:
        self._transfers = transfers
        self._saver = saver
        self._clients = clients
        self._parts = parts
        self._tokens_per_block = tokens_per_block
        self._overdue: dict[StoreClient, Future[list[bool] | None]] = {}
        self._checkers = {client: _HitChecker(client, saver) for client in clients}
        self._checks: dict[Future[None], StoreClient] = {}

    def extend(
        self,
        match: Match,
        lookup: StoreLookup,
        length: int,
        max_reuse: int | None,
        timeout_s: float,
    ) -> Match:
        """Return a match in memory, of a prompt of `length` tokens, with what the stores add."""
        deadline_s, known = time.monotonic() + timeout_s, lookup.known_blocks
        if known == len(lookup):
            return match
        responsive = [
            client
            for client in self._clients
            if client not in self._overdue or self._overdue[client].done()
        ]
        asked = self._ask(responsive, lookup)
        answers = {client: client.result_by(future, deadline_s) for client, future in asked.items()}
        self._overdue |= {
            client: future for client, future in asked.items() if future and not future.done()
        }
        tokens, reads = lookup.select(self._present(answers))
        if tokens <= match.tokens:
            return match

        # Where a block's own record is not needed, its tokens count for the store of the last one.
        last = (
            (len(self._parts) - 1) * (len(lookup) - known)
            + max(map(max, filter(None, reads)))
            - known
        )
        tiers, end = Counter(match.tiers), match.tokens
        for index in range(-(-tokens // self._tokens_per_block) - known):
            has = (
                client
                for at in (index, last)
                for client, found in answers.items()
                if found and found[at]
            )
            start, end = end, min((known + index + 1) * self._tokens_per_block, tokens)
            tiers[next(has, self._clients[0]).name] += end - start
        reason: Reason = (
            "never_seen" if end < len(lookup) * self._tokens_per_block else "block_border"
        )
        reason = (
            "end_of_prompt" if end == length - 1 else "max_reuse" if end == max_reuse else reason
        )
        return replace(match, tokens=end, tiers=dict(tiers), reason=reason, differs_at=None)

    async def stored_tokens(self, lookup: StoreLookup) -> int:
        """Return the hit that the stores would allow, or 0 if they add nothing. It reads none."""
        if lookup.known_blocks == len(lookup):
            return 0
        return lookup.select(await self._await_present(lookup))[0]

    async def fetch(self, sequence: SequenceHandle) -> None:
        """Load a sequence's next blocks, as far as the stores have them and the pool has room."""
        lookup, prefix = sequence.store_lookup(), sequence.prefix()
        if lookup.known_blocks:
            hit = _MemoryHit(prefix, lookup, len(self._parts))
            for client, checker in self._checkers.items():
                self._start_check(client, partial(checker.check, hit))
        reads = [list(range(lookup.known_blocks, len(lookup)))]
        if len(self._parts) > 1 and reads[0]:
            # Not every block can be resumed from, so the end must be chosen before any is read.
            if present := await self._await_present(lookup):
                stored = lookup.known_blocks + [*present[0], False].index(False)
                sequence.set_branch_point(stored * self._tokens_per_block)
            _, reads = lookup.select(present)
        for part, indices in enumerate(reads):
            misses = 0
            for client in cycle(self._clients):
                if not indices or misses == len(self._clients):
                    break
                if (count := await self._read(client, sequence, lookup, part, indices)) is None:
                    return
                indices, misses = indices[count:], 1 if count else misses + 1

    async def flush(self) -> None:
        """Wait until the blocks that hit in memory, but that a store lacks, are queued again."""
        for check, client in self._checks.copy().items():
            await client.result(check)

    def check_recent_hits(self) -> None:
        """Start to check every block of the latest hits, since no later hit will find a gap."""
        for client, checker in self._checkers.items():
            if self._checks or checker.recent_hits:
                self._start_check(client, checker.check_recent)

    def _start_check(
        self, client: StoreClient, work: Callable[[], Coroutine[Any, Any, None]]
    ) -> None:
        if check := client.submit(work):
            self._checks[check] = client
            check.add_done_callback(self._checks.pop)

    def _ask(
        self, clients: list[StoreClient], lookup: StoreLookup
    ) -> "dict[StoreClient, Future[list[bool] | None] | None]":
        """Ask for each part of the blocks that are not known, part by part."""
        unknown = list(range(lookup.known_blocks, len(lookup)))
        keys = [key for part in range(len(self._parts)) for key in lookup.keys(part, unknown)]
        return {client: client.submit(partial(client.contains, keys)) for client in clients}

    async def _await_present(self, lookup: StoreLookup) -> list[list[bool]]:
        asked = self._ask(self._clients, lookup)
        found = await asyncio.gather(*(client.result(future) for client, future in asked.items()))
        return self._present(dict(zip(asked, found, strict=True)))

    def _present(self, answers: Mapping[StoreClient, list[bool] | None]) -> list[list[bool]]:
        found = [answer for answer in answers.values() if answer]
        present: list[list[bool]] = (
            np.any(found, axis=0).reshape(len(self._parts), -1).tolist() if found else []
        )
        return present

    async def _read(
        self,
        client: StoreClient,
        sequence: SequenceHandle,
        lookup: StoreLookup,
        part: int,
        indices: list[int],
    ) -> int | None:
        """Return how many leading blocks one store has supplied, or `None` if no more can be taken.

        Once a whole batch has hit, later ones are read while earlier ones are verified and copied.
        """
        payload_bytes, host_pool = self._parts[part]
        size = min(max(1, _READ_BYTES // max(1, payload_bytes)), _MAX_READ_RECORDS)
        batches = (indices[start : start + size] for start in range(0, len(indices), size))
        reads: deque[Future[list[memoryview] | None] | None] = deque()
        taken = transfer = 0
        try:
            while taken < len(indices) and taken % size == 0:
                for batch in islice(batches, _READ_AHEAD - len(reads) if taken else 1):
                    reads.append(
                        client.submit(partial(client.read, lookup.keys(part, batch), payload_bytes))
                    )
                if not (payloads := await client.result(reads.popleft())):
                    break
                await self._transfers.arrival(transfer)
                batch = indices[taken : taken + len(payloads)]
                supply = partial(sequence.supply, lookup, part, batch)
                supplied = self._transfers.start(
                    supply, partial(_jobs_of_read, host_pool, payloads)
                )
                if supplied is None:
                    return None
                (transfer, _, _), _, count, tokens = supplied
                client.count(hit_tokens=tokens)
                if count < len(payloads):
                    return None
                taken += count
            return taken
        finally:
            for read in filter(None, reads):
                read.cancel()


def _jobs_of_read(
    host_pool: RecordCopier | None,
    payloads: list[memoryview],
    supplied: tuple[Transfer, list[int], int, int] | None,
) -> list[Job]:
    if supplied is None:
        return []
    transfer, blocks, count, _ = supplied
    return [(transfer, partial(host_pool.copy_in, blocks, payloads[:count]) if host_pool else None)]


@dataclass(eq=False)
class _MemoryHit:
    """A prefix that a prompt has found in memory."""

    prefix: PrefixHandle
    lookup: StoreLookup
    num_parts: int

    @cached_property
    def blocks(self) -> dict[bytes, int]:
        """The keys that a store needs to continue this prefix, each with its block's index."""
        blocks: dict[bytes, int] = {}
        for part, indices in enumerate(self.lookup.known_parts()):
            blocks |= zip(self.lookup.keys(part, indices), indices, strict=True)
        return blocks

    @cached_property
    def ends(self) -> list[bytes]:
        """The keys of the first and the last block, since stores evict from either end."""
        return self.lookup.keys(0, [0, self.lookup.known_blocks - 1])

    def last_state(self) -> list[bytes]:
        """Return the key of the recurrent state at the end. A store need not have it."""
        has_state = self.num_parts > len(self.lookup.known_parts())
        last = [self.lookup.known_blocks - 1] if has_state else []
        return self.lookup.keys(self.num_parts - 1, last)


class _HitChecker:
    """Renews in one store the prefixes that hit in memory, and writes again what it has lost.

    A hit asks about its two ends, and about the blocks that the client has not met lately. Only
    if one of those is missing does it ask about the rest. All this runs on the client's loop.
    """

    def __init__(self, client: StoreClient, saver: Saver) -> None:
        self.recent_hits: deque[_MemoryHit] = deque(maxlen=_RECENT_HITS)
        self._client = client
        self._saver = saver
        self._waiting: list[_MemoryHit] = []
        self._lock = asyncio.Lock()

    async def check(self, hit: _MemoryHit) -> None:
        self.recent_hits.append(replace(hit))  # The copy does not keep the computed keys.
        await self._saver.written(self._client)
        self._waiting.append(hit)
        async with self._lock:
            # Hits that came during the last check share a call, so a slow store has no backlog.
            hits, self._waiting = self._waiting, []
            presence, keys = self._client.presence(), []
            for waiting in hits:
                keys += [key for key in waiting.ends if presence.get(key)]
                keys += filterfalse(presence.__contains__, [*waiting.blocks, *waiting.last_state()])
            if answers := await self._client.touch(list(dict.fromkeys(keys))):
                missing = {key for key, is_stored in answers.items() if not is_stored}
                broken = [waiting for waiting in hits if not missing.isdisjoint(waiting.blocks)]
                await self._check_whole(broken, answers)

    async def check_recent(self) -> None:
        await self._saver.written(self._client)
        async with self._lock:
            hits = list(self.recent_hits)
            self.recent_hits.clear()
            await self._check_whole(hits, {})

    async def _check_whole(self, hits: list[_MemoryHit], answers: dict[bytes, bool]) -> None:
        """Ask about the keys that have no answer yet, and save each prefix from its first gap."""
        keys = dict.fromkeys(key for hit in hits for key in hit.blocks if key not in answers)
        answers = answers | (await self._client.touch(list(keys)) or {})
        for hit in hits:
            if gaps := [index for key, index in hit.blocks.items() if answers.get(key) is False]:
                hit.prefix.save_again(min(gaps), self._client.min_priority)
        if not all(answers.values()):
            self._saver.start_writes()
