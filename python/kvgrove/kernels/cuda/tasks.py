"""Cuts a step's attention into tasks: some tokens against a range of one row's positions.

1. A prefill, and a prefix that enough rows share, go to the tiled kernel, `TILE` tokens a task.
2. What is left to each row of one token, after any shared prefix, goes to the decode kernel.
3. Under a window, each loses the positions that none of its tokens sees. Under chunked attention,
   a prefill is also cut where a chunk ends, so the kernels need not know about chunks.
4. Tasks that are too few to fill the GPU are split along the context.

A tree's trunk goes to the tiled kernel too, and each of its branches to the decode kernel.

Each task that covers a token yields one *part* of its result. Tokens with several are merged.

A CUDA graph freezes its grids. So a *fixed* schedule has as many tasks as any step of its kind
and size could need, and those that this step does not need are idle.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgrove.kernels.backend import Pages, Rows, StepKind, Trees
from kvgrove.kernels.cuda.programs import TILE, Task

MIN_SHARED_QUERIES = TILE // 2
"""Per KV head. Fewer leave most of a tile idle, so such rows read their prefix one by one."""

MIN_SPLIT_POSITIONS = 2 * TILE
_MAX_SPLITS = 128  # One thread merges them in turn.
NO_WINDOW = 1 << 30  # Past any position, yet safe to subtract from one in 32 bits.

# How many pairs of a token and a KV head keep one multiprocessor busy.
_DECODE_LOAD = 8
_TILED_LOAD = 32
_MAX_TILED_TASKS = 4  # Spans of few tokens are split no further, for each multiprocessor.

_TASK = np.dtype(Task)
NO_TASKS = np.empty(0, _TASK)
NO_PLACES = np.empty(0, np.int32)
_Tasks = NDArray[np.void]
_Integers = NDArray[np.integer[Any]]


_BITS = np.arange(64)


class Trunks(NamedTuple):
    """One entry for each row with drafts."""

    row: NDArray[np.intp]
    num_nodes: NDArray[np.int32]
    """They are the row's last tokens."""

    skipped: NDArray[np.int32]
    """How many places are cut out after the sink tokens."""

    length: NDArray[np.int32]
    """How many remain. It may be 0."""

    readers: tuple[NDArray[np.intp], NDArray[np.intp]]
    """The entry and the token of each node that sees its trunk. Those in a later chunk do not."""


class Branches(NamedTuple):
    """One entry for each node whose branch is not empty."""

    row: NDArray[np.intp]
    token: NDArray[np.intp]
    length: NDArray[np.intp]

    places: NDArray[np.int32]
    """Those of all branches, end to end."""


class Window(NamedTuple):
    """What the queries of a layer see, in numbers that the kernels can hold. By default, all."""

    size: int = NO_WINDOW
    sink_tokens: int = 0
    is_chunked: bool = False

    @classmethod
    def of(cls, pages: Pages) -> "Window":
        if pages.window is None or pages.window + pages.sink_tokens >= NO_WINDOW:
            return cls()
        return cls(pages.window, pages.sink_tokens, pages.is_chunked)

    def start(self, position: _Integers) -> _Integers:
        """Return where the window of each position begins. That may be negative."""
        return position - position % self.size if self.is_chunked else position + 1 - self.size


@dataclass(frozen=True, slots=True)
class Schedule:
    decode_tasks: _Tasks
    tiled_tasks: _Tasks
    merged_tokens: NDArray[np.int32]
    part_starts: NDArray[np.int32]
    """`[tokens + 1]`: where each token's parts begin. Only `merged_tokens` have any."""

    listed_places: NDArray[np.int32]


