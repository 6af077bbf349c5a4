"""kvgrove's engine, with its defaults."""

import asyncio
import time
from contextlib import AsyncExitStack

import torch

import kvgrove as kg
from benches.engines.jobs import Job, Timing, serve, settings


async def run(engine: kg.Engine, job: Job) -> Timing:
    decoding = kg.Sampling(max_tokens=job.new_tokens, temperature=0, ignore_eos=True)
    if job.width > 1:
        decoding = kg.BeamSearch(width=job.width, max_tokens=job.new_tokens, ignore_eos=True)
    start_s = time.perf_counter()
    async with AsyncExitStack() as stack:
        async with engine.paused():
            streams = [
                await stack.enter_async_context(engine.stream(prompt, decoding))
                for prompt in job.prompts
            ]
        await asyncio.gather(*map(anext, streams))
        first_s = time.perf_counter() - start_s
        results = await asyncio.gather(*(stream.result() for stream in streams))
    return Timing(
        first_s, time.perf_counter() - start_s, [result.outputs[0].token_ids for result in results]
    )


def main() -> None:
    given = settings()
    torch.set_num_threads(given.threads)
    engine = kg.Engine.from_pretrained(
        given.model,
        device="cpu",
        dtype=given.dtype,
        cache=kg.CacheConfig(max_tokens=16384),
        **({"quantization": "int8"} if given.is_int8 else {}),
    )
    with asyncio.Runner() as runner:
        runner.run(engine.__aenter__())
        serve(lambda job: runner.run(run(engine, job)))
        runner.run(engine.__aexit__())


if __name__ == "__main__":
    main()
