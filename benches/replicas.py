"""What routing to replicas gains and costs.

    python -m benches.replicas [--against CHECKOUT]

Two replicas of a tiny model run on a local Ray cluster, beside one plain server and, if it is
given, the replicas of another checkout. They take turns at the same work. A cost is the median CPU
time of all of a server's processes, less what they take when idle. So its difference from the plain
server's is all that Ray and the routing add.
"""

import argparse
import asyncio
import json
import os
import tempfile
import time
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import psutil

from benches.server import serving
from tests.tiny import VOCAB_SIZE, tiny_model

ROUNDS, PROMPT_TOKENS = 7, 64
CONVERSATIONS, TURNS, CACHE_TOKENS = 12, 5, 3072
WORK = [(1, 16, 10), (100, 16, 1), (1400, 4, 1)]
"""An answer's tokens, the number of clients, and how many requests each makes in a round."""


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


class Server:
    def __init__(self, port: int, pid: int) -> None:
        self.port, root = port, psutil.Process(pid)
        self._processes = [root, *root.children(recursive=True)]
        self._proxies = [each for each in self._processes if "ProxyActor" in each.cmdline()[0]]
        self._rng, self.idle = np.random.default_rng(1), np.zeros(3)

    def clocks_s(self) -> np.ndarray:
        """Return the time, the CPU time of all the processes, and that of the proxy."""
        groups = self._processes, self._proxies
        spent_s = [sum(sum(each.cpu_times()[:2]) for each in group) for group in groups]
        return np.array([time.perf_counter(), *spent_s])

    async def cost_s(self, tokens: int, clients: int, requests: int) -> np.ndarray:
        """Return the same three for each request."""

        async def client() -> None:
            for prompt in self._rng.integers(VOCAB_SIZE, size=(requests, PROMPT_TOKENS)).tolist():
                await complete(self.port, prompt, tokens)

        start_s = self.clocks_s()
        await asyncio.gather(*(client() for _ in range(clients)))
        spent_s = self.clocks_s() - start_s
        spent_s[1:] = (spent_s - spent_s[0] * self.idle)[1:] / clients
        return spent_s / requests


async def compare(servers: dict[str, Server]) -> None:
    for name, server in servers.items():
        print(f"{name}: {await hit_rate(server.port):.1%} of the prompts' tokens hit")
    starts_s = [server.clocks_s() for server in servers.values()]
    await asyncio.sleep(4)
    for server, start_s in zip(servers.values(), starts_s, strict=True):
        server.idle = (spent_s := server.clocks_s() - start_s) / spent_s[0]
    for tokens, *load in WORK:
        rounds = [
            [await server.cost_s(tokens, *load) for server in servers.values()]
            for _ in range(ROUNDS)
        ]
        for name, (length, total, proxy) in zip(servers, 1e3 * np.median(rounds, 0), strict=True):
            print(
                f"{name}, {tokens} tokens in {length:.0f} ms: {total:.1f} ms of CPU time, "
                f"{proxy:.1f} ms of it in the proxy"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="CHECKOUT", help="one whose extension is built")
    usual = ["--cache-tokens", str(CACHE_TOKENS), "--dtype", "float32", "--device", "cpu"]
    kinds = {"one server": ([], {}), "replicas": (["--replicas", "2"], {})}
    if other := parser.parse_args().against:
        kinds[other] = ["--replicas", "2"], {"PYTHONPATH": f"{other}/python"}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        tiny_model("llama").save_pretrained(folder)
        servers = {}
        for name, (flags, variables) in kinds.items():
            with patch.dict(os.environ, variables):
                servers[name] = Server(*stack.enter_context(serving(folder, *usual, *flags)))
        asyncio.run(compare(servers))


if __name__ == "__main__":
    main()
