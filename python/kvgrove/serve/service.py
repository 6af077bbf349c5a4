"""The internal request that every protocol is translated to, and the service that answers it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import anyio.to_thread
import numpy as np
from numpy.typing import NDArray
from prometheus_client import Metric

from kvgrove.cache.retention import Retention, TokenRange
from kvgrove.engine.engine import Engine
from kvgrove.engine.output_processor import Stream
from kvgrove.errors import (
    ArgumentTypeError,
    CacheFullError,
    EngineClosedError,
    InvalidArgumentError,
    KVGroveError,
    OutputTruncatedError,
    QueueFullError,
    RequestTooLargeError,
    UnknownAdapterError,
)
from kvgrove.models.tokenizer import Tokenizer
from kvgrove.outputs import Delta, Output, Result
from kvgrove.params import BeamSearch, Chat, Sampling
from kvgrove.serve.diagnostics import (
    Diagnosis,
    PromptHistory,
    PromptRecord,
    RecordKey,
    common_prefix_length,
    marked_tokens,
)
from kvgrove.serve.metrics import Metrics, RequestTimer
from kvgrove.serve.prefix_index import PrefixKeys
from kvgrove.serve.tenants import (
    QueueShares,
    RetentionQuota,
    Tenant,
    raised_tokens,
    raises_priority,
)

T = TypeVar("T")
_Part = TypeVar("_Part", Delta, Output)

_log = logging.getLogger("kvgrove")

Prompt = str | list[int] | Chat
Send = Callable[[bytes], Awaitable[None]]

Query = Callable[[Engine], Awaitable[T]]
"""Asks an engine for something other than an answer."""

_INLINE_TOKENS = 512
"""A longer answer is formatted in a thread, where it holds up no stream."""

_BREAKPOINT_PRIORITY = 60
"""Above the default, so the blocks before a breakpoint outlast all that nobody has marked."""

_STATUSES: list[tuple[type[Exception] | tuple[type[Exception], ...], int, str | None]] = [
    (UnknownAdapterError, 404, "model_not_found"),
    (RequestTooLargeError, 400, "context_length_exceeded"),
    (QueueFullError, 429, "queue_full"),
    ((EngineClosedError, CacheFullError), 503, None),
    ((ValueError, TypeError), 400, None),
]


class APIError(Exception):
    """An answer other than 200. `param` names the field at fault, and `result` has what was
    generated of an answer that was cut short."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        result: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(status, message, param, code)
        self.status, self.message, self.param, self.code = status, message, param, code
        self.result = result

    @classmethod
    def from_exception(cls, error: Exception) -> "APIError":
        """Translate an error that the client can mend. Log any other, and answer with a 500."""
        if isinstance(error, ExceptionGroup):
            return cls.from_exception(error.exceptions[0])
        if isinstance(error, APIError):
            return error
        for kinds, status, code in _STATUSES if isinstance(error, KVGroveError) else ():
            if isinstance(error, kinds):
                return cls(status, str(error), code=code)
        _log.error("a request failed", exc_info=error)
        return cls(500, "Internal Server Error: the server's log has the cause")


class Breakpoint(NamedTuple):
    """A place in a chat, before which a client wants the blocks kept."""

    changed: Chat | None
    """The chat with a change just after the place, or `None` if the place is the chat's end. Only
    the template knows the place's token, so it is found as the first in which the chats differ."""

    duration_s: float


@dataclass(frozen=True, kw_only=True)
class Prefill:
    """What is known of a prompt once its answer begins."""

    token_ids: NDArray[np.int32]
    logprobs: list[float | None]
    top_logprobs: list[dict[int, float]]
    diagnosis: Diagnosis | None

    cached_tokens: int

    written_tokens: int
    """The tokens of the whole blocks after the hit, which this request adds to the cache."""

    retained_tokens: int
    """The length of the prefix, in whole blocks, that stays cached at a raised priority."""


