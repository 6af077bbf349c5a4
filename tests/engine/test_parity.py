"""Greedy output in float32 equals stock transformers', token for token."""

import asyncio

import pytest
import torch
import transformers

import kvgrove as kg
from tests.support import greedy, random_tokens, until
from tests.tiny import stock_greedy, tiny_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


def engine_for(model, max_tokens=2048, **scheduler):
    cache = kg.CacheConfig(max_tokens=max_tokens)
    return kg.Engine.from_pretrained(model, cache=cache, scheduler=kg.SchedulerConfig(**scheduler))


async def answers(engine, prompts, max_tokens):
    results = await asyncio.gather(
        *(engine.generate(prompt, greedy(max_tokens)) for prompt in prompts)
    )
    assert engine.cache.stats().live_blocks == 0
    return [result.outputs[0].token_ids for result in results]


async def check_every_way(model, prompts, max_tokens, small_pool):
    expected = [stock_greedy(model, prompt, max_tokens) for prompt in prompts]
    async with engine_for(model) as engine:
        for cached_tokens in 0, len(prompts[0]) - 1:
            result = await engine.generate(prompts[0], greedy(max_tokens))
            assert (result.outputs[0].token_ids, result.cached_tokens) == (
                expected[0],
                cached_tokens,
            )
        engine.cache.reset()
        assert await answers(engine, prompts, max_tokens) == expected
    async with engine_for(model, small_pool, max_step_tokens=13) as engine:
        assert await answers(engine, prompts, max_tokens) == expected
        assert engine.stats().preemptions > 0


@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gpt2"])
async def test_tiny_models(device, family):
    shared = random_tokens(37, seed=0)
    prompts = [shared + random_tokens(count, seed=count) for count in (1, 11, 27)] + [
        [5],
        shared[:16],
    ]
    await check_every_way(tiny_model(family).to(device), prompts, 40, small_pool=128)


