"""Two replicas on a local Ray cluster."""

import asyncio
import json
import random
import select
import statistics
from contextlib import ExitStack, closing, nullcontext

import anthropic
import psutil
import pytest

import kvgrove as kg
from examples import disaggregated
from tests.serve.support import KEY, OTHER_KEY, Server, drop_a_third, eventually, greedy, serving
from tests.stores.server import Server as ValkeyServer
from tests.support import random_tokens, run, small_cache
from tests.tiny import stock_greedy

CONVERSATIONS, TURNS, CACHE_TOKENS = 12, 5, 3072


@pytest.fixture(scope="module")
def fleet(folder):
    """The tests use it in their order, and the last ends it."""
    flags = ["--data-parallel-size", 2, "--cache-tokens", CACHE_TOKENS, "--drain-s", 1]
    flags += ["--max-body-bytes", "1MiB"]
    with ValkeyServer() as valkey, Server(folder, *flags, "--store", valkey.url) as server:
        server.store_url = valkey.url
        yield server


def turns():
    """Together the conversations outgrow one replica's cache, and fit two."""
    texts = [random_tokens(400, seed) for seed in range(CONVERSATIONS)]
    return [text[: 300 + 25 * turn] for turn in range(TURNS) for text in texts]


def hits_by_chance(seed):
    caches = [small_cache(CACHE_TOKENS // 16, 16, eviction="adaptive") for _ in range(2)]
    rng = random.Random(seed)
    return sum(run(rng.choice(caches), prompt) for prompt in turns())


def test_routing_beats_chance(fleet):
    assert "A request can have up to 2,048 tokens" in fleet.log
    with fleet.client() as client:
        for prompt in turns():
            client.completions.create(**greedy(prompt, 1))
    routed = fleet.metric("vllm:prefix_cache_hits_total")
    assert min(fleet.metric("vllm:prompt_tokens_total", engine=rank) for rank in "01") > 0
    by_chance = statistics.mean(map(hits_by_chance, range(10)))
    print(f"of {sum(map(len, turns()))} tokens, {routed} hit when routed and {by_chance} by chance")
    assert routed >= 1.5 * by_chance > 0


def test_streams_errors_and_drops_pass_the_proxy(fleet, stock):
    prompts = [random_tokens(20, seed) for seed in range(9)]
    asyncio.run(
        drop_a_third(fleet, prompts, [stock_greedy(stock, prompt, 6) for prompt in prompts], 6)
    )
    fleet.wait_until_idle()
    assert fleet.metric("vllm:request_success_total", finished_reason="abort") == 3
    bodies = [{"model": "tiny", "prompt": [999], "stream": True}, {"model": "x", "prompt": [1]}]
    assert [fleet.ask("/v1/completions", body)[0] for body in bodies] == [400, 404]
    assert fleet.ask("/v1/models", headers={"Authorization": ""})[0] == 401
    assert b'"tiny"' in fleet.ask("/v1/models")[1]


def test_slow_and_large_bodies_hold_up_nobody(fleet, stock):
    prompt = random_tokens(100, 50)
    body = json.dumps({"model": "tiny", "prompt": prompt, "max_tokens": 2, "temperature": 0})
    body = body.replace("{", '{"return_token_ids": true,' + " " * 300_000).encode()
    with ExitStack() as stack:  # Ray has two routing tasks for each replica.
        begun = [
            stack.enter_context(
                closing(fleet.begin("/v1/completions", body[:9], {"Content-Length": len(body)}))
            )
            for _ in range(6)
        ]
        assert fleet.ask("/v1/completions", body * 9)[0] == 413
        by_header = {"Authorization": "", "x-api-key": KEY}
        assert fleet.ask("/v1/completions", body, by_header)[0] == 200
        begun[0].send(body[9:])
        answer = json.load(begun[0].getresponse())
    assert answer["choices"][0]["token_ids"] == stock_greedy(stock, prompt, 2)
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 96


def test_the_turns_of_a_name_stay_on_one_replica(fleet):
    before = fleet.metric("vllm:prompt_tokens_total", engine="0")
    with fleet.client() as client:
        for seed in range(12):  # These are too short to be routed by their prefixes.
            client.completions.create(**greedy(random_tokens(20, seed), 1, prompt_cache_key="a"))
    assert fleet.metric("vllm:prompt_tokens_total", engine="0") - before in (0, 240)


def test_the_tokenizer_answers_through_the_proxy(fleet, tokenizer):
    chat = [{"role": "user", "content": "Hello"}]
    tokens = json.loads(fleet.ask("/tokenize", {"messages": chat})[1])["tokens"]
    text = json.loads(fleet.ask("/detokenize", {"tokens": tokens})[1])["prompt"]
    assert text == tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert fleet.ask("/tokenizer_info")[0] == 200
    assert fleet.ask("/detokenize", {"tokens": [10**6]})[0] == 400


def test_messages_responses_and_their_diagnostics_pass_the_proxy(fleet):
    url, user = fleet.url.removesuffix("/v1"), [{"role": "user", "content": "Why? " * 40}]
    with anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0) as client:
        request = {"model": "tiny", "messages": user}
        first = client.messages.create(max_tokens=1, system="A", **request)
        counted = client.messages.count_tokens(system="A", **request)
        assert counted.input_tokens == first.usage.input_tokens
        request |= {"max_tokens": 2, "diagnostics": {"previous_message_id": first.id}}
        for system in "BCDE":  # New prompts spread over the replicas.
            marked = [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}]
            with client.messages.stream(system=marked, **request) as events:
                answer = events.get_final_message()
            assert answer.diagnostics.cache_miss_reason.type == "system_changed"
            assert answer.usage.cache_creation_input_tokens == 16
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            client.messages.count_tokens(model="x", messages=user)
    for key, kind in (KEY, "cache_hit"), (OTHER_KEY, "comparison_response_not_found"):
        options = {"prompt_cache_options": {"comparison_response_id": first.id}}
        with fleet.client(key=key) as client:
            response = client.responses.create(
                model="tiny", instructions="A", input=user, max_output_tokens=1, **options
            )
        assert response.prompt_cache_diagnostics.type == kind


