"""Loads a starting request's blocks from the host, the stores and the connector, in that order."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from kvgrove.cache.core import KVCacheCore
from kvgrove.cache.inputs import context
from kvgrove.cache.sequence import Sequence
from kvgrove.connector.nixl.base import KVTransfer
from kvgrove.connector.scheduler import ConnectorScheduler
from kvgrove.errors import CacheFullError
from kvgrove.request import Request, SequenceState
from kvgrove.utils import join

_Tasks: TypeAlias = "dict[Request, asyncio.Task[None]]"


class KVLoader:
    """Runs a task for each request whose blocks are still on their way from another tier."""

    def __init__(
        self, core: KVCacheCore, connector: ConnectorScheduler | None, transfer: KVTransfer | None
    ) -> None:
        self._core = core
        self._connector = connector
        self.transfer = transfer
        self._cancelled: set[asyncio.Task[None]] = set()
        self.tasks: _Tasks = {}

        self.prefetches: _Tasks = {}
        """The task that works for a request which still waits. There is at most one."""

        self.prefetch_blocks = 0
        self._lookups: _Tasks = {}

    @property
    def holds_blocks(self) -> bool:
        """Whether transfers hold blocks that no running request has. They all have deadlines."""
        return bool(
            self._cancelled or self.prefetches or (self._connector and self._connector.transfers)
        )

    def load(self, request: Request, on_done: Callable[[BaseException | None], None]) -> bool:
        """Look beyond the device for a newly opened request. Return whether it has to wait."""
        seq = request.sequences[0]
        if self._core.start_loading(seq.sequence) or self._core.tiers.clients:
            self._spawn(self.tasks, request, self._from_all(seq), on_done)
        elif self.transfer and request.remote_blocks:
            self._spawn(self.tasks, request, self.transfer.load(seq), on_done)
        elif self._connector and (tokens := self._connector.match(seq)):
            self._spawn(self.tasks, request, self._connector.load(seq, tokens), on_done)
        return request in self.tasks

    def swap_in(self, request: Request, on_done: Callable[[BaseException | None], None]) -> bool:
        """Bring back a swapped request. Return whether it has to wait."""
        if self._connector:
            self._connector.report_anew(request)
        are_on_their_way = [self._core.start_loading(seq.sequence) for seq in request.sequences]
        if any(are_on_their_way):
            self._spawn(self.tasks, request, self._from_host(request), on_done)
        return request in self.tasks

    def prefetch(self, request: Request, blocks: int, on_done: Callable[[], None]) -> None:
        """Have the device cache up to `blocks` of a waiting request. A failure is only a miss."""

        def end(_: BaseException | None) -> None:
            self.prefetch_blocks = 0
            on_done()

        self.prefetch_blocks = blocks
        self._spawn(self.prefetches, request, self._into_cache(request), end)

    def look_up(self, request: Request, hit_tokens: int, on_found: Callable[[int], None]) -> None:
        """Ask the stores how long a hit they would make of a waiting request's hit in memory."""

        async def ask() -> None:
            scope = context(request.salt, request.adapter, request.media)
            lookup = self._core.native.store_lookup(
                request.prompt, scope, request.max_reuse(), hit_tokens
            )
            on_found(max(hit_tokens, await self._core.tiers.fetcher.stored_tokens(lookup)))

        self._spawn(self._lookups, request, ask(), lambda _: None)

    def cancel(self, request: Request) -> None:
        self._cancel(self.tasks, request)

    def cancel_prefetch(self, request: Request) -> None:
        """Cancel what was started for a request while it waited."""
        if request in self.prefetches:
            self.prefetch_blocks = 0
        self._cancel(self.prefetches, request)
        self._cancel(self._lookups, request)

    async def drain(self) -> None:
        """Wait until no transfer holds the blocks of a request that has stopped running."""
        if self._cancelled:
            await join(asyncio.ensure_future(asyncio.wait(set(self._cancelled))))
        if self._connector:
            await self._connector.transfers.drain()

    def _cancel(self, tasks: _Tasks, request: Request) -> None:
        if task := tasks.pop(request, None):
            task.cancel()
            self._cancelled.add(task)

    def _spawn(
        self,
        tasks: _Tasks,
        request: Request,
        load: Coroutine[Any, Any, None],
        on_done: Callable[[BaseException | None], None],
    ) -> None:
        tasks[request] = asyncio.create_task(load, name="kvgrove load")
        tasks[request].add_done_callback(partial(self._end, tasks, request, on_done))

    def _end(
        self,
        tasks: _Tasks,
        request: Request,
        on_done: Callable[[BaseException | None], None],
        task: "asyncio.Task[None]",
    ) -> None:
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        self._cancelled.discard(task)
        if tasks.get(request) is task:
            del tasks[request]
            on_done(error)

    async def _from_all(self, seq: SequenceState) -> None:
        with suppress(CacheFullError):  # Its first step brings them in, once there is room.
            await seq.sequence.ready()
        seq.recount()
        if self.transfer and seq.request.remote_blocks:
            await self.transfer.load(seq)
        elif self._connector and (tokens := self._connector.match(seq)):
            await self._connector.load(seq, tokens)

    async def _into_cache(self, request: Request) -> None:
        scope = context(request.salt, request.adapter, request.media)
        handle = self._core.native.open_for_prefetch(
            request.prompt, scope, request.max_reuse(), request.conversation_id
        )
        with Sequence(handle, self._core.tiers) as sequence:
            await sequence.ready()

    async def _from_host(self, request: Request) -> None:
        for seq in request.sequences:
            await self._core.tiers.arrival(seq.sequence.handle)
