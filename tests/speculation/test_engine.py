"""An engine that drafts gives the answers of one that does not, in fewer steps."""

import asyncio
import logging
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvgrove as kg
from tests.layers.support import FULL, STATE, Mixed, window
from tests.support import Checksum, greedy, random_tokens, span, whole_or_cut
from tests.tiny import stock_greedy, tiny_model

CACHE = kg.CacheConfig(max_tokens=4096, state_slots=32)


class Bigrams:
    """Logits that follow from the last token alone. Greedy text counts upwards, and wraps round."""

    layers = (FULL,)
    vocab_size = 5

    def __init__(self, device, seed):
        noise = torch.rand(5, 5, generator=torch.Generator().manual_seed(seed))
        self.device, self.table = device, noise + 1.5 * torch.eye(5).roll(1, 1)

    def __call__(self, step):
        zeros = torch.zeros(len(step.tokens), FULL.num_kv_heads, FULL.head_dim, device=self.device)
        step.write(0, zeros, zeros)
        return self.table.to(self.device)[step.tokens[step.logit_rows]]


def sometimes_wrong(layers, device):
    model = Mixed(layers, device)
    model.table[::4] *= -1
    return model


@pytest.mark.parametrize(
    "family", ["llama", "gemma3_text", "gpt_oss", "granitemoehybrid", "lfm2", "deepseek_v3"]
)
async def test_greedy_output_equals_stock_transformers(device, family):
    model, near = tiny_model(family), tiny_model(family)
    head = near.get_output_embeddings().weight.data
    head += 0.03 * torch.randn(head.shape, generator=torch.Generator().manual_seed(0))
    prompts = [random_tokens(length, length) for length in (5, 61)]
    draft = kg.ModelDraft(near, 5)
    async with kg.Engine.from_pretrained(
        model, device=device, cache=CACHE, speculative=draft
    ) as engine:
        results = await asyncio.gather(*(engine.generate(prompt, greedy(30)) for prompt in prompts))
    assert [result.outputs[0].token_ids for result in results] == [
        stock_greedy(model, prompt, 30) for prompt in prompts
    ]
    assert 10 < engine.stats().accepted_tokens < engine.stats().draft_tokens


@pytest.mark.weights
@pytest.mark.parametrize(
    ("name", "draft"),
    [
        ("openai-community/gpt2", kg.ModelDraft("distilbert/distilgpt2")),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", kg.NGramDraft()),
    ],
)
@pytest.mark.slow
async def test_pretrained_models_answer_as_stock(name, draft):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    prompt = tokenizer.encode("The red fox ran to the wood. The red hen ran to the barn. The red")
    async with kg.Engine.from_pretrained(model, cache=CACHE, speculative=draft) as engine:
        result = await engine.generate(prompt, greedy(24))
    assert result.outputs[0].token_ids == stock_greedy(model, prompt, 24)
    assert engine.stats().steps < 20


@pytest.mark.parametrize("is_model", [False, True])
async def test_samples_follow_the_targets_distribution(device, is_model):
    model = Bigrams(device, 0)
    draft = kg.ModelDraft(Bigrams(device, 1)) if is_model else kg.NGramDraft()
    pairs = Counter()
    async with kg.Engine(model, cache=CACHE, speculative=draft) as engine:
        for seed in range(4):
            result = await engine.generate([0], kg.Sampling(max_tokens=250, n=3, seed=seed))
            for output in result.outputs:
                pairs.update(zip([0, *output.token_ids], output.token_ids, strict=False))
    assert 50 < engine.stats().accepted_tokens < engine.stats().draft_tokens - 100
    counts = torch.tensor([[pairs[last, token] for token in range(5)] for last in range(5)])
    expected = counts.sum(1, keepdim=True) * model.table.softmax(1)
    # The 99.9th percentile of chi-squared with 20 degrees of freedom.
    assert ((counts - expected) ** 2 / expected).sum() < 45.3


async def test_a_seed_gives_the_same_samples_and_scores_with_and_without_drafts(device):
    options = kg.Sampling(max_tokens=40, n=2, seed=3, temperature=0.7, top_p=0.9, logprobs=2)
    outputs = []
    for draft in None, kg.ModelDraft(sometimes_wrong([FULL], device)):
        async with kg.Engine(Mixed([FULL], device), cache=CACHE, speculative=draft) as engine:
            results = await engine.generate([1, 2, 3], options)
            outputs.append(
                [
                    (output.token_ids, output.logprobs, output.top_logprobs)
                    for output in results.outputs
                ]
            )
    assert outputs[0] == outputs[1]
    assert engine.stats().accepted_tokens > 20


