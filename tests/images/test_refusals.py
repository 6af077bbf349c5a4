"""Bad images, and models whose images would not get stock's answers."""

import asyncio
import base64
import io
import struct
import zlib

import numpy as np
import PIL.Image
import pytest
import torch

import kvgrove as kg
from tests.images.test_answers import GREEDY, new_engine, stock
from tests.images.tiny import picture, stock_answers, tiny_image_model, user
from tests.tiny import stock_greedy, tiny_model

CACHE = kg.CacheConfig(max_tokens=1024)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(saved(image)).decode()


def claiming(width, height):
    """Return a PNG whose header has this size, and whose pixels could never be decoded."""
    data = saved(picture(0))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([claiming(8193, 8192)], "8193 x 8192 pixels, but the limit"),
        ([claiming(10_000, 10_000)], "the limit"),
        ([claiming(60_000, 60_000)], "the limit"),
        ([claiming(8192, 8192)] * 5, "above the limit of 268,435,456"),
        ([claiming(201, 1)], "at most 200 times"),
        ([picture(0)] * 101, "100 images, not 101"),
        ([PIL.Image.new("RGB", (0, 5))], "0 x 5"),
        ([picture(0), b"text"], "image 1: it is none of PNG"),
        ([saved(picture(0), "TIFF")], "none of PNG"),
        (["data:image/png;base64,@@"], "not valid base64"),
        ([{"url": data_url(picture(0)), "detail": "low"}], "detail of image 0"),
        (["picture.png"], "no path is read and no URL is fetched"),
        (["https://example.invalid/picture.png"], "no path is read and no URL is fetched"),
        ([np.zeros((4, 4, 3))], "not ndarray"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_before_it_is_decoded(images, message):
    with pytest.raises((kg.InvalidArgumentError, kg.ArgumentTypeError), match=message):
        kg.Chat([{"role": "user", "content": [{"type": "image", "image": x} for x in images]}])


async def test_every_form_of_a_picture_is_the_same_image():
    upright, exif = picture(1), PIL.Image.Exif()
    exif[0x0112] = 6  # A camera that was held on its side.
    grey = upright.convert("L")
    wrapped = base64.encodebytes(saved(upright)).decode().rstrip("=\n")
    forms = [
        {"type": "image", "image": saved(upright, "BMP")},
        {"type": "image", "image": saved(upright.rotate(90, expand=True), exif=exif)},
        {"type": "image", "url": data_url(upright)},
        {"type": "image", "base64": wrapped},
        {"type": "image_url", "image_url": {"url": data_url(upright)}},
        {"type": "image_url", "image_url": {"url": data_url(upright), "detail": "auto"}},
        {"type": "image", "image": upright, "text": None},
    ]
    async with new_engine("qwen3_vl") as engine:
        expected = await engine.media([user(upright)])
        for part in forms:
            assert await engine.media([{"role": "user", "content": [part]}]) == expected
        deep = PIL.Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
        assert await engine.media([user(saved(deep))]) == await engine.media([user(grey)])


async def test_a_bad_request_fails_alone():
    chat = [user(picture(1), "What?")]
    async with new_engine("qwen3_vl", scheduler=kg.SchedulerConfig(max_model_len=100)) as engine:
        for bad, message in [
            ([user(saved(picture(1))[:200])], "cannot read an image"),
            (kg.Chat(chat, processor_kwargs={"truncation": True}), "cannot set 'truncation'"),
            (kg.Chat(chat, processor_kwargs={"size": "large"}), "processor rejects"),
            ([user(*map(picture, range(9)))], "images take 120 tokens"),
        ]:
            with pytest.raises((kg.InvalidArgumentError, kg.RequestTooLargeError), match=message):
                await engine.generate(bad, GREEDY)
        # The name of the image token stays text in a message.
        assert len(await engine.media([user("<image>", picture(1), "<ima", "ge>")])) == 1
        with pytest.raises(kg.InvalidArgumentError, match=r"use engine\.tokenize"):
            engine.tokenizer.encode_chat(chat)


@pytest.mark.parametrize("options", [{"patch_size": 8}, {"merge_size": 1}])
async def test_an_image_that_the_models_own_code_rejects_is_the_callers_error(options):
    chat = [user(picture(1, 90, 70), "What?")]
    async with new_engine("qwen3_vl") as engine:
        bad, good = await asyncio.gather(
            engine.generate(kg.Chat(chat, processor_kwargs=options), GREEDY),
            engine.generate(chat, GREEDY),
            return_exceptions=True,
        )
    assert isinstance(bad, kg.InvalidArgumentError)
    assert "rejects an image of 90 x 70 pixels" in str(bad)
    assert [good.outputs[0].token_ids] == stock_answers(*stock("qwen3_vl"), chat, GREEDY.max_tokens)


async def test_a_tower_that_lacks_memory_is_no_fault_of_the_image(monkeypatch):
    tower = type(stock("qwen3_vl")[0].get_encoder("image"))
    async with new_engine("qwen3_vl") as engine:
        await engine.media(chat := [user(picture(1))])
        monkeypatch.setattr(tower, "forward", lambda *_, **__: torch.empty(1 << 60))
        with pytest.raises(kg.ModelError, match="memory"):
            await engine.generate(chat, GREEDY)


def decoder_takes_more(model):
    def add(module, args, kwargs):
        pixels = kwargs.get("pixel_values")
        return None if pixels is None else (args, kwargs | {"image_mean": pixels.mean()})

    model.register_forward_pre_hook(add, with_kwargs=True)


def images_see_each_other(model):
    model.model.multi_modal_projector.register_forward_hook(lambda *call: call[2] + call[2].mean(0))


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (decoder_takes_more, {}, "decoder also takes image_mean"),
        (images_see_each_other, {}, "logits after an image differ"),
        (None, {"language_model_only": True}, "language_model_only"),
        (None, {"processor": None}, "processor="),
        (None, {"chat_template": "{{ messages[0].content[-1].text }}"}, "trial pass"),
    ],
)
async def test_a_model_that_refuses_images_says_why_and_serves_text(change, options, reason):
    model = tiny_image_model("llava")
    if change:
        change(model)
    options = {"processor": stock("llava")[1], "cache": CACHE} | options
    async with kg.Engine.from_pretrained(model, **options) as engine:
        for _ in range(2):
            with pytest.raises(kg.InvalidArgumentError, match=f"takes no images: .*{reason}"):
                await engine.generate([user(picture(1), "What?")], GREEDY)
        result = await engine.generate([5, 6, 7], GREEDY)
    assert result.outputs[0].token_ids == stock_greedy(model, [5, 6, 7], GREEDY.max_tokens)


async def test_a_text_model_refuses_images():
    async with kg.Engine.from_pretrained(tiny_model("llama"), cache=CACHE) as engine:
        with pytest.raises(kg.InvalidArgumentError, match="a model of text alone"):
            await engine.generate([user(picture(1))])


async def test_a_chats_token_ids_do_not_run_without_its_image():
    async with new_engine("qwen3_vl") as engine:
        token_ids = await engine.tokenize([user(picture(1), "What is this?")])
        with pytest.raises(kg.InvalidArgumentError, match="placeholders of an image"):
            await engine.generate(token_ids, GREEDY)


def test_options_for_images_are_not_ignored_where_there_are_none():
    for model, options in (
        (tiny_model("llama"), {}),
        (tiny_image_model("qwen3_vl"), {"language_model_only": True}),
    ):
        with pytest.raises(kg.InvalidArgumentError, match="processor_kwargs are for images"):
            kg.Engine.from_pretrained(model, processor_kwargs={"size": 1}, **options)
