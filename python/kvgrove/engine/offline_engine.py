"""An engine with what a list of prompts needs: checks ahead of time, and an order for reuse."""

import threading
import zlib
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from kvgrove import checks
from kvgrove.cache.inputs import Integers
from kvgrove.engine.engine import Engine
from kvgrove.engine.input_processor import Prompt
from kvgrove.params import BeamSearch, Sampling
from kvgrove.request import Request

_KEY_POSITIONS = np.array(list(accumulate(range(1100), lambda at, _: at + 1 + at // 64)))
"""The ends of the prefixes that a sort key stands for. Each is about a 64th past the last."""

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
"""The base of the rolling hash: 2**64 over the golden ratio, which mixes the high bits well."""


class CheckedPrompt(NamedTuple):
    num_tokens: int

    sort_key: bytes
    """Sorting by it makes neighbours of prompts that can share a prefix."""


class OfflineEngine(Engine):
    """The engine of an `LLM`."""

    @property
    def max_batch_size(self) -> int:
        return self._core.scheduler.max_batch_size

    def closed_error(self) -> Exception:
        return self._core.closed_error("the LLM")

    async def runner_thread(self) -> threading.Thread:
        return await self._run_in_runner(threading.current_thread)

    async def check(
        self,
        prompt: Prompt,
        decoding: Sampling | BeamSearch | None,
        salt: str | bytes | None,
        adapter: str | None,
    ) -> CheckedPrompt:
        """Raise what `generate` would before its first step, and keep none of the tokens."""
        self._require_running()
        request = await self._input_processor.process(
            prompt, decoding, salt, None, 0, None, True, None
        )
        return self._checked(request, adapter)

    async def check_scoring(
        self,
        context: Prompt,
        continuations: Iterable[str | Integers],
        salt: str | bytes | None,
        adapter: str | None,
    ) -> CheckedPrompt:
        """Do the same for `score`."""
        self._require_running()
        request, _ = await self._input_processor.process_scoring(context, continuations, salt, None)
        return self._checked(request, adapter)

    def _checked(self, request: Request, adapter: str | None) -> CheckedPrompt:
        if adapter is not None:
            self.adapters.require_known(checks.instance("adapter", adapter, str))
        self._core.scheduler.validate(request)
        tokens = request.prompt.astype(np.uint64)
        for media in request.media:  # All images have the same placeholders.
            tokens[media.start] = zlib.crc32(media.digest)
        # The key has one byte of each prefix's rolling hash. Prefixes that collide in one byte
        # are told apart by the next.
        hashes = np.cumsum(tokens * np.cumprod(np.full(len(tokens), _MULTIPLIER)))
        ends = _KEY_POSITIONS[: _KEY_POSITIONS.searchsorted(len(tokens))]
        prefixes = (hashes[ends] >> np.uint64(56)).astype(np.uint8).tobytes()
        return CheckedPrompt(len(tokens), f"{adapter!a} {request.salt!a} ".encode() + prefixes)
