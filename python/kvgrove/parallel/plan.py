"""Divides a model among ranks, as transformers' `tp_plan` and `ep_plan` say.

transformers would apply those with DTensors on its default process group. Here each parameter
becomes a plain tensor with one rank's part, and hooks make the collectives. Hooks run outside a
module's `forward`, so an adapter's product joins the partial sum before the ranks add theirs up.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from kvgrove.errors import UnsupportedModelError
from kvgrove.models.recurrent import find_mixers
from kvgrove.parallel.collectives import Collectives

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_REPLICATED = {"replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj", "local_params"}
_COLUMNS = {"colwise", "unit_colwise", "colwise_gather_output"}
_ROWS = {"rowwise", "rowwise_split_input"}
_EXPERTS = "ep_dispatch_experts"


class Split(NamedTuple):
    """How the ranks share a weight: each has a range of one dimension."""

    dim: int | None
    """`None` stands for a bias that is added to a sum over the ranks, which only rank 0 has."""

    ranges: tuple[range, ...] = ()

    @classmethod
    def of(cls, dim: int, length: int, size: int, parts: int | None = None) -> "Split":
        """Cut a dimension into `parts`, by default one for each rank. Neighbours share one."""
        parts = parts or size
        own = (rank * parts // size for rank in range(size))
        return cls(dim, tuple(range(n * length // parts, (n + 1) * length // parts) for n in own))

    def take(self, tensor: torch.Tensor, rank: int, dim: int | None = None) -> torch.Tensor:
        """Return a rank's part of a weight, or of a tensor that has its ranges along `dim`."""
        if self.dim is None:
            return torch.zeros_like(tensor) if rank else tensor
        own = self.ranges[rank]
        return tensor.narrow(self.dim if dim is None else dim, own.start, len(own))

    def join(self, parts: list[torch.Tensor]) -> torch.Tensor:
        """Return the whole weight, given each rank's part."""
        if self.dim is None:
            return parts[0]
        return torch.cat(list(dict(zip(self.ranges, parts, strict=True)).values()), self.dim)


class ShardPlan(NamedTuple):
    styles: dict[str, str]
    """transformers' name for the way in which a module is divided, by its path."""

    splits: dict[str, Split]
    """By each name of a parameter. Every rank has the others whole."""

    def take(self, name: str, tensor: torch.Tensor, rank: int) -> torch.Tensor:
        return self.splits[name].take(tensor, rank) if name in self.splits else tensor


def plan_shards(module: "PreTrainedModel", size: int) -> ShardPlan:
    """Return how `size` ranks share a module, or raise `UnsupportedModelError`."""
    if not getattr(module.base_model, "tp_plan", None) and len(module.tp_plan or ()) <= 1:
        raise UnsupportedModelError("transformers has no plan for its tensor parallelism")
    plan = ShardPlan({}, {})
    for path, part, style in _styled(module):
        if splits := _splits_of(module, path, part, style, size):
            plan.styles[path] = style
            plan.splits.update({f"{path}.{name}": split for name, split in splits.items()})
    for name, weight in module.named_parameters():  # Such as an attention sink for each head.
        if (own := module.tp_plan.get(_pattern(name))) == "colwise" and weight.ndim == 1:
            plan.splits[name] = Split.of(0, len(weight), size)
        elif own not in (None, *_REPLICATED) and name not in plan.splits:
            raise UnsupportedModelError(f"its plan divides {name} as {own!r}, which kvgrove lacks")
    _replicate_unequal_ties(module, plan)
    return plan


def _pattern(path: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".*", path)


def _styled(module: "PreTrainedModel") -> Iterator[tuple[str, Any, str]]:
    """Yield the modules that the plans divide. Mixers and indexers stay whole."""
    mixers = {mixer.module for mixer in find_mixers(module)}
    whole = tuple(
        f"{path}."
        for path, part in module.named_modules()
        if part in mixers or path.endswith((".indexer", ".compressor"))
    )
    styles = module.tp_plan | (module.ep_plan or {})
    for path, part in module.named_modules():
        style = styles.get(path) or styles.get(_pattern(path))
        if style and style not in _REPLICATED and not f"{path}.".startswith(whole):
            yield path, part, style


def _splits_of(
    module: "PreTrainedModel", path: str, part: Any, style: str, size: int
) -> dict[str, Split]:
    weights = dict(part.named_parameters(recurse=False))
    if style == _EXPERTS and hasattr(part, "_is_expert_parallel"):
        count = part.num_experts
        if count < size:
            return {}
        pattern = _pattern(path)
        divided = [name for name in weights if f"{pattern}.{name}" in module.ep_plan]
        return dict.fromkeys(divided, Split.of(0, count, size))
    if style == "embedding_rowwise" and isinstance(part, torch.nn.Embedding):
        return {"weight": Split.of(0, part.num_embeddings, size)}
    if style == "embedding_colwise" and isinstance(part, torch.nn.Embedding):
        return {"weight": Split.of(1, part.embedding_dim, size)}
    if style not in _COLUMNS | _ROWS or type(part) is not torch.nn.Linear:
        raise UnsupportedModelError(
            f"its plan divides {path}, a {type(part).__name__}, as {style!r}, which kvgrove lacks"
        )
    if style in _ROWS:
        splits = {"weight": Split.of(1, part.in_features, size), "bias": Split(None)}
        return {name: splits[name] for name in weights}
    parts = size if style == "colwise_gather_output" else _head_parts(module, path, size)
    return dict.fromkeys(weights, Split.of(0, part.out_features, size, parts))


