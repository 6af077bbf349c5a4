"""What one rank keeps for an engine, and how it carries out rank 0's calls."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from kvgrove.parallel.collectives import Collectives
from kvgrove.parallel.plan import ShardPlan

if TYPE_CHECKING:
    from kvgrove.cache.forward import ForwardStep
    from kvgrove.parallel.lora import ShardLoRAWorker
    from kvgrove.parallel.model import ShardModel
    from kvgrove.storage.pool import KVPool


class Rank:
    """The first argument of each function that rank 0 calls on the ranks. Those fill it in."""

    device: torch.device
    collectives: Collectives
    module: Any
    plan: ShardPlan
    model: "ShardModel"
    pool: "KVPool"
    lora: "ShardLoRAWorker"

    step: "ForwardStep | None" = None
    """The last step, which may have yet to move its accepted tokens or store its states."""

    def __init__(self, index: int, size: int) -> None:
        self.index = index
        self.size = size

    def disconnect(self) -> None:
        if collectives := vars(self).get("collectives"):
            collectives.disconnect()

    def clear(self) -> None:
        """Drop all that belongs to an engine."""
        self.disconnect()
        for name in vars(self).keys() - {"index", "size"}:
            delattr(self, name)


class Outcome(NamedTuple):
    result: Any = None
    error: Exception | None = None


def attempt(rank: Rank, call: Callable[[], Any], uses_collectives: bool) -> Outcome:
    try:
        return Outcome(call())
    except Exception as error:
        if uses_collectives:  # The other ranks may be waiting for this one in a collective.
            rank.disconnect()
        return Outcome(error=error)
