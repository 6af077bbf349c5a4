"""Finds a model's indexers and compressors, and brings their selections to its attention calls.

An indexer's result arrives there by itself, as `indices`. A compressor (DeepSeek V4) would append
all its entries to K and its selection to the mask. Here it appends none, and attention reads the
entries from the cache.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import torch

from kvgrove.errors import UnsupportedModelError
from kvgrove.layers import Indexer
from kvgrove.models.hooks import forward_hooks
from kvgrove.models.indexer import Arguments, IndexerForward

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

SPARSE_LAYER_TYPES = {
    "indexed_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
}

_COMPRESSED_ATTENTION = "DeepseekV4Attention"


class IndexHandler(Protocol):
    def index(
        self, indexer: IndexerForward, arguments: Arguments, tensors: Sequence[torch.Tensor]
    ) -> tuple[int, torch.Tensor]:
        """Return the layer that holds a module's keys, and its `[tokens, width]` selection."""


CurrentHandler: TypeAlias = Callable[[], IndexHandler | None]


@dataclass(slots=True)
class Compression:
    """Goes with the keywords of a compressed layer to its compressor and its attention call."""

    window_mask: torch.Tensor | None
    """The model's own, which the layer does not get."""

    entries: int | None = None
    indices: torch.Tensor | None = None


def redirect(model: torch.nn.Module, current: CurrentHandler) -> None:
    """Make the model's indexers and compressors reach the handler of the pass in progress."""
    for part in model.modules():
        if any(cls.__name__ == _COMPRESSED_ATTENTION for cls in type(part).__mro__):
            vars(part)["forward"] = partial(_attend_compressed, current, part.forward)
            if (compressor := _cached_child(part, "compressor")) is not None:
                _redirect_compressor(compressor, current)
        elif (indexer := _cached_child(part, "indexer")) is not None and not _is_redirected(
            indexer
        ):
            own = IndexerForward(indexer, selects="positions")
            vars(indexer)["forward"] = partial(_index, current, own)


def take_selection(options: dict[str, Any]) -> bool:
    """Put a compressed layer's selection in an attention call's options. Say if it is one."""
    if (compression := options.pop("compression", None)) is None:
        return False
    mask, options["attention_mask"] = options["attention_mask"], compression.window_mask
    if mask.shape != (1, 1, 1, 1):
        raise UnsupportedModelError("its attention takes a mask or bias of its own")
    options["entries"], options["indices"] = compression.entries, compression.indices
    return True


class SelectionProbe:
    """Checks, in the probing pass, that attention applies each selection and nothing else."""

    def __init__(self) -> None:
        self.calls: list[tuple[IndexerForward, Arguments, Sequence[torch.Tensor]]] = []
        self._selections: list[torch.Tensor] = []
        self._sparse_layers = 0

    def index(
        self, indexer: IndexerForward, arguments: Arguments, tensors: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        """Return the selection of one token, so that its mask shows if another is added to it."""
        indexer.describe(arguments, tensors)
        self.calls.append((indexer, arguments, tensors))
        self._selections.append(tensors[0].new_zeros((1, 1), dtype=torch.int32))
        return self._selections[-1]

    def accept(self, options: dict[str, Any]) -> None:
        """Take the indices of an indexer, and their mask, out of an attention call's options."""
        indices, mask = options.pop("indices", None), options["attention_mask"]
        is_compressed = options.get("entries") is not None
        self._sparse_layers += is_compressed or indices is not None
        if indices is None:
            return
        if not any(getattr(indices, "selection", None) is own for own in self._selections):
            raise UnsupportedModelError("its attention takes indices that are not an indexer's")
        if not is_compressed:
            options["attention_mask"] = None
            if mask is not None and not _hides_all_but_first(mask):
                raise UnsupportedModelError("its attention takes a mask beside its indexer's")

    def require_all(self, config: "PreTrainedConfig") -> None:
        """Refuse a model with a sparse layer that ran as a dense one, as short rows may."""
        layer_types = getattr(config.get_text_config(), "layer_types", None) or ()
        if self._sparse_layers < sum(kind in SPARSE_LAYER_TYPES for kind in layer_types):
            raise UnsupportedModelError("it has sparse layers without an indexer that we can run")


def _hides_all_but_first(mask: torch.Tensor) -> bool:
    if mask.shape[:-1] != (1, 1, 1) or not mask.is_floating_point():
        return False
    least = torch.finfo(mask.dtype).min
    return mask.is_meta or bool((mask[..., 0] == 0) & (mask[..., 1:] <= least).all())


def _cached_child(module: torch.nn.Module, name: str) -> torch.nn.Module | None:
    """Return the submodule of this name, if it takes a mask and a `Cache`."""
    if not isinstance(child := getattr(module, name, None), torch.nn.Module):
        return None
    parameters = inspect.signature(type(child).forward).parameters
    return child if {"attention_mask", "cache"} <= parameters.keys() else None


def _is_redirected(indexer: torch.nn.Module) -> bool:
    return getattr(indexer.forward, "func", None) is _index


def _redirect_compressor(compressor: torch.nn.Module, current: CurrentHandler) -> None:
    if forward_hooks(compressor):
        raise UnsupportedModelError("a hook on its compressor would not see the earlier entries")
    own = IndexerForward(compressor, selects=None)
    vars(compressor)["forward"] = partial(_compress, current, own)
    if (indexer := _cached_child(compressor, "indexer")) is not None:
        own = IndexerForward(indexer, selects="entries")
        vars(indexer)["forward"] = partial(_index, current, own)


def _index(current: CurrentHandler, indexer: IndexerForward, *args: Any, **kwargs: Any) -> Any:
    if (handler := current()) is None:
        return indexer.forward(*args, **kwargs)
    _, selection = handler.index(indexer, *indexer.split(args, kwargs))
    indices = selection[None]
    vars(indices)["selection"] = selection  # A tensor that the model derives from it has none.
    return indices


def _compress(
    current: CurrentHandler,
    compressor: IndexerForward,
    *args: Any,
    compression: Compression | None = None,
    **kwargs: Any,
) -> Any:
    if (handler := current()) is None or compression is None:
        return compressor.forward(*args, **kwargs)
    arguments, tensors = compressor.split(args, kwargs)
    compression.entries, _ = handler.index(compressor, arguments, tensors)
    if (indexer := getattr(compressor.module, "indexer", None)) is not None:
        compression.indices = indexer(*args, **kwargs)
    entry: Indexer = compressor.layers[-1]
    no_entries = tensors[0].new_empty((1, 1, 0, entry.dim), dtype=entry.dtype)
    return no_entries, tensors[0].new_empty((1, 1, 0), dtype=torch.bool)


def _attend_compressed(
    current: CurrentHandler, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    if current() is None:
        return forward(*args, **kwargs)
    masks = kwargs["attention_mask"]
    unused = kwargs["hidden_states"].new_zeros(1, 1, 1, 1)
    kwargs["attention_mask"] = masks | {"sliding_attention": unused}
    return forward(*args, **kwargs, compression=Compression(masks["sliding_attention"]))
