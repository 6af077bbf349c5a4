"""Every causal and image-text model type equals stock on text at a tiny size, or is refused.

This takes minutes, so pytest collects it only by name: run `make test-models`.
"""

import copy

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

from kvgrove.errors import UnsupportedModelError
from kvgrove.models.identity import ModelDigest
from kvgrove.models.loader import load
from tests.models.paged import assert_stock_logits
from tests.tiny import FAMILIES, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")

CAUSAL, IMAGE_TEXT = "AutoModelForCausalLM", "AutoModelForImageTextToText"
TYPES = {
    CAUSAL: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    IMAGE_TEXT: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
CASES = [
    pytest.param(auto, name, id=name if auto == CAUSAL else f"{name}-image-text")
    for auto, classes in TYPES.items()
    for name in sorted(classes)
    if auto == CAUSAL or classes[name] != TYPES[CAUSAL].get(name)
]
LENGTH = 40
MAX_WEIGHTS = 20_000_000
SIZES = {
    256: "vocab_size vocab_size_per_layer_input",
    128: "mamba_d_ssm",
    64: "hidden_size d_model n_embd n_embed emb_dim embedding_size word_embed_proj_dim lru_width"
    " intermediate_size ffn_dim d_ff dff n_inner d_inner decoder_ffn_dim encoder_ffn_dim"
    " ffn_hidden_size intermediate_size_mlp dense_intermediate_size attention_hidden_size"
    " embed_dim out_hidden_size projection_dim projector_hidden_size projection_hidden_size"
    " projector_input_dim projector_output_dim vision_output_dim mlp_dim output_proj_dims",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"
    " expert_ffn_hidden_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank"
    " index_n_heads indexer_n_heads",
    24: "sliding_window attention_chunk_size",
    16: "head_dim d_head kv_channels v_head_dim global_head_dim swa_head_dim index_head_dim"
    " linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim mamba_d_head"
    " hidden_size_per_layer_input mamba_chunk_size chunk_size indexer_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_d_state"
    " ssm_state_size state_size index_topk indexer_budget",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads"
    " decoder_attention_heads encoder_attention_heads linear_num_key_heads linear_num_heads"
    " linear_num_value_heads num_experts num_local_experts n_routed_experts moe_num_experts"
    " zero_expert_num",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts depth",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace pad_token_id bos_token_id"
    " eos_token_id",
    0: "num_kv_shared_layers",
    0.1: "initializer_range init_std",
}
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
LATENT_SIZES = {"head_dim": 8, "qk_head_dim": 16}
HYBRID = ["linear_attention", "full_attention"] * 2
ROPE = {"rope_type": "default", "rope_theta": 1e4}
OVERRIDES = {
    "bailing_hybrid": {"layer_types": HYBRID, "num_local_experts": 4, "n_group": 1, "head_dim": 8}
    | {"num_key_value_heads": 4, "num_experts_per_tok": 2},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": ROPE | {"mrope_section": [2, 2, 4]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zaya": {"num_experts_per_tok": 1},
}
"""What these types need besides the common sizes."""


def shrink(config, depth, cuts_lists):
    """Return the settings that make a config tiny. A `depth` of None keeps its layers."""
    own = {name: value for name, value in config.to_dict().items() if value is not None}
    sizes = {name: size for size, names in SIZES.items() for name in names.split()}
    sizes |= LATENT_SIZES if "qk_rope_head_dim" in own else {}
    sizes |= dict.fromkeys(DEPTHS, depth) if depth else {}
    settings = {name: size for name, size in sizes.items() if type(own.get(name)) in (int, float)}
    if "num_key_value_heads" in settings and "kv_lora_rank" not in settings:
        settings["num_key_value_heads"] = 2
    if "is_decoder" in own:
        settings["is_decoder"] = True
    if "mrope_section" in getattr(config, "ignore_keys_at_rope_validation", ()) and (
        "rope_type" in own.get("rope_parameters", ())
    ):
        rope = own["rope_parameters"] | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 1.0}
        settings["rope_parameters"] = rope
    for name, value in own.items():
        if name in config.sub_configs:
            part = getattr(config, name)
            settings[name] = {"model_type": part.model_type} | shrink(part, depth, cuts_lists)
        elif cuts_lists and isinstance(value, list) and len(value) == config.num_hidden_layers:
            settings[name] = value[:depth]
    return settings


def build(auto, model_type):
    """Return the first tiny model that stock transformers can run, or skip with the reason."""
    if auto == CAUSAL and model_type in FAMILIES:
        return tiny_model(model_type)
    for depth, cuts_lists in (4, False), (4, True), (None, False):
        try:
            config_class = transformers.CONFIG_MAPPING[model_type]
            settings = shrink(config_class(), depth, cuts_lists)
            config = config_class(**settings | OVERRIDES.get(model_type, {}))
            with torch.device("meta"):
                size = from_config(auto, config).num_parameters()
            if size > MAX_WEIGHTS:
                raise MemoryError(f"{size} weights")
            model = from_config(auto, config)
            with torch.no_grad():
                output = model(input_ids=torch.arange(8)[None], use_cache=False)
            assert not output.logits.isnan().any()
        except Exception as error:
            reason = repr(error)[:120]
        else:
            return model
    return pytest.skip(f"{model_type} has no tiny form: {reason}")


def from_config(auto, config):
    torch.manual_seed(0)
    return (
        getattr(transformers, auto)
        .from_config(copy.deepcopy(config), dtype=torch.float32, attn_implementation="eager")
        .eval()
    )


@pytest.mark.parametrize(("auto", "model_type"), CASES)
def test_a_model_equals_stock_or_is_refused(auto, model_type, tmp_path):
    stock = build(auto, model_type)
    stock.set_attn_implementation("eager")
    try:
        model, _ = load(stock)
    except UnsupportedModelError as error:
        pytest.xfail(f"refused: {error}")
    assert_stock_logits(model, stock, min(LENGTH, model.max_context or LENGTH), tolerance=1e-3)

    # An unmodified model keeps the id of its checkpoint, whether it was built or read.
    stock.save_pretrained(tmp_path)
    for digest in model.digest, ModelDigest(type(stock).from_pretrained(tmp_path), None):
        assert digest.missing_name() is None
        assert "+" not in digest(), digest._modifications
