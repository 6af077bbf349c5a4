"""A step's metadata as tensors, which are made on first use."""

from collections.abc import Hashable, Mapping
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.cache.metadata import AttentionMetadata
from kvgrove.errors import InvalidArgumentError, StaleStepError
from kvgrove.kernels.backend import is_capturing
from kvgrove.storage.memory import Frame
from kvgrove.storage.pool import KVPool

_ENDED = "the step has already been committed or aborted"


class StepTensors:
    """The part of `ForwardStep` that describes the step's tokens and rows."""

    frame: Frame | None = None
    """The memory of its tensors, if it has been padded and has a fixed shape."""

    _pool: KVPool
    _previous_tokens: torch.Tensor | None
    _tables: dict[Hashable, torch.Tensor]
    _more_logits: NDArray[np.int64] | None = None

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
        if (table := self._tables.get(key)) is None:
            table = self._tables[key] = self._pool.upload(self.metadata.block_tables[key[1]])
        return table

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

    def _insert_sampled(self, tokens: torch.Tensor, sources: torch.Tensor) -> None:
        if self._previous_tokens is None:
            raise InvalidArgumentError("the step needs the tokens that the previous one sampled")
        tokens.index_copy_(0, sources[0], self._previous_tokens.index_select(0, sources[1]).long())


CACHED = {name for name, value in vars(StepTensors).items() if isinstance(value, cached_property)}
"""The attributes that are made on first use, and dropped when the step ends."""
