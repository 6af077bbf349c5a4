"""Learn a model's layers from what really arrives at its attention function and its mixers.

Configs spell head counts and widths in many ways, and some models expand or repeat K and V first.
So one pass runs on a few tokens, with zeros for attention's output, and each call is noted. The
`n`-th call of a pass is layer `n` of the cache, which also serves models that attend twice in a
layer, run a layer twice, or have attention and a mixer side by side.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from kvgrove.errors import InvalidArgumentError, UnsupportedModelError
from kvgrove.layers import Attention, Indexer, Latent, Layer, Recurrent
from kvgrove.models.hf import PAGED, PROBED, forward_packed, select_attention
from kvgrove.models.indexer import Arguments, IndexerForward
from kvgrove.models.indexer_check import check_indexers
from kvgrove.models.recurrent import RECURRENT_LAYER_TYPES, Mixer, recurrent_layers
from kvgrove.models.sparse import SPARSE_LAYER_TYPES, SelectionProbe

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_TOKENS = 2
# Options that hold tensors, and that we apply or that bear on no result.
_KNOWN_TENSORS = {"attention_mask", "s_aux", "position_ids", "cache_position", "logits_to_keep"}


class ContextLimit(NamedTuple):
    """The most positions that a model computes correctly, and why."""

    positions: int
    reason: str


@dataclass(frozen=True, slots=True)
class ModelProbe:
    """What one pass showed."""

    layers: tuple[Layer, ...]
    dtype: torch.dtype
    limit: ContextLimit | None
    vocab_size: int
    decoder_layers: dict[int, int]
    """The model's own index for each of `layers` that attends."""


def probe(module: "PreTrainedModel") -> ModelProbe:
    """Run a redirected `module`, and refuse it if the cache cannot serve a call.

    It is left with `PAGED` attention.
    """
    from transformers import AttentionMaskInterface

    AttentionMaskInterface.register(PROBED, describe_mask)
    handler = _ProbeHandler()
    positions = torch.arange(_TOKENS, device=module.device)
    select_attention(module, PROBED)
    try:
        logits = forward_packed(module, handler, positions, positions, logit_rows=positions[:0])
    except InvalidArgumentError as error:
        raise UnsupportedModelError(f"the cache cannot hold its layers: {error}") from None
    select_attention(module, PAGED)

    if not handler.layers:
        raise UnsupportedModelError("no layer of it uses transformers' attention interface")
    if len(handler.dtypes) > 1:
        names = " and ".join(sorted(map(str, handler.dtypes)))
        raise UnsupportedModelError(f"its attention mixes {names}")
    if len(logits):
        raise UnsupportedModelError("it ignores logits_to_keep")

    limit = min((*context_limits(module.config, handler.extents), *handler.limits), default=None)
    handler.selections.require_all(module.config)
    check_indexers(handler.selections.calls, limit and limit.positions)
    layers = tuple(_without_unused_window(limit, layer) for layer in handler.layers)
    dtype = next(iter(handler.dtypes), module.dtype)
    return ModelProbe(layers, dtype, limit, logits.shape[-1], handler.decoder_layers)


