"""Steps as CUDA graphs. These run on a GPU, and in the emulator under a model of graphs."""

import asyncio
import gc
import sys
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch

import kvgrove as kg
from kvgrove.kernels.backend import is_capturing
from kvgrove.models import cpu_linear, gpu_fused
from kvgrove.runner import cuda_graphs
from kvgrove.runner.model_runner import ModelRunner
from tests.adapters.support import assert_follows, check, make_adapter, peft_oracle, train_adapter
from tests.kernels.conftest import long_run, uses_cuda
from tests.layers.support import FULL, Mixed, compute, new_cache, window
from tests.support import greedy, random_tokens, until
from tests.tiny import stock_greedy, tiny_model

MAX_PYTHON_CALLS = 300


@pytest.fixture(autouse=True)
def _graphs(device, pytestconfig, monkeypatch):
    if not uses_cuda(device, pytestconfig):
        pytest.skip("needs --device cuda; test_emulator.py runs it without a GPU")
    if device.type != "cuda":
        from tests.cuda.emulator import graphs

        graphs.install(monkeypatch)
        monkeypatch.setattr(gpu_fused, "runs_on", lambda _: True)
        monkeypatch.setattr(cpu_linear, "is_packable", lambda _: False)


@dataclass
class Pass:
    """What one forward pass of an engine did."""

    tokens: int
    rows: int
    follows_previous: bool
    replays: int = 0
    python_calls: int = 0


@dataclass
class Counts:
    passes: list = field(default_factory=list)
    captures: int = 0
    """Graphs that were captured, and programs that were loaded, since the last `reset`."""

    def reset(self):
        self.passes, self.captures = [], 0

    def decodes(self):
        return [each for each in self.passes if each.tokens == each.rows]

    def replays(self):
        return [each.replays for each in self.passes]


@pytest.fixture
def counts(_graphs, monkeypatch):
    from kvgrove.kernels.cuda.driver import Gpu

    counts, graph = Counts(), torch.cuda.CUDAGraph
    forward, replay = ModelRunner._forward, graph.replay

    def note_call(frame, event, argument):
        counts.passes[-1].python_calls += event == "call"

    def counted_forward(runner, step, *arguments):
        metadata = step.metadata
        follows = metadata.token_sources is not None
        counts.passes.append(Pass(len(metadata.tokens), len(metadata.seq_lens), follows))
        sys.setprofile(note_call)
        try:
            return forward(runner, step, *arguments)
        finally:
            sys.setprofile(None)

    def counted_replay(self):
        if (profiler := sys.getprofile()) is note_call:
            counts.passes[-1].replays += 1
        sys.setprofile(None)  # The emulator's own calls stand for the device's work.
        replay(self)
        sys.setprofile(profiler)

    def counted(function):
        def call(*arguments, **options):
            counts.captures += 1
            return function(*arguments, **options)

        return call

    monkeypatch.setattr(ModelRunner, "_forward", counted_forward)
    monkeypatch.setattr(graph, "replay", counted_replay)
    monkeypatch.setattr(graph, "capture_begin", counted(graph.capture_begin))
    monkeypatch.setattr(Gpu, "load", counted(Gpu.load))
    return counts


def warned(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "kvgrove"]


def engine_over(stock, device, step_tokens=8, cache_tokens=512, **options):
    """An engine with a GPU's defaults, but for small steps, which the emulator captures quickly."""
    return kg.Engine.from_pretrained(
        stock,
        device=device,
        dtype=torch.float32,
        cache=kg.CacheConfig(max_tokens=cache_tokens),
        scheduler=kg.SchedulerConfig(max_step_tokens=step_tokens, overlap=True),
        **options,
    )


async def check_all(engine, stock, *lengths, max_tokens=3):
    await asyncio.gather(*(check(engine, None, stock, prompt(n), max_tokens) for n in lengths))


