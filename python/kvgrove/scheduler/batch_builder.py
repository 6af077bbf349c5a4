"""Shares a step's tokens among the running sequences, and makes the runner's inputs of them."""

from dataclasses import dataclass
from operator import attrgetter

from kvgrove.batch import ForwardBatch, NewRequest, ScheduledSequence
from kvgrove.cache.core import KVCacheCore, Reservation
from kvgrove.cache.inputs import Draft
from kvgrove.connector.nixl.base import KVTransfer
from kvgrove.connector.scheduler import ConnectorScheduler
from kvgrove.errors import CacheFullError
from kvgrove.lora.manager import PeftCacheManager
from kvgrove.request import Batch, Request, SequenceState
from kvgrove.scheduler.image_chunks import cut_before_images, extend_over_images
from kvgrove.scheduler.kv import KVManager
from kvgrove.spec_decode import DraftLimits

_REORDER_STEPS = 16
"""The order of a steady layout is checked after its first step, and then once in so many.

What rows share can change while they decode, as a commit replaces a row's blocks by equal ones that
the cache has. With overlap, even a prompt commits only after its first decode has been laid out.
"""


class BatchLayout:
    """What each sequence computes in a step. Steady decode steps share one layout."""

    def __init__(
        self, sequences: list[SequenceState], counts: list[int], drafts: list[Draft | None] | None
    ) -> None:
        self.sequences = sequences
        self.counts = counts
        self.drafts = drafts
        self.cache_sequences = tuple([seq.sequence for seq in sequences])
        self.external = [seq.num_external for seq in sequences]

        self.token_counts: dict[Request, int] = {}
        """The requests, each with its tokens in all rows and drafts."""

        self.endings: list[SequenceState] = []
        """The sequences that reach their last known token."""

        scheduled, reaches_hold = [], False
        for seq, count, draft in zip(
            sequences, counts, drafts or [None] * len(counts), strict=True
        ):
            request, output = seq.request, seq.output
            tokens = count * seq.num_rows + (len(draft) if draft else 0)
            self.token_counts[request] = self.token_counts.get(request, 0) + tokens
            if samples := count == seq.num_pending:
                self.endings.append(seq)
            else:
                reaches_hold |= count == seq.tokens_to_hold
            sample_id = request.request_id, output.index if output else 0
            scheduled.append(
                ScheduledSequence(sample_id, seq.num_rows, count, samples, seq.is_scored, draft)
            )
        self.scheduled = tuple(scheduled)
        self.num_tokens = sum(self.token_counts.values())
        self.sampled = [seq for seq in self.endings if seq.output]

        self.changes_shape = bool(
            drafts
            or len(self.sampled) < len(self.endings)
            or any(seq.will_fork for seq in self.sampled)
            or reaches_hold
        )
        """Whether the rows of the next step depend on this one's output: beams, drafts or forks."""

        self.is_steady = (
            self.num_tokens == len(self.sampled) == len(sequences)
            and not (self.changes_shape or any(self.external))
            and not any(row.is_scored for row in scheduled)
        )
        """Whether each row only decodes a token, so that the next step can have the same layout."""

    def at_token_limit(self) -> set[SequenceState]:
        """Return the samples for which this step, while it is in flight, chooses the last token."""
        return {
            seq
            for seq in self.sampled
            if seq.request.continuations
            or (seq.output and len(seq.output.token_ids) + 1 >= seq.request.max_new_tokens)
        }


@dataclass(eq=False, slots=True)
class ScheduledBatch:
    """A step from `schedule` until `update`. Only its `inputs` go to the runner."""

    layout: BatchLayout
    reservation: Reservation
    inputs: ForwardBatch

    resource_batch: Batch | None = None
    """What the user's resource managers were given."""

    started_s: float = 0.0
    is_aborted: bool = False


