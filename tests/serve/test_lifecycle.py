"""Lost connections, a full queue, and the end of the process."""

import asyncio
import json
import threading
from contextlib import closing

import openai
import pytest
import torch

import kvgrove as kg
from tests.serve.support import Server, drop_a_third, eventually, greedy
from tests.support import random_tokens, until
from tests.tiny import stock_greedy

LONG = {"model": "tiny", "prompt": [1], "max_tokens": 2000, "n": 8}


def test_two_hundred_streams_of_which_a_third_are_dropped(server, stock):
    prompts = [random_tokens(20, seed % 7) + random_tokens(10, seed) for seed in range(200)]
    inputs = torch.tensor(prompts)
    expected = stock.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=12)
    before = server.metric("vllm:request_success_total", finished_reason="abort")
    asyncio.run(drop_a_third(server, prompts, expected[:, 30:].tolist(), 12))
    server.wait_until_idle()
    assert server.metric("vllm:request_success_total", finished_reason="abort") - before == 67


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_ends_its_request(server, stream):
    before = server.metric("vllm:generation_tokens_total")
    prompt_tokens = server.metric("vllm:prompt_tokens_total")
    with closing(server.begin("/v1/completions", LONG | {"stream": stream, "model": "pirate"})):
        eventually(lambda: server.metric("vllm:generation_tokens_total") > before)
        assert server.metric("vllm:lora_requests_info", running_lora_adapters="pirate")
        assert server.metric("vllm:kv_cache_usage_perc") > 0
        assert server.metric("vllm:prompt_tokens_total") == prompt_tokens + 1
    server.wait_until_idle()
    assert server.metric("vllm:generation_tokens_total") - before < 8 * 2000


async def test_tokenising_a_huge_prompt_holds_up_no_stream(stock, tokenizer):
    engine = kg.Engine.from_pretrained(
        stock, tokenizer=tokenizer, cache=kg.CacheConfig(max_tokens=64)
    )
    reached, opened, encode = threading.Event(), threading.Event(), engine.tokenizer.encode

    def held(text, *_):
        reached.set()
        assert opened.wait(60)
        return encode(text)

    engine.tokenizer.encode = held
    async with engine:
        huge = asyncio.create_task(engine.generate("a " * 100_000))
        await until(reached.is_set)
        await engine.generate([1], kg.Sampling(max_tokens=4))
        opened.set()
        with pytest.raises(kg.RequestTooLargeError):
            await huge


async def test_two_huge_prompts_are_tokenised_at_once_even_if_their_callers_leave(stock, tokenizer):
    engine = kg.Engine.from_pretrained(
        stock, tokenizer=tokenizer, cache=kg.CacheConfig(max_tokens=64)
    )
    begun, opened = [], threading.Event()

    def held(text, *_):
        begun.append(text[0])
        assert opened.wait(60)
        return [1]

    engine.tokenizer.encode = held
    decoding = kg.Sampling(max_tokens=1)
    async with engine:
        *left, last = (
            asyncio.create_task(engine.generate(letter * 10_000, decoding)) for letter in "abcd"
        )
        await until(lambda: len(begun) >= 2)
        for task in left:
            task.cancel()
        await asyncio.wait(left)
        await engine.generate([1], decoding)
        assert sorted(begun) == ["a", "b"]
        opened.set()
        await last
    assert begun[2:] == ["d"]


def test_a_full_queue_and_then_sigterm(folder, stock, tmp_path):
    flags = ["--cache-tokens", 32768, "--max-batch-size", 1, "--max-waiting", 1]
    flags += ["--store", tmp_path, "--drain-s", 600, "--share-cache", "--disable-log-stats"]
    prompt = random_tokens(100, 0)
    with Server(folder, *flags) as server, server.client() as client:
        assert len(client.completions.create(**greedy([[1]] * 5, 2)).choices) == 5
        running = server.begin("/v1/completions", LONG)
        eventually(lambda: server.metric("vllm:num_requests_running"))
        body = {"model": "tiny", "prompt": prompt, "temperature": 0, "return_token_ids": True}
        waiting = server.begin("/v1/completions", body)
        eventually(lambda: server.metric("vllm:num_requests_waiting"))
        with pytest.raises(openai.RateLimitError) as refusal:
            client.completions.create(**greedy([2], stream=True))
        assert refusal.value.response.headers["Retry-After"] == "1"

        server.process.terminate()
        with closing(running), closing(waiting):
            assert json.load(running.getresponse())["usage"]["completion_tokens"] == 8 * 2000
            (choice,) = json.load(waiting.getresponse())["choices"]
        assert choice["token_ids"] == stock_greedy(stock, prompt, 16)
        assert server.process.wait(60) == 0
        assert server.log.count("\n") == 3

    async def cached_tokens():
        options = {
            "cache": kg.CacheConfig(max_tokens=256),
            "stores": [kg.DiskStore(tmp_path, "8GiB")],
        }
        async with kg.Engine.from_pretrained(
            folder, device="cpu", dtype="float32", **options
        ) as engine:
            result = await engine.generate(prompt + choice["token_ids"], kg.Sampling(max_tokens=1))
            return result.cached_tokens

    assert asyncio.run(cached_tokens()) == 112


@pytest.mark.slow
def test_a_request_that_outlasts_the_drain_is_told_so(folder):
    flags = ["--cache-tokens", 32768, "--max-batch-size", 1, "--drain-s", 0, "--disable-log-stats"]
    with Server(folder, *flags) as server:
        body = LONG | {"prompt": [[1]] * 50}
        whole, stream = (
            server.begin("/v1/completions", body | {"stream": is_streamed})
            for is_streamed in (None, True)
        )
        eventually(lambda: server.metric("vllm:num_requests_waiting") > 90)
        server.process.terminate()
        with closing(whole), closing(stream):
            assert (response := whole.getresponse()).status == 503
            assert "closed" in json.load(response)["error"]["message"]
            *_, last, done = stream.getresponse().read().decode().strip().split("\n\n")
        assert "closed" in json.loads(last.removeprefix("data: "))["error"]["message"]
        assert done == "data: [DONE]"
        assert server.process.wait(60) == 0
        assert server.log.count("\n") == 3
