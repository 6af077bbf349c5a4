"""Add adapters' products to a model's modules, each for its own tokens.

A module's `forward` is wrapped when an adapter for it is first loaded. The wrapper finds the
step's weights in a context variable, so engines that share a model do not share adapters.

With few tokens, all of them go through the whole stack, and each one's result in the ranks of
other adapters is zeroed on the way: three operations, however many adapters there are. With many,
that wastes more than it saves, and each adapter gets its own tokens. Fused layers call no module,
and apply the same stacks in their kernels.

DoRA then scales each token's outputs by its adapter's row of a table. An adapter that has weights
of its own for a module overrides it: the module's code runs again, on those weights.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from itertools import accumulate, pairwise
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.cache.forward import ForwardStep

if TYPE_CHECKING:
    from kvgrove._native import _Stack as NativeStack

_CALL_COST = {"cpu": 1 << 22, "cuda": 1 << 30}
"""Roughly the multiplications that a device does in the time that an adapter's own calls take."""


class Factors(NamedTuple):
    """A module's output gains `x @ down.T @ up`. The adapter's scale is part of `up`."""

    down: torch.Tensor
    """`[rank, inputs]`, or `[experts, rank, inputs]`"""

    up: torch.Tensor
    """`[rank, outputs]`, or `[experts, rank, outputs]`"""


class TokenRows(NamedTuple):
    """The rows of an embedding or a head that an adapter replaces."""

    token_ids: torch.Tensor
    """In ascending order."""

    rows: torch.Tensor


class Override(NamedTuple):
    """What one adapter changes in one module's own parameters."""

    saved: Mapping[str, torch.Tensor]
    """Parameters and buffers that stand in for the module's, by name."""

    factors: Mapping[str, Factors]
    """What is added to parameters, by name."""

    tokens: TokenRows | None

    def named_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        yield from sorted(self.saved.items())
        for name, (down, up) in sorted(self.factors.items()):
            yield from ((f"{name}:down", down), (f"{name}:up", up))
        if self.tokens:
            yield from ((":token_ids", self.tokens.token_ids), (":rows", self.tokens.rows))

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Override":
        return Override(
            {name: function(tensor) for name, tensor in self.saved.items()},
            {name: Factors(*map(function, factors)) for name, factors in self.factors.items()},
            self.tokens and TokenRows(*map(function, self.tokens)),
        )


Overrides: TypeAlias = Mapping[str, Mapping[int, Override]]
"""By a module's path, and then by the member of the stacks."""

Groups: TypeAlias = Sequence[tuple[Override, torch.Tensor]]
"""The overrides of one module, each with the rows of its input that it is for."""

_NO_OVERRIDES: Overrides = MappingProxyType({})


class StackLayout:
    """Which rows of a stack belong to which adapter. Stacks with equal ranks share one."""

    def __init__(self, ranks: Sequence[int], device: torch.device) -> None:
        self.starts = [0, *accumulate(ranks)]
        self.spans = [slice(*span) for span in pairwise(self.starts)]
        """Each member's rows. It has none in a module that it leaves alone."""

        self.owners = torch.repeat_interleave(torch.tensor(ranks, device="cpu")).to(device)
        """Each row's member."""


class Stack(NamedTuple):
    """The factors of several adapters for one module, concatenated along their ranks."""

    down: torch.Tensor
    up: torch.Tensor
    layout: StackLayout

    scales: torch.Tensor | None = None
    """Float32 `[members + 1, outputs]`, if a member is DoRA. The last row is for no adapter."""

    shifts: torch.Tensor | None = None
    """Like `scales`: what undoes their effect on the module's bias, if it has one."""


