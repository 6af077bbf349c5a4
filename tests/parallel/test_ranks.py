"""Tensor parallelism with real processes. `every_case.py` has the cases that take longer."""

import asyncio
import os
import signal

import pytest

import kvgrove as kg
from tests.parallel.support import Ranks, has_ended, new_llm, process_id, pytest_under_torchrun
from tests.support import greedy, random_tokens, until
from tests.tiny import stock_greedy, tiny_model


@pytest.mark.slow
def test_two_of_torchruns_ranks():
    long_cases = "qwen3_next-", "draft", "sizes1"
    pytest_under_torchrun(2, "tests/parallel/on_ranks.py", "-k", f"not ({' or '.join(long_cases)})")


async def test_a_killed_rank_ends_every_request_and_every_process(tmp_path):
    model, ranks, prompt = tiny_model("llama"), Ranks(), random_tokens(40, seed=0)
    async with kg.Engine.from_pretrained(
        model,
        tensor_parallel_size=2,
        cache=kg.CacheConfig(max_tokens=8192),
        scheduler=kg.SchedulerConfig(max_batch_size=2),
        stores=[kg.DiskStore(tmp_path)],
        connector=ranks,
    ) as engine:
        result = await engine.generate(prompt, greedy(4))
        assert result.outputs[0].token_ids == stock_greedy(model, prompt, 4)
        calls = [asyncio.create_task(engine.generate([n], greedy(2000))) for n in range(4)]
        await until(lambda: engine.stats().steps > 30)
        os.kill(pid := ranks.run(process_id)[1], signal.SIGKILL)
        for error in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(error, kg.EngineClosedError)
            assert f"rank 1 (process {pid}) was killed by signal 9" in str(error)
        assert not engine.is_running
        with pytest.raises(kg.EngineClosedError, match="killed by signal 9"):
            await engine.generate(prompt)
    assert engine.cache.stats().live_blocks == 0
    assert has_ended(pid, 0)


def hooked():
    model = tiny_model("llama")
    model.lm_head.register_forward_hook(lambda _, __, logits: 2 * logits)
    return model


@pytest.mark.parametrize(
    ("model", "options", "error", "cause"),
    [
        ("llama", {"size": 0}, kg.InvalidArgumentError, "tensor_parallel_size"),
        ("llama", {"size": "2"}, kg.ArgumentTypeError, "tensor_parallel_size"),
        ("llama", {"size": 3}, kg.UnsupportedModelError, "4 attention heads"),
        ("llama", {"distributed_timeout_s": 0}, kg.InvalidArgumentError, "distributed_timeout_s"),
        ("llama", {"deterministic": True}, kg.InvalidArgumentError, "deterministic"),
        ("llama", {"quantization": "int8"}, kg.InvalidArgumentError, "quantization"),
        ("llama", {"share_weights": True}, kg.InvalidArgumentError, "share_weights"),
        ("llama", {"cuda_graphs": [1]}, kg.InvalidArgumentError, "CUDA graphs"),
        ("gpt2", {}, kg.UnsupportedModelError, "no plan"),
        (hooked, {}, kg.UnsupportedModelError, "lm_head has a forward hook"),
    ],
)
def test_refusals_come_before_any_process_starts(model, options, error, cause, monkeypatch):
    monkeypatch.setattr("sys.executable", "/no/interpreter")
    with pytest.raises(error, match=cause):
        new_llm(model() if callable(model) else tiny_model(model), **options)
