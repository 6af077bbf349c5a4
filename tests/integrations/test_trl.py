"""`Rollouts` in real runs of TRL's `GRPOTrainer`."""

import copy
import threading

import peft
import pytest
import torch
import transformers
from trl.chat_template_utils import qwen3_chat_template

import kvgrove as kg
from examples import grpo
from kvgrove.integrations.trl import Rollouts
from tests.chat.support import chat_tokenizer, hermes_call
from tests.images.tiny import picture, tiny_image_model, tiny_processor, user
from tests.integrations.support import (
    CHATS,
    Checked,
    new_model,
    new_trainer,
    stock_logprobs,
    tokenizer,
)
from tests.tiny import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:You are using `rollout_func`")

METHODS = {
    "full": lambda: None,
    "lora": lambda: peft.LoraConfig(r=4, target_modules="all-linear"),
    "lora-and-norms": lambda: peft.LoraConfig(r=4, modules_to_save=["input_layernorm"]),
    "ia3": lambda: peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]),
}


def spy(monkeypatch, name):
    """Record the calls of a method of `LLM`, as the object, the arguments and the result."""
    calls, method = [], getattr(kg.LLM, name)

    def record(llm, *arguments, **options):
        calls.append((llm, arguments, result := method(llm, *arguments, **options)))
        return result

    monkeypatch.setattr(kg.LLM, name, record)
    return calls


def engine_threads():
    return [thread for thread in threading.enumerate() if thread.name == "kvgrove engine"]


@pytest.mark.parametrize("method", ["full", "lora"])
def test_rollouts_after_each_step_equal_a_fresh_engines(method, tmp_path, monkeypatch, caplog):
    checked, weights, before = Checked(), [], engine_threads()

    def rollouts(prompts, trainer):
        weights.append(copy.deepcopy(trainer.model.state_dict()))
        return checked(prompts, trainer)

    def fresh(state, prompts, decodings):
        model = new_model()
        model = peft.get_peft_model(model, METHODS[method]()) if method == "lora" else model
        model.load_state_dict(state)
        model = model.merge_and_unload() if method == "lora" else model
        with kg.LLM.from_pretrained(model) as llm:
            results = llm.generate(prompts, decodings, progress=False)
        return [output for result in results for output in result.outputs]

    requests, updates = spy(monkeypatch, "generate"), spy(monkeypatch, "update_weights")
    options = {"peft_config": METHODS[method]()}
    new_trainer(tmp_path, rollouts, trainer_options=options).train()
    assert engine_threads() == before
    assert not [record for record in caplog.records if record.name in ("asyncio", "kvgrove")]
    assert len(updates) == {"full": 2, "lora": 0}[method]
    assert [call.step for call in checked.calls] == [0, 1, 2]
    for call, (_, request, _) in zip(checked.calls, list(requests), strict=True):
        assert [decoding.n for decoding in request[1]] == [4, 4]
        outputs = fresh(weights[call.step], *request)
        assert [output.token_ids for output in outputs] == call.completion_ids
        torch.testing.assert_close([o.logprobs for o in outputs], call.logprobs, atol=1e-3, rtol=0)
        if call.step:
            stale = fresh(weights[call.step - 1], *request)
            assert [output.token_ids for output in stale] != call.completion_ids


@pytest.mark.parametrize("method", ["lora-and-norms", "ia3"])
def test_other_peft_methods_stay_on_policy(method, tmp_path):
    checked, options = Checked(), {"peft_config": METHODS[method]()}
    new_trainer(tmp_path, checked, trainer_options=options).train()
    assert len(checked.calls) == 3


@pytest.mark.parametrize("method", ["full", "lora"])
def test_weights_are_never_stale(method, tmp_path):
    checked = Checked()
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    options |= {"load_best_model_at_end": True, "max_steps": 2}
    extra = {"peft_config": METHODS[method]()}
    first = new_trainer(tmp_path, checked, trainer_options=extra, **options)
    second = new_trainer(tmp_path / "second", checked, new_model(seed=1), max_steps=1)
    first.train()
    whole_run = [call for call in checked.calls if call.step >= 1 and call.is_training]
    first.evaluate()
    for weight in first.model.parameters():
        weight.data.mul_(1.5)  # Neither the step nor a tensor's version shows this.
    first.evaluate()
    second.evaluate()
    first.evaluate()
    second.train()
    second.train()

    checked.calls.clear()
    extra = {"peft_config": METHODS[method]()}
    resumed = new_trainer(tmp_path, checked, trainer_options=extra, **options)
    resumed.evaluate()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    again = [call.completion_ids for call in checked.calls if call.is_training]
    assert len(again) == 1
    assert again == [call.completion_ids for call in whole_run]


