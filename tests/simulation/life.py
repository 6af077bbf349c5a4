"""One engine from its start to its close, after which it must hold nothing."""

import asyncio

import torch

import kvgrove as kg
from tests.simulation import chores
from tests.simulation.auditor import Auditor, Injected
from tests.simulation.caller import Caller
from tests.simulation.connector import FickleConnector
from tests.simulation.model import STATE, Model
from tests.simulation.own_loop import OwnLoop
from tests.simulation.scenario import ADAPTER_NAMES


class Life:
    def __init__(self, world):
        self.world, self.rng = world, world.new_rng()
        scenario = self.scenario = world.scenario
        self.model = Model(scenario.layers, world.version, scenario.max_context, self._disturb)
        self.auditor = Auditor(self)
        self.engine = kg.Engine(
            self.model,
            cache=scenario.cache,
            scheduler=scenario.scheduler,
            stores=world.stores,
            connector=FickleConnector(self) if scenario.has_connector else None,
            adapters=scenario.adapters,
            speculative=scenario.speculative(),
            resources=[self.auditor],
            clock=lambda: scenario.clock_speed * world.machine.now_s,
        )
        self.updating = asyncio.Lock()
        self.continued = set()
        """The versions of the weights that running requests have gone on into."""

        self.shifts = {name: [] for name in ADAPTER_NAMES}
        """All that each name has been loaded with, in order."""

        self.naming = asyncio.Lock()
        self.is_closing = False
        for index, layer in enumerate(scenario.layers):
            for pool in () if layer is STATE else self.engine.cache.kv(index):
                pool.copy_(torch.tensor(torch.nan))  # No slot may be read before it is written.

    async def run(self):
        async with asyncio.TaskGroup() as group:
            async with self.engine:
                for name in ADAPTER_NAMES if self.scenario.shares["adapters"] else ():
                    await chores.load_adapter(self, name)
                tasks = [
                    group.create_task(self._guarded(arrival)) async for arrival in self._arrivals()
                ]
                if self.rng.random() < 0.8:
                    await asyncio.wait(tasks)
                    await asyncio.sleep(2)  # For a step in flight, and for the connector's saves.
                    self._require_idle()
                self.is_closing = True
            self.world.version = self.model.version
        self._require_idle()
        await self.engine.cache.aclose()
        self._count()

    async def _arrivals(self):
        scenario = self.scenario
        for _ in range(self.rng.randint(10, 40)):
            await asyncio.sleep(self.rng.expovariate(1 / scenario.gap_s))
            yield Caller(self, scenario.request()).run
            if scenario.has("chores"):
                yield lambda: chores.do_one(self)
            if scenario.has("own loops"):
                yield OwnLoop(self).run
            if self.rng.random() < 0.03:
                await asyncio.sleep(1)  # Small writes reach the stores.

    async def _guarded(self, work):
        try:
            await work()
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            if not (self.is_closing and isinstance(error, kg.EngineClosedError)):
                self.world.fail(error)

    def _disturb(self, layer, hashes):
        """Let other threads run inside the pass, or fail it after it has written rubbish."""
        if self.rng.random() < 0.1:
            self.world.machine.sleep(self.rng.uniform(0, 1e-3))
        if layer == 0 and self.scenario.has("failures"):
            self.world.note("model failure")
            hashes += not self.scenario.has_connector  # That saves each layer as it is written.
            return Injected()
        return None

    def _require_idle(self):
        engine, cache = self.engine, self.engine.cache
        self.auditor.check_bookkeeping()
        stats = cache.stats()
        live = {name: tier.live_blocks for name, tier in stats.tiers.items()}
        live |= {
            "states": stats.states and stats.states.live_slots,
            "beams": cache.decoder_state.slots_in_use,
            "requests": engine.stats().waiting + engine.stats().running,
            "resources": len(self.auditor.holders),
            "places": len(engine._core.scheduler.queue_permits.holders),
            "adapters": len(engine.adapters._host._pins),
        }
        speculator = engine._core.speculator
        if drafts := speculator and getattr(speculator.proposer, "cache", None):
            live["drafts"] = drafts.stats().live_bytes
        assert not any(live.values()), f"still live: {live}"

    def _count(self):
        stats, counts, scenario = self.engine.stats(), self.world.counts, self.scenario
        if scenario.scheduler.policy == "guaranteed_no_evict" and not scenario.shares["own loops"]:
            assert not stats.preemptions, "guaranteed_no_evict has preempted"
        counts["recomputed request"] += stats.preemptions - stats.suspensions
        counts["suspended request"] += stats.suspensions
        counts["accepted draft token"] += stats.accepted_tokens
        counts["rejected draft token"] += stats.draft_tokens - stats.accepted_tokens
        for name, tier in self.engine.cache.stats().tiers.items():
            counts[f"token from the {name.split()[0]}"] += tier.hit_tokens
        for layer in scenario.layers:
            kind = "window" if getattr(layer, "window", None) else type(layer).__name__.lower()
            counts[f"{kind} layer"] += 1
            counts["chunked layer"] += getattr(layer, "chunked", False)
            counts["shared layer"] += getattr(layer, "kv_source", None) is not None
