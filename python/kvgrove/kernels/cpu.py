"""The CPU back end, in plain torch: gather each row's history, then attend densely."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.kernels.interface import Pages, Rows, StepKernels


class CpuKernels:
    """`Kernels` for pages in host memory."""

    def __init__(self, pages: Sequence[Pages]) -> None:
        self._pages = list(pages)
        self._views = [layer.views() for layer in pages]
        self._tokens_per_block = pages[0].tokens_per_block

    def plan(self, rows: Rows) -> StepKernels:
        return _CpuStep(self._views, self._tokens_per_block, rows)

    def copy_blocks(self, pairs: NDArray[np.int64]) -> None:
        source, destination = torch.tensor(pairs).unbind(1)
        for layer in self._pages:
            layer.data[destination] = layer.data[source]

    def copy_slots(self, pairs: NDArray[np.int64]) -> None:
        source, destination = torch.tensor(pairs).unbind(1)
        size = self._tokens_per_block
        for views in self._views:
            for view in views:
                view[destination // size, destination % size] = view[source // size, source % size]


class _CpuStep:
    def __init__(
        self, views: list[tuple[torch.Tensor, torch.Tensor]], size: int, rows: Rows
    ) -> None:
        self._views = views
        self._slots = torch.tensor(rows.slots // size), torch.tensor(rows.slots % size)
        self._counts = np.diff(rows.query_starts).tolist()
        self._histories = []
        for row, length in enumerate(rows.seq_lens):
            positions, through = np.arange(length), np.full(length, row)
            if rows.indirection is not None:
                start = rows.indirection.starts[row]
                through[start:] = rows.indirection.table[row, : length - start]
            blocks = rows.block_table[through, positions // size]
            self._histories.append((torch.tensor(blocks), torch.tensor(positions % size)))

    def write(self, layer: int, k: torch.Tensor, v: torch.Tensor) -> None:
        keys, values = self._views[layer]
        keys[self._slots], values[self._slots] = k, v

    def attend(
        self, layer: int, q: torch.Tensor, scale: float, softcap: float | None
    ) -> torch.Tensor:
        outs = []
        for queries, history in zip(q.split(self._counts), self._histories, strict=True):
            k, v = (view[history].float() for view in self._views[layer])
            grouped = queries.float().unflatten(1, (k.shape[1], -1))
            scores = scale * torch.einsum("qhgd,khd->hgqk", grouped, k)
            if softcap is not None:
                scores = softcap * torch.tanh(scores / softcap)
            hidden = torch.ones(scores.shape[2:], dtype=torch.bool).triu(len(k) - len(queries) + 1)
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            outs.append(torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1, 2))
        return torch.cat(outs).to(q.dtype).contiguous()
