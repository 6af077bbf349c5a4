"""The leading open families at a tiny size, each as the class in which it is published."""

import copy
from functools import partial

import pytest
import torch
import transformers

from tests.images.tiny import END, IMAGE, START, VIDEO, tiny_image_model
from tests.images.tiny import FAMILIES as IMAGE_FAMILIES
from tests.tiny import FAMILIES, WINDOW, forget_slowly, tiny_model, tiny_settings

_EXPERTS = {"head_dim": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 4,
}
_QWEN = dict(IMAGE_FAMILIES["qwen3_5"])
_QWEN_TEXT = _QWEN.pop("text_config")
_AXES = _QWEN_TEXT["rope_parameters"]
_MISTRAL4 = FAMILIES["deepseek_v3"] | {
    # Its queries are scaled by how often their position has passed the original length.
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 64.0,
        "original_max_position_embeddings": 32,
        "llama_4_scaling_beta": 0.5,
    },
}


def _wrapper(model_type, text_type, text=None, **settings):
    """Return an image-text model whose language model is `tiny_model(text_type, **text)`."""
    text_config = tiny_settings(text_type) | {"model_type": text_type} | (text or {})
    settings |= {"text_config": text_config, "tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    return forget_slowly(model).eval()


_BUILDERS = {
    "Llama 3": partial(
        tiny_model,
        "llama",
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 1e4,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    ),
    "Qwen3": partial(tiny_model, "qwen3"),
    "Qwen3 MoE": partial(tiny_model, "qwen3_moe", **_EXPERTS, num_experts=4),
    "GLM-4.5": partial(tiny_model, "glm4_moe", **_EXPERTS, n_routed_experts=4),
    "MiniMax M2": partial(
        tiny_model, "minimax_m2", head_dim=16, num_local_experts=4, num_experts_per_tok=2
    ),
    "Phi-4": partial(tiny_model, "phi3"),
    "OLMo 3": partial(tiny_model, "olmo3", num_hidden_layers=4, sliding_window=WINDOW),
    "gpt-oss": partial(tiny_model, "gpt_oss"),
    "Gemma 3": partial(tiny_image_model, "gemma3"),
    "Qwen3.5": partial(_wrapper, "qwen3_5_moe", "qwen3_5_moe_text", _QWEN_TEXT, **_QWEN),
    "Granite 4": partial(tiny_model, "granitemoehybrid"),
    "Nemotron 3": partial(
        tiny_model,
        "nemotron_h",
        **_EXPERTS,
        num_hidden_layers=4,
        layers_block_type=["linear_attention", "moe", "full_attention", "linear_attention"],
        n_routed_experts=4,
        moe_shared_expert_intermediate_size=32,
        mamba_num_heads=8,
        mamba_head_dim=16,
        ssm_state_size=8,
        n_groups=1,
        chunk_size=16,
    ),
    "Kimi Linear": partial(tiny_model, "kimi_linear"),
    "DeepSeek V3": partial(tiny_model, "deepseek_v3"),
    "Qwen3-VL": partial(tiny_image_model, "qwen3_vl"),
    "Mistral Small 3": partial(tiny_image_model, "mistral3"),
    "Mistral Small 4": partial(
        _wrapper,
        "mistral3",
        "mistral4",
        _MISTRAL4,
        vision_config=IMAGE_FAMILIES["mistral3"]["vision_config"],
        image_token_id=IMAGE,
    ),
    "Kimi K2.5": partial(
        _wrapper,
        "kimi_k25",
        "deepseek_v3",
        vision_config=_TOWER | {"pos_emb_height": 8, "pos_emb_width": 8},
        projection_hidden_size=32,
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=START,
        vision_end_token_id=END,
    ),
    "Llama 4": partial(
        _wrapper,
        "llama4",
        "llama4_text",
        vision_config=_TOWER
        | dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 32)
        | {"image_size": 16, "intermediate_size": 128},
        image_token_index=IMAGE,
        boi_token_index=START,
        eoi_token_index=END,
    ),
    "Gemma 4": partial(
        _wrapper,
        "gemma4",
        "gemma4_text",
        {"pad_token_id": 0},
        vision_config=_TOWER
        | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
    ),
    "DeepSeek V3.2": partial(tiny_model, "deepseek_v32"),
    "GLM-5": partial(tiny_model, "glm_moe_dsa"),
    "Mistral Large 4": partial(tiny_image_model, "mistral_large4"),
    "Qwen 4": partial(_wrapper, "qwen4", "qwen4_text", {"rope_parameters": _AXES}, **_QWEN),
    "DeepSeek V4": partial(tiny_model, "deepseek_v4"),
}
NAMES = tuple(_BUILDERS)


def tiny_family(name):
    """Return a new float32 model in eval mode, or skip if transformers lacks its type."""
    build = _BUILDERS[name]
    if build.args[0] not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {build.args[0]}")
    return build()