def test_weights_that_change_after_an_interrupted_run_are_followed(tmp_path):
    checked = Checked()

    def interrupted(prompts, trainer):
        checked(prompts, trainer)
        raise KeyboardInterrupt

    trainer = new_trainer(tmp_path, interrupted)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.model.load_state_dict(new_model(seed=1).state_dict())
    with checked.rollouts:
        checked(CHATS, trainer)


def test_a_step_has_one_update_and_the_trainer_has_the_memory(tmp_path, monkeypatch):
    updates, requests = spy(monkeypatch, "update_weights"), spy(monkeypatch, "generate")
    checked = Checked()

    def rollouts(prompts, trainer):
        output = checked(prompts, trainer)
        llm, _, results = requests[-1]
        assert llm.cache.match(output["prompt_ids"][0]).tokens == 0  # The pool has been emptied.
        assert [len(result.outputs) for result in results] == [4, 4]
        return output

    options = {"gradient_accumulation_steps": 2, "steps_per_generation": 1, "max_steps": 2}
    new_trainer(tmp_path, rollouts, **options).train()
    assert [call.step for call in checked.calls] == [0, 0, 1, 1]
    assert len(updates) == 1


@pytest.mark.parametrize("options", [{}, {"share_weights": True}], ids=["copied", "shared"])
def test_mixed_precision(options, tmp_path, monkeypatch):
    requests = spy(monkeypatch, "generate")
    new_trainer(tmp_path, Checked(atol=0.3, **options), bf16=True, learning_rate=0.005).train()
    dtypes = [llm.cache.dtype for llm, *_ in requests]
    assert dtypes == [torch.float32 if options else torch.bfloat16] * 3


def test_runs_repeat_while_seeds_steps_and_samples_differ(tmp_path):
    def completions(seed):
        found, options = [], {"learning_rate": 0.0, "max_steps": 2, "seed": seed}
        options["generation_kwargs"] = {"min_new_tokens": 6}  # Short ones could agree by chance.
        with Rollouts() as rollouts:

            def record(prompts, trainer):
                found.extend((output := rollouts(prompts, trainer))["completion_ids"])
                return output

            new_trainer(tmp_path, record, prompts=CHATS[:1] * 4, **options).train()
        return list(map(tuple, found))

    first = completions(1)
    assert first == completions(1)
    assert len({*first, *completions(2)}) == 2 * len(first) == 32


@pytest.mark.parametrize("prompts", [CHATS, ["Once", "Twice upon a time"]], ids=["chats", "texts"])
def test_greedy_rollouts_equal_trls_own(prompts, tmp_path):
    options = {
        "chat_template_kwargs": {"enable_thinking": False},
        "repetition_penalty": 1.3,
        "generation_kwargs": {"do_sample": False, "max_new_tokens": 12},
    }
    trainer = new_trainer(tmp_path, None, prompts=prompts, **options)
    _, (unstopped, *_), *_ = trainer._generate(prompts)
    (model := new_model()).generation_config.eos_token_id = unstopped[4]
    model.generation_config.suppress_tokens = [unstopped[-1]]
    trainer = new_trainer(tmp_path, None, model, prompts, **options)
    prompt_ids, completion_ids, *_ = trainer._generate(prompts)
    with Rollouts() as rollouts:
        output = rollouts(prompts, trainer)
    assert (output["prompt_ids"], output["completion_ids"]) == (prompt_ids, completion_ids)
    assert len(completion_ids[0]) == 5


