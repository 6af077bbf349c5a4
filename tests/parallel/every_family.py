"""Each tiny family on torchrun's ranks: it equals stock and shares a store, or it is refused."""

import pytest

import kvgrove as kg
from tests.parallel.on_ranks import PROMPTS, assert_stock_logprobs, with_biases
from tests.parallel.support import SIZE, new_llm, tokens_of
from tests.support import greedy
from tests.tiny import FAMILIES, tiny_model

REFUSED = {"gpt2", "llama4_text"}


@pytest.mark.parametrize("family", [*FAMILIES, "phi3", "olmo2", "qwen3_moe", "glm4_moe", "cohere"])
def test_family(family, tmp_path):
    model, folder = with_biases(tiny_model(family)), tmp_path / "model"
    model.save_pretrained(folder, max_shard_size="200KB")

    def stored(size):
        return new_llm(folder, size, stores=[kg.DiskStore(tmp_path / "store")])

    if family in REFUSED:
        with pytest.raises(kg.UnsupportedModelError, match="plan"):
            stored(SIZE)
        return
    with stored(SIZE) as llm:
        answers = tokens_of(llm, PROMPTS[:1], greedy(6))
        assert_stock_logprobs(llm, model, PROMPTS[2])
    with stored(1) as llm:
        assert tokens_of(llm, PROMPTS[:1], greedy(6)) == answers
        assert llm.cache.stats().tiers["disk"].hit_tokens == 64
