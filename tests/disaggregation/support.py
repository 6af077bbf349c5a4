"""A prefill and a decode engine on loopback, and a relay that can hold up their side channel."""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress
from functools import cache

import kvgrove as kg
from tests.support import greedy, until
from tests.tiny import tiny_model

BLOCK = 16
REMOTE_DECODE = {"do_remote_decode": True}

model_of = cache(tiny_model)


def new_engine(connector, model="llama", cache=None, **options):
    model = model_of(model) if isinstance(model, str) else model
    config = kg.CacheConfig(**{"max_tokens": 1024} | (cache or {}))
    return kg.Engine.from_pretrained(
        model, device="cpu", cache=config, connector=connector, **options
    )


def new_prefiller(*model, timeout_s=60, max_held_share=0.5, **options):
    limits = {"timeout_s": timeout_s, "max_held_share": max_held_share}
    return new_engine(kg.NixlConnector("prefill", port=0, **limits), *model, **options)


def new_decoder(peer, *model, timeout_s=60, **options):
    connector = kg.NixlConnector("decode", peers=[peer], timeout_s=timeout_s)
    return new_engine(connector, *model, **options)


@asynccontextmanager
async def pair(*model, **options):
    async with (
        new_prefiller(*model, **options) as prefiller,
        new_decoder(prefiller.connector.address, *model, **options) as decoder,
    ):
        yield prefiller, decoder
        await until_free(prefiller, decoder)


async def prefill(engine, prompt, decoding=None, **options):
    decoding = decoding or greedy(1)
    result = await engine.generate(prompt, decoding, kv_transfer_params=REMOTE_DECODE, **options)
    return result.kv_transfer_params


async def until_free(*engines):
    """The deadline here is shorter than that of the leases, so it is not they that end them."""

    def is_free(stats):
        return not stats.live_blocks and not (stats.states and stats.states.live_slots)

    await until(lambda: all(is_free(engine.cache.stats()) for engine in engines), 20)


def traffic(engine):
    return engine.cache.stats().tiers["connector"]


def whole_blocks(prompt):
    """The tokens before the last block, which is the most that a decoder need not compute."""
    return (len(prompt) - 1) // BLOCK * BLOCK


class Relay:
    """Stands between a decoder and a prefiller. It holds back the decoder's second message, which
    asks for the write, until `forward` is set. A decoder that hangs up goes unnoticed till then."""

    def __init__(self, listener=None):
        self._listener = listener.dup() if listener else socket.create_server(("127.0.0.1", 0))
        self.has_request, self.forward = asyncio.Event(), asyncio.Event()
        self.connections = []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, sock=self._listener)
        self.port = self._server.sockets[0].getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *error):
        self._server.close()
        for task in self.connections:
            task.cancel()
        await asyncio.gather(*self.connections, return_exceptions=True)

    def reroute(self, params):
        self._target = params["remote_port"]
        self.has_request.clear()
        self.forward.clear()
        return params | {"remote_port": self.port}

    def _accept(self, reader, writer):
        self.connections.append(asyncio.create_task(self._relay(reader, writer)))

    async def _relay(self, from_decoder, to_decoder):
        from_prefiller, to_prefiller = await asyncio.open_connection("127.0.0.1", self._target)

        async def message(reader):
            length = await reader.readexactly(4)
            return length + await reader.readexactly(int.from_bytes(length))

        try:
            with suppress(EOFError, ConnectionError):
                to_prefiller.write(await message(from_decoder))
                to_decoder.write(await message(from_prefiller))
                request = await message(from_decoder)
                self.has_request.set()
                await self.forward.wait()
                to_prefiller.write(request)
                to_decoder.write(await message(from_prefiller))
        finally:
            to_decoder.close()
            to_prefiller.close()
