"""A table of a model's rotary embedding, so that a step only looks its angles up."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

_CHUNK = 512


class RotaryTable:
    """Keeps what `embed` gives for each position below `limit`, up to the largest asked for.

    It is always called on the same chunks of positions, so their bits do not depend on any step.
    Past the limit, transformers would choose another rotation for the whole chunk.
    """

    def __init__(
        self,
        embed: Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]],
        limit: int | None,
    ) -> None:
        self._embed = embed
        self._limit = limit
        self._table = np.empty((2, 0, 0), np.float32)

    def __call__(self, positions: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return `[2, tokens, angles]`: the cosines, and the sines."""
        table, needed = self._table, int(positions.max()) + 1
        if self._limit is not None and needed > self._limit:
            return self._compute(torch.from_numpy(positions))
        if needed > (length := table.shape[1]):
            starts = range(length, max(needed, length + length // 4), _CHUNK)
            chunks = [torch.arange(start, start + _CHUNK, device="cpu") for start in starts]
            new = [self._compute(chunk.clamp(max=self._last())) for chunk in chunks]
            self._table = table = np.concatenate([table, *new] if length else new, axis=1)
        return table.take(positions, axis=1)

    def _last(self) -> int:
        return torch.iinfo(torch.int64).max if self._limit is None else self._limit - 1

    def _compute(self, positions: torch.Tensor) -> NDArray[np.float32]:
        like = torch.empty(0, dtype=torch.float32, device="cpu")
        both_halves = torch.stack(self._embed(like, positions[None]))[:, 0]
        return both_halves.chunk(2, dim=-1)[0].contiguous().numpy()
