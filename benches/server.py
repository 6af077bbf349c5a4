"""The server against the bare engine, with streams that all run at once.

    python -m benches.server [--streams N] [--tokens N] [--rounds N]

`kvgrove serve` has a process of its own on loopback. Its client reads and parses every event, on
the same cores. Both sides stream text, from short prompts that are not cached, and the time is
that of the whole batch. The figure is the median ratio of runs side by side.
"""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

import kvgrove as kg
from benches.table import Row, show

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, CACHE_TOKENS = 16, 16384


async def from_engine(engine: kg.Engine, prompt: list[int], tokens: int) -> int:
    sampling = kg.Sampling(max_tokens=tokens, temperature=0, ignore_eos=True)
    async with engine.stream(prompt, sampling) as deltas:
        return len([delta.text async for delta in deltas])


async def from_server(port: int, prompt: list[int], tokens: int) -> int:
    options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    body = json.dumps({"model": "bench", "prompt": prompt, **options})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        "POST /v1/completions HTTP/1.1\r\nHost: bench\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    events = [json.loads(line[6:]) async for line in reader if line.startswith(b"data: {")]
    writer.close()
    return len([event["choices"][0]["text"] for event in events])


async def rate(ask: Callable[[list[int], int], Awaitable[int]], args: argparse.Namespace) -> float:
    prompts = np.random.default_rng().integers(1000, 30000, (args.streams, PROMPT_TOKENS)).tolist()
    start_s = time.perf_counter()
    counts = await asyncio.gather(*(ask(prompt, args.tokens) for prompt in prompts))
    assert counts == [args.tokens] * args.streams
    return sum(counts) / (time.perf_counter() - start_s)


async def compare(args: argparse.Namespace, port: int) -> Row:
    cache = kg.CacheConfig(max_tokens=CACHE_TOKENS)
    async with kg.Engine.from_pretrained(args.model, cache=cache) as engine:
        served, bare = partial(from_server, port), partial(from_engine, engine)
        rates: dict[object, list[float]] = {served: [], bare: []}
        for ask in [served, bare, bare, served] * args.rounds:
            rates[ask].append(await rate(ask, args))
    work, ratios = f"The server, {args.streams} streams", np.divide(*rates.values())
    figures = (f"{np.median(samples):.0f} tokens/s" for samples in rates.values())
    return Row.of_rounds(work, "the bare engine", ratios, 0.9, *figures)


@contextmanager
def serving(model: str, *flags: str) -> Iterator[tuple[int, int]]:
    """Run `kvgrove serve`, and give its port and its process id."""
    usual = f"--port 0 --served-model-name bench --cache-tokens {CACHE_TOKENS}".split()
    command = [sys.executable, "-m", "kvgrove", "serve", model, *usual, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            while not (
                ready := re.fullmatch(r"Serving .*:(\d+)/v1\n", line := next(server.stderr))
            ):
                print(line, end="", file=sys.stderr)
            yield int(ready[1]), server.pid
        finally:
            server.terminate()
            server.communicate()


def rows(args: argparse.Namespace) -> list[Row]:
    with serving(args.model) as (port, _):
        return [asyncio.run(compare(args, port))]


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    return parser


if __name__ == "__main__":
    show(rows(parser().parse_args()))