class BatchBuilder:
    """Builds batches, and tracks the starts and ends that the runner has yet to be told of."""

    def __init__(
        self,
        core: KVCacheCore,
        kv: KVManager,
        max_step_tokens: int,
        max_scored_tokens: int,
        draft_limits: DraftLimits | None,
        adapters: PeftCacheManager,
        connector: ConnectorScheduler | None,
        transfer: KVTransfer | None,
    ) -> None:
        self._core = core
        self._kv = kv
        self._max_step_tokens = max_step_tokens
        self._max_scored_tokens = max_scored_tokens
        self._draft_limits = draft_limits
        self._adapters = adapters
        self._connector = connector
        self._transfer = transfer
        self._steady: BatchLayout | None = None
        self._steady_steps = 0

        self._steady_sequences: list[SequenceState] = []
        """Those of the steady layout, in the scheduler's order."""

        self._unsent: set[Request] = set()
        self._finished_ids: list[int] = []

    def note_start(self, request: Request) -> None:
        self._unsent.add(request)

    def note_stop(self, request: Request) -> None:
        """Have the runner forget a request that has ended, or will compute again."""
        self._steady, self._steady_sequences = None, []
        if request in self._unsent:
            self._unsent.remove(request)
        else:
            self._finished_ids.append(request.request_id)

    def recount(self, seq: SequenceState) -> None:
        """Read a sequence's pending tokens anew. With more than one, no steady layout fits it."""
        seq.recount()
        if seq.num_pending > 1:
            self._steady = None

    def take_finished_ids(self) -> tuple[int, ...]:
        ids, self._finished_ids = tuple(self._finished_ids), []
        return ids

    def lay_out(self, sequences: list[SequenceState]) -> BatchLayout:
        """Give every decoding row its token, and the rest of the step to prompts and drafts."""
        if (steady := self._steady) is not None and sequences == self._steady_sequences:
            self._steady_steps += 1
            is_due = self._steady_steps % _REORDER_STEPS == 1
            if not (is_due and self._core.cascade_order(steady.cache_sequences, steady.counts)):
                return steady
        counts = [1] * len(sequences)
        if any(seq.num_pending > 1 or seq.num_external for seq in sequences):
            chunks = self._prefill_chunks(sequences)
            extend_over_images(chunks)
            for seq in chunks if self._transfer else ():
                chunks[seq] = min(chunks[seq], seq.tokens_to_hold or chunks[seq])
            sequences = [seq for seq in sequences if chunks.get(seq, 1)]
            counts = self._kv.fit(sequences, [chunks.get(seq, 1) for seq in sequences])
            sequences, counts = cut_before_images(sequences, counts)
        if self._draft_limits is not None:
            drafts = _take_drafts(sequences, counts, self._draft_limits)
            return self._in_cascade_order(sequences, counts, drafts)
        layout = self._in_cascade_order(sequences, counts, None)
        self._steady = layout if layout.is_steady and sequences else None
        self._steady_sequences, self._steady_steps = sequences, 0
        return layout

    def build(self, layout: BatchLayout, follows_previous: bool) -> ScheduledBatch:
        """Reserve the step's blocks and describe it, or raise `CacheFullError`."""
        if self._transfer is not None:
            self._transfer.before_step(layout.sequences)
        if layout.is_steady:
            reservation = self._core.reserve(layout.cache_sequences)
        else:
            layout, reservation = self._reserve(layout)
        metadata = reservation.metadata
        if self._transfer is not None:
            self._transfer.note_step(layout.sequences, metadata)
        if metadata.adapters:
            self._adapters.activate(layout.token_counts)
        connector_metadata = None
        if self._connector is not None:
            connector_metadata = self._connector.build_metadata(
                layout.sequences, layout.scheduled, metadata
            )
        if not layout.is_steady:
            for seq, count in zip(layout.sequences, layout.counts, strict=True):
                seq.num_pending, seq.num_external = seq.num_pending - count or 1, 0
        inputs = ForwardBatch(
            layout.scheduled,
            metadata,
            self._take_new_requests(layout) if self._unsent else (),
            self.take_finished_ids() if self._finished_ids else (),
            follows_previous,
            connector_metadata,
        )
        return ScheduledBatch(layout, reservation, inputs)

    def _in_cascade_order(
        self, sequences: list[SequenceState], counts: list[int], drafts: list[Draft | None] | None
    ) -> BatchLayout:
        """Make neighbours of the rows that share a prefix, so that kernels read it just once."""
        queries = counts
        if drafts:
            queries = [
                count + len(draft or ()) for count, draft in zip(counts, drafts, strict=True)
            ]
        if order := self._core.cascade_order([seq.sequence for seq in sequences], queries):
            sequences, counts = [sequences[i] for i in order], [counts[i] for i in order]
            drafts = drafts and [drafts[i] for i in order]
        return BatchLayout(sequences, counts, drafts)

    def _prefill_chunks(self, sequences: list[SequenceState]) -> dict[SequenceState, int]:
        """Share the tokens that decoding rows leave. A prompt may get none.

        Half go to the shortest of the most urgent prompts, so that a short prompt does not wait out
        a long one. The rest go to the prompts in order, so that a long one is not starved. The
        tokens that are scored have a budget of their own too, which bounds the step's logits.
        """
        chunks = {seq: 0 for seq in sequences if seq.num_pending > 1}
        budget = self._max_step_tokens - sum(seq.num_rows for seq in sequences if seq not in chunks)
        level = max((seq.request.level for seq in chunks), default=0)
        most_urgent = [seq for seq in chunks if seq.request.level == level]
        shortest_first = sorted(most_urgent, key=attrgetter("num_pending"))
        scored_budget = self._max_scored_tokens
        for prompts, kept_back, scored_kept_back in (
            (shortest_first, budget - budget // 2, scored_budget - scored_budget // 2),
            (list(chunks), 0, 0),
        ):
            for seq in prompts:
                tokens = min(seq.num_pending - chunks[seq], budget - kept_back)
                if seq.is_scored:
                    tokens = min(tokens, scored_budget - scored_kept_back)
                    scored_budget -= tokens
                chunks[seq] += tokens
                budget -= tokens
        return chunks

    def _reserve(self, layout: BatchLayout) -> tuple[BatchLayout, Reservation]:
        counts = [sum(both) for both in zip(layout.counts, layout.external, strict=True)]
        external = layout.external if any(layout.external) else None
        try:
            return layout, self._core.reserve(
                layout.cache_sequences, counts, external, layout.drafts
            )
        except CacheFullError:
            if layout.drafts is None:
                raise
        # The step was scheduled to fit without its drafts.
        return self._reserve(self._in_cascade_order(layout.sequences, layout.counts, None))

    def _take_new_requests(self, layout: BatchLayout) -> tuple[NewRequest, ...]:
        requests = [request for request in layout.token_counts if request in self._unsent]
        self._unsent.difference_update(requests)
        return tuple(
            NewRequest(
                request_id=request.request_id,
                prompt=request.prompt,
                decoding=request.decoding,
                max_new_tokens=request.max_new_tokens,
                eos_token_ids=request.eos_token_ids,
                seed=request.seed,
                salt=request.salt,
                continues_text=request.continues_text,
                grammar=request.grammar,
                images=request.images,
                adapter=request.adapter,
                continuations=tuple(each.tokens for each in request.continuations),
                answers=tuple(tuple(output.token_ids) for output in request.outputs),
            )
            for request in requests
        )


def _take_drafts(
    sequences: list[SequenceState], counts: list[int], limits: DraftLimits
) -> list[Draft | None] | None:
    """Return the drafts that the step has room for. The others are dropped."""
    pairs = list(zip(sequences, counts, strict=True))
    budget = limits.step_tokens - sum(count * seq.num_rows for seq, count in pairs)
    drafts: list[Draft | None] = []
    for seq, count in pairs:
        draft, seq.draft = seq.draft, None
        if draft and count == seq.num_pending <= limits.max_pending and len(draft) <= budget:
            budget -= len(draft)
            drafts.append(draft)
        else:
            drafts.append(None)
    return drafts if any(drafts) else None
