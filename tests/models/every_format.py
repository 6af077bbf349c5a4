"""Every quantized format on every kind of layer. `make test-models` runs this, and CI does not."""

import pytest

from tests.models import quantized, test_quantized
from tests.models.test_architectures import (  # noqa: F401
    Case,
    test_chunked_and_then_from_disk,
    test_from_the_host,
    test_preempted,
)
from tests.models.test_quantized import assert_equals_stock

# Its groups of 128 must divide each layer's inputs.
WIDE = {"moe_intermediate_size": 128}
FAMILIES = {
    "qwen3_moe": WIDE | {"num_experts": 4, "num_experts_per_tok": 2},
    "gemma3_text": {"head_dim": 32, "sliding_window": 4, "tie_word_embeddings": True},
    "deepseek_v3": WIDE
    | {"kv_lora_rank": 128, "q_lora_rank": 128, "qk_rope_head_dim": 32, "num_key_value_heads": 4},
    "lfm2": {"block_auto_adjust_ff_dim": False},
}
FAMILIES["deepseek_v32"] = FAMILIES["deepseek_v3"] | {"index_topk": 4, "index_head_dim": 64}
FORMATS = ["ct-w4a16", "ct-fp8-dynamic", "ct-fp8-kv", "ao-int8", "bnb-nf4", "bnb-int8-outliers"]


@pytest.mark.parametrize(
    ("name", "family"),
    [
        *((name, "llama") for name in quantized.FORMATS),
        *((name, family) for family in FAMILIES for name in FORMATS),
    ],
)
async def test_a_format_equals_stock(name, family, tmp_path):
    if name == "bnb-int8-outliers" and family.startswith("deepseek"):
        pytest.skip("transformers cannot run it: LLM.int8 takes no input of four dimensions")
    if (name, family) == ("ct-fp8-kv", "deepseek_v32"):
        pytest.skip("transformers cannot run it: the format's hook takes the indexer's cache away")
    (folder := tmp_path / name).mkdir()
    quantized.save(name, folder, family, **FAMILIES.get(family, {}))
    reference = quantized.stock(folder)
    if name in ("ct-nvfp4", "ct-mxfp4"):  # They decompress to bfloat16, whatever the model's dtype.
        reference.hf_quantizer.compressor.decompress_model(reference)
        for path, weight in reference.named_parameters():
            weight.data = weight.data.float() if path.endswith(".weight") else weight.data
    # This one scales each token's largest value to 127.5, where every last bit tips it.
    exact = 1 if name == "ao-int8-dynamic" else 3
    await assert_equals_stock(folder, reference, tmp_path / "store", exact)


@pytest.fixture(scope="module", params=["ct-w4a16", "ao-int8", "ao-fp8"])
def case(request, tmp_path_factory):
    """These round no activations, so even long beam searches equal stock token for token."""
    folder = quantized.save(request.param, tmp_path_factory.mktemp("model"))
    return Case.of(quantized.stock(folder))._replace(folder=folder)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl"])
@pytest.mark.parametrize("name", ["ao-fp8", "ct-w8a16", "bnb-int8"])
async def test_a_quantized_tower(family, name, tmp_path):
    await test_quantized.test_a_quantized_tower_sees_what_stock_sees(family, name, tmp_path)
