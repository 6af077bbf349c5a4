"""What a cache that never evicts would hit, without building one.

It would match each prompt against the earlier prompt that has most in common with it. In sorted
order, that is the nearest earlier prompt on the left or on the right. So the prompts are linked in
sorted order and then unlinked from the latest to the earliest: when a prompt's turn comes, its two
neighbours are those candidates.
"""

from typing import NamedTuple

from kvgrove.replay.workload import Prompt, Workload

_NOBODY = Prompt("", (), 0)


class Ceiling(NamedTuple):
    """The result with unlimited memory."""

    hit_rate: float
    distinct_tokens: int
    """The tokens that such a cache would hold in the end."""


def find_ceiling(workload: Workload) -> Ceiling:
    prompts = [*workload.prompts, _NOBODY]
    end = len(workload.prompts)
    ring = [end, *sorted(range(end), key=prompts.__getitem__)]
    left, right = [end] * len(ring), [end] * len(ring)
    for place, index in enumerate(ring):
        left[index], right[ring[place - 1]] = ring[place - 1], index

    hit_tokens = distinct_tokens = 0
    for index in reversed(range(end)):
        prompt, before, after = prompts[index], left[index], right[index]
        right[before], left[after] = after, before
        known = max(
            _common_tokens(prompt, prompts[before], workload.tokens_per_id),
            _common_tokens(prompt, prompts[after], workload.tokens_per_id),
        )
        hit_tokens += min(known, prompt.length - 1)  # The last token's logits are needed.
        distinct_tokens += prompt.length - known
    return Ceiling(hit_tokens / workload.total_tokens, distinct_tokens)


def _common_tokens(one: Prompt, other: Prompt, tokens_per_id: int) -> int:
    if one.salt != other.salt:
        return 0
    ids, other_ids = one.ids(), other.ids()
    shorter = min(len(ids), len(other_ids))
    [differences] = (ids[:shorter] != other_ids[:shorter]).nonzero()
    common_ids = int(differences[0]) if len(differences) else shorter
    return min(common_ids * tokens_per_id, one.length, other.length)
