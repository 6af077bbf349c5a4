"""Which bytes of one rank's pool go where in another's, when the two divide heads differently."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgrove.connector.nixl.channel import Region, TransferError
from kvgrove.storage.pool import KVPool


class _Part(NamedTuple):
    """A region of this rank. A row has all its heads' keys, and then all their values."""

    region: Region
    table: int

    head_bytes: tuple[int, int]
    """The size of one head's keys, and of its values. A latent or a state counts as one key."""

    replicas: list[int]
    """The ranks that hold the same heads."""


class PoolLayout:
    """One rank's regions, in an order that is the same for any number of ranks."""

    def __init__(self, pool: KVPool) -> None:
        self._rank, ranks = pool.rank, list(range(pool.num_ranks))
        self._parts: list[_Part] = []
        for table, group in enumerate(pool.groups):
            for layer in group.layers:
                pages, heads = pool.locations[layer].pages, pool.heads(layer, pool.rank)
                data, dim_bytes = pages.data, pages.tokens_per_block * pages.data.itemsize
                stride = data.stride(0) * data.itemsize
                value_dim = 0 if pages.is_latent else pages.value_dim
                self._parts.append(
                    _Part(
                        Region(data.data_ptr(), stride, heads.start, len(heads)),
                        table,
                        (pages.key_dim * dim_bytes, value_dim * dim_bytes),
                        [rank for rank in ranks if pool.heads(layer, rank) == heads],
                    )
                )
        for plane in pool.states.planes.tensors:
            region = Region(plane.data_ptr(), plane.stride(0), 0, 1)
            self._parts.append(_Part(region, len(pool.groups), (plane.shape[1], 0), ranks))

    @property
    def regions(self) -> list[Region]:
        return [part.region for part in self._parts]

    def copies(
        self, rank: int, regions: list[Region], rows: list[NDArray[np.int64]]
    ) -> NDArray[np.int64]:
        """Return the source, destination and size of each copy from this rank to a peer's `rank`.

        `rows` has for each table `[2, n]` ids: this engine's, and the peer's.
        """
        if len(regions) != len(self._parts):
            raise TransferError("the decoder's pool has other layers")
        pieces = []
        for part, theirs in zip(self._parts, regions, strict=True):
            if part.replicas[rank % len(part.replicas)] == self._rank:
                pieces += [
                    (part.table, source, part.region.stride, destination, theirs.stride, size)
                    for source, destination, size in _shared_spans(part, theirs)
                ]
        by_table = np.array(pieces, np.int64).reshape(-1, 6)
        found = []
        for table, (own_ids, their_ids) in enumerate(rows):
            columns = by_table[by_table[:, 0] == table, 1:].T[:, :, None]
            source, own_stride, destination, their_stride, size = columns
            spans = source + own_ids * own_stride, destination + their_ids * their_stride, size
            found.append(np.stack(np.broadcast_arrays(*spans)).reshape(3, -1))
        return _joined(np.concatenate(found, axis=1))


def _shared_spans(part: _Part, theirs: Region) -> list[tuple[int, int, int]]:
    """Return both addresses and the size of the keys, and of the values, that both rows 0 have."""
    own, (key_bytes, value_bytes) = part.region, part.head_bytes
    first = max(own.first_head, theirs.first_head)
    count = min(own.first_head + own.num_heads, theirs.first_head + theirs.num_heads) - first
    if count <= 0:
        return []
    if count == own.num_heads == theirs.num_heads:
        return [(own.address, theirs.address, count * (key_bytes + value_bytes))]

    def keys(region: Region) -> int:
        return region.address + (first - region.first_head) * key_bytes

    def values(region: Region) -> int:
        start = region.address + region.num_heads * key_bytes
        return start + (first - region.first_head) * value_bytes

    return [
        (keys(own), keys(theirs), count * key_bytes),
        (values(own), values(theirs), count * value_bytes),
    ]


def _joined(copies: NDArray[np.int64]) -> NDArray[np.int64]:
    """Join the copies that lie end to end on both sides, since NIXL pays for each."""
    if not copies.size:
        return copies
    copies = copies[:, np.argsort(copies[0], kind="stable")]
    addresses, sizes = copies[:2], copies[2]
    is_apart = (addresses[:, :-1] + sizes[:-1] != addresses[:, 1:]).any(axis=0)
    starts = np.flatnonzero(np.concatenate([[True], is_apart]))
    return np.vstack([addresses[:, starts], np.add.reduceat(sizes, starts)])
