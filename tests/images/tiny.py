"""Tiny random image-text models."""

import copy

import torch
import transformers

from tests.tiny import CONTEXT, VOCAB_SIZE, WINDOW
from tests.tiny import FAMILIES as TEXT_FAMILIES

IMAGE, START, END, VIDEO = range(VOCAB_SIZE - 4, VOCAB_SIZE)

_TEXT = {
    "vocab_size": VOCAB_SIZE,
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_VIT = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 4,
    "initializer_range": 0.2,
}
_AXES = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [4, 2, 2]}
_QWEN_TOKENS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": START,
    "vision_end_token_id": END,
}
_QWEN_VIT = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 64,
    "initializer_range": 0.2,
}
FAMILIES = {
    "llava": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _VIT | {"model_type": "clip_vision_model"},
        "image_token_id": IMAGE,
    },
    "mistral3": {
        "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None},
        "vision_config": _VIT | {"model_type": "pixtral", "head_dim": 16, "image_size": 64},
        "image_token_id": IMAGE,
    },
    "mistral_large4": {
        "text_config": _TEXT
        | TEXT_FAMILIES["deepseek_v32"]
        | {
            "num_hidden_layers": 4,
            "indexer_types": ["full", "shared", "full", "full"],
            "kv_source_layers": [0, 0, 0, 3],
        },
        "vision_config": _VIT | {"head_dim": 16, "image_size": 64},
        "image_token_id": IMAGE,
    },
    "qwen2_5_vl": _QWEN_TOKENS
    | {
        "text_config": _TEXT | {"rope_parameters": _AXES},
        "vision_config": _QWEN_VIT | {"window_size": 16, "fullatt_block_indexes": [1]},
    },
    "qwen3_vl": _QWEN_TOKENS
    | {
        "text_config": _TEXT | {"rope_parameters": _AXES, "num_hidden_layers": 3},
        "vision_config": _QWEN_VIT
        | {"num_position_embeddings": 64, "deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_5": _QWEN_TOKENS
    | {
        "text_config": _TEXT
        | TEXT_FAMILIES["qwen3_5_text"]
        | {"rope_parameters": _AXES | {"partial_rotary_factor": 1.0}},
        "vision_config": _QWEN_VIT | {"num_position_embeddings": 64},
    },
    "gemma3": {
        "text_config": _TEXT | TEXT_FAMILIES["gemma3_text"] | {"sliding_window": WINDOW},
        "vision_config": _VIT,
        "mm_tokens_per_image": 16,
        "image_token_index": IMAGE,
        "boi_token_index": START,
        "eoi_token_index": END,
    },
}


def tiny_image_model(family, *, seed=0, text=None, **overrides):
    """Return a new float32 model in eval mode. `text` overrides entries of its text config."""
    settings = copy.deepcopy(FAMILIES[family]) | {"tie_word_embeddings": False} | overrides
    settings["text_config"] |= text or {}
    config = transformers.AutoConfig.for_model(family, **settings)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        for name, weight in model.named_parameters():
            # Gemma's projection starts as zeros, which would make all images alike.
            if name.endswith("mm_input_projection_weight"):
                weight.data.normal_(std=0.2)
    return model.eval()
