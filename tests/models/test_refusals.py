"""A model that could go wrong is refused with the reason, or capped where the fault begins."""

from functools import partial

import pytest
import torch
import transformers
from transformers import masking_utils

from kvgrove.errors import UnsupportedModelError
from kvgrove.models.loader import load
from tests.models.paged import assert_stock_logits
from tests.tiny import tiny_model

HALF_DTYPES = [torch.bfloat16, torch.float16]
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def rope(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 1e4, **parameters}}


LONGROPE = {"original_max_position_embeddings": 40} | rope(
    "longrope", short_factor=[1.0] * 8, long_factor=[4.0] * 8
)
YARN = {"factor": 4.0, "original_max_position_embeddings": 40}


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("phi3", LONGROPE, "longrope"),
        ("phimoe", EXPERTS | rope("yarn", **YARN, short_mscale=1.0, long_mscale=1.5), "longrope"),
        ("llama", {"max_position_embeddings": 40} | rope("dynamic", factor=4.0), "context length"),
    ],
)
def test_the_context_is_capped_where_a_fault_begins(family, overrides, reason, device):
    stock = tiny_model(family, **overrides)
    model, _ = load(stock, device=device)
    assert model.max_context == 40
    assert reason in model.context_limit_reason
    assert_stock_logits(model, stock, 40)
    with pytest.raises(AssertionError, match="not close"):
        assert_stock_logits(model, stock, 41)


@pytest.mark.parametrize(
    ("family", "overrides", "context"),
    [
        ("gpt2", {"max_position_embeddings": 5}, 5),
        ("mistral", {"sliding_window": 3}, 2048),
        ("mistral", {"sliding_window": 4096}, 2048),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2}, 2048),
        ("qwen3", {"max_position_embeddings": 40} | rope("yarn", **YARN), 160),
    ],
)
def test_only_limits_in_force_count(family, overrides, context):
    stock = tiny_model(family, **overrides)
    model, _ = load(stock)
    assert model.max_context == context
    assert_stock_logits(model, stock, min(context, 160))


@pytest.mark.parametrize(
    ("family", "passed", "context"), [("qwen3", 30, 30), ("gemma2", 30, 24), ("gemma2", 20, 20)]
)
def test_a_window_that_differs_from_the_mask_caps_the_context(family, passed, context):
    stock = tiny_model(family)
    stock.model.layers[0].self_attn.sliding_window = passed
    model, _ = load(stock)
    assert model.max_context == context
    assert "sliding window" in model.context_limit_reason


def test_a_window_that_only_the_config_knows_caps_the_context():
    assert load(tiny_model("llama", sliding_window=30))[0].max_context == 30


def test_a_mask_with_a_rule_of_the_models_own_is_refused(monkeypatch):
    rule = masking_utils.sliding_window_overlay(100)
    masks = partial(masking_utils.create_causal_mask, and_mask_function=rule)
    monkeypatch.setattr("transformers.models.llama.modeling_llama.create_causal_mask", masks)
    with pytest.raises(UnsupportedModelError, match="mask or bias"):
        load(tiny_model("llama"))


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize(
    ("dtype", "spoil", "reason"),
    [
        ("bfloat16", torch.Tensor.zero_, "forgets its state"),
        ("float32", lambda state: state.mul_(0.9), "differ from its own"),
    ],
)
def test_a_mixer_that_resumes_wrongly_is_refused(several, dtype, spoil, reason):
    stock = tiny_model("granitemoehybrid")
    mixer = stock.model.layers[0].mamba

    class Faulty(type(mixer)):
        def forward(self, hidden_states, cache=None, **_):
            state = None if cache is None else cache.layers[0].recurrent_states[0]
            if state is not None and (hidden_states.shape[1] > 1) == several:
                spoil(state)
            return super().forward(hidden_states, cache)

    mixer.__class__ = Faulty
    with pytest.raises(UnsupportedModelError, match=reason):
        load(stock, dtype=dtype)


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("mpt", {}, "ALiBi"),
        ("bloom", {}, "attention interface"),
        ("doge", {}, "mask or bias"),
        ("mamba", {}, "forgets its state, given several tokens"),
        ("granitemoehybrid", {"time_step_limit": (0.01, 100.0)}, "clamp the time step"),
        ("minimax", EXPERTS | {"head_dim": 16}, "layer 1 has no mixer"),
        ("recurrent_gemma", {"num_hidden_layers": 3}, "has no mixer|keeps a state"),
        ("bert", {}, "bidirectional"),
        ("llama", {"is_causal": False}, "bidirectional"),
        ("roberta", {"is_decoder": True, "pad_token_id": 1}, "differ from its own"),
        ("llama", {"head_dim": 514}, "cannot hold its layers.* 514"),
    ],
)
def test_refusals_give_the_reason(family, overrides, reason):
    with pytest.raises(UnsupportedModelError, match=f"^cannot run .*({reason})"):
        load(tiny_model(family, **overrides))


@pytest.mark.parametrize(
    ("family", "reason"),
    [("t5", "encoder-decoder"), ("vit", "not a causal")],
)
def test_a_config_is_refused_before_weights_are_read(family, reason, tmp_path):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModelError, match=reason):
        load(tmp_path)


def test_a_model_without_a_head_is_refused():
    with pytest.raises(UnsupportedModelError, match="LlamaModel is not a causal"):
        load(tiny_model("llama").model)


def test_a_model_that_raises_is_refused():
    stock = tiny_model("llama")
    stock.lm_head.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(UnsupportedModelError, match="ZeroDivisionError") as caught:
        load(stock)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_model_that_overflows_its_dtype_is_refused():
    stock = tiny_model("llama")
    stock.model.norm.weight.data.fill_(1e5)
    with pytest.raises(UnsupportedModelError, match=r"not finite in torch\.float16"):
        load(stock, dtype="float16")


@pytest.mark.parametrize(
    ("dtype", "strength"), [(torch.float32, 1e-3), (torch.float16, 0.1), (torch.bfloat16, 0.5)]
)
def test_the_check_finds_tokens_that_mix_outside_attention(dtype, strength, device):
    def mix(_module, _inputs, output):
        return output + strength * output.cumsum(dim=1)

    stock = tiny_model("llama")
    stock.model.layers[0].mlp.register_forward_hook(mix)
    with pytest.raises(UnsupportedModelError, match="differ from its own"):
        load(stock, device=device, dtype=dtype)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("gpt2", {}),
        ("qwen3", {}),
        ("mixtral", EXPERTS),
        ("granitemoehybrid", {}),
        ("deepseek_v3", {}),
        ("llama", {"num_hidden_layers": 16}),
    ],
)
def test_rounding_is_no_reason_to_refuse(family, overrides, dtype, device):
    for seed in range(3):
        model, _ = load(tiny_model(family, seed=seed, **overrides), device=device, dtype=dtype)
        assert model.dtype == dtype
