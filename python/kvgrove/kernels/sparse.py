"""Reads and writes single tokens of pages, and attends to tokens that have been gathered.

These are torch operations, which serve both back ends and never wait for the device.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from kvgrove.kernels.backend import FP8, Pages
from kvgrove.layers import INDEX_PIECE_BYTES, MAX_LATENT_DIM, Indexer


class Slots(NamedTuple):
    """Where some tokens lie. Both tensors are int64, and have one shape."""

    blocks: torch.Tensor
    offsets: torch.Tensor


def index_pages(raw: torch.Tensor, layer: Indexer, tokens_per_block: int) -> Pages:
    """Return an indexer's `[blocks, bytes]` in the shape of a latent, or if too wide, of heads."""
    data, size = raw.view(layer.dtype), raw.shape[1] // tokens_per_block
    if size <= MAX_LATENT_DIM:
        dim = size // layer.dtype.itemsize
        return Pages(data, 1, tokens_per_block, dim, dim, window=layer.window, is_latent=True)
    heads, dim = size // (2 * INDEX_PIECE_BYTES), INDEX_PIECE_BYTES // layer.dtype.itemsize
    return Pages(data, heads, tokens_per_block, dim, dim, window=layer.window)


def reinterpreted(pages: Pages, dtype: torch.dtype) -> Pages:
    """Return the same bytes as pages of another dtype, which a back end can copy but not read."""
    key_dim, value_dim = (
        dim * pages.data.itemsize // dtype.itemsize for dim in (pages.key_dim, pages.value_dim)
    )
    return replace(pages, data=pages.data.view(dtype), key_dim=key_dim, value_dim=value_dim)


def write_vectors(pages: Pages, slots: Slots, vectors: torch.Tensor) -> None:
    """Store `[tokens, width]` in an indexer's pages, and fill the rest of each slot with zeros."""
    view = _vector_view(pages)
    padding = math.prod(view.shape[2:]) - vectors.shape[1]
    view[slots] = torch.nn.functional.pad(vectors, (0, padding)).unflatten(1, view.shape[2:])


def read_vectors(pages: Pages, slots: Slots, width: int) -> torch.Tensor:
    """Return `[*slots' shape, width]` from an indexer's pages."""
    return _vector_view(pages)[slots].flatten(-2)[..., :width]


def read_kv(pages: Pages, slots: Slots) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the K and V in `[tokens, n]` slots, each float32 `[tokens, heads, n, dim]`."""

    def read(view: torch.Tensor, scale: float) -> torch.Tensor:
        if view.dtype == FP8:  # Not every device indexes FP8.
            return view.view(torch.uint8)[slots].view(FP8).float().mul_(scale).transpose(1, 2)
        return view[slots].float().transpose(1, 2)

    stored_keys, stored_values = pages.views()
    keys = read(stored_keys, pages.scales[0])
    if pages.is_latent:
        return keys, keys[..., : pages.value_dim]
    return keys, read(stored_values, pages.scales[1])


def attend_gathered(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    is_seen: torch.Tensor,
    scale: float,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Do `StepKernels.attend` over the results of `read_kv`, where `[tokens, n]` `is_seen`.

    A token that sees nothing gets zeros.
    """
    scores = (q.float().unflatten(1, (k.shape[1], -1)) @ k.mT).mul_(scale)
    if softcap is not None:
        scores = scores.div_(softcap).tanh_().mul_(softcap)
    scores.masked_fill_(~is_seen[:, None, None], -math.inf)
    # A last score that is finite keeps a softmax over nothing from being NaN.
    last = scores.new_full((*scores.shape[:-1], 1), least := torch.finfo(torch.float32).min)
    if sinks is not None:
        last[:] = sinks.clamp(min=least).view(*scores.shape[1:3], 1)
    weights = torch.cat((scores, last), dim=-1).softmax(dim=-1)[..., :-1]
    return (weights @ v).flatten(1, 2).to(q.dtype)


def _vector_view(pages: Pages) -> torch.Tensor:
    """Return `[blocks, tokens, pieces, piece]`. A vector too wide for a latent is cut in pieces."""
    return pages.data.view(len(pages.data), -1, pages.tokens_per_block, pages.key_dim).transpose(
        1, 2
    )
