"""Scores are the model's own, and the context is computed once, however the steps fall."""

import asyncio
import random
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kvgrove as kg
from tests.layers.support import FULL, STATE, Mixed, window
from tests.scoring.support import assert_holds_nothing, assert_scores, choices, least_tokens
from tests.support import Checksum, Gate, advance, greedy, new_engine, random_tokens, span, until
from tests.tiny import tiny_model

CONTEXT = random_tokens(37, 0, Checksum.vocab_size)


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("length", [1, 5, 16, 17, 37])
async def test_the_context_is_computed_once(length, reuse, device):
    model, context = Checksum(device), CONTEXT[:length]
    best = model.expected(context, 4)
    given = [*choices([1, 20, 2, 1]), best, best[:1], best, [*best[:3], best[3] ^ 1]]
    async with new_engine(model, reuse=reuse) as engine:
        scores = await engine.score(context, given)
        assert_scores(scores, model, context, given)
        assert [score.is_greedy for score in scores[4:]] == [True, True, True, False]
        assert scores[4].logprobs is not scores[6].logprobs
        assert engine.stats().computed_tokens == least_tokens(context, given)
        assert engine.stats().steps == 2
        assert_holds_nothing(engine)


async def test_the_context_hits_and_is_hit_within_its_salt():
    given = choices([3, 4])
    async with new_engine(model := Checksum()) as engine:
        first = await engine.score(CONTEXT, given, salt="a")
        again = await engine.score(CONTEXT, given, salt="a")
        other = await engine.score(CONTEXT, given, salt="b")
        assert first == again == other
        assert [scores[0].cached_tokens for scores in (first, again, other)] == [0, 36, 0]
        result = await engine.generate(CONTEXT + given[1], greedy(2), salt="a")
        assert result.cached_tokens == len(CONTEXT) + 3
        assert result.outputs[0].token_ids == model.expected(CONTEXT + given[1], 2)


async def test_calls_that_come_together_share_the_start_of_their_contexts():
    contexts = [[*CONTEXT[:32], last, 1, 2] for last in range(5)]
    async with new_engine(Checksum()) as engine:
        found = await asyncio.gather(*(engine.score(own, [[1, 2], [3]]) for own in contexts))
        assert sorted(scores[0].cached_tokens for scores in found) == [0, 32, 32, 32, 32]


async def test_single_tokens_cost_one_row_however_many_they_are():
    given = [[token] for token in range(Checksum.vocab_size)]
    async with new_engine(model := Checksum(), 48, max_step_tokens=40) as engine:
        scores = await engine.score(CONTEXT, given)
        assert_scores(scores, model, CONTEXT, given)
        assert (engine.stats().steps, engine.stats().computed_tokens) == (1, len(CONTEXT))


@pytest.mark.parametrize(("pool", "step"), [(4096, 8), (96, 2048)], ids=["step", "pool"])
async def test_continuations_that_do_not_fit_together_take_turns(pool, step):
    given = choices([3, 20, 9] * 10)
    async with new_engine(model := Checksum(), pool, max_step_tokens=step) as engine:
        assert_scores(await engine.score(CONTEXT, given), model, CONTEXT, given)
        further_tokens = engine.stats().computed_tokens - least_tokens(CONTEXT, given)
        assert 0 < further_tokens < len(given), "a turn computes the context's last token again"
        assert_holds_nothing(engine)


@pytest.mark.parametrize("seed", range(12))
async def test_random_mixes_with_other_requests_under_pressure(seed, device):
    rng, host_bytes = random.Random(seed), "1MiB" if seed % 2 else 0
    model = Mixed([[FULL], [FULL, window(12)], [window(5), STATE]][seed % 3], device)
    cache = kg.CacheConfig(
        max_tokens=160, tokens_per_block=8, state_slots=rng.choice([4, 12]), host_bytes=host_bytes
    )
    scheduler = kg.SchedulerConfig(
        policy="guaranteed_no_evict" if seed % 5 == 4 else "max_utilization",
        max_step_tokens=rng.choice([5, 16, 200]),
        max_scored_tokens=rng.choice([1, 7, None]),
        overlap=seed % 4 > 1,
    )
    draft = kg.NGramDraft() if seed % 4 == 1 else None

    async def ask(index):
        context = CONTEXT[: rng.randrange(30)] + choices([rng.randint(1, 20)], index)[0]
        if index % 3:
            given = choices([rng.randint(1, 30) for _ in range(rng.randint(1, 7))], index)
            assert_scores(await engine.score(context, given), model, context, given)
        else:
            result = await engine.generate(context, greedy(50, prompt_logprobs=0))
            assert result.outputs[0].token_ids == model.expected(context, 50)
            (score,) = await engine.score(context[:1], [[*context[1:], 0]])
            assert score.logprobs[:-1] == result.prompt_logprobs[1:]

    async with kg.Engine(model, cache=cache, scheduler=scheduler, speculative=draft) as engine:
        await asyncio.gather(*map(ask, range(15)))
        assert not (scheduler.policy == "guaranteed_no_evict" and engine.stats().preemptions)
        assert_holds_nothing(engine)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("call", [1, 3, 4, 6])
async def test_a_cancelled_call_holds_nothing(call, overlap):
    model, given = Checksum(hook=(gate := Gate(call))), choices([30, 20, 10])
    async with new_engine(model, max_step_tokens=16, overlap=overlap) as engine:
        task = asyncio.create_task(engine.score(CONTEXT, given))
        await until(lambda: gate.reached)
        task.cancel()
        await until(lambda: not engine.stats().running)
        gate.open()
        with pytest.raises(asyncio.CancelledError):
            await task
        await until(lambda: not engine.cache.stats().live_blocks)
        assert_scores(await engine.score(CONTEXT, given), model, CONTEXT, given)
        assert_holds_nothing(engine)


