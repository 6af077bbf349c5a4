"""Sampling on the device, against torch on the CPU. These run on a GPU, and in the emulator."""

import asyncio
import contextlib
import math

import numpy as np
import pytest
import torch

import kvgrove as kg
from kvgrove.models import cpu_linear, gpu_fused
from kvgrove.sampling import backends
from kvgrove.sampling.backends import load_kernel
from kvgrove.sampling.ops import Draw, Mask
from tests.grammars import support as grammars
from tests.grammars.test_errors import assert_each_fails_alone
from tests.kernels.conftest import long_run, uses_cuda
from tests.support import greedy, random_tokens, until
from tests.tiny import tiny_model

VOCABULARY = 700


@pytest.fixture
def on_gpu(device, pytestconfig, monkeypatch):
    """Return a context in which `device` is a GPU. Outside it, the CPU is itself."""
    if not uses_cuda(device, pytestconfig):
        pytest.skip("needs --device cuda; test_emulator.py runs it without a GPU")

    @contextlib.contextmanager
    def on_gpu():
        with monkeypatch.context() as patches:
            if device.type != "cuda":
                from tests.cuda.emulator import graphs

                graphs.install(patches)
            yield patches

    return on_gpu


@pytest.fixture
def emulated(device, on_gpu):
    if device.type == "cuda":
        pytest.skip("needs the emulator")
    with on_gpu() as patches:
        yield patches


def choose(logits, draws):
    return backends.choose(logits, draws, {})[0]


class Bigram:
    """Its logits depend on a token and its position. It writes the token's `values` as K and V."""

    layers = (kg.Attention(1, 4),)
    vocab_size = VOCABULARY

    def __init__(self, device="cpu", period=3):
        self.device, self._period = torch.device(device), period
        generator = torch.Generator().manual_seed(0)
        self.table = 3 * torch.randn(VOCABULARY + period, VOCABULARY, generator=generator)
        self.table = self.table.to(device)
        self.values = torch.zeros(VOCABULARY, 1, 4, device=device)

    def __call__(self, step):
        values = self.values[step.tokens]
        step.write(0, values, values)
        return self.table[(step.tokens + step.positions % self._period)[step.logit_rows]]


def new_engine(model, max_tokens=4096, overlap=True, max_step_tokens=512, **options):
    cache = kg.CacheConfig(max_tokens=max_tokens, tokens_per_block=4)
    scheduler = kg.SchedulerConfig(overlap=overlap, max_step_tokens=max_step_tokens)
    return kg.Engine(model, cache=cache, scheduler=scheduler, **options)


SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "logprobs": 2, "logprobs_mode": "sampled"},
    {"logprobs": 0},
    {"temperature": 1e-60, "logprobs": 3},
    {"temperature": 4, "top_k": 40},
    {"top_k": 10**12, "top_p": 1e-60},
    {"temperature": 2, "top_p": 0.7},
    {"temperature": 9, "top_k": 200, "top_p": 0.9, "min_p": 0.3},
    {"top_p": 0.95, "repetition_penalty": 3, "logit_bias": {0: 4.0, 2: -1.0, 10**6: 1.0}},
    {"presence_penalty": -2, "frequency_penalty": 0.5, "min_tokens": 9, "suppress_tokens": [0]},
    {"top_k": 30, "logits_processors": [lambda answer, logits: logits.roll(len(answer) + 1)]},
]