class Rows:
    """The rows of a module's input, and which member of the stacks each belongs to, or -1."""

    def __init__(self, members: torch.Tensor) -> None:
        self.members = members
        self._masks: dict[StackLayout, torch.Tensor] = {}
        self._subsets: dict[torch.Tensor, Rows] = {}

    def other_adapters_mask(self, layout: StackLayout) -> torch.Tensor:
        """Return bool `[rows, ranks]`, which is true where a rank is not of the row's adapter."""
        if (mask := self._masks.get(layout)) is None:
            mask = self._masks[layout] = self.members[:, None] != layout.owners
        return mask

    @cached_property
    def groups(self) -> list[tuple[int, torch.Tensor]]:
        """Each member that has rows, and those rows."""
        ordered, rows = self.members.sort(stable=True)
        members, counts = ordered.unique_consecutive(return_counts=True)
        groups = zip(members.tolist(), rows.split(counts.tolist()), strict=True)
        return [(member, rows) for member, rows in groups if member >= 0]

    def subset(self, rows: torch.Tensor) -> "Rows":
        if rows not in self._subsets:
            self._subsets[rows] = Rows(self.members[rows.flatten()])
        return self._subsets[rows]


class _Pass:
    """One forward pass's adapters. Its tensors are made on first use, as a replay needs none."""

    def __init__(
        self, step: ForwardStep, stacks: Mapping[str, Stack], overrides: Overrides
    ) -> None:
        self._step = step
        self.stacks = stacks
        self.overrides = overrides

    @cached_property
    def rows(self) -> Rows:
        return Rows(self._step.adapter_ids)

    @cached_property
    def logit_rows(self) -> Rows:
        return Rows(self._step.adapter_ids[self._step.logit_rows])


_pass: ContextVar[_Pass | None] = ContextVar("adapters", default=None)


