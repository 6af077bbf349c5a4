"""Streams under a JSON schema, against the same streams without one.

    python -m benches.grammars [--model NAME] [--rounds N] ...

The time runs from submission to the last token, and includes compiling the schema, which is new to
the engine in each round. The prompts are cached, every answer has the same number of tokens, and
the figure is the median ratio of runs side by side.
"""

import argparse
import asyncio
import sys
import time
from dataclasses import replace

import numpy as np

import kvgrove as kg
from benches.speculation import MODEL
from benches.table import Row, show

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["captain", "cook", "navigator"]},
        "story": {"type": "string", "maxLength": 120},
        "skills": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    },
    "required": ["name", "age", "role", "story", "skills"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 100}
"""No answer ends before `max_tokens`."""

WORK = {"greedy": {"temperature": 0}, "sampled": {"temperature": 0.8, "top_p": 0.95}}


async def timed(engine: kg.Engine, streams: int, sampling: kg.Sampling) -> tuple[float, float]:
    """Return the tokens per second of wall time, and per second of CPU time."""

    async def read(index: int) -> int:
        chat = [{"role": "user", "content": f"List the crew of ship {index} as JSON."}]
        async with engine.stream(chat, replace(sampling, seed=index)) as deltas:
            return sum([len(delta.token_ids) async for delta in deltas])

    start_s, start_cpu_s = time.perf_counter(), time.process_time()
    tokens = sum(await asyncio.gather(*map(read, range(streams))))
    assert tokens == streams * sampling.max_tokens
    return tokens / (time.perf_counter() - start_s), tokens / (time.process_time() - start_cpu_s)


async def compare(args: argparse.Namespace) -> list[Row]:
    cache = kg.CacheConfig(max_tokens=2 * args.streams * (args.tokens + 128))
    grammar, found = kg.Grammar.json_schema(SCHEMA), []
    engine = kg.Engine.from_pretrained(
        args.model, device=args.device, dtype=args.dtype, cache=cache
    )
    async with engine:
        await timed(engine, args.streams, kg.Sampling(max_tokens=4, grammar=grammar))
        for name, options in WORK.items():
            constrained = kg.Sampling(max_tokens=args.tokens, grammar=grammar, **options)
            free = kg.Sampling(max_tokens=args.tokens, ignore_eos=True, **options)
            runs = {constrained: [], free: []}
            for turn in range(args.rounds):
                for sampling in (free, constrained) if turn % 2 else (constrained, free):
                    new = sampling.grammar and kg.Grammar.json_schema(
                        SCHEMA | {"title": f"{name} {turn}"}
                    )
                    rates = await timed(engine, args.streams, replace(sampling, grammar=new))
                    runs[sampling].append(rates)
            ratios, cpu_ratios = np.divide(*runs.values()).T
            print(f"{name}: the ratio by CPU time is {np.median(cpu_ratios):.2f}", file=sys.stderr)
            figures = (f"{np.median(rates, axis=0)[0]:.0f} tokens/s" for rates in runs.values())
            work = f"{args.streams} streams under a JSON schema, {name}"
            found.append(Row.of_rounds(work, "no schema", ratios, 0.9, *figures))
    return found


def rows(args: argparse.Namespace) -> list[Row]:
    return asyncio.run(compare(args))


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device")
    parser.add_argument("--dtype")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=80)
    parser.add_argument("--rounds", type=int, default=7)
    return parser


if __name__ == "__main__":
    show(rows(parser().parse_args()))
