"""`kvgrove replay`. Only `--model` loads torch, which takes longer than most replays."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from kvgrove import checks
from kvgrove.cli import terminal
from kvgrove.cli.replay_flags import POLICIES
from kvgrove.cli.terminal import counted
from kvgrove.config import CacheConfig
from kvgrove.errors import InvalidArgumentError
from kvgrove.replay.ceiling import find_ceiling
from kvgrove.replay.encoders import Encoder, EstimatingEncoder, ModelEncoder
from kvgrove.replay.plot import check_plot, save_plot
from kvgrove.replay.reading import read_workload
from kvgrove.replay.report import Report
from kvgrove.replay.simulation import replay_hits
from kvgrove.replay.sizes import format_bytes, format_tokens, parse_size, sizes_up_to
from kvgrove.replay.workload import Workload


def replay(args: argparse.Namespace) -> None:
    policies = [checks.choice("--policy", name.lower(), *POLICIES) for name in args.policy]
    block = CacheConfig(tokens_per_block=args.tokens_per_block).tokens_per_block
    checks.integer("--trace-block-tokens", args.trace_block_tokens, 1)
    if args.plot:
        check_plot(args.plot)
    token_bytes = _token_bytes(args.model, args.dtype)
    sizes = _sizes(args.sizes or [], token_bytes, block)

    encoder = EstimatingEncoder() if args.model is None else ModelEncoder(args.model)
    workload = _read(args.trace, encoder, args.trace_block_tokens)
    if isinstance(encoder, EstimatingEncoder) and encoder.was_used:
        _note("Tokens are estimated at 4 bytes of text each. --model NAME counts them exactly.")
    if workload.empty_records:
        _note(f"Skipped {counted(workload.empty_records, 'empty record')}.")
    with terminal.progress("Finding the ceiling"):
        ceiling = find_ceiling(workload)
    _note(
        f"{counted(len(workload.prompts), 'request')} with "
        f"{counted(workload.total_tokens, 'prompt token')}, of which {ceiling.distinct_tokens:,} "
        f"{'is' if ceiling.distinct_tokens == 1 else 'are'} distinct. "
        f"Blocks hold {counted(block, 'token')}."
    )

    sizes = sizes or sizes_up_to(ceiling.distinct_tokens, block)
    report = Report(
        sizes=sizes,
        hit_rates=_hit_rates(workload, list(dict.fromkeys(policies)), sizes, block),
        oversized_requests=[
            sum(prompt.length > size - size % block for prompt in workload.prompts)
            for size in sizes
        ],
        ceiling=ceiling,
        token_bytes=token_bytes,
    )
    terminal.write(f"{report.as_json() if args.json else report.as_table()}\n")
    if args.plot:
        title = f"{Path(args.trace).name}, in blocks of {counted(block, 'token')}"
        save_plot(report, title, args.plot)


def _note(text: str) -> None:
    print(text, file=sys.stderr)


def _token_bytes(model: str | None, dtype: str | None) -> int | None:
    if model is None:
        if dtype is not None:
            raise InvalidArgumentError("--dtype needs --model")
        return None
    with terminal.progress(f"Reading the config of {model}"):
        from transformers.utils import logging

        from kvgrove.models.footprint import read_footprint

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        footprint = read_footprint(model, dtype)
    _note(f"A token of {model} takes {format_bytes(footprint.token_bytes)} in {footprint.dtype}.")
    return footprint.token_bytes


def _sizes(texts: list[str], token_bytes: int | None, block: int) -> list[int]:
    sizes = {parse_size(text, token_bytes): text for text in texts}
    for tokens, text in sizes.items():
        if tokens < block:
            raise InvalidArgumentError(
                f"the size {text} is less than one block of {counted(block, 'token')}"
            )
    return sorted(checks.integer("each of --sizes", tokens) for tokens in sizes)


def _read(name: str, encoder: Encoder, trace_block_tokens: int) -> Workload:
    try:
        with open(0, "rb", closefd=False) if name == "-" else Path(name).open("rb") as file:
            size_bytes = os.fstat(file.fileno()).st_size if file.seekable() else None
            with terminal.progress(f"Reading {name}", size_bytes) as meter:
                return read_workload(
                    file,
                    encoder,
                    trace_block_tokens,
                    lambda: meter.update(file.tell() if size_bytes else 0),
                )
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {name}: {error.strerror}") from None
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{name}: {error}") from None


def _hit_rates(
    workload: Workload, policies: list[Any], sizes: list[int], block: int
) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {policy: [] for policy in policies}
    done = 0
    with terminal.progress(
        "Replaying", len(policies) * len(sizes) * len(workload.prompts)
    ) as meter:
        for policy in policies:
            for size in sizes:
                config = CacheConfig(max_tokens=size, tokens_per_block=block, eviction=policy)
                meter.update(done, f"Replaying {policy} at {format_tokens(size)} tokens")
                hit_tokens = 0
                for hit in replay_hits(workload, config):
                    hit_tokens += hit
                    meter.update(done := done + 1)
                rates[policy].append(hit_tokens / workload.total_tokens)
    return rates
