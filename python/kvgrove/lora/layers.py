"""Finds the modules of a transformers model that take adapters, and applies adapters to them.

An adapter belongs to some of a step's tokens, so a module can take one only if it is known which
token each row of its input is. A trial pass shows which modules get a row for each token, and which
a row for each wanted logit.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch

from kvgrove.cache.forward import ForwardStep
from kvgrove.errors import UnsupportedAdapterError
from kvgrove.lora.loader import Factors, Target, Targets, Weights
from kvgrove.models.hf import TransformersModel, forward_packed
from kvgrove.models.indexer import Arguments, IndexerForward
from kvgrove.models.lora import AdaptedEmbedding, AdaptedForward, Stack, StackLayout
from kvgrove.models.protocol import Model
from kvgrove.models.recurrent import Mixer

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TOKENS, _LOGITS = 7, 3
_EXPERT = re.compile(r"\bexperts\.")

_MIN_FIXED_RANK, _MAX_FIXED_RANK = 16, 256
"""In a graph, every token goes through all ranks of the stacks, whether or not they are in use."""

_NO_MEMBER = -2
"""The owner of an unused rank. A token without an adapter has the member -1."""


class Stacks:
    """The adapters on the device. Weights are copied only when the adapters in use change.

    The factors of the adapters in use are concatenated along their ranks into one stack for each
    module, so that one product serves a whole batch. A stack has no padding, and is the only device
    copy of its members. Cached adapters that are not in use lie apart, and cost a step nothing.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.members: dict[str, int] = {}
        """The keys of the stacked adapters, numbered."""

        self.modules: dict[str, Stack] = {}
        self._copies: dict[str, dict[str, Factors]] = {}
        """Every adapter on the device. Those of members are views of the stacks."""

    def arrange(self, cached: Mapping[str, Weights], used: Set[str]) -> None:
        """Let go of all but the `cached` adapters, and have the `used` ones in the stacks."""
        for key in self._copies.keys() - cached.keys():
            del self._copies[key]
        if used <= self.members.keys() <= cached.keys():
            # Idle members only cost time, so they stay until they are the larger part.
            used_bytes = sum(cached[key].size_bytes for key in used)
            if 2 * used_bytes >= sum(cached[key].size_bytes for key in self.members):
                return
        try:
            self._restack(cached, sorted(used))
        except BaseException:
            self.members, self.modules, self._copies = {}, {}, {}
            raise

    def keep_only(self, cached: Mapping[str, Weights]) -> None:
        """Let go of the other adapters without copying. If one is a member, all members go."""
        if not self.members.keys() <= cached.keys():
            self._copies = {
                key: copy for key, copy in self._copies.items() if key not in self.members
            }
            self.members, self.modules = {}, {}
        for key in self._copies.keys() - cached.keys():
            del self._copies[key]

    def _restack(self, cached: Mapping[str, Weights], keys: list[str]) -> None:
        """Take the old stacks apart and make new ones. Only one module is ever there twice."""
        for path in list(self.modules):
            for key in self.members.keys() & self._copies.keys():
                if path in self._copies[key]:
                    self._copies[key][path] = self._unstacked(key, path, cached[key])
            del self.modules[path]

        copies = [self._copies.setdefault(key, dict(cached[key].modules)) for key in keys]
        layouts: dict[tuple[int, ...], StackLayout] = {}
        for path in {path for copy in copies for path in copy}:
            ranks = tuple(len(copy[path].down) if path in copy else 0 for copy in copies)
            if ranks not in layouts:
                layouts[ranks] = StackLayout(ranks, self._device)
            parts = zip(*(copy[path] for copy in copies if path in copy), strict=True)
            down, up = (torch.cat([factor.to(self._device) for factor in part]) for part in parts)
            self.modules[path] = Stack(down, up, layouts[ranks])
            for copy, span in zip(copies, layouts[ranks].spans, strict=True):
                if path in copy:
                    copy[path] = Factors(down[span], up[span])
        self.members = {key: index for index, key in enumerate(keys)}

    def _unstacked(self, key: str, path: str, weights: Weights) -> Factors:
        """Return a member's factors in memory that is not its stack's."""
        if self._device.type == "cpu":
            return weights.modules[path]
        return Factors(*(factor.clone() for factor in self._copies[key][path]))


