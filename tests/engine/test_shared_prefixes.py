"""Rows that share a prefix read it once, in whatever order their requests came."""

import asyncio
import random
from functools import cache
from itertools import combinations

import numpy as np
import pytest

import kvgrove as kg
from tests.support import Checksum, advance, greedy, random_tokens, small_cache, until

BLOCK = 16
MIN_SHARED_BLOCKS = 4


def text(length, seed):
    return random_tokens(length, seed, Checksum.vocab_size)


def nested_prompts(count, seed):
    """Prompts that each continue the start of an earlier one, or of none, in a random order."""
    rng, prompts = random.Random(seed), [[]]
    for index in range(count):
        earlier = rng.choice(prompts)
        start = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])]
        prompts.append(start + text(rng.choice([20, 70, 150]), 1000 * seed + index))
    return rng.sample(prompts[1:], count)


class SeenStep:
    """What a step's model sees of its rows, and what any grouping of them would save."""

    def __init__(self, step):
        self.ranges = step.metadata.shared_prefixes[0].tolist()
        self.queries = np.diff(step.query_starts.tolist())
        self.table, self.lengths = np.array(step.block_table(0).tolist()), step.seq_lens.tolist()

    def common_blocks(self, rows):
        if any(self.queries[row] > 1 for row in rows):
            return 0
        before_queries = (min(self.lengths[row] for row in rows) - 1) // BLOCK
        table = self.table[list(rows), :before_queries]
        blocks = int((table == table[0]).all(0).cumprod().sum())
        return blocks if blocks >= MIN_SHARED_BLOCKS else 0

    def saved_by(self, rows):
        return (len(rows) - 1) * self.common_blocks(rows)

    def saved(self):
        """Check the step's ranges, and return the reads of blocks that they save."""
        end = 0
        for first, rows, tokens in self.ranges:
            assert first >= end
            assert rows > 1
            end = first + rows
            assert 0 < tokens == BLOCK * self.common_blocks(range(first, end))
        return sum((rows - 1) * tokens // BLOCK for _, rows, tokens in self.ranges)

    def most_saved_by_neighbours(self):
        best = [0]
        for end in range(1, len(self.lengths) + 1):
            best.append(max(best[at] + self.saved_by(range(at, end)) for at in range(end)))
        return best[-1]

    def most_saved(self):
        """Try every partition of the rows."""
        saved_by = cache(self.saved_by)

        @cache
        def best(rows):
            return max(
                (
                    saved_by((rows[0], *others))
                    + best(tuple(row for row in rows[1:] if row not in others))
                    for size in range(len(rows))
                    for others in combinations(rows[1:], size)
                ),
                default=0,
            )

        return best(tuple(range(len(self.lengths))))


async def steps_of(device, prompts, max_tokens, speculative=None, **scheduler):
    """Start the prompts in their order, check the answers, and return what the model saw."""
    steps = []
    model = Checksum(device, hook=lambda step: steps.append(SeenStep(step)))
    async with kg.Engine(
        model,
        cache=kg.CacheConfig(max_tokens=8192),
        scheduler=kg.SchedulerConfig(**scheduler),
        speculative=speculative,
    ) as engine:
        async with engine.paused():
            tasks = [asyncio.create_task(engine.generate(p, greedy(max_tokens))) for p in prompts]
            await until(lambda: engine.stats().waiting == len(tasks))
        results = await asyncio.gather(*tasks)
    answers = [result.outputs[0].token_ids for result in results]
    assert answers == [model.expected(prompt, max_tokens) for prompt in prompts]
    return steps


@pytest.mark.parametrize("overlap", [False, True])
async def test_interleaved_prefixes_are_each_read_once(device, overlap):
    systems = [text(length, length) for length in (64, 0, 96, 160)]
    prompts = [systems[index % 4] + text(5, index) for index in range(12)]
    steps = await steps_of(device, prompts, 24, overlap=overlap)
    for step in steps[6:20]:
        assert sorted(shared[1:] for shared in step.ranges) == [[3, 64], [3, 96], [3, 160]]


async def test_a_long_prefix_of_a_few_is_cut_out_of_a_short_one_of_all(device):
    system, document = text(64, 0), text(320, 1)
    prompts = [system + (document if index % 2 else []) + text(5, index) for index in range(2, 7)]
    steps = await steps_of(device, prompts, 12)
    assert sorted(shared[1:] for shared in steps[6].ranges) == [[2, 384], [3, 64]]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("step_tokens", [100, 2048])
async def test_no_grouping_of_a_steps_rows_saves_more(device, step_tokens, overlap):
    options, steps = {"max_step_tokens": step_tokens, "overlap": overlap}, []
    for seed in range(4):
        steps += await steps_of(device, nested_prompts(7, seed), 12, **options)
    assert [step.saved() for step in steps] == [step.most_saved() for step in steps]
    assert any(step.ranges and step.queries.max() > 1 for step in steps)


async def test_rows_with_drafts_do_not_part_the_others(device):
    system = text(96, 0)
    prompts = [system + text(5, index) for index in range(1, 8)]
    steps = await steps_of(device, prompts, 30, kg.NGramDraft())
    assert [step.saved() for step in steps] == [step.most_saved() for step in steps]
    assert any(step.ranges and step.queries.max() > 1 for step in steps[4:])


async def test_rows_that_share_nothing_keep_their_order(device):
    lengths = [90, 70, 110, 80]
    steps = await steps_of(device, [text(length, length) for length in lengths], 4)
    assert [step.ranges for step in steps] == [[]] * 4
    assert steps[1].lengths == [length + 1 for length in lengths]


@pytest.mark.parametrize("seed", range(20))
def test_rows_in_a_callers_order_get_the_best_ranges(seed):
    manager, prompts = small_cache(1024, BLOCK), nested_prompts(16, seed)
    seqs = [manager.open(prompt) for prompt in (sorted(prompts) if seed % 2 else prompts)]
    for seq in seqs:
        advance(manager, seq, [1])
    with manager.prepare(seqs) as step:
        seen = SeenStep(step)
    assert seen.saved() == seen.most_saved_by_neighbours()
