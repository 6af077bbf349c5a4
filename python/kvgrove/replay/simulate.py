"""The replay itself: each prompt is opened, computed in one step and closed, in the real core.

This is the Rust core of `KVCacheManager`. It is driven directly, because importing torch for the
manager would take longer than most replays do.
"""

import time
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from kvgrove._native import CacheHandle, SequenceBase
from kvgrove.config import CacheConfig
from kvgrove.replay.workload import Prompt, Workload


def replay_hits(workload: Workload, config: CacheConfig) -> Iterator[int]:
    """Yield each prompt's hit tokens. One that is larger than the pool changes nothing."""
    tokens_per_block = config.tokens_per_block
    # A pool with room for every prompt apart evicts nothing, so a larger one need not be built.
    room = workload.total_tokens + len(workload.prompts) * tokens_per_block
    blocks = min(config.max_tokens or room, room) // tokens_per_block
    native = CacheHandle(
        config, (blocks, 0, 0, 0), [(None, 0, False)], None, b"", weakref.ref(time.monotonic)
    )
    for prompt in workload.prompts:
        if prompt.length > blocks * tokens_per_block:
            yield 0
            continue
        scope = prompt.salt.encode(errors="surrogatepass"), None, list[tuple[int, int, bytes]]()
        sequence = native.open(workload.tokens(prompt), scope, None, None)
        step, _ = native.prepare((SequenceBase(sequence),), None, None, None, False)
        step.commit(None, None, None, None)
        sequence.close()
        yield sequence.cached_tokens()


class Ceiling(NamedTuple):
    """The result with unlimited memory."""

    hit_rate: float
    distinct_tokens: int
    """The tokens that such a cache would hold in the end."""


def find_ceiling(workload: Workload) -> Ceiling:
    """Return what a cache that never evicts would hit, without building one."""
    hit_tokens = distinct_tokens = 0
    for prompt, (best, _) in zip(workload.prompts, best_matches(workload), strict=True):
        hit_tokens += min(best.tokens, prompt.length - 1)  # The last token's logits are needed.
        distinct_tokens += prompt.length - best.tokens
    return Ceiling(hit_tokens / workload.total_tokens, distinct_tokens)


class Match(NamedTuple):
    tokens: int
    earlier: int
    """The index of the prompt that begins with these tokens too."""


def best_matches(workload: Workload) -> list[list[Match]]:
    """Return two matches for each prompt. No earlier prompt has more in common than the first.

    In sorted order, the best match is the nearest earlier prompt on the left or on the right. So
    the prompts are linked in sorted order and then unlinked from the latest to the earliest: when a
    prompt's turn comes, its two neighbours are those candidates.
    """
    prompts = [*workload.prompts, Prompt("", (), 0)]  # The empty prompt closes the ring.
    end = len(workload.prompts)
    ring = [end, *sorted(range(end), key=prompts.__getitem__)]
    left, right = [end] * len(ring), [end] * len(ring)
    for place, index in enumerate(ring):
        left[index], right[ring[place - 1]] = ring[place - 1], index

    matches = []
    for index in reversed(range(end)):
        before, after = left[index], right[index]
        right[before], left[after] = after, before
        both = (
            Match(common_tokens(prompts[index], prompts[other], workload.tokens_per_id), other)
            for other in (before, after)
        )
        matches.append(sorted(both, reverse=True))
    return matches[::-1]


def common_tokens(one: Prompt, other: Prompt, tokens_per_id: int) -> int:
    if one.salt != other.salt:
        return 0
    ids, other_ids = one.ids(), other.ids()
    shorter = min(len(ids), len(other_ids))
    [differences] = (ids[:shorter] != other_ids[:shorter]).nonzero()
    common_ids = int(differences[0]) if len(differences) else shorter
    return min(common_ids * tokens_per_id, one.length, other.length)
