"""Whole requests on the CPU, against transformers, OpenVINO GenAI and llama.cpp.

    python -m benches.end_to_end [--peers NAME ...] [--work NAME ...] [--rounds N] ...

All sides get the same weights, threads and token ids, and take turns. No prompt is cached when a
round begins. A peer that can be set up in several ways counts with its best. Prefill is timed until
every request has its first token, and decoding from then on.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
import transformers

from benches.beams import TEXT
from benches.engines import random_model
from benches.engines.jobs import SMALL_MODEL, Job, Settings, Timing
from benches.engines.work import WORK, Phase, Work
from benches.table import Row, show
from kvgrove.models.loader import choose_dtype

NAMES = {
    "transformers": "transformers",
    "openvino": "OpenVINO GenAI",
    "llama_cpp": "llama.cpp",
    "read": "reading its weights",
}
INSTALLED = {"openvino", "llama_cpp"}
QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
OURS = "kvgrove", ""
SLOW_S = 20
"""A side that takes longer runs only in the first round."""

BEHIND = 1.3
"""So does a way that takes this many times as long as its peer's best, in every phase."""

LEAST_ROUNDS = 3
QUICK = [
    *("--peers", "openvino", "llama_cpp"),
    *("--work", "decode-1", "decode-16", "int8-decode-1", "int8-decode-16"),
    *("--rounds", "3"),
]

Key = tuple[str, str]
"""An engine and its way."""

Timings = dict[Key, list[Timing]]


class Side:
    """An engine in its own process, which ends with `stack`."""

    def __init__(self, stack: ExitStack, name: str, settings: Settings) -> None:
        self._name = name
        python, environment = sys.executable, os.environ | QUIET
        if name in INSTALLED:
            python = Path(settings.folder).parents[1] / "venv/bin/python"
            # kvgrove asks for huge pages itself.
            environment["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
        ours, theirs = os.pipe()
        self._answers = stack.enter_context(os.fdopen(ours))
        command = [python, "-m", f"benches.engines.run_{name}", json.dumps(settings), str(theirs)]
        self._process = stack.enter_context(
            subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=sys.stderr,
                text=True,
                pass_fds=[theirs],
                env=environment,
            )
        )
        os.close(theirs)

    def run(self, job: Job) -> Timing:
        print(json.dumps(job), file=self._process.stdin, flush=True)
        if not (line := self._answers.readline()):
            raise RuntimeError(f"{self._process.args} has ended")
        timing = Timing(*json.loads(line))
        if self._name != "read":
            assert [len(own) for own in timing.tokens] == [job.new_tokens] * len(job.prompts)
        return timing


def new_job(work: Work, text: list[int], rng: np.random.Generator) -> Job:
    """Passages of the text, each after a random token, so that nothing else is shared."""

    def passage(length: int) -> list[int]:
        start = rng.integers(len(text) - length)
        return [int(rng.integers(1000, 30000)), *text[start:]][:length]

    shared = passage(work.shared_tokens)
    return Job(
        [shared + passage(work.own_tokens) for _ in range(work.requests)],
        work.new_tokens,
        work.width,
    )


def seconds(timings: list[Timing], phase: Phase) -> list[float]:
    if phase == "prefill":
        return [timing.first_s for timing in timings]
    return [timing.total_s - (phase == "decode") * timing.first_s for timing in timings]


def figure(work: Work, timings: list[Timing], phase: Phase) -> str:
    time_s = statistics.median(seconds(timings, phase))
    if phase == "decode":
        return f"{1e3 * time_s / (work.new_tokens - 1):.1f} ms"
    return f"{time_s:.2f} s"


def goes_on(work: Work, timings: Timings, key: Key) -> bool:
    """Whether the first round leaves this side worth more."""
    rivals = [own[0] for (name, _), own in timings.items() if name == key[0]]
    is_close = any(
        seconds(timings[key], phase)[0] <= BEHIND * min(seconds(rivals, phase))
        for phase in work.titles
    )
    return key == OURS or (is_close and timings[key][0].total_s < SLOW_S)


def measure(
    work: Work, sides: dict[Key, Side], text: list[int], args: argparse.Namespace
) -> Timings:
    rng, timings = np.random.default_rng(), {key: [] for key in sides}
    warm_up = new_job(work._replace(shared_tokens=0, own_tokens=16, new_tokens=4), text, rng)
    for side in sides.values():
        side.run(warm_up)
    running, end_s = list(sides), time.perf_counter() + args.seconds
    for turn in range(args.rounds):
        if turn >= LEAST_ROUNDS and time.perf_counter() > end_s:
            break
        job = new_job(work, text, rng)
        for key in reversed(running) if turn % 2 else running:
            timings[key].append(sides[key].run(job))
        running = [key for key in running if goes_on(work, timings, key)]
    return timings


