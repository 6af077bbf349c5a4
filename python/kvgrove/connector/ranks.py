"""A connector's access to K and V, whichever ranks hold their heads."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from kvgrove import checks
from kvgrove.errors import ArgumentTypeError, InvalidArgumentError
from kvgrove.storage.pool import KVPool

T = TypeVar("T")


class RankPools:
    """The pools of an engine's ranks. Any thread may call it, and it blocks until all answer."""

    def __init__(self, pool: KVPool) -> None:
        self._pool = pool

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._pool.num_ranks

    def heads(self, layer: int, rank: int) -> range:
        """Return which of a layer's KV heads a rank holds. Several ranks may hold the same."""
        return self._pool.heads(layer, checks.integer("rank", rank, 0, self.size - 1))

    def read(self, layer: int, block_ids: Iterable[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a copy of all heads' K and V, each `[blocks, tokens, heads, dim]` on the CPU."""
        pieces = self.run(_read, layer, self._checked(block_ids))
        by_head = {self.heads(layer, rank).start: piece for rank, piece in enumerate(pieces)}
        keys, values = (torch.cat(part, dim=2) for part in zip(*by_head.values(), strict=True))
        return keys, values

    def write(self, layer: int, block_ids: Iterable[int], k: torch.Tensor, v: torch.Tensor) -> None:
        """Put tensors like those of `read` into blocks, on each rank that holds their heads."""
        ids, heads = self._checked(block_ids), self.heads(layer, self.size - 1).stop
        views = self._pool.location_of(layer).pages.views()
        for name, tensor, view in zip("kv", (k, v), views, strict=True):
            shape = len(ids), view.shape[1], heads, view.shape[3]
            if checks.instance(name, tensor, torch.Tensor).dtype != view.dtype:
                raise ArgumentTypeError(f"{name} has the dtype {tensor.dtype}, not {view.dtype}")
            if tensor.shape != shape:
                raise InvalidArgumentError(
                    f"{name} has the shape {tuple(tensor.shape)}, not {shape}"
                )
        self.run(_write, layer, ids, k.detach().cpu(), v.detach().cpu())

    def run(self, function: Callable[..., T], *arguments: object) -> list[T]:
        """Call `function(pool, *arguments)` in each rank's process, and return their results.

        The other ranks import `function` by its name. Arguments and results are pickled.
        """
        return self._pool.run_on_ranks(function, *arguments)

    def _checked(self, block_ids: Iterable[int]) -> list[int]:
        last = self._pool.capacity.blocks
        ids = checks.items("block_ids", block_ids)
        return [checks.integer("each block id", block, 0, last) for block in ids]


def _read(pool: KVPool, layer: int, ids: list[int]) -> list[torch.Tensor]:
    pool.catch_up()
    return [view[ids].cpu() for view in pool.kv(layer)]


def _write(pool: KVPool, layer: int, ids: list[int], *tensors: torch.Tensor) -> None:
    heads = pool.heads(layer, pool.rank)
    pool.catch_up()
    for view, tensor in zip(pool.kv(layer), tensors, strict=True):
        view[ids] = tensor[:, :, heads.start : heads.stop].to(view.device)
    if pool.device.type == "cuda":  # The next step may run on another stream.
        torch.cuda.current_stream(pool.device).synchronize()
