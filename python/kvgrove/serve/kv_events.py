"""A cache's events in vLLM's format: on a ZeroMQ PUB socket, and replayed on a ROUTER socket."""

import asyncio
import hmac
import logging
import re
import secrets
import time
from array import array
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from itertools import groupby
from typing import Any, NamedTuple

import msgspec
import zmq
import zmq.asyncio

from kvgrove.cache.events import (
    BlocksRemoved,
    BlocksStored,
    BlocksUpdated,
    CacheCleared,
    CacheEvent,
    EventGap,
    EventStream,
)
from kvgrove.engine.engine import Engine
from kvgrove.errors import InvalidArgumentError

_log = logging.getLogger("kvgrove")

REPLAY_BATCHES = 10_000
_REPLAY_BYTES = 256 << 20
_END_OF_REPLAY = [b"", b"", b"\xff" * 8, b""]
_LINGER_MS = 500
_IN_MEMORY = {"device": "GPU", "host": "CPU"}

WireEvent = dict[str, Any]


def require_private(endpoint: str, replay_endpoint: str | None) -> None:
    """Raise if whoever connects to one of the sockets could read prompts' tokens.

    A socket's file has permissions, unlike an abstract name. The operator names the peer of a TCP
    socket that connects.
    """
    connects = endpoint.startswith("tcp://") and not _binds(endpoint)
    for address in None if connects else endpoint, replay_endpoint:
        if address and re.match(r"(?!inproc://|ipc://(?!@))\w+://", address):
            raise InvalidArgumentError(
                f"anybody who connects to {address} could read the tokens of every prompt. Use an "
                "ipc:// path, or allow this with --kv-events-expose-tokens (expose_tokens=True)"
            )


@asynccontextmanager
async def publishing(
    engine: Engine,
    endpoint: str,
    replay_endpoint: str | None,
    topic: str,
    rank: int,
    clear_salts: bool,
) -> AsyncIterator[None]:
    with ExitStack() as stack:
        context = zmq.asyncio.Context()
        stack.callback(context.destroy, _LINGER_MS)
        socket = _open(context, zmq.PUB, _ranked(endpoint, rank), _binds(endpoint))
        events = stack.enter_context(engine.cache.events())
        publisher = _Publisher(socket, events, EventTranslator(engine, clear_salts), topic, rank)
        tasks = []
        if replay_endpoint is not None:
            router = _open(context, zmq.ROUTER, _ranked(replay_endpoint, rank), binds=True)
            tasks.append(asyncio.create_task(publisher.replay(router)))
        tasks.append(asyncio.create_task(publisher.follow()))
        for task in tasks:
            task.add_done_callback(_report)
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await publisher.publish(events.drain())


class _Publisher:
    def __init__(
        self,
        socket: zmq.asyncio.Socket,
        events: EventStream,
        translator: "EventTranslator",
        topic: str,
        rank: int,
    ) -> None:
        self._socket, self._events, self._translator = socket, events, translator
        self._topic, self._rank = topic.encode(), rank
        self._batches = 0
        self._recent: deque[list[bytes]] = deque()
        self._recent_bytes = 0

    async def follow(self) -> None:
        async for event in self._events:
            await self.publish([event, *self._events.drain()])

    async def publish(self, events: Iterable[CacheEvent]) -> None:
        if any(isinstance(event, EventGap) for event in events):
            events = self._events.snapshot()
        if not (batch := [wire for event in events for wire in self._translator.translate(event)]):
            return
        if not self._batches:  # Routers may remember the blocks of an earlier process.
            batch.insert(0, {"type": "AllBlocksCleared"})
        payload = msgspec.msgpack.encode([time.time(), batch, self._rank])
        frames = [self._topic, self._batches.to_bytes(8, "big"), payload]
        self._batches += 1
        self._recent.append(frames)
        self._recent_bytes += len(payload)
        while len(self._recent) > REPLAY_BATCHES or self._recent_bytes > _REPLAY_BYTES:
            self._recent_bytes -= len(self._recent.popleft()[-1])
        await self._socket.send_multipart(frames)  # It drops what a subscriber has no room for.

    async def replay(self, router: zmq.asyncio.Socket) -> None:
        while True:
            match await router.recv_multipart():
                case [client, b"", start] if len(start) == 8:
                    for frames in [batch for batch in self._recent if batch[1] >= start]:
                        await router.send_multipart([client, b"", *frames])
                        await asyncio.sleep(0)
                    await router.send_multipart([client, *_END_OF_REPLAY])
                case _:
                    await asyncio.sleep(0)


class _Block(NamedTuple):
    medium: str
    parent: int | None
    tokens: Sequence[int]
    adapter: str | None
    salt: str | None

    images: list["_Image"]
    """The images that it has tokens of."""


class _Image(NamedTuple):
    digest: str
    start: int
    end: int
    """Both count from a block's first token, so the start is negative in all but the first."""


