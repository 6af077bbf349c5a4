"""An adapter that is copied out of a live PEFT model equals the one that the model saves."""

import asyncio
import warnings

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import kvgrove as kg
from tests.adapters.support import RANK_BYTES, check, engine_for
from tests.models.trained import assert_untouched, lora, trained
from tests.support import greedy, random_tokens
from tests.tiny import tiny_model

peft = pytest.importorskip("peft")

PROMPT = random_tokens(20, seed=0)
KINDS = {
    "plain": ("llama", {}),
    "dora": ("llama", {"use_dora": True}),
    "patterns": ("llama", {"use_rslora": True, "alpha_pattern": {"v_proj": 3}}),
    "all linear": ("llama", {"target_modules": "all-linear"}),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "saved modules": ("llama", {"modules_to_save": ["lm_head", "norm"]}),
    "tokens": ("llama", {"trainable_token_indices": PROMPT[-2:]}),
    "experts": ("qwen2_moe", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
}

ONLY_EXPERTS = KINDS["experts"][1] | {"target_modules": []}


def move(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data *= 1.5


@pytest.mark.parametrize("kind", KINDS)
async def test_a_live_adapter_is_the_saved_one(kind, tmp_path):
    family, options = KINDS[kind]
    stock = tiny_model(family)
    model = trained(stock, lora(**options), other=lora(r=2))
    with warnings.catch_warnings(action="ignore"):
        model.save_pretrained(tmp_path, save_embedding_layers=kind == "embeddings")
    with model.disable_adapter():
        engine = engine_for(model)
    async with engine:
        await check(engine, None, stock, PROMPT)
        with assert_untouched(model):
            await engine.load_adapter("live", model)
        await engine.load_adapter("saved", tmp_path)
        assert engine.adapters.keys["live"] == engine.adapters.keys["saved"]
        await check(engine, "live", model, PROMPT)


async def test_wrappers_and_the_adapters_name_do_not_count():
    stock = tiny_model("llama")
    model = trained(stock, lora(r=2), policy=lora(modules_to_save=["norm"]))
    model.set_adapter("policy")
    async with engine_for(stock) as engine:
        await engine.load_adapter("plain", model)
        await check(engine, "plain", model, PROMPT)
        await engine.load_adapter("inner", model.get_base_model())
        layers = model.get_base_model().model.layers
        layers[0] = torch.compile(checkpoint_wrapper(layers[0]), backend="eager")
        await engine.load_adapter("wrapped", torch.compile(model, backend="eager"))
        assert len(set(engine.adapters.keys.values())) == 1


async def test_the_adapter_is_copied_when_the_call_begins():
    stock = tiny_model("llama")
    model = trained(stock, lora())
    async with engine_for(stock) as engine:
        loading = asyncio.create_task(engine.load_adapter("policy", model))
        await asyncio.sleep(0)
        move(model)
        await loading
        await check(engine, "policy", trained(stock, lora()), PROMPT)


async def test_a_live_adapter_outlasts_its_eviction():
    stock = tiny_model("llama")
    models = [trained(stock, lora(), seed) for seed in range(3)]
    async with engine_for(stock, host_bytes=4 * RANK_BYTES) as engine:
        for seed in range(3):
            await engine.load_adapter(str(seed), trained(stock, lora(), seed))
        await asyncio.gather(*(check(engine, str(n), models[n], PROMPT) for n in (0, 1, 2, 0)))
        assert engine.adapters.used_host_bytes == 4 * RANK_BYTES


async def test_results_tell_adapters_of_one_name_apart():
    stock = tiny_model("llama")
    model = trained(stock, lora())
    async with engine_for(stock) as engine:
        await engine.load_adapter("policy", model)
        old = engine.adapters.keys["policy"]
        async with engine.stream(PROMPT, greedy(4), adapter="policy") as stream:
            move(model)
            await engine.load_adapter("policy", model)
            assert (await stream.result()).adapter_id == old
        result = await check(engine, "policy", model, PROMPT)
        assert old != result.adapter_id == engine.adapters.keys["policy"]
        assert (await engine.generate(PROMPT, greedy(1))).adapter_id is None


async def test_what_a_folder_could_not_say_is_refused():
    stock = tiny_model("llama")
    async with engine_for(stock) as engine:

        async def refused(model, cause):
            with pytest.raises(kg.UnsupportedAdapterError, match=cause):
                await engine.load_adapter("a", model)

        await refused(stock, "no adapter")
        await refused(trained(stock, peft.LoHaConfig(target_modules=["q_proj"])), "LOHA")
        model = trained(stock, lora(), other=lora())
        with peft.helpers.rescale_adapter_scale(model, 0.5):
            await refused(model, "scales the adapter by 1")
        model.base_model.set_adapter(["default", "other"])
        await refused(model, "one active adapter")
        model = trained(stock, lora(target_modules=["embed_tokens"]))
        model.merge_adapter()
        await refused(model, "unmerge")
        assert engine.adapters.names == []


@pytest.mark.parametrize(
    ("family", "targets", "dtype", "quantization"),
    [
        ("llama", {}, torch.float32, None),
        ("llama", {}, torch.bfloat16, None),
        ("llama", {}, torch.float32, "int8"),
        ("llama", {}, torch.bfloat16, "int8"),
        ("gpt2", {"target_modules": ["c_attn"]}, torch.float32, None),
        ("gpt2", {"target_modules": ["c_attn"]}, torch.float32, "int8"),
        ("qwen2_moe", ONLY_EXPERTS, torch.float32, None),
        ("gpt_oss", ONLY_EXPERTS, torch.float32, None),
        ("gpt_oss", ONLY_EXPERTS, torch.float32, "int8"),
    ],
)
def test_an_adapter_that_would_count_twice_is_refused(family, targets, dtype, quantization):
    model = trained(tiny_model(family), lora(**targets))
    with kg.LLM.from_pretrained(model, dtype=dtype, quantization=quantization) as llm:
        with pytest.raises(kg.UnsupportedAdapterError, match="count twice"):
            llm.load_adapter("policy", model)
        assert llm.adapters.names == []
        with model.disable_adapter():
            llm.update_weights(named_tensors=model)
        for _ in range(2):
            llm.load_adapter("policy", model)
            (result,) = llm.generate([PROMPT], greedy(1), adapter="policy", progress=False)
        assert result.adapter_id == llm.adapters.keys["policy"]


def test_an_8_bit_engine_knows_its_base_in_a_coarser_dtype():
    stock = tiny_model("llama")
    with kg.LLM.from_pretrained(stock, quantization="int8") as llm:
        llm.load_adapter("policy", trained(stock.bfloat16(), lora(target_modules="all-linear")))
        with pytest.raises(kg.UnsupportedAdapterError, match="not the adapter's base"):
            llm.load_adapter("other", trained(tiny_model("llama", seed=1).bfloat16(), lora()))
        assert llm.adapters.names == ["policy"]


def test_an_engine_that_runs_the_layers_of_peft_says_so():
    model = trained(tiny_model("llama"), lora())
    with (
        kg.LLM.from_pretrained(model, share_weights=True) as llm,
        pytest.raises(kg.UnsupportedAdapterError, match="disable_adapter"),
    ):
        llm.load_adapter("policy", model)
