"""Tiny random transformers models, and stock generation as the oracle for them."""

import torch
import transformers

VOCAB_SIZE = 256
CONTEXT = 2048
WINDOW = 24
TOP_K = 16

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
    # Weights this large make every token of the context matter to the answer.
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_LLAMA_LIKE = {"intermediate_size": 128, "num_key_value_heads": 2}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_ALTERNATING = _LLAMA_LIKE | {
    "head_dim": 16,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
    # With tied weights, a random model only repeats its last token.
    "tie_word_embeddings": False,
}
_HYBRID = _LLAMA_LIKE | {"num_hidden_layers": 3, "tie_word_embeddings": False}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
FAMILIES = {
    "gpt2": {},
    "mistral": _LLAMA_LIKE | {"sliding_window": None},
    "qwen2_moe": _LLAMA_LIKE | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "qwen3": _LLAMA_LIKE | {"head_dim": 32},
    "gemma2": _ALTERNATING | {"query_pre_attn_scalar": 16, "attn_logit_softcapping": 5.0},
    "gemma3_text": _ALTERNATING | {"query_pre_attn_scalar": 16},
    "gpt_oss": _ALTERNATING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "falcon_h1": _LLAMA_LIKE | _MAMBA2 | {"mamba_d_ssm": 128},
    "granitemoehybrid": _HYBRID
    | _MAMBA2
    | {
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 64,
    },
    "qwen3_next": _HYBRID
    | _EXPERTS
    | {
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 16,
        "num_experts": 4,
        "shared_expert_intermediate_size": 32,
    },
    "lfm2": _HYBRID | {"layer_types": ["conv", "full_attention", "conv"]},
    "deepseek_v3": _LLAMA_LIKE
    | _EXPERTS
    | {
        "num_key_value_heads": 4,
        "kv_lora_rank": 24,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 32,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
    },
}
FAMILIES["llama4_text"] = _LLAMA_LIKE | {
    "head_dim": 16,
    "intermediate_size_mlp": 64,
    "num_local_experts": 2,
    "no_rope_layers": [1, 0],
    "attention_chunk_size": WINDOW,
    # The queries' scale then changes every few positions, and by much.
    "floor_scale": 5,
    "attn_scale": 0.5,
}
FAMILIES["gemma4_text"] = _ALTERNATING | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 512,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "hidden_size_per_layer_input": 16,
}
FAMILIES["qwen3_5_text"] = FAMILIES["qwen3_next"]
FAMILIES["deepseek_v2"] = FAMILIES["deepseek_v3"]
FAMILIES["kimi_linear"] = FAMILIES["deepseek_v3"] | {
    "layer_types": ["linear_attention", "full_attention"],
    "q_lora_rank": None,
    "num_experts": 4,
    "linear_head_dim": 16,
    "linear_num_heads": 4,
}
FAMILIES["lfm3"] = (
    _ALTERNATING | _HYBRID | {"layer_types": ["conv", "sliding_attention", "full_attention"]}
)
FAMILIES["dots3_note_text"] = FAMILIES["deepseek_v3"] | {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
    "head_dim": 24,
    "first_k_dense_replace": 2,
    "per_layer_config": {},
}
# Index scores pass a ReLU, so with few heads they would tie at 0, where stock has no one answer.
_INDEXER = {"index_n_heads": 32, "index_head_dim": 16, "index_topk": TOP_K}
FAMILIES["deepseek_v32"] = FAMILIES["deepseek_v3"] | _INDEXER
FAMILIES["glm_moe_dsa"] = FAMILIES["deepseek_v32"] | {
    "num_hidden_layers": 3,
    "indexer_types": ["full", "shared", "full"],
}
FAMILIES["qwen4_text"] = FAMILIES["qwen3_next"] | {
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 32,
    "indexer_head_dim": 16,
    "indexer_budget": TOP_K,
}
FAMILIES["deepseek_v4"] = (
    _EXPERTS
    | _INDEXER
    | {
        "num_hidden_layers": 3,
        "layer_types": [
            "sliding_attention",
            "compressed_sparse_attention",
            "heavily_compressed_attention",
        ],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 20},
        "index_topk": TOP_K // 4,
        "sliding_window": WINDOW // 2,
        "head_dim": 32,
        "q_lora_rank": 16,
        "o_groups": 2,
        "o_lora_rank": 16,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 2,
        "n_routed_experts": 4,
        "num_hash_layers": 0,
    }
)


def tiny_settings(family):
    """Return the entries of a tiny config. `family` is a transformers model type."""
    return _COMMON | FAMILIES.get(family, _LLAMA_LIKE)


def tiny_model(family, *, seed=0, **config_overrides):
    """Return a new float32 model in eval mode on the CPU. `family` is a transformers model type."""
    settings = tiny_settings(family) | config_overrides
    config = transformers.AutoConfig.for_model(family, **settings)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(
            config,
            dtype=torch.float32,
            # The default, "sdpa", drops Gemma 2's softcap.
            attn_implementation="eager" if family == "gemma2" else None,
        )
    return forget_slowly(model).eval()


def forget_slowly(model):
    """As initialized, a recurrent state forgets within a few tokens, which would hide its loss."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.copy_(torch.linspace(-6, -1, weight.numel()).view_as(weight))
    return model


def stock_greedy(model, prompt_ids, max_tokens):
    """Return the new tokens of transformers' own greedy search, a final EOS included."""
    prompt = torch.as_tensor(prompt_ids, dtype=torch.int64, device=model.device)[None]
    output = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=max_tokens, do_sample=False
    )
    return output[0, prompt.shape[1] :].tolist()