def schedule(rows: Rows, group: int, multiprocessors_per_head: float, window: Window) -> Schedule:
    """Return the tasks for a layer with `group` query heads per KV head."""
    starts, branches = rows.query_starts, None
    counts = starts[1:] - starts[:-1]
    has_several = counts > 1
    covered = np.zeros(starts[-1], np.int32)  # Per token: the positions that have their tasks,
    parts = np.zeros(starts[-1], np.int32)  # and how many tasks these are.

    if rows.trees is None:
        tiled = _tiled_spans(rows, counts, group, window)
    else:
        trunks, branches = split_trees(rows, rows.trees, window)
        counts[trunks.row] -= trunks.num_nodes
        rows = _without_nodes(rows, trunks)
        tiled = _tiled_spans(rows, counts, group, window)
        tiled = np.concatenate([tiled, _trunk_spans(trunks)])
    if len(tiled):
        is_prefill = has_several[tiled["row"]]
        span, index = expand(tiled["num_tokens"])
        tokens = tiled["first_token"][span] + index
        covered[tokens] = tiled["end"][span]
        # The rows of a shared prefix are merged in any case, so a part costs them less.
        shortest = np.where(is_prefill, MIN_SPLIT_POSITIONS, TILE)
        positions = (tiled["end"] - tiled["begin"]).sum(dtype=np.int64)
        evenly = math.ceil(positions / (_MAX_TILED_TASKS * multiprocessors_per_head))
        tiled, splits = _split_context(
            tiled, np.maximum(shortest, evenly), _TILED_LOAD * multiprocessors_per_head
        )
        parts[tokens] = splits[span]
        # Thread blocks start in order, and short ones fill the gaps at the end.
        tiled = tiled[np.argsort(tiled["begin"] - tiled["end"], kind="stable")]

    (row,) = (counts == 1).nonzero()
    tokens, ends = starts[row], rows.seq_lens[row]
    decode = new_tasks(row, first_token=tokens, num_tokens=1, position=ends - 1, end=ends)
    decode["begin"], decode["part"] = covered[tokens], parts[tokens]
    decode, splits = _split_context(
        _windowed(decode, window), MIN_SPLIT_POSITIONS, _DECODE_LOAD * multiprocessors_per_head
    )
    parts[tokens] += splits
    if branches is not None:
        decode = np.concatenate([decode, _branch_tasks(branches, parts[branches.token])])
        parts[branches.token] += 1

    parts[parts == 1] = 0
    part_starts = np.zeros(len(parts) + 1, np.int32)
    parts.cumsum(out=part_starts[1:])
    places = NO_PLACES if branches is None else branches.places
    return Schedule(decode, tiled, parts.nonzero()[0].astype(np.int32), part_starts, places)


def fixed_schedule(
    rows: Rows, kind: StepKind, group: int, multiprocessors_per_head: float, window: Window
) -> Schedule:
    """Return the tasks in arrays whose shapes depend only on the kind and the number of tokens."""
    if kind is StepKind.DECODE:
        rows = replace(rows, shared_prefixes=rows.shared_prefixes[:0])
    work = schedule(rows, group, multiprocessors_per_head, window)
    tokens = len(rows.slots)
    # A token is in one decode span or one branch, and in one tiled span, at most.
    spans = {
        StepKind.DECODE: 0,
        StepKind.SHARED: tokens // -(-MIN_SHARED_QUERIES // group),
        StepKind.MIXED: tokens,
    }[kind]
    decode = _most_parts(tokens, _DECODE_LOAD * multiprocessors_per_head)
    tiled = _most_parts(spans, _MAX_TILED_TASKS * multiprocessors_per_head)
    places = tokens * 2 * len(_BITS) if kind is StepKind.MIXED else 0
    return Schedule(
        enlarged(work.decode_tasks, decode),
        enlarged(work.tiled_tasks, tiled),
        np.arange(tokens, dtype=np.int32),
        work.part_starts,
        enlarged(work.listed_places, places),
    )


def fixed_parts(tokens: int, has_tiled_tasks: bool, multiprocessors_per_head: float) -> int:
    """Return the most parts that the tokens of a fixed schedule can have."""
    loads = (_DECODE_LOAD, _TILED_LOAD) if has_tiled_tasks else (_DECODE_LOAD,)
    return sum(_most_parts(tokens, load * multiprocessors_per_head) for load in loads)


def enlarged(array: NDArray[Any], *shape: int) -> NDArray[Any]:
    """Return an array of this shape, with `array` at its start and zeros elsewhere."""
    larger = np.zeros(shape, array.dtype)
    larger[tuple(map(slice, array.shape))] = array
    return larger


