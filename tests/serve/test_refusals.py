"""Bad requests get OpenAI's errors, and never a 500."""

import ast
import json
import random
import socket
from pathlib import Path

import openai
import pytest

import kvgrove as kg
from kvgrove.cli.main import main
from tests.serve.support import greedy

COMPLETION = {"model": "tiny", "prompt": "a", "max_tokens": 2}
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
PATHS = {"/v1/completions": COMPLETION, "/v1/chat/completions": CHAT}


def refusal(server, *request, **options):
    status, body = server.ask(*request, **options)
    error = json.loads(body)["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return status, error["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [275]}, "275"),
        ({"prompt": [1] * 2049}, "2048"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [[{"role": "user", "content": "a"}]]}, "prompt"),
        ({"prompt": ["a", [275]]}, "275"),
        ({"prompt": ["a"] * 257}, "256 prompts"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"seed": 10**30}, "seed"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {"275": 1}}, "logit_bias"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logit_bias": {f"x{token}": "" for token in range(1025)}}, "at most 1024"),
        ({"stop": [1]}, "stop[0]"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"retention": {"ranges": [{"start": 5, "end": 1}]}}, "reversed"),
        ({"retention": {"pin": True}}, "pin"),
        ({"suffix": "a"}, "suffix"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "needs one of"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        ({"structured_outputs": {"structural_tag": "a"}}, "structural_tag"),
        ({"best_of": 3}, "best_of"),
        ({"guided_regex": "a+"}, "guided_regex"),
        ({"length_penalty": 2}, "length_penalty"),
        ({"use_beam_search": True, "top_p": 0.5}, "top_p"),
        ({"use_beam_search": True, "temperature": 0.5}, "temperature"),
    ],
)
def test_a_bad_field_is_named(server, fields, named, stream):
    status, message = refusal(server, "/v1/completions", COMPLETION | fields | {"stream": stream})
    assert status == 400
    assert named in message


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "content"),
        (
            {"messages": [{"role": "user", "content": [{"image_url": {"url": "a.png"}}]}]},
            "'type'",
        ),
        ({"messages": [{"role": "assistant", "content": "a", "tool_calls": [{}]}]}, "tool_calls"),
        ({"messages": [{"role": "user", "content": [0] * 4097}] * 2}, "at most 8192"),
        ({"messages": [0] * 8193}, "at most 8192"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0]: the type 'custom'"),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "tools"),
        ({"tool_choice": "required"}, "no tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format has a schema"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"echo": True}, "echo"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"top_logprobs": 2}, "top_logprobs"),
    ],
)
def test_a_bad_chat_is_named(server, fields, named):
    status, message = refusal(server, "/v1/chat/completions", CHAT | fields)
    assert status == 400
    assert named in message


def test_fields_that_ask_for_nothing_pass(server):
    fields = {"user": "u", "tools": [], "echo": False, "stop": None, "top_k": -1, "other": None}
    fields |= {"stream_options": {"continuous_usage_stats": False}, "top_p": 0}
    for path, body in PATHS.items():
        assert server.ask(path, body | fields)[0] == 200


def test_a_refused_batch_counts_as_no_ending(server):
    before = server.metric("vllm:request_success_total")
    assert server.ask("/v1/completions", COMPLETION | {"prompt": ["a", "b", [275]]})[0] == 400
    assert server.metric("vllm:request_success_total") == before


def test_statuses(server, client, folder):
    for key in "wrong", "sesam", "sesame2":
        with server.client(key=key) as stranger, pytest.raises(openai.AuthenticationError):
            stranger.completions.create(**greedy("a"))
    assert refusal(server, "/v1/models", headers={"Authorization": "Bearer \xe9"})[0] == 401
    for name in "other", f"{folder}/pirate":
        with pytest.raises(openai.NotFoundError, match="only 'tiny', 'pirate'"):
            client.completions.create(**greedy("a", model=name))
    assert refusal(server, "/v1/embeddings", COMPLETION)[0] == 404
    assert refusal(server, "/v1/completions")[0] == 405
    assert refusal(server, "/v1/completions", COMPLETION, {"Content-Type": "text/plain"})[0] == 400
    for body in b" " * (2**21 + 1), b" " * 2**25, iter([b" " * 2**20, b" " * 2**20, b" "]):
        assert refusal(server, "/v1/completions", body) == (
            413,
            "the body is larger than 2097152 bytes",
        )


def test_no_body_gives_a_500(server):
    odd = [None, True, -1, 0, 3, 2**31, 2**63, -(2**63), 10**400, 1e308, 1e-320, -0.5]
    odd += [float("nan"), float("inf"), "", "a", "\ud800", "\0", "9" * 5000]
    odd += [*([value] for value in odd), *({"1": value} for value in odd), [], {}, [[]]]
    names = """model prompt messages n stream stream_options temperature top_p top_k min_p seed stop
        presence_penalty frequency_penalty repetition_penalty logit_bias use_beam_search logprobs
        top_logprobs length_penalty cache_salt priority retention ignore_eos tools""".split()  # noqa: SIM905
    rng, statuses = random.Random(0), set()
    for path, usual in PATHS.items():
        bodies = [usual | {name: value} for name in names for value in rng.sample(odd, 12)]
        for value in odd:
            bodies += [usual | {"retention": {"ranges": [{"start": value, "duration_s": value}]}}]
            bodies += [
                usual | {"messages": [{"role": "user", "content": value, "tool_calls": value}]}
            ]
            bodies += [usual | {"prompt": value}, usual | {"prompt": [value]}]
        text = json.dumps(usual).encode()
        bodies += [text[:end] for end in range(len(text))]
        bodies += [b"[" * 100_000, b"\xff\xfe", b"[]", b"null", b'{"\\ud800": 1}']
        statuses |= {server.ask(path, body)[0] for body in bodies}
    assert {200, 400} <= statuses <= {200, 400, 404}
    server.wait_until_idle()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--adapter", "folder"], "NAME=FOLDER"),
        (["--api-key", ""], "not empty"),
        (["--kv-events-topic", "a"], "need --kv-events"),
        (["--kv-events", "tcp://*:5557"], "--kv-events-expose-tokens"),
        (["--kv-events", "ipc://a", "--kv-events-replay", "tcp://127.0.0.1:6557"], "expose-tokens"),
        (["--max-retention-share", "2"], "max_retention_share"),
        (["--port", "70000"], "--port"),
        (["--port", "0", "--replicas", "0"], "--replicas"),
        (["--prefill-replicas", "1"], "needs --replicas"),
        (["--port", "{taken}"], "cannot listen on 127.0.0.1"),
    ],
)
def test_a_bad_flag_fails_before_the_model_loads(flags, message, capsys, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.format(taken=taken.getsockname()[1]) for flag in flags]
        assert main(["serve", str(tmp_path), *flags]) == 1
    assert message in capsys.readouterr().err


def test_the_server_imports_only_public_names():
    names = {
        alias.name
        for path in Path(kg.__file__).with_name("serve").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
        and node.module.startswith("kvgrove")
        and not node.module.startswith("kvgrove.serve")
        for alias in node.names
    }
    assert "Engine" in names
    # Constants, and what words the error for a missing extra, give it no access to the engine.
    constants = {"__version__", "DEFAULT_PRIORITY", "MEMORIES", "ImageDetail"}
    assert names <= {*kg.__all__, *constants, "needing"}
