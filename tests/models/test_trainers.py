"""An engine takes a trainer's module as it is, answers as that does, and leaves it unchanged."""

import copy
import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import kvgrove as kg
from tests.models.answers import PROMPT, assert_answers_as, new_engine
from tests.models.trained import assert_untouched, lora, trained
from tests.support import greedy
from tests.tiny import tiny_model

peft = pytest.importorskip("peft")
accelerate = pytest.importorskip("accelerate")


@pytest.fixture(scope="module", autouse=True)
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def layers_of(model):
    return next(part for name, part in model.named_modules() if name.endswith("model.layers"))


def each_layer(wrap):
    def apply(model):
        layers = layers_of(model)
        for index, layer in enumerate(layers):
            layers[index] = wrap(layer)
        return model

    return apply


def compiled(model):
    return torch.compile(model, backend="eager")


def compiled_in_place(model):
    model.compile(backend="eager")
    return model


def compiled_forward(model):
    model.forward = compiled(model.forward)
    return model


def compiled_by_region(model):
    return accelerate.utils.compile_regions(model, backend="eager")


def mixed_precision(model):
    return accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(model)


def checkpointed(model):
    model.activation_checkpointing_enable()
    model.enable_input_require_grads()
    model.config.use_cache = False
    return model


def with_trl_head(model):
    inner = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    pytest.importorskip("trl.trainer.utils").add_fused_lm_head(inner, temperature=0.5)
    return model


DDP = torch.nn.parallel.DistributedDataParallel
WRAPPERS = {
    "none": [],
    "ddp": [DDP],
    "compile": [compiled],
    "compile in place": [compiled_in_place, each_layer(compiled_forward)],
    "compile by region": [compiled_by_region],
    "trl": [with_trl_head, checkpointed, mixed_precision],
    "all": [each_layer(checkpoint_wrapper), each_layer(compiled), mixed_precision, DDP, compiled],
    "ddp around compile": [compiled, DDP],
}


def wrapped(model, name):
    model = copy.deepcopy(model)
    for wrap in WRAPPERS[name]:
        model = wrap(model)
    return model.train()


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("wrappers", WRAPPERS)
async def test_a_wrapped_module_loads_and_updates(wrappers, has_lora):
    first, second = (
        tiny_model("llama", seed=seed, attention_dropout=0.5, tie_word_embeddings=True)
        for seed in (0, 1)
    )
    if has_lora:
        first, second = (trained(model, lora(lora_dropout=0.5)) for model in (first, second))
    old, new = wrapped(first, wrappers), wrapped(second, wrappers)
    with assert_untouched(old), assert_untouched(new):
        async with new_engine(old) as engine:
            await assert_answers_as(engine, first)
            await engine.update_weights(new)
            await assert_answers_as(engine, second)
            await engine.update_weights(old.named_parameters())
            await assert_answers_as(engine, first)
            if has_lora:
                with pytest.raises(kg.InvalidArgumentError, match="pass the module itself"):
                    await engine.update_weights(new.state_dict())
            else:
                await engine.update_weights(new.state_dict())
                await assert_answers_as(engine, second)


async def test_a_wrapped_module_hits_the_blocks_of_the_plain_one(tmp_path):
    model = tiny_model("llama")
    async with new_engine(model, tmp_path) as engine:
        await engine.generate(PROMPT, greedy(1))
    async with new_engine(wrapped(model, "all"), tmp_path) as engine:
        assert await assert_answers_as(engine, model) == 32


async def test_a_users_patch_stays_under_the_wrappers_and_follows_an_update():
    def patched(seed):
        model = tiny_model("llama", seed=seed)
        layer, forward = model.model.layers[0], model.model.layers[0].forward
        layer.mlp = checkpoint_wrapper(layer.mlp)
        layer.forward = lambda *args, **kwargs: 2 * forward(*args, **kwargs)
        return model

    async with new_engine(DDP(mixed_precision(patched(0)))) as engine:
        await assert_answers_as(engine, patched(0))
        await engine.update_weights(tiny_model("llama", seed=1))
        await assert_answers_as(engine, patched(1))


def test_a_hook_on_a_wrapper_is_refused():
    model = DDP(tiny_model("llama"))
    model.register_forward_hook(lambda *call: call[2])
    with pytest.raises(kg.UnsupportedModelError, match="put the hook on the module inside"):
        new_engine(model)


