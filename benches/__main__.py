"""Every comparison that has a target, in one table: `python -m benches [PART ...]`.

Each part is also a program of its own, with more options. Progress goes to standard error.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import psutil

from benches import (
    adapters,
    agents,
    agents_served,
    attention,
    bookkeeping,
    determinism,
    end_to_end,
    families,
    grammars,
    images,
    long_attention,
    nixl,
    overlap,
    perplexity,
    rollouts,
    scoring,
    server,
    speculation,
)
from benches.chart import draw
from benches.table import Row, show

PARTS = {
    "bookkeeping": lambda args: bookkeeping.rows(args.trace),
    "overlap": lambda _: overlap.rows(overlap.parser().parse_args([])),
    "attention": lambda _: attention.rows(),
    "long-attention": lambda _: long_attention.rows(),
    "end-to-end": lambda _: end_to_end.rows(end_to_end.parser().parse_args([])),
    "families": lambda _: families.rows(families.parser().parse_args([])),
    "perplexity": lambda _: perplexity.rows(perplexity.parser().parse_args([])),
    "adapters": lambda _: adapters.rows(adapters.parser().parse_args([])),
    "speculation": lambda _: speculation.rows(speculation.parser().parse_args([])),
    "determinism": lambda _: determinism.rows(determinism.parser().parse_args([])),
    "grammars": lambda _: grammars.rows(grammars.parser().parse_args([])),
    "scoring": lambda _: scoring.rows(scoring.parser().parse_args([])),
    "images": lambda _: images.rows(images.parser().parse_args([])),
    "rollouts": lambda _: rollouts.rows(rollouts.parser().parse_args([])),
    "server": lambda _: server.rows(server.parser().parse_args([])),
    "nixl": lambda _: nixl.rows(nixl.parser().parse_args([])),
    "agents": lambda _: agents.rows(agents.parser().parse_args([])),
    "agents-served": lambda _: agents_served.rows(agents_served.parser().parse_args([])),
}
QUICK_PARTS = {
    "attention": lambda _: attention.rows(rounds=3),
    "end-to-end": lambda _: end_to_end.rows(end_to_end.parser().parse_args(end_to_end.QUICK)),
}


def warn_of_neighbours(before: Any, after: Any) -> None:
    """Threads that wait for each other lose far more than the time that a hypervisor takes."""
    stolen_s = after.steal - before.steal
    share = stolen_s / (stolen_s + after.user - before.user + after.system - before.system)
    if share > 0.02:
        print(f"Other virtual machines took {share:.0%} of that time.", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--trace", type=Path, help="a Mooncake trace for bookkeeping, plain or xz")
    parser.add_argument("--chart", type=Path, help="where to draw the ratios, as SVG or PNG")
    parser.add_argument(
        "--quick", action="store_true", help=f"shorter forms of only {', '.join(QUICK_PARTS)}"
    )
    args = parser.parse_args()
    parts = QUICK_PARTS if args.quick else PARTS
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no {'quick ' * args.quick}part {unknown.pop()!r}")
    rows: list[Row] = []
    for name in args.parts or parts:
        print(f"Measuring {name}.", file=sys.stderr)
        before = psutil.cpu_times()
        rows += parts[name](args)
        warn_of_neighbours(before, psutil.cpu_times())
    show(rows)
    if args.chart:
        draw(rows, args.chart)


if __name__ == "__main__":
    main()
