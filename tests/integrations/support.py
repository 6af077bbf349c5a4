"""A real `GRPOTrainer` over a tiny model, and rollouts that are checked as they are made."""

import copy
from functools import cache
from types import SimpleNamespace

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from kvgrove.integrations.trl import Rollouts
from tests.chat.support import chat_tokenizer
from tests.tiny import tiny_model

tokenizer = cache(chat_tokenizer)
CHATS = [[{"role": "user", "content": text}] for text in ("Why?", "Name a river.", "Hi", "Go on")]


def new_model(seed=0):
    return tiny_model("llama", seed=seed, vocab_size=len(tokenizer()))


def reward(completion_ids, **_):
    return [sum(ids) / 1000 for ids in completion_ids]


def new_trainer(folder, rollouts, model=None, prompts=CHATS, trainer_options=(), **options):
    """Its learning rate is so high that the weights of any other step give other answers."""
    settings = {
        "max_steps": 3,
        "learning_rate": 0.02,
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": 8,
        "per_device_eval_batch_size": 4,
        "num_generations": 4,
        "max_completion_length": 6,
        "pad_to_multiple_of": None,
        "use_cpu": True,
        "bf16": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    dataset = Dataset.from_dict({"prompt": prompts})
    return GRPOTrainer(
        model or new_model(),
        reward,
        GRPOConfig(str(folder), **settings | options),
        dataset,
        dataset,
        rollout_func=rollouts,
        **{"processing_class": copy.deepcopy(tokenizer()), **dict(trainer_options)},
    )


@torch.no_grad()
def stock_logprobs(model, prompt, completion, process=lambda ids, logits: logits, **inputs):
    """Return the log-probabilities of a completion by the model's own forward pass."""
    ids = torch.tensor([prompt + completion])
    logits = model(ids, **inputs).logits[0].float()
    return [
        process(ids[:, :at], logits[None, at - 1]).log_softmax(-1)[0, ids[0, at]].item()
        for at in range(len(prompt), ids.shape[1])
    ]


class Checked:
    """Compares each rollout's log-probabilities with those of the trainer's model at that time."""

    def __init__(self, atol=1e-3, **options):
        self.rollouts, self.calls, self._atol = Rollouts(**options), [], atol

    def __call__(self, prompts, trainer):
        output = self.rollouts(prompts, trainer)
        for prompt, completion, logprobs in zip(*output.values(), strict=True):
            expected = stock_logprobs(trainer.model, prompt, completion)
            torch.testing.assert_close(logprobs, expected, atol=self._atol, rtol=0)
        step, is_training = trainer.state.global_step, trainer.model.training
        self.calls.append(
            SimpleNamespace(step=step, is_training=is_training, **copy.deepcopy(output))
        )
        return output
