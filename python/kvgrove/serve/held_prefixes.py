"""Which of the routers' keys a replica's cache holds.

A router knows only text, and a cache only tokens. So the replica keeps the tokens of each prompt
with its keys, and keeps asking the cache how much of it is left.
"""

import time
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from kvgrove.cache.inputs import Media
from kvgrove.engine.engine import Engine
from kvgrove.engine.output_processor import Stream
from kvgrove.serve.prefix_index import Report
from kvgrove.serve.service import GenerationRequest
from kvgrove.serve.tenants import Tenant

_CHECK_PERIOD_S = 0.5
_CHECKED_PROMPTS = 256
"""So many prompts are checked in each period, however many routers ask."""

_MAX_CHANGES = 1 << 16
"""A router that has missed more gets all the keys."""

_MAX_POOLS = 8
"""The prompts that are kept have up to so many times the cache's tokens, since they overlap."""

_HALF_LIFE_S = 600


@dataclass(eq=False)
class _Prompt:
    token_ids: NDArray[np.int32]
    salt: bytes | None
    model: str
    media: tuple[Media, ...]
    conversation: Hashable
    conversation_key: int | None

    positions: dict[int, int] = field(default_factory=dict)
    """The hit that each key needs. A key belongs to the latest prompt that had it."""


class HeldPrefixes:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._block_size = engine, engine.cache.config.tokens_per_block
        blocks = sum(tier.total_blocks or 0 for tier in engine.cache.stats().tiers.values())
        self._spare_tokens = _MAX_POOLS * blocks * self._block_size
        self._prompts: dict[_Prompt, None] = {}
        self._owners: dict[int, _Prompt] = {}
        self._unchecked: deque[_Prompt] = deque()
        self._changes: deque[int] = deque(maxlen=_MAX_CHANGES)
        self._version = 0
        self._written_bytes, self._checked_s = 0.0, time.monotonic()

    def add(self, request: GenerationRequest, stream: Stream) -> None:
        """Note that a request's first prompt has been computed."""
        keys, token_ids, size = request.prefix_keys, stream.prompt_token_ids, self._block_size
        if not keys.all():
            return
        self._written_bytes += keys.size - keys.hit(self._owners)
        name = request.tenant, request.cache_salt, request.conversation
        prompt = _Prompt(
            token_ids, request.salt, request.model, tuple(stream.media), name, keys.conversation
        )
        # A chunk is taken to end as far into the tokens as it does into the text.
        for key, end in zip(keys.chunks, keys.ends, strict=True):
            prompt.positions[key] = max(1, (len(token_ids) - 1) * end // keys.size // size * size)
        if keys.conversation is not None:
            prompt.positions[keys.conversation] = 1
        self._prompts[prompt] = None
        self._spare_tokens -= len(token_ids)
        for key in prompt.positions:
            if (earlier := self._owners.get(key)) is None:
                self._log(key)
            else:
                self._disown(earlier, key)
            self._owners[key] = prompt
        while self._spare_tokens < 0:
            self._shorten(next(iter(self._prompts)), 0)

    def end_conversation(self, name: str, tenant: Tenant, cache_salt: str | None) -> None:
        for prompt in list(self._prompts):
            key = prompt.conversation_key
            if key in prompt.positions and prompt.conversation == (tenant, cache_salt, name):
                self._drop(prompt, key)

    def report(self, version: int | None, load: int) -> Report:
        """Return what has changed since `version`."""
        if (elapsed_s := time.monotonic() - self._checked_s) >= _CHECK_PERIOD_S:
            self._checked_s += elapsed_s
            self._written_bytes *= 0.5 ** (elapsed_s / _HALF_LIFE_S)
            self.check()
        missed = self._version - (version or 0)
        is_complete = version is None or missed > len(self._changes)
        keys = self._owners if is_complete else islice(reversed(self._changes), missed)
        changes = {key: key in self._owners for key in keys}
        return Report(self._version, is_complete, changes, load, self._written_bytes)

    def check(self) -> None:
        """Drop the keys that the cache has lost, for the prompts whose turn it is."""
        self._unchecked = self._unchecked or deque(self._prompts)
        for _ in range(min(_CHECKED_PROMPTS, len(self._unchecked))):
            if (prompt := self._unchecked.popleft()).positions:
                match = self._engine.cache.match(
                    prompt.token_ids,
                    salt=prompt.salt,
                    adapter=self._engine.adapters.keys.get(prompt.model),
                    media=prompt.media,
                    timeout_s=0,
                )
                self._shorten(prompt, match.tokens)

    def _shorten(self, prompt: _Prompt, tokens: int) -> None:
        for key in [key for key, position in prompt.positions.items() if position > tokens]:
            self._drop(prompt, key)

    def _drop(self, prompt: _Prompt, key: int) -> None:
        self._disown(prompt, key)
        del self._owners[key]
        self._log(key)

    def _disown(self, prompt: _Prompt, key: int) -> None:
        del prompt.positions[key]
        if not prompt.positions:
            del self._prompts[prompt]
            self._spare_tokens += len(prompt.token_ids)

    def _log(self, key: int) -> None:
        self._changes.append(key)
        self._version += 1
