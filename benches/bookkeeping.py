"""Bookkeeping costs beside SGLang's and vLLM's: `python -m benches.bookkeeping [--trace FILE]`.

Each cache runs the jobs of `benches/peers/workload.py` in one warm process of its own. They take
turns for some rounds, and each figure is the lowest. The peers are installed on first use.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, TypeAlias

from benches.peers.workload import POOL_TOKENS, Job, Report
from benches.table import Row, show, spread_of

ROOT = Path(__file__).resolve().parent.parent
PEERS = ("sglang", "vllm")
ROUNDS = 3
NAMES = {"sglang": "SGLang", "vllm": "vLLM"}


class Run(NamedTuple):
    """A job, and the cache that does it."""

    cache: str
    job: Job

    def enlarged(self) -> "Run":
        return Run(self.cache, self.job._replace(pool_tokens=10 * POOL_TOKENS))


Reports: TypeAlias = dict[Run, list[Report]]


def admit(way: str, cache: str = "kvgrove") -> Run:
    return Run(cache, Job("admit", way))


def step(way: str, cache: str = "kvgrove") -> Run:
    return Run(cache, Job("step", way))


def memory(way: str, cache: str = "kvgrove", pools: int = 1) -> Run:
    return Run(cache, Job("memory", way, pools=pools))


WORK = {
    admit("array"): "Admit and release, array",
    admit("list"): "Admit and release, list",
    admit("adaptive"): 'Admit and release, array, `"adaptive"`',
    step("cache"): "Decode step of 256",
    step("scheduler"): "Scheduler's step of 256",
    step("streams"): "Scheduler's step of 256, all streaming",
    step("engine"): "Scheduler's step of 256, with the model in its thread",
    memory("array"): "Bytes per block, pool just filled",
    memory("array", pools=10): "Bytes per block, after ten pools",
    memory("adaptive", pools=10): 'Bytes per block, after ten pools, `"adaptive"`',
}

# Our run, a peer's, and how many times as fast or as small ours is to be.
RACES = [
    (admit("array"), admit("array", "sglang"), 8),
    (admit("list"), admit("list", "sglang"), 5),
    (admit("list"), admit("list", "vllm"), 40),
    (step("cache"), step("cache", "sglang"), 4),
    (step("cache"), step("cache", "vllm"), 50),
    (step("scheduler"), step("scheduler", "vllm"), 10),
    (step("streams"), step("scheduler", "vllm"), None),
    (step("engine"), step("scheduler", "vllm"), 12),
    (memory("array"), memory("array", "sglang"), None),
    (memory("array"), memory("list", "vllm"), None),
    (memory("array", pools=10), memory("array", "sglang"), None),
]
ADMISSIONS = [admit("array"), admit("list"), admit("adaptive")]
SCALED = [*ADMISSIONS, step("cache"), step("scheduler")]
BYTE_BUDGETS = {memory("array"): 100, memory("adaptive", pools=10): 200}


def rows(trace: Path | None, peers: Collection[str] = PEERS, rounds: int = ROUNDS) -> list[Row]:
    """Measure kvgrove and these of `PEERS`, on a trace or else on generated prompts."""
    races = [race for race in RACES if race[1].cache in peers]
    runs = [run for race in races for run in race[:2]]
    runs += [sized for run in SCALED for sized in (run, run.enlarged())]
    reports = measure(dict.fromkeys([*runs, *BYTE_BUDGETS]), trace, rounds)
    return [*_against_peers(races, reports), *_against_itself(reports)]


def measure(runs: Collection[Run], trace: Path | None, rounds: int) -> Reports:
    """Return each run's report of each round. Memory is the same in all, and is measured first."""
    reports: Reports = {run: [] for run in runs}
    with ExitStack() as stack:
        caches = dict.fromkeys(run.cache for run in runs)
        drivers = {cache: stack.enter_context(_start(cache, trace)) for cache in caches}
        for driver in drivers.values():
            _answer(driver)  # Its version. No job is timed while a driver is starting.
        timed = [run for run in runs if run.job.kind != "memory"]
        for run in [*(run for run in runs if run not in timed), *timed * rounds]:
            print(json.dumps(run.job), file=drivers[run.cache].stdin, flush=True)
            reports[run].append(json.loads(_answer(drivers[run.cache])))
    return reports


