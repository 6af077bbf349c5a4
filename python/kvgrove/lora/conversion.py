"""Turns the tensors of an adapter's file into weights for the served model, or says why not."""

import re
from collections import defaultdict
from collections.abc import Mapping, Set
from typing import Any

import torch

from kvgrove.errors import AdapterLoadError, UnsupportedAdapterError
from kvgrove.lora import expert_formats
from kvgrove.lora.config import PeftConfig
from kvgrove.lora.dora import has_readable_weight
from kvgrove.lora.experts import expert_parameters
from kvgrove.lora.factors import checked, compact, compact_factors, read_factors
from kvgrove.lora.names import ModuleTensors
from kvgrove.lora.targets import Targets, is_router
from kvgrove.lora.weights import Weights
from kvgrove.models.lora import Factors, Override, TokenRows
from kvgrove.models.packed_weight import holds
from kvgrove.models.quantized_layers import is_quantized

_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)")


class Converter:
    """Converts one adapter. A `name` is a module's path in the file, and a `path` the model's."""

    def __init__(self, config: PeftConfig, targets: Targets, saved_names: Set[str] | None) -> None:
        self._config = config
        self._targets = targets
        self._saved_names = saved_names
        self._modules: dict[str, Factors] = {}
        self._magnitudes: dict[str, torch.Tensor] = {}
        self._saved: defaultdict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        self._base: defaultdict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        self._added: defaultdict[str, dict[str, Factors]] = defaultdict(dict)
        self._tokens: dict[str, TokenRows] = {}
        self._names: dict[str, str] = {}
        """By path."""

    def convert(self, modules: Mapping[str, ModuleTensors]) -> Weights:
        if not modules:
            raise AdapterLoadError("it has no tensors")
        in_towers = {name: own for name, own in modules.items() if self._is_in_tower(name, own)}
        self._add_all({name: own for name, own in modules.items() if name not in in_towers})
        self._tie()
        self._require_complete()
        overrides = self._overrides()
        towers, image_refusal = self._towers(in_towers)
        if image_refusal and not (self._modules or overrides):  # It would change nothing at all.
            raise UnsupportedAdapterError(image_refusal)
        return Weights.of(self._modules, self._magnitudes, overrides, towers, image_refusal)

    def _towers(self, modules: Mapping[str, ModuleTensors]) -> tuple[Weights | None, str | None]:
        """Return the towers' weights, or why they cannot be applied. Text needs none of them."""
        towers = Converter(self._config, self._targets.of_towers(), self._saved_names)
        try:
            towers._add_all({name: own for name, own in modules.items() if not _is_inert(own)})
            overrides = towers._overrides()
        except UnsupportedAdapterError as error:
            return None, str(error)
        if others := [path for path, own in overrides.items() if own.factors or own.tokens]:
            return None, f"{others[0]} takes only saved weights"
        if not (towers._modules or overrides):
            return None, None
        return Weights.of(towers._modules, towers._magnitudes, overrides), None

    def _add_all(self, modules: Mapping[str, ModuleTensors]) -> None:
        separate: defaultdict[str, expert_formats.Separate] = defaultdict(dict)
        for name, tensors in modules.items():
            if (path := self._targets.paths.find(name)) is not None:
                self._add_module(name, path, tensors)
            elif found := self._find_expert(name, tensors):
                separate[found[0]][found[1:]] = name, tensors.factors[0]
            elif self._targets.paths.is_tower_name(name):
                raise UnsupportedAdapterError(
                    f"the model has no {name}: it is another model, or its tower is not loaded"
                )
            else:
                raise UnsupportedAdapterError(f"it is for another model: this one has no {name}")
        for path, parts in separate.items():
            self._require_experts(path)
            module = self._targets.parts[path]
            self._added[path] = expert_formats.join(module, parts, self._config)

    def _is_in_tower(self, name: str, tensors: ModuleTensors) -> bool:
        is_like = self._targets.paths.is_tower_name
        if (path := self._targets.paths.find(name)) is None:  # It may not have been loaded.
            return is_like(name)
        # A wrapper may have weights of its own for images, such as LLaVA's `image_newline`.
        belongs_to_wrapper = tensors.weights and all(
            is_like(f"{path}.{key}") for key in tensors.weights
        )
        return path in self._targets.towers or bool(
            belongs_to_wrapper and path not in self._targets.usable
        )

    def _find_expert(self, name: str, tensors: ModuleTensors) -> tuple[str, int, str] | None:
        """Return the path, number and projection of an expert that once was a module of its own."""
        found = _ONE_EXPERT.fullmatch(name)
        if not (found and (path := self._targets.paths.find(found[1]))):
            return None
        if tensors.extras or tensors.weights or tensors.base:
            raise UnsupportedAdapterError(f"{name} is a routed expert, and takes only plain LoRA")
        self._require_targeted(name)
        return path, int(found[2]), found[3]

    def _add_module(self, name: str, path: str, tensors: ModuleTensors) -> None:
        if (other := self._names.setdefault(path, name)) != name:
            raise AdapterLoadError(f"it has weights for both {other} and {name}, which are one")
        is_saved = self._config.saves(name)
        for key, tensor in tensors.weights.items():
            (self._saved if is_saved else self._base)[path][key] = self._weight(path, key, tensor)
        for key, tensor in tensors.base.items():
            self._base[path][key] = self._weight(path, key, tensor)
        if tensors.factors:
            self._add_factors(name, path, tensors.factors)
        if (magnitude := tensors.extras.get("magnitude")) is not None:
            self._add_magnitude(name, path, magnitude)
        elif self._config.is_dora and tensors.factors:
            raise AdapterLoadError(f"it has use_dora, but no {name}.lora_magnitude_vector")
        if (rows := tensors.extras.get("tokens")) is not None:
            self._add_tokens(name, path, rows)

    def _add_factors(
        self, name: str, path: str, by_depth: Mapping[int, dict[str, torch.Tensor]]
    ) -> None:
        config, part = self._config, self._targets.parts[path]
        parameters = [
            key
            for key, _ in part.named_parameters(recurse=False)
            if config.targets_parameter(f"{name}.{key}")
        ]
        if not parameters:
            self._add_to_module(name, path, by_depth)
            return
        # PEFT wraps a module once for each parameter, and the last one's wrapper is the outermost.
        if sorted(by_depth) != list(range(len(parameters))):
            raise AdapterLoadError(f"its factors for {name} do not match its target_parameters")
        tensors = {key: by_depth[depth] for depth, key in enumerate(reversed(parameters))}
        if set(parameters) <= set(expert_parameters(part)):
            self._require_experts(path)
            self._added[path] = expert_formats.split(part, name, tensors, config)
        elif parameters != ["weight"]:
            unknown = next(key for key in parameters if key not in expert_parameters(part))
            raise UnsupportedAdapterError(f"the parameter {name}.{unknown} takes no adapter")
        elif type(part) is torch.nn.Linear and path in self._targets.usable:
            self._add_to_target(f"{name}.weight", path, tensors["weight"])
        else:
            self._add_to_weight(f"{name}.weight", path, tensors["weight"])

    def _add_to_module(
        self, name: str, path: str, by_depth: Mapping[int, dict[str, torch.Tensor]]
    ) -> None:
        # A router was a linear layer in transformers 4, and now multiplies by its weight itself.
        was_linear = is_router(self._targets.parts[path])
        if path in self._targets.refused and not was_linear:
            raise UnsupportedAdapterError(f"{name} takes no adapter: {self._targets.refused[path]}")
        self._require_targeted(name, path)
        if list(by_depth) != [0]:
            raise AdapterLoadError(f"its factors for {name} do not match its target_parameters")
        (self._add_to_weight if was_linear else self._add_to_target)(name, path, by_depth[0])

    def _add_to_target(self, name: str, path: str, tensors: dict[str, torch.Tensor]) -> None:
        target = self._targets.usable[path]
        if target.is_embedding and "embedding_A" in tensors:
            self._require_vocabulary(path, tensors["embedding_A"].shape[-1])
        elif "B" in tensors:
            self._require_vocabulary(path, len(tensors["B"]))
        sizes = target.inputs, target.outputs
        factors = read_factors(name, tensors, self._config, sizes, target.is_embedding)
        self._modules[path] = compact_factors(name, factors, target.dtype)

    def _add_to_weight(self, name: str, path: str, tensors: dict[str, torch.Tensor]) -> None:
        """Add to the small weight of a module that is no plain linear layer, such as a router."""
        weight: Any = getattr(self._targets.parts[path], "weight", None)
        if weight is None or weight.ndim != 2 or path in self._targets.usable:
            kind = type(self._targets.parts[path]).__name__
            raise UnsupportedAdapterError(f"{name} takes no adapter as a parameter of a {kind}")
        factors = read_factors(name, tensors, self._config, (weight.shape[1], weight.shape[0]))
        self._added[path]["weight"] = compact_factors(name, factors, weight.dtype)

    def _add_magnitude(self, name: str, path: str, magnitude: torch.Tensor) -> None:
        label = f"{name}.lora_magnitude_vector"
        if not self._config.is_dora:
            raise UnsupportedAdapterError(f"it has {label}, but not use_dora")
        if path not in self._modules:
            raise UnsupportedAdapterError(f"{name} takes no DoRA, or its factors are missing")
        if not has_readable_weight((target := self._targets.usable[path]).module):
            raise UnsupportedAdapterError(f"{name} takes no DoRA in its quantized format")
        magnitude = checked(label, magnitude, target.outputs)
        self._magnitudes[path] = compact(label, magnitude, torch.float32)

    def _add_tokens(self, name: str, path: str, rows: torch.Tensor) -> None:
        part, label = self._targets.parts[path], f"{name}.trainable_tokens_delta"
        ids = self._config.token_ids(name, part is self._targets.input_embedding)
        if ids is None and self._is_tied_to_input(path):
            return  # It is a copy of the embedding's.
        if not ids:
            raise AdapterLoadError(f"it has {label}, but no trainable_token_indices for it")
        if (target := self._targets.usable.get(path)) is None or (
            target.is_transposed and not target.is_embedding
        ):
            raise UnsupportedAdapterError(f"{name} takes no trainable_token_indices")
        count, width = target.inputs, target.outputs
        if not target.is_embedding:
            count, width = width, count
        self._require_vocabulary(path, max(count, max(ids) + 1))
        if max(ids) >= count or len(set(ids)) < len(ids):
            raise AdapterLoadError(f"its trainable_token_indices repeat, or lie outside {name}")
        token_ids, order = torch.tensor(ids, device="cpu").sort()
        rows = compact(label, checked(label, rows, len(ids), width)[order], target.dtype)
        self._tokens[path] = TokenRows(token_ids, rows)

    def _weight(self, path: str, key: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return a saved value for one of the model's weights, in its dtype."""
        name, part = f"{self._names[path]}.{key}", self._targets.parts[path]
        own = dict(part.named_parameters(recurse=False)) | dict(part.named_buffers(recurse=False))
        if is_quantized(part):
            raise UnsupportedAdapterError(f"its {name} cannot replace a quantized weight")
        if key not in own:
            raise UnsupportedAdapterError(f"it is for another model: this one has no {name}")
        if tensor.ndim and tensor.shape[1:] == own[key].shape[1:]:
            self._require_vocabulary(path, len(tensor))
        is_float = own[key].is_floating_point()
        return compact(
            name, checked(name, tensor, *own[key].shape, is_float=is_float), own[key].dtype
        )

    def _tie(self) -> None:
        """Give modules that share a weight what PEFT gives to all of them."""
        for path, paths in self._targets.tied.items():
            if (weight := self._base[path].get("weight")) is not None:
                for other in paths:
                    if not self._base[other].setdefault("weight", weight).equal(weight):
                        raise UnsupportedAdapterError(
                            f"its weights for {path} and {other} differ, but the model ties them"
                        )
                    self._base[other]["weight"] = weight
            is_input = self._targets.parts[path] is self._targets.input_embedding
            for other in paths if is_input else ():
                if path in self._tokens:
                    self._tokens.setdefault(other, self._tokens[path])
                if (weight := self._saved[path].get("weight")) is not None:
                    theirs = self._saved[other].get("weight")
                    if self._config.ties_weights if theirs is None else theirs.equal(weight):
                        self._saved[other]["weight"] = weight

    def _overrides(self) -> dict[str, Override]:
        overrides = {}
        for path in sorted({*self._base, *self._saved, *self._added, *self._tokens}):
            base = {
                key: own for key, own in self._base[path].items() if self._keeps(path, key, own)
            }
            override = Override(base | self._saved[path], self._added[path], self._tokens.get(path))
            if not any(override):
                continue
            name, is_experts = self._names.get(path, path), path in self._targets.experts
            if (reason := self._targets.fixed.get(path)) and (override.saved or not is_experts):
                raise UnsupportedAdapterError(f"{name} cannot take an adapter's weights: {reason}")
            if is_experts and override.saved and override.factors:
                raise UnsupportedAdapterError(f"it has both saved weights and factors for {name}")
            if override.tokens and path in self._magnitudes:
                raise UnsupportedAdapterError(f"it has both trainable tokens and DoRA for {name}")
            overrides[path] = override
        return overrides

    def _keeps(self, path: str, key: str, tensor: torch.Tensor) -> bool:
        """Return whether to keep a base weight. PEFT saves the embeddings, changed or not."""
        if self._saved_names is not None:
            return f"{path}.{key}" in self._saved_names
        if read := self._targets.read_weight:
            return not tensor.equal(read(f"{path}.{key}"))
        return not holds(getattr(self._targets.parts[path], key), tensor)

    def _require_complete(self) -> None:
        """Refuse an adapter that lacks weights which its config promises for this model."""
        config, split = self._config, self._targets.paths.split
        prefixes = {split(path)[0]: split(name)[0] for path, name in self._names.items()}
        for path, part in self._targets.parts.items():
            if path in self._targets.towers:
                continue
            prefix, rest = split(path)
            name = self._names.get(path) or prefixes.get(prefix, prefix) + rest
            has_factors = path in self._modules or bool(self._added[path])
            if path in self._targets.usable and config.requires(name) and not has_factors:
                raise UnsupportedAdapterError(
                    f"it is for another model: it has no weights for {name}"
                )
            if config.token_ids(name, part is self._targets.input_embedding):
                _require(path in self._tokens, "trainable_token_indices", name)
            for key, _ in part.named_parameters(recurse=False):
                if config.targets_parameter(f"{name}.{key}"):
                    _require(has_factors, "target_parameters", f"{name}.{key}")
                if config.saves(name):
                    _require(key in self._saved[path], "modules_to_save", f"{name}.{key}")

    def _require_targeted(self, name: str, path: str | None = None) -> None:
        is_tied = path is not None and self._config.ties_weights and self._is_tied_to_input(path)
        if not (is_tied or self._config.allows(name)):
            raise AdapterLoadError(f"it has weights for {name}, which its config does not target")

    def _require_experts(self, path: str) -> None:
        if path not in self._targets.experts:
            kind = type(self._targets.parts[path]).__name__
            raise UnsupportedAdapterError(
                f"{path} takes no adapter: its {kind} is quantized, patched or of an unknown design"
            )

    def _require_vocabulary(self, path: str, size: int) -> None:
        """Refuse another number of tokens than the model's, if the module has a row for each."""
        part: Any = self._targets.parts[path]
        if self._targets.parts[path] in (self._targets.input_embedding, self._targets.head):
            own = getattr(part, "num_embeddings", None) or part.out_features
            if size != own:
                raise UnsupportedAdapterError(
                    f"it was trained with a vocabulary of {size:,} tokens, and the model has "
                    f"{own:,}: serve the model after resize_token_embeddings, with that tokenizer"
                )

    def _is_tied_to_input(self, path: str) -> bool:
        parts = (self._targets.parts[other] for other in self._targets.tied.get(path, ()))
        return any(part is self._targets.input_embedding for part in parts)


def _require(has_weights: bool, field: str, name: str) -> None:
    if not has_weights:
        raise UnsupportedAdapterError(f"it has no weights for {name}, which is in its {field}")


def _is_inert(tensors: ModuleTensors) -> bool:
    """Return whether a module has only factors that are zero, as when training never ran it."""
    if tensors.extras or tensors.weights or tensors.base:
        return False
    return all(any(not each.any() for each in pair.values()) for pair in tensors.factors.values())
