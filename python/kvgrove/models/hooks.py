"""Finds the state that a model's hooks, patches and own classes read, and copies it.

`deepcopy` leaves functions and classes as they are. So a wrapper of `mlp.forward` would run the
user's MLP, and a factor in a closure would stay the user's to change. The code's instructions tell
what it reads from what it only writes to, such as a list of activations, which stays the user's.
"""

import copy
import dis
import enum
import inspect
import site
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache, partial
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")

_LIBRARIES = {
    *("torch", "transformers", "kernels", "peft", "typing_extensions"),
    *("bitsandbytes", "compressed_tensors", "torchao"),
}
"""Packages whose functions and classes are identified by their names."""

_MODULE_TABLES = (*HOOK_TABLES, "_modules", "_parameters", "_buffers")
_IMPLICIT_READS = ("forward", "__call__", "__getitem__", "__getattr__")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_ADDERS = ("append", "extend")
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())


def is_library(code: Any) -> bool:
    """Whether a function or a class is one that its name identifies, and not the user's."""
    if isinstance(code, partial):
        return is_library(code.func)
    if isinstance(code, staticmethod) or inspect.ismethod(code):
        return is_library(code.__func__)
    # `functools.wraps` gives a patch the `__module__` of what it replaces, but not its globals.
    home = code.__globals__.get("__name__") if inspect.isfunction(code) else None
    home = home or getattr(code, "__module__", None)
    if home is None and inspect.isfunction(code):  # `eval` or `exec` has made it.
        return False
    package = (home or "builtins").partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


def forward_hooks(part: torch.nn.Module) -> list[Any]:
    """Return a module's forward hooks, which torch has no public way to list."""
    return [hook for table in HOOK_TABLES for hook in vars(part)[table].values()]


def copy_model(
    module: torch.nn.Module, memo: dict[int, Any], views: Mapping[int, torch.nn.Module]
) -> Any:
    """Return a `deepcopy` whose hooks and patches have their own state. `memo` has its tensors.

    `views` has parts of `module` by the ids of other modules, for which they stand in that state.
    """
    hooks = {
        id(hook): hook
        for part in module.modules()
        for hook in forward_hooks(part)
        if _is_user_data(owner := getattr(hook, "__self__", hook)) or isinstance(hook, partial)
        if not isinstance(owner, torch.nn.Module)
    }
    # `deepcopy` would also copy what these hooks only write to, so it is made to skip them.
    memo = memo | hooks
    replica = copy.deepcopy(module, memo)
    memo = {key: value for key, value in memo.items() if key not in hooks}
    memo |= {key: memo[id(view)] for key, view in views.items() if id(view) in memo}
    return _HookCopier(replica, memo).copy(replica)


