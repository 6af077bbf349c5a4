"""Quantized checkpoints: which of them run, and how they are loaded."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvgrove.errors import UnsupportedModelError
from kvgrove.models.identity import is_plain

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_DEQUANTIZED_METHODS = ("fp8", "mxfp4")
"""transformers applies the scales of these as it loads, with no other package."""

_SCALE = re.compile(
    r"[._](weight_scale\w*|scale_(inv|weight)|scales?|qzeros|zero_point|absmax|SCB)$"
)


def _quantization(config: "PreTrainedConfig") -> tuple[Any, str | None]:
    """Return a config's quantization settings and their method, wherever transformers looks."""
    for holder in config, config.get_text_config(decoder=True):
        if settings := getattr(holder, "quantization_config", None):
            entries = settings if isinstance(settings, dict) else settings.to_dict()
            is_bitsandbytes = entries.get("load_in_8bit") or entries.get("load_in_4bit")
            method = "bitsandbytes" if is_bitsandbytes else entries.get("quant_method", "unnamed")
            return settings, str(getattr(method, "value", method))
    return None, None


def _quantized_error(method: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"it is quantized with {method}: dequantize it first")


def refuse_quantized(module: "PreTrainedModel") -> None:
    """Refuse quantized layers, since a copy or a cast can lose their scales."""
    if method := _quantization(module.config)[1]:
        raise _quantized_error(method)
    for part in module.modules():
        weights = list(part.parameters(recurse=False))
        floats = [buffer for buffer in part.buffers(recurse=False) if buffer.is_floating_point()]
        for tensor in weights + floats:
            if tensor.itemsize == 1:
                package = type(part).__module__.partition(".")[0]
                raise _quantized_error(f"{type(part).__name__} of {package}, in {tensor.dtype}")
            if not is_plain(tensor):
                kind = f"{type(tensor).__module__}.{type(tensor).__name__}"
                raise UnsupportedModelError(f"its weights are not plain, dense tensors ({kind})")


def prepare_config(config: "PreTrainedConfig") -> str | None:
    """Set how transformers loads a checkpoint's quantized weights, and return their method."""
    settings, method = _quantization(config)
    if method:
        if method not in _DEQUANTIZED_METHODS:
            raise _quantized_error(method)
        settings["dequantize"] = True
    return method


def refuse_lost_scales(folder: Path, method: str | None, dropped: set[str]) -> None:
    """transformers casts 8-bit weights in silence, and drops scales whatever they are called."""
    from safetensors import safe_open

    for key in sorted(filter(_SCALE.search, dropped)):
        if f"{key.rpartition('.')[0]}.weight" not in dropped:
            raise _quantized_error(f"{method or 'an unnamed method'}, whose {key} is not applied")
    if method:
        return
    for path in (*folder.glob("model.safetensors"), *folder.glob("model-*.safetensors")):
        with safe_open(path, "pt") as file:
            for key in sorted(set(file.keys()) - dropped):
                dtype = file.get_slice(key).get_dtype()
                if key.endswith(".weight") and dtype.startswith(("F8", "I8", "U8")):
                    raise _quantized_error(f"an unnamed method, whose {key} is in {dtype}")
