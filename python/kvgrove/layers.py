"""What one layer of a model stores."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TypeAlias

import torch

from kvgrove import checks
from kvgrove.errors import ArgumentTypeError, InvalidArgumentError

MAX_HEAD_DIM = 512
MAX_LATENT_DIM = 1024


@dataclass(frozen=True, slots=True)
class Attention:
    """A layer that stores a key and a value for each token and each KV head."""

    num_kv_heads: int
    head_dim: int
    """The size of a query and of a key, up to 512."""

    _: KW_ONLY
    value_dim: int | None = None
    """The size of a value. It defaults to `head_dim`."""

    window: int | None = None
    """How many positions a query sees, its own included. `None` is all."""

    sink_tokens: int = 0
    """How many positions at the start a query always sees, however far the window has slid."""

    chunked: bool = False
    """Whether the window begins at the last multiple of its size instead of sliding."""

    kv_source: int | None = None
    """An earlier layer whose K and V this one reads, with the same fields. It then stores none."""

    def __post_init__(self) -> None:
        value_dim = self.head_dim if self.value_dim is None else self.value_dim
        checks.set_fields(
            self,
            num_kv_heads=checks.integer("num_kv_heads", self.num_kv_heads, 1),
            head_dim=checks.integer("head_dim", self.head_dim, 1, MAX_HEAD_DIM),
            value_dim=checks.integer("value_dim", value_dim, 1, MAX_HEAD_DIM),
        )
        _check_common_fields(self)


@dataclass(frozen=True, slots=True)
class Latent:
    """A layer that stores one vector for each token, which all query heads read.

    That vector is the key, and its first `value_dim` elements are the value.
    """

    dim: int
    """The size of the vector, up to 1,024."""

    value_dim: int

    _: KW_ONLY
    window: int | None = None
    sink_tokens: int = 0
    chunked: bool = False
    kv_source: int | None = None
    """`window`, `sink_tokens`, `chunked` and `kv_source` mean what they do in `Attention`."""

    def __post_init__(self) -> None:
        dim = checks.integer("dim", self.dim, 1, MAX_LATENT_DIM)
        checks.set_fields(
            self, dim=dim, value_dim=checks.integer("value_dim", self.value_dim, 1, dim)
        )
        _check_common_fields(self)


@dataclass(frozen=True, slots=True)
class Recurrent:
    """A layer that stores some tensors for each sequence, however long that is."""

    shapes: Sequence[Sequence[int]]
    dtypes: Sequence[torch.dtype]
    """The dtype of each tensor, in the order of `shapes`."""

    def __post_init__(self) -> None:
        shapes = tuple(
            tuple(
                checks.integer("each size in a shape", size, 1)
                for size in checks.items("each shape", shape)
            )
            for shape in checks.items("shapes", self.shapes)
        )
        dtypes = tuple(
            checks.instance("each dtype", dtype, torch.dtype)
            for dtype in checks.items("dtypes", self.dtypes)
        )
        if not shapes or len(shapes) != len(dtypes):
            raise InvalidArgumentError(
                f"a recurrent layer needs a dtype for each of one or more shapes, but has "
                f"{len(dtypes)} for {len(shapes)}"
            )
        checks.set_fields(self, shapes=shapes, dtypes=dtypes)


Layer: TypeAlias = Attention | Latent | Recurrent


def token_elements(layer: Attention | Latent) -> int:
    """Return how many numbers a layer stores for one token."""
    if layer.kv_source is not None:
        return 0
    if isinstance(layer, Latent):
        return layer.dim
    return layer.num_kv_heads * (layer.head_dim + (layer.value_dim or layer.head_dim))


def state_bytes(layers: Iterable[Layer]) -> int:
    """Return the size of one sequence's state in all recurrent layers."""
    return sum(
        math.prod(shape) * dtype.itemsize
        for layer in layers
        if isinstance(layer, Recurrent)
        for shape, dtype in zip(layer.shapes, layer.dtypes, strict=True)
    )


def window_of(layer: Layer) -> int | None:
    return None if isinstance(layer, Recurrent) else layer.window


def kv_source_of(layer: Layer) -> int | None:
    return None if isinstance(layer, Recurrent) else layer.kv_source


def _check_common_fields(layer: Attention | Latent) -> None:
    sink_tokens = checks.integer("sink_tokens", layer.sink_tokens, 0, checks.MAX_TOKEN)
    checks.set_fields(layer, sink_tokens=sink_tokens)
    if layer.window is not None:
        checks.set_fields(layer, window=checks.integer("window", layer.window, 1, checks.MAX_TOKEN))
    elif sink_tokens:
        raise InvalidArgumentError(f"sink_tokens={sink_tokens} needs a window")
    if checks.instance("chunked", layer.chunked, bool) and (layer.window is None or sink_tokens):
        raise InvalidArgumentError(
            "chunked=True needs a window, which is the size of a chunk, and no sink_tokens"
        )
    if layer.kv_source is not None:
        checks.set_fields(layer, kv_source=checks.integer("kv_source", layer.kv_source))


def _check_kv_source(layers: Sequence[Layer], index: int) -> None:
    layer = layers[index]
    if isinstance(layer, Recurrent) or (source := layer.kv_source) is None:
        return
    if source >= index:
        raise InvalidArgumentError(
            f"layer {index} has kv_source={source}, which is not an earlier layer"
        )
    if layers[source] != replace(layer, kv_source=None):
        raise InvalidArgumentError(
            f"layer {index} is {layer}, so layer {source} must store its own K and V and be the "
            f"same in all else, but it is {layers[source]}"
        )


def checked_layers(layers: Iterable[Layer]) -> tuple[Layer, ...]:
    checked = checks.items("layers", layers)
    if not checked:
        raise InvalidArgumentError("layers is empty: a cache needs at least one")
    for index, layer in enumerate(checked):
        if not isinstance(layer, Layer):
            raise ArgumentTypeError(
                "each layer must be an Attention, a Latent or a Recurrent, not "
                f"{type(layer).__name__}"
            )
        _check_kv_source(checked, index)
    return checked