class LoRAWorker:
    """The runner's half of adapters: their weights on the device, and applying them in a step."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self._model = model
        self._layers: LoRALayers | None = None
        self._cached: dict[str, Weights] = {}
        self._stacks = Stacks(device)

    def find_layers(self) -> "LoRALayers":
        if not isinstance(self._model, TransformersModel):
            raise UnsupportedAdapterError(
                f"adapters need a transformers model, and not a {type(self._model).__name__}"
            )
        self._layers = self._layers or LoRALayers(self._model.module)
        return self._layers

    def add(self, weights: Weights) -> None:
        """Take an adapter, which is copied to the device when a step first uses it."""
        self._cached[weights.key] = weights

    def remove(self, key: str) -> None:
        del self._cached[key]
        self._stacks.keep_only(self._cached)

    def arrange(self, step: ForwardStep) -> Stacks:
        """Return stacks with a step's adapters, and have its `adapter_ids` name their members."""
        self._stacks.arrange(self._cached, set(step.adapters))
        step.renumber_adapters(self._stacks.members)
        return self._stacks


class FixedStacks:
    """A copy of the stacks for CUDA graphs, whose addresses and shapes outlast their members."""

    def __init__(self, like: Mapping[str, Stack], rank: int) -> None:
        self.rank = rank
        self._layout = layout = StackLayout([rank], next(iter(like.values())).down.device)
        self._members: Mapping[str, int] | None = None
        self.modules = {
            path: Stack(
                down.new_zeros(rank, down.shape[1]), up.new_zeros(rank, up.shape[1]), layout
            )
            for path, (down, up, _) in like.items()
        }

    @classmethod
    def with_room_for(cls, stacks: Stacks, old: "FixedStacks | None") -> "FixedStacks | None":
        """Return a copy that can hold these stacks or the old ones, unless they are too large."""
        rank = 1 << (sum(_largest_ranks(stacks)) - 1).bit_length()
        if rank > _MAX_FIXED_RANK:
            return None
        if old is None:
            return cls(stacks.modules, max(rank, _MIN_FIXED_RANK))
        return cls(old.modules | stacks.modules, max(rank, old.rank))

    def load(self, stacks: Stacks) -> bool:
        """Copy the stacks if their members have changed. Return whether there is room for them."""
        if stacks.members is self._members:
            return True
        ranks = _largest_ranks(stacks)
        if sum(ranks) > self.rank or not stacks.modules.keys() <= self.modules.keys():
            return False
        starts = [0, *accumulate(ranks)]
        self._layout.owners.fill_(_NO_MEMBER)
        for member, rank in enumerate(ranks):
            self._layout.owners.narrow(0, starts[member], rank).fill_(member)
        for path, fixed in self.modules.items():
            fixed.down.zero_()
            fixed.up.zero_()
            if stack := stacks.modules.get(path):
                for start, span in zip(starts, stack.layout.spans, strict=False):
                    rows = slice(start, start + span.stop - span.start)
                    fixed.down[rows], fixed.up[rows] = stack.down[span], stack.up[span]
        self._members = stacks.members
        return True


def _largest_ranks(stacks: Stacks) -> list[int]:
    """Return each member's largest rank in any module."""
    layouts = {stack.layout for stack in stacks.modules.values()}
    by_member = zip(*(layout.spans for layout in layouts), strict=True)
    return [max(span.stop - span.start for span in spans) for spans in by_member]