@pytest.mark.parametrize(
    ("dtype", "vocabulary"),
    [(torch.float32, 3), (torch.float16, 257), (torch.float64, 1024), (torch.bfloat16, 40_001)],
)
def test_the_kernel_keeps_and_draws_the_tokens_that_torch_does(device, on_gpu, dtype, vocabulary):
    """Rounded to halves, many logits tie. The rows are strided, and list all tokens that stay."""
    everything = {"logprobs": vocabulary, "logprobs_mode": "sampled"}
    all_options = [
        kg.Sampling(**(own if "logprobs" in own else own | everything)) for own in SETTINGS
    ]
    prompt, answer = np.array([0, 1, 10**6], np.int32), [2, 1, 2]
    draws = [Draw(own, -row, row, prompt, answer, [1]) for row, own in enumerate(all_options)]
    for row, size in (1, 4), (2, 20), (6, 5004), (10, 128):  # Some masks end before the logits.
        bits = np.random.default_rng(row).integers(256, size=size, dtype=np.uint8) | 1
        draws[row] = draws[row]._replace(mask=Mask(bits))
    noise = torch.randn(len(draws), vocabulary + 5, generator=torch.Generator().manual_seed(1))
    logits = ((4 * noise).round() / 2).to(dtype)
    logits[3, 1] = 20
    expected_tokens, expected = choose(logits[:, :vocabulary], draws)
    with on_gpu():
        tokens, logprobs = choose(logits.to(device)[:, :vocabulary], draws)
    assert tokens == expected_tokens
    assert logprobs.keys() == expected.keys()
    for row, (logprob, top) in logprobs.items():
        assert logprob == pytest.approx(expected[row][0], abs=1e-4)
        assert np.allclose(list(top.values()), list(expected[row][1].values()), atol=1e-4)
        assert top.keys() == expected[row][1].keys() or len(top) == all_options[row].logprobs


def test_a_vocabulary_with_more_buckets_than_threads(device, on_gpu):
    logits = torch.full((1, 270_000), -torch.inf)
    logits[0, 262_000:] = 0
    draws = [
        Draw(kg.Sampling(logprobs=0, logprobs_mode="sampled"), 0, 0, np.empty(0, np.int32), [])
    ]
    expected = choose(logits, draws)[0]
    with on_gpu():
        tokens, logprobs = choose(logits.to(device), draws)
    assert tokens == expected > [262_144]
    assert logprobs[0][0] == pytest.approx(-math.log(8000), abs=1e-4)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_any_logits_give_a_token_of_the_vocabulary(device, on_gpu, value):
    logits = torch.full((2, 300), value, device=device)
    logits[0, :200] = 0
    options = kg.Sampling(top_k=5, top_p=0.5, repetition_penalty=2, logprobs=2)
    with on_gpu():
        tokens, _ = choose(logits, [Draw(options, 0, 0, np.array([299], np.int32), [1])] * 2)
    assert all(0 <= token < 300 for token in tokens)


DECODINGS = [
    greedy(12),
    greedy(12, eos_token_ids=range(200), min_tokens=3, logprobs=2, prompt_logprobs=1),
    greedy(12, logit_bias={1: 15.0, 2: 14.0}, frequency_penalty=2, prompt_logprobs=0),
    kg.Sampling(max_tokens=12, seed=1, top_p=0.8, logit_bias={5: 14.0}, repetition_penalty=1.5),
    kg.Sampling(max_tokens=6, seed=2, n=2, eos_token_ids=range(150), logprobs=0),
    kg.BeamSearch(width=3, max_tokens=2),
    kg.BeamSearch(width=2, max_tokens=2, allowed=kg.TokenTrie([[1, 2], [1, 3], [5]])),
    kg.BeamSearch(width=3, max_tokens=3),
]


WORDS = kg.Grammar.regex("([a-c]{2} ){2,3}")
REVERSED = [lambda answer, logits: logits.flip(0) if sum(answer) % 2 else logits]
CONSTRAINED = [
    greedy(12, grammar=WORDS, logprobs=2),
    kg.Sampling(max_tokens=12, seed=1, n=2, grammar=WORDS, min_tokens=7, repetition_penalty=2),
    kg.Sampling(max_tokens=6, seed=2, logits_processors=REVERSED, logprobs=1),
    greedy(8, frequency_penalty=1),
    kg.BeamSearch(width=2, max_tokens=3, grammar=WORDS),
]


async def mixed_answers(engine, decodings):
    """Return the tokens and the log-probabilities, each as one list."""
    prompts = (random_tokens(2 + index, index, VOCABULARY) for index in range(len(decodings)))
    tokens, logprobs = [], []
    for result in await asyncio.gather(*map(engine.generate, prompts, decodings)):
        tops = list(result.prompt_top_logprobs or ())
        logprobs += (result.prompt_logprobs or [])[1:]
        for output in result.outputs:
            tokens.append(output.token_ids)
            logprobs += output.logprobs or []
            tops += output.top_logprobs or []
        tokens += [list(top) for top in tops]
        logprobs += [logprob for top in tops for logprob in top.values()]
    assert engine.cache.stats().live_blocks == 0
    return tokens, logprobs