LINEARS = {"target_modules": ["q_proj", "v_proj", "down_proj"]}
METHODS = {
    "dora": ("llama", lora(use_dora=True)),
    "rslora": ("llama", lora(use_rslora=True, rank_pattern={"v_proj": 2})),
    "bias": ("gpt2", lora(target_modules=["c_attn"], fan_in_fan_out=True, bias="all")),
    "lora_bias": ("gpt2", lora(target_modules=["c_attn"], fan_in_fan_out=True, lora_bias=True)),
    "embeddings": ("llama", lora(target_modules=["embed_tokens", "lm_head"])),
    "dora on embeddings": ("llama", lora(target_modules=["embed_tokens"], use_dora=True)),
    "scaled embeddings": ("gemma3_text", lora(target_modules=["embed_tokens"])),
    "saved modules": ("llama", lora(modules_to_save=["lm_head", "input_layernorm"])),
    "tokens": ("llama", lora(trainable_token_indices=PROMPT[-3:])),
    "experts": ("qwen2_moe", lora(target_parameters=["experts.gate_up_proj", "experts.down_proj"])),
    "pissa": ("llama", lora(init_lora_weights="pissa")),
    "only tokens": ("llama", peft.TrainableTokensConfig(token_indices=PROMPT[-3:])),
    "adalora": ("llama", peft.AdaLoraConfig(total_step=10, **LINEARS)),
    "ia3": ("llama", peft.IA3Config(feedforward_modules=["down_proj"], **LINEARS)),
    "loha": ("llama", peft.LoHaConfig(**LINEARS)),
    "lokr": ("llama", peft.LoKrConfig(**LINEARS)),
    "oft": ("llama", peft.OFTConfig(oft_block_size=8, **LINEARS)),
    "vera": ("llama", peft.VeraConfig(r=8, **LINEARS)),
}


@pytest.mark.parametrize("method", METHODS)
async def test_a_peft_model_gives_its_own_answers(method):
    family, config = METHODS[method]
    model = trained(tiny_model(family), config)
    with assert_untouched(model):
        async with new_engine(tiny_model(family)) as engine:
            with pytest.raises(AssertionError):
                await assert_answers_as(engine, model)
            await engine.update_weights(model)
            await assert_answers_as(engine, model)


@contextmanager
def both_active(model):
    model.base_model.set_adapter(["default", "other"])
    yield


@contextmanager
def merged(model):
    model.merge_adapter()
    yield


@contextmanager
def merged_and_switched(model):
    model.merge_adapter(["other"])
    yield


@contextmanager
def merged_and_disabled(model):
    model.merge_adapter()
    with model.disable_adapter():
        yield


@contextmanager
def rescaled(model):
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        yield


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize(
    "state",
    [
        *(both_active, merged, merged_and_switched, merged_and_disabled, rescaled),
        peft.PeftModel.disable_adapter,
    ],
)
async def test_the_state_of_the_adapters_counts(state, use_dora):
    saving = lora(use_dora=use_dora, modules_to_save=None if state is both_active else ["norm"])
    model = trained(tiny_model("llama"), saving, other=lora(r=2, use_dora=use_dora))
    async with new_engine(tiny_model("llama", seed=1)) as engine:
        with state(model):
            with assert_untouched(model):
                await engine.update_weights(model)
            await assert_answers_as(engine, model)


@pytest.mark.parametrize("method", ["embeddings", "saved modules", "tokens"])
async def test_an_adapter_may_untie_the_embeddings_only_of_an_engine_made_from_it(method):
    stock = tiny_model("llama", tie_word_embeddings=True)
    first, second = (trained(stock, METHODS[method][1], seed) for seed in (0, 1))
    async with new_engine(first) as engine:
        await assert_answers_as(engine, first)
        await engine.update_weights(second)
        await assert_answers_as(engine, second)
    async with new_engine(stock) as engine:
        if method == "tokens":  # PEFT keeps these tied.
            await engine.update_weights(first)
            await assert_answers_as(engine, first)
        else:
            with pytest.raises(kg.InvalidArgumentError, match="does not tie them"):
                await engine.update_weights(first)
            await assert_answers_as(engine, stock)


