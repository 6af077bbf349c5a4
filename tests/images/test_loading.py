"""Image-text checkpoints load, and serve text without their towers."""

import pytest

import kvgrove as kg
from kvgrove.models.loader import load
from tests.images.tiny import tiny_image_model, tiny_processor
from tests.tiny import stock_greedy

PROMPT = list(range(3, 60))
GREEDY = kg.Sampling(max_tokens=6, temperature=0)


@pytest.mark.parametrize("language_model_only", [False, True])
@pytest.mark.parametrize("family", ["qwen3_vl", "mistral3", "gemma3", "qwen3_5"])
async def test_a_folder_serves_text_as_stock_does(family, language_model_only, tmp_path):
    stock = tiny_image_model(family)
    stock.save_pretrained(tmp_path)
    options = {"dtype": "float32", "language_model_only": language_model_only}
    async with kg.Engine.from_pretrained(tmp_path, **options) as engine:
        result = await engine.generate(PROMPT, GREEDY)
        assert result.outputs[0].token_ids == stock_greedy(stock, PROMPT, 6)

        trained = tiny_image_model(family, seed=1)
        await engine.update_weights(trained.state_dict())
        result = await engine.generate(PROMPT, GREEDY)
        assert result.outputs[0].token_ids == stock_greedy(trained, PROMPT, 6)


def test_the_option_leaves_the_tower_out_and_the_users_model_whole(tmp_path):
    stock = tiny_image_model("qwen3_vl")
    stock.save_pretrained(tmp_path)
    expected = stock.num_parameters() - stock.model.visual.num_parameters()
    for source in tmp_path, stock:
        model, _ = load(source, language_model_only=True)
        assert model.module.num_parameters() == expected < stock.num_parameters()


async def test_text_gets_the_same_tokens_with_and_without_the_tower(tmp_path):
    """LLaVA's template leaves out the BOS token, which its processor adds."""
    stock = tiny_image_model("llava")
    stock.save_pretrained(tmp_path)
    (processor := tiny_processor("llava")).save_pretrained(tmp_path)
    chat = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    [expected] = processor.apply_chat_template([chat], add_generation_prompt=True, tokenize=True)
    for only in False, True:
        engine = kg.Engine.from_pretrained(tmp_path, language_model_only=only)
        assert await engine.tokenize(chat) == expected
