"""Who a client is, what it shares, and how much of the cache and the queue it may claim."""

import math
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from hashlib import blake2b

from kvgrove.cache.manager import KVCacheManager
from kvgrove.cache.retention import DEFAULT_PRIORITY, Retention, TokenRange
from kvgrove.config import TenantConfig
from kvgrove.engine.output_processor import Stream
from kvgrove.errors import InvalidArgumentError
from kvgrove.serve.api_keys import digest


@dataclass(frozen=True)
class Tenant:
    """The clients that have one API key, or all the clients of a server without keys."""

    id: str | None
    """A digest of the key, so that the key itself reaches no replica, store or log."""

    config: TenantConfig

    retention_share: float
    """This tenant's part of `config.max_retention_share`."""

    @property
    def name(self) -> str:
        """The engine's `tenant`. With `None`, each salt that a client invents would be a tenant."""
        return self.id or ""

    def salt(self, cache_salt: str | None) -> bytes | None:
        """Return the engine's salt for a client's. No client can spell another tenant's salt, even
        at a keyless server on the same store, because UTF-8 never contains the byte 0xFF."""
        if self.id is None or self.config.share_cache:
            return None if cache_salt is None else cache_salt.encode()
        return b"\xff" + f"{self.id}:{cache_salt or ''}".encode()

    def urgency(self, priority: int) -> int:
        return -max(priority, self.config.min_priority)


class Tenants:
    """A server's tenants, by their API keys."""

    def __init__(self, api_keys: str | Iterable[str] | None, config: TenantConfig) -> None:
        ids: set[str | None] = {None}
        if api_keys is not None:
            is_many = isinstance(api_keys, Iterable) and not isinstance(api_keys, str)
            ids = {digest(_checked_key(key)) for key in (api_keys if is_many else [api_keys])}
        if not ids:
            raise InvalidArgumentError("the list of API keys is empty: None makes an open server")
        share = config.max_retention_share / len(ids)
        self._by_id = {tenant_id: Tenant(tenant_id, config, share) for tenant_id in ids}

    @property
    def ids(self) -> list[str] | None:
        return None if None in self._by_id else sorted(filter(None, self._by_id))

    def find(self, key_digest: str) -> Tenant | None:
        """Return a key's tenant. Comparing digests keeps the timing from revealing any key."""
        return self._by_id.get(None) or self._by_id.get(key_digest)


class QueueShares:
    """Divides a full queue equally among the tenants that want a place in it.

    A tenant below its share waits for a place, and one that has its share is refused. So nobody is
    refused because of another's requests, and the number of those who wait stays bounded.
    """

    def __init__(self) -> None:
        self._streams: defaultdict[Tenant, set[Stream]] = defaultdict(set)
        self._without_place: Counter[Tenant] = Counter()

    def is_below_share(self, tenant: Tenant) -> bool:
        queued = Counter(
            {
                owner: sum(not stream.has_started for stream in streams)
                for owner, streams in self._streams.items()
            }
        )
        wanted = queued + self._without_place
        if not wanted[tenant]:
            return bool(wanted)
        return wanted[tenant] * len(wanted) < queued.total()

    @contextmanager
    def waiting_for_place(self, tenant: Tenant) -> Iterator[None]:
        self._without_place[tenant] += 1
        try:
            yield
        finally:
            self._without_place[tenant] -= 1

    @contextmanager
    def submitted(self, tenant: Tenant, stream: Stream) -> Iterator[None]:
        self._streams[tenant].add(stream)
        try:
            yield
        finally:
            self._streams[tenant].remove(stream)


