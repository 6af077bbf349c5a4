"""Two `kvgrove serve` processes behind a proxy, and each of them killed while blocks travel."""

import asyncio
import json
import re
import signal
import socket
from contextlib import ExitStack

import pytest

import kvgrove as kg
from kvgrove.cli.main import main
from tests.disaggregation.support import (
    Relay,
    new_decoder,
    new_prefiller,
    prefill,
    until_free,
    whole_blocks,
)
from tests.serve.conftest import folder, stock, tokenizer  # noqa: F401
from tests.serve.support import KEY, OTHER_KEY, Server, serving
from tests.support import random_tokens
from tests.tiny import stock_greedy

PREFILL_PARAMS = {"do_remote_decode": True, "do_remote_prefill": False} | dict.fromkeys(
    ["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"]
)
"""As vLLM's proxy and llm-d's sidecar send them."""


@pytest.fixture(scope="module")
def relay_socket():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture(scope="module")
def servers(folder, relay_socket):  # noqa: F811
    flags = "--cache-tokens", 1024, "--kv-timeout-s", 120, "--kv-role"
    with ExitStack() as stack:
        prefiller = stack.enter_context(Server(folder, *flags, "prefill", "--kv-port", 0))
        address = re.search(r"fetch its blocks from (\S+)", prefiller.log)[1]
        peers = address, f"127.0.0.1:{relay_socket.getsockname()[1]}"
        decoder = stack.enter_context(Server(folder, *flags, "decode", "--kv-peers", *peers))
        yield prefiller, decoder
        assert "Traceback" not in prefiller.log + decoder.log


def post(server, path, body, **options):
    status, answer = server.ask(path, {"model": "tiny", "temperature": 0} | body, **options)
    assert status == 200, answer
    if body.get("stream"):
        return [json.loads(line[6:]) for line in answer.splitlines() if line.startswith(b"data: {")]
    return json.loads(answer)


def prefill_over_http(server, path, body, limit="max_tokens"):
    first = {name: value for name, value in body.items() if name != "stream_options"}
    first |= {"kv_transfer_params": PREFILL_PARAMS, "stream": False, limit: 1}
    return post(server, path, first)["kv_transfer_params"]


def completion(prompt, params=None):
    body = {"prompt": prompt, "max_tokens": 6, "return_token_ids": True}
    return body | {"kv_transfer_params": params}


