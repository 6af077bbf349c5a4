"""Teach SmolLM2 to avoid the letter e with TRL's GRPO, on rollouts from kvgrove.

    python examples/grpo.py [--steps N] [--lora]

It runs on the CPU, and needs the trl extra.
"""

import argparse
import tempfile

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from kvgrove.integrations.trl import Rollouts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = "a fossil", "a comet", "a glacier", "a violin", "a volcano", "an atom", "a tide", "a fern"


def without_e(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    """Return the share of each answer's words that have no e."""
    answers = [messages[0]["content"].lower().split() for messages in completions]
    return [sum("e" not in word for word in words) / max(1, len(words)) for words in answers]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--lora", action="store_true", help="train only an adapter")
    args = parser.parse_args(arguments)
    chats = [[{"role": "user", "content": f"What is {topic}?"}] for topic in TOPICS]

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=args.steps,
            learning_rate=1e-3 if args.lora else 3e-5,
            per_device_train_batch_size=8,
            num_generations=8,
            max_completion_length=24,
            pad_to_multiple_of=None,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = GRPOTrainer(
            args.model,
            without_e,
            config,
            Dataset.from_dict({"prompt": chats}),
            peft_config=LoraConfig(task_type="CAUSAL_LM") if args.lora else None,
            rollout_func=Rollouts(),
        )
        trainer.train()

    for entry in trainer.state.log_history[:-1]:
        print(f"Step {entry['step']}: {entry['reward']:.0%} of the words have no e")


if __name__ == "__main__":
    main()
