"""Finds the model inside what a trainer has put around it, without changing the trainer's module.

The result is a view. Submodules that training has not touched are the trainer's own. The others,
and their parents, are shallow copies without the wrappers, hooks and patches of training. None of
the libraries is imported: their classes are recognised by name.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch

from kvgrove.errors import InvalidArgumentError

_INNER_MODULES = {
    "torch.DistributedDataParallel": "module",
    "torch.DataParallel": "module",
    "torch.OptimizedModule": "_orig_mod",
    "torch.ActivationWrapper": "_checkpoint_wrapped_module",
    "peft.PeftModel": "base_model",
    "peft.PeftMixedModel": "base_model",
    "peft.BaseTuner": "model",
}

_INNER_NAMES = re.compile(r"\b(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.")
_OUTER_NAMES = re.compile(r"^(module\.)*(base_model\.model\.)?")

_TRAINING_ATTRIBUTE = re.compile(
    r"__composable_api_state_key.*|_is_fsdp_managed_module|_fsdp_use_orig_params"
    r"|_original_forward|_orig_mod|_compiled_call_impl|_require_grads_hooks?"
)
"""What FSDP, accelerate, `torch.compile` and transformers leave on a module."""

_HOOK_TABLES = (
    *("_forward_pre_hooks", "_forward_hooks"),
    *("_state_dict_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks"),
)


@contextmanager
def without_autocast() -> Iterator[None]:
    """Turn off the caller's autocast, which would make a model's checks unlike its steps."""
    with ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def is_a(value: object, name: str) -> bool:
    """Say whether a value's class, or a base of it, has a name such as "peft.PeftModel"."""
    package, _, name = name.partition(".")
    return any(
        cls.__name__ == name and cls.__module__.partition(".")[0] == package
        for cls in type(value).__mro__
    )


def plain_name(name: str) -> str:
    """Return the name that a weight has without the wrappers around its model and its layers."""
    return _OUTER_NAMES.sub("", _INNER_NAMES.sub("", name))


def is_sharded(tensor: object) -> bool:
    return type(tensor) not in (torch.Tensor, torch.nn.Parameter) and is_a(tensor, "torch.DTensor")


def gather(tensor: Any) -> torch.Tensor:
    """Return all of a sharded tensor. Every rank must call this, in the same order."""
    # FSDP may have offloaded the shard, and the mesh communicates only on its own device.
    whole: torch.Tensor = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return whole


def reshard(module: torch.nn.Module) -> None:
    """Drop what FSDP's last forward pass left gathered, as `state_dict` does.

    Those weights may be in a lower precision, and on some ranks only.
    """
    for part in module.modules():
        if is_a(part, "torch.FSDPModule"):
            type(part).reshard(part)  # type: ignore[attr-defined]


def saved_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensors of `state_dict` without calling it, which unpacks bitsandbytes' own."""
    return {
        f"{path}.{name}".removeprefix("."): tensor.detach()
        for path, part in module.named_modules(remove_duplicate=False)
        for name, tensor in (*vars(part)["_parameters"].items(), *vars(part)["_buffers"].items())
        if tensor is not None and name not in vars(part)["_non_persistent_buffers_set"]
    }


def with_attributes(part: torch.nn.Module, attributes: dict[str, Any]) -> Any:
    """Return a module like `part` with these attributes, whose methods are bound to it."""
    # `fully_shard` gives a module a subclass, which cannot be copied.
    result: Any = object.__new__(next(c for c in type(part).__mro__ if not hasattr(c, "reshard")))
    for name, value in attributes.items():
        is_bound = isinstance(value, MethodType) and value.__self__ is part
        vars(result)[name] = MethodType(value.__func__, result) if is_bound else value
    return result


