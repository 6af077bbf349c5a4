"""What crosses between the scheduler and the runner: plain data, which pickles.

A compiled grammar and the user's logits processors are the exceptions. Only the sampler uses them.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvgrove.cache.inputs import Draft
from kvgrove.cache.metadata import AttentionMetadata
from kvgrove.images import PromptImages
from kvgrove.outputs import Output
from kvgrove.params import BeamSearch, CompiledGrammar, Sampling

SampleId: TypeAlias = tuple[int, int]
"""A request's id, and the index of one of its samples. A beam search has only the index 0."""

TokenLogprobs: TypeAlias = tuple[float, dict[int, float]]
"""A token's log-probability, and those of the likeliest tokens at its position."""


class NewRequest(NamedTuple):
    """All that the runner keeps of a request. It is sent again after a recompute."""

    request_id: int
    prompt: NDArray[np.int32]
    decoding: Sampling | BeamSearch
    max_new_tokens: int
    eos_token_ids: tuple[int, ...]
    seed: int
    salt: str | bytes | None
    continues_text: bool
    grammar: CompiledGrammar | None

    answers: tuple[tuple[int, ...], ...]
    """Each sample's tokens so far."""

    images: PromptImages | None = None
    adapter: str | None = None
    """The key of its adapter, which may have weights for the tower."""

    continuations: tuple[NDArray[np.int32], ...] = ()
    """For a call of `score`, the tokens that are given for each sample."""


class ScheduledSequence(NamedTuple):
    """One sequence's part of a batch."""

    sample_id: SampleId
    num_rows: int

    num_tokens: int
    """The tokens that each of its rows computes, without the draft."""

    samples: bool
    """Whether the step reaches its last known token, and so chooses the next."""

    is_scored: bool
    """Whether the logits of all its tokens are wanted, to score a prompt or a continuation."""

    draft: Draft | None


class StatePosition(NamedTuple):
    """A request's recurrent state after so many tokens, and the row of the step that holds it."""

    request_id: int
    position: int
    row: int


class ConnectorMetadata(NamedTuple):
    """What the worker side of a connector does around one forward pass."""

    is_built: bool
    meta: Any
    """What the connector's `build_connector_meta` returned, unless that failed."""

    loading: frozenset[int] = frozenset()
    """The requests whose tokens the pass waits for."""

    stale: frozenset[int] = frozenset()
    """Those of them that were offered tokens under earlier weights, which must not be used."""

    state_loads: tuple[StatePosition, ...] = ()
    state_saves: tuple[StatePosition, ...] = ()


class ForwardBatch(NamedTuple):
    """The inputs of one step."""

    sequences: tuple[ScheduledSequence, ...]
    """In the order of their rows. Steady decode steps share one tuple, so plans can be kept."""

    metadata: AttentionMetadata
    new_requests: tuple[NewRequest, ...]

    finished_ids: tuple[int, ...]
    """The requests to forget, before the new ones are added."""

    follows_previous: bool
    """Whether it was scheduled before the previous batch had ended. It is void if that fails."""

    connector: ConnectorMetadata | None


class BeamStep(NamedTuple):
    """The next beams of a search. A search that has ended has none, and has its results."""

    parents: NDArray[np.int64]
    tokens: NDArray[np.int64]
    results: list[Output] | None


class TokenScores(NamedTuple):
    """The log-probabilities of the tokens of a prompt or a continuation, from `start` on."""

    start: int
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]

    greedy_tokens: list[int]
    """The likeliest token at each position."""


@dataclass(frozen=True, slots=True)
class RunnerOutput:
    """The outcome of a step whose forward pass succeeded."""

    tokens: list[int] = field(default_factory=list)
    """The next token of each sequence that samples, beam searches aside. It follows the draft's."""

    accepted: dict[SampleId, list[int]] = field(default_factory=dict)
    """The path of each draft that the model confirmed, as indices of its tokens."""

    fork_tokens: dict[SampleId, int] = field(default_factory=dict)
    """The first token of each further sample, which is drawn where the prompt ends."""

    logprobs: dict[SampleId, list[TokenLogprobs]] = field(default_factory=dict)
    """For the samples that asked, one for each token that they gained."""

    beams: dict[int, BeamStep] = field(default_factory=dict)

    scores: dict[SampleId, TokenScores] = field(default_factory=dict)
    """For each sequence that `is_scored`, those of the tokens that follow the step's."""

    first_scores: dict[int, TokenScores] = field(default_factory=dict)
    """For a request with continuations whose prompt ends, those of each one's first token."""

    errors: dict[int, Exception] = field(default_factory=dict)
    """The requests that failed alone. Their entries in the other fields mean nothing."""

    sample_errors: dict[SampleId, Exception] = field(default_factory=dict)
    """Faults of one sample's row. They fail its request, unless the sample had already ended."""

    non_finite: list[int] = field(default_factory=list)
    """The indices of the sequences whose K, V, states or logits were not finite."""

    drafts: dict[SampleId, Draft] = field(default_factory=dict)
    """Guesses for the next step."""

    failed_loads: set[int] = field(default_factory=set)
    """Requests outside this batch whose asynchronous loads the connector reported as failed."""

    def error_of(self, sample_id: SampleId) -> Exception | None:
        return self.errors.get(sample_id[0]) or self.sample_errors.get(sample_id)


@dataclass(frozen=True, slots=True)
class RunnerFailure:
    """The outcome of a step that must be aborted."""

    error: BaseException | None
    """What was raised, or `None` if the step was void and can simply be scheduled again."""

    can_retry: bool = True
    """Whether the runner's own state and all recurrent states are as they were before the step."""

    failed_loads: set[int] = field(default_factory=set)
