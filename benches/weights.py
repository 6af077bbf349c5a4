"""Packed weights on the CPU: `python -m benches.weights [--only perplexity|decode]`.

Perplexity compares 8-bit weights with bfloat16, by default on Python's language reference. Decoding
compares a step of a 1B model at batch 1, on one thread, with a plain read of as many bytes.
"""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import kvgrove as kg
from benches.table import Row, show

OPTIONS = {"device": "cpu", "dtype": "bfloat16", "cache": kg.CacheConfig(max_tokens=2048)}
WINDOW = 512
STEPS = 12
LLAMA_1B = LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)


def perplexity(args: argparse.Namespace) -> list[Row]:
    text = args.text.read_text(encoding="utf-8") if args.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids
    starts = np.linspace(0, max(0, len(tokens) - WINDOW), args.windows, dtype=int)
    windows, found = [tokens[start : start + WINDOW] for start in starts], []
    for quantization in "int8", None:
        with kg.LLM.from_pretrained(args.model, quantization=quantization, **OPTIONS) as llm:
            logprobs = [llm.score(each[:1], [each[1:]])[0].logprobs for each in windows]
        found.append(float(np.exp(-np.mean(logprobs))))
    work = f"Perplexity of {Path(args.model).name} with int8 weights"
    figures = (f"{each:.3f}" for each in found)
    return [Row(work, "bfloat16", found[0] / found[1], 1.01, *figures, at_most=True)]


def random_model() -> torch.nn.Module:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LLAMA_1B, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(LLAMA_1B)
    values = (0.02 * torch.randn(1 << 23)).bfloat16()  # Drawing every weight takes much longer.
    for weight in model.requires_grad_(False).parameters():
        for piece in weight.view(-1).split(len(values) // 2):
            start = int(torch.randint(len(values) // 2, ()))
            piece.copy_(values[start : start + len(piece)] if weight.ndim > 1 else 1)
    return model


def step_s(llm: kg.LLM) -> float:
    """The time that each further token adds to an answer."""
    seconds = []
    for count in 1, 1 + STEPS:
        start_s = time.perf_counter()
        sampling = kg.Sampling(max_tokens=count, temperature=0, ignore_eos=True)
        llm.generate([[1]], sampling, progress=False)
        seconds.append(time.perf_counter() - start_s)
    return (seconds[1] - seconds[0]) / STEPS


def read_s(memory: np.ndarray) -> float:
    start_s = time.perf_counter()
    for _ in range(STEPS // 2):
        memory.max()
    return (time.perf_counter() - start_s) / (STEPS // 2)


def decode(args: argparse.Namespace) -> list[Row]:
    model, threads, found = random_model(), torch.get_num_threads(), []
    torch.set_num_threads(1)
    for quantization, itemsize, target in (None, 2, 1.15), ("int8", 1, None):
        memory = np.ones(model.num_parameters() * itemsize // 4, np.int32)
        with kg.LLM.from_pretrained(model, quantization=quantization, **OPTIONS) as llm:
            step_s(llm)
            ours, theirs = np.array([(step_s(llm), read_s(memory)) for _ in range(args.rounds)]).T
        work = f"Decode at batch 1, 1B model in {quantization or 'bfloat16'}"
        figures = (f"{1e3 * np.median(each):.1f} ms" for each in (ours, theirs))
        found.append(Row.of_rounds(work, "a plain read", ours / theirs, target, *figures, True))
    torch.set_num_threads(threads)
    return found


PARTS = {"perplexity": perplexity, "decode": decode}


def rows(args: argparse.Namespace) -> list[Row]:
    return [row for name, part in PARTS.items() if args.only in (None, name) for row in part(args)]


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M", help="for perplexity")
    parser.add_argument("--text", type=Path, help="a file of text for perplexity")
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens each")
    parser.add_argument("--rounds", type=int, default=3)
    return parser


if __name__ == "__main__":
    show(rows(parser().parse_args()))
