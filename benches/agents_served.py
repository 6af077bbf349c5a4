"""Agents that outgrow the cache, through the server, with and without admission by conversation.

    python -m benches.agents_served [--load POOLS] [--scale N] [--seed N] [--warm-up-s S] ...

The agents are those of the simulation, with all their lengths and the pool divided by `--scale`.
They send token ids and no hints. Each prompt is the last one, its real answer, and new tokens.

In the simulation, the pool takes 105 s to compute and the median pause is 10 s. Here the pauses
keep that proportion to the time that the first server is measured to take. Both servers then get
the same agents with the same pauses. A turn that is open at the end counts with its wait so far.
"""

import argparse
import asyncio
import random
import sys
import time
from dataclasses import replace

import httpx2

from benches.server import MODEL, serving
from benches.table import Row, show
from kvgrove.replay.callers import AGENT, GeneratedCaller
from kvgrove.replay.closed_loop import Figures, Outcome, TurnRecord

POOL_TOKENS, POOL_S = 1 << 21, 105
"""The pool that `AGENT` suits, and the time to compute it."""


def connect(port: int) -> httpx2.AsyncClient:
    # The server would close a connection during a long pause, perhaps just as it is used again.
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    url = f"http://127.0.0.1:{port}"
    return httpx2.AsyncClient(base_url=url, limits=limits, timeout=None, trust_env=False)


async def complete(
    client: httpx2.AsyncClient, prompt: list[int], tokens: int
) -> tuple[list[int], int]:
    """Return the answer, and how many tokens of the prompt were cached."""
    options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    body = {"model": "bench", "prompt": prompt, **options}
    reply = (await client.post("/v1/completions", json=body)).raise_for_status().json()
    answer = reply["choices"][0]["token_ids"]
    assert len(answer) == tokens
    return answer, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


async def time_pool(port: int, agent: GeneratedCaller, pool_tokens: int) -> float:
    """Return the seconds in which the server computes a pool of the agents' first prompts."""
    rng, prompts = random.Random("pool"), []
    while (tokens := sum(map(len, prompts[1:]))) < pool_tokens:
        prompts.append(next(agent.conversation(rng)).prompt.tolist())
    async with connect(port) as client:
        await complete(client, prompts[0], 2)  # The first request pays for what loads late.
        start_s = time.perf_counter()
        await asyncio.gather(*(complete(client, prompt, 1) for prompt in prompts[1:]))
        return (time.perf_counter() - start_s) * pool_tokens / tokens


async def run_agents(
    port: int, agent: GeneratedCaller, count: int, args: argparse.Namespace
) -> Figures:
    turns: list[TurnRecord] = []

    async def converse(client: httpx2.AsyncClient, rng: random.Random) -> None:
        history: list[int] = []
        for scripted in agent.conversation(rng):
            history += scripted.prompt[len(history) :].tolist()
            turns.append(turn := TurnRecord(len(history), time.perf_counter(), end_s))
            answer, turn.cached_tokens = await complete(client, history, len(scripted.answer))
            turn.ended_s = time.perf_counter()
            history += answer
            await asyncio.sleep(scripted.pause_s)

    async def call(client: httpx2.AsyncClient, index: int) -> None:
        rng = random.Random(f"{args.seed} {index}")
        await asyncio.sleep(rng.uniform(0, args.warm_up_s / 2))
        while True:
            await converse(client, rng)

    async with connect(port) as client, asyncio.TaskGroup() as group:
        start_s = time.perf_counter() + args.warm_up_s
        end_s = start_s + args.duration_s
        tasks = [group.create_task(call(client, index)) for index in range(count)]
        await asyncio.sleep(args.warm_up_s + args.duration_s)
        for task in tasks:
            task.cancel()
    counted = [turn for turn in turns if turn.ended_s > start_s]
    return Outcome(counted, args.duration_s).figures()


def rows(args: argparse.Namespace) -> list[Row]:
    agent, pool_tokens = AGENT.scaled(args.scale), POOL_TOKENS // args.scale
    count = round(args.load * pool_tokens / agent.mean_tokens())
    pool_times_s, sides = [], []
    for flag in "--no-admit-conversations", "--admit-conversations":
        flags = flag, "--cache-tokens", str(pool_tokens), "--disable-log-stats"
        with serving(args.model, *flags) as (port, _):
            # The second server is timed too, so that both begin alike and a busy machine shows.
            pool_times_s.append(asyncio.run(time_pool(port, agent, pool_tokens)))
            paced = replace(agent, pause_s=agent.pause_s.times(pool_times_s[0] / POOL_S))
            print(
                f"With {flag}, the pool takes {pool_times_s[-1]:.1f} s to compute. "
                f"{count} agents pause for a median of {paced.pause_s.median:.2f} s.",
                file=sys.stderr,
            )
            sides.append(asyncio.run(run_agents(port, paced, count, args)))
    theirs, ours = sides
    work, against = f"Served agents at {args.load:g} times the pool", "no admission by conversation"
    rates = (f"{side.turns_per_s:.1f} turns/s, {side.hit_rate:.0%} hit" for side in (ours, theirs))
    waits = (f"{side.worst_latency_s:.1f} s" for side in (ours, theirs))
    slowdown = ours.worst_latency_s / theirs.worst_latency_s
    return [
        Row(work, against, ours.turns_per_s / theirs.turns_per_s, 1.5, *rates),
        Row(f"{work}, worst latency", against, slowdown, 2, *waits, at_most=True),
    ]


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--load", type=float, default=2, help="the histories' mean size, in pools")
    parser.add_argument("--scale", type=int, default=128, help="what the lengths are divided by")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--warm-up-s", type=float, default=40, help="agents come in its first half")
    parser.add_argument("--duration-s", type=float, default=120)
    return parser


if __name__ == "__main__":
    show(rows(parser().parse_args()))
