"""Chooses each sequence's next token from a step's logits. A request's fault fails it alone.

On a GPU a step's results come to the host in one copy, which is read after the next step has been
queued. That step takes its tokens from the device.
"""

import math
from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.batch import (
    BeamStep,
    NewRequest,
    RunnerOutput,
    SampleId,
    ScheduledSequence,
)
from kvgrove.cache.metadata import AttentionMetadata
from kvgrove.errors import GrammarError, InvalidArgumentError, ModelError
from kvgrove.models.tokenizer import Tokenizer
from kvgrove.params import BeamSearch, Sampling
from kvgrove.sampling import ops
from kvgrove.sampling.backends import load_kernel, plan_sampling
from kvgrove.sampling.beam_search import BeamSelection, Search
from kvgrove.sampling.grammar import MaskWorker, Position, SampleMatchers
from kvgrove.sampling.ops import Draw, Mask, has_penalties
from kvgrove.sampling.scoring import ScoringPlan
from kvgrove.storage.memory import GPU_TYPES, Arrays, Download, Tensors, upload

_NOT_FINITE = "the model's logits for this request are NaN or infinite"
_UNCONSTRAINED = Sampling(temperature=0)


@dataclass(slots=True)
class RequestState:
    """What the runner keeps of a request."""

    request: NewRequest

    prompt_tokens: NDArray[np.int32]
    """The prompt's distinct tokens, if there is a repetition penalty."""

    answers: "list[array[int]]"
    """Each sample's tokens. They are not kept up while every row takes the argmax fast path."""

    search: Search | None

    takes_argmax: bool
    """Whether it wants nothing of a row but the token with the largest logit."""

    matchers: SampleMatchers | None

    is_constrained: bool
    """Whether it has a grammar or logits processors, which need its tokens on the host."""

    failed_samples: set[int] = field(default_factory=set)

    def draw(self, sample: int, guesses: Sequence[int] = (), mask: Mask | None = None) -> Draw:
        """Describe the draw of a sample's next token, or of the one after some guesses."""
        request, answer = self.request, self.answers[sample]
        answer = answer + array("i", guesses) if guesses else answer
        options = cast(Sampling, request.decoding)
        if self.is_constrained and self.has_ended(sample):
            options = _UNCONSTRAINED  # The step was scheduled before the end, and drops this row.
        return Draw(
            options, request.seed, sample, self.prompt_tokens, answer, request.eos_token_ids, mask
        )

    def has_ended(self, sample: int) -> bool:
        answer = self.answers[sample]
        is_full = len(answer) >= self.request.max_new_tokens
        is_stopped = bool(answer) and answer[-1] in self.request.eos_token_ids
        return is_full or is_stopped or sample in self.failed_samples


class _Row(NamedTuple):
    """A sequence of the batch, and where its tokens and logits are."""

    state: RequestState
    seq: ScheduledSequence
    seq_index: int
    first_token: int
    first_logit: int

    last_logit: int
    """The logits of its last known token, or of its first beam's. A draft's logits follow."""