@pytest.mark.parametrize("overlap", [False, True])
async def test_a_continuation_that_breaks_the_model_fails_its_call_alone(overlap):
    def fail(step):
        if ((step.tokens == 60) & (step.positions == len(CONTEXT) + 9)).any():
            raise RuntimeError("a bad token")

    model, good = Checksum(hook=fail), [span(1, 20), span(21, 30)]
    async with new_engine(model, max_step_tokens=16, overlap=overlap) as engine:
        calls = (engine.score(CONTEXT, given) for given in ([[1, 2], [60] * 20], good))
        error, scores = await asyncio.gather(*calls, return_exceptions=True)
        assert isinstance(error, kg.ModelError)
        assert_scores(scores, model, CONTEXT, good)
        assert_holds_nothing(engine)


async def test_a_recompute_scores_everything_under_the_new_weights():
    old, new, given = tiny_model("llama"), tiny_model("llama", seed=1), choices([1, 2, 200])
    options = {"cache": kg.CacheConfig(max_tokens=512), "model_id": "old"}
    scheduler = kg.SchedulerConfig(max_scored_tokens=2)
    async with kg.Engine.from_pretrained(old, scheduler=scheduler, **options) as engine:
        assert (await engine.score(CONTEXT, [[1]]))[0].model_id == "old"
        task = asyncio.create_task(engine.score(CONTEXT, given))
        while engine.stats().steps < 5:  # noqa: ASYNC110
            await asyncio.sleep(0)
        await engine.update_weights(new.state_dict(), model_id="new", running="recompute")
        assert_scores(scores := await task, new, CONTEXT, given)
        assert {score.model_id for score in scores} == {"new"}


async def test_without_room_there_is_an_error_and_no_partial_score(monkeypatch):
    monkeypatch.setattr("kvgrove.scheduler.blocked.BLOCKED_TIMEOUT_S", 0.05)
    async with new_engine(Checksum(), 128) as engine:
        with engine.cache.open(span(1, 60), salt="outside") as seq:
            advance(engine.cache, seq)
            with pytest.raises(kg.CacheFullError, match="outside the engine"):
                await engine.score(CONTEXT, choices([1, 50]))
        assert_holds_nothing(engine)


@pytest.mark.parametrize(
    ("context", "given", "error", "text"),
    [
        ([], [[1]], kg.InvalidArgumentError, "empty"),
        ([1], [[1], []], kg.InvalidArgumentError, "continuation 1 has no tokens"),
        ([1], [[1], [61]], kg.InvalidArgumentError, "continuation 1 has the token id 61"),
        ([1], [[-1]], kg.InvalidArgumentError, "token ids"),
        ([1], [1, 2], kg.ArgumentTypeError, "all lists of token ids"),
        ([1], ["a", [1]], kg.ArgumentTypeError, "all texts"),
        ([1], "yes", kg.ArgumentTypeError, "must be a list"),
        ([1], ["yes"], kg.InvalidArgumentError, "needs a tokenizer"),
        ([1], [[1]] * (2**16 + 1), kg.RequestTooLargeError, "65,537 continuations"),
        ([1] * 50, [[1], [1] * 51], kg.RequestTooLargeError, "max_model_len is 100"),
        ([1] * 50, [[1], [1] * 16], kg.RequestTooLargeError, "continuation of 16 needs 5 blocks"),
    ],
)
async def test_bad_input_is_refused_before_any_step(context, given, error, text):
    async with new_engine(model := Checksum(), 64, max_model_len=100) as engine:
        with pytest.raises(error, match=text):
            await engine.score(context, given)
        assert await engine.score([1], []) == []
        assert model.calls == 0


async def test_a_token_without_a_logit_is_refused_by_a_model_that_names_no_vocabulary():
    (model := Checksum()).vocab_size = None
    async with new_engine(model) as engine:
        with pytest.raises(kg.InvalidArgumentError, match="a continuation has the token id 61"):
            await engine.score(CONTEXT, [[1, 2], [3, 61]])
        assert_holds_nothing(engine)


class PeakMemory(TorchDispatchMode):
    """Measures the most bytes that the tensors made in a thread have at one time."""

    def __init__(self):
        super().__init__()
        self._live, self.peak_bytes = weakref.WeakValueDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self._live[result.data_ptr()] = result.untyped_storage()
            sizes = {storage.data_ptr(): storage.nbytes() for storage in self._live.values()}
            self.peak_bytes = max(self.peak_bytes, sum(sizes.values()))
        return result


class Wide:
    """A model with a large vocabulary. It starts `memory` in the runner's thread, for good."""

    layers, vocab_size = (kg.Attention(1, 1),), 1 << 17

    def __init__(self):
        self.memory = None

    def __call__(self, step):
        self.memory = self.memory or PeakMemory().__enter__()
        return torch.zeros(len(step.logit_rows), self.vocab_size)


@pytest.mark.parametrize("call", ["score", "prompt_logprobs"])
async def test_memory_does_not_grow_with_tokens_times_vocabulary(call):
    tokens, step_bytes = [1] * 1024, 4 * 2**24
    async with kg.Engine(
        model := Wide(), cache=kg.CacheConfig(max_tokens=4096), device="meta"
    ) as engine:
        if call == "score":
            await engine.score([0], [tokens])
        else:
            await engine.generate(tokens, greedy(1, prompt_logprobs=2))
    assert 8 * step_bytes == len(tokens) * model.vocab_size * 4
    assert step_bytes <= model.memory.peak_bytes < 1.25 * step_bytes