class Formatter(Protocol):
    """Writes the answer to one request in a protocol's terms. It is told of each prefill and each
    delta, and gives no bytes for them unless the request is streamed."""

    def start(self, prompt_index: int, prefill: Prefill) -> bytes: ...

    def chunk(self, prompt_index: int, delta: Delta) -> bytes: ...

    def whole(self, results: list[Result]) -> bytes:
        """Return the body for a request that is not streamed."""

    def end(self, results: list[Result]) -> bytes:
        """Return what follows a stream's last chunk."""

    def truncated(self, results: list[Result]) -> dict[str, Any]:
        """Return all that was generated, as a request that is not streamed would get it."""


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """What each protocol's request is translated to. It pickles, to reach a prefill replica."""

    response_id: str
    tenant: Tenant
    model: str
    prompts: list[Prompt] = field(repr=False)
    decoding: Sampling | BeamSearch
    stream: bool
    new_formatter: Callable[[Tokenizer | None], Formatter] = field(repr=False)

    omitted_fields: frozenset[str] = frozenset()
    """The fields of a `Sampling` that take their values from the engine's `default_sampling`."""

    is_prefill_only: bool = False
    """Whether the client wants no tokens. The engine still draws one, which is left out."""

    conversation: str | None = None
    """A digest of the client's name for the conversation, which holds within a tenant and salt."""

    cache_salt: str | None = field(default=None, repr=False)
    priority: int = 0
    retention: Retention | None = None
    breakpoints: list[Breakpoint] = field(default_factory=list, repr=False)
    """From `cache_salt` to here, all is as the client sent it, before the tenant's limits."""

    kv_transfer_params: dict[str, Any] | None = field(default=None, repr=False)
    """They apply to the first prompt."""

    comparison_id: str | None = None
    """An earlier response, against which a miss is to be explained."""

    comparison: PromptRecord | None = field(default=None, repr=False)
    """That response's record, if it was found on some replica."""

    prefix_keys: PrefixKeys = field(default_factory=PrefixKeys, repr=False)
    """What a router has sent it to this replica by."""

    @property
    def salt(self) -> bytes | None:
        return self.tenant.salt(self.cache_salt)

    def record_key(self, response_id: str) -> RecordKey:
        return self.tenant, self.salt, response_id

    def with_defaults(self, defaults: Sampling) -> "GenerationRequest":
        """Fill in the omitted fields. Where the model has no default, the protocol's stays."""
        if not isinstance(self.decoding, Sampling):
            return self
        values = {name: getattr(defaults, name) for name in self.omitted_fields}
        known = {name: value for name, value in values.items() if value is not None}
        return replace(self, decoding=replace(self.decoding, **known))


class Backend(Protocol):
    """What the app asks of one engine, or of many."""

    async def answer(self, request: GenerationRequest, send: Send) -> None:
        """Send the body in pieces. A stream's first piece is empty, and marks its admission."""

    async def query(self, model: str | None, query: Query[T]) -> T:
        """Run a query on an engine. If a `model` is named, it must be one that is served."""

    async def end_conversation(self, name: str, tenant: Tenant, cache_salt: str | None) -> None:
        """End the conversations of that name, on whichever engines have them."""

    async def models(self) -> list[str]: ...

    async def metrics(self) -> list[Metric]: ...

    async def is_healthy(self) -> bool: ...


class _Submitted(NamedTuple):
    stream: Stream
    timer: RequestTimer
    retention: Retention | None


