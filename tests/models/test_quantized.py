"""Quantized checkpoints give the answers of transformers' own run of them.

`every_format.py` runs the first test on further formats and families.
"""

import asyncio
import json
import shutil
import sys
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations import finegrained_fp8

import kvgrove as kg
from kvgrove.models import quantization
from kvgrove.models.loader import load
from tests.images.tiny import picture, stock_answers, tiny_image_model, tiny_processor, user
from tests.models import quantized
from tests.models.quantized import FP8_KV, SIZES, logprobs_by_token, stock
from tests.support import greedy, random_tokens
from tests.tiny import tiny_model

for library in "bitsandbytes", "compressed_tensors", "torchao":
    pytest.importorskip(library)

PROMPTS = [random_tokens(9, seed=seed) for seed in range(6)]
FP8 = torch.float8_e4m3fn
ONLY_WEIGHTS = ("fp8", "ct-w4a16", "ct-w8a16", "ct-mxfp4", "ao-fp8")
"""These formats round no activations."""


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda name: quantized.save(name, tmp_path_factory.mktemp(name)))


def new_engine(source, store=None, kv_dtype=None, kv_scales=None, **options):
    config = kg.CacheConfig(
        max_tokens=512, tokens_per_block=4, kv_dtype=kv_dtype, kv_scales=kv_scales
    )
    stores = [kg.DiskStore(store, "8MiB")] if store else []
    options = {"device": "cpu", "dtype": torch.float32} | options
    return kg.Engine.from_pretrained(source, cache=config, stores=stores, **options)


async def ask(engine, **options):
    """Ask all prompts in one batch."""
    decoding = greedy(2, logprobs=0)
    return await asyncio.gather(*(engine.generate(one, decoding, **options) for one in PROMPTS))


class Oracle:
    """Compares answers with a stock model's.

    Where activations are rounded, a last bit now and then tips one over, after which the sequence
    differs by the format's own noise. So half of the answers must be exact, and all must be near.
    Where none are rounded, pass `exact=len(PROMPTS)`.
    """

    def __init__(self, model, by_token=False, exact=3):
        def at_once(tokens):
            with torch.no_grad():
                return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)

        self._exact = exact
        self._logprobs = cache((lambda x: logprobs_by_token(model, x)) if by_token else at_once)

    def errors(self, results):
        errors = []
        for prompt, result in zip(PROMPTS, results, strict=True):
            output = result.outputs[0]
            rows = self._logprobs((*prompt, output.token_ids[0]))[-2:]
            expected = torch.stack((rows[range(2), output.token_ids], rows.amax(-1)))
            errors.append((expected - torch.tensor(output.logprobs)).abs().max())
        return torch.stack(errors)

    def check(self, results):
        """Return the shortest hit."""
        errors = self.errors(results)
        assert (errors < 1e-4).sum() >= self._exact, errors
        assert errors.max() < 1, errors
        return min(result.cached_tokens for result in results)


async def assert_equals_stock(folder, reference, store, exact=3):
    """Run the folder cold and on a hit, and then a model that has been used, from the store."""
    exact = len(PROMPTS) if folder.name.startswith(ONLY_WEIGHTS) else exact
    oracle = Oracle(reference, by_token="outliers" in folder.name, exact=exact)
    async with new_engine(folder, store) as engine:
        assert oracle.check(await ask(engine)) == 0
        assert oracle.check(await ask(engine)) >= 4
    async with new_engine(reference, store) as engine:
        assert oracle.check(await ask(engine)) >= 4


@pytest.mark.parametrize(
    "name",
    ["fp8", "ct-w4a16", "ct-fp8-kv", "ao-intx-dynamic", "ao-fp8", "bnb-nf4", "bnb-int8-outliers"],
)
async def test_a_format_equals_stock(name, checkpoint, tmp_path):
    await assert_equals_stock(checkpoint(name), stock(checkpoint(name)), tmp_path)


