"""Finds the modules of a transformers model that take adapters, and applies adapters to them.

An adapter belongs to some of a step's tokens, so a module can take one only if it is known which
token each row of its input is. A trial pass shows which modules get a row for each token, and which
a row for each wanted logit.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from kvgrove.cache.forward import ForwardStep
from kvgrove.errors import UnsupportedAdapterError
from kvgrove.lora.dora import Scales, find_scales
from kvgrove.lora.experts import AdaptedExperts, expert_parameters, gives_same_output
from kvgrove.lora.stacks import Stacks
from kvgrove.lora.targets import ModulePaths, Target, Targets, is_router
from kvgrove.lora.towers import adapted_copy
from kvgrove.lora.weights import Weights
from kvgrove.models.cpu_linear import PackedForward
from kvgrove.models.determinism import refuse_adapter
from kvgrove.models.hf import TransformersModel, forward_packed
from kvgrove.models.image_text import tower_paths
from kvgrove.models.indexer import Arguments, IndexerForward
from kvgrove.models.lora import AdaptedEmbedding, AdaptedForward, AdaptedModule, as_tuple
from kvgrove.models.peft_layers import is_peft_layer
from kvgrove.models.protocol import Model
from kvgrove.models.quantized_layers import is_quantized
from kvgrove.models.recurrent import Mixer

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TOKENS, _LOGITS = 7, 3
_EXPERT = re.compile(r"\bexperts\.")


class LoRAWorker:
    """The runner's half of adapters: their weights on the device, and applying them in a step."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self._model = model
        self._layers: LoRALayers | None = None
        self._cached: dict[str, Weights] = {}
        self._stacks = Stacks(device, self._find_scales)
        self._towers: dict[str, PreTrainedModel] = {}
        self._weights_version = 0

    def find_layers(self) -> "LoRALayers":
        if not isinstance(self._model, TransformersModel):
            raise UnsupportedAdapterError(
                f"adapters need a transformers model, and not a {type(self._model).__name__}"
            )
        self._layers = self._layers or LoRALayers(self._model.module, self._model.dtype)
        return self._layers

    def check(self, weights: Weights) -> None:
        """Refuse an adapter that fits the model, but not the engine's options."""
        model = self._model
        if isinstance(model, TransformersModel) and model.is_deterministic and model.fused:
            refuse_adapter(model.fused.targets, weights.modules, weights.overrides)

    def add(self, weights: Weights) -> None:
        """Take an adapter, which is copied to the device when a step first uses it."""
        self._cached[weights.key] = weights

    def remove(self, key: str) -> None:
        del self._cached[key]
        self._towers.pop(key, None)
        self._stacks.keep_only(self._cached)

    def arrange(self, step: ForwardStep) -> Stacks:
        """Return stacks with a step's adapters, and have its `adapter_ids` name their members."""
        self._follow_weights()
        self._stacks.arrange(self._cached, set(step.adapters))
        step.renumber_adapters(self._stacks.members)
        return self._stacks

    def with_towers(
        self, key: str | None, stock: "PreTrainedModel"
    ) -> "tuple[str, PreTrainedModel] | None":
        """Return the digest of an adapter's tower weights, and a copy of `stock` that has them."""
        if key is None or (towers := self._cached[key].towers) is None:
            return None
        self._follow_weights()
        if key not in self._towers:
            targets = self.find_layers().targets.tower_linears
            self._towers[key] = adapted_copy(stock, towers, targets)
        return towers.key, self._towers[key]

    def _follow_weights(self) -> None:
        """Drop what depends on the model's weights, if they have changed."""
        if (version := getattr(self._model, "weights_version", 0)) != self._weights_version:
            self._weights_version = version
            self._stacks.forget_scales()
            self._towers.clear()

    def _find_scales(self, weights: Weights) -> dict[str, Scales]:
        return find_scales(weights, self.find_layers().targets.usable) if weights.magnitudes else {}


