"""A GRPO step's rollouts through `Rollouts`, against TRL's own generation.

    python -m benches.rollouts [--model NAME] [--rounds N] ...

One trainer generates both ways, so the weights, the dtype and the settings are the same. The time
is that of `GRPOTrainer._generate`, from the prompts' text to the decoded completions. For kvgrove
it includes the update of all weights, and taking and releasing the pool's memory. Only loading the
engine is left out. The prompts have nothing in common, no completion ends early, and the figure is
the median ratio of runs side by side.
"""

import argparse
import random
import sys
import tempfile
import time

import numpy as np
import transformers

from benches.speculation import MODEL
from benches.table import Row, show
from kvgrove.models.loader import choose_device, choose_dtype


def random_prompts(tokenizer: object, count: int, tokens: int, seed: int) -> list[str]:
    """Return texts of random words, each of which is one token."""
    words = map(tokenizer.decode, range(len(tokenizer)))
    words = [word for word in words if word[:1] == " " and word[1:].isalpha()]
    words = [word for word in words if len(tokenizer.tokenize(word)) == 1]
    choose = random.Random(seed).choices
    return ["".join(choose(words, k=tokens)) for _ in range(count)]


def new_trainer(args: argparse.Namespace, folder: str) -> object:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    device = choose_device(args.device)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=choose_dtype(args.dtype, device)
    )
    config = GRPOConfig(
        folder,
        per_device_train_batch_size=args.prompts * args.samples,
        num_generations=args.samples,
        max_completion_length=args.tokens,
        generation_kwargs={"min_new_tokens": args.tokens},
        use_cpu=device.type == "cpu",
        bf16=False,  # The weights have the dtype already, so autocast would only slow TRL down.
        report_to="none",
    )
    dataset = Dataset.from_dict({"prompt": [""]})
    return GRPOTrainer(model, lambda prompts, **_: [0.0] * len(prompts), config, dataset)


def timed(trainer: object, rollout_func: object, prompts: list[str], tokens: int) -> float:
    trainer.rollout_func = rollout_func
    trainer.state.global_step += 1
    start_s = time.perf_counter()
    _, completions, *_ = trainer._generate(prompts)
    elapsed_s = time.perf_counter() - start_s
    assert list(map(len, completions)) == [tokens] * len(prompts)
    return elapsed_s


def rows(args: argparse.Namespace) -> list[Row]:
    from kvgrove.integrations.trl import Rollouts

    with tempfile.TemporaryDirectory() as folder, Rollouts() as rollouts:
        trainer, ours, theirs = new_trainer(args, folder), [], []
        for rollout_func in rollouts, None:
            timed(trainer, rollout_func, ["Warm up."] * 2, args.tokens)
        for turn in range(args.rounds):
            texts = random_prompts(trainer.processing_class, args.prompts, args.prompt_tokens, turn)
            prompts = [text for text in texts for _ in range(args.samples)]
            runs = (rollouts, ours), (None, theirs)
            for rollout_func, times in reversed(runs) if turn % 2 else runs:
                times.append(timed(trainer, rollout_func, prompts, args.tokens))
            print(f"kvgrove took {ours[-1]:.2f} s, and TRL {theirs[-1]:.2f} s", file=sys.stderr)
    dtype = str(trainer.model.dtype).removeprefix("torch.")
    work = (
        f"Rollouts of {args.prompts} prompts of {args.prompt_tokens} tokens, "
        f"{args.samples} samples of {args.tokens} each, {dtype}"
    )
    figures = (f"{np.median(times):.2f} s" for times in (ours, theirs))
    return [Row.of_rounds(work, "TRL's generation", np.divide(theirs, ours), 10, *figures)]


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device")
    parser.add_argument("--dtype")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    return parser


if __name__ == "__main__":
    show(rows(parser().parse_args()))