@pytest.mark.parametrize(
    ("options", "count", "reason"),
    [
        ({"max_tokens": 4}, 4, "length"),
        ({"eos_token_ids": [3]}, 4, "stop"),
        ({"stop": "<2><3"}, 4, "stop"),
    ],
)
async def test_limits_cut_inside_an_accepted_run(device, options, count, reason, letters):
    model, prompt = Bigrams(device, 0), span(0, 4) * 3
    async with kg.Engine(
        model, cache=CACHE, tokenizer=letters, speculative=kg.NGramDraft()
    ) as engine:
        async with engine.stream(prompt, kg.Sampling(temperature=0, **options)) as stream:
            deltas = [delta async for delta in stream]
            output = (await stream.result()).outputs[0]
        if "stop" not in options:  # A stop string is found only after its step has committed.
            assert engine.cache.match(span(0, 4) * 6).tokens == len(prompt) + count - 1
    assert (output.token_ids, output.finish_reason) == (span(0, count - 1), reason)
    assert [token for delta in deltas for token in delta.token_ids] == output.token_ids
    assert "".join(delta.text for delta in deltas) == output.text
    assert engine.stats().steps == 2


@pytest.fixture
def letters():
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"<{number}>": number for number in range(5)}, "<0>"))
    words.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=words)


async def test_ngrams_are_a_tree_where_continuations_differ(device):
    drafts = []

    class Watched(Bigrams):
        def __call__(self, step):
            if step.tree_mask is not None:
                drafts.append((step.tokens.tolist(), step.positions.tolist()))
            return super().__call__(step)

    async with kg.Engine(Watched(device, 0), cache=CACHE, speculative=kg.NGramDraft(2)) as engine:
        result = await engine.generate([2, 0, 1, 2, 3, 0, 1, 4, 4, 0], greedy(4))
    assert result.outputs[0].token_ids == [1, 2, 3, 4]
    assert drafts == [([1, 4, 2], [10, 11, 11])]
    assert engine.stats().accepted_tokens == 1


async def test_drafting_backs_off_when_it_misses(device):
    model, wrong = Checksum(device), Checksum(device)
    wrong.table *= -1
    async with kg.Engine(model, cache=CACHE, speculative=kg.ModelDraft(wrong)) as engine:
        result = await engine.generate([1], greedy(300))
    assert result.outputs[0].token_ids == model.expected([1], 300)
    assert 0 < engine.stats().draft_tokens < 30
    assert wrong.calls < 30


async def test_a_large_batch_and_a_beam_search_run_without_drafts(device):
    draft = kg.ModelDraft(Checksum(device))
    async with kg.Engine(Checksum(device), cache=CACHE, speculative=draft) as engine:
        await engine.generate(
            [1], kg.Sampling(max_tokens=8, n=130 if device.type == "cpu" else 256)
        )
        await engine.generate([1], kg.BeamSearch(width=2, max_tokens=8))
        assert engine.stats().draft_tokens == 0
        await engine.generate([1], kg.Sampling(max_tokens=8, n=2))
        assert engine.stats().draft_tokens == engine.stats().accepted_tokens > 0


async def test_a_draft_model_that_fails_costs_no_request(device, caplog):
    model, broken = Checksum(device), Checksum(device, hook=lambda step: 1 / 0)
    async with kg.Engine(model, cache=CACHE, speculative=kg.ModelDraft(broken)) as engine:
        result = await engine.generate([1], greedy(20))
    assert result.outputs[0].token_ids == model.expected([1], 20)
    assert [record.levelno for record in caplog.records] == [logging.ERROR]


async def test_a_request_too_long_for_the_draft_cache_takes_no_drafts_from_others(device):
    model, sizes = Checksum(device), kg.CacheConfig(max_tokens=256)
    draft = kg.ModelDraft(Checksum(device), cache=sizes)
    async with kg.Engine(model, cache=CACHE, speculative=draft) as engine:
        prompts = [random_tokens(300, 0, 50), [1]]
        results = await asyncio.gather(*(engine.generate(prompt, greedy(21)) for prompt in prompts))
    assert [result.outputs[0].token_ids for result in results] == [
        model.expected(prompt, 21) for prompt in prompts
    ]
    assert engine.stats().accepted_tokens == 16


async def test_a_full_draft_cache_computes_no_prompt_over_and_over(device):
    counts, sizes = [], kg.CacheConfig(max_tokens=1600, reuse=False)
    small = Checksum(device, hook=lambda step: counts.append(len(step.tokens)))
    draft = kg.ModelDraft(small, cache=sizes)
    async with kg.Engine(Checksum(device), cache=CACHE, speculative=draft) as engine:
        prompts = [random_tokens(length, length, 50) for length in (900, 1000)]
        await asyncio.gather(*(engine.generate(prompt, greedy(51)) for prompt in prompts))
    assert sum(counts) < 3000
    assert engine.stats().accepted_tokens > 60  # The second has its turn after the first.


async def test_prompts_that_hit_share_a_step_of_the_draft_model(device):
    step_tokens = []
    model, draft = Checksum(device), Checksum(device, lambda s: step_tokens.append(len(s.tokens)))
    prompts = [random_tokens(400, seed, model.vocab_size) for seed in range(4)]
    async with kg.Engine(model, cache=CACHE, speculative=kg.ModelDraft(draft, 2)) as engine:
        await asyncio.gather(*(engine.generate(prompt, greedy(1)) for prompt in prompts))
        await asyncio.gather(*(engine.generate(prompt, greedy(4)) for prompt in prompts))
        assert engine.stats().accepted_tokens == engine.stats().draft_tokens == 8
    assert max(step_tokens) == 512


