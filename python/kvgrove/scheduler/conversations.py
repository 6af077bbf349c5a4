"""Admission by conversation: holds back evicted histories' turns, so that the others keep theirs.

When the histories outgrow the cache, computing one again evicts another that is about to return.
So such a turn is held until there is room that no turn has used for a while, the device is idle,
or it is overdue. The tree tells which prompts continue a conversation, and which blocks are unused.
Every time here is a number of tokens multiplied by the measured time to compute one.
"""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from itertools import islice
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

from kvgrove.config import SchedulerConfig
from kvgrove.request import Request
from kvgrove.scheduler.held_turns import HeldTurn, HeldTurns
from kvgrove.scheduler.kv import KVManager, PrefixHit

_MAX_EVICTED_SHARE = 0.3
"""A turn that has lost no more of its history starts at once, before it loses the rest."""

_GRACE_FACTOR = 2.0
"""The grace period is so many times the time to compute a history and those that are running."""

_HOLD_FACTOR = 1.4
"""The longest hold is so many times the estimated worst latency of a plain queue."""

_LONG_ANSWER_QUANTILE = 0.99

_MAX_ENDS = 16_384
"""The ends of turns that are remembered. A grace period reaches no further back."""

_RECENT_ENDS = 256
"""The latest of those, which stand for the traffic's answers and urgencies."""


class _TurnEnd(NamedTuple):
    time_s: float

    release: int
    """The tree's number for the release of the turn's blocks."""

    answer_tokens: int
    urgency: int


class PrefillTimer:
    """Fits the time of a step to its tokens by least squares, over about a cacheful of them."""

    def __init__(self, window_tokens: int) -> None:
        self._window_tokens = window_tokens
        self._products = self._squares = 0.0
        self.token_s = 0.0

    def note_step(self, step_s: float, tokens: int) -> None:
        kept = math.exp(-tokens / self._window_tokens)
        self._products = kept * self._products + tokens * max(0.0, step_s)
        self._squares = kept * self._squares + tokens * tokens
        self.token_s = self._products / self._squares