class Unwrapper:
    """Makes views of modules. `finish` gets each part's view, innermost first, and may replace it.

    Sharded weights are gathered to `device`, one at a time and in the order of the modules, which
    is the same on every rank. Without `gathers` they stay sharded.
    """

    def __init__(
        self,
        device: torch.device | str | None = None,
        finish: Callable[[Any], torch.nn.Module] | None = None,
        gathers: bool = True,
    ) -> None:
        self._device = device
        self._finish = finish
        self._gathers = gathers
        self._gathered: dict[int, torch.Tensor] = {}
        self.views: dict[int, torch.nn.Module] = {}
        """By the id of the module that each stands for."""

    def unwrap(self, module: torch.nn.Module) -> Any:
        for part in module.modules():
            if is_a(part, "torch.FullyShardedDataParallel"):
                raise InvalidArgumentError(
                    "FullyShardedDataParallel has flattened the weights: shard the model with "
                    "fully_shard, or give update_weights its full state_dict()"
                )
        reshard(module)
        return self._view(module)

    def _view(self, part: torch.nn.Module) -> torch.nn.Module:
        if id(part) not in self.views:
            if (inner := inner_module(part)) is not None:
                view = self._view(inner)
            else:
                view = self._without_training(part)
                view = self._finish(view) if self._finish else view
            self.views[id(part)] = view
        return self.views[id(part)]

    def _without_training(self, part: torch.nn.Module) -> torch.nn.Module:
        old = vars(part)
        new = {key: item for key, item in old.items() if not _TRAINING_ATTRIBUTE.fullmatch(key)}
        for table in ("_parameters", "_buffers"):
            if self._gathers and any(map(is_sharded, old[table].values())):
                new[table] = {name: self._whole(tensor) for name, tensor in old[table].items()}
        new["_modules"] = {
            name: None if child is None else self._view(child)
            for name, child in old["_modules"].items()
        }
        for table in _HOOK_TABLES:
            hooks = [(key, hook) for key, hook in old[table].items() if not is_training_hook(hook)]
            new[table] = type(old[table])(hooks)
        if "forward" in old and (forward := _own_forward(old["forward"])) is not old["forward"]:
            new["forward"] = forward
            if getattr(forward, "__func__", None) is type(part).forward:
                del new["forward"]
        for table in ("_modules", *_HOOK_TABLES):
            if _is_same(new[table], old[table]):
                new[table] = old[table]
        view: torch.nn.Module = part if _is_same(new, old) else with_attributes(part, new)
        return view

    def _whole(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        if not is_sharded(tensor):
            return tensor
        if id(tensor) not in self._gathered:  # Tied weights stay tied.
            whole = gather(tensor).to(self._device)
            if isinstance(tensor, torch.nn.Parameter):
                whole = torch.nn.Parameter(whole, requires_grad=False)
            self._gathered[id(tensor)] = whole
        return self._gathered[id(tensor)]


def inner_module(part: torch.nn.Module) -> torch.nn.Module | None:
    """Return the module that `part` only wraps, if it is a wrapper."""
    children = vars(part)["_modules"]
    for kind, name in _INNER_MODULES.items():
        if name in children and is_a(part, kind):
            inner: torch.nn.Module = children[name]
            return inner
    return None


def is_training_hook(hook: object) -> bool:
    """Say whether a hook only moves shards or asks for gradients, and so changes no value."""
    home, name = getattr(hook, "__module__", None) or "", getattr(hook, "__name__", "")
    if home.startswith(("transformers.", "peft.", "trl.")):
        return name.startswith("make_inputs_require_grad")
    return home.startswith(
        ("torch.distributed.fsdp.", "torch.distributed._composable.", "torch.nn.parallel.")
    )


def _own_forward(forward: Any) -> Any:
    """Take off accelerate's autocast, `torch.compile`, and the loss that TRL adds on request."""
    function = getattr(forward, "__func__", forward)
    match _home(function):
        case "accelerate.utils.operations":
            inner = function.__wrapped__.model_forward
            if _home(inner) == "torch.amp.autocast_mode":
                inner = inner.__wrapped__
        case "torch._dynamo.eval_frame" if hasattr(function, "_torchdynamo_orig_callable"):
            inner = function._torchdynamo_orig_callable  # noqa: SLF001
        case "trl.trainer.utils" if "original_forward" in function.__code__.co_freevars:
            return _own_forward(inspect.getclosurevars(function).nonlocals["original_forward"])
        case _:
            return forward
    return _own_forward(inner if function is forward else MethodType(inner, forward.__self__))


def _home(function: object) -> str | None:
    """Return the module that defines a function. `functools.wraps` overwrites its `__module__`."""
    return function.__globals__.get("__name__") if inspect.isfunction(function) else None


def _is_same(new: dict[Any, Any], old: dict[Any, Any]) -> bool:
    return new.keys() == old.keys() and all(new[key] is old[key] for key in old)
