"""Copies the adapter out of a live PEFT model, as `save_pretrained` would write it."""

import json
import math
from typing import Any, NamedTuple

import torch

from kvgrove.errors import UnsupportedAdapterError
from kvgrove.lora.config import PeftConfig
from kvgrove.models import wrappers
from kvgrove.models.peft_layers import peft_configs, peft_layers

_EMBEDDINGS = ("embed_tokens", "lm_head")
"""PEFT saves the base weights of these with an adapter that targets one of them."""


class Snapshot(NamedTuple):
    config: PeftConfig
    tensors: dict[str, torch.Tensor]
    """On the host, under the names of an adapter's file."""


def take_snapshot(source: torch.nn.Module) -> Snapshot:
    """Copy the active adapter. Every rank of a sharded model must call this at the same point."""
    configs = peft_configs(source)
    if not configs:
        raise UnsupportedAdapterError(f"the {type(source).__name__} has no adapter of PEFT's")
    model = wrappers.Unwrapper(gathers=False).unwrap(source)
    layers = {
        path: layer
        for path, layer in peft_layers(model).items()
        if wrappers.is_a(layer, "peft.BaseTunerLayer")
    }
    names = sorted({name for layer in layers.values() for name in layer.active_adapters})
    if len(names := names or list(configs)) != 1:
        raise UnsupportedAdapterError(f"the model must have one active adapter, not {names}")
    name = names[0]
    config = PeftConfig(json.loads(json.dumps(configs[name].to_dict(), default=_to_json)))
    _require_saved_scales(layers, name, config)

    embeddings = [layer for path, layer in layers.items() if path.endswith(_EMBEDDINGS)]
    has_embeddings = any(name in (*own.lora_A, *own.lora_embedding_A) for own in _lora(embeddings))
    has_embeddings &= configs[name].trainable_token_indices is None
    if has_embeddings and any(layer.merged for layer in embeddings):
        raise UnsupportedAdapterError("the adapter is merged into the embeddings: unmerge it first")
    return Snapshot(config, _copy_tensors(model, name, has_embeddings))


def _copy_tensors(model: Any, name: str, has_embeddings: bool) -> dict[str, torch.Tensor]:
    from peft import get_peft_model_state_dict

    # PEFT only chooses among placeholders, so that the shards are gathered here, in a fixed order.
    state = wrappers.saved_tensors(model)
    placeholders = {key: torch.empty(0) for key in state}
    values = {id(placeholders[key]): tensor for key, tensor in state.items()}
    chosen = get_peft_model_state_dict(
        model, dict(placeholders), name, save_embedding_layers=has_embeddings
    )
    tensors = {}
    for key in sorted(chosen):
        tensor = values.get(id(chosen[key]), chosen[key])
        tensor = wrappers.gather(tensor) if wrappers.is_sharded(tensor) else tensor
        if tensor.is_meta:
            raise UnsupportedAdapterError(f"the adapter's {key} is on the meta device")
        tensors[key] = tensor.detach().to("cpu", copy=True)
    return tensors


def _lora(layers: list[Any]) -> list[Any]:
    return [layer for layer in layers if wrappers.is_a(layer, "peft.LoraLayer")]


def _require_saved_scales(layers: dict[str, Any], name: str, config: PeftConfig) -> None:
    """Refuse an adapter that has been scaled at run time, which its config does not show."""
    for path, layer in layers.items():
        if (scale := vars(layer).get("scaling", {}).get(name)) is None:
            continue
        parameter = vars(layer).get("parameter_name")
        target = path.replace(".base_layer", "") + (f".{parameter}" if parameter else "")
        if not math.isclose(scale, config.scale(target)):
            raise UnsupportedAdapterError(
                f"{path} scales the adapter by {scale:g}, but its config by "
                f"{config.scale(target):g}: undo that first"
            )


def _to_json(value: object) -> object:
    return sorted(value) if isinstance(value, set) else repr(value)
