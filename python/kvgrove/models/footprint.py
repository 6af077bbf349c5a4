"""The bytes that a token takes in the cache, from a model's config alone.

The model is built on the meta device, where its weights have shapes and no bytes, and then
surveyed like one that was loaded.
"""

from typing import Any, NamedTuple

import torch

from kvgrove.kernels.interface import DTYPES
from kvgrove.models.attention import PAGED, STOCK, select_attention
from kvgrove.models.loading import locate, read_config, refusing
from kvgrove.models.survey import survey


class Footprint(NamedTuple):
    token_bytes: int
    """K and V, in all layers."""

    dtype: str


def read_footprint(source: str, dtype: str | None = None) -> Footprint:
    """Read the config of a name or a folder. `dtype` defaults to its own, or else to bfloat16."""
    from transformers import AutoModelForCausalLM

    name = locate(source)
    config = read_config(name)
    own = config.dtype if config.dtype in DTYPES else torch.bfloat16
    dtype = dtype or str(own).removeprefix("torch.")

    with refusing(name):
        with torch.device("meta"):
            # Experts run on the meta device only in bfloat16.
            module = AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16, attn_implementation=STOCK, trust_remote_code=False
            )
        select_attention(module, PAGED)
        _fix_rotations(module)
        layers = survey(module.eval()).layers
    values = sum(it.num_kv_heads * (it.head_dim + (it.value_dim or it.head_dim)) for it in layers)
    return Footprint(values * getattr(torch, dtype).itemsize, dtype)


def _fix_rotations(module: Any) -> None:
    """Rotations that adapt to the length would read the positions, which have no values here."""
    for part in module.modules():
        if kind := getattr(part, "rope_type", None):
            part.rope_type = dict.fromkeys(kind, "default") if isinstance(kind, dict) else "default"
