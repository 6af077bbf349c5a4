"""One report on a GPU: self-checks, parity with transformers, and speeds beside their targets.

    python -m benches.gpu [STAGE ...] [--output FILE] [--device DEVICE]

It needs no network and no weights. A CUDA fault lasts for its process, so each stage has a process
of its own, and a time limit. The report grows as they run, and a failure stops nothing.

With `--device cpu` every stage runs at a tiny size. That tests this program and measures nothing.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

TIME_LIMIT_S = 520.0
NO_DEVICE = 3
"""The exit status of a stage that finds no GPU, after which no other is tried."""

_SHORTEST_STAGE_S = 10.0
_KILL_WAIT_S = 3.0
_LOG_LINES = 60

STAGES = {
    "machine": ("The machine", 60),
    "self-checks": ("The kernels' self-checks", 60),
    "parity": ("Parity with transformers: Llama", 75),
    "decode": ("Decode steps", 110),
    "attention": ("Attention", 75),
    "transfers": ("Copies and host transfers", 40),
    "beams": ("Beam search", 100),
    "memcheck": ("compute-sanitizer: memcheck", 70),
    "racecheck": ("compute-sanitizer: racecheck", 70),
    "pool": ("The default pool", 75),
    "deterministic": ("The cost of deterministic attention", 40),
    "models": ("Parity with transformers: other models", 120),
    "generation": ("Whole requests", 60),
}
"""Each one's title and its limit in seconds, the most telling first."""

_SANITIZER_TOOLS = "memcheck", "racecheck"


@dataclass(frozen=True)
class Stage:
    title: str
    limit_s: float

    command: Sequence[str] | None
    """It appends its results to the report. It is `None` if its tool is not installed."""

    environment: Mapping[str, str] = field(default_factory=dict)


def new_stage(name: str, device: str, report: Path) -> Stage:
    def command(stage: str) -> list[str]:
        return [sys.executable, "-m", "benches.gpu_stages", stage, device, str(report)]

    if name not in _SANITIZER_TOOLS:
        return Stage(*STAGES[name], command(name))
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    tool = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if tool is None:
        return Stage(*STAGES[name], None)
    # By default it gives up before torch is imported, and counts the calls that probe the driver.
    options = f"--tool {name} --error-exitcode 1 --launch-timeout 120 --report-api-errors no"
    # Within one of the allocator's large blocks, no access would be out of bounds.
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return Stage(*STAGES[name], [tool, *options.split(), *command("self-checks")], environment)


def write_report(stages: Sequence[Stage], report: Path, time_limit_s: float) -> bool:
    """Run the stages, and return whether all that are installed passed. Speeds never fail one."""
    deadline_s, outcomes, has_device = time.monotonic() + time_limit_s, [], True
    report.write_text("# kvgrove on a GPU\n")
    for stage in stages:
        append(report, f"\n## {stage.title}\n\n", echo=True)
        start_s = time.monotonic()
        if stage.command is None:
            outcome = "not installed"
        elif not has_device:
            outcome = "not run: no GPU"
        elif deadline_s - start_s < _SHORTEST_STAGE_S:
            outcome = "not run: no time was left"
        else:
            status = _run(stage, report, min(stage.limit_s, deadline_s - start_s))
            has_device = status != NO_DEVICE
            outcome = {0: "passed", None: "timed out"}.get(status, f"failed with status {status}")
        outcomes.append(outcome)
        append(report, f"\nOutcome: {outcome}, {time.monotonic() - start_s:.0f} s.\n", echo=True)

    lines = report.read_text().splitlines()
    met, missed = (sum(line.endswith(f"| {end} |") for line in lines) for end in ("met", "missed"))
    rows = (f"| {stage.title} | {end} |\n" for stage, end in zip(stages, outcomes, strict=True))
    table = f"| Stage | Outcome |\n|---|---|\n{''.join(rows)}"
    append(report, f"\n## Summary\n\n{table}\nTargets: {met} met, {missed} missed.\n", echo=True)
    return set(outcomes) <= {"passed", "not installed"}


def append(report: Path, text: str, echo: bool = False) -> None:
    with report.open("a") as file:
        file.write(text)
    if echo:
        print(text, end="", flush=True)


def _run(stage: Stage, report: Path, limit_s: float) -> int | None:
    """Return a stage's exit status, or `None` if it timed out. Add its output to the report."""
    offline = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    known_bytes, status = report.stat().st_size, None
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            stage.command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | offline | dict(stage.environment),
            start_new_session=True,
        )
        try:
            status = process.wait(limit_s)
        except subprocess.TimeoutExpired:
            _signal(process, signal.SIGUSR1)  # It prints where each of its threads is.
        finally:
            _signal(process, signal.SIGKILL)
        log.seek(0)
        lines = log.read().decode(errors="replace").strip().splitlines()
    if len(lines) > _LOG_LINES:  # The first error is the cause, and a summary comes last.
        lines[_LOG_LINES * 2 // 3 : -_LOG_LINES // 3] = ["..."]
    if lines:
        append(report, "\n".join(["", "```text", *lines, "```", ""]))
    print(report.read_bytes()[known_bytes:].decode(), end="", flush=True)
    return status


def _signal(process: subprocess.Popen[bytes], number: int) -> None:
    """Signal a stage and its children. One that hangs in the driver may not even die."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, number)
        process.wait(_KILL_WAIT_S if number == signal.SIGKILL else 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(STAGES))
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"), help="the report")
    parser.add_argument("--device", default="cuda", help='"cpu" rehearses at a tiny size')
    args = parser.parse_args()
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()!r}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no stage outlives this.
    stages = [new_stage(name, args.device, args.output) for name in args.stages or STAGES]
    has_passed = write_report(stages, args.output, TIME_LIMIT_S)
    print(f"\nThe report is in {args.output}.")
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
