"""Adapters on ranks. Rank 0 reads an adapter whole, and divides it like the model."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from kvgrove.errors import DeviceError
from kvgrove.lora.dora import Scales, find_scales
from kvgrove.lora.layers import LoRALayers, LoRAWorker
from kvgrove.lora.targets import Target, Targets
from kvgrove.lora.weights import Weights
from kvgrove.models.lora import Factors, Override, TokenRows
from kvgrove.parallel.model import ParallelModel, gather_weight
from kvgrove.parallel.plan import ShardPlan, Split
from kvgrove.parallel.rank import Rank


class ShardLoRAWorker(LoRAWorker):
    """One rank's part of the adapters."""

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank.model, rank.device)
        self._collectives, self._plan = rank.collectives, rank.plan
        self.own_targets: Targets | None = None

    def find_own_layers(self) -> LoRALayers:
        # Without the other ranks' sums, the experts' output shows whether their design is known.
        with self._collectives.alone():
            layers = super().find_layers()
        self.own_targets = self.own_targets or layers.targets
        return layers

    def add_part(self, weights: Weights) -> None:
        self.find_own_layers().wrap([*weights.modules, *weights.overrides])
        super().add(weights)

    def forget_scales(self) -> None:
        self._stacks.forget_scales()

    def _find_scales(self, weights: Weights) -> dict[str, Scales]:
        assert self.own_targets is not None
        targets = self.own_targets.usable

        def whole_norms(path: str, norms: torch.Tensor) -> torch.Tensor:
            split = self._plan.splits.get(f"{path}.weight")
            if split is None or _divides_outputs(split, targets[path]):
                return norms
            return self._collectives.all_reduce(norms.square()).sqrt()

        return find_scales(weights, targets, whole_norms)


class ParallelLoRAWorker(ShardLoRAWorker):
    """Rank 0's, whose layers describe the whole model to the reader of adapters."""

    def __init__(self, model: ParallelModel) -> None:
        super().__init__(model.group.rank)
        self._group, self._whole = model.group, model.stock

    def find_layers(self) -> LoRALayers:
        if self.own_targets is None:
            experts = self._group.run(_find_experts)
            layers = self.find_own_layers()
            layers.targets = self._whole_targets(layers.targets, set.intersection(*experts))
        return self.find_own_layers()

    def add(self, weights: Weights) -> None:
        """If this fails, so has the group, and the next step says why."""
        targets = self.find_own_layers().targets
        try:
            parts = [_part_of(weights, self._plan, targets, n) for n in range(self._group.size)]
            self._group.run_each(_add, [(part,) for part in parts])
        except Exception as error:
            self._group.fail(f"the ranks could not take an adapter: {error!r}")

    def remove(self, key: str) -> None:
        with suppress(DeviceError):
            self._group.run_beside(_remove, key)

    def _whole_targets(self, own: Targets, experts: set[str]) -> Targets:
        parts = dict(self._whole.named_modules())

        def whole(path: str, target: Target) -> Target:
            shape = parts[path].get_parameter("weight").shape
            inputs, outputs = shape if target.is_transposed else reversed(shape)
            return target._replace(module=parts[path], inputs=inputs, outputs=outputs)

        return own._replace(
            parts=parts,
            input_embedding=self._whole.get_input_embeddings(),
            head=self._whole.get_output_embeddings(),
            usable={path: whole(path, target) for path, target in own.usable.items()},
            experts=experts,
            read_weight=partial(gather_weight, self._group),
        )


def _find_experts(rank: Rank) -> set[str]:
    return set(rank.lora.find_own_layers().targets.experts)


def _add(rank: Rank, weights: Weights) -> None:
    rank.lora.add_part(weights)


def _remove(rank: Rank, key: str) -> None:
    LoRAWorker.remove(rank.lora, key)


def _divides_outputs(split: Split, target: Target) -> bool:
    return split.dim == int(target.is_transposed)


def _part_of(weights: Weights, plan: ShardPlan, targets: Targets, rank: int) -> Weights:
    """Return a rank's part. It keeps the whole's sizes, so that all ranks arrange it alike."""
    modules, magnitudes = dict(weights.modules), dict(weights.magnitudes)
    for path, (down, up) in weights.modules.items():
        if (split := plan.splits.get(f"{path}.weight")) is None:
            continue
        if _divides_outputs(split, targets.usable[path]):
            modules[path] = Factors(down, split.take(up, rank, 1).contiguous())
            if path in magnitudes:
                magnitudes[path] = split.take(magnitudes[path], rank, 0)
        else:
            modules[path] = Factors(split.take(down, rank, 1).contiguous(), up)
    overrides = {
        path: _part_of_override(path, override, plan, rank)
        for path, override in weights.overrides.items()
    }
    return replace(weights, modules=modules, magnitudes=magnitudes, overrides=overrides)


def _part_of_override(path: str, override: Override, plan: ShardPlan, rank: int) -> Override:
    saved = {key: plan.take(f"{path}.{key}", own, rank) for key, own in override.saved.items()}
    factors = {}
    for key, (down, up) in override.factors.items():
        if (split := plan.splits.get(f"{path}.{key}")) is None:
            factors[key] = Factors(down, up)
        elif down.ndim == 3:  # They have an entry for each expert.
            factors[key] = Factors(split.take(down, rank), split.take(up, rank))
        elif split.dim == 0:
            factors[key] = Factors(down, split.take(up, rank, 1))
        else:
            factors[key] = Factors(split.take(down, rank, 1), up)
    tokens = override.tokens
    if tokens is not None and (split := plan.splits.get(f"{path}.weight")):
        if split.dim == 0:
            own = split.ranges[rank]
            is_own = (own.start <= tokens.token_ids) & (tokens.token_ids < own.stop)
            rows = TokenRows(tokens.token_ids[is_own] - own.start, tokens.rows[is_own])
            tokens = rows if is_own.any() else None
        else:
            tokens = TokenRows(tokens.token_ids, split.take(tokens.rows, rank))
    return Override(saved, factors, tokens)
