"""Llama-style layers on the CUDA back end. These run on a GPU, and in the emulator."""

import asyncio
import copy
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import kvgrove as kg
from kvgrove.models import cpu_linear, gpu_fused, hf
from kvgrove.models.loader import load
from tests.adapters.support import assert_follows, check, make_adapter
from tests.kernels.conftest import long_run, uses_cuda
from tests.models.paged import assert_stock_logits, new_cache, random_tokens
from tests.models.test_fusion import stock_model
from tests.support import greedy
from tests.tiny import tiny_model


@pytest.fixture(autouse=True)
def _cuda_back_end(device, pytestconfig, monkeypatch):
    if not uses_cuda(device, pytestconfig):
        pytest.skip("needs --device cuda; test_emulator.py runs it without a GPU")
    if device.type != "cuda":
        from tests.cuda.emulator import graphs

        graphs.install(monkeypatch)
        monkeypatch.setattr(gpu_fused, "runs_on", lambda _: True)
        monkeypatch.setattr(cpu_linear, "is_packable", lambda _: False)


def load_fused(source, device, dtype=torch.float32, **options):
    model, _ = load(source, device=device, dtype=dtype, **options)
    assert isinstance(model.fused, gpu_fused.GpuFusedModel)
    return model


def all_logits(model, tokens, cache):
    with cache.open(tokens) as sequence, cache.prepare([sequence], logits="all") as step:
        return model(step).cpu()


@pytest.mark.parametrize(
    "name",
    [
        "biases",
        *(
            pytest.param(name, marks=long_run)
            for name in ("head norms", "odd sizes", "scaled angles", "window", "tied")
        ),
    ],
)
def test_merged_weights_equal_stock_follow_updates_and_exist_once(device, name):
    stock, new = stock_model(name), stock_model(name, seed=1)
    model = load_fused(stock, device)
    assert_stock_logits(model, stock, 28, tolerance=5e-4)

    addresses = [weight.data_ptr() for weight in model.module.parameters()]
    model.load_weights(new.state_dict())
    assert_stock_logits(model, new, 4, tolerance=5e-4)
    assert [weight.data_ptr() for weight in model.module.parameters()] == addresses
    for layer in model.module.model.layers:
        qkv = [getattr(layer.self_attn, f"{letter}_proj").weight for letter in "qkv"]
        (storage,) = {weight.untyped_storage() for weight in qkv}
        assert storage.nbytes() == sum(weight.nbytes for weight in qkv)


def test_the_old_weights_are_freed_as_they_are_merged(device, tmp_path, monkeypatch):
    """A checkpoint may fill most of the device, so not even a load can hold it twice."""
    merge, freed = gpu_fused._merge, []

    def watched_merge(parameters):
        old = [StorageWeakRef(parameter.untyped_storage()) for parameter in parameters]
        merged = merge(parameters)
        freed.extend(storage.expired() for storage in old)
        return merged

    monkeypatch.setattr(gpu_fused, "_merge", watched_merge)
    tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    with torch.inference_mode():
        load_fused(tmp_path, device)
    assert freed == [True] * 5


def test_head_norms_in_half_precision_and_an_fp8_cache(device):
    """The model's own code is the measure of what rounding and FP8 may cost."""
    stock, tokens = stock_model("head norms"), random_tokens(24)
    with torch.no_grad():
        truth = stock.bfloat16().double()(torch.tensor([tokens])).logits[0]
    model = load_fused(stock, device, torch.bfloat16)
    unfused = copy.copy(model)
    unfused.fused = None
    for kv in {}, {"kv_dtype": torch.float8_e4m3fn, "kv_scales": [(0.1, 0.05)] * 2}:
        config = kg.CacheConfig(max_tokens=64, reuse=False, **kv)
        cache = kg.KVCacheManager(model.layers, config, device=device, dtype=model.dtype)
        ours, theirs = (all_logits(path, tokens, cache) for path in (model, unfused))
        assert (ours - truth).std() <= 1.25 * (theirs - truth).std()