def _most_parts(count: int, wanted: float) -> int:
    """Return the most pieces into which `_split_context` cuts `count` when it aims at `wanted`."""
    # It rounds the length of a task down, and the number of each span's tasks up.
    return min(count + math.ceil(wanted * (1 + 1 / TILE)), count * _MAX_SPLITS)


def _without_nodes(rows: Rows, trunks: Trunks) -> Rows:
    """Return rows that end before their trees' nodes, and share no prefix if they had any."""
    lengths = rows.seq_lens.copy()
    lengths[trunks.row] -= trunks.num_nodes
    first_row, num_rows, _ = rows.shared_prefixes.T
    is_plain = trunks.row.searchsorted(first_row) == trunks.row.searchsorted(first_row + num_rows)
    return replace(rows, seq_lens=lengths, shared_prefixes=rows.shared_prefixes[is_plain])


def _trunk_spans(trunks: Trunks) -> _Tasks:
    """Return the trunks' readers, in runs of at most `TILE` consecutive tokens."""
    tree, token = trunks.readers
    # Within a run, the token rises by one and the tree stays.
    (first,) = (np.diff(token + tree, prepend=-2) != 1).nonzero()
    sizes = np.diff(first, append=len(token))
    run, index = expand(_ceil_div(sizes, TILE))
    first = first[run] + index * TILE
    tree = tree[first]
    end = trunks.length[tree]
    return new_tasks(
        trunks.row[tree],
        first_token=token[first],
        num_tokens=np.minimum(sizes[run] - index * TILE, TILE),
        position=end,
        end=end,
        skipped=trunks.skipped[tree],
    )


def _branch_tasks(branches: Branches, part: _Integers) -> _Tasks:
    ends = np.cumsum(branches.length)
    return new_tasks(
        branches.row,
        first_token=branches.token,
        num_tokens=1,
        begin=ends - branches.length,
        end=ends,
        part=part,
        num_listed=branches.length,
    )


def _tiled_spans(rows: Rows, counts: _Integers, group: int, window: Window) -> _Tasks:
    """Return the prefills and shared prefixes, each cut into runs of at most `TILE` tokens."""
    (prefill,) = (counts > 1).nonzero()
    first_row, num_rows, common = _worth_sharing(rows, group, window).T
    if not len(prefill) and not len(first_row):
        return NO_TASKS
    stop = rows.seq_lens[prefill]
    start, token = stop - counts[prefill], rows.query_starts[prefill]
    if window.is_chunked:
        owner, index = expand((stop - 1) // window.size - start // window.size + 1)
        chunk = window.start(start)[owner] + index * window.size
        prefill, token = prefill[owner], (token - start)[owner]
        start, stop = np.maximum(start[owner], chunk), np.minimum(stop[owner], chunk + window.size)
        token += start
    row = np.concatenate([prefill, first_row])
    first_tokens = np.concatenate([token, rows.query_starts[first_row]])
    sizes = np.concatenate([stop - start, num_rows])
    ends = np.concatenate([stop, common])
    # Queries that stand at the end of a shared prefix see all of it.
    positions = np.concatenate([start, common])

    whole, index = expand(_ceil_div(sizes, TILE))
    skipped = index * TILE
    num_tokens = np.minimum(sizes[whole] - skipped, TILE)
    position = positions[whole] + skipped
    spans = new_tasks(
        row[whole],
        first_token=first_tokens[whole] + skipped,
        num_tokens=num_tokens,
        position=position,
        end=np.minimum(ends[whole], position + num_tokens),
    )
    if len(prefill):
        is_prefill = whole < len(prefill)
        spans[is_prefill] = _windowed(spans[is_prefill], window)
    return spans


def _worth_sharing(rows: Rows, group: int, window: Window) -> _Integers:
    """Return the shared prefixes that have enough queries, whose windows still cover them."""
    shared = rows.shared_prefixes
    shared = shared[shared[:, 1] * group >= MIN_SHARED_QUERIES]
    if window.size == NO_WINDOW or not len(shared):
        return shared
    slid_before = np.append(0, np.cumsum(rows.seq_lens > window.size + window.sink_tokens))
    first_row, num_rows, _ = shared.T
    is_visible: NDArray[np.bool_] = slid_before[first_row] == slid_before[first_row + num_rows]
    return shared[is_visible]


def _windowed(spans: _Tasks, window: Window) -> _Tasks:
    """Cut out what lies between the sink tokens and the window of each span's first token."""
    if window.size != NO_WINDOW:
        spans["window"] = window.size
        spans["skipped"] = np.maximum(0, window.start(spans["position"]) - window.sink_tokens)
        spans["position"] -= spans["skipped"]
        spans["end"] -= spans["skipped"]
    return spans


def _split_context(
    spans: _Tasks, min_positions: _Integers | int, wanted_tokens: float
) -> tuple[_Tasks, _Integers]:
    """Split spans into tasks of like length, with about `wanted_tokens` tokens in all.

    Return the tasks, and how many each span has become.
    """
    lengths = (spans["end"] - spans["begin"]).astype(np.int64)
    target = np.maximum(min_positions, int(lengths @ spans["num_tokens"] / wanted_tokens))
    splits = np.minimum(_ceil_div(lengths, target), _MAX_SPLITS)
    step = _ceil_div(lengths, splits * TILE) * TILE
    splits = _ceil_div(lengths, step)

    span, index = expand(splits)
    tasks = spans[span]
    tasks["begin"] += index * step[span]
    tasks["end"] = np.minimum(tasks["end"], tasks["begin"] + step[span])
    tasks["part"] += index
    return tasks, splits


def new_tasks(row: _Integers, **fields: _Integers | int) -> _Tasks:
    tasks = np.zeros(len(row), _TASK)
    tasks["row"], tasks["window"] = row, NO_WINDOW
    for name, values in fields.items():
        tasks[name] = values
    return tasks


def expand(counts: _Integers) -> tuple[_Integers, _Integers]:
    """Return all pairs `(i, j)` with `j < counts[i]`, as two arrays."""
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) - (counts.cumsum() - counts)[owner]


