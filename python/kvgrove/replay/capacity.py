"""How many agents a card carries: closed-loop runs for sizes and costs in real tokens.

A run is scaled so that one token stands for `scale` tokens, and one step for `scale` steps. So the
pools, the blocks, the windows and the recurrent states shrink. The batch size and the step's budget
of tokens stay: a full step of the run is `scale` full steps of the real engine.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal, NamedTuple

import numpy as np
import torch

from kvgrove.config import CacheConfig, SchedulerConfig
from kvgrove.errors import InvalidArgumentError
from kvgrove.layers import (
    Attention,
    Indexer,
    Latent,
    Layer,
    Recurrent,
    state_bytes,
    token_elements,
    window_of,
)
from kvgrove.replay.closed_loop import LAYERS, TOKEN_BYTES, Figures, Run, simulate
from kvgrove.replay.conversations import Conversation, SamplingCaller
from kvgrove.replay.simulated_engine import StepCost
from kvgrove.sizing import Costs, group_layers

MAX_AGENTS = 10_000
MAX_BLOCKS = 2**23
"""The most blocks of a run. They hold no tensors, but each takes memory for its bookkeeping."""

_ELEMENT_BYTES = 4
"""A run's cache is in float32, whatever the model's dtype is."""

_CURVE_POINTS = 5
_RESOLUTION = 1.1
"""The search ends when the most agents within the target and the fewest past it are this close."""

_STATISTICS: dict[str, Callable[[Sequence[float]], float]] = {
    "median": statistics.median,
    "mean": statistics.fmean,
    "p99": lambda values: float(np.percentile(values, 99)),
    "worst": max,
}


class Variant(NamedTuple):
    """What differs between two curves."""

    size_tokens: int
    host_tokens: int
    policy: Literal["lru", "adaptive"]
    admit_conversations: bool


class Target(NamedTuple):
    statistic: str
    """median, mean, p99 or worst."""

    latency_s: float

    def is_met(self, figures: Figures) -> bool:
        return bool(getattr(figures, f"{self.statistic}_latency_s") <= self.latency_s)


@dataclass(frozen=True, slots=True)
class Curve:
    variant: Variant
    points: dict[int, Figures]
    """By the number of agents, in ascending order."""

    def max_agents(self, target: Target) -> int:
        """Return the most agents that meet the target, as do all smaller numbers that were run."""
        return max(takewhile(lambda n: target.is_met(self.points[n]), self.points), default=0)

    def too_many(self, target: Target) -> int | None:
        """Return the next number of agents that was run, which misses the target."""
        most = self.max_agents(target)
        return next((agents for agents in self.points if agents > most), None)


class _TurnLoad(NamedTuple):
    """What a turn takes on an idle card that has its history."""

    own_tokens: int
    output_tokens: int
    busy_s: float
    """The time that it adds to steps which run anyway."""

    latency_s: float
    pause_s: float


def _power_of_two(at_most: int) -> int:
    return 1 << max(0, at_most.bit_length() - 1)


@dataclass(frozen=True, slots=True, kw_only=True)
class Experiment:
    """What all curves have in common, in real tokens."""

    conversations: Sequence[Conversation]
    cost: StepCost
    scheduler: SchedulerConfig
    tokens_per_block: int
    scale: int = 1
    seed: int = 1
    duration_s: float = 3000

    layers: Sequence[Layer] = LAYERS
    token_bytes: int = TOKEN_BYTES
    """What a token takes in all of `layers`. A size in tokens stands for so many bytes each."""

    def measure(self, variant: Variant, agents: int) -> Figures:
        return simulate(self._run(variant, agents)).figures()

    def max_request_tokens(self, variant: Variant) -> int | None:
        """Return the most tokens that a turn can have, and raise if there can be no such cache."""
        run = self._run(variant, 0)
        try:
            tokens = run.max_request_tokens()
        except InvalidArgumentError as error:  # Its sizes are the scaled ones.
            raise InvalidArgumentError(
                f"a pool of {variant.size_tokens:,} tokens and a host tier of "
                f"{variant.host_tokens:,} cannot be built at a scale of {self.scale:,}: {error}"
            ) from None
        # Rounding adds up to a token each to a prompt and to its answer.
        return tokens and max(0, tokens - 2 * (self.scale > 1)) * self.scale

    def idle_latency_s(self, statistic: str) -> float:
        """Estimate the latency of an agent who has the card alone."""
        return _STATISTICS[statistic]([load.latency_s for load in self._loads()])

    def agents_that_fit(self, tokens: int) -> float:
        """Estimate how many agents fill so much memory, or else the card's time."""
        loads = list(self._loads())
        costs = Costs.of(self.layers, _ELEMENT_BYTES, self.tokens_per_block)
        usual_tokens = math.ceil(statistics.fmean(load.own_tokens for load in loads))
        by_memory = tokens * _token_bytes(self.layers) / costs.peak_bytes(usual_tokens)
        cycle_s = sum(load.latency_s + load.pause_s for load in loads)
        step_share_s = self.cost.step_s / self.scheduler.max_batch_size
        busy_s = sum(load.busy_s + load.output_tokens * step_share_s for load in loads)
        return min(by_memory, cycle_s / busy_s)

    def choose_duration_s(self, agents: int) -> float:
        """Return 3,000 s, or less if that is slow, but enough for a conversation or ten turns."""
        cycles_s = [load.latency_s + load.pause_s for load in self._loads()]
        cycle_s, conversation_s = (
            statistics.fmean(cycles_s),
            sum(cycles_s) / len(self.conversations),
        )
        by_work_s = min(10_000 * cycle_s / agents, 20_000 * self.cost.step_s * self.scale)
        return _rounded(max(min(by_work_s, 3000), 10 * cycle_s, conversation_s))

    def _loads(self) -> Iterator[_TurnLoad]:
        cost = self.cost
        for turns, _, shared_tokens, _ in self.conversations:
            cached = shared_tokens
            for prompt, output, pause_s in turns:
                new, cached = max(0, prompt - cached), prompt + output
                steps = new // self.scheduler.max_step_tokens + output
                busy_s = (new + output) * cost.computed_token_s
                busy_s += steps * prompt * cost.context_token_s
                latency_s = busy_s + steps * cost.step_s
                yield _TurnLoad(cached - shared_tokens, output, busy_s, latency_s, pause_s)

    def _run(self, variant: Variant, agents: int) -> Run:
        layers, block = self._scaled_layers(), _power_of_two(self.tokens_per_block // self.scale)
        size, host = (tokens // self.scale for tokens in variant[:2])
        for name, tokens in ("pool", variant.size_tokens), ("host tier", variant.host_tokens):
            if 0 < tokens < block * self.scale:
                raise InvalidArgumentError(
                    f"a {name} of {tokens:,} tokens is too small for a block at a scale of "
                    f"{self.scale:,}"
                )
        if (size + host) // block * len(group_layers(layers, _ELEMENT_BYTES).groups) > MAX_BLOCKS:
            raise InvalidArgumentError(
                f"{variant.size_tokens + variant.host_tokens:,} tokens of memory are over "
                f"{MAX_BLOCKS:,} blocks at a scale of {self.scale:,}, which is too many to simulate"
            )
        # Overlap delays a new request by a step, and a scaled run's step is many real ones.
        overlap = self.scheduler.overlap if self.scale == 1 else False
        first_prompts = (conversation.turns[0].prompt_tokens for conversation in self.conversations)
        first_prompt_s = statistics.fmean(first_prompts) * self.cost.computed_token_s
        return Run(
            callers=[SamplingCaller(self.conversations, self.scale)] * agents,
            cache=CacheConfig(
                max_bytes=size * _token_bytes(layers),
                host_bytes=host * _token_bytes(layers),
                tokens_per_block=block,
                eviction=variant.policy,
            ),
            cost=self.cost.scaled(self.scale),
            scheduler=replace(
                self.scheduler, admit_conversations=variant.admit_conversations, overlap=overlap
            ),
            layers=layers,
            seed=self.seed,
            # Agents come in its first half, and all their first prompts must have been computed.
            warm_up_s=max(self.duration_s / 5, 2 * agents * first_prompt_s),
            duration_s=self.duration_s,
        )

    def _scaled_layers(self) -> list[Layer]:
        layers: list[Layer] = [
            self._scaled(layer) for layer in self.layers if not isinstance(layer, Recurrent)
        ]
        # A state takes the memory of as many real tokens as it does in the model.
        if state_tokens := state_bytes(self.layers) / self.token_bytes / self.scale:
            elements = math.ceil(state_tokens * _token_bytes(layers) / _ELEMENT_BYTES)
            layers.append(Recurrent([[elements]], [torch.float32]))
        return layers

    def _scaled(self, layer: Attention | Latent | Indexer) -> Layer:
        window = layer.window and math.ceil(layer.window / self.scale)
        if isinstance(layer, Indexer):  # Only its size matters here.
            return Indexer(token_elements(layer), torch.float32, window=window)
        return replace(layer, window=window, sink_tokens=math.ceil(layer.sink_tokens / self.scale))


def _token_bytes(layers: Sequence[Layer]) -> int:
    paged = (layer for layer in layers if not isinstance(layer, Recurrent))
    return _ELEMENT_BYTES * sum(map(token_elements, paged))


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def choose_scale(experiment: Experiment, pool_tokens: int) -> int:
    """Return the largest power of two at which a run stays close to an unscaled one."""
    turns = [turn for conversation in experiment.conversations for turn in conversation.turns]
    prompt = statistics.median(turn.prompt_tokens for turn in turns)
    output = statistics.median(turn.output_tokens for turn in turns)
    limits = [prompt / 16, output / 3, pool_tokens / 1024]
    # With steps that take longer than a usual prompt, admission lengthens the tail of latencies.
    limits.append(max(8, prompt / 1024))
    # A window holds all of a step's tokens. A scaled step has more, which would evict histories.
    if windowed := _token_bytes(list(filter(window_of, experiment.layers))):
        share = windowed / _token_bytes(experiment.layers)
        limits.append(pool_tokens / 16 / (share * experiment.scheduler.max_step_tokens))
    return _power_of_two(int(min(limits)))


def choose_target(experiment: Experiment, statistic: str) -> Target:
    """Return three times the latency on an idle card."""
    return Target(statistic, _rounded(3 * experiment.idle_latency_s(statistic)))


def choose_agents(experiment: Experiment, variants: Sequence[Variant]) -> list[int]:
    """Return numbers from half of those that fit the least memory to twice those in the most."""
    sizes = [variant.size_tokens + variant.host_tokens for variant in variants]
    low, high = experiment.agents_that_fit(min(sizes)), experiment.agents_that_fit(max(sizes))
    counts = np.clip(np.geomspace(low / 2, 2 * high, _CURVE_POINTS), 1, MAX_AGENTS)
    return sorted({round(_rounded(count)) for count in counts})


def next_agents(curve: Curve, target: Target) -> int | None:
    """Return the number to run next in the search for the most that meet the target, if any."""
    most, too_many = curve.max_agents(target), curve.too_many(target)
    if too_many is None:
        return min(2 * most, MAX_AGENTS) if most < MAX_AGENTS else None
    return (most + too_many) // 2 if too_many > max(most + 1, most * _RESOLUTION) else None
