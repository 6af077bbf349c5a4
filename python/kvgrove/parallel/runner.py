"""Runs each step on all ranks. Rank 0 alone samples, drafts, and calls the user's code.

So the other ranks get only what a forward pass needs, and keep nothing about requests. A request
that fails in the sampler never concerns them.
"""

import ctypes
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.cache.forward import ForwardStep
from kvgrove.cache.inputs import NativeIntegers
from kvgrove.cache.metadata import AttentionMetadata
from kvgrove.models.lora import adapting
from kvgrove.parallel.lora import ParallelLoRAWorker, ShardLoRAWorker
from kvgrove.parallel.model import ParallelModel
from kvgrove.parallel.pool import ParallelPool
from kvgrove.parallel.rank import Rank
from kvgrove.runner.model_runner import ModelRunner
from kvgrove.storage.pool import State

LoadedStates = dict[int, tuple[State, State]]
"""By layer, the recurrent states that a connector has put into a step on rank 0."""


class ParallelStep(ForwardStep):
    """Rank 0's step. What it does to its pool, the other ranks do to theirs."""

    _has_run = False
    _flags: torch.Tensor | None = None

    def begin(self) -> None:
        super().begin()
        if (copies := self.metadata.block_copies) is not None:
            cast(ParallelPool, self._pool).group.run(_copy_blocks, copies, own=lambda: None)

    def run(self) -> torch.Tensor:
        """Run the forward pass on all ranks, and return its logits."""
        pool, hooks, self.hooks = cast(ParallelPool, self._pool), self.hooks, None
        # A connector hears only from rank 0, which cannot hold the others back in mid-pass.
        layers = sorted(pool.locations.keys() - pool.kv_sources.keys())
        if hooks is not None:
            for layer in layers:
                hooks.before_layer(layer)
        inputs = self.metadata, self._more_logits, self._states
        own = partial(_forward, pool.group.rank, self)
        results: list[Any] = pool.group.run(_follow, *inputs, own=own)
        logits, self._flags = results[0]
        self._has_run = True
        if hooks is not None:
            for layer in layers:
                hooks.after_layer(layer)
        return cast(torch.Tensor, logits)

    def check_writes(self) -> torch.Tensor | None:
        return self._flags if self._has_run else super().check_writes()

    def finish(self, accepted: Sequence[NativeIntegers] | None = None) -> None:
        if _writes_at_end(self.metadata):
            group = cast(ParallelPool, self._pool).group
            unrun = None if self._has_run else (self.metadata, self._states)
            try:
                group.run(_finish, accepted, unrun, own=lambda: None)
            except Exception as error:  # The ranks' pools may now differ.
                raise group.fail(f"a rank could not store a step: {error!r}") from error
        super().finish(accepted)


class ParallelRunner(ModelRunner):
    step_type = ParallelStep

    def __init__(self, model: ParallelModel, *arguments: Any) -> None:
        super().__init__(model, *arguments)
        self._is_plain_call = False
        self._group = group = model.group
        self._threads: int | None = group.threads_per_rank()
        self.lora = group.rank.lora = ParallelLoRAWorker(model)
        group.run(_new_lora_worker, own=lambda: None)

    def _run_model(self, step: ForwardStep) -> torch.Tensor:
        if self._threads is not None:
            _limit_own_threads(self._threads)
            self._threads = None
        try:
            return cast(ParallelStep, step).run()
        except Exception:
            # Ranks find DoRA's scales together, and only some of them may have finished.
            self._group.run(_forget_scales)
            raise


def _limit_own_threads(count: int) -> None:
    """Leave cores for the other ranks. `torch.set_num_threads` would affect the user's threads."""
    torch.get_num_threads()  # torch sets a thread's count on its first call.
    if set_threads := getattr(ctypes.CDLL(None), "omp_set_num_threads", None):
        set_threads(count)


def _writes_at_end(metadata: AttentionMetadata) -> bool:
    return metadata.tree_masks is not None or metadata.state_slots is not None


def _new_lora_worker(rank: Rank) -> None:
    rank.lora = ShardLoRAWorker(rank)


def _forget_scales(rank: Rank) -> None:
    rank.lora.forget_scales()


def _copy_blocks(rank: Rank, pairs: NDArray[np.int64]) -> None:
    if (mover := rank.pool.blocks.mover) is not None:
        mover.copy_blocks(pairs)
        rank.pool.fence()


def _new_step(rank: Rank, metadata: AttentionMetadata, states: LoadedStates) -> ForwardStep:
    if rank.step is not None:  # Rank 0 has given it up.
        rank.step.close()
    rank.step = step = ForwardStep(metadata, rank.pool)
    for layer, loaded in states.items():
        for own, given in zip(step.state(layer), loaded, strict=True):
            for part, value in zip(own, given, strict=True):
                part.copy_(value)
    return step


@torch.inference_mode()
def _follow(
    rank: Rank,
    metadata: AttentionMetadata,
    more_logits: NDArray[np.int64] | None,
    states: LoadedStates,
) -> None:
    step = _new_step(rank, metadata, states)
    if more_logits is not None:
        step.request_logits(more_logits)
    if metadata.token_sources is not None:
        step.tokens = torch.empty(len(metadata.tokens), dtype=torch.int64, device=rank.device)
    try:
        _forward(rank, step)
    finally:
        rank.pool.fence()


def _forward(rank: Rank, step: ForwardStep) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the logits, and flags as `check_writes` gives them, but for the heads of all ranks."""
    metadata = step.metadata
    if metadata.token_sources is not None:  # With overlap, only rank 0's device has these yet.
        rank.collectives.broadcast(step.tokens)
    stacks = rank.lora.arrange(step) if step.adapters else None
    with adapting(step, stacks.modules if stacks else {}, stacks.overrides if stacks else {}):
        logits = rank.model(step)
    size = len(metadata.tokens) + len(metadata.seq_lens)
    counts = torch.zeros(size, dtype=torch.int32, device=rank.device)
    if (flags := ForwardStep.check_writes(step)) is not None:
        counts[: len(flags)] = flags
    return logits, rank.collectives.all_reduce(counts) != 0


@torch.inference_mode()
def _finish(
    rank: Rank,
    accepted: Sequence[NativeIntegers] | None,
    unrun: tuple[AttentionMetadata, LoadedStates] | None,
) -> None:
    """`unrun` describes a step without a forward pass, which only stores loaded states."""
    step = rank.step if unrun is None else _new_step(rank, *unrun)
    assert step is not None
    step.finish(accepted)
    rank.step = None
