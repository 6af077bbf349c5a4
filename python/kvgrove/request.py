"""A request, its status, and its sequences in the cache. Only the scheduler writes them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgrove.cache.core import ModelId
from kvgrove.cache.inputs import Draft, Media
from kvgrove.cache.retention import Retention
from kvgrove.cache.sequence import Sequence
from kvgrove.images import PromptImages
from kvgrove.outputs import Output
from kvgrove.params import BeamSearch, CompiledGrammar, Sampling


class RequestStatus(Enum):
    """Where a request is in its life."""

    WAITING = auto()
    """It has never started."""

    LOADING_KV = auto()
    """It has room, and stays out of batches until its blocks have come from another tier."""

    RUNNING = auto()

    PREEMPTED = auto()
    """It waits again, and will compute whatever the cache has lost by then."""

    SWAPPED = auto()
    """It waits again, with its blocks in the host tier."""

    FINISHED = auto()
    ABORTED = auto()
    FAILED = auto()


_STARTED = frozenset({RequestStatus.LOADING_KV, RequestStatus.RUNNING})
_ENDED = frozenset({RequestStatus.FINISHED, RequestStatus.ABORTED, RequestStatus.FAILED})
_LEGAL_MOVES: dict[RequestStatus, frozenset[RequestStatus]] = {
    RequestStatus.WAITING: _STARTED | {RequestStatus.ABORTED, RequestStatus.FAILED},
    RequestStatus.LOADING_KV: _ENDED | {RequestStatus.RUNNING, RequestStatus.PREEMPTED},
    RequestStatus.RUNNING: _ENDED
    | {RequestStatus.LOADING_KV, RequestStatus.PREEMPTED, RequestStatus.SWAPPED},
    RequestStatus.PREEMPTED: _STARTED | _ENDED,
    RequestStatus.SWAPPED: _STARTED | _ENDED | {RequestStatus.PREEMPTED},
    # A resource manager can still fail when it frees a finished request.
    RequestStatus.FINISHED: frozenset({RequestStatus.FAILED}),
    RequestStatus.ABORTED: frozenset(),
    RequestStatus.FAILED: frozenset(),
}


@dataclass(eq=False, slots=True)
class Continuation:
    """Tokens that are scored after a prompt, and what is known of them so far."""

    tokens: NDArray[np.int32]
    logprobs: list[float] = field(default_factory=list)

    greedy_tokens: list[int] = field(default_factory=list)
    """The likeliest token at each position."""


class RemoteBlocks(NamedTuple):
    """Where a prefill engine holds the blocks of a prompt's first tokens."""

    host: str
    port: int
    lease_id: str
    num_tokens: int


@dataclass(eq=False, slots=True, kw_only=True)
class Request:
    """One call of `generate`, `stream` or `score`. Resource managers and connectors may read it."""

    request_id: int
    """Unique in its engine, and ascending in the order of arrival."""

    prompt: NDArray[np.int32]
    decoding: Sampling | BeamSearch

    max_new_tokens: int
    """The request's own limit, or the model's or the pool's if that is lower."""

    width: int
    """The number of its beams or samples, which is the most rows that it has in a decode step."""

    images: PromptImages | None = field(default=None, repr=False)
    salt: str | bytes | None = None
    tenant: str | bytes | None = None

    conversation_id: int = 0
    """A digest of its tenant, its salt and the name of its conversation, or 0 without a name."""

    adapter: str | None = None
    """A digest of its adapter's content, whichever name that was asked for by."""

    rewrite_point: int | None = None
    """Where a later turn is likely to differ from the prompt, as its template drops reasoning."""

    retention: Retention | None = None
    urgency: int = 0
    partial_reuse: bool = True
    eos_token_ids: tuple[int, ...] = ()
    seed: int = 0
    arrival_s: float = 0.0

    grammar: CompiledGrammar | None = field(default=None, repr=False)

    continues_text: bool = True
    """Whether the answer's text continues the prompt's. That of a chat begins a new message."""

    new_parser: Callable[[], Any] | None = field(default=None, repr=False)
    """Makes an `AnswerParser`, if the answers can have reasoning or tool calls."""

    needs_token_events: bool = False
    """Whether the output processor must see each token: to stream, to parse or to find a stop."""

    status: RequestStatus = field(default=RequestStatus.WAITING, init=False)
    error: Exception | None = field(default=None, init=False)

    identity: ModelId | None = field(default=None, init=False, repr=False)
    """The weights under which it last started."""

    outputs: list[Output] = field(default_factory=list, repr=False)
    """The samples as they grow. Beams appear when the search ends."""

    continuations: tuple[Continuation, ...] = field(default=(), repr=False)
    """What `score` was given, longest first. Each has an output, which stays empty until it has
    been scored. Up to `width` of them fork from the prompt at a time, as samples do."""

    prompt_logprobs: list[float | None] | None = field(default=None, repr=False)
    prompt_top_logprobs: list[dict[int, float]] | None = field(default=None, repr=False)

    truncation: str | None = field(default=None, init=False)
    """What to tell the caller if it reaches `max_new_tokens`, where the pool set that limit."""

    sequences: list["SequenceState"] = field(default_factory=list, init=False, repr=False)
    """Its sequences in the cache, while it runs, loads or is swapped."""

    num_starts: int = field(default=0, init=False)
    """How often it has opened its prompt in the cache: once, and again for each recompute."""

    cached_tokens: int = field(default=0, init=False)
    """The tokens that hit when it first started."""

    is_continuation: bool = field(default=False, init=False)
    """Whether its prompt extends an earlier one. This is known once it is first in the queue."""

    precomputed_tokens: int = field(default=0, init=False)
    """The leading tokens that the cache has had, whether it still has them or has evicted them."""

    hit_limit: int | None = field(default=None, init=False)
    """Where its next hit must end, because the last ended inside a block that found no room."""

    hold_position: int = field(default=0, init=False)
    """Where a step has yet to end, so that its blocks can be held for a decode engine, or 0."""

    remote_blocks: RemoteBlocks | None = field(default=None, init=False, repr=False)
    """What it has yet to fetch from a prefill engine."""

    kv_transfer_params: dict[str, Any] | None = field(default=None, init=False, repr=False)
    kv_transfer_error: str | None = field(default=None, init=False)
    """As in its `Result`."""

    level: int = field(default=0, init=False)
    """Its urgency, raised by waiting."""

    order: tuple[int, int, int] = field(default=(0, 0, 0), init=False)
    """Its place in the queue and in the batch. A lower one is served first."""

    level_since_s: float = field(default=0.0, init=False)

    queued_s: float | None = field(default=None, init=False)
    """How long it waited for its first step."""

    @property
    def model_id(self) -> str | None:
        """Identifies the weights under which it last started, by their digest if possible."""
        return self.identity.key if self.identity else None

    @property
    def media(self) -> tuple[Media, ...]:
        """The spans of its images. All images have the same tokens, and differ in the digest."""
        return self.images.media if self.images else ()

    @property
    def prompt_len(self) -> int:
        return len(self.prompt)

    @property
    def finished(self) -> bool:
        """Whether it has ended in any way. One that is freed before it has ended was preempted."""
        return self.status in _ENDED

    @property
    def is_beam_search(self) -> bool:
        return isinstance(self.decoding, BeamSearch)

    @property
    def num_output_tokens(self) -> int:
        """The length of its longest sample."""
        return max((len(output.token_ids) for output in self.outputs), default=0)

    def set_status(self, status: RequestStatus) -> None:
        assert status is self.status or status in _LEGAL_MOVES[self.status], (self.status, status)
        self.status = status

    def unfinished_outputs(self) -> list[Output]:
        return [output for output in self.outputs if output.finish_reason is None]

    def forget_scores(self) -> None:
        """Have all continuations scored again."""
        for output in self.outputs if self.continuations else ():
            output.token_ids, output.finish_reason = [], None

    def prefill_tokens(self) -> NDArray[np.int32]:
        """Return the tokens that it starts with: the prompt and its first unfinished sample."""
        outputs = self.unfinished_outputs()
        if not outputs or not outputs[0].token_ids:
            return self.prompt
        return np.concatenate([self.prompt, outputs[0].token_ids], dtype=np.int32)

    def max_reuse(self) -> int | None:
        """Return where a hit must end because the prompt's logits are still wanted, if they are."""
        if self.prompt_logprobs is None or len(self.prompt_logprobs) == self.prompt_len:
            return None
        return len(self.prompt_logprobs) - 1


