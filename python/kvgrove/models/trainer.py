"""What an engine takes from a trainer's module: a model to copy, or the weights for an update."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from kvgrove.errors import InvalidArgumentError, UnsupportedAdapterError, UnsupportedModelError
from kvgrove.models import peft_layers, wrappers
from kvgrove.models.hooks import forward_hooks
from kvgrove.models.identity import is_plain
from kvgrove.models.packed_weight import PackedWeight
from kvgrove.models.quantized_layers import has_library_forward, has_quantized_layers
from kvgrove.models.weights import is_streamed
from kvgrove.models.wrappers import Unwrapper

_FORWARD_SETTING = re.compile(
    r"rope|rotary|(^|_)act(ivation)?(_|$)|_eps|sliding_window|layer_types|softcap|multiplier"
    r"|scal(e|ar|ing)|experts_per_tok|topk|(attention|key_value)_heads|attention_chunk_size"
)
"""Entries of a config that change answers but no weight's shape. Trainers change many others."""


class Unwrapped(NamedTuple):
    module: Any
    """A view of the model, which still has the trainer's tensors."""

    original: torch.nn.Module
    """The trainer's own object for it."""

    views: dict[int, torch.nn.Module]
    """The view's parts, by the ids of the trainer's, to which hooks and patches may refer."""


def unwrap_model(source: torch.nn.Module, share_weights: bool) -> Unwrapped:
    """Return the model that gives the answers of `source`, without what only training needs.

    A `PeftModel` is merged, unless that would lose something: shared memory, a quantized format or
    a hook. A transformers model that has PEFT's layers in it keeps them.
    """
    original, is_peft = source, False
    while (inner := wrappers.inner_module(original)) is not None:
        is_peft |= wrappers.is_a(original, "peft.BaseTuner")
        is_peft |= wrappers.is_a(original, "peft.PeftModel")
        original = inner
    for path, part in source.named_modules():
        if wrappers.inner_module(part) is not None and _has_hooks(part):
            raise UnsupportedModelError(
                f"{path or 'the model'} is a {type(part).__name__} with a forward hook, and the "
                "engine runs only what that wraps: put the hook on the module inside"
            )
    if share_weights and any(map(wrappers.is_sharded, source.parameters())):
        raise InvalidArgumentError("sharded weights cannot be shared: leave out share_weights")
    finish = None
    if is_peft:
        peft_layers.refuse_unmergeable(source)
        layers = peft_layers.peft_layers(source).values()
        if not any(_must_stay(layer, share_weights) for layer in layers):
            device = _device_of(source)
            finish = partial(peft_layers.without_peft, work_device=device, device=device)
    unwrapper = Unwrapper(_device_of(source), finish)
    module = unwrapper.unwrap(source)
    if finish:  # The adapters' configs no longer describe it.
        module = unwrapper.views[id(original)] = wrappers.with_attributes(module, vars(module))
        for name in ("peft_config", "_hf_peft_config_loaded"):
            vars(module).pop(name, None)
    return Unwrapped(module, original, unwrapper.views)


def module_weights(
    source: torch.nn.Module, target: torch.nn.Module | None
) -> list[tuple[str, torch.Tensor]]:
    """Return the weights with which `target` answers as `source` does.

    Those that have to be gathered or merged are on the host, since the pool has taken most of a
    GPU's memory. The others are the trainer's own.
    """
    ours = {} if target is None else peft_layers.peft_layers(target)
    merge = partial(peft_layers.without_peft, work_device=_device_of(source), device="cpu")
    if not ours or any(wrappers.is_a(part, "peft.PeftModel") for part in source.modules()):
        peft_layers.refuse_unmergeable(source)
    view = Unwrapper("cpu", None if ours else merge).unwrap(source)
    theirs, state = peft_layers.peft_layers(view), peft_layers.adapter_state
    for path, layer in ours.items():
        if path not in theirs or state(theirs[path]) != state(layer):
            raise InvalidArgumentError(
                f"the engine runs PEFT's own layers, and in {path} the module has other adapters "
                "active, merged or scaled: undo that first, or make a new engine"
            )
    return list(wrappers.saved_tensors(view).items())


def read_weights(source: object, target: torch.nn.Module) -> Iterable[tuple[str, torch.Tensor]]:
    """Return the weights of any source for a transformers model, with all collectives done.

    The exception is an iterable that runs the user's code, which is read only during the update.
    """
    if isinstance(source, torch.nn.Module):
        pairs_of_module = _require_all(module_weights(source, target), target)
        _require_same_settings(source, target)
        return pairs_of_module
    pairs: Any = source.items() if isinstance(source, Mapping) else source
    if getattr(pairs, "gi_code", None) is torch.nn.Module.named_parameters.__code__:
        call = inspect.getgeneratorlocals(pairs)
        is_new = inspect.getgeneratorstate(pairs) == inspect.GEN_CREATED
        is_whole = is_new and call["recurse"] and not call["prefix"]
        if is_whole:
            _require_same_settings(call["self"], target)
        if is_whole and _hides_weights(call["self"]) and not peft_layers.peft_layers(target):
            return module_weights(call["self"], target)
    return pairs if is_streamed(pairs) else [_gathered(pair) for pair in pairs]