async def test_a_replay_after_an_image_has_its_rotary_positions(device, counts, caplog):
    pytest.importorskip("torchvision")
    from tests.images import tiny

    stock, processor = tiny.tiny_image_model("qwen3_vl"), tiny.tiny_processor("qwen3_vl")
    chat = [tiny.user(tiny.picture(1, 32, 32), "?")]
    [expected] = tiny.stock_answers(stock, processor, chat, 4)
    async with engine_over(stock, device, processor=processor, cuda_graphs=[1]) as engine:
        result = await engine.generate(chat, greedy(4))
    assert result.outputs[0].token_ids == expected
    assert counts.replays()[-3:] == [1, 1, 1]
    assert not warned(caplog)


class Resident(Mixed):
    """Keeps its table on the device, and counts the calls that reach Python."""

    def __init__(self, layers, device):
        super().__init__(layers, device)
        self.table = self.table.to(device)

    def __call__(self, step):
        self.calls += 1
        return super().__call__(step)

    def logits(self, tokens):
        return super().logits(tokens).cpu()

    def load_weights(self, named_tensors):
        self.table = dict(named_tensors)["table"]


def prompt(length):
    return random_tokens(length, seed=length, vocab_size=Mixed.vocab_size)


def new_engine(model, sizes, **options):
    config = kg.CacheConfig(max_tokens=1024, tokens_per_block=4)
    return kg.Engine(model, cache=config, cuda_graphs=sizes, **options)


async def check_answers(engine, model, *lengths):
    """Answer prompts together. Each has as many new tokens as its number says, up to 12."""
    requests = [(prompt(length), min(length, 12)) for length in lengths]
    results = await asyncio.gather(*(engine.generate(ids, greedy(n)) for ids, n in requests))
    answers = [result.outputs[0].token_ids for result in results]
    assert answers == [model.expected(*request) for request in requests]


def test_a_graph_of_your_own_runs_later_steps(device):
    layers = [FULL, window(5, sink_tokens=1), kg.Latent(1, 1)]
    cache, model = new_cache(layers, 1024, device=device), Resident(layers, device)
    texts = [prompt(2), prompt(7), prompt(127)]  # The last grows long enough to be split.
    seqs, graph = [cache.open(text) for text in texts], torch.cuda.CUDAGraph()
    for seq, text in zip(seqs, texts, strict=True):
        compute(cache, model, seq, text[:-1])
    with cache.prepare(seqs[:1], pad_to=3, logits="all") as step:
        model(step)
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
            logits, longest = model(step), step.max_seq_len
        assert (step.max_seq_len, longest) == (2, 256 * 4)

    for batch in [2, 1], [0, 1, 2], [2], [1, 2, 0]:
        with cache.prepare([seqs[index] for index in batch], pad_to=3, logits="all") as step:
            graph.replay()
            step.commit([9] * len(batch))
        for row, index in enumerate(batch):
            assert torch.equal(logits[row].cpu(), model.logits(texts[index]))
            texts[index].append(9)


@pytest.mark.parametrize(("length", "pad_to"), [(1, None), (2, 4)], ids=["unpadded", "prefill"])
def test_a_step_that_would_replay_wrongly_cannot_be_captured(device, length, pad_to):
    cache, model = new_cache([FULL], 64, device=device), Resident([FULL], device)
    with cache.open(prompt(length)) as seq, cache.prepare([seq], pad_to=pad_to) as step:
        expected = model(step)
        refusal = pytest.raises(kg.InvalidArgumentError, match="prepared with `pad_to`")
        with refusal, torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream(device)):
            model(step)
        assert torch.equal(model(step), expected)


async def test_the_engine_replays_the_batches_that_fit_a_size(device, caplog):
    model = Resident([FULL, window(5, sink_tokens=1)], device)
    async with new_engine(model, [3, 1]) as engine:
        await check_answers(engine, model, 3, 6, 9, 20)
        model.calls = 0
        await check_answers(engine, model, 3, 6, 9, 20)
        assert model.calls == 3  # The prefill, and two steps of four rows.
    assert engine.cache.stats().live_blocks == 0
    assert not warned(caplog)


async def test_new_weights_and_released_memory_leave_no_stale_graph(device, caplog):
    model = Resident([FULL], device)
    async with new_engine(model, [1]) as engine:
        await check_answers(engine, model, 5)
        await engine.update_weights({"table": model.table.flip(1)}, model_id="new")
        await check_answers(engine, model, 6)
        async with engine.paused(release_memory=True):
            model.table = model.table.flip(0)  # As if it had left the device, and come back.
        await check_answers(engine, model, 7)
        model.calls = 0
        await check_answers(engine, model, 7)
        assert model.calls == 0
    assert not warned(caplog)