@pytest.mark.parametrize("seed", [100, 200])
def test_a_conversation_is_named_and_ended_through_the_proxy(fleet, seed):
    def hit_in_memory(number, name=None):
        """The long shared start keeps these prompts on one replica."""
        before = fleet.metric("vllm:prefix_cache_hits_total")
        prompt = random_tokens(1280, seed) + random_tokens(321, seed + 1 + number)
        client.completions.create(**greedy(prompt, 1, prompt_cache_key=name))
        return fleet.metric("vllm:prefix_cache_hits_total") - before

    with fleet.client() as client:
        for number in range(6):  # They fill the pool.
            hit_in_memory(number)
        hit_in_memory(6, "kept")
        hit_in_memory(7, "ended")
        client.post("/end_conversation", body={"conversation": "ended"}, cast_to=object)
        hit_in_memory(8)
        assert hit_in_memory(6, "kept") == 1600
        assert 1280 <= hit_in_memory(7, "ended") < 1400
    held = [sample for sample in fleet.samples() if sample.name == "kvgrove:num_conversations_held"]
    assert sorted(sample.labels["engine"] for sample in held) == ["0", "1"]


def test_requests_succeed_and_hit_the_store_after_a_replica_is_killed(fleet, stock):
    children = psutil.Process(fleet.process.pid).children(recursive=True)
    replicas = [child for child in children if ":kvgrove:Engine" in " ".join(child.cmdline())]
    assert len(replicas) == 2
    body = {"model": "tiny", "prompt": [1], "max_tokens": 1400, "ignore_eos": True, "stream": True}
    with ExitStack() as stack:

        def on_each_replica(body):
            return [
                stack.enter_context(closing(fleet.begin("/v1/completions", body))) for _ in replicas
            ]

        streams = [connection.getresponse() for connection in on_each_replica(body)]
        replicas[0].suspend()
        waiting = on_each_replica({"model": "tiny", "prompt": [1]})
        select.select([connection.sock for connection in waiting], [], [], 5)
        replicas[0].kill()
        assert [connection.getresponse().status for connection in waiting] == [200, 200]
        ends = [stream.read().split(b"\n\n")[-3:] for stream in streams]
    assert sorted(b"has died" in last for last, *_ in ends) == [False, True]
    assert [end[1:] for end in ends] == [[b"data: [DONE]", b""]] * 2
    with fleet.client() as client:
        for prompt in turns()[-CONVERSATIONS:]:
            answer = client.completions.create(**greedy(prompt, 2))
            assert answer.choices[0].token_ids == stock_greedy(stock, prompt, 2)
            assert answer.usage.prompt_tokens_details.cached_tokens >= 384
    assert fleet.metric("vllm:external_prefix_cache_hits_total") > 0
    with fleet.client(key=OTHER_KEY) as client:
        answer = client.completions.create(**greedy(prompt, 1))
        assert answer.usage.prompt_tokens_details.cached_tokens == 0
    assert fleet.ask("/health")[0] == 200


