"""Reads the two forms in which PEFT saves factors for routed experts."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch

from kvgrove.errors import UnsupportedAdapterError
from kvgrove.lora.config import PeftConfig
from kvgrove.lora.experts import expert_parameters, is_transposed
from kvgrove.lora.factors import compact_factors, read_factors
from kvgrove.models.lora import Factors

Separate: TypeAlias = dict[tuple[int, str], tuple[str, dict[str, torch.Tensor]]]
"""By an expert's number and projection: its path in the file, and its A and B."""

_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
"""Mixtral's names."""


def split(
    module: Any, name: str, tensors: Mapping[str, dict[str, torch.Tensor]], config: PeftConfig
) -> dict[str, Factors]:
    """Return the factors of `target_parameters`, whose A and B hold all experts along the rank."""
    axis = _axis_of_a(module, name, tensors, config)
    factors = {}
    for key, pair in tensors.items():
        weight, label = getattr(module, key), f"{name}.{key}"
        count, sizes = len(weight), (weight.shape[axis], weight.shape[3 - axis])
        a, b = read_factors(label, pair, config, sizes, experts=count)
        a, b = a.unflatten(0, (count, -1)), b.unflatten(0, (-1, count)).transpose(0, 1)
        a_takes_inputs = (axis == 1) == is_transposed(module)
        both = Factors(a, b) if a_takes_inputs else Factors(b, a)
        factors[key] = compact_factors(label, both, weight.dtype)
    return factors


def _axis_of_a(
    module: Any, name: str, tensors: Mapping[str, dict[str, torch.Tensor]], config: PeftConfig
) -> int:
    """Return the dimension of the weights that A runs along.

    It is the last, unless the module says that it is transposed. Before 0.19, PEFT always took the
    middle one, of a weight that transformers may have transposed since.
    """
    if getattr(module, "is_transposed", False):
        return 1
    for key, pair in tensors.items():
        _, middle, last = getattr(module, key).shape
        if middle != last:
            return 1 if "A" in pair and pair["A"].shape[-1:] == (middle,) else 2
    if config.release < (0, 19):
        raise UnsupportedAdapterError(
            f"it is from a PEFT before 0.19, and the square weights of {name} do not show which "
            "way round its factors go"
        )
    return 2


def join(module: Any, separate: Separate, config: PeftConfig) -> dict[str, Factors]:
    """Return factors that were trained when each expert's projections were linear layers.

    Where gate and up are now one weight, their ranks follow each other, and each has its outputs.
    """
    first, second = expert_parameters(module)
    places = {"up_proj": (first, 0, 1), "down_proj": (second, 0, 1)}
    if first == "gate_up_proj":
        places |= {"gate_proj": (first, 0, 2), "up_proj": (first, 1, 2)}
    found: defaultdict[str, list[tuple[int, int, Factors]]] = defaultdict(list)
    for (expert, projection), (name, pair) in sorted(separate.items()):
        place = places.get(_PROJECTIONS.get(projection, projection))
        is_ordered = getattr(module, "is_concatenated", False)
        if place is None or expert >= len(module.down_proj) or not is_ordered:
            raise UnsupportedAdapterError(f"it is for another model: this one has no {name}")
        key, half, halves = place
        inputs, outputs = _sizes(module, key)
        factors = read_factors(name, pair, config, (inputs, outputs // halves))
        found[key].append((expert, half * outputs // halves, factors))
    return {key: _joined(module, key, parts) for key, parts in found.items()}


def _joined(module: Any, key: str, parts: list[tuple[int, int, Factors]]) -> Factors:
    """`parts` have their expert and their first output. Ranks that an expert lacks are zero."""
    weight = getattr(module, key)
    ranks, spans = [0] * len(weight), []
    for expert, _, factors in parts:
        spans.append(slice(ranks[expert], ranks[expert] + len(factors.down)))
        ranks[expert] = spans[-1].stop
    down, up = (torch.zeros(len(weight), max(ranks), n, device="cpu") for n in _sizes(module, key))
    for (expert, start, factors), span in zip(parts, spans, strict=True):
        down[expert, span] = factors.down
        up[expert, span, start : start + factors.up.shape[1]] = factors.up
    return compact_factors(f"the experts' {key}", Factors(down, up), weight.dtype)


def _sizes(module: Any, key: str) -> tuple[int, int]:
    """Return the widths of an expert's input and output."""
    _, rows, columns = getattr(module, key).shape
    return (rows, columns) if is_transposed(module) else (columns, rows)
