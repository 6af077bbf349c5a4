"""Who runs when: batching, policies, urgency, preemption and the bounded queue."""

import asyncio

import pytest

import kvgrove as kg
from tests.layers.support import FULL, STATE, Mixed, window
from tests.support import Checksum, advance, greedy, new_engine, random_tokens, until, whole_or_cut
from tests.tiers.support import DictStore

POLICIES = pytest.mark.parametrize("policy", ["max_utilization", "guaranteed_no_evict"])


def prompt(count, seed):
    return [seed % 61, *random_tokens(count - 1, seed, Checksum.vocab_size)]


async def checked(engine, model, tokens, max_tokens, **options):
    result = await engine.generate(tokens, greedy(max_tokens), **options)
    assert result.outputs[0].token_ids == model.expected(tokens, max_tokens)
    return result


async def test_steps_stay_within_their_limits_and_decoding_is_never_held_up(device):
    shapes = []
    model = Checksum(device, lambda step: shapes.append(step.query_starts.diff().tolist()))
    async with new_engine(model, max_batch_size=3, max_step_tokens=32) as engine:
        sizes = [(2, 30), (200, 3), (50, 3), (7, 3), (90, 3)]
        await asyncio.gather(*(checked(engine, model, prompt(n, n), new) for n, new in sizes))
        stats = engine.stats()
    assert max(map(len, shapes)) == 3
    assert max(map(sum, shapes)) == 32
    assert shapes[:3] == [[2, 16, 14], [1, 16, 15], [1, 16, 15]]
    assert stats.computed_tokens == sum(map(sum, shapes)) == sum(n + new - 1 for n, new in sizes)
    assert (stats.steps, stats.waiting, stats.running) == (len(shapes), 0, 0)
    assert stats.steps == 30


@POLICIES
@pytest.mark.parametrize("max_step_tokens", [50, 2048])
async def test_requests_that_arrive_together_compute_their_prefix_once(
    device, policy, max_step_tokens
):
    model, shared = Checksum(device), prompt(320, 0)
    async with new_engine(model, 640, policy=policy, max_step_tokens=max_step_tokens) as engine:
        prompts = [shared + prompt(8, seed) for seed in range(12)]
        results = await asyncio.gather(*(checked(engine, model, prompt, 8) for prompt in prompts))
        assert [result.cached_tokens for result in results] == [0] + [320] * 11
        assert engine.stats().computed_tokens == 320 + 12 * 15
        assert engine.stats().steps < 20


async def test_requests_with_other_salts_do_not_wait_for_each_other(device):
    model = Checksum(device)
    async with new_engine(model) as engine:
        requests = (checked(engine, model, prompt(64, 0), 1, salt=salt) for salt in "abc")
        assert [result.cached_tokens for result in await asyncio.gather(*requests)] == [0, 0, 0]
        assert engine.stats().steps == 1


@POLICIES
async def test_requests_that_each_fit_alone_all_finish(device, policy):
    model = Checksum(device)
    async with new_engine(model, 256, policy=policy) as engine:
        await asyncio.gather(*(checked(engine, model, prompt(40, seed), 150) for seed in range(8)))
        assert (engine.stats().preemptions > 0) == (policy == "max_utilization")
        assert engine.stats().steps <= 8 * 150
        assert engine.cache.stats().live_blocks == 0


async def test_no_evict_runs_as_many_as_can_finish(device):
    widths = []
    model = Checksum(device, lambda step: widths.append(len(step.seq_lens)))
    async with new_engine(model, 256, policy="guaranteed_no_evict") as engine:
        await asyncio.gather(
            *(checked(engine, model, prompt(5, number), 50 + number) for number in range(8))
        )
    assert max(widths) == 4
    assert widths[:100] == [4] * 100


@POLICIES
async def test_every_prompt_near_the_pools_size_gets_all_the_room(device, policy):
    model, tokens = Checksum(device), prompt(256, 0)
    async with new_engine(model, 256, policy=policy) as engine:
        for count in range(200, 257):
            output = (await whole_or_cut(engine.generate(tokens[:count], greedy(32)))).outputs[0]
            assert output.token_ids == model.expected(tokens[:count], min(32, 257 - count))
            assert output.finish_reason == ("length" if count + 32 <= 257 else None)
        assert engine.stats().preemptions == 0


async def test_an_oversize_prompt_fails_at_once_and_blocks_nobody(device):
    model = Checksum(device)
    async with new_engine(model, 256) as engine:
        await checked(engine, model, prompt(200, 1), 1)
        async with engine.paused():
            with pytest.raises(kg.RequestTooLargeError, match=r"1000 tokens.*256 tokens"):
                await engine.generate(prompt(1000, 0))
        assert (await checked(engine, model, prompt(200, 1), 1)).cached_tokens == 199


