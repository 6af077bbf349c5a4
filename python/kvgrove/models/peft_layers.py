"""Replaces PEFT's layers, in a view of a model, with plain ones that give the same answers.

PEFT's own `merge` does the arithmetic, on a copy of one layer at a time. Merging into the trainer's
weights and unmerging again would round them.
"""

from typing import Any

import torch

from kvgrove.errors import KVGroveError, UnsupportedAdapterError
from kvgrove.models.quantized_layers import has_quantized_layers
from kvgrove.models.wrappers import is_a, with_attributes

_METHODS = {
    *("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "VERA", "TRAINABLE_TOKENS"),
}
"""Those whose merged weights are tested to give the answers of their forward pass."""


def is_peft_layer(part: torch.nn.Module) -> bool:
    return is_a(part, "peft.BaseTunerLayer") or is_a(part, "peft.AuxiliaryTrainingWrapper")


def peft_layers(module: torch.nn.Module) -> dict[str, Any]:
    return {path: part for path, part in module.named_modules() if is_peft_layer(part)}


def peft_configs(module: torch.nn.Module) -> dict[str, Any]:
    """Return the adapters' configs by name. Some kinds of `PeftModel` keep them to themselves."""
    configs: dict[str, Any] = {}
    for part in module.modules():
        for name in ("peft_config", "_peft_config"):
            configs |= vars(part).get(name) or {}
    return configs


def refuse_unmergeable(module: torch.nn.Module) -> None:
    """Refuse adapters that do more than change weights, such as virtual tokens or a router."""
    for name, config in peft_configs(module).items():
        method = getattr(config.peft_type, "value", config.peft_type)
        if method not in _METHODS:
            raise UnsupportedAdapterError(
                f"the adapter {name!r} is of PEFT's type {method}, and only "
                f"{', '.join(sorted(_METHODS))} can be merged into weights"
            )
    for path, layer in peft_layers(module).items():
        for name, variant in vars(layer).get("lora_variant", {}).items():
            if not (kind := type(variant).__name__).startswith("Dora"):
                raise UnsupportedAdapterError(
                    f"the adapter {name!r} has a {kind} in {path}, and of LoRA's variants only "
                    "DoRA can be merged into weights"
                )


def needs_merge(layer: Any) -> bool:
    """Say whether a forward pass would use other weights than the base layer has now."""
    if not is_a(layer, "peft.BaseTunerLayer"):
        return False
    if layer.disable_adapters:
        return bool(layer.merged)
    names = layer._all_available_adapter_names()  # noqa: SLF001
    return not layer.merged and any(name in names for name in layer.active_adapters)


def adapter_state(layer: Any) -> object:
    """Return what decides a layer's answers, beside its weights."""
    own, active = vars(layer), list(layer.active_adapters)
    scales = own.get("scaling")
    if isinstance(scales, dict):
        scales = [scales.get(name) for name in active]
    return active, layer.disable_adapters, own.get("merged_adapters"), scales


def without_peft(part: Any, work_device: torch.device, device: torch.device | str) -> Any:
    """Return a plain module for a layer of PEFT's, and any other module as it is.

    The layer's own parts must be plain already. Merged weights are computed on `work_device`, and
    kept on `device`.
    """
    if is_a(part, "peft.TrainableTokensWrapper"):
        return part.token_adapter
    if is_a(part, "peft.ModulesToSaveWrapper"):
        active = [] if part.disable_adapters else part.active_adapters
        is_saved = active and all(name in part.modules_to_save for name in active)
        return part.modules_to_save[active[0]] if is_saved else part.original_module
    if not is_a(part, "peft.BaseTunerLayer"):
        return part
    if not needs_merge(part):
        return part.base_layer
    if has_quantized_layers(part):
        raise UnsupportedAdapterError(
            "an adapter cannot be merged into quantized weights: pass it to load_adapter"
        )
    layer = _with_own_weights(part, work_device)
    try:
        with torch.no_grad(), torch.autocast(work_device.type, enabled=False):
            (layer.unmerge if layer.disable_adapters else layer.merge)()
    except (KVGroveError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Each method refuses in its own way.
        raise UnsupportedAdapterError(f"PEFT cannot merge the adapter: {error}") from error
    return layer.base_layer.to(device)


def _with_own_weights(part: torch.nn.Module, device: torch.device) -> Any:
    """Copy all that a merge writes to: the weights, and lists such as `merged_adapters`."""
    attributes = {
        name: value.copy() if isinstance(value, dict | list | set) else value
        for name, value in vars(part).items()
    }
    result = with_attributes(part, attributes)
    for name, weight in part.named_parameters(recurse=False, remove_duplicate=False):
        own = weight.detach().to(device, copy=True)
        vars(result)["_parameters"][name] = torch.nn.Parameter(own, requires_grad=False)
    children = vars(result)["_modules"]
    for name, child in children.items():
        children[name] = None if child is None else _with_own_weights(child, device)
    return result
