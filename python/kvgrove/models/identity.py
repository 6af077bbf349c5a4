"""A digest of all that decides a transformers model's K and V.

An unmodified checkpoint is identified by its config and its weights. Stores find their records by
that id, so the way it is computed must never change. Whatever sets a model apart from the one that
its config builds (a buffer, an attribute, another module, a PEFT adapter's state) extends the id.
The user's own code can reach what no digest sees, so the user has to name a model that runs any.
Its instructions and the state that it reads extend the id together with that name.
"""

import copy
import enum
import hashlib
import inspect
import json
import logging
import queue
import re
import secrets
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, partial
from numbers import Number
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from kvgrove.models import quantized_layers
from kvgrove.models.hooks import HOOK_TABLES, HookState, forward_hooks, is_library

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_PROVENANCE = ("_name_or_path", "transformers_version", "architectures", "dtype")
"""The entries of a config that say where it came from, and bear on no result."""

_ACTIVATION_HOMES = ("transformers.activations", "torch.nn.modules.activation")

_PASSIVE_HOOKS = ("output_capturing_hook", "make_inputs_require_grads", "_kv_cache_attention_hook")
"""transformers leaves two on a model that has been inspected or trained. The last is how
compressed-tensors calls the module that rounds K and V."""

_BOOKKEEPING = {
    *vars(torch.nn.Module()),
    *("_is_hf_initialized", "gradient_checkpointing", "_gradient_checkpointing_func"),
    *("name_or_path", "generation_config", "all_tied_weights_keys", "loss_type"),
}
"""Attributes that bear on no forward pass, or that are compared in another way."""

_OPAQUE = "<opaque object>"
_MAX_DEPTH = 6


class ModelDigest:
    """Computes a model's id when it is first needed. `name` stands for the user's own code.

    `suffix` names an option of the engine that changes the K and V which the weights give. `read`
    returns a weight by its name, for a module that has only their shapes.
    """

    def __init__(
        self,
        module: "PreTrainedModel",
        name: str | None,
        suffix: str = "",
        read: Callable[[str], torch.Tensor] | None = None,
    ) -> None:
        self.read = read
        self._module = module
        self._name = name
        self.suffix = suffix
        self._checkpoint_id: str | None = None
        self._lock = threading.Lock()

    @property
    def module(self) -> "PreTrainedModel":
        """A copy that has the engine's weights, and that nothing has redirected."""
        return self._module

    def __call__(self) -> str:
        with self._lock:
            self._checkpoint_id = self._checkpoint_id or checkpoint_id(self._module, self.read)
            return self._checkpoint_id + self._extension + self.suffix

    def reset(self, checkpoint: str | None = None) -> None:
        """Note that the weights have changed, and which `checkpoint` they are if that is known."""
        with self._lock:
            self._checkpoint_id = checkpoint

    def missing_name(self) -> str | None:
        """Return the reason why this model needs a name that it lacks, if there is one."""
        return None if self._name else self._undigested

    @cached_property
    def has_user_code(self) -> bool:
        """Whether a forward pass runs a hook, a patch or a class that is not a library's."""
        return any(user_code(self._module))

    @cached_property
    def _modifications(self) -> dict[str, object]:
        return _modifications(self._module)

    @cached_property
    def _undigested(self) -> str | None:
        opaque = (
            f"{path} holds an object that is not plain data"
            for path, description in self._modifications.items()
            if _OPAQUE in json.dumps(description)
        )
        return next((place for place, _ in user_code(self._module)), None) or next(opaque, None)

    @cached_property
    def _extension(self) -> str:
        name: object = None
        if self._undigested:
            name = [self._name, _describe_code(self._module)] if self._name else secrets.token_hex()
        return f"+{json_digest([self._modifications, name])}" if self._modifications or name else ""


def checkpoint_id(
    module: "PreTrainedModel", read: Callable[[str], torch.Tensor] | None = None
) -> str:
    """Return the model's type, and a digest of its config and of every byte of its weights.

    No name, path or date takes part, so copies agree across folders and machines.
    """
    weights: dict[str, torch.Tensor] = dict(module.named_parameters())  # Tied ones are read once.
    saved = module.state_dict().keys()
    weights |= {name: buffer for name, buffer in module.named_buffers() if name in saved}
    weights = quantized_layers.in_plain_tensors(weights, module)
    digests = (
        {key: tensor_digest(read(key)) for key in weights} if read else tensor_digests(weights)
    )
    digest = json_digest([_describe_config(module.config), digests])
    return f"{module.config.model_type}-{digest}"


