"""The engine's decode phase: from a step's logits to what its commit needs and its callers get."""

from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
import torch

from kvgrove.decoding import logprobs, samples, searches
from kvgrove.decoding.sampler import Draw
from kvgrove.decoding.searches import Search
from kvgrove.decoding.transcript import Transcript, transcribe
from kvgrove.errors import ModelError
from kvgrove.request.batch import Plan
from kvgrove.request.beam_search import BeamSearch
from kvgrove.request.request import Branch, Job
from kvgrove.request.result import Delta, Output
from kvgrove.request.sampling import Sampling

_Ending = tuple[Branch, int]
"""A branch that reaches its last known token, and its first row among those that do."""


class Decoder:
    """Extends the outputs of jobs, and keeps their searches and transcripts until they end."""

    def __init__(self, detokenize: Callable[[list[int]], str] | None) -> None:
        self._detokenize = detokenize
        self._text: str | Callable[[list[int]], str]
        self._text = partial(transcribe, detokenize) if detokenize else ""
        self._searches: dict[Job, Search] = {}
        self._transcripts: dict[Job, list[Transcript]] = {}
        self._model_id: str | None = None

    def add(self, job: Job) -> None:
        """Give a new job its empty outputs."""
        if not isinstance(options := job.decoding, Sampling):
            return
        job.outputs = [
            Output(
                index=index,
                logprobs=None if options.logprobs is None else [],
                top_logprobs=None if options.logprobs is None else [],
                _text=self._text,
            )
            for index in range(options.n)
        ]
        if options.prompt_logprobs is not None:
            job.prompt_logprobs, job.prompt_top_logprobs = [None], [{}]
        if self._detokenize and (options.stop or job.deltas is not None):
            self._transcripts[job] = [
                Transcript(self._detokenize, options.stop) for _ in job.outputs
            ]

    def remove(self, job: Job) -> None:
        self._searches.pop(job, None)
        self._transcripts.pop(job, None)

    def decode(self, plan: Plan, logits: torch.Tensor, model_id: str | None) -> None:
        """Fill in the plan's next tokens and parents. Jobs that end are marked finished."""
        assert plan.step is not None
        self._model_id = model_id
        self._score_prompts(plan, logits)
        logits = plan.step._last_logits(logits)
        endings, rows = [], 0
        for branch, count in zip(plan.branches, plan.counts, strict=True):
            if count == branch.pending:
                endings.append((branch, rows))
                rows += branch.rows
        if not endings:
            return
        endings = _sound(endings, logits)
        tokens, parents = self._sample([it for it in endings if it[0].output], logits)
        self._search([it for it in endings if not it[0].output], logits, tokens, parents)
        plan.next_tokens = tokens
        plan.parents = None if parents == list(range(rows)) else parents

    def cut_short(self, job: Job) -> None:
        """End a job's open samples where they are, since the pool has no room for more."""
        for output in job.open_outputs():
            output.finish_reason = "length"
            self._report(job, output, [])
        job.finished = True

    def _score_prompts(self, plan: Plan, logits: torch.Tensor) -> None:
        """If any job wants them, the step has logits for every token. Each scores the next one."""
        row = 0
        for branch, count in zip(plan.branches, plan.counts, strict=True):
            job, first_row = branch.job, row - branch.computed
            row += count * branch.rows
            if job.prompt_logprobs is None or job.prompt_top_logprobs is None:
                continue
            start, end = len(job.prompt_logprobs), min(branch.computed + count + 1, job.prompt_len)
            if start < end:
                tokens = torch.tensor(
                    job.prompt[start:end], dtype=torch.int64, device=logits.device
                )
                part = logits[first_row + start - 1 : first_row + end - 1]
                alternatives = cast(Sampling, job.decoding).prompt_logprobs or 0
                chosen, tops = logprobs.score(part, tokens, alternatives)
                job.prompt_logprobs += chosen
                job.prompt_top_logprobs += tops

    def _sample(self, endings: list[_Ending], logits: torch.Tensor) -> tuple[list[int], list[int]]:
        """Extend the samples. Return the token and the row of each branch."""
        rows, owners, draws = [], [], []
        for branch, row in endings:
            job, output = branch.job, cast(Output, branch.output)
            # The prompt's last row gives every sample its first token.
            for it in (output,) if output.token_ids else (output, *branch.forks):
                rows.append(row)
                owners.append((job, it))
                draws.append(
                    Draw(cast(Sampling, job.decoding), job.seed, it.index, len(it.token_ids))
                )
        if draws:
            tokens, scores = samples.choose(_rows(logits, rows), draws)
            for at, (job, output) in enumerate(owners):
                self._extend(job, output, tokens[at], scores.get(at))
        outputs = [cast(Output, branch.output) for branch, _ in endings]
        return [output.token_ids[-1] for output in outputs], [row for _, row in endings]

    def _extend(
        self, job: Job, output: Output, token: int, score: tuple[float, dict[int, float]] | None
    ) -> None:
        output.token_ids.append(token)
        job.depth = max(job.depth, len(output.token_ids))
        if score and output.logprobs is not None and output.top_logprobs is not None:
            output.logprobs.append(score[0])
            output.top_logprobs.append(score[1])
        if token in job.eos_token_ids:
            output.finish_reason = "stop"
        elif len(output.token_ids) == job.max_new_tokens:
            output.finish_reason = "length"
        self._report(job, output, [token])
        if output.finish_reason and not job.open_outputs():
            job.finished = True

    def _report(self, job: Job, output: Output, tokens: list[int]) -> None:
        """Add a sample's newest tokens to its text, which may stop it, and to its stream."""
        text = ""
        if transcripts := self._transcripts.get(job):
            transcript = transcripts[output.index]
            text = transcript.add(tokens, is_last=output.finish_reason is not None)
            if transcript.stopped:
                output.finish_reason = "stop"
            if output.finish_reason:
                output._text = transcript.text
        if job.deltas is not None:
            job.deltas.append(self._delta(output, len(tokens), text))

    def _search(
        self, endings: list[_Ending], logits: torch.Tensor, tokens: list[int], parents: list[int]
    ) -> None:
        """Advance the beam searches, and add their next beams to `tokens` and `parents`."""
        if not endings:
            return
        for branch, _ in endings:
            job = branch.job
            if branch.computed < job.prompt_len:
                options = cast(BeamSearch, job.decoding)
                self._searches[job] = Search(options, job.max_new_tokens, job.eos_token_ids)
        active = [self._searches[branch.job] for branch, _ in endings]
        rows = np.concatenate([np.arange(row, row + branch.rows) for branch, row in endings])
        all_children = searches.advance(active, _rows(logits, rows.tolist()))
        for (branch, row), search, children in zip(endings, active, all_children, strict=True):
            job = branch.job
            tokens += children.tokens.tolist()
            parents += (children.parents + row).tolist()
            job.depth = max(job.depth, branch.computed + branch.pending + 1 - job.prompt_len)
            if not len(children.tokens):
                self._conclude(job, search.outputs())

    def _conclude(self, job: Job, outputs: list[Output]) -> None:
        job.outputs, job.finished = outputs, True
        for output in outputs:
            output._text = self._text
        if job.deltas is not None:
            job.deltas += [self._delta(it, len(it.token_ids), it.text) for it in outputs]

    def _delta(self, output: Output, count: int, text: str) -> Delta:
        start = len(output.token_ids) - count
        return Delta(
            index=output.index,
            token_ids=output.token_ids[start:],
            text=text,
            logprobs=output.logprobs and output.logprobs[start:],
            top_logprobs=output.top_logprobs and output.top_logprobs[start:],
            finish_reason=output.finish_reason,
            model_id=self._model_id,
        )


def _sound(endings: list[_Ending], logits: torch.Tensor) -> list[_Ending]:
    """Fail each job that has a row which no token can be chosen from, and return the others."""
    finite = logits.amax(-1).isfinite().numpy(force=True)
    if finite.all():
        return endings
    for branch, row in endings:
        if not finite[row : row + branch.rows].all():
            branch.job.fail(ModelError("the model's logits for this request are NaN or infinite"))
    return [(branch, row) for branch, row in endings if not branch.job.finished]


def _rows(logits: torch.Tensor, rows: list[int]) -> torch.Tensor:
    """Select rows, without a copy if they are all of them."""
    return logits if rows == list(range(len(logits))) else logits[rows]
