"""What a model keeps in the cache, found from its config alone.

A model that transformers knows is built on the meta device, where its weights have shapes and no
bytes. It is then probed like one that was loaded, or if the engine would refuse it, run on
transformers' own cache. For any other model, the config's usual fields are read.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch

from kvgrove.errors import InvalidArgumentError, UnsupportedModelError
from kvgrove.kernels.backend import DTYPES
from kvgrove.layers import Indexer, Layer, Recurrent, token_bytes
from kvgrove.models.config_fields import context_from_fields, layers_from_fields, text_fields
from kvgrove.models.hf import redirect
from kvgrove.models.image_text import auto_class
from kvgrove.models.int8 import rounded_bytes
from kvgrove.models.loader import checking, locate, read_config, reading
from kvgrove.models.probe import ModelProbe, probe, refuse_by_config
from kvgrove.models.stock_cache import layers_of_stock_cache

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


class Footprint(NamedTuple):
    token_bytes: int
    """One token, in all attention and latent layers."""

    dtype: str
    layers: tuple[Layer, ...]
    max_context: int | None
    notes: tuple[str, ...]
    """Sentences that say what the sizes assume or leave out."""


class _Found(NamedTuple):
    layers: tuple[Layer, ...]
    max_context: int | None
    notes: tuple[str, ...] = ()


def read_footprint(source: str, dtype: str | None = None) -> Footprint:
    """Return what a model keeps in the cache, from the config of a name or a folder alone.

    `dtype` defaults to the model's own, or else to bfloat16.
    """
    name = locate(source)
    fields, config = _read_config(name)
    text = text_fields(fields)
    named = (str(part.get(key)) for part in (fields, text) for key in ("dtype", "torch_dtype"))
    own = next((each for each in named if f"torch.{each}" in map(str, DTYPES)), "bfloat16")
    dtype = dtype or own
    try:
        found = _find_layers(name, fields, config)
    except UnsupportedModelError as error:
        reason = _reason(name, error)
        raise UnsupportedModelError(f"cannot size the cache of {name}: {reason}") from error

    notes = found.notes
    if config and config.model_type != fields.get("model_type") and text is not fields:
        notes += ("These are the sizes of its text model. transformers does not know the whole.",)
    if text.get("cross_attention_layers") or text.get("cross_layer_interval"):
        notes += ("The keys and values of images, in its cross-attention layers, are not counted.",)
    wanted: torch.dtype = getattr(torch, dtype)
    layers = tuple(_in_dtype(layer, wanted) for layer in found.layers)
    size = sum(token_bytes(x, wanted.itemsize) for x in layers if not isinstance(x, Recurrent))
    return Footprint(size, dtype, layers, found.max_context, notes)


def weight_bytes(source: str, dtype: str) -> tuple[int, int]:
    """Return the size of a model's weights in `dtype`, and with `quantization="int8"`."""
    config, itemsize = read_config(name := locate(source)), getattr(torch, dtype).itemsize
    with checking(name):
        if getattr(config, "quantization_config", None):
            raise UnsupportedModelError("it is already quantized: leave out --quantization")
        module = _build(config)
    return itemsize * module.num_parameters(), rounded_bytes(module, itemsize)


