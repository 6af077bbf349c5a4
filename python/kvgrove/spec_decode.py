"""Speculative decoding: guessing a few tokens ahead, so that one step can confirm several.

The runner proposes drafts at the end of a step. The scheduler adds them to the next step if that
has room, and the sampler verifies them.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import torch

from kvgrove import checks
from kvgrove._native import MAX_DRAFT_TOKENS, NGrams
from kvgrove.batch import RunnerOutput, SampleId, ScheduledSequence
from kvgrove.cache import sequence
from kvgrove.cache.core import Reservation
from kvgrove.cache.forward import ForwardStep
from kvgrove.cache.inputs import Draft
from kvgrove.cache.manager import KVCacheManager
from kvgrove.config import CacheConfig
from kvgrove.errors import (
    ArgumentTypeError,
    CacheFullError,
    InvalidArgumentError,
    RequestTooLargeError,
)
from kvgrove.layers import Recurrent
from kvgrove.models.kv_scales import with_kv_scales
from kvgrove.models.loader import load
from kvgrove.models.protocol import Model
from kvgrove.models.tokenizer import Tokenizer
from kvgrove.sampling.backends import choose
from kvgrove.sampling.grammar import compute_masks
from kvgrove.sampling.ops import Draw
from kvgrove.sampling.sampler import RequestState
from kvgrove.storage.memory import Tensors

_log = logging.getLogger("kvgrove")

_CHEAP_STEP_TOKENS = {"cpu": 64, "cuda": 256}
"""Up to so many tokens, a step mostly waits for its weights, and a further token costs little."""

_MAX_PAUSE_STEPS = 32
_DRAFT_STEP_TOKENS = 512
"""The prompts in a draft model's step share so many, since the pool leaves little memory."""

_DEFAULT_DRAFT_CACHE_TOKENS = 32_768


@dataclass(frozen=True, slots=True)
class NGramDraft:
    """Draft what followed the last few tokens earlier in the request's own prompt and answer."""

    tokens: int = 8
    """The most tokens in a draft."""

    def __post_init__(self) -> None:
        checks.set_fields(self, tokens=checks.integer("tokens", self.tokens, 1, MAX_DRAFT_TOKENS))


@dataclass(frozen=True, slots=True)
class ModelDraft:
    """Draft with a smaller model of the same vocabulary."""

    name_or_folder: Any
    """As for `Engine.from_pretrained`, or any `Model`."""

    tokens: int = 4
    """The most tokens in a draft."""

    _: KW_ONLY
    cache: CacheConfig | None = None
    """The size of its own cache: by default the engine's `max_tokens`, or else 32,768 tokens."""

    def __post_init__(self) -> None:
        checks.set_fields(self, tokens=checks.integer("tokens", self.tokens, 1, MAX_DRAFT_TOKENS))
        if self.cache is not None:
            checks.instance("cache", self.cache, CacheConfig)


class DraftLimits(NamedTuple):
    """When the scheduler adds a draft to a step."""

    step_tokens: int
    """Drafts fill a step only up to so many tokens."""

    max_pending: int
    """A recurrent state stays behind after a rejection. Past so many tokens it must catch up."""


class DraftRequest(NamedTuple):
    """Asks for up to `max_tokens` tokens that may follow a sample."""

    state: RequestState
    sample: int
    max_tokens: int


class Proposer(Protocol):
    max_tokens: int

    def propose(self, requests: list[DraftRequest]) -> list[Draft | None]:
        """Return a draft, or none, for each request."""

    def remove(self, sample_id: SampleId) -> None:
        """Free what is kept for a sample, which may be nothing."""

    def close(self) -> None:
        """Free all that is kept, for good."""


