"""Each bad adapter raises a typed error that names the cause, and changes nothing."""

import json
import shutil

import pytest
import safetensors.torch
import torch

import kvgrove as kg
from kvgrove.config import AdapterConfig
from kvgrove.errors import (
    AdapterLoadError,
    AdapterTooLargeError,
    UnknownAdapterError,
    UnsupportedAdapterError,
)
from tests.adapters.support import RANK_BYTES, check, engine_for, make_adapter
from tests.support import Checksum, new_engine
from tests.tiny import tiny_model

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def configured(**fields):
    def change(folder):
        (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | fields))

    return change


def with_tensors(tensors):
    def change(folder):
        changed = safetensors.torch.load((folder / WEIGHTS).read_bytes()) | tensors
        kept = {name: tensor for name, tensor in changed.items() if tensor is not None}
        safetensors.torch.save_file(kept, folder / WEIGHTS)

    return change


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-9])


def remade(model=None, **config):
    return lambda folder: make_adapter(tiny_model("llama", **model or {}), folder, **config)


FIELDS = {
    "peft_type": "IA3",
    "bias": "all",
    "lora_bias": True,
    "layer_replication": [[0, 1]],
    "trainable_token_indices": [0],
    "modules_to_save": ["lm_head"],
    "target_parameters": ["mlp.down_proj.weight"],
    "alora_invocation_tokens": [0],
    "use_qalora": True,
    "init_lora_weights": "pissa_niter_4",
    "use_a_later_variant": True,
}
UNSUPPORTED = [
    *((configured(**{name: value}), name) for name, value in FIELDS.items()),
    (remade({"vocab_size": 260}, modules_to_save=["lm_head"]), "vocabulary of 260 .* has 256"),
    (remade({"vocab_size": 250}, target_modules=["embed_tokens"]), "vocabulary of 250"),
    (remade({"vocab_size": 260}, trainable_token_indices=[259]), "vocabulary of 260"),
    (with_tensors({f"{Q}.lora_B.bias": torch.ones(64)}), "no part of LoRA"),
    (with_tensors({f"{Q}.scale": torch.ones(64)}), "has no .*q_proj.scale"),
    (remade({"hidden_size": 32}), "another model"),
    (remade({"num_hidden_layers": 3}), "another model"),
    (remade({"num_hidden_layers": 1}), "another model"),
    (configured(r=2), "rank"),
    (with_tensors({f"{Q}.lora_magnitude_vector": torch.ones(64)}), "lora_magnitude_vector"),
    (lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"), "pickle"),
]
DAMAGED = [
    (cut(WEIGHTS), f"{WEIGHTS} is cut"),
    (cut(CONFIG), f"{CONFIG} is cut"),
    (shutil.rmtree, "no such folder"),
    (lambda folder: (folder / CONFIG).unlink(), f"no {CONFIG}"),
    (configured(lora_alpha="8"), "lora_alpha"),
    (configured(target_modules=["q_proj"]), "does not target"),
    (configured(layers_to_transform=0), r"layers\.1.* does not target"),
    (configured(layers_to_transform=[1], layers_pattern="layers"), r"layers\.0.* does not target"),
    (configured(layers_to_transform="0"), "layers_to_transform"),
    (configured(use_rslora="false"), "use_rslora"),
    (configured(use_dora=True), "use_dora, but no .*lora_magnitude_vector"),
    (configured(modules_to_save="lm_head"), "modules_to_save"),
    (configured(trainable_token_indices=[-1]), "trainable_token_indices"),
    (remade(trainable_token_indices=[3, 3]), "trainable_token_indices repeat"),
    (with_tensors({f"{Q}.lora_A.other.weight": torch.ones(4, 64)}), "twice"),
    (with_tensors({"lm_head.weight": torch.full((256, 64), torch.inf)}), "not finite"),
    (configured(target_modules="("), "target_modules"),
    (configured(exclude_modules=7), "exclude_modules"),
    (configured(rank_pattern={"(": 2}), "rank_pattern"),
    (with_tensors({f"{Q}.lora_B.weight": None}), "q_proj.lora_B.weight"),
    (with_tensors({f"{Q}.lora_B.weight": torch.full((64, 4), torch.nan)}), "not finite"),
]


async def test_a_bad_adapter_leaves_the_one_of_its_name(device, tmp_path):
    stock = tiny_model("llama").to(device)
    oracle = make_adapter(stock, tmp_path / "good")
    cases = [(*case, UnsupportedAdapterError) for case in UNSUPPORTED]
    cases += [(*case, AdapterLoadError) for case in DAMAGED]
    cases += [(remade(r=17), "device_bytes=", AdapterTooLargeError)]
    async with engine_for(stock, 16 * RANK_BYTES) as engine:
        await engine.load_adapter("a", tmp_path / "good")
        for index, (spoil, cause, kind) in enumerate(cases):
            spoil(folder := shutil.copytree(tmp_path / "good", tmp_path / str(index)))
            with pytest.raises(kind, match=cause):
                await engine.load_adapter("a", folder)
        with pytest.raises(UnknownAdapterError):
            await engine.unload_adapter("b")
        for call in engine.load_adapter("a", 3), engine.generate([1], adapter=0):
            with pytest.raises(kg.ArgumentTypeError):
                await call
        assert engine.adapters.names == ["a"]
        assert engine.adapters.used_host_bytes == 4 * RANK_BYTES
        await check(engine, "a", oracle, [1, 2, 3])
    with pytest.raises(kg.EngineClosedError):
        await engine.load_adapter("a", tmp_path / "good")


async def test_a_model_of_ones_own_takes_none(device, tmp_path):
    async with new_engine(Checksum(device)) as engine:
        with pytest.raises(UnsupportedAdapterError, match="Checksum"):
            await engine.load_adapter("a", tmp_path)


@pytest.mark.parametrize("name", ["device_bytes", "host_bytes"])
@pytest.mark.parametrize("size", [0, "much"])
def test_a_bad_size(name, size):
    with pytest.raises(kg.InvalidArgumentError, match=name):
        AdapterConfig(**{name: size})
