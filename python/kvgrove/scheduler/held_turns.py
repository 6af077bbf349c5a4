"""The turns that are held back, and the order in which they go on."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvgrove.request import Request


class HeldTurn(NamedTuple):
    since_s: float
    due_s: float

    tokens: int
    blocks: int
    """What it must find room for, beside a prefix that running requests hold."""


@dataclass(slots=True)
class _TenantQueue:
    finish_tag: int
    """The virtual time, in tokens, by which its next turn is to go. The lowest goes first."""

    tokens: int = 0
    requests: dict[Request, None] = field(default_factory=dict)


class HeldTurns:
    """Orders turns by urgency, then by fair queuing of tenants' tokens, then by response ratio.

    That ratio is a turn's wait over its size, so a short chat does not wait as long as a history
    that is a hundred times its length. A turn that has become `first` stays so until it leaves,
    or smaller ones would take all the room that comes free.
    """

    def __init__(self) -> None:
        self.turns: dict[Request, HeldTurn] = {}
        self._queues: dict[tuple[int, Hashable], _TenantQueue] = {}
        self._virtual_time = 0
        self._first: Request | None = None
        self._most_due: Request | None = None

    def add(self, request: Request, turn: HeldTurn) -> None:
        self.turns[request] = turn
        new_queue = _TenantQueue(self._virtual_time + turn.tokens)
        queue = self._queues.setdefault((request.urgency, request.tenant), new_queue)
        queue.requests[request] = None
        queue.tokens += turn.tokens
        if self._first and request.urgency > self._first.urgency:
            self._first = None
        if self._most_due and turn.due_s < self.turns[self._most_due].due_s:
            self._most_due = request

    def remove(self, request: Request, is_served: bool) -> None:
        tokens, key = self.turns.pop(request).tokens, (request.urgency, request.tenant)
        queue = self._queues[key]
        del queue.requests[request]
        queue.tokens -= tokens
        if is_served:
            self._virtual_time = max(self._virtual_time, queue.finish_tag)
            queue.finish_tag = self._virtual_time + tokens
        if not queue.requests:
            del self._queues[key]
        if is_served or request is self._first:
            self._first = None
        if request is self._most_due:
            self._most_due = None

    def first(self, now_s: float) -> Request:
        def response_ratio(request: Request) -> float:
            turn = self.turns[request]
            return (now_s - turn.since_s) / turn.tokens

        if self._first is None:
            key = min(self._queues, key=lambda key: (-key[0], self._queues[key].finish_tag))
            self._first = max(self._queues[key].requests, key=response_ratio)
        return self._first

    def overdue(self, now_s: float) -> Request | None:
        """Return a turn that is overdue, if there is one, or first those that are ahead of it.

        Only a tenant with a smaller backlog goes along, so that a large one cannot take all room.
        """
        if self._most_due is None:
            self._most_due = min(self.turns, key=lambda request: self.turns[request].due_s)
        if now_s < self.turns[late := self._most_due].due_s:
            return None
        first = self.first(now_s)
        ahead, own = (self._queues[each.urgency, each.tenant] for each in (first, late))
        has_less_held = ahead.tokens < own.tokens - self.turns[late].tokens
        return first if first.urgency == late.urgency and has_less_held else late

    def tokens_ahead(self, request: Request) -> float:
        """Return the held tokens that would go before a new turn, were tenants to take turns."""
        own = self._queues.get((request.urgency, request.tenant))
        rounds = 1 + (len(own.requests) if own else 0)
        tokens = 0.0
        for (urgency, _), queue in self._queues.items():
            if urgency > request.urgency:
                tokens += queue.tokens
            elif urgency == request.urgency:
                tokens += queue.tokens * min(1, rounds / len(queue.requests))
        return tokens