class Waits(Resident):
    def __call__(self, step):
        assert step.positions.max() >= 0
        return super().__call__(step)


class Freezes(Resident):
    """It adds nothing to its logits, unless the host's number is out of date."""

    def __call__(self, step):
        logits = super().__call__(step)
        return logits + (step.seq_lens.max() - step.max_seq_len) * logits.flip(1)


class Branches(Resident):
    """It takes another path for contexts longer than a dummy step's, and both give one answer."""

    def __call__(self, step):
        logits = super().__call__(step)
        if step.metadata.seq_lens.max() > 1:
            return logits
        return torch.where(step.seq_lens.max() > 1, logits.flip(1), logits)


class Breaks(Resident):
    def __call__(self, step):
        logits = super().__call__(step)
        if is_capturing():
            raise RuntimeError("not under capture")
        return logits


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (Waits, "between the device and the host"),
        (Freezes, "other logits"),
        (Branches, "other logits"),
        (Breaks, "not under capture"),
    ],
)
async def test_a_model_that_cannot_be_captured_runs_eagerly(device, caplog, kind, reason):
    model = kind([FULL], device)
    async with new_engine(model, [1, 2]) as engine:
        await check_answers(engine, model, 4, 8)
    (message,) = warned(caplog)
    assert "without CUDA graphs" in message
    assert reason in message


async def test_a_model_with_the_users_code_gets_no_graph_unasked(device, counts, caplog):
    stock, model, calls = tiny_model("llama"), Resident([FULL], device), []
    stock.lm_head.register_forward_hook(lambda *_: calls.append(None))
    async with new_engine(model, None) as own, engine_over(stock, device) as hooked:
        calls.clear()
        await hooked.generate(prompt(3), greedy(4))
        await check_answers(own, model, 4)
    assert (len(calls), model.calls) == (4, 4)
    assert counts.replays() == [0] * 8
    assert not warned(caplog)


async def test_no_finalizer_runs_during_a_capture(device):
    class Cycle:
        def __init__(self):
            self.itself = self

        def __del__(self):
            finalized.append(is_capturing())

    class Litters(Resident):
        def __call__(self, step):
            for _ in range(2 * gc.get_threshold()[0]):
                Cycle()
            return super().__call__(step)

    finalized = []
    async with new_engine(Litters([FULL], device), [1]):
        assert gc.isenabled()
    assert finalized
    assert not any(finalized)


async def test_a_cancelled_start_closes_the_engine(device):
    model = Resident([FULL], device)
    engine = new_engine(model, [1])
    start = asyncio.create_task(engine.__aenter__())
    await asyncio.sleep(0)
    start.cancel()
    with pytest.raises(asyncio.CancelledError):
        await start
    assert not engine.is_running


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "gemma2",
        "lfm2",
        *(
            pytest.param(family, marks=long_run)
            for family in ("qwen3", "gpt2", "granitemoehybrid", "qwen3_5_text", "falcon_h1")
        ),
    ],
)
async def test_every_step_of_a_default_engine_is_replayed(device, counts, caplog, family):
    """Gemma 2 has a window, which the longest prompt passes, and LFM2 has recurrent layers."""
    stock = tiny_model(family)
    async with engine_over(stock, device, 4) as engine:
        counts.reset()
        await check_all(engine, stock, 3, 25 if family == "gemma2" else 6)
        pieces = len(engine.cache.layers) + 1
    assert counts.replays() == [1 if x.tokens == x.rows else pieces for x in counts.passes]
    assert {1, pieces} == set(counts.replays())
    assert any(each.follows_previous for each in counts.decodes())
    assert max(each.python_calls for each in counts.decodes()) <= MAX_PYTHON_CALLS
    assert counts.captures == 0
    assert not warned(caplog)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama4_text", {"attention_chunk_size": 5, "floor_scale": 2}),
        pytest.param("gemma4_text", {"sliding_window": 5}, marks=long_run),
    ],
)
async def test_replays_follow_chunks_query_scales_and_shared_kv(
    device, counts, caplog, family, overrides
):
    stock = tiny_model(family, **overrides)
    async with engine_over(stock, device, 4) as engine:
        counts.reset()
        await check_all(engine, stock, 3, 9, max_tokens=4)
    assert all(counts.replays())
    assert counts.captures == 0
    assert not warned(caplog)


