"""Bytes per token from a config, against the models' published shapes."""

import pytest
import transformers

from kvgrove.errors import ModelLoadError, UnsupportedModelError
from kvgrove.models.footprint import read_footprint

SMALL = {"num_hidden_layers": 2}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [1.0] * 48}


@pytest.mark.parametrize(
    ("family", "settings", "values_per_layer"),
    [
        ("llama", {"num_key_value_heads": 8}, 8 * 2 * 128),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, 32 * 2 * 128),
        ("phi3", {"rope_parameters": LONGROPE, "max_position_embeddings": 8192}, 32 * 2 * 96),
        ("gpt2", {}, 12 * 2 * 64),
        ("mixtral", {}, 8 * 2 * 128),
        ("gemma2", {}, 4 * 2 * 256),
    ],
)
def test_a_config_alone_gives_the_bytes(family, settings, values_per_layer, tmp_path):
    transformers.AutoConfig.for_model(family, **SMALL, **settings).save_pretrained(tmp_path)
    assert read_footprint(str(tmp_path))[:2] == (2 * values_per_layer * 2, "bfloat16")


def test_the_dtype_is_the_configs_unless_one_is_given(tmp_path):
    transformers.GPT2Config(**SMALL, dtype="float32").save_pretrained(tmp_path)
    assert read_footprint(str(tmp_path))[:2] == (2 * 2 * 768 * 4, "float32")
    assert read_footprint(str(tmp_path), "float16")[:2] == (2 * 2 * 768 * 2, "float16")


def test_what_cannot_be_loaded_has_no_footprint(tmp_path):
    with pytest.raises(ModelLoadError, match=r"no config\.json"):
        read_footprint(str(tmp_path))
    transformers.T5Config().save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModelError, match="encoder-decoder"):
        read_footprint(str(tmp_path))
