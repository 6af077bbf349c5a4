"""A model's layers are found from its own code, with weights or from a config alone."""

import pytest
import torch
import transformers

from kvgrove.layers import Attention, Latent, Recurrent
from kvgrove.models.footprint import read_footprint
from kvgrove.models.loader import load
from tests.tiny import CONTEXT, WINDOW, tiny_model

FULL, SLIDING = Attention(2, 16), Attention(2, 16, window=WINDOW)


def expected_layers(family, dtype):
    if family == "deepseek_v3":
        return (Latent(24 + 8, 24),) * 2
    mixer = {
        "granitemoehybrid": Recurrent([(128 + 2 * 8, 4), (8, 16, 8)], [dtype, torch.float32]),
        "qwen3_next": Recurrent([(2 * 16 + 64, 4), (4, 8, 16)], [dtype, torch.float32]),
        "lfm2": Recurrent([(64, 3)], [dtype]),
    }.get(family)
    return (mixer, FULL, mixer) if mixer else (SLIDING, FULL)


@pytest.mark.parametrize(
    ("family", "dtype", "token_bytes"),
    [
        ("gemma3_text", "bfloat16", 2 * 64 * 2),
        ("gpt_oss", "bfloat16", 2 * 64 * 2),
        ("granitemoehybrid", "bfloat16", 64 * 2),
        ("granitemoehybrid", "float32", 64 * 4),
        ("qwen3_next", "float16", 64 * 2),
        ("lfm2", "float32", 64 * 4),
        ("deepseek_v3", "bfloat16", 2 * 32 * 2),
    ],
)
def test_a_config_gives_the_layers_of_the_loaded_model(
    family, dtype, token_bytes, tmp_path, device
):
    stock = tiny_model(family)
    stock.config.save_pretrained(tmp_path)
    model, _ = load(stock, device=device, dtype=dtype)
    assert model.layers == expected_layers(family, getattr(torch, dtype))
    assert model.max_context >= CONTEXT
    footprint = read_footprint(str(tmp_path), dtype)
    assert footprint == (token_bytes, dtype, model.layers, model.max_context, ())


def test_deepseek_v3_at_its_published_size(tmp_path):
    transformers.DeepseekV3Config(num_hidden_layers=4).save_pretrained(tmp_path)
    assert read_footprint(str(tmp_path)).layers == (Latent(576, 512),) * 4


@pytest.mark.parametrize(("window", "layer"), [(WINDOW, SLIDING), (CONTEXT, FULL)])
def test_a_window_counts_if_the_context_outgrows_it(window, layer):
    model, _ = load(tiny_model("mistral", sliding_window=window))
    assert (model.layers, model.max_context) == ((layer, layer), CONTEXT)
