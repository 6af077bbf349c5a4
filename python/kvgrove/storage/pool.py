"""The pool: blocks that any group of layers can use, and slots for recurrent states."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove import checks
from kvgrove._native import MAX_BLOCKS
from kvgrove.config import CacheConfig
from kvgrove.errors import DeviceError, EngineClosedError, InvalidArgumentError
from kvgrove.kernels.backend import FP8, Kernels, Pages, kernels_for, require_alive
from kvgrove.kernels.sparse import index_pages, reinterpreted
from kvgrove.layers import (
    Attention,
    Indexer,
    Latent,
    Layer,
    Recurrent,
    kv_source_of,
    state_bytes,
    token_bytes,
)
from kvgrove.sizing import Group, element_bytes, group_layers
from kvgrove.storage.host import HostPool
from kvgrove.storage.memory import Frames, Planes, free_bytes, free_host_bytes, usable_bytes
from kvgrove.storage.transfers import Transfers

T = TypeVar("T")

# A GPU is there for the model. The host is shared with everything else.
DEFAULT_MEMORY_FRACTION = {"cuda": 0.9, "cpu": 0.25}

_DEFAULT_SLOTS = range(64, 65_537)
_BLOCKS_WITHOUT_KV = 1 << 20
"""Without attention layers, blocks take no memory, and only bound the cached tokens."""

_LINK_BYTES = 4
_SMALL_BYTES = 8 << 20

State: TypeAlias = tuple[torch.Tensor, ...]
"""One `[rows, *shape]` tensor for each of a layer's shapes."""