@pytest.mark.parametrize(
    ("name", "scale"),
    [
        ("fp8", "k_proj.weight_scale_inv"),
        ("ct-fp8-kv", "v_scale"),
        ("bnb-nf4", "k_proj.weight.nested_absmax"),
    ],
)
async def test_a_scale_that_is_a_hundredth_off_shows_and_misses_the_store(
    name, scale, checkpoint, tmp_path
):
    folder, store = shutil.copytree(checkpoint(name), tmp_path / "copy"), tmp_path / "store"
    await answers(new_engine(folder, store))
    edit_tensors(folder, lambda tensors: tensors[f"model.layers.1.self_attn.{scale}"].mul_(1.01))
    results = await answers(new_engine(folder, store))
    assert Oracle(stock(folder)).check(results) == 0
    with pytest.raises(AssertionError):
        Oracle(stock(checkpoint(name))).check(results)


async def test_a_quantized_head_and_a_layer_too_narrow_to_pack(tmp_path):
    """Only a prompt's last chunk gives the head any rows. Each gate has four outputs."""
    model = tiny_model("qwen3_5_text", **SIZES)
    quantized.save_bitsandbytes(tmp_path, model, load_in_4bit=True, llm_int8_skip_modules=[])
    reference = stock(tmp_path)
    assert reference.lm_head.weight.itemsize == 1
    for part in reference.modules():
        if getattr(part, "out_features", None) == 4:
            part.support_avx512bf16_for_cpu = False
    scheduler = kg.SchedulerConfig(max_step_tokens=6)
    Oracle(reference).check(await answers(new_engine(tmp_path, scheduler=scheduler)))


async def test_a_quantized_router_that_is_a_linear_layer_of_its_own_kind(tmp_path):
    quantized.save("ao-int8", tmp_path, "llama4_text")
    Oracle(stock(tmp_path), exact=len(PROMPTS)).check(await answers(new_engine(tmp_path)))


def wipe(model):
    """Overwrite the weights and scales that a model holds, in place."""
    for part in model.modules():
        holders = [part, *part.parameters(recurse=False)]
        holders += [vars(one).get(name) for one in holders for name in ("quant_state", "state")]
        found = [item for one in holders if one is not None for item in vars(one).values()]
        for tensor in (*part.parameters(recurse=False), *found):
            if isinstance(tensor, torch.Tensor) and not hasattr(tensor, "qdata"):
                tensor.data.zero_()


@pytest.mark.parametrize("name", ["ct-fp8-kv", "ao-int8", "bnb-nf4", "bnb-int8"])
async def test_the_engine_owns_its_weights_and_scales(name, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(name), tmp_path / "copy")
    model, oracle = stock(folder), Oracle(stock(checkpoint(name)))
    engines = new_engine(model), new_engine(folder)
    assert oracle.check(await answers(new_engine(model, share_weights=True))) == 0
    assert Oracle(model).errors(expected := await answers(engines[0])).median() < 1e-3
    engine = new_engine(model)
    wipe(model)
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes(len((folder / "model.safetensors").read_bytes())))
    for survivor in engine, engines[1]:
        assert texts(await answers(survivor)) == texts(expected)


async def answers(engine):
    async with engine:
        return await ask(engine)


def texts(results):
    return [(result.outputs[0].token_ids, result.outputs[0].logprobs) for result in results]


async def test_a_change_to_shared_scales_is_noticed(checkpoint):
    model = stock(checkpoint("ao-fp8"))
    async with new_engine(model, share_weights=True) as engine:
        await ask(engine)
        model.model.layers[0].mlp.up_proj.weight.scale.mul_(2)
        with pytest.raises(kg.ModelError, match="have changed"):
            await engine.generate(PROMPTS[0], greedy(1))


def edit_tensors(folder, change):
    from safetensors import safe_open

    path = folder / "model.safetensors"
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    path.unlink()
    save_file(tensors, path, metadata)


