"""Decoding with n-gram drafts, against the same request without them.

    python -m benches.speculation [--model NAME] [--rounds N] ...

One prompt asks for a passage back with its spelling fixed. The others ask for sampled stories,
which n-grams cannot predict. The time runs from the first token to the last, at batch 1, and the
figure is the median ratio of runs side by side.
"""

import argparse
import asyncio
import sys
import time

import numpy as np

import kvgrove as kg
from benches.table import Row, show

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE = (
    "The harbor opens at six in the mornning, when the first boats come in with the night's catch. "
    "Buyers wait on the eastern quay, where each crate is wieghed, numbered and sold within the "
    "hour. By nine the quay has been washed, and the ferry to the ilands takes the place of the "
    "boats. The harbor closes at dusk, or earlyer if the wind turns to the north."
)
EDIT = f"Fix the spelling mistakes in this text.\n\n{PASSAGE}"
WORK = ("copy and edit", EDIT, 0, 1.8), ("sampled stories", "Tell me a strange story.", 1, 0.95)
"""Each one's name, prompt, temperature and target."""


async def timed(engine: kg.Engine, text: str, sampling: kg.Sampling) -> tuple[float, str]:
    """Return the tokens per second, and the answer."""
    async with engine.stream([{"role": "user", "content": text}], sampling) as stream:
        await anext(stream)
        start_s = time.perf_counter()
        output = (await stream.result()).outputs[0]
        return (len(output.token_ids) - 1) / (time.perf_counter() - start_s), output.text


async def compare(args: argparse.Namespace) -> list[Row]:
    options = {"device": args.device, "dtype": args.dtype, "cache": kg.CacheConfig(max_tokens=8192)}
    plain = kg.Engine.from_pretrained(args.model, **options)
    drafting = kg.Engine.from_pretrained(args.model, **options, speculative=kg.NGramDraft())
    found = []
    async with plain, drafting:
        for name, text, temperature, target in WORK:
            before, runs = drafting.stats(), {drafting: [], plain: []}
            for seed in range(args.rounds):
                sampling = kg.Sampling(
                    max_tokens=args.tokens, temperature=temperature, seed=seed, ignore_eos=True
                )
                for engine in (plain, drafting) if seed % 2 else (drafting, plain):
                    runs[engine].append(await timed(engine, text, sampling))
            after, rates = (
                drafting.stats(),
                [[rate for rate, _ in results] for results in runs.values()],
            )
            equal = sum(a == b for (_, a), (_, b) in zip(*runs.values(), strict=True))
            print(
                f"{name}: {after.accepted_tokens - before.accepted_tokens} of "
                f"{after.draft_tokens - before.draft_tokens} guesses accepted; "
                f"{equal} of {args.rounds} answers equal; the first is {runs[plain][0][1]!r}",
                file=sys.stderr,
            )
            ratios = np.divide(*rates)
            figures = (f"{np.median(rate):.0f} tokens/s" for rate in rates)
            found.append(
                Row.of_rounds(f"N-gram drafts, {name}", "no drafts", ratios, target, *figures)
            )
    return found


def rows(args: argparse.Namespace) -> list[Row]:
    return asyncio.run(compare(args))


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device")
    parser.add_argument("--dtype")
    parser.add_argument("--tokens", type=int, default=80)
    parser.add_argument("--rounds", type=int, default=11)
    return parser


if __name__ == "__main__":
    show(rows(parser().parse_args()))
