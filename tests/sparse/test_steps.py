"""Indexers and sparse attention in a loop of one's own, against a dense model without a cache."""

import asyncio
import math
import random
from contextlib import ExitStack

import pytest
import torch

import kvgrove as kg
from kvgrove.cache import slot_mapping, sparse
from tests.matrix.connector import DictConnector
from tests.sparse.support import LAYERS, Sparse, assert_logits, poisoned_cache
from tests.speculation.test_cache import path_to, random_draft
from tests.support import greedy, kept, random_tokens

FP8 = torch.float8_e4m3fn
KEYS = kg.Indexer(2, torch.float32)


def text(length, seed):
    return random_tokens(length, seed, Sparse.vocab_size)


def new_cache(layers, device="cpu", max_tokens=64):
    return kg.KVCacheManager(layers, kg.CacheConfig(max_tokens=max_tokens), device=device)


@pytest.mark.parametrize("tokens_per_block", [1, 4, 16])
def test_uneven_chunks_and_hits_inside_a_group(device, monkeypatch, tokens_per_block):
    if tokens_per_block == 4:  # Long contexts are divided like this.
        monkeypatch.setattr(slot_mapping, "MAX_SCORES", 40)
        monkeypatch.setattr(slot_mapping, "_FEW_KEYS", 0)
        monkeypatch.setitem(sparse._MAX_GATHERED, device.type, 500)
    rng, model, cache = random.Random(0), Sparse(device), poisoned_cache(device, tokens_per_block)
    texts, hits = [text(length, length) for length in (3, 17, 34)], 0
    for turn in range(3):
        with ExitStack() as stack:
            rows = [(stack.enter_context(cache.open(own)), own) for own in texts]
            hits += sum(seq.cached_tokens for seq, _ in rows)
            while rows := [(seq, own) for seq, own in rows if seq.num_computed < len(own)]:
                counts = [min(rng.choice([1, 7]), len(seq) - seq.num_computed) for seq, _ in rows]
                histories = [
                    own[: seq.num_computed + 1 + at]
                    for (seq, own), count in zip(rows, counts, strict=True)
                    for at in range(count)
                ]
                with cache.prepare([seq for seq, _ in rows], counts, logits="all") as step:
                    assert_logits(model, step, histories)
                    step.commit()
        texts = [own[: len(own) - turn] + text(7, turn) for own in texts]
    assert hits > 80


@pytest.mark.parametrize("kv_dtype", [None, FP8])
def test_trees_of_drafts_and_index_keys_that_fp8_leaves_alone(device, kv_dtype):
    scales = {"kv_scales": [0.5] * len(LAYERS)} if kv_dtype else {}
    rng, cache = random.Random(1), poisoned_cache(device, kv_dtype=kv_dtype, **scales)
    model = Sparse(device, lambda x: (x / 0.5).to(kv_dtype).float() * 0.5)
    texts = [text(length, length) for length in (2, 11, 20)]
    sequences = [cache.open(own) for own in texts]
    for _ in range(4):
        drafts = [None, *(random_draft(rng, is_chain=False) for _ in texts[1:])]
        histories, paths = [texts[0]], [None]
        for own, draft in zip(texts[1:], drafts[1:], strict=True):
            tails = [path_to(draft, node) for node in range(-1, len(draft))]
            histories += [own + [draft.tokens[at] for at in tail] for tail in tails]
            paths.append(rng.choice(tails))
        with cache.prepare(sequences, drafts=drafts) as step:
            assert_logits(model, step, histories)
            step.commit([7] * 3, accepted=paths)
        for own, draft, path in zip(texts, drafts, paths, strict=True):
            own += [*(draft.tokens[at] for at in path or ()), 7]


