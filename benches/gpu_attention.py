"""`step.attend`, its write included, against torch's fused attention on contiguous K and V.

Both must give the same answer before they are timed. Deterministic attention is compared with the
default instead.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

import kvgrove as kg
from benches.gpu_timing import Timer, rate
from benches.table import Row

GROUP, KV_HEADS, DIM, DTYPE = 4, 8, 128, torch.bfloat16


def decode(
    timer: Timer, batch: int, length: int, group: int, kv_dtype: torch.dtype | None
) -> Iterator[Row]:
    """`group` is the number of query heads for each KV head."""
    copy_bytes_per_s, stored = timer.copy_bytes_per_s, kv_dtype or DTYPE
    kv = random_kv(timer, batch, length).to(stored).to(DTYPE)  # The cache then rounds nothing.
    cache = new_cache(timer, batch, length, kv_dtype)
    seqs = [computed(cache, kv[:, row], length - 1) for row in range(batch)]
    with cache.prepare(seqs) as step:
        ours_s, torch_s = compare(timer, step, kv, group)
    work = f"Decode attention, {batch} x {length:,}, group of {group}{', FP8' if kv_dtype else ''}"
    speed = kv.numel() * stored.itemsize / ours_s
    yield Row(work, "a copy", speed / copy_bytes_per_s, 0.85, rate(speed), rate(copy_bytes_per_s))
    yield against_torch(work, ours_s, torch_s)


def prefill(timer: Timer, cached: int, new: int) -> Iterator[Row]:
    cache, kv = new_cache(timer, 1, cached + new), random_kv(timer, 1, cached + new)
    with computed(cache, kv[:, 0], cached) as seq, cache.prepare([seq]) as step:
        times_s = compare(timer, step, kv)
    yield against_torch(f"Prefill attention, {new:,} after {cached:,}", *times_s, target=0.7)


def shared_prompt(timer: Timer, width: int, length: int) -> Iterator[Row]:
    """Beams read their prompt once. torch has a copy of it for each."""
    cache, kv = new_cache(timer, width, length + 1), random_kv(timer, width, length + 1)
    kv[:, 1:, :, :length] = kv[:, :1, :, :length]
    with cache.open(range(length)) as seq:
        with cache.prepare([seq]) as step:
            step.write(0, *kv[:, 0, :, :length].transpose(1, 2))
            step.commit(range(width), parents=[0] * width)
        with cache.prepare([seq]) as step:
            times_s = compare(timer, step, kv)
    yield against_torch(f"Attention of {width} beams over a prompt of {length:,}", *times_s)


def deterministic(timer: Timer, batch: int, length: int, new: int) -> Iterator[Row]:
    """Each row computes its last `new` positions, with `deterministic_attention` and without."""
    kv = random_kv(timer, batch, length)
    q = torch.randn(batch * new, KV_HEADS * GROUP, DIM, dtype=DTYPE, device=timer.device)
    k, v = kv[:, :, :, -new:].transpose(2, 3).flatten(1, 2).contiguous()
    with ExitStack() as stack:
        sides = []
        for is_deterministic in True, False:
            cache = new_cache(timer, batch, length, is_deterministic=is_deterministic)
            seqs = [computed(cache, kv[:, row], length - new) for row in range(batch)]
            sides.append(partial(stack.enter_context(cache.prepare(seqs)).attend, 0, q, k, v))
        ours, default = (side() for side in sides)
        assert (ours - default).norm() <= 0.02 * default.norm(), "it differs from the default"
        cache = new_cache(timer, 1, length, is_deterministic=True)
        with computed(cache, kv[:, -1], length - 1) as seq, cache.prepare([seq]) as step:
            alone = step.attend(0, q[-1:], k[-1:], v[-1:])
        assert torch.equal(alone, ours[-1:]), "a token alone gets other bits"
        ours_s, default_s = timer.kernels(*sides)
    work = f"Deterministic attention, {batch} x {new:,} after {length - new:,}"
    times = (f"{time_s * 1e3:.3f} ms" for time_s in (ours_s, default_s))
    yield Row(work, "the default", default_s / ours_s, None, *times)


def new_cache(
    timer: Timer,
    rows: int,
    length: int,
    kv_dtype: torch.dtype | None = None,
    is_deterministic: bool = False,
) -> kg.KVCacheManager:
    config = kg.CacheConfig(
        max_tokens=rows * (length + 16),
        kv_dtype=kv_dtype,
        reuse=False,
        deterministic_attention=is_deterministic,
    )
    layers = [kg.Attention(KV_HEADS, DIM)]
    return kg.KVCacheManager(layers, config, device=timer.device, dtype=DTYPE)


def random_kv(timer: Timer, rows: int, length: int) -> torch.Tensor:
    return torch.randn(2, rows, KV_HEADS, length, DIM, dtype=DTYPE, device=timer.device)


def computed(cache: kg.KVCacheManager, kv: torch.Tensor, count: int) -> kg.Sequence:
    """Open a sequence as long as one row's K and V, of which so many are in the cache."""
    seq = cache.open(range(kv.shape[2]))
    if count:
        with cache.prepare([seq], [count]) as step:
            step.write(0, *kv[:, :, :count].transpose(1, 2))
            step.commit()
    return seq


def compare(
    timer: Timer, step: kg.Step, kv: torch.Tensor, group: int = GROUP
) -> tuple[float, float]:
    """Return our time and torch's best, for a step over the last positions of each row of `kv`."""
    (_, rows, _, length, _), new = kv.shape, step.max_query_len
    q = torch.randn(rows * new, KV_HEADS * group, DIM, dtype=DTYPE, device=timer.device)
    k, v = kv[:, :, :, -new:].transpose(2, 3).flatten(1, 2).contiguous()
    by_head = q.view(rows, new, KV_HEADS * group, DIM).transpose(1, 2)
    mask = causal_lower_right(new, length) if new > 1 else None

    def ours() -> torch.Tensor:
        return step.attend(0, q, k, v)

    def grouped() -> torch.Tensor:
        return scaled_dot_product_attention(by_head, *kv, mask, enable_gqa=True).transpose(1, 2)

    def folded() -> torch.Tensor:
        return scaled_dot_product_attention(q.view(rows, KV_HEADS, -1, DIM), *kv)

    theirs = [grouped] if new > 1 else [grouped, folded]
    for side in theirs:
        expected = side().reshape(q.shape).float()  # Over a long context, all of it is small.
        assert (ours() - expected).norm() <= 0.02 * expected.norm(), (
            "attention differs from torch's"
        )
    ours_s, *theirs_s = timer.kernels(ours, *theirs)
    return ours_s, min(theirs_s)


def against_torch(work: str, ours_s: float, torch_s: float, target: float | None = None) -> Row:
    times = (f"{time_s * 1e3:.3f} ms" for time_s in (ours_s, torch_s))
    return Row(work, "torch, contiguous", torch_s / ours_s, target, *times)
