"""SmolVLM on its real weights, with the 17 tiles that its processor makes by default.

This takes minutes on a CPU, so pytest collects it only by name: run `make test-models`.
"""

import PIL.Image
import PIL.ImageDraw
import pytest
import torch
import transformers

import kvgrove as kg
from tests.images.tiny import stock_answers, user

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOKENS = 20


@pytest.mark.weights
async def test_smolvlm_gives_stocks_answers_and_hits_past_the_picture():
    circle = PIL.Image.new("RGB", (256, 256), "white")
    PIL.ImageDraw.Draw(circle).ellipse((48, 48, 208, 208), fill="red")
    chats = [[user(circle, text)] for text in ("Describe the picture.", "Which shape is it?")]
    cache, decoding = kg.CacheConfig(max_tokens=2048), kg.Sampling(max_tokens=TOKENS, temperature=0)
    async with kg.Engine.from_pretrained(NAME, dtype="float32", cache=cache) as engine:
        first, second = [await engine.generate(chat, decoding) for chat in chats]
        [span] = await engine.media(chats[0])
    assert "red" in first.outputs[0].text.lower()
    assert second.cached_tokens >= span.end > 1000

    model = transformers.AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(NAME)
    for chat, result in zip(chats, (first, second), strict=True):
        assert [result.outputs[0].token_ids] == stock_answers(model, processor, chat, TOKENS)
