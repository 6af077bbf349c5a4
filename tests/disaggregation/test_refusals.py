"""What a client's `kv_transfer_params` cannot do, and what becomes of a transfer that fails."""

import asyncio

import peft
import psutil
import pytest

import kvgrove as kg
from tests.disaggregation.support import (
    REMOTE_DECODE,
    Relay,
    model_of,
    new_decoder,
    new_engine,
    new_prefiller,
    pair,
    prefill,
    traffic,
    until_free,
)
from tests.support import Checksum, greedy, random_tokens
from tests.tiny import stock_greedy, tiny_model

PROMPT = random_tokens(101, 0)


async def computes(decoder, params, reason, prompt=PROMPT, model=None, **options):
    result = await decoder.generate(prompt, greedy(6), kv_transfer_params=params, **options)
    assert reason in result.kv_transfer_error
    assert result.cached_tokens == 0
    assert result.outputs[0].token_ids == stock_greedy(model or model_of("llama"), prompt, 6)


async def test_blocks_of_another_prompt_salt_or_adapter_are_refused(caplog):
    config = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    async with pair() as (prefiller, decoder):
        await prefiller.load_adapter("a", peft.get_peft_model(tiny_model("llama"), config))
        for salt, prompt, options in [
            ("1", [*PROMPT[:95], PROMPT[95] ^ 1, *PROMPT[96:]], {"salt": "1"}),
            ("2", PROMPT + PROMPT, {"salt": "2"}),
            ("3", PROMPT, {"salt": "other"}),
            ("4", PROMPT, {}),
            ("5", PROMPT, {"salt": "5", "adapter": "a"}),
        ]:
            params = await prefill(prefiller, prompt, **options)
            await computes(decoder, params, "another prompt", salt=salt)
            await until_free(prefiller)
        for salt, change, reason in [
            ("6", {"remote_num_tokens": 90}, "another prompt"),
            ("7", {"remote_request_id": "0" * 32}, "no longer holds"),
        ]:
            params = await prefill(prefiller, PROMPT, salt=salt)
            await computes(decoder, params | change, reason, salt=salt)
        assert (traffic(decoder).errors, traffic(prefiller).written_blocks) == (7, 0)
        await decoder.generate(PROMPT, greedy(1), salt="7", kv_transfer_params=params)
    assert "the decoder computes a prompt itself: the prefiller had another" in caplog.text


async def test_an_engine_of_another_identity_is_refused():
    other = tiny_model("llama", seed=1)
    async with new_prefiller() as prefiller:
        address = prefiller.connector.address
        async with new_decoder(address, cache={"tokens_per_block": 8}) as decoder:
            await computes(decoder, await prefill(prefiller, PROMPT), "block size")
        async with new_decoder(address, other) as decoder:
            params = await prefill(prefiller, PROMPT, salt="a")
            await prefiller.update_weights(other)  # The blocks are still those of the old ones.
            await computes(decoder, params, "other weights", model=other, salt="a")
            params = await prefill(prefiller, PROMPT)
            result = await decoder.generate(PROMPT, greedy(6), kv_transfer_params=params)
            assert result.outputs[0].token_ids == stock_greedy(other, PROMPT, 6)
            assert result.cached_tokens == 96
        await until_free(prefiller)


async def test_a_decoder_connects_only_to_its_peers():
    async with (
        new_prefiller() as prefiller,
        new_decoder(prefiller.connector.address) as decoder,
        Relay() as relay,
    ):
        params = relay.reroute(await prefill(prefiller, PROMPT, salt="c"))
        await computes(decoder, params, "not among its peers", salt="a")
        decoder.connector.peers = [f"127.0.0.0/30:{relay.port}-{relay.port}"]
        await computes(decoder, params | {"remote_host": "localhost"}, "not among", salt="b")
        assert not relay.connections
        relay.forward.set()
        result = await decoder.generate(PROMPT, greedy(1), salt="c", kv_transfer_params=params)
        assert result.cached_tokens == 96


async def test_every_socket_is_on_loopback_and_closes_with_the_engine():
    def listeners():
        sockets = psutil.Process().net_connections()
        return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}

    before = listeners()
    async with pair():
        assert {address.ip for address in listeners() - before} == {"127.0.0.1"}
    assert listeners() <= before


async def test_nonsense_on_the_side_channel_harms_nothing():
    async with pair() as (prefiller, decoder):
        params = await prefill(prefiller, PROMPT)
        for nonsense in b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\2\x80\x04", b"\0\0\0\1\x80":
            reader, writer = await asyncio.open_connection("127.0.0.1", prefiller.connector.port)
            writer.write(nonsense)
            assert await reader.read() == b""
            writer.close()
        result = await decoder.generate(PROMPT, greedy(1), kv_transfer_params=params)
        assert result.cached_tokens == 96


async def test_blocks_are_held_only_until_the_deadline():
    async with (
        new_prefiller(timeout_s=0.2) as prefiller,
        new_decoder(prefiller.connector.address) as decoder,
    ):
        params = await prefill(prefiller, PROMPT)
        assert prefiller.cache.stats().live_blocks == 6
        await until_free(prefiller)
        assert traffic(prefiller).dropped_blocks == 6
        await computes(decoder, params, "no longer holds")


