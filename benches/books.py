"""The cost of bookkeeping beside SGLang's and vLLM's: `python -m benches.books [--trace FILE]`.

Each cache runs the jobs of `benches/peers/workload.py` in a process of its own. They take turns for
some rounds, and the table has the best of each. The peers are installed on first use.
"""

import json
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benches.peers import workload

ROOT = Path(__file__).resolve().parent.parent
MEASURES = {
    "admit_release_us_array": "Admit and release, array, µs",
    "admit_release_us_list": "Admit and release, list, µs",
    "decode_step_us": "Decode step of 256, µs",
    "bytes_per_block": "Bytes per cached block",
    "hit_rate": "Hit rate",
}


def output(*command: object) -> str:
    words = list(map(str, command))
    return subprocess.run(words, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    parser = workload.argument_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument(
        "--peers", nargs="*", choices=["sglang", "vllm"], default=["sglang", "vllm"]
    )
    args = parser.parse_args()
    shared = [
        "--requests",
        args.requests,
        *(["--trace", args.trace.resolve()] if args.trace else []),
    ]
    pool, ours = args.pool_tokens, [sys.executable, "-m", "benches.peers.kvgrove_books"]
    runs = {
        "lru": [*ours, "--pool-tokens", pool],
        "lru, pool x 10": [*ours, "--pool-tokens", 10 * pool],
        "adaptive": [*ours, "--pool-tokens", pool, "--eviction", "adaptive"],
    }
    for peer in args.peers:
        python = output(ROOT / "benches/peers/install").strip()
        runs[peer] = [python, "-m", f"benches.peers.{peer}_books", "--pool-tokens", pool]

    reports = {name: [] for name in runs}
    for _ in range(args.rounds):
        for name, command in runs.items():
            reports[name].append(json.loads(output(*command, *shared).splitlines()[-1]))

    table = Table("", *runs, caption="In brackets: as a multiple of the first column.")
    for key, label in MEASURES.items():
        best = [min((it[key] for it in each if it[key]), default=None) for each in reports.values()]
        table.add_row(label, *(f"{it:g} ({it / best[0]:.2f})" if it else "" for it in best))
    Console(width=150).print(table)


if __name__ == "__main__":
    main()
