"""Each kind of adapter equals PEFT or is refused, on quantized layers, indexers, towers, experts.

This takes minutes, so pytest collects it only by name: run `make test-models`.
"""

import asyncio
import sys

import pytest
import torch
import transformers

import kvgrove as kg
from kvgrove.errors import UnsupportedAdapterError
from tests.adapters.support import check, engine_for, peft, train_adapter, trained_model
from tests.adapters.test_towers import check_chat
from tests.images.tiny import FAMILIES as IMAGE_FAMILIES
from tests.images.tiny import tiny_image_model, tiny_processor
from tests.models import every_type, quantized
from tests.models.every_indexer import OVERRIDES
from tests.models.test_quantized import Oracle, ask, new_engine
from tests.support import random_tokens
from tests.tiny import TOP_K, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")

ON_QUANTIZED = {
    "plain": {},
    "dora": {"use_dora": True},
    "saved": {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]},
}


@pytest.mark.parametrize("kind", ON_QUANTIZED)
@pytest.mark.parametrize(
    "name", ["fp8", "ct-w4a16", "ct-fp8-dynamic", "ao-int8", "ao-intx", "bnb-nf4", "bnb-int8"]
)
async def test_quantized_layers(name, kind, tmp_path):
    folder = quantized.save(name, tmp_path / "model")
    model = quantized.stock(folder)
    model(torch.tensor([[1]]))  # compressed-tensors unpacks its weights on the first call.
    config = peft.LoraConfig(r=4, target_modules=["v_proj", "down_proj"], **ON_QUANTIZED[kind])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        wrapped = peft.get_peft_model(model, config).eval()
        for weight in wrapped.parameters():
            if weight.requires_grad:
                weight.data += 0.1 * torch.randn_like(weight)
        wrapped.save_pretrained(tmp_path, save_embedding_layers=False)
    async with new_engine(folder) as engine:
        if kind == "dora" and name in ("ct-fp8-dynamic", "bnb-int8"):
            with pytest.raises(UnsupportedAdapterError, match="DoRA in its quantized format"):
                await engine.load_adapter("a", tmp_path)
            return
        await engine.load_adapter("a", tmp_path)
        tuned, plain = await asyncio.gather(ask(engine, adapter="a"), ask(engine))
    Oracle(wrapped).check(tuned)
    Oracle(quantized.stock(folder)).check(plain)


def paths(model, is_wanted):
    return [
        path
        for path, part in model.named_modules()
        if ("indexer" in path or "compressor" in path) and is_wanted(part)
    ]


async def check_or_refused(engine, stock, folder, configs, prompt):
    """Return the reason for each adapter that is refused. The others must equal PEFT."""
    oracles, refused = {None: stock}, {}
    for seed, (name, config) in enumerate(configs.items()):
        oracle = train_adapter(stock, folder / name, seed, **config)
        try:
            await engine.load_adapter(name, folder / name)
            oracles[name] = oracle
        except UnsupportedAdapterError as error:
            refused[name] = str(error)
    await asyncio.gather(
        *(check(engine, *named, prompt[index:]) for index, named in enumerate(oracles.items()))
    )
    return refused


@pytest.mark.parametrize("family", [*OVERRIDES, "deepseek_v4", "mistral_large4"])
async def test_indexers(family, tmp_path):
    if family == "mistral_large4":
        stock = tiny_image_model(family)
    else:
        stock = tiny_model(family, **OVERRIDES.get(family, {}))
    linears = paths(stock, lambda part: type(part) is torch.nn.Linear)
    configs = {
        "plain": {"target_modules": linears},
        "dora": {"target_modules": linears, "use_dora": True},
        "saved": {"target_modules": linears[:1], "modules_to_save": linears[1:]},
        "norms": {
            "target_modules": linears[:1],
            "modules_to_save": paths(stock, lambda part: "Norm" in type(part).__name__),
        },
    }
    async with engine_for(stock, max_step_tokens=50) as engine:
        prompt = [token % 250 for token in random_tokens(4 * TOP_K, seed=0)]
        refused = await check_or_refused(engine, stock, tmp_path, configs, prompt)
    assert refused.keys() <= {"norms"}  # A norm of pooled keys has no row for each token.


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
async def test_all_linear_layers_with_an_image(family, tmp_path):
    stock, processor = tiny_image_model(family), tiny_processor(family)
    linears = [path for path, part in stock.named_modules() if type(part) is torch.nn.Linear]
    configs = {"plain": {}, "dora": {"use_dora": True}}
    cache, oracles = kg.CacheConfig(max_tokens=2048), {None: stock}
    async with kg.Engine.from_pretrained(stock, processor=processor, cache=cache) as engine:
        for seed, (name, config) in enumerate(configs.items()):
            # PEFT's own load loses the factors of Mistral Large 4's shared experts.
            oracles[name] = trained_model(
                stock, tmp_path / name, seed, target_modules=linears, **config
            )
            await engine.load_adapter(name, tmp_path / name)
        await check_chat(engine, oracles, processor)


def has_experts(model_type):
    class_name = every_type.TYPES[every_type.CAUSAL][model_type]
    module = sys.modules[getattr(transformers, class_name).__module__]
    return any(name.endswith("Experts") for name in vars(module))


@pytest.mark.parametrize("family", sorted(every_type.TYPES[every_type.CAUSAL]))
async def test_experts_and_routers(family, tmp_path):
    if not has_experts(family):
        pytest.skip("it has no experts")
    stock = every_type.build(every_type.CAUSAL, family)
    weights = dict(stock.named_parameters())
    experts = [name for name in weights if ".experts." in name and weights[name].ndim == 3]
    routers = [name for name in weights if name.endswith((".gate.weight", ".router.weight"))]
    configs = {
        name: {"target_modules": [], "target_parameters": targets}
        for name, targets in (("experts", experts), ("routers", routers))
        if targets
    }
    try:
        engine = engine_for(stock)
    except kg.UnsupportedModelError as error:
        pytest.skip(str(error))
    async with engine:
        if not configs:
            pytest.skip("its tiny form has no such parameters")
        if refused := await check_or_refused(engine, stock, tmp_path, configs, list(range(3, 20))):
            pytest.xfail(" ".join(refused.values()))