def _head_parts(module: "PreTrainedModel", path: str, size: int) -> int:
    """Return into how many parts a projection's outputs are cut, so that no head is."""
    parent_path, _, name = path.rpartition(".")
    parent: Any = module.get_submodule(parent_path)
    if not re.search("attention|attn", type(parent).__name__, re.IGNORECASE):
        return size
    head_dim = getattr(parent, "head_dim", None)
    if name in ("k_proj", "v_proj") and head_dim:
        heads = parent.k_proj.out_features // head_dim
        if heads % size and size % heads:
            raise UnsupportedModelError(
                f"its {heads} KV heads are neither a multiple nor a divisor of "
                f"tensor_parallel_size={size}"
            )
        return min(heads, size)
    index, config = getattr(parent, "layer_idx", None), module.config.get_text_config()
    heads = (config if index is None else config.per_layer_config[index]).num_attention_heads
    if heads % size:
        raise UnsupportedModelError(
            f"its {heads} attention heads are no multiple of tensor_parallel_size={size}"
        )
    return size


def _replicate_unequal_ties(module: "PreTrainedModel", plan: ShardPlan) -> None:
    """Leave a tied weight whole, unless all its modules divide it alike."""
    names: dict[int, list[str]] = {}
    for name, weight in module.named_parameters(remove_duplicate=False):
        names.setdefault(id(weight), []).append(name)
    for tied in names.values():
        for name in tied if len(set(map(plan.splits.get, tied))) > 1 else ():
            path = name.rpartition(".")[0]
            plan.styles.pop(path, None)
            for key in "weight", "bias":
                plan.splits.pop(f"{path}.{key}", None)


def apply_plan(module: torch.nn.Module, plan: ShardPlan, collectives: Collectives) -> None:
    """Give a module on the meta device one rank's weights, not yet filled, and its collectives."""
    rank, device = collectives.rank, collectives.device
    own: dict[torch.Tensor, torch.nn.Parameter] = {}
    for name, weight in list(module.named_parameters(remove_duplicate=False)):
        if weight not in own:
            shape = plan.take(name, weight, rank).shape
            empty = torch.empty(shape, dtype=weight.dtype, device=device)
            own[weight] = torch.nn.Parameter(empty, requires_grad=False)
        path, _, key = name.rpartition(".")
        module.get_submodule(path).register_parameter(key, own[weight])
    module.to(device)
    for path, style in plan.styles.items():
        part: Any = module.get_submodule(path)
        names = (f"{path}.{name}" for name, _ in part.named_parameters(recurse=False))
        _add_collectives(part, style, next(filter(None, map(plan.splits.get, names))), collectives)


def _add_collectives(part: Any, style: str, split: Split, collectives: Collectives) -> None:
    own = split.ranges[collectives.rank]
    if isinstance(part, torch.nn.Linear):
        part.out_features, part.in_features = part.weight.shape
    elif isinstance(part, torch.nn.Embedding):
        (part.num_embeddings, part.embedding_dim), part.padding_idx = part.weight.shape, None

    if style == "rowwise_split_input":
        part.register_forward_pre_hook(partial(_split_input, own))
    elif style == "embedding_rowwise":
        vocabulary = _VocabularyShard(own)
        part.register_forward_pre_hook(vocabulary.localize)
        part.register_forward_hook(vocabulary.mask)
    elif style == _EXPERTS:
        part.num_experts, part._is_expert_parallel = len(own), True  # noqa: SLF001
        part.register_forward_pre_hook(partial(_route_to_own_experts, own), with_kwargs=True)

    if style in ("colwise_gather_output", "embedding_colwise"):
        widths = list(map(len, split.ranges))
        part.register_forward_hook(lambda _, __, output: collectives.all_gather(output, widths))
    elif style not in _COLUMNS:
        part.register_forward_hook(lambda _, __, output: collectives.all_reduce(output))


def _split_input(own: range, _: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return inputs[0][..., own.start : own.stop]


def _route_to_own_experts(
    own: range, _: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[torch.Tensor, ...], dict[str, Any]]:
    """Renumber the experts. transformers skips the number after the last, which others get."""
    hidden, chosen, weights = (*args, *kwargs.values())
    is_foreign = (chosen < own.start) | (chosen >= own.stop)
    chosen = (chosen - own.start).masked_fill_(is_foreign, len(own))
    return (hidden, chosen, weights.masked_fill(is_foreign, 0)), {}


class _VocabularyShard:
    """The hooks of an embedding that has only some tokens' rows, and gives zeros for the others."""

    def __init__(self, own: range) -> None:
        self._own = own

    def localize(self, _: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        self._is_foreign = (inputs[0] < self._own.start) | (inputs[0] >= self._own.stop)
        return (inputs[0] - self._own.start).masked_fill_(self._is_foreign, 0)

    def mask(self, _: torch.nn.Module, __: object, output: torch.Tensor) -> torch.Tensor:
        return output.masked_fill(self._is_foreign[..., None], 0)
