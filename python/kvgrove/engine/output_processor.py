"""Makes text, deltas and results of the scheduler's events, and hands them to the callers."""

import math
from collections import deque
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvgrove.cache.inputs import Media
from kvgrove.detokenizer import AnswerParser, IncrementalDetokenizer, lazy_text
from kvgrove.errors import ModelError, OutputTruncatedError
from kvgrove.models.tokenizer import Tokenizer
from kvgrove.outputs import Delta, FinishReason, Output, Result, Score, ToolCall
from kvgrove.request import Continuation, Request
from kvgrove.scheduler.scheduler import Stop
from kvgrove.scheduler.update import RequestEvent
from kvgrove.utils import Signal

_PendingDelta: TypeAlias = tuple[
    Output, int, int, str, str, list[ToolCall] | None, FinishReason | None, str | None
]
"""An output, the start and end of its new tokens, and the other fields of the delta.

The reader makes the `Delta` of it, so that a step does not pay for that.
"""


class OutputCollector:
    """Holds what a request has produced until its caller takes it."""

    def __init__(self, request: Request, is_streamed: bool) -> None:
        self.request = request
        self.deltas: deque[_PendingDelta] | None = deque() if is_streamed else None
        self.detokenizers: list[IncrementalDetokenizer] = []
        self.parsers: list[AnswerParser] = []
        """One of these two lists has an item for each sample, if its tokens are read one by one."""

        self.num_processed = [0] * len(request.outputs)

        self.stopped: set[int] = set()
        """The samples that end after their processed tokens, as at a stop string."""

        self.earlier_model_ids: tuple[str | None, ...] = ()
        self.outcome: Result | Exception | None = None
        self.has_ended = False
        self.ended = Signal()
        self.updated = Signal()

    async def result(self) -> Result:
        await self.ended.until(lambda: self.has_ended)
        if isinstance(self.outcome, Result):
            return self.outcome
        assert self.outcome is not None
        raise self.outcome


class Stream:
    """The deltas of a request, as an async iterator. A slow reader holds up nothing."""

    def __init__(self, collector: OutputCollector) -> None:
        self._collector = collector

    @property
    def prompt_tokens(self) -> int:
        """The length of the prompt."""
        return self._collector.request.prompt_len

    @property
    def prompt_token_ids(self) -> NDArray[np.int32]:
        """A copy of the prompt's tokens."""
        return self._collector.request.prompt.copy()

    @property
    def media(self) -> tuple[Media, ...]:
        """The spans of the prompt's images."""
        return self._collector.request.media

    @property
    def cached_tokens(self) -> int:
        """As in the `Result`. It is final from the first delta on, as the next two are."""
        return self._collector.request.cached_tokens

    @property
    def prompt_logprobs(self) -> list[float | None] | None:
        return self._collector.request.prompt_logprobs

    @property
    def prompt_top_logprobs(self) -> list[dict[int, float]] | None:
        return self._collector.request.prompt_top_logprobs

    @property
    def has_started(self) -> bool:
        """Whether the request has had a step, and so no longer counts towards `max_waiting`."""
        return self._collector.request.queued_s is not None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        collector = self._collector
        while not collector.deltas:
            if collector.has_ended:
                outcome = collector.outcome
                raise outcome if isinstance(outcome, Exception) else StopAsyncIteration
            await collector.updated.wait()
        output, start, end, text, reasoning, calls, reason, model_id = collector.deltas.popleft()
        return Delta(
            index=output.index,
            token_ids=output.token_ids[start:end],
            text=text,
            logprobs=None if output.logprobs is None else output.logprobs[start:end],
            top_logprobs=None if output.top_logprobs is None else output.top_logprobs[start:end],
            reasoning=reasoning,
            tool_calls=calls or [],
            finish_reason=reason,
            model_id=model_id,
        )

    async def result(self) -> Result:
        """Wait for the request to end, and return what `generate` would have."""
        return await self._collector.result()