class Operations(TorchDispatchMode):
    """Notes torch's operations that launch a kernel."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and "empty" not in func.__name__:
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("share_weights", "products"), [(False, 4), (True, 7)])
def test_the_launches_of_a_layer(device, monkeypatch, share_weights, products):
    from kvgrove.kernels.cuda import driver

    def launches(layers):
        """Return the names of all that a decode step launches."""
        stock = tiny_model("llama", num_hidden_layers=layers).to(device)
        model = load_fused(stock, device, share_weights=share_weights)
        users = {weight.data_ptr() for weight in stock.parameters()}
        assert (users == {w.data_ptr() for w in model.module.parameters()}) == share_weights
        cache = new_cache(model)
        with (
            cache.open([1]) as sequence,
            cache.prepare([sequence], pad_to=1) as step,
            mock.patch.object(driver, "call", wraps=driver.call) as calls,
            Operations() as operations,
        ):
            model(step)
        return operations.names + [call.args[0].__name__ for call in calls.call_args_list]

    monkeypatch.setattr("kvgrove.models.loader.check_against_stock", lambda *_: None)
    layer = launches(2)
    for name in launches(1):
        layer.remove(name)
    layer = [name for name in layer if not name.startswith("cuCtx")]
    # Ours are the rotation with the write, the activation, and attention's decode and merge.
    assert (layer.count("cuLaunchKernel"), layer.count("rms_norm")) == (4, 2)
    assert len(layer) == 4 + 2 + products


def test_layers_that_differ_from_the_models_own_are_dropped_at_load(device, monkeypatch):
    monkeypatch.setattr(gpu_fused, "_normalize", lambda x, module: 1.1 * module(x))
    model, _ = load(tiny_model("llama").to(device))
    assert model.fused is None


def test_a_cache_for_another_model_is_refused(device):
    model = load_fused(tiny_model("llama").to(device), device)
    layers = [kg.Attention(1, 16)] * 2
    cache = kg.KVCacheManager(
        layers, kg.CacheConfig(max_tokens=64), device=device, dtype=model.dtype
    )
    with pytest.raises(kg.InvalidArgumentError, match=r"\[1, 2, 16\].*takes .*\[1, 1, 16\]"):
        all_logits(model, [1], cache)


async def test_an_engine_replays_them_and_applies_adapters(device, tmp_path, caplog):
    stock, prompt = tiny_model("llama"), random_tokens(5)
    adapted = make_adapter(stock, tmp_path / "adapter", target_modules="all-linear")
    options = {"device": device, "dtype": torch.float32, "cache": kg.CacheConfig(max_tokens=256)}
    async with kg.Engine.from_pretrained(stock, cuda_graphs=[1], **options) as engine:
        await engine.load_adapter("a", tmp_path / "adapter")
        with (
            mock.patch.object(hf, "forward_packed", side_effect=AssertionError),
            mock.patch.object(gpu_fused, "linear", wraps=gpu_fused.linear) as products,
        ):
            await check(engine, None, stock, prompt, max_tokens=3)
            products.reset_mock()
            await check(engine, None, stock, prompt[:1], max_tokens=3)
            products.assert_not_called()
            await asyncio.gather(
                check(engine, "a", adapted, prompt, 2), check(engine, None, stock, prompt[1:], 2)
            )
    assert not caplog.messages


async def test_a_connectors_hooks_enclose_each_layers_write(device):
    class Watcher(kg.KVConnector):
        def wait_for_layer_load(self, layer, stream):
            note("load", layer)

        def save_kv_layer(self, layer, stream):
            note("save", layer)

    def note(hook, layer):
        events.append((hook, layer, bool(engine.cache.kv(layer)[0][1:].any())))

    stock, events, config = tiny_model("llama").to(device), [], kg.CacheConfig(max_tokens=64)
    async with kg.Engine.from_pretrained(
        stock, cache=config, connector=Watcher(), cuda_graphs=[4]
    ) as engine:
        assert_follows(await engine.generate([3, 4], greedy(1, logprobs=0)), stock, [3, 4])
    assert events == [("load", 0, False), ("save", 0, True), ("load", 1, False), ("save", 1, True)]
