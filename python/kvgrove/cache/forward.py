"""A step as its model sees it, built from the step's metadata and the pool alone."""

import math
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove import checks
from kvgrove.cache.inputs import NativeIntegers, require_dense
from kvgrove.cache.metadata import AttentionMetadata
from kvgrove.cache.sparse import Scorer, SparseStep
from kvgrove.errors import ArgumentTypeError, InvalidArgumentError, StaleStepError
from kvgrove.kernels.backend import StepKernels, StepKind, is_capturing
from kvgrove.layers import Indexer, Recurrent
from kvgrove.storage.memory import Arrays, Frame
from kvgrove.storage.pool import KVPool, LayerLocation, State

_ENDED = "the step has already been committed or aborted"

EagerCall: TypeAlias = Callable[..., torch.Tensor]
"""From a step and some tensors to a tensor. Each tensor has a row for each of the step's tokens."""


class LayerHooks(Protocol):
    """Calls around each layer's use of the cache."""

    def before_layer(self, layer: int) -> None: ...

    def after_layer(self, layer: int) -> None: ...


class PassOutputs(NamedTuple):
    """Where a captured pass leaves what `check_writes` and `finish` read, in every replay."""

    kernels: dict[int, StepKernels]
    written_layers: set[int]
    exposed_groups: set[int]
    states: dict[int, tuple[State, State]]
    state_slots: torch.Tensor | None


