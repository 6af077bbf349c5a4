"""Callers who wait for their answers, in virtual time."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import kvgrove as kg
from kvgrove.replay.callers import AGENT, Turn
from kvgrove.replay.closed_loop import TOKEN_BYTES, Run, simulate
from kvgrove.replay.simulated_engine import StepCost

POOL = 8192
AGENTS = Run(
    callers=[AGENT.scaled(256)] * 48,
    cache=kg.CacheConfig(max_tokens=POOL, host_bytes=POOL // 2 * TOKEN_BYTES),
    cost=StepCost().scaled(256),
    warm_up_s=100,
    duration_s=400,
)


class TwoTurns:
    def conversation(self, rng):
        tokens = np.array([rng.randrange(10**9) for _ in range(125)], np.int32)
        return [Turn(tokens[:100], tokens[100:103], 7), Turn(tokens[:123], tokens[123:], 1000)]


@pytest.mark.parametrize("overlap", [False, True])
def test_latencies_are_the_sum_of_the_steps_costs(overlap):
    run = Run(
        callers=[TwoTurns()],
        cache=kg.CacheConfig(max_tokens=POOL),
        scheduler=kg.SchedulerConfig(overlap=overlap),
        cost=StepCost(step_s=1, computed_token_s=0.1, context_token_s=0.001),
        warm_up_s=0,
        duration_s=100,
    )
    first, second = simulate(run).turns
    assert (first.cached_tokens, second.cached_tokens) == (0, 102)
    assert first.ended_s == pytest.approx(3 + 0.1 * 102 + 0.001 * (100 + 101 + 102))
    assert second.asked_s == pytest.approx(first.ended_s + 7)
    assert second.ended_s - second.asked_s == pytest.approx(2 + 0.1 * 22 + 0.001 * (123 + 124))


def test_a_run_repeats_exactly_and_depends_on_its_seed():
    outcome = simulate(AGENTS)
    assert simulate(AGENTS) == outcome != simulate(replace(AGENTS, seed=2))


def test_a_rewritten_history_hits_up_to_the_rewritten_part():
    caller = replace(AGENT, rewritten_tokens=1).scaled(256)
    turns = simulate(replace(AGENTS, callers=[caller], warm_up_s=0, duration_s=100)).turns
    assert turns[1].cached_tokens == turns[0].prompt_tokens - 1


def test_windows_and_recurrent_layers_are_simulated():
    layers = [kg.Attention(1, 1), kg.Attention(1, 1, window=32), kg.Recurrent([[8]], [torch.float])]
    outcome = simulate(replace(AGENTS, callers=AGENTS.callers[:4], layers=layers))
    full = simulate(replace(AGENTS, callers=AGENTS.callers[:4]))
    assert 0.5 < outcome.figures().hit_rate < full.figures().hit_rate