class Service:
    """`Backend` for one engine. `rank` tells its metrics from those of other replicas, and
    `on_prefill` is called when a request's first prompt has been computed."""

    def __init__(
        self,
        engine: Engine,
        model_name: str | Sequence[str],
        rank: int | str = 0,
        on_prefill: Callable[[GenerationRequest, Stream], None] = lambda request, stream: None,
    ) -> None:
        names: list[Any] = (
            list(model_name) if isinstance(model_name, list | tuple) else [model_name]
        )
        if not (isinstance(engine, Engine) and names and all(isinstance(n, str) for n in names)):
            found = f"{type(engine).__name__} and {type(model_name).__name__}"
            raise ArgumentTypeError(f"a server needs an Engine and a name or several, not {found}")
        for name in names:
            if name in engine.adapters.names:
                raise InvalidArgumentError(_name_clash(name))
        _ = engine.default_sampling  # A config that we cannot follow fails here, not per request.
        self._engine, self._model_names = engine, names
        self._metrics = Metrics(engine, names[0], rank)
        self._quotas: dict[Tenant, RetentionQuota] = {}
        self._queue_shares = QueueShares()
        self._rank, self.history, self._on_prefill = rank, PromptHistory(), on_prefill

    async def answer(self, request: GenerationRequest, send: Send) -> None:
        adapter = await self._adapter(request.model)
        request = request.with_defaults(self._engine.default_sampling)
        formatter = request.new_formatter(self._engine.tokenizer)

        truncations: list[OutputTruncatedError] = []

        async def send_unless_empty(piece: bytes) -> None:
            if piece:
                await send(piece)

        async def start(prompt_index: int, submitted: _Submitted) -> None:
            if prompt_index == 0:
                self._on_prefill(request, submitted.stream)
            prefill = self._prefill(request, submitted)
            call = partial(formatter.start, prompt_index, prefill)
            await send_unless_empty(await _formatted(call, len(prefill.logprobs)))

        async def follow(prompt_index: int, submitted: _Submitted) -> Result:
            stream, timer, _ = submitted
            try:
                async for delta in stream:
                    is_first = not timer.has_begun
                    timer.on_delta(delta)
                    if is_first:
                        await start(prompt_index, submitted)
                    shown = _without_tokens(delta) if request.is_prefill_only else delta
                    await send_unless_empty(formatter.chunk(prompt_index, shown))
                result = await stream.result()
            except OutputTruncatedError as error:  # The request's other prompts go on.
                truncations.append(error)
                result = error.result
            if not timer.has_begun:
                await start(prompt_index, submitted)
            timer.finish(result)
            if request.is_prefill_only:
                return replace(result, outputs=list(map(_without_tokens, result.outputs)))
            return result

        async with AsyncExitStack() as stack:
            started = await self._submit(request, adapter, stack)
            for submitted in started:
                stack.enter_context(submitted.timer)
            if request.stream:
                await send(b"")
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(follow(*each)) for each in enumerate(started)]
        results = [task.result() for task in tasks]
        tokens = sum(len(output.token_ids) for result in results for output in result.outputs)
        tokens += sum(len(result.prompt_logprobs or ()) for result in results)
        if truncations:
            # Clients retry after a 5xx, but the same request would only be cut short again.
            generated = await _formatted(partial(formatter.truncated, results), tokens)
            raise APIError(400, str(truncations[0]), "max_tokens", "output_truncated", generated)
        if request.stream:
            await send(formatter.end(results))
        else:
            await send(await _formatted(partial(formatter.whole, results), tokens))

    async def prefill(self, request: GenerationRequest) -> dict[str, Any] | None:
        """Compute a request's first prompt, and return the `kv_transfer_params` for a decoder."""
        adapter = await self._adapter(request.model)
        request = replace(
            request,
            prompts=request.prompts[:1],
            decoding=Sampling(max_tokens=1, temperature=0, grammar=request.decoding.grammar),
            kv_transfer_params={"do_remote_decode": True},
        )
        async with AsyncExitStack() as stack:
            [(stream, timer, _)] = await self._submit(request, adapter, stack)
            with timer:
                async for delta in stream:
                    timer.on_delta(delta)
                timer.finish(result := await stream.result())
            self._on_prefill(request, stream)
        return result.kv_transfer_params

    async def query(self, model: str | None, query: Query[T]) -> T:
        if model is not None:
            await self._adapter(model)
        return await query(self._engine)

    async def end_conversation(self, name: str, tenant: Tenant, cache_salt: str | None) -> None:
        self._engine.end_conversation(name, salt=tenant.salt(cache_salt), tenant=tenant.name)

    async def models(self) -> list[str]:
        return list(dict.fromkeys([*self._model_names, *self._engine.adapters.names]))

    async def metrics(self) -> list[Metric]:
        return self._metrics.collect()

    async def is_healthy(self) -> bool:
        return self._engine.is_running

    async def _adapter(self, model: str) -> str | None:
        if model not in (names := await self.models()):
            message = f"there is no model {model!r}, only {', '.join(map(repr, names))}"
            raise APIError(404, message, "model", "model_not_found")
        if model not in self._model_names:
            return model
        if model in self._engine.adapters.names:  # The adapter was loaded after the app was made.
            raise APIError(409, _name_clash(model), "model")
        return None

    async def _submit(
        self, request: GenerationRequest, adapter: str | None, stack: AsyncExitStack
    ) -> list[_Submitted]:
        """Queue each prompt in the engine. Closing `stack` ends them all."""
        started: list[_Submitted] = []
        for prompt in request.prompts:
            timer = RequestTimer(self._metrics, adapter)
            retention = await self._retention(request, prompt, stack)
            stream = await self._enqueue(
                request, prompt, adapter, retention, stack, is_admitted=bool(started)
            )
            stack.enter_context(self._queue_shares.submitted(request.tenant, stream))
            timer.on_submit(stream.prompt_tokens)
            started.append(_Submitted(stream, timer, retention))
            await asyncio.sleep(0)  # Many short prompts take as long to tokenise as a long one.
        return started

    async def _enqueue(
        self,
        request: GenerationRequest,
        prompt: Prompt,
        adapter: str | None,
        retention: Retention | None,
        stack: AsyncExitStack,
        is_admitted: bool,
    ) -> Stream:
        """Queue one prompt. Once a request `is_admitted`, its further prompts are never refused."""
        tenant = request.tenant
        submit = partial(
            self._engine.stream,
            prompt,
            request.decoding,
            salt=request.salt,
            adapter=adapter,
            retention=retention,
            urgency=tenant.urgency(request.priority),
            tenant=tenant.name,
            conversation=request.conversation,
            partial_reuse=False,  # A hit inside a block would confirm a guess of one token.
            kv_transfer_params=None if is_admitted else request.kv_transfer_params,
        )
        if not is_admitted:
            try:
                return await stack.enter_async_context(submit(wait=False))
            except QueueFullError:
                if not self._queue_shares.is_below_share(tenant):
                    raise
        with self._queue_shares.waiting_for_place(tenant):
            return await stack.enter_async_context(submit(wait=True))

    async def _retention(
        self, request: GenerationRequest, prompt: Prompt, stack: AsyncExitStack
    ) -> Retention | None:
        """Return the part of the request's retention that its tenant is allowed for a prompt."""
        asked, tenant, decoding = request.retention, request.tenant, request.decoding
        if not request.breakpoints and (asked is None or not raises_priority(asked)):
            return asked
        if tenant not in self._quotas:
            self._quotas[tenant] = RetentionQuota(tenant, self._engine.cache)
        tokens = await self._engine.tokenize(prompt, salt=request.salt)
        asked = asked or await self._breakpoint_retention(request, tokens)
        if isinstance(prompt, Chat) and prompt.images:  # Other images take other blocks.
            media = await self._engine.media(prompt, salt=request.salt)
            tokens = marked_tokens(tokens, media).tolist()
        scope = request.salt, self._engine.adapters.keys.get(request.model)
        n = decoding.n if isinstance(decoding, Sampling) else decoding.width
        grant = self._quotas[tenant].grant(asked, scope, tokens, n, decoding.max_tokens)
        return stack.enter_context(grant)

    async def _breakpoint_retention(
        self, request: GenerationRequest, tokens: list[int]
    ) -> Retention:
        """Keep each block for the longest time that any breakpoint after it asks for."""
        ranges, start = [], 0
        for changed, duration_s in sorted(request.breakpoints, key=lambda each: -each.duration_s):
            other = (
                tokens
                if changed is None
                else await self._engine.tokenize(changed, salt=request.salt)
            )
            if (end := common_prefix_length(np.array(tokens), np.array(other))) > start:
                ranges.append(TokenRange(start, end, _BREAKPOINT_PRIORITY, duration_s))
                start = end
        return Retention(ranges)

    def _prefill(self, request: GenerationRequest, submitted: _Submitted) -> Prefill:
        """Describe a prompt that has been computed, and keep a chat's for later comparisons."""
        stream, config = submitted.stream, self._engine.cache.config
        token_ids, size, diagnosis = stream.prompt_token_ids, config.tokens_per_block, None
        if isinstance(chat := request.prompts[0], Chat):
            model = self._engine.adapters.keys.get(request.model)
            record = PromptRecord.of(
                chat, marked_tokens(token_ids, stream.media), size, model, self._rank
            )
            self.history.add(request.record_key(request.response_id), record)
            if request.comparison_id is not None:
                key = request.record_key(request.comparison_id)
                earlier = request.comparison or self.history.find(key)
                diagnosis = record.diagnose(earlier, len(token_ids), stream.cached_tokens, config)
        reusable = len(token_ids) // size * size if config.reuse else 0
        retained = raised_tokens(submitted.retention or Retention(), reusable)
        return Prefill(
            token_ids=token_ids,
            logprobs=stream.prompt_logprobs or [],
            top_logprobs=stream.prompt_top_logprobs or [],
            diagnosis=diagnosis,
            cached_tokens=stream.cached_tokens,
            written_tokens=max(0, reusable - stream.cached_tokens),
            retained_tokens=min(reusable, -(-retained // size) * size),
        )


async def _formatted(call: Callable[[], T], tokens: int) -> T:
    """Call a formatter's method, in a thread if it has many tokens to format."""
    return call() if tokens <= _INLINE_TOKENS else await anyio.to_thread.run_sync(call)


def _without_tokens(part: _Part) -> _Part:
    empty: dict[str, Any] = {"token_ids": [], "logprobs": [], "top_logprobs": [], "text": ""}
    return replace(part, finish_reason="length", reasoning="", tool_calls=[], **empty)


def _name_clash(name: str) -> str:
    return f"{name!r} names both the model and an adapter: give one of them another name"
