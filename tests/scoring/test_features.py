"""Scores equal stock transformers' with each kind of layer, and with adapters, tiers and images."""

import asyncio
import copy
from functools import cache

import pytest
import torch

import kvgrove as kg
from tests.images.tiny import picture, tiny_image_model, tiny_processor, user
from tests.matrix.connector import DictConnector
from tests.matrix.models import VOCAB_SIZE, Family
from tests.matrix.trial import Watcher
from tests.scoring.support import (
    assert_follows,
    assert_holds_nothing,
    assert_scores,
    choices,
    least_tokens,
)
from tests.support import greedy, random_tokens

CONTEXT = random_tokens(75, 0, VOCAB_SIZE)
GIVEN = choices([2, 45, 1, 30], vocab_size=VOCAB_SIZE)

each_kind = pytest.mark.parametrize(
    "kinds", [(), ("windows", "recurrent"), ("windows", "latent")], ids="+".join
)


@pytest.fixture(scope="module")
def family_of(device, tmp_path_factory):
    return cache(lambda kinds: Family(kinds, device, tmp_path_factory.mktemp("adapter")))


def new_engine(family, host_bytes=0, state_slots=32, **options):
    config = kg.CacheConfig(max_tokens=512, state_slots=state_slots, host_bytes=host_bytes)
    return kg.Engine(family.served, cache=config, **options)


@each_kind
@pytest.mark.parametrize("feature", ["overlap", "drafts"])
async def test_in_chunks_with_adapters_and_beside_other_requests(kinds, feature, family_of):
    family, short = family_of(kinds), CONTEXT[-3:]
    scheduler = kg.SchedulerConfig(max_step_tokens=27, overlap=feature == "overlap")
    draft = kg.ModelDraft(family.served) if feature == "drafts" else None
    async with new_engine(family, scheduler=scheduler, speculative=draft) as engine:
        await engine.load_adapter("lora", family.adapter_folder)
        asks = [(CONTEXT, None), (CONTEXT, "lora"), (short, None)]
        found = await asyncio.gather(*(engine.score(own, GIVEN, adapter=by) for own, by in asks))
        for scores, (context, name) in zip(found, asks, strict=True):
            assert_scores(scores, family.oracles[name], context, GIVEN)
        assert abs(found[0][1].total - found[1][1].total) > 0.1
        assert engine.stats().computed_tokens == sum(least_tokens(own, GIVEN) for own, _ in asks)

        scores, result = await asyncio.gather(
            engine.score(CONTEXT, GIVEN), engine.generate(short, greedy(12))
        )
        assert_scores(scores, family.oracles[None], CONTEXT, GIVEN)
        assert scores[0].cached_tokens >= 64
        assert (await engine.score(short, [result.outputs[0].token_ids]))[0].is_greedy
        assert bool(engine.stats().draft_tokens) == (feature == "drafts")
        assert_holds_nothing(engine)


@each_kind
@pytest.mark.parametrize("host_bytes", [0, "2MiB"])
async def test_preempted_among_its_continuations(kinds, host_bytes, family_of):
    family, watcher, intruders = family_of(kinds), Watcher(), []
    scheduler = kg.SchedulerConfig(max_scored_tokens=8, max_batch_size=1)

    def intrude():
        if engine.stats().computed_tokens > len(CONTEXT) + 20 and not intruders:
            intruders.append(asyncio.create_task(engine.generate([1], greedy(1), urgency=1)))

    watcher.on_step = intrude
    async with new_engine(family, host_bytes, scheduler=scheduler, resources=[watcher]) as engine:
        assert_scores(await engine.score(CONTEXT, GIVEN), family.oracles[None], CONTEXT, GIVEN)
        await asyncio.gather(*intruders)
        assert (engine.stats().preemptions, engine.stats().suspensions) == (1, bool(host_bytes))
        assert_holds_nothing(engine)


async def test_continuations_take_turns_at_the_state_slots(family_of):
    family, given = family_of(("windows", "recurrent")), choices([6] * 8, vocab_size=VOCAB_SIZE)
    async with new_engine(family, state_slots=5) as engine:
        assert_scores(await engine.score(CONTEXT, given), family.oracles[None], CONTEXT, given)
        assert least_tokens(CONTEXT, given) < engine.stats().computed_tokens
        assert_holds_nothing(engine)


@each_kind
@pytest.mark.parametrize("tier", ["store", "connector"])
async def test_the_context_comes_from_a_tier(kinds, tier, family_of, tmp_path):
    family, outside = family_of(kinds), {}
    for least_hit in 0, 64:
        options = {"connector": DictConnector(outside)}
        if tier == "store":
            options = {"stores": [kg.DiskStore(tmp_path, "16MiB", timeout_s=60)]}
        async with new_engine(family, **options) as engine:
            scores = await engine.score(CONTEXT, GIVEN)
            assert_scores(scores, family.oracles[None], CONTEXT, GIVEN)
            assert least_hit <= scores[0].cached_tokens < least_hit + 16


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
async def test_a_chat_with_an_image_as_the_context(family):
    model, processor = tiny_image_model(family), tiny_processor(family)
    chat, texts = [user("Look.", picture(1), "What is it?")], ["A cat", "A large dog"]
    inputs = processor.apply_chat_template(
        copy.deepcopy(chat),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    options = {
        "cache": kg.CacheConfig(max_tokens=1024),
        "scheduler": kg.SchedulerConfig(max_step_tokens=9),
    }
    async with kg.Engine.from_pretrained(model, processor=processor, **options) as engine:
        scores = await engine.score(chat, texts)
    for score, text in zip(scores, texts, strict=True):
        assert score.token_ids == processor.tokenizer.encode(text, add_special_tokens=False)
        more = torch.tensor([score.token_ids[:-1]])
        longer = dict(inputs)
        for name, value in inputs.items():
            if value.shape == inputs["input_ids"].shape:
                fill = torch.full_like(more, name == "attention_mask")
                longer[name] = torch.cat([value, more if name == "input_ids" else fill], dim=1)
        with torch.no_grad():
            assert_follows(score, model(**longer).logits[0, score.context_tokens - 1 :])
