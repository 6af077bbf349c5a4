"""Time kvgrove's books through its public API, without a model, and print one line of JSON."""

import json
from collections.abc import Callable
from functools import partial

import numpy as np

import kvgrove as kg
from benches.peers import workload
from benches.peers.workload import BLOCK_TOKENS, DECODE_POOL_TOKENS, DECODE_TOKEN, Tokens


def new_cache(eviction: str, pool_tokens: int) -> kg.KVCacheManager:
    config = kg.CacheConfig(
        max_tokens=pool_tokens, tokens_per_block=BLOCK_TOKENS, eviction=eviction
    )
    return kg.KVCacheManager([kg.Attention(num_kv_heads=1, head_dim=64)], config, device="meta")


def new_admit(eviction: str, pool_tokens: int) -> Callable[[Tokens | list[int]], int]:
    cache = new_cache(eviction, pool_tokens)

    def admit(prompt: Tokens | list[int]) -> int:
        with cache.open(prompt) as seq, cache.prepare([seq]) as step:
            step.commit()
            return seq.cached_tokens

    return admit


def new_step(eviction: str, prompts: list[Tokens]) -> Callable[[], None]:
    cache = new_cache(eviction, DECODE_POOL_TOKENS)
    seqs, tokens = [cache.open(prompt) for prompt in prompts], np.full(len(prompts), DECODE_TOKEN)

    def step() -> None:
        with cache.prepare(seqs) as step:
            step.block_table(0)
            step.slots(0)
            step.commit(tokens)

    step()  # The prefill.
    return step


def main() -> None:
    parser = workload.argument_parser(__doc__)
    parser.add_argument("--eviction", default="lru")
    args = parser.parse_args()
    admit = partial(new_admit, args.eviction)
    # A fresh copy, as SGLang's array is: both read their input from the processor's cache.
    as_array = np.copy
    bytes_per_block = workload.bytes_per_block(admit, as_array)
    prompts = workload.prompts(args.requests, args.trace)
    list_us, hit_rate = workload.admit_release(admit, np.ndarray.tolist, prompts, args.pool_tokens)
    report = {
        "peer": "kvgrove",
        "version": kg.__version__,
        "admit_release_us_list": list_us,
        "admit_release_us_array": workload.admit_release(
            admit, as_array, prompts, args.pool_tokens
        )[0],
        "decode_step_us": workload.decode_step_us(partial(new_step, args.eviction)),
        "scheduler_step_us": None,
        "bytes_per_block": bytes_per_block,
        "hit_rate": round(hit_rate, 4),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
