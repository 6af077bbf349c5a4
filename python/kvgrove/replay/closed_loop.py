"""Callers who wait for each answer, on the real scheduler and cache, with a virtual clock.

The cache is on the "meta" device, and a cost model takes the place of the model. No thread runs, so
a run repeats exactly. What a caller asks, and its answers, depend on the seed alone.

A run may be scaled down to save time: one of its tokens then stands for many real ones, and one
step for as many real steps. Seconds are never scaled.
"""

import asyncio
import itertools
import math
import random
import selectors
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import torch

from kvgrove.batch import ForwardBatch, RunnerOutput
from kvgrove.cache.forward import ForwardStep
from kvgrove.cache.manager import KVCacheManager
from kvgrove.config import CacheConfig, SchedulerConfig
from kvgrove.engine.engine import Engine
from kvgrove.errors import InvalidArgumentError
from kvgrove.layers import Attention, Layer, Recurrent, token_elements
from kvgrove.outputs import EngineStats
from kvgrove.params import Sampling
from kvgrove.replay.logs import Ids
from kvgrove.runner.executor import Executor

T = TypeVar("T")

LAYERS = (Attention(num_kv_heads=1, head_dim=1),)
TOKEN_BYTES = 8
"""What a token takes in `LAYERS`, by which to size a host tier."""


# The work


class Turn(NamedTuple):
    prompt: Ids
    answer: Ids
    pause_s: float
    """How long the caller takes, after the answer, to ask again."""

    salt: str | None = None


class Caller(Protocol):
    """A kind of caller, who starts a new conversation when one ends."""

    @property
    def name(self) -> str: ...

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

    name: str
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
        history = _random_tokens(random.Random(self.name), self.shared_tokens)
        for added, output, pause_s in list(self.lengths(rng)):
            prompt = np.concatenate([history, _random_tokens(rng, added)])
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
    name="agent",
    first_tokens=LogNormal(60_800, 0.9, 192_000),
    added_tokens=LogNormal(281.6, 1.75, 16_000),
    output_tokens=LogNormal(217.6, 1.1, 3_840),
    pause_s=LogNormal(10, 1.4, 300),
    turns=LogNormal(26, 0.9, 150),
)
CHAT = GeneratedCaller(
    name="chat",
    first_tokens=LogNormal(8_000, 1.0, 96_000),
    added_tokens=LogNormal(128, 1.0, 3_200),
    output_tokens=LogNormal(288, 0.7, 1_920),
    pause_s=LogNormal(90, 0.9, 600),
    turns=LogNormal(4, 0.8, 30),
)
SINGLE = replace(CHAT, name="single", pause_s=LogNormal(30, 0.9, 300), turns=LogNormal(1, 0, 1))


# The engine


@dataclass(frozen=True, slots=True, kw_only=True)
class StepCost:
    """The seconds that a step takes. The defaults are assumed, and not measured on any GPU."""

    step_s: float = 10e-3
    """For the step itself, which reads the weights."""

    computed_token_s: float = 50e-6

    context_token_s: float = 10e-9
    """For each token in the step's sequences, whose K and V attention reads."""

    loaded_token_s: float = 2e-6
    """For each token that has come from the host since the step before."""

    def scaled(self, scale: float) -> "StepCost":
        """Return the cost of `scale` steps, in each of which a token stands for `scale` tokens."""
        return StepCost(
            step_s=self.step_s * scale,
            computed_token_s=self.computed_token_s * scale,
            context_token_s=self.context_token_s * scale**2,
            loaded_token_s=self.loaded_token_s * scale,
        )


class _VirtualSelector(selectors.SelectSelector):
    """Jumps to the next timer instead of waiting for it."""

    now_s = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise RuntimeError("every task waits, and no timer is set")
        self.now_s += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """An event loop on which every sleep and timeout passes at once."""

    def __init__(self) -> None:
        self._clock = _VirtualSelector()
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.now_s


