"""What routing to replicas gains and costs: `python -m benches.replicas [--single]`.

Two replicas of a tiny model run on a local Ray cluster, or with `--single` one plain server. A cost
is the CPU time of all the server's processes, less what they take when idle. So the difference
between the two runs is all that Ray and the routing add.
"""

import argparse
import asyncio
import json
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable

import numpy as np
import psutil

from benches.server import serving
from tests.tiny import VOCAB_SIZE, tiny_model

CLIENTS, ROUNDS, PROMPT_TOKENS, STREAM_TOKENS = 16, 20, 64, 200
CONVERSATIONS, TURNS, CACHE_TOKENS = 12, 5, 3072
PROCESSES = {"ProxyActor": "proxy", ":Engine": "replicas"}


async def complete(port: int, prompt: list[int], tokens: int) -> int:
    """Stream an answer, and return its prefix hit."""
    options = {"max_tokens": tokens, "ignore_eos": True, "stream_options": {"include_usage": True}}
    body = json.dumps({"model": "bench", "prompt": prompt, "stream": True, **options})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        "POST /v1/completions HTTP/1.1\r\nHost: bench\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    events = [line async for line in reader if line.startswith(b"data: {")]
    writer.close()
    usage = json.loads(events[-1][6:])["usage"]
    assert usage["completion_tokens"] == tokens
    return usage["prompt_tokens_details"]["cached_tokens"]


async def hit_rate(port: int) -> float:
    """Together the conversations outgrow one replica's cache, and fit two."""
    texts = np.random.default_rng(0).integers(VOCAB_SIZE, size=(CONVERSATIONS, 400)).tolist()
    turns = [text[: 300 + 25 * turn] for turn in range(TURNS) for text in texts]
    return sum([await complete(port, prompt, 1) for prompt in turns]) / sum(map(len, turns))


async def costs(port: int, pid: int) -> None:
    server, rng = psutil.Process(pid), np.random.default_rng(1)
    kinds = {
        process: next((kind for name, kind in PROCESSES.items() if name in title), "others")
        for process in [server, *server.children(recursive=True)]
        for title in process.cmdline()[:1]
    }

    async def spent_s(work: Callable[[], Awaitable[object]]) -> tuple[Counter[str], float]:
        before, start_s = [sum(each.cpu_times()[:2]) for each in kinds], time.perf_counter()
        await work()
        spent: Counter[str] = Counter()
        for (process, kind), old_s in zip(kinds.items(), before, strict=True):
            spent[kind] += sum(process.cpu_times()[:2]) - old_s
        return spent, time.perf_counter() - start_s

    async def client(tokens: int, rounds: int) -> None:
        for prompt in rng.integers(VOCAB_SIZE, size=(rounds, PROMPT_TOKENS)).tolist():
            await complete(port, prompt, tokens)

    async def report(title: str, tokens: int, rounds: int) -> None:
        busy, busy_s = await spent_s(
            lambda: asyncio.gather(*(client(tokens, rounds) for _ in range(CLIENTS)))
        )
        each = {kind: busy[kind] - idle[kind] * busy_s / idle_s for kind in busy}
        each = {"all": sum(each.values()), **each}
        parts = (f"{kind} {1e3 * s / CLIENTS / rounds:.1f} ms" for kind, s in each.items())
        print(f"{title}, {busy_s / rounds:.2f} s long: {', '.join(parts)}")

    idle, idle_s = await spent_s(lambda: asyncio.sleep(3))
    print("idle:", ", ".join(f"{kind} {s / idle_s:.1%}" for kind, s in idle.items()))
    await report("a request for one token", 1, ROUNDS)
    await report(f"a stream of {STREAM_TOKENS} tokens", STREAM_TOKENS, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--single", action="store_true")
    flags = [] if parser.parse_args().single else ["--replicas", "2"]
    flags += ["--cache-tokens", str(CACHE_TOKENS), "--dtype", "float32", "--device", "cpu"]
    with tempfile.TemporaryDirectory() as folder:
        tiny_model("llama").save_pretrained(folder)
        with serving(folder, *flags) as (port, pid):
            print(f"hit rate: {asyncio.run(hit_rate(port)):.1%}")
            asyncio.run(costs(port, pid))


if __name__ == "__main__":
    main()