class RetentionQuota:
    """The blocks that one tenant keeps above the default priority in one cache.

    A block is never evicted before the blocks that continue it, so a claim is charged for the whole
    prefix that it ends. Requests with a common prefix are charged for it once.
    """

    def __init__(self, tenant: Tenant, cache: KVCacheManager) -> None:
        stats = cache.stats()
        pools = [tier.total_blocks for tier in stats.tiers.values() if tier.total_blocks]
        capacity = min(pools) // max(1, len(stats.groups))
        if stats.states is not None:  # Each claimed block may keep a recurrent state too.
            capacity = min(capacity, stats.states.total_slots)
        self._max_blocks = int(capacity * tenant.retention_share)
        self._is_unlimited = tenant.config.max_retention_share == 1
        self._max_duration_s = tenant.config.max_retention_s
        self._block_size = cache.config.tokens_per_block
        self._expiry_s: dict[Hashable, float] = {}
        self._holders: Counter[Hashable] = Counter()
        self._next_sweep_s = -math.inf

    @contextmanager
    def grant(
        self, asked: Retention, scope: object, prompt: Sequence[int], n: int, max_tokens: int | None
    ) -> Iterator[Retention]:
        """Give the part of a retention that the quota allows, for as long as its request runs.

        `scope` stands for the salt and the model. The request has `n` answers of `max_tokens`.
        """
        asked = self._limit_durations(asked)
        if self._is_unlimited:
            yield asked
            return
        self._forget_expired()
        raised = [span for span in asked.ranges if _is_raised(span.priority)]
        durations_s = [span.duration_s or 0.0 for span in raised]
        room = self._max_blocks - len(self._expiry_s)
        keys = self._block_keys(scope, prompt)
        new_blocks = sum(key not in self._expiry_s for key in keys)
        tail_tokens = len(prompt) % self._block_size
        answer_blocks = n * -(-(tail_tokens + (max_tokens or 0)) // self._block_size)
        if _is_raised(asked.decode_priority) and max_tokens and new_blocks + answer_blocks <= room:
            granted = asked
            keys += [object() for _ in range(answer_blocks)]
            durations_s.append(asked.decode_duration_s or 0.0)
        else:
            ends = [span.end or len(prompt) for span in raised if span.start < len(prompt)]
            del keys[-(-max(ends, default=0) // self._block_size) :]
            for index, key in enumerate(keys):
                if (room := room - (key not in self._expiry_s)) < 0:
                    del keys[index:]
                    break
            granted = _cut(asked, len(keys) * self._block_size)
        self._holders.update(keys)
        self._extend(keys, 0.0)
        try:
            yield granted
        finally:
            self._holders -= Counter(keys)
            self._extend(keys, max(durations_s, default=0.0))

    def _limit_durations(self, asked: Retention) -> Retention:
        def limited(priority: int | None, duration_s: float | None) -> float | None:
            if not _is_raised(priority):
                return duration_s
            return min(math.inf if duration_s is None else duration_s, self._max_duration_s)

        ranges = [
            replace(span, duration_s=limited(span.priority, span.duration_s))
            for span in asked.ranges
        ]
        decode_duration_s = limited(asked.decode_priority, asked.decode_duration_s)
        return Retention(ranges, asked.decode_priority, decode_duration_s)

    def _block_keys(self, scope: object, prompt: Sequence[int]) -> list[Hashable]:
        """Return a key for each whole block, up to one more than the quota could ever hold."""
        chain, size = blake2b(repr(scope).encode(), digest_size=16), self._block_size
        keys: list[Hashable] = []
        for index in range(min(len(prompt) // size, self._max_blocks + 1)):
            chain.update(array("I", prompt[index * size : (index + 1) * size]))
            keys.append(chain.digest())
        return keys

    def _extend(self, keys: list[Hashable], duration_s: float) -> None:
        until_s = time.monotonic() + duration_s
        self._expiry_s |= {key: max(until_s, self._expiry_s.get(key, until_s)) for key in keys}

    def _forget_expired(self) -> None:
        """Drop expired blocks. A sweep reads every entry, so more entries make sweeps rarer."""
        if (now_s := time.monotonic()) >= self._next_sweep_s:
            self._expiry_s = {
                key: until_s
                for key, until_s in self._expiry_s.items()
                if until_s > now_s or key in self._holders
            }
            self._next_sweep_s = now_s + len(self._expiry_s) * 1e-5


def raises_priority(retention: Retention) -> bool:
    priorities = [retention.decode_priority, *(span.priority for span in retention.ranges)]
    return any(map(_is_raised, priorities))


def raised_tokens(retention: Retention, prompt_tokens: int) -> int:
    """Return the end of the last range that outlasts its request above the default priority."""
    kept = (span for span in retention.ranges if _is_raised(span.priority) and span.duration_s)
    return max((span.end or prompt_tokens for span in kept), default=0)


def _is_raised(priority: int | None) -> bool:
    return priority is not None and priority > DEFAULT_PRIORITY


def _cut(retention: Retention, end: int) -> Retention:
    """Return a retention that raises the priority of nothing from the position `end` on."""
    ranges: list[TokenRange] = []
    for span in retention.ranges:
        if not _is_raised(span.priority):
            ranges.append(span)
        elif span.start < end:
            ranges.append(replace(span, end=min(span.end or end, end)))
    if _is_raised(retention.decode_priority):
        return Retention(ranges)
    return replace(retention, ranges=ranges)


def _checked_key(key: object) -> str:
    if not (isinstance(key, str) and key.isascii() and key.split() == [key]):
        raise InvalidArgumentError("an API key must be ASCII, without spaces, and not empty")
    return key