def report_ways(work: Work, timings: Timings) -> None:
    for key, own in timings.items():
        figures = ", ".join(f"{phase} {figure(work, own, phase)}" for phase in work.titles)
        equal = [
            a == b
            for ours, theirs in zip(timings[OURS], own, strict=False)
            for a, b in zip(ours.tokens, theirs.tokens, strict=False)
        ]
        print(
            f"{' '.join(key).strip()}: {figures}; {len(own)} rounds; "
            f"{sum(equal)} of {len(equal)} answers equal ours",
            file=sys.stderr,
        )


def compare(work: Work, timings: Timings) -> Iterator[Row]:
    peers = dict.fromkeys(name for name, _ in timings if name != OURS[0])
    for (phase, title), peer in itertools.product(work.titles.items(), peers):
        is_bound = peer == "read"
        if is_bound and phase != "decode":
            continue
        best = min(
            (own for (name, _), own in timings.items() if name == peer),
            key=lambda own: statistics.median(seconds(own, phase)),
        )
        ours_s, theirs_s = seconds(timings[OURS], phase), seconds(best, phase)
        if len(theirs_s) == 1:
            ours_s = [statistics.median(ours_s)]
        yield Row.of_rounds(
            title,
            NAMES[peer],
            np.divide(ours_s, theirs_s) if is_bound else np.divide(theirs_s, ours_s),
            None if phase == "prefill" else work.peers[peer].target,
            figure(work, timings[OURS], phase),
            figure(work, best, phase),
            at_most=is_bound,
        )


def keys_of(work: Work, args: argparse.Namespace) -> list[Key]:
    keys = [OURS]
    for name, peer in work.peers.items():
        if name in args.peers and (args.slow or not peer.is_slow):
            ways = [way for own, way in args.way if own == name] or peer.ways
            keys += [(name, way) for way in ways]
    return keys


def rows(args: argparse.Namespace) -> Iterator[Row]:
    dtype = str(choose_dtype(args.dtype, torch.device("cpu"))).removeprefix("torch.")
    text = transformers.AutoTokenizer.from_pretrained(args.model).encode(
        "".join(TEXT.format(day=day, miles=day * 37 % 190) for day in range(120)), verbose=False
    )
    for (is_1b, is_int8), names in itertools.groupby(
        args.work, lambda name: (WORK[name].is_1b, WORK[name].is_int8)
    ):
        model, folder = str(random_model.folder()) if is_1b else args.model, ""
        if INSTALLED & set(args.peers):
            install = [Path(__file__).with_name("engines") / "install", sys.executable, model]
            folder = subprocess.check_output(install, text=True).strip()
        # Loading takes long, so a side serves all the work that has its weights.
        with ExitStack() as stack:
            sides: dict[Key, Side] = {}
            for name in names:
                print(f"Measuring {name}.", file=sys.stderr)
                keys = keys_of(work := WORK[name], args)
                for engine, way in set(keys) - set(sides):
                    given = Settings(model, dtype, is_int8, args.threads, folder, way)
                    sides[engine, way] = Side(stack, engine, given)
                timings = measure(work, {key: sides[key] for key in keys}, text, args)
                report_ways(work, timings)
                yield from compare(work, timings)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--peers", nargs="*", default=list(NAMES), choices=NAMES)
    add("--work", nargs="+", default=list(WORK), choices=WORK)
    add("--slow", action="store_true", help="also run transformers' beams and chats, once")
    add(
        "--way",
        nargs=2,
        action="append",
        default=[],
        metavar=("PEER", "OPTIONS"),
        help="a set-up to try instead of the usual ones, such as: llama_cpp 'flash=1 kv=q8_0'",
    )
    add("--model", default=SMALL_MODEL, help="a Llama, for all but the 1B rows")
    add("--dtype", choices=["bfloat16", "float32"], help="by default what is fast here")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--rounds", type=int, default=7, help="the most for each work")
    add(
        "--seconds",
        type=float,
        default=40,
        help=f"a work that has taken so long, and has had {LEAST_ROUNDS} rounds, gets no more",
    )
    return parser


if __name__ == "__main__":
    show(rows(parser().parse_args()))