class Sampler:
    """Samples each step. With `keeps_answers` it tracks all answers' tokens, as drafting needs.

    On a GPU it takes at most a scratch row for each of `max_step_tokens`, as many as a step that
    scores a prompt does. The pool's size leaves room for that step.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        device: torch.device,
        max_step_tokens: int,
        keeps_answers: bool,
    ) -> None:
        self._max_scratch_rows = max_step_tokens
        self._tokenizer = tokenizer
        self._keeps_answers = keeps_answers
        self.requests: dict[int, RequestState] = {}
        self._sequences: tuple[ScheduledSequence, ...] = ()
        self._rows: list[_Row] = []
        self._row_indices = np.arange(0)
        self._scored_tokens: NDArray[np.int64] | None = None
        self._takes_argmax = False
        self._is_constrained = self._has_grammars = False
        self._mask_worker: MaskWorker | None = None
        self._last_tokens: list[int] | NDArray[np.intp] | torch.Tensor = []
        self._last_step: SampledStep | None = None
        self._device = torch.device("cpu") if device.type == "meta" else device
        self._is_on_gpu = device.type in GPU_TYPES
        if self._is_on_gpu:
            load_kernel(device)  # Otherwise the first request that draws would wait for that.

    def add(self, request: NewRequest) -> None:
        options, search = request.decoding, None
        if isinstance(options, BeamSearch):
            prompt = request.prompt if request.continues_text else ()
            limit, eos = request.max_new_tokens, request.eos_token_ids
            search = Search(options, limit, eos, self._tokenizer, prompt, request.grammar)
        is_constrained = request.grammar is not None or (
            isinstance(options, Sampling) and bool(options.logits_processors)
        )
        matchers = SampleMatchers(request.grammar) if request.grammar and not search else None
        takes_argmax = (
            isinstance(options, Sampling)
            and ops.is_greedy(options)
            and not (has_penalties(options) or is_constrained or self._keeps_answers)
            and (options.n, options.logprobs) == (1, None)
            and not request.continuations
        )
        repeats = isinstance(options, Sampling) and options.repetition_penalty != 1
        prompt_tokens = np.unique(request.prompt) if repeats else request.prompt[:0]
        answers = [array("i", answer) for answer in request.answers]
        self.requests[request.request_id] = RequestState(
            request, prompt_tokens, answers, search, takes_argmax, matchers, is_constrained
        )

    def remove(self, request_id: int) -> None:
        self.requests.pop(request_id, None)
        self._sequences, self._rows = (), []
        if not self.requests:
            self._mask_worker = None  # Its threads end.

    def last_tokens(self) -> torch.Tensor:
        """Return the tokens that the last step sampled, on the pool's device."""
        if isinstance(tokens := self._last_tokens, torch.Tensor):
            return tokens.to(self._device)
        on_host = torch.from_numpy(np.asarray(tokens, np.int64))
        # `to` would hand the GIL to the event loop, just when the next step should start.
        return on_host.to(self._device) if self._is_on_gpu else on_host

    def prepare(self, sequences: tuple[ScheduledSequence, ...]) -> NDArray[np.int64] | None:
        """Prepare for a forward pass. Return the scored tokens, whose logits are wanted too."""
        if sequences is not self._sequences:
            self._find_rows(sequences)
        if self._has_grammars:
            self._mask_worker = self._mask_worker or MaskWorker(self._is_on_gpu)
            self._mask_worker.start(partial(_grammar_positions, self._rows))
        return self._scored_tokens

    def _find_rows(self, sequences: tuple[ScheduledSequence, ...]) -> None:
        rows, scored, token, logit = [], [], 0, 0
        for index, seq in enumerate(sequences):
            draft_tokens = len(seq.draft) if seq.draft else 0
            logits = seq.num_tokens if seq.is_scored else seq.num_rows * seq.samples
            if seq.is_scored:
                scored.append(np.arange(token, token + seq.num_tokens))
            if logits:
                state = self.requests[seq.sample_id[0]]
                rows.append(_Row(state, seq, index, token, logit, logit + logits - seq.num_rows))
            token += seq.num_rows * seq.num_tokens + draft_tokens
            logit += logits + draft_tokens
        self._sequences, self._rows, self._row_indices = sequences, rows, np.arange(len(rows))
        self._scored_tokens = np.concatenate(scored) if scored else None
        self._takes_argmax = not scored and all(row.state.takes_argmax for row in rows)
        self._is_constrained = any(row.state.is_constrained for row in rows)
        self._has_grammars = any(row.state.request.grammar for row in rows)

    def sample(
        self,
        metadata: AttentionMetadata,
        logits: torch.Tensor,
        flags: torch.Tensor | None,
        output: RunnerOutput,
    ) -> "SampledStep | None":
        """Sample the step that was last prepared, with the flags of `ForwardStep.check_writes`.

        Return the step if `output` is complete only once that has been read. Steps are read in
        their order, and at most one is unread when the next is sampled.
        """
        rows = self._rows
        device = logits.device if rows or flags is None else flags.device
        if self._takes_argmax and device.type not in GPU_TYPES:
            if rows:
                scores = logits.float().numpy()
                tokens = self._last_tokens = scores.argmax(-1)  # A NaN counts as the largest.
                output.tokens[:], largest = tokens.tolist(), scores[self._row_indices, tokens]
                if not math.isfinite(sum(largest.tolist())):
                    _fail_non_finite(rows, largest, output)
            if flags is not None:
                _add_non_finite(metadata, flags.numpy(force=True), output)
            return None

        previous, step = self._last_step, SampledStep(rows, metadata, output)
        if self._takes_argmax:
            tensors = step.take_argmax(logits)
        else:
            if self._is_constrained and previous is not None:
                previous.read()  # The device has this step's forward pass to run meanwhile.
            masks = self._mask_worker.result() if self._has_grammars and self._mask_worker else {}
            tensors = step.launch(logits, previous, masks, self._max_scratch_rows)
        step.download(
            {**tensors, "flags": flags.to(device)} if flags is not None else tensors, device
        )
        if device.type in GPU_TYPES and not (self._keeps_answers or step.has_searches):
            self._last_step, self._last_tokens = step, tensors.get("tokens", [])
            return step
        # Drafts and beams decide the next step's shape, so nothing can be queued before they are.
        if previous is not None:
            previous.read()
        self._last_step, self._last_tokens = None, step.read().tokens
        return None