@long_run
async def test_an_engine_with_no_option_at_all(device, counts, caplog):
    stock = tiny_model("llama", num_hidden_layers=1)
    cache = None if device.type == "cuda" else kg.CacheConfig(max_tokens=4096)
    async with kg.Engine.from_pretrained(stock.to(device), cache=cache) as engine:
        counts.reset()
        await check_all(engine, stock, 3, 70, 200)
    assert all(counts.replays())
    assert counts.captures == 0
    assert not warned(caplog)


async def test_the_counts_of_a_decode_step(device, counts, caplog):
    python_calls = {}
    for layers, batch in (1, 1), (3, 1), (1, 64):
        stock = tiny_model("llama", num_hidden_layers=layers)
        async with engine_over(stock, device, 64, 2048, cuda_graphs=[batch]) as engine:
            counts.reset()
            async with engine.paused():
                calls = [engine.generate([token], greedy(3)) for token in range(batch)]
                results = asyncio.gather(*calls)
                await until(lambda: engine.stats().waiting == batch)  # noqa: B023
            assert (await results)[-1].outputs[0].token_ids == stock_greedy(stock, [batch - 1], 3)
        assert [(each.rows, each.replays) for each in counts.passes] == [(batch, 1)] * 3
        assert counts.captures == 0
        python_calls[layers, batch] = min(each.python_calls for each in counts.passes[1:])
    assert python_calls[3, 1] == python_calls[1, 1]
    assert max(python_calls.values()) <= MAX_PYTHON_CALLS
    assert not warned(caplog)


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(name, marks=long_run) for name in ("lfm2", "gemma2"))]
)
async def test_beams_are_one_replay(device, counts, caplog, family):
    stock, ids, width = tiny_model(family), prompt(22), 8
    async with engine_over(stock, device, cuda_graphs=[width]) as engine:
        counts.reset()
        result = await engine.generate(ids, kg.BeamSearch(width=width, max_tokens=4))
    options = {"num_beams": width, "num_return_sequences": width, "max_new_tokens": 4}
    expected = stock.generate(torch.tensor([ids]), do_sample=False, pad_token_id=0, **options)
    assert [output.token_ids for output in result.outputs] == expected[:, len(ids) :].tolist()
    beams = [each for each in counts.passes if each.rows == width]
    assert [each.replays for each in beams] == [1] * 3
    assert max(each.python_calls for each in beams) <= MAX_PYTHON_CALLS
    assert counts.captures == 0
    assert not warned(caplog)


@long_run
@pytest.mark.parametrize("limit", ["_MAX_COLUMNS", "_MAX_BEAM_TOKENS"])
async def test_a_step_that_outgrows_the_tables_replays_piecewise(
    device, counts, caplog, monkeypatch, limit
):
    monkeypatch.setattr(cuda_graphs, limit, 256 if limit == "_MAX_COLUMNS" else 2)
    stock, ids = tiny_model("llama", num_hidden_layers=1).to(device), prompt(254)
    cache, outputs = kg.CacheConfig(max_tokens=512, tokens_per_block=1), []
    for sizes in [], [2]:
        async with kg.Engine.from_pretrained(stock, cache=cache, cuda_graphs=sizes) as engine:
            counts.reset()
            result = await engine.generate(ids, kg.BeamSearch(width=2, max_tokens=5))
        outputs.append([output.token_ids for output in result.outputs])
    assert outputs[0] == outputs[1]
    assert counts.replays() == [0, 1, 1, 2, 2]
    assert not warned(caplog)


