"""Command lines of `vllm serve`. Each runs in this process, and is called over loopback."""

import asyncio
import json
import re
import shlex

import httpx2
import pytest
import torch
import uvicorn

import kvgrove as kg
from kvgrove.cli import options
from kvgrove.cli.main import main
from tests.serve.support import outgrowing_turns
from tests.support import random_tokens, until
from tests.tiny import stock_greedy

PROMPT = random_tokens(40, 0)


class Session:
    def __init__(self, http, engine):
        self.http, self.engine = http, engine

    async def post(self, prompt=PROMPT, **fields):
        body = {"model": "tiny", "prompt": prompt, "max_tokens": 8, "return_token_ids": True}
        return await self.http.post("/v1/completions", json=body | fields)

    async def tokens(self, *prompt, **fields):
        response = await self.post(*prompt, **fields)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["token_ids"]

    async def cached_tokens(self):
        return (await self.post()).json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture
def serve(folder, monkeypatch):
    """Run a command line until `use`, which gets a `Session`, returns. Return what it returns."""
    engines, load_engine, run_server = [], options.load_engine, uvicorn.Server.serve
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(
        options, "load_engine", lambda *args: engines.append(load_engine(*args)) or engines[-1]
    )

    def serve(flags, use, usual="{folder} --served-model-name tiny --cache-tokens 512"):
        returned = []

        async def run_and_use(server, sockets):
            url = f"http://127.0.0.1:{sockets[0].getsockname()[1]}"
            task = asyncio.create_task(run_server(server, sockets))
            await until(lambda: server.started)
            try:
                async with httpx2.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:
                    returned.append(await use(Session(http, engines[-1])))
            finally:
                server.should_exit = True
                await task

        monkeypatch.setattr(uvicorn.Server, "serve", run_and_use)
        line = f"serve --port 0 --device cpu --dtype float {usual} {flags}"
        assert main(shlex.split(line.replace("{folder}", str(folder)))) == 0
        return returned[0]

    return serve


def test_a_recipe_runs_as_it_is_and_its_tuning_flags_get_one_line(serve, stock, capsys):
    tuning = """--enable-expert-parallel --async-scheduling --compilation-config={} --swap-space=4
    --attention-backend=FLASHINFER --moe-backend=triton --enable-prefix-caching --trust-remote-code
    --no-enable-chunked-prefill --distributed-executor-backend=mp --disable-log-requests
    --disable-custom-all-reduce --mm-encoder-tp-mode=data --mm-processor-cache-gb=0"""
    flags = """-tp 1 -dp 1 --pipeline-parallel-size 1 --tokenizer-mode auto --load_format=auto -O3
    --block_size 8 --max-num-seqs 1 --max-num-batched-tokens 0.016k --kv-cache-dtype auto
    --max-model-len auto --generation-config auto --enforce-eager --enable-auto-tool-choice"""

    async def use(session):
        answers = await asyncio.gather(
            *(session.tokens(random_tokens(40, seed), temperature=0) for seed in (0, 1))
        )
        assert answers[0] == stock_greedy(stock, PROMPT, 8)
        # One request runs at a time, with its prompt in three steps.
        assert session.engine.stats().steps == 2 * (3 + 7)
        assert await session.cached_tokens() == 32
        assert session.engine.cache.stats().total_blocks == 512 // 8

    serve(f"{flags} {tuning}", use)
    line, start_up, *_ = capsys.readouterr().err.splitlines()
    named = set(re.findall(r"--[\w-]+", line))
    assert named == {*re.findall(r"--[\w-]+", tuning), "--optimization-level"}
    assert f"{kg.__version__} runs in float32 on cpu. Its cache has 64 blocks of 8" in start_up


def test_names_adapters_a_shorter_context_and_no_reuse(serve, stock, adapted):
    async def use(session):
        models = (await session.http.get("/v1/models")).json()["data"]
        assert [model["id"] for model in models] == ["tiny", "small", "pirate", "sailor"]
        expected = stock_greedy(stock, PROMPT, 4)
        for name in "tiny", "small":
            assert await session.tokens(model=name, temperature=0) == expected
        for name in "pirate", "sailor":
            tokens = await session.tokens(model=name, temperature=0)
            assert tokens == stock_greedy(adapted, PROMPT, 4) != expected
        assert await session.cached_tokens() == 0
        refused = await session.post(2 * PROMPT)
        assert refused.json()["error"]["code"] == "context_length_exceeded"

    flags = """--served-model-name tiny small --max-model-len 44 --no-enable-prefix-caching
    --enable-lora --lora-modules pirate={folder}/pirate '{"name":"sailor","path":"{folder}/pirate"}'
    """
    serve(flags, use, "--model {folder} --cache-tokens 512")


