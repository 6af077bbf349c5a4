"""Requests that would not fit even alone, because sequences outside the engine hold the room."""

import asyncio
from collections.abc import Iterator

from kvgrove.connector.scheduler import ConnectorScheduler
from kvgrove.request import Request, RequestStatus
from kvgrove.scheduler.admission import AdmissionPolicy
from kvgrove.scheduler.kv import KVManager
from kvgrove.scheduler.queue import RequestQueue

BLOCKED_TIMEOUT_S = 2.0
"""How long a request waits for room that is held by sequences outside the engine."""

_RETRY_S = 0.02


class BlockedRequests:
    """Keeps such requests out of the queue between tries, so that later ones can pass.

    Its times are the event loop's, since a deadline must not depend on the user's clock.
    """

    def __init__(
        self,
        waiting: RequestQueue,
        kv: KVManager,
        policy: AdmissionPolicy,
        connector: ConnectorScheduler | None,
    ) -> None:
        self._waiting = waiting
        self._kv = kv
        self._policy = policy
        self._connector = connector
        self._requests: dict[Request, None] = {}
        self._retry_s = 0.0

        self.since_s: dict[Request, float] = {}
        """When each request was first blocked, until it has a step or ends."""

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests)

    def add(self, request: Request, running: list[Request]) -> bool:
        """Take a request out of the queue, or return False if its deadline has passed."""
        now_s = asyncio.get_running_loop().time()
        if self._connector is not None and self._connector.transfers:
            self.since_s.pop(request, None)  # They have deadlines of their own.
        is_late = now_s >= self.since_s.setdefault(request, now_s) + BLOCKED_TIMEOUT_S
        if is_late and not self._shorten_search(request, running):
            return False
        self._waiting.discard(request)
        if not self._requests:
            self._retry_s = now_s + _RETRY_S
        self._requests[request] = None
        return True

    def discard(self, request: Request) -> None:
        self._requests.pop(request, None)

    def retry(self) -> None:
        """Put all back in the queue, if it is time for their next try."""
        if asyncio.get_running_loop().time() >= self._retry_s:
            while self._requests:
                self._waiting.push(self._requests.popitem()[0])

    def describe_timeout(self, running: list[Request]) -> str:
        reason = self._kv.describe_outside_blocks(running)
        return f"for {BLOCKED_TIMEOUT_S:g} s the request has found no room: {reason}"

    def _shorten_search(self, request: Request, running: list[Request]) -> bool:
        """Limit a beam search to the room that is left, and return whether that shortens it."""
        if not request.is_beam_search or request.status is RequestStatus.SWAPPED:
            return False
        blocks = self._policy.free_blocks([]) + self._kv.match(request).live_blocks
        if blocks < self._kv.least_blocks(request):
            return False
        return self._kv.limit_output(request, blocks, self._kv.describe_outside_blocks(running))
