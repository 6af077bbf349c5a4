"""Log-probabilities of given tokens, and of their likeliest alternatives."""

import math

import torch

from kvgrove.decoding.reductions import logsumexp, topk


def score(
    logits: torch.Tensor, tokens: torch.Tensor, alternatives: int
) -> tuple[list[float], list[dict[int, float]]]:
    """Return each row's token's log-probability, and its best possible tokens, best first."""
    norms = logsumexp(logits)[:, None]
    chosen: list[float] = (logits.gather(1, tokens[:, None]).float() - norms)[:, 0].tolist()
    if not alternatives:
        return chosen, [{} for _ in chosen]
    best, ids = topk(logits, alternatives)
    rows = zip(ids.tolist(), (best.float() - norms).tolist(), strict=True)
    tops = [dict(zip(*row, strict=True)) for row in rows]
    if bool(best[:, -1].isinf().any()):
        tops = [{token: it for token, it in top.items() if it > -math.inf} for top in tops]
    return chosen, tops
