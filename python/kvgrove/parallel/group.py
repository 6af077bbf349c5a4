"""Rank 0's side of the ranks: calls that run on all of them, each within a deadline.

A call that raises on any rank raises on rank 0, and leaves the ranks ready for the next. A rank
that ends or falls silent fails the group for good, and the other ranks' processes then end.
"""

import atexit
import itertools
import os
import pickle
import signal
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait
from typing import Any, NoReturn, TypeVar

import torch

from kvgrove.errors import DeviceError
from kvgrove.parallel import launch
from kvgrove.parallel.channel import dumps
from kvgrove.parallel.collectives import CollectiveError, Collectives
from kvgrove.parallel.launch import STARTUP_TIMEOUT_S, Worker
from kvgrove.parallel.rank import Outcome, Rank, attempt
from kvgrove.parallel.worker import HEARTBEAT_S

T = TypeVar("T")

_REPLY_GRACE_S = 2.0
"""When a collective has timed out, the ranks that waited in it need a moment to say so."""

_torchrun_groups: list["RankGroup"] = []
"""torchrun's ranks outlive an engine, and serve the script's next one."""


class RankGroup:
    """All ranks of an engine. Rank 0 is this process, and runs a call in the calling thread."""

    def __init__(self, size: int, joins: bool) -> None:
        self.size = size
        self.rank = Rank(0, size)
        self._on_failure: Callable[[DeviceError], object] = lambda _: None
        self._finalizer: weakref.finalize[[], object] | None = None
        self._joins = joins
        self._pid = os.getpid()
        self._is_taken = True
        self._timeout_s = STARTUP_TIMEOUT_S
        self._failure: str | None = None
        self._has_ended = threading.Event()
        self._end_lock = threading.RLock()
        self._locks = {"steps": threading.RLock(), "transfers": threading.RLock()}
        self._connections = itertools.count()
        self._folder = launch.new_folder()
        try:
            self._workers = launch.find_workers(self._folder, size, joins)
        except BaseException:
            launch.remove_folder(self._folder)
            raise
        threading.Thread(target=self._watch, name="kvgrove heartbeats", daemon=True).start()
        atexit.register(self._close_at_exit)

    @classmethod
    def acquire(cls, size: int) -> "RankGroup":
        """Return torchrun's ranks if they are idle, or else new ones."""
        if launch.torchrun_rank(size) != 0:
            return cls(size, joins=False)
        if not _torchrun_groups:
            _torchrun_groups.append(cls(size, joins=True))
        elif not _torchrun_groups[0].take():
            return cls(size, joins=False)
        return _torchrun_groups[0]

    def take(self) -> bool:
        with self._end_lock:
            is_free = not (self._is_taken or self._has_ended.is_set())
            self._is_taken = True
        return is_free

    def set_up(self, devices: Sequence[torch.device], timeout_s: float) -> None:
        """Give each rank its device, and connect them."""
        precision = torch.get_float32_matmul_precision()
        self._run("steps", _set_up, [(devices, precision, self.threads_per_rank())])
        self.set_timeout(timeout_s)

    def threads_per_rank(self) -> int:
        return max(1, torch.get_num_threads() // self.size)

    def set_timeout(self, timeout_s: float) -> None:
        self._connect(timeout_s)
        self._timeout_s = timeout_s
        for worker in self._workers:
            for channel in worker.channels:
                channel.set_timeout(timeout_s)

    def run(self, function: Callable[..., T], *arguments: object, own: Any = None) -> list[T]:
        """Call `function(rank, *arguments)` on each rank, and return their results.

        The function may use collectives. Rank 0 calls `own()` instead, if that is given.
        """
        with self._locks["steps"]:
            try:
                return self._run("steps", function, [arguments], own)
            except Exception:
                self.require_alive()
                self._connect(self._timeout_s)
                raise

    def run_beside(self, function: Callable[..., T], *arguments: object) -> list[T]:
        """Do as `run` does, without waiting for a step. The function may use no collective."""
        return self._run("transfers", function, [arguments])

    def run_each(self, function: Callable[..., T], each: Sequence[tuple[Any, ...]]) -> list[T]:
        """Do as `run_beside` does, with arguments for each rank."""
        return self._run("transfers", function, each)

    def watch(self, on_failure: Callable[[DeviceError], object]) -> None:
        """Have a function called, in any thread, when the group fails. Raise if it has already."""
        self._on_failure = on_failure
        self.require_alive()

    def require_alive(self) -> None:
        if self._has_ended.is_set():
            raise DeviceError(self._failure or "the engine's ranks have been closed")

    def fail(self, reason: str, stuck: Sequence[Worker] = ()) -> DeviceError:
        """End all ranks, and return an error with the first reason that was given."""
        with self._end_lock:
            if not self._has_ended.is_set():
                self._failure = reason
                self._has_ended.set()
                for worker in stuck:  # Its connection is open, so the id is still its own.
                    with suppress(OSError):
                        os.kill(worker.pid, signal.SIGKILL)
                self._end(grace_s=0)
                with suppress(RuntimeError):  # The engine's event loop has closed.
                    self._on_failure(DeviceError(reason))
        return DeviceError(self._failure or reason)

    def release_with(self, owner: object) -> None:
        """Call `release` when an object is collected, unless that has been done by then."""
        self._finalizer = weakref.finalize(owner, self.release)
        self._finalizer.atexit = False

    def release(self) -> None:
        """Free all that the ranks hold for the engine. Processes that it started end."""
        if os.getpid() != self._pid:
            return
        self._on_failure = lambda _: None
        if self._finalizer is not None:
            self._finalizer.detach()
        if self._joins:
            with suppress(DeviceError):
                self._run("steps", _clear, [()])
        else:
            self.close()
        self.rank.clear()
        self._is_taken = False

    def close(self) -> None:
        with self._end_lock:
            if not self._has_ended.is_set():
                self._has_ended.set()
                self._end()

    def _close_at_exit(self) -> None:
        if os.getpid() == self._pid:
            self.close()

    def _end(self, **options: float) -> None:
        for worker in self._workers:
            for channel in worker.channels:
                channel.shut_down()
        if collectives := vars(self.rank).get("collectives"):
            collectives.abort()
        launch.end_processes([own.process for own in self._workers if own.process], **options)
        launch.remove_folder(self._folder)
        atexit.unregister(self._close_at_exit)

    def _connect(self, timeout_s: float) -> None:
        path = str(self._folder / f"collectives-{next(self._connections)}")
        try:
            self._run("steps", _connect, [(path, timeout_s)])
        except Exception as error:
            raise self.fail(f"the ranks cannot connect: {error}") from error

    def _run(
        self,
        name: str,
        function: Callable[..., T],
        each: Sequence[tuple[Any, ...]],
        own: Callable[[], T] | None = None,
    ) -> list[T]:
        """`each` has the arguments of each rank, or one entry for all."""
        if os.getpid() != self._pid:
            raise DeviceError("the engine's ranks serve the process that forked this one")
        messages = [dumps((function, arguments)) for arguments in each[1:] or each]
        with self._locks[name]:
            self.require_alive()
            started = time.monotonic()
            try:
                for worker, message in zip(self._workers, itertools.cycle(messages)):
                    try:
                        getattr(worker.channels, name).send(message)
                    except OSError as error:
                        self._lose(worker, error)
                call = own or partial(function, self.rank, *each[0])
                first = attempt(self.rank, call, name == "steps")
                waited_s = time.monotonic() - started
                is_late = isinstance(first.error, CollectiveError) and waited_s >= self._timeout_s
                replies = self._replies(name, _REPLY_GRACE_S if is_late else self._timeout_s)
            except BaseException as error:  # The ranks' replies would answer the wrong calls.
                self.fail(f"rank 0 was interrupted by {error!r} while it waited for the others")
                raise
        outcomes: list[Outcome] = [first, *map(pickle.loads, replies)]
        if errors := [outcome.error for outcome in outcomes if outcome.error is not None]:
            causes = (error for error in errors if not isinstance(error, CollectiveError))
            raise next(causes, None) or self.fail(f"a collective has failed: {errors[0]}")
        return [outcome.result for outcome in outcomes]

    def _replies(self, name: str, timeout_s: float) -> list[bytes]:
        pending: dict[Any, Worker] = {getattr(own.channels, name): own for own in self._workers}
        replies, deadline = dict.fromkeys(pending, b""), time.monotonic() + timeout_s
        while pending:
            ready: list[Any] = wait(pending, max(0, deadline - time.monotonic()))
            if not ready:
                raise self._time_out(list(pending.values()))
            for channel in ready:
                try:
                    replies[channel] = channel.receive()
                except (OSError, EOFError) as error:
                    self._lose(pending[channel], error)
                del pending[channel]
        return list(replies.values())

    def _watch(self) -> None:
        """Exchange heartbeats, which show a rank's end even while the engine is idle.

        Silence is counted in beats, so that time in which this process was stopped does not count.
        """
        silent_s = dict.fromkeys((worker.rank for worker in self._workers), 0.0)
        with suppress(DeviceError):
            while not self._has_ended.wait(HEARTBEAT_S):
                for worker in self._workers:
                    channel = worker.channels.heartbeats
                    try:
                        if channel.poll(0):
                            channel.receive()
                            silent_s[worker.rank] = 0
                        if not silent_s[worker.rank]:
                            channel.send(str(self._timeout_s).encode())
                    except (OSError, EOFError) as error:
                        self._lose(worker, error)
                    silent_s[worker.rank] += HEARTBEAT_S
                if stuck := [own for own in self._workers if silent_s[own.rank] > self._timeout_s]:
                    self._time_out(stuck)

    def _lose(self, worker: Worker, error: Exception) -> NoReturn:
        self.require_alive()
        if isinstance(error, BlockingIOError):
            raise self._time_out([worker])
        raise self.fail(f"rank {worker.rank} (process {worker.pid}) {worker.how_it_ended()}")

    def _time_out(self, stuck: Sequence[Worker]) -> DeviceError:
        who = f"rank {stuck[0].rank} (process {stuck[0].pid})"
        return self.fail(f"{who} has not answered within {self._timeout_s:g} s", stuck)


def _set_up(rank: Rank, devices: Sequence[torch.device], precision: str, threads: int) -> None:
    rank.device = devices[rank.index]
    rank.collectives = Collectives(rank.index, rank.size, rank.device)
    if rank.index:
        torch.set_float32_matmul_precision(precision)
        torch.set_num_threads(threads)


def _connect(rank: Rank, path: str, timeout_s: float) -> None:
    rank.collectives.connect(path, timeout_s)


def _clear(rank: Rank) -> None:
    if rank.index and (pool := vars(rank).get("pool")):
        pool.close()
    rank.clear()