def test_beams_read_their_own_ancestors_and_one_is_kept(device):
    rng, model, cache = random.Random(2), Sparse(device), poisoned_cache(device)
    beams = [text(14, 0)]
    with cache.open(beams[0]) as seq:
        for width in [4] * 8 + [2] * 3:
            parents = [rng.randrange(len(beams)) for _ in range(width)]
            tokens = rng.sample(range(Sparse.vocab_size), width)
            with cache.prepare([seq]) as step:
                assert_logits(model, step, beams)
                step.commit(tokens, parents=parents)
            beams = [[*beams[at], token] for at, token in zip(parents, tokens, strict=True)]
        seq.keep_beam(1)
        with cache.prepare([seq]) as step:
            assert_logits(model, step, beams[1:])


@pytest.mark.parametrize("kv_dtype", [None, FP8])
async def test_a_connector_saves_and_supplies_index_keys(device, kv_dtype):
    model, outside = Sparse(device, lambda x: x.to(kv_dtype).float()), {}
    prompts = [text(37, 0), text(53, 1)]
    for expected_hits in [0, 0], [32, 48]:
        connector, cache = DictConnector(outside), kg.CacheConfig(max_tokens=512, kv_dtype=kv_dtype)
        async with kg.Engine(model, cache=cache, connector=connector) as engine:
            connector.has_state = False  # The layer that it gets no K and V for only shares them.
            results = await asyncio.gather(*(engine.generate(own, greedy(5)) for own in prompts))
        assert [result.cached_tokens for result in results] == expected_hits
        for prompt, result in zip(prompts, results, strict=True):
            assert result.outputs[0].token_ids == model.expected(prompt, 5)


def test_scores_are_bounded_and_ties_go_to_the_earlier_key():
    cache, sizes = new_cache([KEYS], max_tokens=4096), []

    def score(tokens, keys):
        sizes.append(tokens.numel() * keys.shape[1])
        return torch.zeros(*tokens.shape, keys.shape[1])

    with cache.open([1] * 2000) as seq, cache.prepare([seq]) as step:
        step.write(0, torch.zeros(2000, 2))
        chosen = step.select(0, score, 3)
    assert chosen.tolist() == [[0, -1, -1], [0, 1, -1], *[[0, 1, 2]] * 1998]
    assert max(sizes) <= 2**20 < sum(sizes)


@pytest.mark.parametrize("window", [None, 1, 5, 21])
def test_each_token_of_a_chunk_selects_within_its_own_window(device, window):
    cache = new_cache([kg.Indexer(1, torch.float32, window=window)], device, 128)
    cache.kv(0)[0].fill_(math.nan)
    values = torch.randperm(90, generator=torch.Generator().manual_seed(0)).float().to(device) + 1

    def score(tokens, keys):
        assert keys.isfinite().all()
        return keys.mT.expand(-1, tokens.zero_().shape[1], -1)

    with cache.open(range(90)) as seq:
        for count in 40, 1, 30, 19:
            with cache.prepare([seq], [count]) as step:
                step.write(0, values[step.positions, None])
                for end, (chosen,) in zip(
                    step.positions + 1, step.select(0, score, 1), strict=True
                ):
                    first = max(0, end - (window or end))
                    assert chosen == first + values[first:end].argmax()
                assert step.select(0, score, 1).min() >= 0
                step.commit()


def test_a_token_attends_once_to_each_index_that_it_sees():
    cache = new_cache([kg.Latent(1, 1, window=2)])
    values = torch.tensor([1.0, 2.0, 4.0, 8.0]).view(4, 1, 1)
    indices = torch.tensor([[-1, 1, 2**40], [1, 1, 0], [0, -7, 2], [1, 2, 3]])
    with cache.open([1, 2, 3, 4]) as seq, cache.prepare([seq]) as step:
        output = step.attend(0, 0 * values, values, indices=indices)
    assert output.flatten().tolist() == [0, 1.5, 4, 6]


