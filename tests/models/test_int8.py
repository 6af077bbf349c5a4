"""`quantization="int8"`, against torch on weights and inputs that are rounded here."""

import copy
from functools import partial

import pytest
import torch
from transformers.pytorch_utils import Conv1D

import kvgrove as kg
from kvgrove._native import CpuLinear, cpu_isas
from kvgrove.models import loader
from kvgrove.models.loader import load
from tests.adapters.support import train_adapter
from tests.engine.test_deterministic import WIDE_HEADS, assert_same_in_every_condition, run_mixes
from tests.support import greedy, random_tokens
from tests.tiny import tiny_model

PROMPT = random_tokens(40, 0)
CACHE = kg.CacheConfig(max_tokens=1024, state_slots=8)


def rounded(x, is_weight=True):
    """Round groups along the last dimension. A weight's scale is rounded up to 8 digits."""
    groups = []
    for group in x.split(32, -1):
        scale = (group.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
        if is_weight:
            fraction, exponent = scale.frexp()
            scale = ((fraction * 256).ceil() / 256).ldexp(exponent)
        groups.append((group * scale.reciprocal()).round() * scale)
    return torch.cat(groups, -1)


rounded_inputs = partial(rounded, is_weight=False)


def with_rounded_weights(stock):
    model = copy.deepcopy(stock).requires_grad_(False)
    for path, part in model.named_modules():
        if isinstance(part, Conv1D):
            part.weight.copy_(rounded(part.weight.T).T)
        elif isinstance(part, torch.nn.Linear) and not path.endswith(".gate"):
            part.weight.copy_(rounded(part.weight))
        elif path.endswith(".experts"):
            for weight in part.gate_up_proj, part.down_proj:
                view = weight.mT if part.is_transposed else weight
                view.copy_(rounded(view))
    return model


def int8_engine(stock, **options):
    return kg.Engine.from_pretrained(stock, **{"quantization": "int8", "cache": CACHE} | options)


async def logprobs(engine, **options):
    return torch.tensor((await engine.score(PROMPT[:1], [PROMPT[1:]], **options))[0].logprobs)


def stock_logprobs(model):
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT])).logits[0, :-1]
    return logits.log_softmax(-1)[range(len(logits)), PROMPT[1:]]


def distance(ours, model):
    """The median error, as a share of the spread of the log-probabilities."""
    expected = stock_logprobs(model)
    return float((ours - expected).abs().median() / expected.std())


def product(isa, weight, bias, x):
    bits = CpuLinear([(weight, bias)], isa, 2, is_int8=True).apply(0, x, 2)
    return torch.from_numpy(bits[:, 0]).view(x.dtype)


@pytest.mark.parametrize("isa", cpu_isas())
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 70, 64), (7, 33, 200), (131, 9, 577)])
def test_a_product_is_that_of_the_rounded_factors(isa, rows, outputs, inputs):
    randn = partial(torch.randn, generator=torch.Generator().manual_seed(rows))
    weight, bias, x = randn(outputs, inputs), randn(outputs), randn(rows, inputs)
    weight[1], x[:, 3] = 0, 1000
    expected = rounded_inputs(x).double() @ rounded(weight).double().T + bias
    actual = product(isa, weight, bias, x)
    torch.testing.assert_close(actual, expected.float(), rtol=1e-5, atol=1e-3)
    assert product(isa, weight, bias, x[-1:]).equal(actual[-1:])
    if isa != "portable":
        assert product(cpu_isas()[0], weight, bias, x).equal(actual)


@pytest.mark.parametrize("isa", cpu_isas())
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_only_its_row_or_column(isa, value):
    weight, x = torch.ones(5, 70), torch.ones(3, 70)
    weight[2, 9] = x[1, 66] = value
    is_spoiled = (torch.arange(3) == 1)[:, None] | (torch.arange(5) == 2)
    assert product(isa, weight, None, x).isfinite().equal(~is_spoiled)


