"""Whether the first waiting request can start, and whether a running one gives way to it."""

from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple, TypeAlias

import numpy as np

from kvgrove.config import SchedulerConfig
from kvgrove.request import Request, RequestStatus
from kvgrove.scheduler.budget import ResourceBudget
from kvgrove.scheduler.conversations import ConversationTracker
from kvgrove.scheduler.kv import KVManager
from kvgrove.scheduler.kv_loader import KVLoader
from kvgrove.scheduler.queue import FairOrder, RequestHeap

_PromptBlock: TypeAlias = tuple[str | bytes | None, str | None, int, bytes]
"""A salt, an adapter, the position at which a block of a prompt ends, and the block's tokens."""


class Decision(Enum):
    """What to do about the first waiting request."""

    START = auto()

    WAIT = auto()
    """Running requests will make room, so nothing behind it starts meanwhile."""

    DEFER = auto()
    """A running request is about to compute its next block, so it starts later, and hits."""

    PREEMPT = auto()
    """The last running request gives way to it."""

    BLOCKED = auto()
    """It would not fit even alone, because sequences outside the engine hold the room."""


class _BlockNeed(NamedTuple):
    """The free blocks that a waiting request must find."""

    reserved: int
    """The blocks that the policy sets aside for it."""

    alone: int
    """The blocks with which it starts if no other request runs."""

    least: int
    """The fewest blocks with which it can make progress."""


class SchedulingBudget:
    """What the running requests leave of the pool and of a step, while others are admitted."""

    def __init__(
        self, running: list[Request], free_blocks: int, step_tokens: int, tokens_per_block: int
    ) -> None:
        self.free_blocks = free_blocks
        self.free_rows = step_tokens
        self._tokens_per_block = tokens_per_block
        self._next_blocks: defaultdict[_PromptBlock, list[Request]] = defaultdict(list)
        for request in running:
            self.add(request, 0)

    def add(self, request: Request, blocks: int) -> None:
        self.free_blocks -= blocks
        self.free_rows -= request.width
        if (computed := request.sequences[0].sequence.num_computed) < len(request.prompt):
            self._next_blocks[self._block_at(request, computed)].append(request)

    def will_compute(self, request: Request, hit_tokens: int) -> bool:
        """Return whether a request at least as urgent is computing the block after a hit."""
        block = self._block_at(request, hit_tokens)
        end = block[2]
        if end >= request.prompt_len or request.max_reuse() is not None:
            return False
        return any(
            other.level >= request.level
            and np.array_equal(other.prompt[:end], request.prompt[:end])
            for other in self._next_blocks.get(block, ())
        )

    def _block_at(self, request: Request, position: int) -> _PromptBlock:
        start = position - position % self._tokens_per_block
        end = start + self._tokens_per_block
        return request.salt, request.adapter, end, request.prompt[start:end].tobytes()


class AdmissionPolicy(ABC):
    """Admits requests in their order. Subclasses say how many blocks are set aside for each."""

    def __init__(
        self, config: SchedulerConfig, kv: KVManager, loader: KVLoader, resources: ResourceBudget
    ) -> None:
        self._config = config
        self._kv = kv
        self._loader = loader
        self._resources = resources

    @abstractmethod
    def reserved_blocks(self, request: Request) -> int:
        """Return the blocks to set aside for a waiting request, its hit included."""

    @abstractmethod
    def free_blocks(self, running: list[Request]) -> int:
        """Return the blocks that are not set aside for the running requests."""

    @abstractmethod
    def victims(self, running: list[Request], request: Request) -> list[Request]:
        """Return the running requests that would give way to a waiting one. They are the last."""

    def reserved_growth(self, request: Request) -> int:
        """Return the blocks to set aside for a swapped request, beyond those that it has."""
        return 0

    def charge(self, request: Request, reserved: int) -> int:
        """Return the blocks that a request which has just started takes from the budget."""
        return reserved

    def new_budget(self, running: list[Request]) -> SchedulingBudget:
        tokens, tokens_per_block = self._config.max_step_tokens, self._kv.tokens_per_block
        return SchedulingBudget(running, self.free_blocks(running), tokens, tokens_per_block)

    def decide(
        self, request: Request, running: list[Request], budget: SchedulingBudget, is_alone: bool
    ) -> tuple[Decision, int]:
        """Return what to do, and the blocks to set aside for the request if it starts.

        `is_alone` says that nothing of the engine's holds blocks, so that no more room will come.
        """
        if (need := self._block_need(request, budget)) is None:
            return Decision.DEFER, 0
        has_slot = (
            len(running) < self._config.max_batch_size
            and request.width <= budget.free_rows
            and self._resources.covers(request)
        )
        if has_slot and budget.free_blocks >= (need.alone if is_alone else need.reserved):
            return Decision.START, need.reserved
        if is_alone or not self._kv.may_fit_without(running, need.least):
            return Decision.BLOCKED, 0
        victims = self.victims(running, request)
        is_worthwhile = (
            victims
            and request.width <= budget.free_rows + sum(victim.width for victim in victims)
            and self._resources.covers(request, victims)
            and self._kv.may_fit_without(victims, need.least)
        )
        return Decision.PREEMPT if is_worthwhile else Decision.WAIT, 0

    def _block_need(self, request: Request, budget: SchedulingBudget) -> _BlockNeed | None:
        """Return `None` if the request should wait for a block that another is about to compute."""
        kv = self._kv
        if request.status is RequestStatus.SWAPPED:
            blocks = kv.blocks_to_swap_in(request)
            return _BlockNeed(blocks + self.reserved_growth(request), blocks, blocks)
        match = kv.match(request)
        if kv.reuses and budget.will_compute(request, match.tokens):
            return None
        reserved = self.reserved_blocks(request) + kv.blocks_to_copy(match)
        least = kv.least_blocks(request)
        # A beam search that stops early has no result, whereas a sample keeps its tokens.
        alone = min(reserved, kv.blocks_to_finish(request) if request.is_beam_search else least)
        return _BlockNeed(*(blocks - match.live_blocks for blocks in (reserved, alone, least)))


