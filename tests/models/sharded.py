"""One of two ranks that train a model under FSDP2. Each has an engine of its own."""

import asyncio
import copy
import os
import socket
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import kvgrove as kg
from tests.models.answers import PROMPT, assert_answers_as, new_engine
from tests.models.trained import lora, trained
from tests.tiny import tiny_model

TOKENS = torch.tensor([PROMPT])


def shard(model, **options):
    model, mesh = copy.deepcopy(model), init_device_mesh("cpu", (2,))
    layers = next(part for name, part in model.named_modules() if name.endswith("model.layers"))
    for index, layer in enumerate(layers):
        layers[index] = fully_shard(checkpoint_wrapper(layer), mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def train(*models):
    """The ranks have the same batch, so a sharded model takes the step that a whole one takes."""
    for model in models:
        model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.05).step()
        model.zero_grad()


async def all_weights():
    whole = tiny_model("llama", tie_word_embeddings=True)
    sharded = shard(whole)
    with pytest.raises(kg.InvalidArgumentError, match="sharded"):
        new_engine(sharded, share_weights=True)
    async with new_engine(sharded) as engine:
        await assert_answers_as(engine, whole)
        for source in (
            lambda: sharded,
            sharded.named_parameters,
            sharded.state_dict,
            lambda: iter(sharded.state_dict().items()),
        ):
            train(whole, sharded)
            await engine.update_weights(source())
            await assert_answers_as(engine, whole)

        # This pass leaves the root's weights gathered, and rounded.
        rounding = shard(whole, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
        with torch.no_grad():
            rounding(TOKENS, use_cache=False)
        await engine.update_weights(rounding)
        await assert_answers_as(engine, whole, tolerance=1e-4)


async def adapter(folder):
    stock = tiny_model("llama")
    whole = trained(stock, lora(r=3, modules_to_save=["lm_head"]))
    sharded = shard(whole)
    whole.save_pretrained(folder, save_embedding_layers=False)
    with sharded.disable_adapter():
        engine = new_engine(sharded)
    async with engine:
        await assert_answers_as(engine, stock)
        await engine.load_adapter("saved", folder)
        # Only one rank waits for its engine here, which must not reorder the collectives.
        busy = [engine.load_adapter("again", folder)] if dist.get_rank() else []
        await asyncio.gather(
            *busy, engine.load_adapter("live", sharded), engine.update_weights(sharded)
        )
        assert engine.adapters.keys["live"] == engine.adapters.keys["saved"]
        await assert_answers_as(engine, whole)
        train(whole, sharded)
        await engine.update_weights(sharded)
        await assert_answers_as(engine, whole)


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = next(
        name for _, name in socket.if_nameindex() if name.startswith("lo")
    )
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=90)
    )
    asyncio.run(all_weights())
    asyncio.run(adapter(folder / str(rank)))
    dist.barrier()
    dist.destroy_process_group()
