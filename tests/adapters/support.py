"""Adapters that the real PEFT makes, and PEFT's own model as their oracle."""

import asyncio
import copy
import warnings

import pytest
import safetensors.torch
import torch

import kvgrove as kg
from kvgrove.config import AdapterConfig
from tests.support import greedy, random_tokens
from tests.tiny import stock_greedy

peft = pytest.importorskip("peft")

RANK_BYTES = 2 * (64 + 64 + 64 + 32) * 4
"""What each rank of an adapter on a tiny Llama's `q_proj` and `v_proj` takes."""


def make_adapter(stock, folder, seed=0, **config):
    """Save a random adapter in `folder`, and return a copy of `stock` that PEFT runs it on."""
    settings = {"r": 4, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(seed)
        model = peft.get_peft_model(copy.deepcopy(stock), peft.LoraConfig(**settings | config))
        model.save_pretrained(folder, save_embedding_layers=_has_embeddings(config))
    return model.eval().base_model.model


def train_adapter(stock, folder, seed=0, *, base=None, **config):
    """Save an adapter that is trained on `base` or `stock`, and return PEFT's load onto `stock`."""
    trained_model(base or stock, folder, seed, **config)
    return peft_oracle(stock, folder)


def trained_model(stock, folder, seed=0, *, save_embedding_layers=None, **config):
    """Save an adapter whose every trainable weight has moved, and return the model that has it."""
    settings = {"r": 4, "target_modules": ["q_proj", "v_proj"]} | copy.deepcopy(config)
    if save_embedding_layers is None:
        save_embedding_layers = _has_embeddings(config)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(seed)
        model = peft.get_peft_model(copy.deepcopy(stock), peft.LoraConfig(**settings))
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += 0.1 * torch.randn(weight.shape).to(weight)
        model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return model.eval().base_model.model


def peft_oracle(stock, folder):
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(copy.deepcopy(stock), folder).eval().base_model.model


def rewrite_tensors(folder, change):
    """Replace an adapter's tensors, by name, with what `change` makes of them."""
    file = folder / "adapter_model.safetensors"
    tensors = change(safetensors.torch.load(file.read_bytes()))
    safetensors.torch.save_file({name: t.contiguous().clone() for name, t in tensors.items()}, file)


async def load_trained(engine, stock, folder, configs):
    """Return the oracles by name, with `stock` under `None`."""
    oracles = {None: stock}
    for seed, (name, config) in enumerate(configs.items()):
        oracles[name] = train_adapter(stock, folder / name, seed, **config)
        await engine.load_adapter(name, folder / name)
    return oracles


def _has_embeddings(config):
    """PEFT's own choice, but for its look at the hub."""
    return bool({"lm_head", "embed_tokens"} & set(config.get("target_modules", ())))


def engine_for(stock, device_bytes=None, host_bytes="1GiB", cache=None, **scheduler):
    return kg.Engine.from_pretrained(
        stock,
        cache=cache or kg.CacheConfig(max_tokens=4096),
        scheduler=kg.SchedulerConfig(**scheduler),
        adapters=AdapterConfig(device_bytes=device_bytes, host_bytes=host_bytes),
    )


async def check(engine, name, oracle, prompt, max_tokens=6):
    """Compare a greedy answer and its log-probabilities with the oracle's, and return it."""
    result = await engine.generate(prompt, greedy(max_tokens, logprobs=0), adapter=name)
    assert_follows(result, oracle, prompt)
    return result


async def check_mixed(engine, oracles):
    """Prompts of unlike lengths, some of them alike, so that rows are regrouped and chunked."""
    lengths = (5, 37, 5, 18, 1)
    names = list(oracles) * 2
    prompts = [random_tokens(lengths[number % 5], number) for number in range(len(names))]
    await asyncio.gather(
        *(
            check(engine, name, oracles[name], text)
            for name, text in zip(names, prompts, strict=True)
        )
    )


def assert_follows(result, oracle, prompt):
    output = result.outputs[0]
    with torch.no_grad():
        tokens = torch.tensor([prompt + output.token_ids], device=oracle.device)
        logits = oracle(tokens, use_cache=False).logits[0, len(prompt) - 1 : -1]
    best = logits.log_softmax(-1).max(-1)
    assert output.token_ids == best.indices.tolist()
    assert output.logprobs == pytest.approx(best.values.tolist(), abs=1e-3)


def assert_all_differ(oracles, prompt):
    answers = [tuple(stock_greedy(oracle, prompt, 6)) for oracle in oracles]
    assert len(set(answers)) == len(answers)
