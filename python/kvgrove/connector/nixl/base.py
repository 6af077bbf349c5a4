"""What the scheduler asks of either half of a pair, and what the two halves share."""

import asyncio
import hashlib
import logging
import math
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from kvgrove import checks
from kvgrove.cache.inputs import context
from kvgrove.cache.manager import KVCacheManager
from kvgrove.cache.metadata import AttentionMetadata
from kvgrove.connector.nixl.agent import close_agent, open_agent
from kvgrove.connector.nixl.channel import Identity
from kvgrove.connector.nixl.connector import NixlConnector
from kvgrove.errors import ArgumentTypeError, DeviceError, InvalidArgumentError
from kvgrove.request import Request, SequenceState
from kvgrove.utils import RunInThread, join, running_loop

T = TypeVar("T")

_log = logging.getLogger("kvgrove")

_WARNING_INTERVAL_S = 1.0
_FLAGS = {"prefill": "do_remote_decode", "decode": "do_remote_prefill"}
"""The field of vLLM's `kv_transfer_params` that asks each role to do its part."""


def asks_for_transfer(params: object, role: str | None) -> bool:
    """Return whether `kv_transfer_params` ask for anything. Raise if the role cannot give it."""
    if params is None:
        return False
    if not isinstance(params, Mapping):
        raise ArgumentTypeError(f"kv_transfer_params must be a dict, not {type(params).__name__}")
    is_asked = False
    for needed, flag in _FLAGS.items():
        value = params.get(flag)
        if value is not None and checks.instance(f"kv_transfer_params.{flag}", value, bool):
            if role != needed:
                raise InvalidArgumentError(
                    f"kv_transfer_params.{flag} needs an engine with the role {needed!r}, but this "
                    f"one has {'none' if role is None else repr(role)}"
                )
            is_asked = True
    return is_asked


class KVTransfer:
    """One engine's half. It runs on the event loop, and `run` calls NIXL in a thread of its own."""

    def __init__(self, connector: NixlConnector, cache: KVCacheManager, run: RunInThread) -> None:
        cache.pool.require_bytes()
        if not cache.identity.key:
            raise InvalidArgumentError(
                "a NixlConnector needs the model to have a model_id, or a peer's other weights "
                "could not be told from these"
            )
        self.connector = connector
        self._cache = cache
        self._run = run
        self._tokens_per_block = cache.config.tokens_per_block
        self._counts: Counter[str] = Counter()
        cache.core.tiers.connector_counts["connector"] = self._counts
        self._layout = _digest(cache.core.layout_identity())
        self._tasks: set[asyncio.Task[None]] = set()
        self._next_warning_s = -math.inf

    async def open(self) -> None:
        try:
            await self._on_ranks(open_agent, self.connector.is_local)
        except Exception as error:
            raise DeviceError(f"NIXL cannot use the pool: {error}") from error

    async def release_memory(self) -> None:
        """Let go of the pool, whose addresses may change. The next transfer registers it anew."""
        await self._on_ranks(close_agent)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await join(asyncio.ensure_future(asyncio.wait(self._tasks)))
        with suppress(Exception):  # A rank may be gone.
            await self.release_memory()

    def add(self, request: Request, params: Mapping[str, Any]) -> None:
        """Take a new request whose `kv_transfer_params` ask for this engine's role."""
        request.partial_reuse = False  # So a hit never ends inside a block that is passed on.

    def before_step(self, sequences: Sequence[SequenceState]) -> None:
        """Take note of the sequences for which a step is about to be reserved."""

    def note_step(self, sequences: Sequence[SequenceState], metadata: AttentionMetadata) -> None:
        """Take note of the step that has been reserved for them."""

    def release(self, request: Request) -> None:
        """Take note that a request has been preempted or has ended, before its blocks are freed.

        For a request that has ended, a second call may follow once they are.
        """

    def free_blocks(self) -> bool:
        """Give up some blocks for a request that finds no room. Return whether there were any."""
        return False

    async def load(self, seq: SequenceState) -> None:
        """Fetch a starting request's `remote_blocks`, or note in it why they did not come."""

    def _identity(self, request: Request, num_tokens: int) -> Identity:
        media = [span for span in request.media if span.start < num_tokens]
        scope = ascii((num_tokens, context(request.salt, request.adapter, media))).encode()
        tokens = request.prompt[:num_tokens].astype("<i4").tobytes()
        weights = (request.identity or self._cache.identity).key
        return Identity(_digest(ascii(weights).encode()), self._layout, _digest(scope + tokens))

    def _count_blocks(self, direction: str, tables: list[list[int]]) -> None:
        pool = self._cache.pool
        blocks = sum(len(table) - table.count(0) for table in tables[: len(pool.groups)])
        self._counts[f"{direction}_blocks"] += blocks
        self._counts[f"{direction}_bytes"] += blocks * pool.block_bytes + pool.slot_bytes

    def _on_ranks(
        self, function: Callable[..., T], *arguments: object
    ) -> "asyncio.Future[list[T]]":
        return self._run(self._cache.pool.run_on_ranks, function, *arguments)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work, name="kvgrove nixl")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _report(self, text: str) -> None:
        """Count a fault, and log it unless another has just been logged."""
        self._counts["errors"] += 1
        if (now_s := running_loop().time()) >= self._next_warning_s:
            self._next_warning_s = now_s + _WARNING_INTERVAL_S
            _log.warning("%s", text)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
