"""`kvgrove plan`, over configs in folders."""

import json
import re

import pytest
import torch
import transformers

from kvgrove.cache.manager import KVCacheManager
from kvgrove.cli.main import main
from kvgrove.config import CacheConfig
from kvgrove.models.footprint import read_footprint

# In bfloat16, a layer takes 128 bytes a token.
SHAPE = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
}
LAYERS = {
    "llama": {"num_hidden_layers": 2},
    "gemma3_text": {
        "num_hidden_layers": 6,
        "head_dim": 16,
        "sliding_window": 1024,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    },
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
}


@pytest.fixture
def plan(tmp_path, capsys):
    def run(family, *flags):
        if family:
            config = transformers.AutoConfig.for_model(family, **SHAPE, **LAYERS[family])
            config.save_pretrained(tmp_path)
        capsys.readouterr()
        return main(["plan", str(tmp_path), *flags]), *capsys.readouterr()

    return run


@pytest.mark.parametrize("ranks", ["2", "4"])
def test_ranks_divide_the_heads_until_each_has_one(plan, ranks):
    found = json.loads(plan("llama", "--memory", "1MiB", "-tp", ranks, "--json")[1])
    assert found["token_bytes"] == [{"from_length": 0, "bytes": 128}]
    assert (found["max_length"], found["tensor_parallel_size"]) == (8192, int(ranks))
    code, _, error = plan("llama", "--memory", "1MiB", "-tp", "3")
    assert code
    assert "4 attention heads" in error


def test_full_attention_grows_evenly(plan):
    found = json.loads(plan("llama", "--memory", "1MiB", "--json")[1])
    assert found["token_bytes"] == [{"from_length": 0, "bytes": 256}]
    assert (found["max_length"], found["max_context"]) == (4096, 8192)
    rows = [(row["length"], row["sequences"], row["state_slots"]) for row in found["rows"]]
    assert rows == [(1024, 4, None), (4096, 1, None), (8192, 0, None)]


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        (["--dtype", "float32"], 1008 * 512),
        (["--kv-dtype", "fp8"], 1008 * 128),
        (["--tokens-per-block", "512"], 1024 * 256),
    ],
)
def test_flags_change_the_size(plan, flags, size):
    found = json.loads(plan("llama", "--memory", "1MiB", "--lengths", "1k", "--json", *flags)[1])
    assert [row["sequence_bytes"] for row in found["rows"]] == [size]


def test_quantization_shows_what_the_weights_take(plan):
    found = json.loads(plan("llama", "--memory", "1MiB", "--quantization", "int8", "--json")[1])
    sizes = re.search(r"take ([\d.]+) .iB with int8, and ([\d.]+) .iB without", found["notes"][-1])
    assert 0.5 < float(sizes[1]) / float(sizes[2]) < 0.7
    assert found["token_bytes"] == [{"from_length": 0, "bytes": 256}]


def test_windows_stop_growing(plan):
    status, out, err = plan("gemma3_text", "--memory", "16MiB", "--lengths", "8192, 512")
    assert (status, err) == (0, "")
    assert out.splitlines()[1:] == [
        "Memory   16.0 MiB for the cache, without the weights",
        "Groups   1 for 1 layer with full attention",
        "         5 for 5 layers with a window of 1,024",
        "Block    2.0 KiB for 16 tokens of one group, in bfloat16",
        "Token    768 B up to 1,024 tokens",
        "         128 B past 1,024 tokens",
        "Longest  one sequence of 125,872 tokens fits; the model's context is 8,192",
        "",
        "Length        Each   Sequences",
        "   512   384.0 KiB          42",
        " 8,192     1.6 MiB           9",
    ]


def test_the_printed_config_holds_the_row(plan, tmp_path):
    flags = ["--memory", "100KiB", "--lengths", "40", "--tokens-per-block", "8"]
    out = plan("lfm2", *flags, "--kv-dtype", "fp8")[1]
    count, text = re.search(r"(\d+) +(CacheConfig.*)", out).groups()
    config = eval(text, {"CacheConfig": CacheConfig, "torch": torch})
    layers = read_footprint(str(tmp_path)).layers
    parts = [
        part
        for index in (0, 2)
        for part in zip(layers[index].shapes, layers[index].dtypes, strict=True)
    ]
    state_bytes = sum(torch.empty(shape, dtype=dtype).nbytes for shape, dtype in parts)
    assert int(count) == config.state_slots // 2 == 102_400 // (40 * 64 + 2 * state_bytes)

    cache = KVCacheManager(layers, config, device="meta", dtype=torch.bfloat16)
    seqs = [cache.open([index] * 40) for index in range(int(count))]
    with cache.prepare(seqs) as step:
        step.commit()
    assert {seq.num_computed for seq in seqs} == {40}


@pytest.mark.parametrize(
    ("family", "flags", "cause"),
    [
        (None, [], "config.json"),
        (None, ["--memory", "24G"], "--memory must be a size"),
        (None, ["--lengths", "4,096"], "commas"),
        (None, ["--lengths", "1GiB"], "--lengths must be tokens"),
        (None, ["--lengths", "0"], "at least 1"),
        (None, ["--tokens-per-block", "24"], "power of two"),
        ("llama", ["--memory", "24"], "24 bytes, but a sequence of one token takes 4,096"),
        ("llama", ["--lengths", "9k"], "9,000, but the model's context is 8,192"),
    ],
)
def test_an_error_is_one_line(plan, family, flags, cause):
    status, out, err = plan(family, "--memory", "1MiB", *flags)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err


def test_a_config_with_a_wrong_type_is_refused_with_the_cause(plan, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "hidden_size": "64"}')
    status, _, err = plan(None, "--memory", "1MiB")
    assert status == 1
    assert re.search("hidden_size.*expected int", err)
