"""From equal logits, every way to get a token's log-probability gives the same bits."""

import asyncio
from dataclasses import replace

import pytest
import torch

import kvgrove as kg
from tests.support import greedy

PROMPT = [1, 2, 3, 4] * 3


class Bigram:
    """Its logits depend only on the last token. Rows are long enough to be shared by threads."""

    layers, vocab_size = (kg.Attention(1, 1),), 70_001

    def __init__(self, dtype):
        logits = 2 * torch.randn(4, self.vocab_size, generator=torch.Generator().manual_seed(0))
        logits[range(4), range(1, 5)] = 14  # It often counts in circles, so drafts are accepted.
        logits[:, 1000::5000] = 9  # These tie for the next places.
        self.table, self.threads = logits.to(dtype), 1

    def __call__(self, step):
        torch.set_num_threads(self.threads)  # In the runner's thread.
        return self.table[step.tokens[step.logit_rows] % 4]


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


DECODINGS = [
    greedy(9, logprobs=0),
    greedy(9, logprobs=4),
    kg.Sampling(max_tokens=9, seed=0, logprobs=3, n=3),
    kg.Sampling(max_tokens=9, seed=1, logprobs=20, logprobs_mode="sampled", n=2),
    kg.Sampling(max_tokens=9, seed=2, logprobs=1, temperature=2, top_p=0.9, presence_penalty=1),
    kg.BeamSearch(width=3, max_tokens=9),
]
ALTERED = [
    replace(DECODINGS[-2], logprobs_mode="sampled"),
    kg.Sampling(max_tokens=9, seed=3, logprobs=5, logprobs_mode="sampled", top_k=30, min_p=1e-3),
    kg.Sampling(max_tokens=9, seed=4, logprobs=2, logprobs_mode="sampled", temperature=1.3),
]
"""These report a distribution that is not the model's, and so no score."""


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
async def test_alone_in_a_batch_drafted_and_scored(dtype):
    model, cache = Bigram(dtype), kg.CacheConfig(max_tokens=4096)
    decodings = [*DECODINGS, *ALTERED, greedy(9)]
    async with kg.Engine(model, cache=cache, device="meta") as engine:
        alone = [(await engine.generate(PROMPT, own)).outputs for own in decodings]

    model.threads = 3
    async with kg.Engine(model, cache=cache, device="meta", speculative=kg.NGramDraft()) as engine:
        together = await asyncio.gather(*(engine.generate(PROMPT, own) for own in decodings))
        assert [result.outputs for result in together] == alone
        assert engine.stats().accepted_tokens

        outputs = [output for outputs in alone[: len(DECODINGS)] for output in outputs]
        scores = await engine.score(PROMPT, [output.token_ids for output in outputs])
        assert [score.logprobs for score in scores] == [output.logprobs for output in outputs]
        assert scores[0].is_greedy
        assert scores[0].token_ids == alone[-1][0].token_ids
        for output in outputs:
            result = await engine.generate(PROMPT + output.token_ids, greedy(1, prompt_logprobs=2))
            assert result.prompt_logprobs[len(PROMPT) :] == output.logprobs