class ConversationPolicy:
    """Says which waiting requests to hold, and when to put them back in the queue."""

    def __init__(
        self,
        config: SchedulerConfig,
        kv: KVManager,
        has_connector: bool,
        clock: Callable[[], float],
    ) -> None:
        # A connector may have any history, and cannot be asked before a request starts.
        self._is_on = config.admit_conversations and not has_connector
        self._max_step_tokens = config.max_step_tokens
        self._kv = kv
        self._clock = clock
        self._held = HeldTurns()
        self._ends: deque[_TurnEnd] = deque(maxlen=_MAX_ENDS)

        self._unheld: set[Request] = set()
        """The turns that were held, and have yet to start."""

        self._open_turns: dict[int, set[Request]] = {}
        """The requests of each named conversation."""

        self._last_turns: set[Request] = set()
        """Those of them whose conversation has been ended."""

        self.held = self._held.turns.keys()
        self.timer = PrefillTimer(max(1, kv.device_tokens))

    def add(self, request: Request) -> None:
        if request.conversation_id:
            self._open_turns.setdefault(request.conversation_id, set()).add(request)

    def hold(self, request: Request, hit: PrefixHit, running: list[Request]) -> bool:
        """Hold back the first waiting request if it should wait for room, and say so."""
        if not (self._is_on and hit.evicted_tokens and request.is_continuation):
            return False
        if request.num_starts or request in self._unheld:
            return False
        tokens, blocks = self._kv.unshared_size(request, hit)
        if not _is_cold(hit.evicted_tokens, tokens):
            return False
        now_s = self._clock()
        turn = HeldTurn(now_s, now_s + self._max_hold_s(request, tokens), tokens, blocks)
        is_first = not self.held or request.urgency > self._held.first(now_s).urgency
        if is_first and self._may_start(request, turn, running, request.level_since_s):
            return False
        self._held.add(request, turn)
        return True

    def next_to_unhold(self, running: list[Request], waiting: Request | None) -> Request | None:
        """Return a held turn that should go back to the queue, whose first request is `waiting`."""
        now_s = self._clock()
        if late := self._held.overdue(now_s):
            return late
        first = self._held.first(now_s)
        if not (running or waiting):
            return first
        as_of_s = waiting.level_since_s if waiting else now_s
        return first if self._may_start(first, self._held.turns[first], running, as_of_s) else None

    def unhold(self, request: Request) -> None:
        self._held.remove(request, is_served=True)
        self._unheld.add(request)

    def is_warm_with(self, request: Request, evicted_tokens: int) -> bool:
        """Return whether a turn is held, and would not be if it had lost only so many tokens."""
        turn = self._held.turns.get(request)
        return turn is not None and not _is_cold(evicted_tokens, turn.tokens)

    def note_start(self, request: Request) -> None:
        self._unheld.discard(request)

    def remove(self, request: Request) -> None:
        """Forget a request that holds no blocks any more, and may never have been added."""
        self._unheld.discard(request)
        if request in self.held:
            self._held.remove(request, is_served=False)
        if self._is_on and request.is_continuation and request.num_starts:
            answer_tokens, release = request.num_output_tokens, self._kv.last_release()
            self._ends.append(_TurnEnd(self._clock(), release, answer_tokens, request.urgency))
        if turns := self._open_turns.get(request.conversation_id):
            turns.discard(request)
            if not turns:
                del self._open_turns[request.conversation_id]
        if request in self._last_turns:
            self._last_turns.remove(request)
            self._kv.end_conversation(request.conversation_id)

    def end(self, conversation_id: int) -> None:
        """Have a conversation's own blocks evicted first, those of its open turns once they end."""
        self._kv.end_conversation(conversation_id)
        self._last_turns.update(self._open_turns.get(conversation_id, ()))

    def _may_start(
        self, request: Request, turn: HeldTurn, running: list[Request], as_of_s: float
    ) -> bool:
        """Return whether a turn can start without evicting a history that is within its grace.

        Replacing a paused history gains its room for the rest of its pause, which is guessed to be
        as long again. But the prefill delays all running requests, whose room is wasted meanwhile.
        So the more are running, the longer a pause must have lasted. Pauses are measured `as_of_s`
        the arrival of the first in the queue, since those behind it have returned already.
        """
        # The room that an earlier turn has been given still looks unused, until that turn starts.
        if any(other.urgency >= request.urgency for other in self._unheld):
            return False
        live_blocks, pending_blocks = self._kv.running_blocks(running)
        delayed_turns = 1 + (live_blocks + pending_blocks) / turn.blocks
        grace_s = _GRACE_FACTOR * delayed_turns * turn.tokens * self.timer.token_s
        index = bisect_left(self._ends, as_of_s - grace_s, key=attrgetter("time_s"))
        if index == len(self._ends) or _is_mostly_first_turns(running, turn.tokens):
            return True
        recent = list(islice(reversed(self._ends), min(len(self._ends) - index, _RECENT_ENDS)))
        if 2 * sum(end.urgency < request.urgency for end in recent) > len(recent):
            return True
        return self._kv.has_unused(request, turn.blocks + pending_blocks, self._ends[index].release)

    def _max_hold_s(self, request: Request, tokens: int) -> float:
        """Return a bound that keeps the worst latency within about twice that without holding.

        In a plain queue, a turn would wait for the prefills of those that are held before it. Then
        each token of a long answer would take a step. A full batch replaces one mean answer's share
        of the pool in each step, so that is how many prefill tokens the step would have.
        """
        ends = islice(reversed(self._ends), _RECENT_ENDS)
        answers = sorted(max(1, end.answer_tokens) for end in ends) or [1]
        step_tokens = min(self._max_step_tokens, self._kv.device_tokens / fmean(answers))
        long_answer = answers[int(_LONG_ANSWER_QUANTILE * (len(answers) - 1))]
        waited_tokens = self._held.tokens_ahead(request) + tokens + long_answer * step_tokens
        return _HOLD_FACTOR * waited_tokens * self.timer.token_s


def _is_mostly_first_turns(running: list[Request], tokens: int) -> bool:
    """Return whether first turns, which are never held, would take the room of a held turn."""
    first_turn_tokens = sum(other.prompt_len for other in running if not other.is_continuation)
    return first_turn_tokens > sum(other.prompt_len for other in running) / 2 + tokens


def _is_cold(evicted_tokens: int, tokens: int) -> bool:
    return evicted_tokens > _MAX_EVICTED_SHARE * tokens
