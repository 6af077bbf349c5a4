"""A sequence of tokens in the cache."""

from typing import Self

from kvgrove import checks
from kvgrove._native import SequenceHandle
from kvgrove.cache.integers import Integers, for_native
from kvgrove.errors import SequenceClosedError
from kvgrove.storage.pool import Pool


class Sequence:
    """Known tokens, of which the first `num_computed` have their K and V in the cache.

    `KVCacheManager.open` makes one. It holds its blocks until it is closed, which leaving a `with`
    block or dropping the last reference also does.
    """

    __slots__ = ("__weakref__", "_handle", "_pool")

    def __init__(self, handle: SequenceHandle, pool: Pool) -> None:
        self._handle = handle
        self._pool = pool

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._handle.close()

    def __len__(self) -> int:
        """The number of known tokens, in each beam."""
        return self._handle.known_tokens()

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        try:
            return f"<Sequence: {self.num_computed} of {len(self)} computed, width {self.width}>"
        except SequenceClosedError:
            return "<Sequence: closed>"

    @property
    def cached_tokens(self) -> int:
        """The number of leading tokens that needed no compute when it was opened or forked."""
        return self._handle.cached_tokens

    @property
    def num_computed(self) -> int:
        """The number of leading tokens whose K and V are in the cache."""
        return self._handle.computed_tokens()

    @property
    def width(self) -> int:
        """The number of beams, which is its number of rows in a step."""
        return self._handle.width()

    def block_ids(self, layer: int = 0) -> list[int]:
        """Return the blocks that hold its tokens, in order. Beams' own blocks come last."""
        return self._handle.block_ids(self._pool.group_of(layer))

    def append(self, tokens: Integers) -> None:
        """Add known tokens, for later steps to compute."""
        self._handle.append(for_native("token ids", tokens))

    def rewind(self, n: int) -> None:
        """Drop the last `n` known tokens. A shared block is copied before it is written again."""
        self._handle.rewind(checks.integer("n", n))

    def fork(self) -> "Sequence":
        """Return a second sequence with the same tokens, which shares all that is computed."""
        return Sequence(self._handle.fork(), self._pool)

    def keep_beam(self, b: int) -> None:
        """Gather beam `b`'s history into an ordinary sequence, and free the other beams.

        What the beam generated is then published for reuse, like any sequence's tokens.
        """
        copies = self._handle.begin_gather(checks.integer("b", b))
        copied = False
        try:
            if copies is not None and self._pool.kernels is not None:
                self._pool.kernels.copy_slots(copies)
            copied = True
        finally:
            self._handle.end_gather(copied)

    def close(self) -> None:
        """Publish the partial last block and let go of all blocks. Closing twice is harmless.

        A step that holds the sequence keeps its blocks until the step ends.
        """
        self._handle.close()
