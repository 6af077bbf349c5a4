"""Every query meets each position that it sees in exactly one task."""

import numpy as np
import pytest

from kvgrove.kernels.cuda.programs import TILE
from kvgrove.kernels.cuda.tasks import schedule
from tests.kernels.scenes import Scene


def random_scene(seed):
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
    return scene


@pytest.mark.parametrize("multiprocessors_per_head", [0.5, 16.5, 132])
@pytest.mark.parametrize("seed", range(12))
def test_the_parts_of_a_token_cover_its_history_once(seed, multiprocessors_per_head):
    rows = random_scene(seed).rows()
    work = schedule(rows, 2, multiprocessors_per_head)
    assert (work.decode_tasks["num_tokens"] == 1).all()
    assert (work.tiled_tasks["num_tokens"] <= TILE).all()

    ranges = [{} for _ in rows.slots]
    for task in [*work.tiled_tasks, *work.decode_tasks]:
        assert 0 <= task["begin"] < task["end"] <= rows.seq_lens[task["row"]]
        for i in range(task["num_tokens"]):
            parts = ranges[task["first_token"] + i]
            assert task["part"] not in parts
            parts[task["part"]] = range(task["begin"], min(task["end"], task["position"] + i + 1))

    counts = np.diff(rows.query_starts)
    history = np.repeat(rows.seq_lens - rows.query_starts[1:], counts) + np.arange(len(ranges)) + 1
    for parts, length, room in zip(ranges, history, np.diff(work.part_starts), strict=True):
        seen = [parts[part] for part in range(len(parts)) if parts[part]]
        assert [r.start for r in seen] + [length] == [0] + [r.stop for r in seen]
        assert room == (len(parts) if len(parts) > 1 else 0)
    assert work.merged_tokens.tolist() == [t for t, parts in enumerate(ranges) if len(parts) > 1]


def test_a_lone_long_decode_is_split_and_a_large_batch_is_not():
    assert len(schedule(Scene().sequence(32_768).rows(), 2, 16).decode_tasks) >= 64
    batch = Scene()
    for _ in range(256):
        batch.sequence(1024)
    assert len(schedule(batch.rows(), 2, 16).merged_tokens) == 0


def test_a_shared_prefix_is_read_once():
    work = schedule(Scene().forks(64, [5] * 16).rows(), 2, 16)
    assert (work.tiled_tasks["end"] - work.tiled_tasks["begin"]).sum() == 1024
    assert (work.decode_tasks["end"] - work.decode_tasks["begin"]).tolist() == [5] * 16


@pytest.mark.parametrize(
    ("num_rows", "group", "is_shared"), [(4, 7, False), (4, 8, True), (31, 1, False), (32, 1, True)]
)
def test_a_prefix_is_shared_only_by_enough_queries(num_rows, group, is_shared):
    work = schedule(Scene().forks(8, [5] * num_rows).rows(), group, 16)
    assert bool(len(work.tiled_tasks)) == is_shared
    assert work.decode_tasks["begin"].min() == (128 if is_shared else 0)


def test_a_shared_prefix_splits_down_to_a_tile():
    work = schedule(Scene().forks(62, [5] * 16).rows(), 3, 44)
    assert work.tiled_tasks["begin"].tolist() == list(range(0, 992, TILE))
