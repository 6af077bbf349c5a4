"""Data URLs in the three chat protocols, through their real clients."""

import json

import anthropic
import openai
import pytest

import kvgrove as kg
from kvgrove.serve.kv_events import EventTranslator
from kvgrove.serve.prefix_index import prefix_keys
from tests.images.test_answers import TOKENS, new_engine, stock
from tests.images.test_refusals import data_url
from tests.images.tiny import picture, stock_answers, user
from tests.serve.support import serving

QUESTION = "What is on this picture?"


def chat_messages(url):
    image = {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}
    return [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]


async def by_chat(client, url):
    answer = await client.openai.chat.completions.create(
        model="tiny", messages=chat_messages(url), max_tokens=TOKENS, temperature=0
    )
    return answer.choices[0].message.content, answer.usage.prompt_tokens_details.cached_tokens


async def respond(client, url, **options):
    image = {"type": "input_image", "image_url": url, "detail": "auto"}
    messages = [{"role": "user", "content": [image, {"type": "input_text", "text": QUESTION}]}]
    return await client.openai.responses.create(
        model="tiny", input=messages, max_output_tokens=TOKENS, temperature=0, **options
    )


async def by_responses(client, url):
    answer = await respond(client, url)
    return answer.output_text, answer.usage.input_tokens_details.cached_tokens


async def by_messages(client, url):
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    image = {"type": "image", "source": source if source["data"] else {"type": "url", "url": url}}
    text = {"type": "text", "text": QUESTION, "cache_control": {"type": "ephemeral"}}
    answer = await client.anthropic.messages.create(
        model="tiny",
        messages=[{"role": "user", "content": [image, text]}],
        max_tokens=TOKENS,
        extra_body={"temperature": 0},
    )
    return answer.content[0].text, answer.usage.cache_read_input_tokens


async def test_each_protocol_answers_as_stock_and_reads_no_path(tmp_path):
    model, processor = stock("qwen3_vl")
    picture(0).save(path := tmp_path / "picture.png")
    async with serving(new_engine("qwen3_vl")) as client:
        for seed, ask in enumerate([by_chat, by_responses, by_messages]):
            [tokens] = stock_answers(model, processor, [user(picture(seed), QUESTION)], TOKENS)
            expected = processor.decode(tokens, skip_special_tokens=True)
            assert await ask(client, data_url(picture(seed))) == (expected, 0)
            assert await ask(client, data_url(picture(seed))) == (expected, 64)
            for url in str(path), path.as_uri():
                errors = openai.BadRequestError, anthropic.BadRequestError
                with pytest.raises(errors, match="no path is read"):
                    await ask(client, url)


async def test_a_miss_on_another_picture_is_put_down_to_the_input():
    async with serving(new_engine("qwen3_vl")) as client:
        first = await respond(client, data_url(picture(1)))
        extra = {"prompt_cache_options": {"comparison_response_id": first.id}}
        second = await respond(client, data_url(picture(2)), extra_body=extra)
    assert second.model_dump()["prompt_cache_diagnostics"]["reason"] == "input_changed"


def test_replicas_route_by_the_picture():
    def keys(seed):
        body = {"model": "tiny", "messages": chat_messages(data_url(picture(seed)))}
        return prefix_keys(json.dumps(body).encode(), None).chunks

    assert keys(1) == keys(1) != []
    assert not set(keys(1)) & set(keys(2))


async def test_events_name_the_picture_in_each_block_that_it_overlaps(tmp_path):
    chat = [user("A text that is longer than a block.", picture(1), QUESTION)]
    async with new_engine("qwen3_vl", stores=[kg.DiskStore(tmp_path)]) as engine:
        translator, keys = EventTranslator(engine, clear_salts=True), {}
        [span] = await engine.media(chat)
        with engine.cache.events() as events:
            await engine.generate(chat, kg.Sampling(max_tokens=1))
            await engine.cache.flush()
            for event in events.drain():
                for wire in translator.translate(event):
                    own = wire.get("extra_keys", [None] * len(wire["block_hashes"]))
                    keys.setdefault(wire["medium"], []).extend(own)
    expected = [
        [[span.digest.hex(), span.start - start]] if span.start - 16 < start < span.end else None
        for start in range(0, span.start // 16 * 16 + 64, 16)
    ]
    assert list(keys.values()) == [expected] * 2
