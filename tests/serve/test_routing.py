"""A router's index, and the reports from which it learns what real engines hold."""

import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

import kvgrove as kg
from kvgrove.serve import held_prefixes
from kvgrove.serve.completions import CompletionRequest
from kvgrove.serve.held_prefixes import HeldPrefixes
from kvgrove.serve.prefix_index import PrefixIndex, PrefixKeys, ReplicaView, Report, prefix_keys
from kvgrove.serve.service import Service
from kvgrove.serve.tenants import Tenants
from tests.support import random_tokens

TENANT = Tenants(None, kg.TenantConfig()).find("")


def keys_of(prompt=None, tenant="a", share_cache=False, **fields):
    body = json.dumps({"model": "tiny", "prompt": prompt, **fields}).encode()
    return prefix_keys(body, tenant, share_cache)


def fleet_of(count):
    return PrefixIndex(), [ReplicaView() for _ in range(count)]


def test_tenants_salts_and_models_have_keys_of_their_own():
    prompt, named = random_tokens(500, 0), {"prompt_cache_key": "name"}
    own = keys_of(prompt, **named)
    assert len(own.all()) == len(own.chunks) + 1 > 10
    for other in {"tenant": "b"}, {"cache_salt": "s"}:
        assert not set(own.all()) & set(keys_of(prompt, **named, **other).all())
    assert not set(own.chunks) & set(keys_of(prompt, model="pirate").chunks)
    first, second = (keys_of(prompt, tenant, share_cache=True, **named) for tenant in "ab")
    assert first.chunks == second.chunks
    assert first.conversation != second.conversation


def test_a_turn_has_the_keys_of_the_last_one_although_its_mark_has_moved():
    marked = [{"type": "text", "text": "Why? " * 200, "cache_control": {"type": "ephemeral"}}]
    later = [{"role": "user", "content": "Why? " * 200}, {"role": "user", "content": marked}]
    first = keys_of(messages=[{"role": "user", "content": marked}], metadata={"user_id": "u"})
    second = keys_of(messages=later, prompt_cache_key="u")
    assert first.chunks == second.chunks[:7] != second.chunks
    assert first.conversation == second.conversation is not None


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"[" * 9999, b'{"prompt": [1, -1]}', b'{"prompt": [1, "a"]}', b'{"metadata": 1}'],
)
def test_a_bad_body_has_no_keys(body):
    assert prefix_keys(body, None) == PrefixKeys()


def test_the_longest_prefix_wins_unless_its_replica_is_overloaded():
    (index, [none, half, most]), prompt = fleet_of(3), random_tokens(1000, 0)
    half.end(index.assign(keys_of(prompt[:500] + random_tokens(400, 1)), half))
    most.end(index.assign(keys_of(prompt[:900]), most))
    none.end(index.assign(keys_of(prompt[:900], cache_salt="s"), none))
    views, most.other_load = [none, half, most], 3
    assert index.ranked(keys_of(prompt), views) == [most, half, none]
    most.other_load = 30
    assert index.ranked(keys_of(prompt), views)[0] is half
    index.assign(PrefixKeys(), half)
    assert index.ranked(keys_of([1]), views)[0] is none


def test_a_name_steers_a_turn_unless_another_replica_has_its_prefix():
    index, views = fleet_of(100)
    for seed, view in enumerate(views):
        view.end(index.assign(keys_of(random_tokens(500, seed), prompt_cache_key=f"{seed}"), view))
    for prompt, best in ([1], 7), (random_tokens(500, 1000), 7), (random_tokens(500, 8), 8):
        assert index.ranked(keys_of(prompt, prompt_cache_key="7"), views)[0] is views[best]


@pytest.mark.parametrize("name", [None, "the same for all"])
def test_new_conversations_spread_over_the_replicas(name):
    (index, views), chosen = fleet_of(4), Counter()
    for seed in range(200):
        keys = keys_of(random_tokens(50, 1000) + random_tokens(500, seed), prompt_cache_key=name)
        best = index.ranked(keys, views)[0]
        best.end(index.assign(keys, best))
        chosen[best] += 1
    assert min(chosen[view] for view in views) >= 40


def test_nothing_is_left_of_a_refused_request_or_of_a_replica_that_has_gone():
    (index, [view]), keys = fleet_of(1), keys_of(random_tokens(500, 0))
    view.end(index.assign(keys, view))
    index.update(view, Report(0, True, {}, 0, 0), view.ended())
    assert index.ranked(keys, []) == []
    index.assign(keys, view)
    index.update(view, Report(1, False, dict.fromkeys(keys.chunks, True), 3, 0), view.ended())
    assert (index.ranked(keys, []), view.load) == ([view], 3)
    index.forget(view)
    assert index.ranked(keys, []) == []


async def answer(service, prompt, **fields):
    async def send(piece):
        pass

    request = CompletionRequest(model="tiny", prompt=prompt, max_tokens=1, **fields)
    keys = keys_of(prompt, **fields)
    request = replace(request.translate(TENANT), prefix_keys=keys)
    await service.answer(request, send)
    return request


@pytest.mark.parametrize("max_changes", [1000, 4])
async def test_a_router_that_sent_nothing_learns_what_is_cached(max_changes, folder, monkeypatch):
    """With a short log of changes, it gets there by complete reports."""
    monkeypatch.setattr(held_prefixes, "_MAX_CHANGES", max_changes)
    monkeypatch.setattr(held_prefixes, "_CHECK_PERIOD_S", 0)
    prompts = [random_tokens(64, seed % 2) + random_tokens(129, seed) for seed in range(12)]
    (index, [view]), hits = fleet_of(1), set()
    async with kg.Engine.from_pretrained(folder, cache=kg.CacheConfig(max_tokens=512)) as engine:
        held = HeldPrefixes(engine)
        service = Service(engine, "tiny", on_prefill=held.add)
        for count, prompt in enumerate(prompts, 1):
            await answer(service, prompt)
            if count == 9:
                engine.cache.reset()
            index.update(view, held.report(view.version, 0), [])
            for other in prompts[:count]:
                hits.add(cached := engine.cache.match(other).tokens)
                assert cached - 48 < keys_of(other).hit(view.keys) // 4 <= cached + 16
        assert {0, 64} < hits
        named = await answer(service, prompts[0], prompt_cache_key="name")
        for is_held in True, False:
            index.update(view, held.report(view.version, 0), [])
            assert (named.prefix_keys.conversation in view.keys) == is_held
            held.end_conversation(named.conversation, TENANT, None)


def test_a_proxy_need_not_import_torch():
    code = "import sys, kvgrove.serve.router; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
