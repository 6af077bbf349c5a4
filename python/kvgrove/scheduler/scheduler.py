"""Continuous batching, with chunked prefill, and with preemption by swapping or by recompute.

Requests are served in their `order`, which they keep when they are preempted. Only the last running
request is ever preempted, and none starts past one that the running requests will make room for.
Each request fits the pool alone, so the first always advances, and there is no livelock.

The scheduler runs on the event loop, touches no tensor, and alone changes a request's status.
"""

from bisect import insort
from collections import deque
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import TypeAlias

from kvgrove.batch import RunnerFailure, RunnerOutput
from kvgrove.config import SchedulerConfig
from kvgrove.connector.scheduler import ConnectorScheduler
from kvgrove.errors import CacheFullError, ModelError, RequestTooLargeError, ResourceError
from kvgrove.images import RejectedImageError
from kvgrove.outputs import Output
from kvgrove.request import Batch, Request, RequestStatus, SequenceState
from kvgrove.resources.base import ResourceManager
from kvgrove.scheduler.admission import POLICIES, Decision
from kvgrove.scheduler.batch_builder import BatchBuilder, BatchLayout, ScheduledBatch
from kvgrove.scheduler.blocked import BlockedRequests
from kvgrove.scheduler.budget import ResourceBudget, SkippedRequests
from kvgrove.scheduler.conversations import ConversationPolicy
from kvgrove.scheduler.kv import KVManager, PrefixHit
from kvgrove.scheduler.kv_loader import KVLoader
from kvgrove.scheduler.prefetch import Prefetcher
from kvgrove.scheduler.queue import AGING_S, FairOrder, PrioritySemaphore, RequestQueue
from kvgrove.scheduler.update import RequestEvent, SequenceUpdater
from kvgrove.utils import Signal

Stop: TypeAlias = tuple[Request, Output]
"""A sample that has met a stop string."""


