"""Every query meets each position that it sees in exactly one task."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from kvgrove.kernels.backend import StepKind
from kvgrove.kernels.cuda.programs import TILE
from kvgrove.kernels.cuda.tasks import Window, fixed_parts, fixed_schedule, schedule
from tests.kernels.scenes import Scene


@functools.cache
def random_rows(seed):
    random, scene = np.random.default_rng(seed), Scene()
    for _ in range(random.integers(1, 6)):
        length = int(2 ** random.uniform(0, 13))
        match random.integers(3):
            case 0:
                scene.sequence(length)
            case 1:
                scene.sequence(length, int(random.integers(1, min(length, 300) + 1)))
            case 2:
                scene.forks(length // 64 + 1, random.integers(1, 300, random.integers(2, 80)))
    return scene.rows()


def seen_by(task, token, window):
    """The positions of its row that a task's `token`-th token sees, as the kernels find them."""
    end = task["position"] + token + 1
    seen = np.arange(task["begin"], min(task["end"], end))
    seen = seen[(seen < window.sink_tokens) | (seen >= end - task["window"])]
    return np.where(seen < window.sink_tokens, seen, seen + task["skipped"])


CHUNKS = Window(150, is_chunked=True)


@pytest.mark.parametrize(
    "window", [Window(), Window(1), Window(300, 4), Window(70, 200), CHUNKS], ids=str
)
@pytest.mark.parametrize("multiprocessors_per_head", [0.5, 16.5, 132])
@pytest.mark.parametrize("seed", range(12))
def test_the_parts_of_a_token_cover_what_it_sees_once(seed, multiprocessors_per_head, window):
    rows = random_rows(seed)
    work = schedule(rows, 2, multiprocessors_per_head, window)
    assert (work.decode_tasks["num_tokens"] == 1).all()
    assert (work.tiled_tasks["num_tokens"] <= TILE).all()

    ranges = [{} for _ in rows.slots]
    for task in [*work.tiled_tasks, *work.decode_tasks]:
        assert 0 <= task["begin"] < task["end"] <= rows.seq_lens[task["row"]] - task["skipped"]
        for i in range(task["num_tokens"]):
            parts = ranges[task["first_token"] + i]
            assert task["part"] not in parts
            parts[task["part"]] = seen_by(task, i, window)

    counts = np.diff(rows.query_starts)
    history = np.repeat(rows.seq_lens - rows.query_starts[1:], counts) + np.arange(len(ranges)) + 1
    for parts, length, room in zip(ranges, history, np.diff(work.part_starts), strict=True):
        positions = np.arange(length)
        visible = (positions < window.sink_tokens) | (positions >= length - window.size)
        if window.is_chunked:
            visible = positions // window.size == (length - 1) // window.size
        seen = np.concatenate([parts[part] for part in range(len(parts))])
        assert np.array_equal(seen, positions[visible])
        assert room == (len(parts) if len(parts) > 1 else 0)
    assert work.merged_tokens.tolist() == [t for t, parts in enumerate(ranges) if len(parts) > 1]


def test_work_follows_the_window_and_not_the_sequence():
    short, long = (
        schedule(Scene().sequence(n).sequence(n, 256).rows(), 2, 16, Window(500, 4))
        for n in (1000, 16_000)
    )
    for field in ("begin", "end"):
        assert np.array_equal(short.decode_tasks[field], long.decode_tasks[field])
        assert np.array_equal(short.tiled_tasks[field], long.tiled_tasks[field])
    assert (long.decode_tasks["end"].max(), long.tiled_tasks["end"].max()) == (504, 503 + TILE)


@pytest.mark.parametrize(("own_tokens", "is_shared"), [(6, True), (7, False)])
def test_a_prefix_is_shared_only_while_every_row_sees_all_of_it(own_tokens, is_shared):
    work = schedule(Scene().forks(8, [1] * 15 + [own_tokens]).rows(), 2, 16, Window(130, 4))
    assert bool(len(work.tiled_tasks)) == is_shared


