"""`kvgrove replay`. Functions import what they need, so that `--help` loads no dependency.

Only `--model` and `--closed-loop` load torch, which takes longer than most replays.
"""

import argparse
import json
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from kvgrove import checks
from kvgrove.cli import charts, closed_loop, terminal
from kvgrove.cli.plan import load_footprint
from kvgrove.cli.terminal import (
    counted,
    format_bytes,
    format_table,
    format_tokens,
    note,
    parse_size,
    split_list,
)
from kvgrove.config import CacheConfig
from kvgrove.errors import InvalidArgumentError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from kvgrove.models.footprint import Footprint
    from kvgrove.replay.workload import Workload

POLICIES = get_args(CacheConfig.__annotations__["eviction"])

_ROUND_SIZES = [digit * 10**power for power in range(19) for digit in (1, 2, 5)]
_MAX_TICKS = 8
_TRACE_BLOCK_TOKENS = 512


def declare(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Replay recorded requests through the real cache, without a model or its memory, and show "
        "the share of prompt tokens that hit for each size and eviction policy. With "
        "--closed-loop, show how many agents a card carries, and at what latency."
    )
    parser.set_defaults(run=replay)
    add = parser.add_argument
    add(
        "trace",
        nargs="?",
        metavar="TRACE",
        help="a Mooncake or RAGPulse trace, or a log of prompts, chats or token ids (also ShareGPT "
        "and OpenAI batch files), as JSON, CSV or Parquet, plain or compressed; "
        "- is standard input",
    )
    add(
        "--sizes",
        type=split_list,
        metavar="LIST",
        help="in tokens, such as 500k,2M,8M; with --model also in bytes, such as 40GiB "
        "(default: six round sizes, up to all the distinct tokens; 2M with --closed-loop)",
    )
    add(
        "--policy",
        type=split_list,
        metavar="LIST",
        help=f"eviction policies (default: {','.join(POLICIES)}; adaptive with --closed-loop)",
    )
    add(
        "--tokens-per-block",
        type=int,
        default=CacheConfig().tokens_per_block,
        metavar="N",
        help="in the cache: a power of two up to 1,024 (default: %(default)s)",
    )
    add(
        "--trace-block-tokens",
        type=int,
        metavar="N",
        help=f"the tokens for each of a trace's hash_ids (default: {_TRACE_BLOCK_TOKENS})",
    )
    add(
        "--time-field",
        metavar="NAME",
        help="the field that orders the requests, or none for the order of the file "
        "(default: found by its name or its value)",
    )
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--plot", type=Path, metavar="FILE.png", help="draw the curves too; needs kvgrove[plot]")

    about = "Only its config and tokenizer are read. Without it, a token is 4 bytes of text."
    add = parser.add_argument_group("model", about).add_argument
    add("--model", metavar="NAME", help="a hub name or a folder")
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="of K and V (default: the config's, or else bfloat16)",
    )
    closed_loop.declare(parser)


def replay(args: argparse.Namespace) -> None:
    closed_loop.check_flags(args)
    names = args.policy or ([CacheConfig().eviction] if args.closed_loop else POLICIES)
    policies = list(
        dict.fromkeys(checks.choice("--policy", name.lower(), *POLICIES) for name in names)
    )
    block = CacheConfig(tokens_per_block=args.tokens_per_block).tokens_per_block
    if args.trace_block_tokens is not None:
        checks.integer("--trace-block-tokens", args.trace_block_tokens, 1)
    if args.plot:
        charts.check_path(args.plot)
    footprint = _footprint(args.model, args.dtype)
    token_bytes = footprint.token_bytes if footprint else None
    sizes = _sizes(args.sizes or [], token_bytes, block)

    report = (
        closed_loop.plan_capacity(args, policies, sizes, footprint, partial(_read, args))
        if args.closed_loop
        else _open_loop(_read(args), policies, sizes, block, token_bytes)
    )
    terminal.write(f"{report.as_json() if args.json else report.as_table()}\n")
    if args.plot:
        source = "Generated conversations" if args.trace is None else Path(args.trace).name
        title = f"{source}, in blocks of {counted(block, 'token')}"
        charts.save(partial(report.draw, title=title), args.plot)


def _open_loop(
    workload: "Workload", policies: list[Any], sizes: list[int], block: int, token_bytes: int | None
) -> "Report":
    from kvgrove.replay.simulate import find_ceiling

    with terminal.progress("Finding the ceiling"):
        ceiling = find_ceiling(workload)
    note(
        f"{counted(len(workload.prompts), 'request')} with "
        f"{counted(workload.total_tokens, 'prompt token')}, of which {ceiling.distinct_tokens:,} "
        f"{'is' if ceiling.distinct_tokens == 1 else 'are'} distinct. "
        f"Blocks hold {counted(block, 'token')}."
    )

    sizes = sizes or sizes_up_to(ceiling.distinct_tokens, block)
    return Report(
        sizes=sizes,
        hit_rates=_hit_rates(workload, policies, sizes, block),
        oversized_requests=[
            sum(prompt.length > size - size % block for prompt in workload.prompts)
            for size in sizes
        ],
        ceiling=ceiling.hit_rate,
        token_bytes=token_bytes,
    )


def _footprint(model: str | None, dtype: str | None) -> "Footprint | None":
    if model is None:
        if dtype is not None:
            raise InvalidArgumentError("--dtype needs --model")
        return None
    footprint = load_footprint(model, dtype)
    note(f"A token of {model} takes {format_bytes(footprint.token_bytes)} in {footprint.dtype}.")
    for sentence in footprint.notes:
        note(sentence)
    return footprint