async def test_one_tenant_cannot_hold_the_pool():
    async with new_prefiller() as prefiller, new_decoder(prefiller.connector.address) as decoder:
        for seed in range(1, 12):
            last = await prefill(prefiller, random_tokens(101, seed), tenant="greedy")
            assert prefiller.cache.stats().live_blocks <= 32
        await computes(decoder, last, "could not hold", random_tokens(101, 11))
        params = await prefill(prefiller, PROMPT, tenant="modest")
        result = await decoder.generate(PROMPT, greedy(1), kv_transfer_params=params)
        assert result.cached_tokens == 96
        await prefiller.generate(random_tokens(1000, 0), greedy(1))  # It needs the whole pool.
        assert not prefiller.cache.stats().live_blocks


async def test_a_request_that_is_cancelled_frees_the_blocks_on_both_sides():
    async with (
        new_prefiller() as prefiller,
        Relay() as relay,
        new_decoder(relay.address) as decoder,
    ):
        params = relay.reroute(await prefill(prefiller, PROMPT))
        async with decoder.paused(), decoder.stream(PROMPT, kv_transfer_params=params):
            pass
        await until_free(prefiller, decoder)

        params = relay.reroute(await prefill(prefiller, PROMPT))
        async with decoder.stream(PROMPT, kv_transfer_params=params):
            await relay.has_request.wait()
        assert decoder.cache.stats().live_blocks == 6  # The prefiller may yet write to them.
        relay.forward.set()
        await until_free(prefiller, decoder)


async def test_a_write_after_the_decoders_deadline_cannot_arrive():
    async with (
        new_prefiller() as prefiller,
        Relay() as relay,
        new_decoder(relay.address, timeout_s=0.5, cache={"max_tokens": 128}) as decoder,
    ):
        await computes(decoder, relay.reroute(await prefill(prefiller, PROMPT)), "deadline")
        other = random_tokens(120, 1)
        await decoder.generate(other, greedy(1))  # It takes every block that was to be written.
        relay.forward.set()
        await until_free(prefiller)
        result = await decoder.generate(other, greedy(6))
        assert result.cached_tokens == 119
        assert result.outputs[0].token_ids == stock_greedy(model_of("llama"), other, 6)

        params = await prefill(prefiller, PROMPT)
        decoder.connector.peers, decoder.connector.timeout_s = [prefiller.connector.address], 60
        result = await decoder.generate(PROMPT, greedy(1), kv_transfer_params=params)
        assert result.cached_tokens == 96


@pytest.mark.parametrize("running", ["continue", "recompute"])
async def test_a_result_names_the_weights_that_were_replaced_during_its_transfer(running):
    new = tiny_model("llama", seed=1)
    async with (
        new_prefiller() as prefiller,
        Relay() as relay,
        new_decoder(relay.address, model_id="old") as decoder,
    ):
        params = relay.reroute(await prefill(prefiller, PROMPT))
        call = asyncio.create_task(decoder.generate(PROMPT, greedy(6), kv_transfer_params=params))
        await relay.has_request.wait()
        await decoder.update_weights(new, running=running)
        relay.forward.set()
        result = await call
        is_mixed = result.outputs[0].token_ids != stock_greedy(new, PROMPT, 6)
        assert is_mixed == (running == "continue")
        assert result.earlier_model_ids == (("old",) if is_mixed else ())
        await until_free(prefiller, decoder)


async def test_bad_params_raise():
    async with pair() as (prefiller, decoder), new_engine(None) as plain:
        params = await prefill(prefiller, PROMPT)
        for engine, given, cause in [
            (plain, REMOTE_DECODE, "role 'prefill', but this one has none"),
            (decoder, REMOTE_DECODE, "role 'prefill', but this one has 'decode'"),
            (prefiller, params, "role 'decode'"),
            (decoder, [], "must be a dict"),
            (decoder, {"do_remote_prefill": 1}, "do_remote_prefill must be a bool"),
            (decoder, params | {"remote_port": 65536}, "remote_port"),
            (decoder, params | {"remote_host": None}, "remote_host"),
            (decoder, params | {"remote_request_id": "x" * 257}, "remote_request_id"),
            (decoder, params | {"remote_num_tokens": -16}, "remote_num_tokens"),
        ]:
            with pytest.raises((kg.InvalidArgumentError, kg.ArgumentTypeError), match=cause):
                await engine.generate(PROMPT, kv_transfer_params=given)
        result = await plain.generate(PROMPT, greedy(1), kv_transfer_params={"remote_host": None})
        assert result.kv_transfer_params is None
        scored = greedy(1, prompt_logprobs=0)
        result = await decoder.generate(PROMPT, scored, kv_transfer_params=params)
        assert "prompt_logprobs" in result.kv_transfer_error

        taken = kg.NixlConnector("prefill", port=prefiller.connector.port)
        with pytest.raises(kg.InvalidArgumentError, match=r"cannot listen on 127\.0\.0\.1"):
            await new_engine(taken).__aenter__()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"role": "both"}, "role"),
        ({"host": "0.0.0.0"}, "one IP address"),
        ({"host": "localhost"}, "one IP address"),
        ({"peers": ["127.0.0.1"]}, "with a port"),
        ({"peers": ["127.0.0.1:9-8"]}, "with a port"),
        ({"peers": ["192.0.2.0/24:5600"]}, "cannot reach"),
        ({"max_held_share": 2}, "max_held_share"),
    ],
)
def test_bad_options_raise(options, cause):
    with pytest.raises(kg.InvalidArgumentError, match=cause):
        kg.NixlConnector(**{"role": "decode"} | options)


def test_a_model_without_a_name_is_refused():
    connector, cache = kg.NixlConnector("prefill", port=0), kg.CacheConfig(max_tokens=256)
    with pytest.raises(kg.InvalidArgumentError, match="model_id"):
        kg.Engine(Checksum(), cache=cache, connector=connector)
