"""A step's access to `Indexer` layers, and its attention to selected tokens.

A pooled key is known only once its group's last token is. By then the group's earlier slots may be
shared with other sequences, so the key cannot go there. Instead, each token of the *next* group
stores one slice of it, and until they all have, it is read from the small window that
`Indexer.pooled` puts beside the layer. So every slot depends only on the tokens up to its own, as K
and V do, and pooling needs nothing of hits, beams, drafts or tiers.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias, cast

import torch

from kvgrove import checks
from kvgrove.cache.inputs import require_dense
from kvgrove.cache.metadata import AttentionMetadata
from kvgrove.cache.slot_mapping import SlotMapping
from kvgrove.errors import ArgumentTypeError, InvalidArgumentError
from kvgrove.kernels.sparse import attend_gathered, read_kv, read_vectors, write_vectors
from kvgrove.layers import Attention, Indexer, Latent, token_elements
from kvgrove.storage.pool import KVPool

if TYPE_CHECKING:
    from kvgrove.cache.step_layers import LayerHooks

Scorer: TypeAlias = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""From `[runs, length]` tokens and their runs' `[runs, n, dim]` keys to `[runs, length, n]`."""

_MAX_TOP_K = 1 << 16

_MAX_GATHERED = {"cpu": 1 << 22, "cuda": 1 << 26}
"""The most numbers of K, V and scores that attention holds at once, unless one query has more."""


