"""Tiny models that each library quantizes and saves in its own way."""

import json
from functools import partial

import torch
import transformers
from safetensors.torch import save_file

from tests.tiny import tiny_model

# The kernels and the groups of several formats need multiples of 128.
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 2}
INT8_ROWS = {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "channel"}}
FP8_KV = {"num_bits": 8, "type": "float", "strategy": "tensor"}


def stock(folder, dtype=torch.float32, **options):
    """Return transformers' own load of a checkpoint."""
    options = {"device_map": "cpu"} | options
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, dtype=dtype, **options)


def logprobs_by_token(model, tokens):
    """Decode one token at a time, so that no token's rounding can depend on another's."""
    cache, rows = transformers.DynamicCache(config=model.config), []
    with torch.no_grad():
        for token in torch.tensor(tokens, device=model.device):
            output = model(token.view(1, 1), cache=cache, use_cache=True)
            rows.append(output.logits[0, 0].float().log_softmax(-1).cpu())
    return torch.stack(rows)


def _quantize_on_load(settings, folder, model):
    model.save_pretrained(folder / "dense")
    stock(folder / "dense", model.dtype, quantization_config=settings).save_pretrained(folder)


def save_bitsandbytes(folder, model, **settings):
    _quantize_on_load(transformers.BitsAndBytesConfig(**settings), folder, model)


def save_torchao(folder, model, kind, granularity=None):
    from torchao import quantization

    options = {"granularity": getattr(quantization, granularity)()} if granularity else {}
    settings = transformers.TorchAoConfig(getattr(quantization, kind)(**options))
    _quantize_on_load(settings, folder, model)


def _split_experts(model):
    """Make each expert three linear layers, as they are in a checkpoint."""
    for path, part in list(model.named_modules()):
        if path.endswith(".experts"):
            experts = torch.nn.ModuleList()
            for gate_up, down in zip(part.gate_up_proj.data, part.down_proj.data, strict=True):
                experts.append(torch.nn.ModuleDict())
                for name, weight in zip(
                    ("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True
                ):
                    linear = torch.nn.Linear(*weight.T.shape, bias=False)
                    linear.weight.data = weight.clone()
                    experts[-1][f"{name}_proj"] = linear
            model.set_submodule(path, experts)


def save_compressed(folder, model, scheme, kv_cache_scheme=None, ignore=("lm_head",)):
    """Round weights to the nearest, and give each static activation a scale of its own."""
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    groups = {scheme: ["Linear"]} if isinstance(scheme, str) else scheme
    config = ct.QuantizationConfig(
        config_groups=groups, kv_cache_scheme=kv_cache_scheme, ignore=list(ignore)
    )
    _split_experts(model)
    ct.apply_quantization_config(model, config)
    for index, part in enumerate(model.modules()):
        if weights := getattr(getattr(part, "quantization_scheme", None), "weights", None):
            rows, columns = (*part.weight_scale.shape, 1)[:2]
            blocks = part.weight.data.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
            if (overall := getattr(part, "weight_global_scale", None)) is not None:
                overall = overall.data.fill_(8)
            extremes = blocks.amin((1, 3)), blocks.amax((1, 3))
            scale, zero = calculate_qparams(*extremes, weights, global_scale=overall)
            part.weight_scale.data = scale.view_as(part.weight_scale)
            part.weight_zero_point.data = zero.view_as(part.weight_scale)
        for name, scale in {"input": 0.1, "q": 0.04, "k": 0.03, "v": 0.02}.items():
            if hasattr(part, f"{name}_scale"):
                getattr(part, f"{name}_scale").data.fill_(scale * (1 + index / 50))
            if hasattr(part, f"{name}_global_scale"):
                getattr(part, f"{name}_global_scale").data.fill_(100)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def save_fp8(folder, model, extra=()):
    """Write FP8 projections with a scale for each block, as DeepSeek and Qwen publish them."""
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        scale = tensors[name].float().abs().max().view(1, 1) / 448
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scale
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    save_file(tensors | dict(extra), folder / "model.safetensors")
    edit_config(folder, quant_method="fp8", weight_block_size=[128, 128])


def edit_config(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | settings
    (folder / "config.json").write_text(json.dumps(config))


FORMATS = {
    "fp8": save_fp8,
    "ct-w4a16": partial(save_compressed, scheme="W4A16"),
    "ct-w4a16-asymmetric": partial(save_compressed, scheme="W4A16_ASYM"),
    "ct-w8a16": partial(save_compressed, scheme={"group": INT8_ROWS}),
    "ct-w8a8": partial(save_compressed, scheme="W8A8"),
    "ct-fp8-static": partial(save_compressed, scheme="FP8"),
    "ct-fp8-dynamic": partial(save_compressed, scheme="FP8_DYNAMIC"),
    "ct-fp8-block": partial(save_compressed, scheme="FP8_BLOCK"),
    "ct-fp8-kv": partial(save_compressed, scheme="FP8_DYNAMIC", kv_cache_scheme=FP8_KV),
    "ct-nvfp4": partial(save_compressed, scheme="NVFP4"),
    "ct-mxfp4": partial(save_compressed, scheme="MXFP4A16"),
    "ao-int8": partial(save_torchao, kind="Int8WeightOnlyConfig"),
    "ao-int8-dynamic": partial(save_torchao, kind="Int8DynamicActivationInt8WeightConfig"),
    "ao-fp8": partial(save_torchao, kind="Float8WeightOnlyConfig"),
    "ao-intx": partial(save_torchao, kind="IntxWeightOnlyConfig"),
    "ao-intx-dynamic": partial(save_torchao, kind="Int8DynamicActivationIntxWeightConfig"),
    "bnb-nf4": partial(
        save_bitsandbytes,
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
    ),
    "bnb-fp4": partial(save_bitsandbytes, load_in_4bit=True),
    "bnb-int8": partial(save_bitsandbytes, load_in_8bit=True, llm_int8_threshold=0.0),
    "bnb-int8-outliers": partial(save_bitsandbytes, load_in_8bit=True, llm_int8_threshold=2.5),
}


def save(name, folder, family="llama", dtype=torch.float32, **overrides):
    """Write a tiny model in one of `FORMATS`, and return its folder."""
    FORMATS[name](folder, tiny_model(family, **SIZES | overrides).to(dtype))
    return folder
