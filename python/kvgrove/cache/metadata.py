"""A step as plain data, which passes from the scheduler to the runner."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgrove.cache.inputs import NativeIntegers
from kvgrove.errors import InvalidArgumentError
from kvgrove.kernels.backend import Indirection, Rows, StepKind, Trees
from kvgrove.storage.pool import KVPool

MAX_PADDED_ROWS = 1 << 16

_MIN_PADDED_COLUMNS = 256
"""A padded block table's width is a power of two and at least this, so that it seldom changes."""


class AttentionMetadata(NamedTuple):
    """All that a forward pass must know about the cache. Nobody changes its arrays.

    A step has a *row* for each sequence, or for each beam of one. Its tokens are those of its rows,
    end to end. A tuple of arrays has one for each group of layers. An optional field is `None`
    when no sequence uses its feature. `kernels.backend` describes the arrays that kernels read.
    """

    tokens: NDArray[np.int64]
    """`[tokens]`. A token that the previous step has yet to sample is 0."""

    positions: NDArray[np.int64]
    query_starts: NDArray[np.int32]
    seq_lens: NDArray[np.int32]

    last_tokens: NDArray[np.int64]
    """The index of the last known token of each row that reaches it. Those rows are sampled."""

    block_tables: tuple[NDArray[np.int32], ...]
    slots: tuple[NDArray[np.int64], ...]
    shared_prefixes: tuple[NDArray[np.int32], ...]

    token_sources: NDArray[np.int64] | None = None
    """`[2, n]`: each unknown token's index, and its place in the previous step's `last_tokens`."""

    row_starts: NDArray[np.int32] | None = None
    """`[sequences + 1]`: where each sequence's rows begin, if there are beams."""

    indirection: tuple[NDArray[np.int32], NDArray[np.int32]] | None = None
    """The cache indirection, and each row's first position in it."""

    draft_starts: NDArray[np.int32] | None = None
    """`[rows]`: the place at which each row's draft begins, or else the row's length."""

    draft_masks: NDArray[np.uint64] | None = None
    """`[tokens]`: a bit for a draft token and for each of its ancestors, and 0 for other tokens."""

    tree_masks: tuple[NDArray[np.uint64], ...] | None = None
    """The draft masks under each group's window, if any draft is more than a chain."""

    state_slots: NDArray[np.int64] | None = None
    """`[rows, 2]`: the slot of each row's old recurrent state, and that of its new one."""

    adapters: tuple[str, ...] = ()

    adapter_ids: NDArray[np.int32] | None = None
    """`[tokens]`: each token's index in `adapters`, or -1."""

    block_copies: NDArray[np.int64] | None = None
    """`[n, 2]`: the source and the destination of the blocks to copy before the pass."""

    awaited_transfer: int = 0
    """The last transfer that must end before those copies, or 0."""

    padding: int = 0
    """How many of the last rows, each of one token, belong to no sequence."""

    position_shifts: NDArray[np.int64] | None = None
    """`[tokens]`: what earlier images add to each token's rotary position. The runner sets it."""

    @classmethod
    def dummy(cls, rows: int, token: int, pool: KVPool) -> "AttentionMetadata":
        """Return a step of no sequence, whose rows each have this token at position 0.

        It writes only to the reserved block. Only its first row writes the slot that all read, so
        that the order of the writes cannot change a result.
        """
        indices, groups = np.arange(rows), len(pool.groups)
        return cls(
            tokens=np.full(rows, token),
            positions=np.zeros(rows, np.int64),
            query_starts=np.arange(rows + 1, dtype=np.int32),
            seq_lens=np.ones(rows, np.int32),
            last_tokens=indices,
            block_tables=(np.zeros((rows, 1), np.int32),) * groups,
            slots=(indices.clip(max=min(1, pool.tokens_per_block - 1)),) * groups,
            shared_prefixes=(np.zeros((0, 3), np.int32),) * groups,
            state_slots=np.zeros((rows, 2), np.int64) if pool.slot_bytes else None,
        )

    @property
    def has_fixed_shape(self) -> bool:
        """Whether each row has one token, and there are no beams or recurrent layers.

        Padded, such a step has its tensors at fixed addresses, so a CUDA graph can capture it.
        """
        is_decode = len(self.tokens) == len(self.seq_lens)
        return is_decode and self.indirection is None and self.state_slots is None

    def kernel_rows(self, group: int) -> Rows:
        """Return what the kernels of one group of layers plan from."""
        trees = None
        if self.tree_masks is not None and self.draft_starts is not None:
            positions = self.positions.astype(np.int32)
            trees = Trees(self.draft_starts, self.tree_masks[group], positions)
        return Rows(
            query_starts=self.query_starts,
            seq_lens=self.seq_lens,
            block_table=self.block_tables[group],
            slots=self.slots[group],
            shared_prefixes=self.shared_prefixes[group],
            indirection=None if self.indirection is None else Indirection(*self.indirection),
            trees=trees,
        )

    def kernel_tables(self, pool: KVPool, kind: StepKind) -> dict[Hashable, NDArray[Any]]:
        """Return the tables of a padded step's fixed plans, named for `ForwardStep.bind`."""
        return {
            ("kernels", group, name): table
            for group, kernels in enumerate(pool.kernels)
            for name, table in kernels.tables(self.kernel_rows(group), kind).items()
        }

    def token_arrays(
        self, logit_rows: NDArray[np.int64], size: int
    ) -> dict[Hashable, NDArray[Any]]:
        """Return the model's inputs that do not depend on rows, each padded to `size` entries."""
        arrays = np.zeros((4, size), np.int64)
        given = self.tokens, self.positions, self.rotary_positions(), logit_rows
        for padded, array in zip(arrays, given, strict=True):
            padded[: len(array)] = array
        adapter_ids = np.full(size, -1, np.int32)
        if self.adapter_ids is not None:
            adapter_ids[: len(self.tokens)] = self.adapter_ids
        names = "tokens", "positions", "rotary_positions", "logit_rows", "adapter_ids"
        return dict(zip(names, (*arrays, adapter_ids), strict=True))

    def rotary_positions(self) -> NDArray[np.int64]:
        shifts = self.position_shifts
        return self.positions if shifts is None else self.positions + shifts

    def row_arrays(self) -> dict[Hashable, NDArray[Any]]:
        """Return the further inputs of a model that has kernels of its own."""
        arrays: dict[Hashable, NDArray[Any]]
        arrays = {"query_starts": self.query_starts, "seq_lens": self.seq_lens}
        for group, (table, slots) in enumerate(zip(self.block_tables, self.slots, strict=True)):
            arrays |= {("block_table", group): table, ("slots", group): slots}
        return arrays

    def seqs_of_tokens(self, indices: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return the index of the sequence that each of these tokens belongs to."""
        return self._seqs_of_rows(self.query_starts.searchsorted(indices, side="right") - 1)

    def non_finite_seqs(self, flags: NDArray[Any]) -> list[int]:
        """From the flags of `ForwardStep.check_writes`, return `non_finite` for a commit."""
        if not flags.any():
            return []
        tokens, rows = map(np.flatnonzero, np.split(flags, [len(self.tokens) - self.padding]))
        seqs: list[int] = np.union1d(self.seqs_of_tokens(tokens), self._seqs_of_rows(rows)).tolist()
        return seqs

    def draft_moves(
        self, accepted: Sequence[NativeIntegers]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]] | None:
        """Return the moves that make each accepted path through a tree consecutive, if any.

        They are `[n, 2]` indices of the step's tokens, and where each row's moves begin.
        """
        if self.tree_masks is None or self.draft_starts is None:
            return None
        first_tokens = self.query_starts[1:] - (self.seq_lens - self.draft_starts)
        moves: list[tuple[int, int]] = []
        starts = [0]
        for row, path in zip(self._first_rows(), accepted, strict=False):
            first = first_tokens[row]
            moves += [(first + old, first + new) for new, old in enumerate(path) if old != new]
            if len(moves) > starts[-1]:
                starts.append(len(moves))
        return (np.array(moves, np.int64), np.array(starts, np.int64)) if moves else None

    def fully_accepted_rows(self, accepted: Sequence[NativeIntegers]) -> NDArray[np.intp]:
        """Of a step with drafts, return the rows that reject no token and are no padding."""
        assert self.draft_starts is not None
        rejected = (self.seq_lens - self.draft_starts)[: len(self.seq_lens) - self.padding]
        for row, path in zip(self._first_rows(), accepted, strict=False):
            rejected[row] -= len(path)
        return np.flatnonzero(rejected == 0)

    def padded(self, pad_to: int, columns: int | None = None) -> "AttentionMetadata":
        """Return the step with further rows, which belong to no sequence, until it has so many.

        A padding row is the token 0 at position 0, in the first slot of the reserved block, and
        with the reserved recurrent state. It sees only itself, and is never sampled. `columns` is
        the block tables' new width, by default their `padded_columns`.
        """
        rows = len(self.seq_lens)
        require_padding(rows, pad_to)
        count = pad_to - rows

        def pad(array: Any, padding: int | NDArray[Any]) -> Any:
            if array is None:
                return None
            longer = np.empty((len(array) + count, *array.shape[1:]), array.dtype)
            longer[: len(array)], longer[len(array) :] = array, padding
            return longer

        def pad_table(own: NDArray[np.int32]) -> NDArray[np.int32]:
            height, width = own.shape
            table = np.zeros((height + count, columns or padded_columns(width)), np.int32)
            # The rows of dropped beams come after the padding.
            table[:rows, :width], table[pad_to:, :width] = own[:rows], own[rows:]
            return table

        indirection = None
        if self.indirection is not None:
            table, starts = self.indirection
            table = np.where(table < rows, table, table + count)
            indirection = pad(table, np.arange(rows, pad_to)[:, None]), pad(starts, 1)
        return self._replace(
            padding=self.padding + count,
            tokens=pad(self.tokens, 0),
            positions=pad(self.positions, 0),
            position_shifts=pad(self.position_shifts, 0),
            query_starts=pad(self.query_starts, len(self.tokens) + 1 + np.arange(count)),
            seq_lens=pad(self.seq_lens, 1),
            block_tables=tuple(map(pad_table, self.block_tables)),
            slots=tuple(pad(slots, 0) for slots in self.slots),
            indirection=indirection,
            draft_starts=pad(self.draft_starts, 1),
            draft_masks=pad(self.draft_masks, 0),
            tree_masks=self.tree_masks and tuple(pad(masks, 0) for masks in self.tree_masks),
            state_slots=pad(self.state_slots, 0),
            adapter_ids=pad(self.adapter_ids, -1),
        )

    def _first_rows(self) -> Sequence[int]:
        """Return the first row of each sequence."""
        return range(len(self.seq_lens)) if self.row_starts is None else self.row_starts.tolist()

    def _seqs_of_rows(self, rows: NDArray[np.intp]) -> NDArray[np.intp]:
        if self.row_starts is None:
            return rows
        return self.row_starts.searchsorted(rows, side="right") - 1


def padded_columns(width: int) -> int:
    return max(_MIN_PADDED_COLUMNS, 1 << (width - 1).bit_length())


def require_padding(num_rows: int, pad_to: int) -> None:
    if num_rows > pad_to:
        raise InvalidArgumentError(f"pad_to is {pad_to}, but the step has {num_rows} rows")