def test_a_seed_repeats_a_series_of_answers_that_differ_from_each_other(serve):
    async def use(session):
        return [await session.tokens(), await session.tokens(), await session.tokens(seed=5)]

    first, again, other = (serve(f"--seed {seed}", use) for seed in (0, 0, 1))
    assert first == again
    assert first[0] != first[1]
    assert first[0] != other[0]
    assert first[2] == other[2]


@pytest.mark.parametrize(
    "flags",
    [
        """--speculative-config '{"model": "{folder}", "num_speculative_tokens": 1}'""",
        "--speculative_config.method ngram -sc.num_speculative_tokens=1",
    ],
)
def test_a_speculative_config_drafts_so_many_tokens(serve, flags):
    async def use(session):
        tokens = await session.tokens(PROMPT, temperature=0, max_tokens=30, logit_bias={"7": 100})
        assert tokens == [7] * 30
        stats = session.engine.stats()
        assert 10 <= stats.accepted_tokens <= stats.steps

    serve(flags, use)


def test_the_pool_and_its_dtypes(serve):
    async def use(session):
        return session.engine.cache.dtype, session.engine.cache.pool, session.engine.cache.config

    usual = "--served-model-name tiny {folder}"
    flags = "--dtype half --kv-cache-dtype fp8 --kv-cache-memory-bytes 1M --kv-offloading-size .001"
    dtype, pool, config = serve(flags, use, usual)
    assert (dtype, pool.kv_dtype) == (torch.float16, torch.float8_e4m3fn)
    assert pool.capacity.blocks == 2**20 // pool.block_bytes
    assert config.host_bytes == 2**30 // 1000
    small, large = (
        serve(f"--gpu-memory-utilization {share}", use, usual)[1].capacity.blocks
        for share in (0.001, 0.01)
    )
    assert 5 < large / small < 20


def test_generation_configs(serve, stock, tmp_path):
    stock.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"suppress_tokens": [7]}))
    usual = f"{tmp_path} --served-model-name tiny --cache-tokens 512 --tokenizer {{folder}}"

    async def use(session):
        return await session.tokens("Hello", logit_bias={"7": 100}), await session.tokens()

    biased, plain = serve("--override-generation-config.temperature 0", use, usual)
    assert 7 not in biased
    assert plain == stock_greedy(stock, PROMPT, 8)
    assert serve("--generation-config vllm", use, usual)[0] == [7] * 8


