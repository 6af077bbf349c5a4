"""What a model's layers do with a step: write K and V, attend, and exchange recurrent states."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from kvgrove import checks
from kvgrove.cache.inputs import require_dense
from kvgrove.cache.sparse import Scorer, SparseStep
from kvgrove.cache.step_tensors import StepTensors
from kvgrove.errors import ArgumentTypeError, InvalidArgumentError
from kvgrove.kernels.backend import StepKernels, is_capturing
from kvgrove.layers import Indexer, Recurrent
from kvgrove.storage.pool import LayerLocation, State


class LayerHooks(Protocol):
    """Calls around each layer's use of the cache."""

    def before_layer(self, layer: int) -> None: ...

    def after_layer(self, layer: int) -> None: ...


class StepLayers(StepTensors):
    """The part of `ForwardStep` that checks each layer's tensors, and gives them to the kernels."""

    hooks: LayerHooks | None = None
    kernels: dict[int, StepKernels]
    written_layers: set[int]
    _states: dict[int, tuple[State, State]]
    _sparse: SparseStep | None = None

    _exposed_groups: set[int]
    """The groups whose slots the model has asked for, to write to with kernels of its own."""

    _lock: AbstractContextManager[object]
    """A kernel runs under this, so that no other thread ends the step and frees its blocks."""

    def slots(self, layer: int = 0) -> torch.Tensor:
        """int64 `[tokens]`: where each token goes, as `block * tokens_per_block + offset`."""
        key = "slots", self._pool.group_of(layer)
        if (slots := self._tables.get(key)) is None:
            slots = self._tables[key] = self._pool.upload(self.metadata.slots[key[1]])
        if self._pool.kernels and key[1] not in self._exposed_groups:
            self._expose(key[1])
        return slots

    def write(self, layer: int, k: torch.Tensor, v: torch.Tensor | None = None) -> None:
        """Store the step's K and V, each `[tokens, kv heads, dim]`. A latent needs no `v`.

        An `Indexer` takes only `k`, as `[tokens, dim]`. If it is pooled, a row of `k` counts only
        where its token is the last of a group.
        """
        with self._lock:
            if isinstance(self._pool.layers[self._pool.checked_index(layer)], Indexer):
                self.written_layers.update(self.sparse().write(int(layer), k, v, self.hooks))
            else:
                self._write(layer, *self.planned(layer), k, v)

    def select(self, layer: int, score: Scorer, top_k: int) -> torch.Tensor:
        """Return int32 `[tokens, top_k]`: the best keys of an `Indexer` that each token sees.

        `score(tokens, keys)` is called for a bounded number of queries at a time. It gets int64
        `[runs, length]` places among the step's tokens and each run's `[runs, n, dim]` keys, and
        returns `[runs, length, n]`. Ties go to the earlier key, and -1 fills what is left.
        """
        with self._lock:
            return self.sparse().select(layer, score, top_k)

    def gather(self, layer: int, indices: torch.Tensor) -> torch.Tensor:
        """Return an `Indexer`'s keys for `[tokens, n]` indices, as `[tokens, n, dim]`.

        A key that its token does not see, such as that of -1, is zero.
        """
        with self._lock:
            return self.sparse().gather_for_all(layer, indices)

    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        k: torch.Tensor | None = None,
        v: torch.Tensor | None = None,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: torch.Tensor | None = None,
        indices: torch.Tensor | None = None,
        entries: int | None = None,
    ) -> torch.Tensor:
        """Store K and V, then attend causally over each row's history, or the layer's window of it.

        All are `[tokens, heads, dim]`, and `q` may have any multiple of the KV heads. A latent has
        one head and needs no `v`. A score is `scale * q @ k`, by default with
        `scale = head_dim ** -0.5`, and then `softcap * tanh(score / softcap)`. `sinks` has one more
        score for each query head, whose value is zero. No gradient flows through the result.

        A layer with a `kv_source` takes no `k` or `v`, and must come after that layer in the step.

        With `[tokens, n]` `indices`, a token attends only to those of the positions that it sees.
        With `entries`, a latent attends to its whole window and also to the keys of that `Indexer`:
        to those in `indices`, or without them, to all.
        """
        with self._lock:
            kernels, location = self.planned(layer)
            if isinstance(self._pool.layers[layer], Indexer):
                raise InvalidArgumentError(f"layer {layer} is an Indexer, which has no attention")
            if indices is not None:
                indices = self.sparse().checked_indices(indices)
            if entries is not None:
                entries = self.sparse().checked_entries(layer, entries)
            kv_heads, dim = location.pages.num_heads, location.pages.key_dim
            heads = q.shape[1] if isinstance(q, torch.Tensor) and q.ndim == 3 else kv_heads
            if heads == 0 or heads % kv_heads:
                raise InvalidArgumentError(
                    f"q has the shape {tuple(q.shape)}, but its {heads} heads must be a multiple "
                    f"of the layer's {kv_heads} KV heads"
                )
            q = self._checked("q", q, heads, dim)
            scale = dim**-0.5 if scale is None else checks.real("scale", scale)
            softcap = None if softcap is None else checks.positive("softcap", softcap)
            sinks = None if sinks is None else _checked_sinks(sinks, q)
            if k is None and v is None and int(layer) in self._pool.kv_sources:
                self._share(int(layer), location)
            else:
                self._write(layer, kernels, location, k, v)
            if indices is None and entries is None:
                return kernels.attend(location.index_in_group, q, scale, softcap, sinks)
            return self.sparse().attend(int(layer), q, indices, entries, scale, softcap, sinks)

    def state(self, layer: int) -> tuple[State, State]:
        """Return a recurrent layer's state before the step, and the tensors for the one after it.

        Each is a tuple with a `[rows, *shape]` tensor for each of the layer's shapes. The first is
        a copy, and zero at a sequence's start. Fill all of the second: `commit` stores it.
        """
        with self._lock:
            metadata, pool = self.metadata, self._pool
            pool.require_bytes()
            index = pool.checked_index(layer)
            if metadata.state_slots is None or not isinstance(pool.layers[index], Recurrent):
                raise InvalidArgumentError(f"layer {index} is not recurrent, and has no state")
            if index not in self._states:
                if "states" not in self._tables:
                    self._tables["states"] = pool.upload(metadata.state_slots)
                old = pool.states.gather(index, self._tables["states"][:, 0])
                self._states[index] = old, tuple(map(_unfilled, self._new_state(index, old)))
                self.written_layers.add(index)
            return self._states[index]

    def planned(self, layer: int) -> tuple[StepKernels, LayerLocation]:
        """Return the step's kernels for a layer, and where the layer's K and V are."""
        metadata, pool = self.metadata, self._pool
        location = pool.locations.get(layer) if type(layer) is int else None
        if location is None or not pool.kernels:
            pool.require_bytes()
            location = pool.location_of(layer)
        if (kernels := self.kernels.get(group := location.group)) is None:
            kernels = self.kernels[group] = pool.kernels[group].plan(metadata.kernel_rows(group))
        return kernels, location

    def sparse(self) -> SparseStep:
        """Return the step's access to single tokens, ready for use on the current stream."""
        metadata, pool = self.metadata, self._pool
        pool.require_bytes()
        if is_capturing():
            raise InvalidArgumentError(
                "a CUDA graph cannot capture sparse attention, whose shapes follow the contexts"
            )
        pool.catch_up()
        if self._sparse is None:
            self._sparse = SparseStep(metadata, pool)
        return self._sparse

    def run_layers(
        self,
        indices: Sequence[int],
        run: Callable[[list[tuple[int, StepKernels, LayerLocation]]], None],
    ) -> None:
        """Have `run` write and attend in these layers: in all at once, unless there are hooks."""
        with self._lock:
            layers = [(layer, *self.planned(layer)) for layer in indices]
            if (hooks := self.hooks) is None:
                run(layers)
            else:
                for layer in layers:
                    hooks.before_layer(layer[0])
                    run([layer])
                    hooks.after_layer(layer[0])
            self.written_layers.update(indices)
            if self.frame is not None and is_capturing():
                self.frame.captured_layers.update(indices)

    def _write(
        self,
        layer: int,
        kernels: StepKernels,
        location: LayerLocation,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
    ) -> None:
        if (source := self._pool.kv_sources.get(int(layer))) is not None:
            raise InvalidArgumentError(
                f"layer {layer} reads the K and V of layer {source}, and takes none of its own"
            )
        pages = location.pages
        k = self._checked("k", k, pages.num_heads, pages.key_dim)
        if v is not None or not pages.is_latent:
            v = self._checked("v", v, pages.num_heads, pages.value_dim)
        if self.hooks is not None:
            self.hooks.before_layer(layer)
        kernels.write(location.index_in_group, k, None if pages.is_latent else v)
        self.written_layers.add(int(layer))
        if self.frame is not None and is_capturing():
            self.frame.captured_layers.add(int(layer))
        if self.hooks is not None:
            self.hooks.after_layer(layer)

    def _share(self, layer: int, location: LayerLocation) -> None:
        """Raise unless the K and V that a layer reads from another may have been written."""
        source = self._pool.kv_sources[layer]
        if source in self.written_layers:
            self.written_layers.add(layer)
        elif source in self._unwritten_layers() and not (
            location.group in self._exposed_groups and source in self._pool.exposed_layers
        ):
            raise InvalidArgumentError(
                f"layer {layer} reads the K and V of layer {source}, which has not been written in "
                "this step"
            )

    def _checked(self, name: str, tensor: object, heads: int, dim: int) -> torch.Tensor:
        """Return a model's tensor, once it is safe for a kernel to read."""
        pool, shape = self._pool, (len(self.metadata.tokens), heads, dim)
        if not isinstance(tensor, torch.Tensor):
            raise ArgumentTypeError(f"{name} must be a Tensor, not {type(tensor).__name__}")
        if tensor.dtype != pool.dtype:
            raise ArgumentTypeError(f"{name} has the dtype {tensor.dtype}, not {pool.dtype}")
        if tensor.shape != shape:
            raise InvalidArgumentError(
                f"{name} has the shape {tuple(tensor.shape)}, not [tokens, heads, dim] = {shape}"
            )
        if tensor.device != pool.device or tensor.layout != torch.strided:
            raise InvalidArgumentError(
                f"{name} must be a dense tensor on {pool.device}, not {tensor.layout} on "
                f"{tensor.device}"
            )
        return tensor.detach() if tensor.requires_grad else tensor

    def _new_state(self, layer: int, old: State) -> State:
        return tuple(torch.empty_like(x, memory_format=torch.contiguous_format) for x in old)

    def _expose(self, group: int) -> None:
        """Mark the step's slots with NaN, which shows later whether a foreign kernel wrote them."""
        with self._lock:
            self._exposed_groups.add(group)
            if self.frame is not None:
                self.frame.exposed_groups.add(group)  # A graph's replay will not ask for the slots.
            layers = set(self._pool.groups[group].layers) & set(self._unwritten_layers())
            if layers and not is_capturing():
                self._pool.mark_unwritten(layers, self.metadata.slots[group])

    def _unwritten_layers(self) -> list[int]:
        replayed = () if self.frame is None else self.frame.captured_layers
        storing = set(range(len(self._pool.layers))).difference(self._pool.kv_sources)
        return sorted(storing.difference(self.written_layers, replayed))


def _unfilled(room: torch.Tensor) -> torch.Tensor:
    """Start each new state with NaN, so that one that the model does not fill is not reused."""
    if room.is_floating_point():
        room.view(len(room), -1)[:, 0].fill_(math.nan)
    return room


def _checked_sinks(sinks: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    if not checks.instance("sinks", sinks, torch.Tensor).is_floating_point():
        raise ArgumentTypeError(f"sinks has the dtype {sinks.dtype}, not a floating-point one")
    require_dense("sinks", sinks)
    if sinks.shape != q.shape[1:2] or sinks.device != q.device:
        raise InvalidArgumentError(
            f"sinks is {tuple(sinks.shape)} on {sinks.device}, not one for each of {q.shape[1]} "
            f"query heads on {q.device}"
        )
    return sinks.detach().float().contiguous()