async def test_sigterm_ends_requests_flushes_and_leaves_no_process(fleet, folder):
    children = psutil.Process(fleet.process.pid).children(recursive=True)
    prompt = random_tokens(100, 99)
    body = {"model": "tiny", "prompt": prompt, "max_tokens": 1900, "n": 64}
    with closing(fleet.begin("/v1/completions", body)) as connection:
        eventually(lambda: fleet.metric("vllm:num_requests_running"))
        fleet.process.terminate()
        assert connection.getresponse().status == 503
    assert fleet.process.wait(120) == 0
    alive = psutil.wait_procs(children, timeout=30)[1]
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    options = {"cache": kg.CacheConfig(max_tokens=256), "stores": [kg.ValkeyStore(fleet.store_url)]}
    engine = kg.Engine.from_pretrained(folder, device="cpu", dtype="float32", **options)
    async with serving(engine, api_key=KEY) as client:
        assert await client.cached(KEY, prompt) == 96


@pytest.mark.slow
def test_a_prefill_replica_computes_the_prompts_for_as_long_as_it_lives(folder, stock):
    def ask(prompt):
        answer = client.completions.create(**greedy(prompt, 4))
        assert answer.choices[0].token_ids == stock_greedy(stock, prompt, 4)
        return answer.usage.prompt_tokens_details.cached_tokens

    flags = "--replicas", 1, "--prefill-replicas", 1, "--cache-tokens", CACHE_TOKENS
    with Server(folder, *flags) as server, server.client() as client:
        assert [ask(random_tokens(length, 0)) for length in (100, 200)] == [96, 192]
        assert server.metric("vllm:prompt_tokens_total", engine="prefill-0") == 300
        assert server.metric("vllm:external_prefix_cache_hits_total", engine="0") == 192
        assert server.ask("/v1/completions", {"model": "other", "prompt": [1]})[0] == 404
        server.wait_until_idle()
        children = psutil.Process(server.process.pid).children(recursive=True)
        [prefiller] = [child for child in children if ":Prefill" in " ".join(child.cmdline())]
        prefiller.kill()
        ask(random_tokens(100, 1))


@pytest.mark.parametrize("is_remote", [False, True])
async def test_one_engine_prefills_for_another(is_remote, folder, stock, tokenizer, capsys):
    with ValkeyServer() if is_remote else nullcontext() as valkey:
        await disaggregated.main(str(folder), valkey and valkey.url, "float32")
    chat = [{"role": "system", "content": disaggregated.SYSTEM}]
    chat += [{"role": "user", "content": "How do bees make honey?"}]
    prompt = tokenizer.apply_chat_template(chat, return_dict=False)
    report, text = capsys.readouterr().out.split("\n", 1)
    assert f"got {(len(prompt) - 1) // 16 * 16} of {len(prompt)} tokens" in report
    assert text == tokenizer.decode(stock_greedy(stock, prompt, 24)) + "\n"
