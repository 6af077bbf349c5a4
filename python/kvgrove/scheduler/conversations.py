"""Tells which conversation a request continues, and keeps count of those that have a place.

A conversation has a *place* while the scheduler means to keep its history in the cache: from the
start of a turn until it ends, pauses for too long, or gives way to another.
"""

import hashlib
from bisect import bisect_left, bisect_right, insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from kvgrove.cache.core import ModelId
from kvgrove.request import Request
from kvgrove.scheduler.kv import KVManager

MAX_CONVERSATIONS = 16_384
MAX_REMEMBERED_ROOMS = 32
"""The paused conversations that are remembered have at most so many times the cache's tokens."""

_REWRITTEN_TOKENS = 16
"""A template may rewrite so many of a prompt's last tokens, which begin the answer."""

_LAPSE_PAUSES = 4
"""A place lapses in a pause of so many times the mean."""

_TOKEN_BYTES = 4

_Entry: TypeAlias = tuple[bytes, bytes, int]
"""A scope, tokens as bytes, and the number of a conversation."""


class _PrefixIndex:
    """Token strings in sorted order, in which those with the longest common prefix are adjacent."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def add(self, entry: _Entry) -> None:
        insort(self._entries, entry)

    def remove(self, entry: _Entry) -> None:
        del self._entries[bisect_left(self._entries, entry)]

    def shared_tokens(self, entry: _Entry) -> int:
        """Return how many leading tokens an entry has in common with any other of its scope."""
        index = bisect_left(self._entries, entry)
        near = self._entries[max(0, index - 1) : index + 2]
        others = (
            tokens for scope, tokens, number in near if scope == entry[0] and number != entry[2]
        )
        return max((_common_tokens(entry[1], tokens) for tokens in others), default=0)

    def longest_prefix(self, scope: bytes, tokens: bytes) -> int | None:
        """Return the number of the longest entry with which the tokens begin."""
        while index := bisect_right(self._entries, (scope, tokens, float("inf"))):
            other_scope, other, number = self._entries[index - 1]
            if other_scope != scope:
                break
            if tokens.startswith(other):
                return number
            tokens = tokens[: _common_tokens(tokens, other) * _TOKEN_BYTES]
        return None


@dataclass(eq=False, slots=True, kw_only=True)
class Conversation:
    """A chain of requests, each of whose prompts extends the one before, as of its latest turn."""

    number: int
    tenant: str | bytes | None
    salt: str | bytes | None
    adapter: str | None
    urgency: int

    name: bytes | None
    """A digest of the caller's name for it, its tenant and its salt."""

    cache_scope: bytes
    owner_scope: bytes
    """Digests of what conversations agree in if they share blocks, and if one continues another."""

    prefix: bytes
    """The part of its prompt with which the next turn must begin."""

    rest: bytes = b""
    """The tokens after that, as far as they were computed."""

    computed_tokens: int = 0
    """How much of its history has been in the cache."""

    identity: ModelId | None = None
    """The weights under which that was computed."""

    first_hit: int | None = None
    """The hit of its first turn, which others had computed."""

    is_continued: bool = False
    is_ended: bool = False
    paused_at_s: float | None = None

    @property
    def entry(self) -> _Entry:
        return self.cache_scope, self.prefix, self.number


class TenantPlaces:
    """One tenant's conversations that have a place. A prefix that they share counts once."""

    def __init__(self) -> None:
        self.tokens = 0
        self.conversations: set[Conversation] = set()
        self._index = _PrefixIndex()

    def unshared_tokens(self, conversation: Conversation) -> int:
        length = len(conversation.prefix) // _TOKEN_BYTES
        return length - self._index.shared_tokens(conversation.entry)

    def add(self, conversation: Conversation) -> None:
        self.tokens += self.unshared_tokens(conversation)
        self.conversations.add(conversation)
        self._index.add(conversation.entry)

    def remove(self, conversation: Conversation) -> None:
        self._index.remove(conversation.entry)
        self.conversations.remove(conversation)
        self.tokens -= self.unshared_tokens(conversation)


