"""Latents, learned sinks and FP8 through a step, against dense attention."""

import pytest
import torch

import kvgrove as kg
from tests.layers.support import new_cache
from tests.support import write_zeros
from tests.tiers.support import DictStore

FP8 = torch.float8_e4m3fn


def dense(q, k, v, sinks=None):
    scores = torch.einsum("qhd,kd->hqk", q.double(), k[:, 0].double()) * q.shape[-1] ** -0.5
    scores = scores.masked_fill(torch.ones_like(scores, dtype=bool).triu(1), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,kd->qhd", scores.softmax(-1)[..., : len(k)], v[:, 0].double()).float()


def attended(cache, layer, q, *kv, **options):
    """Attend in a prefill and then a token at a time."""
    outputs = []
    with cache.open(range(len(q))) as seq:
        for part in [slice(0, -3), slice(-3, -2), slice(-2, -1), slice(-1, None)]:
            with cache.prepare([seq], [len(q[part])]) as step:
                write_zeros(cache, step)
                outputs.append(
                    step.attend(layer, q[part], *(tensor[part] for tensor in kv), **options)
                )
                step.commit()
    return torch.cat(outputs)


def randn(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device)


def test_a_latent_takes_its_own_size_and_is_its_own_value(device):
    cache = new_cache([kg.Latent(576, 512)] * 2, 64, 16, device=device)
    q, latent = randn(device, 32, 16, 576), randn(device, 32, 1, 576)
    torch.testing.assert_close(
        attended(cache, 1, q, latent), dense(q, latent, latent[..., :512]), atol=1e-4, rtol=1e-4
    )
    assert cache.stats().peak_live_bytes == 32 * 2 * 576 * 4
    assert [part.shape[1:] for part in cache.kv(0)] == [(16, 1, 576), (16, 1, 512)]


def test_learned_sinks_join_the_softmax(device):
    cache = new_cache([kg.Attention(1, 8)], 64, device=device)
    q, k, v, sinks = (
        randn(device, 9, 4, 8),
        randn(device, 9, 1, 8),
        randn(device, 9, 1, 8) ** 2,
        randn(device, 4),
    )
    torch.testing.assert_close(
        attended(cache, 0, q, k, v, sinks=sinks.double()), dense(q, k, v, sinks)
    )
    cache.reset()
    with pytest.raises(kg.InvalidArgumentError, match="each of 4 query heads"):
        attended(cache, 0, q, k, v, sinks=sinks[:3])


def test_fp8_is_scaled_by_layer_and_saturates(device):
    cache = new_cache(
        [kg.Attention(1, 8)] * 2, 64, device=device, kv_dtype=FP8, kv_scales=[1, (0.5, 4)]
    )
    q, k, v = randn(device, 9, 2, 8), randn(device, 9, 1, 8), 500 * randn(device, 9, 1, 8)
    v[0, 0, :2] = torch.tensor([torch.inf, -1e9])
    stored = [
        (part / scale).clamp(-448, 448).to(FP8).float() * scale
        for part, scale in ((k, 0.5), (v, 4))
    ]
    torch.testing.assert_close(attended(cache, 1, q, k, v), dense(q, *stored), atol=1e-2, rtol=1e-4)
    assert cache.kv(1)[0].dtype == FP8


def test_fp8_halves_the_bytes_of_bf16():
    def blocks(**options):
        config = kg.CacheConfig(max_bytes="1MiB", **options)
        cache = kg.KVCacheManager(
            [kg.Attention(2, 64)], config, device="meta", dtype=torch.bfloat16
        )
        return cache.stats().total_blocks

    assert blocks(kv_dtype=FP8) == 2 * blocks() == 2 * blocks(kv_dtype=torch.bfloat16)


async def test_another_window_format_or_scale_never_matches(device):
    store, plain = DictStore(), kg.Attention(1, 8)
    variants = [
        ([plain], {}),
        ([kg.Attention(1, 8, window=100)], {}),
        ([kg.Attention(1, 8, window=100, sink_tokens=1)], {}),
        ([kg.Latent(16, 8)], {}),
        ([kg.Latent(16, 8, window=100)], {}),
        ([plain], {"kv_dtype": FP8}),
        ([plain], {"kv_dtype": FP8, "kv_scales": [(1, 2)]}),
    ]
    for expected in 0, 8:
        for layers, options in variants:
            async with new_cache(layers, 64, device=device, stores=[store], **options) as cache:
                with cache.open(range(9)) as seq:
                    await seq.ready()
                    assert seq.cached_tokens == expected
                    with cache.prepare([seq]) as step:
                        write_zeros(cache, step)
                        step.commit()


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"kv_dtype": torch.float8_e5m2}, "kv_dtype must be"),
        ({"kv_scales": [1.0]}, "needs kv_dtype"),
        ({"kv_dtype": FP8, "kv_scales": [1.0, 1.0]}, "2 entries, but there are 1 layers"),
        ({"kv_dtype": FP8, "kv_scales": [0]}, "each scale"),
    ],
)
def test_bad_formats_are_refused(options, text):
    with pytest.raises(kg.InvalidArgumentError, match=text):
        new_cache([kg.Attention(1, 8)], 64, **options)


@pytest.mark.parametrize("scales", [{1: 0.5, 2: 0.25}, {0.5, 0.25}, b"12"])
def test_scales_that_are_no_list_are_refused(scales):
    with pytest.raises(kg.ArgumentTypeError, match="kv_scales must be a list"):
        kg.CacheConfig(kv_dtype=FP8, kv_scales=scales)
