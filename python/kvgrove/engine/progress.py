"""Shows how far a list of prompts has come: in a terminal, in a notebook or in a log."""

import sys
import threading
import time
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from kvgrove.engine.engine import Engine

_REDRAW_S = 0.2
_LOG_INTERVAL_S = 30.0
_BAR_WIDTH = 12

_line_lock = threading.Lock()
"""Held by the call that redraws the last line, which calls from several threads cannot share."""


class ProgressReporter:
    """Writes to standard error, from the caller's thread. The rates are the whole engine's.

    Where a line cannot be redrawn, a new one is written at long intervals and at the end.
    """

    def __init__(self, engine: Engine, total: int | None, is_enabled: bool) -> None:
        self._engine = engine
        self._total = total
        self._is_enabled = is_enabled and total != 0 and sys.stderr is not None
        self._num_ended = self._width = 0
        self._live: Live | None = None
        self._is_notebook = False
        self._interval_s = _LOG_INTERVAL_S
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        if self._is_enabled:
            self._start_s = self._shown_s = time.monotonic()
            self._start_counts = self._counts()
            console = Console(stderr=True)
            if console.is_jupyter or console.is_interactive:
                self._interval_s = _REDRAW_S
                self._is_enabled = _line_lock.acquire(blocking=False)
                if self._is_enabled:
                    self._cleanup.callback(_line_lock.release)
                    self._is_notebook = console.is_jupyter
                    if not console.is_jupyter:  # There, rich would need ipywidgets.
                        self._live = Live(
                            console=console, auto_refresh=False, redirect_stdout=False
                        )
                        self._cleanup.enter_context(self._live)
        return self

    def __exit__(self, *exception: object) -> None:
        with self._cleanup:
            if self._is_enabled:
                self._show(None, is_last=True)

    def update(self, num_ended: int, num_checked: int | None = None) -> None:
        """Note the count of prompts that have ended, and while they are checked, of those."""
        self._num_ended = num_ended
        if self._is_enabled and time.monotonic() - self._shown_s >= self._interval_s:
            self._show(num_checked, is_last=False)

    def _counts(self) -> tuple[int, int, int]:
        cache = self._engine.cache.stats()
        return self._engine.stats().computed_tokens, cache.hit_tokens, cache.query_tokens

    def _show(self, num_checked: int | None, is_last: bool) -> None:
        self._shown_s = time.monotonic()
        text = self._text(num_checked, is_last)
        if self._live is not None:
            total = self._total or (self._num_ended if is_last else None)
            line = Table.grid(padding=(0, 1))
            line.add_row(ProgressBar(total, self._num_ended, _BAR_WIDTH), Text(text))
            self._live.update(line, refresh=True)
            return
        if self._is_notebook:
            if self._total:
                text = (
                    f"{'█' * (_BAR_WIDTH * self._num_ended // self._total):░<{_BAR_WIDTH}} {text}"
                )
            text, self._width = f"\r{text:<{self._width}}", len(text)
        with suppress(OSError, ValueError):  # A closed pipe or file must not cost the results.
            end = "" if self._is_notebook and not is_last else "\n"
            print(text, end=end, file=sys.stderr, flush=True)

    def _text(self, num_checked: int | None, is_last: bool) -> str:
        of_total = "" if self._total is None else f"/{self._total:,}"
        if num_checked is not None:
            return f"{num_checked:,}{of_total} prompts checked"
        elapsed_s = max(self._shown_s - self._start_s, 1e-9)
        computed, hit, queried = (
            now - start for now, start in zip(self._counts(), self._start_counts, strict=True)
        )
        clock = str(timedelta(seconds=round(elapsed_s)))
        if self._total and self._num_ended and not is_last:
            left_s = elapsed_s * (self._total / self._num_ended - 1)
            clock = f"{timedelta(seconds=round(left_s))} left"
        return (
            f"{self._num_ended:,}{of_total} prompts, {computed / elapsed_s:,.0f} tokens/s, "
            f"{hit / max(queried, 1):.0%} hit rate, {clock}"
        )
