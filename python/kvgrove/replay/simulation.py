"""The replay itself: each prompt is opened, computed in one step and closed, in a real cache."""

from collections.abc import Iterator
from dataclasses import replace

from kvgrove.cache.manager import KVCacheManager
from kvgrove.config import Attention, CacheConfig
from kvgrove.replay.workload import Workload

# The books are the same whatever a token stores.
_LAYERS = [Attention(num_kv_heads=1, head_dim=1)]


def replay_hits(workload: Workload, config: CacheConfig) -> Iterator[int]:
    """Yield each prompt's hit tokens. One that is larger than the pool changes nothing."""
    # A pool with room for every prompt apart evicts nothing, so a larger one need not be built.
    room = workload.total_tokens + len(workload.prompts) * config.tokens_per_block
    config = replace(config, max_tokens=min(config.max_tokens or room, room))
    cache = KVCacheManager(_LAYERS, config, device="meta")
    pool_tokens = cache.stats().total_blocks * config.tokens_per_block
    for prompt in workload.prompts:
        if prompt.length > pool_tokens:
            yield 0
            continue
        with cache.open(workload.tokens(prompt), salt=prompt.salt) as sequence:
            hit_tokens = sequence.cached_tokens
            cache.prepare([sequence]).commit()
        yield hit_tokens
