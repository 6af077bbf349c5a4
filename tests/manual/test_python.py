"""Every Python example runs as it is written, among the names that its text takes for granted."""

import ast
import asyncio
import copy
import hashlib
import re
import socket
from contextlib import AsyncExitStack, suppress
from types import SimpleNamespace

import anthropic
import fastapi
import openai
import pytest
import torch
import uvicorn

import kvgrove as kg
from tests.chat.support import Scripted, hermes_call
from tests.grammars.support import byte_tokenizer
from tests.manual.conftest import IMAGE_MODEL, MODEL
from tests.manual.pages import blocks
from tests.stores.server import Server as ValkeyServer
from tests.support import advance, greedy, run, span, until
from tests.tiny import stock_greedy

PROMPT = span(1, 70)


class Enough(Exception):
    """Ends an example that would run for ever."""


class Scene:
    """What an example finds. Each method sets up the name that it has, if the example needs it."""

    def __init__(self, stack, stock, device):
        self.stack, self.stock, self.device = stack, stock, device
        self.tokenizer = None
        self.names = {
            **{module.__name__: module for module in (asyncio, fastapi, hashlib, openai, torch)},
            "anthropic": anthropic,
            "kg": kg,
            "prompt": PROMPT,
            "layers": [kg.Attention(1, 64)],
            "config": kg.CacheConfig(max_tokens=1024),
            "model": self._model,
            "graphs": {},
            "key": "secret",
            "lifespan": None,
            "pixels": b"0",
            "mirror": SimpleNamespace(apply=self._stop),
            "trainer": SimpleNamespace(step=list, named_parameters=stock.named_parameters),
        }

    async def need(self, name):
        if name not in self.names:
            self.names[name] = await getattr(self, name)()
        return self.names[name]

    async def cache(self):
        cache = kg.KVCacheManager(self.names["layers"], self.names["config"], device=self.device)
        run(cache, span(100, 140))
        return cache

    async def seq(self):
        return self.stack.enter_context((await self.need("cache")).open(PROMPT))

    async def seqs(self):
        advance(await self.need("cache"), seq := await self.need("seq"), [1])
        return [seq]

    async def step(self):
        cache, seq = await self.need("cache"), await self.need("seq")
        advance(cache, seq, [1, 2], parents=[0, 0])
        self.names |= {"r": 1, "p": 70, "layer": 0, "tokens_per_block": 16}
        return self.stack.enter_context(cache.prepare([seq]))

    async def stores(self):
        return [kg.DiskStore("store", "16MiB")]

    async def policy(self):
        return copy.deepcopy(self.stock)

    async def optimizer(self):
        parameters = list((await self.need("policy")).parameters())
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        return torch.optim.SGD(parameters, lr=0.01)

    async def engine(self):
        engine = kg.Engine.from_pretrained(
            MODEL, tokenizer=self.tokenizer, cache=self.names["config"]
        )
        return await self.stack.enter_async_context(engine)

    async def llm(self):
        return self.stack.enter_context(kg.LLM.from_pretrained(MODEL, cache=self.names["config"]))

    async def served_at(self, code):
        if '"agent"' in code:  # A random model calls no tools.
            (model := Scripted()).say(hermes_call("weather", city="Oslo"), "It is.")
            self.names["engine"] = await self.stack.enter_async_context(model.engine())
        if "image_url" in code:
            engine = kg.Engine.from_pretrained(IMAGE_MODEL, cache=self.names["config"])
            self.names["engine"] = await self.stack.enter_async_context(engine)
        app = kg.create_app(await self.need("engine"), ["smol", "agent"])
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        listener = self.stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        task = asyncio.create_task(server.serve([listener]))
        self.stack.push_async_callback(asyncio.wait, [task])
        self.stack.callback(setattr, server, "should_exit", True)
        await until(lambda: server.started)
        return listener.getsockname()[1]

    def _model(self, step):
        for index, layer in enumerate(self.names["layers"]):
            shape = len(step.tokens), layer.num_kv_heads, layer.head_dim
            x = self.names["cache"].kv(index)[0].new_ones(shape)
            step.attend(index, x, x, x)
        return -(torch.arange(20.0, device=x.device) - 12).abs().expand(len(step.logit_rows), -1)

    @staticmethod
    def _stop(event):
        assert isinstance(event, kg.BlocksStored)
        raise Enough


def unbound_names(code):
    names = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)]
    stored = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return {name.id for name in names} - stored


async def execute(code, names):
    """Run an example, and compare what its lines print with their `# Prints:` comments."""
    checked_lines = set()

    def check_print(line, expected, *values):
        assert " ".join(map(str, values)) == expected
        checked_lines.add(line)

    def with_check(match):
        return f"check_print({match.start()}, {match[2]!r}, {match[1]})"

    checked_code = re.sub(r"print\((.*)\)  # Prints: (.*)", with_check, code)
    program = compile(checked_code, "<example>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    names["check_print"] = check_print
    with suppress(Enough), torch.random.fork_rng(devices=[]):
        if coroutine := await asyncio.to_thread(eval, program, names):
            await coroutine
    assert len(checked_lines) == code.count("# Prints:")


@pytest.mark.parametrize(
    "code",
    ["print(1)  # Prints: 2", "if False:\n    print(1)  # Prints: 1"],
    ids=["wrong", "unmet"],
)
async def test_an_example_fails_unless_it_prints_what_it_says(code):
    with pytest.raises(AssertionError):
        await execute(code, {})


@pytest.mark.filterwarnings("ignore:::ray", "ignore:You are using `rollout_func`")
@pytest.mark.parametrize("code", blocks("python"))
async def test_it_runs(code, home, stock, device):
    if "torch.cuda" in code and device.type != "cuda":
        pytest.skip("needs a GPU")
    async with AsyncExitStack() as stack:
        scene = Scene(stack, stock, device)
        if "kg.Grammar" in code:  # It needs an EOS, which could cut other examples short.
            scene.tokenizer = byte_tokenizer()
        if ":6379" in code:
            code = code.replace(":6379", f":{stack.enter_context(ValkeyServer()).port}")
        if ":8000" in code:
            code = code.replace(":8000", f":{await scene.served_at(code)}")
        if "import kvgrove" in code:  # A complete program may take nothing for granted.
            scene.names = {}
        else:
            for name in sorted(unbound_names(code) & set(vars(Scene))):
                await scene.need(name)
        await execute(code, scene.names)
        for name in {"client", "llm"} & set(scene.names):
            scene.names[name].close()
        if code.count("engine = ") > code.count("async with engine"):  # It was only created.
            async with scene.names["engine"] as engine:
                result = await engine.generate(PROMPT, greedy(4))
            assert len(result.outputs[0].token_ids) == 4
            if engine.cache.dtype == torch.float32:
                assert result.outputs[0].token_ids == stock_greedy(stock, PROMPT, 4)
