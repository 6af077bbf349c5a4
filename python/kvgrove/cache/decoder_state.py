"""A view of the cache indirection that beams read their histories through."""

from kvgrove._native import Books


class DecoderState:
    """The one owner of cache indirection, which lives in the core: `KVCacheManager.decoder_state`.

    A sequence takes a slot when it widens, with an input and an output table as large as its beams
    and their unshared positions. Each commit writes the output from the input and swaps the two.
    Closing the sequence or keeping a beam frees the slot. `Step.cache_indirection` shows the rows.
    """

    __slots__ = ("_books",)

    def __init__(self, books: Books) -> None:
        self._books = books

    @property
    def slots_in_use(self) -> int:
        """The number of sequences that have widened."""
        return self._books.decoder_state()[0]

    @property
    def nbytes(self) -> int:
        """The memory of their tables."""
        return self._books.decoder_state()[1]
