"""Chunked attention: what is held, where a hit can end, and what a store keeps apart."""

import pytest

import kvgrove as kg
from tests.layers.support import FULL, Mixed, chunks, compute, new_cache, serve, window
from tests.support import advance, random_tokens
from tests.tiers.support import DictStore


def test_a_new_chunk_frees_the_blocks_of_the_last():
    cache, live = new_cache([chunks(8)], 64, reuse=False), []
    with cache.open([0]) as seq:
        for _ in range(17):
            advance(cache, seq, [0])
            live.append(cache.stats().live_blocks)
    assert live == [1, 1, 1, 1, 2, 2, 2, 0] * 2 + [1]


@pytest.mark.parametrize("size", [1, 3, 4, 6, 8, 13])
def test_sequence_bytes_is_the_smallest_pool_for_any_length(size):
    def decode(max_bytes):
        config = kg.CacheConfig(max_bytes=max_bytes, tokens_per_block=4)
        cache = kg.KVCacheManager([chunks(size)], config, device="meta")
        with cache.open([0]) as seq:
            for _ in range(60):
                advance(cache, seq, [0])

    needed = kg.sequence_bytes([chunks(size)], 10_000, tokens_per_block=4)
    decode(needed)
    with pytest.raises((kg.RequestTooLargeError, kg.InvalidArgumentError)):
        decode(needed - 1)


async def test_a_prompt_far_longer_than_the_pool(device):
    model = Mixed([chunks(11), chunks(8), window(8)], device)
    cache, tokens = new_cache(model.layers, 32, device=device), random_tokens(300, 0)
    assert [await serve(cache, model, tokens, chunk=7) for _ in range(2)] == [0, 299]


def test_a_sequence_resumes_at_the_start_of_a_chunk_without_its_blocks(device):
    model, tokens = Mixed([chunks(16), FULL], device), random_tokens(50, 0)
    cache = new_cache(model.layers, 128, device=device, reuse=False)
    with cache.open(tokens) as seq:
        compute(cache, model, seq, tokens)
        seq.rewind(22)
        assert (len(seq), seq.num_computed) == (28, 16)
        compute(cache, model, seq, tokens[:28])


async def test_a_store_keeps_chunks_and_sliding_windows_apart(device):
    store, tokens, hits = DictStore(), random_tokens(45, 0), []
    for layer in window(16), chunks(16), chunks(16):
        model = Mixed([layer, FULL], device)
        cache = new_cache(model.layers, 128, device=device, stores=[store])
        hits.append(await serve(cache, model, tokens))
        await cache.flush()
    assert hits == [0, 0, 44]


@pytest.mark.parametrize("options", [{}, {"window": 8, "sink_tokens": 1}])
def test_chunks_need_a_size_and_have_no_sink_tokens(options):
    with pytest.raises(kg.InvalidArgumentError, match="chunked=True needs a window"):
        kg.Attention(1, 8, chunked=True, **options)
