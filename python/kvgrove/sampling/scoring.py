"""Finds which rows of a step's logits score which given tokens: a prompt's or a continuation's."""

from collections.abc import Hashable
from typing import NamedTuple, cast

import numpy as np
import torch

from kvgrove.batch import NewRequest, RunnerOutput, SampleId, ScheduledSequence, TokenScores
from kvgrove.params import Sampling
from kvgrove.sampling import ops
from kvgrove.sampling.backends import CpuSamplingPlan, GpuSamplingPlan, ScoredTokens
from kvgrove.storage.memory import GPU_TYPES, Arrays


class _Target(NamedTuple):
    """Where scores go in the step's output."""

    sample_id: SampleId

    start: int | None
    """The index of the first scored token, or `None` for the first of every continuation."""


class ScoringPlan:
    """Lists `tokens` for the step's sampling plan, which scores them as it does drawn tokens."""

    def __init__(self) -> None:
        self.tokens: list[ScoredTokens] = []
        self._targets: list[_Target] = []

    def add(self, request: NewRequest, seq: ScheduledSequence, position: int, row: int) -> None:
        """Add a sequence whose first token is at `position`, and whose first logits are `row`."""
        if not seq.is_scored:
            first_tokens = np.array([[tokens[0] for tokens in request.continuations]], np.int32)
            self.tokens.append(ScoredTokens(row, first_tokens, 0))
            self._targets.append(_Target(seq.sample_id, None))
            return
        given, start = request.prompt, position + 1
        if request.continuations:
            given, start = request.continuations[seq.sample_id[1]], start - len(request.prompt)
        if len(tokens := given[start : start + seq.num_tokens]):
            alternatives = cast(Sampling, request.decoding).prompt_logprobs or 0
            self.tokens.append(ScoredTokens(row, tokens[:, None], alternatives))
            self._targets.append(_Target(seq.sample_id, start))

    def launch(self, logits: torch.Tensor) -> dict[Hashable, torch.Tensor]:
        if not self.tokens:
            return {}
        is_on_gpu = logits.device.type in GPU_TYPES
        return {"greedy_tokens": logits.argmax(-1) if is_on_gpu else ops.argmax(logits)}

    def read(
        self, plan: CpuSamplingPlan | GpuSamplingPlan, results: Arrays, output: RunnerOutput
    ) -> None:
        all_scores = plan.read_scores(results) if self.tokens else ()
        for (row, tokens, _), (sample_id, start), scores in zip(
            self.tokens, self._targets, all_scores, strict=True
        ):
            greedy = results["greedy_tokens"][row : row + len(tokens)].repeat(tokens.shape[1])
            if start is None:
                output.first_scores[sample_id[0]] = TokenScores(0, *scores, greedy.tolist())
            else:
                output.scores[sample_id] = TokenScores(start, *scores, greedy.tolist())
