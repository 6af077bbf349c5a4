"""Each rank's NIXL agent. The functions here run on every rank, one call at a time.

The prefiller writes, and the decoder does not read. So nobody learns where the prefiller's memory
is, and it knows when its blocks are free. UCX also only emulates a read over TCP, which is slow,
and aborts the process that is being read if the reader dies.
"""

import logging
import secrets
from contextlib import suppress
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.connector.nixl.channel import RankMemory, TransferError
from kvgrove.connector.nixl.layout import PoolLayout
from kvgrove.storage.pool import KVPool
from kvgrove.utils import needing

_ATTACHMENT = "nixl"

_IDLE_WAIT_US = 1_000_000
"""How long the progress thread sleeps if no socket wakes it. By default it would spin."""

_MAX_PEERS = 4096
"""Past so many, an idle agent forgets its peers. Each restart of a decoder makes a new one."""


@cache
def import_nixl() -> Any:
    """Import NIXL without its set-up of logging, which closes the handlers of the whole program."""
    raises_exceptions = logging.raiseExceptions
    with needing("nixl"), patch("logging.config.dictConfig"):
        import msgspec  # noqa: F401
        import nixl
    logging.raiseExceptions = raises_exceptions
    return nixl


def ucx_options(is_local: bool, is_gpu: bool) -> str:
    """Return UCX's settings. Its environment variables take precedence over these."""
    # Through shared memory, a writer that had hung could go on after the decoder's agent is gone.
    options = ["SHM_DEVICES="]
    if is_local:
        options.append("NET_DEVICES=lo")
    if not is_gpu:  # UCX would prefer its emulation of writes to TCP's own, which are far faster.
        options.append("PROTO_EMULATION_ENABLE=n")
    return ",".join(options)


class _Agent:
    """Only this object refers to NIXL's agent, so `close` ends all its connections at once."""

    def __init__(self, pool: KVPool, is_local: bool) -> None:
        self._nixl = nixl = import_nixl()
        self._layout = PoolLayout(pool)
        self._peers: set[str] = set()
        self._writes: dict[int, list[tuple[str, int]]] = {}
        """The peer's name and NIXL's handle for each part of a write."""

        gpu = pool.device.index if pool.device.type == "cuda" else None
        name, config = f"kvgrove-{secrets.token_hex(16)}", nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_WAIT_US
        config.useListenThread = config.captureTelemetry = False
        self._agent = nixl.nixlAgent(name, config)
        options = {"engine_config": ucx_options(is_local, gpu is not None)}
        backend = self._agent.createBackend("UCX", options)
        spans = [
            (first := planes[0].data_ptr(), planes[-1].data_ptr() + planes[-1].nbytes - first)
            for planes in (pool.blocks.tensors, pool.states.planes.tensors)
            if planes
        ]
        entries = [(address, size, gpu or 0, "") for address, size in spans]
        self._agent.registerMem(nixl.nixlRegDList(self._kind(gpu), entries), [backend])
        self.memory = RankMemory(name, self._agent.getLocalMD(), gpu, self._layout.regions)

    def start(self, write_id: int, ranks: list[RankMemory], rows: list[NDArray[np.int64]]) -> None:
        if len(self._peers) > _MAX_PEERS and not self._writes:
            for name in list(self._peers):
                self._forget(name)
        parts = self._writes[write_id] = []
        for rank, peer in enumerate(ranks):
            sources, destinations, sizes = self._layout.copies(rank, peer.regions, rows)
            if not len(sizes):
                continue
            if peer.agent_name not in self._peers:
                self._peers.add(self._agent.loadRemoteMD(peer.agent_metadata).decode())
            own = self._descriptors(sources, sizes, self.memory.gpu)
            theirs = self._descriptors(destinations, sizes, peer.gpu)
            write = self._nixl.NIXL_WRITE
            handle = self._agent.createXferReq(write, own, theirs, peer.agent_name, "", [])
            parts.append((peer.agent_name, handle))
            self._agent.postXferReq(handle, "")

    def has_ended(self, write_id: int) -> bool:
        """Return whether a write has arrived whole. NIXL raises if it has failed."""
        statuses = [self._agent.getXferStatus(handle) for _, handle in self._writes[write_id]]
        return all(status == self._nixl.NIXL_SUCCESS for status in statuses)

    def release(self, write_id: int, has_failed: bool) -> None:
        for name, handle in self._writes.pop(write_id, ()):
            with suppress(Exception):  # NIXL's errors have no base class of their own.
                self._agent.releaseXferReq(handle)
            if has_failed:
                self._forget(name)

    def close(self) -> None:
        for write_id in list(self._writes):
            self.release(write_id, has_failed=True)
        self._agent = None

    def _forget(self, name: str) -> None:
        self._peers.discard(name)
        with suppress(Exception):  # NIXL has done so itself if the peer has disconnected.
            self._agent.invalidateRemoteMD(name)

    def _kind(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG

    def _descriptors(
        self, addresses: NDArray[np.int64], sizes: NDArray[np.int64], gpu: int | None
    ) -> Any:
        entries = np.stack([addresses, sizes, np.full_like(sizes, gpu or 0)], axis=1)
        return self._nixl.nixlXferDList(self._kind(gpu), entries.astype(np.uint64))


def open_agent(pool: KVPool, is_local: bool) -> RankMemory:
    """Make a rank's agent unless it has one, and wait until its kernels have left the blocks."""
    if pool.device.type == "cuda":
        torch.cuda.set_device(pool.device)
        torch.cuda.synchronize(pool.device)
    if _ATTACHMENT not in pool.attachments:
        pool.attachments[_ATTACHMENT] = _Agent(pool, is_local)
    return _agent_of(pool).memory


def close_agent(pool: KVPool, names: set[str] | None = None) -> None:
    """Close a rank's agent, or only one that has any of `names`. No write can arrive afterwards."""
    agent = pool.attachments.get(_ATTACHMENT)
    if agent is not None and (names is None or agent.memory.agent_name in names):
        pool.attachments.pop(_ATTACHMENT).close()


def start_write(
    pool: KVPool,
    is_local: bool,
    write_id: int,
    ranks: list[RankMemory],
    rows: list[NDArray[np.int64]],
) -> bool:
    """Start this rank's part of a write, and return whether that has ended already."""
    if _ATTACHMENT not in pool.attachments:
        open_agent(pool, is_local)
    _agent_of(pool).start(write_id, ranks, rows)
    return has_written(pool, write_id)


def has_written(pool: KVPool, write_id: int) -> bool:
    return _agent_of(pool).has_ended(write_id)


def release_write(pool: KVPool, write_id: int, has_failed: bool) -> None:
    if _ATTACHMENT in pool.attachments:
        _agent_of(pool).release(write_id, has_failed)


def _agent_of(pool: KVPool) -> _Agent:
    agent: _Agent | None = pool.attachments.get(_ATTACHMENT)
    if agent is None:
        raise TransferError("the engine has given its memory back")
    return agent