@pytest.mark.parametrize(
    ("name", "scale"),
    [
        ("ct-fp8-static", "k_proj.input_scale"),
        ("ct-fp8-kv", "k_scale"),
        ("ao-int8", "k_proj._weight_scale"),
        ("bnb-nf4", "k_proj.weight.nested_absmax"),
        ("bnb-int8", "k_proj.SCB"),
    ],
)
def test_checkpoints_that_differ_in_one_scale_have_other_ids(name, scale, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(name), tmp_path / "copy")
    before = load(folder, device="cpu", dtype="float32")[0].digest()
    edit_tensors(folder, lambda tensors: tensors[f"model.layers.0.self_attn.{scale}"].mul_(2))
    assert load(folder, device="cpu", dtype="float32")[0].digest() != before


def test_a_setting_of_a_layer_is_part_of_the_id(checkpoint):
    model = stock(checkpoint("bnb-int8-outliers"))
    before = load(model)[0].digest()
    model.model.layers[0].self_attn.k_proj.state.threshold = 4.0
    assert load(model)[0].digest() != before


@pytest.mark.parametrize("name", ["ct-fp8-static", "ao-int8", "bnb-nf4"])
async def test_only_weights_that_are_not_quantized_can_be_updated(name, checkpoint):
    model = stock(checkpoint(name))
    async with new_engine(model) as engine:
        with pytest.raises(kg.InvalidArgumentError, match="part of a quantized layer"):
            await engine.update_weights({"model.layers.0.mlp.up_proj.weight": torch.ones(128, 128)})
        norm = model.model.layers[0].input_layernorm.weight
        await engine.update_weights({"model.layers.0.input_layernorm.weight": norm.data.mul_(2)})
        Oracle(model).check(await ask(engine))