def tensor_digests(tensors: dict[str, torch.Tensor]) -> dict[str, str]:
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        return dict(zip(tensors, threads.map(tensor_digest, tensors.values()), strict=True))


def tensor_digest(tensor: torch.Tensor) -> str:
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(data.data).hexdigest()}"


def json_digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]


def is_plain(tensor: object) -> bool:
    """Return whether `tensor` is dense and holds its values, unlike a sharded or quantized one."""
    return (
        isinstance(tensor, torch.Tensor)
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_quantized)
    )


def user_code(module: torch.nn.Module) -> Iterator[tuple[str, object]]:
    """Yield a phrase and the code for each place where a forward pass runs no library's own."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    registry = vars(torch.nn.modules.module)
    for table in HOOK_TABLES:
        for hook in registry[f"_global{table}"].values():
            yield "torch has a global forward hook", hook
    for path, part in module.named_modules():
        if "forward" in vars(part) and not quantized_layers.has_library_forward(part):
            yield f"{path or 'the model'} has a patched forward", part.forward
        for hook in forward_hooks(part):
            if not _is_passive(hook):
                yield f"{path or 'the model'} has a forward hook", hook
        # The reference model would be built with such a patch too, and so show no difference.
        kinds = getattr(part, "rope_type", None)
        for kind in kinds.values() if isinstance(kinds, dict) else [kinds]:
            function = ROPE_INIT_FUNCTIONS.get(kind) if isinstance(kind, str) else None
            if function and not (is_library(function) and str(kind) in _name_of(function)):
                yield f"ROPE_INIT_FUNCTIONS[{kind!r}] is patched", function

    classes: dict[Any, None] = dict.fromkeys(type(part) for part in module.modules())
    for cls in classes:
        if not is_library(cls):
            yield f"{cls.__name__} is a class from {cls.__module__}", cls
        methods = {"forward": cls.forward}
        if cls.__module__.startswith("transformers.models."):
            # A copy with patches has a subclass, so the class that was patched is a base.
            for owner in reversed([base for base in cls.__mro__ if base.__name__ == cls.__name__]):
                methods |= {name: value for name, value in vars(owner).items() if callable(value)}
        for name, method in methods.items():
            if not is_library(method):
                yield f"{cls.__name__}.{name} is patched", method
        if cls.__module__ in _ACTIVATION_HOMES:
            yield from _activation_patches(cls)

    for home in dict.fromkeys(cls.__module__ for cls in classes):
        for name in _function_names(home) if home.startswith("transformers.models.") else ():
            function = getattr(sys.modules[home], name)
            if not is_library(function) or getattr(function, "__name__", name) != name:
                yield f"{home}.{name} is patched", function


def _is_passive(hook: object) -> bool:
    return is_library(hook) and _name_of(hook) in _PASSIVE_HOOKS


def _name_of(code: object) -> str:
    return getattr(code, "__name__", "")


def _activation_patches(cls: Any) -> Iterator[tuple[str, object]]:
    """Find an activation that has been given another's `forward`, or another function of torch."""
    owners = {f"{base.__qualname__}.forward" for base in cls.__mro__}
    if getattr(cls.forward, "__qualname__", None) not in owners:
        yield f"{cls.__name__}.forward is patched", cls.forward
    for name in getattr(getattr(cls.forward, "__code__", None), "co_names", ()):
        function = getattr(torch.nn.functional, name, None)
        if callable(function) and not (
            is_library(function) and name in _name_of(function).replace("_sigmoid", "sigmoid")
        ):
            yield f"torch.nn.functional.{name} is patched", function