class _Call(NamedTuple):
    """One call of a module in the trial pass."""

    rows: int | None
    """Those of its output, or `None` if that is not a plain list of rows."""

    outer_sizes: tuple[int, ...] | None
    """For each output, the product of the dimensions before that of the tokens, if one is that."""

    takes_expert_factors: bool


class LoRALayers:
    """The modules of a model that take adapters. Finding them runs the model once."""

    def __init__(self, module: "PreTrainedModel", dtype: torch.dtype) -> None:
        self._parts = parts = dict(module.named_modules())
        found = {path: target for path in parts if (target := _as_target(parts[path], dtype))}
        watched = {path: part for path, part in parts.items() if path in found or _is_leaf(part)}
        self._calls = _calls_in_trial_pass(module, watched)
        refused = {path: reason for path in parts if (reason := self._refusal(path, path in found))}
        paths, roots = ModulePaths(module), tuple(f"{path}." for path in tower_paths(module))
        towers = {
            path
            for path in parts
            if (f"{path}.".startswith(roots) or paths.is_tower_name(path)) and not self._calls[path]
        }
        self.targets = Targets(
            paths,
            parts,
            module.get_input_embeddings(),
            module.get_output_embeddings(),
            usable={path: found[path] for path in found if path not in refused},
            refused=refused,
            fixed={path: reason for path in parts if (reason := self._why_fixed(path))},
            experts={
                path
                for path in watched
                if {call.takes_expert_factors for call in self._calls[path]} == {True}
            },
            towers=towers,
            tower_linears={
                path: found[path] for path in towers if isinstance(parts[path], torch.nn.Linear)
            },
            tied=_tied(found),
        )

    def wrap(self, paths: Iterable[str]) -> None:
        """Make these modules apply adapters. Steps may be running."""
        for path in paths:
            if not isinstance((part := self._parts[path]).forward, AdaptedForward):
                vars(part)["forward"] = self._new_forward(path)

    def _new_forward(self, path: str) -> AdaptedForward:
        common = self._parts[path], path, self._rows(path) == {_LOGITS}
        if target := self.targets.usable.get(path):
            return AdaptedEmbedding(*common) if target.is_embedding else AdaptedForward(*common)
        kind = AdaptedExperts if path in self.targets.experts else AdaptedModule
        return kind(*common, next(iter(self._calls[path])).outer_sizes or ())

    def _rows(self, path: str) -> set[int | None]:
        return {call.rows for call in self._calls[path]}

    def _is_folded(self, path: str) -> bool:
        parent, _, name = path.rpartition(".")
        return name == "kv_b_proj" and "expand_kv" in vars(self._parts[parent])

    def _refusal(self, path: str, is_target: bool) -> str | None:
        if is_peft_layer(self._parts[path]):
            return (
                "the engine runs PEFT's own layer there, with the adapters that it was made with "
                "(make it inside disable_adapter(), or follow those with update_weights)"
            )
        if not is_target:
            return f"it is a {type(self._parts[path]).__name__}"
        if self._is_folded(path):
            return None  # It is never called: its factors are folded, like its weight.
        if reason := self._why_unrouted(path):
            return reason
        if self._rows(path) not in ({_TOKENS}, {_LOGITS}):
            return "it does not map one row for each token"
        return None

    def _why_unrouted(self, path: str) -> str | None:
        if _EXPERT.search(path):
            return "it gets only the tokens that are routed to it"
        return None if self._calls[path] else "the model does not call it"

    def _why_fixed(self, path: str) -> str | None:
        part = self._parts[path]
        if not _is_leaf(part) or isinstance(part, torch.nn.Conv1d):
            return f"a {type(part).__name__} does not treat each token alone"
        if is_quantized(part):
            return "it is quantized"
        if self._is_folded(path):
            return "it is folded into attention"
        if _is_patched(part):
            return "its forward is patched"
        if reason := self._why_unrouted(path):
            return reason
        sizes = {call.outer_sizes for call in self._calls[path]}
        return None if len(sizes) == 1 and None not in sizes else "its rows are not the tokens"