class HookState:
    """All that the user's code can read from `roots`. `copies` replaces objects, by their ids."""

    def __init__(self, roots: Iterable[object], copies: dict[int, Any]) -> None:
        self.names = set(_IMPLICIT_READS)
        """The variables and attributes that any of the code reads."""

        self.reached: dict[int, object] = {}
        known, roots = 0, list(roots)
        while known < len(self.names):  # One hook may read more of an object than another.
            known, self.reached, pending = len(self.names), {}, list(roots)
            while pending:
                value = pending.pop()
                value = copies.get(id(value), value)
                if id(value) not in self.reached:
                    self.reached[id(value)] = value
                    if isinstance(value, FunctionType) and not is_library(value):
                        self.names |= _names_read(value.__code__)
                    pending += self.fields(value).values()

    def fields(self, value: Any) -> dict[Any, Any]:
        """Return what the code can read of a value, in a fixed order."""
        match value:
            case FunctionType():
                return self._function_fields(value)
            case MethodType():
                return {"function": value.__func__, "self": value.__self__}
            case BuiltinMethodType() | MethodWrapperType() if value.__name__ not in _ADDERS:
                is_data = isinstance(value.__self__, dict | list | set | torch.Tensor | np.ndarray)
                return {"self": value.__self__, "name": value.__name__} if is_data else {}
            case staticmethod() | classmethod():
                return {"function": value.__func__}
            case property():
                return {"function": value.fget}
            case partial():
                return self._partial_fields(value)
            case dict():
                return dict(enumerate(item for pair in value.items() for item in pair))
            case list() | tuple() | deque() | set() | frozenset():
                return dict(enumerate(value))
            case type():
                return self._class_fields(value)
            case ModuleType():
                return {} if _is_installed(vars(value)) else self._named(vars(value))
            case torch.nn.Module():
                return {"__class__": type(value)} | {
                    name: item
                    for name, item in sorted(vars(value).items())
                    if name in _MODULE_TABLES or name in self.names or callable(item)
                }
            case SimpleNamespace() | Namespace():
                return self._attributes(value)
            case _ if _is_user_data(value):
                return {"__class__": type(value), **self._attributes(value)}
        return {}

    def _function_fields(self, function: FunctionType) -> dict[Any, Any]:
        cells = {name: cell.cell_contents for name, cell in _cells(function) if not _is_empty(cell)}
        if is_library(function):  # A decorator may hold the user's function.
            return {("cell", name): item for name, item in cells.items()}
        home = {} if _is_installed(function.__globals__) else function.__globals__
        variables = {name: home[name] for name in _globals_in(function.__code__) & home.keys()}
        scopes = {
            "cell": cells,
            "default": _defaults(function),
            "global": {name: item for name, item in variables.items() if not _is_fixed(item)},
            "attribute": vars(function),
        }
        return {
            (scope, name): item
            for scope, items in scopes.items()
            for name, item in self._named(items).items()
        }

    def _partial_fields(self, call: "partial[Any]") -> dict[Any, Any]:
        unread: set[object] = set()
        if isinstance(call.func, FunctionType) and not is_library(call.func):
            code = call.func.__code__
            names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            unread |= set(names) - _names_read(code)
            unread |= {at for at, name in enumerate(names[: code.co_argcount]) if name in unread}
        arguments = (*enumerate(call.args), *call.keywords.items())
        return {None: call.func} | {key: item for key, item in arguments if key not in unread}

    def _class_fields(self, cls: type) -> dict[Any, Any]:
        """A method that only `super()` reaches goes by its class's place in the MRO as well."""
        found: dict[Any, Any] = {}
        seen = set()
        for place, owner in enumerate(cls.__mro__):
            for name, item in self._named(vars(owner)).items():
                is_slot = isinstance(item, MemberDescriptorType) or inspect.isgetsetdescriptor(item)
                is_method = isinstance(item, FunctionType) and not is_library(item)
                if name not in seen and (is_method or not (is_library(owner) or is_slot)):
                    found[name] = item
                elif is_method and "super" in self.names:
                    found[place, name] = item
                seen.add(name)
        return found

    def _attributes(self, owner: object) -> dict[str, Any]:
        """Return only what the code names, since a trainer, say, also holds other models."""
        attributes = dict(getattr(owner, "__dict__", {}))
        for name, slot in inspect.getmembers_static(type(owner), inspect.ismemberdescriptor):
            if slot.__objclass__ is not type and not name.startswith("__") and hasattr(owner, name):
                attributes[name] = getattr(owner, name)
        is_settings = is_library(type(owner)) or not _is_fixed(type(owner))
        if is_settings and self.names & {"getattr", "vars", "__dict__", "asdict"}:
            return dict(sorted(attributes.items()))
        return self._named(attributes)

    def _named(self, items: Any) -> dict[str, Any]:
        return {name: items[name] for name in sorted(items.keys() & self.names)}


