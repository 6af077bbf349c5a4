"""The callers of a closed loop, and the turns that they ask."""

import itertools
import math
import random
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import numpy as np

from kvgrove.replay.logs import Ids


class Turn(NamedTuple):
    prompt: Ids
    answer: Ids
    pause_s: float
    """How long the caller takes, after the answer, to ask again."""

    salt: str | None = None


class Caller(Protocol):
    """A kind of caller, who starts a new conversation when one ends."""

    def conversation(self, rng: random.Random) -> Iterable[Turn]: ...


@dataclass(frozen=True, slots=True)
class LogNormal:
    median: float
    sigma: float
    limit: float

    def draw(self, rng: random.Random) -> float:
        return min(self.limit, self.median * math.exp(rng.gauss(0, self.sigma)))

    def count(self, rng: random.Random) -> int:
        return max(1, round(self.draw(rng)))

    def times(self, factor: float) -> "LogNormal":
        return LogNormal(self.median * factor, self.sigma, self.limit * factor)


@dataclass(frozen=True, slots=True, kw_only=True)
class GeneratedCaller:
    """A caller whose tokens are random, and whose lengths and pauses are log-normal."""

    first_tokens: LogNormal
    added_tokens: LogNormal
    output_tokens: LogNormal
    pause_s: LogNormal
    turns: LogNormal

    max_tokens: int = 256_000
    """A conversation ends before it gets longer."""

    shared_tokens: int = 0
    """The length of a system prompt that comes before every first prompt."""

    rewritten_tokens: int | None = None
    """If set, the next prompt has other tokens in place of the answer and of so many of this
    prompt's last tokens, as when a chat template drops reasoning."""

    def scaled(self, scale: float) -> Self:
        """Return this caller for a run in which a token stands for `scale` real ones."""
        rewritten = self.rewritten_tokens
        return replace(
            self,
            first_tokens=self.first_tokens.times(1 / scale),
            added_tokens=self.added_tokens.times(1 / scale),
            output_tokens=self.output_tokens.times(1 / scale),
            max_tokens=int(self.max_tokens / scale),
            shared_tokens=math.ceil(self.shared_tokens / scale),
            rewritten_tokens=rewritten and math.ceil(rewritten / scale),
        )

    def conversation(self, rng: random.Random) -> Iterator[Turn]:
        history = _random_tokens(random.Random("system prompt"), self.shared_tokens)
        for added, output, pause_s in list(self.lengths(rng)):
            prompt = np.concatenate([history, _random_tokens(rng, added)])
            # The answer takes nothing from `rng`, so that the prompts do not depend on its length.
            answer = _random_tokens(random.Random(pause_s), output)
            yield Turn(prompt, answer, pause_s)
            history = np.concatenate([prompt, answer])
            if self.rewritten_tokens is not None:
                history[len(prompt) - min(added, self.rewritten_tokens) :] ^= 1

    def mean_tokens(self) -> float:
        """Return the mean length of a history at the end of a turn, without the shared tokens."""
        rng = random.Random(0)
        turns = ([added + output for added, output, _ in self.lengths(rng)] for _ in range(200))
        return statistics.fmean(itertools.chain.from_iterable(map(itertools.accumulate, turns)))

    def lengths(self, rng: random.Random) -> Iterator[tuple[int, int, float]]:
        """Yield each turn's new tokens, its answer's length, and the pause after it."""
        added, total = self.first_tokens.count(rng), self.shared_tokens
        for _ in range(self.turns.count(rng)):
            output = self.output_tokens.count(rng)
            if (total := total + added + output) > self.max_tokens:
                return
            yield added, output, self.pause_s.draw(rng)
            added = self.added_tokens.count(rng)


def _random_tokens(rng: random.Random, count: int) -> Ids:
    return np.frombuffer(rng.randbytes(count), np.uint8).astype(np.int32)


AGENT = GeneratedCaller(
    first_tokens=LogNormal(60_800, 0.9, 192_000),
    added_tokens=LogNormal(281.6, 1.75, 16_000),
    output_tokens=LogNormal(217.6, 1.1, 3_840),
    pause_s=LogNormal(10, 1.4, 300),
    turns=LogNormal(26, 0.9, 150),
)
CHAT = GeneratedCaller(
    first_tokens=LogNormal(8_000, 1.0, 96_000),
    added_tokens=LogNormal(128, 1.0, 3_200),
    output_tokens=LogNormal(288, 0.7, 1_920),
    pause_s=LogNormal(90, 0.9, 600),
    turns=LogNormal(4, 0.8, 30),
)
SINGLE = replace(CHAT, pause_s=LogNormal(30, 0.9, 300), turns=LogNormal(1, 0, 1))