async def test_urgency_goes_first_and_then_arrival(device):
    model, order = Checksum(device), []

    async def request(name, urgency):
        await checked(engine, model, prompt(5, 0), 2, urgency=urgency)
        order.append(name)

    async with new_engine(model, max_batch_size=1) as engine:
        await asyncio.gather(*map(request, "abcde", [0, -1, 5, 0, 5]))
    assert "".join(order) == "ceadb"


@POLICIES
async def test_only_max_utilization_preempts_for_an_urgent_request(device, policy):
    model = Checksum(device)
    async with new_engine(model, 512, policy=policy) as engine:
        slow = asyncio.create_task(checked(engine, model, prompt(300, 0), 200))
        await until(lambda: engine.stats().steps)
        await checked(engine, model, prompt(300, 1), 2, urgency=1)
        assert engine.stats().preemptions == (policy == "max_utilization")
        assert slow.done() == (policy == "guaranteed_no_evict")
        await slow


@POLICIES
async def test_a_large_request_is_not_starved_by_a_stream_of_small_ones(device, policy):
    model, answered = Checksum(device), []

    async def small_ones(seed):
        while not large.done():
            answered.append(await checked(engine, model, prompt(20, seed), 5 + seed))

    async def large_one():
        await until(lambda: answered)
        start = len(answered)
        await checked(engine, model, prompt(240, 50), 10)
        return len(answered) - start

    async with new_engine(model, 256, policy=policy) as engine:
        large = asyncio.create_task(large_one())
        await asyncio.gather(*map(small_ones, range(4)))
        assert await large <= 8


async def test_the_queue_is_bounded(device):
    model = Checksum(device)
    async with new_engine(model, max_waiting=2) as engine:
        async with engine.paused():
            tasks = [
                asyncio.create_task(checked(engine, model, prompt(5, number), 3))
                for number in range(6)
            ]
            await asyncio.sleep(0.01)
            assert (engine.stats().waiting, engine.stats().steps) == (2, 0)
            with pytest.raises(kg.QueueFullError, match="max_waiting=2"):
                await engine.generate([1], wait=False)
            for _ in range(2):
                tasks.pop(1).cancel()
            await asyncio.sleep(0.01)
            assert engine.stats().waiting == 2
        await asyncio.gather(*tasks)
        await checked(engine, model, [1], 3, wait=False)


@POLICIES
async def test_a_pinned_prefix_leaves_less_room_but_hangs_nothing(device, policy, monkeypatch):
    monkeypatch.setattr("kvgrove.scheduler.blocked.BLOCKED_TIMEOUT_S", 0.2)
    model = Checksum(device)
    async with new_engine(model, 256, policy=policy) as engine:
        with engine.cache.open([60] * 128, salt="pinned") as pinned:
            advance(engine.cache, pinned)
            with pytest.raises(kg.OutputTruncatedError, match="hold 8") as caught:
                await engine.generate(prompt(100, 0), greedy(None))
            assert caught.value.result.outputs[0].token_ids == model.expected(prompt(100, 0), 29)
            with pytest.raises(kg.CacheFullError, match="hold 8 of the cache's 16 blocks"):
                await engine.generate(prompt(200, 1))
            later = asyncio.create_task(checked(engine, model, prompt(200, 1), 3))
            await until(lambda: engine.stats().waiting)
        await later


@POLICIES
async def test_a_search_is_shortened_only_after_it_has_waited_for_a_pin(
    device, policy, monkeypatch
):
    model, search = Checksum(device), kg.BeamSearch(width=3, max_tokens=60)
    async with new_engine(model, 256, policy=policy) as engine:
        alone = await engine.generate([1, 2], search)
        with engine.cache.open([60] * 160) as pinned:
            advance(engine.cache, pinned)
            monkeypatch.setattr("kvgrove.scheduler.blocked.BLOCKED_TIMEOUT_S", 0.05)
            with pytest.raises(kg.OutputTruncatedError) as caught:
                await engine.generate([1, 2], search)
            assert len(caught.value.result.outputs[0].token_ids) == 31

            monkeypatch.setattr("kvgrove.scheduler.blocked.BLOCKED_TIMEOUT_S", 600)
            steps, patient = (
                engine.stats().steps,
                asyncio.create_task(engine.generate([1, 2], search)),
            )
            wanted_steps = 31 if policy == "max_utilization" else 0
            await until(lambda: engine.stats().steps >= steps + wanted_steps)
            await asyncio.sleep(0.1)
            assert engine.stats().waiting == 1
        answers = [
            [output.token_ids for output in result.outputs] for result in (await patient, alone)
        ]
        assert answers[0] == answers[1]


async def test_an_urgent_caller_gets_the_next_place_in_a_full_queue(device):
    model, order = Checksum(device), []

    async def request(index):
        await checked(engine, model, prompt(5, index), 2, urgency=int(index == 9))
        order.append(index)

    async with new_engine(model, max_batch_size=1, max_waiting=1) as engine:
        await asyncio.gather(*map(request, range(10)))
    assert order == [9, *range(9)]


