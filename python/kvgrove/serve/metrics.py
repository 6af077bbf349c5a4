"""Prometheus metrics, under vLLM's names where the meaning is the same."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Self

from prometheus_client import Histogram, Metric

from kvgrove.cache.stats import CacheStats
from kvgrove.engine.engine import Engine
from kvgrove.outputs import Delta, EngineStats, Result

_MEMORIES = ("device", "host")
_SECONDS = [digit * 10.0**power for power in range(-3, 4) for digit in (1, 2.5, 5, 7.5)]
_TOKENS = [digit * 10**power for power in range(7) for digit in (1, 2, 5)]
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "Between two tokens of a choice.",
    "request_time_per_output_token_seconds": "A request's mean time between tokens.",
    "e2e_request_latency_seconds": "From arrival to the last token.",
    "request_queue_time_seconds": "From submission to the first step.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_prompt_tokens": "A request's prompt tokens.",
    "request_generation_tokens": "A request's new tokens.",
}
_TIER_COUNTERS = {
    "hit_tokens": "Prompt tokens found in the tier.",
    "read_bytes": "What has come from the tier to the device.",
    "written_bytes": "What has gone to the tier from the device.",
    "dropped_blocks": "Blocks that did not reach a store.",
    "errors": "A store's failed calls and damaged records.",
}


class Metrics:
    """One engine's metrics. The engine's own counters are read at each collection."""

    def __init__(self, engine: Engine, model_name: str, rank: int | str) -> None:
        self._engine, self._labels = engine, {"model_name": model_name, "engine": str(rank)}
        self._families = {
            name: Histogram(
                f"vllm:{name}",
                description,
                self._labels,
                registry=None,
                buckets=_SECONDS if name.endswith("seconds") else _TOKENS,
            )
            for name, description in _HISTOGRAMS.items()
        }
        self.histograms = {
            name: family.labels(**self._labels) for name, family in self._families.items()
        }
        self.finish_reasons = Counter(dict.fromkeys(["stop", "length", "abort", "error"], 0))
        self.prompt_tokens = self.generation_tokens = 0
        self.timers: set[RequestTimer] = set()

    def collect(self) -> list[Metric]:
        stats, cache = self._engine.stats(), self._engine.cache.stats()
        histograms = [metric for family in self._families.values() for metric in family.collect()]
        return [
            *self._requests(stats),
            *self._conversations(stats),
            *self._cache(cache),
            *self._tiers(cache),
            *histograms,
        ]

    def _requests(self, stats: EngineStats) -> Iterator[Metric]:
        for name, description, value in (
            ("num_requests_waiting", "Requests that wait to start or go on.", stats.waiting),
            ("num_requests_running", "Requests in the batch.", stats.running),
            ("prompt_tokens_total", "Tokens of prefilled prompts.", self.prompt_tokens),
            ("generation_tokens_total", "New tokens.", self.generation_tokens),
            ("num_preemptions_total", "Preemptions.", stats.preemptions),
            ("spec_decode_num_draft_tokens_total", "Draft tokens tried.", stats.draft_tokens),
            ("spec_decode_num_accepted_tokens_total", "Those accepted.", stats.accepted_tokens),
        ):
            yield self._metric(f"vllm:{name}", description, value)
        yield self._by(
            "finished_reason", "vllm:request_success_total", "Choices.", self.finish_reasons
        )
        if names := self._engine.adapters.names:
            states = {(timer.adapter, timer.has_begun) for timer in self.timers}
            labels = {
                f"{state}_lora_adapters": ",".join(
                    name for name in names if (name, begun) in states
                )
                for state, begun in (("running", True), ("waiting", False))
            }
            labels["max_lora"] = str(len(names))
            yield self._metric("vllm:lora_requests_info", "Adapters in use.", time.time(), labels)

    def _conversations(self, stats: EngineStats) -> Iterator[Metric]:
        for name, description, value in (
            ("num_conversations_running", "Conversations admitted.", stats.conversations_running),
            ("num_conversations_held", "Conversations held back.", stats.conversations_held),
            ("recomputed_tokens_total", "Tokens evicted and recomputed.", stats.recomputed_tokens),
        ):
            yield self._metric(f"kvgrove:{name}", description, value)

    def _cache(self, stats: CacheStats) -> Iterator[Metric]:
        hits = sum(tier.hit_tokens for name, tier in stats.tiers.items() if name in _MEMORIES)
        stored = [tier.hit_tokens for name, tier in stats.tiers.items() if name not in _MEMORIES]
        missed = stats.query_tokens - hits if stored else 0
        for name, description, value in (
            ("kv_cache_usage_perc", "The share held.", stats.live_blocks / stats.total_blocks),
            ("prefix_cache_queries_total", "Tokens looked up.", stats.query_tokens),
            ("prefix_cache_hits_total", "Those found in memory.", hits),
            ("external_prefix_cache_queries_total", "Tokens left to the stores.", missed),
            ("external_prefix_cache_hits_total", "Those found there.", sum(stored)),
        ):
            yield self._metric(f"vllm:{name}", description, value)
        config = self._engine.cache.config
        labels = {
            "block_size": str(config.tokens_per_block),
            "num_gpu_blocks": str(stats.total_blocks),
            "enable_prefix_caching": str(config.reuse),
        }
        yield self._metric("vllm:cache_config_info", "The cache's shape.", 1, labels)

    def _tiers(self, stats: CacheStats) -> Iterator[Metric]:
        for field, description in _TIER_COUNTERS.items():
            values = {name: getattr(tier, field) for name, tier in stats.tiers.items()}
            yield self._by("tier", f"kvgrove:tier_{field}_total", description, values)
        for state in "free", "cached", "live":
            counts = {name: getattr(tier, f"{state}_blocks") for name, tier in stats.tiers.items()}
            values = {name: count for name, count in counts.items() if count is not None}
            yield self._by("tier", f"kvgrove:tier_{state}_blocks", f"Blocks: {state}.", values)
        yield self._metric("kvgrove:live_bytes", "What requests hold.", stats.live_bytes)

    def _metric(
        self, name: str, description: str, value: float, labels: dict[str, str] | None = None
    ) -> Metric:
        metric = _family(name, description)
        metric.add_sample(name, self._labels | (labels or {}), value)
        return metric

    def _by(self, label: str, name: str, description: str, values: Mapping[str, float]) -> Metric:
        metric = _family(name, description)
        for key, value in values.items():
            metric.add_sample(name, self._labels | {label: key}, value)
        return metric


class RequestTimer:
    """Times one prompt from its arrival. It is entered once all its request's prompts are in."""

    def __init__(self, metrics: Metrics, adapter: str | None) -> None:
        self._metrics, self.adapter = metrics, adapter
        self._arrival_s = self._submission_s = self._first_s = time.perf_counter()
        self._last_s: dict[int, float] = {}
        self._prompt_tokens = 0

    def on_submit(self, prompt_tokens: int) -> None:
        self._submission_s, self._prompt_tokens = time.perf_counter(), prompt_tokens

    def __enter__(self) -> Self:
        self._metrics.timers.add(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self in self._metrics.timers:
            self._metrics.timers.remove(self)
            self._metrics.finish_reasons[
                "abort" if kind is asyncio.CancelledError else "error"
            ] += 1

    @property
    def has_begun(self) -> bool:
        return bool(self._last_s)

    def on_delta(self, delta: Delta) -> None:
        now_s, histograms = time.perf_counter(), self._metrics.histograms
        if not self.has_begun:
            self._first_s = now_s
            self._metrics.prompt_tokens += self._prompt_tokens
            histograms["time_to_first_token_seconds"].observe(now_s - self._arrival_s)
        elif (last_s := self._last_s.get(delta.index)) is not None:
            histograms["inter_token_latency_seconds"].observe(now_s - last_s)
        self._last_s[delta.index] = now_s
        self._metrics.generation_tokens += len(delta.token_ids)

    def finish(self, result: Result) -> None:
        metrics, now_s = self._metrics, time.perf_counter()
        metrics.timers.remove(self)
        metrics.finish_reasons.update(output.finish_reason or "error" for output in result.outputs)
        lengths = [len(output.token_ids) for output in result.outputs]
        decode_s = now_s - self._first_s
        values = {
            "e2e_request_latency_seconds": now_s - self._arrival_s,
            "request_queue_time_seconds": result.queued_s,
            "request_prefill_time_seconds": self._first_s - self._submission_s - result.queued_s,
            "request_decode_time_seconds": decode_s,
            "request_time_per_output_token_seconds": decode_s / (max([2, *lengths]) - 1),
            "request_prompt_tokens": result.prompt_tokens,
            "request_generation_tokens": sum(lengths),
        }
        for name, value in values.items():
            metrics.histograms[name].observe(value)


def _family(name: str, description: str) -> Metric:
    base = name.removesuffix("_total")
    return Metric(base, description, "gauge" if base == name else "counter")
