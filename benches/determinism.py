"""What `deterministic=True` costs on the CPU: `python -m benches.determinism [--rounds N]`.

Two engines with the same weights take turns on the same tokens, none of which are cached. The
figure is the median ratio of those pairs of runs.
"""

import argparse
import asyncio
import time

import numpy as np

import kvgrove as kg
from benches.speculation import MODEL
from benches.table import Row, show

WORKS = {
    "batch 1, 128 + 64 tokens": (1, 128, kg.Sampling(max_tokens=64, ignore_eos=True)),
    "batch 1, 2,000 + 128 tokens": (1, 2000, kg.Sampling(max_tokens=128, ignore_eos=True)),
    "batch 16, 128 + 32 tokens": (16, 128, kg.Sampling(max_tokens=32, ignore_eos=True)),
    "2 prompts of 8 samples, 512 + 32 tokens": (
        2,
        512,
        kg.Sampling(max_tokens=32, n=8, ignore_eos=True),
    ),
    "16 beams, 1,000 + 32 tokens": (
        1,
        1000,
        kg.BeamSearch(width=16, max_tokens=32, eos_token_ids=()),
    ),
}
"""The number of prompts, their length, and their decoding."""


async def compare(args: argparse.Namespace) -> list[Row]:
    options = {"device": "cpu", "dtype": args.dtype, "cache": kg.CacheConfig(max_tokens=8192)}
    rng, found = np.random.default_rng(0), []
    async with (
        kg.Engine.from_pretrained(args.model, deterministic=True, **options) as fixed,
        kg.Engine.from_pretrained(args.model, **options) as default,
    ):
        for work, (count, length, decoding) in WORKS.items():
            seconds = {fixed: [], default: []}
            for turn in range(args.rounds):
                prompts = rng.integers(1000, 30000, (count, length))
                for engine in reversed(seconds) if turn % 2 else seconds:
                    start_s = time.perf_counter()
                    await asyncio.gather(*(engine.generate(own, decoding) for own in prompts))
                    seconds[engine].append(time.perf_counter() - start_s)
            ratios = np.divide(seconds[fixed], seconds[default])
            figures = (f"{np.median(own):.2f} s" for own in seconds.values())
            found.append(
                Row.of_rounds(f"Deterministic, {work}", "the default", ratios, 1.1, *figures, True)
            )
    return found


def rows(args: argparse.Namespace) -> list[Row]:
    return asyncio.run(compare(args))


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype")
    parser.add_argument("--rounds", type=int, default=5)
    return parser


if __name__ == "__main__":
    show(rows(parser().parse_args()))