class AdaptedForward:
    """Stands in for the `forward` of a linear layer, whether that is stock or packed."""

    def __init__(self, module: torch.nn.Module, path: str, is_head: bool) -> None:
        self._module: Any = module
        self._forward: Callable[..., Any] = module.forward
        self._path = path
        self._is_head = is_head

    def __call__(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if (current := _pass.get()) is None:
            return self._forward(x, *args, **kwargs)
        stack, overrides = current.stacks.get(self._path), current.overrides.get(self._path)
        if stack is None and overrides is None:
            return self._forward(x, *args, **kwargs)
        rows = current.logit_rows if self._is_head else current.rows
        if overrides is None:
            y = self._forward(x, *args, **kwargs)
        else:
            groups = [(overrides[n], own) for n, own in rows.groups if n in overrides]
            y = self._overridden(groups, len(rows.members), x, *args, **kwargs)
        if stack is not None:
            y = y.contiguous()
            by_row = y.view(-1, y.shape[-1])
            self._add(x, by_row, stack, rows)
            if stack.scales is not None:
                _rescale(by_row, stack.scales, stack.shifts, rows)
        return y

    def current_factors(self) -> tuple[Stack, torch.Tensor] | None:
        """Return the step's stack, and for each token the ranks that are not its adapter's."""
        if (current := _pass.get()) is None or (stack := current.stacks.get(self._path)) is None:
            return None
        return stack, current.rows.other_adapters_mask(stack.layout)

    def current_scales(self) -> torch.Tensor | None:
        """Return DoRA's `[tokens, outputs]`, if the step has any."""
        if (current := _pass.get()) is None or (stack := current.stacks.get(self._path)) is None:
            return None
        return None if stack.scales is None else stack.scales[current.rows.members]

    def _add(self, x: torch.Tensor, y: torch.Tensor, stack: Stack, rows: Rows) -> None:
        add_product(x.reshape(-1, x.shape[-1]), y, stack, rows)

    def _overridden(
        self, groups: Groups, count: int, x: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Return the output for `count` rows. A group's rows go through its own weights."""
        if len(groups) == 1 and len(groups[0][1]) == count and groups[0][0].saved:
            return self._run(groups[0][0], x, *args, **kwargs)  # No row needs the model's weights.
        y = self._forward(x, *args, **kwargs).contiguous()
        for override, own in groups:
            inputs, outputs = x.reshape(count, *x.shape[y.ndim - 1 :])[own], y.view(count, -1)
            if override.saved:
                outputs[own] = self._run(override, inputs, *args, **kwargs)
            elif override.tokens:
                outputs[own] = self._with_tokens(
                    override.tokens, inputs, outputs[own], self._module
                )
        return y

    def _run(self, override: Override, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Run the module's own code on an adapter's weights. Other threads see no change."""
        twin: Any = object.__new__(type(self._module))
        vars(twin).update(vars(self._module), **override.saved)
        for name, (down, up) in override.factors.items():
            weight = getattr(twin, name)
            vars(twin)[name] = weight + (up.mT @ down).to(weight.dtype)
        y = type(twin).forward(twin, x, *args, **kwargs)
        return self._with_tokens(override.tokens, x, y, twin) if override.tokens else y

    def _with_tokens(
        self, tokens: TokenRows, x: torch.Tensor, y: torch.Tensor, module: Any
    ) -> torch.Tensor:
        bias = None if module.bias is None else module.bias[tokens.token_ids]
        return y.index_copy_(-1, tokens.token_ids, torch.nn.functional.linear(x, tokens.rows, bias))


class AdaptedEmbedding(AdaptedForward):
    """The same for an embedding, whose input picks a column of `down`."""

    def __init__(self, module: torch.nn.Module, path: str, is_head: bool) -> None:
        super().__init__(module, path, is_head)
        self._scale = float(getattr(module, "embed_scale", 1))

    def _add(self, x: torch.Tensor, y: torch.Tensor, stack: Stack, rows: Rows) -> None:
        low = stack.down.T[x.flatten()].masked_fill_(rows.other_adapters_mask(stack.layout), 0)
        y.addmm_(low, stack.up, alpha=self._scale)

    def _with_tokens(
        self, tokens: TokenRows, x: torch.Tensor, y: torch.Tensor, module: Any
    ) -> torch.Tensor:
        ids, rows = tokens
        nearest = torch.searchsorted(ids, x.long().contiguous()).clamp_(max=len(ids) - 1)
        return torch.where((ids[nearest] == x)[..., None], rows[nearest] * self._scale, y)


class AdaptedModule(AdaptedForward):
    """The same for any other module that treats each token alone, such as a norm or a router.

    It takes only overrides. Each runs on all rows, and its own are kept. `outer_sizes` has, for
    each of the module's outputs, the product of the dimensions before that of the tokens.
    """

    def __init__(
        self, module: torch.nn.Module, path: str, is_head: bool, outer_sizes: Sequence[int]
    ) -> None:
        super().__init__(module, path, is_head)
        self._outer_sizes = outer_sizes

    def _overridden(
        self, groups: Groups, count: int, x: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if len(groups) == 1 and len(groups[0][1]) == count:
            return self._run(groups[0][0], x, *args, **kwargs)
        y = self._forward(x, *args, **kwargs)
        return self._replace_rows(y, groups, count, x, *args, **kwargs)

    def _replace_rows(
        self, y: Any, groups: Groups, count: int, x: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        outputs = [part.contiguous() for part in as_tuple(y)]
        for override, own in groups:
            theirs = as_tuple(self._run(override, x, *args, **kwargs))
            for output, their, outer in zip(outputs, theirs, self._outer_sizes, strict=True):
                output.view(outer, count, -1)[:, own] = their.reshape(outer, count, -1)[:, own]
        return tuple(outputs) if isinstance(y, tuple) else outputs[0]


def as_tuple(output: Any) -> tuple[Any, ...]:
    return output if isinstance(output, tuple) else (output,)


def add_product(x: torch.Tensor, y: torch.Tensor, stack: Stack, rows: Rows) -> None:
    """Add to each row of `y` the product of its member's factors with that row of `x`."""
    down, up, layout = stack.down, stack.up, stack.layout
    count, call_cost = len(layout.spans), _CALL_COST[x.device.type]
    if count == 1 or x.shape[0] * (down.numel() + up.numel()) <= count * call_cost:
        low = torch.nn.functional.linear(x, down)
        y.addmm_(low.masked_fill_(rows.other_adapters_mask(layout), 0), up)
        return
    for member, own in rows.groups:
        if (span := layout.spans[member]).start < span.stop:
            y.index_add_(0, own, x.index_select(0, own) @ down[span].T @ up[span])


def _rescale(
    y: torch.Tensor, scales: torch.Tensor, shifts: torch.Tensor | None, rows: Rows
) -> None:
    if shifts is None:
        y.mul_(scales[rows.members])
    else:
        y.copy_(shifts[rows.members].addcmul_(y, scales[rows.members]))


def add_adapter(path: str, x: torch.Tensor, y: torch.Tensor) -> None:
    """Apply the step's adapters to `y`, for a linear layer whose `forward` is not called."""
    if (current := _pass.get()) is not None and (stack := current.stacks.get(path)) is not None:
        add_product(x, y, stack, current.rows)
        if stack.scales is not None:
            _rescale(y, stack.scales, stack.shifts, current.rows)


def has_scales(path: str) -> bool:
    """Return whether `add_adapter` would also multiply `y`, which then must hold nothing else."""
    stack = None if (current := _pass.get()) is None else current.stacks.get(path)
    return stack is not None and stack.scales is not None


class FusedTargets(NamedTuple):
    """The paths of the modules that an adapter may change in a fused model."""

    linears: frozenset[str] = frozenset()
    """The CPU's kernels apply their stacks."""

    parameters: frozenset[str] = frozenset()
    """Routers and experts: the CPU's kernels apply factors of their parameters."""

    called: frozenset[str] = frozenset(("model.embed_tokens", "lm_head"))
    """These run their own `forward`."""

    def is_native(self, path: str, override: Override) -> bool:
        return path in self.parameters and not override.saved and override.tokens is None


def fits_fused_layers(targets: FusedTargets) -> bool:
    """Return whether a fused model would apply all that the step's adapters override."""
    current = _pass.get()
    return current is None or all(
        path in targets.called or all(targets.is_native(path, each) for each in members.values())
        for path, members in current.overrides.items()
    )


def current_members() -> NDArray[np.int32] | None:
    """Return which member of the stacks each token of the step has, or -1."""
    return None if (current := _pass.get()) is None else current.rows.members.numpy()


def fused_stacks(
    linears: list[str], parameters: list[tuple[str, str]]
) -> "tuple[list[NativeStack | None], list[list[NativeStack | None]]]":
    """Return the step's stacks for these modules, and each member's factors for the parameters."""
    if (current := _pass.get()) is None:
        return [], []
    overrides = [(current.overrides.get(path, {}), name) for path, name in parameters]
    count = max((member + 1 for members, _ in overrides for member in members), default=0)
    by_member = [
        [_by_expert(members.get(member), name) for members, name in overrides]
        for member in range(count)
    ]
    return [stack and _native(stack) for stack in map(current.stacks.get, linears)], by_member


def _native(stack: Stack) -> "NativeStack":
    down, up, layout, scales, shifts = stack
    return (
        (down, up, layout.starts) if scales is None else (down, up, layout.starts, scales, shifts)
    )


def _by_expert(override: Override | None, name: str) -> "NativeStack | None":
    """Return a parameter's factors as a stack whose members are its experts."""
    if override is None or (factors := override.factors.get(name)) is None:
        return None
    down, up = (factor.flatten(0, -2) for factor in factors)
    return down, up, list(range(0, len(down) + 1, factors.down.shape[-2]))


@contextmanager
def adapting(
    step: ForwardStep, stacks: Mapping[str, Stack], overrides: Overrides = _NO_OVERRIDES
) -> Iterator[None]:
    """Have the wrapped modules apply a step's adapters in this thread.

    `stacks` is by module path, and the step's `adapter_ids` are their members.
    """
    outer = _pass.set(_Pass(step, stacks, overrides) if stacks or overrides else None)
    try:
        yield
    finally:
        _pass.reset(outer)


@contextmanager
def regrouped(tokens: torch.Tensor) -> Iterator[None]:
    """Say that modules get only these of the step's tokens meanwhile, in this order."""
    if (current := _pass.get()) is None:
        yield
        return
    whole, current.rows = current.rows, current.rows.subset(tokens)
    try:
        yield
    finally:
        current.rows = whole