@pytest.mark.parametrize("case", ["overlap", "no overlap", "preemption", "ngrams", "draft model"])
async def test_an_engine_answers_as_on_the_cpu(device, on_gpu, case):
    await compare_with_the_cpu(device, on_gpu, case, DECODINGS)


@pytest.mark.parametrize("case", ["overlap", "draft model"])
async def test_grammars_and_processors_give_the_answers_of_the_cpu(device, on_gpu, case):
    await compare_with_the_cpu(device, on_gpu, case, CONSTRAINED, grammars.byte_tokenizer())


async def test_a_constrained_request_that_cannot_go_on_fails_alone(device, on_gpu):
    with on_gpu():
        async with new_engine(Bigram(device), tokenizer=grammars.byte_tokenizer()) as engine:
            await assert_each_fails_alone(engine)


async def compare_with_the_cpu(device, on_gpu, case, decodings, tokenizer=None):
    async with new_engine(Bigram(), overlap=False, tokenizer=tokenizer) as engine:
        expected_tokens, expected_logprobs = await mixed_answers(engine, decodings)
    options = {
        "no overlap": {"overlap": False},
        "preemption": {"max_tokens": 32, "max_step_tokens": 16},
        "ngrams": {"speculative": kg.NGramDraft()},
        "draft model": {"speculative": kg.ModelDraft(Bigram(device, period=2), 2)},
    }.get(case, {})
    with on_gpu():
        async with new_engine(Bigram(device), tokenizer=tokenizer, **options) as engine:
            tokens, logprobs = await mixed_answers(engine, decodings)
    assert tokens == expected_tokens
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-4)
    stats = engine.stats()
    assert stats.preemptions or case != "preemption"
    assert stats.draft_tokens > stats.accepted_tokens > 0 or "speculative" not in options


async def test_scores_are_those_of_the_cpu_and_have_the_bits_of_sampled_tokens(device, on_gpu):
    prompt = [1, 2, 3]
    sampled = kg.Sampling(max_tokens=6, n=2, seed=0, logprobs=1, logprobs_mode="sampled")
    with on_gpu():
        async with new_engine(Bigram(device), max_step_tokens=6) as engine:
            asked = sampled, greedy(4, logprobs=0), greedy(1, logprobs=0)
            outputs = [own for ask in asked for own in (await engine.generate(prompt, ask)).outputs]
            given = [*(output.token_ids for output in outputs), [7]]
            beside = engine.generate([9], greedy(12))
            scores, result = await asyncio.gather(engine.score(prompt, given), beside)
    assert [score.logprobs for score in scores[:-1]] == [output.logprobs for output in outputs]
    async with new_engine(Bigram()) as engine:
        assert result.outputs == (await engine.generate([9], greedy(12))).outputs
        for score, expected in zip(scores, await engine.score(prompt, given), strict=True):
            assert score.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
            assert score.is_greedy == expected.is_greedy


async def test_no_step_takes_more_scratch_than_one_that_scores_a_prompt(device, on_gpu):
    """Only that step is tried to size the pool. Here 8 samples draw as 7 tokens are scored."""
    options = kg.Sampling(
        max_tokens=3, n=8, seed=0, repetition_penalty=2, logprobs=2, prompt_logprobs=1
    )
    new_empty, scratch_rows = torch.Tensor.new_empty, []

    def noted_new_empty(tensor, size, **options):
        if isinstance(size, tuple) and size[1:] == (VOCABULARY,):
            scratch_rows.append(size[0])
        return new_empty(tensor, size, **options)

    async def answer(model):
        async with new_engine(model, max_step_tokens=8) as engine:
            result = await engine.generate(range(8), options)
        tops = [*result.prompt_top_logprobs, *(t for o in result.outputs for t in o.top_logprobs)]
        tokens = [*(output.token_ids for output in result.outputs), *map(list, tops)]
        logprobs = [logprob for output in result.outputs for logprob in output.logprobs]
        return tokens, [*result.prompt_logprobs[1:], *logprobs]

    expected_tokens, expected_logprobs = await answer(Bigram())
    with on_gpu() as patches:
        patches.setattr(torch.Tensor, "new_empty", noted_new_empty)
        tokens, logprobs = await answer(Bigram(device))
    assert tokens == expected_tokens
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-4)
    assert scratch_rows == [8] * 3