class _HookCopier:
    """Gives the user's code in a model's `deepcopy` a state of its own. `memo` is that copy's."""

    def __init__(self, replica: torch.nn.Module, memo: dict[int, Any]) -> None:
        self._state = HookState([replica], memo)
        self._memo = memo
        self._owned = set(map(id, memo.values()))
        # Each entry keeps its original alive, since another object could get the same id.
        self._results: dict[int, tuple[object, Any]] = {}
        self._globals: dict[int, dict[str, Any]] = {}

    def copy(self, value: Any) -> Any:
        """Return the replica's own `value`. What it owns already is changed in place."""
        value = self._memo.get(id(value), value)
        if id(value) not in self._results:
            self._keep(value, self._copy(value))
        return self._results[id(value)][1]

    def _is_read(self, value: object) -> bool:
        return id(value) in self._state.reached or id(value) in self._memo

    def _if_read(self, value: object) -> Any:
        """Copy a value unless all the code only writes to it."""
        return self.copy(value) if self._is_read(value) else value

    def _keep(self, value: object, result: Any) -> Any:
        """Note a result. Doing so before it is filled lets a cycle lead back to it."""
        self._results[id(value)] = value, result
        return result

    def _copy(self, value: Any) -> Any:
        from transformers import PreTrainedConfig

        is_owned, fields = id(value) in self._owned, self._state.fields(value)
        match value:
            case torch.Tensor():
                return value if is_owned else value.detach().clone()
            case torch.nn.Module() | PreTrainedConfig() | np.ndarray() if not is_owned:
                result = copy.deepcopy(value, self._memo)
                self._owned.update(map(id, self._memo.values()))
                return self.copy(result)
            case FunctionType():
                return self._copy_function(value, fields)
            case type():
                return self._copy_class(value, fields)
            case dict() | list() | deque() | set():
                result = self._keep(value, value if is_owned else copy.copy(value))
                items = list(map(self.copy, fields.values()))
                if _differ(items, fields.values()):
                    _refill(result, items)
                return result
            case partial():
                keywords = {name: self._if_read(item) for name, item in value.keywords.items()}
                return partial(self.copy(value.func), *map(self._if_read, value.args), **keywords)
            case tuple() | frozenset() | MethodType() | property():
                items = list(map(self.copy, fields.values()))
                return _rebuild(value, items) if _differ(items, fields.values()) else value
            case staticmethod() | classmethod():
                return type(value)(self.copy(value.__func__))
            case BuiltinMethodType() | MethodWrapperType() if fields:
                return getattr(self.copy(value.__self__), value.__name__)
            case _ if fields:
                return self._copy_object(value, fields, is_owned)
        return value

    def _copy_object(self, value: Any, fields: dict[str, Any], is_owned: bool) -> Any:
        cls = self.copy(fields.pop("__class__", type(value)))
        if cls is type(value) and not fields:
            return value
        if isinstance(value, ModuleType):
            result = ModuleType(value.__name__)
            vars(result).update(vars(value))
        else:
            result = value if is_owned else copy.copy(value)
        self._keep(value, result)
        if cls is not type(value):
            object.__setattr__(result, "__class__", cls)
        for name, item in fields.items():
            object.__setattr__(result, name, self.copy(item))
        return result

    def _copy_class(self, cls: Any, fields: dict[Any, Any]) -> Any:
        """Return a subclass with copies of the class's variables, which has the same instances."""

        def has_state(item: Any) -> bool:
            if isinstance(item, staticmethod | classmethod | property):
                item = self._state.fields(item)["function"]
            if isinstance(item, FunctionType):
                return bool(self._state.fields(item))
            return not (_is_fixed(item) or hasattr(item, "__get__"))

        fields = {name: item for name, item in fields.items() if has_state(item)}
        is_theirs = _is_fixed(cls) and not is_library(cls)
        if not fields or is_theirs or issubclass(cls, enum.Enum):
            return cls
        checks = {"__instancecheck__": lambda _, instance: isinstance(instance, cls)}
        metaclass = type("Copy", (type(cls),), checks)

        def subclass(base: type, *others: type) -> Any:
            body = {"__module__": base.__module__, "__qualname__": base.__qualname__}
            return metaclass(base.__name__, (base, *others), {"__slots__": (), **body})

        # Each of these comes just before its base in the MRO, where `super()` finds it.
        places = sorted({key[0] for key in fields if isinstance(key, tuple)})
        bases = {place: subclass(cls.__mro__[place]) for place in places}
        result = self._keep(cls, subclass(cls, *bases.values()))
        for key, item in fields.items():
            owner, name = (bases[key[0]], key[1]) if isinstance(key, tuple) else (result, key)
            setattr(owner, name, self.copy(item))
        return result

    def _copy_function(self, function: FunctionType, fields: dict[Any, Any]) -> FunctionType:
        code, home, state = function.__code__, function.__globals__, self._state
        # A global that it only sets must be the one that another function reads.
        used = set() if _is_installed(home) else _globals_in(code)
        shares = used & state.names - vars(sys.modules["builtins"]).keys() - home.keys()
        variables = [(scope, name) for scope, name in fields if scope == "global"]
        cells = [name for name, _ in _cells(function) if name in state.names]
        if not (fields or shares or cells):
            return function

        if variables or shares:
            special = {name: item for name, item in home.items() if name.startswith("__")}
            new_home = self._globals.setdefault(id(home), special)
        else:
            new_home, used = home, set()
        closure = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        unfilled = []
        for name, cell in _cells(function):
            item = None if _is_empty(cell) else cell.cell_contents
            is_replaced = not isinstance(item, int | float | None) and self._is_read(item)
            if name in cells or ("cell", name) in fields or is_replaced:
                if id(cell) not in self._results:
                    unfilled.append((cell, self._keep(cell, CellType())))
                closure[name] = self._results[id(cell)][1]
        result = FunctionType(code, new_home, function.__name__, None, tuple(closure.values()))
        self._keep(function, result)
        result.__qualname__, result.__module__ = function.__qualname__, function.__module__
        for cell, new in unfilled:
            if not _is_empty(cell):
                new.cell_contents = self.copy(cell.cell_contents)
        new_home.update({name: self._if_read(home[name]) for name in used & home.keys()})
        result.__defaults__ = tuple(map(self._if_read, function.__defaults__ or ()))
        keywords = function.__kwdefaults__ or {}
        result.__kwdefaults__ = {name: self._if_read(item) for name, item in keywords.items()}
        vars(result).update({name: self._if_read(item) for name, item in vars(function).items()})
        return result