class _ProbeHandler:
    """Records the layer that each call of the probing pass stands for."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.decoder_layers: dict[int, int] = {}
        self.dtypes: set[torch.dtype] = set()
        self.limits: list[ContextLimit] = []
        self.extents: set[MaskExtent] = set()
        self.selections = SelectionProbe()
        self._stored: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor | None, options: dict[str, Any]
    ) -> torch.Tensor:
        self.selections.accept(options)
        _check_call(q, k, options)
        if options["layer_idx"] is not None:
            self.decoder_layers[len(self.layers)] = options["layer_idx"]
        window, chunk = extent = extent_of(options["attention_mask"])
        self.extents.add(extent)
        # Flash attention obeys this option and not the mask, so stock has two answers past it.
        if (passed := options.get("sliding_window")) and passed != window:
            self.limits.append(window_limit(min(passed, window or passed)))

        layer: Attention | Latent
        if v is None:
            value_dim = options["value_dim"]
            layer = Latent(k.shape[3], value_dim)
        else:
            value_dim = v.shape[3]
            layer = Attention(k.shape[1], k.shape[3], value_dim=value_dim)
        layer = replace(layer, window=window or chunk, chunked=bool(chunk))
        self.layers.append(replace(layer, kv_source=self._find_source(layer, options["given_kv"])))
        self.dtypes.update(tensor.dtype for tensor in (q, k, v) if tensor is not None)
        return q.new_zeros(_TOKENS, q.shape[1], value_dim)

    def index(
        self, indexer: IndexerForward, arguments: Arguments, tensors: Sequence[torch.Tensor]
    ) -> tuple[int, torch.Tensor]:
        selection = self.selections.index(indexer, arguments, tensors)
        self.layers += indexer.layers
        return len(self.layers) - 1, selection

    def _find_source(self, layer: Layer, kv: tuple[torch.Tensor, torch.Tensor]) -> int | None:
        """Return the earlier layer of the same kind that was given these very tensors, if any."""
        for index, (k, v) in self._stored.items():
            if k is kv[0] and v is kv[1] and self.layers[index] == layer:
                return index
        self._stored[len(self.layers)] = kv
        return None

    def mix(self, mixer: Mixer, hidden: torch.Tensor) -> torch.Tensor:
        output, state = mixer.run(hidden)
        shapes = [getattr(tensor, "shape", ())[:2] for tensor in (hidden, output)]
        if not state or shapes != [(1, _TOKENS)] * 2 or output.shape != hidden.shape:
            raise UnsupportedModelError(
                f"its {type(mixer.module).__name__} is not a mixer from tokens to tokens"
            )
        if not hidden.is_meta:
            mixer.check_resumes(hidden, state)
        self.layers.append(
            Recurrent([part.shape[1:] for part in state], [part.dtype for part in state])
        )
        return output


def _check_call(q: torch.Tensor, k: torch.Tensor, options: dict[str, Any]) -> None:
    if not options["is_causal"]:
        raise UnsupportedModelError("its attention is bidirectional")
    if any(part.ndim != 4 or (part.shape[0], part.shape[2]) != (1, _TOKENS) for part in (q, k)):
        raise UnsupportedModelError("its attention does not have one query and one key per token")
    for name, value in options.items():
        if isinstance(value, torch.Tensor) and name not in _KNOWN_TENSORS:
            raise UnsupportedModelError(f"its attention takes {name}")
    if (sinks := options.get("s_aux")) is not None and sinks.shape != (q.shape[1],):
        raise UnsupportedModelError("its attention does not have one sink per head")


def _without_unused_window(limit: ContextLimit | None, layer: Layer) -> Layer:
    """Drop a layer's window if the context can never outgrow it."""
    if (
        limit
        and not isinstance(layer, Recurrent | Indexer)
        and (layer.window or 0) >= limit.positions
    ):
        return replace(layer, window=None, chunked=False)
    return layer


class MaskExtent(NamedTuple):
    """How far back a mask lets a query see. With neither, it sees everything."""

    window: int | None = None
    chunk: int | None = None


def describe_mask(
    *,
    q_length: int,
    kv_length: int,
    config: Any,
    dtype: torch.dtype,
    device: torch.device,
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: Any,
) -> torch.Tensor:
    """Return a mask of the usual shape, for `extent_of` to read."""
    mask = torch.zeros(1, 1, q_length, kv_length, dtype=dtype, device=device)
    # transformers sets `use_vmap` when a model adds a rule of its own, which could be anything.
    if not use_vmap:
        is_chunk = local_size == getattr(config, "attention_chunk_size", None)
        vars(mask)["extent"] = (
            MaskExtent(chunk=local_size) if is_chunk else MaskExtent(window=local_size)
        )
    return mask


def extent_of(mask: object) -> MaskExtent:
    """Read the mask that came to an attention call, and refuse one that the model has altered."""
    extent = MaskExtent() if mask is None else getattr(mask, "extent", None)
    if extent is None:
        raise UnsupportedModelError("its attention takes a mask or bias of its own")
    return extent


