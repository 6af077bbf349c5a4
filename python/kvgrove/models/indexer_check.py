"""Compare an indexer on the paged cache with the same indexer on transformers' own.

In the check of a whole model, the rows are so short that every key is selected. So each kind of
indexer also runs alone, on random inputs that are twice as long as what it selects. Only the last
tokens are scored, so this costs little more than making the keys.
"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch

from kvgrove.cache.manager import KVCacheManager
from kvgrove.config import CacheConfig
from kvgrove.errors import UnsupportedModelError
from kvgrove.models.indexer import Arguments, IndexerForward, StableTopK, Stopped

# The tokens of two sequences in each step. The second starts further back, so it is padded.
_STEPS = ((1, 1), (5, 5), (1, 9), (9, 1))
_LAG = 7
_SCORED = sum(counts[0] for counts in _STEPS)

_MAX_OTHER_KEYS = 0.05
"""Rounding may swap a few keys at the threshold. An unrelated selection differs in half."""

_ENTRY_TOLERANCE = 0.05


@torch.inference_mode()
def check_indexers(
    calls: Iterable[tuple[IndexerForward, Arguments, Sequence[torch.Tensor]]], context: int | None
) -> None:
    """Raise `UnsupportedModelError` unless each kind of module gives what it gives in stock."""
    checked = set()
    for indexer, arguments, examples in calls:
        kind = getattr(indexer.forward, "__func__", indexer.forward), indexer.layers, indexer.width
        if kind in checked or examples[0].is_meta:
            continue
        checked.add(kind)
        size = indexer.layers[-1].group_size
        reach = indexer.width if indexer.selects == "positions" else max(1, indexer.width) * size
        length = min(2 * reach, context or 2 * reach) + _SCORED + _LAG
        tensors = _random_inputs(examples, length)
        compare = _compare_selections if indexer.selects else _compare_entries
        compare(indexer, arguments, tensors)


def _random_inputs(examples: Sequence[torch.Tensor], length: int) -> list[torch.Tensor]:
    """Return random floats, and positions in place of integers."""
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(length, *example.shape[1:], generator=generator, device="cpu").to(example)
        if example.is_floating_point()
        else torch.arange(length, device="cpu").to(example)
        for example in examples
    ]


def _compare_selections(
    indexer: IndexerForward, arguments: Arguments, tensors: Sequence[torch.Tensor]
) -> None:
    length = len(tensors[0])
    start, cache = length - _SCORED - _LAG, _stock_cache(indexer)
    counts = torch.arange(length + 1, device=tensors[0].device)[None]
    with suppress(Stopped):
        indexer.call(arguments, [x[None, :start] for x in tensors], counts[:, : start + 1], cache)
    with StableTopK():
        stock = indexer.call(arguments, [x[None, start:] for x in tensors], counts, cache)[0]

    positions, selected, _ = _run_paged(indexer, arguments, tensors)
    ours, expected = (_as_mask(x, length) for x in (selected, stock[positions - start]))
    share = (ours != expected).sum() / (ours.sum() + expected.sum()).clamp(min=1)
    if share > _MAX_OTHER_KEYS:
        raise UnsupportedModelError(
            f"on the paged cache, its {indexer.name} differs in {share:.0%} of the keys it selects"
        )


def _compare_entries(
    compressor: IndexerForward, arguments: Arguments, tensors: Sequence[torch.Tensor]
) -> None:
    """Check a compressor's entries, and that it selects its indexer's choice or else all."""
    length, size = len(tensors[0]), compressor.layers[-1].group_size
    counts = torch.arange(length + 1, device=tensors[0].device)[None]
    expected = counts[0, : length // size] < counts[0, 1:, None] // size
    with ExitStack() as hooks:
        if (indexer := getattr(compressor.module, "indexer", None)) is not None:
            choice = (counts[:, 1:, None] // size - 1) // 2
            expected = _as_mask(choice[0], length // size)
            hooks.enter_context(indexer.register_forward_hook(lambda *_: choice))
        stock, mask = compressor.call_from_start(arguments, tensors, None)
    if mask[0, :, length // size :].any() or not mask[0, :, : length // size].equal(expected):
        raise UnsupportedModelError(f"its {compressor.name} selects entries by a rule of its own")

    ours = _run_paged(compressor, arguments, tensors)[2].float()
    stock = stock[0, 0, : length // size].float()
    if not ((ours - stock).norm(dim=1) <= _ENTRY_TOLERANCE * stock.norm(dim=1)).all():
        raise UnsupportedModelError(f"on the paged cache, its {compressor.name} has other entries")


def _run_paged(
    indexer: IndexerForward, arguments: Arguments, tensors: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the last positions of two equal sequences, their selections, and all whole keys."""
    length, last = len(tensors[0]), len(indexer.layers) - 1
    config = CacheConfig(max_tokens=2 * length + 64, reuse=False)
    cache = KVCacheManager(indexer.layers, config, device=tensors[0].device)
    positions, selected = [], []
    with cache.open([0] * (length + 1)) as ahead, cache.open([0] * (length + 1)) as behind:
        with cache.prepare([ahead, behind], [length - _SCORED, length - _SCORED - _LAG]) as step:
            indexer.store(0, arguments, step, [x[step.positions] for x in tensors])
            step.commit()
        for counts in _STEPS:
            with cache.prepare([ahead, behind], counts) as step:
                positions.append(step.positions)
                inputs = [x[step.positions] for x in tensors]
                selected.append(indexer.run_packed(0, arguments, step, *inputs))
                final = step.query_starts[None, 1:2].long() - 1
                keys = step.sparse().keys_before(last, final, length)[0]
                step.commit()
    whole = length // indexer.layers[-1].group_size
    return torch.cat(positions), torch.cat(selected), keys[:whole]


def _stock_cache(indexer: IndexerForward) -> object:
    """Return transformers' cache for a module. It ends the first call once it has the keys."""
    from transformers import cache_utils

    layer: Any = cache_utils.DynamicCompressedLayer()

    def update_and_stop(*args: Any, **kwargs: Any) -> None:
        del layer.update_compressed_states
        layer.update_compressed_states(*args, **kwargs)
        raise Stopped

    layer.update_compressed_states = update_and_stop
    return cache_utils.Cache(layers=[layer] * (indexer.module.layer_idx + 1))


def _as_mask(indices: torch.Tensor, count: int) -> torch.Tensor:
    mask = indices.new_zeros((len(indices), count + 1), dtype=torch.bool)
    return mask.scatter_(1, indices.long() + 1, value=True)[:, 1:]
