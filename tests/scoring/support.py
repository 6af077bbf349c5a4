"""What a model gives for a context and a continuation, without kvgrove."""

import math

import torch

from tests.support import Checksum, random_tokens


def stock_logits(model, context, continuation):
    """Return the logits from which each token of the continuation would be drawn."""
    if isinstance(model, Checksum):
        ends = range(len(continuation))
        return torch.stack([model.logits(context + continuation[:end]) for end in ends])
    with torch.no_grad():
        tokens = torch.tensor([context + continuation[:-1]], device=model.device)
        return model(tokens).logits[0, len(context) - 1 :].cpu()


def assert_scores(scores, model, context, continuations):
    assert [score.token_ids for score in scores] == continuations
    for score in scores:
        assert score.context_tokens == len(context)
        assert_follows(score, stock_logits(model, context, score.token_ids))


def assert_follows(score, logits):
    expected = logits.log_softmax(-1)[range(len(logits)), score.token_ids]
    torch.testing.assert_close(torch.tensor(score.logprobs), expected, atol=1e-3, rtol=0)
    assert score.total == math.fsum(score.logprobs)
    assert score.is_greedy == (logits.argmax(-1).tolist() == score.token_ids)


def choices(lengths, seed=0, vocab_size=Checksum.vocab_size):
    return [
        random_tokens(length, 1000 + 100 * seed + index, vocab_size)
        for index, length in enumerate(lengths)
    ]


def least_tokens(context, continuations):
    """The context, and each distinct continuation without its last token."""
    return len(context) + sum(len(tokens) - 1 for tokens in set(map(tuple, continuations)))


def assert_holds_nothing(engine):
    stats = engine.cache.stats()
    assert (stats.live_bytes, engine.cache.decoder_state.slots_in_use) == (0, 0)
    assert not any(tier.live_blocks or tier.errors for tier in stats.tiers.values())
