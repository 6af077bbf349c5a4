"""The stages of `make gpu-report` on the emulated GPU. test_emulator.py runs this."""

import pytest
import torch

from benches import gpu_stages
from kvgrove.models import cpu_linear, gpu_fused
from kvgrove.storage import host
from tests.cuda.emulator import graphs
from tests.kernels.conftest import long_run


@pytest.fixture
def run(tmp_path, monkeypatch):
    graphs.install(monkeypatch)
    monkeypatch.setattr(gpu_fused, "runs_on", lambda _: True)
    monkeypatch.setattr(cpu_linear, "is_packable", lambda _: False)
    monkeypatch.setattr(host, "copier_for", lambda mover, _, size: host.CpuCopier(mover, size))

    async def run(name):
        report = tmp_path / "report.md"
        assert await gpu_stages.run(name, torch.device("cpu"), report), report.read_text()
        return report.read_text()

    return run


@long_run
@pytest.mark.parametrize("name", sorted(gpu_stages.STAGES.keys() - {"generation"}))
async def test_each_stage_passes(run, name):
    text = await run(name)
    if name == "decode":
        assert (text.count(", CUDA graphs |"), text.count(", eager |")) == (3, 2)


async def test_a_speed_is_labelled_by_the_graphs_that_ran(run):
    assert "batch 2, CUDA graphs |" in await run("generation")


async def test_a_speed_after_a_failed_capture_is_labelled_eager(run, monkeypatch):
    monkeypatch.setattr(graphs.Graph, "capture_begin", lambda *_, **__: 1 / 0)
    assert "batch 2, eager |" in await run("generation")
