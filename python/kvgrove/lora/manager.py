"""Adapters by name: their cache in host memory, and their bytes on the device as a resource."""

import asyncio
import os
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import anyio
import anyio.to_thread
import torch

from kvgrove.config import AdapterConfig
from kvgrove.errors import (
    AdapterLoadError,
    AdapterTooLargeError,
    ArgumentTypeError,
    EngineClosedError,
    InvalidArgumentError,
    QueueFullError,
    UnknownAdapterError,
)
from kvgrove.kernels.cpu import end_openmp_pool
from kvgrove.lora.layers import LoRAWorker
from kvgrove.lora.loader import describe, read_adapter
from kvgrove.lora.snapshot import Snapshot, take_snapshot
from kvgrove.lora.weights import Weights
from kvgrove.request import Request
from kvgrove.resources.base import MAX_OVERTAKES, BaseResourceManager
from kvgrove.storage.memory import free_bytes
from kvgrove.utils import RunInThread, Signal, join

_DEFAULT_SHARE_OF_FREE_MEMORY = 0.25


class PeftCacheManager(BaseResourceManager):
    """A host cache and a device cache of adapters. An engine makes one, as `engine.adapters`.

    A request pins its adapter on the host from submission to its end, and on the device while it
    runs. What is on the device is on the host too. This class decides on the event loop, and the
    runner's thread copies the weights later.
    """

    def __init__(
        self,
        config: AdapterConfig,
        device: torch.device,
        worker: LoRAWorker,
        run: RunInThread,
    ) -> None:
        host_bytes, device_bytes = int(config.host_bytes), config.device_bytes
        if device_bytes is None:
            device_bytes = min(host_bytes, int(_DEFAULT_SHARE_OF_FREE_MEMORY * free_bytes(device)))
        self._limits = {"host_bytes": host_bytes, "device_bytes": int(device_bytes)}
        self._worker = worker
        self._run = run
        self._host = HostCache(host_bytes, self._read, self._drop)
        self._names_lock = anyio.Lock()
        """Makes loads and unloads take effect in the order of their calls."""

        self._on_device: dict[str, Weights] = {}
        """By key, the least recently used first."""

        self._submitted: dict[Request, str] = {}
        self._running: dict[Request, str] = {}

    @property
    def names(self) -> list[str]:
        """The names that requests may ask for."""
        return list(self._host.sources)

    @property
    def keys(self) -> dict[str, str]:
        """For each name, the `adapter` that stands for its content in the cache and its events."""
        return {name: source.key for name, source in self._host.sources.items()}

    @property
    def used_host_bytes(self) -> int:
        return self._host.used_bytes

    @property
    def used_device_bytes(self) -> int:
        return sum(weights.size_bytes for weights in self._on_device.values())

    def get_max_resource_count(self) -> int:
        return self._limits["device_bytes"]

    def get_needed_resource_to_completion(self, request: Request) -> int:
        key = self._submitted.get(request)
        return 0 if key is None else self._host.weights[key].size_bytes

    def get_sharing_key(self, request: Request) -> str | None:
        return self._submitted.get(request)

    def activate(self, requests: Iterable[Request]) -> None:
        """Have the runner hold the adapters of a step's requests, evicting others if need be."""
        users = {request: request.adapter for request in requests if request.adapter is not None}
        self._running |= users
        is_growing = False
        for key in dict.fromkeys(users.values()):
            if self._on_device.pop(key, None) is None:
                self._run(self._worker.add, self._host.weights[key])
                is_growing = True
            self._on_device[key] = self._host.weights[key]
        if is_growing:
            self._evict()

    def free_resources(self, request: Request) -> None:
        self._running.pop(request, None)

    def end_request(self, request: Request) -> None:
        if key := self._submitted.pop(request, None):
            self._host.unpin(key)

    def shutdown(self) -> None:
        self._submitted.clear()
        self._running.clear()
        while self._on_device:  # The runner's thread has ended.
            self._worker.remove(self._on_device.popitem()[0])
        self._host.close()

    async def load(self, name: str, folder: object) -> None:
        """Do the work of `Engine.load_adapter`."""
        # The copy comes before any wait: training may go on, and ranks gather in program order.
        source = (
            take_snapshot(folder) if isinstance(folder, torch.nn.Module) else _absolute_path(folder)
        )
        async with self._names_lock:
            self._host.require_open()
            weights = await self._read(source, None)
            for limit, size_bytes in self._limits.items():
                if weights.size_bytes > size_bytes:
                    raise AdapterTooLargeError(
                        f"{describe(source)} takes {weights.size_bytes:,} bytes, but the "
                        f"cache has {limit}={size_bytes:,}"
                    )
            self._host.add(name, source if isinstance(source, Path) else None, weights)

    async def unload(self, name: str) -> None:
        """Do the work of `Engine.unload_adapter`."""
        async with self._names_lock:
            self._host.remove(name)

    def require_known(self, name: str) -> None:
        """Raise `UnknownAdapterError` unless requests may ask for this name."""
        self._host.source(name)

    async def attach(self, request: Request, name: str, wait: bool) -> None:
        """Bind a new request to the weights that a name stands for now, until `end_request`."""
        request.adapter = self._submitted[request] = key = await self._host.pin(name, wait)
        if request.images is not None and (reason := self._host.weights[key].image_refusal):
            raise InvalidArgumentError(f"the adapter {name!r} takes no images: {reason}")

    async def _read(self, source: Path | Snapshot, saved_names: frozenset[str] | None) -> Weights:
        layers = await join(self._run(self._worker.find_layers))

        def read() -> Weights:
            try:
                return read_adapter(source, layers.targets, saved_names)
            finally:
                end_openmp_pool()

        weights = await anyio.to_thread.run_sync(read, abandon_on_cancel=True)
        layers.wrap([*weights.modules, *weights.overrides])
        return weights

    def _evict(self) -> None:
        """Evict idle adapters from the device. The scheduler has made sure that the others fit."""
        pinned = set(self._running.values())
        excess = self.used_device_bytes - self._limits["device_bytes"]
        for key in list(self._on_device):
            if excess > 0 and key not in pinned:
                excess -= self._on_device[key].size_bytes
                self._drop(key)

    def _drop(self, key: str) -> None:
        if key in self._on_device:
            with suppress(EngineClosedError):  # `shutdown` then removes it.
                self._run(self._worker.remove, key)
                del self._on_device[key]