class Scheduler:
    """`schedule` makes a batch, and `update` applies its output. Batches end in their order.

    `resources` has all resource managers, and `user_resources` those that hear of each step.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        kv: KVManager,
        loader: KVLoader,
        builder: BatchBuilder,
        resources: ResourceManager,
        user_resources: ResourceManager | None,
        connector: ConnectorScheduler | None,
        clock: Callable[[], float],
    ) -> None:
        self._config = config
        self._kv = kv
        self._loader = loader
        self._builder = builder
        self._resources = resources
        self._user_resources = user_resources
        self._connector = connector
        self._transfer = loader.transfer
        self._clock = clock
        self._budget = ResourceBudget(resources.resource_managers)
        self._policy = POLICIES[config.policy](config, kv, loader, self._budget)
        self._order = FairOrder()
        self._next_aging_s = clock()
        self._waiting = RequestQueue()
        self._skipped = SkippedRequests(self._budget, self._waiting)
        self._blocked = BlockedRequests(self._waiting, kv, self._policy, connector)
        self._in_flight: deque[ScheduledBatch] = deque()

        self._ending: list[Request] = []
        """Requests that have ended, and are freed once no batch in flight has them."""

        self._suspects: list[set[Request]] = []
        """Parts of a failed batch, which run apart to find the request at fault."""

        self.queue_permits = PrioritySemaphore(config.max_waiting)
        self.running: list[Request] = []
        self.events: list[RequestEvent] = []
        self.updater = SequenceUpdater(kv, self.events)
        self.wakeup = Signal()
        """Notified when there may be something new to schedule."""

        self.conversations = ConversationPolicy(
            config, kv, bool(connector or self._transfer), clock
        )
        self._prefetcher = Prefetcher(kv, loader, self._policy, self._budget, self.wakeup.notify)
        self.num_recomputed_tokens = 0
        self.num_preemptions = 0
        self.num_swaps = 0

    @property
    def max_batch_size(self) -> int:
        return self._config.max_batch_size

    @property
    def num_waiting(self) -> int:
        return self._waiting.count + len(self._blocked) + len(self.conversations.held)

    def validate(self, request: Request) -> None:
        """Raise unless a new request could run, were it alone."""
        if request.width > self._config.max_step_tokens:
            raise RequestTooLargeError(
                f"a width of {request.width} is above "
                f"max_step_tokens={self._config.max_step_tokens}"
            )
        self._kv.require_fit(request)

    async def enqueue(self, request: Request, wait: bool) -> None:
        """Check a new request, and wait for a place in the queue. Follow with `add` or `forget`."""
        self.validate(request)
        self._kv.limit_output(
            request, self._kv.total_blocks, "the whole cache has no room for more"
        )
        self._budget.add(request)
        self.conversations.add(request)
        self._order.assign(request, request.urgency, self._clock())
        await self.queue_permits.acquire(request, wait)

    def add(self, request: Request) -> None:
        self._waiting.push(request)
        self._prefetcher.add(request)
        self.wakeup.notify()

    def forget(self, request: Request) -> None:
        """Drop all that is kept of a request that neither waits nor runs, and may never have."""
        self._move_up(self._order.remove(request))
        self.queue_permits.release(request)
        self._blocked.since_s.pop(request, None)
        self._skipped.note_end(request)
        self.conversations.remove(request)
        self._prefetcher.discard(request)
        self._budget.remove(request)
        self._resources.end_request(request)

    def abort(self, request: Request, error: Exception) -> None:
        self._end(request, RequestStatus.ABORTED, error)
        self._free_ended()
        self.wakeup.notify()

    def finish(self, stops: list[Stop]) -> None:
        """End the samples that have met a stop string."""
        for request, output in stops:
            for seq in [] if request.finished else list(request.sequences):
                if seq.output is output and not self.updater.finish_sample(seq, "stop"):
                    self._after_last_sequence(request)
        self._free_ended()

    def schedule(self) -> ScheduledBatch | None:
        """Return the next batch, or `None` if nothing can run before something else has ended."""
        previous = self._in_flight[-1] if self._in_flight else None
        if previous and (previous.layout.changes_shape or previous.is_aborted or self._suspects):
            return None
        if self._clock() >= self._next_aging_s:
            self._age()
        if self._blocked:
            self._blocked.retry()
        sequences = self._make_room()
        if sequences is not None and (self._waiting.count or self.conversations.held):
            sequences = self._admit(sequences)
            self._prefetcher.advance(self.running)
        if not sequences:
            return None
        if previous and (at_limit := previous.layout.at_token_limit()):
            sequences = [seq for seq in sequences if seq not in at_limit]
        while self._suspects:
            group = self._suspects.pop()
            if suspected := [seq for seq in sequences if seq.request in group]:
                sequences = suspected
                break
        layout = self._builder.lay_out(sequences) if sequences else None
        return self._prepare(layout) if layout and layout.sequences else None

    def update(self, batch: ScheduledBatch, output: RunnerOutput | RunnerFailure) -> None:
        """Apply the outcome of the oldest batch in flight."""
        if self._connector is not None:
            self._connector.transfers.fail_loads(output.failed_loads)
        if isinstance(output, RunnerOutput):
            self._commit(batch, output)
        elif not batch.is_aborted:
            self._roll_back(batch, output)
        self._in_flight.popleft()
        if self._in_flight:  # With overlap, the next step starts only now.
            self._in_flight[0].started_s = self._clock()
        if self._ending:
            self._free_ended()

    def preempt_all(self, keep_kv: bool) -> None:
        """Have all requests wait, with their blocks on the host if `keep_kv` and there is room."""
        for request in list(self._loader.prefetches):
            self._prefetcher.discard(request)
        for request in list(self.running):
            self._requeue(request, may_swap=keep_kv)
        for request in [] if keep_kv else [*self._waiting, *self._blocked]:
            request.forget_scores()
            if request.status is RequestStatus.SWAPPED:
                self._drop_swapped(request)

    def shutdown(self, new_error: Callable[[], Exception]) -> None:
        """Abort all that remains. The runner must be idle."""
        while self._in_flight:
            self._abort_batch(self._in_flight.pop(), may_have_finished=True)
        for request in [*self.running, *self._waiting, *self._blocked, *self.conversations.held]:
            self._end(request, RequestStatus.ABORTED, new_error())
        self._free_ended()

    # Admission and preemption

    def _admit(self, sequences: list[SequenceState]) -> list[SequenceState] | None:
        """Start waiting requests in order, until one must wait. Return as `_make_room` does."""
        has_moved, must_drain, budget = False, False, None
        deferred: list[Request] = []
        while request := self._first_waiting():
            is_full = len(self.running) + len(deferred) >= self._config.max_batch_size
            if is_full and not self._policy.victims(self.running, request):
                break
            if self._skipped.skip_if_lacking(request):
                continue
            hit = None if request.status is RequestStatus.SWAPPED else self._kv.match(request)
            if hit and self.conversations.hold(request, hit, self.running):
                self._hold(request, hit)
                continue
            budget = budget or self._policy.new_budget(self.running)
            is_alone = not (self.running or self._in_flight or self._loader.holds_blocks)
            decision, blocks = self._policy.decide(request, hit, self.running, budget, is_alone)
            if decision is Decision.START:
                self._start(request)
                budget.add(request, self._policy.charge(request, blocks))
                has_moved = True
            elif decision is Decision.DEFER:
                self._waiting.discard(request)
                deferred.append(request)
            elif decision is Decision.PREEMPT and not self._in_flight:
                self._preempt_last()
                self._next_aging_s = self._clock()  # The victim may be due for a higher level.
                has_moved, budget = True, None
            elif decision is Decision.BLOCKED and not self._will_free_blocks():
                if request.status is RequestStatus.SWAPPED:
                    self._drop_swapped(request)  # Its samples may fit if they take turns.
                else:
                    self._block(request)
                budget = None
            else:
                must_drain = decision is Decision.PREEMPT
                break
        for request in deferred:
            self._waiting.push(request)
        if must_drain:
            return None
        # Admission counts no state slots that a connector or the user holds, so look again.
        return self._make_room() if has_moved else sequences

    def _first_waiting(self) -> Request | None:
        """Put back the held turns whose time has come, and return the first of the queue."""
        while self.conversations.held and (
            request := self.conversations.next_to_unhold(self.running, self._waiting.peek())
        ):
            self._unhold(request)
        return self._waiting.peek()

    def _hold(self, request: Request, hit: PrefixHit) -> None:
        def on_found(stored_tokens: int) -> None:
            if self.conversations.is_warm_with(request, request.precomputed_tokens - stored_tokens):
                self._unhold(request)
                self.wakeup.notify()

        self._waiting.discard(request)
        self._move_up(self._order.remove(request))
        self._skipped.note_end(request)
        self._prefetcher.discard(request)
        if self._kv.has_stores:
            self._loader.look_up(request, hit.tokens, on_found)

    def _unhold(self, request: Request) -> None:
        """Queue a held turn as if it had just come."""
        self.conversations.unhold(request)
        self._order.assign(request, request.urgency, self._clock())
        self._waiting.push(request)
        self._prefetcher.add(request)

    def _make_room(self) -> list[SequenceState] | None:
        """Preempt until the running sequences fit, and return them.

        Return `None` if that takes a preemption, which must wait for the batches in flight. A
        request that loads is left out: it frees the blocks behind its window before its first step.
        """
        while True:
            sequences = [seq for request in self.running for seq in request.sequences]
            if self._loader.tasks:
                sequences = [seq for seq in sequences if seq.request not in self._loader.tasks]
            if not sequences or self._kv.headroom(sequences) >= 0:
                return sequences
            if self._in_flight:
                return None
            request = self.running[-1]
            if len(self.running) > 1:
                self._preempt_last()
            elif len(request.sequences) > 1:
                request.sequences.pop().close()  # This sample resumes when the others have ended.
            elif self._kv.shorten_hit(request):
                self._requeue(request, may_swap=False)
            else:
                self._preempt_last()
                if not request.finished:
                    self._block(request)

    def _start(self, request: Request) -> None:
        self._waiting.discard(request)
        self._budget.charge(request)
        self._move_up(self._order.note_start(request))
        self._skipped.note_start(request)
        self.conversations.note_start(request)
        self._prefetcher.discard(request)
        insort(self.running, request, key=attrgetter("order"))
        if request.status is not RequestStatus.SWAPPED:
            self._builder.note_start(request)
        self._load(request)

    def _load(self, request: Request) -> None:
        on_done = partial(self._end_load, request)
        if request.status is RequestStatus.SWAPPED:
            is_loading = self._loader.swap_in(request, on_done)
        else:
            self._kv.open(request)
            is_loading = self._loader.load(request, on_done)
        request.set_status(RequestStatus.LOADING_KV if is_loading else RequestStatus.RUNNING)

    def _end_load(self, request: Request, cause: BaseException | None) -> None:
        if cause is not None:
            self._fail(request, ResourceError(f"its blocks failed to arrive: {cause!r}"), cause)
            self._free_ended()
        elif not request.finished:
            request.set_status(RequestStatus.RUNNING)
            if request.queued_s is None:
                self._kv.note_hit(request.sequences[0])
            self._builder.recount(request.sequences[0])
        self.wakeup.notify()

    def _preempt_last(self) -> None:
        request = self.running[-1]
        self._requeue(request, may_swap=True)
        self.num_preemptions += 1
        self.num_swaps += request.status is RequestStatus.SWAPPED

    def _requeue(self, request: Request, may_swap: bool) -> None:
        swaps = may_swap and request.status is RequestStatus.RUNNING and self._kv.swap_out(request)
        request.set_status(RequestStatus.SWAPPED if swaps else RequestStatus.PREEMPTED)
        self.running.remove(request)
        self._waiting.push(request)
        self._release(request)

    def _drop_swapped(self, request: Request) -> None:
        self._kv.close(request)
        self._builder.note_stop(request)
        request.set_status(RequestStatus.PREEMPTED)

    def _move_up(self, request: Request | None) -> None:
        if request is not None:
            self._waiting.update(request)
            self.queue_permits.waiters.update(request)

    def _age(self) -> None:
        now_s = self._clock()
        self._next_aging_s = now_s + AGING_S / 4
        delayed = [*self._waiting, *self._blocked, *self.queue_permits.waiters]
        decoding: list[Request] = []
        for request in self.running:  # A prompt gets no tokens while more urgent ones take them.
            (delayed if request.sequences[0].num_pending > 1 else decoding).append(request)
        if self._order.age(delayed, decoding, now_s):
            self._waiting.reorder()
            self.queue_permits.waiters.reorder()
            self.running.sort(key=attrgetter("order"))
            self._skipped.reconsider()

    # Requests that lack room which sequences outside the engine hold

    def _will_free_blocks(self) -> bool:
        """Return whether a transfer or a batch in flight holds blocks of no running request."""
        in_flight = (seq for batch in self._in_flight for seq in batch.layout.sequences)
        return self._loader.holds_blocks or not all(seq.is_active for seq in in_flight)

    def _block(self, request: Request) -> None:
        """Let later requests pass one that would not fit even alone. At its deadline it ends."""
        if self._blocked.add(request, self.running):
            return
        if self._transfer is not None and self._transfer.free_blocks():
            return
        if request.continuations or not request.num_output_tokens:
            self._fail(request, CacheFullError(self._blocked.describe_timeout(self.running)))
            return
        request.truncation = self._kv.describe_outside_blocks(self.running)
        for output in request.unfinished_outputs():
            output.finish_reason = "length"
        self._end(request, RequestStatus.FINISHED)

    # Batches

    def _prepare(self, layout: BatchLayout) -> ScheduledBatch | None:
        users, resource_batch = self._user_resources, None
        if users is not None:
            resource_batch = Batch(list(layout.token_counts), list(layout.token_counts.values()))
            if failures := users.prepare_or_blame(resource_batch):
                for request, cause in failures.items():
                    self._fail(request, _caused(ResourceError, "a resource manager", cause), cause)
                self._free_ended()
                return None
        try:
            batch = self._builder.build(layout, follows_previous=bool(self._in_flight))
        except CacheFullError:  # Another thread has taken the room since `_make_room`.
            if users is not None and resource_batch is not None:
                users.abort_resources(resource_batch)
            return None
        batch.resource_batch, batch.started_s = resource_batch, self._clock()
        self._in_flight.append(batch)
        if batch.inputs.new_requests or self._blocked.since_s:
            for seq, external in zip(layout.sequences, layout.external, strict=True):
                request = seq.request
                self._blocked.since_s.pop(request, None)
                if request.precomputed_tokens:
                    lost = request.precomputed_tokens - seq.sequence.cached_tokens - external
                    if lost >= self._kv.tokens_per_block:  # Less is only a block's boundary.
                        self.num_recomputed_tokens += lost
                    request.precomputed_tokens = 0
                if request.queued_s is None:
                    request.queued_s = self._clock() - request.arrival_s
                    self.queue_permits.release(request)
        return batch

    def _commit(self, batch: ScheduledBatch, output: RunnerOutput) -> None:
        """Commit a step even if some requests fail, since the runner has written new states."""
        layout, users = batch.layout, self._user_resources
        if users is not None and batch.resource_batch is not None:
            batch.resource_batch.rejected_counts = _rejected_counts(
                batch, batch.resource_batch, output
            )
            try:
                users.update_resources(batch.resource_batch)
            except Exception as cause:
                for request in layout.token_counts:
                    self._fail(request, _caused(ResourceError, "a resource manager", cause), cause)
        if output.errors or output.sample_errors:
            for seq, row in zip(layout.sequences, layout.scheduled, strict=True):
                if seq.is_active and (error := output.error_of(row.sample_id)):
                    self._fail(seq.request, error, error.__cause__)
        if not layout.is_steady:
            self.conversations.timer.note_step(self._clock() - batch.started_s, layout.num_tokens)
        if self._connector is not None:
            self._connector.count_hits(layout.sequences, layout.external)
        for request in self.updater.apply(layout, batch.reservation, output):
            self._after_last_sequence(request)

    def _after_last_sequence(self, request: Request) -> None:
        """Finish a request, or resume those of its samples that were closed for lack of room."""
        if request.unfinished_outputs():
            self._kv.close(request)
            self._load(request)
        else:
            self._end(request, RequestStatus.FINISHED)

    def _roll_back(self, failed: ScheduledBatch, failure: RunnerFailure) -> None:
        """Abort a failed batch, after the one that follows it, which the runner skips."""
        for batch in reversed(self._in_flight):
            self._abort_batch(batch, may_have_finished=batch is failed and not failure.can_retry)
        # The fault may lie in the row of a sample that has ended, which the retry will not have.
        if not failure.can_retry or all(seq.is_active for seq in failed.layout.sequences):
            self._find_fault(list(failed.layout.token_counts), failure)
        for seq in (seq for batch in self._in_flight for seq in batch.layout.sequences):
            if seq.is_active:
                self._builder.recount(seq)

    def _abort_batch(self, batch: ScheduledBatch, may_have_finished: bool) -> None:
        if not batch.is_aborted:
            batch.is_aborted = True
            batch.reservation.abort(finished=may_have_finished)
            if self._user_resources is not None and batch.resource_batch is not None:
                self._user_resources.abort_resources(batch.resource_batch)

    def _find_fault(self, requests: list[Request], failure: RunnerFailure) -> None:
        """Run the halves of a failed batch apart, until a request fails alone."""
        if failure.error is None:
            return
        if failure.can_retry and len(requests) > 1:
            half = len(requests) // 2
            self._suspects += [set(requests[half:]), set(requests[:half])]
            return
        for request in requests:
            if isinstance(cause := failure.error, RejectedImageError):
                self._fail(request, cause, cause.__cause__)
            else:
                self._fail(request, _caused(ModelError, "the model", cause), cause)

    # Ending

    def _fail(self, request: Request, error: Exception, cause: BaseException | None = None) -> None:
        error.__cause__ = cause
        self._end(request, RequestStatus.FAILED, error)

    def _end(self, request: Request, status: RequestStatus, error: Exception | None = None) -> None:
        """Change the status at once. A running request keeps its blocks until `_free_ended`."""
        if request.finished:
            return
        was_running = request.status in (RequestStatus.RUNNING, RequestStatus.LOADING_KV)
        request.set_status(status)
        request.error = error
        if was_running:
            self.running.remove(request)
            self._ending.append(request)
            for seq in request.sequences:
                seq.is_active = False
            return
        self._waiting.discard(request)
        self._blocked.discard(request)
        if request.sequences:
            self._builder.note_stop(request)
            self._kv.close(request)
        self._report_end(request)

    def _free_ended(self) -> None:
        ending, self._ending = self._ending, []
        for request in ending:
            if any(request in batch.layout.token_counts for batch in self._in_flight):
                self._ending.append(request)
            else:
                self._release(request)

    def _release(self, request: Request) -> None:
        """Take back what a request held while it ran. A swapped one keeps its sequences."""
        if self._connector is not None:
            self._connector.release(request, is_loading=request in self._loader.tasks)
        if self._transfer is not None:
            self._transfer.release(request)
        self._loader.cancel(request)
        if request.status is not RequestStatus.SWAPPED:
            self._builder.note_stop(request)
            self._kv.close(request)
        if self._budget.refund(request):
            self._skipped.reconsider()
        has_ended = request.finished
        try:
            self._resources.free_resources(request)
        except Exception as cause:
            error = _caused(ResourceError, "freeing a resource", cause)
            self._fail(request, error, cause)
            if request.status is RequestStatus.FINISHED:
                request.set_status(RequestStatus.FAILED)
                request.error = error
        if has_ended:
            self._report_end(request)

    def _report_end(self, request: Request) -> None:
        if self._connector is not None:
            self._connector.release(request, is_loading=False)
        if self._transfer is not None:
            self._transfer.release(request)
        self.forget(request)
        self.events.append((request, None))


def _rejected_counts(batch: ScheduledBatch, told: Batch, output: RunnerOutput) -> list[int]:
    """Return how many of the tokens that resource managers were told of each request drops."""
    kept = dict.fromkeys(batch.layout.token_counts, 0)
    for seq, row in zip(batch.layout.sequences, batch.layout.scheduled, strict=True):
        accepted = output.accepted.get(row.sample_id, ())
        kept[seq.request] += row.num_rows * row.num_tokens + len(accepted)
    rejected = [
        count - kept[request] for request, count in zip(told, told.token_counts, strict=True)
    ]
    return rejected if batch.layout.drafts or any(rejected) else []


def _caused(kind: Callable[[str], Exception], who: str, cause: BaseException) -> Exception:
    return kind(f"{who} failed: {type(cause).__name__}: {cause}")
