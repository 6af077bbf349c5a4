"""Drafts in a step, against a model that has no cache."""

import pickle
import random
from dataclasses import replace

import pytest
import torch

import kvgrove as kg
from tests.layers.support import FULL, STATE, Mixed, chunks, compute, new_cache, serve, window
from tests.support import kept, random_tokens, span

TREE = kg.Draft([10, 11, 12, 13, 14], parents=[-1, -1, 0, 1, 3])


def path_to(draft, node):
    return [] if node < 0 else [*path_to(draft, draft.parents[node]), node]


def random_draft(rng, is_chain):
    size = rng.choice([1, 3, 9, 64])
    parents = (
        None
        if is_chain
        else [rng.randint(max(-1, number - 4), number - 1) for number in range(size)]
    )
    return kg.Draft([rng.randrange(50) for _ in range(size)], parents)


def test_a_tree_gives_positions_a_mask_and_logit_rows():
    cache = new_cache([FULL], 64)
    with (
        cache.open([1, 2]) as plain,
        cache.open([3, 4, 5]) as seq,
        cache.prepare([plain, seq], drafts=[None, TREE]) as step,
    ):
        assert step.tokens.tolist() == [1, 2, 3, 4, 5, 10, 11, 12, 13, 14]
        assert step.positions.tolist() == [0, 1, 0, 1, 2, 3, 3, 4, 4, 5]
        assert step.logit_rows.tolist() == [1, 4, 5, 6, 7, 8, 9]
        seen = [row.nonzero().flatten().tolist() for row in step.tree_mask]
        assert seen == [[]] * 5 + [[0], [1], [0, 2], [1, 3], [1, 3, 4]]
        step.commit([7, 8], accepted=[None, [1, 3]])
        assert (len(plain), len(seq), seq.num_computed) == (3, 6, 5)
    assert kept(cache, [3, 4, 5, 11, 13]) == 5


@pytest.mark.parametrize("seed", range(30))
def test_random_drafts_give_the_logits_of_a_model_without_a_cache(device, seed):
    rng = random.Random(seed)
    kinds = [FULL, STATE, kg.Latent(1, 1), window(rng.randint(1, 12), rng.choice([0, 2]), 2)]
    layers = rng.choices([*kinds, chunks(rng.randint(1, 12))], k=rng.randint(1, 3))
    if seed % 2 and layers[0] is not STATE:
        layers.append(replace(layers[0], kv_source=0))
    model = Mixed(layers, device)
    cache = new_cache(model.layers, 4096, rng.choice([1, 4, 16]), device=device, state_slots=32)
    texts = [random_tokens(rng.randint(1, 30), 0, 50) for _ in range(3)]
    sequences = [cache.open(text) for text in texts]
    for _ in range(6):
        drafts = [
            rng.choice([None, *[random_draft(rng, STATE in model.layers)] * 3]) for _ in texts
        ]
        tails = [
            [[draft.tokens[at] for at in path_to(draft, node)] for node in range(len(draft))]
            if draft
            else []
            for draft in drafts
        ]
        paths = [draft and path_to(draft, rng.randrange(-1, len(draft))) for draft in drafts]
        with cache.prepare(sequences, drafts=drafts) as step:
            wanted = [
                text + tail for text, own in zip(texts, tails, strict=True) for tail in [[], *own]
            ]
            assert torch.equal(model(step).cpu(), torch.stack(list(map(model.logits, wanted))))
            if rng.random() < 0.2:
                continue
            step.commit([51, 52, 53], accepted=paths)
        for text, draft, path, token in zip(texts, drafts, paths, [51, 52, 53], strict=True):
            text += [*(draft.tokens[number] for number in path or ()), token]
    for seq, text in zip(sequences, texts, strict=True):
        assert len(seq) == len(text)
        seq.close()
        with cache.open(text) as again:
            compute(cache, model, again, text)
    assert cache.stats().live_bytes == 0


def test_after_tree_commits_the_pool_holds_the_k_and_v_of_a_plain_run(device):
    layers = [kg.Attention(2, 8), kg.Attention(1, 16, value_dim=4), kg.Attention(2, 8, window=64)]

    def forward(step):
        for index, layer in enumerate(layers):
            seeds = (step.tokens * 7 + step.positions + index).view(-1, 1, 1)
            k, v = (
                (seeds * torch.arange(layer.num_kv_heads * dim, device=device).view(-1, dim)).sin()
                for dim in (layer.head_dim, layer.value_dim)
            )
            step.write(index, k, v)

    def contents(cache, seq):
        return [
            part[seq.block_ids(index)].flatten(0, 1)[: seq.num_computed]
            for index in range(len(layers))
            for part in cache.kv(index)
        ]

    plain, drafted = (new_cache(layers, 256, device=device) for _ in range(2))
    with drafted.open([1, 2, 3]) as seq, plain.open([1, 2, 3, *[11, 13, 14, 9] * 5]) as other:
        for _ in range(5):
            with drafted.prepare([seq], drafts=[TREE]) as step:
                forward(step)
                step.commit([9], accepted=[[1, 3, 4]])
        with plain.prepare([other], [len(other) - 1]) as step:
            forward(step)
            step.commit()
        for ours, true in zip(contents(drafted, seq), contents(plain, other), strict=True):
            assert len(ours) == 22
            assert torch.equal(ours, true)


