"""A router that follows llm-d's or Dynamo's rules predicts the hit that a request then gets."""

import asyncio
import random
import tempfile
from contextlib import asynccontextmanager, closing

import openai
import pytest
import zmq
import zmq.asyncio

import kvgrove as kg
from tests.images.test_answers import new_engine
from tests.images.test_refusals import data_url
from tests.images.tiny import picture
from tests.serve.routers import Dynamo, LlmD, catch_up
from tests.serve.support import greedy, serving
from tests.support import random_tokens


@asynccontextmanager
async def followed(engine, clear_salts=True):
    """Give a client, and a function that returns both routers once they have all events."""
    routers = LlmD(16), Dynamo(16)
    options = {"topic": "kv@127.0.0.1:8000@tiny", "clear_salts": clear_salts}

    async def caught_up():
        await asyncio.sleep(0.01)
        for router in routers:
            await asyncio.wait_for(catch_up(dealer, router), 60)
        return routers

    with (
        tempfile.TemporaryDirectory() as folder,
        zmq.asyncio.Context() as context,
        context.socket(zmq.DEALER) as dealer,
    ):
        dealer.linger, replay = 0, f"ipc://{folder}/replay"
        async with (
            kg.publish_kv_events(engine, "inproc://events", replay_endpoint=replay, **options),
            serving(engine) as client,
        ):
            dealer.connect(replay)
            yield client.openai, caught_up


async def render(client, path, **body):
    return await client.post(f"{path}/render", body={"model": "tiny", **body}, cast_to=object)


@pytest.mark.parametrize("clear_salts", [True, False])
async def test_hits_are_predicted_through_tiers_adapters_and_salts(clear_salts, folder, adapted):
    cache = kg.CacheConfig(max_tokens=256, host_bytes="128KiB")
    engine, rng, hits = kg.Engine.from_pretrained(folder, cache=cache), random.Random(0), set()
    async with followed(engine, clear_salts) as (client, caught_up):
        await engine.load_adapter("pirate", folder / "pirate")
        for _ in range(60):
            prompt = random_tokens(32, rng.randrange(2)) + random_tokens(35, rng.randrange(3))
            adapter, salt = rng.choice([(None, None), ("pirate", None), (None, f"{Dynamo.SALT}a")])
            model, (llm_d, dynamo) = adapter or "tiny", await caught_up()
            [rendered] = await render(client, "/completions", prompt=prompt, stream=True)
            on_device = llm_d.lookup(rendered, model, salt, ["GPU"])
            predicted = llm_d.lookup(rendered, model, salt), dynamo.lookup(rendered, adapter, salt)
            answer = await client.completions.create(**greedy(prompt, 1, model, cache_salt=salt))
            hit = answer.usage.prompt_tokens_details.cached_tokens
            assert predicted == (hit if clear_salts or not salt else 0,) * 2
            hits.add((on_device, hit))
    assert hits >= {(0, 0), (32, 32), (64, 64), (0, 64)}


async def test_hits_are_predicted_for_pictures_that_span_steps():
    engine = new_engine("qwen3_vl", scheduler=kg.SchedulerConfig(max_step_tokens=50))
    async with followed(engine) as (client, caught_up):
        hits = []
        for seed in 1, 2, 1:
            image = {"type": "image_url", "image_url": {"url": data_url(picture(seed))}}
            text = {"type": "text", "text": "A text that is longer than a block."}
            chat = [{"role": "user", "content": [text, image, text]}]
            rendered = await render(client, "/chat/completions", messages=chat)
            llm_d, dynamo = await caught_up()
            answer = await client.chat.completions.create(model="tiny", messages=chat, max_tokens=1)
            hits.append(answer.usage.prompt_tokens_details.cached_tokens)
            assert llm_d.lookup(rendered, "tiny") == dynamo.lookup(rendered) == hits[-1]
    [place] = rendered["features"]["mm_placeholders"]["image"]
    assert hits[0] < hits[1] <= place["offset"] < 50 < place["offset"] + place["length"] < hits[2]


async def test_each_api_renders_the_tokens_that_it_would_run_on(server, tokenizer):
    chat = [{"role": "user", "content": "Hello"}]
    expected = {"token_ids": tokenizer.apply_chat_template(chat, return_dict=False)}
    async with server.client(openai.AsyncOpenAI) as client:
        assert await render(client, "/chat/completions", messages=chat) == expected
        assert await render(client, "/messages", messages=chat, max_tokens=1) == expected
        assert await render(client, "/responses", input="Hello") == expected
        assert await render(client, "/completions", prompt=["Hi", [3]]) == [
            {"token_ids": tokenizer.encode("Hi")},
            {"token_ids": [3]},
        ]
        with pytest.raises(openai.NotFoundError):
            await render(client, "/completions", prompt="Hi", model="other")
        with pytest.raises(openai.AuthenticationError):
            await render(client.with_options(api_key="wrong"), "/completions", prompt="Hi")


def test_llm_d_finds_each_metric_that_it_scores_by(server):
    """It reads one series of each, without a key, and parses these labels as integers."""

    def only(name):
        [sample] = [sample for sample in server.samples() if sample.name == f"vllm:{name}"]
        return sample

    server.wait_until_idle()
    assert server.ask("/metrics", headers={"Authorization": ""})[0] == 200
    body = {"model": "pirate", "prompt": random_tokens(160, 0), "max_tokens": 1800, "stream": True}
    with closing(server.begin("/v1/completions", body | {"ignore_eos": True})) as connection:
        connection.getresponse().readline()
        assert (only("num_requests_running").value, only("num_requests_waiting").value) == (1, 0)
        assert 160 / 32768 <= only("kv_cache_usage_perc").value <= 2000 / 32768
        lora = only("lora_requests_info").labels
    assert (lora["running_lora_adapters"], lora["waiting_lora_adapters"]) == ("pirate", "")
    shape = only("cache_config_info").labels
    assert (shape["block_size"], shape["num_gpu_blocks"], lora["max_lora"]) == ("16", "2048", "1")