class MaxUtilization(AdmissionPolicy):
    """Sets aside room for the known tokens only, and preempts when output outgrows the pool."""

    def reserved_blocks(self, request: Request) -> int:
        if request.is_beam_search and request.num_starts:
            # A search begins again from its prompt, and should have to do that only once.
            return self._kv.blocks_to_finish(request)
        # This is enough to get one step further than before, so that no start is in vain.
        new_tokens = min(request.num_output_tokens + 2, request.max_new_tokens)
        return self._kv.blocks_for(request, new_tokens)

    def free_blocks(self, running: list[Request]) -> int:
        restarted = [each for each in running if each.num_starts > 1 and each.is_beam_search]
        sequences = [seq for request in running for seq in request.sequences]
        return self._kv.headroom(sequences) - sum(map(self._kv.promised_blocks, restarted))

    def victims(self, running: list[Request], request: Request) -> list[Request]:
        # Waiting moves a request up the queue, but only its caller's urgency lets it preempt.
        return list(takewhile(lambda other: other.level < request.urgency, reversed(running)))


class GuaranteedNoEvict(AdmissionPolicy):
    """Sets aside room for all that a request may generate, so that none is ever preempted."""

    def reserved_blocks(self, request: Request) -> int:
        return self._kv.blocks_to_finish(request)

    def reserved_growth(self, request: Request) -> int:
        return self._kv.promised_blocks(request)

    def charge(self, request: Request, reserved: int) -> int:
        # A later request may hit the same blocks, and then they stay held when the window moves on.
        return reserved + self._kv.window_blocks_of_hit(request)

    def free_blocks(self, running: list[Request]) -> int:
        if self._kv.has_state and self._loader.holds_blocks:
            return 0  # A transfer may hold state slots that no running request is charged for.
        return self._kv.headroom([]) - sum(map(self._kv.promised_blocks, running))

    def victims(self, running: list[Request], request: Request) -> list[Request]:
        return []


POLICIES: dict[str, type[MaxUtilization | GuaranteedNoEvict]] = {
    "max_utilization": MaxUtilization,
    "guaranteed_no_evict": GuaranteedNoEvict,
}


K = dict(
    share=0.3,
    burst=0.25,
    bound=1.8,
    cold=0.5,
    fill=0.9,
    idle=1,
    dh=1,
    dv=1,
    low=99,
    vfill=1.0,
    endc=0,
)


class _HeldTurn(NamedTuple):
    evicted_tokens: int
    due_tokens: float


