"""What commands read and print: sizes as people write them, tables, text and progress."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction

from kvgrove import checks
from kvgrove.errors import InvalidArgumentError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_TOKENS = re.compile(r"(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})\s*([km]?)", re.IGNORECASE)
_SCALES = {"": 1, "k": 10**3, "m": 10**6}


def write(text: str) -> None:
    """Write text now. On a terminal, control characters are shown and not obeyed."""
    if sys.stdout.isatty():
        text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def note(text: str) -> None:
    """Write a line to standard error, so that standard output has only the result."""
    print(text, file=sys.stderr)


def split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()] or [text]


def counted(number: int, noun: str) -> str:
    """Return "1 request" or "1,000 requests"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_table(columns: list[list[str]], notes: list[str] | None = None) -> str:
    """Align columns to the right. `notes` is a last column that stays aligned to the left."""
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    rows = zip(*padded, *([notes] if notes else []), strict=True)
    return "\n".join("   ".join(row).rstrip() for row in rows)


def parse_size(text: str, token_bytes: int | None, flag: str = "--sizes") -> int:
    """Return the tokens in "500k", "1.5M" or, if a token's bytes are known, "40GiB"."""
    if re.match(r"0\d", text):
        raise InvalidArgumentError(
            f"the size {text} begins with a zero: commas separate sizes, so write 131072, "
            f"not 131,072"
        )
    if parts := _TOKENS.fullmatch(text):
        return int(Fraction(parts[1]) * _SCALES[parts[2].lower()])
    if not text.lower().endswith("b"):
        raise InvalidArgumentError(
            f"a size must be tokens, such as 65536, 500k or 2M, or bytes, such as 40GiB, "
            f"not {text!r}"
        )
    size_bytes = checks.byte_size(f"each of {flag}", text)
    if token_bytes is None:
        raise InvalidArgumentError(f"the size {text} is in bytes, which needs --model")
    if not token_bytes:
        raise InvalidArgumentError(f"the size {text} is in bytes, but the model's tokens take none")
    return size_bytes // token_bytes


def format_tokens(tokens: int) -> str:
    for suffix, scale in ("M", 10**6), ("k", 10**3):
        if tokens >= scale and tokens % (scale // 10) == 0:
            return f"{tokens / scale:,.1f}".removesuffix(".0") + suffix
    return f"{tokens:,}"


def format_bytes(size_bytes: int) -> str:
    for power, unit in (4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB"):
        if (amount := round(size_bytes / 1024**power, 2)) >= 1:
            return f"{amount:,.1f} {unit}"
    return f"{size_bytes} B"


class ProgressBar:
    """One line of progress, which is shown only on a terminal."""

    def __init__(self, label: str, total: float | None) -> None:
        # These are imported here, so that `--help` does not load rich.
        from rich.console import Console
        from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        console = Console(stderr=True)
        self._progress = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TimeElapsedColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self._task = self._progress.add_task(label, total=total)
        self.show()

    def show(self) -> None:
        self._progress.start()

    def update(self, completed: float, label: str | None = None) -> None:
        if not self._progress.disable:
            self._progress.update(self._task, completed=completed, description=label)

    def clear(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()


@contextmanager
def progress(label: str, total: float | None = None) -> Iterator[ProgressBar]:
    """Show progress until the block ends, or the bar is cleared."""
    bar = ProgressBar(label, total)
    try:
        yield bar
    finally:
        bar.clear()
