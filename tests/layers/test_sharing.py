"""Layers that read another's K and V, and store none."""

from dataclasses import replace

import pytest
import torch

import kvgrove as kg
from tests.layers.support import FULL, STATE, Mixed, new_cache, serve, window
from tests.support import random_tokens
from tests.tiers.support import DictStore

LATENT = kg.Latent(1, 1)
STORING = [window(6), FULL, LATENT]
SHARING = [replace(layer, kv_source=index) for index, layer in enumerate(STORING)]


async def test_they_read_their_sources_and_take_no_memory(device):
    tokens, held = random_tokens(40, 0), []
    for layers in STORING, STORING + SHARING:
        cache, model = new_cache(layers, 128, device=device), Mixed(layers, device)
        assert [await serve(cache, model, tokens, chunk=7) for _ in range(2)] == [0, 39]
        with cache.open(tokens):
            held.append((cache.stats().live_bytes, kg.sequence_bytes(layers, 1000)))
    assert held[0] == held[1]


async def test_a_store_tells_sources_apart(device):
    store, tokens, hits = DictStore(), random_tokens(41, 0), []
    for source in 0, 1, 1:
        model = Mixed([FULL, FULL, replace(FULL, kv_source=source)], device)
        cache = new_cache(model.layers, 128, device=device, stores=[store])
        hits.append(await serve(cache, model, tokens))
        await cache.flush()
    assert hits == [0, 0, 40]


def test_fp8_is_read_with_the_scales_of_the_source(device):
    layers = [kg.Attention(1, 8), kg.Attention(1, 8, kv_source=0)]
    options = {"kv_dtype": torch.float8_e4m3fn, "kv_scales": [(0.1, 0.02), 7.0]}
    cache = new_cache(layers, 16, device=device, **options)
    q, k, v = torch.randn(3, 5, 1, 8, generator=torch.Generator().manual_seed(0)).to(device)
    with cache.open(range(5)) as seq, cache.prepare([seq]) as step:
        assert torch.equal(step.attend(0, q, k, v), step.attend(1, q))


def test_a_kernel_of_ones_own_may_write_the_source(device):
    cache = new_cache([FULL, replace(FULL, kv_source=0)], 16, device=device)
    x = torch.arange(3.0, device=device).view(3, 1, 1)
    with cache.open(range(3)) as seq, cache.prepare([seq]) as step:
        slots = step.slots(0)
        for view in cache.kv(0):
            view[slots // 4, slots % 4] = x
        assert step.attend(1, 0 * x).flatten().tolist() == [0, 0.5, 1]
        assert torch.equal(step.block_table(1), step.block_table(0))
        assert cache.kv(1)[0].data_ptr() == cache.kv(0)[0].data_ptr()
        step.commit()


def test_misuse_in_a_step_raises_and_changes_nothing(device):
    cache = new_cache([FULL, replace(FULL, kv_source=0)], 16, device=device)
    x = torch.ones(3, 1, 1, device=device)
    with cache.open(range(3)) as seq, cache.prepare([seq]) as step:
        with pytest.raises(kg.InvalidArgumentError, match="layer 0, which has not been written"):
            step.attend(1, x)
        with pytest.raises(kg.ArgumentTypeError, match="k must be a Tensor"):
            step.attend(0, x)
        step.write(0, x, x)
        for call in lambda: step.attend(1, x, x, 2 * x), lambda: step.write(1, x, 2 * x):
            with pytest.raises(kg.InvalidArgumentError, match="takes none of its own"):
                call()
        assert torch.equal(step.attend(1, x), x)
        step.commit()


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([replace(FULL, kv_source=0)], "not an earlier layer"),
        ([replace(FULL, kv_source=1), FULL], "not an earlier layer"),
        ([STATE, replace(FULL, kv_source=0)], "the same in all else"),
        ([window(4), replace(FULL, kv_source=0)], "the same in all else"),
        ([FULL, replace(FULL, kv_source=0), replace(FULL, kv_source=1)], "must store its own"),
    ],
)
def test_a_source_is_an_earlier_layer_of_the_same_kind(layers, message):
    with pytest.raises(kg.InvalidArgumentError, match=message):
        new_cache(layers, 16)
