"""One forward pass from its beginning to its end, built from its metadata and the pool alone."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from threading import RLock
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from kvgrove.cache.inputs import NativeIntegers
from kvgrove.cache.metadata import AttentionMetadata
from kvgrove.cache.step_layers import StepLayers
from kvgrove.cache.step_tensors import CACHED
from kvgrove.errors import InvalidArgumentError
from kvgrove.kernels.backend import StepKernels, StepKind
from kvgrove.storage.memory import Arrays, Frame
from kvgrove.storage.pool import KVPool, State

EagerCall: TypeAlias = Callable[..., torch.Tensor]
"""From a step and some tensors to a tensor. Each tensor has a row for each of the step's tokens."""


class PassOutputs(NamedTuple):
    """Where a captured pass leaves what `check_writes` and `finish` read, in every replay."""

    kernels: dict[int, StepKernels]
    written_layers: set[int]
    exposed_groups: set[int]
    states: dict[int, tuple[State, State]]
    state_slots: torch.Tensor | None


class ForwardStep(StepLayers):
    """The tensors of one forward pass, and its access to the pool.

    A runner calls `begin`, the model, `check_writes` and `finish`, or `close` if any has failed.
    `previous_tokens` has the token that was sampled for each of the previous step's `last_tokens`.
    The tensors lie on the pool's device, are made on first use, and are valid until the step ends.
    """

    images: Any = None
    """The features of the step's image tokens, which the engine gives a model that has any."""

    _leave_frame: Callable[[], object] | None = None
    _is_closed = False

    def __init__(
        self,
        metadata: AttentionMetadata | None,
        pool: KVPool,
        previous_tokens: torch.Tensor | None = None,
    ) -> None:
        if metadata is not None:  # Otherwise a subclass fetches it on first use.
            self.metadata = metadata
        self._pool = pool
        self._previous_tokens = previous_tokens
        self._lock = RLock()
        self._tables, self.kernels, self._states = {}, {}, {}
        self.written_layers, self._exposed_groups = set(), set()

    def run_eagerly(self, function: EagerCall, *tensors: torch.Tensor) -> torch.Tensor:
        """Return `function(step, *tensors)`. A piecewise graph calls it anew for each step."""
        return function(self, *tensors)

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
        vars(self).update({name: tensors[name] for name in CACHED if name in tensors})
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
            for name in CACHED.intersection(attributes):
                del attributes[name]
            self._tables, self.kernels, self._states, self._sparse = {}, {}, {}, None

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
