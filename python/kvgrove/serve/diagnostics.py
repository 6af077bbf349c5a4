"""Why a prompt missed the cache, by comparison with the prompt of an earlier response."""

import zlib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2b
from itertools import takewhile
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from kvgrove.cache.inputs import Media
from kvgrove.config import CacheConfig
from kvgrove.params import Chat
from kvgrove.serve.tenants import Tenant

MAX_RECORDS = 1024
MAX_DIGESTS = 1 << 20
"""The limits on records, and on their block digests in all. They apply to each tenant alone."""

Cause = Literal[
    "not_found",
    "model_changed",
    "tools_changed",
    "system_changed",
    "messages_changed",
    "evicted",
    "other_replica",
    "reuse_disabled",
]

RecordKey = tuple[Tenant, bytes | None, str]
"""A tenant, its salt, and a response's id."""


@dataclass(frozen=True)
class Diagnosis:
    """Why a prompt missed the cache. The counts are of tokens in whole blocks."""

    cause: Cause | None
    """`None` if the prompt hit all of `reusable_tokens`."""

    reusable_tokens: int = 0
    """What the prompt would have hit, had it begun with the earlier one."""

    missed_tokens: int = 0

    matched_tokens: int = 0
    """The start that the two prompts have in common."""


@dataclass(frozen=True)
class PromptRecord:
    """The digests of a prompt. They never serve a hit, and never reach a client."""

    replica: int | str
    model: bytes
    tools: bytes
    system: bytes
    blocks: NDArray[np.uint64]

    @classmethod
    def of(
        cls,
        chat: Chat,
        token_ids: NDArray[np.uint32],
        block_size: int,
        model: object,
        replica: int | str,
    ) -> Self:
        system = list(takewhile(lambda message: message["role"] == "system", chat.messages))
        blocks = token_ids[: len(token_ids) // block_size * block_size].reshape(-1, block_size)
        # A random linear hash covers all blocks in one product. A collision only misleads a report.
        factors = np.random.default_rng(0).integers(2**64, size=block_size, dtype=np.uint64)
        digests = blocks.astype(np.uint64) @ factors
        return cls(replica, _digest(model), _digest(chat.tools), _digest(system), digests)

    def diagnose(
        self, earlier: Self | None, prefill_tokens: int, cached_tokens: int, config: CacheConfig
    ) -> Diagnosis:
        if earlier is None:
            return Diagnosis("not_found")
        size = config.tokens_per_block
        # A prompt's last token is always computed.
        reusable = min(len(earlier.blocks), (prefill_tokens - 1) // size) * size
        matched = min(reusable, common_prefix_length(self.blocks, earlier.blocks) * size)
        causes: dict[Cause, bool] = {  # The first that holds is reported.
            "reuse_disabled": not config.reuse,
            "model_changed": self.model != earlier.model,
            "tools_changed": matched < reusable and self.tools != earlier.tools,
            "system_changed": matched < reusable and self.system != earlier.system,
            "messages_changed": matched < reusable,
            "other_replica": self.replica != earlier.replica,
            "evicted": True,
        }
        missed = max(0, reusable - cached_tokens)
        cause = next(cause for cause, holds in causes.items() if holds) if missed else None
        return Diagnosis(cause, reusable, missed, matched)


class PromptHistory:
    """The records of each tenant's latest responses."""

    def __init__(self) -> None:
        self._records: defaultdict[Tenant, OrderedDict[RecordKey, PromptRecord]]
        self._records = defaultdict(OrderedDict)
        self._num_digests: Counter[Tenant] = Counter()

    def find(self, key: RecordKey) -> PromptRecord | None:
        return self._records[key[0]].get(key)

    def add(self, key: RecordKey, record: PromptRecord) -> None:
        tenant = key[0]
        records = self._records[tenant]
        records[key] = record
        self._num_digests[tenant] += len(record.blocks)
        while len(records) > MAX_RECORDS or self._num_digests[tenant] > MAX_DIGESTS:
            self._num_digests[tenant] -= len(records.popitem(last=False)[1].blocks)


def marked_tokens(
    tokens: list[int] | NDArray[np.int32], media: Iterable[Media]
) -> NDArray[np.uint32]:
    """Return tokens with a hash in place of each span's first, for estimates of what is shared."""
    marked = np.array(tokens, np.uint32)
    for span in media:
        marked[span.start] = zlib.crc32(span.digest) | 1 << 31
    return marked


def common_prefix_length(first: NDArray[Any], second: NDArray[Any]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _digest(value: object) -> bytes:
    return blake2b(repr(value).encode(), digest_size=8).digest()
