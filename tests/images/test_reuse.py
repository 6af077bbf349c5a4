"""What a hit on an image spares, and what must never hit."""

import asyncio

import pytest

import kvgrove as kg
from tests.images.test_answers import GREEDY, KINDS, TOKENS, new_engine, stock
from tests.images.tiny import picture, stock_answers, tiny_image_model, tiny_processor, user

QUESTION = "What is on it? Answer in a sentence that is longer than a block."


@pytest.fixture
def runs(monkeypatch):
    """Counts the images that any tower or processor of the tiny families has been given."""
    counts = {"tower": 0, "processor": 0}

    def count(kind, name, what):
        def counted(*arguments, **options):
            counts[what] += 1
            return original(*arguments, **options)

        original = getattr(kind, name)
        monkeypatch.setattr(kind, name, counted)

    for model, _ in map(stock, KINDS):
        count(type(model.get_encoder("image")), "forward", "tower")
    for kind in {type(stock(family)[1].image_processor) for family in KINDS}:
        count(kind, "preprocess", "processor")
    return counts


@pytest.mark.parametrize("family", KINDS)
async def test_only_a_new_picture_runs_the_tower_and_the_processor(family, runs):
    async with new_engine(family) as engine:
        await engine.generate([user("Text alone.")], GREEDY)
        assert runs == {"tower": 0, "processor": 0}
        first = [user(picture(1), QUESTION)]
        answer = await engine.generate(first, GREEDY)
        [span], before = await engine.media(first), dict(runs)

        turn = [*first, {"role": "assistant", "content": "A cat."}, user("Why?")]
        assert (await engine.generate(turn, GREEDY)).cached_tokens > span.end
        other_question = await engine.generate([user(picture(1), "Is it red?")], GREEDY)
        assert other_question.cached_tokens > span.end - 16
        assert runs == before

        other = await engine.generate([user(picture(2), QUESTION)], GREEDY)
        assert other.cached_tokens <= span.start
        assert other.outputs[0].token_ids != answer.outputs[0].token_ids
        assert (await engine.generate(first, GREEDY, salt="another")).cached_tokens == 0
        assert runs == {name: count + 2 for name, count in before.items()}


async def test_a_chat_keeps_its_own_pixels():
    pixels = picture(1)
    chat = kg.Chat([user(pixels, QUESTION)])
    pixels.paste(picture(2))
    async with new_engine("qwen3_vl") as engine:
        results = [await engine.generate(each, GREEDY) for each in (chat, [user(pixels, QUESTION)])]
        again = await engine.generate(kg.Chat(chat.messages), GREEDY)
    for seed, result in zip((1, 2, 1), (*results, again), strict=True):
        [expected] = stock_answers(*stock("qwen3_vl"), [user(picture(seed), QUESTION)], TOKENS)
        assert result.outputs[0].token_ids == expected


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_vl", {"do_normalize": False}),
        ("qwen3_vl", {"size": {"shortest_edge": 64, "longest_edge": 512}}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}),
    ],
)
async def test_the_processors_arguments_decide_the_answer_and_the_hit(family, options):
    messages = [user(picture(1, 80, 40), QUESTION)]
    async with new_engine(family) as engine:
        await engine.generate(messages, GREEDY)
        [span] = await engine.media(messages)
        result = await engine.generate(kg.Chat(messages, processor_kwargs=options), GREEDY)
    assert result.cached_tokens <= span.start
    assert [result.outputs[0].token_ids] == stock_answers(*stock(family), messages, TOKENS, options)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
async def test_another_tower_never_hits(family, tmp_path):
    """Qwen3.5's id is that of its language model, so there the image's digest covers the tower."""
    chat, processor = [user(picture(1), QUESTION)], tiny_processor(family)
    old, new = tiny_image_model(family), tiny_image_model(family)
    new.model.visual.load_state_dict(tiny_image_model(family, seed=1).model.visual.state_dict())
    for name, model in ("old", old), ("new", new):
        model.save_pretrained(tmp_path / name)
        processor.save_pretrained(tmp_path / name)

    async def check(name, model, update=None):
        options = {"stores": [kg.DiskStore(tmp_path / "store")], "dtype": "float32"}
        cache = kg.CacheConfig(max_tokens=1024)
        async with kg.Engine.from_pretrained(tmp_path / name, cache=cache, **options) as engine:
            if update:
                await engine.generate(chat, GREEDY)
                await engine.update_weights(model.state_dict())
            result = await engine.generate(chat, GREEDY)
        assert [result.outputs[0].token_ids] == stock_answers(model, processor, chat, TOKENS)
        return result.cached_tokens

    await check("old", new, update=True)
    await check("new", new)
    assert await check("old", old) > 64


async def test_the_language_model_alone_shares_its_stored_text(tmp_path):
    for part in stock("qwen3_5"):
        part.save_pretrained(tmp_path / "model")
    hits = []
    for is_alone in True, False:
        options = {"stores": [kg.DiskStore(tmp_path / "store")], "language_model_only": is_alone}
        cache = kg.CacheConfig(max_tokens=1024)
        async with kg.Engine.from_pretrained(tmp_path / "model", cache=cache, **options) as engine:
            hits.append((await engine.generate(list(range(70)), GREEDY)).cached_tokens)
    assert hits == [0, 64]


@pytest.mark.parametrize("supports_media", [False, True])
async def test_a_connector_hears_of_images_only_if_it_tells_them_apart(supports_media):
    asked, told = [], []

    class Connector(kg.KVConnector):
        def get_num_new_matched_tokens(self, request, num_computed):
            asked.append(request.media)
            return 0, False

        def build_connector_meta(self, output):
            told.extend(data.media for data in output.new_requests)

    Connector.supports_media = supports_media
    chat = [user(picture(1), QUESTION)]
    async with new_engine("qwen3_vl", connector=Connector()) as engine:
        await asyncio.gather(*(engine.generate(each, GREEDY) for each in (chat, [1, 2, 3])))
        media = tuple(await engine.media(chat))
    assert set(asked) == set(told) == {(), media if supports_media else ()}
