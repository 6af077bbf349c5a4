"""Decode attention over long contexts, in Llama 3 8B's shape: `python -m benches.long_attention`.

One run attends in two layers for 32 sequences of 4,064 tokens, which in bfloat16 take 1 GB. The
sides of a comparison take turns, and the figure is the median ratio of those rounds.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch

from benches.attention import TOKENS_PER_BLOCK, on_huge_pages, plain_rows
from benches.table import Row, show
from kvgrove.kernels.backend import FP8, Pages, Rows
from kvgrove.kernels.cpu import CpuKernels

LAYERS, QUERY_HEADS, KV_HEADS, DIM = 2, 32, 8, 128
BATCH, SHARED_TOKENS, LENGTH = 32, 4000, 4064
ROUNDS = 9


def random_pool(num_blocks: int, dtype: torch.dtype) -> list[Pages]:
    data = on_huge_pages((LAYERS, num_blocks, 2 * KV_HEADS * TOKENS_PER_BLOCK * DIM), dtype)
    data.copy_(torch.randn(data.shape[-1]).to(dtype))
    return [Pages(layer, KV_HEADS, TOKENS_PER_BLOCK, DIM, DIM) for layer in data]


def attention(pool: list[Pages], rows: Rows) -> Callable[[int], object]:
    step = CpuKernels(pool, torch.bfloat16).plan(rows)
    q = torch.randn(BATCH, QUERY_HEADS, DIM).bfloat16()
    return lambda layer: step.attend(layer, q, DIM**-0.5, None)


def time_ms(side: Callable[[int], object]) -> float:
    start_s = time.perf_counter()
    for layer in range(LAYERS):
        side(layer)
    return 1e3 * (time.perf_counter() - start_s)


def rows(rounds: int = ROUNDS) -> Iterator[Row]:
    table = 1 + np.arange(BATCH * LENGTH // TOKENS_PER_BLOCK).reshape(BATCH, -1)
    pool, unrelated = random_pool(1 + table.size, torch.bfloat16), plain_rows(table, LENGTH, 1)
    bf16, fp8 = attention(pool, unrelated), attention(random_pool(1 + table.size, FP8), unrelated)
    table[:, : SHARED_TOKENS // TOKENS_PER_BLOCK] = table[0, : SHARED_TOKENS // TOKENS_PER_BLOCK]
    prefixes = np.array([[0, BATCH, SHARED_TOKENS]], np.int32)
    shared = attention(pool, replace(plain_rows(table, LENGTH, 1), shared_prefixes=prefixes))

    def read(layer: int) -> None:
        pool[layer].data[1:].view(torch.float32).sum()

    all_threads = torch.get_num_threads()
    for threads in sorted({1, all_threads}):
        torch.set_num_threads(threads)
        is_one = threads == 1
        for work, ours, against, theirs, target in [
            ("Decode attention, 32 query heads", bf16, "a plain read", read, is_one and 0.9),
            ("The same with FP8", fp8, "bf16", bf16, is_one and 1.6),
            ("The same over 4,000 shared tokens", shared, "32 unrelated requests", bf16, 3),
        ]:
            times = np.array([(time_ms(ours), time_ms(theirs)) for _ in range(rounds)])
            figures = (f"{median:.1f} ms" for median in np.median(times, axis=0))
            title = f"{work}, one thread" if is_one else work
            yield Row.of_rounds(title, against, times[:, 1] / times[:, 0], target or None, *figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    show(rows(parser.parse_args().rounds))