async def test_an_urgent_request_does_not_wait_for_a_lesser_one_to_compute_their_prefix(device):
    model, shared = Checksum(device), prompt(200, 0)
    async with new_engine(model, max_step_tokens=32) as engine:
        others = [asyncio.create_task(checked(engine, model, [*shared, 1], 1))]
        await until(lambda: engine.stats().steps)
        async with engine.paused():
            others.append(
                asyncio.create_task(checked(engine, model, prompt(2000, 1), 1, urgency=1))
            )
            urgent = asyncio.create_task(checked(engine, model, [*shared, 2], 1, urgency=2))
            await until(lambda: engine.stats().waiting == 2)
            steps = engine.stats().steps
        await urgent
        assert engine.stats().steps - steps <= 10
        await asyncio.gather(*others)


async def test_nobody_is_preempted_for_a_request_that_a_pin_keeps_out(device, monkeypatch):
    monkeypatch.setattr("kvgrove.scheduler.blocked.BLOCKED_TIMEOUT_S", 0.05)
    model = Checksum(device)
    async with new_engine(model, 256) as engine:
        with engine.cache.open([60] * 160, salt="pinned") as pinned:
            advance(engine.cache, pinned)
            small = asyncio.create_task(checked(engine, model, prompt(5, 0), 80))
            await until(lambda: engine.stats().steps)
            with pytest.raises(kg.CacheFullError):
                await engine.generate(prompt(150, 1), urgency=1)
            await small
        assert engine.stats().preemptions == 0


async def test_prompt_logprobs_cost_batch_mates_no_logits(device):
    rows = []
    model = Checksum(device, lambda step: rows.append(step.logit_rows.tolist()))
    async with new_engine(model) as engine:
        tokens, scoring = prompt(3, 1), greedy(1, prompt_logprobs=True)
        _, result, _ = await asyncio.gather(
            checked(engine, model, prompt(100, 0), 1),
            engine.generate(tokens, scoring),
            checked(engine, model, prompt(50, 2), 1),
        )
    assert rows == [[99, 100, 101, 102, 152]]
    expected = [model.logits(tokens[:at]).log_softmax(-1)[tokens[at]].item() for at in (1, 2)]
    assert result.prompt_logprobs[1:] == pytest.approx(expected, abs=1e-4)


async def test_a_partial_hit_is_given_up_if_it_leaves_no_room(device):
    """A suspended sequence shares the block, so the request cannot take it over."""
    model, tokens = Mixed([window(6)], device), prompt(20, 1)
    config = kg.CacheConfig(max_tokens=32, host_bytes=4096)
    async with kg.Engine(model, cache=config) as engine, asyncio.timeout(20):
        await checked(engine, model, tokens[:5], 1)
        with engine.cache.open(tokens[:6]) as other:
            other.suspend()
            assert (await checked(engine, model, tokens, 3)).cached_tokens == 0


async def test_a_request_that_starts_in_vain_ends_though_it_asks_a_store_each_time(device):
    model, config = Mixed([STATE], device), kg.CacheConfig(max_tokens=256, state_slots=2)
    async with kg.Engine(model, cache=config, stores=[DictStore()]) as engine, asyncio.timeout(20):
        with engine.cache.open([1]) as first, engine.cache.open([2]) as second:
            advance(engine.cache, first)
            advance(engine.cache, second)
            with pytest.raises(kg.CacheFullError, match="outside the engine"):
                await engine.generate([3, 4], greedy(2))


async def test_guaranteed_no_evict_waits_for_the_state_slots_of_a_save(device):
    class Saving(kg.KVConnector):
        timeout_s = 0.1

        def request_finished(self, request, block_ids):
            return True

    model = Mixed([FULL, STATE], device)
    engine = kg.Engine(
        model,
        cache=kg.CacheConfig(max_tokens=256, state_slots=2),
        scheduler=kg.SchedulerConfig(policy="guaranteed_no_evict"),
        connector=Saving(),
    )
    async with engine:
        await asyncio.gather(
            *(checked(engine, model, prompt(20, number), 3) for number in range(2))
        )
        assert engine.stats().preemptions == 0


async def test_guaranteed_no_evict_keeps_room_for_samples_that_share_their_blocks(device):
    model, config = Checksum(device), kg.CacheConfig(max_tokens=64, tokens_per_block=4)
    scheduler = kg.SchedulerConfig(policy="guaranteed_no_evict")
    async with kg.Engine(model, cache=config, scheduler=scheduler) as engine:
        samples = engine.generate(prompt(4, 1), greedy(32, n=4))
        await asyncio.gather(samples, checked(engine, model, prompt(36, 2), 2))
        assert engine.stats().preemptions == 0
