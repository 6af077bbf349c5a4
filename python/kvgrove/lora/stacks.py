"""The adapters' weights on the device, arranged for the steps that use them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Set
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch

from kvgrove.lora.dora import Scales
from kvgrove.lora.weights import Weights
from kvgrove.models.lora import Factors, Override, Stack, StackLayout

_MIN_FIXED_RANK, _MAX_FIXED_RANK = 16, 256
"""In a graph, every token goes through all ranks of the stacks, whether or not they are in use."""

_MIN_FIXED_MEMBERS = 4

_NO_MEMBER = -2
"""The owner of an unused rank. A token without an adapter has the member -1."""


class Stacks:
    """The adapters on the device. Weights are copied only when the adapters in use change.

    The factors of the adapters in use are concatenated along their ranks into one stack for each
    module, so that one product serves a whole batch. A stack has no padding, and is the only device
    copy of its members. Cached adapters that are not in use lie apart, and cost a step nothing.

    `find_scales` gives DoRA's scales for an adapter, by path, on the model's present weights.
    """

    def __init__(
        self, device: torch.device, find_scales: Callable[[Weights], Mapping[str, Scales]]
    ) -> None:
        self._device = device
        self._find_scales = find_scales
        self.members: dict[str, int] = {}
        """The keys of the stacked adapters, numbered."""

        self.modules: dict[str, Stack] = {}
        self.has_scales = False
        self.overrides: dict[str, dict[int, Override]] = {}
        """Those of the members that are in use."""

        self._overriding: list[tuple[str, int]] = []
        self._own_overrides: dict[str, dict[str, Override]] = {}
        self._scales: dict[str, Mapping[str, Scales]] = {}
        self._copies: dict[str, dict[str, Factors]] = {}
        """Every adapter on the device. Those of members are views of the stacks."""

    def arrange(self, cached: Mapping[str, Weights], used: Set[str]) -> None:
        """Let go of all but the `cached` adapters, and have the `used` ones in the stacks."""
        self._forget_others(cached)
        try:
            if not self._is_stacked(cached, used):
                self._restack(cached, sorted(used))
            self._gather_overrides(cached, used)
        except BaseException:
            self._clear()
            self._copies = {}
            raise

    def keep_only(self, cached: Mapping[str, Weights]) -> None:
        """Let go of the other adapters without copying. If one is a member, all members go."""
        if not self.members.keys() <= cached.keys():
            self._copies = {
                key: copy for key, copy in self._copies.items() if key not in self.members
            }
            self._clear()
        self._forget_others(cached)

    def forget_scales(self) -> None:
        """Have DoRA's scales found again, since the model's weights have changed."""
        self._scales.clear()

    def _clear(self) -> None:
        self.members, self.modules, self.overrides, self._overriding = {}, {}, {}, []

    def _forget_others(self, cached: Mapping[str, Weights]) -> None:
        for by_key in self._copies, self._own_overrides, self._scales:
            for key in by_key.keys() - cached.keys():
                del by_key[key]

    def _is_stacked(self, cached: Mapping[str, Weights], used: Set[str]) -> bool:
        if not used <= self.members.keys() <= cached.keys():
            return False
        if self.has_scales:  # They must be up to date, and a step without DoRA must not pay.
            doras = {key for key in self.members if cached[key].magnitudes}
            if doras.isdisjoint(used) or not doras <= self._scales.keys():
                return False
        # Idle members only cost time, so they stay until they are the larger part.
        used_bytes = sum(cached[key].stacked_bytes for key in used)
        return 2 * used_bytes >= sum(cached[key].stacked_bytes for key in self.members)

    def _gather_overrides(self, cached: Mapping[str, Weights], used: Set[str]) -> None:
        overriding = sorted((key, self.members[key]) for key in used if cached[key].overrides)
        if overriding == self._overriding:
            return
        overrides: defaultdict[str, dict[int, Override]] = defaultdict(dict)
        for key, member in overriding:
            if key not in self._own_overrides:
                # Tied modules have one tensor, which must not be copied twice.
                to_device = cache(partial(torch.Tensor.to, device=self._device))
                self._own_overrides[key] = {
                    path: own.map(to_device) for path, own in cached[key].overrides.items()
                }
            for path, own in self._own_overrides[key].items():
                overrides[path][member] = own
        self.overrides, self._overriding = dict(overrides), overriding

    def _restack(self, cached: Mapping[str, Weights], keys: list[str]) -> None:
        """Take the old stacks apart and make new ones. Only one module is ever there twice."""
        for path in list(self.modules):
            for key in self.members.keys() & self._copies.keys():
                if path in self._copies[key]:
                    self._copies[key][path] = self._unstacked(key, path, cached[key])
            del self.modules[path]

        copies = [self._copies.setdefault(key, dict(cached[key].modules)) for key in keys]
        for key in keys:
            if key not in self._scales:
                self._scales[key] = self._find_scales(cached[key])
        scales = [self._scales[key] for key in keys]
        self.has_scales = any(scales)
        layouts: dict[tuple[int, ...], StackLayout] = {}
        for path in {path for copy in copies for path in copy}:
            ranks = tuple(len(copy[path].down) if path in copy else 0 for copy in copies)
            if ranks not in layouts:
                layouts[ranks] = StackLayout(ranks, self._device)
            parts = zip(*(copy[path] for copy in copies if path in copy), strict=True)
            down, up = (torch.cat([factor.to(self._device) for factor in part]) for part in parts)
            self.modules[path] = Stack(down, up, layouts[ranks], *_tables(scales, path))
            for copy, span in zip(copies, layouts[ranks].spans, strict=True):
                if path in copy:
                    copy[path] = Factors(down[span], up[span])
        self.members = {key: index for index, key in enumerate(keys)}

    def _unstacked(self, key: str, path: str, weights: Weights) -> Factors:
        """Return a member's factors in memory that is not its stack's."""
        if self._device.type == "cpu":
            return weights.modules[path]
        return Factors(*(factor.clone() for factor in self._copies[key][path]))


def _tables(
    members: list[Mapping[str, Scales]], path: str
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Return the `scales` and `shifts` of a module's stack."""
    own = {member: by_path[path] for member, by_path in enumerate(members) if path in by_path}

    def table(rows: dict[int, torch.Tensor], neutral: float) -> torch.Tensor | None:
        if not rows:
            return None
        other = torch.full_like(next(iter(rows.values())), neutral)
        return torch.stack([rows.get(member, other) for member in range(len(members) + 1)])

    return (
        table({member: scale for member, (scale, _) in own.items()}, 1),
        table({member: shift for member, (_, shift) in own.items() if shift is not None}, 0),
    )


