"""kvgrove's cache and engine, on `device="meta"`, as a contender."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import torch

import kvgrove as kg
from benches.peers import workload
from benches.peers.traffic import MAX_SEQ_TOKENS, Tokens
from benches.peers.workload import BLOCK_TOKENS, DECODE_TOKEN, Admission, Contender, Steps

LAYERS = [kg.Attention(num_kv_heads=1, head_dim=64)]


def config(pool_tokens: int, eviction: str = "lru") -> kg.CacheConfig:
    return kg.CacheConfig(max_tokens=pool_tokens, tokens_per_block=BLOCK_TOKENS, eviction=eviction)


def new_admit(pool_tokens: int, eviction: str = "lru") -> Callable[[Tokens | list[int]], int]:
    cache = kg.KVCacheManager(LAYERS, config(pool_tokens, eviction), device="meta")

    def admit(prompt: Tokens | list[int]) -> int:
        with cache.open(prompt) as seq, cache.prepare([seq]) as step:
            step.commit()
            return seq.cached_tokens

    return admit


def new_cache_steps(prompts: list[Tokens], pool_tokens: int) -> Steps:
    cache = kg.KVCacheManager(LAYERS, config(pool_tokens), device="meta")
    seqs, tokens = [cache.open(prompt) for prompt in prompts], np.full(len(prompts), DECODE_TOKEN)

    def step() -> None:
        with cache.prepare(seqs) as step:
            step.block_table(0)
            step.slots(0)
            step.commit(tokens)

    step()  # The prefill.
    return workload.repeated(step)


class StandIn:
    """A model that reads its step and computes nothing. It stops the event loop when told to."""

    layers = LAYERS

    def __init__(self, rows: int, loop: asyncio.AbstractEventLoop) -> None:
        self._logits = torch.eye(DECODE_TOKEN + 1)[[DECODE_TOKEN] * rows]
        self._loop = loop
        self._steps_left = 0

    def __call__(self, step: kg.ForwardStep) -> torch.Tensor:
        step.block_table(0)
        step.slots(0)
        self._steps_left -= 1
        if not self._steps_left:
            self._loop.call_soon_threadsafe(self._loop.stop)
        return self._logits  # The engine refuses them if a request has been left out.

    def take_steps(self, steps: int) -> None:
        self._steps_left = steps
        self._loop.run_forever()
        if self._steps_left > 0:
            raise RuntimeError("the engine has ended early")


@contextmanager
def new_engine_steps(
    prompts: list[Tokens], pool_tokens: int, *, streams: bool, hands_over: bool
) -> Iterator[Callable[[int], None]]:
    """Unless it `hands_over`, the engine calls the model on its own thread, as vLLM's side does."""
    loop = asyncio.new_event_loop()
    model = StandIn(len(prompts), loop)
    limits = kg.SchedulerConfig(max_batch_size=len(prompts), max_step_tokens=sum(map(len, prompts)))
    engine = kg.Engine(model, device="meta", cache=config(pool_tokens), scheduler=limits)
    sampling = kg.Sampling(max_tokens=MAX_SEQ_TOKENS, temperature=0, ignore_eos=True)

    def call(function: Callable[..., object], *arguments: object) -> "asyncio.Future[object]":
        future = loop.create_future()
        loop.call_soon(future.set_result, function(*arguments))
        return future

    async def ask(prompt: Tokens) -> None:
        if streams:
            async with engine.stream(prompt, sampling) as deltas:
                await deltas.result()
        else:
            await engine.generate(prompt, sampling)

    async def serve() -> None:
        async with engine, asyncio.TaskGroup() as callers, engine.paused():
            for prompt in prompts:
                callers.create_task(ask(prompt))
            while engine.stats().waiting < len(prompts):  # noqa: ASYNC110 (There is no event.)
                await asyncio.sleep(0)

    if not hands_over:
        engine._core.executor.submit = call
    task = loop.create_task(serve())
    task.add_done_callback(lambda _: loop.stop())
    try:
        model.take_steps(1)  # The prefill.
        yield model.take_steps
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(task)
        loop.close()


def main() -> None:
    torch.set_num_threads(1)
    admissions = {
        "array": Admission(np.copy, new_admit),
        "list": Admission(np.ndarray.tolist, new_admit),
        "adaptive": Admission(np.copy, partial(new_admit, eviction="adaptive")),
    }
    steps = {
        "cache": new_cache_steps,
        "scheduler": partial(new_engine_steps, streams=False, hands_over=False),
        "streams": partial(new_engine_steps, streams=True, hands_over=False),
        "engine": partial(new_engine_steps, streams=False, hands_over=True),
    }
    workload.serve(Contender(kg.__version__, admissions, steps))


if __name__ == "__main__":
    main()
