"""The table's speed-ups as bars, each with its spread and its target."""

from collections.abc import Iterable
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benches.table import Row

_LEAST = 0.5


def draw(rows: Iterable[Row], path: Path) -> None:
    """Draw the rows that have a ratio to reach."""
    rows = [row for row in rows if row.target is not None and not row.at_most]
    places = range(len(rows))
    figure = Figure(figsize=(10, 0.8 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["#3b8a6e" if row.is_met else "#d9822b" for row in rows]
    axes.barh(places, [row.ratio - _LEAST for row in rows], left=_LEAST, color=colours)
    axes.scatter([row.target for row in rows], places, 160, "black", marker="|", label="target")
    spreads = [row.spread or (row.ratio, row.ratio) for row in rows]
    axes.hlines(places, *zip(*spreads, strict=True), "dimgrey", label="lowest to highest round")
    ends = [max(row.ratio, row.target, high) for row, (_, high) in zip(rows, spreads, strict=True)]
    for place, (row, end) in enumerate(zip(rows, ends, strict=True)):
        axes.text(1.05 * end, place, f"{row.ratio:.3g}", va="center")
    axes.set_yticks(places, [f"{row.work}, against {row.against}".replace("`", "") for row in rows])
    axes.set(xscale="log", ylim=(len(rows) - 0.4, -0.6), xlabel="kvgrove's speed, as a multiple")
    axes.set_xlim(_LEAST, 2 * max(ends))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvgrove"}):
        figure.savefig(path, metadata={"Date": None})
