"""No request stalls, starves or fails another."""

import asyncio

import pytest

import kvgrove as kg
from tests.layers.support import FULL, STATE, Mixed
from tests.support import Checksum, Clock, advance, greedy, new_engine, random_tokens, until
from tests.tiers.support import DictStore

OVERLAP = pytest.mark.parametrize("overlap", [False, True])


def prompt(count, seed):
    """The token 60 is left for the prompts that a test treats apart."""
    return [seed % 60, *random_tokens(count - 1, seed, 60)]


async def checked(engine, model, tokens, max_tokens, **options):
    result = await engine.generate(tokens, greedy(max_tokens), **options)
    assert result.outputs[0].token_ids == model.expected(tokens, max_tokens)
    return result


async def steps_taken(engine, request):
    before = engine.stats().steps
    await request
    return engine.stats().steps - before


@OVERLAP
@pytest.mark.parametrize("layers", [[FULL], [STATE, FULL]], ids=["attention", "recurrent"])
@pytest.mark.parametrize("position", [0, 70])
async def test_a_request_that_makes_the_model_raise_fails_alone(device, overlap, layers, position):
    class Allergic(Mixed):
        def __call__(self, step):
            logits = super().__call__(step)
            if ((step.tokens == 60) & (step.positions == position)).any():
                raise KeyError("the token 60")
            return logits

    model, poisoned = Allergic(layers, device), [*prompt(71, 9)[:position], 60, 1]
    async with new_engine(model, max_step_tokens=32, overlap=overlap) as engine:
        others = [checked(engine, model, prompt(3 + seed, seed), 12) for seed in range(6)]
        beams = engine.generate([5, 6], search := kg.BeamSearch(width=2, max_tokens=6))
        requests = [*others[:4], engine.generate(poisoned, greedy(3)), *others[4:], beams]
        outcomes = await asyncio.gather(*requests, return_exceptions=True)
        error = outcomes.pop(4)
        assert isinstance(error, kg.ModelError)
        assert isinstance(error.__cause__, KeyError)
        assert all(isinstance(outcome, kg.Result) for outcome in outcomes), outcomes
        assert outcomes[-1].outputs == (await engine.generate([5, 6], search)).outputs
        assert engine.cache.stats().live_bytes == 0


@OVERLAP
async def test_a_request_that_cannot_fit_stalls_nobody(device, overlap, monkeypatch):
    monkeypatch.setattr("kvgrove.scheduler.blocked.BLOCKED_TIMEOUT_S", 600)
    model = Checksum(device)
    async with new_engine(model, 256, overlap=overlap) as engine, asyncio.timeout(60):
        with engine.cache.open([60] * 160) as pinned:
            advance(engine.cache, pinned)
            large = asyncio.create_task(checked(engine, model, prompt(150, 0), 3))
            await until(lambda: engine.stats().waiting)
            small = [checked(engine, model, prompt(8, seed), 9) for seed in range(4)]
            assert await steps_taken(engine, asyncio.gather(*small)) <= 20
            assert not large.done()
        await large


@pytest.mark.parametrize("keyword", ["salt", "tenant"])
@pytest.mark.parametrize("max_waiting", [4096, 3])
async def test_tenants_take_turns_and_each_keeps_its_order(device, keyword, max_waiting):
    model, order = Checksum(device), []

    async def request(tenant, index):
        await checked(engine, model, prompt(5, index), 3, **{keyword: tenant})
        order.append((tenant, index))

    async with new_engine(model, max_batch_size=2, max_waiting=max_waiting) as engine:
        backlog = asyncio.gather(*(request("a", index) for index in range(40)))
        await until(lambda: len(order) >= 4)
        async with engine.paused():
            late, served = asyncio.gather(*(request("b", index) for index in range(3))), len(order)
            await asyncio.sleep(0)
        await asyncio.gather(backlog, late)
    assert order.index(("b", 2)) - served <= 12
    assert [index for tenant, index in order if tenant == "a"] == list(range(40))


@pytest.mark.parametrize("leaves_by", ["refusal", "cancellation", "timeout"])
async def test_requests_that_never_start_cost_their_tenant_no_turn(device, leaves_by):
    model, order = Checksum(device), []

    async def request(tenant, index, **options):
        await checked(engine, model, prompt(5, index), 2, tenant=tenant, **options)
        order.append((tenant, index))

    async def submitted(tenant, indices, **options):
        tasks = [asyncio.create_task(request(tenant, index, **options)) for index in indices]
        await asyncio.sleep(0)
        return tasks

    max_waiting = 30 if leaves_by == "refusal" else 40
    async with new_engine(model, max_batch_size=1, max_waiting=max_waiting) as engine:
        async with engine.paused():
            kept = await submitted("a", range(30))
            leaving = await submitted("b", range(50), wait=leaves_by != "refusal")
            if leaves_by == "timeout":  # The oldest leave, while newer ones wait behind them.
                kept += await submitted("b", range(50, 53))
            for task in leaving:
                task.cancel()
            await asyncio.gather(*leaving, return_exceptions=True)
            if leaves_by != "timeout":
                kept += await submitted("b", range(50, 53))
        await asyncio.gather(*kept)
    assert [index for tenant, index in order[:8] if tenant == "b"] == [50, 51, 52]