@pytest.mark.parametrize("settings", [{}, {"frequency_penalty": 1, "logprobs": 1}])
async def test_faults_that_show_only_when_the_next_step_runs(device, on_gpu, settings):
    """One request's third logits are NaN, and so are the K and V of another's first new token."""
    model, options, prompts = Bigram(device, period=1), greedy(9, **settings), [[1], [2], [3]]
    with on_gpu():
        async with new_engine(model) as engine:
            results = await asyncio.gather(*(engine.generate(each, options) for each in prompts))
        answers = [result.outputs[0].token_ids for result in results]
        model.table[answers[0][1], 4] = model.values[answers[1][0]] = math.nan
        async with new_engine(model) as engine:
            requests = (engine.generate(prompt, options) for prompt in prompts)
            failed, *results = await asyncio.gather(*requests, return_exceptions=True)
            hits = [engine.cache.match(a + b).tokens for a, b in zip(prompts, answers, strict=True)]
            assert engine.cache.stats().live_blocks == 0
    assert isinstance(failed, kg.ModelError)
    assert "NaN or infinite" in str(failed)
    assert [result.outputs[0].token_ids for result in results] == answers[1:]
    assert max(hits[:2]) <= 2 < 8 <= hits[2]


async def test_a_pass_that_raises_behind_an_unread_step_is_retried(device, on_gpu):
    class Flaky(Bigram):
        calls = 0

        def __call__(self, step):
            self.calls += 1
            if self.calls == 4:
                raise RuntimeError("out of memory")
            return super().__call__(step)

    async def answers(model):
        async with new_engine(model, cuda_graphs=()) as engine:
            results = await asyncio.gather(*(engine.generate([9], own) for own in DECODINGS[2:4]))
        return [result.outputs[0].token_ids for result in results]

    expected = await answers(Bigram())
    with on_gpu():
        assert await answers(Flaky(device)) == expected


async def test_a_fault_that_shows_in_the_wait_closes_the_engine(emulated, request):
    from kvgrove.storage import pool
    from tests.cuda.emulator.host import Event

    driver, gpu = map(request.getfixturevalue, ("emulated_driver", "emulated_gpu"))
    synchronize = Event.synchronize
    emulated.setattr(pool, "require_alive", lambda _: gpu.require_alive())
    try:
        async with new_engine(Bigram()) as engine:
            emulated.setattr(
                Event, "synchronize", lambda own: (driver.emulator_set_fault(700), synchronize(own))
            )
            with pytest.raises(kg.EngineClosedError, match="ILLEGAL_ADDRESS"):
                await engine.generate([1], greedy(5))
    finally:
        driver.emulator_set_fault(0)
    assert engine.cache.stats().live_blocks == 0


def test_the_self_check_catches_a_wrong_kernel(emulated, request, device):
    request.getfixturevalue("plant")("sample.cu", "args.previous_tokens[~entry]", "0")
    with pytest.raises(kg.DeviceError, match="a draw is wrong"):
        load_kernel(device)


MIXES = {
    "greedy": {"temperature": 0},
    "temperature": {},
    "top_p": {"top_k": 50, "top_p": 0.9, "min_p": 0.01},
    "logprobs": {"temperature": 0, "logprobs": 5},
    "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.5, "logit_bias": {1: 2.0}},
}


async def counted_steps(patches, rows, decodings, **options):
    """Return the counts of each step of a Llama in bfloat16, whose requests start together."""
    from tests.cuda.emulator.host import Counter

    patches.setattr(gpu_fused, "runs_on", lambda _: True)
    patches.setattr(cpu_linear, "is_packable", lambda _: False)
    patches.setattr("kvgrove.models.loader.check_against_stock", lambda *_: None)
    counter = Counter(patches)
    async with kg.Engine.from_pretrained(
        tiny_model("llama", num_hidden_layers=1),
        dtype=torch.bfloat16,
        cache=kg.CacheConfig(max_tokens=16_384, reuse=False),
        scheduler=kg.SchedulerConfig(overlap=True),
        cuda_graphs=[rows],
        **options,
    ) as engine:
        async with engine.paused():
            results = asyncio.gather(*(engine.generate([5], decoding) for decoding in decodings))
            await until(lambda: engine.stats().waiting == len(decodings))
        await results
    return counter.steps


