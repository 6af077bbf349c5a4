"""On the CPU a model is fused by its parts, and only if each computes what the kernels do."""

import asyncio

import pytest
import torch
from transformers.models.gemma3 import modeling_gemma3
from transformers.models.lfm2 import modeling_lfm2
from transformers.models.qwen3_moe import modeling_qwen3_moe

import kvgrove as kg
from kvgrove._native import cpu_isas
from kvgrove.models import cpu_fused, cpu_linear, hf, recognition
from kvgrove.models.loader import load
from tests.adapters.support import check_mixed, load_trained
from tests.beams.oracles import assert_outputs, stock_search
from tests.models.paged import assert_stock_logits, new_cache
from tests.support import greedy, random_tokens
from tests.tiny import stock_greedy, tiny_model

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
SIGMOID = EXPERTS | {"routed_scaling_factor": 1.7}
MODELS = {
    "gemma2": {"final_logit_softcapping": 3.0},
    "gemma3_text": {},
    "qwen3_moe": EXPERTS | {"num_experts": 19, "norm_topk_prob": True, "mlp_only_layers": [0]},
    "qwen2_moe": {},
    "glm4_moe": SIGMOID | {"n_routed_experts": 5, "head_dim": 16, "use_qk_norm": True},
    "lfm2": {"conv_bias": True},
    "lfm2_moe": SIGMOID
    | {"layer_types": ["full_attention", "conv"], "num_experts": 5, "num_dense_layers": 0},
    "granitemoe": {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 2.0,
        "attention_multiplier": 0.1,
    },
    "olmo2": {},
    "phi3": {},
    "glm4": {"head_dim": 16},
    "smollm3": {"no_rope_layers": [1, 0]},
}
LEADING = "gemma3_text", "qwen3_moe", "lfm2"


def stock_model(family, seed=0, **settings):
    model = tiny_model(family, seed=seed, **MODELS.get(family, {}) | settings)
    generator = torch.Generator().manual_seed(seed)
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:  # Biases and norms begin with one value throughout.
            tensor.add_(torch.randn(len(tensor), generator=generator), alpha=0.2)
    return model


def only_fused(stock, monkeypatch):
    """Load a model whose steps fail if they leave the fused layers."""
    model, _ = load(stock)
    monkeypatch.setattr(hf, "_StepHandler", None)
    return model


@pytest.mark.parametrize("family", MODELS)
def test_fused_parts_equal_stock(family, monkeypatch):
    stock = stock_model(family)
    model = only_fused(stock, monkeypatch)
    assert_stock_logits(model, stock, 230, tolerance=1e-3)
    new = stock_model(family, seed=1)
    model.load_weights(new.state_dict())
    assert_stock_logits(model, new, 20, tolerance=1e-3)


@pytest.mark.parametrize("isa", cpu_isas()[1:])
@pytest.mark.parametrize("family", ["gemma2", "qwen2_moe", "lfm2_moe"])
def test_other_instruction_sets(family, isa, monkeypatch):
    for module in cpu_fused, cpu_linear:
        monkeypatch.setattr(module, "cpu_isas", lambda: [isa])
    stock = stock_model(family)
    assert_stock_logits(only_fused(stock, monkeypatch), stock, 40, tolerance=1e-3)


@pytest.mark.parametrize("family", LEADING)
def test_half_precision_is_as_near_to_the_truth_as_stock(family, monkeypatch):
    stock, tokens = stock_model(family).bfloat16(), random_tokens(200, 0)
    model = only_fused(stock, monkeypatch)
    cache = new_cache(model)
    with cache.open(tokens) as sequence, cache.prepare([sequence], logits="all") as step:
        ours = model(step)
    with torch.no_grad():
        theirs, truth = (
            stock.to(dtype)(torch.tensor([tokens])).logits[0]
            for dtype in (torch.bfloat16, torch.float32)
        )
    # Rounding sends a few tokens to other experts, on either side.
    assert (ours - truth).abs().median() <= 1.25 * (theirs - truth).abs().median()