class OutputProcessor:
    """Detokenizes and delivers new tokens, and finds stop strings. It never changes a request."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self.collectors: dict[Request, OutputCollector] = {}

    def add(self, request: Request, is_streamed: bool) -> OutputCollector:
        collector = OutputCollector(request, is_streamed)
        if request.new_parser is not None:
            collector.parsers = [request.new_parser() for _ in request.outputs]
        elif self._tokenizer is not None and request.needs_token_events:
            prompt = request.prompt if request.continues_text else ()
            stop, eos = request.decoding.stop, request.eos_token_ids
            collector.detokenizers = [
                IncrementalDetokenizer(self._tokenizer, prompt, stop, eos) for _ in request.outputs
            ]
        self.collectors[request] = collector
        return collector

    def note_new_weights(self, old_model_id: str | None) -> None:
        """Note the weights that have been replaced, for each request that has begun under them.

        One that waits for a load has had no step, but it will go on over their K and V.
        """
        for request, collector in self.collectors.items():
            if request.queued_s is not None or request.sequences:
                collector.earlier_model_ids += (old_model_id,)

    def process(self, events: list[RequestEvent], model_id: str | None) -> list[Stop]:
        """Deliver the events, and return the samples that the scheduler is to stop."""
        stops: list[Stop] = []
        for request, output in events:
            collector = self.collectors[request]
            try:
                if output is None:
                    collector.outcome = collector.outcome or self._outcome(collector, model_id)
                elif _add_tokens(collector, output, model_id):
                    stops.append((request, output))
            except Exception as cause:
                collector.outcome = ModelError(f"the tokenizer failed: {cause!r}")
                collector.outcome.__cause__ = cause
                stops += [(request, sample) for sample in request.outputs]
            if output is None:
                del self.collectors[request]
                collector.has_ended = True
                collector.ended.notify()
            collector.updated.notify()
        return stops

    def _outcome(self, collector: OutputCollector, model_id: str | None) -> Result | Exception:
        request = collector.request
        if request.error is not None:
            return request.error
        if request.is_beam_search:
            outputs, is_truncated = request.outputs, request.truncation is not None
            if request.new_parser is not None:
                outputs = [_parsed(beam, request.new_parser(), beam.token_ids) for beam in outputs]
        else:
            outputs = [self._final_sample(collector, output) for output in request.outputs]
            reasons = {output.finish_reason for output in outputs}
            is_truncated = request.truncation is not None and "length" in reasons
        result = Result(
            outputs=outputs,
            model_id=model_id,
            earlier_model_ids=collector.earlier_model_ids,
            adapter_id=request.adapter,
            kv_transfer_params=request.kv_transfer_params,
            kv_transfer_error=request.kv_transfer_error,
            prompt_tokens=request.prompt_len,
            cached_tokens=request.cached_tokens,
            queued_s=request.queued_s or 0.0,
            prompt_logprobs=request.prompt_logprobs,
            prompt_top_logprobs=request.prompt_top_logprobs,
        )
        for output in outputs if is_truncated else ():
            output.finish_reason = "stop" if output.finish_reason == "stop" else None
        if request.is_beam_search and collector.deltas is not None:
            collector.deltas.extend(
                (
                    beam,
                    0,
                    len(beam.token_ids),
                    beam.text,
                    beam.reasoning,
                    beam.tool_calls,
                    beam.finish_reason,
                    model_id,
                )
                for beam in outputs
            )
        if is_truncated:
            tokens = max((len(output.token_ids) for output in outputs), default=0)
            text = f"the answer was cut short after {tokens} tokens: {request.truncation}"
            return OutputTruncatedError(text, result)
        return result

    def _final_sample(self, collector: OutputCollector, output: Output) -> Output:
        """Return the caller's own copy of a sample, cut at its stop string."""
        request, is_stopped = collector.request, output.index in collector.stopped
        end = collector.num_processed[output.index] if is_stopped else None
        prompt = request.prompt if request.continues_text else ()
        sample = Output(
            index=output.index,
            token_ids=output.token_ids[:end],
            logprobs=None if output.logprobs is None else output.logprobs[:end],
            top_logprobs=None if output.top_logprobs is None else output.top_logprobs[:end],
            finish_reason="stop" if is_stopped else output.finish_reason,
            text=lazy_text(self._tokenizer, prompt, request.decoding.stop, request.eos_token_ids),
        )
        return _parsed(sample, collector.parsers[output.index], []) if collector.parsers else sample


def score_of(continuation: Continuation, result: Result) -> Score:
    """Return the caller's own copy of what a finished request has found of a continuation."""
    token_ids = continuation.tokens.tolist()
    return Score(
        token_ids=token_ids,
        logprobs=list(continuation.logprobs),
        total=math.fsum(continuation.logprobs),
        is_greedy=continuation.greedy_tokens == token_ids,
        context_tokens=result.prompt_tokens,
        cached_tokens=result.cached_tokens,
        model_id=result.model_id,
        earlier_model_ids=result.earlier_model_ids,
        adapter_id=result.adapter_id,
    )


def _parsed(output: Output, parser: AnswerParser, unread: list[int]) -> Output:
    """Give an output its text, reasoning and calls. A beam's tokens are all still `unread`."""
    if not parser.has_ended:
        parser.update(unread, is_last=True)
    output.text, output.reasoning = str(parser.text), str(parser.reasoning)
    output.tool_calls = list(parser.tool_calls)
    return output


def _add_tokens(collector: OutputCollector, output: Output, model_id: str | None) -> bool:
    """Give each new token of a sample its delta. Return whether one has to be its last."""
    index, length = output.index, len(output.token_ids)
    start, text, is_stopped = collector.num_processed[index], "", False
    reasoning, calls = "", None
    while start < length and not is_stopped:
        reason = output.finish_reason if start + 1 == length else None
        if collector.detokenizers:
            text, stop_index = collector.detokenizers[index].update(
                output.token_ids[start : start + 1], is_last=reason is not None
            )
            is_stopped = stop_index is not None
        elif collector.parsers:
            text, reasoning, calls, is_stopped = collector.parsers[index].update(
                output.token_ids[start : start + 1], is_last=reason is not None
            )
        if is_stopped:
            collector.stopped.add(index)
            reason = "stop"
        if collector.deltas is not None:
            if reason == "length" and collector.request.truncation:
                reason = None  # The stream raises instead.
            collector.deltas.append(
                (output, start, start + 1, text, reasoning, calls, reason, model_id)
            )
        start += 1
    collector.num_processed[index] = start
    return is_stopped
