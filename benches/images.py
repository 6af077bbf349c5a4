"""The time to the first token of a second question about a picture, against that of the first.

    python -m benches.images [--model NAME] [--size PIXELS] [--rounds N]

Each round has a new picture, which goes to the engine as a new copy each time. The second question
takes the first one's place. Both times include the making of the `Chat` and all the work on the
image. The figure is the median ratio of the rounds.
"""

import argparse
import asyncio
import time

import numpy as np
import PIL.Image

import kvgrove as kg
from benches.table import Row, show

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = "What does this picture show?", "Which colour is the most common in it?"
CACHE_TOKENS = 16384


def new_picture(size: int) -> PIL.Image.Image:
    pixels = np.random.default_rng().integers(256, size=(8, 8, 3), dtype=np.uint8)
    return PIL.Image.fromarray(pixels).resize((size, size))


async def first_token_s(engine: kg.Engine, picture: PIL.Image.Image, question: str) -> float:
    content = [{"type": "image", "image": picture.copy()}, {"type": "text", "text": question}]
    start_s = time.perf_counter()
    await engine.generate(
        kg.Chat([{"role": "user", "content": content}]), kg.Sampling(max_tokens=1)
    )
    return time.perf_counter() - start_s


async def compare(args: argparse.Namespace) -> Row:
    cache = kg.CacheConfig(max_tokens=CACHE_TOKENS)
    async with kg.Engine.from_pretrained(args.model, cache=cache) as engine:
        # An engine checks its model at the first image, which is no part of a later one's time.
        await engine.tokenize(
            [{"role": "user", "content": [{"type": "image", "image": new_picture(64)}]}]
        )
        times_s = [
            [await first_token_s(engine, picture, question) for question in QUESTIONS]
            for picture in [new_picture(args.size) for _ in range(args.rounds)]
        ]
    first_s, second_s = np.transpose(times_s)
    figures = (f"{np.median(each) * 1000:,.0f} ms" for each in (second_s, first_s))
    work = "First token of a second question about a picture"
    return Row.of_rounds(work, "the first", first_s / second_s, 10, *figures)


def rows(args: argparse.Namespace) -> list[Row]:
    return [asyncio.run(compare(args))]


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--size", type=int, default=512, help="each side of a picture, in pixels")
    parser.add_argument("--rounds", type=int, default=3)
    return parser


if __name__ == "__main__":
    show(rows(parser().parse_args()))
