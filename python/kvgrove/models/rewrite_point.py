"""Finds the position from which a chat template will rewrite a prompt.

Templates for reasoning models keep the reasoning of the answers since the user's last message, and
drop it once the user speaks again. That later prompt agrees with this one only up to its first
reasoning, which may be many tool calls back. A model with windows or recurrent layers can resume
there only if the cache has kept a checkpoint. It is a guess, on which no answer depends.
"""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from kvgrove.errors import KVGroveError
from kvgrove.models.tokenizer import Tokenizer
from kvgrove.params import Chat

_MAX_EMPTY_TOKENS = 2
"""Reasoning of so few tokens is only the white space that a template leaves in its place."""


class RewritePointFinder:
    """Reads token ids, so it does not matter who has applied the template."""

    def __init__(self, header: list[int], opening: list[int], closing: list[int]) -> None:
        self._header, self._opening, self._closing = header, opening, closing

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self | None:
        """Return `None` unless the tokenizer's template has reasoning."""
        try:
            if (reasoning := tokenizer.response_format.reasoning) is None:
                return None
            text = tokenizer.render_chat(Chat([{"role": "user", "content": "kvgrove"}]))
        except KVGroveError:
            return None
        header = text.rpartition("kvgrove")[2].partition(reasoning.open)[0]
        return cls(*map(tokenizer.encode_rendered, (header, reasoning.open, reasoning.close)))

    def find(self, tokens: NDArray[np.int32]) -> int | None:
        """Return where the first reasoning of an answer begins, or else the first empty one."""
        # A system prompt may spell out the markup, so the search begins at the first answer.
        start = next(iter(_occurrences(tokens, self._header)), 0)
        openings = _occurrences(tokens, self._opening)
        if not len(openings := openings[openings >= start]):
            return None
        closings = np.append(_occurrences(tokens, self._closing), np.iinfo(np.int32).max)
        lengths = closings[closings.searchsorted(openings)] - openings - len(self._opening)
        return int(openings[np.argmax(lengths > _MAX_EMPTY_TOKENS)])


def _occurrences(tokens: NDArray[np.int32], pattern: list[int]) -> NDArray[np.intp]:
    if not 0 < len(pattern) <= len(tokens):
        return np.empty(0, np.intp)
    starts = np.flatnonzero(tokens[: len(tokens) - len(pattern) + 1] == pattern[0])
    for offset, token in enumerate(pattern[1:], 1):
        starts = starts[tokens[starts + offset] == token]
    return starts
