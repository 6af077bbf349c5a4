"""Runs many prompts from a caller's thread: checks them, sorts them, and feeds the engine."""

import asyncio
import copy
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import chain, islice, repeat
from numbers import Number
from typing import Any, TypeAlias

import numpy as np
import torch

from kvgrove import checks
from kvgrove.engine.engine_thread import EngineThread
from kvgrove.engine.offline_engine import CheckedPrompt
from kvgrove.engine.progress import ProgressReporter
from kvgrove.errors import ArgumentTypeError, EngineClosedError, InvalidArgumentError, KVGroveError
from kvgrove.params import Chat

Row: TypeAlias = tuple[Any, ...]
"""A prompt and its options."""

_WINDOW_PROMPTS = 1 << 14
_WINDOW_TOKENS = 1 << 23
"""A window of prompts that are not in memory already ends when it has reached either limit."""

_CHECKED_AT_ONCE = 256
"""Prompts go to the engine's thread in pieces, since each call there has a fixed cost."""

_MAX_COPY_DEPTH = 8
_END = object()


class OfflineBatch:
    """One call of an `LLM`. `check` and `answer` take a row, and `answer` also a `tenant`.

    `results` has a place for each prompt that has been read, which is `None` until it has ended.
    """

    def __init__(
        self,
        thread: EngineThread,
        check: Callable[..., Awaitable[CheckedPrompt]],
        answer: Callable[..., Awaitable[Any]],
        return_exceptions: bool,
    ) -> None:
        self._thread = thread
        self._engine = thread.engine
        self._check = check
        # Calls take turns as tenants. If salts did, the engine would undo the order.
        self._answer = partial(answer, tenant=uuid.uuid4().bytes)
        self._return_exceptions = checks.instance("return_exceptions", return_exceptions, bool)
        self.results: list[Any] = []
        self.num_ended = 0

    def run(
        self, name: str, prompts: Iterable[Any], options: Mapping[str, Any], shows_progress: bool
    ) -> None:
        """Answer `prompts`, the argument of that `name`. An option is one value, or one each."""
        rows = _rows(name, prompts, options)
        total = len(prompts) if isinstance(prompts, Sized) else None
        is_in_memory = isinstance(prompts, list | tuple)
        if is_in_memory:
            self.results += repeat(None, total or 0)
        with ProgressReporter(self._engine, total, shows_progress) as progress:
            num_read, has_more = 0, True
            while has_more:
                window: list[tuple[bytes, int, Row]] = []
                first, num_tokens = num_read, 0
                while is_in_memory or (
                    num_read - first < _WINDOW_PROMPTS and num_tokens < _WINDOW_TOKENS
                ):
                    # The caller's thread reads, since an iterable may block or belong to it.
                    if not (has_more := bool(piece := list(islice(rows, _CHECKED_AT_ONCE)))):
                        break
                    self.results += repeat(None, num_read + len(piece) - len(self.results))
                    check = partial(self._check_all, num_read, piece, window)
                    num_tokens += self._thread.call(check)
                    num_read += len(piece)
                    progress.update(self.num_ended, None if first else num_read)
                window.sort()
                queue = deque(window)
                del window[:]  # Each row's memory is then freed as its result takes some.
                try:
                    self._thread.call(
                        partial(self._answer_all, queue), lambda: progress.update(self.num_ended)
                    )
                finally:
                    queue.clear()
                    progress.update(self.num_ended)

    async def _check_all(
        self, first: int, rows: list[Row], window: list[tuple[bytes, int, Row]]
    ) -> int:
        """Add the rows that are sound to the window, and return their number of tokens."""
        num_tokens = 0
        for index, row in enumerate(rows, first):
            try:
                checked = await self._check(*row)
            except KVGroveError as error:
                self._fail(index, error)
            else:
                window.append((checked.sort_key, index, row))
                num_tokens += checked.num_tokens
            await asyncio.sleep(0)  # Other calls' steps, and a cancellation, must get through.
        return num_tokens

    async def _answer_all(self, queue: deque[tuple[bytes, int, Row]]) -> None:
        async def work() -> None:
            while queue:
                _, index, row = queue.popleft()
                try:
                    self.results[index] = await self._answer(*row)
                    self.num_ended += 1
                except KVGroveError as error:
                    self._fail(index, error)

        try:
            async with asyncio.TaskGroup() as workers:
                # A second batch waits, so that a place is filled in the step after it is freed.
                for _ in range(min(len(queue), 2 * self._engine.max_batch_size)):
                    workers.create_task(work())
        except BaseExceptionGroup as group:
            first = group.exceptions[0]
            raise first from first.__cause__

    def _fail(self, index: int, error: KVGroveError) -> None:
        if isinstance(error, EngineClosedError):
            raise error
        named = copy.copy(error)  # Requests that fail together may share one error.
        named.args, named.prompt_index = (f"prompt {index}: {error}",), index
        named.__cause__ = error.__cause__
        if not self._return_exceptions:
            raise named from error.__cause__
        self.results[index] = named
        self.num_ended += 1