class SampledStep:
    """A step's sampling in two halves: work is queued on the device, and later `read` waits."""

    def __init__(self, rows: list[_Row], metadata: AttentionMetadata, output: RunnerOutput) -> None:
        self._rows = rows
        self._metadata = metadata
        self._output = output
        self._download: Download | None = None
        self._takes_argmax = False
        self.has_searches = False

        self.tokens: torch.Tensor | None = None
        """On a GPU, the token of each draw. The samples that are in the batch come first."""

        self._targets: list[tuple[RequestState, int]] = []
        """The sample that each draw extends, but for those that follow a draft's token."""

        self._first_nodes: dict[SampleId, int] = {}
        """For each draft, the index of the draw that follows its first token."""

        self._scoring = ScoringPlan()
        self._beams: BeamSelection | None = None

    def take_argmax(self, logits: torch.Tensor) -> Tensors:
        """Queue the work for rows that want only their largest logit. It needs no upload."""
        self._takes_argmax = True
        if not self._rows:
            return {}
        largest, tokens = logits.max(-1)
        return {"largest": largest, "tokens": tokens}

    def launch(
        self,
        logits: torch.Tensor,
        previous: "SampledStep | None",
        masks: dict[Hashable, Mask],
        max_scratch_rows: int,
    ) -> Tensors:
        """Queue the work for any rows, and return the tensors that the host needs."""
        errors, device = self._output.errors, logits.device
        for row in self._rows:
            _check_vocabulary(row, logits.shape[1], self._output)
            if (search := row.state.search) and (row.seq.sample_id, 0) in masks:
                keys = ((row.seq.sample_id, beam) for beam in range(row.seq.num_rows))
                try:
                    search.set_masks([masks[key] for key in keys])
                except GrammarError as error:
                    errors[row.seq.sample_id[0]] = error
        valid_rows = [row for row in self._rows if row.seq.sample_id[0] not in errors]
        rows, draws = self._plan_draws(previous.unread_tokens() if previous else {}, masks)
        for state, seq, _, first_token, first_logit, _ in valid_rows:
            if seq.is_scored or state.request.continuations:
                position = int(self._metadata.positions[first_token])
                self._scoring.add(state.request, seq, position, first_logit)
        self._plan = plan_sampling(device, rows, draws, self._scoring.tokens, max_scratch_rows)
        searches = {row.state.search: row.last_logit for row in valid_rows if row.state.search}
        self._beams = BeamSelection(searches) if searches else None
        self.has_searches = bool(searches)

        inputs = upload(
            {**self._plan.inputs, **(self._beams.inputs if self._beams else {})}, device
        )
        tensors: dict[Hashable, torch.Tensor] = {"largest": logits.amax(-1)}
        tensors |= self._plan.launch(logits, inputs, previous.tokens if previous else None)
        tensors |= self._scoring.launch(logits)
        if self._beams:
            tensors |= self._beams.launch(logits, inputs)
        self.tokens = tensors.get("tokens")
        return tensors

    def download(self, tensors: Tensors, device: torch.device) -> None:
        self._download = Download(tensors, device)

    def unread_tokens(self) -> dict[SampleId, int]:
        """Return the place in `tokens` of each token that its sample's answer still lacks."""
        targets = enumerate(self._targets if self._download else ())
        return {(state.request.request_id, sample): index for index, (state, sample) in targets}

    def read(self) -> RunnerOutput:
        """Wait for the results, extend the answers, and complete the output. Twice is harmless."""
        output = self._output
        if self._download is None:
            return output
        results, self._download = self._download.wait(), None
        if self._rows:
            _fail_non_finite(self._rows, results["largest"], output)
        if "flags" in results:
            _add_non_finite(self._metadata, results["flags"], output)
        if not self._takes_argmax:
            self._read_samples(results)
            self._scoring.read(self._plan, results, output)
            self._read_searches(results)
        elif self._rows:
            output.tokens[:] = results["tokens"].tolist()
        self._rows, self._targets = [], []  # The sampler keeps its last step, but no request.
        return output

    def _plan_draws(
        self, unread: dict[SampleId, int], masks: dict[Hashable, Mask]
    ) -> tuple[list[int], list[Draw]]:
        """Return each draw's row of the logits, and the draws: of samples, forks, then drafts."""
        samples = [row for row in self._rows if row.seq.samples and not row.state.search]
        rows, draws = [row.last_logit for row in samples], []
        for state, seq, *_ in samples:
            index, sample = unread.get(seq.sample_id), seq.sample_id[1]
            guesses = () if index is None else (~index,)
            draws.append(state.draw(sample, guesses, masks.get((seq.sample_id, -1))))
            self._targets.append((state, sample))
        for row in samples:  # A prompt's last row gives all samples their first token.
            state = row.state
            has_forked = state.answers[row.seq.sample_id[1]] or state.request.continuations
            for fork in () if has_forked else range(1, len(state.answers)):
                rows.append(row.last_logit)
                draws.append(state.draw(fork, (), masks.get((row.seq.sample_id, -1))))
                self._targets.append((state, fork))
        for row in samples:
            if draft := row.seq.draft:
                self._first_nodes[row.seq.sample_id] = len(draws)
                paths: dict[int, list[int]] = {-1: []}
                for node, (parent, token) in enumerate(
                    zip(draft.parents, draft.tokens, strict=True)
                ):
                    paths[node] = [*paths[parent], token]
                    rows.append(row.last_logit + 1 + node)
                    mask = masks.get((row.seq.sample_id, node))
                    draws.append(row.state.draw(row.seq.sample_id[1], paths[node], mask))
        return rows, draws

    def _read_samples(self, results: Arrays) -> None:
        output = self._output
        self._extend(self._targets, range(len(self._targets)), results)
        if self._first_nodes:
            self._verify_drafts(results)
        samples = sum(row.seq.samples and not row.state.search for row in self._rows)
        output.tokens[:] = [state.answers[sample][-1] for state, sample in self._targets[:samples]]
        for state, fork in self._targets[samples:]:
            output.fork_tokens[state.request.request_id, fork] = state.answers[fork][0]

    def _extend(
        self, targets: list[tuple[RequestState, int]], draws: Sequence[int], results: Arrays
    ) -> None:
        """Extend each sample by the token of a draw."""
        if not targets:
            return
        tokens, logprobs = self._plan.read(results, draws)
        for index, (state, sample) in enumerate(targets):
            sample_id = state.request.request_id, sample
            if error := self._plan.errors.get(draws[index]):
                if draws[index] >= len(self._targets):
                    continue  # The draft may have a stop string, so an ordinary step reports it.
                state.failed_samples.add(sample)
                if state.answers[sample]:
                    self._output.sample_errors[sample_id] = error
                else:  # A fork has no row yet.
                    self._output.errors.setdefault(sample_id[0], error)
            state.answers[sample].append(tokens[index])
            if index in logprobs:
                self._output.logprobs.setdefault(sample_id, []).append(logprobs[index])

    def _verify_drafts(self, results: Arrays) -> None:
        """Follow each draft for as long as it has the token that was drawn.

        A draft token's logits give the token that the sample would draw there without a draft, by
        the same variates. So a draft changes how many tokens a step yields, and never which.
        """
        output, largest = self._output, results["largest"]
        drafted = (row for row in self._rows if row.seq.sample_id in self._first_nodes)
        walks = [(row, -1) for row in drafted if not output.error_of(row.seq.sample_id)]
        while walks:
            children = ((row, _confirmed_child(row, node)) for row, node in walks)
            # A row that is not finite is left for an ordinary step, which reports it.
            walks = [
                (row, child)
                for row, child in children
                if child is not None and math.isfinite(largest[row.last_logit + 1 + child])
            ]
            draws = [self._first_nodes[row.seq.sample_id] + node for row, node in walks]
            self._extend([(row.state, row.seq.sample_id[1]) for row, _ in walks], draws, results)
            failed = self._plan.errors
            walks = [walk for walk, draw in zip(walks, draws, strict=True) if draw not in failed]
            for row, node in walks:
                output.accepted.setdefault(row.seq.sample_id, []).append(node)

    def _read_searches(self, results: Arrays) -> None:
        if self._beams is None:
            return
        output = self._output
        searches = {
            seq.sample_id[0]: state.search
            for state, seq, *_ in self._rows
            if state.search and not output.error_of(seq.sample_id)
        }
        advanced = self._beams.advance(results, searches.values())
        for (request_id, search), children in zip(searches.items(), advanced, strict=True):
            outputs = None if len(children.tokens) else search.outputs()
            if outputs == [] and search.options.grammar:
                text = "the grammar allows no beam a token that can be drawn with its stop tokens"
                output.errors[request_id] = GrammarError(text)
            output.beams[request_id] = BeamStep(children.parents, children.tokens, outputs)


