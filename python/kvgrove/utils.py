"""Small helpers for every package: optional imports, waiting across tasks, and an LRU cache."""

import asyncio
import operator
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

import anyio

from kvgrove.errors import DeviceError, KVGroveError, MissingExtraError

T = TypeVar("T")


class RunInThread(Protocol):
    """Calls a function in the runner's thread, between two steps."""

    def __call__(self, function: Callable[..., T], *arguments: object) -> "asyncio.Future[T]": ...


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Turn a failed import into one line that says how to install the extra."""
    try:
        yield
    except ImportError as error:  # The package is missing, or too old to have a name.
        reason = str(error).strip().partition("\n")[0]
        raise MissingExtraError(
            f"this needs the {extra} extra ({reason}). "
            f"In kvgrove's checkout, run: pip install '.[{extra}]'"
        ) from error


def call_into(results: list[T], call: Callable[[], T]) -> None:
    """Append a call's result to a list, so that Ctrl-C cannot come between the two.

    Signal handlers run only between bytecodes, so `call` must be native, or a `partial` of that.
    """
    results.extend(map(operator.call, [call]))


def running_loop() -> asyncio.AbstractEventLoop:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        raise KVGroveError(
            "kvgrove needs asyncio, and no asyncio event loop is running in this thread. Under "
            "trio or another library, run it with asyncio.run in a thread of its own"
        ) from None


class WorkerThread:
    """A thread that makes calls in their order. It ends with `stop`, or when this is dropped.

    A call costs a fraction of what a `ThreadPoolExecutor` takes, which makes a future for each.
    """

    def __init__(self, purpose: str) -> None:
        calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        thread = threading.Thread(None, _serve, f"kvgrove {purpose}", [calls], daemon=True)
        self.submit = calls.put
        self.stop = weakref.finalize(self, _stop, calls, thread)
        try:
            thread.start()
        except RuntimeError as error:
            text = f"there is no memory or thread left for {purpose}: {error}"
            raise DeviceError(text) from error


def _serve(calls: "SimpleQueue[Callable[[], object] | None]") -> None:
    while call := calls.get():
        call()
        del call  # An idle thread must not keep the pool alive.


def _stop(calls: "SimpleQueue[Callable[[], object] | None]", thread: threading.Thread) -> None:
    calls.put(None)
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join()


class Signal:
    """A condition variable for one event loop. It costs nothing while nobody waits."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] = []

    def notify(self) -> None:
        if self._waiters:
            waiters, self._waiters = self._waiters, []
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)

    async def wait(self) -> None:
        """Wait for the next `notify`. A stream does so for each token, so this uses no `Event`."""
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        try:
            await waiter
        except asyncio.CancelledError:
            with suppress(ValueError):
                self._waiters.remove(waiter)
            raise

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.wait()


async def join(future: "asyncio.Future[T]") -> T:
    """Wait for a future to end, and only then let a cancellation through.

    anyio's shield stops only anyio's cancellation, so the loop also catches asyncio's.
    """
    cancellation = None
    with anyio.CancelScope(shield=True):
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as error:
                cancellation = error
    if cancellation:
        if not future.cancelled():
            future.exception()  # This keeps asyncio from logging an unretrieved exception.
        raise cancellation
    return future.result()


def set_threadsafe(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    """Set an event from any thread, unless its loop has closed."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(event.set)


async def watch(future: "Future[Any]", limit_s: float | None = None) -> bool:
    """Return whether another thread's future ends in time. The future is never cancelled."""
    if not future.done():
        loop, ended = running_loop(), asyncio.Event()

        future.add_done_callback(lambda _: set_threadsafe(loop, ended))
        with anyio.move_on_after(limit_s):
            await ended.wait()
    return future.done()


class LRUCache(Generic[T]):
    """Keeps the values that were last used, up to a total size. Threads may share it."""

    def __init__(self, max_size: int) -> None:
        self._free = max_size
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._lock = threading.RLock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: T, size: int) -> None:
        with self._lock:
            self.pop(key)
            self._entries[key] = value, size
            self._free -= size
            while self._free < 0:
                self.pop(next(iter(self._entries)))

    def pop(self, key: Hashable) -> T | None:
        with self._lock:
            value, size = self._entries.pop(key, (None, 0))
            self._free += size
            return value

    def clear(self) -> None:
        with self._lock:
            for key in list(self._entries):
                self.pop(key)
