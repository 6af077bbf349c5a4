"""A prefiller and a decoder that divide the heads differently."""

import os

import pytest

from tests.disaggregation.support import model_of, new_decoder, new_prefiller, prefill, until_free
from tests.support import greedy, random_tokens
from tests.tiny import stock_greedy

CASES = [("gemma3_text", 2, 1), ("qwen3_next", 1, 2)]
if os.environ.get("KVGROVE_LONG_TESTS"):  # Each further rank is a process. There are 2 KV heads.
    CASES += [("llama", 4, 2), ("gemma3_text", 1, 4), ("qwen3_next", 2, 1), ("deepseek_v3", 2, 4)]


@pytest.mark.parametrize(("family", "prefill_ranks", "decode_ranks"), CASES)
@pytest.mark.slow
async def test_the_numbers_of_ranks_may_differ(family, prefill_ranks, decode_ranks):
    async with (
        new_prefiller(family, tensor_parallel_size=prefill_ranks) as prefiller,
        new_decoder(
            prefiller.connector.address, family, tensor_parallel_size=decode_ranks
        ) as decoder,
    ):
        for length, fetched in (70, 64), (150, 144):  # The second continues the first.
            prompt = random_tokens(150, 0)[:length]
            params = await prefill(prefiller, prompt)
            result = await decoder.generate(prompt, greedy(6), kv_transfer_params=params)
            assert (result.kv_transfer_error, result.cached_tokens) == (None, fetched)
            assert result.outputs[0].token_ids == stock_greedy(model_of(family), prompt, 6)
        await until_free(prefiller, decoder)