class _SimulatedExecutor(Executor):
    """Answers each step from a script, once the time has passed that the step would take."""

    def __init__(self, cache: KVCacheManager, cost: StepCost, answers: dict[int, Ids]) -> None:
        super().__init__(cache.device)
        self._cache, self._cost, self._answers = cache, cost, answers
        self._requests: dict[int, tuple[int, Ids]] = {}
        """The prompt's length and the answer, by request id."""

        paged = [layer for layer in cache.layers if not isinstance(layer, Recurrent)]
        self._token_bytes = max(1, sum(map(token_elements, paged))) * cache.dtype.itemsize
        self._has_host = "host" in cache.stats().tiers
        self._loaded_bytes = 0
        self._busy_until_s = 0.0

    def submit(self, function: Callable[..., T], *arguments: object) -> "asyncio.Future[T]":
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Any] = loop.create_future()
        match arguments:
            case [ForwardBatch() as batch]:
                self._busy_until_s = max(self._busy_until_s, loop.time()) + self._seconds(batch)
                loop.call_at(self._busy_until_s, future.set_result, self._output(batch))
            case _:
                future.set_result(function(*arguments))
        return future

    def _seconds(self, batch: ForwardBatch) -> float:
        cost, loaded_before = self._cost, self._loaded_bytes
        if self._has_host:
            self._loaded_bytes = self._cache.stats().tiers["host"].read_bytes
        return (
            cost.step_s
            + cost.computed_token_s * len(batch.metadata.tokens)
            + cost.context_token_s * int(batch.metadata.seq_lens.sum())
            + cost.loaded_token_s * (self._loaded_bytes - loaded_before) / self._token_bytes
        )

    def _output(self, batch: ForwardBatch) -> RunnerOutput:
        for request_id in batch.finished_ids:
            self._requests.pop(request_id, None)
        for new in batch.new_requests:
            assert isinstance(new.decoding, Sampling)
            assert new.decoding.seed is not None
            self._requests[new.request_id] = len(new.prompt), self._answers[new.decoding.seed]
        output = RunnerOutput()
        for seq, length in zip(batch.sequences, batch.metadata.seq_lens.tolist(), strict=True):
            if seq.samples:
                prompt_tokens, answer = self._requests[seq.sample_id[0]]
                output.tokens.append(int(answer[length - prompt_tokens]))
        return output


@dataclass
class _Layers:
    """A model that is never run."""

    layers: Sequence[Layer]

    def __call__(self, step: ForwardStep, /) -> torch.Tensor:
        raise NotImplementedError


class _SimulatedEngine(Engine):
    def __init__(self, run: "Run", clock: Callable[[], float]) -> None:
        self.answers: dict[int, Ids] = {}
        """What each request will generate, by the seed of its sampling."""

        self._cost = run.cost
        super().__init__(
            _Layers(run.layers),
            device="meta",
            cache=run.cache,
            scheduler=run.scheduler,
            clock=clock,
        )

    def _new_executor(self) -> Executor:
        return _SimulatedExecutor(self.cache, self._cost, self.answers)


# A run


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
        return _SimulatedEngine(self, lambda: 0.0).max_request_tokens


@dataclass(slots=True)
class TurnRecord:
    caller: str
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
    stats: EngineStats
    """The engine's at the end. They include the warm-up."""

    def figures(self, caller: str | None = None) -> Figures:
        """Sum up the turns of all callers, or of those with this name."""
        turns = [turn for turn in self.turns if caller in (None, turn.caller)]
        if not turns:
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
    async with _SimulatedEngine(run, asyncio.get_running_loop().time) as engine:
        calls = (_call(engine, run, index, records) for index in range(len(run.callers)))
        tasks = list(map(asyncio.create_task, calls))
        failed, _ = await asyncio.wait(
            tasks, timeout=run.warm_up_s + run.duration_s, return_when=asyncio.FIRST_EXCEPTION
        )
        stats = engine.stats()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for task in failed:
            task.result()
    return Outcome(
        [record for record in records if record.ended_s > run.warm_up_s], run.duration_s, stats
    )


async def _call(engine: Any, run: Run, index: int, records: list[TurnRecord]) -> None:
    caller, rng = run.callers[index], random.Random(f"{run.seed} {index}")
    clock, end_s = asyncio.get_running_loop().time, run.warm_up_s + run.duration_s
    await asyncio.sleep(rng.uniform(0, run.warm_up_s / 2))
    for number in itertools.count():
        hint = {"conversation": f"{index}-{number}"} if run.hints else {}
        for turn, following in itertools.pairwise(
            itertools.chain(caller.conversation(rng), [None])
        ):
            assert turn is not None
            records.append(record := TurnRecord(caller.name, len(turn.prompt), clock(), end_s))
            engine.answers[index] = turn.answer
            sampling = Sampling(max_tokens=len(turn.answer), seed=index)
            result = await engine.generate(turn.prompt, sampling, salt=turn.salt, **hint)
            record.ended_s, record.cached_tokens = clock(), result.cached_tokens
            if hint and following is None:
                engine.end_conversation(hint["conversation"], salt=turn.salt)
            await asyncio.sleep(turn.pause_s)
