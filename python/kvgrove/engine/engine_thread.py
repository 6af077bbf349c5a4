"""An engine on an event loop of its own, for callers that are not async."""

import asyncio
import atexit
import concurrent.futures.thread  # noqa: F401 (Its hook at exit must run after ours.)
import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

import torch

from kvgrove.engine.offline_engine import OfflineEngine
from kvgrove.errors import EngineClosedError, KVGroveError
from kvgrove.kernels.cpu import end_openmp_pool

T = TypeVar("T")

_TICK_S = 0.1
"""How often a caller who waits wakes up, to show progress and to take signals."""

_open_threads: set["EngineThread"] = set()


class _Call(Generic[T]):
    """A call's outcome. Unlike a `Future`, it has no lock that Ctrl-C could leave held."""

    def __init__(self) -> None:
        self.task: asyncio.Task[None] | None = None
        self.results: list[T] = []
        self.error: BaseException | None = None
        self.has_ended = False
        self.wakeup: SimpleQueue[None] = SimpleQueue()

    def end(self, _: object = None) -> None:
        self.has_ended = True
        self.wakeup.put(None)


class EngineThread:
    """Enters an engine in a new thread, and runs coroutines there for any other thread."""

    def __init__(self, engine: OfflineEngine) -> None:
        self.engine = engine
        self._pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._is_stopping = asyncio.Event()
        self._contexts: set[AsyncExitStack] = set()
        self._started: Future[None] = Future()
        self._ended: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, name="kvgrove engine", daemon=True)
        self._own_threads = [self._thread]

    def start(self) -> None:
        # Hooks run last first, and that of `weakref.finalize` ends the runner's thread.
        atexit.unregister(_close_all)
        atexit.register(_close_all)
        self._thread.start()
        try:
            self._started.result()
        except BaseException:
            self.close()
            raise

    def call(
        self, function: Callable[[], Awaitable[T]], on_tick: Callable[[], None] = lambda: None
    ) -> T:
        """Await `function()` on the loop. Ctrl-C cancels it, and is raised once it has ended."""
        self.require_callable()
        end_openmp_pool()  # The caller's idle threads would take cores from the runner's.
        call: _Call[T] = _Call()
        try:
            self._schedule(self._begin, function, call)
            while not self._wait(call):
                on_tick()
        except BaseException:
            self._schedule(lambda: call.task.cancel() if call.task else call.end())
            while not self._wait(call):
                pass
            raise
        if not call.results:
            raise call.error or EngineClosedError("the engine is closed")
        return call.results.pop()

    @contextmanager
    def entered(self, new_context: Callable[[], AbstractAsyncContextManager[T]]) -> Iterator[T]:
        """Hold an async context on the loop, until the block ends or the engine is closed."""
        self._contexts.add(stack := AsyncExitStack())
        try:
            yield self.call(lambda: stack.enter_async_context(new_context()))
        finally:
            with suppress(EngineClosedError):
                try:
                    self.call(stack.aclose)
                except KeyboardInterrupt:  # It may have cancelled the call before its start.
                    self.call(stack.aclose)
                    raise
            self._contexts.discard(stack)

    def stop(self) -> None:
        """Have the engine close, and do not wait. The collector may call this in any thread."""
        if os.getpid() == self._pid:
            self._schedule(self._is_stopping.set)

    def close(self) -> None:
        """Close the engine and wait. In a forked child, it is the parent's and is left alone."""
        if os.getpid() == self._pid:
            self.require_callable()
            self.stop()
            self._thread.join()
            self._ended.result()

    def require_callable(self) -> None:
        """Raise where a wait for the engine would never end."""
        if os.getpid() != self._pid:
            raise EngineClosedError(
                "the LLM runs in the process that forked this one, and serves only that: "
                "make another in this process"
            )
        if threading.current_thread() in self._own_threads:
            raise KVGroveError(
                "an LLM cannot be called from code that it runs, such as a logits processor"
            )

    def _wait(self, call: _Call[T]) -> bool:
        """Wait for up to one tick, and return whether the call has ended, or never will."""
        if not (call.has_ended or self._loop.is_closed()):
            with suppress(Empty):
                call.wakeup.get(timeout=_TICK_S)
        return call.has_ended or self._loop.is_closed()

    def _schedule(self, callback: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # The loop has closed, which `_wait` notices.
            self._loop.call_soon_threadsafe(callback, *arguments)

    def _begin(self, function: Callable[[], Awaitable[T]], call: _Call[T]) -> None:
        async def answer() -> None:
            try:
                call.results.append(await self._awaited(function))
            except asyncio.CancelledError:
                raise
            except BaseException as error:  # A SystemExit would otherwise end the loop.
                call.error = error

        call.task = self._loop.create_task(answer())
        call.task.add_done_callback(call.end)

    async def _awaited(self, function: Callable[[], Awaitable[T]]) -> T:
        try:
            return await function()
        except BaseException:
            if self.engine.is_running:
                # A step in flight holds the blocks of cancelled requests until it has ended.
                async with self.engine.paused():
                    pass
            raise

    def _run(self) -> None:
        _open_threads.add(self)
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._serve())
        except BaseException as error:
            (self._ended if self._started.done() else self._started).set_exception(error)
        finally:
            _open_threads.discard(self)
            if not self._ended.done():
                self._ended.set_result(None)

    async def _serve(self) -> None:
        if (device := self.engine.cache.device).type == "cuda":
            torch.cuda.set_device(device)  # A new thread's current GPU is the first.
        async with self.engine:
            self._own_threads.append(await self.engine.runner_thread())
            self._started.set_result(None)
            await self._is_stopping.wait()
        for stack in self._contexts.copy():
            with suppress(EngineClosedError):
                await stack.aclose()


def _close_all() -> None:
    for thread in list(_open_threads):
        thread.close()


def _close_all_if_alone() -> None:
    """Close before `atexit`, where the thread pools that a store flushes in refuse all work.

    Python has yet to wait for the program's other threads, which may still be using an engine.
    """
    if all(own.daemon or own is threading.main_thread() for own in threading.enumerate()):
        _close_all()


with suppress(AttributeError, RuntimeError):  # The hook is CPython's, and refused during exit.
    threading._register_atexit(_close_all_if_alone)  # type: ignore[attr-defined]  # noqa: SLF001
