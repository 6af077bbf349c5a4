"""Fused layers give stock answers, and stand aside for anything that they would skip."""

import functools

import pytest
import torch
from transformers.models.llama import modeling_llama

from kvgrove._native import cpu_isas
from kvgrove.errors import InvalidArgumentError
from kvgrove.models import cpu_fused, cpu_linear
from kvgrove.models.loader import load
from tests.models.paged import assert_stock_logits, new_cache, random_tokens
from tests.tiny import WINDOW, tiny_model

ODD = {"hidden_size": 70, "num_attention_heads": 5, "num_key_value_heads": 1, "head_dim": 6}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
MODELS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "odd sizes": ("llama", ODD | {"intermediate_size": 37, "rms_norm_eps": 0.1}),
    "scaled angles": ("llama", {"rope_parameters": YARN}),
    "window": ("mistral", {"sliding_window": WINDOW}),
    "tied": ("qwen2", {"tie_word_embeddings": True}),
    "head norms": ("qwen3", {}),
}


def stock_model(name="biases", seed=0):
    family, settings = MODELS[name]
    model = tiny_model(family, seed=seed, **settings)
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Biases begin as zeros, and norms as ones.
            parameter.detach().add_(torch.randn(len(parameter), generator=generator), alpha=0.2)
    return model


@pytest.mark.parametrize("isa", cpu_isas())
@pytest.mark.parametrize("name", MODELS)
def test_fused_layers_equal_stock(name, isa, monkeypatch):
    monkeypatch.setattr(cpu_fused, "cpu_isas", lambda: [isa])
    monkeypatch.setattr(cpu_linear, "cpu_isas", lambda: [isa])
    stock = stock_model(name)
    model, _ = load(stock)
    assert model.fused
    assert_stock_logits(model, stock, 230, tolerance=5e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["biases", "head norms"])
def test_half_precision_is_as_near_to_the_truth_as_stock(name, dtype):
    stock, tokens = stock_model(name).to(dtype), random_tokens(200)
    model, _ = load(stock)
    assert model.fused
    cache = new_cache(model)
    with cache.open(tokens) as sequence, cache.prepare([sequence], logits="all") as step:
        ours = model(step)
    with torch.no_grad():
        theirs, truth = (
            stock.to(precision)(torch.tensor([tokens])).logits[0] for precision in (dtype, float)
        )
    assert ours.dtype == dtype
    assert (ours - truth).std() <= 1.25 * (theirs - truth).std()


def test_weights_that_fit_bfloat16_still_give_float32_answers():
    stock = stock_model().bfloat16().float()
    model, _ = load(stock)
    assert model.fused
    assert_stock_logits(model, stock, 20)
    new = stock_model(seed=1)
    model.load_weights(dict(new.named_parameters()))
    new.model.rotary_emb = stock.model.rotary_emb  # Its angles have been rounded too.
    assert_stock_logits(model, new, 20)


def test_weights_need_not_be_aligned():
    stock = stock_model()
    for parameter in stock.parameters():
        mapped = torch.frombuffer(bytearray(parameter.nbytes + 1), dtype=torch.float32, offset=1)
        parameter.data = mapped.view_as(parameter).copy_(parameter.data)
    model, _ = load(stock)
    assert model.fused
    assert_stock_logits(model, stock, 20)


def test_a_step_without_logits_gives_none():
    model, _ = load(stock_model())
    cache = new_cache(model)
    with cache.open([1, 2, 3]) as sequence, cache.prepare([sequence], [2]) as step:
        assert model(step).shape == (0, model.vocab_size)


def test_large_steps_may_run_the_modules_own_code(monkeypatch):
    monkeypatch.setattr(cpu_fused, "max_rows", lambda _: 8)
    stock = stock_model()
    model, _ = load(stock)
    assert model.fused
    assert_stock_logits(model, stock, 20)


def test_new_weights_reach_the_fused_layers():
    model, _ = load(stock_model("head norms"))
    new = stock_model("head norms", seed=1)
    model.load_weights(new.state_dict())
    assert model.fused
    assert_stock_logits(model, new, 20)


def test_a_refused_update_packs_nothing():
    stock, old = stock_model(), stock_model()
    model, _ = load(stock, share_weights=True)
    stock.model.layers[0].mlp.up_proj.weight.detach().mul_(3)  # A trainer shares it.
    with pytest.raises(InvalidArgumentError):
        model.load_weights({"unknown": torch.ones(1)})
    assert_stock_logits(model, old, 20)


def hooked(model, _):
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: 1.001 * output)


def patched(model, _):
    model.model.layers[0].mlp.act_fn.forward = torch.tanh


def replaced(model, _):
    model.model.layers[0].mlp.act_fn = torch.nn.GELU()


def patched_class(_, monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda _, x: x)


def patched_function(_, monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", torch.neg)


@pytest.mark.parametrize("change", [hooked, patched, replaced, patched_class, patched_function])
def test_a_changed_model_runs_its_own_code(change, monkeypatch):
    stock = stock_model()
    change(stock, monkeypatch)
    model, _ = load(stock)
    assert not model.fused
    assert_stock_logits(model, stock, 20)


def other_activation(model, _):
    model.model.layers[1].mlp.act_fn = torch.nn.Mish()


def other_norm(model, _):
    model.model.layers[1].input_layernorm = torch.nn.RMSNorm(64)


def other_last_norm(model, _):
    model.model.norm = torch.nn.LayerNorm(64)


def other_scale(model, _):
    model.model.layers[1].self_attn.scaling *= 1.05


def without_mlp(model, _):
    model.model.layers[1].mlp = torch.nn.Identity()


def empty_mlp(model, _):
    mlp = model.model.layers[1].mlp
    mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight = (
        torch.nn.Parameter(torch.empty(shape)) for shape in ((0, 64), (0, 64), (64, 0))
    )
    mlp.gate_proj.bias = mlp.up_proj.bias = None


def shared_mlp(model, _):
    model.model.layers[1].mlp = model.model.layers[0].mlp


def wrapped_class(_, monkeypatch):
    stock = modeling_llama.LlamaMLP.forward
    patch = functools.wraps(stock)(lambda self, x: 1.01 * stock(self, x))
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", patch)


@pytest.mark.parametrize(
    "change",
    [
        *(other_activation, other_norm, other_last_norm, other_scale),
        *(without_mlp, empty_mlp, shared_mlp, wrapped_class),
    ],
)
def test_a_change_is_found_where_rounding_would_hide_it(change, monkeypatch):
    stock = stock_model()
    change(stock, monkeypatch)
    model, _ = load(stock.bfloat16())
    assert not model.fused