def _read_config(name: str) -> "tuple[dict[str, Any], PreTrainedConfig | None]":
    """Return a config's fields, and the config itself if transformers knows its types."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    is_folder = Path(name).is_dir()
    with reading(name if is_folder else f"{name} (not a folder, so taken as a hub name)"):
        if is_folder and not Path(name, "config.json").is_file():
            raise FileNotFoundError("the folder has no config.json")
        fields = PreTrainedConfig.get_config_dict(name)[0]
        if not fields:
            raise FileNotFoundError("it has no config.json, or an empty one")
        text = text_fields(fields)
        for part in fields, text:  # How the weights are stored has no bearing on the cache.
            part.pop("quantization_config", None)
        if fields.get("model_type") in CONFIG_MAPPING:
            if text.get("model_type", fields["model_type"]) in CONFIG_MAPPING:
                return fields, CONFIG_MAPPING[fields["model_type"]].from_dict(deepcopy(fields))
        elif text.get("model_type") in CONFIG_MAPPING:  # A known text model in a new wrapper.
            return fields, CONFIG_MAPPING[text["model_type"]].from_dict(deepcopy(text))
    return fields, None


def _find_layers(name: str, fields: dict[str, Any], config: "PreTrainedConfig | None") -> _Found:
    if fields.get("is_encoder_decoder") or (config and config.is_encoder_decoder):
        raise UnsupportedModelError("it is an encoder-decoder model")
    if config is None:
        kind = text_fields(fields).get("model_type")
        return _from_fields(fields, f"transformers does not know the type {kind!r}")

    try:
        with checking(name):
            refuse_by_config(config)
            probed = probe_on_meta(config)
        return _Found(probed.layers, probed.limit.positions if probed.limit else None)
    except UnsupportedModelError as error:
        # A pass that has failed on the meta device might work with real weights.
        verdict = "may not run" if error.__cause__ else "does not run"
        note = f"The engine {verdict} it: {_reason(name, error)}."

    text = config.get_text_config(decoder=True)
    context = getattr(text, "max_position_embeddings", None) or 0
    # The text model alone needs no tower, but some types have no class of their own for it.
    for candidate in [text] if text is config else [text, config]:
        try:
            with checking(name), _MetaConditionsAreFalse():
                layers = layers_of_stock_cache(_build(candidate))
            notes = note, "The sizes are those of transformers' own cache."
            return _Found(layers, context if context > 0 else None, notes)
        except UnsupportedModelError as error:
            if error.__cause__ is None:
                raise
            failure = _reason(name, error)
    if auto_class(config) is None or not getattr(text, "is_decoder", True):
        raise UnsupportedModelError(f"{config.model_type} is not a causal language model")
    return _from_fields(fields, failure)


def probe_on_meta(
    config: "PreTrainedConfig", change: Callable[["PreTrainedModel"], None] = lambda _: None
) -> ModelProbe:
    """Probe the model that a config builds, without weights, and after a `change` to it."""
    with _MetaConditionsAreFalse():
        change(module := _build(config))
        redirect(module)
        return probe(module)


def _from_fields(fields: dict[str, Any], why: str) -> _Found:
    text = text_fields(fields)
    note = f"The sizes assume the usual meaning of its config's fields, since {why}."
    try:
        return _Found(layers_from_fields(text), context_from_fields(text), (note,))
    except (UnsupportedModelError, InvalidArgumentError) as error:
        raise UnsupportedModelError(f"{why}, and {error}") from None


def _reason(name: str, error: UnsupportedModelError) -> str:
    return str(error).removeprefix(f"cannot run {name}: ")


def _build(config: "PreTrainedConfig") -> "PreTrainedModel":
    from transformers import AutoModel

    # A text model that only comes inside a wrapper has no class with a head.
    with torch.device("meta"):
        # Experts run on the meta device only in bfloat16.
        module = (auto_class(config) or AutoModel).from_config(
            deepcopy(config),
            dtype=torch.bfloat16,
            attn_implementation="eager",
            trust_remote_code=False,
        )
    return cast("PreTrainedModel", module.eval())


def _in_dtype(layer: Layer, dtype: torch.dtype) -> Layer:
    """Give `dtype` to the states that were probed in bfloat16. Those in float32 stay so."""
    if isinstance(layer, Indexer) and layer.dtype == torch.bfloat16:
        return replace(layer, dtype=dtype)
    if not isinstance(layer, Recurrent):
        return layer
    return Recurrent(
        layer.shapes, [dtype if own == torch.bfloat16 else own for own in layer.dtypes]
    )


class _MetaConditionsAreFalse(torch.overrides.TorchFunctionMode):
    """Take a condition on values, which meta tensors lack, as false.

    Masks ask whether the row holds one sequence, and rotations whether it is long. Neither answer
    changes a shape.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.__bool__ and args[0].is_meta:
            return False
        return func(*args, **(kwargs or {}))
