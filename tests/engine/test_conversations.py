"""Turns that are held back, prefetched or named. The model's steps move the engine's clock."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

import kvgrove as kg
from kvgrove.replay.callers import AGENT, CHAT, SINGLE, LogNormal
from kvgrove.replay.closed_loop import TOKEN_BYTES, Run, simulate
from kvgrove.replay.simulated_engine import StepCost
from tests.layers.support import FULL, STATE, Mixed, window
from tests.support import Clock, greedy, keep, kept, random_tokens, until
from tests.tiers.support import DictStore

POOL = 1024
HISTORY = 320


class Agent:
    def __init__(self, model, seed, tokens=HISTORY, start=(), **options):
        self._model, self._options = model, options
        self.history = [*start, seed, *random_tokens(tokens - 1, seed, 60)]

    async def turn(self, max_tokens=2):
        prompt, model = self.history, self._model
        result = await model.engine.generate(prompt, greedy(max_tokens), **self._options)
        assert result.outputs[0].token_ids == model.expected(prompt, max_tokens)
        self.history = [*prompt, *result.outputs[0].token_ids, 7]
        return result

    @property
    def kept(self):
        return kept(self._model.engine.cache, self.history, salt=self._options.get("salt"))


class TimedModel(Mixed):
    """A model in which a token takes a second, with an engine of three histories."""

    def __init__(self, layers=(FULL,), cache=(), scheduler=(), **options):
        super().__init__(list(layers))
        self.clock, self.is_clock_stopped = Clock(), False
        self.engine = kg.Engine(
            self,
            cache=kg.CacheConfig(**{"max_tokens": POOL, "eviction": "lru"} | dict(cache)),
            scheduler=kg.SchedulerConfig(**dict(scheduler)),
            clock=self.clock,
            **options,
        )

    def __call__(self, step):
        if not self.is_clock_stopped:
            self.clock.now_s += 4 + len(step.tokens)
        return super().__call__(step)

    async def outgrow(self, *options):
        """Return agents whose histories were evicted, and three that have had a second turn."""
        evicted = [Agent(self, seed, **own) for seed, own in enumerate(options or [{}])]
        cached = [Agent(self, 50 + seed, HISTORY - 32) for seed in range(3)]
        for agent in [*evicted, Agent(self, 59, POOL - 2), *cached, *cached]:
            await agent.turn()
        return evicted, cached

    @asynccontextmanager
    async def never_idle(self):
        """Stop the clock, and always have a request running. A held turn would wait for ever."""
        self.is_clock_stopped = True
        async with self.busy(), asyncio.timeout(60):
            yield

    @asynccontextmanager
    async def busy(self):
        """Keep a request running that takes next to no room. Each begins before the last ends."""

        async def ask():
            async with self.engine.stream([58], greedy(14)) as deltas:
                for _ in range(7):
                    await anext(deltas)
                tasks.append(asyncio.create_task(ask()))
                await deltas.result()

        tasks = [asyncio.create_task(ask())]
        await until(lambda: self.engine.stats().running)
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


@pytest.mark.parametrize("overlap", [False, True])
async def test_an_evicted_history_waits_while_the_others_return(overlap):
    model = TimedModel(scheduler={"overlap": overlap})
    async with model.engine as engine:
        (evicted,), cached = await model.outgrow()
        async with model.busy():
            turn = asyncio.create_task(evicted.turn())
            for agent in cached * 2:
                assert (await agent.turn()).cached_tokens >= HISTORY - 32
            stats = engine.stats()
            assert (stats.conversations_held, stats.recomputed_tokens) == (1, 0)
            assert stats.waiting >= 1
            assert (await turn).cached_tokens == 0
        assert engine.stats().recomputed_tokens == HISTORY
        assert engine.stats().conversations_held == engine.cache.stats().live_blocks == 0


@pytest.mark.parametrize("case", ["off", "urgent", "first turn", "other question", "host", "store"])
async def test_a_request_starts_though_the_room_is_in_use(case):
    model = TimedModel(
        scheduler={"admit_conversations": case != "off"},
        cache={"host_bytes": 4 * POOL * TOKEN_BYTES * (case == "host")},
        stores=[DictStore()] * (case == "store"),
    )
    async with model.engine as engine:
        (agent,), _ = await model.outgrow({"urgency": int(case == "urgent")})
        await engine.cache.flush()
        if case == "first turn":
            agent = Agent(model, 9)
        elif case == "other question":
            agent.history[HISTORY - 12 :] = [60] * 20
        async with model.never_idle():
            result = await agent.turn()
    assert result.cached_tokens == (HISTORY + 1 if case == "host" else HISTORY * (case == "store"))


async def test_a_held_turn_starts_when_the_device_falls_idle():
    model = TimedModel()
    async with model.engine as engine:
        (agent,), _ = await model.outgrow()
        async with model.never_idle():
            turn = asyncio.create_task(agent.turn())
            await until(lambda: engine.stats().conversations_held)
        async with asyncio.timeout(60):
            await turn


async def test_a_short_history_goes_before_longer_ones_that_have_waited_as_long():
    model, order = TimedModel(), []

    async def turn(agent):
        await agent.turn()
        order.append(agent)

    async with model.engine as engine:
        await (short := Agent(model, 20, 100)).turn()
        evicted, _ = await model.outgrow({}, {}, {})
        async with model.busy(), asyncio.timeout(60):
            async with engine.paused():
                turns = [asyncio.create_task(turn(agent)) for agent in (*evicted, short)]
                await until(lambda: engine.stats().waiting >= 4)
            await asyncio.gather(*turns)
    assert order.index(short) <= 1


async def test_a_turn_is_held_for_a_bounded_time_and_ageing_does_not_release_it():
    model = TimedModel(cache={"max_tokens": POOL + 128})
    async with model.engine as engine:
        (evicted,), cached = await model.outgrow()
        await Agent(model, 57, 250).turn()

        async def keep_returning(agent):
            while True:
                await agent.turn(1)
                await engine.generate([58], greedy(8), urgency=3)

        tasks = [asyncio.create_task(keep_returning(agent)) for agent in cached]
        async with model.busy(), asyncio.timeout(60):
            waited_s = (await evicted.turn()).queued_s
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    # The estimate is its own prefill, and a long answer in steps that together fill the pool.
    assert 1.4 <= waited_s / (HISTORY + POOL + 128) <= 2


async def test_tenants_take_turns_among_the_held():
    model, order = TimedModel(), []

    async def turn(index, agent):
        await agent.turn()
        order.append(index)

    async with model.engine as engine:
        evicted, _ = await model.outgrow(*[{"tenant": "many"}] * 5, {"tenant": "one"})
        async with model.busy(), asyncio.timeout(60):
            turns = [asyncio.create_task(turn(*numbered)) for numbered in enumerate(evicted[:5])]
            await until(lambda: engine.stats().conversations_held == 5)
            before = len(order)
            await asyncio.gather(turn(5, evicted[5]), *turns)
    assert order.index(5) <= before + 2


async def test_a_held_turn_can_be_cancelled_and_fails_when_the_engine_closes():
    model = TimedModel()
    async with model.engine as engine:
        evicted, _ = await model.outgrow({}, {})
        model.is_clock_stopped = True
        running = asyncio.create_task(engine.generate([58], greedy(POOL - 1)))
        cancelled, left = (asyncio.create_task(agent.turn()) for agent in evicted)
        await until(lambda: engine.stats().conversations_held == 2)
        async with engine.paused():
            cancelled.cancel()
            await asyncio.wait([cancelled])
            assert engine.stats().conversations_held == engine.stats().waiting == 1
    for task in running, left:
        with pytest.raises(kg.EngineClosedError):
            await task


async def test_a_conversation_whose_state_was_evicted_is_held_though_blocks_are_free():
    model = TimedModel([FULL, STATE], cache={"max_tokens": 16 * POOL, "state_slots": 8})
    async with model.engine as engine:
        agents = [Agent(model, seed) for seed in range(12)]
        for agent in agents:
            await agent.turn()
            await agent.turn()
        model.is_clock_stopped = True
        async with engine.stream([58], greedy(POOL)):
            turn = asyncio.create_task(agents[0].turn())
            await until(lambda: engine.stats().conversations_held)
        assert (await turn).cached_tokens == 0
        assert engine.stats().recomputed_tokens >= HISTORY


@pytest.mark.parametrize(
    ("layers", "policy"),
    [
        ([FULL], "max_utilization"),
        ([FULL, window(20), STATE], "max_utilization"),
        ([FULL, window(20)], "guaranteed_no_evict"),
    ],
)
@pytest.mark.parametrize("tier", ["host", "store"])
async def test_a_history_is_prefetched_while_its_turn_waits(tier, layers, policy):
    model = TimedModel(
        layers,
        cache={"max_tokens": 4 * POOL, "host_bytes": 2**20 * (tier == "host")},
        scheduler={"max_batch_size": 1, "policy": policy},
        stores=[DictStore()] * (tier == "store"),
    )
    async with model.engine as engine:
        await (agent := Agent(model, 0)).turn()
        for seed in range(1, 10):
            await Agent(model, seed, POOL).turn()
        await engine.cache.flush()

        def on_device():
            return engine.cache.match(agent.history, timeout_s=0).tiers.get("device", 0)

        assert on_device() == 0
        async with engine.stream([58], greedy(POOL)):
            turn = asyncio.create_task(agent.turn())
            await until(lambda: on_device() >= HISTORY - 16)
            assert engine.stats().waiting == 1
        assert (await turn).cached_tokens >= HISTORY - 16
        stats = engine.cache.stats()
        assert stats.hit_tokens == sum(tier.hit_tokens for tier in stats.tiers.values())
        assert stats.live_blocks == 0


async def test_one_background_conversation_does_not_let_all_others_evict_each_other():
    model = TimedModel()
    async with model.engine as engine:
        (agent,), _ = await model.outgrow()
        background = Agent(model, 30, 40, urgency=-1)
        for _ in range(2):
            await background.turn()
        async with model.never_idle():
            turn = asyncio.create_task(agent.turn())
            await until(lambda: engine.stats().conversations_held)
        await turn


async def test_old_blocks_of_a_higher_priority_are_no_room():
    model = TimedModel(cache={"max_tokens": POOL + 512})
    async with model.engine as engine:
        await Agent(model, 30, 512, retention=keep((0, None, 100))).turn()
        (agent,), _ = await model.outgrow()
        async with model.never_idle():
            turn = asyncio.create_task(agent.turn())
            await until(lambda: engine.stats().conversations_held)
        await turn


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
async def test_an_ended_conversations_own_blocks_go_first_and_a_shared_prefix_stays(eviction):
    model, system = TimedModel(cache={"eviction": eviction}), [60] * 128
    async with model.engine as engine:
        oldest, other = Agent(model, 1, 200), Agent(model, 2, 100, system, conversation="other")
        ended = [Agent(model, seed, 200, system, conversation="user") for seed in (3, 4)]
        for agent in oldest, *ended, other, *ended:
            await agent.turn()
        engine.end_conversation("user")
        await Agent(model, 5, 560).turn()
        assert [agent.kept for agent in (oldest, other, *ended)] == [201, 229, 128, 128]


@pytest.mark.parametrize(
    "case", ["ended", "in a turn", "other salt", "other tenant", "goes on", "forked", "claimed"]
)
async def test_what_ending_a_conversation_leaves(case):
    model = TimedModel()
    async with model.engine as engine:
        await (oldest := Agent(model, 1)).turn()
        retention = keep((0, None, 60)) if case == "claimed" else None
        agent = Agent(model, 2, conversation="name", salt="salt", retention=retention)
        await agent.turn()
        if case == "forked":
            await engine.generate([*agent.history, 9], greedy(1), salt="salt")
        if case == "in a turn":
            async with engine.stream(
                agent.history, greedy(9), conversation="name", salt="salt"
            ) as turn:
                engine.end_conversation("name", salt=b"salt")
                await turn.result()
        else:
            salt = "pepper" if case == "other salt" else "salt"
            engine.end_conversation("name", salt=salt, tenant=case if "tenant" in case else None)
        if case == "goes on":
            await agent.turn()
        await Agent(model, 3, POOL - HISTORY - 64).turn()
        first, second = (agent, oldest) if case in ("ended", "in a turn") else (oldest, agent)
        assert first.kept < 64 < HISTORY <= second.kept


async def test_a_name_must_be_text():
    async with TimedModel().engine as engine:
        with pytest.raises(kg.ArgumentTypeError, match="conversation"):
            await engine.generate([1], greedy(1), conversation=7)
        with pytest.raises(kg.ArgumentTypeError, match="conversation"):
            engine.end_conversation(None)
        with pytest.raises(kg.ArgumentTypeError, match="salt"):
            engine.end_conversation("name", salt=7)
    with pytest.raises(kg.EngineClosedError):
        engine.end_conversation("name")


def with_and_without(callers, **scheduler):
    run = Run(
        callers=callers,
        cache=kg.CacheConfig(max_tokens=32_768),
        cost=StepCost().scaled(64),
        scheduler=kg.SchedulerConfig(**scheduler),
        duration_s=1200,
    )
    without = replace(run, scheduler=replace(run.scheduler, admit_conversations=False))
    return simulate(run), simulate(without)


@pytest.mark.parametrize(("max_batch_size", "gain"), [(256, 2), (4, 1.5)])
def test_agents_that_outgrow_the_cache_keep_hitting(max_batch_size, gain):
    """With a small batch, the histories that need protection are those of turns in the queue."""
    outcomes = with_and_without([AGENT.scaled(64)] * 78, max_batch_size=max_batch_size)
    ours, theirs = (outcome.figures() for outcome in outcomes)
    assert ours.hit_rate > 0.7 > 0.25 > theirs.hit_rate
    assert ours.turns_per_s > gain * theirs.turns_per_s
    assert ours.worst_latency_s < 2 * theirs.worst_latency_s


def test_a_tenant_of_short_chats_does_not_wait_for_another_tenants_agents():
    class Chats:
        def conversation(self, rng):
            chat = replace(CHAT, max_tokens=12_000).scaled(64)
            return [turn._replace(salt="chats") for turn in chat.conversation(rng)]

    agent = replace(AGENT, first_tokens=LogNormal(80_000, 0.3, 200_000)).scaled(64)
    ours, theirs = (
        [turn.ended_s - turn.asked_s for turn in outcome.turns if turn.prompt_tokens < 200]
        for outcome in with_and_without([agent] * 60 + [Chats()] * 40)
    )
    assert len(ours) >= len(theirs)
    assert max(ours) < 2 * max(theirs)


def test_agents_lose_nothing_where_single_requests_take_the_room_anyway():
    single = replace(SINGLE, first_tokens=AGENT.first_tokens)
    outcomes = with_and_without([AGENT.scaled(64)] * 10 + [single.scaled(64)] * 40)
    ours, theirs = (sum(bool(turn.cached_tokens) for turn in own.turns) for own in outcomes)
    assert ours >= 0.98 * theirs


@pytest.mark.parametrize(("caller", "count"), [(AGENT, 8), (CHAT, 30), (SINGLE, 100)])
def test_nothing_changes_where_all_fits_or_nobody_returns(caller, count):
    ours, theirs = with_and_without([caller.scaled(64)] * count)
    assert ours.turns == theirs.turns