@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "gemma3_text", "qwen2_moe", "gpt_oss", "lfm2", "deepseek_v3"]
)
async def test_a_model_follows_its_rounded_weights(family):
    stock, new = tiny_model(family), tiny_model(family, seed=1)
    model, _ = load(stock, quantization="int8")
    async with kg.Engine(model, cache=CACHE) as engine:
        for source in stock, new:
            await engine.update_weights(source)
            oracle = with_rounded_weights(source)
            for name, weight in model.module.named_parameters():
                torch.testing.assert_close(weight.clone(), oracle.get_parameter(name))
            assert 1e-5 < distance(await logprobs(engine), oracle) < 0.1


async def test_layers_round_their_inputs_in_groups():
    stock = tiny_model("llama", tie_word_embeddings=False, num_hidden_layers=1)
    oracle = with_rounded_weights(stock)
    for part in oracle.modules():
        if isinstance(part, torch.nn.Linear):
            part.register_forward_pre_hook(lambda _, args: rounded_inputs(*args))
    for is_shared in False, True:
        async with int8_engine(stock, share_weights=is_shared) as engine:
            assert distance(await logprobs(engine), oracle) < 1e-4


async def test_a_partial_update_leaves_the_other_weights_as_they_were_rounded():
    stock, name = tiny_model("qwen2"), "model.layers.0.self_attn.k_proj"
    async with int8_engine(stock) as engine:
        changed = dict(stock.get_submodule(name).named_parameters(name))
        for weight in changed.values():
            weight.detach().add_(0.1)
        await engine.update_weights(changed)
        async with int8_engine(stock) as fresh:
            assert (await logprobs(engine)).equal(await logprobs(fresh))


@pytest.mark.parametrize(
    "config",
    [{}, {"use_dora": True}, {"modules_to_save": ["input_layernorm", "lm_head"]}],
    ids=["lora", "dora", "overrides"],
)
async def test_adapters_apply_to_the_rounded_model(config, tmp_path):
    stock = tiny_model("llama", tie_word_embeddings=False)
    base = with_rounded_weights(stock)
    oracle = train_adapter(base, tmp_path, **config)
    async with int8_engine(stock) as engine:
        await engine.load_adapter("tuned", tmp_path)
        ours = await logprobs(engine, adapter="tuned")
    assert distance(ours, oracle) < min(0.1, distance(ours, base) / 3)


async def test_an_adapters_copy_of_the_base_embeddings_is_dropped(tmp_path):
    stock, new = (tiny_model("llama", seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    train_adapter(stock, tmp_path / "with", save_embedding_layers=True)
    train_adapter(stock, tmp_path / "without")
    async with int8_engine(stock) as engine:
        for name in "with", "without":
            await engine.load_adapter(name, tmp_path / name)
        await engine.update_weights(new)
        ours = await logprobs(engine, adapter="with")
        assert ours.equal(await logprobs(engine, adapter="without"))


async def test_a_store_keeps_rounded_and_unrounded_blocks_apart(tmp_path):
    # With a cast, stores know both engines by the same weights.
    stock, hits = tiny_model("llama").bfloat16(), []
    for quantization in None, "int8", "int8", None:
        options = {"stores": [kg.DiskStore(tmp_path)], "dtype": "float32"}
        async with int8_engine(stock, quantization=quantization, **options) as engine:
            hits.append((await engine.generate(PROMPT, greedy(1))).cached_tokens > 0)
    assert hits == [False, False, True, True]


async def test_answers_can_be_deterministic(tmp_path):
    stock = tiny_model("llama", **WIDE_HEADS)
    model, _ = load(stock, dtype="bfloat16", deterministic=True, quantization="int8")
    events = await run_mixes(model, 0, tmp_path / "a", count=6)
    assert_same_in_every_condition(events + await run_mixes(model, 1, tmp_path / "b", count=6))


def test_bad_options_are_refused(monkeypatch):
    stock = tiny_model("llama")
    with pytest.raises(kg.InvalidArgumentError, match="must be 'int8' or None, not 'fp8'"):
        int8_engine(stock, quantization="fp8")
    with pytest.raises(kg.ArgumentTypeError, match="quantization"):
        int8_engine(stock, quantization=8)
    monkeypatch.setattr(loader, "resolve_device", torch.device)
    with pytest.raises(kg.UnsupportedModelError, match="only for the CPU, and not for cuda"):
        int8_engine("./never-read", device="cuda")
