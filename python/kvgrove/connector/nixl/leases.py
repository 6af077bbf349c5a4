"""The blocks that a prefill engine holds for decoders, within a deadline and a limit."""

import asyncio
import secrets
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from kvgrove.cache.sequence import Sequence
from kvgrove.connector.nixl.channel import Identity
from kvgrove.storage.pool import Capacity
from kvgrove.utils import running_loop

_MAX_LEASES = 4096
"""Leases of one prompt share their blocks, so the share of the pool does not bound their number."""


@dataclass(eq=False, slots=True, kw_only=True)
class Lease:
    """A prompt's blocks up to some position, with the windows and the state at that position."""

    sequence: Sequence
    identity: Identity
    tenant: str | bytes | None

    tables: list[NDArray[np.int64]]
    """Each group's blocks, and then the state's slot if there is a state."""

    blocks: NDArray[np.int64]
    """The distinct blocks of all groups."""

    id: str = field(default_factory=lambda: secrets.token_hex(16))
    is_claimed: bool = False


class Leases:
    """Any lease can be ended at any time: a write counts only if its lease has outlasted it."""

    def __init__(
        self, capacity: Capacity, max_share: float, timeout_s: float, counts: Counter[str]
    ) -> None:
        self._timeout_s = timeout_s
        self._counts = counts
        self._max_blocks = max_share * capacity.blocks
        self._max_leases = min(_MAX_LEASES, max_share * capacity.state_slots or _MAX_LEASES)
        self._leases: dict[str, tuple[Lease, asyncio.TimerHandle]] = {}
        self._holders = np.zeros(capacity.blocks + 1, np.int32)
        self._num_blocks = 0
        self._tenant_blocks: Counter[str | bytes | None] = Counter()

    def __contains__(self, lease: Lease) -> bool:
        return lease.id in self._leases

    def add(self, lease: Lease) -> None:
        """Hold a lease, and end others or this one if they hold too much. One alone may do so."""
        self._leases[lease.id] = lease, running_loop().call_later(self._timeout_s, self.end, lease)
        self._num_blocks += int(np.count_nonzero(self._holders[lease.blocks] == 0))
        self._holders[lease.blocks] += 1
        self._tenant_blocks[lease.tenant] += len(lease.blocks)
        while len(self._leases) > 1 and (
            self._num_blocks > self._max_blocks or len(self._leases) > self._max_leases
        ):
            self.revoke_one()

    def claim(self, lease_id: str) -> Lease | None:
        """Return a lease to the first that asks for it."""
        lease, _ = self._leases.get(lease_id, (None, None))
        if lease is None or lease.is_claimed:
            return None
        lease.is_claimed = True
        return lease

    def revoke_one(self) -> bool:
        """End the newest lease of the tenant that holds the most, and return whether any was left.

        Decoders come for the oldest first, so under overload they would never find one otherwise.
        """
        if not self._leases:
            return False
        newest_first = (lease for lease, _ in reversed(self._leases.values()))
        self.end(max(newest_first, key=lambda lease: self._tenant_blocks[lease.tenant]))
        return True

    def end(self, lease: Lease) -> None:
        """Free a lease's blocks. Twice is harmless."""
        if lease not in self:
            return
        self._leases.pop(lease.id)[1].cancel()
        lease.sequence.close()
        self._holders[lease.blocks] -= 1
        self._num_blocks -= int(np.count_nonzero(self._holders[lease.blocks] == 0))
        self._tenant_blocks[lease.tenant] -= len(lease.blocks)
        if not self._tenant_blocks[lease.tenant]:
            del self._tenant_blocks[lease.tenant]
        if not lease.is_claimed:
            self._counts["dropped_blocks"] += len(lease.blocks)

    def clear(self) -> None:
        for lease, _ in list(self._leases.values()):
            self.end(lease)