class ConversationPolicy:
    """Holds back turns whose history was evicted, so that the other conversations keep theirs."""

    def __init__(
        self,
        config: SchedulerConfig,
        kv: KVManager,
        conversations: ConversationTracker,
        clock: Callable[[], float],
    ) -> None:
        self._is_on = config.admit_conversations and kv.reuses
        self._kv = kv
        self._conversations = conversations
        self._clock = clock
        self.held: OrderedDict[Request, _HeldTurn] = OrderedDict()
        self._held_tokens: Counter[Hashable] = Counter()
        self._total_held_tokens = 0
        self._order = FairOrder()
        self._queue = RequestHeap()
        self._charges: dict[Request, int] = {}
        self._elapsed_tokens = 0.0
        self._credit_tokens = K["burst"] * kv.room_tokens
        self._weighted_s = self._weighted_tokens = 0.0
        self._step_end_s = clock()

    def must_hold(self, request: Request) -> int:
        conversation = self._conversations.turns.get(request)
        if not (self._is_on and conversation and conversation.computed_tokens):
            return 0
        if request.num_starts or request in self._charges:
            return 0
        evicted = self._conversations.evicted_tokens(request, self._kv.match(request).tokens)
        if evicted <= K["cold"] * conversation.computed_tokens:
            return 0
        self._lapse()
        self._conversations.displace(conversation, demote=False)
        if self._has_claim(request, evicted):
            self._charges[request] = 0
            return 0
        return evicted

    def _has_claim(self, request: Request, evicted: int) -> bool:
        conversations = self._conversations
        if request.urgency > min(conversations.placed_urgencies, default=request.urgency):
            return True
        tenants = len(conversations.places.keys() | self._held_tokens.keys() | {request.tenant})
        own = conversations.places.get(request.tenant)
        tokens = (own.tokens if own else 0) + self._held_tokens[request.tenant] + evicted
        return tokens <= K["fill"] * self._kv.room_tokens / tenants

    def hold(self, request: Request, evicted: int) -> None:
        self._held_tokens[request.tenant] += evicted
        self._total_held_tokens += evicted
        due = self._elapsed_tokens + K["bound"] * (self._total_held_tokens + self._kv.room_tokens)
        self.held[request] = _HeldTurn(evicted, due)
        self._order.assign(request, request.urgency, self._clock())
        self._queue.push(request)
        if K["dh"] and self._credit_tokens < 0:
            self._conversations.displace(self._conversations.turns[request], demote=True)

    def release(self, running: list[Request]) -> Request | None:
        if not self.held:
            return None
        request = next(iter(self.held))
        if self._elapsed_tokens < self.held[request].due_tokens:
            if not running and K["idle"]:
                pass
            elif self._credit_tokens < 0:
                return None
            elif (
                len(running) > K["low"] and self._credit_tokens < K["burst"] * self._kv.room_tokens
            ):
                return None
            request = self._queue.peek()
        evicted = self._charges[request] = self._unhold(request, self._order.note_start(request))
        self._credit_tokens = (
            max(K.get("floor", 0) * self._kv.room_tokens, self._credit_tokens) - evicted
        )
        return request

    def _unhold(self, request: Request, successor: Request | None) -> int:
        evicted = self.held.pop(request).evicted_tokens
        self._queue.discard(request)
        if successor is not None:
            self._queue.update(successor)
        self._total_held_tokens -= evicted
        self._held_tokens[request.tenant] -= evicted
        if not self._held_tokens[request.tenant]:
            del self._held_tokens[request.tenant]
        return evicted

    def _lapse(self) -> None:
        while conversation := self._conversations.lapsed():
            self._conversations.displace(conversation, demote=False)

    def note_start(self, request: Request) -> None:
        conversations = self._conversations
        if (conversation := conversations.turns.get(request)) is None:
            return
        conversations.place(conversation)
        while conversations.placed_tokens > K["vfill"] * self._kv.room_tokens and (
            victim := next(conversations.paused_in_place(), None)
        ):
            conversations.displace(victim, demote=K["dv"] and bool(self.held))

    def note_first_step(self, request: Request) -> None:
        evicted = self._conversations.note_first_step(request)
        self._credit_tokens += self._charges.pop(request, 0) - evicted

    def note_step(self, began_s: float, tokens: int) -> None:
        now_s = self._clock()
        step_s, self._step_end_s = max(0.0, now_s - max(began_s, self._step_end_s)), now_s
        kept = max(0.5, 1 - tokens / self._kv.room_tokens)
        self._weighted_s = kept * self._weighted_s + tokens * step_s
        self._weighted_tokens = kept * self._weighted_tokens + tokens * tokens
        if self._weighted_s:
            step_tokens = step_s * self._weighted_tokens / self._weighted_s
            self._conversations.min_lapse_s = (
                self._kv.room_tokens * self._weighted_s / self._weighted_tokens
            )
            self._elapsed_tokens += step_tokens
            gained = K["share"] * step_tokens
            self._credit_tokens = min(
                self._credit_tokens + gained, K["burst"] * self._kv.room_tokens
            )

    def remove(self, request: Request) -> None:
        if request in self.held:
            self._unhold(request, self._order.remove(request))
        self._credit_tokens += self._charges.pop(request, 0)
        self._conversations.remove(request)
