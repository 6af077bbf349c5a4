"""Run an indexer's or a compressor's own `forward` on keys that the cache keeps.

Such a module makes its keys, hands them to `Cache.update_compressed_states`, gets all the earlier
ones back, and scores those. It takes a batch of equally long rows, and a step is not one. So it
first runs on the whole step, only as far as that call, and its keys are stored. Then it runs on
each `QueryBatch`, with a cache that returns the stored keys.

A module that pools its keys runs once more in between. What it pools, its *tail*, is stored for
each token in a window, from which any position can resume.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from kvgrove.cache.forward import ForwardStep
from kvgrove.errors import UnsupportedModelError
from kvgrove.layers import Indexer
from kvgrove.models.lora import regrouped


class Arguments:
    """A call without its mask, its cache and its tensors, which have a row for each token."""

    def __init__(self, leaves: list[Any], structure: Any) -> None:
        self._structure = structure
        self._leaves = [torch.Tensor if isinstance(x, torch.Tensor) else x for x in leaves]

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is torch.Tensor else leaf for leaf in self._leaves]
        return dict(tree_unflatten(leaves, self._structure))


class Update(NamedTuple):
    """The arguments of `update_compressed_states` that matter here."""

    keys: torch.Tensor
    group_size: int
    groups: torch.Tensor | None
    """`[rows, keys, tokens, width]`: what each key was pooled from. Its own group comes last."""


class Stopped(Exception):
    """Ends a module's `forward` once it has made its keys."""


class _Cache:
    """All that a module may use of transformers' `Cache`."""

    def __init__(self, answer: Callable[[Update], torch.Tensor], tail: torch.Tensor | None) -> None:
        self._answer = answer
        self._tail = tail
        self.updates: list[Update] = []

    def get_compression_tail(self, layer_idx: int, name: str = "") -> torch.Tensor | None:
        return self._tail

    def update_compressed_states(
        self,
        states: torch.Tensor,
        layer_idx: int,
        attention_mask: torch.Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "",
        tail: torch.Tensor | None = None,
        groups: torch.Tensor | None = None,
    ) -> torch.Tensor:
        self.updates.append(Update(states, group_size, groups))
        return self._answer(self.updates[-1])