def assert_within_budget(step, queued_steps):
    assert (step.replays, step.downloads, step.waits) == (1, 1, [queued_steps])
    assert 0 < len(step.launches) <= 30, step.launches
    assert 1 <= step.uploads <= 2


@pytest.mark.parametrize(
    ("rows", "names"),
    [*((1, [name]) for name in MIXES), (64, [*MIXES]), pytest.param(256, [*MIXES], marks=long_run)],
)
async def test_the_counts_of_a_decode_step(emulated, rows, names):
    decodings = [kg.Sampling(max_tokens=3, **MIXES[names[row % len(names)]]) for row in range(rows)]
    _, steady, _ = await counted_steps(emulated, rows, decodings)
    assert_within_budget(steady, queued_steps=1)


async def test_a_grammar_adds_no_launch_and_waits_only_behind_the_next_pass(emulated):
    """The runner waits for a step's tokens once it has replayed the next step's graph."""
    from tests.cuda.emulator.host import Counter

    emulated.setattr(Counter, "note_wait", lambda own: own.steps[-1].waits.append(own.step.replays))
    steps = []
    for grammar in None, WORDS:
        options = kg.Sampling(max_tokens=3, grammar=grammar, min_tokens=3, eos_token_ids=0)
        with pytest.MonkeyPatch.context() as patches:
            tokenizer = grammars.byte_tokenizer()
            steps.append((await counted_steps(patches, 4, [options] * 4, tokenizer=tokenizer))[1])
    free, constrained = steps
    assert constrained == free
    assert (constrained.replays, constrained.waits) == (1, [1])


async def test_the_counts_of_a_step_of_64_beams(emulated):
    """The step that widens the search has one more upload, which lists the blocks to copy."""
    _, widening, steady = await counted_steps(emulated, 64, [kg.BeamSearch(width=64, max_tokens=3)])
    assert (widening.uploads, widening.waits) == (3, [0])
    assert_within_budget(steady, queued_steps=0)


async def test_the_counts_of_a_step_with_searches_and_samples_in_turn(emulated):
    trie = kg.TokenTrie([[token] * 3 for token in range(2)])
    searches = [kg.BeamSearch(width=2, max_tokens=3, allowed=own) for own in (None, trie, None)]
    searches.append(kg.BeamSearch(width=3, max_tokens=3))
    samples = [kg.Sampling(max_tokens=3, **own) for own in MIXES.values()]
    *_, steady = await counted_steps(emulated, 16, [searches[0], *samples, *searches[1:]])
    assert_within_budget(steady, queued_steps=0)


async def test_the_counts_of_a_step_with_a_draft(emulated):
    options = kg.Sampling(max_tokens=8, seed=0, top_p=0.9, logit_bias={5: 100.0}, logprobs=1)
    steps = await counted_steps(emulated, 8, [options], speculative=kg.NGramDraft())
    assert len(steps) < 6
    for step in steps:
        assert_within_budget(step, queued_steps=0)


async def test_a_draft_model_waits_once_for_each_of_its_steps(emulated):
    draft = kg.ModelDraft(tiny_model("llama", num_hidden_layers=1), 2)
    options = kg.Sampling(max_tokens=7, seed=0, logit_bias={5: 100.0})
    *drafting, _ = await counted_steps(emulated, 4, [options], speculative=draft)
    assert [(step.downloads, len(step.waits)) for step in drafting] == [(3, 3)] * 2


def test_the_counter_sees_hidden_copies_and_waits(emulated, device):
    from tests.cuda.emulator.host import Counter

    class Careless(Bigram):
        def __call__(self, step):
            logits = super().__call__(step)
            if self.is_careless:
                logits.tolist(), logits[[0]], logits.cpu(), logits[logits > 0], logits.unique()
                torch.tensor([1], device=self.device), torch.ones(1).to(self.device)
            return logits

    async def counts(is_careless):
        model.is_careless = is_careless
        async with new_engine(model, cuda_graphs=()) as engine:
            await engine.generate([1], greedy(1))
        return np.array([len((step := counter.steps[-1]).waits), step.uploads, step.downloads])

    model, counter = Careless(), Counter(emulated)
    assert (asyncio.run(counts(True)) - asyncio.run(counts(False))).tolist() == [7, 3, 1]
