"""How layers share one pool of equal blocks, and how much of that pool a sequence takes.

Layers with the same window are of one *kind*, and are split into *groups*. A block holds some
tokens of all the layers of one group, so any group can use any block, and memory moves between
kinds on demand. Fewer groups mean fewer block tables, and more mean less padding.

These functions allocate nothing, and their time does not grow with a sequence's length.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch

from kvgrove import checks
from kvgrove.config import CacheConfig
from kvgrove.errors import InvalidArgumentError
from kvgrove.layers import (
    Indexer,
    Latent,
    Layer,
    Recurrent,
    checked_layers,
    state_bytes,
    token_bytes,
    window_of,
)

_TOKENS_PER_BLOCK = CacheConfig().tokens_per_block
_MAX_PADDING = 1 / 64


def sequence_bytes(
    layers: Iterable[Layer],
    length: int,
    *,
    dtype: torch.dtype = torch.float32,
    kv_dtype: torch.dtype | None = None,
    tokens_per_block: int = _TOKENS_PER_BLOCK,
) -> int:
    """Return the most that a cache holds while it computes `length` tokens, one at a time.

    That is whole blocks, with their padding, and one state of each recurrent layer.
    """
    costs = Costs.of(checked_layers(layers), element_bytes(dtype, kv_dtype), tokens_per_block)
    return costs.peak_bytes(checks.integer("length", length, 1))


def max_sequence_length(
    layers: Iterable[Layer],
    max_bytes: int | str,
    *,
    dtype: torch.dtype = torch.float32,
    kv_dtype: torch.dtype | None = None,
    tokens_per_block: int = _TOKENS_PER_BLOCK,
) -> int | None:
    """Return the greatest length whose `sequence_bytes` fit in `max_bytes`, or `None` if all do."""
    costs = Costs.of(checked_layers(layers), element_bytes(dtype, kv_dtype), tokens_per_block)
    budget = checks.byte_size("max_bytes", max_bytes)
    if (least := costs.peak_bytes(1)) > budget:
        raise InvalidArgumentError(
            f"max_bytes={budget} is too small: a sequence of one token takes {least} bytes, with "
            f"tokens_per_block={costs.tokens_per_block}"
        )
    return costs.longest(budget)


def adjust_window_sizes(
    layers: Iterable[Layer],
    max_bytes: int | str,
    *,
    max_tokens: int | None = None,
    dtype: torch.dtype = torch.float32,
    kv_dtype: torch.dtype | None = None,
    tokens_per_block: int | None = None,
) -> tuple[Layer, ...]:
    """Return the layers with their longest windows cut, so that one sequence fits in `max_bytes`.

    A shorter window changes the model's answers. If the layers fit with room to spare, they stay as
    they are. Otherwise windows are cut to the greatest length that fits, and to `max_tokens`.

    The result holds a sequence of `max_tokens`, or of any length without it. So full attention
    counts as a window of that length, and is cut like one. Sinks, recurrent state, indexers and
    latents without a window are not cut, and are paid for first. Latents and indexers without a
    window therefore need `max_tokens`.

    With `tokens_per_block`, the result fits a cache of such blocks. Without, tokens are counted
    exactly, with no rounding to blocks and no padding.
    """
    given, element = checked_layers(layers), element_bytes(dtype, kv_dtype)
    budget = checks.byte_size("max_bytes", max_bytes)
    if max_tokens is not None:
        length = checks.integer("max_tokens", max_tokens, 1, checks.MAX_TOKEN)
    elif uncut := [x for x in given if isinstance(x, Latent | Indexer) and not x.window]:
        kind = "a latent layer" if isinstance(uncut[0], Latent) else "an indexer"
        raise InvalidArgumentError(
            f"{kind} has no window to cut, so max_tokens must say how long sequences get"
        )
    else:
        length = checks.MAX_TOKEN

    def cut(limit: int) -> tuple[Layer, ...]:
        return tuple(_cut(layer, length, limit) for layer in given)

    def needed_bytes(layers: Sequence[Layer]) -> int:
        if tokens_per_block is None:
            return sum(_exact_bytes(layer, length, element) for layer in layers)
        costs = Costs.of(layers, element, tokens_per_block)
        return costs.bytes_of(limit or costs.blocks_in(length) for limit in costs.block_limits)

    if needed_bytes(given) < budget:
        return given
    # A cut that makes two windows equal changes the groups and their padding. So the bytes grow
    # with the limit only between two neighbouring windows, and each such range is searched alone.
    windows = set(filter(None, map(window_of, given)))
    edges = sorted(
        {0, length - 1, length, *(window for window in windows if window < length)}, reverse=True
    )
    for high, low in pairwise(edges):
        if needed_bytes(cut(low + 1)) <= budget:
            limits = range(low + 1, high + 1)
            return cut(
                low + bisect_left(limits, True, key=lambda limit: needed_bytes(cut(limit)) > budget)
            )
    raise InvalidArgumentError(
        f"max_bytes={budget} is too small: with windows of one token, a sequence still takes "
        f"{needed_bytes(cut(1))} bytes"
    )


def element_bytes(dtype: torch.dtype, kv_dtype: torch.dtype | None) -> int:
    """Return the size of one number of K or V."""
    checks.instance("dtype", dtype, torch.dtype)
    checks.choice("dtype", dtype, torch.float32, torch.bfloat16, torch.float16)
    if kv_dtype is None:
        return dtype.itemsize
    checks.instance("kv_dtype", kv_dtype, torch.dtype)
    return checks.choice("kv_dtype", kv_dtype, torch.float8_e4m3fn, dtype).itemsize


@dataclass(frozen=True, slots=True)
class Group:
    layers: tuple[int, ...]
    window: int | None
    sink_tokens: int
    chunked: bool = False


@dataclass(frozen=True, slots=True)
class Grouping:
    groups: tuple[Group, ...]
    """Those without a window come first, and those of one kind are neighbours."""

    token_elements: int
    """The numbers that a block has room for, for each token. A smaller group leaves some unused."""


def group_layers(layers: Sequence[Layer], element_bytes: int) -> Grouping:
    """Return the fewest groups that pad no kind by over a 64th, or else those that pad least."""
    kinds: defaultdict[tuple[int, int, bool], dict[int, int]] = defaultdict(dict)
    for index, layer in enumerate(layers):
        if not isinstance(layer, Recurrent) and layer.kv_source is None:
            kind = layer.window or 0, layer.sink_tokens, layer.chunked
            kinds[kind][index] = token_bytes(layer, element_bytes) // element_bytes
    widest = max((max(sizes.values()) for sizes in kinds.values()), default=0)
    shares = {
        -(-sum(sizes.values()) // count)
        for sizes in kinds.values()
        for count in range(1, len(sizes) + 1)
    }

    # An indexer's window takes only a few blocks, so padding it is better than padding others.
    tails = {at for at, layer in enumerate(layers) if isinstance(layer, Indexer) and layer.window}
    weighed = [kind for kind in kinds if not tails.issuperset(kinds[kind])] or list(kinds)

    best, least = Grouping((), 0), float("inf")
    for size in sorted({max(share, widest) for share in shares}, reverse=True):
        bins = {kind: _pack(kinds[kind], size) for kind in sorted(kinds)}
        size = max(
            sum(kinds[kind][layer] for layer in group) for kind in bins for group in bins[kind]
        )
        padding = max(len(bins[kind]) * size / sum(kinds[kind].values()) - 1 for kind in weighed)
        if padding < least:
            groups = [
                Group(group, kind[0] or None, *kind[1:]) for kind in bins for group in bins[kind]
            ]
            best, least = Grouping(tuple(groups), size), padding
        if padding <= _MAX_PADDING:
            break
    return best


def _pack(sizes: dict[int, int], room: int) -> list[tuple[int, ...]]:
    """Put layers into bins, the largest first and each into the first that has room."""
    bins: list[list[int]] = []
    spare: list[int] = []
    for layer in sorted(sizes, key=lambda layer: -sizes[layer]):
        at = next((at for at, left in enumerate(spare) if sizes[layer] <= left), len(bins))
        if at == len(bins):
            bins.append([])
            spare.append(room)
        bins[at].append(layer)
        spare[at] -= sizes[layer]
    return [tuple(sorted(layers)) for layers in bins]


@dataclass(frozen=True, slots=True, kw_only=True)
class Costs:
    """The memory that one sequence takes in a pool."""

    groups: tuple[Group, ...]
    tokens_per_block: int
    block_bytes: int
    state_bytes: int

    @staticmethod
    def of(layers: Sequence[Layer], element_bytes: int, tokens_per_block: int) -> "Costs":
        tokens = CacheConfig(tokens_per_block=tokens_per_block).tokens_per_block
        grouping = group_layers(layers, element_bytes)
        return Costs(
            groups=grouping.groups,
            tokens_per_block=tokens,
            block_bytes=grouping.token_elements * tokens * element_bytes,
            state_bytes=state_bytes(layers),
        )

    @property
    def block_limits(self) -> list[int | None]:
        """The most blocks that each group ever holds, or `None` for a group without a window.

        All groups peak together, at a token that begins a block. Each then holds that block, those
        of the rest of its window, and those of its sinks. A chunk's blocks are counted as if it
        ended there too.
        """
        return [group.window and self._most_blocks(group, group.window) for group in self.groups]

    def _most_blocks(self, group: Group, window: int) -> int:
        # A window may begin in a block's last slot, and a chunk only at a multiple of its size.
        in_first_block = math.gcd(window, self.tokens_per_block) if group.chunked else 1
        return 1 + self.blocks_in(window - in_first_block) + self.blocks_in(group.sink_tokens)

    def blocks_in(self, tokens: int) -> int:
        return -(-tokens // self.tokens_per_block)

    def bytes_of(self, blocks: Iterable[int]) -> int:
        """Return the size of so many blocks of each group, and of one state."""
        return sum(blocks) * self.block_bytes + self.state_bytes

    def peak_bytes(self, length: int) -> int:
        blocks = self.blocks_in(length)
        return self.bytes_of(min(blocks, limit or blocks) for limit in self.block_limits)

    def longest(self, budget: int) -> int | None:
        """Return the greatest length that fits, given that one token does."""
        if not self.groups:
            return None
        spare, growing = (budget - self.state_bytes) // self.block_bytes, len(self.groups)
        for limit in sorted(filter(None, self.block_limits)):
            if limit * growing > spare:
                break
            spare, growing = spare - limit, growing - 1
        return spare // growing * self.tokens_per_block if growing else None


def _cut(layer: Layer, length: int, limit: int) -> Layer:
    if isinstance(layer, Recurrent | Indexer) or (isinstance(layer, Latent) and not layer.window):
        return layer
    return replace(layer, window=limit) if (layer.window or length) > limit else layer


def _exact_bytes(layer: Layer, length: int, element_bytes: int) -> int:
    """Return the size of a layer's whole window and sinks, or else of `length` tokens."""
    if isinstance(layer, Recurrent):
        return state_bytes([layer])
    if layer.window:
        length = layer.window + layer.sink_tokens
    return length * token_bytes(layer, element_bytes)