class ForwardStep:
    """The tensors of one forward pass, and its access to the pool.

    A runner calls `begin`, the model, `check_writes` and `finish`, or `close` if any has failed.
    `previous_tokens` has the token that was sampled for each of the previous step's `last_tokens`.
    The tensors lie on the pool's device, are made on first use, and are valid until the step ends.
    """

    def __init__(
        self,
        metadata: AttentionMetadata | None,
        pool: KVPool,
        previous_tokens: torch.Tensor | None = None,
    ) -> None:
        if metadata is not None:  # Otherwise a subclass fetches it on first use.
            self.metadata = metadata
        self.hooks: LayerHooks | None = None
        self.images: Any = None
        """The features of the step's image tokens, which the engine gives a model that has any."""

        self.frame: Frame | None = None
        """The memory of its tensors, if it has been padded and has a fixed shape."""

        self.kernels: dict[int, StepKernels] = {}
        self.written_layers: set[int] = set()
        self._pool = pool
        self._previous_tokens = previous_tokens
        self._more_logits: NDArray[np.int64] | None = None
        self._tables: dict[Hashable, torch.Tensor] = {}
        self._states: dict[int, tuple[State, State]] = {}
        self._sparse: SparseStep | None = None
        self._exposed_groups: set[int] = set()
        """The groups whose slots the model has asked for, to write to with kernels of its own."""

        self._leave_frame: Callable[[], object] | None = None
        self._is_closed = False
        # A kernel runs under this lock, so that no other thread ends the step and frees its blocks.
        self._lock = threading.RLock()

    @cached_property
    def metadata(self) -> AttentionMetadata:
        """The step as plain data, with its padding. Reading it after `close` raises."""
        raise StaleStepError(_ENDED)

    @cached_property
    def tokens(self) -> torch.Tensor:
        """int64 `[tokens]`: the model's input."""
        if (sources := self.metadata.token_sources) is None:
            return self._pool.upload(self.metadata.tokens)
        tokens = self._pool.upload(self.metadata.tokens.copy())
        self._insert_sampled(tokens, self._pool.upload(sources))
        return tokens

    @cached_property
    def positions(self) -> torch.Tensor:
        """int64 `[tokens]`: each token's position in its sequence."""
        return self._pool.upload(self.metadata.positions)

    @cached_property
    def rotary_positions(self) -> torch.Tensor:
        """int64 `[tokens]`: `positions`, but for a model whose images take fewer than tokens."""
        if self.metadata.position_shifts is None:
            return self.positions
        return self._pool.upload(self.metadata.rotary_positions())

    @cached_property
    def query_starts(self) -> torch.Tensor:
        """int32 `[rows + 1]`: where each row's tokens begin."""
        return self._pool.upload(self.metadata.query_starts)

    @cached_property
    def seq_lens(self) -> torch.Tensor:
        """int32 `[rows]`: each row's length, this step's tokens included."""
        return self._pool.upload(self.metadata.seq_lens)

    @cached_property
    def logit_rows(self) -> torch.Tensor:
        """int64: the tokens whose logits are wanted.

        They are the last token of each row that reaches its sequence's last known token, each
        followed by its draft's tokens, or with `logits="all"`, every token.
        """
        return self._pool.upload(self.logit_indices())

    @property
    def max_query_len(self) -> int:
        """The most tokens that any row has in this step."""
        return int(np.diff(self.metadata.query_starts).max())

    @property
    def max_seq_len(self) -> int:
        """The largest of `seq_lens`. A graph would freeze that, so it gets the most they can be."""
        if self.frame is not None and is_capturing():
            return int(self.metadata.block_tables[0].shape[1]) * self._pool.tokens_per_block
        return int(self.metadata.seq_lens.max())

    @cached_property
    def cache_indirection(self) -> torch.Tensor | None:
        """int32 `[rows, positions]`: where beams find their histories, or `None` without beams.

        Row `r` reads a position `p >= indirection_starts[r]` through row
        `cache_indirection[r, p - indirection_starts[r]]` of the block table.
        """
        indirection = self.metadata.indirection
        return None if indirection is None else self._pool.upload(indirection[0])

    @cached_property
    def indirection_starts(self) -> torch.Tensor | None:
        """int32 `[rows]`: a beam's first unshared position, and the length of any other row."""
        indirection = self.metadata.indirection
        return None if indirection is None else self._pool.upload(indirection[1])

    @cached_property
    def tree_mask(self) -> torch.Tensor | None:
        """bool `[tokens, longest draft]`: which of its row's draft tokens a token sees.

        A row's draft lies in its last places. This is `None` without drafts, and knows no window.
        """
        if (masks := self.metadata.draft_masks) is None:
            return None
        bits = np.arange(int(masks.max()).bit_length(), dtype=np.uint64)
        return self._pool.upload((masks[:, None] >> bits & np.uint64(1)).astype(np.bool_))

    @property
    def adapters(self) -> tuple[str, ...]:
        """The distinct `adapter` strings that its sequences were opened with."""
        return self.metadata.adapters

    @cached_property
    def adapter_ids(self) -> torch.Tensor:
        """int32 `[tokens]`: each token's index in `adapters`, or -1 if it has no adapter."""
        ids, tokens = self.metadata.adapter_ids, len(self.metadata.tokens)
        return self._pool.upload(np.full(tokens, -1, np.int32) if ids is None else ids)

    def block_table(self, layer: int = 0) -> torch.Tensor:
        """int32 `[rows, blocks]`, with the reserved block as padding and behind a window.

        After beams have narrowed, further rows follow for dropped beams that are still read.
        """
        key = "block_table", self._pool.group_of(layer)
        if key not in self._tables:
            self._tables[key] = self._pool.upload(self.metadata.block_tables[key[1]])
        return self._tables[key]

    def slots(self, layer: int = 0) -> torch.Tensor:
        """int64 `[tokens]`: where each token goes, as `block * tokens_per_block + offset`."""
        key = "slots", self._pool.group_of(layer)
        if key not in self._tables:
            self._tables[key] = self._pool.upload(self.metadata.slots[key[1]])
        if self._pool.kernels and key[1] not in self._exposed_groups:
            self._expose(key[1])
        return self._tables[key]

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

    def run_eagerly(self, function: EagerCall, *tensors: torch.Tensor) -> torch.Tensor:
        """Return `function(step, *tensors)`. A piecewise graph calls it anew for each step."""
        return function(self, *tensors)

    def renumber_adapters(self, keys: Mapping[str, int]) -> None:
        """Have `adapter_ids` index these adapters, which include the step's. Call this first."""
        numbers = np.array([*(keys[key] for key in self.adapters), -1], np.int32)
        ids = numbers[self.metadata.adapter_ids]
        self.metadata = self.metadata._replace(adapters=tuple(keys), adapter_ids=ids)

    def request_logits(self, indices: NDArray[np.int64]) -> None:
        """Add tokens, by their ascending indices, to `logit_rows`. Call this before `pad`."""
        known = self._more_logits
        self._more_logits = indices if known is None else np.union1d(known, indices)
        vars(self).pop("logit_rows", None)

    def logit_indices(self) -> NDArray[np.int64]:
        """Return `logit_rows` on the host."""
        indices, drafts = self.metadata.last_tokens, self.metadata.draft_masks
        if drafts is not None:
            indices = np.union1d(indices, np.flatnonzero(drafts))
        return indices if self._more_logits is None else np.union1d(indices, self._more_logits)

    def last_logits(self, logits: torch.Tensor) -> torch.Tensor:
        """Of the logits of `logit_rows`, return those of the metadata's `last_tokens`."""
        if self._more_logits is None and self.metadata.draft_masks is None:
            return logits
        rows = self.logit_indices().searchsorted(self.metadata.last_tokens)
        return logits[self._pool.upload(rows).to(logits.device)]

    def pad(self, pad_to: int, all_logits: bool = False) -> None:
        """Add rows of padding until there are so many. Call this before any tensor is read.

        If the metadata `has_fixed_shape`, the tensors then lie in `frame`, where no caller can
        change the kernels' tables, and a graph that was captured on that frame runs this step.
        """
        metadata = self.metadata = self.metadata.padded(pad_to)
        if all_logits:
            self.request_logits(np.arange(len(metadata.tokens)))
        if metadata.has_fixed_shape:
            logit_rows = self.logit_indices()
            arrays = metadata.token_arrays(logit_rows, pad_to) | metadata.row_arrays()
            arrays |= metadata.kernel_tables(self._pool, StepKind.DECODE)
            frame = self._pool.frames.take(arrays)
            self._leave_frame = weakref.finalize(self, frame.lock.release)
            self.fill(frame, arrays, {})
            self.bind(frame, {})
            self.logit_rows = self.logit_rows[: len(logit_rows)]

    def fill(self, frame: Frame, arrays: Arrays, more: Arrays) -> Mapping[Hashable, torch.Tensor]:
        """Do `Frame.fill`, and complete the frame's tokens with those of the previous step."""
        self._pool.catch_up()  # The last step's kernels may still read the frame.
        if (sources := self.metadata.token_sources) is None:
            return frame.fill(arrays, more)
        uploaded = frame.fill(arrays, {**more, "token_sources": sources})
        self._insert_sampled(frame.tensors["tokens"], uploaded.pop("token_sources"))
        return uploaded

    def bind(self, frame: Frame, more: Mapping[Hashable, torch.Tensor]) -> None:
        """Use the tensors of a frame that has been filled, and `more` tables for the kernels."""
        self.frame, tensors = frame, {**frame.tensors, **more}
        vars(self).update({name: tensors[name] for name in _CACHED if name in tensors})
        self._tables.update(tensors)
        tables: dict[int, dict[str, torch.Tensor]] = {}
        for key, tensor in tensors.items():
            match key:
                case "kernels", int(group), str(name):
                    tables.setdefault(group, {})[name] = tensor
        for group, kernels in enumerate(self._pool.kernels if tables else ()):
            rows = self.metadata.kernel_rows(group)
            self.kernels[group] = kernels.plan_fixed(rows, tables.get(group, {}))
        for group in frame.exposed_groups:
            self._expose(group)

    def expect_replay(self, outputs: PassOutputs) -> None:
        """Take the outputs of the next replay of a graph, which was captured on another step."""
        self.kernels, self._states = outputs.kernels, outputs.states
        self.written_layers.update(outputs.written_layers)
        if outputs.state_slots is not None:
            self._tables["states"] = outputs.state_slots
        for group in outputs.exposed_groups:
            self._expose(group)

    def begin(self) -> None:
        """Wait for the transfers that touch the step's blocks, and then copy the borrowed ones."""
        metadata, pool = self.metadata, self._pool
        if pool.transfers.pending:
            pool.transfers.wait(metadata.awaited_transfer)
        if metadata.block_copies is not None and pool.blocks.mover is not None:
            pool.blocks.mover.copy_blocks(metadata.block_copies)

    def finish(self, accepted: Sequence[NativeIntegers] | None = None) -> None:
        """Store the outcome of a pass that has succeeded, and end the step. It waits for nothing.

        `accepted` has the draft tokens to keep for each sequence.
        """
        with self._lock:
            if not self._pool.is_meta:
                if accepted:
                    self._move_accepted(accepted)
                if self._states:
                    self._write_states(accepted)
            self.close()

    def close(self) -> None:
        """End the step, and have later transfers wait for its kernels. Twice is harmless."""
        with self._lock:
            if self._pool.transfers.host_pools:
                self._pool.fence()
            if self._leave_frame is not None:
                self._leave_frame()
            self._is_closed = True
            attributes = vars(self)
            for name in attributes.keys() & _CACHED:
                del attributes[name]
            self._tables, self.kernels, self._states, self._sparse = {}, {}, {}, None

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

    def _insert_sampled(self, tokens: torch.Tensor, sources: torch.Tensor) -> None:
        if self._previous_tokens is None:
            raise InvalidArgumentError("the step needs the tokens that the previous one sampled")
        tokens.index_copy_(0, sources[0], self._previous_tokens.index_select(0, sources[1]).long())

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

    def check_writes(self) -> torch.Tensor | None:
        """Raise if a layer is unwritten. It changes nothing, and waits for nothing.

        Return `None` if all that was written is known to be finite, or else flags for
        `AttentionMetadata.non_finite_seqs`: those of the tokens, then those of the rows' states.
        """
        metadata, pool = self.metadata, self._pool
        if (device_type := pool.device.type) == "meta":
            return None
        if device_type == "cuda":
            pool.catch_up()
        tokens, found = len(metadata.tokens) - metadata.padding, []
        for kernels in self.kernels.values():
            if (flags := kernels.non_finite_flags) is not None:
                found.append(flags != 0)
        if self._sparse is not None and (flags := self._sparse.non_finite_flags) is not None:
            found.append(flags.clone())
        for layer in (
            self._unwritten_layers() if len(self.written_layers) < len(pool.layers) else ()
        ):
            if (location := pool.locations.get(layer)) is not None and not tokens:
                continue  # A connector supplies all of the step's K and V.
            if not (
                location and location.group in self._exposed_groups and layer in pool.exposed_layers
            ):
                raise InvalidArgumentError(
                    f"layer {layer} has not been written in this step: a model must call "
                    f"step.{'attend or step.write' if location else 'state'} for each of its layers"
                )
            found.append(pool.non_finite(layer, metadata.slots[location.group]))
        if not found and not self._states:
            return None
        flags = found.pop() if found else torch.zeros(tokens, dtype=torch.bool, device=pool.device)
        flags = flags[:tokens]
        for more in found:
            flags |= more[:tokens]
        parts = [part for _, new in self._states.values() for part in new]
        # A sum is finite only if all its terms are, and it reads each state just once.
        sums = [part.detach().reshape(len(part), -1).sum(1, dtype=torch.float32) for part in parts]
        if not sums:
            return flags
        rows = len(metadata.seq_lens) - metadata.padding
        return torch.cat([flags, ~torch.stack(sums).isfinite().all(0)[:rows]])

    def _move_accepted(self, accepted: Sequence[NativeIntegers]) -> None:
        """Bring the K and V of each accepted path through a tree to consecutive places."""
        if moves := self.metadata.draft_moves(accepted):
            pairs, starts = moves
            for kernels, slots in zip(self._pool.kernels, self.metadata.slots, strict=False):
                kernels.move_slots(slots[pairs], starts)

    def _write_states(self, accepted: Sequence[NativeIntegers] | None) -> None:
        try:
            self._scatter_states(accepted)
        except BaseException as error:
            self._pool.transfers.fail(error)  # Old states may be lost, and the core cannot know.
            raise

    def _scatter_states(self, accepted: Sequence[NativeIntegers] | None) -> None:
        """Store the new states, but not the padding's, nor those past a rejected draft token."""
        metadata, pool = self.metadata, self._pool
        rows: slice | torch.Tensor = slice(len(metadata.seq_lens) - metadata.padding)
        if metadata.draft_starts is not None:
            rows = pool.upload(metadata.fully_accepted_rows(accepted or ()))
        states = {
            layer: tuple(part[rows] for part in new) for layer, (_, new) in self._states.items()
        }
        pool.states.scatter(states, self._tables["states"][rows, 1])


_CACHED = {name for name, value in vars(ForwardStep).items() if isinstance(value, cached_property)}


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
