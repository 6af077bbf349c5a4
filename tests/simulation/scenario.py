"""What a seed makes of the engine, and of its requests.

Each seed leaves some features out and leans on others, which reaches further than one even mix.
"""

import copy
import random
from dataclasses import dataclass, replace

import torch

import kvgrove as kg
from tests.simulation.model import ADAPTER_BYTES, LATENT, STATE, VOCAB_SIZE, Model, attention

ADAPTER_NAMES = ("a", "b", "c")

_SHARES = {
    "beams": [0, 0, 0.1, 0.5],
    "forks": [0, 0.1, 0.5],
    "temperature": [0, 0, 0, 0, 0.3],
    "logprobs": [0, 0, 0, 0.3],
    "cancellations": [0, 0.1, 0.4],
    "urgency": [0, 0.5],
    "retention": [0, 0.3, 0.9],
    "salts": [0, 0, 0.4],
    "adapters": [0, 0, 0.7],
    "failures": [0, 0, 0.01, 0.05],
    "chores": [0, 0.1, 0.4],
    "own loops": [0, 0, 0, 0.2],
}
"""For each feature, the chances that a seed may give it."""


@dataclass(frozen=True, kw_only=True)
class RequestSpec:
    """One caller's request."""

    prompt: list[int]
    decoding: kg.Sampling | kg.BeamSearch
    entries: list[list[int]] | None
    """Those of the search's trie."""

    keywords: dict
    streams: bool

    @property
    def width(self):
        return getattr(self.decoding, "n", None) or self.decoding.width


