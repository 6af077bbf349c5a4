"""Decoding with LoRA adapters, against the same batch on the base model.

    python -m benches.adapters [--batch N] [--adapters N] [--rank N] [--targets NAME ...] ...

PEFT makes random adapters for SmolLM2, and the requests of a batch take them in turn. The time
runs from the first token to the last. A shared machine's speed drifts, so the figure is the median
ratio of many short runs, side by side. The base model has an engine and modules of its own, which
have never had an adapter.
"""

import argparse
import asyncio
import copy
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import numpy as np
import peft
import transformers

import kvgrove as kg
from benches.table import Row, show

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


async def rate(
    engine: kg.Engine, names: list[str | None], prompts: np.ndarray, tokens: int
) -> float:
    sampling = kg.Sampling(max_tokens=tokens + 1, temperature=0, ignore_eos=True)
    async with AsyncExitStack() as stack:
        async with engine.paused():
            streams = [
                await stack.enter_async_context(engine.stream(prompt, sampling, adapter=name))
                for prompt, name in zip(prompts, names, strict=True)
            ]
        await anext(streams[-1])
        start_s = time.perf_counter()
        await asyncio.gather(*(stream.result() for stream in streams))
        return len(names) * tokens / (time.perf_counter() - start_s)


async def compare(args: argparse.Namespace, folder: Path) -> Row:
    options = {
        "device": args.device,
        "dtype": args.dtype,
        "cache": kg.CacheConfig(max_tokens=16384),
    }
    base, adapted = (kg.Engine.from_pretrained(args.model, **options) for _ in range(2))
    stock = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    targets = args.targets or "all-linear"
    rng = np.random.default_rng(0)
    async with base, adapted:
        for index in range(args.adapters):
            config = peft.LoraConfig(r=args.rank, target_modules=targets, init_lora_weights=False)
            model = peft.get_peft_model(copy.deepcopy(stock), config)
            model.save_pretrained(folder / str(index), save_embedding_layers=False)
            await adapted.load_adapter(str(index), folder / str(index))
        names = {
            base: [None] * args.batch,
            adapted: [str(number % args.adapters) for number in range(args.batch)],
        }
        rates: dict[kg.Engine, list[float]] = {adapted: [], base: []}
        for engine in [adapted, base, base, adapted] * args.rounds:
            prompts = rng.integers(stock.config.vocab_size, size=(args.batch, args.prompt_tokens))
            rates[engine].append(await rate(engine, names[engine], prompts, args.tokens))
    work = f"Decode, batch {args.batch} with {args.adapters} adapters of rank {args.rank}"
    figures = (f"{np.median(samples):.0f} tokens/s" for samples in rates.values())
    return Row.of_rounds(work, "the base model", np.divide(*rates.values()), 0.75, *figures)


def rows(args: argparse.Namespace) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        return [asyncio.run(compare(args, Path(folder)))]


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device")
    parser.add_argument("--dtype")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--targets", nargs="+", metavar="NAME", help="(default: all linear layers)")
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=24, help="timed steps in each run")
    parser.add_argument("--rounds", type=int, default=6)
    return parser


if __name__ == "__main__":
    show(rows(parser().parse_args()))
