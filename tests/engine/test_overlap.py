"""Overlap changes no answer, and the way of a token through the engine stays short."""

import asyncio
import math
import pickle
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest

import kvgrove as kg
from kvgrove.runner.model_runner import ModelRunner
from tests.layers.support import FULL, STATE, Mixed, window
from tests.support import Checksum, Gate, greedy, new_engine, random_tokens, until

LAYERS = {"full": [FULL], "window": [FULL, window(6)], "recurrent": [FULL, STATE]}


class StepCounter(kg.BaseResourceManager):
    """Notes how many steps have been prepared and have not ended."""

    supports_overlap = True
    open_steps = most_open_steps = 0

    def get_max_resource_count(self):
        return 0

    def get_needed_resource_to_completion(self, request):
        return 0

    def prepare_resources(self, batch):
        self.open_steps += 1
        self.most_open_steps = max(self.most_open_steps, self.open_steps)

    def update_resources(self, batch):
        self.open_steps -= 1

    abort_resources = update_resources


def prompt(count, seed):
    return random_tokens(count, seed, Checksum.vocab_size)


DECODINGS = [
    greedy(30),
    greedy(1),
    greedy(40, eos_token_ids=range(6)),
    greedy(9, logprobs=2, prompt_logprobs=1),
    kg.Sampling(max_tokens=25, seed=1, top_p=0.8, frequency_penalty=1, repetition_penalty=1.5),
    kg.Sampling(max_tokens=20, seed=2, n=3, eos_token_ids=range(4), logprobs=0),
    kg.BeamSearch(width=3, max_tokens=8),
]


async def mixed_answers(engine):
    requests = (
        engine.generate(prompt(20, index % 3) + prompt(3 * index + 1, index), decoding)
        for index, decoding in enumerate(DECODINGS * 2)
    )
    return [
        (result.prompt_logprobs, [(out.token_ids, out.finish_reason) for out in result.outputs])
        for result in await asyncio.gather(*requests)
    ]


@pytest.mark.parametrize("layers", LAYERS)
@pytest.mark.parametrize(
    "sizes",
    [{"max_tokens": 2048}, {"max_tokens": 128}, {"max_tokens": 128, "host_bytes": "1MiB"}],
    ids=["roomy", "recompute", "swap"],
)
async def test_answers_are_the_same_with_and_without_overlap(device, layers, sizes):
    model, answers = Mixed(LAYERS[layers], device), []
    for overlap in False, True:
        counter = StepCounter()
        engine = kg.Engine(
            model,
            cache=kg.CacheConfig(tokens_per_block=4, **sizes),
            scheduler=kg.SchedulerConfig(max_step_tokens=24, overlap=overlap),
            resources=[counter],
        )
        async with engine:
            answers.append(await mixed_answers(engine))
            assert engine.cache.stats().live_bytes == 0
        assert counter.most_open_steps == 1 + overlap
        assert (engine.stats().preemptions > 0) == (sizes["max_tokens"] == 128)
    assert answers[0] == answers[1]
    assert answers[1][0][1] == [(model.expected(prompt(20, 0) + prompt(1, 0), 30), "length")]


async def test_overlap_is_the_default_except_on_the_cpu_or_beside_an_unaware_manager(device):
    unaware = StepCounter()
    unaware.supports_overlap = False
    for counter, overlap, steps in (
        (StepCounter(), None, 1 if device.type == "cpu" else 2),
        (unaware, True, 1),
    ):
        async with new_engine(Checksum(device), resources=[counter], overlap=overlap) as engine:
            await engine.generate([1, 2], greedy(5))
        assert counter.most_open_steps == steps


async def test_the_model_sees_real_tokens_and_none_past_max_tokens(device):
    seen = []
    model = Checksum(device, lambda step: seen.extend(step.tokens.tolist()))
    async with new_engine(model, overlap=True) as engine:
        await engine.generate([1, 2, 3], greedy(6))
    assert seen == [1, 2, 3, *model.expected([1, 2, 3], 5)]