class Scenario:
    def __init__(self, rng):
        self.rng = rng
        self.shares = {name: rng.choice(shares) for name, shares in _SHARES.items()}
        self.layers = self._layers()
        self.cache = self._cache()
        self.scheduler = kg.SchedulerConfig(
            policy=rng.choice(["max_utilization", "max_utilization", "guaranteed_no_evict"]),
            max_batch_size=rng.choice([1, 2, 4, 16, 16]),
            max_step_tokens=rng.choice([4, 6, 8, 16, 64]),
            max_waiting=rng.choice([1, 4, 64]),
            overlap=rng.random() < 0.6,
        )
        self.clock_speed = rng.choice([1, 1, 2000])
        """How much faster the engine's clock runs than the machine's, so that requests age."""

        self.adapters = kg.AdapterConfig(
            device_bytes=rng.randint(1, 2) * ADAPTER_BYTES,
            host_bytes=rng.randint(2, 3) * ADAPTER_BYTES,
        )
        self.max_context = rng.choice([None] * 7 + [40])
        self.stores = rng.choice([0, 0, 0, 1, 1, 2])
        self.has_connector = rng.random() < 0.2
        self.gap_s = rng.choice([1e-3, 5e-3, 3e-2])
        """The mean time between arrivals. A step takes about a millisecond."""

        self.texts = [[]]
        """Prompts and answers so far, which later prompts go on from."""

    def has(self, feature):
        return self.rng.random() < self.shares[feature]

    def speculative(self):
        """A draft model with the target's layers guesses right, until the weights change."""
        rng = self.rng
        model = Model(self.layers if rng.random() < 0.8 else self._layers())
        cache = kg.CacheConfig(max_tokens=rng.choice([32, 256]), tokens_per_block=4)
        drafts = (
            kg.NGramDraft(rng.randint(1, 8)),
            kg.ModelDraft(model, rng.randint(1, 4), cache=cache),
        )
        return rng.choice([None] * 5 + [drafts[0], *drafts])

    def tokens(self, count):
        return self.rng.choices(range(VOCAB_SIZE), k=count)

    def prompt(self):
        rng = self.rng
        text = rng.choice(self.texts[-12:])[: min(self.cache.max_tokens // 2, 80)]
        start = text[: rng.choice([len(text), len(text), rng.randint(0, len(text))])]
        self.texts.append(start + self.tokens(rng.choice([0, 1, 2, 3, 7, 7, 17])) or self.tokens(5))
        return self.texts[-1]

    def request(self):
        rng = self.rng
        decoding, entries = self._search() if self.has("beams") else (self._sampling(), None)
        keywords = {
            "salt": rng.choice(["x", "y"]) if self.has("salts") else None,
            "adapter": rng.choice(ADAPTER_NAMES) if self.has("adapters") else None,
            "retention": self.retention() if self.has("retention") else None,
            "urgency": rng.randint(-1, 2) if self.has("urgency") else 0,
            "wait": rng.random() < 0.9,
        }
        prompt = self.prompt()
        keywords["conversation"] = f"from {prompt[0]}" if len(prompt) % 3 else None
        return RequestSpec(
            prompt=prompt,
            decoding=decoding,
            entries=entries,
            keywords=keywords,
            streams=rng.random() < 0.3,
        )

    def retention(self):
        def claim():
            return self.rng.choice([0, 20, 35, 60, 100]), self.rng.choice([None, 0, 0.01, 0.2])

        border = self.rng.randint(1, 16)
        ranges = [kg.TokenRange(0, border, *claim()), kg.TokenRange(border, None, *claim())]
        return kg.Retention(self.rng.sample(ranges, self.rng.randint(0, 2)), *claim())

    def _layers(self):
        rng = self.rng
        window = attention(
            rng.choice([1, 1, 2]), rng.choice([1, 3, 4, 8, 13]), rng.choice([0, 0, 1, 5])
        )
        kinds = [attention(), attention(2), LATENT, window, window, attention(1, 6), STATE, STATE]
        layers = rng.choices(kinds[: rng.choice([3, 6, 8, 8])], k=rng.randint(1, 3))
        # These variants draw from a generator of their own, and leave the seed's other draws alone.
        variants = random.Random(copy.copy(rng).random())
        if variants.random() < 0.3:
            chunks = attention(window.num_kv_heads, variants.choice([3, 6, 8, 21]), chunked=True)
            layers = [chunks if layer is window else layer for layer in layers]
        source = variants.randrange(len(layers))
        if variants.random() < 0.25 and layers[source] is not STATE:
            layers.append(replace(layers[source], kv_source=source))
        return layers

    def _cache(self):
        rng = self.rng
        tokens_per_block = rng.choice([1, 2, 4, 4, 8, 16])
        max_tokens = max(rng.choice([16, 32, 48, 64, 128, 256]), 2 * tokens_per_block)
        slots, is_fp8 = rng.choice([2, 4, 6, 8, 16, 32]), rng.random() < 0.15
        sizes = {
            "max_tokens": max_tokens,
            "tokens_per_block": tokens_per_block,
            "state_slots": slots,
            "kv_dtype": torch.float8_e4m3fn if is_fp8 else None,
        }
        pool = kg.KVCacheManager(self.layers, kg.CacheConfig(**sizes), device="meta").pool
        pool_bytes = pool.capacity.blocks * pool.block_bytes + slots * pool.slot_bytes
        return kg.CacheConfig(
            **sizes,
            host_bytes=int(rng.choice([0, 0, 0.7, 1, 4]) * pool_bytes),
            reuse=rng.random() < 0.93,
            partial_reuse=rng.random() < 0.8,
            eviction=rng.choice(["lru", "adaptive"]),
            offload_min_priority=rng.choice([0, 30, 30, 50]),
        )

    def _sampling(self):
        rng = self.rng
        return kg.Sampling(
            max_tokens=rng.choice([1, 2, 5, 12, 24, 48]),
            n=rng.randint(2, 4) if self.has("forks") else 1,
            temperature=int(self.has("temperature")),
            seed=rng.randrange(2**32),
            presence_penalty=int(self.has("temperature")),
            eos_token_ids=rng.choice([(), (), 0]),
            logprobs=0 if self.has("logprobs") else None,
            prompt_logprobs=self.has("logprobs"),
        )

    def _search(self):
        rng, entries = self.rng, None
        if rng.random() < 0.25:
            entries = [self.tokens(rng.randint(1, 6)) for _ in range(rng.randint(1, 12))]
        search = kg.BeamSearch(
            width=rng.randint(1, 5),
            max_tokens=rng.choice([1, 3, 6, 12]),
            length_penalty=rng.choice([0, 1]),
            early_stopping=rng.choice([False, True, "never"]),
            eos_token_ids=rng.choice([(), 0]),
            allowed=entries and kg.TokenTrie(entries),
        )
        return search, entries
