"""The bytes that a token takes in the cache, from a model's config alone.

`survey` learns the same from a pass through the model, which needs its weights.
"""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from kvgrove.kernels.interface import DTYPES
from kvgrove.models.limits import _STATELESS_LAYER_TYPES, refuse_by_config
from kvgrove.models.loading import _locate, _reading, _refusing

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class Footprint(NamedTuple):
    token_bytes: int
    """K and V, in all layers."""

    dtype: str


def read_footprint(source: str, dtype: str | None = None) -> Footprint:
    """Read the config of a name or a folder. `dtype` defaults to its own, or else to bfloat16."""
    from transformers import AutoConfig

    name = _locate(source)
    is_folder = Path(name).is_dir()
    with _reading(name if is_folder else f"{name} (not a folder, so taken as a hub name)"):
        if is_folder and not Path(name, "config.json").is_file():
            raise FileNotFoundError("the folder has no config.json")
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    with _refusing(name):
        refuse_by_config(config)
    with _reading(f"the layer shapes of {name}"):
        text = config.get_text_config()
        kinds = getattr(text, "layer_types", None)
        values = sum(
            _values_per_token(layer)
            for index, layer in enumerate(text.per_layer_config)
            if not kinds or kinds[index] not in _STATELESS_LAYER_TYPES
        )
        if values <= 0:
            raise ValueError("it has no attention layers")
    own = next((it for it in (text.dtype, config.dtype) if it in DTYPES), torch.bfloat16)
    dtype = dtype or str(own).removeprefix("torch.")
    return Footprint(values * getattr(torch, dtype).itemsize, dtype)


def _values_per_token(layer: "PreTrainedConfig") -> int:
    heads: int = layer.num_attention_heads
    kv_heads: int = getattr(layer, "num_key_value_heads", None) or heads
    key_dim: int = (
        getattr(layer, "qk_head_dim", None)
        or getattr(layer, "head_dim", None)
        or layer.hidden_size // heads
    )
    return kv_heads * (key_dim + (getattr(layer, "v_head_dim", None) or key_dim))
