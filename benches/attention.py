"""The CPU attention kernels against torch, and against the speed of memory.

    python -m benches.attention [--rounds N] [--dtype NAME]

One run attends in all 30 layers of SmolLM2's shape. The sides of a comparison take turns, each
keeps its best time, and all must give the same answer. Pools lie on huge pages, as the cache's do.
"""

import argparse
import itertools
import mmap
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import scaled_dot_product_attention

from benches.table import Row, show, spread_of
from kvgrove.kernels.backend import Indirection, Pages, Rows
from kvgrove.kernels.cpu import CpuKernels

LAYERS, QUERY_HEADS, KV_HEADS, DIM, TOKENS_PER_BLOCK = 30, 9, 3, 64, 16
SCALE = DIM**-0.5
HUGE_PAGE_BYTES = 2 << 20
ROUNDS = 9

# Attends in one layer. A side that only reads the pages returns None.
Side = Callable[[int], torch.Tensor | None]
# What is measured, our side, and for each rival its target and the ways in which it can be written.
Case = tuple[str, Side, dict[str, tuple[float | None, list[Side]]]]


def on_huge_pages(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    size = int(np.prod(shape)) * dtype.itemsize
    memory = mmap.mmap(-1, size + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    raw = torch.frombuffer(memory, dtype=torch.uint8)
    return raw[-raw.data_ptr() % HUGE_PAGE_BYTES :][:size].view(dtype).view(shape)


def random_pool(num_blocks: int, dtype: torch.dtype) -> list[Pages]:
    data = on_huge_pages((LAYERS, num_blocks, 2 * KV_HEADS * TOKENS_PER_BLOCK * DIM), dtype)
    data.copy_(torch.randn(data.shape[1:]))
    return [Pages(layer, KV_HEADS, TOKENS_PER_BLOCK, DIM, DIM) for layer in data]


def plain_rows(block_table: NDArray[np.integer], length: int, queries: int) -> Rows:
    count, positions = len(block_table), np.arange(length - queries, length)
    blocks, offsets = np.divmod(positions, TOKENS_PER_BLOCK)
    return Rows(
        query_starts=np.arange(count + 1, dtype=np.int32) * queries,
        seq_lens=np.full(count, length, np.int32),
        block_table=block_table.astype(np.int32),
        slots=(block_table[:, blocks] * TOKENS_PER_BLOCK + offsets).ravel().astype(np.int64),
        shared_prefixes=np.empty((0, 3), np.int32),
        indirection=None,
    )


def ours(pool: list[Pages], rows: Rows, q: torch.Tensor) -> Side:
    step = CpuKernels(pool).plan(rows)
    return lambda layer: step.attend(layer, q, SCALE, None)


def gather(pool: list[Pages], block_table: NDArray[np.integer]) -> Callable[[int], torch.Tensor]:
    """Copy a layer's K and V to `[2, rows, heads, positions, dim]`, in one call and one buffer."""
    heads = torch.arange(2 * KV_HEADS).view(2, 1, KV_HEADS, 1)
    index = (torch.from_numpy(block_table)[:, None] * 2 * KV_HEADS + heads).flatten()
    buffer = on_huge_pages((len(index), TOKENS_PER_BLOCK * DIM), pool[0].data.dtype)

    def gathered(layer: int) -> torch.Tensor:
        torch.index_select(pool[layer].data.view(-1, buffer.shape[1]), 0, index, out=buffer)
        return buffer.view(2, len(block_table), KV_HEADS, -1, DIM)

    return gathered


def decode(dtype: torch.dtype, order: str, batch: int = 16, length: int = 1024) -> Case:
    blocks = np.arange(1, 1 + batch * length // TOKENS_PER_BLOCK)
    if order == "shuffled":
        blocks = np.random.default_rng(0).permutation(blocks)
    block_table = blocks.reshape(batch, -1)
    pool, q = random_pool(1 + len(blocks), dtype), torch.randn(batch, QUERY_HEADS, DIM).to(dtype)
    folded, gathered = q.view(batch, KV_HEADS, -1, DIM), gather(pool, block_table)

    def fused(layer: int) -> torch.Tensor:
        return scaled_dot_product_attention(folded, *gathered(layer), scale=SCALE).reshape(q.shape)

    def unfused(layer: int) -> torch.Tensor:
        k, v = gathered(layer)
        return ((folded * SCALE @ k.mT).softmax(-1) @ v).view(q.shape)

    bags = torch.from_numpy(block_table)

    def read_by_block(layer: int) -> None:
        torch.nn.functional.embedding_bag(bags, pool[layer].data.view(torch.float32), mode="sum")

    def read_in_one_sweep(layer: int) -> None:
        pool[layer].data[1:].view(torch.float32).sum()

    reads = [read_by_block] if order == "shuffled" else [read_by_block, read_in_one_sweep]
    return (
        f"Decode attention, {order} blocks",
        ours(pool, plain_rows(block_table, length, 1), q),
        {
            "gathering for torch": (5, [fused, unfused]),
            "a plain read": (0.85 if order == "shuffled" else 0.7, reads),
        },
    )


def beams(dtype: torch.dtype, width: int = 64, prompt: int = 1000, own: int = 32) -> Case:
    length, shared = prompt + own, prompt // TOKENS_PER_BLOCK
    common, private = shared * TOKENS_PER_BLOCK, -(-length // TOKENS_PER_BLOCK) - shared
    block_table = np.hstack(
        [
            np.tile(1 + np.arange(shared), (width, 1)),
            1 + shared + np.arange(width * private).reshape(width, private),
        ]
    )
    random, beam = np.random.default_rng(0), np.arange(width)[:, None]
    lineages = beam.repeat(prompt - common, axis=1)
    for _ in range(own):
        lineages = np.hstack([lineages[random.integers(width, size=width)], beam])
    indirection = Indirection(lineages.astype(np.int32), np.full(width, common, np.int32))
    per_beam = replace(plain_rows(block_table, length, 1), indirection=indirection)
    hinted = replace(per_beam, shared_prefixes=np.array([[0, width, common]], np.int32))
    pool = random_pool(1 + int(block_table.max()), dtype)
    q = torch.randn(width, QUERY_HEADS, DIM).to(dtype)
    return (
        f"Attention of {width} beams over {prompt:,} shared tokens",
        ours(pool, hinted, q),
        {"a read for each beam": (None, [ours(pool, per_beam, q)])},
    )


def prefill(dtype: torch.dtype, cached: int, new: int) -> Case:
    length = cached + new
    block_table = 1 + np.random.default_rng(0).permutation(length // TOKENS_PER_BLOCK)[None]
    pool = random_pool(1 + block_table.size, dtype)
    contiguous = on_huge_pages((LAYERS, 2, 1, KV_HEADS, length, DIM), dtype)
    gathered = gather(pool, block_table)
    for layer in range(LAYERS):
        contiguous[layer] = gathered(layer)
    q = torch.randn(1, QUERY_HEADS, new, DIM).to(dtype)
    mask = torch.full((new, length), -torch.inf, dtype=dtype).triu(cached + 1)
    folded_mask = mask.repeat(QUERY_HEADS // KV_HEADS, 1)

    def grouped(layer: int) -> torch.Tensor:
        masking = {"attn_mask": mask} if cached else {"is_causal": True}
        out = scaled_dot_product_attention(q, *contiguous[layer], enable_gqa=True, **masking)
        return out[0].transpose(0, 1)

    def folded(layer: int) -> torch.Tensor:
        rows = q.view(1, KV_HEADS, -1, DIM)
        out = scaled_dot_product_attention(rows, *contiguous[layer], attn_mask=folded_mask)
        return out.reshape(q.shape[1:]).transpose(0, 1)

    return (
        f"Prefill attention, {new} tokens after {cached:,}",
        ours(pool, plain_rows(block_table, length, new), q[0].transpose(0, 1)),
        {"torch's fused attention": (1, [grouped, folded])},
    )


def cases(dtype: torch.dtype, threads: int) -> Iterator[tuple[int, Case]]:
    """Each with its number of threads."""
    for order in "shuffled", "ascending":
        yield from itertools.product(sorted({1, threads}), [decode(dtype, order)])
    yield threads, beams(dtype)
    for cached, new in (1024, 32), (1024, 256), (0, 512):
        yield threads, prefill(dtype, cached, new)


def times_ms(sides: list[Side], rounds: int) -> dict[Side, list[float]]:
    expected = sides[0](0)
    for side in sides[1:]:
        if (out := side(0)) is not None:
            tolerance = 1e-4 if out.dtype == torch.float32 else 3e-2
            torch.testing.assert_close(out, expected, atol=tolerance, rtol=0)
    times: dict[Side, list[float]] = {side: [] for side in sides}
    for side in sides * rounds:
        start = time.perf_counter()
        for layer in range(LAYERS):
            side(layer)
        times[side].append(1e3 * (time.perf_counter() - start))
    return times


def rows(dtype: torch.dtype = torch.bfloat16, rounds: int = ROUNDS) -> Iterator[Row]:
    all_threads = torch.get_num_threads()
    for threads, (work, side, rivals) in cases(dtype, all_threads):
        torch.set_num_threads(threads)
        times = times_ms([side, *(way for _, ways in rivals.values() for way in ways)], rounds)
        title = work if threads == all_threads else f"{work}, one thread"
        for rival, (target, ways) in rivals.items():
            ours, theirs = times[side], min((times[way] for way in ways), key=min)
            our_ms, their_ms = min(ours), min(theirs)
            spread = spread_of(b / a for a, b in zip(ours, theirs, strict=False))
            figures = f"{our_ms:.1f} ms", f"{their_ms:.1f} ms"
            yield Row(title, rival, their_ms / our_ms, target, *figures, spread=spread)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="turns that each side gets")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    args = parser.parse_args()
    show(rows(getattr(torch, args.dtype), args.rounds))


if __name__ == "__main__":
    main()