class FixedStacks:
    """A copy of the stacks for CUDA graphs, whose addresses and shapes outlast their members."""

    def __init__(self, likes: list[Mapping[str, Stack]], rank: int, capacity: int) -> None:
        """Make room for all that any of `likes` has, and for DoRA's tables of so many members."""
        self.rank = rank
        self.capacity = capacity
        self._layout = layout = StackLayout([rank], next(iter(likes[0].values())).down.device)
        self._members: Mapping[str, int] | None = None

        def like(tensors: Iterable[torch.Tensor | None], rows: int) -> Any:
            found = (t.new_zeros(rows, t.shape[1]) for t in tensors if t is not None)
            return next(found, None)

        self.modules: dict[str, Stack] = {}
        for path in {path for stacks in likes for path in stacks}:
            down, up, _, scales, shifts = zip(*(s[path] for s in likes if path in s), strict=True)
            tables = like(scales, capacity + 1), like(shifts, capacity + 1)
            self.modules[path] = Stack(like(down, rank), like(up, rank), layout, *tables)

    @classmethod
    def with_room_for(cls, stacks: Stacks, old: "FixedStacks | None") -> "FixedStacks | None":
        """Return a copy that can hold these stacks or the old ones, unless they are too large."""
        rank = 1 << (sum(_largest_ranks(stacks)) - 1).bit_length()
        capacity = 1 << (len(stacks.members) - 1).bit_length()
        if rank > _MAX_FIXED_RANK:
            return None
        if old is None:
            rank, capacity = max(rank, _MIN_FIXED_RANK), max(capacity, _MIN_FIXED_MEMBERS)
            return cls([stacks.modules], rank, capacity)
        return cls([old.modules, stacks.modules], max(rank, old.rank), max(capacity, old.capacity))

    def load(self, stacks: Stacks) -> bool:
        """Copy the stacks if their members have changed. Return whether there is room for them."""
        if stacks.members is self._members:
            return True
        ranks = _largest_ranks(stacks)
        if sum(ranks) > self.rank or not all(map(self._holds, stacks.modules.items())):
            return False
        starts = [0, *accumulate(ranks)]
        self._layout.owners.fill_(_NO_MEMBER)
        for member, rank in enumerate(ranks):
            self._layout.owners.narrow(0, starts[member], rank).fill_(member)
        for path, fixed in self.modules.items():
            fixed.down.zero_()
            fixed.up.zero_()
            if fixed.scales is not None:
                fixed.scales.fill_(1)
            if fixed.shifts is not None:
                fixed.shifts.zero_()
            if stack := stacks.modules.get(path):
                for table, own in (fixed.scales, stack.scales), (fixed.shifts, stack.shifts):
                    if table is not None and own is not None:
                        table[: len(own)] = own
                for start, span in zip(starts, stack.layout.spans, strict=False):
                    rows = slice(start, start + span.stop - span.start)
                    fixed.down[rows], fixed.up[rows] = stack.down[span], stack.up[span]
        self._members = stacks.members
        return True

    def _holds(self, named: tuple[str, Stack]) -> bool:
        path, stack = named
        return (fixed := self.modules.get(path)) is not None and all(
            own is None or (table is not None and len(own) <= len(table))
            for table, own in ((fixed.scales, stack.scales), (fixed.shifts, stack.shifts))
        )


def _largest_ranks(stacks: Stacks) -> list[int]:
    """Return each member's largest rank in any module."""
    layouts = {stack.layout for stack in stacks.modules.values()}
    by_member = zip(*(layout.spans for layout in layouts), strict=True)
    return [max(span.stop - span.start for span in spans) for spans in by_member]