def test_keys_that_are_not_finite_are_not_reused():
    cache = new_cache([KEYS])
    for first, value in (1, math.nan), (2, 0.0):
        with cache.open([first] * 20) as seq, cache.prepare([seq]) as step:
            step.write(0, torch.full((20, 2), value))
            step.commit()
    assert [kept(cache, [first] * 20) for first in (1, 2)] == [0, 20]


ONES, ZEROS, Q = torch.ones(3, 2), torch.zeros(3, 1, dtype=torch.long), torch.ones(3, 1, 2)
MISUSE = {
    "k has the dtype": lambda step: step.write(0, ONES.double()),
    "k has the shape": lambda step: step.write(0, torch.ones(3, 3)),
    "a row for each of the step's 3": lambda step: step.write(0, ONES[:2]),
    "takes no v": lambda step: step.write(0, ONES, ONES),
    "so use layer 2": lambda step: step.write(1, ONES),
    "first of Indexer.pooled": lambda step: (step.write(2, ONES), step.gather(1, ZEROS)),
    "has no attention": lambda step: step.attend(0, Q, Q),
    "layer 3 is not an Indexer": lambda step: step.gather(3, ZEROS),
    "before it is read": lambda step: step.gather(2, ZEROS),
    "indices has the dtype": lambda step: step.attend(3, Q, Q, indices=ONES),
    "indices must be a dense tensor on cpu": lambda step: step.gather(0, ZEROS.to("meta")),
    "must be a Latent that has a window": lambda step: step.attend(3, Q, Q, entries=0),
    "score must be callable": lambda step: step.select(0, ONES, 1),
    "top_k": lambda step: step.select(0, print, 0),
    "floating-point Tensor": lambda step: step.select(0, lambda *_: None, 1),
    "score returned": lambda step: step.select(0, lambda *_: ONES, 1),
    "layer 1 has not been written": lambda step: step.commit(),
}


@pytest.mark.parametrize("reason", MISUSE)
def test_misuse_of_a_step_names_its_cause(reason):
    cache = new_cache([KEYS, *kg.Indexer.pooled(2, torch.float32, 2), kg.Latent(2, 2)])
    with cache.open([1, 2, 3]) as seq, cache.prepare([seq]) as step:
        step.write(0, ONES)
        with pytest.raises((kg.InvalidArgumentError, kg.ArgumentTypeError), match=reason):
            MISUSE[reason](step)
    with pytest.raises(kg.StaleStepError):
        step.gather(0, ZEROS)


@pytest.mark.parametrize(
    ("reason", "layers"),
    [
        ("dtype", lambda: [kg.Indexer(2, FP8)]),
        ("dim", lambda: [kg.Indexer(2**20, torch.float32)]),
        ("allows no window", lambda: [kg.Indexer(2, torch.float32, window=4, group_size=2)]),
        ("group_size", lambda: kg.Indexer.pooled(2, torch.float32, 1)),
        ("must be the second", lambda: kg.Indexer.pooled(2, torch.float32, 2)[::-1]),
    ],
)
def test_layers_that_make_no_sense_are_refused(reason, layers):
    with pytest.raises(kg.InvalidArgumentError, match=reason):
        new_cache(layers())


@pytest.mark.parametrize(("kv_dtype", "latent_bytes"), [(None, 1152), (FP8, 576)])
def test_index_keys_take_only_their_own_bytes(kv_dtype, latent_bytes):
    layers = [kg.Indexer(128, torch.bfloat16), kg.Latent(576, 512)] * 61
    dtypes = {"dtype": torch.bfloat16, "kv_dtype": kv_dtype}
    assert kg.sequence_bytes(layers, 4096, **dtypes) == 4096 * 61 * (256 + latent_bytes)

    pooled = kg.Indexer.pooled(512, torch.bfloat16, 128) * 128
    sizes = [kg.sequence_bytes(pooled, length, **dtypes) for length in (4096, 8192)]
    assert sizes[1] - sizes[0] == 128 * (4096 // 128) * 1024
