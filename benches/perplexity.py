"""What 8-bit weights cost in perplexity: `python -m benches.perplexity [--text FILE]`.

The default text is Python's language reference, which comes with the interpreter.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from transformers import AutoTokenizer

import kvgrove as kg
from benches.table import Row, show

WINDOW = 512


def rows(args: argparse.Namespace) -> list[Row]:
    text = args.text.read_text(encoding="utf-8") if args.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids
    starts = np.linspace(0, max(0, len(tokens) - WINDOW), args.windows, dtype=int)
    windows, found = [tokens[start : start + WINDOW] for start in starts], []
    options = {"device": "cpu", "dtype": "bfloat16", "cache": kg.CacheConfig(max_tokens=2048)}
    for quantization in "int8", None:
        with kg.LLM.from_pretrained(args.model, quantization=quantization, **options) as llm:
            logprobs = [llm.score(each[:1], [each[1:]])[0].logprobs for each in windows]
        found.append(float(np.exp(-np.mean(logprobs))))
    work = f"Perplexity of {Path(args.model).name} with int8 weights"
    figures = (f"{each:.3f}" for each in found)
    return [Row(work, "bfloat16", found[0] / found[1], 1.01, *figures, at_most=True)]


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--text", type=Path, help="a file of plain text")
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens each")
    return parser


if __name__ == "__main__":
    show(rows(parser().parse_args()))
