"""A prompt's blocks from a prefill process to a decode process, against one plain NIXL write.

The models compute nothing. kvgrove's time is all of the decoder's `generate`: the handshake, the
transfer and one step. The plain write copies the same number of bytes as one piece.
"""

import argparse
import asyncio
import multiprocessing
import time
from contextlib import ExitStack
from multiprocessing.connection import Connection

import numpy as np
import torch

import kvgrove as kg
from benches.table import Row, show
from kvgrove.connector.nixl.agent import import_nixl, ucx_options

SHAPES = {
    "Llama 3 8B": [kg.Attention(num_kv_heads=8, head_dim=128)] * 32,
    "SmolLM2-135M": [kg.Attention(num_kv_heads=3, head_dim=64)] * 30,
}
TRANSPORTS = {
    "a plain NIXL write": ucx_options(is_local=True, is_gpu=False),
    "one through shared memory": "NET_DEVICES=lo",
}
BLOCK = kg.CacheConfig().tokens_per_block
ONE_TOKEN = kg.Sampling(max_tokens=1, temperature=0)


class Ones:
    """A model that only fills its cache."""

    dtype, vocab_size, model_id = torch.bfloat16, 2, "ones"

    def __init__(self, shape: str) -> None:
        self.layers = SHAPES[shape]

    def __call__(self, step: kg.Step) -> torch.Tensor:
        heads, dim = self.layers[0].num_kv_heads, self.layers[0].head_dim
        ones = torch.ones(len(step.tokens), heads, dim, dtype=self.dtype)
        for layer in range(len(self.layers)):
            step.write(layer, ones, ones)
        return torch.zeros(len(step.logit_indices()), self.vocab_size)


class PlainAgent:
    def __init__(self, name: str, options: str, size_bytes: int) -> None:
        self.nixl = nixl = import_nixl()
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, 1_000_000
        self.agent, self.buffer = nixl.nixlAgent(name, config), np.ones(size_bytes, np.uint8)
        backend = self.agent.createBackend("UCX", {"engine_config": options})
        self.span = self.buffer.ctypes.data, size_bytes, 0
        self.agent.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, [(*self.span, "")]), [backend])

    def time_write(self, peer: str, span: tuple[int, int, int]) -> float:
        nixl, agent = self.nixl, self.agent
        own, theirs = (nixl.nixlXferDList(nixl.DRAM_SEG, [each]) for each in (self.span, span))
        start_s = time.perf_counter()
        handle = agent.createXferReq(nixl.NIXL_WRITE, own, theirs, peer, "", [])
        status = agent.postXferReq(handle, "")
        while status != nixl.NIXL_SUCCESS:
            time.sleep(0.0002)  # Spinning would take a core from the progress threads.
            status = agent.getXferStatus(handle)
        seconds = time.perf_counter() - start_s
        agent.releaseXferReq(handle)
        return seconds


def new_engine(shape: str, tokens: int, connector: kg.NixlConnector) -> kg.Engine:
    cache = kg.CacheConfig(max_tokens=2 * tokens + 4 * BLOCK, reuse=False)
    return kg.Engine(Ones(shape), cache=cache, connector=connector)


async def prefill(pipe: Connection, tokens: int) -> None:
    """For each round, compute the prompt, and time the plain writes once the decoder has it."""
    for shape in SHAPES:
        async with new_engine(shape, tokens, kg.NixlConnector("prefill", port=0)) as engine:
            writers = []
            for options, (metadata, span) in zip(TRANSPORTS.values(), pipe.recv(), strict=True):
                writer = PlainAgent("writer", options, span[1])
                writers.append((writer, writer.agent.loadRemoteMD(metadata).decode(), span))
            pipe.send(engine.connector.address)
            while pipe.recv():
                asked = {"do_remote_decode": True}
                result = await engine.generate(
                    [0] * (tokens + 1), ONE_TOKEN, kv_transfer_params=asked
                )
                pipe.send(result.kv_transfer_params)
                await asyncio.to_thread(pipe.recv)
                pipe.send([writer.time_write(*target) for writer, *target in writers])


def run_prefiller(pipe: Connection, tokens: int) -> None:
    asyncio.run(prefill(pipe, tokens))


def scatter(cache: kg.KVCacheManager, model: Ones, stack: ExitStack) -> None:
    """Hold every second block until `stack` closes, so that no two free ones are neighbours."""
    sequences = [stack.enter_context(cache.open([0])) for _ in range(cache.stats().total_blocks)]
    with cache.prepare(sequences) as step:
        model(step)
        step.commit()
    for sequence in sequences:
        if sequence.block_ids()[0] % 2:
            sequence.close()


async def time_round(engine: kg.Engine, pipe: Connection, tokens: int) -> list[float]:
    pipe.send(True)
    params, prompt = pipe.recv(), np.zeros(tokens + 1, np.int32)
    start_s = time.perf_counter()
    result = await engine.generate(prompt, ONE_TOKEN, kv_transfer_params=params)
    seconds = time.perf_counter() - start_s
    assert result.cached_tokens == tokens, result.kv_transfer_error
    pipe.send(None)
    return [seconds, *pipe.recv()]


async def decode(pipe: Connection, args: argparse.Namespace) -> list[Row]:
    found, tokens = [], args.tokens // BLOCK * BLOCK
    for shape in SHAPES:
        async with new_engine(shape, tokens, kg.NixlConnector("decode", peers=[])) as engine:
            size_bytes = kg.sequence_bytes(SHAPES[shape], tokens, dtype=Ones.dtype)
            targets = [PlainAgent("target", own, size_bytes) for own in TRANSPORTS.values()]
            pipe.send([(target.agent.getLocalMD(), target.span) for target in targets])
            engine.connector.peers = [pipe.recv()]
            for blocks in "adjacent", "scattered":
                with ExitStack() as stack:
                    if blocks == "scattered":
                        scatter(engine.cache, Ones(shape), stack)
                    # The first round connects, and has the system map the pool's pages.
                    rounds = [
                        await time_round(engine, pipe, tokens) for _ in range(args.rounds + 1)
                    ]
                ours, *others = size_bytes / np.array(rounds[1:]).T / 1e9
                work = f"{tokens:,} tokens of {shape} to {blocks} blocks"
                for against, theirs, target in zip(TRANSPORTS, others, (0.7, None), strict=True):
                    figures = (f"{np.median(own):.2f} GB/s" for own in (ours, theirs))
                    found.append(Row.of_rounds(work, against, ours / theirs, target, *figures))
            pipe.send(False)
    return found


def rows(args: argparse.Namespace) -> list[Row]:
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    tokens = args.tokens // BLOCK * BLOCK
    process = context.Process(target=run_prefiller, args=(theirs, tokens), daemon=True)
    process.start()
    theirs.close()
    try:
        return asyncio.run(decode(pipe, args))
    finally:
        process.kill()
        process.join()


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=7)
    return parser


if __name__ == "__main__":
    show(rows(parser().parse_args()))