def _is_many(value: object) -> bool:
    """Return whether a value has items of its own, unlike a text, a dict or a number."""
    is_one = isinstance(value, str | bytes | bytearray) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not is_one and not checks.is_keyed(value)


def _copied(value: Any, depth: int = 0) -> Any:
    """Copy the lists, dicts and arrays of an item, which a generator may fill anew for the next."""
    if isinstance(value, torch.Tensor):
        return checks.bounded("a tensor", value).detach().clone()
    if isinstance(value, np.ndarray):
        return checks.bounded("an array", value).copy()
    if depth < _MAX_COPY_DEPTH and isinstance(value, dict):
        return {key: _copied(item, depth + 1) for key, item in value.items()}
    if depth < _MAX_COPY_DEPTH and isinstance(value, list | tuple):
        is_flat = not value or isinstance(value[0], int | str)
        return list(value) if is_flat else [_copied(item, depth + 1) for item in value]
    return value


def _read(values: Iterable[Any]) -> Iterator[Any]:
    """Iterate over items that stay as they were when they were read."""
    is_stored = isinstance(values, list | tuple | torch.Tensor | np.ndarray)
    return iter(values) if is_stored else map(_copied, values)


def _rows(name: str, prompts: Iterable[Any], options: Mapping[str, Any]) -> Iterator[Row]:
    """Give each prompt its options. Raise for a lone prompt, and for lists of other lengths."""
    advice = "put a single one in a list"
    if checks.is_keyed(prompts):
        advice += ", or pass one column of a table"
    if not _is_many(prompts):
        kind = "one Chat" if isinstance(prompts, Chat) else f"a {type(prompts).__name__}"
        raise ArgumentTypeError(f"{name} must be a list of prompts, not {kind}: {advice}")
    lists = {key: value for key, value in options.items() if _is_many(value)}
    for key, values in lists.items():
        if isinstance(prompts, Sized) and isinstance(values, Sized) and len(values) != len(prompts):
            raise InvalidArgumentError(
                f"{key} has {len(values)} items, but {name} has {len(prompts)}"
            )
    first = list(islice(rest := _read(prompts), 1))
    is_text = bool(first) and isinstance(first[0], str)  # NumPy's has no dimensions either.
    is_scalar = bool(first) and not is_text and getattr(first[0], "ndim", 1) == 0
    if is_scalar or (first and isinstance(first[0], Mapping | Number)):
        kind = "dicts, such as a chat's messages" if isinstance(first[0], Mapping) else "token ids"
        raise ArgumentTypeError(f"{name} must be a list of prompts, not of {kind}: {advice}")
    columns = [_read(value) if key in lists else repeat(value) for key, value in options.items()]
    for prompt in chain(first, rest):
        row = prompt, *(next(column, _END) for column in columns)
        for key, value in zip(options, row[1:], strict=True):
            if value is _END:
                raise InvalidArgumentError(f"{key} has fewer items than {name}")
        # A row is read twice, to be checked and to be answered.
        yield tuple(tuple(value) if isinstance(value, Iterator) else value for value in row)
    for key, column in zip(options, columns, strict=True):
        if key in lists and next(column, _END) is not _END:
            raise InvalidArgumentError(f"{key} has more items than {name}")
