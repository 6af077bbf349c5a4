"""Indexers of transformers' models: what is refused, adapters, half precision and planning."""

import asyncio
import functools
import json
import sys

import pytest
import torch
import transformers

import kvgrove as kg
from kvgrove.cache import slot_mapping
from kvgrove.cli.main import main
from kvgrove.models.loader import load
from tests.adapters.support import assert_all_differ, check, engine_for, make_adapter
from tests.models.paged import assert_stock_logits, new_cache
from tests.sparse.test_families import pytestmark  # noqa: F401
from tests.speculation.test_cache import path_to
from tests.support import random_tokens
from tests.tiny import TOP_K, tiny_model


def change(model, path, wrapper):
    """Give a module of the last layer a subclass whose `forward` is `wrapper(forward, ...)`."""
    part = model.model.layers[-1].get_submodule(path)

    class Changed(type(part)):
        @functools.wraps(type(part).forward)
        def forward(self, *args, attention_mask, cache=None, **kwargs):
            return wrapper(super().forward, args, kwargs, attention_mask, cache)

    part.__class__ = Changed


def by_row_in_the_call(forward, args, kwargs, mask, cache):
    """Past the top-k, leaves out keys by something that a prefix hit would change."""
    indices = forward(*args, **kwargs, attention_mask=mask, cache=cache)
    return indices.masked_fill((indices < mask.shape[1] - TOP_K - 9) & (indices.shape[1] > 9), -1)


def without_a_cache(forward, args, kwargs, mask, cache):
    return forward(*args, **kwargs, attention_mask=mask)


def with_more_results(forward, args, kwargs, mask, cache):
    return forward(*args, **kwargs, attention_mask=mask, cache=cache), None


def newest_entries_only(forward, args, kwargs, mask, cache):
    entries, selected = forward(*args, **kwargs, attention_mask=mask, cache=cache)
    return entries, selected & (selected.flip(-1).cumsum(-1).flip(-1) <= 2)


@pytest.mark.parametrize(
    ("family", "path", "wrapper", "reason"),
    [
        ("deepseek_v32", "indexer", by_row_in_the_call, "of the keys it selects"),
        ("deepseek_v32", "indexer", without_a_cache, "does not keep its keys in a Cache"),
        ("deepseek_v32", "indexer", with_more_results, "does not select one list of keys"),
        ("deepseek_v4", "compressor", newest_entries_only, "by a rule of its own"),
    ],
)
def test_what_eight_tokens_would_not_show_is_refused(family, path, wrapper, reason):
    model = tiny_model(family)
    change(model, f"self_attn.{path}", wrapper)
    with pytest.raises(kg.UnsupportedModelError, match=reason):
        load(model)


def test_indices_that_the_model_changes_are_refused():
    model = tiny_model("deepseek_v32")
    indexer = model.model.layers[1].self_attn.indexer
    indexer.register_forward_hook(lambda _module, _args, indices: indices[..., : TOP_K - 1])
    with pytest.raises(kg.UnsupportedModelError, match="indices that are not an indexer's"):
        load(model)


def test_a_window_beside_the_selection_is_refused(monkeypatch):
    model = tiny_model("deepseek_v32")
    home = sys.modules[type(model).__module__]
    build = home.build_attention_mask_from_topk

    def windowed(config, *, kv_length, **options):
        far = torch.full((kv_length, kv_length), -torch.inf).tril(-100)
        return build(config, kv_length=kv_length, **options) + far

    monkeypatch.setattr(home, "build_attention_mask_from_topk", windowed)
    with pytest.raises(kg.UnsupportedModelError, match="a mask beside its indexer's"):
        load(model)


@pytest.mark.parametrize("family", ["glm_moe_dsa", "qwen4_text", "deepseek_v4"])
def test_every_logit_equals_stock_when_scores_come_in_parts(device, monkeypatch, family):
    monkeypatch.setattr(slot_mapping, "MAX_SCORES", 500)
    stock = tiny_model(family).to(device)
    assert_stock_logits(load(stock)[0], stock, 5 * TOP_K + 3)


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_each_branch_of_a_draft_selects_among_its_own_tokens(device, family):
    stock, text = tiny_model(family).to(device), random_tokens(3 * TOP_K + 6, seed=0)
    model, _ = load(stock)
    draft, cache = kg.Draft(range(9), parents=[-1, -1, 0, 1, 3, 3, 5, 6, 7]), new_cache(model)
    with cache.open(text) as seq:
        for accepted in [1, 3, 5, 6, 7], [0, 2]:
            with cache.prepare([seq], drafts=[draft]) as step:
                logits = model(step)
                step.commit([9], accepted=[accepted])
            for node in 2, 4, 8:
                tokens = torch.tensor([text + path_to(draft, node)], device=device)
                expected = stock(tokens, use_cache=False).logits[0, -1]
                torch.testing.assert_close(logits[1 + node], expected, atol=2e-4, rtol=2e-4)
            text += [*accepted, 9]


def test_keys_and_values_that_cannot_be_folded_are_selected_too(device):
    stock = tiny_model("deepseek_v32").to(device)
    stock.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda _, __, y: y.tanh())
    model, _ = load(stock)
    assert [type(layer) for layer in model.layers[1::2]] == [kg.Attention, kg.Latent]
    assert_stock_logits(model, stock, 4 * TOP_K)


def test_tied_scores_select_the_same_keys_in_any_chunks(device):
    model, _ = load(tiny_model("deepseek_v32", index_n_heads=1).to(device))
    results = []
    for counts in [80], [33, 1, 1, 45]:
        cache, pieces = new_cache(model), []
        with cache.open(random_tokens(81, seed=0)) as seq:
            for count in counts:
                with cache.prepare([seq], [count], logits="all") as step:
                    pieces.append(model(step))
                    step.commit()
        results.append(torch.cat(pieces))
    torch.testing.assert_close(*results, atol=2e-4, rtol=2e-4)


async def test_adapters_on_an_indexer_equal_peft(tmp_path):
    stock, prompt = tiny_model("deepseek_v32"), random_tokens(4 * TOP_K, seed=0)
    oracle = make_adapter(stock, tmp_path, target_modules=["wq_b", "wk", "weights_proj"])
    assert_all_differ([stock, oracle], prompt)
    async with engine_for(stock, max_step_tokens=50) as engine:
        await engine.load_adapter("a", tmp_path)
        await asyncio.gather(
            check(engine, None, stock, prompt[:40]), check(engine, "a", oracle, prompt)
        )


@pytest.mark.parametrize(("flags", "latent_bytes"), [([], 1152), (["--kv-dtype", "fp8"], 576)])
def test_a_plan_counts_index_keys(tmp_path, capsys, flags, latent_bytes):
    kinds = ["full", "shared", "full"]
    config = transformers.AutoConfig.for_model(
        "glm_moe_dsa", num_hidden_layers=3, indexer_types=kinds
    )
    config.save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path), "--memory", "8GiB", "--json", *flags]) == 0
    rates = json.loads(capsys.readouterr().out)["token_bytes"]
    assert rates == [{"from_length": 0, "bytes": 3 * latent_bytes + 2 * 256}]