class EventTranslator:
    """Turns one stream's events, taken in order, into vLLM's.

    Routers know only full blocks, and no moves: a block that changes its tier is stored in the new
    one and removed from the old. So this class remembers each block in memory that it announced.
    """

    def __init__(self, engine: Engine, clear_salts: bool) -> None:
        self._adapters, self._size = engine.adapters, engine.cache.config.tokens_per_block
        self._salt_key = None if clear_salts else secrets.token_bytes(32)
        self._blocks: dict[int, _Block] = {}

    def translate(self, event: CacheEvent) -> Iterator[WireEvent]:
        match event:
            case BlocksStored() if len(event.tokens) >= self._size:
                yield self._store(event)
            case BlocksUpdated() if event.tier in _IN_MEMORY:  # In a store, only priorities change.
                yield from self._move(event)
            case BlocksRemoved():
                hashes = list(map(_hash, event.digests))
                if event.tier in _IN_MEMORY:
                    hashes = [key for key in hashes if self._blocks.pop(key, None)]
                if hashes:
                    yield _removed(hashes, _medium(event.tier))
            case CacheCleared():
                self._blocks.clear()
                yield {"type": "AllBlocksCleared"}

    def _store(self, event: BlocksStored) -> WireEvent:
        names = {key: name for name, key in self._adapters.keys.items()}
        adapter = event.adapter and names.get(event.adapter, event.adapter)
        salt = None if event.salt is None else self._wire_salt(event.salt)
        hashes, tokens = list(map(_hash, event.digests)), array("I", event.tokens)
        parents = [None if event.parent is None else _hash(event.parent), *hashes[:-1]]
        medium, size = _medium(event.tier), self._size
        blocks = [
            _Block(medium, parent, tokens[start : start + size], adapter, salt, [])
            for parent, start in zip(parents, range(0, len(tokens), size), strict=True)
        ]
        images = [_Image(span.digest.hex(), span.start, span.end) for span in event.media]
        if (parent := self._blocks.get(parents[0] or -1)) is not None:
            images[:0] = [_shifted(image, size) for image in parent.images]
        for image in images:
            for index in range(
                max(0, image.start // size), min(len(blocks), -(-image.end // size))
            ):
                blocks[index].images.append(_shifted(image, index * size))
        if event.tier in _IN_MEMORY:
            self._blocks.update(zip(hashes, blocks, strict=True))
        return self._stored(hashes, blocks)

    def _move(self, event: BlocksUpdated) -> Iterator[WireEvent]:
        medium = _medium(event.tier)
        known = (key for key in map(_hash, event.digests) if key in self._blocks)
        old = {key: self._blocks[key] for key in known if self._blocks[key].medium != medium}
        self._blocks.update({key: block._replace(medium=medium) for key, block in old.items()})
        chains: list[list[int]] = []
        for key, block in old.items():
            if chains and chains[-1][-1] == block.parent:
                chains[-1].append(key)
            else:
                chains.append([key])
        for chain in chains:
            yield self._stored(chain, [self._blocks[key] for key in chain])
        for was, hashes in groupby(old, lambda key: old[key].medium):
            yield _removed(list(hashes), was)

    def _stored(self, hashes: list[int], chain: list[_Block]) -> WireEvent:
        first = chain[0]
        event = {
            "type": "BlockStored",
            "block_hashes": hashes,
            "parent_block_hash": first.parent,
            "token_ids": [token for block in chain for token in block.tokens],
            "block_size": self._size,
            "lora_id": None,
            "medium": first.medium,
            "lora_name": first.adapter,
        }
        keys = [
            [
                block.adapter,
                *([image.digest, image.start] for image in block.images),
                block.salt if block.parent is None else None,
            ]
            for block in chain
        ]
        extra = [[key for key in own if key is not None] or None for own in keys]
        return event | {"extra_keys": extra} if any(extra) else event

    def _wire_salt(self, salt: bytes) -> str:
        """Return a salt or its digest. Without one, routers would take the blocks as shared."""
        if self._salt_key is None:
            return salt.decode(errors="backslashreplace")
        return hmac.digest(self._salt_key, salt, "sha256").hex()


def _shifted(image: _Image, tokens: int) -> _Image:
    return _Image(image.digest, image.start - tokens, image.end - tokens)


def _binds(endpoint: str) -> bool:
    """Return whether to bind. As in vLLM, the socket connects to an address that names a host."""
    return "*" in endpoint or "::" in endpoint or endpoint.startswith(("ipc:", "inproc:"))


def _open(context: zmq.asyncio.Context, kind: int, address: str, binds: bool) -> zmq.asyncio.Socket:
    socket = context.socket(kind)
    socket.sndhwm, socket.maxmsgsize, socket.ipv6 = 2 * REPLAY_BATCHES, 1 << 16, "[" in address
    try:
        (socket.bind if binds else socket.connect)(address)
    except zmq.ZMQError as error:
        socket.close()
        reason = zmq.strerror(error.errno or 0)
        raise InvalidArgumentError(f"cannot publish KV events at {address!r}: {reason}") from None
    return socket


def _ranked(address: str, rank: int) -> str:
    """Return a replica's address: its rank is added to the port, or appended to the name."""
    if tcp := re.fullmatch(r"(tcp://.*):([0-9]{1,5})", address):
        return f"{tcp[1]}:{int(tcp[2]) + rank}"
    return f"{address}_dp{rank}" if rank else address


def _report(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        _log.error("KV events have stopped", exc_info=error)


def _removed(hashes: list[int], medium: str) -> WireEvent:
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": medium}


def _hash(digest: bytes) -> int:
    return int.from_bytes(digest[-8:], "big")


def _medium(tier: str) -> str:
    return _IN_MEMORY.get(tier, "STORAGE")
