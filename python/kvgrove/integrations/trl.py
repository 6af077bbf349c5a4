"""Rollouts for TRL's `GRPOTrainer`, from an engine in the trainer's process.

TRL has no public way to ask how it would tokenise or sample, so this calls the same private methods
as its own generation does. Nothing is worked out a second time, and so nothing can differ.
"""

import hashlib
import inspect
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Self

import torch

from kvgrove.config import CacheConfig
from kvgrove.engine.engine import Engine
from kvgrove.errors import ArgumentTypeError, InvalidArgumentError, UnsupportedModelError
from kvgrove.integrations.policy import Policy
from kvgrove.models.generation_config import GenerationConfig
from kvgrove.models.quantized_layers import has_quantized_layers
from kvgrove.outputs import Output
from kvgrove.params import Chat, Sampling
from kvgrove.utils import needing

with needing("trl"):
    from trl.data_utils import prepare_multimodal_messages

from transformers import TrainerCallback

__all__ = ["Rollouts"]

_GPU_MEMORY_FRACTION = 0.3
"""The pool is sized before the optimizer has its state, and must fit beside it later."""

_AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

_DECIDED_BY_TRAINER = (
    *("revision", "tokenizer", "processor", "processor_kwargs", "chat_template"),
    *("tool_call_parser", "reasoning_parser"),
)

_GENERATION_KWARGS = {
    *("max_new_tokens", "min_new_tokens", "eos_token_id", "stop_strings", "do_sample"),
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("suppress_tokens", "bad_words_ids", "sequence_bias"),
    # These change no token.
    *("bos_token_id", "pad_token_id", "use_cache", "cache_implementation", "renormalize_logits"),
}


class Rollouts:
    """The `rollout_func` of a `GRPOTrainer`. `engine_options` go to `LLM.from_pretrained`.

    The model, the prompts' tokens and the sampling options are the trainer's. The engine starts
    with the first rollout, follows the trainer's weights, holds its pool's memory only while it
    generates, and closes when training ends, or an evaluation outside of it.
    """

    def __init__(self, **engine_options: Any) -> None:
        known = inspect.signature(Engine.from_pretrained).parameters
        for name in engine_options:
            if name in _DECIDED_BY_TRAINER:
                raise InvalidArgumentError(f"Rollouts takes no {name}: the trainer decides that")
            if name not in known or known[name].kind != inspect.Parameter.KEYWORD_ONLY:
                raise ArgumentTypeError(f"an engine has no option {name!r}")
        self._options = engine_options
        self._policy: Policy | None = None
        self._run: object = None
        """The `TrainerState` of the engine's trainer. Each call of `train` makes a new one."""

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """Sample one completion for each prompt. TRL has repeated each for its group."""
        _refuse_unsupported(trainer)
        sampling = _sampling(trainer)
        prompt_ids, images = trainer._tokenize_prompts(prompts)  # noqa: SLF001
        if images and trainer.tools:
            raise InvalidArgumentError("Rollouts takes images or tools, but not both together")
        requests = list(prompt_ids)
        for index in (index for index, own in enumerate(images or ()) if own):
            is_repeat = index > 0 and prompts[index] == prompts[index - 1]
            requests[index] = requests[index - 1] if is_repeat else _chat(prompts[index], trainer)

        callback = _Callback.of(trainer)
        callback.rollouts, callback.is_in_train = self, trainer.is_in_train
        try:
            policy = self._current_policy(trainer)
            outputs = _generate(policy, trainer, requests, prompt_ids, sampling)
        except BaseException:
            self.close()
            raise
        if trainer.tools:
            _serve_tool_loop(policy, trainer, sampling)
        else:
            policy.release_memory()
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [output.token_ids for output in outputs],
            "logprobs": [output.logprobs for output in outputs],
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the engine and its weights. A later rollout starts a new one."""
        policy, self._policy, self._run = self._policy, None, None
        if policy is not None:
            policy.close()

    def _current_policy(self, trainer: Any) -> Policy:
        """Return an engine that has the trainer's present weights."""
        # Some optimizers evaluate with other weights than they train with. Outside of training,
        # no step tells when the user has changed them.
        step = trainer.state.global_step, trainer.model.training
        version = step if trainer.is_in_train else object()
        policy = self._policy if self._run is trainer.state else None
        if policy is None or not policy.follow(trainer.model, version):
            self.close()
            policy = Policy(trainer.model, self._engine_options(trainer), version)
            self._policy, self._run = policy, trainer.state
        return policy

    def _engine_options(self, trainer: Any) -> dict[str, Any]:
        options = dict(self._options)
        is_processor = hasattr(trainer.processing_class, "tokenizer")
        options["processor" if is_processor else "tokenizer"] = trainer.processing_class
        if not (options.get("share_weights") or has_quantized_layers(trainer.model)):
            options.setdefault("dtype", _AUTOCAST_DTYPES.get(trainer.accelerator.mixed_precision))
        cache = options.get("cache") or CacheConfig()
        device = torch.device(options.get("device") or trainer.accelerator.device)
        if device.type != "cpu" and isinstance(cache, CacheConfig) and not _has_size(cache):
            options["cache"] = replace(cache, memory_fraction=_GPU_MEMORY_FRACTION)
        return options


