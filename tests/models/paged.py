"""Drive a model through the cache by hand, and get stock transformers' logits to compare with."""

from contextlib import ExitStack

import torch

from kvgrove.cache.manager import KVCacheManager
from kvgrove.config import CacheConfig


def random_tokens(length, *, seed=0):
    return torch.randint(256, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def new_cache(model):
    config = CacheConfig(max_tokens=1024, state_slots=32)
    return KVCacheManager(model.layers, config, device=model.device, dtype=model.dtype)


def paged_greedy(model, prompts, max_tokens, *, cache=None):
    """Generate for all the prompts in one batch."""
    cache = new_cache(model) if cache is None else cache
    chosen = []
    with ExitStack() as stack:
        sequences = [stack.enter_context(cache.open(prompt)) for prompt in prompts]
        for _ in range(max_tokens):
            with cache.prepare(sequences) as step:
                chosen.append(model(step).argmax(-1))
                step.commit(chosen[-1])
    return torch.stack(chosen, dim=1).tolist()


def assert_stock_logits(model, stock, length, *, tolerance=2e-4):
    """Compare every position of two sequences, one far ahead of the other, with a stock pass."""
    rows = [random_tokens(length, seed=seed) for seed in (1, 2)]
    cache = new_cache(model)
    pieces = [], []
    with cache.open([*rows[0], 0]) as ahead, cache.open([*rows[1], 0]) as behind:
        for counts in ([length - 2, 1], [1, 1], [1, length - 2]):
            with cache.prepare([ahead, behind], counts, logits="all") as step:
                for piece, logits in zip(pieces, model(step).split(counts), strict=True):
                    piece.append(logits.float().cpu())
                step.commit()
    with torch.no_grad():
        expected = stock(input_ids=torch.tensor(rows, device=stock.device), use_cache=False).logits
    actual = torch.stack([torch.cat(piece) for piece in pieces])
    torch.testing.assert_close(actual, expected.float().cpu(), atol=tolerance, rtol=tolerance)
