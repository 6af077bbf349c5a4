"""Writing a job's answer down: its tokens, when it ends, its text and its stream."""

from collections.abc import Callable
from functools import partial
from typing import cast

from kvgrove.decoding.transcript import Transcript, continuing, transcribe
from kvgrove.errors import ModelError
from kvgrove.request.request import Job
from kvgrove.request.result import Delta, Output
from kvgrove.request.sampling import Sampling


class Scribe:
    """Fills one job's outputs, and marks the job finished when they all are."""

    def __init__(self, job: Job, decode: Callable[[list[int]], str] | None) -> None:
        if decode and job.continues_text:
            decode = continuing(decode, job.prompt)
        self._job = job
        self._text: str | Callable[[list[int]], str] = partial(transcribe, decode) if decode else ""
        self._transcripts: list[Transcript] = []
        if job.is_search:
            return
        options = cast(Sampling, job.decoding)
        job.outputs = [Output(index=index, text=self._text) for index in range(options.n)]
        for output in job.outputs if options.logprobs is not None else ():
            output.logprobs, output.top_logprobs = [], []
        if decode and (options.stop or job.deltas is not None):
            self._transcripts = [Transcript(decode, options.stop) for _ in job.outputs]

    def extend(
        self,
        output: Output,
        token: int,
        score: tuple[float, dict[int, float]] | None,
        model_id: str | None,
    ) -> None:
        """Add a token to a sample, with its log-probability and alternatives if it asked."""
        job = self._job
        output.token_ids.append(token)
        job.depth = max(job.depth, len(output.token_ids))
        if score and output.logprobs is not None and output.top_logprobs is not None:
            output.logprobs.append(score[0])
            output.top_logprobs.append(score[1])
        if token in job.eos_token_ids:
            output.finish_reason = "stop"
        elif len(output.token_ids) == job.max_new_tokens:
            output.finish_reason = "length"
        self._report(output, [token], model_id)
        if output.finish_reason and all(it.finish_reason for it in job.outputs):
            job.finished = True

    def cut_short(self, model_id: str | None) -> None:
        """End the open samples where they are."""
        for output in self._job.open_outputs():
            output.finish_reason = "length"
            self._report(output, [], model_id)
        self._job.finished = True

    def conclude(self, beams: list[Output], model_id: str | None) -> None:
        """End a search with its results."""
        self._job.outputs, self._job.finished = beams, True
        for beam in beams:
            beam.text = self._text
            self._report(beam, beam.token_ids, model_id)

    def _report(self, output: Output, tokens: list[int], model_id: str | None) -> None:
        """Add an output's newest tokens to its text, which may stop it, and to the stream."""
        job = self._job
        try:
            if self._transcripts:
                text = self._transcribe(output, tokens)
            else:
                text = output.text if job.deltas is not None else ""
        except Exception as cause:
            job.fail(ModelError(f"the tokenizer failed: {cause!r}"), cause)
            return
        if job.deltas is not None:
            start = len(output.token_ids) - len(tokens)
            delta = Delta(
                index=output.index,
                token_ids=output.token_ids[start:],
                text=text,
                logprobs=output.logprobs and output.logprobs[start:],
                top_logprobs=output.top_logprobs and output.top_logprobs[start:],
                finish_reason=output.finish_reason,
                model_id=model_id,
            )
            job.deltas.append(delta)

    def _transcribe(self, output: Output, tokens: list[int]) -> str:
        transcript = self._transcripts[output.index]
        text = transcript.add(tokens, is_last=output.finish_reason is not None)
        if transcript.stopped:
            output.finish_reason = "stop"
        if output.finish_reason:
            output.text = transcript.text
        return text