@long_run
async def test_samples_read_their_prompt_once_in_a_graph(device, counts, caplog):
    stock, ids, outputs = tiny_model("llama", num_key_value_heads=1), prompt(33), []
    for sizes in [], [8]:
        async with engine_over(stock, device, 64, cuda_graphs=sizes) as engine:
            counts.reset()
            result = await engine.generate(ids, kg.Sampling(n=8, max_tokens=4, seed=0))
        outputs.append([output.token_ids for output in result.outputs])
    assert outputs[0] == outputs[1]
    assert counts.replays() == [0, 1, 1, 1]
    assert not warned(caplog)


async def test_a_draft_model_is_replayed_too(device, counts, caplog):
    stock = tiny_model("llama", num_hidden_layers=1)
    async with engine_over(
        stock, device, cuda_graphs=[4], speculative=kg.ModelDraft(stock, 2)
    ) as engine:
        with mock.patch.object(gpu_fused, "linear", side_effect=AssertionError("an eager pass")):
            await check_all(engine, stock, 2, max_tokens=7)
        assert engine.stats().accepted_tokens == engine.stats().draft_tokens == 4
    assert not warned(caplog)


@pytest.mark.parametrize(
    ("family", "replays"), [("llama", 1), ("lfm2", 4), pytest.param("gemma2", 1, marks=long_run)]
)
async def test_drafts_are_replayed(device, counts, caplog, family, replays):
    """With recurrent layers, a draft replays piecewise. A rejected one must leave no state."""
    stock, ids = tiny_model(family, vocab_size=4), [0, 1, 0, 2, 0, 3, 1, 1, 2, 1, 3, 2, 2, 3, 3, 0]
    options = {"cuda_graphs": [8], "speculative": kg.NGramDraft(4)}
    async with engine_over(stock, device, **options) as engine:
        counts.reset()
        await check(engine, None, stock, ids, max_tokens=8)
        stats = engine.stats()
    assert stats.accepted_tokens > 0
    assert family == "gemma2" or stats.accepted_tokens < stats.draft_tokens
    drafted = [each for each in counts.passes[2:] if each.tokens > 1]
    assert {each.replays for each in drafted} == {replays}
    assert replays > 1 or max(each.python_calls for each in drafted) <= MAX_PYTHON_CALLS
    assert counts.captures == 0
    assert not warned(caplog)


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("llama", ["q_proj", "down_proj", "embed_tokens", "lm_head"]),
        pytest.param("granitemoehybrid", ["in_proj", "o_proj"], marks=long_run),
    ],
)
async def test_adapters_come_and_go_under_the_same_graphs(
    device, counts, caplog, tmp_path, family, modules
):
    stock = tiny_model(family, **{"num_hidden_layers": 1} if family == "llama" else {})
    ranks = {"a": {"r": 4, "target_modules": modules}, "b": {"r": 2, "target_modules": modules[:1]}}
    ranks["large"] = {"r": 32}
    oracles = {None: stock} | {
        name: make_adapter(stock, tmp_path / name, seed, **config)
        for seed, (name, config) in enumerate(ranks.items())
    }

    async def run(*names):
        """Return the graphs that were captured for a batch with these adapters."""
        counts.reset()
        ids = random_tokens(2, seed=engine.stats().steps)
        await asyncio.gather(*(check(engine, name, oracles[name], ids, 2) for name in names))
        assert all(counts.replays())
        assert counts.captures or {each.replays for each in counts.decodes()} == {1}
        return counts.captures

    async with engine_over(stock, device, cuda_graphs=[6]) as engine:
        for name in ranks:
            await engine.load_adapter(name, tmp_path / name)
        assert await run("a") > 0
        assert await run("b", None, "a") == await run("b") == await run(None) == 0
        assert await run("large", "b") > 0
        assert await run("a") == 0
        assert counts.decodes()[-1].python_calls <= MAX_PYTHON_CALLS
    assert not warned(caplog)