_LAYER_ALIGNMENT_BYTES = 16

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_NON_FINITE_BITS = {
    torch.float32: 0x7F80_0000,
    torch.bfloat16: 0x7F80,
    torch.float16: 0x7C00,
    FP8: 0x7F,
}
"""An element that has all of these bits is NaN or infinite."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Capacity:
    """The sizes of a pool, which leave out the reserved block and the reserved slot."""

    blocks: int
    state_slots: int
    host_blocks: int
    host_state_slots: int


def capacity_of(
    config: CacheConfig, device: torch.device, groups: int, block_bytes: int, slot_bytes: int
) -> Capacity:
    """Return what the smallest limit allows."""
    budgets: dict[str, int] = {}
    if config.max_bytes is not None:
        budgets[f"max_bytes={config.max_bytes}"] = int(config.max_bytes)
    if device.type != "meta" and (utilization := config.memory_utilization):
        usable = usable_bytes(device, free_bytes(device), utilization)
        budgets[f"memory_utilization={utilization}"] = usable
    if device.type != "meta" and (config.memory_fraction or not (budgets or config.max_tokens)):
        fraction = config.memory_fraction or DEFAULT_MEMORY_FRACTION[device.type]
        budgets[f"memory_fraction={fraction}"] = int(fraction * free_bytes(device))
    if not budgets and config.max_tokens is None:
        raise InvalidArgumentError('a cache on the "meta" device needs max_tokens or max_bytes')

    limits: dict[str, int] = {}
    if config.max_tokens is not None:
        tokens = config.max_tokens
        limits[f"max_tokens={tokens}"] = tokens // config.tokens_per_block * groups
    slots = slot_bytes and (config.state_slots or _slots(limits, budgets, block_bytes, slot_bytes))
    for name, budget in budgets.items():
        if (rest := budget - slots * slot_bytes) < 0:
            raise InvalidArgumentError(
                f"{name} is too small for {slots} recurrent states of {slot_bytes} bytes each"
            )
        limits[name] = rest // block_bytes if block_bytes else _BLOCKS_WITHOUT_KV
    limit, blocks = min(limits.items(), key=lambda item: item[1])
    if not groups <= blocks <= MAX_BLOCKS:
        states = f" beside {slots} recurrent states of {slot_bytes} bytes" if slots else ""
        raise InvalidArgumentError(
            f"{limit} gives {blocks} blocks of {config.tokens_per_block} tokens "
            f"({block_bytes} bytes each){states}, but a pool needs {groups} to {MAX_BLOCKS}"
        )

    # The host is divided as the device is, but states get no more than half of it.
    host_bytes, host_slots = int(config.host_bytes), 0
    if host_bytes and slots:
        share = slots * slot_bytes / (slots * slot_bytes + blocks * block_bytes)
        host_slots = max(1, int(host_bytes * min(share, 0.5 if block_bytes else 1)) // slot_bytes)
    rest = host_bytes - host_slots * slot_bytes
    host_blocks = rest // block_bytes if block_bytes else blocks * (host_bytes > 0 <= rest)
    if host_bytes and not groups <= host_blocks <= MAX_BLOCKS:
        states = f" beside a recurrent state of {slot_bytes} bytes" if slots else ""
        raise InvalidArgumentError(
            f"host_bytes={host_bytes} gives {max(0, host_blocks)} blocks of {block_bytes} "
            f"bytes{states}, but a host tier needs {groups} to {MAX_BLOCKS}"
        )
    # Even on the "meta" device the core writes a link for each block, which a cgroup counts.
    links_bytes = _LINK_BYTES * (blocks + slots + host_blocks + host_slots)
    if links_bytes > _SMALL_BYTES and links_bytes > (free := free_host_bytes()):
        raise DeviceError(
            f"the ids of {blocks + host_blocks:,} blocks take {links_bytes:,} bytes of the host, "
            f"but this process has {free:,} left"
        )
    return Capacity(
        blocks=blocks, state_slots=slots, host_blocks=host_blocks, host_state_slots=host_slots
    )


def _slots(
    limits: dict[str, int], budgets: dict[str, int], block_bytes: int, slot_bytes: int
) -> int:
    """Give the states as many bytes as the blocks, but no more slots than sequences could use."""
    counts = [_DEFAULT_SLOTS[-1]]
    for blocks in limits.values():
        counts.append(max(_DEFAULT_SLOTS[0], min(blocks * block_bytes // slot_bytes, 2 * blocks)))
    for budget in budgets.values():
        counts.append(budget // (2 if block_bytes else 1) // slot_bytes)
        counts += [2 * budget // block_bytes] if block_bytes else []
    return max(2, min(counts))


class States:
    """The slots of recurrent states. Slot 0 stays zero, which is the state of a new sequence."""

    def __init__(self, layers: Sequence[Layer], slots: int, device: torch.device) -> None:
        parts = [
            (index, shape, dtype)
            for index, layer in enumerate(layers)
            if isinstance(layer, Recurrent)
            for shape, dtype in zip(layer.shapes, layer.dtypes, strict=True)
        ]
        widths = [math.prod(shape) * dtype.itemsize for _, shape, dtype in parts]
        self.planes = Planes(slots, widths, device, "the recurrent states")
        self._layers: dict[int, list[torch.Tensor]] = {}
        for (index, shape, dtype), plane in zip(parts, self.planes.tensors, strict=True):
            self._layers.setdefault(index, []).append(plane.view(dtype).view(slots + 1, *shape))

    def close(self) -> None:
        self._layers.clear()
        self.planes.close()

    def gather(self, layer: int, slots: torch.Tensor) -> State:
        return tuple(tensor.index_select(0, slots) for tensor in self._layers[layer])

    def scatter(self, states: Mapping[int, State], slots: torch.Tensor) -> None:
        """Write each row of some layers' states to its slot."""
        for layer, state in states.items():
            for tensor, rows in zip(self._layers[layer], state, strict=True):
                tensor[slots] = rows.detach()


class LayerLocation(NamedTuple):
    """Where a layer's K and V are."""

    group: int
    index_in_group: int
    pages: Pages


class PoolShard(NamedTuple):
    """One rank's part of a pool."""

    rank: int
    num_ranks: int

    layers: Sequence[Layer]
    """The model's layers, with only as many KV heads as each rank holds."""

    capacity: Capacity


