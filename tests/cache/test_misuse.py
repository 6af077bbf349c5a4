"""Misuse raises a typed error that names the cause, and leaves the cache as it was."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

import kvgrove as kg
from tests.support import advance, kept, run, small_cache, span, write_zeros


@pytest.fixture
def cache(device):
    """A cache of 256 tokens that is full of two prompts."""
    cache = small_cache(16, 16, device)
    run(cache, span(0, 127))
    run(cache, span(1000, 1127))
    yield cache
    assert cache.stats().live_blocks == 0


@contextmanager
def refused(cache, error, cause):
    before = cache.stats(), kept(cache, span(0, 127)), kept(cache, span(1000, 1127))
    with pytest.raises(error, match=cause) as raised:
        yield
    assert isinstance(raised.value, kg.KVGroveError)
    assert (cache.stats(), kept(cache, span(0, 127)), kept(cache, span(1000, 1127))) == before


@pytest.mark.parametrize("counts", [None, [1]])
def test_a_prompt_that_can_never_fit_evicts_nothing(cache, counts):
    with cache.open(span(2000, 2999)) as seq:
        with refused(
            cache, kg.RequestTooLargeError, "1000 tokens.*63 blocks.*16 blocks.*256 tokens"
        ):
            cache.prepare([seq], counts)
        seq.rewind(990)
        advance(cache, seq)


def test_a_step_that_does_not_fit_now_evicts_nothing(cache):
    with cache.open([1] * 100) as a, cache.open([2] * 100) as b:
        with cache.open(span(0, 64)):
            assert cache.headroom([a, b]) == -2
            with refused(cache, kg.CacheFullError, "14 more blocks, but only 12 of 16"):
                cache.prepare([a, b])
        cache.prepare([a, b]).abort()


@pytest.mark.parametrize(
    ("tokens", "error", "cause"),
    [
        ([], ValueError, "empty"),
        (torch.tensor([]), ValueError, "empty"),
        ([1, -1], ValueError, "item 1 is -1"),
        ([2**31], ValueError, "item 0 is 2147483648"),
        ([2**80], ValueError, "item 0 is 1208925"),
        (np.array([1, 2, 2**40]), ValueError, "item 2 is 1099511627776"),
        ([1.0], TypeError, "item 0 is a float"),
        ([[1, 2]], TypeError, "item 0 is a list"),
        (torch.ones(3, dtype=torch.bfloat16), TypeError, "bfloat16"),
        (np.array([True]), TypeError, "bool"),
        (torch.ones(1, 3, dtype=torch.int64), ValueError, r"\(1, 3\)"),
        ("text", TypeError, "str"),
        (None, TypeError, "NoneType"),
    ],
)
def test_bad_tokens(cache, tokens, error, cause):
    for call in cache.open, cache.match:
        with refused(cache, error, cause):
            call(tokens)


def test_bad_steps(cache):
    with cache.open([5, 6]) as seq, small_cache(1, 4).open([1]) as foreign:
        for seqs, options, error, cause in [
            ([], {}, ValueError, "at least one"),
            (seq, {}, TypeError, "seqs must be a list"),
            ([seq, 3], {}, TypeError, "not a int"),
            ([seq, seq], {}, ValueError, "twice"),
            ([seq, foreign], {}, ValueError, "another cache"),
            ([seq], {"counts": [0]}, ValueError, "is 0, but must be 1 to 2"),
            ([seq], {"counts": [3]}, ValueError, "is 3, but must be 1 to 2"),
            ([seq], {"counts": [-1]}, ValueError, "is -1"),
            ([seq], {"counts": [1, 1]}, ValueError, "2 counts for 1"),
            ([seq], {"logits": "first"}, ValueError, "'first'"),
        ]:
            with refused(cache, error, cause):
                cache.prepare(seqs, **options)
        with refused(cache, ValueError, "rewind 3 tokens of a sequence of 2"):
            seq.rewind(3)
        advance(cache, seq)
        with refused(cache, ValueError, "no uncomputed token"):
            cache.prepare([seq])


def test_bad_tensors(cache, device):
    good = torch.zeros(2, 1, 8, dtype=torch.float16, device=device)
    with cache.open([5, 6]) as seq, cache.prepare([seq]) as step:
        for bad, error, cause in [
            (good.float(), TypeError, "dtype torch.float32, not torch.float16"),
            (good[:1], ValueError, r"\(1, 1, 8\)"),
            (good[..., :4], ValueError, r"\(2, 1, 4\)"),
            (good[:, :0], ValueError, r"\(2, 0, 8\)"),
            (good[0], ValueError, r"\(1, 8\)"),
            (good.to("meta"), ValueError, "meta"),
            (None, TypeError, "Tensor"),
        ]:
            for place in range(3):
                with refused(cache, error, f"^{'qkv'[place]} .*{cause}"):
                    step.attend(0, *(bad if at == place else good for at in range(3)))
        for layer in -1, 1:
            with refused(cache, ValueError, "layer must be 0 to 0"):
                step.write(layer, good, good)
        for options in {"scale": torch.nan}, {"softcap": 0}:
            with refused(cache, ValueError, next(iter(options))):
                step.attend(0, good, good, good, **options)
        with refused(cache, ValueError, "2 next tokens, but 1 rows"):
            step.commit([1, 2])
        write_zeros(cache, step)
        step.commit([1])


def test_a_busy_sequence(cache):
    with cache.open([5, 6]) as seq, cache.prepare([seq]):
        for call in (
            lambda: cache.prepare([seq]),
            lambda: seq.append([1]),
            lambda: seq.rewind(1),
            seq.fork,
        ):
            with refused(cache, kg.SequenceBusyError, "in a step"):
                call()


def test_a_closed_sequence(cache):
    with cache.open(span(0, 99)) as other:
        seq = cache.open(span(0, 127))
        seq.close()
        stats = cache.stats()
        seq.close()
        assert cache.stats() == stats
        assert stats.live_blocks == len(other.block_ids()) == 7
        calls = [
            seq.block_ids,
            seq.fork,
            seq.__len__,
            lambda: seq.append([1]),
            lambda: seq.rewind(0),
        ]
        for call in [*calls, lambda: cache.prepare([seq])]:
            with refused(cache, kg.SequenceClosedError, "closed"):
                call()


@pytest.mark.parametrize("end", [kg.Step.commit, kg.Step.abort])
def test_a_stale_step(cache, device, end):
    kv = torch.zeros(1, 1, 8, dtype=torch.float16, device=device)
    with cache.open([5]) as seq:
        with cache.prepare([seq]) as step:
            step.write(0, kv, kv)
            assert step.tokens.tolist() == [5]
            end(step)
        seq.append([6])
        with cache.prepare([seq]):
            uses = [
                lambda: step.tokens,
                lambda: step.cache_indirection,
                lambda: step.write(0, kv, kv),
            ]
            for call in [step.commit, step.abort, step.slots, *uses]:
                with refused(cache, kg.StaleStepError, "committed or aborted"):
                    call()


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: kg.Attention(0, 8), ValueError, "num_kv_heads"),
        (lambda: kg.Attention(1, 513), ValueError, "head_dim must be 1 to 512, not 513"),
        (lambda: kg.Attention(1, 8.0), TypeError, "head_dim"),
        (lambda: kg.CacheConfig(tokens_per_block=24), ValueError, "power of two, not 24"),
        (lambda: kg.CacheConfig(tokens_per_block=2048), ValueError, "2048"),
        (lambda: kg.CacheConfig(max_bytes="lots"), ValueError, "'lots'"),
        (lambda: kg.CacheConfig(memory_fraction=1), ValueError, "below 1"),
        (lambda: kg.CacheConfig(eviction="fifo"), ValueError, "'fifo'"),
        (lambda: kg.SchedulerConfig(policy="static"), ValueError, "'static'"),
        (lambda: kg.KVCacheManager([]), ValueError, "empty"),
        (lambda: kg.KVCacheManager([kg.Attention(1, 8)], dtype=torch.int8), ValueError, "int8"),
        (lambda: kg.KVCacheManager([kg.Attention(1, 8)], device="meta"), ValueError, "max_tokens"),
        (lambda: small_cache(1, 16, max_tokens=15), ValueError, "max_tokens=15 gives 0 blocks"),
        (lambda: small_cache(2**40, 16), ValueError, "1099511627776 blocks"),
        (lambda: small_cache(2**30, 1024, "cpu"), kg.DeviceError, "cannot allocate"),
        (lambda: small_cache(1, 1, "tpu"), ValueError, "'tpu'"),
        (lambda: small_cache(1, 1, "cuda:99"), kg.DeviceError, "cuda:99"),
    ],
)
def test_bad_configurations(make, error, cause):
    with pytest.raises(error, match=cause) as raised:
        make()
    assert isinstance(raised.value, kg.KVGroveError)


def test_a_meta_cache_cannot_attend():
    cache, kv = small_cache(1, 4), torch.zeros(1, 1, 8, dtype=torch.float16)
    with cache.open([1]) as seq, cache.prepare([seq]) as step, refused(cache, ValueError, "meta"):
        step.attend(0, kv, kv, kv)
