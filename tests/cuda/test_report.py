"""`make gpu-report`, on the CPU at sizes that mean nothing."""

import os
import re
import subprocess
import sys

import psutil
import pytest
import torch

from benches import gpu, gpu_engine, gpu_stages
from kvgrove.kernels.cpu import CpuKernels
from tests.kernels.conftest import long_run

CPU = torch.device("cpu")

TARGETS = {
    "decode": ["≤ 1.3", "≤ 1.4", "≤ 1.05"],
    "attention": ["≥ 0.85"] * 4 + ["≥ 0.7"] * 3 + ["≥ 0.85"] * 2,
    "transfers": ["≥ 0.85"] * 2,
    "beams": ["≥ 20"],
}


@pytest.fixture
def report(tmp_path):
    return tmp_path / "report.md"


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=long_run if name == "models" else ()) for name in gpu_stages.STAGES],
)
async def test_each_stage_passes_and_shows_its_targets(name, report):
    assert name in gpu.STAGES
    assert await gpu_stages.run(name, CPU, report), report.read_text()
    text = report.read_text()
    assert re.findall(r"\| ([≤≥] [\d.]+) \| (?:met|missed) \|", text) == TARGETS.get(name, [])
    assert "CUDA graphs" not in text


async def test_wrong_attention_fails_each_part_and_the_stage_goes_on(report, monkeypatch):
    plan = CpuKernels.plan

    class Wrong:
        def __init__(self, kernels, rows):
            self._step = plan(kernels, rows)

        def __getattr__(self, name):
            return getattr(self._step, name)

        def attend(self, *arguments):
            return 1.1 * self._step.attend(*arguments)

    monkeypatch.setattr(CpuKernels, "plan", lambda self, rows: Wrong(self, rows))
    # The load-time check would refuse the model before the report's own comparison could.
    monkeypatch.setattr("kvgrove.models.loader.check_against_stock", lambda *_: None)
    monkeypatch.setattr("kvgrove.models.cpu_fused.fits", lambda *_: False)
    for name, parts in ("self-checks", 6), ("parity", 2), ("attention", 10):
        report.write_text("")
        assert not await gpu_stages.run(name, CPU, report)
        assert len(re.findall(r"Failed.*AssertionError", report.read_text())) == parts


@pytest.mark.parametrize(
    ("shape", "parameters", "token_bytes"),
    [
        (gpu_engine.LLAMA_8B, 8_030_261_248, 128 << 10),
        (gpu_engine.LLAMA_1B, 1_235_814_400, 32 << 10),
    ],
)
def test_the_shapes_are_those_of_the_published_models(shape, parameters, token_bytes):
    assert shape.build(torch.device("meta")).num_parameters() == parameters
    assert shape.weight_bytes == pytest.approx(2 * parameters, rel=1e-4)  # It leaves out the norms.
    assert shape.token_bytes == token_bytes


@pytest.mark.parametrize(("free", "decode", "beams"), [(84, 32, 32), (41, 32, 16), (9, 16, 4)])
def test_smaller_cards_get_fewer_layers(free, decode, beams):
    shapes = (gpu_engine.largest_shape(free * 1e9, tokens) for tokens in (72_000, 370_000))
    assert [shape.layers for shape in shapes] == [decode, beams]


def python_stage(title, program, report, limit_s=60):
    prelude = f"report = open({str(report)!r}, 'a', buffering=1)\n"
    return gpu.Stage(title, limit_s, [sys.executable, "-S", "-c", prelude + program])


def test_the_report_outlasts_a_crash_and_a_hang(report, tmp_path):
    hang = f"""if True:
        import subprocess
        child = subprocess.Popen(["sleep", "600"])
        open({str(tmp_path / "pid")!r}, "w").write(str(child.pid))
        report.write("| a | missed |\\n")
        child.wait()
    """
    stages = [
        python_stage("Crash", "import os\nfor n in range(99): print(n)\nos.abort()", report),
        python_stage("Hang", hang, report, limit_s=2),
        gpu.Stage("Absent", 1, None),
        python_stage("Last", "report.write('| b | met |\\n')", report),
    ]
    assert not gpu.write_report(stages, report, 600)
    text = report.read_text()
    outcomes = "| Crash | failed with status -6 |", "| Hang | timed out |"
    assert "\n".join([*outcomes, "| Absent | not installed |", "| Last | passed |"]) in text
    assert re.search(r"(?s)```text\n0\n.*\n\.\.\.\n.*\n98\n.*Aborted", text)
    assert text.endswith("Targets: 1 met, 1 missed.\n")
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_no_stage_starts_without_time_to_run(report):
    assert not gpu.write_report([python_stage("Late", "", report)], report, 1)
    assert "| Late | not run: no time was left |" in report.read_text()


def test_the_sanitizer_runs_the_self_checks_and_its_errors_fail_the_report(
    report, tmp_path, monkeypatch
):
    (tool := tmp_path / "bin" / "compute-sanitizer").parent.mkdir()
    tool.write_text('#!/bin/sh\necho "$PYTORCH_NO_CUDA_MEMORY_CACHING $*"\n[ $2 = memcheck ]')
    tool.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    stages = [gpu.new_stage(name, "cuda", report) for name in ("memcheck", "racecheck")]
    assert not gpu.write_report(stages, report, 600)
    text = report.read_text()
    assert re.search(r"1 --tool memcheck --error-exitcode 1 .*gpu_stages self-checks cuda", text)
    assert "memcheck | passed |\n| compute-sanitizer: racecheck | failed" in text


def test_without_a_gpu_it_says_so_once(report, pytestconfig):
    result = subprocess.run(
        [sys.executable, "-m", "benches.gpu", "--output", report],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert result.stdout.count("needs a CUDA GPU") == 1
    assert "| Beam search | not run: no GPU |" in report.read_text()