def require_same_base(
    source: torch.nn.Module, target: torch.nn.Module, read: Callable[[str], torch.Tensor] | None
) -> None:
    """Refuse a live adapter whose layers have other base weights, judging by their first rows.

    Sharded weights, quantized layers and those that hold a merged adapter cannot be compared.
    `read` fetches a weight of a `target` that has only shapes. That is slow, so only one layer is
    compared then.
    """
    ours = dict(target.named_parameters(remove_duplicate=False))
    for path, layer in peft_layers.peft_layers(source).items():
        if not wrappers.is_a(layer, "peft.LoraLayer") or layer.merged:
            continue
        parameter = vars(layer).get("parameter_name", "weight")
        # PEFT wraps a module once for each of its `target_parameters`.
        name = wrappers.plain_name(f"{path.replace('.base_layer', '')}.{parameter}")
        theirs: Any = getattr(layer.get_base_layer(), parameter, None)
        own: Any = ours.get(name)
        if not (is_plain(theirs) and (is_plain(own) or isinstance(own, PackedWeight))):
            continue
        if own.shape != theirs.shape or has_quantized_layers(layer):
            continue
        own = read(name) if read else own
        if own.is_floating_point() and theirs.is_floating_point() and not _begin_alike(own, theirs):
            raise UnsupportedAdapterError(
                f"the engine's {name} is not the adapter's base weight. If the engine took the "
                "model with its adapter enabled, that would count twice: make or update the engine "
                "inside disable_adapter(). For another base, load the adapter's saved folder"
            )
        if read:
            return


def _begin_alike(own: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Compare a weight's first row, or each expert's, apart from the engine's own rounding."""
    dtypes = {own.dtype, theirs.dtype}
    coarser = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    is_rounded_twice = dtypes == {torch.float16, torch.bfloat16}
    relative, absolute = torch.finfo(coarser).eps if is_rounded_twice else 1e-5, 1e-7
    if isinstance(own, PackedWeight):
        rows = own.first_outputs()
        if own.is_rounded and (is_rounded_twice or coarser != own.dtype):
            absolute = float(rows.abs().max()) / 50  # Their cast can tip a value by a step or two.
        given = own.round_like(_first_rows(theirs.mT if own.is_transposed else theirs))
    else:
        rows, given = _first_rows(own), _first_rows(theirs)
    return torch.allclose(rows.to(coarser), given.to(coarser), rtol=relative, atol=absolute)


def _first_rows(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach()[..., 0, :].reshape(-1, weight.shape[-1]).cpu()


def _require_same_settings(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """Refuse another model whose weights have the same shapes, such as one with other rotations."""
    theirs, ours = _text_settings(source), _text_settings(target)
    for name, value in ours.items():
        if _FORWARD_SETTING.search(name) and theirs.get(name, value) != value:
            raise InvalidArgumentError(
                f"the module's config has {name}={theirs[name]!r}, but the engine's has {value!r}: "
                "make a new engine, or pass the module's state_dict() to take only its weights"
            )


def _text_settings(module: torch.nn.Module) -> dict[str, Any]:
    configs = (vars(part).get("config") for part in module.modules())
    config: Any = next((each for each in configs if hasattr(each, "get_text_config")), None)
    return {} if config is None else config.get_text_config().to_dict()


def _require_all(
    pairs: list[tuple[str, torch.Tensor]], target: torch.nn.Module
) -> list[tuple[str, torch.Tensor]]:
    """Refuse a module that is only a part of the model, such as one with fewer layers or no head.

    One with other names may be the text model of an image-text model, which has no towers.
    """
    ours, prefix = target.state_dict(keep_vars=True), getattr(target, "base_model_prefix", "")
    matches = [ours.get(name, ours.get(f"{prefix}.{name}")) for name, _ in pairs]
    if all(match is not None for match in matches):
        found = set(map(id, matches))
        missing = [name for name, weight in target.named_parameters() if id(weight) not in found]
        if missing:
            raise InvalidArgumentError(
                f"the module lacks {len(missing)} of the model's weights, such as {missing[0]}: "
                "to update only some, pass its state_dict()"
            )
    return pairs


def _gathered(pair: Any) -> Any:
    match pair:
        case (name, tensor) if wrappers.is_sharded(tensor):
            return name, wrappers.gather(tensor).cpu()
    return pair


def _hides_weights(module: torch.nn.Module) -> bool:
    """Say whether a module's parameters alone do not tell its weights: they lack LoRA's scale."""
    kinds = ("torch.FSDPModule", "torch.FullyShardedDataParallel", "peft.PeftModel")
    return any(
        peft_layers.is_peft_layer(part) or any(wrappers.is_a(part, kind) for kind in kinds)
        for part in module.modules()
    )


def _must_stay(layer: torch.nn.Module, share_weights: bool) -> bool:
    if _has_hooks(layer) or "forward" in vars(layer):
        return True
    return peft_layers.needs_merge(layer) and (
        share_weights
        or has_quantized_layers(layer)
        or any(
            _has_hooks(part) or ("forward" in vars(part) and not has_library_forward(part))
            for part in layer.modules()
        )
    )


def _has_hooks(part: torch.nn.Module) -> bool:
    return not all(map(wrappers.is_training_hook, forward_hooks(part)))


def _device_of(module: torch.nn.Module) -> torch.device:
    return next((weight.device for weight in module.parameters()), torch.device("cpu"))
