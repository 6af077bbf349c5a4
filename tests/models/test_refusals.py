"""A model that could go wrong is refused with the reason, or capped where the fault begins."""

import pytest
import torch
import transformers

from kvgrove.errors import UnsupportedModelError
from kvgrove.models.loading import load
from tests.models.paged import assert_stock_logits
from tests.tiny import tiny_model

HALF_DTYPES = [torch.bfloat16, torch.float16]
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LLAMA4 = {"head_dim": 16, "intermediate_size_mlp": 64, "num_local_experts": 2}
QWEN2_MOE = {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}


def rope(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 1e4, **parameters}}


LONGROPE = {"original_max_position_embeddings": 40} | rope(
    "longrope", short_factor=[1.0] * 8, long_factor=[4.0] * 8
)
YARN = {"factor": 4.0, "original_max_position_embeddings": 40}


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("mistral", {"sliding_window": 40}, "sliding window"),
        ("gemma3_text", {"head_dim": 16, "sliding_window": 40}, "sliding window"),
        ("qwen2_moe", QWEN2_MOE | {"use_sliding_window": True, "sliding_window": 40}, "window"),
        (
            "llama4_text",
            LLAMA4 | {"attn_temperature_tuning": False, "attention_chunk_size": 40},
            "attention chunk",
        ),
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
        ("mistral", {"sliding_window": 3}, 3),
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


def test_a_window_that_only_the_layers_know_caps_the_context():
    stock = tiny_model("qwen3")
    stock.model.layers[1].self_attn.sliding_window = 24
    assert load(stock)[0].max_context == 24


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("llama4_text", LLAMA4, "attn_temperature_tuning"),
        ("mpt", {}, "ALiBi"),
        ("bloom", {}, "attention interface"),
        ("gpt_oss", EXPERTS | {"head_dim": 16}, "learned sinks"),
        ("doge", {}, "mask or bias"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "recurrent layers"),
        ("mamba", {}, "recurrent layers|attention interface"),
        ("bert", {}, "bidirectional"),
        ("llama", {"is_causal": False}, "bidirectional"),
        ("roberta", {"is_decoder": True, "pad_token_id": 1}, "differ from its own"),
        ("llama", {"head_dim": 512}, "cannot hold its layers.* 512"),
    ],
)
def test_refusals_give_the_reason(family, overrides, reason):
    with pytest.raises(UnsupportedModelError, match=f"^cannot run .*({reason})"):
        load(tiny_model(family, **overrides))


@pytest.mark.parametrize(
    ("family", "reason"),
    [("t5", "encoder-decoder"), ("vit", "not a causal"), ("deepseek_v32", "not dense attention")],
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
    [("gpt2", {}), ("qwen3", {}), ("mixtral", EXPERTS), ("llama", {"num_hidden_layers": 16})],
)
def test_rounding_is_no_reason_to_refuse(family, overrides, dtype, device):
    for seed in range(3):
        model, _ = load(tiny_model(family, seed=seed, **overrides), device=device, dtype=dtype)
        assert model.dtype == dtype
