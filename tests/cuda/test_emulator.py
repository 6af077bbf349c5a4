"""Runs the .cu sources on the CPU under AddressSanitizer, in a process of their own."""

import ctypes
import dataclasses
import subprocess
import sys

import pytest

pytest.importorskip("cuda.bindings")

from kvgrove.errors import DeviceError
from kvgrove.kernels.cuda import programs
from tests.cuda.emulator import toolchain

pytestmark = pytest.mark.toolchain


def emulate(pytestconfig, tmp_path, *tests):
    plugins = ["-p", "tests.cuda.emulator.plugin", "-p", "no:cacheprovider", "-p", "no:asyncio"]
    # The sanitizers write to the file descriptor as the process dies, so it must not be captured.
    options = ["-q", "--capture=sys", f"--basetemp={tmp_path / 'run'}"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *plugins, *options, *tests],
        cwd=pytestconfig.rootpath,
        env=toolchain.sanitized_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return result.returncode, result.stdout


def test_the_kernel_suites_pass(pytestconfig, tmp_path):
    status, output = emulate(
        pytestconfig,
        tmp_path,
        "tests/kernels/test_attention.py",
        "tests/kernels/test_copies.py",
        "tests/kernels/test_mover.py",
        "tests/cuda/test_backend.py",
        "tests/cuda/test_fused_layers.py",
        "tests/cuda/test_graphs.py",
        "tests/cuda/test_quantized.py",
        "tests/cuda/test_sampler.py",
        "tests/cuda/test_sparse.py",
        "tests/cuda/emulator/host_cases.py",
        "tests/cuda/emulator/report_cases.py",
    )
    assert status == 0, output
    assert list(tmp_path.glob("run/programs*/*.so")), "the suites ran on another back end"


@pytest.mark.slow
def test_deterministic_attention_passes(pytestconfig, tmp_path):
    status, output = emulate(pytestconfig, tmp_path, "tests/kernels/test_deterministic.py")
    assert status == 0, output


def test_a_read_out_of_bounds_is_caught(pytestconfig, tmp_path):
    status, output = emulate(pytestconfig, tmp_path, "tests/cuda/emulator/overrun_case.py")
    assert status != 0
    assert "AddressSanitizer: heap-buffer-overflow" in output
    assert "attend_decode" in output


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"num_layers": ctypes.c_float}, r"decltype\(CopyArguments::num_layers\), float"),
        ({"pairs": ctypes.c_longlong}, r"decltype\(CopyArguments::pairs\), long long"),
        ({"layers": None}, r"offsetof\(CopyArguments, pairs\)"),
        ({"num_layers": None}, r"sizeof\(CopyArguments\)"),
    ],
)
def test_arguments_are_checked_against_the_kernels(tmp_path, fields, complaint):
    changed = [item for item in (dict(programs.CopyArguments._fields_) | fields).items() if item[1]]
    arguments = type("CopyArguments", (ctypes.Structure,), {"_fields_": changed})
    kernel = dataclasses.replace(programs.COPY_SLOTS, arguments=arguments)
    with pytest.raises(DeviceError, match=f"static assertion failed: .*{complaint}"):
        toolchain.build_program(programs.Program(programs.PAGES.text, (kernel,)), tmp_path / "a.so")
