"""Quantized models run with their scales or are refused, and sound ones load in half precision."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import FP8Linear

import kvgrove as kg
from kvgrove.models import cpu_linear, loader
from tests.models.answers import assert_answers_as, assert_unchanged, new_engine, snapshot
from tests.tiny import tiny_model


def quantize(weight):
    scale = weight.detach().abs().max() / 448
    return (weight.detach() / scale).to(torch.float8_e4m3fn), scale


def save_quantized(folder, scale_name, settings):
    """Write a checkpoint with FP8 projections, and return the model that it stands for."""
    model = tiny_model("llama")
    model.config.save_pretrained(folder)
    tensors = snapshot(model)
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            tensors[name], scale = quantize(weight)
            tensors[name.removesuffix("weight") + scale_name] = scale.view(1, 1)
            weight.data = tensors[name].float() * scale
    save_file(tensors, folder / "model.safetensors")
    if settings:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return model


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.mark.parametrize("scale_name", ["weight_scale_inv", "scale"])
async def test_an_fp8_folder_runs_with_its_scales(scale_name, tmp_path, device):
    dequantized = save_quantized(tmp_path, scale_name, FP8)
    async with new_engine(tmp_path, dtype="float32", device=device) as engine:
        await assert_answers_as(engine, dequantized)


async def test_an_mxfp4_folder_runs_with_its_scales(tmp_path, device):
    model = tiny_model("gpt_oss")
    tensors, generator = snapshot(model), torch.Generator().manual_seed(0)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = tensors.pop(name).shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
            exponents = torch.randint(-6, -3, codes.shape[:-1], generator=generator)
            tensors[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
            tensors[f"{name}_scales"] = (exponents + 127).byte()
            values = torch.cat((magnitudes, -magnitudes))[codes] * 2.0 ** exponents[..., None]
            weight.data = values.flatten(2).mT.contiguous()
    config = copy.deepcopy(model.config)
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    async with new_engine(tmp_path, dtype="float32", device=device) as engine:
        await assert_answers_as(engine, model)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"quant_method": "modelopt"}, "modelopt"),
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        (FP8, "fp8, whose .*weight_scale is not applied"),
        (None, "an unnamed method, whose .*weight_scale is not applied"),
    ],
)
def test_a_folder_whose_scales_would_be_dropped_is_refused(settings, reason, tmp_path):
    save_quantized(tmp_path, "weight_scale", settings)
    with pytest.raises(kg.UnsupportedModelError, match=f"quantized with {reason}"):
        new_engine(tmp_path, dtype="float32")


@pytest.mark.parametrize(("scale_name", "settings"), [("factor", None), ("scale_weight", FP8)])
def test_scales_under_another_name_are_refused_too(scale_name, settings, tmp_path):
    save_quantized(tmp_path, scale_name, settings)
    with pytest.raises(kg.UnsupportedModelError, match="quantized with"):
        new_engine(tmp_path, dtype="float32")


def test_a_model_that_transformers_loaded_without_its_scales_is_refused(tmp_path):
    save_quantized(tmp_path, "weight_scale", {"quant_method": "modelopt"})
    with pytest.raises(kg.UnsupportedModelError, match="quantized with modelopt"):
        new_engine(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_fp8_layers_are_refused(dtype):
    model = tiny_model("llama")
    attention = model.model.layers[0].self_attn
    quantized = FP8Linear(64, 64)
    quantized.weight.data, quantized.weight_scale_inv.data = quantize(attention.q_proj.weight)
    attention.q_proj = quantized
    with pytest.raises(kg.UnsupportedModelError, match="quantized with FP8Linear"):
        new_engine(model, dtype=dtype)


@pytest.mark.parametrize("share", [False, True])
def test_a_layer_that_moves_its_scales_on_its_first_call_is_never_called(share):
    """bitsandbytes' `Linear8bitLt` does so."""

    class Int8Linear(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(64, 64, dtype=torch.int8), False)
            self.weight.scale = 0.01

        def forward(self, x):
            self.scale = vars(self.weight).pop("scale", None) or self.scale
            return x @ self.weight.T.float() * self.scale

    model = tiny_model("llama")
    model.model.layers[0].self_attn.q_proj = layer = Int8Linear()
    before = snapshot(model)
    with pytest.raises(kg.UnsupportedModelError, match="quantized with Int8Linear"):
        new_engine(model, share_weights=share)
    assert_unchanged(model, before)
    assert layer.weight.scale == 0.01


async def test_an_update_with_fp8_tensors_is_refused():
    model = tiny_model("llama")
    async with new_engine(model) as engine:
        with pytest.raises(kg.ArgumentTypeError, match="float8"):
            await engine.update_weights({"lm_head.weight": quantize(model.lm_head.weight)[0]})
        await assert_answers_as(engine, model)


def test_the_check_sees_a_cast_that_changes_what_a_layer_does():
    class ScaledWhileNarrow(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * (4 if self.weight.itemsize < 4 else 1)

    model = tiny_model("llama").half()
    model.model.layers[0].mlp.down_proj.__class__ = ScaledWhileNarrow
    with pytest.raises(kg.UnsupportedModelError, match=r"logits in torch\.float32 differ"):
        new_engine(model, dtype="float32")


def test_the_check_sees_a_fault_in_packed_layers(monkeypatch):
    stock = cpu_linear.as_rows
    monkeypatch.setattr(cpu_linear, "as_rows", lambda *result: 2 * stock(*result))
    with pytest.raises(kg.UnsupportedModelError, match="on the paged cache differ"):
        new_engine(tiny_model("gpt2", hidden_size=128, num_hidden_layers=1))


def with_large_biases():
    model = tiny_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    attention = model.model.layers[0].self_attn
    for projection in attention.q_proj, attention.k_proj:
        projection.weight.detach().view(-1, 2, 8, 64)[:, :, -1] = 0
        projection.bias.detach().view(-1, 2, 8)[:, 0, -1] = 300
    return model


@pytest.mark.parametrize("is_cast", [False, True])
@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.1), (torch.bfloat16, 0.5)])
async def test_large_attention_scores_are_no_reason_to_refuse(
    dtype, tolerance, is_fused, is_cast, monkeypatch
):
    if not is_fused:
        monkeypatch.setattr("kvgrove.models.cpu_fused.fits", lambda *_: False)
    model = with_large_biases()
    if not is_cast:
        for weight in model.parameters():
            weight.data = weight.data.to(dtype)
    served, _ = loader.load(model, dtype=dtype)
    assert bool(served.fused) == is_fused
    async with kg.Engine(served, cache=kg.CacheConfig(max_tokens=64)) as engine:
        await assert_answers_as(engine, with_large_biases(), tolerance)