def test_a_chat_template_and_the_formats_of_its_answers(serve, tokenizer, tmp_path):
    template = "{{ tools | tojson }}{% for turn in messages %}[{{ turn.content }}]{% endfor %}"
    (tmp_path / "own.jinja").write_text(template)
    schema = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "wave", "parameters": schema}}]
    chat = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "tools": tools}

    async def use(session):
        tokens = (await session.http.post("/tokenize", json=chat)).json()["tokens"]
        assert tokenizer.decode(tokens) == f"{json.dumps(tools)}[Hi]"
        assert session.engine.tokenizer.response_format.reasoning.open == "[THINK]"
        body = chat | {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
        body["stop_token_ids"] = [tokenizer.convert_tokens_to_ids("~")]  # The model has no EOS.
        body["logit_bias"] = {tokenizer.convert_tokens_to_ids("["): -100}  # It would think forever.
        answer = (await session.http.post("/v1/chat/completions", json=body)).json()
        assert answer["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "wave"

    flags = "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser mistral"
    serve(f"--chat-template {tmp_path}/own.jinja {flags}", use)


def test_a_busy_engine_logs_its_load_and_hit_rate_and_no_prompt(serve, tokenizer, capsys):
    text = "A secret that is long enough to fill some blocks of the cache."
    length = len(tokenizer.encode(text))

    async def use(session):
        logs = []
        for _ in range(2):
            await session.tokens(text)
            await asyncio.sleep(0.15)
            logs.append(capsys.readouterr().err)
        await asyncio.sleep(0.15)
        assert capsys.readouterr().err == ""
        return logs

    miss, hit = serve("--log-stats-s 0.05", use)
    assert f"hit rate: 0.0% of {length} prompt tokens" in miss
    assert f"hit rate: {(length - 1) // 16 * 16 / length:.1%} of {length} prompt tokens" in hit
    assert "Running: 0, waiting: 0" in hit
    assert "secret" not in miss + hit


@pytest.mark.parametrize(("flag", "holds"), [("", True), ("--no-admit-conversations", False)])
def test_turns_are_held_back_unless_a_flag_says_otherwise(serve, flag, holds):
    async def use(session):
        first_turns, second_turns = outgrowing_turns(512)
        await session.tokens(first_turns)
        asked, most_held = asyncio.create_task(session.tokens(second_turns)), 0
        while not asked.done():
            most_held = max(most_held, session.engine.stats().conversations_held)
            await asyncio.sleep(0)
        await asked
        return most_held

    assert (serve(flag, use) > 0) == holds


def test_only_allowed_origins_may_call_from_a_page(serve):
    def preflight(origin):
        asked = {"Method": "POST", "Headers": "authorization,content-type"}
        return {f"Access-Control-Request-{name}": asked[name] for name in asked} | {
            "Origin": origin
        }

    async def use(session):
        allowed = []
        for origin in "https://ours.example", "https://theirs.example":
            responses = (
                await session.http.options("/v1/completions", headers=preflight(origin)),
                await session.http.get("/v1/models", headers={"Origin": origin}),
            )
            assert responses[1].status_code == 401
            assert all("access-control-allow-credentials" not in r.headers for r in responses)
            allowed += [r.headers.get("access-control-allow-origin") for r in responses]
        return allowed

    flags = """--api-key key --allowed-origins '["https://ours.example"]'"""
    assert serve(flags, use) == ["https://ours.example"] * 2 + [None] * 2
    assert serve("--api-key key", use) == [None] * 4


@pytest.mark.parametrize(
    "flags",
    [
        "--pipeline-parallel-size 2",
        "--nnodes 2",
        "--quantization awq",
        "--hf-overrides.rope_theta 5",
        "--tokenizer-mode mistral",
        "--load-format dummy",
        "--logits-processors a:B c:D",
        "--kv-transfer-config {}",
        "--limit-mm-per-prompt.image 1",
        "--allowed-local-media-path pictures",
        "--ssl-keyfile key.pem --ssl-certfile cert.pem",
        "--middleware a.b",
        "--kv-cache-dtype fp8_e5m2",
        "--generation-config folder",
        "--override-generation-config.num_beams 2",
        "--speculative-config.method mtp",
        "--speculative-config.quantization fp8",
        "--speculative-config.num_speculative_tokens 2",
        "--speculative-config.method ngram --draft other",
        "--data-parallel-size 2 --replicas 3",
        "--data-parallel-size 0",
        "--lora-modules {}",
        "--no-enable-lora",
        "--model other",
    ],
)
def test_what_we_lack_is_refused_by_name_before_the_model_loads(flags, capsys):
    assert main(["serve", "./missing", "--port", "0", *flags.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert all(flag in line for flag in re.findall(r"--[\w-]+", flags))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-model-len 32K", "max_model_len is 32768, but"),
        ("--max-model-len 25.6k", "max_model_len is 25600, but"),
        ("--gpu-memory-utilization 1.5", "memory_utilization must be"),
        ("--allowed-origins https://example.com/", "without a path"),
        ("--allowed-origins [5]", "unlike 5"),
        ("--tool-call-parser unheard_of", "unheard_of"),
        ("--chat-template missing.jinja", "missing.jinja"),
        ("--revision main", "only a model on the hub has a revision"),
        ("--override-generation-config.top_p 2", "top_p"),
        ("--served-model-name a b --lora-modules b=folder", "with a new name"),
    ],
)
def test_a_bad_value_is_one_line(folder, flags, message, capsys):
    assert main(["serve", str(folder), "--port", "0", *flags.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_trusting_remote_code_runs_none(tmp_path, capsys):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    assert main(["serve", str(tmp_path), "--port", "0", "--trust-remote-code"]) == 1
    assert "custom code" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
