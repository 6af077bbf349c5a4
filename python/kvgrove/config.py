"""What a cache, a scheduler and the caches of adapters are made from."""

from collections.abc import Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from kvgrove import checks
from kvgrove.errors import ArgumentTypeError, InvalidArgumentError

if TYPE_CHECKING:
    import torch

MAX_TOKENS_PER_BLOCK = 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheConfig:
    """The size of a cache, and what it reuses.

    Of the size limits that are given, the smallest wins, rounded down to whole blocks. If none is,
    an engine on a GPU tries its largest step, and its pool takes the memory that this leaves. Any
    other pool takes 0.9 of a GPU's free memory, or 0.25 of the host's.
    """

    max_tokens: int | None = None
    """As much memory as so many tokens take in every layer."""

    max_bytes: int | str | None = None
    """Bytes, or text such as "4GiB"."""

    memory_fraction: float | None = None
    """A share, below 1, of the device's memory that is free when the cache is made."""

    memory_utilization: float | None = None
    """The share of a GPU's total memory for the pool and all else that this process keeps there:
    the weights, and an engine's steps if no other size is given. On the CPU it is the pool's share
    of the free memory."""

    tokens_per_block: int = 16
    """A power of two, from 1 to 1,024."""

    kv_dtype: "torch.dtype | None" = None
    """`torch.float8_e4m3fn` stores K and V in a byte each. The default is the cache's dtype."""

    kv_scales: Sequence[float | tuple[float, float]] | None = None
    """For FP8, what each layer's K and V are divided by: one number, or one for each. The default
    is 1. What is then beyond 448 saturates. A recurrent layer's entry is not used."""

    state_slots: int | None = None
    """How many recurrent states there is room for, running or cached. By default they get half of
    a limit in bytes, or beside `max_tokens` as many bytes again and at least 64 slots."""

    reuse: bool = True
    """Whether a prompt may skip what earlier sequences computed."""

    partial_reuse: bool = True
    """Whether a match may end inside a block. That block is then copied."""

    eviction: Literal["lru", "adaptive"] = "adaptive"
    """Which cached blocks of one priority go first: the least recently used, or those that the
    cache has learnt to expect the fewest hits from."""

    host_bytes: int | str = 0
    """The size of a second pool, in host memory, for evicted blocks and suspended sequences."""

    offload_min_priority: int = 30
    """A block below this priority is dropped when it is evicted, and by default not stored."""

    deterministic_attention: bool = False
    """Whether attention sums in a fixed order, so that its result for a token is the same, bit for
    bit, in any step. `from_pretrained(deterministic=True)` does that for the whole model."""

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            checks.set_fields(self, max_tokens=checks.integer("max_tokens", self.max_tokens, 1))
        if self.max_bytes is not None:
            checks.set_fields(self, max_bytes=checks.byte_size("max_bytes", self.max_bytes))
        fraction = self.memory_fraction
        if fraction is not None and checks.positive("memory_fraction", fraction) >= 1:
            raise InvalidArgumentError(f"memory_fraction must be below 1, not {fraction}")
        if self.memory_utilization is not None:
            utilization = checks.positive("memory_utilization", self.memory_utilization, 1)
            checks.set_fields(self, memory_utilization=utilization)
        tokens = checks.integer("tokens_per_block", self.tokens_per_block, 1, MAX_TOKENS_PER_BLOCK)
        if tokens.bit_count() != 1:
            raise InvalidArgumentError(f"tokens_per_block must be a power of two, not {tokens}")
        checks.set_fields(self, tokens_per_block=tokens)
        if self.kv_scales is not None:
            if self.kv_dtype is None:
                raise InvalidArgumentError("kv_scales needs kv_dtype=torch.float8_e4m3fn")
            checks.set_fields(self, kv_scales=_scales(self.kv_scales))
        if self.state_slots is not None:
            checks.set_fields(
                self, state_slots=checks.integer("state_slots", self.state_slots, 2, 2**30)
            )
        checks.instance("reuse", self.reuse, bool)
        checks.instance("partial_reuse", self.partial_reuse, bool)
        checks.instance("deterministic_attention", self.deterministic_attention, bool)
        checks.choice("eviction", self.eviction, "adaptive", "lru")
        checks.set_fields(
            self,
            host_bytes=checks.byte_size("host_bytes", self.host_bytes),
            offload_min_priority=checks.integer(
                "offload_min_priority", self.offload_min_priority, 0, 100
            ),
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class SchedulerConfig:
    """How an engine takes requests, and fills its steps."""

    policy: Literal["max_utilization", "guaranteed_no_evict"] = "max_utilization"
    """Admit a request when its prompt fits, and preempt if output outgrows the pool; or admit it
    only when all that it may generate fits, and never preempt."""

    admit_conversations: bool = True
    """When conversations outgrow the cache, keep those going that fit, and hold back the turns that
    would have to be computed again. Without this, turns start in the order of the queue."""

    max_batch_size: int = 256
    """The most requests that run at once."""

    max_step_tokens: int = 2048
    """The most tokens in a step. Longer prompts are computed in chunks."""

    max_scored_tokens: int | None = None
    """The most tokens of a step whose logits are kept, for `score` or `prompt_logprobs`. The
    default is as many as have 2**24 logits on the CPU, and 2**27 on a GPU."""

    max_waiting: int = 4096
    """The most requests that queue to start. Further callers wait their turn, or are refused."""

    overlap: bool | None = None
    """Whether the next step is scheduled while this one runs. `None` means except on the CPU."""

    max_model_len: int | None = None
    """The most tokens of a prompt and its answer. It cannot exceed the model's context length."""

    seed: int | None = None
    """Gives a seed to each request that has none, so that the same series of them is repeatable."""

    def __post_init__(self) -> None:
        for name, least in ("max_model_len", 1), ("max_scored_tokens", 1), ("seed", 0):
            if (value := getattr(self, name)) is not None:
                checks.set_fields(self, **{name: checks.integer(name, value, least)})
        if self.overlap is not None:
            checks.instance("overlap", self.overlap, bool)
        checks.instance("admit_conversations", self.admit_conversations, bool)
        checks.choice("policy", self.policy, "max_utilization", "guaranteed_no_evict")
        checks.set_fields(
            self,
            max_batch_size=checks.integer("max_batch_size", self.max_batch_size, 1),
            max_step_tokens=checks.integer("max_step_tokens", self.max_step_tokens, 1),
            max_waiting=checks.integer("max_waiting", self.max_waiting, 1),
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class AdapterConfig:
    """The most memory that LoRA adapters take, in bytes or as text such as "4GiB"."""

    device_bytes: int | str | None = None
    """The default is a quarter of what the KV cache leaves free, and at most `host_bytes`. An
    engine that sizes its own pool on a GPU sets a twentieth of that memory aside instead."""

    host_bytes: int | str = "1GiB"
    """It holds what is on the device too, and the adapters of waiting requests."""

    def __post_init__(self) -> None:
        for name in (
            ("host_bytes",) if self.device_bytes is None else ("device_bytes", "host_bytes")
        ):
            size_bytes = checks.integer(name, checks.byte_size(name, getattr(self, name)), 1)
            checks.set_fields(self, **{name: size_bytes})


@dataclass(frozen=True, slots=True, kw_only=True)
class TenantConfig:
    """What a server's clients share, and what they may ask for. Each API key is a tenant."""

    share_cache: bool = False
    """Whether tenants hit each other's prompts, and so can tell what the others have sent."""

    min_priority: int = 0
    """A request's `priority` counts as at least this. Lower is served first."""

    max_retention_s: float = 3600.0
    """The longest that a client's claim above the default priority lasts after its request."""

    max_retention_share: float = 0.5
    """The share of the pool that all such claims may cover, in equal parts for the tenants. With 1
    there is no limit."""

    def __post_init__(self) -> None:
        checks.instance("share_cache", self.share_cache, bool)
        checks.set_fields(
            self,
            min_priority=checks.integer("min_priority", self.min_priority, -checks.MAX_INTEGER),
            max_retention_s=checks.real("max_retention_s", self.max_retention_s, 0),
            max_retention_share=checks.real("max_retention_share", self.max_retention_share, 0, 1),
        )


def _scales(scales: object) -> tuple[tuple[float, ...], ...]:
    plain = checks.plain("kv_scales", scales)
    if isinstance(plain, str | bytes | Mapping | AbstractSet) or not isinstance(plain, Iterable):
        raise ArgumentTypeError(
            f"kv_scales must be a list with an entry for each layer, and not {plain!r}"
        )
    pairs = [
        given if isinstance(given, tuple | list) and len(given) == 2 else (given, given)
        for given in plain
    ]
    return tuple(
        tuple(checks.real("each scale", scale, 1e-30, 1e30) for scale in pair) for pair in pairs
    )
