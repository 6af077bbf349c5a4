"""Continuous batching, with chunked prefill and preemption by recompute.

Jobs are ordered by urgency, then arrival, and keep their place when they are preempted. Only the
last running job is ever preempted, and no job starts past one that lacks room. Each job fits the
pool alone, so the first always advances: there is no livelock, and no job is starved by later ones
of its own urgency.
"""

from bisect import insort
from operator import attrgetter

import numpy as np

from kvgrove.cache.stats import Match
from kvgrove.config import SchedulerConfig
from kvgrove.errors import RequestTooLargeError, ResourceError
from kvgrove.request.batch import Plan
from kvgrove.request.request import Job
from kvgrove.resources.coordinator import ResourceManager
from kvgrove.resources.kv import KVResourceManager
from kvgrove.scheduling.ledger import Ledger
from kvgrove.scheduling.policies import POLICIES, Policy
from kvgrove.scheduling.queue import WaitingQueue


class Scheduler:
    """Moves jobs between waiting and running, and plans each step."""

    def __init__(
        self, config: SchedulerConfig, resources: ResourceManager, kv: KVResourceManager
    ) -> None:
        self._config = config
        self._resources = resources
        self._kv = kv
        self._policy = POLICIES[config.policy](kv)
        others = {name: it for name, it in resources.resource_managers.items() if it is not kv}
        self._ledger = Ledger(others)
        self.waiting = WaitingQueue()
        self.running: list[Job] = []
        self.preemptions = 0
        self.failed: list[Job] = []
        """Jobs that a resource manager failed to free when they were preempted."""

    def size_up(self, job: Job) -> None:
        """Limit a new job's output to what the pool holds. Raise if it could never run."""
        if job.width > self._config.max_step_tokens:
            raise RequestTooLargeError(
                f"a width of {job.width} is above max_step_tokens={self._config.max_step_tokens}"
            )
        job.max_new_tokens = min(job.max_new_tokens, self._kv.most_new_tokens(job))
        job.needs = self._ledger.quote(job)

    def schedule(self) -> Plan:
        """Return the next step's plan. It is empty if nothing can run."""
        while self.running and self._kv.headroom(self.running) < 0:
            self._preempt_last()
        if self.waiting:
            self._admit()
        return self._share_tokens()

    def remove(self, job: Job) -> None:
        """Take a job out, and free what it holds. A failure to do so becomes the job's error."""
        if not job.branches:
            self.waiting.discard(job)
            return
        self.running.remove(job)
        self._ledger.refund(job.needs)
        try:
            self._resources.free_resources(job)
        except Exception as cause:
            job.fail(ResourceError(f"a resource manager failed to free: {cause!r}"), cause)

    def requeue(self, job: Job) -> None:
        """Send a running job back to wait. It computes its K and V again when it resumes."""
        self.remove(job)
        if job.finished:
            self.failed.append(job)
        else:
            self.waiting.push(job)

    def _preempt_last(self) -> None:
        self.preemptions += 1
        self.requeue(self.running[-1])

    def _admit(self) -> None:
        """Start waiting jobs, in order, until one finds no room."""
        deferred: list[Job] = []
        load = _Load(self.running, self._policy)
        while self.waiting and len(self.running) + len(deferred) < self._config.max_batch_size:
            job = self.waiting.first()
            if not (load.leaves_tokens(job, self._config) and self._ledger.covers(job.needs)):
                break
            match = self._kv.match(job)
            if any(self._will_compute(other, job, match) for other in load.prefilling):
                deferred.append(self.waiting.pop())
                continue
            blocks = self._policy.needed_blocks(job) - match.live_blocks
            blocks += match.tokens % self._kv.tokens_per_block > 0  # The source of a copy.
            if blocks <= load.spare_blocks or self._fits_alone(job, match, load):
                self._start(self.waiting.pop())
                load.add(job, blocks)
            elif self.running and self._policy.gives_way(self.running[-1], job):
                self._preempt_last()
                load = _Load(self.running, self._policy)
            else:
                break
        for job in deferred:
            self.waiting.push(job)

    def _fits_alone(self, job: Job, match: Match, load: "_Load") -> bool:
        """With nothing running, no more room will come, so room for one more token is enough."""
        blocks = self._kv.blocks_for(job, job.depth + 1) - match.live_blocks
        return not self.running and blocks <= load.spare_blocks

    def _start(self, job: Job) -> None:
        self._kv.start(job)
        self._ledger.charge(job.needs)
        insort(self.running, job, key=attrgetter("order"))

    def _will_compute(self, other: Job, job: Job, match: Match) -> bool:
        """Return whether `other` is about to publish the first block that `job` lacks."""
        size = self._kv.tokens_per_block
        end = (match.tokens // size + 1) * size
        return (
            self._kv.reuses
            and other.branches[0].computed < end <= min(other.prompt_len, job.prompt_len - 1)
            and other.salt == job.salt
            and job.max_reuse() is None
            and np.array_equal(other.prompt[:end], job.prompt[:end])
        )

    def _share_tokens(self) -> Plan:
        """Give every decoding row its token, and share the rest of the step in order."""
        branches = [branch for job in self.running for branch in job.branches]
        spare = self._config.max_step_tokens - sum([branch.rows for branch in branches])
        counts = []
        for branch in branches:
            extra = min(branch.pending - 1, spare)
            counts.append(1 + extra)
            spare -= extra
        return Plan.of(branches, counts)


class _Load:
    """What the running jobs take of the next step and of the pool."""

    def __init__(self, running: list[Job], policy: Policy) -> None:
        self.spare_blocks = policy.spare_blocks(running)
        self.rows = 0
        self.prefilling: list[Job] = []
        for job in running:
            self.add(job, 0)

    def add(self, job: Job, blocks: int) -> None:
        self.spare_blocks -= blocks
        self.rows += job.width
        if job.branches[0].computed < job.prompt_len:
            self.prefilling.append(job)

    def leaves_tokens(self, job: Job, config: SchedulerConfig) -> bool:
        """Return whether the job's rows fit beside all others, and the prompts that go first."""
        ahead = [other.branches[0] for other in self.prefilling if other.order < job.order]
        prompts = sum(branch.pending - 1 for branch in ahead)
        return self.rows + prompts + job.width <= config.max_step_tokens
