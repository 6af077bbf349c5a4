"""A fixed range of seeds, that a seed replays, and that planted faults are caught."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.simulation import faults
from tests.simulation.stores import FAULTS
from tests.simulation.world import SimulationError, World

EVENTS = [
    *(f"right {kind}" for kind in ("sample", "fork", "search")),
    *(f"answer with {option}" for option in ("salt", "adapter", "retention", "urgency")),
    *(f"{kind} layer" for kind in ("attention", "window", "latent", "recurrent")),
    *("chunked layer", "shared layer"),
    *(f"token from the {tier}" for tier in ("device", "host", "store", "connector")),
    *(f"{kind} draft token" for kind in ("accepted", "rejected")),
    *(f"{kind} request" for kind in ("recomputed", "suspended")),
    *(f"{fault} store" for fault in FAULTS),
    *(f"new weights, {running}" for running in ("continue", "recompute")),
    *(
        f"own {call}"
        for call in ("step", "abort", "fork", "rewind", "keep_beam", "suspend", "ready")
    ),
    *("cancellation", "reset", "pause", "released memory", "evict", "retain", "match", "flush"),
    *("replaced adapter", "unloaded adapter", "asynchronous load", "asynchronous save"),
    *("overlapped step", "late row", "aborted follower", "OutputTruncatedError"),
    *("held turn", "ended conversation"),
    *("ModelError", "ResourceError", "EngineClosedError", "QueueFullError", "RequestTooLargeError"),
]


def test_every_promise_holds_in_every_kind_of_event():
    counts = sum((World(seed).run().counts for seed in range(60)), Counter())
    assert [event for event in EVENTS if not counts[event]] == []


RARE_SEEDS = {
    "a load fails with a decode step queued behind it": 388811217,
    "a window loads while the pool is full, under guaranteed_no_evict": 975946785,
    "two windows start on one hit, under guaranteed_no_evict": 354237195,
    "a sample ends, and a connector saves while the next computes the prompt again": 849774474,
}


@pytest.mark.parametrize("name", RARE_SEEDS)
def test_every_promise_holds_in_a_rare_order_of_events(name):
    assert World(RARE_SEEDS[name]).run().counts["right sample"]


def test_a_seed_replays_in_another_process():
    """There objects have other addresses and strings other hashes. The seed has every thread."""

    def has_every_thread(scenario):
        return scenario.stores and scenario.cache.host_bytes and scenario.shares["chores"]

    seed = next(seed for seed in range(1000) if has_every_thread(World(seed).scenario))
    replay = subprocess.run(
        [sys.executable, "-m", "tests.simulation", "--seed", str(seed)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "random"},
        capture_output=True,
        text=True,
        check=True,
    )
    story = World(seed).run().story()
    assert replay.stdout.splitlines() == story
    assert story != World(seed + 1).run().story()


SLOW_FAULTS = {"unverified record": pytest.mark.slow}  # Many seeds pass before one shows it.


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=SLOW_FAULTS.get(name, ())) for name in faults.NAMES]
)
def test_a_planted_fault_is_caught_and_its_seed_replays_it(name):
    with faults.planted(name):
        first = next(filter(has_failed, map(World, range(500))))
        again = World(first.seed)
        with pytest.raises(SimulationError, match=f"--seed {first.seed}$"):
            again.run()
    assert again.story() == first.story()
    World(first.seed).run()


def has_failed(world):
    try:
        world.run()
    except SimulationError:
        return True
    return False