@pytest.mark.parametrize(
    ("options", "process"),
    [
        ({"temperature": 0.6}, transformers.TemperatureLogitsWarper(0.6)),
        ({"top_k": 5}, transformers.TopKLogitsWarper(5)),
        ({"top_p": 0.5}, transformers.TopPLogitsWarper(0.5)),
        ({"min_p": 0.4}, transformers.MinPLogitsWarper(0.4)),
        ({"repetition_penalty": 2.0}, transformers.RepetitionPenaltyLogitsProcessor(2.0)),
        ({"top_k": 5, "generation_kwargs": {"top_k": 9}}, transformers.TopKLogitsWarper(9)),
    ],
    ids=["temperature", "top_k", "top_p", "min_p", "repetition_penalty", "generation_kwargs"],
)
def test_logprobs_are_those_of_the_trainers_distribution(options, process, tmp_path):
    trainer = new_trainer(tmp_path, None, **options)
    with Rollouts() as rollouts:
        output = rollouts([CHATS[0], CHATS[1], CHATS[0]], trainer)
    for prompt, completion, logprobs in zip(*output.values(), strict=True):
        expected = stock_logprobs(trainer.model, prompt, completion, process)
        torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)


def test_the_turns_after_tool_calls_come_from_the_cache(tmp_path, monkeypatch):
    def now() -> str:
        """Tell the time."""
        return "noon"

    # The call is one token, so that a bias can make a random model say it.
    text = chat_tokenizer(qwen3_chat_template, added=[hermes_call("now")])
    model = tiny_model("llama", vocab_size=len(text), max_position_embeddings=2048)
    options = {"max_steps": 2, "max_completion_length": 200, "max_tool_calling_iterations": 1}
    biases = [[[len(text) - 1], 50.0], [[text.eos_token_id], 100.0]]
    options["generation_kwargs"] = {"sequence_bias": biases, "min_new_tokens": 1}
    extra = {"tools": [now], "processing_class": text}
    trainer = new_trainer(tmp_path, Rollouts(), model, trainer_options=extra, **options)
    requests = spy(monkeypatch, "generate")
    monkeypatch.setattr(type(model), "generate", None)
    trainer.train()
    assert len(requests) == 4
    for (_, (firsts, _), _), (_, (seconds, _), results) in requests[:2], requests[2:]:
        assert all("Tell the time" in text.decode(ids) for ids in firsts)
        assert all("noon" in text.decode(ids) for ids in seconds)
        assert min(result.cached_tokens for result in results) >= min(map(len, firsts))


def test_prompts_with_images(tmp_path):
    model, processor = tiny_image_model("llava"), tiny_processor("llava")
    processor.tokenizer.eos_token = "<end>"
    chats = [[user(picture(seed), "What is it?")] for seed in (0, 0, 1)] + [[user("Hi")]]
    options = {"generation_kwargs": {"do_sample": False}}
    trainer = new_trainer(tmp_path, None, model, CHATS, {"processing_class": processor}, **options)
    prompt_ids, completion_ids, *_ = trainer._generate(chats)
    with Rollouts() as rollouts:
        output = rollouts(chats, trainer)
    assert (output["prompt_ids"], output["completion_ids"]) == (prompt_ids, completion_ids)
    assert completion_ids[0] != completion_ids[2]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"generation_kwargs": {"typical_p": 0.5}}, "typical_p"),
        ({"generation_kwargs": {"presence_penalty": 1}}, "presence_penalty"),
        ({"generation_kwargs": {"bad_words_ids": [[3, 4]]}}, "bad_words_ids"),
        ({"vllm_structured_outputs_regex": "a+"}, "vllm_structured_outputs_regex"),
    ],
)
def test_what_cannot_be_followed_is_refused(options, cause, tmp_path):
    with pytest.raises(kg.InvalidArgumentError, match=cause):
        new_trainer(tmp_path, Rollouts(), **options).train()


def test_the_models_own_generation_config_is_not_ignored(tmp_path):
    (model := new_model()).generation_config.no_repeat_ngram_size = 2
    with pytest.raises(kg.InvalidArgumentError, match="no_repeat_ngram_size"):
        new_trainer(tmp_path, Rollouts(), model).train()


def test_wrong_options_are_refused_at_once():
    with pytest.raises(kg.ArgumentTypeError, match="temperature"):
        Rollouts(temperature=0.5)
    with pytest.raises(kg.InvalidArgumentError, match="chat_template"):
        Rollouts(chat_template="{{ messages }}")


def test_the_example_trains(tmp_path, capsys):
    for part in new_model(), tokenizer():
        part.save_pretrained(tmp_path)
    grpo.main(["--model", str(tmp_path), "--steps", "2"])
    lines = capsys.readouterr().out.splitlines()[-2:]
    assert [line.partition(":")[0] for line in lines] == ["Step 1", "Step 2"]