@pytest.mark.parametrize("name", ["ct-fp8-dynamic", "ao-int8", "bnb-nf4", "bnb-int8"])
async def test_an_adapter_on_quantized_layers_equals_peft(name, checkpoint, tmp_path):
    import peft

    config = peft.LoraConfig(r=4, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    model, base = stock(checkpoint(name)), Oracle(stock(checkpoint(name)))
    async with new_engine(checkpoint(name)) as engine:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            wrapped = peft.get_peft_model(model, config).eval()
        wrapped.save_pretrained(tmp_path)
        await engine.load_adapter("tuned", tmp_path)
        tuned, plain = await asyncio.gather(ask(engine, adapter="tuned"), ask(engine))
    Oracle(wrapped).check(tuned)
    base.check(plain)
    Oracle(wrapped).check(await answers(new_engine(wrapped.get_base_model())))
    with wrapped.disable_adapter():
        engine = new_engine(wrapped)
    async with engine:
        await engine.load_adapter("live", wrapped)
        with pytest.raises(kg.UnsupportedAdapterError, match="pass it to load_adapter"):
            await engine.update_weights(wrapped)
        Oracle(wrapped).check(await ask(engine, adapter="live"))
        base.check(await ask(engine))


@pytest.mark.parametrize("language_model_only", [False, True])
async def test_an_image_text_checkpoint_in_bfloat16(language_model_only, tmp_path):
    model = tiny_image_model("mistral3").to(torch.bfloat16)
    quantized.save_torchao(tmp_path, model, "Int8WeightOnlyConfig")
    engine = new_engine(tmp_path, dtype=None, language_model_only=language_model_only)
    errors = Oracle(stock(tmp_path, torch.bfloat16)).errors(await answers(engine))
    assert errors.median() < 0.1


@pytest.mark.parametrize(("family", "name"), [("qwen3_5", "ao-int8"), ("qwen3_vl", "ct-w8a16")])
async def test_a_quantized_tower_sees_what_stock_sees(family, name, tmp_path):
    quantized.FORMATS[name](tmp_path, tiny_image_model(family))
    (processor := tiny_processor(family)).save_pretrained(tmp_path)
    chat = [user(picture(4, 64, 24), "What is on it?")]
    (reference := stock(tmp_path))(torch.tensor([[1]]))  # Only a whole pass decompresses the tower.
    expected = stock_answers(reference, processor, chat, 6)[0]
    for is_stored in False, True:
        async with new_engine(tmp_path, tmp_path / "store") as engine:
            result = await engine.generate(chat, greedy(6))
        assert (result.outputs[0].token_ids, result.cached_tokens > 0) == (expected, is_stored)


async def test_transformers_fp8_layers_run_as_they_are(checkpoint, tmp_path, monkeypatch):
    """Their kernel needs a GPU, so both sides get the same product in torch."""

    def product(x, weight, scale, *_):
        return x @ (weight.float() * scale).T

    monkeypatch.setattr(finegrained_fp8, "fp8_linear", product)
    monkeypatch.setattr(quantization, "runs_fp8", lambda _: True)
    model = stock(checkpoint("fp8"))
    oracle, tensors = (
        Oracle(stock(checkpoint("fp8"))),
        load_file(checkpoint("fp8") / "model.safetensors"),
    )
    for path in [name.removesuffix(".weight_scale_inv") for name in tensors if "scale" in name]:
        outputs, inputs = tensors[f"{path}.weight"].shape
        layer = finegrained_fp8.FP8Linear(inputs, outputs, (128, 128))
        layer.load_state_dict({name: tensors[f"{path}.{name}"] for name in layer.state_dict()})
        model.set_submodule(path, layer)
    assert oracle.check(await answers(new_engine(model, tmp_path))) == 0
    assert oracle.check(await answers(new_engine(model, tmp_path, share_weights=True))) >= 4


async def test_an_fp8_cache_holds_what_compressed_tensors_rounds_without_loss(checkpoint):
    folder = checkpoint("ct-fp8-kv")
    oracle = Oracle(stock(folder))
    oracle.check(await answers(new_engine(folder, kv_dtype=FP8)))
    oracle.check(await answers(new_engine(stock(folder), kv_dtype=FP8)))
    own = await answers(new_engine(folder, kv_dtype=FP8, kv_scales=[1, 1]))
    assert oracle.errors(own).median() > 1e-2


@pytest.mark.parametrize(
    ("names", "pair"),
    [
        (("k_scale", "v_scale"), (0.01, 0.003)),
        (("k_proj.k_scale", "v_proj.v_scale"), (0.01, 0.003)),
        (("k_proj.output_scale", "v_proj.output_scale"), (0.01, 0.003)),
        (("kv_scale",), (0.01, 0.01)),
    ],
)
async def test_an_fp8_checkpoints_kv_scales_go_to_their_layers(names, pair, tmp_path):
    """Only the middle layer attends. These scales are so small that K and V saturate."""
    scales = zip(names, pair, strict=False)
    extra = {f"model.layers.1.self_attn.{name}": torch.tensor(scale) for name, scale in scales}
    quantized.save_fp8(tmp_path, tiny_model("lfm2"), extra)
    model = stock(tmp_path)
    pair = tuple(torch.tensor(pair).tolist())
    found = texts(await answers(new_engine(tmp_path, kv_dtype=FP8)))
    assert found == texts(await answers(new_engine(model, kv_dtype=FP8, kv_scales=[1, pair, 1])))
    assert found != texts(await answers(new_engine(model, kv_dtype=FP8)))


def shard(folder):
    """Name the weights as Qwen publishes them, and leave an earlier save's shard beside them."""
    name = "model.safetensors-00001-of-00001.safetensors"
    weight_map = dict.fromkeys(load_file(folder / "model.safetensors"), name)
    (folder / "model.safetensors").rename(folder / name)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    stale = {"model.layers.0.self_attn.k_scale": torch.tensor(9.0)}
    save_file(stale, folder / "model-00001-of-00002.safetensors")


def test_scales_and_codes_are_looked_for_in_the_files_that_the_index_names(tmp_path):
    extra = {"model.layers.0.self_attn.kv_scale": torch.tensor(0.5)}
    quantized.save_fp8(tmp_path / "fp8", tiny_model("llama"), extra)
    shard(tmp_path / "fp8")
    assert load(tmp_path / "fp8")[0].kv_scales == [(0.5, 0.5), (1, 1)]

    tiny_model("llama").save_pretrained(folder := tmp_path / "unnamed")
    name = "model.layers.0.mlp.up_proj.weight"
    edit_tensors(folder, lambda tensors: tensors.update({name: tensors[name].to(FP8)}))
    shard(folder)
    with pytest.raises(kg.UnsupportedModelError, match="is in F8"):
        load(folder)


def test_a_kv_scale_of_zero_is_refused_only_where_it_would_be_used(tmp_path):
    extra = {"model.layers.0.self_attn.k_scale": torch.tensor(0.0)}
    quantized.save_fp8(tmp_path, tiny_model("llama"), extra)
    kg.Engine.from_pretrained(tmp_path, cache=(config := kg.CacheConfig(max_tokens=256)))
    with pytest.raises(kg.UnsupportedModelError, match="KV scales cannot be used"):
        kg.Engine.from_pretrained(tmp_path, cache=replace(config, kv_dtype=torch.float8_e4m3fn))


def test_one_dynamic_scale_for_a_whole_step_is_refused(tmp_path):
    dynamic = FP8_KV | {"dynamic": True}
    group = {"targets": ["Linear"], "weights": FP8_KV, "input_activations": dynamic}
    savers = [
        (quantized.save_torchao, "Int8DynamicActivationInt8WeightConfig", "PerTensor"),
        (quantized.save_compressed, {"group": group}),
        (quantized.save_compressed, "W8A16", dynamic),
    ]
    for index, (save, *settings) in enumerate(savers):
        model = tiny_model("llama", **SIZES, attention_bias=True, mlp_bias=True)
        for name, weight in model.named_parameters():
            if name.endswith("bias"):  # Beside so large a bias, the other tokens' effect is small.
                weight.data.fill_(1000)
        save(tmp_path / str(index), model, *settings)
        with pytest.raises(kg.UnsupportedModelError, match="one scale for all tokens"):
            new_engine(tmp_path / str(index))


def test_what_the_engine_or_transformers_would_leave_out_is_refused(checkpoint, tmp_path):
    group = {"targets": ["LlamaAttention"], "input_activations": FP8_KV}
    quantized.save_compressed(tmp_path / "queries", tiny_model("llama"), {"group": group})
    with pytest.raises(kg.UnsupportedModelError, match="quantizes queries"):
        new_engine(tmp_path / "queries")

    experts = tiny_model(
        "qwen3_moe", num_experts=2, num_experts_per_tok=1, moe_intermediate_size=32
    )
    quantized.save_compressed(tmp_path / "experts", experts, "NVFP4A16")
    with pytest.raises(kg.UnsupportedModelError, match="weight_global_scale transformers does not"):
        new_engine(tmp_path / "experts")

    folder = shutil.copytree(checkpoint("ct-w4a16"), tmp_path / "rotated")
    rotation = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}
    quantized.edit_config(folder, transform_config={"config_groups": {"u": rotation}})
    with pytest.raises(kg.UnsupportedModelError, match="rotates activations"):
        new_engine(folder)


async def test_a_model_is_not_cast_away_from_its_scales(checkpoint):
    folder = checkpoint("ao-fp8")
    with pytest.raises(kg.InvalidArgumentError, match=r"quantized for torch\.float32"):
        new_engine(folder, dtype="bfloat16")
    with pytest.raises(kg.InvalidArgumentError, match="own device and dtype"):
        new_engine(stock(folder), dtype="bfloat16")
    Oracle(stock(folder)).check(await answers(new_engine(folder, dtype=None)))


@pytest.mark.parametrize("method", ["bitsandbytes", "compressed-tensors", "torchao"])
def test_a_missing_library_is_named(method, tmp_path, monkeypatch):
    config = tiny_model("llama").config.to_dict() | {
        "quantization_config": {"quant_method": method}
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setitem(sys.modules, method.replace("-", "_"), None)
    with pytest.raises(kg.UnsupportedModelError, match=f"pip install {method}$"):
        new_engine(tmp_path)
