"""Brings the histories of waiting turns to the device, from the host and the stores."""

from collections import OrderedDict
from collections.abc import Callable

from kvgrove.request import Request
from kvgrove.scheduler.admission import AdmissionPolicy
from kvgrove.scheduler.budget import ResourceBudget
from kvgrove.scheduler.kv import KVManager
from kvgrove.scheduler.kv_loader import KVLoader


class Prefetcher:
    """Loads one turn at a time, in order of arrival, into at most half of the spare room.

    The blocks are only cached, so they keep no running request from growing once they have come.
    """

    def __init__(
        self,
        kv: KVManager,
        loader: KVLoader,
        policy: AdmissionPolicy,
        resources: ResourceBudget,
        on_done: Callable[[], None],
    ) -> None:
        self._kv = kv
        self._loader = loader
        self._policy = policy
        self._resources = resources
        self._on_done = on_done
        self._candidates: OrderedDict[Request, None] = OrderedDict()

        self._fetched: dict[Request, int] = {}
        """The blocks of each turn that has been prefetched, and has yet to start."""

        self._is_full = False
        """Whether the first candidate found no room, and no request has started or ended since."""

    def add(self, request: Request) -> None:
        if self._kv.has_tiers and self._policy.allows_prefetch():
            self._candidates[request] = None

    def discard(self, request: Request) -> None:
        """Stop to prefetch for a request that starts, ends or is held back."""
        if self._kv.has_tiers:
            self._candidates.pop(request, None)
            self._fetched.pop(request, None)
            self._loader.cancel_prefetch(request)
            self._is_full = False

    def advance(self, running: list[Request]) -> None:
        """Start the next prefetch, unless one is under way."""
        while self._candidates and not (self._is_full or self._loader.prefetches):
            request = next(iter(self._candidates))
            hit = self._kv.match(request)
            is_turn = request.is_continuation or request.conversation_id
            # A named turn may follow a restart, after which only the stores know its history.
            may_be_stored = self._kv.has_stores and (hit.evicted_tokens or not hit.is_continuation)
            if is_turn and (hit.host_tokens or may_be_stored):
                _, blocks = self._kv.unshared_size(request, hit)
                spare_blocks = self._policy.free_blocks(running) // 2 - sum(self._fetched.values())
                lacks_slots = self._kv.has_state and not self._resources.covers(request)
                self._is_full = blocks > spare_blocks or lacks_slots
                if self._is_full:
                    return
                self._fetched[request] = blocks
                self._loader.prefetch(request, blocks, self._on_done)
            del self._candidates[request]
