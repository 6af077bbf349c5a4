"""What one layer of a model stores."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, TypeAlias

import torch

from kvgrove import checks
from kvgrove.errors import ArgumentTypeError, InvalidArgumentError

MAX_HEAD_DIM = 512
MAX_LATENT_DIM = 1024
MAX_INDEXER_DIM = 16_384
MAX_GROUP_SIZE = 1024

INDEX_PIECE_BYTES = 256
"""An index key that is too wide for a latent's place is stored as heads of so many bytes."""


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


@dataclass(frozen=True, slots=True)
class Indexer:
    """A layer that stores the keys by which sparse attention selects its tokens.

    The model scores them itself, so they can be any vectors that it wants back in later steps.
    """

    dim: int
    """The size of a key, up to 16,384."""

    dtype: torch.dtype
    """float32, bfloat16 or float16. The keys keep it whatever the cache's dtypes are."""

    _: KW_ONLY
    window: int | None = None
    """How many keys a token can read, its own included. `None` is all."""

    group_size: int = 1
    """How many tokens each key stands for. `pooled` makes the layers for more than one."""

    sink_tokens: ClassVar[int] = 0
    chunked: ClassVar[bool] = False
    kv_source: ClassVar[None] = None

    def __post_init__(self) -> None:
        checks.instance("dtype", self.dtype, torch.dtype)
        checks.choice("dtype", self.dtype, torch.float32, torch.bfloat16, torch.float16)
        checks.set_fields(
            self,
            dim=checks.integer("dim", self.dim, 1, MAX_INDEXER_DIM),
            group_size=checks.integer("group_size", self.group_size, 1, MAX_GROUP_SIZE),
        )
        if self.window is not None:
            window = checks.integer("window", self.window, 1, checks.MAX_TOKEN)
            checks.set_fields(self, window=window)
            if self.group_size > 1:
                raise InvalidArgumentError(f"group_size={self.group_size} allows no window")

    @classmethod
    def pooled(cls, dim: int, dtype: torch.dtype, group_size: int) -> tuple["Indexer", "Indexer"]:
        """Return the two layers that keep one key for every `group_size` tokens.

        A model uses only the second. The first is a small window, in which the newest key waits.
        """
        size = checks.integer("group_size", group_size, 2, MAX_GROUP_SIZE)
        return cls(dim, dtype, window=size + 1), cls(dim, dtype, group_size=size)


Layer: TypeAlias = Attention | Latent | Indexer | Recurrent


def token_bytes(layer: Attention | Latent | Indexer, element_bytes: int) -> int:
    """Return what a layer stores for one token, if a number of K or V has `element_bytes`."""
    size = layer.dtype.itemsize if isinstance(layer, Indexer) else element_bytes
    return token_elements(layer) * size


def token_elements(layer: Attention | Latent | Indexer) -> int:
    """Return how many numbers a layer stores for one token."""
    if isinstance(layer, Indexer):
        # The back ends copy index keys as if they were K and V, of any dtype.
        size = -(-layer.dim // layer.group_size) * layer.dtype.itemsize
        unit = torch.float32.itemsize if size <= MAX_LATENT_DIM else 2 * INDEX_PIECE_BYTES
        return (size + -size % unit) // layer.dtype.itemsize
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
    if isinstance(layer, Recurrent | Indexer) or (source := layer.kv_source) is None:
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


def _check_pooled(layers: Sequence[Layer], index: int) -> None:
    if isinstance(layer := layers[index], Indexer) and layer.group_size > 1:
        pair = Indexer.pooled(layer.dim, layer.dtype, layer.group_size)
        if not index or layers[index - 1] != pair[0]:
            raise InvalidArgumentError(
                f"layer {index} has group_size={layer.group_size}, so it must be the second of the "
                "two layers that Indexer.pooled returns, and come right after the first"
            )


def checked_layers(layers: Iterable[Layer]) -> tuple[Layer, ...]:
    checked = checks.items("layers", layers)
    if not checked:
        raise InvalidArgumentError("layers is empty: a cache needs at least one")
    for index, layer in enumerate(checked):
        if not isinstance(layer, Layer):
            raise ArgumentTypeError(
                "each layer must be an Attention, a Latent, an Indexer or a Recurrent, not "
                f"{type(layer).__name__}"
            )
        _check_kv_source(checked, index)
        _check_pooled(checked, index)
    return checked