def _grammar_positions(rows: list[_Row]) -> dict[Hashable, Position]:
    """Key positions by their sample id and their beam, draft node, or -1 for the next token."""
    positions: dict[Hashable, Position] = {}
    for state, seq, *_ in (row for row in rows if row.seq.samples):
        sample_id, sample = seq.sample_id, seq.sample_id[1]
        if state.search:
            positions |= {(sample_id, beam): own for beam, own in enumerate(state.search.positions)}
        elif state.matchers and not state.has_ended(sample):
            positions[sample_id, -1] = state.matchers.position(sample, state.answers[sample])
            guesses = zip(seq.draft.parents, seq.draft.tokens, strict=True) if seq.draft else ()
            for node, (parent, token) in enumerate(guesses):
                positions[sample_id, node] = positions[sample_id, parent].after([token])
    return positions


def _confirmed_child(row: _Row, node: int) -> int | None:
    draft, sample = row.seq.draft, row.seq.sample_id[1]
    if draft is None or row.state.has_ended(sample):
        return None
    wanted = node, row.state.answers[sample][-1]
    guesses = enumerate(zip(draft.parents, draft.tokens, strict=True))
    return next((index for index, guess in guesses if guess == wanted), None)


def _check_vocabulary(row: _Row, size: int, output: RunnerOutput) -> None:
    """Fail a request whose token has no logit. A model without `vocab_size` shows that late."""
    request, options = row.state.request, row.state.request.decoding
    largest = {}
    if isinstance(options, BeamSearch):
        largest["the trie"] = options.allowed.max_token_id if options.allowed is not None else 0
    elif options.logit_bias and not row.state.answers[0]:
        largest["logit_bias"] = max(options.logit_bias)
    if request.continuations:
        if not row.seq.is_scored:
            largest["a continuation"] = int(np.concatenate(request.continuations).max())
    elif row.seq.is_scored:
        largest["the prompt"] = int(request.prompt[1:].max(initial=0))
    for what, token in largest.items():
        if token >= size:
            text = f"{what} has the token id {token}, outside the vocabulary of {size}"
            output.errors[request.request_id] = InvalidArgumentError(text)


def _fail_non_finite(rows: list[_Row], largest: NDArray[np.floating], output: RunnerOutput) -> None:
    if (is_finite := np.isfinite(largest)).all():
        return
    for row in rows:
        if not is_finite[row.first_logit : row.last_logit + row.seq.num_rows].all():
            output.sample_errors[row.seq.sample_id] = ModelError(_NOT_FINITE)
            output.non_finite.append(row.seq_index)


def _add_non_finite(
    metadata: AttentionMetadata, flags: NDArray[np.generic], output: RunnerOutput
) -> None:
    if found := metadata.non_finite_seqs(flags):
        output.non_finite[:] = sorted({*output.non_finite, *found})