def engine_with_clock(model, clock, **scheduler):
    cache, scheduler = kg.CacheConfig(max_tokens=8192), kg.SchedulerConfig(**scheduler)
    return kg.Engine(model, cache=cache, scheduler=scheduler, clock=clock)


@pytest.mark.parametrize("max_waiting", [4096, 2])
@pytest.mark.parametrize("urgency", [1, 3])
async def test_waiting_raises_urgency_by_a_level_within_30_s(device, urgency, max_waiting):
    clock = Clock()

    def tick(_):
        clock.now_s += 0.1

    async def urgent_client(seed):
        while not patient.done():
            await checked(engine, model, prompt(5, seed), 4, urgency=urgency)

    async def patient_client():
        await until(lambda: engine.stats().steps)
        start_s = clock.now_s
        await checked(engine, model, prompt(9, 50), 4)
        return clock.now_s - start_s

    model = Checksum(device, tick)
    async with engine_with_clock(model, clock, max_batch_size=2, max_waiting=max_waiting) as engine:
        patient = asyncio.create_task(patient_client())
        await asyncio.gather(*map(urgent_client, range(8)))
    assert 10 * urgency < await patient < 30 * urgency


async def test_an_old_backlog_does_not_outrank_another_tenant(device):
    model, clock = Checksum(device), Clock()
    async with engine_with_clock(model, clock, max_batch_size=1) as engine:
        async with engine.paused():
            backlog = [checked(engine, model, prompt(5, seed), 3, salt="a") for seed in range(30)]
            backlog = asyncio.gather(*backlog)
            await until(lambda: engine.stats().waiting == 30)
            clock.now_s = 1000
        assert await steps_taken(engine, checked(engine, model, [1], 3, salt="b")) <= 12
        await backlog


@OVERLAP
@pytest.mark.parametrize("limit", ["batch", "rows", "resource"])
async def test_an_urgent_request_gets_a_place_in_a_full_batch(device, overlap, limit):
    model, slots = Checksum(device), kg.SlotManager(2)
    options = {"batch": {"max_batch_size": 2}, "rows": {"max_step_tokens": 2}}
    options = options.get(limit, {"resources": [slots]})
    async with new_engine(model, overlap=overlap, **options) as engine:
        slow = asyncio.gather(*(checked(engine, model, prompt(2, seed), 200) for seed in (1, 2)))
        await until(lambda: engine.stats().steps > 3)
        urgent = checked(engine, model, prompt(8, 3), 1, urgency=10)
        assert await steps_taken(engine, urgent) <= 20
        await slow
        assert engine.stats().preemptions == 1


@OVERLAP
async def test_a_short_prompt_does_not_wait_out_long_ones_which_are_not_starved(device, overlap):
    model = Checksum(device)
    async with new_engine(model, 16384, max_step_tokens=64, overlap=overlap) as engine:
        first, second = (
            asyncio.create_task(checked(engine, model, prompt(3200, seed), 1)) for seed in (1, 2)
        )
        await until(lambda: engine.stats().steps)
        assert await steps_taken(engine, checked(engine, model, prompt(100, 3), 1)) <= 8

        async def short_prompts(seed):
            while not first.done():
                await checked(engine, model, prompt(30, seed), 1, salt=str(engine.stats().steps))

        await asyncio.gather(*map(short_prompts, range(4)))
        assert engine.stats().steps <= 2 * 3200 // 64 + 10
        await second


@pytest.mark.parametrize("tier", ["device", "host", "store"])
async def test_re_admission_after_a_preemption_is_no_hit(device, tier):
    model = Mixed([FULL], device)
    cache = kg.CacheConfig(max_tokens=512, host_bytes="1MiB" if tier == "host" else 0)
    async with kg.Engine(model, cache=cache, stores=[DictStore()] * (tier == "store")) as engine:
        requests = (checked(engine, model, prompt(64, seed), 150) for seed in range(3))
        assert [result.cached_tokens for result in await asyncio.gather(*requests)] == [0, 0, 0]
        stats = engine.cache.stats()
    assert engine.stats().preemptions
    assert (stats.query_tokens, stats.hit_tokens) == (192, 0)
    assert not any(counts.hit_tokens for counts in stats.tiers.values())
