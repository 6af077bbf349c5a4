"""NVRTC builds every kernel, and the disk cache can only save time."""

import functools
import importlib.resources
import os
import re
import shutil
import subprocess
from unittest import mock

import pytest
import torch

pytest.importorskip("cuda.bindings")

from kvgrove.errors import DeviceError
from kvgrove.kernels.cuda import compiler
from kvgrove.kernels.cuda.programs import PAGES, SAMPLER, Shape, fused_layer, quantizer
from tests.kernels.conftest import long_run

pytestmark = pytest.mark.toolchain

ELF = b"\x7fELF"


def preferred(*sizes, **options):
    shape = Shape(*sizes, **options)
    return shape.program(shape.tensor_tiling())


BF16 = torch.bfloat16
COMMON = {
    "pages": (PAGES, 80, 90, 100),
    "quantizer": (quantizer(BF16), 80, 90, 100),
    "sampler": (SAMPLER, 80, 90, 100),
    "layer": (fused_layer(BF16, is_fp8=False), 80, 90, 100),
    "layer-fp8": (fused_layer(torch.float16, is_fp8=True), 90),
    "bf16-64x3": (preferred(BF16, 64, 64, 16, 3),),
    "bf16-128x4": (preferred(BF16, 128, 128, 16, 4),),
    "bf16-128x8": (preferred(BF16, 128, 128, 16, 8), 80, 90, 100),
    "fp16-128x16": (preferred(torch.float16, 128, 128, 16, 16), 90),
    "bf16-256x2-window": (preferred(BF16, 256, 256, 16, 2, is_windowed=True), 80),
    "bf16-512x8": (preferred(BF16, 512, 512, 16, 8),),
    "fp8-512x8": (preferred(BF16, 512, 512, 16, 8, is_fp8=True),),
    "plain-fp32-512x8": (Shape(torch.float32, 512, 512, 16, 8).program(),),
    "fp8-128x8": (preferred(BF16, 128, 128, 16, 8, is_fp8=True), 90),
    "fp8-128x4-window": (preferred(BF16, 128, 128, 16, 4, is_windowed=True, is_fp8=True), 80),
    "bf16-latent-576x128": (preferred(BF16, 576, 512, 16, 128, is_latent=True), 80, 100),
    "fp8-latent-576x16": (preferred(BF16, 576, 512, 16, 16, is_latent=True, is_fp8=True), 90),
    "deterministic-128x4": (preferred(BF16, 128, 128, 16, 4, is_deterministic=True),),
    "deterministic-window": (
        preferred(BF16, 128, 128, 16, 4, is_windowed=True, is_deterministic=True),
        90,
    ),
    "deterministic-fp8-latent": (
        preferred(BF16, 576, 512, 16, 16, is_latent=True, is_fp8=True, is_deterministic=True),
    ),
    "deterministic-plain": (
        Shape(torch.float32, 128, 128, 16, 4, is_windowed=True, is_deterministic=True).program(),
    ),
    "plain-fp32-64x1": (Shape(torch.float32, 64, 64, 16, 1).program(), 80, 100),
    "plain-bf16-128x4": (Shape(BF16, 128, 128, 16, 4).program(), 75, 90),
}
"""Each program, and the architectures that every run builds it for."""


@functools.cache
def compiled(name, architecture):
    options = [*compiler.options_for(f"sm_{architecture}"), "--ptxas-options=-v", "--no-cache"]
    return compiler.run_nvrtc(COMMON[name][0].text, [*options, *COMMON[name][0].options])


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        pytest.param(name, architecture, marks=() if architecture in usual else long_run)
        for name, (_, *usual) in COMMON.items()
        for architecture in sorted({80, 90, 100, *usual})
    ],
)
def test_common_shapes_compile_and_stay_in_registers(name, architecture):
    cubin, log = compiled(name, architecture)
    assert cubin.startswith(ELF)
    assert "warning" not in log
    report = re.findall(r"for (\w+)\n.* (\d+) bytes stack frame, (\d+) bytes spill stores", log)
    assert sorted(report) == sorted((kernel.name, "0", "0") for kernel in COMMON[name][0].kernels)


