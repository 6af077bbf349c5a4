"""The leading families' footprints, against transformers' own cache and against published sizes.

This takes minutes, so pytest collects it only by name: run `make test-models`.
"""

import pytest
import torch
import transformers

from kvgrove.layers import Recurrent, state_bytes, token_bytes
from kvgrove.models.footprint import _MetaConditionsAreFalse, read_footprint
from kvgrove.models.image_text import auto_class
from tests.models.families import NAMES, tiny_family

pytestmark = pytest.mark.filterwarnings("ignore")

NEEDS = {
    "OLMo 3": {"max_position_embeddings": 65536},
    "Granite 4": {"layer_types": ["linear_attention", "full_attention"] * 16},
}
"""These defaults have a context that is shorter than the window, or no attention at all."""


def growth(footprint, element_bytes):
    """Return what a token adds once all windows are full."""
    layers = [x for x in footprint.layers if not (isinstance(x, Recurrent) or x.window)]
    return sum(token_bytes(layer, element_bytes) for layer in layers)


def stock_bytes(model, length):
    """Return what the layers without a window keep of the tokens, and the recurrent states."""
    tokens = torch.zeros(1, length, dtype=torch.int64, device=model.device)
    with torch.no_grad():
        layers = model(tokens, use_cache=True).past_key_values.layers
    kept, states = [], []
    for fields in map(vars, layers):
        if not fields.get("sliding_window"):
            kept += [fields.get("keys"), fields.get("values")]
        kept += fields.get("compressed_states", {}).values()
        for name in "conv_states", "recurrent_states":
            states += fields.get(name, {}).values()
    return [sum(x.nbytes for x in group if x is not None) for group in (kept, states)]


@pytest.mark.parametrize("name", NAMES)
def test_a_tiny_family_takes_what_transformers_keeps(name, tmp_path):
    model = tiny_family(name)
    model.config.save_pretrained(tmp_path)
    found = read_footprint(str(tmp_path), "float32")
    kept, states = stock_bytes(model, 256)
    # A token's share of a pooled entry is rounded up to whole numbers, which shows at this size.
    assert kept <= 256 * growth(found, 4) <= kept * (1.03 if name == "DeepSeek V4" else 1)
    assert state_bytes(found.layers) == states
    assert not found.notes


@pytest.mark.parametrize("name", NAMES)
def test_a_default_config_takes_what_transformers_keeps(name, tmp_path):
    tiny = tiny_family(name).config
    text_type = tiny.get_text_config().model_type
    options = {} if text_type == tiny.model_type else {"text_config": {"model_type": text_type}}
    config = transformers.AutoConfig.for_model(tiny.model_type, **options | NEEDS.get(name, {}))
    config.save_pretrained(tmp_path)
    found = read_footprint(str(tmp_path), "bfloat16")
    with torch.device("meta"):
        model = auto_class(config).from_config(
            config, dtype=torch.bfloat16, attn_implementation="eager"
        )
    with _MetaConditionsAreFalse():
        assert [128 * growth(found, 2), state_bytes(found.layers)] == stock_bytes(model, 128)
    assert not found.notes


def dense(layers, kv_heads, **others):
    heads = {"num_attention_heads": 4 * kv_heads, "num_key_value_heads": kv_heads, "head_dim": 128}
    return {"num_hidden_layers": layers} | heads | others


@pytest.mark.parametrize(
    ("model_type", "settings", "size"),
    [
        ("llama", dense(80, 8), 80 * 8 * 2 * 128 * 2),
        ("qwen3_moe", dense(94, 4), 94 * 4 * 2 * 128 * 2),
        ("glm4_moe", dense(92, 8), 92 * 8 * 2 * 128 * 2),
        ("gpt_oss", {}, 18 * 8 * 2 * 64 * 2),
        ("gemma3", {"text_config": dense(62, 16)}, 10 * 16 * 2 * 128 * 2),
        ("mistral3", {}, 40 * 8 * 2 * 128 * 2),
        ("llama4", {}, 12 * 8 * 2 * 128 * 2),
        ("deepseek_v3", {}, 61 * 576 * 2),
        ("deepseek_v32", {}, 61 * (576 + 128) * 2),
    ],
)
def test_a_full_size_takes_what_its_shapes_say(model_type, settings, size, tmp_path):
    transformers.AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path)
    assert growth(read_footprint(str(tmp_path), "bfloat16"), 2) == size