_WINDOWED_LAYER_TYPES = {"sliding_attention", "hybrid_sliding"}
_STATELESS_LAYER_TYPES = {"mlp", "moe"}
# Attention that is plain causal attention, at least up to a length that the config gives.
_CAUSAL_LAYER_TYPES = {"attention", "full_attention", "sliding_attention", "chunked_attention"}


def window_limit(window: int) -> ContextLimit:
    """Return the limit up to which a window, which counts the query itself, hides nothing."""
    return ContextLimit(window, "the model's sliding window, which the cache cannot apply")


def chunk_limit(chunk: int) -> ContextLimit:
    return ContextLimit(chunk, "the model's attention chunk, which its masks do not apply")


def refuse_by_config(config: "PreTrainedConfig") -> None:
    """Raise `UnsupportedModelError` if `config` shows that no context length is safe."""
    if config.is_encoder_decoder:
        raise UnsupportedModelError("it is an encoder-decoder model")
    text = config.get_text_config()
    bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    if bidirectional or not getattr(text, "is_causal", True):
        raise UnsupportedModelError("its attention is bidirectional")
    if getattr(getattr(text, "attn_config", text), "alibi", False):
        raise UnsupportedModelError("it biases attention with ALiBi")
    layer_types = set(getattr(text, "layer_types", None) or ())
    if recurrent_layers(config) and (states := getattr(text, "number_of_conv_states", 1)) > 1:
        raise UnsupportedModelError(f"its recurrent layers keep {states} convolutions each")
    if (
        unknown := layer_types
        - _CAUSAL_LAYER_TYPES
        - SPARSE_LAYER_TYPES
        - RECURRENT_LAYER_TYPES
        - _STATELESS_LAYER_TYPES
    ):
        raise UnsupportedModelError(f"it has layers that are not dense attention ({min(unknown)})")


def context_limits(
    config: "PreTrainedConfig", extents: Container[MaskExtent]
) -> Iterator[ContextLimit]:
    """Yield every limit that `config` sets, given the `extents` that the cache applies."""
    text = config.get_text_config()
    layer_types = getattr(text, "layer_types", None)
    for index, layer in enumerate(text.per_layer_config):
        # Without layer types, a window or a chunk size holds for all layers.
        layer_type = layer_types[index] if layer_types else None
        yield from _position_limits(layer, layer_type)
        window = getattr(layer, "sliding_window", None)
        # transformers' own cache drops what lies beyond this window, even if no mask does.
        if (
            window
            and MaskExtent(window) not in extents
            and layer_type in (None, *_WINDOWED_LAYER_TYPES)
        ):
            yield window_limit(window)
        chunk = getattr(layer, "attention_chunk_size", None)
        if (
            chunk
            and MaskExtent(chunk=chunk) not in extents
            and layer_type in (None, "chunked_attention")
        ):
            yield chunk_limit(chunk)


def _position_limits(config: "PreTrainedConfig", layer_type: str | None) -> Iterator[ContextLimit]:
    ropes: dict[Any, Any] = getattr(config, "rope_parameters", None) or {}
    rope = ropes.get(layer_type, ropes) or {}
    rope_type = rope.get("rope_type", "default")
    original = rope.get("original_max_position_embeddings")

    # Past this point transformers picks the rotation by the largest position in the batch, so a
    # key would depend on its batch mates and on how long its sequence grows. PhiMoE does the same
    # with its `long_mscale`. Dynamic scaling begins at `max_position_embeddings`.
    if original and (rope_type == "longrope" or "long_mscale" in rope):
        yield ContextLimit(original, "where the model's longrope changes all earlier keys")

    if trained := getattr(config, "max_position_embeddings", None):
        if rope_type == "yarn" and original and rope.get("factor"):
            # Users turn YaRN on without raising `max_position_embeddings`.
            trained = max(trained, int(original * rope["factor"]))
        if trained > 0:
            yield ContextLimit(trained, "the model's context length")
