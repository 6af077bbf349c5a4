"""Tiny random transformers models, and stock generation as the oracle for them."""

import torch
import transformers

VOCAB_SIZE = 256
CONTEXT = 2048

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
_FAMILIES = {
    "gpt2": {},
    "mistral": _LLAMA_LIKE | {"sliding_window": None},
    "qwen3": _LLAMA_LIKE | {"head_dim": 32},
}


def tiny_model(family, *, seed=0, **config_overrides):
    """Return a new float32 model in eval mode on the CPU. `family` is a transformers model type."""
    settings = _COMMON | _FAMILIES.get(family, _LLAMA_LIKE) | config_overrides
    config = transformers.AutoConfig.for_model(family, **settings)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def stock_greedy(model, prompt_ids, max_tokens):
    """Return the new tokens of transformers' own greedy search, a final EOS included."""
    prompt = torch.as_tensor(prompt_ids, dtype=torch.int64, device=model.device)[None]
    output = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=max_tokens, do_sample=False
    )
    return output[0, prompt.shape[1] :].tolist()
