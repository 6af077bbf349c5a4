"""The table that every benchmark prints: a ratio for each piece of work, and its target."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

HEADER = """| Work | Against | kvgrove | The other | Ratio | Target | |
|---|---|--:|--:|--:|--:|---|"""


@dataclass(frozen=True)
class Row:
    """One comparison. `ours` and `theirs` are the two figures, with their units.

    `ratio` is to reach `target`, or with `at_most` to stay within it.
    """

    work: str
    against: str
    ratio: float
    target: float | None
    ours: str
    theirs: str
    at_most: bool = False
    spread: tuple[float, float] | None = None
    """The lowest and the highest ratio of a single round."""

    @classmethod
    def of_rounds(
        cls,
        work: str,
        against: str,
        ratios: Iterable[float],
        target: float | None,
        ours: str,
        theirs: str,
        at_most: bool = False,
    ) -> Self:
        """The row with the median of each round's ratio, and their spread."""
        ratios = list(map(float, ratios))
        median = statistics.median(ratios)
        return cls(work, against, median, target, ours, theirs, at_most, spread_of(ratios))

    @property
    def is_met(self) -> bool:
        if self.target is None:
            return True
        return self.ratio <= self.target if self.at_most else self.ratio >= self.target


def spread_of(ratios: Iterable[float]) -> tuple[float, float] | None:
    """The lowest and the highest of the rounds' ratios. A single round has no spread."""
    ordered = sorted(ratios)
    return (ordered[0], ordered[-1]) if len(ordered) > 1 else None


def show(rows: Iterable[Row]) -> None:
    """Print the rows as a Markdown table."""
    print(HEADER)
    for row in rows:
        print(line(row), flush=True)


def line(row: Row) -> str:
    ratio = f"{row.ratio:.2f}"
    if row.spread:
        ratio += " ({:.2f} to {:.2f})".format(*row.spread)
    cells = row.work, row.against, row.ours, row.theirs, ratio, *_verdict(row)
    return f"| {' | '.join(cells)} |"


def _verdict(row: Row) -> tuple[str, str]:
    if row.target is None:
        return "", ""
    return f"{'≤' if row.at_most else '≥'} {row.target:g}", "met" if row.is_met else "missed"