@dataclass(eq=False, slots=True, kw_only=True)
class SequenceState:
    """One sample of a request, or all beams of a search, as one sequence in the cache."""

    request: Request
    sequence: Sequence

    output: Output | None
    """The sample that it extends, or `None` for a beam search."""

    num_pending: int = 1
    """The tokens of each row that no batch has been given yet. It stays at 1 while it decodes."""

    num_rows: int = 1

    num_allocated_rows: int = 1
    """The rows that have blocks. Beams that the last step added get theirs in the next."""

    forks: list[Output] = field(default_factory=list)
    """The samples that get sequences of their own once this one has computed the prompt."""

    has_continuation: bool = False
    """Whether its tokens go on past the prompt, with a continuation that is being scored."""

    num_external: int = 0
    """The tokens before the pending ones that the connector loads during the next step."""

    draft: Draft | None = None
    """A guess at its next tokens, for the coming step."""

    is_active: bool = True
    """False once it has ended or was closed. A batch in flight may still have a row for it."""

    @property
    def is_scored(self) -> bool:
        """Whether the logits of all its pending tokens are wanted."""
        return self.has_continuation or self.request.max_reuse() is not None

    @property
    def will_fork(self) -> bool:
        """Whether its request's sequences change when it reaches its last known token."""
        continuations = self.request.continuations
        if continuations and self.output and not self.has_continuation:
            return len(continuations[self.output.index].tokens) > 1
        return bool(self.forks)

    @property
    def tokens_to_hold(self) -> int | None:
        """Its pending tokens before its request's `hold_position`, if that has one."""
        request = self.request
        if not request.hold_position:
            return None
        return max(0, self.num_pending - (request.prompt_len - request.hold_position))

    def set_external(self, num_tokens: int) -> None:
        """Count on the connector for so many tokens in the next step."""
        self.num_pending += self.num_external - num_tokens
        self.num_external = num_tokens

    def recount(self) -> None:
        """Read the pending tokens from the cache. No batch in flight may hold the sequence."""
        self.num_pending = len(self.sequence) - self.sequence.num_computed - self.num_external

    def close(self) -> None:
        self.is_active = False
        self.sequence.close()


@dataclass(eq=False, slots=True)
class Batch:
    """The requests of one step. Iterating over it gives them too."""

    requests: list[Request]

    token_counts: list[int] = field(default_factory=list)
    """The tokens that each request computes in the step, over all its beams or samples."""

    rejected_counts: list[int] = field(default_factory=list)
    """After a step with drafts, how many of each request's tokens it drops. Otherwise empty."""

    def __iter__(self) -> Iterator[Request]:
        return iter(self.requests)

    def __len__(self) -> int:
        return len(self.requests)
