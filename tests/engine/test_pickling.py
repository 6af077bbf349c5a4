"""Options, results and errors can go to another process, as `multiprocessing` and Ray send them."""

import copy
import dataclasses
import pickle

import pytest
import torch

import kvgrove as kg
from tests.grammars.support import byte_tokenizer
from tests.images.tiny import picture
from tests.support import Checksum, greedy, new_engine
from tests.tiny import tiny_model


def pickled(value):
    return pickle.loads(pickle.dumps(value))


copies = pytest.mark.parametrize("copied", [pickled, copy.deepcopy])


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def negated(token_ids, logits):
    return -logits


GRAMMAR = kg.Grammar.json_schema({"type": "integer"})
OPTIONS = [
    kg.Sampling(logit_bias={1: 2}, stop="x", grammar=GRAMMAR, logits_processors=[negated], seed=3),
    kg.BeamSearch(width=3, stop=["a", "b"], grammar=kg.Grammar.choice(["a", "b"])),
    kg.Chat([{"role": "user", "content": "Hi"}], tools=[add], tool_choice="add"),
    kg.CacheConfig(max_bytes="1MiB", kv_dtype=torch.float8_e4m3fn, kv_scales=[(1.0, 2.0)]),
    kg.SchedulerConfig(max_batch_size=3),
    kg.AdapterConfig(host_bytes="1MiB"),
    kg.TenantConfig(share_cache=True),
    kg.Retention([kg.TokenRange(0, 4, priority=80, duration_s=2)], decode_priority=10),
    kg.NGramDraft(3),
    kg.ModelDraft("a/folder", cache=kg.CacheConfig(max_tokens=64)),
    kg.Attention(2, 16),
]


@copies
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: type(options).__name__)
def test_options(options, copied):
    assert copied(options) == options


@copies
def test_a_chat_keeps_its_pixels(copied):
    chat = kg.Chat([{"role": "user", "content": [{"type": "image", "image": picture(0)}]}])
    assert copied(chat).images[0].decode().tobytes() == picture(0).tobytes()


@copies
async def test_a_search_keeps_its_trie(copied):
    trie = kg.TokenTrie([[5, 6], [1], [5, 7, 8], [2, 3]])
    search = kg.BeamSearch(width=4, allowed=trie, exclude=[3])
    async with new_engine(Checksum()) as engine:
        expected = await engine.generate([1, 2], search)
        assert (await engine.generate([1, 2], copied(search))).outputs == expected.outputs
    assert sorted(output.entry for output in expected.outputs) == [0, 1, 2]


@copies
async def test_results(copied):
    cache = kg.CacheConfig(max_tokens=256)
    async with kg.Engine.from_pretrained(
        tiny_model("llama"), tokenizer=byte_tokenizer(), cache=cache, model_id="first"
    ) as engine:
        async with engine.stream("Hello", greedy(3, logprobs=2, prompt_logprobs=1)) as stream:
            values = [delta async for delta in stream]
            values.append(await stream.result())
        values.append(await engine.generate("Hello", kg.BeamSearch(width=2, max_tokens=3)))
        values += await engine.score("Hello", [" you"])
        values += engine.stats(), engine.cache.stats(), engine.default_sampling
    for value in values:
        assert dataclasses.asdict(copied(value)) == dataclasses.asdict(value)


@copies
def test_errors(copied):
    exported = [getattr(kg, name) for name in kg.__all__ if name.endswith("Error")]
    result = kg.Result(outputs=[kg.Output(index=0, text="a")], prompt_tokens=1, cached_tokens=0)
    assert kg.OutputTruncatedError in exported
    for kind in exported:
        error = kind("why", result) if kind is kg.OutputTruncatedError else kind("why")
        error.add_note("in prompt 3")
        again = copied(error)
        assert (type(again), str(again), vars(again)) == (kind, "why", vars(error))