def _absolute_path(folder: object) -> Path:
    """Return a path that still holds if the working directory changes."""
    name = os.fspath(folder) if isinstance(folder, os.PathLike) else folder
    if not isinstance(name, str):
        kind = type(folder).__name__
        raise ArgumentTypeError(f"an adapter's folder must be a path or a PEFT model, not {kind}")
    if not name:
        raise InvalidArgumentError("the name of the adapter's folder is empty")
    return Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (It never raises.)


class _Source(NamedTuple):
    origin: Path | Weights
    """Its folder, or else the weights themselves, since a live model does not keep them."""

    key: str
    size_bytes: int
    saved_names: frozenset[str]


class HostCache:
    """An LRU cache whose misses are served in order. `on_drop` gets each dropped copy's key.

    Names with equal content share one copy. A copy lives while a name or a request has it, and only
    a request keeps it from being evicted. One that was evicted is read from its folder again.
    """

    def __init__(
        self,
        capacity_bytes: int,
        read: Callable[[Path, frozenset[str]], Awaitable[Weights]],
        on_drop: Callable[[str], None],
    ) -> None:
        self._capacity_bytes = capacity_bytes
        self._read = read
        self._on_drop = on_drop
        self.sources: dict[str, _Source] = {}
        self.weights: dict[str, Weights] = {}
        """By key, the least recently used first."""

        self.used_bytes = 0
        self._pins: Counter[str] = Counter()
        self._turns: deque[object] = deque()
        self._name_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        """Only one request for each name waits for a turn, so that a change wakes few."""

        self._lacks_room = False
        """Whether the request whose turn it is waits for others to end."""

        self._overtakes = 0
        self._changed = Signal()
        self._is_closed = False

    def add(self, name: str, folder: Path | None, weights: Weights) -> None:
        """Give a name to weights, and keep them unless requests pin all the room."""
        self.require_open()
        old = self.sources.get(name)
        weights = self.weights.get(weights.key, weights)
        origin = weights if folder is None else folder
        self.sources[name] = _Source(origin, weights.key, weights.size_bytes, weights.saved_names)
        if old is not None:
            self._release(old.key)
        if weights.key in self.weights:
            self._touch(weights.key)
        elif self._make_room(weights.size_bytes):
            self._keep(weights)

    def remove(self, name: str) -> None:
        key = self.source(name).key
        del self.sources[name]
        self._release(key)

    async def pin(self, name: str, wait: bool) -> str:
        """Return the key of the weights that a name stands for, once they are loaded and pinned."""
        key = self.source(name).key
        if key in self.weights and self._overtakes < MAX_OVERTAKES:
            self._overtakes += self._lacks_room
        elif wait:
            async with self._name_locks.setdefault(name, asyncio.Lock()):
                key = await self._fetch_in_turn(name, wait)
        else:
            key = await self._fetch_in_turn(name, wait)
        self._pins[key] += 1
        return key

    def unpin(self, key: str) -> None:
        self._touch(key)
        self._pins[key] -= 1
        if not self._pins[key]:
            del self._pins[key]
            self._release(key)

    def close(self) -> None:
        self._is_closed = True
        self.sources.clear()
        self._pins.clear()
        for key in list(self.weights):
            self._drop(key)
        self._changed.notify()

    async def _fetch_in_turn(self, name: str, wait: bool) -> str:
        self._turns.append(turn := object())
        try:
            while True:
                source = self.source(name)  # It may be replaced or unloaded at any wait.
                if self._turns[0] is turn:
                    if source.key in self.weights:
                        return source.key
                    self._lacks_room = not self._make_room(source.size_bytes)
                    if not self._lacks_room:
                        await self._read_again(name, source)
                        continue
                    self._changed.notify()  # Some of those behind may not want to wait.
                elif source.key in self.weights and self._overtakes < MAX_OVERTAKES:
                    self._overtakes += self._lacks_room
                    return source.key
                if self._lacks_room and not wait:
                    raise QueueFullError(
                        f"the adapter {name!r} must wait for room: other requests' adapters fill "
                        f"host_bytes={self._capacity_bytes:,}"
                    )
                await self._changed.wait()
        finally:
            if self._turns[0] is turn:
                self._lacks_room, self._overtakes = False, 0
            self._turns.remove(turn)
            self._changed.notify()

    async def _read_again(self, name: str, source: _Source) -> None:
        if isinstance(source.origin, Weights):
            self._keep(source.origin)
            return
        self.used_bytes += source.size_bytes
        try:
            weights = await self._read(source.origin, source.saved_names)
        finally:
            self.used_bytes -= source.size_bytes
        if self.sources.get(name) != source:
            return
        if weights.key != source.key:
            raise AdapterLoadError(
                f"the adapter {name!r} was evicted, and {source.origin} now holds other weights: "
                "load it again"
            )
        if weights.key not in self.weights:
            self._keep(weights)

    def source(self, name: str) -> _Source:
        self.require_open()
        if name not in self.sources:
            raise UnknownAdapterError(f"there is no adapter named {name!r}: load_adapter adds one")
        return self.sources[name]

    def require_open(self) -> None:
        if self._is_closed:
            raise EngineClosedError("the engine is closed")

    def _make_room(self, size_bytes: int) -> bool:
        """Evict until so many bytes are free, or return False and evict nothing."""
        limit = self._capacity_bytes - size_bytes
        idle = [weights for key, weights in self.weights.items() if key not in self._pins]
        if self.used_bytes - sum(weights.size_bytes for weights in idle) > limit:
            return False
        for weights in idle:
            if self.used_bytes > limit:
                self._drop(weights.key)
        return True

    def _keep(self, weights: Weights) -> None:
        self.weights[weights.key] = weights
        self.used_bytes += weights.size_bytes

    def _touch(self, key: str) -> None:
        self.weights[key] = self.weights.pop(key)

    def _release(self, key: str) -> None:
        """Drop a copy that has lost a name or a request, if that was its last."""
        is_idle = key in self.weights and key not in self._pins
        if is_idle and all(source.key != key for source in self.sources.values()):
            self._drop(key)
        self._changed.notify()

    def _drop(self, key: str) -> None:
        self.used_bytes -= self.weights.pop(key).size_bytes
        self._on_drop(key)