def _patched_activations(module: "PreTrainedModel") -> dict[str, object]:
    """Return the entries of `ACT2FN` that the model names, and that are not transformers' own."""
    from transformers import activations

    # `ACT2CLS` can be patched as well, so the stock table is made again from its source.
    table = re.search(r"(?ms)^ACT2CLS = (\{.*?^\})", _source(activations.__name__))
    stock = eval(table[1], dict(vars(activations))) if table else activations.ACT2CLS
    homes = sorted({type(part).__module__ for part in module.modules()})
    homes = [home for home in homes if home.startswith("transformers.models.")]
    text = module.config.to_json_string(use_diff=False) + "".join(map(_source, homes))
    tables = [getattr(sys.modules[home], "ACT2FN", {}) for home in (activations.__name__, *homes)]
    return {
        f"ACT2FN[{name!r}]": entry
        for entries in tables
        for name, entry in dict.items(entries)
        if entry != stock.get(name) and f'"{name}"' in text
    }


@cache
def _source(home: str) -> str:
    return inspect.getsource(sys.modules[home])


@cache
def _function_names(home: str) -> list[str]:
    """Return the functions that a Python module's source defines."""
    return re.findall(r"^def (\w+)\(", _source(home), re.MULTILINE)


def _modifications(module: "PreTrainedModel") -> dict[str, object]:
    """Describe, by path, whatever differs from a model that is newly built from the config."""
    reference = _build_reference(module)
    actual, expected = _describe_parts(module, reference), _describe_parts(reference, reference)
    paths = sorted(actual.keys() | expected.keys())
    found = {path: actual.get(path) for path in paths if actual.get(path) != expected.get(path)}

    # The reference is built with these patches too, and so shows no difference.
    found |= {name: _describe(entry) for name, entry in _patched_activations(module).items()}

    expected_buffers = dict(reference.named_buffers(remove_duplicate=False))
    saved = module.state_dict().keys()
    for name, buffer in module.named_buffers(remove_duplicate=False):
        if name not in saved and not _is_as_built(name, buffer, expected_buffers.get(name)):
            found[name] = _describe(buffer)
    # The checkpoint's id reads a tied weight once, and so does not say what is tied to it.
    expected_ties = _ties(reference)
    return found | {
        name: first for name, first in _ties(module).items() if expected_ties.get(name) != first
    }


def _build_reference(module: "PreTrainedModel") -> torch.nn.Module:
    """Build the model without weights, but with the buffers that checkpoints do not hold."""
    try:
        with torch.device("meta"):
            reference = type(module)(copy.deepcopy(module.config))
        saved = reference.state_dict().keys()
        for name, buffer in list(reference.named_buffers(remove_duplicate=False)):
            if name not in saved:
                path, _, attribute = name.rpartition(".")
                zeros = torch.zeros_like(buffer, device="cpu")
                setattr(reference.get_submodule(path), attribute, zeros)
        reference.initialize_weights()
    except Exception:  # The config no longer builds this model, so all of it counts as modified.
        return torch.nn.Module()
    return reference


def _is_as_built(name: str, buffer: torch.Tensor, expected: torch.Tensor | None) -> bool:
    if expected is None or expected.is_meta:
        return False
    # Rotary frequencies stay in float32 at load, so `model.half()` is a change to them.
    expected = expected if "inv_freq" in name else expected.to(buffer.dtype)
    return buffer.dtype == expected.dtype and buffer.cpu().equal(expected)


def _ties(module: torch.nn.Module) -> dict[str, str]:
    """Map each further name of a tensor to its first."""
    first: dict[int, str] = {}
    tensors = module.state_dict(keep_vars=True).items()
    return {
        name: first[id(tensor)]
        for name, tensor in tensors
        if first.setdefault(id(tensor), name) != name
    }


def _describe_parts(module: torch.nn.Module, reference: torch.nn.Module) -> dict[str, object]:
    """Describe each submodule's class, and the attributes that its code can read."""
    built = dict(reference.named_modules(remove_duplicate=False))
    described: dict[str, object] = {}
    for path, part in module.named_modules(remove_duplicate=False):
        described[path] = _qualified_name(type(part))
        stock = built[path] if type(built.get(path)) is type(part) else None
        attributes = vars(part)
        if quantized_layers.is_quantized(part):
            attributes, stock = quantized_layers.settings(part), None
        for name, value in attributes.items():
            if name not in _BOOKKEEPING and (stock is None or _is_read(stock, name, value)):
                described[f"{path}.{name}".removeprefix(".")] = _describe(value)
    return described