@pytest.mark.parametrize("layers", [[FULL, STATE], [FULL, window(5)], [window(3)]])
@pytest.mark.parametrize("rewinds", [False, True])
async def test_a_draft_that_is_cut_at_a_block_border_leaves_no_trace(device, layers, rewinds):
    model, cache = Mixed(layers, device), new_cache(layers, 256, device=device, state_slots=16)
    prompt, draft = span(1, 6), kg.Draft([20, 21, 22, 23])
    with cache.open(prompt) as seq:
        with cache.prepare([seq], drafts=[draft]) as step:
            model(step)
            step.commit([30], accepted=[[0, 1, 2, 3] if rewinds else [0]])
        if rewinds:
            seq.rewind(4)
            seq.append([30])
        seq.append(span(31, 36))
        compute(cache, model, seq, text := [*prompt, 20, *span(30, 36)], chunk=1)
    assert await serve(cache, model, [*text, 40]) >= 12
    await serve(cache, model, [*prompt, *draft.tokens, 40])


async def test_a_rejected_token_is_never_published_offloaded_or_sent(device):
    model = Mixed([FULL], device)
    cache = new_cache([FULL], 16, 2, device=device, host_bytes="4KiB")
    async with cache.events() as events:
        with cache.open([1, 2, 3]) as seq, cache.prepare([seq], drafts=[TREE]) as step:
            model(step)
            assert kept(cache, [1, 2, 3, 10]) == 0
            step.commit([9], accepted=[[1]])
        assert (await anext(events)).tokens == (1, 2, 3, 11)
    await serve(cache, model, span(30, 45))
    assert cache.stats().tiers["host"].cached_blocks == 2
    assert [kept(cache, [1, 2, 3, *tail]) for tail in ([10, 12], [11, 13], [11, 11])] == [3, 4, 4]
    assert await serve(cache, model, [1, 2, 3, 11, 5]) == 4


@pytest.mark.parametrize(
    ("tokens", "parents", "cause"),
    [
        ([1, 2], [1, 0], "cycle"),
        ([1, 2], [-1, 1], "cycle"),
        ([1, 2], [-1, 5], "parent"),
        ([1, 2], [-1, -2], "parent"),
        ([1, 2], [-1], "parents"),
        ([1, -2], None, "token"),
        (range(65), None, "64"),
    ],
)
def test_a_bad_draft_is_refused(tokens, parents, cause):
    with pytest.raises(kg.InvalidArgumentError, match=cause):
        kg.Draft(list(tokens), parents)


@pytest.mark.parametrize("accepted", [[[0, 1]], [[3]], [[3, 1]], [[1, 1]], [[5]], [[-1]], [[], []]])
def test_an_accepted_set_that_is_no_path_changes_nothing(device, accepted):
    model, cache = Mixed([FULL], device), new_cache([FULL], 64, device=device)
    with cache.open([1, 2, 3]) as seq:
        with cache.prepare([seq], drafts=[TREE]) as step:
            model(step)
            with pytest.raises(kg.InvalidArgumentError):
                step.commit([9], accepted=accepted)
            step.commit([9], accepted=[[0, 2]])
        compute(cache, model, seq, [1, 2, 3, 10, 12, 9])


@pytest.mark.parametrize("mask", [[False], [False, True], torch.tensor([False])])
def test_a_mask_is_not_taken_for_a_path(mask):
    cache = new_cache([FULL], 64)
    with cache.open([1]) as seq, cache.prepare([seq], drafts=[kg.Draft([2, 3])]) as step:
        with pytest.raises(kg.ArgumentTypeError, match="accepted"):
            step.commit([9], accepted=[mask])
        step.commit([9], accepted=[[]])
        assert len(seq) == 2


def test_a_draft_can_come_from_another_process():
    draft = pickle.loads(pickle.dumps(TREE))
    assert (draft.tokens, draft.parents) == (TREE.tokens, TREE.parents)


def test_a_draft_that_cannot_run_changes_nothing():
    cache = new_cache([FULL, STATE], 16, state_slots=8)
    with cache.open(span(1, 8)) as seq, cache.open([9]) as beams:
        with cache.prepare([beams]) as step:
            step.commit([1, 2], parents=[0, 0])
        before, chain = cache.stats(), kg.Draft([1])
        for sequence, counts, drafts, error, cause in [
            (seq, None, [TREE], kg.InvalidArgumentError, "chain"),
            (seq, [4], [chain], kg.InvalidArgumentError, "stops short"),
            (seq, None, [chain, chain], kg.InvalidArgumentError, "2 drafts"),
            (seq, None, [[1]], kg.ArgumentTypeError, "Draft"),
            (seq, None, [kg.Draft(span(1, 30))], kg.KVGroveError, "blocks"),
            (beams, None, [chain], kg.InvalidArgumentError, "beam"),
        ]:
            with pytest.raises(error, match=cause):
                cache.prepare([sequence], counts, drafts=drafts)
        assert cache.stats() == before


@pytest.mark.parametrize("layer", [FULL, window(6)])
def test_a_fork_whose_draft_is_refused_keeps_the_partial_block_that_it_shares(device, layer):
    model, tokens = Mixed([layer, STATE], device), span(1, 6)
    cache = new_cache(model.layers, 64, device=device)
    with cache.open(tokens) as seq:
        compute(cache, model, seq, tokens)
        with seq.fork() as fork:
            seq.append([7])
            fork.append([8])
            with cache.prepare([seq, fork], drafts=[None, kg.Draft([9])]) as step:
                model(step)
                step.commit([10, 11], accepted=[None, []])
            compute(cache, model, fork, [*tokens, 8, 11])
            compute(cache, model, seq, [*tokens, 7, 10])
