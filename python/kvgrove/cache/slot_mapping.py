"""Finds where the earlier tokens of a step's tokens lie, through beams and trees of drafts."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from kvgrove.cache.metadata import AttentionMetadata
from kvgrove.kernels.sparse import Slots
from kvgrove.storage.pool import KVPool

MAX_SCORES = 1 << 20
"""The most pairs of a query and a key in a `QueryBatch`, unless it is one query."""

_MAX_KEYS = 1 << 18
_FEW_KEYS = 1024
"""Up to so many keys, padding a row to the longest costs less than another batch would."""


class QueryBatch(NamedTuple):
    """Equally long runs of a step's tokens. In a run, each token follows the one before it."""

    tokens: torch.Tensor
    """int64 `[runs, length]`: their places among the step's tokens."""

    context: int
    """The most positions that any of them sees."""


class SlotMapping:
    """Translates positions for one step. It uploads each of the step's tables at most once."""

    def __init__(self, metadata: AttentionMetadata, pool: KVPool) -> None:
        self._metadata = metadata
        self._pool = pool
        self._block_tables: dict[int, torch.Tensor] = {}
        self._own_slots: dict[int, Slots] = {}
        self._batches: dict[int | None, list[QueryBatch]] = {}

    @cached_property
    def positions(self) -> torch.Tensor:
        return self._pool.upload(self._metadata.positions)

    def own_slots(self, group: int) -> Slots:
        """Return where the step's own tokens go."""
        if group not in self._own_slots:
            pairs = np.stack(np.divmod(self._metadata.slots[group], self._pool.tokens_per_block))
            self._own_slots[group] = Slots(*self._pool.upload(pairs))
        return self._own_slots[group]

    def slots(self, group: int, tokens: torch.Tensor, positions: torch.Tensor) -> Slots:
        """Return where `[n, m]` positions lie, each of which one of `[n]` tokens must see."""
        rows, places = self._rows[tokens, None], positions
        if self._metadata.tree_masks is not None:
            starts, paths = self._draft_paths
            depths = positions - starts[rows]
            in_draft = starts[rows] + paths[tokens].gather(1, depths.clamp(min=0))
            places = torch.where(depths < 0, positions, in_draft)
        if self._metadata.indirection is not None:
            table, starts = self._indirection
            since = places - starts[rows]
            rows = torch.where(since < 0, rows, table[rows, since.clamp(min=0)])
        if group not in self._block_tables:
            table = self._pool.upload(self._metadata.block_tables[group])
            self._block_tables[group] = table.long()
        size = self._pool.tokens_per_block
        return Slots(self._block_tables[group][rows, places // size], places % size)

    def batches(self, group_size: int | None) -> list[QueryBatch]:
        """Divide the step's tokens into batches whose scores are bounded.

        There is a key to score for each `group_size` positions, and with `None` there are none.
        """
        if group_size not in self._batches:
            self._batches[group_size] = list(
                self._divide(lambda context: -(-context // group_size) if group_size else 1)
            )
        return self._batches[group_size]

    def _divide(self, count_keys: Callable[[int], int]) -> Iterator[QueryBatch]:
        metadata = self._metadata
        begins_run = np.zeros(len(metadata.tokens), np.bool_)
        begins_run[metadata.query_starts[:-1]] = True
        if metadata.tree_masks is not None and metadata.draft_masks is not None:
            begins_run |= metadata.draft_masks != 0
        firsts = np.flatnonzero(begins_run)
        lengths = np.diff(firsts, append=len(begins_run))
        contexts = metadata.positions[firsts] + lengths

        for length in np.unique(lengths).tolist():
            runs = np.flatnonzero(lengths == length)
            runs = runs[np.argsort(-contexts[runs], kind="stable")]
            while len(runs):
                context = int(contexts[runs[0]])
                keys = count_keys(context)
                alike = len(runs) if keys <= _FEW_KEYS else (2 * contexts[runs] > context).sum()
                count = max(1, min(alike, _MAX_KEYS // keys, MAX_SCORES // (keys * length)))
                tokens = self._pool.upload(firsts[runs[:count], None] + np.arange(length))
                runs, size = runs[count:], max(1, MAX_SCORES // keys)
                for start in range(0, length, size):
                    later = max(0, length - start - size)
                    yield QueryBatch(tokens[:, start : start + size], context - later)

    @cached_property
    def _rows(self) -> torch.Tensor:
        lengths = np.diff(self._metadata.query_starts)
        return self._pool.upload(np.repeat(np.arange(len(lengths)), lengths))

    @cached_property
    def _indirection(self) -> tuple[torch.Tensor, torch.Tensor]:
        assert self._metadata.indirection is not None
        table, starts = map(self._pool.upload, self._metadata.indirection)
        return table.long(), starts.long()

    @cached_property
    def _draft_paths(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Where each row's draft begins, and for each token, its ancestor there at each depth."""
        masks, starts = self._metadata.draft_masks, self._metadata.draft_starts
        assert masks is not None
        assert starts is not None
        bits = np.arange(int(masks.max()).bit_length(), dtype=np.uint64)
        paths = np.argsort(masks[:, None] >> bits & np.uint64(1) == 0, axis=1, kind="stable")
        return self._pool.upload(starts).long(), self._pool.upload(paths)
