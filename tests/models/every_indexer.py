"""Through an engine, the models with indexers that tests/sparse leaves out equal stock too.

This takes minutes, so pytest collects it only by name: run `make test-models`.
"""

import pytest

from tests.models.test_architectures import Case
from tests.sparse import test_families as common
from tests.tiny import FAMILIES, tiny_model

_DSA, _QWEN = FAMILIES["deepseek_v32"], FAMILIES["qwen4_text"]
_DOTS = ["sliding_attention", "sliding_attention", "indexed_attention"]
OVERRIDES = {
    "deepseek_v32": {},
    "glm_moe_dsa": {},
    "qwen4_text": {},
    "qwen4_moe_text": _QWEN,
    "axk2": _DSA,
    "hy_v4": _DSA,
    "dots3_note_text": _DSA | {"num_hidden_layers": 3, "layer_types": _DOTS},
}


@pytest.fixture(scope="module", params=OVERRIDES)
def case(request, device):
    return Case.of(tiny_model(request.param, **OVERRIDES[request.param]).to(device))


test_cold_on_a_hit_and_in_a_second_turn = common.test_cold_on_a_hit_and_in_a_second_turn
test_chunked_and_then_from_disk = common.test_chunked_and_then_from_disk
test_from_the_host = common.test_from_the_host
test_preempted = common.test_preempted
test_with_drafts = common.test_with_drafts
