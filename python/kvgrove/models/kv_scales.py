"""The scales for an FP8 cache that a checkpoint was calibrated with."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import torch

from kvgrove.config import CacheConfig
from kvgrove.errors import InvalidArgumentError, UnsupportedModelError
from kvgrove.kernels.backend import FP8
from kvgrove.layers import Latent, Layer

KV_SCALE = re.compile(
    r"^(?!.*\b(?:mtp|visual|vision|audio)).*?\b(?:layers|h)\.(?P<layer>\d+)\.(?!.*\.\d+\.).*\b"
    r"(?:(?P<kind>k|v|kv)_scale|(?P<projection>k|v)_proj\.output_scale)$"
)
"""The names that vLLM reads, in the layers of the language model that attend just once."""

Scales: TypeAlias = dict[tuple[int, str], float]
"""By a decoder layer's index, and "k" or "v"."""


def read_kv_scales(files: Sequence[Path]) -> Scales:
    """Return the scales in a checkpoint's files. transformers drops most of them as it loads."""
    from safetensors import safe_open

    scales: Scales = {}
    for path in files:
        with safe_open(path, "pt") as file:
            for match in filter(None, map(KV_SCALE.match, sorted(file.keys()))):
                for kind in match["kind"] or match["projection"]:
                    scales[int(match["layer"]), kind] = _largest(file.get_tensor(match[0]))
    return scales


def module_kv_scales(module: torch.nn.Module) -> Scales:
    """Return the scales with which compressed-tensors' attention rounds K and V to FP8."""
    scales: Scales = {}
    for path, part in module.named_modules():
        rounding = getattr(vars(part).get("quantization_scheme"), "input_activations", None)
        if rounding and (rounding.type, rounding.num_bits) == ("float", 8):
            for name, scale in part.named_parameters(path, recurse=False):
                if (match := KV_SCALE.match(name)) and match["kind"]:
                    scales[int(match["layer"]), match["kind"]] = _largest(scale)
    return scales


def _largest(scale: torch.Tensor) -> float:
    """The cache has one scale for all heads. With the largest, none of them saturates."""
    return float(scale.detach().float().max())


def by_cache_layer(
    scales: Scales, layers: Sequence[Layer], decoder_layers: Mapping[int, int]
) -> list[tuple[float, float]] | None:
    """Return `CacheConfig.kv_scales`, given the decoder layer of each layer that attends."""
    if not scales:
        return None
    pairs = []
    for index, layer in enumerate(layers):
        k, v = (scales.get((decoder_layers.get(index, -1), kind)) for kind in "kv")
        k, v = (next((x for x in pair if x is not None), 1.0) for pair in ((k, v), (v, k)))
        # A latent is one vector of what transformers caches as K and as V.
        pairs.append((max(k, v),) * 2 if isinstance(layer, Latent) else (k, v))
    return pairs


def with_kv_scales(config: CacheConfig, model: object) -> CacheConfig:
    """Give an FP8 cache the model's scales, unless the user has chosen some."""
    if config.kv_dtype != FP8 or config.kv_scales is not None:
        return config
    try:
        return replace(config, kv_scales=getattr(model, "kv_scales", None))
    except InvalidArgumentError as error:
        raise UnsupportedModelError(
            f"the checkpoint's KV scales cannot be used, so give kv_scales: {error}"
        ) from None
