"""vLLM's KV cache manager and scheduler, without a model, as a contender."""

import os
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from itertools import count
from types import SimpleNamespace
from typing import TypeAlias

# vLLM and torch read these on import.
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["DO_NOT_TRACK"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"
os.environ["VLLM_LOGGING_STREAM"] = "ext://sys.stderr"
os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1"

import torch
from vllm.config import CacheConfig, DeviceConfig, SchedulerConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from benches.peers import workload
from benches.peers.traffic import MAX_SEQ_TOKENS, Tokens
from benches.peers.workload import BLOCK_TOKENS, DECODE_TOKEN, Admission, Contender, Steps

NewRequest: TypeAlias = Callable[[list[int]], Request]


def request_factory() -> NewRequest:
    hash_fn = get_hash_fn_by_name("xxhash")  # Its fastest.
    init_none_hash(hash_fn)
    hasher = get_request_block_hasher(BLOCK_TOKENS, hash_fn)
    sampling = SamplingParams(max_tokens=MAX_SEQ_TOKENS, ignore_eos=True)
    ids = map(str, count())
    return lambda prompt: Request(next(ids), prompt, sampling, None, block_hasher=hasher)


def pool_config(pool_tokens: int) -> KVCacheConfig:
    spec = FullAttentionSpec(
        block_size=BLOCK_TOKENS, num_kv_heads=1, head_size=64, dtype=torch.bfloat16
    )
    blocks = pool_tokens // BLOCK_TOKENS + 1  # One is vLLM's null block.
    return KVCacheConfig(blocks, [], [KVCacheGroupSpec(["layer"], spec)])


def new_manager(pool_tokens: int) -> KVCacheManager:
    return KVCacheManager(pool_config(pool_tokens), MAX_SEQ_TOKENS, BLOCK_TOKENS, BLOCK_TOKENS)


def prefill(manager: KVCacheManager, request: Request) -> int:
    """Match, allocate and publish the prompt, and return the tokens that hit."""
    manager.new_step_starts()
    blocks, hit_tokens, _ = manager.get_computed_blocks(request)
    if manager.allocate_slots(request, request.num_tokens - hit_tokens, hit_tokens, blocks) is None:
        raise MemoryError("the prompt does not fit in the pool")
    request.num_computed_tokens = request.num_tokens
    return int(hit_tokens)


def new_admit(new_request: NewRequest, pool_tokens: int) -> Callable[[list[int]], int]:
    manager = new_manager(pool_tokens)

    def admit(prompt: list[int]) -> int:
        request = new_request(prompt)
        hit_tokens = prefill(manager, request)
        manager.free(request)
        return hit_tokens

    return admit


def new_cache_steps(new_request: NewRequest, prompts: list[Tokens], pool_tokens: int) -> Steps:
    manager = new_manager(pool_tokens)
    requests = [new_request(tokens.tolist()) for tokens in prompts]
    for request in requests:
        prefill(manager, request)

    def step() -> None:
        manager.new_step_starts()
        for request in requests:
            request.append_output_token_ids(DECODE_TOKEN)
            manager.allocate_slots(request, 1).get_block_ids(allow_none=True)
            request.num_computed_tokens += 1

    return workload.repeated(step)


def new_scheduler(sequences: int, step_tokens: int, pool_tokens: int) -> Scheduler:
    pool = pool_config(pool_tokens)
    config = VllmConfig(
        device_config=DeviceConfig("cpu"),
        cache_config=CacheConfig(block_size=BLOCK_TOKENS, enable_prefix_caching=True),
        scheduler_config=SchedulerConfig(
            max_num_seqs=sequences,
            max_num_batched_tokens=step_tokens,
            max_model_len=MAX_SEQ_TOKENS,
            is_encoder_decoder=False,
            async_scheduling=False,
        ),
    )
    config.cache_config.num_gpu_blocks = pool.num_blocks
    # What the scheduler asks about a text model. A real ModelConfig would import GPU kernels.
    config.model_config = SimpleNamespace(
        max_model_len=MAX_SEQ_TOKENS,
        multimodal_config=None,
        runner_type="generate",
        skip_tokenizer_init=True,
        is_diffusion=False,
        is_encoder_decoder=False,
        return_sampling_mask=False,
        supports_multimodal_inputs=False,
        uses_mrope=False,
    )
    return Scheduler(config, pool, StructuredOutputManager(config), BLOCK_TOKENS)


def new_scheduler_steps(new_request: NewRequest, prompts: list[Tokens], pool_tokens: int) -> Steps:
    scheduler = new_scheduler(len(prompts), sum(map(len, prompts)), pool_tokens)
    for tokens in prompts:
        scheduler.add_request(new_request(tokens.tolist()))
    ids = list(scheduler.requests)
    rows = {request_id: row for row, request_id in enumerate(ids)}
    output = ModelRunnerOutput(ids, rows, [[DECODE_TOKEN] for _ in ids])

    def step() -> None:
        plan = scheduler.schedule()
        if len(plan.num_scheduled_tokens) != len(ids):
            raise RuntimeError("the scheduler left sequences out of a step")
        scheduler.update_from_output(plan, output)

    step()  # The prefill.
    return workload.repeated(step)


def main() -> None:
    new_request = request_factory()
    admissions = {"list": Admission(lambda array: array.tolist(), partial(new_admit, new_request))}
    steps = {
        "cache": partial(new_cache_steps, new_request),
        "scheduler": partial(new_scheduler_steps, new_request),
    }
    workload.serve(Contender(version("vllm"), admissions, steps))


if __name__ == "__main__":
    main()
