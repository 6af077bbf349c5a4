"""The prefill engine's half: it keeps a prompt's blocks, and writes them to the decoder that asks.

What it keeps is a fork of the request's sequence at the prompt's last block boundary. A window or a
recurrent state cannot be rolled back, so with those a step ends there, and the fork is made then.
"""

import asyncio
import secrets
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvgrove.cache.manager import KVCacheManager
from kvgrove.cache.metadata import AttentionMetadata
from kvgrove.cache.sequence import Sequence as CacheSequence
from kvgrove.connector.nixl.agent import has_written, release_write, start_write
from kvgrove.connector.nixl.base import KVTransfer
from kvgrove.connector.nixl.channel import (
    HANDSHAKE_TIMEOUT_S,
    VERSION,
    Channel,
    Claim,
    Destination,
    Reply,
    TransferError,
)
from kvgrove.connector.nixl.connector import NixlConnector
from kvgrove.connector.nixl.leases import Lease, Leases
from kvgrove.errors import InvalidArgumentError
from kvgrove.request import Request, RequestStatus, SequenceState
from kvgrove.utils import RunInThread

_POLL_S = 0.001
_NOT_HELD = "the prefiller no longer holds the blocks"


class Prefiller(KVTransfer):
    def __init__(self, connector: NixlConnector, cache: KVCacheManager, run: RunInThread) -> None:
        super().__init__(connector, cache, run)
        pool = cache.pool
        self._is_hybrid = pool.slot_bytes > 0 or any(group.window for group in pool.groups)
        self._leases = Leases(
            pool.capacity, connector.max_held_share, connector.timeout_s, self._counts
        )
        self._forks: dict[Request, CacheSequence] = {}
        self._state_slots: dict[Request, int] = {}
        self._engine_id = secrets.token_hex(16)
        self._write_ids = count()
        self._server: asyncio.Server | None = None

    async def open(self) -> None:
        await super().open()
        connector = self.connector

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._spawn(self._serve(Channel(reader, writer)))

        try:
            self._server = await asyncio.start_server(accept, connector.host, connector.port)
        except OSError as error:
            raise InvalidArgumentError(f"cannot listen on {connector.address}: {error}") from None
        connector.port = self._server.sockets[0].getsockname()[1]

    async def release_memory(self) -> None:
        self._leases.clear()
        await super().release_memory()

    async def close(self) -> None:
        if self._server is not None:
            self._server.close()
        await super().close()

    def add(self, request: Request, params: Mapping[str, Any]) -> None:
        super().add(request, params)
        request.kv_transfer_params = self._params("", 0)
        if self._is_hybrid or request.is_beam_search:
            request.hold_position = self._boundary(request)

    def before_step(self, sequences: Sequence[SequenceState]) -> None:
        for seq in sequences:
            if seq.tokens_to_hold == 0 and seq.request not in self._forks:
                self._cache.core.tiers.move(seq.sequence.handle.restore)
                self._forks[seq.request] = seq.sequence.fork()

    def note_step(self, sequences: Sequence[SequenceState], metadata: AttentionMetadata) -> None:
        row = 0
        for seq in sequences:
            if seq.tokens_to_hold == 0:
                seq.request.hold_position = 0
                if metadata.state_slots is not None:
                    self._state_slots[seq.request] = int(metadata.state_slots[row, 0])
            row += seq.num_rows

    def release(self, request: Request) -> None:
        if request.kv_transfer_params is None:
            return
        fork, state_slot = self._forks.pop(request, None), self._state_slots.pop(request, None)
        # K and V that were computed across an update of the weights belong to neither.
        is_valid = request.identity is self._cache.identity
        if is_valid and request.status is RequestStatus.FINISHED and not request.hold_position:
            if fork := fork or self._fork_at_end(request):
                self._lease(request, fork, state_slot)
        elif fork:
            fork.close()
            request.hold_position = 0  # The fork may be what it has lacked the room for.

    def free_blocks(self) -> bool:
        return self._leases.revoke_one()

    def _boundary(self, request: Request) -> int:
        """Return the last position before the prompt's end at which a block and a step can end."""
        size = self._tokens_per_block
        position = (request.prompt_len - 1) // size * size
        for start, end in reversed(request.images.bidirectional if request.images else ()):
            if start < position < end:
                position = start // size * size
        return position

    def _fork_at_end(self, request: Request) -> CacheSequence | None:
        position = self._boundary(request)
        if self._is_hybrid or request.is_beam_search or not (position and request.sequences):
            return None
        fork = request.sequences[0].sequence.fork()
        fork.rewind(len(fork) - position)
        return fork

    def _lease(self, request: Request, fork: CacheSequence, state_slot: int | None) -> None:
        num_tokens, groups = fork.num_computed, range(len(self._cache.pool.groups))
        tables = [np.array(fork.handle.block_ids(group, 0), np.int64) for group in groups]
        blocks = np.concatenate(tables)
        lease = Lease(
            sequence=fork,
            identity=self._identity(request, num_tokens),
            tenant=request.tenant,
            tables=tables if state_slot is None else [*tables, np.array([state_slot])],
            blocks=blocks[blocks != 0],
        )
        self._leases.add(lease)
        if lease in self._leases:
            request.kv_transfer_params = self._params(lease.id, num_tokens)

    def _params(self, lease_id: str, num_tokens: int) -> dict[str, Any]:
        """Return vLLM's fields. Block ids would tell a client what it shares with others."""
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": self._engine_id,
            "remote_request_id": lease_id,
            "remote_block_ids": [],
            "remote_num_tokens": num_tokens,
            "remote_host": self.connector.host,
            "remote_port": self.connector.port,
            "tp_size": self._cache.pool.num_ranks,
        }

    async def _serve(self, channel: Channel) -> None:
        """Answer one decoder. Its lease ends with the connection, whatever has come of it."""
        lease = None
        with closing(channel):
            try:
                async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                    claim = await channel.receive(Claim)
                lease = self._leases.claim(claim.lease_id)
                channel.send(reply := Reply(_refusal(claim, lease)))
                if lease is not None and reply.error is None:
                    async with asyncio.timeout(self.connector.timeout_s):
                        destination = await channel.receive(Destination)
                    channel.send(await self._write(lease, destination))
            except (TransferError, OSError):
                pass  # The decoder has gone, or needs no block. It is the one to tell of a fault.
            finally:
                if lease is not None:
                    self._leases.end(lease)

    async def _write(self, lease: Lease, destination: Destination) -> Reply:
        if lease not in self._leases:
            return Reply(_NOT_HELD)
        write_id, has_failed = next(self._write_ids), True
        try:
            rows = _rows(lease, destination, len(self._cache.pool.groups))
            async with asyncio.timeout(self.connector.timeout_s):
                arguments = self.connector.is_local, write_id, destination.ranks, rows
                have_ended = await self._on_ranks(start_write, *arguments)
                while not all(have_ended):
                    await asyncio.sleep(_POLL_S)
                    have_ended = await self._on_ranks(has_written, write_id)
            has_failed = False
        except Exception as error:  # NIXL's errors have no base class of their own.
            reason = f"the write has failed: {type(error).__name__}: {error}"[:500]
            self._report(f"a decoder has not got its blocks, since {reason}")
            return Reply(reason, may_still_write=True)
        finally:
            released = self._on_ranks(release_write, write_id, has_failed)
            released.add_done_callback(asyncio.Future.exception)  # It fails only if a rank has.
        if lease not in self._leases:  # Other requests may have had the blocks meanwhile.
            return Reply(_NOT_HELD)
        self._count_blocks("written", destination.tables)
        return Reply()


def _refusal(claim: Claim, lease: Lease | None) -> str | None:
    if claim.version != VERSION:
        return f"the prefiller has version {VERSION} of the protocol, and not {claim.version}"
    if lease is None:
        return _NOT_HELD
    if claim.identity.weights != lease.identity.weights:
        return "the prefiller has other weights"
    if claim.identity.layout != lease.identity.layout:
        return "the prefiller's cache has other layers, dtypes, FP8 scales, block size or determinism"
    if not secrets.compare_digest(claim.identity.prompt, lease.identity.prompt):
        return "the prefiller had another prompt, salt or adapter"
    return None


def _rows(lease: Lease, destination: Destination, num_groups: int) -> list[NDArray[np.int64]]:
    """Pair each block that a decoder wants, and its state's slot, with the one of the lease."""
    rows = []
    for index, (own, theirs) in enumerate(zip(lease.tables, destination.tables, strict=True)):
        first = destination.first_block if index < num_groups else 0
        pairs = np.stack([own[first:], np.array(theirs, np.int64)])
        rows.append(pairs[:, pairs[1] != 0])
        if not rows[-1].all():
            raise TransferError("the decoder wants a block that lies behind the window")
    return rows
