"""Find what a model that the engine cannot run keeps, by running it on transformers' own cache."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from kvgrove.errors import UnsupportedModelError
from kvgrove.layers import MAX_HEAD_DIM, Attention, Indexer, Layer, Recurrent

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_FEW_TOKENS = 2
_MANY_TOKENS = 1024
"""A multiple of every number of tokens that layers pool into one entry."""

_CACHE_OUTPUT = re.compile(r"cache|^past|^state$|^mems$")


class _Kept(NamedTuple):
    tensor: torch.Tensor
    owner: Any
    """The cache, or its layer, that the tensor is in."""


def layers_of_stock_cache(module: "PreTrainedModel") -> tuple[Layer, ...]:
    """Return layers that take as much room as all that a module on the meta device keeps.

    Passes of two lengths tell what grows with the tokens from what is a state.
    """
    kept, length = _run(module, _FEW_TOKENS), _FEW_TOKENS
    if any("compress" in path for path in kept):
        kept, length = _run(module, _MANY_TOKENS), _MANY_TOKENS
    longer = _run(module, 2 * length)
    layers: list[Layer] = []
    states = []
    for path, (tensor, owner) in kept.items():
        if path.endswith(".keys"):
            layers.append(_attention(owner))
        elif path.endswith(".values"):
            continue
        elif growth := longer[path].tensor.numel() - tensor.numel():
            layers.append(Indexer(-(-growth // length), tensor.dtype))
        else:
            states.append(tensor)
    if states:
        shapes = [[tensor.numel()] for tensor in states]
        layers.append(Recurrent(shapes, [tensor.dtype for tensor in states]))
    if not layers:
        raise UnsupportedModelError("it is not a causal language model that keeps a cache")
    return tuple(layers)


def _attention(layer: Any) -> Layer:
    heads, width, value_width = layer.keys.shape[1], layer.keys.shape[3], layer.values.shape[3]
    window = getattr(layer, "sliding_window", None)
    if max(width, value_width) <= MAX_HEAD_DIM:
        return Attention(heads, width, value_dim=value_width, window=window)
    # A latent that is wider than any head. Only its size matters here.
    return Indexer(heads * (width + value_width), layer.keys.dtype, window=window)


def _run(module: "PreTrainedModel", length: int) -> dict[str, _Kept]:
    """Return by its path each tensor that a pass leaves for the next."""
    from transformers import Cache

    holders: dict[str, object] = {}

    def note_cache(_: object, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        for value in (*args, *kwargs.values()):
            if isinstance(value, Cache):
                holders.setdefault("passed", value)

    with torch.no_grad(), ExitStack() as hooks:
        for part in module.modules():  # Not every model returns its cache.
            hooks.enter_context(part.register_forward_pre_hook(note_cache, with_kwargs=True))
        tokens = torch.zeros(1, length, dtype=torch.int64, device="meta")
        output = module(input_ids=tokens, use_cache=True, return_dict=True)
    holders |= {name: item for name, item in output.items() if _CACHE_OUTPUT.search(name)}
    for path, part in module.named_modules():  # RecurrentGemma keeps its states in its modules.
        holders |= {
            f"{path}.{name}": x for name, x in vars(part).items() if re.search("states?$", name)
        }

    found: dict[int, tuple[str, _Kept]] = {}
    for path, kept in _tensors("", holders, None):
        if kept.tensor.is_floating_point() and kept.tensor.numel():
            found.setdefault(id(kept.tensor), (path, kept))
    return dict(found.values())


def _tensors(path: str, value: Any, owner: Any) -> Iterator[tuple[str, _Kept]]:
    if isinstance(value, torch.Tensor):
        yield path, _Kept(value, owner)
    elif isinstance(value, list | tuple):
        yield from _tensors(path, dict(enumerate(value)), owner)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _tensors(f"{path}.{name}", item, owner)
    elif re.search("Cache|Layer", type(value).__name__):
        yield from _tensors(path, vars(value), value)
