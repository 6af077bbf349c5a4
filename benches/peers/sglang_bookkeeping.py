"""SGLang's radix cache and paged allocator, without a model, as a contender."""

import os
import sys
from array import array
from collections.abc import Callable
from types import SimpleNamespace
from unittest.mock import MagicMock

# SGLang and torch read these on import.
os.environ["DO_NOT_TRACK"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["OMP_NUM_THREADS"] = "1"

import sglang

# Only SGLang's vision models use torchvision, which would tie the benchmark to one torch build.
sys.modules["torchvision"] = MagicMock()
sys.modules["torchvision.transforms"] = MagicMock()
sys.modules["torchvision.transforms.functional"] = MagicMock()

import torch
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.mem_cache.allocation import alloc_for_decode, alloc_token_slots
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.rust_tree_core.adapter import RustUnifiedTreeCore
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_params import SamplingParams

from benches.peers import workload
from benches.peers.traffic import MAX_SEQ_TOKENS, Tokens
from benches.peers.workload import BLOCK_TOKENS, DECODE_TOKEN, Admission, Contender, Steps


def as_array(tokens: Tokens) -> "array[int]":
    return array("q", tokens.tobytes())


def new_cache(pool_tokens: int, sequences: int, seq_tokens: int) -> UnifiedRadixCache:
    cache = UnifiedRadixCache(
        CacheInitParams(
            disable=False,
            req_to_token_pool=ReqToTokenPool(sequences, seq_tokens, "cpu", False),
            token_to_kv_pool_allocator=PagedTokenToKVPoolAllocator(
                pool_tokens, BLOCK_TOKENS, torch.bfloat16, "cpu", kvcache=None, need_sort=False
            ),
            page_size=BLOCK_TOKENS,
            tree_components=(ComponentType.FULL,),
        )
    )
    if not isinstance(cache.tree_core, RustUnifiedTreeCore):
        raise RuntimeError(f"SGLang fell back to its Python tree under torch {torch.__version__}")
    return cache


def new_admit(pool_tokens: int) -> Callable[["array[int]"], int]:
    cache = new_cache(pool_tokens, 1, MAX_SEQ_TOKENS)

    def admit(prompt: "array[int]") -> int:
        match = cache.match_prefix(MatchPrefixParams(key=RadixKey(prompt, limit=len(prompt) - 1)))
        hit_tokens: int = match.device_prefix_len
        lock = cache.lock(match.last_device_node)
        # Whole pages at once: `alloc_extend` is a GPU kernel, and its CPU fallback is slow.
        new_tokens = -(-len(prompt) // BLOCK_TOKENS) * BLOCK_TOKENS - hit_tokens
        slots = alloc_token_slots(cache, new_tokens)
        if hit_tokens:
            slots = torch.cat((cache.path_device_indices(match.last_device_node), slots))
        # The tree takes the full pages; a partial last page goes back to the allocator.
        key = RadixKey(prompt).page_aligned(BLOCK_TOKENS)
        cache.insert(InsertParams(key=key, value=slots[: len(key)], prev_prefix_len=hit_tokens))
        cache.token_to_kv_pool_allocator.free_segment(slots[len(key) :], start_pos=len(key))
        cache.unlock(lock)
        return hit_tokens

    return admit


def new_list_admit(pool_tokens: int) -> Callable[[list[int]], int]:
    admit = new_admit(pool_tokens)
    return lambda prompt: admit(array("q", prompt))


def new_steps(prompts: list[Tokens], pool_tokens: int) -> Steps:
    length = workload.DECODE_PROMPT_TOKENS
    steps = workload.WARM_UP_STEPS + workload.DECODE_STEPS
    cache = new_cache(pool_tokens, len(prompts), length + steps)
    sampling = SamplingParams(max_new_tokens=MAX_SEQ_TOKENS, ignore_eos=True)
    requests = [Req(str(i), "", as_array(tokens), sampling) for i, tokens in enumerate(prompts)]
    rows = cache.req_to_token_pool.alloc(requests)
    for row, request in zip(rows, requests, strict=True):
        cache.req_to_token_pool.write((row, slice(length)), alloc_token_slots(cache, length))
        request.kv.kv_allocated_len = request.kv.kv_committed_len = length
    batch = ScheduleBatch(
        requests,
        req_to_token_pool=cache.req_to_token_pool,
        tree_cache=cache,
        model_config=SimpleNamespace(is_encoder_decoder=False),
        device="cpu",
    )
    batch.req_pool_indices = batch.req_pool_indices_cpu = torch.tensor(rows)
    batch.seq_lens = batch.seq_lens_cpu = torch.full((len(rows),), length)

    def step() -> None:
        for request in requests:
            request.output_ids.append(DECODE_TOKEN)
        alloc_for_decode(batch, token_per_req=1)
        batch.seq_lens = batch.seq_lens_cpu = batch.seq_lens + 1

    return workload.repeated(step)


def main() -> None:
    get_context().override_server_args(page_size=BLOCK_TOKENS).install()
    admissions = {
        "array": Admission(as_array, new_admit),
        "list": Admission(lambda tokens: tokens.tolist(), new_list_admit),
    }
    workload.serve(Contender(sglang.__version__, admissions, {"cache": new_steps}))


if __name__ == "__main__":
    main()
