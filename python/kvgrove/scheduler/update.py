"""Applies a step's output to its sequences: commits it, adds the new tokens, and ends samples."""

from typing import TypeAlias

from kvgrove.batch import RunnerOutput, TokenScores
from kvgrove.cache.core import Reservation
from kvgrove.outputs import FinishReason, Output
from kvgrove.request import Request, SequenceState
from kvgrove.scheduler.batch_builder import BatchLayout
from kvgrove.scheduler.kv import KVManager

RequestEvent: TypeAlias = tuple[Request, Output | None]
"""A sample has gained tokens, or with `None`, its request has ended and holds nothing any more."""


class SequenceUpdater:
    """Adds a step's tokens to its sequences. It drops a row whose sequence has ended."""

    def __init__(self, kv: KVManager, events: list[RequestEvent]) -> None:
        self._kv = kv
        self._events = events
        self.num_steps = 0
        self.num_computed_tokens = 0
        self.num_draft_tokens = 0
        self.num_accepted_tokens = 0

    def apply(
        self, layout: BatchLayout, reservation: Reservation, output: RunnerOutput
    ) -> list[Request]:
        """Return the requests whose last sequence in the cache has ended."""
        sampled, tokens = layout.sampled, output.tokens
        ended: list[Request] = []
        if layout.changes_shape:
            _commit_reshaping(layout, reservation, output)
            ended += self._advance_searches(layout, output)
            self._accept_drafts(layout, output)
            children = self._fork(sampled, output)
            sampled, tokens = sampled + list(children), tokens + list(children.values())
        else:
            reservation.commit(tokens, non_finite=output.non_finite)
        if output.logprobs or output.drafts or not layout.is_steady:
            self._record(layout, output)
        self.num_steps += 1
        self.num_computed_tokens += layout.num_tokens
        for seq, token in zip(sampled, tokens, strict=True):
            request, sample = seq.request, seq.output
            if not seq.is_active or sample is None:
                self.num_computed_tokens -= 1
                continue
            if request.continuations:
                if not self._advance_scoring(seq, output):
                    ended.append(request)
                continue
            sample.token_ids.append(token)
            if request.needs_token_events:
                self._events.append((request, sample))
            is_eos = token in request.eos_token_ids
            is_last = is_eos or len(sample.token_ids) == request.max_new_tokens
            if is_last and not self.finish_sample(seq, "stop" if is_eos else "length"):
                ended.append(request)
        return ended

    def finish_sample(self, seq: SequenceState, reason: FinishReason) -> bool:
        """End a sample, and return whether its request has another sequence in the cache.

        The last sequence stays open, because a connector may want to save its blocks.
        """
        assert seq.output is not None
        seq.output.finish_reason = reason
        if len(seq.request.sequences) == 1:
            return False
        seq.request.sequences.remove(seq)
        seq.close()
        return True

    def _advance_scoring(self, seq: SequenceState, output: RunnerOutput) -> bool:
        """Go on from the end of a prompt or of a continuation. Return as `finish_sample` does.

        The token that was drawn there is of no use, and is never computed.
        """
        request = seq.request
        assert seq.output is not None
        if seq.has_continuation:
            seq.output.token_ids = request.continuations[seq.output.index].tokens.tolist()
            return self.finish_sample(seq, "length")
        scores = output.first_scores[request.request_id]
        for sample in request.unfinished_outputs():
            continuation = request.continuations[sample.index]
            continuation.logprobs = [scores.logprobs[sample.index]]
            continuation.greedy_tokens = [scores.greedy_tokens[sample.index]]
            if len(continuation.tokens) == 1:
                sample.token_ids, sample.finish_reason = continuation.tokens.tolist(), "length"
        if longer := request.unfinished_outputs():
            self._kv.fork_continuations(seq, longer)
        return bool(longer)

    def _advance_searches(self, layout: BatchLayout, output: RunnerOutput) -> list[Request]:
        """Note the new width of each beam search, and return those that have ended."""
        ended = []
        for seq in layout.endings if output.beams else ():
            request = seq.request
            if seq.output or not seq.is_active:
                continue
            step = output.beams[request.request_id]
            if step.results is None:
                width = len(step.tokens)
                seq.num_allocated_rows, seq.num_rows = min(seq.num_rows, width), width
                continue
            if len(seq.sequence) + 1 - request.prompt_len < request.max_new_tokens:
                request.truncation = None  # It has ended before the limit could matter.
            request.outputs = step.results
            ended.append(request)
        return ended

    def _accept_drafts(self, layout: BatchLayout, output: RunnerOutput) -> None:
        for seq, row in zip(layout.sequences, layout.scheduled, strict=True):
            if row.draft and seq.is_active and seq.output:
                path = output.accepted.get(row.sample_id, [])
                seq.output.token_ids += [row.draft.tokens[index] for index in path]
                seq.recount()  # A recurrent state stays behind if the path ends inside the draft.
                self.num_draft_tokens += len(row.draft)
                self.num_accepted_tokens += len(path)

    def _fork(self, sampled: list[SequenceState], output: RunnerOutput) -> dict[SequenceState, int]:
        """Start the samples that waited for the prompt. Return the new ones, with their tokens."""
        first_tokens: dict[SequenceState, int] = {}
        for seq in sampled:
            if not (seq.forks and seq.is_active):
                continue
            request_id, is_first = seq.request.request_id, not seq.forks[0].token_ids
            answers = [
                fork.token_ids or [output.fork_tokens[request_id, fork.index]] for fork in seq.forks
            ]
            children = self._kv.fork(seq, answers)
            if is_first:
                first_tokens |= {
                    child: answer[0] for child, answer in zip(children, answers, strict=True)
                }
        return first_tokens

    def _record(self, layout: BatchLayout, output: RunnerOutput) -> None:
        """Keep what a step tells besides tokens: connector hits, log-probabilities and drafts."""
        for seq, external in zip(layout.sequences, layout.external, strict=True):
            if external and seq.is_active:
                self._kv.note_hit(seq)
        for seq, row in zip(layout.sequences, layout.scheduled, strict=True):
            if seq.is_active and (scores := output.scores.get(row.sample_id)):
                _add_scores(seq, scores)
        if not (output.logprobs or output.drafts):
            return
        for request in layout.token_counts:
            if request.finished:
                continue
            for seq in request.sequences:
                if (sample := seq.output) is None:
                    continue
                seq.draft = output.drafts.get((request.request_id, sample.index))
                if sample.logprobs is not None and sample.top_logprobs is not None:
                    for logprob, top in output.logprobs.get((request.request_id, sample.index), ()):
                        sample.logprobs.append(logprob)
                        sample.top_logprobs.append(top)


