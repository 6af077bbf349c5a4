"""What a model offers to adapters, and how the paths of a saved adapter map to its own."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Set
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TOWER = re.compile(
    r"visual|vision|image|video|audio|multi_?modal|projector|connector|merger|resampler|^mm_"
)
"""The names that image-text models give to their towers and projectors."""


def is_router(part: torch.nn.Module) -> bool:
    """Return whether a module chooses experts by a weight of its own, without a linear layer."""
    return type(part).__name__.endswith(("Router", "Gating")) and not isinstance(
        part, torch.nn.Linear
    )


class Target(NamedTuple):
    """A linear layer or an embedding, which takes LoRA's factors."""

    module: Any
    inputs: int
    outputs: int
    dtype: torch.dtype
    is_embedding: bool

    is_transposed: bool
    """Whether the weight is `[inputs, outputs]`."""


class ModulePaths:
    """Finds the module that an adapter means.

    An adapter names modules as the class that it was trained on did. That may be the image-text
    wrapper of the served model or its text model, in this or an earlier version of transformers.
    """

    def __init__(self, module: "PreTrainedModel") -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming

        rules = get_model_conversion_mapping(module)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        wrappers = "model", "language_model", "text_model", "thinker", module.base_model_prefix
        self._prefix = re.compile(rf"((?:{'|'.join(map(re.escape, wrappers))})\.)*")
        self._paths = {path for path, _ in module.named_modules()}
        counts = Counter(self.split(path)[1] for path in self._paths)
        self._by_rest = {
            rest: path for path in self._paths if counts[rest := self.split(path)[1]] == 1
        }

    def split(self, path: str) -> tuple[str, str]:
        """Return the part of a path that depends on the model's wrappers, and the rest."""
        found = self._prefix.match(path)
        return (found[0], path[found.end() :]) if found else ("", path)

    def find(self, saved_path: str) -> str | None:
        from transformers.core_model_loading import rename_source_key

        if saved_path in self._paths:
            return saved_path
        name, _ = rename_source_key(f"{saved_path}.weight", self._renamings, [])
        if (renamed := name.removesuffix(".weight")) in self._paths:
            return renamed
        found = (self._by_rest.get(self.split(path)[1]) for path in (saved_path, renamed))
        return next(filter(None, found), None)

    def is_tower_name(self, name: str) -> bool:
        return _TOWER.search(self.split(name)[1].partition(".")[0]) is not None


class Targets(NamedTuple):
    """A model's modules by their paths."""

    paths: ModulePaths
    parts: Mapping[str, torch.nn.Module]
    input_embedding: torch.nn.Module
    head: torch.nn.Module | None

    usable: Mapping[str, Target]
    refused: Mapping[str, str]
    """Why each of the others takes no factors."""

    fixed: Mapping[str, str]
    """Why a module cannot run on other weights, for each that cannot."""

    experts: Set[str]
    """The routed experts that take factors."""

    towers: Set[str]
    """The modules that only images and sound go through."""

    tower_linears: Mapping[str, Target]

    tied: Mapping[str, Set[str]]
    """For a module, all that have the same `weight`, if there are several."""

    read_weight: Callable[[str], torch.Tensor] | None = None
    """Returns a weight by its name, if `parts` have only the shapes of theirs."""

    def of_towers(self) -> "Targets":
        """Return what the towers offer. All their rows have one adapter, so any can be replaced."""
        refused = {
            path: f"it is a {type(part).__name__}"
            for path, part in self.parts.items()
            if path not in self.tower_linears
        }
        return self._replace(usable=self.tower_linears, refused=refused, fixed={}, experts=set())
