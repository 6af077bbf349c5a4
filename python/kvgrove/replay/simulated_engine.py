"""An engine on the "meta" device and a virtual clock, with a cost model in place of the model."""

import asyncio
import selectors
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from kvgrove.batch import ForwardBatch, RunnerOutput
from kvgrove.cache.forward import ForwardStep
from kvgrove.cache.manager import KVCacheManager
from kvgrove.engine.engine import Engine
from kvgrove.layers import Layer, Recurrent, token_elements
from kvgrove.params import Sampling
from kvgrove.replay.logs import Ids
from kvgrove.runner.executor import Executor

T = TypeVar("T")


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


class SimulatedEngine(Engine):
    """Takes the other options of an `Engine`, and answers as `answers` says."""

    def __init__(self, layers: Sequence[Layer], cost: StepCost, **options: Any) -> None:
        self.answers: dict[int, Ids] = {}
        """What each request will generate, by the seed of its sampling."""

        self._cost = cost
        super().__init__(_Layers(layers), device="meta", **options)

    def _new_executor(self) -> Executor:
        return _SimulatedExecutor(self.cache, self._cost, self.answers)
