"""Bytes per token from a config, against the models' published shapes."""

import json

import pytest
import torch
import transformers

from kvgrove.cli.main import main
from kvgrove.errors import ModelLoadError, UnsupportedModelError
from kvgrove.layers import state_bytes, window_of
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


def footprint_of(fields, folder):
    (folder / "config.json").write_text(json.dumps(fields))
    return read_footprint(str(folder))


def test_a_model_that_also_takes_images_has_the_size_of_its_text_model(tmp_path, capsys):
    text = {"num_hidden_layers": 36, "num_key_value_heads": 8, "head_dim": 128}
    transformers.Qwen3VLConfig(text_config=text).save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path), "--memory", "24GiB", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["token_bytes"], plan["notes"]) == ([{"from_length": 0, "bytes": 147_456}], [])


@pytest.mark.parametrize("method", ["awq", "fp8", "compressed-tensors", "a-new-one"])
def test_quantized_weights_have_no_bearing(method, tmp_path):
    fields = SMALL | {"model_type": "llama", "quantization_config": {"quant_method": method}}
    found = footprint_of(fields, tmp_path)
    assert (found.token_bytes, found.notes) == (2 * 32 * 2 * 128 * 2, ())


MAMBA_CHANNEL = 4 * 2 + 16 * 4  # Four inputs of the convolution, and a state in float32.
GEMMA_LAYERS = {"num_hidden_layers": 3, "num_key_value_heads": 1}


@pytest.mark.parametrize(
    ("fields", "size", "state", "note"),
    [
        ({"model_type": "bloom", "n_layer": 30, "hidden_size": 4096}, 491_520, 0, "interface"),
        ({"model_type": "mpt", "n_layers": 2}, 2 * 2 * 2048 * 2, 0, "ALiBi"),
        # Five vectors a layer, of which three are in float32.
        ({"model_type": "rwkv", **SMALL}, 0, 2 * 4096 * (2 * 2 + 3 * 4), "interface"),
        # Two of its layers keep three inputs of a convolution, and a state in float32.
        ({"model_type": "recurrent_gemma", **GEMMA_LAYERS}, 1024, 2 * 2560 * (3 * 2 + 4), "mixer"),
        ({"model_type": "mamba", **SMALL}, 0, 2 * 1536 * MAMBA_CHANNEL, None),
        ({"model_type": "jamba", "num_hidden_layers": 8}, 4096, 7 * 8192 * MAMBA_CHANNEL, None),
    ],
)
def test_a_model_that_the_engine_refuses_has_a_size(fields, size, state, note, tmp_path):
    found = footprint_of(fields, tmp_path)
    assert (found.token_bytes, state_bytes(found.layers)) == (size, state)
    assert note in found.notes[0] if note else not found.notes


def test_what_is_left_out_is_printed(tmp_path, capsys):
    text = {"num_hidden_layers": 3, "cross_attention_layers": [1]}
    transformers.MllamaConfig(text_config=text).save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path), "--memory", "24GiB"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "Token    8.0 KiB" in lines
    assert any(line.startswith("Note") and "images" in line for line in lines)


NEW = {
    "model_type": "brand_new",
    "auto_map": {"AutoConfig": "configuration.Config"},
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "num_attention_heads": 16,
}
ALTERNATING = {"sliding_window": 512, "layer_types": ["sliding_attention", "full_attention"] * 2}


@pytest.mark.parametrize(
    ("fields", "values_per_layer", "windows"),
    [
        (NEW, 2 * 1024, {None}),
        (NEW | {"num_key_value_heads": 2, "head_dim": 128}, 2 * 2 * 128, {None}),
        (NEW | {"multi_query": True}, 2 * 64, {None}),
        (NEW | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}, 576, {None}),
        (NEW | {"sliding_window": 512, "use_sliding_window": False}, 2 * 1024, {None}),
        (NEW | ALTERNATING, 2 * 1024, {None, 512}),
        ({"model_type": "new_vl", "llm_config": NEW}, 2 * 1024, {None}),
        ({"model_type": "new_vl", "text_config": NEW | {"model_type": "llama"}}, 2 * 1024, {None}),
    ],
)
def test_an_unknown_type_is_read_by_its_fields(fields, values_per_layer, windows, tmp_path):
    found = footprint_of(fields | {"torch_dtype": "float32"}, tmp_path)
    assert found.token_bytes == 4 * values_per_layer * torch.float32.itemsize
    assert set(map(window_of, found.layers)) == windows
    assert "transformers does not know" in found.notes[0]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"mamba_d_state": 16}, "mamba_d_state"),
        ({"index_head_dim": 128}, "index_head_dim"),
        ({"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ({"layer_types": ["full_attention", "linear_attention"] * 2}, "linear_attention"),
        ({"d_head": 128}, "d_head"),
        ({"qk_head_dim": 192}, "qk_head_dim"),
        ({"architectures": ["NewForMaskedLM"]}, "not a causal language model"),
        ({"is_causal": False}, "not a causal language model"),
        ({"sliding_window": 512}, "which layers"),
        ({"num_attention_heads": None}, "no num_attention_heads"),
        ({"num_key_value_heads": [2, 4]}, "not a positive integer"),
        ({"num_hidden_layers": 10**12}, "more than 4,096 layers"),
        ({"head_dim": 10**6}, "head_dim must be"),
        ({"model_type": "bert"}, "not a causal language model"),
    ],
)
def test_a_config_that_does_not_show_what_layers_keep_is_refused(fields, cause, tmp_path):
    with pytest.raises(UnsupportedModelError, match=f"cannot size the cache of .*{cause}"):
        footprint_of(NEW | fields, tmp_path)
