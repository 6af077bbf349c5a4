"""One rank's part of a transformers model, and on rank 0, the whole that the parts stand for."""

import pickle
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch

from kvgrove.errors import KVGroveError, UnsupportedModelError
from kvgrove.layers import Attention, Layer
from kvgrove.models.hf import TransformersModel, redirect
from kvgrove.models.identity import ModelDigest
from kvgrove.models.probe import ModelProbe, probe
from kvgrove.models.weights import replace_weights
from kvgrove.parallel.group import RankGroup
from kvgrove.parallel.plan import ShardPlan, apply_plan
from kvgrove.parallel.rank import Rank

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class ShardModel(TransformersModel):
    """One rank's part. All ranks must call theirs with the same step."""

    def __init__(
        self, rank: Rank, found: ModelProbe, digest: ModelDigest, model_id: str | None
    ) -> None:
        super().__init__(
            rank.module, found, None, digest, None, model_id, rank.module, False, False
        )
        self.plan = rank.plan
        self.own_layers = found.layers
        """What each layer stores on one rank."""

    def refresh(self) -> None:
        self._refresh()


class ParallelModel(ShardModel):
    """Rank 0's part, which the engine takes for the whole.

    `layers` are those of the whole model. `stock` is the whole too, with placeholders for weights.
    """

    def __init__(
        self, group: RankGroup, found: ModelProbe, whole: "PreTrainedModel", model_id: str | None
    ) -> None:
        digest = ModelDigest(whole, model_id, read=partial(gather_weight, group))
        super().__init__(group.rank, found, digest, model_id)
        self.group = group
        self.image_refusal = "it runs with tensor parallelism, which serves only text"

    def load_weights(self, named_tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Do as a model on one device does. The tensors are whole, and only rank 0 gets them."""
        try:
            replace_weights(self.stock, named_tensors, None, None, self._write)
        except BaseException as error:
            if not isinstance(error, KVGroveError):  # It may have stopped halfway.
                self.group.run(_refresh)
            raise
        self.group.run(_refresh)

    def _write(self, name: str, tensor: torch.Tensor) -> None:
        scatter_weight(self.group, name, tensor)
        if not isinstance(own := _tensor_of(self.stock, name), torch.nn.Parameter):
            own.copy_(tensor)


def build_shard(rank: Rank, skeleton: bytes, plan: ShardPlan) -> None:
    """Give a rank its module, whose weights have yet to come."""
    with torch.inference_mode(False):
        rank.module, rank.plan = pickle.loads(skeleton), plan
        apply_plan(rank.module, plan, rank.collectives)


def probe_shard(rank: Rank) -> ModelProbe:
    redirect(rank.module)
    return probe(rank.module)


def finish_shard(rank: Rank, skeleton: bytes, found: ModelProbe) -> None:
    rank.model = ShardModel(rank, found, ModelDigest(pickle.loads(skeleton), None), None)


def whole_layers(own: Iterable[Layer], whole: Iterable[Layer], size: int) -> tuple[Layer, ...]:
    """Return a rank's layers with the whole model's heads, if it holds its share or all of them."""
    layers: list[Layer] = []
    for index, (part, layer) in enumerate(zip(own, whole, strict=True)):
        is_share = type(part) is type(layer)
        if isinstance(part, Attention) and isinstance(layer, Attention):
            heads, count = layer.num_kv_heads, part.num_kv_heads
            is_share = heads in (count, count * size) or (count == 1 and size % heads == 0)
            is_share &= (part.head_dim, part.value_dim) == (layer.head_dim, layer.value_dim)
            layers.append(replace(part, num_kv_heads=heads))
        else:
            layers.append(part)
        if not is_share:
            raise UnsupportedModelError(f"its plan leaves a rank {part} of layer {index}, {layer}")
    return tuple(layers)


def scatter_weight(group: RankGroup, name: str, whole: torch.Tensor) -> None:
    """Give each rank its part of a weight or a buffer."""
    rank = group.rank
    weight = _tensor_of(rank.module, name)

    @torch.inference_mode()
    def send() -> None:
        weight.copy_(rank.plan.take(name, whole, 0))
        for other in range(1, group.size):
            part = rank.plan.take(name, whole, other).to(rank.device, weight.dtype)
            rank.collectives.send(part, other)

    group.run(_receive_weight, name, own=send)


def gather_weight(group: RankGroup, name: str) -> torch.Tensor:
    """Return a whole weight or buffer, on the CPU."""
    group.require_alive()
    if (split := group.rank.plan.splits.get(name)) is None:
        return _read_weight(group.rank, name)
    return split.join(group.run_beside(_read_weight, name))


def _tensor_of(module: torch.nn.Module, name: str) -> torch.Tensor:
    path, _, attribute = name.rpartition(".")
    tensor: torch.Tensor = getattr(module.get_submodule(path), attribute)
    return tensor


@torch.inference_mode()
def _receive_weight(rank: Rank, name: str) -> None:
    weight = _tensor_of(rank.module, name)
    part = torch.empty(weight.shape, dtype=weight.dtype, device=rank.device)
    rank.collectives.receive(part)
    weight.copy_(part)


def _read_weight(rank: Rank, name: str) -> torch.Tensor:
    return _tensor_of(rank.module, name).detach().cpu()


def _refresh(rank: Rank) -> None:
    rank.model.refresh()