class _Callback(TrainerCallback):
    """Counts one trainer's rollouts for their seeds, and closes the engine when it is done."""

    rollouts: Rollouts
    is_in_train: bool

    def __init__(self) -> None:
        self._state: object = None
        self._step = 0
        self._counts: defaultdict[bool, int] = defaultdict(int)

    @classmethod
    def of(cls, trainer: Any) -> Self:
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, cls):
                return callback
        trainer.add_callback(callback := cls())
        return callback

    def next_seed(self, trainer: Any) -> int:
        """The count restarts with each step, so a resumed run draws what the first would have."""
        step, is_training = trainer.state.global_step, trainer.model.training
        if self._state is not trainer.state or self._step != step:
            self._state, self._step = trainer.state, step
            self._counts.clear()
        self._counts[is_training] += 1
        # Ranks that each hold a part of one model must train on the same completions.
        rank = trainer.accelerator.process_index // trainer._tp_size  # noqa: SLF001
        key = trainer.args.seed, rank, step, is_training, self._counts[is_training]
        return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())

    def on_train_end(self, *arguments: Any, **keywords: Any) -> None:
        self.rollouts.close()

    def on_evaluate(self, *arguments: Any, **keywords: Any) -> None:
        if not self.is_in_train:
            self.rollouts.close()


def _refuse_unsupported(trainer: Any) -> None:
    if trainer.use_vllm:
        raise InvalidArgumentError("Rollouts takes the place of vLLM: set use_vllm=False")
    if trainer.args.vllm_structured_outputs_regex is not None:
        raise InvalidArgumentError("Rollouts cannot follow vllm_structured_outputs_regex")
    backend = trainer._dist  # noqa: SLF001
    if backend.is_zero3 or backend.fsdp_version == 1:
        raise UnsupportedModelError(
            "Rollouts cannot read weights that ZeRO-3 or FSDP 1 has sharded: use FSDP 2 or DDP"
        )


def _sampling(trainer: Any) -> Sampling:
    """Return what `generate` would do, which fills the trainer's gaps from the model's config."""
    if unknown := sorted(trainer.generation_kwargs.keys() - _GENERATION_KWARGS):
        raise InvalidArgumentError(f"Rollouts cannot follow generation_kwargs {', '.join(unknown)}")
    config, _ = trainer.model._prepare_generation_config(trainer.generation_config)  # noqa: SLF001
    own_eos = config.eos_token_id
    # TRL also cuts a completion at its own EOS tokens, whatever `generation_kwargs` say.
    eos = {*trainer.eos_token_ids, *([own_eos] if isinstance(own_eos, int) else own_eos or ())}
    model = SimpleNamespace(generation_config=config, eos_token_ids=eos - {None})
    try:
        sampling = GenerationConfig(model, None).sampling
    except UnsupportedModelError as error:
        raise InvalidArgumentError(
            f"Rollouts cannot follow the generation config of the trainer and its model: "
            f"{error.__cause__}"
        ) from None
    return replace(sampling, eos_token_ids=model.eos_token_ids, logprobs=0, logprobs_mode="sampled")


def _chat(messages: Any, trainer: Any) -> Chat:
    messages = prepare_multimodal_messages(messages)
    return Chat(messages, template_kwargs=trainer.chat_template_kwargs)


def _generate(
    policy: Policy,
    trainer: Any,
    requests: Sequence[list[int] | Chat],
    prompt_ids: Sequence[list[int]],
    sampling: Sampling,
) -> list[Output]:
    """Answer each request once. Equal ones become the samples of one request."""
    groups: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, request in enumerate(requests):
        groups[id(request) if isinstance(request, Chat) else tuple(request)].append(index)
    seed = _Callback.of(trainer).next_seed(trainer)
    results = policy.generate(
        [requests[group[0]] for group in groups.values()],
        [replace(sampling, n=len(group), seed=seed + group[0]) for group in groups.values()],
    )
    outputs: dict[int, Output] = {}
    for group, result in zip(groups.values(), results, strict=True):
        if result.prompt_tokens != (expected := len(prompt_ids[group[0]])):
            raise UnsupportedModelError(
                f"a prompt with images has {expected} tokens for the trainer, but "
                f"{result.prompt_tokens} for the engine"
            )
        outputs |= zip(group, result.outputs, strict=True)
    return [outputs[index] for index in range(len(requests))]


def _serve_tool_loop(policy: Policy, trainer: Any, sampling: Sampling) -> None:
    """Answer the turns after tool calls too, from the cache, and only then release the memory.

    TRL runs its tool loop right after `rollout_func`, and has no hook for those turns. Its own
    generation would give no log-probabilities for them, which the loop then fails on.
    """

    def next_turn(prompt_ids: list[list[int]], images: Any, num_generations: int) -> Any:
        if any(images or ()):
            raise InvalidArgumentError("Rollouts cannot take the images that a tool returns")
        outputs = _generate(policy, trainer, prompt_ids, prompt_ids, sampling)
        return [each.token_ids for each in outputs], [each.logprobs for each in outputs], None

    def tool_loop(*arguments: Any, **keywords: Any) -> Any:
        del vars(trainer)["_tool_call_loop"]
        vars(trainer)["_generate_single_turn"] = next_turn
        try:
            return trainer._tool_call_loop(*arguments, **keywords)  # noqa: SLF001
        finally:
            del vars(trainer)["_generate_single_turn"]
            policy.release_memory()

    vars(trainer)["_tool_call_loop"] = tool_loop


def _has_size(cache: CacheConfig) -> bool:
    sizes = cache.max_tokens, cache.max_bytes, cache.memory_fraction, cache.memory_utilization
    return any(size is not None for size in sizes)
