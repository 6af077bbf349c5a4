"""How much of the time a device waits for the engine: `python -m benches.overlap`.

Every request is a stream whose deltas are read, and two stand-in models take 5 ms off the host. One
queues its step and returns, as a GPU's does, so the engine waits for the tokens later. The other
sleeps in its call, so all of the runner's own work between two calls counts as idle too.
"""

import argparse
import asyncio
import time
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch

import kvgrove as kg
from benches.table import Row, show, spread_of
from kvgrove.storage.memory import Arrays, Download

PROMPT_TOKENS = 128
WARM_UP_STEPS = 20
TARGET_IDLE_SHARE = 0.03


class Device:
    """Runs one step at a time, each for `step_s`."""

    def __init__(self, step_s: float) -> None:
        self.step_s = step_s
        self.starts_s: list[float] = []
        self.free_at_s = 0.0

    def queue_step(self) -> None:
        self.starts_s.append(max(time.perf_counter(), self.free_at_s))
        self.free_at_s = self.starts_s[-1] + self.step_s


class StandIn:
    """A model that reads its step, and then has the device run it."""

    layers = (kg.Attention(num_kv_heads=1, head_dim=64),)
    device = "meta"

    def __init__(self, rows: int, device: Device, blocks: bool) -> None:
        self._logits = torch.eye(2)[[1] * rows]
        self._device = device
        self._blocks = blocks

    def __call__(self, step: kg.ForwardStep) -> torch.Tensor:
        step.block_table(0)
        step.slots(0)
        logits = self._logits[: len(step.logit_rows)]
        self._device.queue_step()
        if self._blocks:
            time.sleep(self._device.step_s)
        return logits


def downloads_from(device: Device) -> AbstractContextManager[object]:
    """Have the sampler take a GPU's path, on which results arrive when their step has ended."""

    class LateDownload(Download):
        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            self._arrival_s = device.free_at_s

        def wait(self) -> Arrays:
            time.sleep(max(0, self._arrival_s - time.perf_counter()))
            return super().wait()

    return patch.multiple("kvgrove.sampling.sampler", GPU_TYPES={"cpu"}, Download=LateDownload)


def sleep_s(step_s: float) -> float:
    """Return how long a sleep really takes in a quiet process."""
    start_s = time.perf_counter()
    for _ in range(100):
        time.sleep(step_s)
    return (time.perf_counter() - start_s) / 100


async def period_s(args: argparse.Namespace, blocks: bool, overlap: bool) -> float:
    """Return the mean time from the start of one decode step to the start of the next."""
    device, steps = Device(args.step_ms / 1000), WARM_UP_STEPS + args.steps
    model = StandIn(args.streams, device, blocks)
    scheduler = kg.SchedulerConfig(
        max_batch_size=args.streams, max_step_tokens=args.streams * PROMPT_TOKENS, overlap=overlap
    )
    cache = kg.CacheConfig(max_tokens=2 * args.streams * (PROMPT_TOKENS + steps))
    sampling = kg.Sampling(max_tokens=steps + WARM_UP_STEPS, temperature=0)

    async def read(first_token: int) -> None:
        async with engine.stream([first_token] * PROMPT_TOKENS, sampling) as deltas:
            async for _ in deltas:
                pass

    with nullcontext() if blocks else downloads_from(device):
        async with kg.Engine(model, cache=cache, scheduler=scheduler) as engine:
            await asyncio.gather(*map(read, range(args.streams)))
    return (device.starts_s[steps] - device.starts_s[WARM_UP_STEPS]) / args.steps


def idle_shares(args: argparse.Namespace, blocks: bool, overlap: bool) -> list[float]:
    """Return each round's share."""
    step_s, rounds = args.step_ms / 1000, range(args.rounds)
    busy_s = min(sleep_s(step_s) for _ in rounds) if blocks else step_s
    return [max(0, 1 - busy_s / asyncio.run(period_s(args, blocks, overlap))) for _ in rounds]


def rows(args: argparse.Namespace) -> list[Row]:
    table = []
    for blocks, kind in (False, "queued"), (True, "blocking"):
        work = f"Idle device, {args.streams} streams, {kind} steps of {args.step_ms:g} ms"
        for overlap, target in (True, 1), (False, None):
            idle = min(rounds := idle_shares(args, blocks, overlap))
            spread = spread_of(share / TARGET_IDLE_SHARE for share in rounds)
            ratio, shares = idle / TARGET_IDLE_SHARE, (f"{idle:.1%}", f"{TARGET_IDLE_SHARE:.0%}")
            name = work if overlap else f"{work}, `overlap=False`"
            table.append(
                Row(name, "Its budget", ratio, target, *shares, at_most=True, spread=spread)
            )
    return table


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--step-ms", type=float, default=5)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    return parser


if __name__ == "__main__":
    show(rows(parser().parse_args()))