def _is_read(stock: torch.nn.Module, name: str, value: object) -> bool:
    """Return whether a forward pass may read an attribute. Loaders and trainers add many others."""
    from transformers import GenerationMixin, PreTrainedModel

    if isinstance(stock, PreTrainedModel):
        is_generic = hasattr(PreTrainedModel, name) or hasattr(GenerationMixin, name)
        return hasattr(stock, name) and not (is_generic or name.startswith("_"))
    return hasattr(stock, name) or (isinstance(value, int | float) and not name.startswith("_"))


def _describe(value: Any, depth: int = 0) -> object:
    """Return plain data that differs whenever the value does, or else holds `_OPAQUE`."""
    from transformers import PreTrainedConfig

    inner = partial(_describe, depth=depth + 1)
    match value:
        case None | Number() | str() | bytes() | enum.Enum() | torch.dtype() | slice():
            return repr(value)
        case torch.Tensor():
            return tensor_digest(value) if is_plain(value) else _OPAQUE
        case PreTrainedConfig():
            return _describe_config(value)
        case torch.device():
            return "a device"
        case _ if depth > _MAX_DEPTH:
            return _OPAQUE
        case dict():
            return {repr(key): inner(item) for key, item in value.items()}
        case list() | tuple() | range():
            return list(map(inner, value))
        case set() | frozenset():
            return sorted(json.dumps(inner(item)) for item in value)
        case partial():
            return inner([value.func, value.args, value.keywords])
        case _ if not is_library(value):
            return _OPAQUE
        case _ if inspect.isroutine(value) or inspect.isclass(value):
            return _qualified_name(value)
        case _ if hasattr(value, "__dict__"):
            return [_qualified_name(type(value)), inner(vars(value))]
    return _OPAQUE


def _describe_code(module: "PreTrainedModel") -> object:
    """Describe the user's code, and all that it reads but the model's own weights."""
    roots = [module, *(code for _, code in user_code(module))]
    roots += _patched_activations(module).values()
    state = HookState(roots, {})
    tensors = (*module.named_parameters(), *module.named_buffers())
    labels: dict[int, object] = {id(tensor): name for name, tensor in tensors}
    labeled: list[object] = []  # Another object could get the id of one that has been freed.

    def describe(value: Any) -> object:
        if id(value) in labels:
            return ["the same as", labels[id(value)]]
        fields = state.fields(value)
        match value:
            case CodeType():
                return [value.co_code.hex(), value.co_names, describe(value.co_consts)]
            case np.ndarray() | np.generic() if not value.dtype.hasobject:
                return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
            case set() | frozenset():
                return sorted(json.dumps(describe(item)) for item in value)
            case logging.Logger() | queue.Queue():  # What they hold differs from run to run.
                return type(value).__name__
            case tuple():
                return list(map(describe, value))
            case torch.nn.Module():
                hooks = [hook for hook in forward_hooks(value) if not _is_passive(hook)]
                is_foreign = id(value) not in own_parts
                fields = (vars(value) if is_foreign else {}) | fields
                fields = {name: item for name, item in fields.items() if name not in _BOOKKEEPING}
                fields |= {name: vars(value)[name] for name in ("_modules", "_parameters")}
                fields |= {"hooks": tuple(hooks), "_buffers": vars(value)["_buffers"]}
                fields["pre-hooks"] = len(vars(value)["_forward_pre_hooks"])
            case FunctionType() if not is_library(value):
                fields["code"] = value.__code__
            case ModuleType():
                fields["name"] = value.__name__
            case _ if not fields:
                return _describe(value)
        labels[id(value)] = len(labels)
        labeled.append(value)
        kind = _qualified_name(value if isinstance(value, type | FunctionType) else type(value))
        return [kind, [[str(name), describe(item)] for name, item in fields.items()]]

    own_parts = set(map(id, module.modules()))
    return list(map(describe, roots))


def _qualified_name(code: Any) -> str:
    return f"{getattr(code, '__module__', '')}.{code.__qualname__}"


def _describe_config(config: "PreTrainedConfig") -> Any:
    return _without_provenance(json.loads(config.to_json_string(use_diff=False)))


def _without_provenance(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {
        key: _without_provenance(value) for key, value in config.items() if key not in _PROVENANCE
    }