@dataclass(slots=True)
class AdaptiveDraftLength:
    """Drafts about twice what was last accepted, and backs off exponentially after rejections."""

    tokens: int
    pause_steps: int = 0
    steps_left: int = 0

    def next_length(self) -> int:
        if self.steps_left:
            self.steps_left -= 1
            return 0
        return self.tokens

    def update(self, accepted: int) -> None:
        self.tokens = max(2 * accepted + 1, self.tokens // 2)
        if accepted:
            self.pause_steps //= 2 * accepted
        else:
            self.steps_left = self.pause_steps
            self.pause_steps = min(2 * self.pause_steps + 1, _MAX_PAUSE_STEPS)


class Speculator:
    """The runner's half of speculation, which decides how much to draft for each sample."""

    def __init__(self, proposer: Proposer, cache: KVCacheManager, max_step_tokens: int) -> None:
        self.proposer = proposer
        self.limits = DraftLimits(
            min(max_step_tokens, _CHEAP_STEP_TOKENS.get(cache.device.type, 64)),
            2 * proposer.max_tokens if _has_state(cache.layers) else 1,
        )
        self._lengths: dict[int, dict[int, AdaptiveDraftLength]] = {}
        """By request and sample."""

        self._has_failed = False

    def propose(
        self,
        sequences: Sequence[ScheduledSequence],
        output: RunnerOutput,
        states: Mapping[int, RequestState],
    ) -> None:
        """Add to a step's output the drafts for the samples that it has extended."""
        rows = sum(seq.num_rows for seq in sequences)
        longest = min(self.proposer.max_tokens, self.limits.step_tokens // rows - 1)
        requests: dict[SampleId, DraftRequest] = {}
        for seq in sequences:
            request_id, sample = seq.sample_id
            state = states[request_id]
            if not seq.samples or state.search or output.error_of(seq.sample_id):
                continue
            if state.has_ended(sample) or state.request.continuations:
                self.proposer.remove(seq.sample_id)
                continue
            lengths = self._lengths.setdefault(request_id, {})
            length = lengths.setdefault(sample, AdaptiveDraftLength(self.proposer.max_tokens))
            if seq.draft:
                length.update(len(output.accepted.get(seq.sample_id, ())))
            room = state.request.max_new_tokens - len(state.answers[sample]) - 1
            if longest > 0 and (tokens := min(longest, room, length.next_length())):
                requests[seq.sample_id] = DraftRequest(state, sample, tokens)
        if not requests or self._has_failed:
            return
        try:
            drafts = zip(requests, self.proposer.propose(list(requests.values())), strict=True)
            output.drafts.update({sample_id: draft for sample_id, draft in drafts if draft})
        except Exception:
            _log.exception("drafting has failed, so the engine goes on without it")
            self._has_failed = True

    def remove(self, request_id: int) -> None:
        for sample in self._lengths.pop(request_id, ()):
            self.proposer.remove((request_id, sample))


class NGramProposer:
    """Drafts from a request's own tokens. `allows_trees` lets a draft have branches."""

    def __init__(self, max_tokens: int, allows_trees: bool) -> None:
        self.max_tokens = max_tokens
        self._allows_trees = allows_trees
        self._indices: dict[SampleId, tuple[NGrams, int]] = {}
        """Each sample's n-grams, and how many of its answer's tokens those cover."""

    def propose(self, requests: list[DraftRequest]) -> list[Draft | None]:
        return list(map(self._propose, requests))

    def remove(self, sample_id: SampleId) -> None:
        self._indices.pop(sample_id, None)

    def close(self) -> None:
        self._indices.clear()

    def _propose(self, request: DraftRequest) -> Draft | None:
        state, sample, max_tokens = request
        sample_id, answer = (state.request.request_id, sample), state.answers[sample]
        if sample_id in self._indices:
            ngrams, covered = self._indices[sample_id]
        else:
            ngrams, covered = NGrams(), 0
            ngrams.extend(state.request.prompt)
        ngrams.extend(answer[covered:].tolist())
        self._indices[sample_id] = ngrams, len(answer)
        tokens, parents = ngrams.propose(max_tokens, self._allows_trees)
        return Draft(tokens, parents) if tokens else None


@dataclass(slots=True)
class _DraftSequence:
    """One sample in the draft model's cache: its confirmed tokens, and then the last guesses."""

    seq: sequence.Sequence
    num_confirmed: int = 0
    guesses: list[int] = field(default_factory=list)

    before_guesses: sequence.Sequence | None = None
    """A fork that has computed no guess and knows the first, since a state cannot be rewound."""

    def follow(self, answer: Sequence[int]) -> None:
        """Drop the guesses that have turned out wrong, and add the tokens that came instead."""
        new, kept = list(answer[self.num_confirmed :]), 0
        while kept < min(len(self.guesses), len(new) - 1) and self.guesses[kept] == new[kept]:
            kept += 1
        dropped = len(self.guesses) - kept
        if self.before_guesses:
            if dropped > 1:  # The last guess has not been computed.
                self.seq, self.before_guesses = self.before_guesses, self.seq
                kept, dropped = 0, 1
            self.before_guesses.close()
        self.seq.rewind(dropped)
        self.seq.append(new[kept:])
        self.num_confirmed, self.guesses, self.before_guesses = len(answer), [], None

    def close(self) -> None:
        self.seq.close()
        if self.before_guesses:
            self.before_guesses.close()


class ModelProposer:
    """Drafts with a model that draws by the target's own variates, so it guesses samples well too.

    When its cache is full, the longest sample is evicted. That sample goes without drafts until
    another ends, because trying again in every step would compute its prompt in every step.
    """

    def __init__(
        self, model: Model, cache: KVCacheManager, max_tokens: int, vocab_size: int | None
    ) -> None:
        self.max_tokens = max_tokens
        self.cache = cache
        self.model = model
        self.replay: Callable[[ForwardStep], torch.Tensor | None] = lambda _: None
        """Returns a step's logits from a CUDA graph of the model, if there is one for it."""

        self._max_context: int | None = getattr(model, "max_context", None)
        self._vocab_size = vocab_size
        self._has_state = _has_state(cache.layers)
        self._sequences: dict[SampleId, _DraftSequence] = {}
        self._evicted: set[SampleId] = set()

    def propose(self, requests: list[DraftRequest]) -> list[Draft | None]:
        sequences = list(map(self._caught_up, requests))
        active = [(request, own) for request, own in zip(requests, sequences, strict=True) if own]
        while active := [pair for pair in active if len(pair[1].guesses) < pair[0].max_tokens]:
            try:
                self._step(active)
            except (CacheFullError, RequestTooLargeError):
                lengths = [len(own.seq) for _, own in active]
                request, _ = active.pop(lengths.index(max(lengths)))
                sample_id = request.state.request.request_id, request.sample
                self._sequences.pop(sample_id).close()
                self._evicted.add(sample_id)
        return [Draft(own.guesses) if own and own.guesses else None for own in sequences]

    def remove(self, sample_id: SampleId) -> None:
        self._evicted.discard(sample_id)
        if own := self._sequences.pop(sample_id, None):
            own.close()
            self._evicted.clear()

    def close(self) -> None:
        self.cache.pool.close()

    def _caught_up(self, draft_request: DraftRequest) -> _DraftSequence | None:
        state, sample, max_tokens = draft_request
        request, answer = state.request, state.answers[sample]
        sample_id, length = (request.request_id, sample), len(request.prompt) + len(answer)
        if self._max_context is not None and length + max_tokens > self._max_context:
            self.remove(sample_id)
            return None
        if sample_id in self._evicted:
            return None
        if sample_id not in self._sequences:
            media = request.images.media if request.images else None
            opened = self.cache.open(request.prompt, salt=request.salt, media=media)
            self._sequences[sample_id] = _DraftSequence(opened)
        self._sequences[sample_id].follow(answer)
        return self._sequences[sample_id]

    def _step(self, active: list[tuple[DraftRequest, _DraftSequence]]) -> None:
        """Compute a chunk of each sequence, and guess a token for those that reach their end."""
        sequences = [own.seq for _, own in active]
        pending = [len(seq) - seq.num_computed for seq in sequences]
        share = max(1, _DRAFT_STEP_TOKENS // max(1, sum(count > 1 for count in pending)))
        counts = [min(count, share) for count in pending]
        ending = [
            pair for pair, left, count in zip(active, pending, counts, strict=True) if left == count
        ]
        draws = [_draw_of_guess(request, own.guesses) for request, own in ending]
        tokens = self._run(self.cache.core.reserve(sequences, counts, overlap=False), draws)
        for (_, own), token in zip(ending, tokens, strict=True):
            if self._has_state and not own.guesses:
                own.before_guesses = own.seq.fork()
            own.guesses.append(token)

    def _run(self, reservation: Reservation, draws: list[Draw]) -> list[int]:
        """Run a step and commit its draws. `Step.commit` would wait for the device once more."""
        step = ForwardStep(metadata := reservation.metadata, self.cache.pool)
        try:
            step.begin()
            if (logits := self.replay(step)) is None:
                logits = self.model(step)
            flags = step.check_writes()
            more: Tensors = {} if flags is None else {"flags": flags.to(logits.device)}
            (tokens, _), results = choose(logits[:, : self._vocab_size], draws, more)
            step.finish()
            non_finite = metadata.non_finite_seqs(results["flags"]) if more else None
            reservation.commit(tokens, non_finite=non_finite)
        except BaseException:
            step.close()
            reservation.abort(finished=True)
            raise
        return tokens


def _draw_of_guess(request: DraftRequest, guesses: list[int]) -> Draw:
    """Describe the draft model's next draw. It follows the grammar, but runs no user's code."""
    state, sample, mask = request.state, request.sample, None
    if state.matchers is not None:
        [mask] = compute_masks([state.matchers.position(sample, state.answers[sample], guesses)])
    draw = state.draw(sample, guesses, mask)
    if draw.options.logprobs is None and not draw.options.logits_processors:
        return draw
    return draw._replace(options=replace(draw.options, logprobs=None, logits_processors=()))


def new_proposer(
    options: NGramDraft | ModelDraft,
    target: Model,
    tokenizer: Tokenizer | None,
    cache: CacheConfig | None,
    device: str | torch.device,
    dtype: torch.dtype,
) -> Proposer:
    """Make a proposer. Do so before the target's cache takes most of the free memory."""
    if isinstance(options, NGramDraft):
        return NGramProposer(options.tokens, allows_trees=not _has_state(target.layers))
    if not isinstance(options, ModelDraft):
        kind = type(options).__name__
        raise ArgumentTypeError(f"speculative must be an NGramDraft or a ModelDraft, not {kind}")

    model, draft_tokenizer = options.name_or_folder, None
    if hasattr(model, "generate") or not (callable(model) and hasattr(model, "layers")):
        model, draft_tokenizer = load(model, device=device, dtype=dtype, language_model_only=True)
    size, target_size = getattr(model, "vocab_size", None), getattr(target, "vocab_size", None)
    if size and target_size and size != target_size:
        raise InvalidArgumentError(
            f"the draft model has a vocabulary of {size} tokens, not of {target_size}"
        )
    if draft_tokenizer and tokenizer and draft_tokenizer.vocabulary() != tokenizer.vocabulary():
        raise InvalidArgumentError("the draft model's vocabulary has other tokens than the model's")
    tokens = getattr(cache, "max_tokens", None) or _DEFAULT_DRAFT_CACHE_TOKENS
    config = options.cache or CacheConfig(max_tokens=max(tokens, CacheConfig().tokens_per_block))
    draft_cache = KVCacheManager(
        model.layers,
        with_kv_scales(config, model),
        device=getattr(model, "device", device),
        dtype=getattr(model, "dtype", dtype),
    )
    return ModelProposer(model, draft_cache, options.tokens, size or target_size)


def _has_state(layers: Sequence[object]) -> bool:
    return any(isinstance(layer, Recurrent) for layer in layers)