def _differ(items: Iterable[object], others: Iterable[object]) -> bool:
    return any(item is not other for item, other in zip(items, others, strict=True))


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in zip(items[::2], items[1::2], strict=True):
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _rebuild(value: Any, items: list[Any]) -> Any:
    match value:
        case MethodType():
            return MethodType(*items)
        case property():
            return value.getter(*items)
    return getattr(value, "_make", type(value))(items)


def _is_installed(namespace: dict[str, Any]) -> bool:
    """Whether a Python module is part of a package, whose variables are none of the user's."""
    package = str(namespace.get("__name__")).partition(".")[0]
    is_known = package in _LIBRARIES or package in sys.stdlib_module_names or package == "kvgrove"
    return is_known or str(namespace.get("__file__")).startswith(_INSTALLED)


def _is_fixed(value: object) -> bool:
    """Whether a value is an installed package, or one of its functions or classes."""
    if isinstance(value, ModuleType):
        return _is_installed(vars(value))
    if isinstance(value, FunctionType):
        return _is_installed(value.__globals__) and not value.__closure__
    home = sys.modules.get(value.__module__) if isinstance(value, type) else None
    return home is not None and _is_installed(vars(home))


def _is_user_data(value: object) -> bool:
    """A copy of an object with `__del__` would close the original's files or progress bar."""
    cls = type(value)
    is_special = isinstance(value, enum.Enum | torch.Tensor | np.ndarray | np.generic)
    is_ours = cls.__module__.partition(".")[0] == "kvgrove"
    return not (is_library(cls) or is_special or is_ours or hasattr(cls, "__del__"))


def _cells(function: FunctionType) -> list[tuple[str, CellType]]:
    """Return the closure by name, but for the cell by which `super()` knows its class."""
    pairs = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [(name, cell) for name, cell in pairs if name != "__class__"]


def _is_empty(cell: CellType) -> bool:
    return cell == CellType()


def _defaults(function: FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(positional) | (function.__kwdefaults__ or {})


def _instructions(code: CodeType) -> Iterator[list[dis.Instruction]]:
    """Yield those of some code, and those of each comprehension and function within it."""
    yield [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@lru_cache(1024)
def _globals_in(code: CodeType) -> set[str]:
    uses = (each for block in _instructions(code) for each in block)
    return {each.argval for each in uses if each.opname.endswith(("_GLOBAL", "_NAME"))}


@lru_cache(1024)
def _names_read(code: CodeType) -> set[str]:
    names = set()
    for block in _instructions(code):
        for index, load in enumerate(block):
            if "LOAD_" in load.opname and load.opname != "LOAD_CLOSURE":
                if isinstance(load.argval, tuple):  # One instruction can load two variables.
                    names |= {name for name in load.argval if isinstance(name, str)}
                elif isinstance(load.argval, str) and not _is_written(load.argval, block, index):
                    names.add(load.argval)
    return names


def _is_written(name: str, block: list[dis.Instruction], index: int) -> bool:
    """Whether what an instruction loads is only added to, as in `x[i].append(y)` or `x.n += 1`.

    This follows the value on the stack to the instruction that takes it. In doubt it is read.
    """
    depth, is_in_call = 1, False
    for at in range(index + 1, len(block) - 1):
        step, after = block[at], block[at + 1]
        kind = "BINARY_SUBSCR" if step.argrepr == "[]" else step.opname
        if (depth, kind) in ((1, "STORE_ATTR"), (2, "STORE_SUBSCR"), (1, "POP_TOP")):
            return True
        if (depth, kind, after.opname) in ((1, "COPY", "LOAD_ATTR"), (2, "COPY", "COPY")):
            return True
        if (depth, kind) == (2, "BINARY_OP") and step.argrepr.endswith("="):
            store = block[at + 2] if after.opname == "SWAP" else after
            return store.opname.startswith("STORE_") and store.argval == name
        if step.opcode in dis.hasjrel:
            return False
        is_part = (depth, kind) == (2, "BINARY_SUBSCR") or (is_in_call and kind == "CALL")
        if depth == 1 and kind in _ATTRIBUTE_LOADS:
            if step.argval in _ADDERS:
                return True
            is_part, is_in_call = True, step.argval in ("setdefault", "add", "update")
        depth += dis.stack_effect(step.opcode, step.arg)
        if depth < 1 or (depth == 1 and not is_part):
            return False
    return False
