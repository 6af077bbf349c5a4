"""Records what reaches each part of a model in a float32 pass that reads none of its matrices.

A part, such as a linear layer or a norm, is not run. Its input is noted, and random numbers stand
for its output. So whatever the model does between its parts shows as a relation between one part's
input and the outputs of earlier ones, in full precision and at the cost of a few rows.

Random numbers would not reveal a clamp that they do not reach, or a factor that grows with the
position. So only the operations in `_SMOOTH` may touch these numbers, and they may be combined with
no other tensor. Two such formulas that agree on random inputs agree everywhere.
"""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

TOKENS = 7

_ROW_SIZES = (1.0, 0.03, 30.0, 1.0, 3.0, 0.3, 1.0)
_TOLERANCE = 4e-6

_CASTS = {"to", "float", "type", "type_as", "contiguous"}
_SCALINGS = {"mul", "mul_", "__mul__", "__rmul__", "__imul__"}
_DIVISIONS = {"div", "div_", "__truediv__", "__itruediv__"}
_SUMS = {"add", "add_", "__add__", "__radd__", "__iadd__"}
_INDEXINGS = {"__getitem__", "gather", "index_add_"}
_ZEROS = {"zeros", "zeros_like", "new_zeros"}
_LAYOUTS = {
    *("view", "reshape", "flatten", "transpose", "permute", "squeeze", "unsqueeze", "expand"),
    *("chunk", "split", "cat", "stack", "repeat_interleave", "clone", "copy_", "pad"),
}
_ARITHMETIC = {
    *("neg", "sub", "pow", "__pow__", "sum", "mean", "rsqrt", "rms_norm", "linear", "conv1d"),
    *("silu", "gelu", "tanh", "sigmoid", "softmax"),
}
_ROUTING = {"topk", "scatter_", "bool", "__invert__", "masked_fill"}
"""These are not smooth, but branch only on what `topk` chooses, and each call of that is noted."""

_SMOOTH = (
    _CASTS
    | _SCALINGS
    | _DIVISIONS
    | _SUMS
    | _INDEXINGS
    | _ZEROS
    | _LAYOUTS
    | _ARITHMETIC
    | _ROUTING
)
_METADATA = {"__get__", "size", "dim", "numel", "__len__", "is_contiguous", "is_floating_point"}


class UnrecognizedError(Exception):
    """The model does something that fused layers do not. The message says what."""


@dataclass(eq=False)
class Call:
    """One call of a part."""

    kind: str
    path: str
    inputs: tuple[torch.Tensor, ...]
    output: torch.Tensor
    details: Any = None


class Tracer(torch.overrides.TorchFunctionMode):
    """Follows the tensors that come from `random`, and notes the calls of the parts."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.factors = {1.0}
        """Each plain number that has multiplied a followed tensor."""

        self.linears: dict[int, tuple[str, str]] = {}
        """The kind and path of each matrix that stands for a part, by the `id` of its weight."""

        self.vectors: dict[int, str] = {}
        """The path of each tensor that could be a router's bias, by its `id`."""

        self._followed: dict[int, torch.Tensor] = {}
        self._casts: list[torch.Tensor] = []
        self._generator = torch.Generator().manual_seed(0)
        self._is_paused = False

    def random(self, *shape: int) -> torch.Tensor:
        """Return a new tensor to follow."""
        with self.paused():
            values = torch.randn(shape, generator=self._generator, dtype=torch.float32)
        return self.follow(values)

    def follow(self, tensor: torch.Tensor) -> torch.Tensor:
        self._followed[id(tensor)] = tensor
        return tensor

    def note(
        self,
        kind: str,
        path: str,
        inputs: tuple[torch.Tensor, ...],
        *shape: int,
        details: Any = None,
    ) -> torch.Tensor:
        """Note a call, and return random numbers of a shape as its output."""
        self.require_followed(path, *inputs)
        with self.paused():
            output = self.random(*shape)
            if kind == "router":  # Scores this small show what is added to their sum.
                output.view(TOKENS, -1)[:2] -= torch.tensor([[14.0], [46.0]])
            elif kind == "linear" and shape[:-1] in ((TOKENS,), (1, TOKENS)):
                output *= torch.tensor(_ROW_SIZES)[:, None]
            copies = tuple(tensor.clone() for tensor in inputs)
            self.calls.append(Call(kind, path, copies, output.clone(), details))
        return output

    def require_followed(self, user: str, *tensors: object) -> None:
        if not all(id(tensor) in self._followed for tensor in tensors):
            raise UnrecognizedError(f"{user} takes a tensor that comes from no known part")

    @contextmanager
    def paused(self) -> Iterator[None]:
        outer, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = outer

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if self._is_paused:
            return func(*args, **kwargs)
        tensors = _tensors([*args, *kwargs.values()])
        if not any(id(tensor) in self._followed for tensor in tensors):
            return self._unfollowed(name, func(*args, **kwargs), tensors)
        if name in _METADATA and not _tensors([result := func(*args, **kwargs)]):
            return result
        if name == "dropout" and not kwargs["training"]:
            return args[0]
        if name not in _SMOOTH or kwargs.get("rounding_mode"):
            raise UnrecognizedError(f"it calls {name}")
        if name == "linear" and (part := self.linears.get(id(args[1]))):
            bias = tensors[2] if len(tensors) > 2 else None
            return self.note(*part, args[:1], *args[0].shape[:-1], len(args[1]), details=bias)
        if name in _SUMS and (path := self.vectors.get(id(args[-1]))):
            args = args[0], self.note("bias", path, (), *args[-1].shape)
            tensors = list(args)
        if name in _INDEXINGS:
            tensors = [tensor for tensor in tensors if tensor.is_floating_point()]
        self.require_followed(name, *tensors)
        result = func(*args, **kwargs)
        if name == "topk":
            self.calls.append(Call(name, name, (args[0].clone(),), result[1].clone()))
        elif name in _SCALINGS | _DIVISIONS and isinstance(args[-1], int | float) and args[-1]:
            self.factors.add(float(args[-1]) if name in _SCALINGS else 1 / args[-1])
        for tensor in _tensors([result]):
            self.follow(tensor)
        return result

    def _unfollowed(self, name: str, result: Any, tensors: list[torch.Tensor]) -> Any:
        """Let a cast of a weight stand for that weight."""
        if name in _CASTS and isinstance(result, torch.Tensor):
            tables: list[dict[int, Any]] = [self.linears, self.vectors]
            for table in tables:
                if id(tensors[0]) in table:
                    table[id(result)] = table[id(tensors[0])]
                    self._casts.append(result)  # Or another tensor could get its `id`.
        return result


def _tensors(values: Any) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Say whether two tensors of rows are equal, but for a few roundings in float32."""
    if actual.shape != expected.shape or actual.dtype != torch.float32:
        return False
    errors, sizes = (actual - expected).abs().amax(-1), expected.abs().amax(-1)
    return bool((errors <= _TOLERANCE * sizes).all())


@contextmanager
def replaced(table: MutableMapping[str, Any], **entries: object) -> Iterator[None]:
    """Change a module's attributes or parameters for a while."""
    old = {name: table[name] for name in entries if name in table}
    table.update(entries)
    try:
        yield
    finally:
        for name in entries.keys() - old.keys():
            del table[name]
        table.update(old)


def standing_in(part: torch.nn.Module, forward: Callable[..., Any]) -> Any:
    return replaced(vars(part), forward=forward)