async def test_adapters_in_a_transformers_model_are_merged_too():
    model = tiny_model("llama", seed=1)
    model.add_adapter(lora(init_lora_weights=False))
    async with new_engine(tiny_model("llama")) as engine:
        with assert_untouched(model):
            await engine.update_weights(model)
        await assert_answers_as(engine, model.eval())


async def test_an_engine_that_shares_weights_runs_the_layers_of_peft():
    model = trained(tiny_model("llama"), lora(), other=lora())
    trainer = DDP(model)
    async with new_engine(trainer, share_weights=True) as engine:
        await assert_answers_as(engine, model)
        layers_of(model)[0].self_attn.v_proj.lora_B["default"].weight.data *= 3
        with pytest.raises(kg.ModelError, match="call update_weights"):
            await engine.generate(PROMPT, greedy(1))
        await engine.update_weights(trainer)
        await assert_answers_as(engine, model)
        await engine.update_weights(trainer.state_dict())
        model.set_adapter("other")
        with pytest.raises(kg.InvalidArgumentError, match="other adapters active"):
            await engine.update_weights(trainer)


async def test_a_hook_on_an_adapted_layer_stays():
    model = trained(tiny_model("llama"), lora())
    layers_of(model)[0].self_attn.v_proj.register_forward_hook(lambda *call: -call[2])
    async with new_engine(model) as engine:
        await assert_answers_as(engine, model)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
        (peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1), "ADAPTION_PROMPT"),
        (lora(task_type="CAUSAL_LM", alora_invocation_tokens=[3]), "ALora"),
    ],
)
async def test_an_adapter_that_is_more_than_weights_is_refused(config, cause):
    stock = tiny_model("llama")
    model = trained(tiny_model("llama", seed=1), config)
    with pytest.raises(kg.UnsupportedAdapterError, match=cause):
        new_engine(model)
    async with new_engine(stock) as engine:
        with pytest.raises(kg.UnsupportedAdapterError, match=cause):
            await engine.update_weights(model)
        await assert_answers_as(engine, stock)


async def test_a_module_must_have_all_of_the_models_layers():
    stock = tiny_model("llama")
    async with new_engine(stock) as engine:
        with pytest.raises(kg.InvalidArgumentError, match=r"lacks .* model\.layers\.1"):
            await engine.update_weights(tiny_model("llama", seed=1, num_hidden_layers=1))
        await assert_answers_as(engine, stock)


async def test_a_module_under_the_first_fsdp_is_refused_and_its_state_dict_is_not():
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = tiny_model("llama", seed=1)
    with warnings.catch_warnings(action="ignore"):
        flat = FullyShardedDataParallel(copy.deepcopy(model), device_id=torch.device("cpu"))
        async with new_engine(tiny_model("llama")) as engine:
            for source in flat, flat.named_parameters():
                with pytest.raises(kg.InvalidArgumentError, match=r"flat"):
                    await engine.update_weights(source)
            await engine.update_weights(flat.state_dict())
            await assert_answers_as(engine, model)


@pytest.mark.slow
def test_two_ranks_gather_their_shards(tmp_path):
    command = [sys.executable, "-m", "tests.models.sharded", str(tmp_path)]
    root = Path(__file__).parents[2]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=root) for rank in range(2)]
    try:
        assert [rank.wait(timeout=180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


@pytest.mark.parametrize(
    "setting",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        {"hidden_act": "relu"},
        {"rms_norm_eps": 0.1},
        {"num_attention_heads": 8, "num_key_value_heads": 4},
    ],
    ids=lambda setting: next(iter(setting)),
)
async def test_another_model_with_the_same_shapes_is_refused(setting):
    stock, other = tiny_model("llama"), tiny_model("llama", seed=1, **setting)
    async with new_engine(stock) as engine:
        for source in other, other.named_parameters(), torch.nn.DataParallel(other):
            with pytest.raises(kg.InvalidArgumentError, match=next(iter(setting))):
                await engine.update_weights(source)
        await assert_answers_as(engine, stock)
        training = tiny_model("llama", seed=1, use_cache=False, attention_dropout=0.1)
        await engine.update_weights(training)
        await assert_answers_as(engine, training)


async def test_an_engine_can_be_made_under_autocast():
    stock = tiny_model("llama")
    with torch.autocast("cpu"):
        engine = new_engine(stock)
        assert torch.is_autocast_enabled("cpu")
    async with engine:
        await assert_answers_as(engine, stock)
