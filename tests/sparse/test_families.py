"""Through an engine, models with indexers equal stock on prompts of several times their top-k."""

import copy

import pytest
import torch
import transformers

import kvgrove as kg
from tests.models import test_architectures as common
from tests.models.families import tiny_family
from tests.models.test_architectures import NEW_TOKENS, PROMPTS, Case
from tests.support import greedy

pytestmark = pytest.mark.skipif(
    not hasattr(transformers.cache_utils, "DynamicCompressedLayer"),
    reason="the indexers of this transformers keep their keys in another way",
)

FAMILIES = ["Mistral Large 4", "DeepSeek V4"]
"""Between them, these have every feature. tests/models/every_indexer.py has the others."""


@pytest.fixture(scope="module", params=FAMILIES)
def case(request, device):
    return Case.of(tiny_family(request.param).to(device))


test_cold_on_a_hit_and_in_a_second_turn = common.test_cold_on_a_hit_and_in_a_second_turn
test_chunked_and_then_from_disk = common.test_chunked_and_then_from_disk
test_from_the_host = common.test_from_the_host
test_preempted = common.test_preempted


async def test_with_drafts(case):
    near = copy.deepcopy(case.model)
    head = near.get_output_embeddings().weight.data
    head += 0.03 * torch.randn(head.shape, generator=torch.Generator().manual_seed(0)).to(head)
    cache = kg.CacheConfig(max_tokens=1024, state_slots=32)
    async with kg.Engine.from_pretrained(
        case.model, cache=cache, speculative=kg.ModelDraft(near, 5)
    ) as engine:
        result = await engine.generate(PROMPTS[0], greedy(NEW_TOKENS))
    assert result.outputs[0].token_ids == case.tokens
    assert 5 < engine.stats().accepted_tokens < engine.stats().draft_tokens
