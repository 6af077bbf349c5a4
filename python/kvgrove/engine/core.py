"""The engine's loop: schedule, execute, update, deliver."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any

import anyio

from kvgrove.cache.manager import KVCacheManager
from kvgrove.config import AdapterConfig, SchedulerConfig
from kvgrove.connector.base import KVConnector
from kvgrove.connector.nixl.base import KVTransfer, asks_for_transfer
from kvgrove.connector.nixl.connector import NixlConnector
from kvgrove.connector.nixl.decode import Decoder
from kvgrove.connector.nixl.prefill import Prefiller
from kvgrove.connector.scheduler import ConnectorScheduler
from kvgrove.connector.worker import ConnectorGuard, ConnectorWorker
from kvgrove.engine.output_processor import OutputCollector, OutputProcessor
from kvgrove.engine.weights import WeightsManager
from kvgrove.errors import EngineClosedError, ModelError
from kvgrove.kernels.cpu import end_openmp_pool
from kvgrove.lora.manager import PeftCacheManager
from kvgrove.models.protocol import Model
from kvgrove.models.tokenizer import Tokenizer
from kvgrove.outputs import EngineStats
from kvgrove.parallel.model import ParallelModel
from kvgrove.parallel.runner import ParallelRunner
from kvgrove.request import Request
from kvgrove.resources.base import ResourceManager
from kvgrove.resources.managers import StateResourceManager
from kvgrove.runner.cuda_graphs import (
    CudaGraphRunner,
    GraphLimits,
    new_draft_graph_runner,
    new_graph_runner,
)
from kvgrove.runner.executor import Executor
from kvgrove.runner.model_runner import ModelRunner, StepOutcome
from kvgrove.sampling.sampler import Sampler
from kvgrove.scheduler.batch_builder import BatchBuilder, ScheduledBatch
from kvgrove.scheduler.kv import KVManager
from kvgrove.scheduler.kv_loader import KVLoader
from kvgrove.scheduler.scheduler import Scheduler
from kvgrove.spec_decode import ModelProposer, Proposer, Speculator
from kvgrove.storage.memory import GPU_TYPES
from kvgrove.utils import Signal, join

_log = logging.getLogger("kvgrove")

_POLL_S = 0.01
"""How often requests that find no room are tried again. Nothing tells of room from outside."""

_CPU_SCORED_LOGITS = 1 << 24
_GPU_SCORED_LOGITS = 1 << 27
_ASSUMED_VOCAB_SIZE = 1 << 17


class EngineCore:
    """Joins a scheduler, which runs on the event loop, to a runner in the executor's thread."""

    def __init__(
        self,
        model: Model,
        cache: KVCacheManager,
        tokenizer: Tokenizer | None,
        config: SchedulerConfig,
        *,
        executor: Executor,
        weights: WeightsManager,
        connector: KVConnector | NixlConnector | None,
        adapters: AdapterConfig,
        proposer: Proposer | None,
        user_resources: ResourceManager,
        graph_sizes: list[int] | None,
        clock: Callable[[], float],
    ) -> None:
        self._cache = cache
        self._weights = weights
        self._last_weights = weights.model_id
        """Those with which the last step was scheduled."""

        self._was_idle = True
        self.executor = executor
        self.connector = connector
        self._transfer: KVTransfer | None = None
        self._transfer_executor = Executor(cache.device)
        if isinstance(connector, NixlConnector):  # It has no part in a forward pass.
            kind = Prefiller if connector.role == "prefill" else Decoder
            self._transfer = kind(connector, cache, self._transfer_executor.submit)
            connector = None
        self._failure: Exception | None = None
        self._ranks = model.group if isinstance(model, ParallelModel) else None
        if self._ranks is not None:  # An engine that is never entered is never closed either.
            self._ranks.release_with(self)
        runner_type: Any = ParallelRunner if self._ranks else ModelRunner
        self._guard = connector_worker = connector_scheduler = None
        if connector is not None:
            self._guard = ConnectorGuard(connector)
            connector_worker = ConnectorWorker(self._guard, cache.pool, runner_type.step_type)
            connector_worker.register()
            connector_scheduler = ConnectorScheduler(
                self._guard, cache, connector_worker, self.executor.submit
            )
        self.speculator = Speculator(proposer, cache, config.max_step_tokens) if proposer else None
        draft_limits = self.speculator.limits if self.speculator else None
        graph_limits = GraphLimits(
            rows=config.max_batch_size,
            tokens=config.max_step_tokens,
            draft_tokens=draft_limits.step_tokens if draft_limits else 0,
            has_connector=connector is not None,
        )
        self._graphs = graphs = new_graph_runner(model, cache.pool, graph_sizes, graph_limits)
        draft_graphs = None
        if isinstance(proposer, ModelProposer):
            draft_graphs = new_draft_graph_runner(proposer, graph_sizes, graph_limits)
        self._all_graphs = [own for own in (graphs, draft_graphs) if own is not None]
        self._identity = cache.identity
        """The cache's identity when the graphs were last checked against the weights."""

        sampler = Sampler(
            tokenizer, cache.device, config.max_step_tokens, keeps_answers=proposer is not None
        )
        self.runner: ModelRunner = runner_type(
            model, cache.pool, sampler, graphs, self.speculator, connector_worker
        )
        self.adapters = PeftCacheManager(
            adapters, cache.device, self.runner.lora, self.executor.submit
        )

        users = user_resources.resource_managers
        self._resources = ResourceManager(users)
        if states := cache.stats().states:
            slots = StateResourceManager(states.total_slots)
            self._resources.register_resource_manager("state_slots", slots)
        self._resources.register_resource_manager("peft_cache", self.adapters)
        self.kv = KVManager(cache)
        self._loader = KVLoader(cache.core, connector_scheduler, self._transfer)
        self._builder = BatchBuilder(
            cache.core,
            self.kv,
            config.max_step_tokens,
            config.max_scored_tokens or _default_scored_tokens(model, cache.device.type),
            draft_limits,
            self.adapters,
            connector_scheduler,
            self._transfer,
        )
        self.scheduler = Scheduler(
            config,
            self.kv,
            self._loader,
            self._builder,
            self._resources,
            user_resources if users else None,
            connector_scheduler,
            clock,
        )
        self.output_processor = OutputProcessor(tokenizer)

        overlaps = cache.device.type != "cpu" if config.overlap is None else config.overlap
        overlaps &= all(manager.supports_overlap for manager in users.values())
        overlaps &= connector is None or connector.supports_overlap
        # A step's drafts come with the output of the step before it, so speculation has to wait.
        self._depth = 2 if overlaps and proposer is None else 1
        self._in_flight: deque[tuple[ScheduledBatch, asyncio.Future[StepOutcome]]] = deque()
        self._num_pauses = 0
        self._is_idle = Signal()
        self._num_memory_releases = 0
        self._releasing_memory: asyncio.Task[None] | None = None
        self.is_closing = False

    async def run(self) -> None:
        """Run steps until `close` is called. Then fail what remains, and flush the cache."""
        try:
            end_openmp_pool()
            if self._ranks is not None:  # A rank may end while no step runs.
                loop = asyncio.get_running_loop()
                self._ranks.watch(lambda error: loop.call_soon_threadsafe(self._fail, error))
            await self._run_steps()
        except Exception as error:
            _log.exception("the engine's loop failed")
            self._failure = self._failure or error
        finally:
            self.is_closing = True
            await self._shut_down(self._failure)

    async def warm_up(self) -> None:
        """Open the connection to other engines, and capture the CUDA graphs."""
        if self._transfer is not None:
            await self._transfer.open()
        for graphs in self._all_graphs:
            if warning := await self.executor.submit(graphs.capture_all):
                _log.warning(warning)

    async def _run_steps(self) -> None:
        scheduler, in_flight = self.scheduler, self._in_flight
        while in_flight or not self.is_closing:
            depth = 0 if self._num_pauses or self.is_closing else self._depth
            if depth and self.output_processor.collectors:
                self._check_weights()
            while len(in_flight) < depth and (batch := scheduler.schedule()):
                in_flight.append((batch, self.executor.submit(self.runner.execute, batch.inputs)))
            if in_flight:
                batch, future = in_flight[0]
                if callable(output := await future):
                    # The runner's thread gets to this wait only once it has queued the next step.
                    output = await self.executor.submit(output)
                scheduler.update(batch, output)
                in_flight.popleft()
            elif not scheduler.events:
                await self._wait_for_work()
            self._deliver()

    def close(self) -> None:
        self.is_closing = True
        self.scheduler.wakeup.notify()

    def attach_transfer(self, request: Request, params: Mapping[str, Any] | None) -> None:
        """Give a new request its `kv_transfer_params`, or raise if this engine cannot meet them."""
        transfer = self._transfer
        if asks_for_transfer(params, transfer.connector.role if transfer else None):
            assert transfer is not None
            assert params is not None
            transfer.add(request, params)

    def closed_error(self, subject: str = "the engine") -> EngineClosedError:
        if self._failure is None:
            return EngineClosedError(f"{subject} is closed")
        error = EngineClosedError(f"{subject} is closed, since it failed with {self._failure!r}")
        error.__cause__ = self._failure
        return error

    def _fail(self, error: Exception) -> None:
        if not self.is_closing:
            _log.error("the engine has failed: %s", error)
            self._failure = error
            self.close()

    async def add(
        self, request: Request, adapter: str | None, wait: bool, is_streamed: bool
    ) -> OutputCollector:
        """Hand a request to the scheduler, or raise and leave it holding nothing."""
        with ExitStack() as undo:
            undo.callback(self.scheduler.forget, request)
            if adapter is not None:
                await self.adapters.attach(request, adapter, wait)
                self._require_open()
            await self.scheduler.enqueue(request, wait)
            self._require_open()
            collector = self.output_processor.add(request, is_streamed)
            self.scheduler.add(request)
            undo.pop_all()
        return collector

    def abort(self, request: Request, error: Exception) -> None:
        self.scheduler.abort(request, error)
        self._deliver()

    def stats(self) -> EngineStats:
        scheduler, updater = self.scheduler, self.scheduler.updater
        return EngineStats(
            steps=updater.num_steps,
            computed_tokens=updater.num_computed_tokens,
            preemptions=scheduler.num_preemptions,
            suspensions=scheduler.num_swaps,
            draft_tokens=updater.num_draft_tokens,
            accepted_tokens=updater.num_accepted_tokens,
            waiting=scheduler.num_waiting,
            running=len(scheduler.running),
            recomputed_tokens=scheduler.num_recomputed_tokens,
            conversations_running=sum(
                bool(request.is_continuation or request.conversation_id)
                for request in list(scheduler.running)
            ),
            conversations_held=len(scheduler.conversations.held),
        )

    def recompute(self) -> None:
        """Have every request compute its K and V again. The engine must be paused."""
        self.scheduler.preempt_all(keep_kv=False)
        self._deliver()

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Let the batches in flight end, and schedule no other meanwhile."""
        self._num_pauses += 1
        try:
            await self._is_idle.until(lambda: not self._in_flight)
            yield
        finally:
            self._num_pauses -= 1
            self.scheduler.wakeup.notify()

    @asynccontextmanager
    async def memory_released(self) -> AsyncIterator[None]:
        """Pause without the pool's memory. Calls nest: the last to leave takes the memory back."""
        async with self.paused():
            self._num_memory_releases += 1
            try:
                if self._releasing_memory is None:
                    self._releasing_memory = asyncio.create_task(self._release_memory())
                await join(self._releasing_memory)
                yield
            finally:
                self._num_memory_releases -= 1
                if not self._num_memory_releases:
                    self._releasing_memory = None
                    if not self.is_closing:
                        self._cache.core.tiers.retake_memory()

    def _deliver(self) -> None:
        while events := self.scheduler.events:
            taken, events[:] = events.copy(), []
            if stops := self.output_processor.process(
                taken, self._cache.core.model_id.display_name
            ):
                self.scheduler.finish(stops)

    def _check_weights(self) -> None:
        """Fail the requests if the user changed the weights while the engine was idle or paused."""
        try:
            self._weights.check(self._cache, self._was_idle)
            if self._weights.model_id is not self._last_weights:
                self.output_processor.note_new_weights(self._last_weights.display_name)
                self._last_weights = self._weights.model_id
            if self._graphs is not None:
                self._check_graphs(self._graphs)
            self._was_idle = False
        except ModelError as error:
            for request in list(self.output_processor.collectors):
                self.scheduler.abort(request, error)

    def _check_graphs(self, graphs: CudaGraphRunner) -> None:
        """Drop stale graphs. New weights show as a new identity, since they reset the cache."""
        are_new = self._cache.identity is not self._identity
        if are_new or self._was_idle:
            self._identity = self._cache.identity
            self.executor.submit(graphs.check_weights, are_new)

    async def _wait_for_work(self) -> None:
        """Wait for a new request, an abort, a finished load or the end of a pause."""
        self._is_idle.notify()
        self._was_idle |= bool(self._num_pauses or not self.output_processor.collectors)
        if finished_ids := self._builder.take_finished_ids():
            self.executor.submit(self.runner.remove_requests, finished_ids)
        can_start = self.scheduler.num_waiting or len(self.scheduler.running) > len(
            self._loader.tasks
        )
        with anyio.move_on_after(_POLL_S if can_start and not self._num_pauses else math.inf):
            await self.scheduler.wakeup.wait()

    async def _release_memory(self) -> None:
        if self._graphs is not None:
            await self.executor.submit(self._graphs.forget)
        self.scheduler.preempt_all(keep_kv=True)
        self._deliver()
        await self._loader.drain()
        if self._transfer is not None:
            await self._transfer.release_memory()
        await self._cache.core.tiers.release_memory()

    async def _shut_down(self, cause: Exception | None) -> None:
        def new_error() -> Exception:
            reason = "was closed" if cause is None else f"failed with {cause!r}"
            error = EngineClosedError(f"the engine {reason} before the request ended")
            error.__cause__ = cause
            return error

        try:
            while self._in_flight:  # The runner may still be using their blocks.
                with suppress(Exception, asyncio.CancelledError):
                    if callable(output := await join(self._in_flight.popleft()[1])):
                        await join(self.executor.submit(output))
            self._is_idle.notify()
            self.scheduler.shutdown(new_error)
            self._deliver()
            self.runner.remove_requests(self._builder.take_finished_ids())
            await self._loader.drain()
        finally:
            try:
                if self._transfer is not None:
                    await self._transfer.close()
                await self._transfer_executor.close()
                await self.executor.close()
                for graphs in self._all_graphs:
                    graphs.forget()
                await self._cache.aclose()
            finally:
                self._free()

    def _free(self) -> None:
        """Free the pools now, since the engine's parts refer to each other and outlive it."""
        try:
            if self._guard is not None:
                self._guard.close()
            self._resources.shutdown()
        finally:
            self._cache.pool.close()
            if self.speculator is not None:
                self.speculator.proposer.close()

    def _require_open(self) -> None:
        if self.is_closing:
            raise self.closed_error()


def _default_scored_tokens(model: Model, device_type: str) -> int:
    logits = _GPU_SCORED_LOGITS if device_type in GPU_TYPES else _CPU_SCORED_LOGITS
    return max(1, logits // (getattr(model, "vocab_size", None) or _ASSUMED_VOCAB_SIZE))
