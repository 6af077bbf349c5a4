"""Four-choice questions with five examples, against a batched forward pass of transformers.

    python -m benches.scoring [--model NAME] [--questions N] [--rounds N] ...

The shape is that of a 5-shot science quiz: a context of 250 to 350 tokens, and choices of 2 to 12.
Each question has examples of its own, so no context is cached and no two share a prefix. Both sides
get the same weights, dtype, threads and token ids, and the figure is the median ratio of runs side
by side. transformers gets the questions sorted by length, so that it computes little padding.
"""

import argparse
import asyncio
import sys
import time
from typing import NamedTuple

import numpy as np
import torch
import transformers

import kvgrove as kg
from benches.beams import TEXT
from benches.speculation import MODEL
from benches.table import Row, show
from kvgrove.models.loader import choose_dtype

CONTEXT_TOKENS, CHOICE_TOKENS, CHOICES = (250, 350), (2, 12), 4

PEERS = {
    "a batched forward pass": (3, False),
    "the same, with logits only at the choices": (None, True),
}
"""Each one's target, and whether it passes `logits_to_keep`."""


class Question(NamedTuple):
    context: list[int]
    choices: list[list[int]]


def new_questions(count: int, text: list[int], rng: np.random.Generator) -> list[Question]:
    """Passages of the text, each after a random token, so that nothing is shared."""

    def passage(shortest: int, longest: int) -> list[int]:
        length = rng.integers(shortest, longest, endpoint=True)
        start = rng.integers(len(text) - length)
        return [int(rng.integers(1000, 30000)), *text[start : start + length - 1]]

    return [
        Question(passage(*CONTEXT_TOKENS), [passage(*CHOICE_TOKENS) for _ in range(CHOICES)])
        for _ in range(count)
    ]


async def engine_totals(engine: kg.Engine, questions: list[Question]) -> list[float]:
    found = await asyncio.gather(*(engine.score(*question) for question in questions))
    return [score.total for scores in found for score in scores]


@torch.inference_mode()
def stock_totals(
    model: transformers.PreTrainedModel, questions: list[Question], batch_size: int, trims: bool
) -> list[float]:
    """Rows are padded on the right, where a causal model needs no mask."""
    pairs = [(context, choice) for context, choices in questions for choice in choices]
    totals = []
    for start in range(0, len(pairs), batch_size):
        batch = pairs[start : start + batch_size]
        rows = [torch.tensor(context + choice[:-1]) for context, choice in batch]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(model.device)
        first = min(len(context) for context, _ in batch) - 1 if trims else 0
        logits = model(tokens, use_cache=False, logits_to_keep=tokens.shape[1] - first).logits
        for own, (context, choice) in zip(logits, batch, strict=True):
            logprobs = own[len(context) - 1 - first :][: len(choice)].float().log_softmax(-1)
            totals.append(logprobs[range(len(choice)), choice].sum())
    return torch.stack(totals).tolist()


async def compare(args: argparse.Namespace) -> list[Row]:
    device = torch.device(args.device)
    dtype = choose_dtype(args.dtype, device)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
    rng, seconds = np.random.default_rng(0), {name: [] for name in ["kvgrove", *PEERS]}
    cache = kg.CacheConfig(max_tokens=512 * args.questions)
    async with kg.Engine.from_pretrained(
        args.model, device=device, dtype=dtype, cache=cache
    ) as engine:
        text = await engine.tokenize("".join(TEXT.format(day=n, miles=7 * n) for n in range(100)))
        await engine_totals(engine, warm_up := new_questions(1, text, rng))
        stock_totals(model, warm_up, args.batch_size, trims=False)
        for turn in range(args.rounds):
            questions = new_questions(args.questions, text, rng)
            questions.sort(key=lambda question: len(question.context))
            before, totals = engine.stats().computed_tokens, {}
            for name in reversed(seconds) if turn % 2 else seconds:
                start_s = time.perf_counter()
                if name in PEERS:
                    totals[name] = stock_totals(model, questions, args.batch_size, PEERS[name][1])
                else:
                    totals[name] = await engine_totals(engine, questions)
                seconds[name].append(time.perf_counter() - start_s)
            theirs = sum(len(own.context + each) - 1 for own in questions for each in own.choices)
            gap = max(
                np.abs(np.divide(totals[name], totals["kvgrove"]) - 1).max() for name in PEERS
            )
            print(
                f"kvgrove computed {engine.stats().computed_tokens - before:,} tokens, and "
                f"transformers {theirs:,} and its padding. Totals differ by up to {gap:.2%}.",
                file=sys.stderr,
            )
            assert gap < 0.05, "the two sides do not compute the same thing"

    def rate(name: str) -> str:
        return f"{args.questions / np.median(seconds[name]):.2f} questions/s"

    return [
        Row.of_rounds(
            "Four-choice scoring, 5-shot",
            name,
            np.divide(seconds[name], seconds["kvgrove"]),
            target,
            rate("kvgrove"),
            rate(name),
        )
        for name, (target, _) in PEERS.items()
    ]


def rows(args: argparse.Namespace) -> list[Row]:
    return asyncio.run(compare(args))


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype")
    parser.add_argument("--questions", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=8, help="rows of transformers' batches")
    parser.add_argument("--rounds", type=int, default=5)
    return parser


if __name__ == "__main__":
    show(rows(parser().parse_args()))