@pytest.mark.parametrize("family", LEADING)
async def test_chunks_hits_beams_and_drafts(family, monkeypatch):
    stock, prompt = stock_model(family), random_tokens(9, 0) * 8
    search = kg.BeamSearch(width=3, max_tokens=8)
    tokens, beams = stock_greedy(stock, prompt, 20), stock_search(stock, prompt, search)
    model = only_fused(stock, monkeypatch)
    options = {
        "cache": kg.CacheConfig(max_tokens=1024, state_slots=32),
        "scheduler": kg.SchedulerConfig(max_step_tokens=13),
    }
    for speculative in kg.NGramDraft(), kg.ModelDraft(model):
        async with kg.Engine(model, speculative=speculative, **options) as engine:
            for _ in range(2):
                answer, searched = await asyncio.gather(
                    engine.generate(prompt, greedy(20)), engine.generate(prompt, search)
                )
                assert answer.outputs[0].token_ids == tokens
                assert_outputs(searched.outputs, beams)
            assert answer.cached_tokens
    assert engine.stats().accepted_tokens


ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
ROUTED = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ADAPTERS = {
    "gemma3_text": [{"target_modules": "all-linear"}, ATTENTION | {"use_dora": True}],
    "lfm2": [{"target_modules": "all-linear", "use_dora": True}, {"target_modules": ["in_proj"]}],
    "phi3": [{"target_modules": "all-linear"}],
    "qwen3_moe": [
        ATTENTION | ROUTED,
        {"target_modules": [], "target_parameters": ["gate.weight", "experts.down_proj"], "r": 3},
    ],
    "qwen2_moe": [ATTENTION | ROUTED, {"target_modules": r".*shared_expert(_gate|\..*_proj)"}],
}


@pytest.mark.parametrize("family", ADAPTERS)
async def test_adapters_run_in_the_kernels_and_equal_peft(family, tmp_path, monkeypatch):
    stock = stock_model(family)
    configs = {f"adapter-{index}": config for index, config in enumerate(ADAPTERS[family])}
    cache = kg.CacheConfig(max_tokens=1024, state_slots=32)
    async with kg.Engine(only_fused(stock, monkeypatch), cache=cache) as engine:
        await check_mixed(engine, await load_trained(engine, stock, tmp_path, configs))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2, "clip_qkv": 1e6}),
        ("glm4_moe", {"n_routed_experts": 8, "n_group": 4, "topk_group": 3}),
        ("ministral3", {"head_dim": 16}),  # It scales queries, but only at far positions.
    ],
)
def test_another_part_means_no_fusion(family, settings):
    model, _ = load(stock_model(family, **settings).bfloat16())
    assert not model.fused


def on_output(change):
    return lambda stock: lambda *args, **kwargs: change(stock(*args, **kwargs))


def on_weights(change):
    return on_output(lambda routing: (routing[0], change(routing[1]), routing[2]))


SLIGHTLY = on_output(lambda y: y * 1.0001)
OUT_OF_REACH = on_output(lambda y: y.clamp(max=1e9))
DESIGNS = [
    ("gemma3_text", modeling_gemma3.Gemma3RMSNorm, SLIGHTLY),
    ("gemma3_text", modeling_gemma3.Gemma3RMSNorm, OUT_OF_REACH),
    ("gemma3_text", modeling_gemma3.Gemma3MLP, SLIGHTLY),
    ("gemma3_text", modeling_gemma3.Gemma3DecoderLayer, OUT_OF_REACH),
    ("gemma3_text", modeling_gemma3.Gemma3DecoderLayer, on_output(lambda y: y + 1e-3)),
    ("qwen3_moe", modeling_qwen3_moe.Qwen3MoeExperts, SLIGHTLY),
    ("qwen3_moe", modeling_qwen3_moe.Qwen3MoeExperts, OUT_OF_REACH),
    ("qwen3_moe", modeling_qwen3_moe.Qwen3MoeTopKRouter, on_weights(lambda y: y + 1e-4)),
    ("lfm2", modeling_lfm2.Lfm2ShortConv, SLIGHTLY),
    ("lfm2", modeling_lfm2.Lfm2ShortConv, OUT_OF_REACH),
]


@pytest.mark.parametrize(("family", "part", "change"), DESIGNS)
def test_a_slightly_different_design_is_found_by_its_behaviour(family, part, change, monkeypatch):
    """The patch passes for transformers' own code, as a new family or release would."""
    monkeypatch.setattr(recognition, "user_code", lambda _: ())
    stock = stock_model(family).bfloat16()
    recognition.recognize(stock)
    forward = part.forward
    patch = change(forward)
    patch.__wrapped__ = forward  # A mixer is known by its signature.
    monkeypatch.setattr(part, "forward", patch)
    with pytest.raises(recognition.UnrecognizedError):
        recognition.recognize(stock)


@pytest.mark.parametrize(
    ("family", "path", "name", "value"),
    [
        ("gemma3_text", "model.layers.1.self_attn.k_norm", "eps", 1e-5),
        ("qwen3_moe", "model.layers.1.mlp.gate", "top_k", 3),
        ("lfm2", "model.layers.1.self_attn", "scaling", 0.26),
    ],
)
def test_a_changed_attribute_means_no_fusion(family, path, name, value):
    stock = stock_model(family)
    setattr(stock.get_submodule(path), name, value)
    model, _ = load(stock)
    assert not model.fused
    assert_stock_logits(model, stock, 20, tolerance=1e-3)
