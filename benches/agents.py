"""Agents that outgrow the cache, with and without admission by conversation, in virtual time.

    python -m benches.agents [--seeds N] [--variations]

The real scheduler and cache run under a cost model of the step, so a run repeats exactly on any
machine. One token stands for 64, and one step for 64 steps. Both sides get the same callers with
the same seeds. A row has the mean ratio over the seeds, or the highest for the worst latency.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean

import torch

import kvgrove as kg
from benches.table import Row, show
from kvgrove.layers import Layer
from kvgrove.replay.callers import AGENT, CHAT, SINGLE, GeneratedCaller, LogNormal
from kvgrove.replay.closed_loop import LAYERS, TOKEN_BYTES, Figures, Run, simulate
from kvgrove.replay.simulated_engine import StepCost

SCALE, POOL_TOKENS = 64, 1 << 21
WITHOUT = "no admission by conversation"

WINDOW = kg.Attention(1, 1, window=1024 // SCALE)
STATE = kg.Recurrent([[2 * 3072 // SCALE]], [torch.float32])
"""A state takes as much memory as 3,072 tokens."""


@dataclass(frozen=True, kw_only=True)
class Case:
    """Sizes are in real tokens."""

    load: float = 0
    """The callers' histories together, in pools. Without it, there are `count` callers."""

    count: int = 0
    caller: GeneratedCaller = AGENT
    pool_tokens: int = POOL_TOKENS
    host_pools: int = 0
    cost: StepCost = StepCost()  # noqa: RUF009 (It is frozen.)
    layers: Sequence[Layer] = LAYERS
    hints: bool = False


VARIATIONS = {
    "half the first prompt": Case(
        caller=replace(AGENT, first_tokens=AGENT.first_tokens.times(0.5))
    ),
    "twice the turn": Case(
        caller=replace(
            AGENT,
            added_tokens=AGENT.added_tokens.times(2),
            output_tokens=AGENT.output_tokens.times(2),
        )
    ),
    "even pauses and answers": Case(
        caller=replace(
            AGENT, pause_s=LogNormal(20, 0.1, 300), output_tokens=LogNormal(300, 0.1, 1000)
        )
    ),
    "half the pool": Case(pool_tokens=POOL_TOKENS // 2),
    "twice the pool": Case(pool_tokens=POOL_TOKENS * 2),
    "25 µs a token": Case(cost=StepCost(computed_token_s=25e-6)),
    "100 µs a token": Case(cost=StepCost(computed_token_s=100e-6)),
    "20 ms a step": Case(cost=StepCost(step_s=20e-3)),
    "hints": Case(hints=True),
}


@cache
def measure(case: Case, seeds: int, admits: bool) -> list[Figures]:
    caller, tokens = case.caller.scaled(SCALE), case.pool_tokens // SCALE
    count = case.count or round(case.load * tokens / caller.mean_tokens())
    if WINDOW in case.layers:
        # Both layers share a pool, which holds as many tokens and the windows of those that fit.
        tokens = (tokens + round(count / case.load) * 3 * WINDOW.window) // 2
    run = Run(
        callers=[caller] * count,
        cache=kg.CacheConfig(max_tokens=tokens, host_bytes=case.host_pools * tokens * TOKEN_BYTES),
        cost=case.cost.scaled(SCALE),
        # With overlap, a new request would wait for a further step, which here stands for 64.
        scheduler=kg.SchedulerConfig(admit_conversations=admits, overlap=False),
        layers=case.layers,
        hints=case.hints and admits,
    )
    return [simulate(replace(run, seed=seed)).figures() for seed in range(1, seeds + 1)]


def compare(work: str, case: Case, seeds: int, target: float | None) -> Iterator[Row]:
    sides = measure(case, seeds, True), measure(case, seeds, False)
    pairs = list(zip(*sides, strict=True))
    rates = (
        f"{fmean(run.turns_per_s for run in side):.2f} turns/s, "
        f"{fmean(run.hit_rate for run in side):.0%} hit"
        for side in sides
    )
    gain = fmean(ours.turns_per_s / theirs.turns_per_s for ours, theirs in pairs)
    yield Row(work, WITHOUT, gain, target, *rates)
    waits = [(ours.worst_latency_s, theirs.worst_latency_s) for ours, theirs in pairs]
    ours_s, theirs_s = max(waits, key=lambda pair: pair[0] / pair[1])
    figures = f"{ours_s:.0f} s", f"{theirs_s:.0f} s"
    yield Row(f"{work}, worst latency", WITHOUT, ours_s / theirs_s, 2, *figures, at_most=True)


def compare_hybrid(name: str, case: Case, layers: tuple[Layer, ...], seeds: int) -> Row:
    ours, theirs = (
        fmean(run.hit_rate for run in measure(side, seeds, True))
        for side in (replace(case, layers=(*LAYERS, *layers)), case)
    )
    work = f"Agents at {case.load:g} pools, {name}"
    return Row(work, "full attention", ours / theirs, 0.9, f"{ours:.0%} hit", f"{theirs:.0%} hit")


def rows(args: argparse.Namespace) -> list[Row]:
    cases: list[tuple[str, Case, float | None]] = [
        ("Agents at 2 pools", Case(load=2), 2.6),
        ("Agents at 4 pools", Case(load=4), 2.6),
        ("Agents at 4 pools, with a host tier of 2", Case(load=4, host_pools=2), None),
        ("Agents at half a pool", Case(load=0.5), 0.98),
        ("Agents at 1 pool", Case(load=1), 0.98),
        ("200 chats", Case(caller=CHAT, count=200), 0.98),
        ("100 callers of single requests", Case(caller=SINGLE, count=100), 0.98),
    ]
    for name, case in VARIATIONS.items() if args.variations else ():
        cases += [(f"{load} pools, {name}", replace(case, load=load), 2.6) for load in (2, 4)]
    table = [row for work, case, target in cases for row in compare(work, case, args.seeds, target)]
    for load in 2, 4:
        table.append(compare_hybrid("recurrent layers", Case(load=load), (STATE,), args.seeds))
        table.append(compare_hybrid("windows", Case(load=load), (WINDOW,), args.seeds))
        rewritten = Case(load=load, caller=replace(AGENT, rewritten_tokens=4))
        name = "both, with each answer rewritten"
        table.append(compare_hybrid(name, rewritten, (WINDOW, STATE), args.seeds))
    return table


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--variations", action="store_true", help="other turns, pools and costs")
    return parser


if __name__ == "__main__":
    show(rows(parser().parse_args()))