def test_a_lone_long_decode_is_split_and_a_large_batch_is_not():
    assert len(schedule(Scene().sequence(32_768).rows(), 2, 16, Window()).decode_tasks) >= 64
    batch = Scene()
    for _ in range(256):
        batch.sequence(1024)
    assert len(schedule(batch.rows(), 2, 16, Window()).merged_tokens) == 0


@pytest.mark.parametrize("multiprocessors_per_head", [0.5, 16.5, 132])
@pytest.mark.parametrize("count", [1, 5, 200])
def test_a_fixed_schedule_has_one_shape_for_any_lengths(count, multiprocessors_per_head):
    random, rows, shapes = np.random.default_rng(0), Scene().forks(1, [1] * count).rows(), set()
    for longest in np.geomspace(1, 1 << 24, 100).astype(int):
        lengths = random.integers(random.choice([1, longest]), longest + 1, count, np.int32)
        step = replace(rows, seq_lens=lengths)
        work = fixed_schedule(step, StepKind.DECODE, 4, multiprocessors_per_head, Window())
        tasks = work.decode_tasks[work.decode_tasks["num_tokens"] > 0]
        assert np.array_equal(np.bincount(tasks["row"], tasks["end"] - tasks["begin"]), lengths)
        assert work.part_starts[-1] <= fixed_parts(count, False, multiprocessors_per_head)
        shapes.add((len(work.decode_tasks), len(work.tiled_tasks), len(work.merged_tokens)))
    assert len(shapes) == 1


@pytest.mark.parametrize(
    "window", [Window(), Window(300, 4), CHUNKS, Window(1, is_chunked=True)], ids=str
)
@pytest.mark.parametrize("multiprocessors_per_head", [0.5, 16.5, 132])
def test_a_fixed_schedule_has_room_for_all_the_tasks_of_any_step(multiprocessors_per_head, window):
    sharing, drafting = Scene(), Scene()
    for length in 1, 9, 500:
        sharing.forks(length, [1] * 8)
        drafting.sequence(16 * length, 3).drafts([-1, 0]).sequence(16 * length).drafts([-1])
    for rows in sharing.rows(), drafting.rows(), *map(random_rows, range(12)):
        kind = max(StepKind.SHARED, StepKind.of(rows))
        fixed = fixed_schedule(rows, kind, 4, multiprocessors_per_head, window)
        work = schedule(rows, 4, multiprocessors_per_head, window)
        for name in "decode_tasks", "tiled_tasks":
            tasks = getattr(fixed, name)
            assert np.array_equal(tasks[tasks["num_tokens"] > 0], getattr(work, name))
        assert work.part_starts[-1] <= fixed_parts(len(rows.slots), True, multiprocessors_per_head)


def test_a_shared_prefix_is_read_once():
    work = schedule(Scene().forks(64, [5] * 16).rows(), 2, 16, Window())
    assert (work.tiled_tasks["end"] - work.tiled_tasks["begin"]).sum() == 1024
    assert (work.decode_tasks["end"] - work.decode_tasks["begin"]).tolist() == [5] * 16


@pytest.mark.parametrize(
    ("num_rows", "group", "is_shared"), [(4, 7, False), (4, 8, True), (31, 1, False), (32, 1, True)]
)
def test_a_prefix_is_shared_only_by_enough_queries(num_rows, group, is_shared):
    work = schedule(Scene().forks(8, [5] * num_rows).rows(), group, 16, Window())
    assert bool(len(work.tiled_tasks)) == is_shared
    assert work.decode_tasks["begin"].min() == (128 if is_shared else 0)


def test_a_shared_prefix_splits_down_to_a_tile():
    work = schedule(Scene().forks(62, [5] * 16).rows(), 3, 44, Window())
    assert work.tiled_tasks["begin"].tolist() == list(range(0, 992, TILE))