class ConversationTracker:
    """Follows each request from its arrival to its end, and remembers it for its next turn."""

    def __init__(self, kv: KVManager, clock: Callable[[], float]) -> None:
        self._kv = kv
        self._clock = clock
        self.turns: dict[Request, Conversation] = {}
        self._paused: OrderedDict[int, Conversation] = OrderedDict()
        self._paused_bytes = 0
        self._by_owner = _PrefixIndex()
        """The paused conversations, which a request can continue."""

        self._by_cache = _PrefixIndex()
        self._by_name: dict[bytes, set[Conversation]] = {}
        """Both have all conversations."""

        self.places: dict[Hashable, TenantPlaces] = {}
        self.placed_tokens = 0
        self.placed_urgencies: Counter[int] = Counter()
        self._paused_in_place: OrderedDict[Conversation, None] = OrderedDict()
        self._mean_pause_s = 0.0
        self._num_pauses = 0
        self.num_recomputed_tokens = 0

    def count_placed(self) -> int:
        """Count the conversations that have a place. It changes nothing, so any thread may ask."""
        lapsed = sum(map(self._has_lapsed, list(self._paused_in_place)))
        return sum(list(self.placed_urgencies.values())) - lapsed

    def add(self, request: Request) -> None:
        """Take a new request as the next turn of a paused conversation, or as a first turn."""
        if request.conversation is None and request.prompt_len < min(
            256, self._kv.room_tokens // 1024
        ):
            return
        prompt, name = request.prompt.tobytes(), request.conversation
        rewritten = min(_REWRITTEN_TOKENS, request.prompt_len // 4)
        cache_scope = _digest(request.salt, request.adapter)
        conversation = self.turns[request] = Conversation(
            number=request.request_id,
            tenant=request.tenant,
            salt=request.salt,
            adapter=request.adapter,
            urgency=request.urgency,
            name=None if name is None else _digest(name, request.tenant, request.salt),
            cache_scope=cache_scope,
            owner_scope=_digest(cache_scope, request.tenant, name),
            prefix=prompt[: len(prompt) - rewritten * _TOKEN_BYTES],
        )
        if (number := self._by_owner.longest_prefix(conversation.owner_scope, prompt)) is not None:
            self._continue(self._paused[number], conversation, prompt)
        self._by_cache.add(conversation.entry)
        if conversation.name is not None:
            self._by_name.setdefault(conversation.name, set()).add(conversation)

    def evicted_tokens(self, request: Request, hit_tokens: int) -> int:
        """Return how many tokens of a turn's history were computed before, and are not in a hit."""
        conversation = self.turns[request]
        if conversation.identity is not self._kv.identity or request.max_reuse() is not None:
            return 0
        evicted = min(conversation.computed_tokens, request.prompt_len - 1) - hit_tokens
        return evicted if evicted >= self._kv.tokens_per_block else 0

    def note_first_step(self, request: Request) -> int:
        """Count and return the tokens that a turn computes again."""
        if request not in self.turns:
            return 0
        hit = request.sequences[0].sequence.num_computed + request.sequences[0].num_external
        evicted = self.evicted_tokens(request, max(hit, request.cached_tokens))
        self.num_recomputed_tokens += evicted
        if (conversation := self.turns[request]).first_hit is None:
            conversation.first_hit = request.cached_tokens
        return evicted

    def remove(self, request: Request) -> None:
        """Let a request's conversation pause, now that the request holds no blocks."""
        if (conversation := self.turns.pop(request, None)) is None:
            return
        start = len(conversation.prefix) // _TOKEN_BYTES
        answer = request.outputs[0].token_ids if request.outputs else []
        if answer:
            kept = np.array([] if request.is_beam_search else answer[:-1], np.int32)
            conversation.rest = request.prompt[start:].tobytes() + kept.tobytes()
            conversation.computed_tokens = request.prompt_len + len(kept)
            conversation.identity = request.identity
        conversation.paused_at_s = self._clock()
        self._paused[conversation.number] = conversation
        self._paused_bytes += len(conversation.prefix) + len(conversation.rest)
        self._by_owner.add((conversation.owner_scope, conversation.prefix, conversation.number))
        if conversation.is_ended:
            self._end(conversation)
        elif not conversation.is_continued:
            self._vacate(conversation)  # Most requests never get a second turn.
        elif self._has_place(conversation):
            self._paused_in_place[conversation] = None
        max_bytes = MAX_REMEMBERED_ROOMS * self._kv.room_tokens * _TOKEN_BYTES
        max_count = min(MAX_CONVERSATIONS, self._kv.room_tokens // self._kv.tokens_per_block)
        while len(self._paused) > max_count or self._paused_bytes > max_bytes:
            self._forget(next(iter(self._paused.values())))

    def end(self, name: str, tenant: str | bytes | None, salt: str | bytes | None) -> None:
        """End all conversations of a name, each once its turn has ended."""
        for conversation in list(self._by_name.get(_digest(name, tenant, salt), ())):
            conversation.is_ended = True
            if conversation.paused_at_s is not None:
                self._end(conversation)

    def place(self, conversation: Conversation) -> None:
        if not self._has_place(conversation):
            places = self.places.setdefault(conversation.tenant, TenantPlaces())
            self.placed_tokens -= places.tokens
            places.add(conversation)
            self.placed_tokens += places.tokens
            self.placed_urgencies[conversation.urgency] += 1

    def displace(self, conversation: Conversation, demote: bool) -> None:
        """Take a conversation's place. With `demote`, its own blocks are the first to be evicted."""
        self._vacate(conversation)
        if demote:
            self._demote(conversation, self._by_cache.shared_tokens(conversation.entry), 34)

    def paused_in_place(self) -> Iterator[Conversation]:
        """Yield the paused conversations that have a place, longest pause first."""
        return iter(self._paused_in_place)

    def lapsed(self) -> Conversation | None:
        """Return a conversation that has paused for too long to keep its place, if there is one."""
        first = next(iter(self._paused_in_place), None)
        return first if first is not None and self._has_lapsed(first) else None

    def _has_lapsed(self, conversation: Conversation) -> bool:
        paused_at_s = conversation.paused_at_s
        limit_s = max(_LAPSE_PAUSES * self._mean_pause_s, self.min_lapse_s)
        return paused_at_s is not None and self._clock() - paused_at_s > limit_s

    min_lapse_s = 0.0

    def _continue(self, earlier: Conversation, conversation: Conversation, prompt: bytes) -> None:
        start = len(earlier.prefix)
        agreed = start // _TOKEN_BYTES + _common_tokens(earlier.rest, prompt[start:])
        conversation.computed_tokens = min(agreed, earlier.computed_tokens)
        conversation.identity, conversation.first_hit = earlier.identity, earlier.first_hit
        conversation.is_continued = True
        assert earlier.paused_at_s is not None
        self._num_pauses += 1
        pause_s = self._clock() - earlier.paused_at_s
        self._mean_pause_s += (pause_s - self._mean_pause_s) / min(self._num_pauses, 256)
        had_place = self._has_place(earlier)
        self._forget(earlier)
        if had_place:
            self.place(conversation)

    def _end(self, conversation: Conversation) -> None:
        shared = self._by_cache.shared_tokens(conversation.entry)
        self._demote(conversation, max(shared, conversation.first_hit or 0), 0)
        self._forget(conversation)

    def _demote(self, conversation: Conversation, start: int, priority: int) -> None:
        tokens = np.frombuffer(conversation.prefix + conversation.rest, np.int32)
        self._kv.demote(tokens, start, 0, priority, conversation.salt, conversation.adapter)

    def _has_place(self, conversation: Conversation) -> bool:
        places = self.places.get(conversation.tenant)
        return places is not None and conversation in places.conversations

    def _vacate(self, conversation: Conversation) -> None:
        if not self._has_place(conversation):
            return
        places = self.places[conversation.tenant]
        self.placed_tokens -= places.tokens
        places.remove(conversation)
        self.placed_tokens += places.tokens
        if not places.conversations:
            del self.places[conversation.tenant]
        self.placed_urgencies[conversation.urgency] -= 1
        if not self.placed_urgencies[conversation.urgency]:
            del self.placed_urgencies[conversation.urgency]
        self._paused_in_place.pop(conversation, None)

    def _forget(self, conversation: Conversation) -> None:
        self._vacate(conversation)
        del self._paused[conversation.number]
        self._paused_bytes -= len(conversation.prefix) + len(conversation.rest)
        self._by_owner.remove((conversation.owner_scope, conversation.prefix, conversation.number))
        self._by_cache.remove(conversation.entry)
        if conversation.name is not None:
            self._by_name[conversation.name].remove(conversation)
            if not self._by_name[conversation.name]:
                del self._by_name[conversation.name]


def _digest(*parts: str | bytes | None) -> bytes:
    """Return a short key. Text stands for its bytes, as it does in a salt."""
    raw = [part.encode(errors="surrogatepass") if isinstance(part, str) else part for part in parts]
    return hashlib.blake2b(repr(raw).encode(), digest_size=16).digest()


def _common_tokens(first: bytes, second: bytes) -> int:
    count = min(len(first), len(second)) // _TOKEN_BYTES
    differs = np.frombuffer(first, np.int32, count) != np.frombuffer(second, np.int32, count)
    return int(differs.argmax()) if differs.any() else count