def _add_scores(seq: SequenceState, scores: TokenScores) -> None:
    request = seq.request
    if seq.has_continuation and seq.output:
        continuation = request.continuations[seq.output.index]
        continuation.logprobs[scores.start :] = scores.logprobs
        continuation.greedy_tokens[scores.start :] = scores.greedy_tokens
    elif request.prompt_logprobs and request.prompt_top_logprobs:
        known = len(request.prompt_logprobs) - scores.start
        request.prompt_logprobs += scores.logprobs[known:]
        request.prompt_top_logprobs += scores.top_logprobs[known:]


def _commit_reshaping(layout: BatchLayout, reservation: Reservation, output: RunnerOutput) -> None:
    """Commit a step that may have beams or drafts."""
    tokens, parents = output.tokens, None
    if len(layout.sampled) < len(layout.endings):
        sampled, row = iter(output.tokens), 0
        tokens, parents = [], []
        for seq in layout.endings:
            if seq.output:
                tokens.append(next(sampled))
                parents.append(row)
            elif step := output.beams.get(seq.request.request_id):
                tokens += step.tokens.tolist()
                parents += (step.parents + row).tolist()
            row += seq.num_rows
    accepted = None
    if layout.drafts:
        accepted = [output.accepted.get(row.sample_id, []) for row in layout.scheduled]
    reservation.commit(tokens, parents=parents, accepted=accepted, non_finite=output.non_finite)
