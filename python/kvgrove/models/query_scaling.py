"""Gives Llama 4's query scaling each token's own position.

Its layers without RoPE scale a query by `arange(tokens) + cache.get_seq_length()`, which in a
packed step is the token's row. So they get a cache that keeps nothing, and whose length is a
tensor: for each token, the distance from its row to its position. The model's own formula does the
rest, on the device, so a CUDA graph follows the positions of each replay.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

_positions: ContextVar[torch.Tensor | None] = ContextVar("positions", default=None)


def redirect(module: torch.nn.Module) -> None:
    """Wrap each attention of `module` that scales queries by position. Call it once."""
    for part in module.modules():
        if getattr(part, "attn_temperature_tuning", False):
            parameters = inspect.signature(type(part).forward).parameters
            keyword = "past_key_values" if "past_key_values" in parameters else "cache"
            vars(part)["forward"] = partial(_forward, part.forward, keyword)


@contextmanager
def at_positions(positions: torch.Tensor) -> Iterator[None]:
    """Have this thread's wrapped modules scale their `[tokens]` queries for these positions."""
    outer = _positions.set(positions)
    try:
        yield
    finally:
        _positions.reset(outer)


def _forward(stock: Callable[..., Any], keyword: str, *args: Any, **kwargs: Any) -> Any:
    if (positions := _positions.get()) is not None:
        kwargs[keyword] = _OffsetCache(positions)
    return stock(*args, **kwargs)


class _OffsetCache:
    """The two methods of transformers' `Cache` that such an attention calls."""

    def __init__(self, positions: torch.Tensor) -> None:
        self._positions = positions

    def get_seq_length(self, layer_idx: int = 0) -> torch.Tensor:
        return self._positions - torch.arange(len(self._positions), device=self._positions.device)

    def update(
        self, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return key, value
