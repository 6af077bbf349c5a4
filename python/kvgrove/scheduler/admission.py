"""Whether the first waiting request can start, and whether a running one gives way to it."""

from abc import ABC, abstractmethod
from collections import defaultdict
from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple, TypeAlias

import numpy as np

from kvgrove.cache.inputs import Media
from kvgrove.config import SchedulerConfig
from kvgrove.request import Request
from kvgrove.scheduler.budget import ResourceBudget
from kvgrove.scheduler.kv import KVManager, PrefixHit
from kvgrove.scheduler.kv_loader import KVLoader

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
            and _media_before(other, end) == _media_before(request, end)
            for other in self._next_blocks.get(block, ())
        )

    def _block_at(self, request: Request, position: int) -> _PromptBlock:
        start = position - position % self._tokens_per_block
        end = start + self._tokens_per_block
        return request.salt, request.adapter, end, request.prompt[start:end].tobytes()


def _media_before(request: Request, position: int) -> list[Media]:
    return [span for span in request.media if span.start < position]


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

    def allows_prefetch(self) -> bool:
        return True

    def new_budget(self, running: list[Request]) -> SchedulingBudget:
        tokens, tokens_per_block = self._config.max_step_tokens, self._kv.tokens_per_block
        return SchedulingBudget(running, self.free_blocks(running), tokens, tokens_per_block)

    def decide(
        self,
        request: Request,
        hit: PrefixHit | None,
        running: list[Request],
        budget: SchedulingBudget,
        is_alone: bool,
    ) -> tuple[Decision, int]:
        """Return what to do, and the blocks to set aside for the request if it starts.

        `hit` is `None` for a swapped request. `is_alone` says that nothing of the engine's holds
        blocks, so that no more room will come.
        """
        if (need := self._block_need(request, hit, budget)) is None:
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

    def _block_need(
        self, request: Request, hit: PrefixHit | None, budget: SchedulingBudget
    ) -> _BlockNeed | None:
        """Return `None` if the request should wait for a block that another is about to compute."""
        kv = self._kv
        if hit is None:
            blocks = kv.blocks_to_swap_in(request)
            return _BlockNeed(blocks + self.reserved_growth(request), blocks, blocks)
        if kv.reuses and budget.will_compute(request, hit.tokens):
            return None
        reserved = self.reserved_blocks(request) + kv.blocks_to_copy(hit)
        least = kv.least_blocks(request)
        # A beam search that stops early has no result, whereas a sample keeps its tokens.
        alone = min(reserved, kv.blocks_to_finish(request) if request.is_beam_search else least)
        return _BlockNeed(*(blocks - hit.live_blocks for blocks in (reserved, alone, least)))


class MaxUtilization(AdmissionPolicy):
    """Sets aside room for the known tokens only, and preempts when output outgrows the pool."""

    def reserved_blocks(self, request: Request) -> int:
        if request.continuations:  # All their tokens are known.
            return self._kv.blocks_to_finish(request)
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
        promised = sum(map(self._kv.promised_blocks, running)) + self._loader.prefetch_blocks
        return self._kv.headroom([]) - promised

    def allows_prefetch(self) -> bool:
        return not self._kv.has_state  # For the reason above, nothing could start meanwhile.

    def victims(self, running: list[Request], request: Request) -> list[Request]:
        return []


POLICIES: dict[str, type[MaxUtilization | GuaranteedNoEvict]] = {
    "max_utilization": MaxUtilization,
    "guaranteed_no_evict": GuaranteedNoEvict,
}
