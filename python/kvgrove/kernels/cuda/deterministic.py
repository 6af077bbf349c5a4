"""Cuts a step into tasks whose results do not depend on the rest of the step.

Every token is in one task of the tiled kernel, which takes it through all that it sees. No context
is split and no prefix is shared, since merging parts would round differently. Consecutive tokens of
a prefill share a task. A decode, a beam and a draft in a tree each have their own.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kvgrove.kernels.backend import Rows, StepKind, Trees
from kvgrove.kernels.cuda.programs import TILE
from kvgrove.kernels.cuda.tasks import (
    NO_PLACES,
    NO_TASKS,
    Schedule,
    Window,
    enlarged,
    expand,
    new_tasks,
)

ORDER_VERSION = 1
"""Raise it with any change to the kernels or their tilings that changes a deterministic result."""

_MAX_DRAFTS = 64


def schedule(rows: Rows, window: Window) -> Schedule:
    """Return the tasks, which suit any number of query heads and of multiprocessors."""
    counts = np.diff(rows.query_starts)
    row, index = expand(counts)
    position = (rows.seq_lens - counts)[row] + index
    is_draft = np.zeros(len(row), bool) if rows.trees is None else rows.trees.masks != 0
    is_first = (index % TILE == 0) | is_draft
    if window.is_chunked:
        is_first |= position % window.size == 0
    (first,) = is_first.nonzero()
    sizes = np.diff(first, append=len(row))
    tasks = new_tasks(
        row[first],
        first_token=first,
        num_tokens=sizes,
        position=position[first],
        end=position[first] + sizes,
        window=window.size,
        skipped=np.maximum(0, window.start(position[first]) - window.sink_tokens),
    )
    places = NO_PLACES
    if rows.trees is not None:
        tasks[is_draft[first]], places = _draft_tasks(rows.trees, row, is_draft, window)
    # Thread blocks start in order, and short ones fill the gaps at the end.
    tasks = tasks[np.argsort(tasks["skipped"] - tasks["end"], kind="stable")]
    no_parts = np.zeros(len(row) + 1, np.int32)
    return Schedule(NO_TASKS, tasks, no_parts[:0], no_parts, places)


def fixed_schedule(rows: Rows, kind: StepKind, window: Window) -> Schedule:
    """Return the tasks in arrays whose shapes depend only on the kind and the number of tokens."""
    work, tokens = schedule(rows, window), len(rows.slots)
    places = tokens * _MAX_DRAFTS if kind is StepKind.MIXED else 0
    return replace(
        work,
        tiled_tasks=enlarged(work.tiled_tasks, tokens),
        listed_places=enlarged(work.listed_places, places),
    )


def _draft_tasks(
    trees: Trees, row: NDArray[np.integer], is_draft: NDArray[np.bool_], window: Window
) -> tuple[NDArray[np.void], NDArray[np.int32]]:
    """Return a task for each draft, and the places of its path, one for each depth."""
    (token,) = is_draft.nonzero()
    start, end = trees.starts[row[token]], trees.positions[token] + 1
    lengths = end - start
    begin = lengths.cumsum() - lengths

    # A mask leaves out the ancestors that lie between the sink tokens and the draft's window.
    bits = np.arange(_MAX_DRAFTS, dtype=np.uint64)
    draft, bit = (trees.masks[token, None] >> bits & np.uint64(1)).nonzero()
    num_seen = np.bincount(draft, minlength=len(token))
    num_sinks, num_hidden = np.maximum(0, window.sink_tokens - start), lengths - num_seen
    _, rank = expand(num_seen)
    depth = np.where(rank < num_sinks[draft], rank, rank + num_hidden[draft])
    places = np.zeros(lengths.sum(), np.int32)
    places[begin[draft] + depth] = start[draft] + bit

    window_begin = np.minimum(window.start(end - 1), start + num_sinks + num_hidden)
    tasks = new_tasks(
        row[token],
        first_token=token,
        num_tokens=1,
        position=end - 1,
        begin=begin,
        end=end,
        skipped=np.maximum(0, window_begin - window.sink_tokens),
        num_listed=lengths,
    )
    return tasks, places
