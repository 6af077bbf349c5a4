"""The scheduler's half of a connector: its offers, its view of each step, and its transfers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field

import anyio

from kvgrove import checks
from kvgrove.batch import ConnectorMetadata, ScheduledSequence, StatePosition
from kvgrove.cache.manager import KVCacheManager
from kvgrove.cache.metadata import AttentionMetadata
from kvgrove.connector.base import GroupData, RequestData, SchedulerOutput
from kvgrove.connector.worker import ConnectorGuard, ConnectorWorker, TransferKey
from kvgrove.errors import CacheFullError
from kvgrove.request import Request, SequenceState
from kvgrove.utils import RunInThread, join

_POLL_S = 0.002


@dataclass(slots=True)
class _Transfer:
    deadline_s: float
    on_done: Callable[[bool], Awaitable[None]]
    is_new: bool = True
    has_failed: bool = False


class PendingTransfers:
    """The asynchronous loads and saves, each of which holds blocks until it ends.

    One task polls the connector while any of them is under way.
    """

    def __init__(self, guard: ConnectorGuard, worker: ConnectorWorker, run: RunInThread) -> None:
        self._guard = guard
        self._worker = worker
        self._run = run
        self._transfers: dict[TransferKey, _Transfer] = {}
        self._task: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._transfers)

    def add(self, key: TransferKey, on_done: Callable[[bool], Awaitable[None]]) -> None:
        """Follow a transfer that has started, and call `on_done` with whether it has succeeded."""
        self._transfers[key] = _Transfer(anyio.current_time() + self._guard.timeout_s, on_done)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._follow(), name="kvgrove connector")

    def fail_loads(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            if transfer := self._transfers.get(("load", request_id)):
                transfer.has_failed = True

    async def drain(self) -> None:
        while self._task is not None and not self._task.done():
            await join(self._task)

    async def _follow(self) -> None:
        while self._transfers:
            transfers = dict(self._transfers)
            new = [key for key, transfer in transfers.items() if transfer.is_new]
            ended, failed_loads = await self._run(self._worker.poll, new)
            self.fail_loads(failed_loads)
            for key, transfer in transfers.items():
                transfer.is_new = False
                if not (transfer.has_failed or key in ended):
                    if anyio.current_time() < transfer.deadline_s and not self._guard.has_hung:
                        continue
                    kind, request_id = key
                    self._guard.report(kind, f"has not ended a {kind} in time")
                    await self._run(self._guard.tell, "abort_transfers", request_id)
                await transfer.on_done(key in ended and not transfer.has_failed)
                del self._transfers[key]
            await anyio.sleep(_POLL_S if self._transfers else 0)


class ConnectorScheduler:
    """Calls a connector's scheduler side. `run` calls a function in the runner's thread."""

    def __init__(
        self,
        guard: ConnectorGuard,
        cache: KVCacheManager,
        worker: ConnectorWorker,
        run: RunInThread,
    ) -> None:
        self._guard = guard
        self._cache = cache
        self._worker = worker
        self._run = run
        self._tokens_per_block = cache.config.tokens_per_block
        self._has_state = cache.pool.slot_bytes > 0
        self._reports: dict[Request, _ReportedState] = {}
        self._was_offered: dict[Request, bool] = {}
        """Whether the connector offered tokens, for each request whose blocks it has yet to get."""

        self._loading_ids: set[int] = set()
        self.transfers = PendingTransfers(guard, worker, run)
        cache.core.tiers.connector_counts["connector"] = guard.counts

    def match(self, seq: SequenceState) -> int:
        """Ask for a starting request's next tokens. Return how many of them need `load`.

        Tokens that the connector loads synchronously become the sequence's `num_external`.
        """
        request, computed = seq.request, seq.sequence.num_computed
        self.report_anew(request)
        # A request that was preempted while it loaded may find that load still under way.
        if request.request_id in self._loading_ids or self._is_stale(request):
            return 0
        answer = self._guard.ask("get_num_new_matched_tokens", request, computed, read=_read_offer)
        offered, is_async = answer or (0, False)
        self._was_offered[request] = offered > 0
        if request.max_reuse() is not None:
            return 0
        tokens = min(offered, seq.num_pending - 1)
        if _has_several_rows(request):
            full_blocks_end = request.prompt_len - request.prompt_len % self._tokens_per_block
            tokens = min(tokens, max(0, full_blocks_end - computed))
        if self._has_state and offered and not (self._has_state_loads() and tokens == offered):
            return 0  # A recurrent state cannot be cut back to a part of the offer.
        if not is_async:
            seq.set_external(tokens)
        return tokens if is_async else 0

    async def load(self, seq: SequenceState, tokens: int) -> None:
        """Have tokens loaded in a step of their own. If this is cancelled, the load goes on."""
        request_id, start, done = seq.request.request_id, seq.sequence.num_computed, anyio.Event()
        is_counted = seq.request.num_starts == 1
        try:
            reservation = self._cache.core.reserve([seq.sequence], [tokens], [tokens])
        except CacheFullError:
            return
        attention = reservation.metadata
        self._loading_ids.add(request_id)
        self._report_allocation(seq, is_loading=True)
        data = _ReportedState(self._cache, seq).advance(start, tokens, 0)
        states = (StatePosition(request_id, start + tokens, 0),) if self._has_state else ()
        metadata = self._build(SchedulerOutput(loading_requests=[data]))._replace(
            state_loads=states
        )

        async def on_done(has_succeeded: bool) -> None:
            non_finite = None
            try:
                if has_succeeded:
                    non_finite = await self._run(self._worker.finish_load, attention, metadata)
            finally:
                if non_finite is None:
                    reservation.abort()
                else:
                    reservation.commit(non_finite=non_finite)
                    self._guard.counts["hit_tokens"] += tokens * is_counted
                self._loading_ids.remove(request_id)
                done.set()

        starting = self._run(self._worker.start_load, attention, metadata)
        try:
            await join(starting)
        finally:
            self.transfers.add(("load", request_id), on_done)
            if starting.exception() or not starting.result():
                self.transfers.fail_loads([request_id])
        await done.wait()

    def build_metadata(
        self,
        sequences: list[SequenceState],
        scheduled: Sequence[ScheduledSequence],
        attention: AttentionMetadata,
    ) -> ConnectorMetadata:
        """Tell the connector of a step whose blocks have been reserved."""
        output, row = SchedulerOutput(), 0
        loading, stale, state_loads, state_saves = set(), set(), [], []
        for seq, part in zip(sequences, scheduled, strict=True):
            request, request_id = seq.request, seq.request.request_id
            end = int(attention.seq_lens[row]) - len(part.draft or ())
            start, is_stale = end - part.num_tokens, self._is_stale(request)
            if seq.num_external:
                loading.add(request_id)
                if is_stale:
                    stale.add(request_id)
                if self._has_state:
                    state_loads.append(StatePosition(request_id, start, row))
            if seq is request.sequences[0] and not is_stale:
                self._report_allocation(seq, is_loading=seq.num_external > 0)
                report = self._reports.get(request)
                if report is None or report.seq is not seq:
                    # Once the first sample has ended, the next may have the prompt in other blocks.
                    report = self._reports[request] = _ReportedState(self._cache, seq)
                listing = output.cached_requests if report.num_tokens else output.new_requests
                loaded = seq.num_external
                listing.append(report.advance(start - loaded, loaded, part.num_tokens))
            is_reported = not (
                is_stale or (_has_several_rows(request) and end > request.prompt_len)
            )
            is_at_border = not part.draft and end % self._tokens_per_block == 0
            if self._has_state and is_reported and is_at_border:
                state_saves.append(StatePosition(request_id, end, row))
            row += part.num_rows
        return self._build(output)._replace(
            loading=frozenset(loading),
            stale=frozenset(stale),
            state_loads=tuple(state_loads),
            state_saves=tuple(state_saves),
        )

    def count_hits(self, sequences: list[SequenceState], loaded: list[int]) -> None:
        """Count the tokens that a step has loaded, but not for a request that computes again."""
        pairs = zip(sequences, loaded, strict=True)
        hits = sum(tokens for seq, tokens in pairs if tokens and seq.request.num_starts == 1)
        self._guard.counts["hit_tokens"] += hits

    def report_anew(self, request: Request) -> None:
        """Report a request from its start again, since its blocks have been away."""
        if not self._is_hidden(request):
            self._reports[request] = _ReportedState(self._cache, request.sequences[0])

    def release(self, request: Request, is_loading: bool) -> None:
        """Tell of a request's end, if it has ended. Keep its sequence while that is saved."""
        self._was_offered.pop(request, None)
        if not request.finished or self._reports.pop(request, None) is None:
            return
        blocks = []
        if request.sequences and not is_loading and not self._is_stale(request):
            seq = request.sequences[0]
            blocks = _block_ids(seq, self._tokens_per_block)
            if request.error is not None:  # Nothing would say how much of the last block is there.
                del blocks[seq.sequence.num_computed // self._tokens_per_block :]
        if self._guard.ask("request_finished", request, blocks, read=bool):
            held = request.sequences.pop(0) if blocks else None

            async def on_done(_has_succeeded: bool) -> None:
                if held:
                    held.close()

            self.transfers.add(("save", request.request_id), on_done)

    def _is_stale(self, request: Request) -> bool:
        """Return whether a request's K and V are private, as when the weights changed under it."""
        return request.identity is not self._cache.identity or self._is_hidden(request)

    def _is_hidden(self, request: Request) -> bool:
        return request.images is not None and not self._guard.connector.supports_media

    def _has_state_loads(self) -> bool:
        if not (has_loads := self._guard.overrides("wait_for_state")):
            text = "offers tokens, but has no wait_for_state for the model's recurrent layers"
            self._guard.report("stateless", text)
        return has_loads

    def _report_allocation(self, seq: SequenceState, is_loading: bool) -> None:
        """Call `update_state_after_alloc`, unless an offer was declined: it would start a load."""
        if seq.request in self._was_offered and self._was_offered.pop(seq.request) == is_loading:
            blocks = seq.sequence.handle.block_ids(0, 0)
            self._guard.tell("update_state_after_alloc", seq.request, blocks)

    def _build(self, output: SchedulerOutput) -> ConnectorMetadata:
        built = self._guard.ask(
            "build_connector_meta", output, read=lambda meta: ConnectorMetadata(True, meta)
        )
        return built or ConnectorMetadata(False, None)


@dataclass(slots=True)
class _ReportedState:
    """How much the connector has been told of a request, through one of its sequences."""

    cache: KVCacheManager
    seq: SequenceState
    num_tokens: int = 0
    first_block: int = 0

    blocks: dict[int, list[int]] = field(default_factory=dict)
    """By group, the blocks from `first_block` on. A commit or an abort may change only these."""

    def advance(self, position: int, loaded: int, computed: int) -> RequestData:
        """Describe a step that loads so many tokens from `position` on, and then computes some."""
        seq = self.seq
        request, tokens_per_block = seq.request, self.cache.config.tokens_per_block
        groups = [self._group(group) for group in range(len(self.cache.pool.groups))]
        end = position + loaded + computed
        if _has_several_rows(request):
            position, end = min(position, request.prompt_len), min(end, request.prompt_len)
        committed = min(position, seq.sequence.num_computed)
        settled = max(0, committed // tokens_per_block - self.first_block)
        self.first_block += settled
        self.blocks = {group: blocks[settled:] for group, blocks in self.blocks.items()}

        tokens: list[int] = request.prompt[self.num_tokens :].tolist()
        if seq.output is not None and not _has_several_rows(request):
            tokens += seq.output.token_ids[max(0, self.num_tokens - request.prompt_len) :]
        self.num_tokens += len(tokens)
        return RequestData(
            request_id=request.request_id,
            new_tokens=tokens,
            computed_position=position,
            num_load_tokens=loaded,
            num_scheduled_tokens=end - position - loaded,
            groups=groups,
            cache_salt=request.salt,
            media=request.media,
        )

    def _group(self, group: int) -> GroupData:
        seq = self.seq
        tokens_per_block, told = self.cache.config.tokens_per_block, self.blocks.get(group, [])
        blocks = self.blocks[group] = _block_ids(seq, tokens_per_block, group, self.first_block)
        # The reserved block, 0, stands behind a window, and is not reported as new.
        changed = (at for at, block in enumerate(blocks) if block and told[at : at + 1] != [block])
        first = next(changed, len(blocks))
        new, priority_of = blocks[first:], self.cache.get_priority_by_block_id
        return GroupData(
            layers=self.cache.pool.groups[group].layers,
            new_block_ids=new,
            priorities=list(map(priority_of, new)) if seq.request.retention else None,
            first_position=(self.first_block + first) * tokens_per_block,
        )


def _block_ids(
    seq: SequenceState, tokens_per_block: int, group: int = 0, first: int = 0
) -> list[int]:
    """Return a sequence's block table from `first` on, as far as a connector may know it."""
    blocks = seq.sequence.handle.block_ids(group, first)
    if _has_several_rows(seq.request):
        return blocks[: seq.request.prompt_len // tokens_per_block - first]
    return blocks


def _has_several_rows(request: Request) -> bool:
    """Return whether a connector sees only the prompt, since the tokens after it may branch."""
    return request.is_beam_search or request.width > 1 or bool(request.continuations)


def _read_offer(answer: Iterable[object]) -> tuple[int, bool]:
    tokens, is_async = checks.items("the offer", answer)
    return checks.integer("the number of tokens", tokens, int(bool(is_async))), bool(is_async)