async def test_a_sample_that_ends_leaves_the_draft_cache(device):
    model, held = Checksum(device), []
    model.hook = lambda step: held.append((len(step.seq_lens), own.stats().live_blocks))
    options = kg.Sampling(max_tokens=60, n=4, seed=1, eos_token_ids=[3, 4])
    draft = kg.ModelDraft(
        Checksum(device), cache=kg.CacheConfig(max_tokens=1024, tokens_per_block=64)
    )
    async with kg.Engine(model, cache=CACHE, speculative=draft) as engine:
        own = engine._core.speculator.proposer.cache
        await engine.generate([1], options)
    assert held[-1] == (1, 1)
    assert max(held) == (4, 4)
    assert own.stats().live_blocks == 0


async def test_a_recurrent_draft_model_computes_its_prompt_once(device):
    counts, layers = [], [FULL, STATE]

    class Counted(Mixed):
        def __call__(self, step):
            counts.append(len(step.tokens))
            return super().__call__(step)

    small = Counted(layers, device)
    small.table = sometimes_wrong(layers, device).table
    draft, prompt = kg.ModelDraft(small), random_tokens(200, 0, 50)
    async with kg.Engine(Mixed(layers, device), cache=CACHE, speculative=draft) as engine:
        await engine.generate(prompt, greedy(150))
    assert engine.stats().accepted_tokens == 89
    assert counts[0] == 201
    assert max(counts[1:]) < 10
    assert engine._core.speculator.proposer.cache.stats().live_bytes == 0


async def test_a_draft_model_needs_no_vocab_size(device):
    model, small = Checksum(device), Checksum(device)
    small.vocab_size, small.table = None, torch.nn.functional.pad(small.table, (0, 3), value=99)
    async with kg.Engine(model, cache=CACHE, speculative=kg.ModelDraft(small)) as engine:
        await engine.generate([1], greedy(11))
    assert engine.stats().draft_tokens == engine.stats().accepted_tokens == 8


@pytest.mark.parametrize("layers", [[FULL], [FULL, STATE], [FULL, window(32)]])
async def test_every_prompt_near_the_pools_size_ends(device, layers):
    model, sizes = Mixed(layers, device), kg.CacheConfig(max_tokens=256, state_slots=2)
    draft = kg.ModelDraft(sometimes_wrong(layers, device), 6, cache=sizes)
    async with asyncio.timeout(120), kg.Engine(model, cache=sizes, speculative=draft) as engine:
        prompts = [random_tokens(length, 0, 50) for length in range(200, 257, 4)]
        alone = [await whole_or_cut(engine.generate(prompt, greedy(32))) for prompt in prompts]
        together = await asyncio.gather(
            *(whole_or_cut(engine.generate(prompt, greedy(32))) for prompt in prompts[:7])
        )
    for prompt, result in zip(prompts + prompts[:7], alone + together, strict=True):
        tokens = result.outputs[0].token_ids
        assert len(tokens) >= min(32, 257 - len(prompt))
        assert tokens == model.expected(prompt, len(tokens))
    assert engine.stats().accepted_tokens > 100
    assert engine.cache.stats().live_bytes == 0


def test_bad_options_are_refused(device):
    model = tiny_model("llama")
    with pytest.raises(kg.InvalidArgumentError, match="vocabulary of 300 tokens"):
        kg.Engine.from_pretrained(
            model, speculative=kg.ModelDraft(tiny_model("llama", vocab_size=300))
        )
    with pytest.raises(kg.ArgumentTypeError, match="NGramDraft or a ModelDraft"):
        kg.Engine(Checksum(device), speculative="ngram")
    with pytest.raises(kg.ModelLoadError, match="no such folder"):
        kg.Engine(Checksum(device), speculative=kg.ModelDraft("/no/such/draft"))
    for tokens in 0, 65:
        with pytest.raises(kg.InvalidArgumentError, match="tokens"):
            kg.NGramDraft(tokens)


async def test_a_block_manager_has_room_for_drafts_and_keeps_the_accepted(device):
    held, seen = [], []

    class Watched(kg.BlockManager):
        def free_resources(self, request):
            held.append(self.get_num_tokens(request))
            super().free_resources(request)

    class Model(Mixed):
        def __call__(self, step):
            seen.append(blocks.get_num_tokens(0) - int(step.seq_lens[0]))
            return super().__call__(step)

    blocks, draft = Watched(32, 4), kg.ModelDraft(sometimes_wrong([FULL], device))
    async with kg.Engine(
        Model([FULL], device), cache=CACHE, speculative=draft, resources=[blocks]
    ) as engine:
        await engine.generate([1, 2, 3], greedy(46))
    stats = engine.stats()
    assert 10 < stats.accepted_tokens < stats.draft_tokens
    assert stats.computed_tokens == 48 + stats.draft_tokens - stats.accepted_tokens
    assert (held, set(seen)) == ([48], {0})