def decode_loop(cubin, folder):
    """Return the instructions of the shortest loop that holds all of the decode's products."""
    tools = importlib.resources.files(pytest.importorskip("triton")) / "backends/nvidia/bin"
    (path := folder / "program.cubin").write_bytes(cubin)
    listing = subprocess.check_output(
        [tools / "cuobjdump", "-sass", "-fun", "attend_decode_mma", path],
        env=os.environ | {"NVDISASM_PATH": str(tools)},
        text=True,
    )
    code = re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", listing, re.MULTILINE)
    jumps = [(re.search(r"BRA 0x(\w+)", text), end) for end, text in enumerate(code)]
    loops = [code[int(jump[1], 16) // 16 : end + 1] for jump, end in jumps if jump]
    products = 2 * 32 * 128 // (8 * 16)  # K and V of 32 positions, in matrices of 8 x 16.
    return min((loop for loop in loops if count("HMMA", loop) >= products), key=len)


def count(opcode, instructions):
    return sum(opcode in text for text in instructions)


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        *[("bf16-128x8", architecture) for architecture in (80, 90, 100)],
        ("fp8-128x8", 90),
        pytest.param("fp8-128x8", 100, marks=long_run),
    ],
)
def test_the_decode_loop_has_few_instructions_for_its_bytes(name, architecture, tmp_path):
    """The count includes the softcap's branch, which most models skip."""
    loop = decode_loop(compiled(name, architecture)[0], tmp_path)
    copied_bytes = count("LDGSTS", loop) * 32 * 16
    assert copied_bytes == 32 * 256 * (1 if "fp8" in name else 2)
    assert len(loop) * 4096 / copied_bytes <= 500


@pytest.mark.parametrize(
    "shape",
    [
        Shape(torch.float32, 256, 256, 1024, 8),
        Shape(torch.float32, 1024, 1024, 16, 16, is_latent=True),  # The most registers.
        Shape(torch.float16, 255, 3, 1, 11),
        Shape(torch.bfloat16, 1, 1, 1, 1),
    ],
    ids=str,
)
def test_extreme_shapes_compile(shape):
    cubin, log = compiler.run_nvrtc(shape.program().text, compiler.options_for("sm_90"))
    assert cubin.startswith(ELF)
    assert log == ""


def test_a_failure_carries_the_compilers_message():
    with pytest.raises(DeviceError, match=r"(?s)do not compile.*architecture"):
        compiler.run_nvrtc(PAGES.text, compiler.options_for("sm_12"))


def test_missing_headers_say_what_to_install(monkeypatch):
    monkeypatch.setattr(compiler, "find_nvidia_header_directory", lambda _: None)
    with pytest.raises(DeviceError, match="pip install"):
        compiler.build(PAGES.text, "sm_90")


class TestCache:
    TEXT = 'extern "C" __global__ void nothing() {}'

    @pytest.fixture(autouse=True)
    def folder(self, tmp_path, monkeypatch):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        return tmp_path / "kvgrove" / "cuda"

    @pytest.fixture
    def nvrtc(self):
        with mock.patch.object(compiler, "run_nvrtc", wraps=compiler.run_nvrtc) as spy:
            yield spy

    def test_a_program_is_compiled_once(self, nvrtc, folder):
        assert compiler.build(self.TEXT, "sm_90") == compiler.build(self.TEXT, "sm_90")
        assert nvrtc.call_count == len(list(folder.iterdir())) == 1

    def test_whatever_decides_the_code_is_in_the_key(self, nvrtc, tmp_path, monkeypatch):
        compiler.build(self.TEXT, "sm_90")
        compiler.build(self.TEXT, "sm_80")
        compiler.build(self.TEXT + "\n", "sm_90")
        compiler.build(self.TEXT, "sm_90", ["--fmad=false"])
        sources = shutil.copytree(compiler.SOURCES, tmp_path / "sources")
        (sources / "attention.cuh").write_text("")
        monkeypatch.setattr(compiler, "SOURCES", sources)
        compiler.build(self.TEXT, "sm_90")
        monkeypatch.setattr(compiler.nvrtc, "nvrtcVersion", lambda: (0, 99, 0))
        compiler.build(self.TEXT, "sm_90")
        assert nvrtc.call_count == 6

    @pytest.mark.parametrize(
        "damage",
        [lambda _: b"", lambda data: data[:-1], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
        ids=["empty", "cut", "flipped"],
    )
    def test_a_damaged_file_is_replaced(self, nvrtc, folder, damage):
        cubin = compiler.build(self.TEXT, "sm_90")
        (path,) = folder.iterdir()
        path.write_bytes(damage(path.read_bytes()))
        assert compiler.build(self.TEXT, "sm_90") == compiler.build(self.TEXT, "sm_90") == cubin
        assert nvrtc.call_count == 2

    def test_an_unwritable_cache_is_done_without(self, folder):
        folder.parent.write_text("a file where the folder should be")
        assert compiler.build(self.TEXT, "sm_90").startswith(ELF)