@pytest.mark.weights
@pytest.mark.parametrize("name", [SMOL, GPT2])
async def test_real_models(device, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    opening = "The history of the city begins with a small fishing village on the river, which"
    texts = [f"{opening} grew", f"{opening} was burnt down in the", "Once upon a time there was"]
    await check_every_way(model, [tokenizer.encode(text) for text in texts], 18, small_pool=64)


@pytest.mark.weights
async def test_a_chat_ends_with_the_models_own_eos(device):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    expected = stock_greedy(model, prompt, 40)
    async with kg.Engine.from_pretrained(SMOL, device=device, dtype=torch.float32) as engine:
        result = await engine.generate(chat, greedy(40))
    output = result.outputs[0]
    assert (output.token_ids, output.finish_reason) == (expected, "stop")
    assert output.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert result.prompt_tokens == len(prompt)


async def test_the_models_context_limits_prompts_and_output(device):
    model = tiny_model("gpt2", max_position_embeddings=64).to(device)
    prompt = random_tokens(65, seed=0)
    async with engine_for(model) as engine:
        with pytest.raises(kg.RequestTooLargeError, match=r"65 tokens.*context.* 64"):
            await engine.generate(prompt)
        output = (await engine.generate(prompt[:60], greedy(None))).outputs[0]
    assert (output.token_ids, output.finish_reason) == (
        stock_greedy(model, prompt[:60], 4),
        "length",
    )


async def test_prompt_logprobs_are_complete_on_a_hit_chunked_and_preempted(device):
    model, prompt = tiny_model("llama").to(device), random_tokens(117, seed=0)
    with torch.no_grad():
        stock = model(torch.tensor([prompt], device=device)).logits[0, :-1].log_softmax(-1)
    options = greedy(30, prompt_logprobs=2)

    def check(result):
        assert result.prompt_logprobs[0] is None
        expected = stock[range(116), prompt[1:]].tolist()
        assert result.prompt_logprobs[1:] == pytest.approx(expected, abs=1e-3)
        assert list(map(list, result.prompt_top_logprobs[1:])) == stock.topk(2).indices.tolist()
        assert result.outputs[0].token_ids == stock_greedy(model, prompt, 30)

    async with engine_for(model) as engine:
        await engine.generate(prompt, greedy(1))
        check(await engine.generate(prompt, options))
    # The first request's output outgrows the pool while the second is still in its prompt.
    async with engine_for(model, 160, max_step_tokens=4) as engine:
        _, result = await asyncio.gather(
            engine.generate([1, 2], greedy(60)), engine.generate(prompt, options)
        )
        check(result)
        assert engine.stats().preemptions > 0


@pytest.mark.parametrize("running", ["continue", "recompute"])
async def test_after_new_weights_nothing_old_is_served(device, running):
    old, new = (tiny_model("llama", seed=seed).to(device) for seed in (0, 1))
    prompt = random_tokens(40, seed=0)
    before = stock_greedy(old, prompt, 200)
    async with engine_for(old) as engine, engine.stream(prompt, greedy(200)) as stream:
        await until(lambda: engine.stats().steps > 2)
        async with engine.paused():
            count = engine.stats().steps
            await engine.update_weights(new.state_dict().items(), model_id="v2", running=running)
        deltas = [delta async for delta in stream]
        tokens = [token for delta in deltas for token in delta.token_ids]
        assert tokens[:count] == before[:count]
        assert [delta.model_id == "v2" for delta in deltas] == [at >= count for at in range(200)]
        if running == "recompute":
            assert tokens[count:][:20] == stock_greedy(new, prompt + tokens[:count], 20)

        result = await engine.generate(prompt, greedy(20))
        assert result.outputs[0].token_ids == stock_greedy(new, prompt, 20)
        assert result.cached_tokens == (39 if running == "recompute" else 0)


@pytest.mark.parametrize("running", ["continue", "recompute"])
@pytest.mark.parametrize("decoding", [greedy(60), kg.BeamSearch(width=2, max_tokens=60)])
async def test_a_result_names_all_the_weights_that_it_ran_under(decoding, running):
    model, prompt = tiny_model("llama"), random_tokens(10, seed=0)
    cache = kg.CacheConfig(max_tokens=512)
    async with kg.Engine.from_pretrained(model, cache=cache, model_id="v1") as engine:
        early = asyncio.create_task(engine.generate(prompt, decoding))
        await engine.generate(prompt, greedy(2))
        async with engine.paused():
            waiting = asyncio.create_task(engine.generate(prompt, decoding))
            await until(lambda: engine.stats().waiting)
            await engine.update_weights(model, model_id="unused", running=running)
            await engine.update_weights(model, model_id="v2", running=running)
        results = await asyncio.gather(early, waiting)
    names = [(result.earlier_model_ids, result.model_id) for result in results]
    assert names == [(("v1",), "v2"), ((), "v2")]


async def test_new_weights_can_be_passed_by_keyword(device):
    old, new = (tiny_model("llama", seed=seed).to(device) for seed in (0, 1))
    prompt = random_tokens(40, seed=0)
    async with engine_for(old) as engine:
        await engine.update_weights(named_tensors=new.state_dict(), model_id="v2")
        result = await engine.generate(prompt, greedy(10))
    assert result.outputs[0].token_ids == stock_greedy(new, prompt, 10)


async def test_wrong_weights_change_nothing(device):
    model, prompt = tiny_model("llama").to(device), random_tokens(40, seed=0)
    expected = stock_greedy(model, prompt, 10)
    zeros = [(name, torch.zeros_like(tensor)) for name, tensor in model.state_dict().items()]
    async with engine_for(model) as engine:
        await engine.generate(prompt, greedy(1))
        with pytest.raises(kg.InvalidArgumentError, match="no_such_weight"):
            await engine.update_weights([*zeros, ("no_such_weight", torch.ones(1))], model_id="v2")
        result = await engine.generate(prompt, greedy(10))
        assert (result.outputs[0].token_ids, result.cached_tokens) == (expected, 39)
        assert engine.cache.model_id != "v2"
