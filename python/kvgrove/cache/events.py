"""Events that report changes to a cache. Applied in order, they keep a mirror equal to it."""

import asyncio
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self, TypeAlias, overload

from kvgrove._native import CacheHandle
from kvgrove.cache.inputs import Media
from kvgrove.utils import running_loop, set_threadsafe


class _Tokens(Sequence[int]):
    """Token ids that behave as a tuple, and become Python integers only when they are read."""

    __slots__ = ("packed",)

    def __init__(self, packed: bytes) -> None:
        self.packed = packed

    def __len__(self) -> int:
        return len(self._ids())

    def __iter__(self) -> Iterator[int]:
        return iter(self._ids())

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[int, ...]: ...
    def __getitem__(self, index: int | slice) -> int | tuple[int, ...]:
        return tuple(self._ids()[index]) if isinstance(index, slice) else self._ids()[index]

    def __eq__(self, other: object) -> bool:
        return self.packed == other.packed if isinstance(other, _Tokens) else self[:] == other

    def __hash__(self) -> int:
        return hash(self[:])

    def __repr__(self) -> str:
        return repr(self[:])

    def _ids(self) -> memoryview:
        return memoryview(self.packed).cast("I")


@dataclass(frozen=True, slots=True, kw_only=True)
class BlocksStored:
    """A chain of blocks can now be reused from memory, or has been written to a store."""

    id: int
    """A stream numbers its events from 0."""

    digests: tuple[bytes, ...]
    """32 bytes for each block, which cover all the tokens up to it, its scope and the model."""

    parent: bytes | None
    """The block before the first, or `None` at the start of a prompt."""

    tokens: Sequence[int]
    """The blocks' tokens, end to end. A block that is not full comes in an event of its own.
    They are immutable, and they compare and slice as a tuple does."""

    tier: str
    priority: int

    salt: bytes | None = field(repr=False)
    """A salt that was given as text is encoded in UTF-8."""

    adapter: str | None

    media: tuple[Media, ...] = ()
    """The spans that begin in these blocks, counted from the first of `tokens`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class BlocksUpdated:
    """Blocks have moved between the device and the host, or have another priority."""

    id: int
    digests: tuple[bytes, ...]
    tier: str
    priority: int


@dataclass(frozen=True, slots=True, kw_only=True)
class BlocksRemoved:
    """Blocks are gone from a tier. In memory, any that continued them have gone before."""

    id: int
    digests: tuple[bytes, ...]
    tier: str


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheCleared:
    """All blocks are gone."""

    id: int


@dataclass(frozen=True, slots=True, kw_only=True)
class EventGap:
    """The reader fell behind, and events were lost. A mirror needs `EventStream.snapshot` now."""

    id: int
    """The id of the first event that was lost."""

    missed: int


CacheEvent: TypeAlias = BlocksStored | BlocksUpdated | BlocksRemoved | CacheCleared | EventGap

_KINDS: dict[str, type[CacheEvent]] = {
    "stored": BlocksStored,
    "updated": BlocksUpdated,
    "removed": BlocksRemoved,
    "cleared": CacheCleared,
    "gap": EventGap,
}


def _from_native(kind: str, fields: dict[str, Any], tiers: Sequence[str]) -> CacheEvent:
    if "tier" in fields:
        fields["tier"] = tiers[fields["tier"]]
    if "tokens" in fields:
        fields["tokens"] = _Tokens(fields["tokens"])
        fields["media"] = tuple(Media(*span) for span in fields["media"])
    if fields.get("adapter") is not None:
        fields["adapter"] = fields["adapter"].decode(errors="surrogatepass")
    return _KINDS[kind](**fields)


_Readers = dict[asyncio.Event, asyncio.AbstractEventLoop]


class EventStream:
    """A cache's events, in order, from when `KVCacheManager.events` made this.

    If the cache was not empty then, the first events store what it held. The queue is bounded: a
    reader that falls behind loses the oldest events and gets an `EventGap`, and the cache never
    waits. Closing it, leaving a `with` or `async with`, or dropping it ends the subscription.
    Once the cache is gone, iteration ends with the last event that is queued.
    """

    def __init__(
        self, cache: object, native: CacheHandle, max_events: int, tiers: tuple[str, ...]
    ) -> None:
        self._tiers = tiers
        self._readers: _Readers = {}
        wake = partial(_wake, self._readers)
        self._handle = native.subscribe(max_events, wake)
        self._cache = weakref.ref(cache, lambda _: wake())
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> CacheEvent:
        loop = running_loop()
        # A busy writer must not starve the loop. No event is taken yet, so a cancel loses none.
        await asyncio.sleep(0)
        woken = asyncio.Event()
        try:
            while True:
                # The reader registers before it reads, so that no event slips in between.
                self._readers[woken] = loop
                has_ended = self._closed or self._cache() is None
                if event := self._handle.next():
                    return _from_native(*event, self._tiers)
                if has_ended:
                    raise StopAsyncIteration
                await woken.wait()
                woken.clear()
        finally:
            self._readers.pop(woken, None)

    def drain(self) -> list[CacheEvent]:
        """Return the events that are queued, without waiting for more."""
        return [_from_native(*event, self._tiers) for event in iter(self._handle.next, None)]

    def snapshot(self) -> list[CacheEvent]:
        """Return a `CacheCleared`, and a `BlocksStored` for all that is in memory now.

        They take the place of the queued events: the stream goes on with what happens next.
        """
        return [_from_native(*event, self._tiers) for event in self._handle.snapshot()]

    def close(self) -> None:
        """End the subscription, and any iteration over it. Closing twice is harmless."""
        self._closed = True
        self._handle.close()
        _wake(self._readers)

    async def aclose(self) -> None:
        self.close()


def _wake(readers: _Readers) -> None:
    """Wake the tasks that wait. Any thread that changes the cache calls this."""
    with suppress(KeyError):
        while True:
            woken, loop = readers.popitem()
            set_threadsafe(loop, woken)
