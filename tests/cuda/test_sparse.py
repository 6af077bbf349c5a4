"""Sparse attention beside the CUDA kernels and under graphs, on a GPU or in the emulator."""

import pytest
import torch

import kvgrove as kg
from tests.cuda.test_graphs import _graphs, check_all, counts, engine_over, warned  # noqa: F401
from tests.kernels.conftest import long_run
from tests.layers.support import new_cache
from tests.sparse import test_steps
from tests.sparse.test_families import pytestmark as needs_indexers
from tests.tiny import tiny_model

test_drafts = test_steps.test_trees_of_drafts_and_index_keys_that_fp8_leaves_alone
test_beams = test_steps.test_beams_read_their_own_ancestors_and_one_is_kept

DENSE_MLP = {"num_hidden_layers": 1, "index_topk": 4}
V4 = {"index_topk": 2, "sliding_window": 4, "experts_implementation": "batched_mm"}


@needs_indexers
@pytest.mark.parametrize(
    ("family", "overrides", "replays"),
    [
        ("deepseek_v32", DENSE_MLP, 3),
        pytest.param("qwen4_text", {"indexer_budget": 4}, 5, marks=long_run),
        pytest.param("deepseek_v4", V4, 7, marks=long_run),
    ],
)
async def test_a_model_with_an_indexer_replays_piecewise(
    device,
    counts,  # noqa: F811
    caplog,
    family,
    overrides,
    replays,
):
    stock = tiny_model(family, **overrides)
    async with engine_over(stock, device, cuda_graphs=[8]) as engine:
        counts.reset()
        await check_all(engine, stock, 5, 18)
    assert set(counts.replays()) == {replays}
    assert not warned(caplog)


def test_a_graph_of_your_own_cannot_capture_it(device):
    cache = new_cache([kg.Indexer(2, torch.float32)], 64, device=device)
    keys = torch.ones(1, 2, device=device)
    with cache.open([1]) as seq, cache.prepare([seq], pad_to=1) as step:
        step.write(0, keys)
        refusal = pytest.raises(kg.InvalidArgumentError, match="cannot capture sparse attention")
        with refusal, torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream(device)):
            step.write(0, keys)
