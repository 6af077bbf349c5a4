"""Quantized checkpoints: which of them run, and how they are loaded."""

import re
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

from kvgrove.errors import UnsupportedModelError
from kvgrove.models.identity import is_plain
from kvgrove.models.kv_scales import KV_SCALE
from kvgrove.models.quantized_layers import is_fp8_layer, is_quantized

if TYPE_CHECKING:
    from pathlib import Path

    from transformers import PreTrainedConfig, PreTrainedModel

_DEQUANTIZED_METHODS = ("fp8", "mxfp4")
"""transformers applies the scales of these as it loads. Its kernels for them come from the hub."""

LIBRARY_METHODS = ("bitsandbytes", "compressed-tensors", "torchao")
"""Each is also the name of the package that runs it."""

_SCALE = re.compile(
    r"[._](weight_scale\w*|scale_(inv|weight)|scales?|qzeros|zero_point|absmax|SCB|g_idx)$"
)

_ACTIVATION_SCALE = re.compile(r"\.(input|q|prob)_scale$")
"""Such a scale only says how to round an activation, so a dequantized layer is right without it."""

_EXPERTS_GLOBAL_SCALE = re.compile(r"\.experts\.\d+\.\w+\.weight_global_scale$")
"""NVFP4 has these. transformers reads them as it joins the experts, and then leaves them out."""


def _quantization(config: "PreTrainedConfig") -> tuple[Any, str | None]:
    """Return a config's quantization settings and their method, wherever transformers looks."""
    for holder in config, config.get_text_config(decoder=True):
        if settings := getattr(holder, "quantization_config", None):
            entries = settings if isinstance(settings, dict) else vars(settings)
            is_bitsandbytes = entries.get("load_in_8bit") or entries.get("load_in_4bit")
            method = "bitsandbytes" if is_bitsandbytes else entries.get("quant_method", "unnamed")
            return settings, str(getattr(method, "value", method))
    return None, None


def quantization_method(config: "PreTrainedConfig") -> str | None:
    return _quantization(config)[1]


def _quantized_error(method: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"it is quantized with {method}: dequantize it first")


def fixed_dtype(config: "PreTrainedConfig") -> torch.dtype | None:
    """Return the only dtype that a checkpoint runs in, if its weights have that built in."""
    is_fixed = _quantization(config)[1] in ("bitsandbytes", "torchao")
    return config.dtype if is_fixed and isinstance(config.dtype, torch.dtype) else None


def prepare_config(config: "PreTrainedConfig") -> str | None:
    """Set how transformers loads a checkpoint's quantized weights, and return their method."""
    settings, method = _quantization(config)
    if method in _DEQUANTIZED_METHODS:
        settings["dequantize"] = True
    elif method in LIBRARY_METHODS:
        packages = method, "accelerate"
        if missing := [name for name in packages if not find_spec(name.replace("-", "_"))]:
            raise UnsupportedModelError(
                f"it is quantized with {method}, which needs: pip install {' '.join(missing)}"
            )
        _refuse_transforms(settings)
    elif method:
        raise _quantized_error(method)
    return method


def _refuse_transforms(settings: dict[str, Any]) -> None:
    """Refuse rotations, as SpinQuant's and QuIP's, that the weights do not have built in."""
    for group in (settings.get("transform_config") or {}).get("config_groups", {}).values():
        for target in group.get("apply", ()):
            if not str(location := target.get("location")).startswith("weight_"):
                raise UnsupportedModelError(
                    f"its transform_config rotates activations ({location}), "
                    "which transformers leaves out"
                )


def refuse_quantized(module: "PreTrainedModel") -> None:
    """Refuse quantized layers other than the libraries', since a copy can lose their scales."""
    method = _quantization(module.config)[1]
    has_fp8_layers = any(map(is_fp8_layer, module.modules()))
    if method and not (method in LIBRARY_METHODS or (method == "fp8" and has_fp8_layers)):
        raise _quantized_error(method)
    for path, part in module.named_modules():
        if type(part).__name__ == "QuantizedAttentionImpl":
            raise UnsupportedModelError(f"{path} quantizes queries in an attention of its own")
        if is_quantized(part) and (runs_fp8(module.device) or not is_fp8_layer(part)):
            continue
        weights = list(part.parameters(recurse=False))
        floats = [buffer for buffer in part.buffers(recurse=False) if buffer.is_floating_point()]
        for tensor in weights + floats:
            if tensor.itemsize == 1:
                package = type(part).__module__.partition(".")[0]
                raise _quantized_error(f"{type(part).__name__} of {package}, in {tensor.dtype}")
            if not is_plain(tensor):
                kind = f"{type(tensor).__module__}.{type(tensor).__name__}"
                raise UnsupportedModelError(f"its weights are not plain, dense tensors ({kind})")


def runs_fp8(device: torch.device) -> bool:
    """Say whether transformers' FP8 layers have kernels for a device."""
    return device.type == "cuda"


def refuse_lost_scales(files: "list[Path]", method: str | None, dropped: set[str]) -> None:
    """transformers casts 8-bit weights in silence, and drops scales whatever they are called."""
    from safetensors import safe_open

    for key in sorted(filter(_SCALE.search, dropped)):
        is_harmless = KV_SCALE.search(key) or _ACTIVATION_SCALE.search(key)
        if not is_harmless and f"{key.rpartition('.')[0]}.weight" not in dropped:
            raise _quantized_error(f"{method or 'an unnamed method'}, whose {key} is not applied")
    for path in files:
        with safe_open(path, "pt") as file:
            for key in sorted(set(file.keys()) - dropped):
                if _EXPERTS_GLOBAL_SCALE.search(key):
                    raise _quantized_error(f"{method}, whose {key} transformers does not apply")
                dtype = "" if method else file.get_slice(key).get_dtype()
                if key.endswith(".weight") and dtype.startswith(("F8", "I8", "U8")):
                    raise _quantized_error(f"an unnamed method, whose {key} is in {dtype}")