@pytest.mark.parametrize("family", ["qwen2", pytest.param("deepseek_v3", marks=long_run)])
async def test_dora_replays_and_saved_weights_run_eagerly(device, counts, caplog, tmp_path, family):
    stock, new = (tiny_model(family, seed=seed, num_hidden_layers=1) for seed in (0, 1))
    for name, weight in (*stock.named_parameters(), *new.named_parameters()):
        if name.endswith("bias"):
            weight.data.fill_(0.3)
    modules = ["o_proj", "v_proj", "kv_b_proj"]
    configs = {
        "plain": {"target_modules": modules},
        "dora": {"target_modules": modules, "use_dora": True},
        "other": {"target_modules": ["o_proj"], "use_dora": True},
        "saved": {"target_modules": modules, "modules_to_save": ["norm", "lm_head"]},
    }
    oracles = {None: stock} | {
        name: train_adapter(stock, tmp_path / name, seed, **config)
        for seed, (name, config) in enumerate(configs.items())
    }

    async def run(*names):
        """Return whether a batch's last step replayed, and whether any graph was captured."""
        counts.reset()
        ids = random_tokens(1, seed=engine.stats().steps)
        await asyncio.gather(*(check(engine, name, oracles[name], ids, 2) for name in names))
        return bool(counts.replays()[-1]), bool(counts.captures)

    async with engine_over(stock, device, cuda_graphs=[3]) as engine:
        for name in configs:
            await engine.load_adapter(name, tmp_path / name)
        assert await run("plain") == await run("dora", None, "plain") == (True, True)
        assert await run("other") == await run("plain") == await run("dora") == (True, False)
        await engine.update_weights(new.state_dict())
        oracles = {None: new} | {name: peft_oracle(new, tmp_path / name) for name in configs}
        assert await run("dora") == (True, False)
        assert await run("saved", "dora", None) == (False, False)
        assert await run("plain") == (True, False)
    assert not warned(caplog)


@pytest.mark.parametrize("share_weights", [False, True])
async def test_graphs_outlast_an_update_unless_the_weights_move(
    device, counts, caplog, share_weights
):
    stock, new = (tiny_model("llama", seed=n, num_hidden_layers=1).to(device) for n in (0, 1))
    async with engine_over(stock, device, cuda_graphs=[2], share_weights=share_weights) as engine:
        counts.reset()
        await engine.update_weights(new.state_dict())
        await check_all(engine, new, 2)
    assert all(counts.replays())
    assert bool(counts.captures) == share_weights
    assert not warned(caplog)


async def test_a_capture_or_a_failed_step_changes_no_live_state(device, counts, caplog):
    """Graphs are dropped and captured again, and a replay fails, in the middle of an answer."""
    stock, ids = tiny_model("lfm2"), prompt(4)
    replay = torch.cuda.CUDAGraph.replay

    def replay_and_fail_once(graph):
        replay(graph)
        if len(counts.passes) == 3:
            raise RuntimeError("a passing fault")

    async with engine_over(stock, device, cuda_graphs=[4]) as engine:
        counts.reset()
        with mock.patch.object(torch.cuda.CUDAGraph, "replay", replay_and_fail_once):
            async with engine.paused():
                calls = [engine.generate(ids[:n], greedy(8, logprobs=0)) for n in (1, 3)]
                results = asyncio.gather(*calls)
                await until(lambda: engine.stats().waiting == 2)
            await until(lambda: len(counts.passes) > 4)
            async with engine.paused():
                engine._core._graphs.forget()
            for length, result in zip((1, 3), await results, strict=True):
                assert_follows(result, stock, ids[:length])
    assert counts.captures
    assert not warned(caplog)


async def test_a_connector_sees_every_layer_of_every_step(device, counts, caplog):
    class Counter(kg.KVConnector):
        saves = 0

        def save_kv_layer(self, layer, stream):
            self.saves += 1

    stock, connector = tiny_model("llama"), Counter()
    async with engine_over(stock, device, cuda_graphs=[4], connector=connector) as engine:
        await check_all(engine, stock, 3)
    assert counts.replays() == [3] * 3
    assert connector.saves == 2 * 3
    assert not warned(caplog)


async def test_experts_that_need_the_host_are_refused_before_any_capture(device, counts, caplog):
    stock = tiny_model("qwen2_moe")
    async with engine_over(stock, device) as engine:
        counts.reset()
        await check_all(engine, stock, 3)
    (message,) = warned(caplog)
    assert "grouped_mm" in message
    assert not any(counts.replays())