def _is_leaf(part: torch.nn.Module) -> bool:
    """Return whether a module has parameters, and is a router or has no others below it."""
    has_own = next(part.parameters(recurse=False), None) is not None
    has_more = any(True for child in part.children() for _ in child.parameters())
    return has_own and (is_router(part) or not has_more)


def _is_patched(part: torch.nn.Module) -> bool:
    return "forward" in vars(part) and not isinstance(part.forward, PackedForward | AdaptedForward)


def _as_target(part: torch.nn.Module, dtype: torch.dtype) -> Target | None:
    """`dtype` is the model's, in which a quantized layer computes."""
    from transformers.pytorch_utils import Conv1D

    if isinstance(weight := getattr(part, "weight", None), torch.Tensor) and not is_quantized(part):
        dtype = weight.dtype
    if isinstance(part, torch.nn.Linear):
        sizes = part.in_features, part.out_features
        return Target(part, *sizes, dtype, is_embedding=False, is_transposed=False)
    if isinstance(part, Conv1D):
        return Target(part, part.nx, part.nf, dtype, is_embedding=False, is_transposed=True)
    if isinstance(part, torch.nn.Embedding) and (
        type(part) is torch.nn.Embedding or hasattr(part, "embed_scale")
    ):
        sizes = part.num_embeddings, part.embedding_dim
        return Target(part, *sizes, dtype, is_embedding=True, is_transposed=True)
    return None


def _tied(targets: Mapping[str, Target]) -> dict[str, set[str]]:
    owners: defaultdict[int, set[str]] = defaultdict(set)
    for path, target in targets.items():
        if isinstance(weight := getattr(target.module, "weight", None), torch.nn.Parameter):
            owners[id(weight)].add(path)
    return {path: paths for paths in owners.values() if len(paths) > 1 for path in paths}


def _calls_in_trial_pass(
    module: "PreTrainedModel", parts: dict[str, torch.nn.Module]
) -> defaultdict[str, set[_Call]]:
    calls: defaultdict[str, set[_Call]] = defaultdict(set)
    thread = threading.get_ident()

    def note(path: str, part: torch.nn.Module, args: tuple[Any, ...], output: object) -> None:
        if threading.get_ident() == thread:  # Another engine may be running the same module.
            calls[path].add(_as_call(part, args, output))

    tokens = torch.arange(_TOKENS, device=module.device)
    with ExitStack() as hooks:
        for path, part in parts.items():
            hooks.enter_context(part.register_forward_hook(partial(note, path)))
        forward_packed(module, _NoCacheHandler(), tokens, tokens, tokens[-_LOGITS:])
    return calls


def _as_call(part: torch.nn.Module, args: tuple[Any, ...], output: object) -> _Call:
    outputs = as_tuple(output)
    if not args or not all(isinstance(each, torch.Tensor) for each in outputs):
        return _Call(None, None, takes_expert_factors=False)
    shapes = [each.shape[:-1] for each in outputs]
    is_list = not isinstance(output, tuple) and shapes[0] and shapes[0][:-1] in ((), (1,))
    rows = shapes[0][-1] if is_list else None
    count, outer_sizes = _LOGITS if rows == _LOGITS else _TOKENS, None
    if all(shape.count(count) == 1 for shape in shapes):
        outer_sizes = tuple(prod(shape[: shape.index(count)]) for shape in shapes)
    # The first of the experts' inputs has a row for each token, or for each expert and token.
    is_experts = bool(expert_parameters(part)) and len(args[0]) % _TOKENS == 0
    is_same = is_experts and not _is_patched(part) and gives_same_output(part, args, output)
    return _Call(rows, outer_sizes, is_same)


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
