"""A cache whose blocks are divided among ranks by their KV heads.

Every rank has a pool and a host tier with the same block ids, and carries out the same transfers.
Only a store's records are joined on rank 0, so they are the same for any number of ranks.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.cache.manager import KVCacheManager
from kvgrove.config import CacheConfig
from kvgrove.errors import InvalidArgumentError
from kvgrove.layers import Attention, Layer, Recurrent, state_bytes, token_bytes
from kvgrove.parallel.group import RankGroup
from kvgrove.parallel.model import ParallelModel
from kvgrove.parallel.rank import Rank
from kvgrove.sizing import element_bytes, group_layers
from kvgrove.storage.host import HostPool, RecordCopier
from kvgrove.storage.memory import Planes
from kvgrove.storage.pool import (
    DEFAULT_MEMORY_FRACTION,
    Capacity,
    KVPool,
    PoolShard,
    capacity_of,
    lay_out,
)

T = TypeVar("T")


class ParallelCacheManager(KVCacheManager):
    """The cache of an engine with ranks. Only that engine can compute in it."""

    def __init__(self, model: ParallelModel, *arguments: Any, **options: Any) -> None:
        self._model = model
        super().__init__(*arguments, **options)
        del self._model

    def prepare(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InvalidArgumentError("only its engine can run steps on a cache that has ranks")

    def kv(self, layer: int) -> NoReturn:
        raise InvalidArgumentError("no process has all the KV heads of a cache that has ranks")

    def _new_pool(self, device: torch.device, dtype: torch.dtype, has_stores: bool) -> KVPool:
        group, own_layers = self._model.group, self._model.own_layers
        sizes = group.run_beside(_capacity, self.layers, own_layers, self.config, dtype)
        fields = {name: min(getattr(own, name) for own in sizes) for name in asdict(sizes[0])}
        shard = PoolShard(0, group.size, own_layers, Capacity(**fields))
        common = self.layers, self.config, dtype, has_stores, shard
        group.run(_new_pool, *common, own=lambda: None)
        return ParallelPool(group, *common)


def _capacity(
    rank: Rank,
    layers: Sequence[Layer],
    own_layers: Sequence[Layer],
    config: CacheConfig,
    dtype: torch.dtype,
) -> Capacity:
    """Return what this rank has room for. Ranks share the host's memory equally."""
    config = replace(config, host_bytes=-(-int(config.host_bytes) // rank.size))
    if rank.device.type == "cpu":
        fraction, utilization = config.memory_fraction, config.memory_utilization
        if not (fraction or utilization or config.max_bytes or config.max_tokens):
            fraction = DEFAULT_MEMORY_FRACTION["cpu"]
        config = replace(
            config,
            memory_fraction=fraction and fraction / rank.size,
            memory_utilization=utilization and utilization / rank.size,
        )
    element = element_bytes(dtype, config.kv_dtype)
    groups = group_layers(layers, element).groups
    widths, _ = lay_out(own_layers, groups, element, config.tokens_per_block)
    return capacity_of(config, rank.device, len(groups), sum(widths), state_bytes(layers))


def _new_pool(
    rank: Rank,
    layers: Sequence[Layer],
    config: CacheConfig,
    dtype: torch.dtype,
    has_stores: bool,
    shard: PoolShard,
) -> None:
    shard = shard._replace(rank=rank.index)
    rank.pool = KVPool(layers, config, rank.device, dtype, has_stores=has_stores, shard=shard)


class ParallelPool(KVPool):
    """Rank 0's pool, which has the other ranks do what it does between steps."""

    def __init__(
        self,
        group: RankGroup,
        layers: Sequence[Layer],
        config: CacheConfig,
        dtype: torch.dtype,
        has_stores: bool,
        shard: PoolShard,
    ) -> None:
        self.group = group
        super().__init__(
            layers, config, group.rank.device, dtype, has_stores=has_stores, shard=shard
        )
        group.rank.pool = self

    def run_on_ranks(self, function: Callable[..., T], *arguments: object) -> list[T]:
        self.transfers.require_open()
        return self.group.run_beside(_call_with_pool, function, arguments)

    def release(self) -> None:
        self.run_on_ranks(KVPool.release)

    def restore(self) -> None:
        try:
            self.run_on_ranks(KVPool.restore)
        except Exception:
            self.is_released = True  # Some rank still lacks its memory.
            raise

    def require_usable(self) -> None:
        self.group.require_alive()
        super().require_usable()

    def close(self) -> None:
        is_open = self.transfers.new_closed_error is None
        try:
            super().close()
        finally:
            if is_open:
                self.group.release()

    def _new_host_pool(
        self, planes: Planes, before: tuple[int, int], counts: tuple[int, int]
    ) -> HostPool:
        assert planes.mover is not None
        own = _ParallelHostPool(planes.mover, self.device, before, counts)
        own.pool, own.name = self, "host_blocks" if planes is self.blocks else "host_states"
        return own

    def spans(self, group: int, rank: int) -> Iterator[tuple[slice, slice]]:
        """Yield where each piece of a rank's block lies in its own bytes, and in the whole's."""
        tokens, element = self.tokens_per_block, self.kv_dtype.itemsize

        def starts(layers: Sequence[Layer]) -> list[int]:
            widths, offsets = lay_out(layers, self.groups, element, tokens)
            return [sum(widths[:plane]) + offset for plane, offset in offsets[group]]

        indices = self.groups[group].layers
        for index, own, whole in zip(
            indices, starts(self.own_layers), starts(self.layers), strict=True
        ):
            layer, heads = self.layers[index], self.heads(index, rank)
            assert not isinstance(layer, Recurrent)
            if not isinstance(layer, Attention):
                size = token_bytes(layer, element) * tokens
                yield slice(own, own + size), slice(whole, whole + size)
                continue
            for dim in layer.head_dim, layer.value_dim or layer.head_dim:
                head_bytes = tokens * dim * element
                size, first = len(heads) * head_bytes, whole + heads.start * head_bytes
                yield slice(own, own + size), slice(first, first + size)
                own, whole = own + size, whole + layer.num_kv_heads * head_bytes


def _call_with_pool(rank: Rank, function: Callable[..., T], arguments: tuple[object, ...]) -> T:
    return function(rank.pool, *arguments)


class _ParallelHostPool(HostPool):
    """Rank 0's host tier. A copy has ended on all ranks when its call returns.

    Every rank has the whole of each recurrent state, so its record is read from rank 0 alone.
    """

    pool: ParallelPool
    name: str

    def offload(self, pairs: NDArray[np.int64]) -> None:
        if len(self._own(pairs)):
            self.pool.group.run_beside(_call_with_host_pool, self.name, HostPool.offload, pairs)

    def load(self, pairs: NDArray[np.int64]) -> None:
        if len(self._own(pairs)):
            self.pool.group.run_beside(_call_with_host_pool, self.name, HostPool.load, pairs)

    def copy_in(self, ids: list[int], payloads: list[memoryview]) -> None:
        self.pool.group.run_beside(_write_rows, self.name, ids, np.concatenate(payloads))

    def records_of(self, groups: Sequence[int]) -> RecordCopier:
        return _JoinedRecords(self.pool, groups)


class _JoinedRecords:
    """Copies records that have a block of each of some groups, with the heads of all ranks."""

    def __init__(self, pool: ParallelPool, groups: Sequence[int]) -> None:
        self._pool = pool
        self._num_groups = len(groups)
        self._spans = [
            [(at, *span) for at, group in enumerate(groups) for span in pool.spans(group, rank)]
            for rank in range(pool.num_ranks)
        ]

    def copy_out(self, ids: list[int], on_host: bool, payloads: torch.Tensor) -> None:
        whole = payloads.numpy().reshape(-1, self._num_groups, self._pool.block_bytes)
        whole.fill(0)  # Padding must not carry what this process had in that memory.
        parts = self._pool.group.run_beside(_read_rows, ids, on_host)
        for part, spans in zip(parts, self._spans, strict=True):
            rows = part.reshape(len(whole), self._num_groups, -1)
            for at, own, place in spans:
                whole[:, at, place] = rows[:, at, own]

    def copy_in(self, ids: list[int], payloads: list[memoryview]) -> None:
        whole = np.concatenate(payloads).reshape(-1, self._num_groups, self._pool.block_bytes)
        each = []
        for spans in self._spans:
            rows = np.zeros((*whole.shape[:2], self._pool.blocks.row_bytes), np.uint8)
            for at, own, place in spans:
                rows[:, at, own] = whole[:, at, place]
            each.append(("host_blocks", ids, rows.reshape(-1)))
        self._pool.group.run_each(_write_rows, each)


def _call_with_host_pool(rank: Rank, name: str, method: Callable[..., None], *more: Any) -> None:
    method(getattr(rank.pool.transfers, name), *more)


def _read_rows(rank: Rank, ids: list[int], on_host: bool) -> NDArray[np.uint8]:
    rows = torch.empty(len(ids), rank.pool.blocks.row_bytes, dtype=torch.uint8, device="cpu")
    _call_with_host_pool(rank, "host_blocks", HostPool.copy_out, ids, on_host, rows)
    rank.pool.transfers.drain()
    return rows.numpy()


def _write_rows(rank: Rank, name: str, ids: list[int], rows: NDArray[np.uint8]) -> None:
    _call_with_host_pool(rank, name, HostPool.copy_in, ids, [rows.data])


def cache_type(model: object) -> Callable[..., KVCacheManager]:
    """Return what makes the cache of an engine with this model."""
    return (
        partial(ParallelCacheManager, model) if isinstance(model, ParallelModel) else KVCacheManager
    )