class KVPool:
    """The K, V and states of every layer, the kernels that work on them, and their transfers.

    On the "meta" device there are shapes and sizes, and no bytes or kernels. With a `shard`, the
    tensors have only that rank's heads, while `layers`, `groups` and `block_bytes` are the model's.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        config: CacheConfig,
        device: torch.device,
        dtype: torch.dtype,
        *,
        has_stores: bool = False,
        shard: PoolShard | None = None,
    ) -> None:
        self.layers = layers
        self.own_layers = shard.layers if shard else layers
        self.rank, self.num_ranks = (shard.rank, shard.num_ranks) if shard else (0, 1)
        self.attachments: dict[str, Any] = {}
        """What a connector keeps in this rank's process, until the pool closes."""

        self.device = device
        self.dtype = dtype
        self.tokens_per_block = config.tokens_per_block
        self.kv_dtype = config.kv_dtype or dtype
        self.is_deterministic = config.deterministic_attention
        if self.is_deterministic and any(isinstance(layer, Indexer) for layer in layers):
            raise InvalidArgumentError(
                "attention cannot be deterministic with an indexer: sparse attention runs in "
                "torch, whose order of summation depends on the batch"
            )
        self._element_bytes = element_bytes(dtype, config.kv_dtype)
        self.kv_sources = {
            index: source
            for index, layer in enumerate(layers)
            if (source := kv_source_of(layer)) is not None
        }
        """For each layer that stores no K and V of its own, the layer whose it reads."""

        scales = _scales(config, self.kv_dtype, len(layers))
        self.scales = [scales[self.kv_sources.get(index, index)] for index in range(len(layers))]
        self.is_released = False
        self.exposed_layers: set[int] = set()
        """The layers whose K and V have been handed out, so that others may write to them."""

        self._is_cuda, self.is_meta = device.type == "cuda", device.type == "meta"
        self.frames = Frames(device if self._is_cuda else torch.device("cpu"))

        # The core needs some group. Without attention layers it is one that takes no bytes.
        self.groups = group_layers(layers, self._element_bytes).groups or (Group((), None, 0),)
        shape = self.groups, self._element_bytes, self.tokens_per_block
        widths, offsets = lay_out(self.own_layers, *shape)
        self.block_bytes = sum(lay_out(layers, *shape)[0])
        self.slot_bytes = state_bytes(layers)
        self.capacity = (
            shard.capacity
            if shard
            else capacity_of(config, device, len(self.groups), self.block_bytes, self.slot_bytes)
        )
        # Made under inference mode, the pool could not be written outside it.
        with torch.inference_mode(False):
            self.blocks = Planes(self.capacity.blocks, widths, device, "the KV pool")
            self.states = States(layers, self.capacity.state_slots, device)
            self.locations = {
                layer: LayerLocation(number, index, self._pages(layer, *offsets[number][index]))
                for number, group in enumerate(self.groups)
                for index, layer in enumerate(group.layers)
            }
        self.locations |= {layer: self.locations[at] for layer, at in self.kv_sources.items()}
        self._group_numbers = {layer: location.group for layer, location in self.locations.items()}
        self.kernels: list[Kernels] = []
        """One for each group."""

        if self.blocks.mover is not None:
            pages = (
                [
                    reinterpreted(self.locations[layer].pages, self.kv_dtype)
                    for layer in group.layers
                ]
                for group in self.groups
            )
            self.kernels = [kernels_for(own, dtype) for own in pages]

        sizes = self.capacity
        blocks, slots = (
            (sizes.blocks, sizes.host_blocks),
            (sizes.state_slots, sizes.host_state_slots),
        )

        def host_pool(
            planes: Planes, before: tuple[int, int], counts: tuple[int, int]
        ) -> HostPool | None:
            is_needed = counts[1] or has_stores
            return (
                self._new_host_pool(planes, before, counts) if planes.mover and is_needed else None
            )

        self.transfers = Transfers(
            host_pool(self.blocks, (0, 0), blocks), host_pool(self.states.planes, blocks, slots)
        )

    def kv(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a layer's K and V, each a strided view `[blocks, tokens, heads, dim]`."""
        self.transfers.require_open()
        if self.is_released:
            raise DeviceError("the pool's memory has been released")
        views = self.location_of(layer).pages.views()
        self.exposed_layers.add(self.kv_sources.get(int(layer), int(layer)))
        return views

    def heads(self, layer: int, rank: int) -> range:
        """Return which of a layer's KV heads a rank holds."""
        count, whole = self.location_of(layer).pages.num_heads, self.layers[layer]
        total = whole.num_kv_heads if isinstance(whole, Attention) else count
        first = rank * total // self.num_ranks if count < total else 0
        return range(first, first + count)

    def run_on_ranks(self, function: Callable[..., T], *arguments: object) -> list[T]:
        """Call `function(pool, *arguments)` with each rank's pool, and return their results."""
        return [function(self, *arguments)]

    def catch_up(self) -> None:
        """Put the current stream behind the pool's kernels, whichever stream they ran on."""
        if self.kernels:
            self.kernels[0].catch_up()  # All groups share one stream serializer.

    def fence(self) -> None:
        """Have later transfers wait for the pool's kernels, and for this thread's other work."""
        if self.transfers.host_pools:
            self.catch_up()
            self.transfers.fence()

    def mark_unwritten(self, layers: Iterable[int], slots: NDArray[np.int64]) -> None:
        """Put a NaN into the K and the V of some slots, which whoever writes them replaces."""
        self.catch_up()
        blocks, offsets = self.upload(np.stack(np.divmod(slots, self.tokens_per_block)))
        for layer in layers:
            for bits in self._bits(layer):
                bits[blocks, offsets, 0, 0] = -1

    def non_finite(self, layer: int, slots: NDArray[np.int64]) -> torch.Tensor:
        """Return for each slot whether any of a layer's K and V in it is NaN or infinite."""
        blocks, offsets = self.upload(np.stack(np.divmod(slots, self.tokens_per_block)))
        mask = _NON_FINITE_BITS[self.locations[layer].pages.data.dtype]
        keys, values = (
            bits[blocks, offsets].flatten(1) & mask == mask for bits in self._bits(layer)
        )
        return keys.any(1) | values.any(1)

    def release(self) -> None:
        """Give the memory back, and lose its content. Nothing may use the pool until `restore`."""
        self.is_released = True
        self.blocks.release()
        self.states.planes.release()

    def restore(self) -> None:
        """Take the memory again, under the same views, kernels and movers.

        After a `DeviceError` the pool is still released, and this may be tried again.
        """
        if self.is_released:
            self.blocks.restore()
            self.states.planes.restore()
            self.is_released = False

    def close(self) -> None:
        """Free the device's and the host's memory for good. Sizes can still be read."""
        if self.is_meta:
            return
        self.transfers.close(
            partial(EngineClosedError, "the engine is closed, and has freed its cache's K and V")
        )
        self.attachments.clear()
        self.locations, self.kernels = {}, []
        self.blocks.close()
        self.states.close()

    def location_of(self, layer: int) -> LayerLocation:
        """Return where a layer's K and V are, if it has any."""
        if location := self.locations.get(self.checked_index(layer)):
            return location
        raise InvalidArgumentError(f"layer {layer} is recurrent: it has a state, and no K or V")

    def group_of(self, layer: int) -> int:
        """Return the group whose block table a layer reads. For a recurrent one, take the first."""
        group = self._group_numbers.get(layer) if type(layer) is int else None
        return self._group_numbers.get(self.checked_index(layer), 0) if group is None else group

    def checked_index(self, layer: int) -> int:
        return checks.integer("layer", layer, 0, len(self.layers) - 1)

    def require_bytes(self) -> None:
        self.transfers.require_open()
        if self.is_meta:
            raise InvalidArgumentError(
                'a cache on the "meta" device keeps block tables, and no K or V'
            )

    def require_usable(self) -> None:
        """Raise `DeviceError` after a kernel's fault or a failed transfer. Both are permanent.

        This waits for the device, so call it only once something has failed.
        """
        require_alive(self.device)
        self.transfers.require_intact()

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        """Return the array as a tensor for the model, without waiting for the device.

        Where there are kernels it is a copy, so that no model can change what they read.
        """
        if self._is_cuda:
            return torch.from_numpy(array).pin_memory().to(self.device, non_blocking=True)
        return torch.from_numpy(array if self.is_meta else array.copy())

    def _bits(self, layer: int) -> list[torch.Tensor]:
        return [view.view(_INTEGERS[view.itemsize]) for view in self.locations[layer].pages.views()]

    def _new_host_pool(
        self, planes: Planes, before: tuple[int, int], counts: tuple[int, int]
    ) -> HostPool:
        assert planes.mover is not None
        return HostPool(planes.mover, self.device, before, counts)

    def _pages(self, index: int, plane: int, offset: int) -> Pages:
        layer, tokens, scales = self.own_layers[index], self.tokens_per_block, self.scales[index]
        width = _width(layer, self._element_bytes) * tokens
        raw = self.blocks.tensors[plane][:, offset : offset + width]
        if isinstance(layer, Indexer):
            return index_pages(raw, layer, tokens)
        data = raw.view(self.kv_dtype)
        assert not isinstance(layer, Recurrent)
        pages = partial(
            Pages,
            window=layer.window,
            sink_tokens=layer.sink_tokens,
            is_chunked=layer.chunked,
            scales=scales,
            is_deterministic=self.is_deterministic,
        )
        if isinstance(layer, Latent):
            return pages(data, 1, tokens, layer.dim, layer.value_dim, is_latent=True)
        dims = layer.head_dim, layer.value_dim or layer.head_dim
        return pages(data, layer.num_kv_heads, tokens, *dims)


def _width(layer: Layer, element_bytes: int) -> int:
    assert not isinstance(layer, Recurrent)
    return token_bytes(layer, element_bytes)


def lay_out(
    layers: Sequence[Layer], grouping: Sequence[Group], element_bytes: int, tokens_per_block: int
) -> tuple[list[int], list[list[tuple[int, int]]]]:
    """Return the planes' widths, and by group, each layer's plane and offset.

    Where the groups are alike, each layer has a plane in which its blocks lie end to end. Otherwise
    there is one plane, and each group divides its rows in its own way.
    """
    groups = [
        [_width(layers[index], element_bytes) * tokens_per_block for index in group.layers]
        for group in grouping
    ]
    longest = max(groups, key=len)
    if all(widths == longest[: len(widths)] for widths in groups):
        return longest, [[(plane, 0) for plane in range(len(widths))] for widths in groups]
    ends = [
        [0, *accumulate(width + -width % _LAYER_ALIGNMENT_BYTES for width in widths)]
        for widths in groups
    ]
    return [max(own[-1] for own in ends)], [[(0, offset) for offset in own[:-1]] for own in ends]


def _scales(config: CacheConfig, kv_dtype: torch.dtype, layers: int) -> list[tuple[float, float]]:
    if config.kv_scales is None:
        return [(1.0, 1.0)] * layers
    if kv_dtype != FP8:
        raise InvalidArgumentError(f"kv_scales needs kv_dtype={FP8}, not {kv_dtype}")
    if len(config.kv_scales) != layers:
        raise InvalidArgumentError(
            f"kv_scales has {len(config.kv_scales)} entries, but there are {layers} layers"
        )
    return [scale if isinstance(scale, tuple) else (scale, scale) for scale in config.kv_scales]