async def test_the_row_after_an_eos_is_dropped_and_not_counted(device):
    model = Checksum(device)
    answer = model.expected([1, 2, 3], 3)
    async with new_engine(model, overlap=True) as engine:
        result = await engine.generate([1, 2, 3], greedy(20, eos_token_ids=answer[-1]))
        assert result.outputs[0].token_ids == answer
        assert (model.calls, engine.stats().computed_tokens) == (4, 5)
        assert engine.cache.stats().live_blocks == 0


@pytest.mark.parametrize("fault", ["exception", "NaN"])
async def test_a_fault_in_the_row_after_an_eos_fails_no_other_sample(device, fault):
    class Allergic(Checksum):
        def __call__(self, step):
            logits, is_eos = super().__call__(step), step.tokens[step.logit_rows] < 8
            assert fault != "exception" or not is_eos.any()
            return logits.masked_fill(is_eos[:, None], math.nan)

    options, answers = kg.Sampling(max_tokens=20, n=4, seed=0, eos_token_ids=range(8)), []
    for overlap in False, True:
        async with new_engine(Allergic(device), overlap=overlap) as engine:
            result = await engine.generate([9], options)
        answers.append([output.token_ids for output in result.outputs])
    assert answers[0] == answers[1]
    assert len({len(answer) for answer in answers[0]}) > 2
    with pytest.raises(kg.ModelError):  # The same row counts if the sample goes on.
        async with new_engine(Allergic(device), overlap=True) as engine:
            await engine.generate([9], replace(options, eos_token_ids=range(4)))


async def test_a_cancelled_request_keeps_its_blocks_until_both_its_steps_have_ended(device):
    gate = Gate(2)
    model = Checksum(device, gate)
    async with new_engine(model, overlap=True) as engine:
        cancelled = asyncio.create_task(engine.generate(prompt(40, 1), greedy(50)))
        other = asyncio.create_task(engine.generate(prompt(5, 2), greedy(8)))
        await until(lambda: gate.reached)
        cancelled.cancel()
        await until(lambda: engine.stats().running == 1)
        assert engine.cache.stats().live_blocks == 4
        gate.open()
        assert (await other).outputs[0].token_ids == model.expected(prompt(5, 2), 8)
        await asyncio.wait([cancelled])
        assert engine.cache.stats().live_blocks == 0


async def test_all_that_crosses_to_the_runner_and_back_pickles(device, monkeypatch):
    execute = ModelRunner.execute

    def in_another_process(runner, batch):
        output = execute(runner, pickle.loads(pickle.dumps(batch)))
        return pickle.loads(pickle.dumps(output() if callable(output) else output))

    answers = []
    for _ in range(2):
        for options in {"speculative": kg.NGramDraft()}, {"connector": kg.KVConnector()}, {}:
            config = kg.SchedulerConfig(overlap=True)
            model, cache = Mixed([FULL, STATE], device), kg.CacheConfig(max_tokens=2048)
            async with kg.Engine(model, cache=cache, scheduler=config, **options) as engine:
                answers.append(await mixed_answers(engine))
                trie = kg.TokenTrie([[1, 2], [1, 3, 4], [5]])
                result = await engine.generate([7], kg.BeamSearch(width=3, allowed=trie))
                assert {output.entry for output in result.outputs} == {0, 1, 2}
        monkeypatch.setattr(ModelRunner, "execute", in_another_process)
    assert all(answer == answers[0] for answer in answers)


async def test_a_streamed_greedy_token_passes_through_few_files_and_functions():
    package, calls = str(Path(kg.__file__).parent), set()
    is_counting = False

    def note(frame, event, _):
        code = frame.f_code
        is_ours = code.co_filename.startswith(package) and not code.co_name.startswith("<")
        if is_counting and event == "call" and is_ours:
            calls.add((code.co_filename, code.co_qualname))

    threading.setprofile(note)
    sys.setprofile(note)
    try:
        async with new_engine(Checksum()) as engine, engine.stream([1, 2], greedy(12)) as deltas:
            for index in range(12):
                is_counting = index in (4, 5, 6)
                await anext(deltas)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    assert 5 < len({file for file, _ in calls}) <= 20, sorted(calls)
    assert len(calls) <= 55, sorted(calls)