def cached_tokens(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.slow
def test_a_proxy_gets_one_engines_answers(servers, stock):  # noqa: F811
    prefiller, decoder = servers
    for prompt in random_tokens(150, 0), random_tokens(3, 1):
        params = prefill_over_http(prefiller, "/v1/completions", completion(prompt))
        answer = post(decoder, "/v1/completions", completion(prompt, params))
        assert answer["choices"][0]["token_ids"] == stock_greedy(stock, prompt, 6)
        assert cached_tokens(answer) == whole_blocks(prompt)
    assert decoder.metric("vllm:external_prefix_cache_hits_total") == 144

    path = "/v1/chat/completions"
    chat = {"messages": [{"role": "user", "content": "Why is the sky blue? " * 5}], "max_tokens": 6}
    body = chat | {"stream": True, "stream_options": {"include_usage": True}}
    params = prefill_over_http(prefiller, path, body)
    *chunks, last = post(decoder, path, body | {"kv_transfer_params": params})
    text = "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)
    assert text == post(prefiller, path, chat)["choices"][0]["message"]["content"]
    assert last["usage"]["prompt_tokens"] - cached_tokens(last) <= 16

    body = {"input": "How do bees make honey? " * 5, "max_output_tokens": 6}
    params = prefill_over_http(prefiller, "/v1/responses", body, "max_output_tokens")
    usage = post(decoder, "/v1/responses", body | {"kv_transfer_params": params})["usage"]
    assert usage["input_tokens"] - usage["input_tokens_details"]["cached_tokens"] <= 16
    prefiller.wait_until_idle()
    decoder.wait_until_idle()


@pytest.mark.slow
def test_a_tenant_cannot_fetch_anothers_blocks(servers):
    (prefiller, decoder), prompt = servers, random_tokens(100, 2)
    params = prefill_over_http(prefiller, "/v1/completions", completion(prompt))
    other = {"Authorization": f"Bearer {OTHER_KEY}"}
    answer = post(decoder, "/v1/completions", completion(prompt, params), headers=other)
    assert cached_tokens(answer) == 0
    assert decoder.metric("kvgrove:tier_errors_total", tier="connector") == 1
    assert "another prompt, salt or adapter" in decoder.log


@pytest.mark.slow
def test_bad_params_are_a_400(servers):
    prefiller, decoder = servers
    for server, more, cause in [
        (decoder, {"kv_transfer_params": PREFILL_PARAMS}, "role 'prefill'"),
        (decoder, {"kv_transfer_params": {"do_remote_prefill": True}}, "remote_host"),
        (decoder, {"kv_transfer_params": "x"}, "kv_transfer_params"),
        (prefiller, {"kv_transfer_params": PREFILL_PARAMS, "stream": True}, "stream"),
    ]:
        status, body = server.ask("/v1/completions", {"model": "tiny", "prompt": [1]} | more)
        assert status == 400
        assert cause in json.loads(body)["error"]["message"]


@pytest.mark.parametrize("flags", ["--kv-port 0", "--kv-role prefill --kv-peers 127.0.0.1:1"])
def test_a_flag_of_another_role_is_refused(flags, capsys):
    assert main(["serve", "no-such-model", "--port", "0", *flags.split()]) == 1
    assert "needs --kv-role" in capsys.readouterr().err


@pytest.mark.slow
async def test_the_decoder_hangs_and_then_dies_during_a_write(servers, folder, stock, relay_socket):  # noqa: F811
    decoder, engine = servers[1], new_prefiller(folder, dtype="float32")

    async def start(prompt):
        """Return the decoder's answer to come, once it has asked for the blocks."""
        first = await app.complete(KEY, prompt, 1, kv_transfer_params=PREFILL_PARAMS)
        body = completion(prompt, relay.reroute(first.kv_transfer_params))
        answer = asyncio.create_task(asyncio.to_thread(post, decoder, "/v1/completions", body))
        await relay.has_request.wait()
        return answer

    async def start_and_hang(prompt):
        answer = await start(prompt)
        decoder.process.send_signal(signal.SIGSTOP)
        relay.forward.set()
        await engine.generate([1, 2, 3], kg.Sampling(max_tokens=8))  # The write begins meanwhile.
        return answer

    async with serving(engine, api_key=KEY) as app, Relay(relay_socket) as relay:
        answer = await start(random_tokens(100, 3))
        relay.forward.set()
        assert cached_tokens(await answer) == 96

        # Another tenant's lease ends this one, and its blocks are used again.
        answer = await start_and_hang(prompt := random_tokens(500, 4))
        try:
            await prefill(engine, random_tokens(50, 5))
            await engine.generate(random_tokens(960, 6), kg.Sampling(max_tokens=1))
        finally:
            decoder.process.send_signal(signal.SIGCONT)
        assert cached_tokens(await answer) == 0
        assert (await answer)["choices"][0]["token_ids"] == stock_greedy(stock, prompt, 6)

        async with engine.paused(release_memory=True):  # This ends the other tenant's lease.
            pass
        answer = await start(random_tokens(100, 7))
        relay.forward.set()
        assert cached_tokens(await answer) == 96

        answer = await start_and_hang(random_tokens(500, 8))
        assert engine.cache.stats().live_blocks == 31
        decoder.process.kill()
        with pytest.raises(ConnectionError):
            await answer
        await until_free(engine)


@pytest.mark.slow
async def test_the_prefiller_dies_during_a_transfer(servers, folder, stock):  # noqa: F811
    prefiller = servers[0]
    async with Relay() as relay:
        engine = new_decoder(relay.address, folder, dtype="float32")
        async with serving(engine, api_key=KEY) as app:
            for prompt, dies in (random_tokens(100, 9), False), (random_tokens(500, 10), True):
                params = prefill_over_http(prefiller, "/v1/completions", completion(prompt))
                call = app.complete(KEY, prompt, 6, kv_transfer_params=relay.reroute(params))
                answer = asyncio.create_task(call)
                await relay.has_request.wait()
                if dies:
                    assert engine.cache.stats().live_blocks == 31
                    prefiller.process.kill()
                relay.forward.set()
                answer = await answer
                assert answer.choices[0].token_ids == stock_greedy(stock, prompt, 6)
                assert answer.usage.prompt_tokens_details.cached_tokens == (0 if dies else 96)
                await until_free(engine)
