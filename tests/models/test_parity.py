"""Models on the paged cache give the answers of stock transformers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from kvgrove.errors import ModelError
from kvgrove.layers import Attention, Latent
from kvgrove.models.loader import load
from tests.models.paged import assert_stock_logits, new_cache, paged_greedy, random_tokens
from tests.tiny import stock_greedy, tiny_model

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gpt2"])
def test_greedy_equals_stock_cold_and_on_a_hit(family, device):
    stock = tiny_model(family)
    model, _ = load(stock, device=device)
    prompts = [random_tokens(length, seed=length) for length in (1, 17, 70)]
    expected = [stock_greedy(stock, prompt, 12) for prompt in prompts]

    cache = new_cache(model)
    assert paged_greedy(model, prompts, 12, cache=cache) == expected
    assert paged_greedy(model, prompts, 12, cache=cache) == expected
    assert cache.stats().hit_tokens == 16 + 69


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gemma2", {"head_dim": 16, "attn_logit_softcapping": 1.0}),
        ("qwen2", {}),
        ("qwen3_moe", EXPERTS),
        ("phi3", {}),
        ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 24}),  # Only its mask tells.
        ("mistral", {"sliding_window": 3}),
        ("gpt_oss", {}),
        ("deepseek_v2", {}),
        ("deepseek_v3", {"q_lora_rank": None}),
        ("granitemoehybrid", {}),
        ("qwen3_next", {}),
        ("qwen3_5_text", {}),
        ("lfm2", {}),
        ("kimi_linear", {}),  # It has both a mixer and a latent.
        ("falcon_h1", {}),  # Each layer has both a mixer and attention.
        ("mamba2", {"num_heads": 8, "head_dim": 16, "state_size": 8, "chunk_size": 16}),
        ("llama4_text", {}),  # It has chunks, and scales queries by position.
        ("gemma4_text", {}),  # It has shared K and V, and heads of 512.
        ("diffllama", {}),  # Each layer attends twice.
        ("stablelm", {}),  # Its layers get no extra keywords.
    ],
)
def test_every_logit_equals_stock(family, overrides, device):
    stock = tiny_model(family, **overrides)
    stock.set_attn_implementation("eager")
    assert_stock_logits(load(stock, device=device)[0], stock, 100)


@pytest.mark.parametrize(
    ("family", "overrides", "shape"),
    [
        ("qwen3", {}, (2, 32, 32)),
        ("gpt2", {}, (4, 16, 16)),
    ],
)
def test_layers_have_the_shapes_that_attention_gets(family, overrides, shape):
    model, _ = load(tiny_model(family, **overrides))
    found = [(layer.num_kv_heads, layer.head_dim, layer.value_dim) for layer in model.layers]
    assert found == [shape, shape]


def test_a_latent_that_is_not_expanded_by_a_plain_product_is_cached_expanded(device):
    stock = tiny_model("deepseek_v3")
    stock.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda *call: call[2].tanh())
    model, _ = load(stock, device=device)
    assert model.layers == (Attention(4, 24, value_dim=32), Latent(32, 24))
    assert_stock_logits(model, stock, 40)


def test_a_mixer_takes_rows_of_equal_length_together(device):
    stock = tiny_model("lfm2")
    model, _ = load(stock, device=device)
    model.fused, shapes = None, []
    model.module.model.layers[0].conv.in_proj.register_forward_pre_hook(
        lambda _, inputs: shapes.append(inputs[0].shape[:2])
    )
    prompts = [random_tokens(length, seed=seed) for seed, length in enumerate([5, 1, 5, 9, 1])]
    assert paged_greedy(model, prompts, 3) == [stock_greedy(stock, prompt, 3) for prompt in prompts]
    assert shapes == [(2, 1), (2, 5), (1, 9), (5, 1), (5, 1)]


def test_a_step_may_have_no_logit_rows(device):
    model, _ = load(tiny_model("llama"), device=device)
    cache = new_cache(model)
    with cache.open([1, 2, 3]) as sequence, cache.prepare([sequence], [2]) as step:
        assert model(step).shape == (0, 256)


def test_a_pass_that_skips_a_layer_raises():
    model, _ = load(tiny_model("granite"))
    model.fused = None
    del model.module.model.layers[1]
    with pytest.raises(ModelError, match="1 of its 2 layers"):
        paged_greedy(model, [[1, 2, 3]], 1)


@pytest.mark.parametrize("family", ["llama", "kimi_linear"])
def test_threads_run_steps_of_one_model_at_once(family, device):
    stock = tiny_model(family)
    model, _ = load(stock, device=device)
    barrier = threading.Barrier(2, timeout=60)

    def meet(*_):
        barrier.wait()

    model.module.model.layers[1].register_forward_pre_hook(meet)
    prompts = [random_tokens(9), random_tokens(20, seed=1)]
    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(lambda prompt: paged_greedy(model, [prompt], 4)[0], prompts))
    assert answers == [stock_greedy(stock, prompt, 4) for prompt in prompts]


@pytest.mark.weights
@pytest.mark.parametrize(
    ("name", "eos", "context"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", 2, 8192), ("openai-community/gpt2", 50256, 1024)],
)
def test_pretrained_models_equal_stock(name, eos, context, device):
    model, tokenizer = load(name, device=device, dtype="float32")
    assert (model.eos_token_ids, model.max_context) == ((eos,), context)

    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    texts = ["The three largest cities of France are", "def fibonacci(n):"]
    prompts = [tokenizer.encode(text) for text in texts]
    assert paged_greedy(model, prompts, 6) == [stock_greedy(stock, ids, 6) for ids in prompts]


@pytest.mark.weights
def test_a_pretrained_model_answers_a_chat_in_bfloat16(device):
    model, tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct", device=device, dtype="bfloat16")
    prompt = tokenizer.encode_chat([{"role": "user", "content": "What is the capital of France?"}])
    assert "Paris" in tokenizer.decode(paged_greedy(model, [prompt], 8)[0])
