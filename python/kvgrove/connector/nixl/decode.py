"""The decode engine's half: it has the blocks that it lacks written into a reserved step."""

import asyncio
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

from kvgrove import checks
from kvgrove.cache.metadata import AttentionMetadata
from kvgrove.connector.nixl.agent import close_agent, open_agent
from kvgrove.connector.nixl.base import KVTransfer
from kvgrove.connector.nixl.channel import (
    HANDSHAKE_TIMEOUT_S,
    VERSION,
    Address,
    Channel,
    Claim,
    Destination,
    Reply,
    TransferError,
)
from kvgrove.errors import CacheFullError, InvalidArgumentError
from kvgrove.request import RemoteBlocks, Request, SequenceState
from kvgrove.utils import join

_MAX_FIELD_CHARS = 256


class Decoder(KVTransfer):
    def add(self, request: Request, params: Mapping[str, Any]) -> None:
        super().add(request, params)
        host, lease_id = (_text(params, name) for name in ("remote_host", "remote_request_id"))
        port = checks.integer("kv_transfer_params.remote_port", params.get("remote_port"), 0, 65535)
        name = "remote_num_tokens"
        num_tokens = checks.integer(f"kv_transfer_params.{name}", params.get(name))
        if not num_tokens:
            if request.prompt_len > self._tokens_per_block:
                self._note_failure(request, "the prefiller could not hold the blocks")
        elif not self.connector.allows(Address(host, port)):
            self._note_failure(request, f"{str(Address(host, port))!r} is not among its peers")
        else:
            request.remote_blocks = RemoteBlocks(host, port, lease_id, num_tokens)

    def release(self, request: Request) -> None:
        if request.finished and (remote := request.remote_blocks):
            request.remote_blocks = None
            self._spawn(self._decline(request, remote))

    async def load(self, seq: SequenceState) -> None:
        request, start = seq.request, seq.sequence.num_computed
        remote, request.remote_blocks = request.remote_blocks, None
        assert remote is not None
        if start >= remote.num_tokens:
            self._spawn(self._decline(request, remote))
            return
        try:
            if request.max_reuse() is not None:
                raise TransferError("prompt_logprobs need every token to be computed")
            if remote.num_tokens >= request.prompt_len:
                raise TransferError("the prefiller had another prompt")
            tokens = remote.num_tokens - start
            reservation = self._cache.core.reserve([seq.sequence], [tokens], [tokens])
        except (TransferError, CacheFullError) as error:
            self._note_failure(request, str(error))
            self._spawn(self._decline(request, remote))
            return
        try:
            await self._fetch(seq, remote, reservation.metadata)
        except BaseException as error:
            reservation.abort()
            if not isinstance(error, TransferError | OSError):
                raise
            reason = "the deadline has passed" if isinstance(error, TimeoutError) else str(error)
            self._note_failure(request, reason)
        else:
            reservation.commit()
            self._counts["hit_tokens"] += tokens * (request.num_starts == 1)

    async def _fetch(
        self, seq: SequenceState, remote: RemoteBlocks, step: AttentionMetadata
    ) -> None:
        """Fill a step's blocks. However this ends, nobody can write to them afterwards."""
        first = seq.sequence.num_computed // self._tokens_per_block
        groups = range(len(self._cache.pool.groups))
        tables = [seq.sequence.handle.block_ids(group, first) for group in groups]
        if step.state_slots is not None:
            old_slot, new_slot = step.state_slots[0].tolist()
            if old_slot == new_slot:  # A failed transfer would spoil the state of the hit.
                raise TransferError("there is no slot for a further recurrent state")
            tables.append([new_slot])
        async with asyncio.timeout(min(HANDSHAKE_TIMEOUT_S, self.connector.timeout_s)):
            channel = await self._claim(seq.request, remote)
        with closing(channel):
            if (transfers := self._cache.pool.transfers).pending:
                await transfers.arrival(step.awaited_transfer)
            try:
                ranks = await self._on_ranks(open_agent, self.connector.is_local)
            except Exception as error:
                raise TransferError(f"NIXL cannot use the pool: {error}") from error
            # A cancellation waits for this, or else it would break off others' transfers too.
            await join(
                asyncio.create_task(self._await_write(channel, Destination(ranks, first, tables)))
            )
        self._count_blocks("read", tables)

    async def _claim(self, request: Request, remote: RemoteBlocks) -> Channel:
        channel = Channel(*await asyncio.open_connection(remote.host, remote.port))
        try:
            identity = self._identity(request, remote.num_tokens)
            channel.send(Claim(VERSION, remote.lease_id, identity))
            if (refusal := (await channel.receive(Reply)).error) is not None:
                raise TransferError(refusal)
        except BaseException:
            channel.close()
            raise
        return channel

    async def _await_write(self, channel: Channel, destination: Destination) -> None:
        reply = Reply(may_still_write=True)
        try:
            async with asyncio.timeout(self.connector.timeout_s):
                channel.send(destination)
                reply = await channel.receive(Reply)
        finally:
            if reply.may_still_write:  # NIXL has no other way to keep a late write out.
                names = {rank.agent_name for rank in destination.ranks}
                await join(self._on_ranks(close_agent, names))
        if reply.error is not None:
            raise TransferError(reply.error)

    async def _decline(self, request: Request, remote: RemoteBlocks) -> None:
        """Have the prefiller free blocks that are not wanted. Otherwise its deadline does."""
        with suppress(TransferError, OSError):
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                (await self._claim(request, remote)).close()

    def _note_failure(self, request: Request, reason: str) -> None:
        request.kv_transfer_error = reason
        self._report(f"the decoder computes a prompt itself: {reason}")


def _text(params: Mapping[str, Any], name: str) -> str:
    text = checks.instance(f"kv_transfer_params.{name}", params.get(name), str)
    if len(text) > _MAX_FIELD_CHARS or not text.isascii():
        raise InvalidArgumentError(
            f"kv_transfer_params.{name} must have at most {_MAX_FIELD_CHARS} ASCII characters"
        )
    return text
