"""Sizes a GPU's pool by a trial, in which an engine with a small pool runs its largest step.

torch's allocator keeps all that a step has used. So the memory that is still free after the trial,
together with the trial's own pool, is what no step, graph or library needs.
"""

import asyncio
import gc
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

import torch

from kvgrove.config import AdapterConfig, CacheConfig, SchedulerConfig
from kvgrove.errors import DeviceError, ModelError
from kvgrove.layers import checked_layers
from kvgrove.models.hf import TransformersModel
from kvgrove.models.protocol import Model
from kvgrove.params import Sampling
from kvgrove.sizing import Costs, element_bytes
from kvgrove.storage.host import MAX_STAGING_BYTES
from kvgrove.storage.memory import free_bytes, usable_bytes

if TYPE_CHECKING:
    from kvgrove.engine.engine import Engine

NewEngine: TypeAlias = Callable[..., "Engine"]
"""Takes keywords of `Engine`, and makes one with the model and the graphs of the real one."""

_log = logging.getLogger("kvgrove")

# The margin is for fragmentation, kernels that load later, and the tables of long contexts.
_MIN_MARGIN_BYTES = 256 << 20
_MARGIN_SHARE = 0.02

_ADAPTERS_SHARE = 0.05

_THREAD_NAME = "kvgrove trial"

_WORST_CASE_SAMPLING = Sampling(
    max_tokens=1,
    top_p=0.999,
    min_p=1e-9,
    repetition_penalty=1.1,
    frequency_penalty=0.1,
    logprobs=20,
    prompt_logprobs=20,
    seed=0,
)


def needs_trial(config: CacheConfig, device: torch.device) -> bool:
    """Say whether the pool is a GPU's, and the user has given it no size."""
    sizes = config.max_tokens, config.max_bytes, config.memory_fraction
    return device.type == "cuda" and sizes == (None, None, None)


def divide_memory(
    new_engine: NewEngine,
    model: Model,
    device: torch.device,
    dtype: torch.dtype,
    *,
    cache: CacheConfig,
    scheduler: SchedulerConfig,
    adapters: AdapterConfig,
    has_stores: bool,
) -> tuple[CacheConfig, AdapterConfig]:
    """Return the configs, with the memory that steps leave divided among the pool and adapters."""
    layers = checked_layers(model.layers)
    costs = Costs.of(layers, element_bytes(dtype, cache.kv_dtype), cache.tokens_per_block)
    max_context = scheduler.max_model_len or getattr(model, "max_context", None)
    lengths = _prompt_lengths(scheduler, cache.state_slots, max_context)
    blocks = sum(costs.blocks_in(length + 1) for length in lengths) * len(costs.groups)
    trial_bytes = blocks * costs.block_bytes
    if costs.state_bytes:  # A row takes two slots, and blocks and slots each get half of a pool.
        trial_bytes = 2 * max(trial_bytes, 2 * len(lengths) * costs.state_bytes)
    all_free = free_bytes(device)
    free = usable_bytes(device, all_free, cache.memory_utilization)
    if (trial_bytes := min(trial_bytes, free // 2)) < costs.peak_bytes(1):
        raise _no_room(scheduler, device, free)
    sized = replace(cache, memory_utilization=None)
    trial_cache = replace(sized, max_bytes=trial_bytes, state_slots=None, host_bytes=0, reuse=False)
    # Beams and samples can fill a step with rows that have logits. Scored prompts stand for them.
    trial_scheduler = replace(
        scheduler, max_waiting=len(lengths), max_scored_tokens=scheduler.max_step_tokens
    )

    def run_trial() -> int:
        engine = new_engine(
            device=device, dtype=dtype, cache=trial_cache, scheduler=trial_scheduler
        )
        return asyncio.run(_spare_bytes(engine, model, lengths))

    def is_not_of_trial(record: logging.LogRecord) -> bool:
        """Hide the log of the trial's engine, whose limits are not the real ones."""
        return not (record.threadName or "").startswith(_THREAD_NAME)

    _log.addFilter(is_not_of_trial)
    try:
        with ThreadPoolExecutor(1, _THREAD_NAME) as thread:  # The caller's may run a loop.
            spare = thread.submit(run_trial).result()
    except ModelError as error:
        if isinstance(error.__cause__, torch.OutOfMemoryError):
            raise _no_room(scheduler, device, free) from error.__cause__
        # A model of the user's may need its resource managers, or real prompts.
        _log.warning("the pool is sized without a trial step, which failed: %s", str(error))
        return cache, adapters
    finally:
        _log.removeFilter(is_not_of_trial)
        gc.collect()

    spare = min(spare, free_bytes(device)) - (all_free - free)
    spare -= max(_MIN_MARGIN_BYTES, int(_MARGIN_SHARE * free))
    if cache.host_bytes or has_stores:
        spare -= MAX_STAGING_BYTES * (bool(costs.block_bytes) + bool(costs.state_bytes))
    if isinstance(model, TransformersModel):  # No other model takes adapters.
        if adapters.device_bytes is None:
            share = max(1, int(_ADAPTERS_SHARE * spare))
            adapters = replace(adapters, device_bytes=min(int(adapters.host_bytes), share))
        spare -= int(adapters.device_bytes or 0)
    if spare < costs.peak_bytes(1):
        raise _no_room(scheduler, device, free)
    _log.info("the pool takes %s of %s free bytes on %s", f"{spare:,}", f"{free:,}", device)
    return replace(sized, max_bytes=spare), adapters


def _prompt_lengths(
    scheduler: SchedulerConfig, state_slots: int | None, max_context: int | None
) -> list[int]:
    """Return the most prompts that one step holds. The first are as long as they can be."""
    tokens = scheduler.max_step_tokens
    count = min(scheduler.max_batch_size, tokens, state_slots // 2 if state_slots else tokens)
    longest = max(1, max_context - 1) if max_context else tokens
    lengths = []
    for later in reversed(range(count)):
        lengths.append(min(longest, tokens - later))
        tokens -= lengths[-1]
    return lengths


async def _spare_bytes(engine: "Engine", model: Model, lengths: list[int]) -> int:
    """Run the prompts in one step. Return the pool's size, and all that is then still free."""
    async with engine:
        longest = max(1, (engine.max_request_tokens or max(lengths) + 1) - 1)
        prompts = [[0] * min(length, longest) for length in lengths]
        async with engine.paused():
            calls = [
                asyncio.create_task(engine.generate(ids, _WORST_CASE_SAMPLING)) for ids in prompts
            ]
            while engine.stats().waiting + sum(call.done() for call in calls) < len(calls):  # noqa: ASYNC110
                await asyncio.sleep(0.001)
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        if isinstance(model, TransformersModel) and model.images:
            model.images.run_trial(model)
        pool = engine.cache.pool
        pool_bytes = pool.capacity.blocks * pool.block_bytes
        pool_bytes += pool.capacity.state_slots * pool.slot_bytes
        return pool_bytes + torch.cuda.mem_get_info(pool.device)[0]


def _no_room(scheduler: SchedulerConfig, device: torch.device, free: int) -> DeviceError:
    return DeviceError(
        f"the {free:,} usable bytes of {device} do not hold a pool beside the largest step: lower "
        f"max_step_tokens={scheduler.max_step_tokens}, max_batch_size={scheduler.max_batch_size} "
        "or the adapters' device_bytes, or give the cache a size"
    )