class StableTopK(torch.overrides.TorchFunctionMode):
    """Gives equal scores to the earlier key.

    `topk` decides ties by the width of its input, so a hit or a batch mate would change the answer.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (_stable_topk if func in (torch.topk, torch.Tensor.topk) else func)(
            *args, **(kwargs or {})
        )


def _stable_topk(
    scores: torch.Tensor, /, k: int, dim: int = -1, largest: bool = True, **_: bool
) -> Any:
    values, indices = scores.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))


class IndexerForward:
    """One module's own `forward`, as a function of a step. `describe` must come first."""

    layers: tuple[Indexer, ...]
    """What it keeps. The keys come last, and the tail, if it pools them, first."""

    width: int
    """The most indices that it selects for a token."""

    def __init__(self, module: Any, *, selects: str | None) -> None:
        self.module = module
        self.name = type(module).__name__
        self.forward = module.forward
        self.selects = selects
        """An indexer returns `"positions"` or `"entries"`. A compressor only stores its keys."""

        self._names = list(inspect.signature(type(module).forward).parameters)[1:]

    def split(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Arguments, list[torch.Tensor]]:
        """Return a call on a packed row, and its tensors, each `[tokens, ...]`."""
        named = dict(zip(self._names, args, strict=False)) | kwargs
        own = {name: x for name, x in named.items() if name not in ("attention_mask", "cache")}
        leaves, structure = tree_flatten(own)
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        shapes = {tensor.shape[:2] for tensor in tensors}
        if len(shapes) != 1 or len(shape := shapes.pop()) != 2 or shape[0] != 1:
            raise UnsupportedModelError(f"its {self.name} takes more than a row for each token")
        return Arguments(leaves, structure), [tensor[0] for tensor in tensors]

    def describe(self, arguments: Arguments, tensors: Sequence[torch.Tensor]) -> None:
        """Learn `layers` and `width` from a short row, or refuse the module."""
        row, counts = [tensor[None] for tensor in tensors], _counts_from_zero(tensors[0])
        keys, group_size, groups = self._run_until_update(arguments, row, counts)
        if keys.shape[:-1] != (1, -(-len(tensors[0]) // group_size)):
            raise UnsupportedModelError(f"its {self.name} does not keep one vector for each key")
        self.layers, self.width = (Indexer(keys.shape[2], keys.dtype),), 0
        if group_size > 1:
            if groups is None or groups.ndim != 4 or groups.shape[2] % group_size:
                raise UnsupportedModelError(f"its {self.name} does not say what it pools")
            tail = Indexer(groups.shape[3], groups.dtype, window=groups.shape[2])
            self.layers = tail, *Indexer.pooled(keys.shape[2], keys.dtype, group_size)
        if self.selects:
            cache = _Cache(lambda update: update.keys, None)
            indices = self.call_from_start(arguments, tensors, cache)
            if (
                len(cache.updates) != 1
                or not isinstance(indices, torch.Tensor)
                or indices.shape[:-1] != row[0].shape[:2]
                or indices.dtype not in (torch.int32, torch.int64)
            ):
                raise UnsupportedModelError(
                    f"its {self.name} does not select one list of keys for each token"
                )
            self.width = max(indices.shape[2], getattr(self.module, "index_topk", 0))

    def call(
        self,
        arguments: Arguments,
        tensors: Sequence[torch.Tensor],
        counts: torch.Tensor,
        cache: object,
    ) -> Any:
        """Run on `[rows, length, ...]` tensors. `counts` is the running number of tokens."""
        return self.forward(**arguments.with_tensors(tensors), attention_mask=counts, cache=cache)

    def call_from_start(
        self, arguments: Arguments, tensors: Sequence[torch.Tensor], cache: object
    ) -> Any:
        """Run on `[tokens, ...]` tensors, as on one whole sequence."""
        row = [tensor[None] for tensor in tensors]
        return self.call(arguments, row, _counts_from_zero(tensors[0]), cache)

    def run_packed(
        self, first_layer: int, arguments: Arguments, step: ForwardStep, *tensors: torch.Tensor
    ) -> torch.Tensor:
        """Store a step's keys, and return the `[tokens, width]` indices that the module selects."""
        self.store(first_layer, arguments, step, tensors)
        selected = tensors[0].new_full((len(tensors[0]), self.width), -1, dtype=torch.int32)
        if not self.selects:
            return selected
        layer, sparse = first_layer + len(self.layers) - 1, step.sparse()
        for tokens, context in sparse.batches(self.layers[-1].group_size):
            keys = sparse.keys_before(layer, tokens, context)
            # Shorter rows are padded on the left, as in stock's batches.
            padding = context - 1 - sparse.positions[tokens[:, -1:]]
            counts = (torch.arange(context + 1, device=tokens.device) - padding).clamp(min=0)
            cache = _Cache(lambda _, keys=keys: keys, None)  # type: ignore[misc]
            with regrouped(tokens), StableTopK():
                indices = self.call(arguments, [x[tokens] for x in tensors], counts, cache)
            if self.selects == "positions":
                indices = (indices - padding[..., None]).clamp(min=-1)
            selected[tokens, : indices.shape[2]] = indices.int()
        return selected

    def store(
        self,
        first_layer: int,
        arguments: Arguments,
        step: ForwardStep,
        tensors: Sequence[torch.Tensor],
    ) -> None:
        row, counts = [tensor[None] for tensor in tensors], _counts_from_zero(tensors[0])
        keys, size, groups = self._run_until_update(arguments, row, counts)
        if size == 1 or groups is None:
            step.write(first_layer, keys[0])
            return

        step.write(first_layer, groups[0, :, -size:].flatten(0, 1)[: len(tensors[0])])
        sparse, pooled = step.sparse(), keys.new_empty(len(tensors[0]), keys.shape[2])
        in_tail = torch.arange(size - groups.shape[2], size, device=keys.device)
        for tokens, _ in sparse.batches(None):
            positions = sparse.positions[tokens]
            starts = positions[:, :1]
            earlier = starts - starts % size + in_tail
            earlier.masked_fill_(earlier >= starts, -1)
            tail = sparse.gather(first_layer, tokens[:, 0], earlier)
            counts = torch.cat((starts, positions + 1), dim=1)
            with regrouped(tokens):
                new = self._run_until_update(arguments, [x[tokens] for x in tensors], counts, tail)
            # The last group may be unfinished and have no key, which `write` does not ask for.
            own = (positions // size - starts // size).clamp(max=new.keys.shape[1] - 1)
            pooled[tokens] = new.keys.take_along_dim(own[..., None], dim=1)
        step.write(first_layer + 2, pooled)

    def _run_until_update(
        self,
        arguments: Arguments,
        tensors: Sequence[torch.Tensor],
        counts: torch.Tensor,
        tail: torch.Tensor | None = None,
    ) -> Update:
        cache = _Cache(_stop, tail)
        try:
            self.call(arguments, tensors, counts, cache)
        except Stopped:
            return cache.updates[0]
        raise UnsupportedModelError(f"its {self.name} does not keep its keys in a Cache")


def _stop(_: Update) -> torch.Tensor:
    raise Stopped


def _counts_from_zero(tokens: torch.Tensor) -> torch.Tensor:
    return torch.arange(len(tokens) + 1, device=tokens.device)[None]