def _ceil_div(a: _Integers, b: _Integers | int) -> _Integers:
    return -(-a // b)


def split_trees(rows: Rows, trees: Trees, window: Window) -> tuple[Trunks, Branches]:
    """Return the trunks and the branches of a step."""
    row = np.flatnonzero(trees.starts < rows.seq_lens)
    start, length, last = trees.starts[row], rows.seq_lens[row], rows.query_starts[row + 1]
    num_nodes = np.minimum(length - start + 1, last - rows.query_starts[row])

    tree, ends = np.repeat(np.arange(len(row)), num_nodes), np.cumsum(num_nodes)
    token = last[tree] + np.arange(len(tree)) - ends[tree]
    masks = trees.masks[token]
    position = np.where(masks == 0, start[tree] - 1, trees.positions[token])
    window_begin = np.minimum(np.maximum(window.start(position), window.sink_tokens), start[tree])
    # A node sees all of the chunk in which the drafts begin, or nothing before the drafts.
    common = np.minimum if window.is_chunked else np.maximum
    trunk_begin = common.reduceat(window_begin, ends - num_nodes)
    skipped = np.maximum(0, trunk_begin - window.sink_tokens)
    is_reader = (window_begin <= trunk_begin[tree]) & (skipped < start)[tree]

    # A branch is chosen from 64 places where its window begins, and from the 64 of the drafts.
    is_earlier = (trunk_begin[tree] - window_begin)[:, None] > _BITS
    is_ancestor = (masks[:, None] >> _BITS.astype(np.uint64) & np.uint64(1)).astype(bool)
    is_seen = np.hstack([is_earlier, is_ancestor])
    places = np.hstack([window_begin[:, None] + _BITS, start[tree, None] + _BITS])[is_seen]
    lengths = is_seen.sum(axis=1)
    kept = lengths > 0
    return (
        Trunks(row, num_nodes, skipped, start - skipped, (tree[is_reader], token[is_reader])),
        Branches(row[tree[kept]], token[kept], lengths[kept], places.astype(np.int32)),
    )
