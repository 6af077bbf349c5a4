"""The side channel: one TCP connection for each transfer, with typed MessagePack messages.

    decoder     Claim  -->          Destination  -->
    prefiller          <--  Reply                (writes over NIXL)  <--  Reply

Closing the connection ends the lease. The prefiller never says where its own memory is.
"""

import asyncio
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

T = TypeVar("T")

VERSION = 1

HANDSHAKE_TIMEOUT_S = 5.0
"""The longest wait for a peer, until the two have agreed on a transfer."""

_LENGTH_BYTES = 4
_MAX_MESSAGE_BYTES = 4096
_MAX_DESTINATION_BYTES = 64 << 20


class TransferError(Exception):
    """Why a decoder has to compute."""


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True)
class Identity:
    """All that some K and V depend on. Each part is a digest."""

    weights: bytes
    layout: bytes

    prompt: bytes
    """The tokens, the salt, the adapter and the images."""


@dataclass(frozen=True, slots=True)
class Claim:
    version: int
    lease_id: str
    identity: Identity


@dataclass(frozen=True, slots=True)
class Reply:
    error: str | None = None

    may_still_write: bool = False
    """Whether the prefiller has given up on a write, which NIXL cannot cancel."""


@dataclass(frozen=True, slots=True)
class Region:
    """One layer's blocks, or one tensor's state slots, in one rank's memory."""

    address: int
    stride: int
    first_head: int
    num_heads: int


@dataclass(frozen=True, slots=True)
class RankMemory:
    """What a writer needs to know of one rank's pool."""

    agent_name: str
    agent_metadata: bytes
    gpu: int | None
    regions: list[Region]


@dataclass(frozen=True, slots=True)
class Destination:
    """Where a decoder wants the blocks that it lacks."""

    ranks: list[RankMemory]
    first_block: int

    tables: list[list[int]]
    """For each group its blocks from `first_block` on, with 0 for those behind a window. A last
    table has the state's slot, if there is a state."""


class Channel:
    """One end of a connection. A peer that fails or talks nonsense raises `TransferError`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    def send(self, message: Claim | Reply | Destination) -> None:
        from msgspec import msgpack  # It is part of the extra.

        body = msgpack.encode(message)
        self._writer.write(len(body).to_bytes(_LENGTH_BYTES) + body)

    async def receive(self, kind: type[T]) -> T:
        from msgspec import DecodeError, msgpack

        limit = _MAX_DESTINATION_BYTES if kind is Destination else _MAX_MESSAGE_BYTES
        try:
            length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
            if length > limit:
                raise DecodeError(f"a message has {length:,} bytes")
            return msgpack.decode(await self._reader.readexactly(length), type=kind)
        except (EOFError, ConnectionError):
            raise TransferError("the peer has closed the connection") from None
        except (DecodeError, UnicodeError, RecursionError) as error:
            raise TransferError(f"the peer speaks another protocol: {error}") from None

    def close(self) -> None:
        """Close at once. A peer that has stopped reading must not keep the socket open."""
        self._writer.transport.abort()
