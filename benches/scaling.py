"""The costs that grow with a fleet of replicas, without Ray: `python -m benches.scaling`."""

import json
import timeit
import tracemalloc
from collections.abc import Callable
from functools import partial
from itertools import cycle

import msgspec
import numpy as np

import kvgrove as kg
from benches.server import MODEL
from kvgrove.serve.kv_events import EventTranslator
from kvgrove.serve.prefix_index import PrefixIndex, PrefixKeys, ReplicaView, Report, prefix_keys

PROMPT_TOKENS, CHARS_PER_TOKEN = 4096, 4


def best_us(call: Callable[[], object]) -> str:
    return f"{1e6 * min(timeit.repeat(call, number=10, repeat=10)) / 10:,.0f} µs"


def routing() -> None:
    """Each prompt has a start that all share, and a second half that is new."""
    rng, size = np.random.default_rng(0), PROMPT_TOKENS * CHARS_PER_TOKEN
    shared = rng.bytes(size // 4).hex()

    def body() -> bytes:
        return json.dumps({"model": "m", "prompt": shared + rng.bytes(size // 4).hex()}).encode()

    print("parsing a prompt, and its keys:", best_us(partial(prefix_keys, body(), None)))
    for replicas in 2, 100, 1000:
        index, views = PrefixIndex(), [ReplicaView() for _ in range(replicas)]
        prompts = [prefix_keys(body(), None) for _ in range(5000)]
        tracemalloc.start()
        for view, keys in zip(cycle(views), prompts):
            index.update(view, Report(0, False, dict.fromkeys(keys.chunks, True), 0, 0), [])
        each = tracemalloc.get_traced_memory()[0] / len(prompts)
        tracemalloc.stop()
        keys = prefix_keys(body(), None)
        new = [key for key in keys.chunks if key not in views[0].keys]
        print(
            f"among {replicas}: choosing {best_us(partial(route, index, views, keys))}, learning a "
            f"prompt and its eviction {best_us(partial(learn, index, views[0], new))}, "
            f"{each:,.0f} bytes a prompt"
        )


def route(index: PrefixIndex, views: list[ReplicaView], keys: PrefixKeys) -> None:
    view = index.ranked(keys, views)[0]
    view.end(index.assign(keys, view))
    index.update(view, Report(0, False, {}, 0, 0), view.ended())


def learn(index: PrefixIndex, view: ReplicaView, keys: list[int]) -> None:
    for is_held in True, False:
        index.update(view, Report(0, False, dict.fromkeys(keys, is_held), 0, 0), [])


def events() -> None:
    engine = kg.Engine.from_pretrained(MODEL, cache=kg.CacheConfig(max_tokens=2 * PROMPT_TOKENS))
    prompt = np.random.default_rng(0).integers(49152, size=PROMPT_TOKENS)
    with engine.cache.events() as stream, engine.cache.open(prompt) as sequence:
        with engine.cache.prepare([sequence]) as step:
            for index, layer in enumerate(engine.cache.layers):
                kv = engine.cache.kv(index)[0].new_zeros(
                    PROMPT_TOKENS, layer.num_kv_heads, layer.head_dim
                )
                step.write(index, kv, kv)
            step.commit()
        (stored,) = stream.drain()

    def encode() -> bytes:
        return msgspec.msgpack.encode(list(EventTranslator(engine, False).translate(stored)))

    print(f"a prompt's event: {best_us(encode)}, {len(encode()):,} bytes")


if __name__ == "__main__":
    routing()
    events()
