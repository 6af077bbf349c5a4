"""`kvgrove serve` as a process on loopback, and stock transformers as its oracle."""

import asyncio
import http.client
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

import anthropic
import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

import kvgrove as kg
from tests.support import random_tokens, until

KEY, OTHER_KEY = "sesame", "barley"


class Server:
    def __init__(self, folder, *flags):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-m", "kvgrove", "serve", folder, "--port", 0, "--device", "cpu"]
        command += ["--served-model-name", "tiny", "--dtype", "float32", "--api-key", KEY]
        command += ["--api-key", "rye", OTHER_KEY, *flags]
        self.process = subprocess.Popen(map(str, command), stdout=self._log, stderr=self._log)

    def __enter__(self):
        try:
            eventually(lambda: "Serving" in self.log or self.process.poll() is not None, 240)
            found = re.search(r"Serving tiny at (http://127.0.0.1:(\d+)/v1)", self.log)
            assert found, self.log
        except BaseException:
            self.__exit__()
            raise
        self.url, self.port = found[1], int(found[2])
        return self

    def __exit__(self, *error):
        self.process.terminate()
        try:
            self.process.wait(90)
        finally:
            self.process.kill()
            self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def client(self, kind=openai.OpenAI, key=KEY):
        return kind(base_url=self.url, api_key=key, max_retries=0, timeout=120)

    def begin(self, path, body=None, headers=()):
        """Send a request, and return its connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        usual = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, usual | dict(headers))
        return connection

    def ask(self, *request, **options):
        connection = self.begin(*request, **options)
        try:
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def samples(self):
        families = text_string_to_metric_families(self.ask("/metrics")[1].decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        found = [sample for sample in self.samples() if sample.name == name]
        assert found, name
        return sum(sample.value for sample in found if labels.items() <= sample.labels.items())

    def wait_until_idle(self):
        names = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        eventually(lambda: not any(self.metric(f"vllm:{name}") for name in names))


class AppClient:
    """The real clients, on a real socket, for an app in this process."""

    def __init__(self, client, anthropic_client):
        self._client = self.openai = client
        self.anthropic = anthropic_client

    async def complete(self, key, *prompt, **options):
        return await self.with_key(key).completions.create(**greedy(*prompt, **options))

    async def cached(self, key, prompt, **options):
        answer = await self.complete(key, prompt, 1, **options)
        return answer.usage.prompt_tokens_details.cached_tokens

    def with_key(self, key):
        return self._client.with_options(api_key=key)

    async def counts(self):
        """All the metrics but the times."""
        url = str(self._client.base_url).replace("/v1/", "/metrics")
        families = text_string_to_metric_families(await self._client.get(url, cast_to=str))
        return {
            (sample.name, *sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
            if "seconds" not in sample.name and not sample.name.endswith("_created")
        }


@asynccontextmanager
async def serving(engine, *, is_strict=False, **options):
    """With `is_strict`, the clients check each response and event against their own types."""
    settings = {"api_key": "-", "max_retries": 0, "_strict_response_validation": is_strict}
    app = kg.create_app(engine, "tiny", **options)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        task = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        try:
            async with (
                engine,
                openai.AsyncOpenAI(base_url=url, **settings) as client,
                anthropic.AsyncAnthropic(base_url=url.removesuffix("/v1"), **settings) as other,
            ):
                yield AppClient(client, other)
        finally:
            server.should_exit = True
            await task


def eventually(condition, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline_s, "it did not happen in time"
        time.sleep(0.02)


def greedy(prompt, max_tokens=8, model="tiny", *, n=1, stream=False, **extra):
    """The arguments of `completions.create`."""
    extra_body = {"return_token_ids": True, **extra}
    options = {"max_tokens": max_tokens, "temperature": 0, "n": n, "stream": stream}
    return {"model": model, "prompt": prompt, "extra_body": extra_body, **options}


def outgrowing_turns(pool_tokens):
    """The first and the second prompts of conversations that together take four pools."""
    second = [random_tokens(pool_tokens // 4, seed) for seed in range(16)]
    return [prompt[:-8] for prompt in second], second


async def drop_a_third(server, prompts, expected, max_tokens):
    """Stream all prompts at once. Every third asks for far more, and leaves after three tokens."""

    async def follow(client, index):
        leaves, tokens = index % 3 == 0, []
        request = greedy(prompts[index], 1900 if leaves else max_tokens, stream=True)
        async with await client.completions.create(**request) as chunks:
            async for chunk in chunks:
                tokens += chunk.choices[0].token_ids
                if leaves and len(tokens) == 3:
                    break
        assert tokens == expected[index][: 3 if leaves else None]

    async with server.client(openai.AsyncOpenAI) as client:
        await asyncio.gather(*(follow(client, index) for index in range(len(prompts))))