def _start(cache: str, trace: Path | None) -> "subprocess.Popen[str]":
    python = sys.executable
    if cache in PEERS:
        python = subprocess.check_output(ROOT / "benches/peers/install", text=True).strip()
    command = [
        python,
        "-m",
        f"benches.peers.{cache}_bookkeeping",
        *([trace.resolve()] if trace else []),
    ]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, text=True)


def _answer(driver: "subprocess.Popen[str]") -> str:
    assert driver.stdout is not None
    if line := driver.stdout.readline():
        return line
    raise subprocess.CalledProcessError(driver.wait(), driver.args)


def _against_peers(
    races: Iterable[tuple[Run, Run, float | None]], reports: Reports
) -> Iterator[Row]:
    for our_run, their_run, target in races:
        key, text = ("bytes", _bytes) if our_run.job.kind == "memory" else ("us", _us)
        ours, theirs = (_best(reports[run], key) for run in (our_run, their_run))
        peer, ratio = NAMES[their_run.cache], theirs[key] / ours[key]
        rounds = zip(reports[our_run], reports[their_run], strict=True)
        spread = spread_of(other[key] / own[key] for own, other in rounds)
        figures = text(ours[key]), text(theirs[key])
        yield Row(WORK[our_run], peer, ratio, target, *figures, spread=spread)
        if our_run == admit("list"):
            rates = ours["hit_rate"], theirs["hit_rate"]
            yield Row(
                "Hit rate", peer, rates[0] / rates[1], None, *(f"{rate:.2%}" for rate in rates)
            )


def _against_itself(reports: Reports) -> Iterator[Row]:
    def time_us(run: Run) -> float:
        return _best(reports[run], "us")["us"]

    def bounded(work: str, against: str, ours_us: float, base_us: float, limit: float) -> Row:
        return Row(work, against, ours_us / base_us, limit, _us(ours_us), _us(base_us), True)

    adaptive = admit("adaptive")
    yield bounded(WORK[adaptive], '`"lru"`', time_us(adaptive), time_us(admit("array")), 2)
    for run in SCALED:
        large = run.enlarged()
        yield bounded(_work(large), "The usual pool", time_us(large), time_us(run), 1.5)
    for run in [*ADMISSIONS, admit("array").enlarged()]:
        work, best = f"{_work(run)}, slowest in 1,000", _best(reports[run], "tail")
        mean_us = best["tail_us"] / best["tail"]
        yield bounded(work, "The mean for its length", best["tail_us"], mean_us, 10)
    for run, budget in BYTE_BUDGETS.items():
        size = _best(reports[run], "bytes")["bytes"]
        yield Row(WORK[run], "Its budget", size / budget, 1, _bytes(size), _bytes(budget), True)


def _work(run: Run) -> str:
    usual = Run(run.cache, run.job._replace(pool_tokens=POOL_TOKENS))
    return WORK[run] if run == usual else f"{WORK[usual]}, 10 times the pool"


def _best(rounds: list[Report], key: str) -> Report:
    return min(rounds, key=itemgetter(key))


def _us(time_us: float) -> str:
    return f"{time_us:,.0f} µs" if time_us >= 100 else f"{time_us:.1f} µs"


def _bytes(size: float) -> str:
    return f"{size:.0f} B"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, help="a Mooncake trace, plain or xz")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    args = parser.parse_args()
    show(rows(args.trace, args.peers, args.rounds))


if __name__ == "__main__":
    main()