def _sizes(texts: list[str], token_bytes: int | None, block: int) -> list[int]:
    sizes = {parse_size(text, token_bytes): text for text in texts}
    for tokens, text in sizes.items():
        if tokens < block:
            raise InvalidArgumentError(
                f"the size {text} is less than one block of {counted(block, 'token')}"
            )
    return sorted(checks.integer("each of --sizes", tokens) for tokens in sizes)


def _read(args: argparse.Namespace) -> "Workload":
    from kvgrove.replay.logs import EstimatingEncoder, ModelEncoder
    from kvgrove.replay.workload import read_workload

    name = args.trace
    encoder = EstimatingEncoder() if args.model is None else ModelEncoder(args.model)
    try:
        with open(0, "rb", closefd=False) if name == "-" else Path(name).open("rb") as file:
            size_bytes = os.fstat(file.fileno()).st_size if file.seekable() else None
            with terminal.progress(f"Reading {name}", size_bytes) as bar:
                workload = read_workload(
                    file,
                    encoder,
                    args.trace_block_tokens or _TRACE_BLOCK_TOKENS,
                    folder=None if name == "-" else Path(name).parent,
                    time_field=args.time_field,
                    on_record=lambda: bar.update(file.tell() if size_bytes else 0),
                )
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {name}: {error.strerror}") from None
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{name}: {error}") from None
    if isinstance(encoder, EstimatingEncoder) and encoder.was_used:
        note("Tokens are estimated at 4 bytes of text each. --model NAME counts them exactly.")
    if workload.time_field:
        note(f"Requests are in order of {workload.time_field}.")
    else:
        note("Requests are in the order of the file. --time-field NAME orders them by a field.")
    if (groups := len({prompt.salt for prompt in workload.prompts})) > 1:
        note(f"model and cache_salt split the requests into {groups:,} groups that share nothing.")
    if workload.empty_records:
        note(f"Skipped {counted(workload.empty_records, 'empty record')}.")
    return workload


def _hit_rates(
    workload: "Workload", policies: list[Any], sizes: list[int], block: int
) -> dict[str, list[float]]:
    from kvgrove.replay.simulate import replay_hits

    rates: dict[str, list[float]] = {policy: [] for policy in policies}
    done = 0
    with terminal.progress("Replaying", len(policies) * len(sizes) * len(workload.prompts)) as bar:
        for policy in policies:
            for size in sizes:
                config = CacheConfig(max_tokens=size, tokens_per_block=block, eviction=policy)
                bar.update(done, f"Replaying {policy} at {format_tokens(size)} tokens")
                hit_tokens = 0
                for hit in replay_hits(workload, config):
                    hit_tokens += hit
                    bar.update(done := done + 1)
                rates[policy].append(hit_tokens / workload.total_tokens)
    return rates


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    sizes: list[int]
    """The pool sizes in tokens."""

    hit_rates: dict[str, list[float]]
    """Each policy has a hit rate for each size."""

    oversized_requests: list[int]
    """For each size, this counts the requests that are larger than the pool."""

    ceiling: float
    """The hit rate with unlimited memory."""

    token_bytes: int | None

    def as_json(self) -> str:
        rows = [
            {
                "policy": policy,
                "size_tokens": size,
                **({"size_bytes": size * self.token_bytes} if self.token_bytes else {}),
                "hit_rate": rate,
                "ceiling": self.ceiling,
                "oversized_requests": oversized,
            }
            for policy, rates in self.hit_rates.items()
            for size, rate, oversized in zip(
                self.sizes, rates, self.oversized_requests, strict=True
            )
        ]
        return json.dumps(rows, indent=2)

    def as_table(self) -> str:
        columns = [["Tokens", *map(format_tokens, self.sizes), "unlimited"]]
        if self.token_bytes:
            sizes = (format_bytes(size * self.token_bytes) for size in self.sizes)
            columns.append(["Memory", *sizes, ""])
        for policy, rates in self.hit_rates.items():
            columns.append([policy, *(f"{rate:.2%}" for rate in [*rates, self.ceiling])])
        if any(self.oversized_requests):
            columns.append(["Too large", *(f"{count:,}" for count in self.oversized_requests), ""])
        return format_table(columns)

    def draw(self, figure: "Figure", title: str) -> None:
        from matplotlib.ticker import PercentFormatter

        axes = figure.subplots()
        for policy, rates in self.hit_rates.items():
            axes.plot(self.sizes, rates, marker="o", label=policy, clip_on=False)
        ceiling = self.ceiling
        axes.axhline(
            ceiling, color="gray", linestyle="--", label=f"unlimited memory: {ceiling:.1%}"
        )

        axes.set_xscale("log")
        axes.minorticks_off()
        ticks = _spread(self.sizes)
        axes.set_xticks(ticks, [_label(size, self.token_bytes) for size in ticks])
        axes.set_xlabel("Cache size in tokens")
        axes.set_ylim(0, 1.08 * ceiling or 1)
        axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
        axes.set_ylabel("Prompt tokens that hit")
        axes.set_title(title, parse_math=False)
        axes.legend()


def sizes_up_to(tokens: int, tokens_per_block: int) -> list[int]:
    """Return up to six round sizes, of which the last is the first that holds `tokens`."""
    sizes = [size for size in _ROUND_SIZES if size >= tokens_per_block]
    return sizes[: sum(size < tokens for size in sizes) + 1][-6:]


def _spread(sizes: list[int]) -> list[int]:
    """Return sizes whose labels do not touch on a logarithmic axis."""
    ratio = (sizes[-1] / sizes[0]) ** (1 / _MAX_TICKS)
    ticks = sizes[:1]
    for size in sizes[1:]:
        if size >= ticks[-1] * ratio:
            ticks.append(size)
    return ticks


def _label(size: int, token_bytes: int | None) -> str:
    return format_tokens(size) + (f"\n{format_bytes(size * token_bytes)}" if token_bytes else "")
