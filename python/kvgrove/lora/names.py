"""What each tensor of an adapter's file is for, under the names that PEFT has had for it."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

import torch

from kvgrove.errors import AdapterLoadError, UnsupportedAdapterError

_TRAINING_WRAPPERS = re.compile(
    r"^(module\.)?(_orig_mod\.)?base_model\.model\.|\b(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\."
)
_ADAPTER_NAME = r"(?:\.(?!weight$)[^.]+)?"
"""`save_pretrained` takes it out, but a `state_dict` that a trainer saves has it."""

_FACTOR = re.compile(
    rf"(.+?)((?:\.base_layer)*)\.lora_(?:([AB]){_ADAPTER_NAME}\.weight|(embedding_[AB]){_ADAPTER_NAME})"
)
_MAGNITUDE = re.compile(rf"(.+)\.lora_magnitude_vector{_ADAPTER_NAME}(?:\.weight)?")
_TOKENS = re.compile(
    rf"(.+?)(?:\.base_layer)?\.token_adapter\.trainable_tokens_(delta|original){_ADAPTER_NAME}"
)
_SAVED_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")
_BASE_COPY = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


@dataclass(slots=True)
class ModuleTensors:
    """The tensors that a file has for one module."""

    factors: defaultdict[int, dict[str, torch.Tensor]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    """By how many of PEFT's wrappers lie around theirs, and then by the name after `lora_`."""

    extras: dict[str, torch.Tensor] = field(default_factory=dict)
    """DoRA's `magnitude`, and the rows of trainable `tokens`."""

    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    """Under the module's own names. They are the adapter's if the config saves the module."""

    base: dict[str, torch.Tensor] = field(default_factory=dict)
    """Those of the model that the adapter was trained on."""


def by_module(tensors: dict[str, torch.Tensor]) -> dict[str, ModuleTensors]:
    """Return a file's tensors by the paths that it gives their modules."""
    modules: defaultdict[str, ModuleTensors] = defaultdict(ModuleTensors)
    for full_name, tensor in sorted(tensors.items()):
        name = _TRAINING_WRAPPERS.sub("", full_name)
        if found := _FACTOR.fullmatch(name):
            place, key = modules[found[1]].factors[found[2].count(".")], found[3] or found[4]
        elif found := _MAGNITUDE.fullmatch(name):
            place, key = modules[found[1]].extras, "magnitude"
        elif found := _TOKENS.fullmatch(name):
            if found[2] == "original":  # PEFT needs these only to unmerge.
                continue
            place, key = modules[found[1]].extras, "tokens"
        elif ".lora_" in name or "." not in name:
            raise UnsupportedAdapterError(f"its tensor {full_name} is no part of LoRA or DoRA")
        else:
            path, _, key = _BASE_COPY.sub("", _SAVED_COPY.sub("", name)).rpartition(".")
            place = modules[path].base if _BASE_COPY.search(name) else modules[path].weights
        if (other := place.setdefault(key, tensor)) is not tensor and not other.equal(tensor):
            raise AdapterLoadError(f"it has {full_name} twice, with different values")
    return dict(modules)
