"""A sparse model of a user's own, and the same model computed densely without a cache."""

import math

import torch

import kvgrove as kg

HEADS, DIM, TOP_K, GROUP, WINDOW, SINK_TOKENS = 4, 8, 5, 3, 6, 2
WIDE = 300
"""In float32, this is too wide for a latent's place."""

LAYERS = [
    kg.Indexer(6, torch.float32),
    kg.Attention(2, DIM, value_dim=4),
    kg.Attention(2, DIM, value_dim=4, kv_source=1),
    kg.Indexer(WIDE, torch.float32, window=GROUP),
    *kg.Indexer.pooled(DIM, torch.float32, GROUP),
    kg.Latent(DIM, 4, window=WINDOW, sink_tokens=SINK_TOKENS),
]
INDEX, OWNER, SHARER, TAIL, _, POOLED, LATENT = range(len(LAYERS))
SHAPES = {
    "index_q": (6,),
    "index_k": (6,),
    "q": (HEADS, DIM),
    "k": (2, DIM),
    "v": (2, 4),
    "raw": (WIDE,),
    "latent": (1, DIM),
}
SINKS = torch.tensor([0.5, -math.inf, 2.0, -1.0])
SOFTCAP = 3.0


class Sparse:
    """Its tensors are random functions of a token and its position. Its logits are its outputs."""

    layers, vocab_size, model_id = LAYERS, 3 * HEADS * 4, "sparse"

    def __init__(self, device="cpu", rounded=lambda x: x):
        generator = torch.Generator().manual_seed(0)
        self.device, self._rounded = device, rounded
        self._tables = {
            name: torch.randn(2, 256, *shape, generator=generator) for name, shape in SHAPES.items()
        }

    def __call__(self, step):
        x = self._inputs(step.tokens, step.positions)
        step.write(INDEX, x["index_k"])
        chosen = step.select(INDEX, lambda tokens, keys: x["index_q"][tokens] @ keys.mT, TOP_K)
        first = step.attend(OWNER, x["q"], x["k"], x["v"], indices=chosen, softcap=SOFTCAP)
        second = step.attend(SHARER, -x["q"], indices=chosen)

        step.write(TAIL, x["raw"])
        group = step.positions[:, None] - torch.arange(GROUP, device=step.positions.device)
        step.write(POOLED, step.gather(TAIL, group).mean(1)[:, -DIM:])
        chosen = step.select(POOLED, lambda tokens, keys: x["q"][tokens, 0] @ keys.mT, 2)
        sinks = SINKS.to(chosen.device)
        third = step.attend(
            LATENT, x["q"], x["latent"], indices=chosen, entries=POOLED, sinks=sinks
        )
        return torch.cat((first, second, third), dim=1).flatten(1)[step.logit_rows]

    def logits(self, tokens):
        """Return the logits after the last token."""
        count = len(tokens)
        x = self._inputs(torch.tensor(tokens), torch.arange(count))
        q, k, v, latent = x["q"][-1], *(self._rounded(x[name]) for name in ("k", "v", "latent"))
        chosen = best(x["index_k"] @ x["index_q"][-1], TOP_K)
        first = attention(q, k[chosen], v[chosen], softcap=SOFTCAP)
        second = attention(-q, k[chosen], v[chosen])

        entries = x["raw"][: count - count % GROUP].view(-1, GROUP, WIDE).mean(1)[:, -DIM:]
        near = [at for at in range(count) if at < SINK_TOKENS or at >= count - WINDOW]
        keys = torch.cat((latent[near], entries[best(entries @ q[0], 2), None]))
        return torch.cat((first, second, attention(q, keys, keys[..., :4], SINKS))).flatten()

    def expected(self, prompt, max_tokens):
        tokens = list(prompt)
        for _ in range(max_tokens):
            tokens.append(int(self.logits(tokens).argmax()))
        return tokens[len(prompt) :]

    def _inputs(self, tokens, positions):
        tables = {name: table.to(tokens.device) for name, table in self._tables.items()}
        return {name: table[0, tokens] + table[1, positions] for name, table in tables.items()}


def best(scores, count):
    return scores.argsort(descending=True)[:count]


def attention(q, k, v, sinks=None, softcap=None):
    """Attend with one token's `[heads, dim]` to `[n, kv heads, dim]`."""
    k, v = (x.repeat_interleave(HEADS // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("hd,nhd->hn", q, k) / math.sqrt(DIM)
    weights = (softcap * (scores / softcap).tanh() if softcap else scores).exp()
    total = weights.sum(1) + (0 if sinks is None else sinks.exp())
    return torch.einsum("hn,nhd->hd", weights, v) / total[:, None]


def poisoned_cache(device, tokens_per_block=4, **config):
    """Return a cache for `Sparse` whose unwritten slots hold NaN."""
    sizes = kg.CacheConfig(max_tokens=1024, tokens_per_block=tokens_per_block, **config)
    cache = kg.KVCacheManager(LAYERS, sizes, device=device)
    for layer in range(len(LAYERS)):
        for pages in cache.kv(layer):
            pages.fill_(math.nan)
    return cache


def assert_logits(model, step, histories):
    expected = torch.stack(list(map(model.logits, histories)))
    torch.testing.assert_close(model(step).cpu(), expected, atol=1e-4, rtol=1e-4)
