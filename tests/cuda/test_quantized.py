"""Quantized layers beside the CUDA kernels and under graphs, on a GPU or in the emulator."""

import pytest

from tests.cuda.test_graphs import _graphs, counts, engine_over, warned  # noqa: F401
from tests.kernels.conftest import long_run
from tests.models import quantized
from tests.support import greedy, random_tokens

pytestmark = long_run


@pytest.mark.parametrize(
    ("name", "library", "replays"),
    [
        ("ao-int8", "torchao", True),
        ("ct-fp8-kv", "compressed_tensors", False),
        ("bnb-int8", "bitsandbytes", True),
        ("bnb-int8-outliers", "bitsandbytes", False),
    ],
)
async def test_a_quantized_model_replays_unless_it_waits_for_the_host(
    device,
    counts,  # noqa: F811
    caplog,
    tmp_path,
    name,
    library,
    replays,
):
    pytest.importorskip(library)
    folder, prompt = quantized.save(name, tmp_path, num_hidden_layers=1), random_tokens(5, seed=0)
    async with engine_over(folder, device, cuda_graphs=[8]) as engine:
        counts.reset()
        output = (await engine.generate(prompt, greedy(3, logprobs=0))).outputs[0]
    stock = quantized.stock(folder, device_map=device)
    rows = quantized.logprobs_by_token(stock, prompt + output.token_ids[:-1])[-3:]
    assert output.logprobs == pytest.approx(rows.amax(-1).tolist(), abs=0.1)
    assert [bool(count) for count in counts.replays()] == [replays] * 3
    assert bool(warned(caplog)) != replays
