"""Other families against a Llama of their shape, on the CPU: `python -m benches.families`.

Each model has random weights, and about 150M of them. kvgrove and transformers take turns on the
same tokens, none of which are cached, and all models take a turn in each round. A family's target
is nine tenths of the ratio that the Llama gets.
"""

import argparse
import asyncio
import time
from contextlib import AsyncExitStack
from typing import Any

import numpy as np
import torch
import transformers

import kvgrove as kg
from benches.table import Row, show
from kvgrove.models.loader import choose_dtype

LAYERS = 16
SHAPE = {
    "vocab_size": 32768,
    "hidden_size": 768,
    "intermediate_size": 2560,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "tie_word_embeddings": True,
    "eos_token_id": None,
    "pad_token_id": None,
}
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama": ("llama", {}),
    "Gemma 3": ("gemma3_text", {"sliding_window": 512, "query_pre_attn_scalar": 64}),
    "Qwen3 MoE": (
        "qwen3_moe",
        {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 160},
    ),
    "LFM2": (
        "lfm2",
        {
            "block_auto_adjust_ff_dim": False,
            "layer_types": [
                "full_attention" if index in (2, 5, 8, 10, 12, 14) else "conv"
                for index in range(LAYERS)
            ],
        },
    ),
}
"""Each one's model type, and what it has besides the common shape."""

SHARE_OF_LLAMA = 0.9


def random_model(model_type: str, settings: dict[str, Any], dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


async def one_round(engine: kg.Engine, stock: Any, prompts: Any, tokens: int) -> list[float]:
    """Return the seconds that kvgrove and transformers take."""
    sampling = kg.Sampling(max_tokens=tokens, temperature=0, ignore_eos=True)
    start_s = time.perf_counter()
    await asyncio.gather(*(engine.generate(prompt, sampling) for prompt in prompts))
    middle_s, ids = time.perf_counter(), torch.from_numpy(prompts)
    stock.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False)
    return [middle_s - start_s, time.perf_counter() - middle_s]


async def compare(args: argparse.Namespace) -> list[Row]:
    dtype, rng, found = choose_dtype(args.dtype, torch.device("cpu")), np.random.default_rng(0), []
    async with AsyncExitStack() as stack:
        pairs = {}
        for name, family in FAMILIES.items():
            stock, cache = random_model(*family, dtype), kg.CacheConfig(max_tokens=8192)
            engine = await stack.enter_async_context(kg.Engine.from_pretrained(stock, cache=cache))
            await one_round(engine, stock, rng.integers(1000, size=(1, 8)), 2)
            pairs[name] = engine, stock
        for batch in args.batches:
            seconds: dict[str, list[list[float]]] = {name: [] for name in pairs}
            for _ in range(args.rounds):
                prompts = rng.integers(1000, 30000, (batch, args.prompt_tokens))
                for name, pair in pairs.items():
                    seconds[name].append(await one_round(*pair, prompts, args.new_tokens))
            target = None
            for name, rounds in seconds.items():
                ours, theirs = np.transpose(rounds)
                work = f"{name} shape, batch {batch}, {args.prompt_tokens} + {args.new_tokens}"
                speeds = (f"{batch * args.new_tokens / np.median(s):.0f}/s" for s in (ours, theirs))
                found.append(
                    Row.of_rounds(f"{work} tokens", "transformers", theirs / ours, target, *speeds)
                )
                target = target or round(SHARE_OF_LLAMA * found[-1].ratio, 2)
    return found


def rows(args: argparse.Namespace) -> list[Row]:
    return asyncio.run(compare(args))


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--dtype")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    return parser


if __name__ == "__main__":
    show(rows(parser().parse_args()))