class SparseStep(SlotMapping):
    """Does the work of `ForwardStep.select`, `gather`, and `attend` with a selection."""

    def __init__(self, metadata: AttentionMetadata, pool: KVPool) -> None:
        super().__init__(metadata, pool)
        self._tokens = torch.arange(len(metadata.tokens), device=pool.device)
        self._written: set[int] = set()
        self.non_finite_flags: torch.Tensor | None = None
        """`[tokens]`: whether an indexer was given a NaN or an infinity for each."""

    def indexer(self, layer: int) -> Indexer:
        index = self._pool.checked_index(layer)
        if not isinstance(found := self._pool.layers[index], Indexer):
            raise InvalidArgumentError(f"layer {index} is not an Indexer")
        return found

    def _public_indexer(self, layer: int) -> Indexer:
        indexer, later = self.indexer(layer), self._pool.layers[layer + 1 : layer + 2]
        if any(isinstance(each, Indexer) and each.group_size > 1 for each in later):
            raise InvalidArgumentError(
                f"layer {layer} is the first of Indexer.pooled, so use layer {layer + 1} instead"
            )
        return indexer

    def _checked_keys(self, layer: int, k: object, v: object) -> torch.Tensor:
        indexer = self._public_indexer(layer)
        if v is not None:
            raise InvalidArgumentError(f"layer {layer} is an Indexer, which takes no v")
        keys = self._checked_rows("k", k, (indexer.dtype,))
        if keys.shape[1] != indexer.dim:
            raise InvalidArgumentError(
                f"k has the shape {tuple(keys.shape)}, not [tokens, dim] = "
                f"{(len(keys), indexer.dim)}"
            )
        return keys

    def checked_indices(self, indices: object) -> torch.Tensor:
        return self._checked_rows("indices", indices, (torch.int32, torch.int64))

    def write(self, layer: int, k: object, v: object, hooks: "LayerHooks | None") -> range:
        """Store each token's key, or each whole group's. Return the layers that this fills."""
        keys, group_size = self._checked_keys(layer, k, v), self.indexer(layer).group_size
        layers = range(layer - (group_size > 1), layer + 1)
        if hooks is not None:
            for each in layers:
                hooks.before_layer(each)
        if group_size > 1:
            offsets = self.positions % group_size
            keys = keys.masked_fill((offsets < group_size - 1)[:, None], 0)
            self._store(layer - 1, keys)
            previous_ends = (self.positions - offsets - 1)[:, None]
            previous = self.gather(layer - 1, self._tokens, previous_ends)[:, 0]
            padded = torch.nn.functional.pad(previous, (0, -keys.shape[1] % group_size))
            keys = padded.unflatten(1, (group_size, -1))[self._tokens, offsets]
        self._store(layer, keys)
        if hooks is not None:
            for each in layers:
                hooks.after_layer(each)
        return layers

    def gather(self, layer: int, tokens: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        """Return `[n, m, dim]` keys for `[n]` tokens, with zeros where a token does not see one."""
        return self._read(layer, tokens, indices, self._sees(layer, tokens, indices))

    def _read(
        self, layer: int, tokens: torch.Tensor, indices: torch.Tensor, is_seen: torch.Tensor
    ) -> torch.Tensor:
        indexer, location = self.indexer(layer), self._pool.locations[layer]
        own, size = self.positions[tokens, None], indexer.group_size
        if size == 1:
            slots = self.slots(location.group, tokens, torch.where(is_seen, indices, own))
            keys = read_vectors(location.pages, slots, indexer.dim)
        else:
            slices = (indices[..., None] + 1) * size + torch.arange(size, device=indices.device)
            slots = self.slots(location.group, tokens, slices.flatten(1).clamp(min=0).minimum(own))
            keys = read_vectors(location.pages, slots, -(-indexer.dim // size))
            keys = keys.unflatten(1, (-1, size)).flatten(2)[..., : indexer.dim]
            newest = (own + 1) // size - 1
            unsliced = self.gather(layer - 1, tokens, (newest + 1) * size - 1)
            keys = torch.where((indices == newest)[..., None], unsliced, keys)
        return keys.masked_fill_(~is_seen[..., None], 0)

    def gather_for_all(self, layer: int, indices: torch.Tensor) -> torch.Tensor:
        return self.gather(
            self._readable(layer), self._tokens, self.checked_indices(indices).long()
        )

    def keys_before(self, layer: int, tokens: torch.Tensor, context: int) -> torch.Tensor:
        """Return all the keys that each run of a `QueryBatch` sees, padded with zeros."""
        indexer, last = self.indexer(layer), tokens[:, -1]
        count = -(-context // indexer.group_size)
        indices = torch.arange(count, device=tokens.device).expand(len(tokens), -1)
        is_seen = self._sees(layer, last, indices)
        if indexer.window:  # The run's earlier tokens see further back than its last.
            first = self.positions[tokens[:, :1]] - indexer.window + 1
            is_seen = (indices >= first) & (indices <= self.positions[last, None])
        return self._read(layer, last, indices, is_seen)

    def select(self, layer: int, score: Scorer, top_k: int) -> torch.Tensor:
        if not callable(score):
            raise ArgumentTypeError(f"score must be callable, not {type(score).__name__}")
        layer, top_k = self._readable(layer), checks.integer("top_k", top_k, 1, _MAX_TOP_K)
        selected = self._tokens.new_full((len(self._tokens), top_k), -1, dtype=torch.int32)
        for tokens, context in self.batches(self.indexer(layer).group_size):
            keys = self.keys_before(layer, tokens, context)
            # Later layers use the same batches, so `score` must not be able to change them.
            scores, shape = score(tokens.clone(), keys), (*tokens.shape, keys.shape[1])
            if not isinstance(scores, torch.Tensor) or not scores.is_floating_point():
                raise ArgumentTypeError("score must return a floating-point Tensor")
            require_dense("the result of score", scores)
            if scores.shape != shape or scores.device != keys.device:
                raise InvalidArgumentError(
                    f"score returned {tuple(scores.shape)} on {scores.device}, not "
                    f"[runs, length, keys] = {shape} on {keys.device}"
                )
            flat, candidates = tokens.flatten(), torch.arange(shape[2], device=keys.device)
            is_seen = self._sees(layer, flat, candidates)
            scores = scores.float() if scores.itemsize == 1 else scores  # FP8 cannot be sorted.
            scores = scores.detach().flatten(0, 1).masked_fill(~is_seen, -math.inf)
            # A stable sort gives ties to the earlier key, however the step is batched.
            best, indices = (x[:, :top_k] for x in scores.sort(descending=True, stable=True))
            selected[flat, : indices.shape[1]] = indices.masked_fill(best == -math.inf, -1).int()
        return selected

    def checked_entries(self, layer: int, entries: int) -> int:
        own, indexer = self._pool.layers[layer], self.indexer(entries)
        if not isinstance(own, Latent) or not own.window or own.dim != indexer.dim:
            raise InvalidArgumentError(
                f"to attend to the entries of layer {entries}, layer {layer} must be a Latent "
                f"that has a window and their dim, {indexer.dim}"
            )
        return self._readable(entries)

    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        indices: torch.Tensor | None,
        entries: int | None,
        scale: float,
        softcap: float | None,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        kind, (group, _, pages) = self._pool.layers[layer], self._pool.locations[layer]
        assert isinstance(kind, Attention | Latent)
        group_size = 1 if entries is None else self.indexer(entries).group_size
        candidates = (self._metadata.positions + 1) // group_size
        if indices is None:
            indices = torch.arange(candidates.max(), device=q.device).expand(len(q), -1)
        else:  # With the padding last, a token that has few candidates can leave it out.
            is_seen = self._sees(layer if entries is None else entries, self._tokens, indices)
            indices = _distinct(indices.masked_fill(~is_seen, -1))[:, : candidates.max()]

        width = indices.shape[1] + (0 if entries is None else sum(self._reach(kind)))
        numbers = max(1, width) * (token_elements(kind) + 2 * q.shape[1])
        size = max(1, _MAX_GATHERED[q.device.type] // numbers)
        output = q.new_empty(*q.shape[:2], pages.value_dim)
        for start in range(0, len(q), size):
            part = slice(start, start + size)
            tokens, chosen = self._tokens[part], indices[part, : candidates[part].max()].long()
            positions = chosen if entries is None else self._window(kind, tokens)
            is_seen = self._sees(layer, tokens, positions)
            # Any other slot may hold a NaN, which a weight of zero would not hide.
            positions = torch.where(is_seen, positions, self.positions[tokens, None])
            k, v = read_kv(pages, self.slots(group, tokens, positions))
            if entries is not None:
                k = torch.cat((k, self.gather(entries, tokens, chosen)[:, None].float()), dim=2)
                v = k[..., : pages.value_dim]
                is_seen = torch.cat((is_seen, self._sees(entries, tokens, chosen)), dim=1)
            output[part] = attend_gathered(q[part], k, v, is_seen, scale, softcap, sinks)
        return output

    def _window(self, kind: Attention | Latent, tokens: torch.Tensor) -> torch.Tensor:
        """Return the positions of each token's sinks and window, each once, and -1 as padding."""
        sinks, back = (torch.arange(count, device=tokens.device) for count in self._reach(kind))
        window = self.positions[tokens, None] - back
        window.masked_fill_(window < kind.sink_tokens, -1)
        return torch.cat((sinks.expand(len(tokens), -1), window), dim=1)

    def _reach(self, kind: Attention | Latent) -> tuple[int, int]:
        """Return how many of a layer's sink tokens, and how much of its window, a row can fill."""
        longest = int(self._metadata.seq_lens.max())
        return min(kind.sink_tokens, longest), min(kind.window or 0, longest)

    def _sees(self, layer: int, tokens: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        """Return `[n, m]`: whether each of `[n]` tokens sees these positions or pooled keys."""
        kind = cast(Attention | Latent | Indexer, self._pool.layers[layer])
        own = self.positions[tokens, None]
        group_size = kind.group_size if isinstance(kind, Indexer) else 1
        is_seen = (indices >= 0) & (indices < (own + 1) // group_size)
        if kind.window:
            first = own - own % kind.window if kind.chunked else own - kind.window + 1
            is_seen &= (indices >= first) | (indices < kind.sink_tokens)
        return is_seen

    def _readable(self, layer: int) -> int:
        self._public_indexer(layer)
        if int(layer) not in self._written:
            raise InvalidArgumentError(f"layer {layer} must be written in a step before it is read")
        return int(layer)

    def _store(self, layer: int, vectors: torch.Tensor) -> None:
        location = self._pool.locations[layer]
        write_vectors(location.pages, self.own_slots(location.group), vectors)
        self._written.add(layer)
        flags, earlier = ~vectors.isfinite().all(dim=1), self.non_finite_flags
        self.non_finite_flags = flags if earlier is None else flags | earlier

    def _checked_rows(
        self, name: str, given: object, dtypes: tuple[torch.dtype, ...]
    ) -> torch.Tensor:
        tensor, device = checks.instance(name, given, torch.Tensor), self._pool.device
        if tensor.dtype not in dtypes:
            allowed = " or ".join(map(str, dtypes))
            raise ArgumentTypeError(f"{name} has the dtype {tensor.dtype}, not {allowed}")
        if tensor.device != device or tensor.layout != torch.strided:
            raise InvalidArgumentError(
                f"{name} must be a dense tensor on {device}, not {tensor.layout} on {tensor.device}"
            )
        if tensor.ndim != 2 or len(tensor) != len(self._tokens):
            raise InvalidArgumentError(
                f"{name} has the shape {tuple(tensor.shape)}, but must be a matrix with a row for "
                f"each of the step's {len(self._tokens)} tokens"
            )
        return tensor.detach()


def _distinct(indices: torch.Tensor) -> torch.Tensor:
    """Return each row in descending order, with -1 in place of the indices that it repeats."""
    ordered = indices.sort(descending=True).values
    ordered[:, 1:].masked_fill_(ordered[:, 1:] == ordered[:, :-1], -1)
    return ordered.sort(descending=True).values