class LoRALayers:
    """The modules of a model that take adapters. Finding them runs the model once."""

    def __init__(self, module: "PreTrainedModel") -> None:
        self._parts = dict(module.named_modules())
        found = {path: target for path, part in self._parts.items() if (target := _as_target(part))}
        self._rows = _rows_in_trial_pass(module, {path: self._parts[path] for path in found})
        refused = {
            path: reason for path in self._parts if (reason := self._refusal(path, path in found))
        }
        self.targets = Targets(
            {path: found[path] for path in found if path not in refused}, refused
        )

    def wrap(self, paths: Iterable[str]) -> None:
        """Make these modules apply adapters. Steps may be running."""
        for path in paths:
            if not isinstance((part := self._parts[path]).forward, AdaptedForward):
                is_embedding = self.targets.usable[path].is_embedding
                kind = AdaptedEmbedding if is_embedding else AdaptedForward
                vars(part)["forward"] = kind(part, path, is_head=self._rows[path] == {_LOGITS})

    def _refusal(self, path: str, is_target: bool) -> str | None:
        parent, _, name = path.rpartition(".")
        if not is_target:
            return f"it is a {type(self._parts[path]).__name__}"
        if name == "kv_b_proj" and "expand_kv" in vars(self._parts[parent]):
            return None  # It is never called: its factors are folded, like its weight.
        if _EXPERT.search(path):
            return "it gets only the tokens that are routed to it"
        if not self._rows[path]:
            return "the model does not call it"
        if self._rows[path] not in ({_TOKENS}, {_LOGITS}):
            return "it does not map one row for each token"
        return None


def _as_target(part: torch.nn.Module) -> Target | None:
    from transformers.pytorch_utils import Conv1D

    if isinstance(part, torch.nn.Linear):
        return Target(part.weight, part.in_features, part.out_features, is_embedding=False)
    if isinstance(part, Conv1D):
        return Target(part.weight, part.nx, part.nf, is_embedding=False)
    if isinstance(part, torch.nn.Embedding) and (
        type(part) is torch.nn.Embedding or hasattr(part, "embed_scale")
    ):
        return Target(part.weight, part.num_embeddings, part.embedding_dim, is_embedding=True)
    return None


def _rows_in_trial_pass(
    module: "PreTrainedModel", parts: dict[str, torch.nn.Module]
) -> defaultdict[str, set[int | None]]:
    """Return the rows of each call of each part, or None where they are not a plain list."""
    rows: defaultdict[str, set[int | None]] = defaultdict(set)
    thread = threading.get_ident()

    def note(path: str, part: torch.nn.Module, args: tuple[Any, ...], output: object) -> None:
        if threading.get_ident() == thread:  # Another engine may be running the same module.
            shape = output.shape[:-1] if args and isinstance(output, torch.Tensor) else ()
            rows[path].add(shape[-1] if shape and shape[:-1] in ((), (1,)) else None)

    tokens = torch.arange(_TOKENS, device=module.device)
    with ExitStack() as hooks:
        for path, part in parts.items():
            hooks.enter_context(part.register_forward_hook(partial(note, path)))
        forward_packed(module, _NoCacheHandler(), tokens, tokens, tokens[-_LOGITS:])
    return rows


class _NoCacheHandler:
    """Gives each layer an output of the right shape, without a cache."""

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor | None, options: dict[str, Any]
    ) -> torch.Tensor:
        return q.new_zeros(
            q.shape[2], q.shape[1], options["value_dim"] if v is None else v.shape[3]
        )

    def mix(self, mixer: Mixer, hidden: torch.Tensor) -> torch.Tensor:
        return mixer.run(hidden)[0]

    def index(
        self, indexer: IndexerForward, arguments: Arguments, tensors: Sequence[torch.Tensor]
    ) -> tuple[int, torch.Tensor]:
        indexer.call_from_start(arguments, tensors, None)
        return 0, tensors[0].new_zeros((1, 1), dtype=torch.int32)
