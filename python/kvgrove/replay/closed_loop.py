"""Callers who wait for each answer, on the real scheduler and cache, with a virtual clock.

The cache is on the "meta" device, and a cost model takes the place of the model. No thread runs, so
a run repeats exactly. What a caller asks, and its answers, depend on the seed alone.

A run may be scaled down to save time: one of its tokens then stands for many real ones, and one
step for as many real steps. Seconds are never scaled.
"""

import asyncio
import itertools
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kvgrove.config import CacheConfig, SchedulerConfig
from kvgrove.errors import InvalidArgumentError
from kvgrove.layers import Attention, Layer
from kvgrove.params import Sampling
from kvgrove.replay.callers import Caller
from kvgrove.replay.simulated_engine import SimulatedEngine, StepCost, VirtualLoop

LAYERS = (Attention(num_kv_heads=1, head_dim=1),)
TOKEN_BYTES = 8
"""What a token takes in `LAYERS`, by which to size a host tier."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    """All of it is in the run's own tokens, so scale the callers, sizes and costs alike."""

    callers: Sequence[Caller]
    """One entry for each caller."""

    cache: CacheConfig
    cost: StepCost
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    layers: Sequence[Layer] = LAYERS

    hints: bool = False
    """Whether callers name their conversations, and say when they end."""

    seed: int = 1

    warm_up_s: float = 600
    """Callers arrive in the first half of this, and no turn that ends in it counts."""

    duration_s: float = 3000
    """How long is measured, after the warm-up."""

    def max_request_tokens(self) -> int | None:
        """Return the most tokens of a prompt and its answer that the engine takes."""
        return self.new_engine(lambda: 0.0).max_request_tokens

    def new_engine(self, clock: Callable[[], float]) -> SimulatedEngine:
        return SimulatedEngine(
            self.layers, self.cost, cache=self.cache, scheduler=self.scheduler, clock=clock
        )


@dataclass(slots=True)
class TurnRecord:
    prompt_tokens: int
    asked_s: float
    ended_s: float
    """When it was answered, or else when the run ended."""

    cached_tokens: int | None = None
    """It is `None` for a turn that was not answered."""


class Figures(NamedTuple):
    """A latency runs from a request to its answer's end. An open turn counts with its wait."""

    turns_per_s: float
    hit_rate: float
    mean_latency_s: float
    median_latency_s: float
    p99_latency_s: float
    worst_latency_s: float


@dataclass(frozen=True, slots=True)
class Outcome:
    turns: list[TurnRecord]
    """Those that were open at some time after the warm-up."""

    duration_s: float

    def figures(self) -> Figures:
        if not (turns := self.turns):
            raise InvalidArgumentError(f"no turn was asked in {self.duration_s:g} s")
        answered = [turn for turn in turns if turn.cached_tokens is not None]
        hit_tokens = sum(turn.cached_tokens or 0 for turn in answered)
        latencies = [turn.ended_s - turn.asked_s for turn in turns]
        return Figures(
            len(answered) / self.duration_s,
            hit_tokens / max(1, sum(turn.prompt_tokens for turn in answered)),
            statistics.fmean(latencies),
            *np.percentile(latencies, [50, 99, 100]).tolist(),
        )


def simulate(run: Run) -> Outcome:
    """Run the callers on an event loop of their own. A request that fails raises its error."""
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(_drive(run))


async def _drive(run: Run) -> Outcome:
    records: list[TurnRecord] = []
    async with run.new_engine(asyncio.get_running_loop().time) as engine:
        calls = (_call(engine, run, index, records) for index in range(len(run.callers)))
        tasks = list(map(asyncio.create_task, calls))
        failed, _ = await asyncio.wait(
            tasks, timeout=run.warm_up_s + run.duration_s, return_when=asyncio.FIRST_EXCEPTION
        )
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for task in failed:
            task.result()
    return Outcome([record for record in records if record.ended_s > run.warm_up_s], run.duration_s)


async def _call(engine: SimulatedEngine, run: Run, index: int, records: list[TurnRecord]) -> None:
    caller, rng = run.callers[index], random.Random(f"{run.seed} {index}")
    clock, end_s = asyncio.get_running_loop().time, run.warm_up_s + run.duration_s
    await asyncio.sleep(rng.uniform(0, run.warm_up_s / 2))
    for number in itertools.count():
        name = f"{index}-{number}" if run.hints else None
        for turn, following in itertools.pairwise(
            itertools.chain(caller.conversation(rng), [None])
        ):
            assert turn is not None
            records.append(record := TurnRecord(len(turn.prompt), clock(), end_s))
            engine.answers[index] = turn.answer
            sampling = Sampling(max_tokens=len(turn.answer), seed=index)
            result = await engine.generate(turn.prompt, sampling, salt=turn.salt, conversation=name)
            record.ended_s, record.cached_tokens = clock(), result.cached_tokens
            if name and following is None:
                engine.end_conversation(name, salt=turn.salt)
            await asyncio.sleep(turn.pause_s)
