"""Requests in a compact form.

A prompt is a list of int32 ids, each of which stands for a run of equal tokens: one token in a log
of prompts, a whole block in a trace. The ids are cut into chunks, and equal chunks are stored once,
so a prefix that many prompts share costs each of them only pointers.
"""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ids: TypeAlias = NDArray[np.int32]

_CHUNK_BYTES = 512


class Prompt(NamedTuple):
    """One request. Sorting prompts puts those next to each other that have most in common."""

    salt: str
    """Only prompts with equal salts share anything."""

    chunks: tuple[bytes, ...]
    length: int
    """In tokens. The last id may stand for fewer than the others."""

    def ids(self) -> Ids:
        return np.frombuffer(b"".join(self.chunks), np.int32)


class ChunkStore:
    """Keeps one copy of each chunk."""

    def __init__(self) -> None:
        self._chunks: dict[bytes, bytes] = {}

    def cut(self, ids: Ids) -> tuple[bytes, ...]:
        data = ids.tobytes()
        chunks = [data[at : at + _CHUNK_BYTES] for at in range(0, len(data), _CHUNK_BYTES)]
        return tuple(map(self._chunks.setdefault, chunks, chunks))


@dataclass(frozen=True, slots=True)
class Workload:
    """Prompts in order of arrival."""

    prompts: list[Prompt]
    tokens_per_id: int
    empty_records: int
    """The records of the file that gave no request."""

    @property
    def total_tokens(self) -> int:
        return sum(prompt.length for prompt in self.prompts)

    def tokens(self, prompt: Prompt) -> Ids:
        """Return tokens that agree with another prompt's exactly as far as the ids do."""
        ids = prompt.ids()
        tokens = np.empty((len(ids), min(self.tokens_per_id, prompt.length)), np.int32)
        tokens[:] = ids[:, None]
        return tokens.reshape(-1)[: prompt.length]
