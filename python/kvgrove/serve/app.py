"""The routes, and all that is about HTTP: keys, body sizes, status lines and lost connections."""

import asyncio
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import anyio.to_thread
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from pydantic import Field
from pydantic_core import from_json, to_json
from starlette import types as asgi
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kvgrove._native import __version__
from kvgrove.config import TenantConfig
from kvgrove.engine.engine import Engine
from kvgrove.errors import ArgumentTypeError, InvalidArgumentError, KVGroveError
from kvgrove.models.tokenizer import Tokenizer
from kvgrove.serve import api_keys, prefix_index
from kvgrove.serve.chat_completions import ChatRequest
from kvgrove.serve.completions import CompletionRequest
from kvgrove.serve.messages import CountTokensRequest, MessagesRequest
from kvgrove.serve.protocol import CacheSalt, ConversationName, Fields, Json, ProtocolRequest
from kvgrove.serve.render import render
from kvgrove.serve.responses import ResponsesRequest
from kvgrove.serve.service import APIError, Backend, GenerationRequest, Prompt, T
from kvgrove.serve.tenants import Tenant, Tenants

PROTOCOL = "kvgrove.protocol"
"""Where an answer's ASGI scope has its `ProtocolRequest` class, for middleware."""

_PROTOCOLS: dict[str, type[ProtocolRequest]] = {
    "/v1/completions": CompletionRequest,
    "/v1/chat/completions": ChatRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": MessagesRequest,
}

_JSON = "application/json"

_INLINE_BYTES = 64 << 10
"""A larger body is parsed in a thread, where it holds up no stream."""

_DISCARDED_BYTES = 64 << 20
"""So much is read past the limit, since many clients see no answer until they have sent it all."""

_MAX_DETOKENIZED_TOKENS = 1 << 20

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+")

_RETRY = {"Retry-After": "1"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Gate:
    """The checks that a request must pass before it is parsed."""

    def __init__(
        self,
        api_keys: str | Iterable[str] | None,
        config: TenantConfig | None,
        max_body_bytes: int,
        allowed_origins: str | Sequence[str] = (),
    ) -> None:
        if not isinstance(config, TenantConfig | None):
            raise ArgumentTypeError(f"tenants must be a TenantConfig, not {type(config).__name__}")
        if type(max_body_bytes) is not int or max_body_bytes < 1:
            raise InvalidArgumentError(
                f"max_body_bytes must be a positive integer, not {max_body_bytes!r}"
            )
        self.config = config or TenantConfig()
        self.tenants = Tenants(api_keys, self.config)
        self.max_body_bytes = max_body_bytes
        is_many = isinstance(allowed_origins, list | tuple | set | frozenset)
        self.allowed_origins: list[Any] = list(allowed_origins) if is_many else [allowed_origins]
        for origin in self.allowed_origins:
            if not (isinstance(origin, str) and _ORIGIN.fullmatch(origin)):
                raise InvalidArgumentError(
                    f"an allowed origin is *, or is like https://example.com:8080 in lower case "
                    f"and without a path, unlike {origin!r}"
                )

    def authenticate(self, request: Request) -> Tenant:
        scope = request.scope
        for digest in scope.get(api_keys.SCOPE_KEY) or api_keys.digests(scope["headers"]):
            if tenant := self.tenants.find(digest):
                return tenant
        raise APIError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def body(self, request: Request) -> bytes:
        # A web page can post any other type across origins without asking first.
        if request.headers.get("content-type", "").split(";")[0].strip().lower() != _JSON:
            raise APIError(400, f"the Content-Type must be {_JSON}")
        body, size = bytearray(), 0
        try:
            async for piece in request.stream():
                if (size := size + len(piece)) <= self.max_body_bytes:
                    body += piece
                elif size > self.max_body_bytes + _DISCARDED_BYTES:
                    break
        except ClientDisconnect:
            raise APIError(400, "the body was cut off") from None
        if size > self.max_body_bytes:
            raise APIError(413, f"the body is larger than {self.max_body_bytes} bytes")
        return bytes(body)


def build_app(backend: Backend, gate: Gate) -> FastAPI:
    app, created = FastAPI(title="kvgrove", openapi_url=None), int(time.time())
    if gate.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=gate.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )

    def model_card(name: str) -> dict[str, object]:
        return {"id": name, "object": "model", "created": created, "owned_by": "kvgrove"}

    async def generate(request: Request, protocol: type[ProtocolRequest]) -> Response:
        tenant, body = gate.authenticate(request), await gate.body(request)
        translated = await _parsed(lambda: protocol.parse(body).translate(tenant), body)
        if keys := request.scope.get(prefix_index.SCOPE_KEY):
            translated = replace(translated, prefix_keys=keys)
        request.scope[PROTOCOL] = protocol
        return _Answer(backend, translated, protocol)

    async def render_prompts(request: Request, protocol: type[ProtocolRequest]) -> Response:
        tenant, body = gate.authenticate(request), await gate.body(request)
        asked = await _parsed(partial(protocol.parse, body), body)
        prompts = await _parsed(asked.prompts, body)
        query = partial(render, prompts=prompts, salt=tenant.salt(asked.cache_salt))
        return Response(await backend.query(asked.model, query), media_type=_JSON)

    for path, protocol in _PROTOCOLS.items():
        app.add_route(path, partial(generate, protocol=protocol), ["POST"])
        app.add_route(f"{path}/render", partial(render_prompts, protocol=protocol), ["POST"])

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        tenant, body = gate.authenticate(request), await gate.body(request)
        asked = await _parsed(partial(CountTokensRequest.parse, body), body)
        (chat,) = await _parsed(asked.prompts, body)
        query = partial(Engine.tokenize, prompt=chat, salt=tenant.salt(asked.cache_salt))
        token_ids = await backend.query(asked.model, query)
        return JSONResponse({"input_tokens": len(token_ids)})

    @app.post("/v1/end_conversation")
    async def end_conversation(request: Request) -> Response:
        tenant, body = gate.authenticate(request), await gate.body(request)
        asked = await _parsed(partial(_EndConversationRequest.parse, body), body)
        if not asked.conversation:
            raise APIError(400, "conversation: the name must not be empty", "conversation")
        await backend.end_conversation(asked.conversation, tenant, asked.cache_salt)
        return JSONResponse({})  # The same for an unknown name, so that none can be guessed.

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        tenant, body = gate.authenticate(request), await gate.body(request)
        asked = await _parsed(partial(_TokenizeRequest.parse_either, body), body)
        query = partial(asked.answer, tenant=tenant)
        return Response(await backend.query(asked.model, query), media_type=_JSON)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        gate.authenticate(request)
        body = await gate.body(request)
        asked = await _parsed(partial(_DetokenizeRequest.parse, body), body)
        return Response(await backend.query(asked.model, asked.answer), media_type=_JSON)

    @app.get("/tokenizer_info")
    async def describe_tokenizer(request: Request) -> Response:
        gate.authenticate(request)
        return Response(await backend.query(None, _tokenizer_info), media_type=_JSON)

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        gate.authenticate(request)
        cards = list(map(model_card, await backend.models()))
        return JSONResponse({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        gate.authenticate(request)
        if name not in await backend.models():
            raise APIError(404, f"there is no model {name!r}", "model", "model_not_found")
        return JSONResponse(model_card(name))

    @app.get("/health")
    async def health() -> Response:
        if not await backend.is_healthy():
            raise APIError(503, "the engine is not running")
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": __version__})

    @app.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(_Collected(await backend.metrics()))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(APIError)
    @app.exception_handler(KVGroveError)
    async def refused(request: Request, error: Exception) -> Response:
        return _error_response(_protocol_of(request), APIError.from_exception(error))

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        api_error = APIError(error.status_code, error.detail)
        return _error_response(_protocol_of(request), api_error, error.headers)

    return app


class _Answer(Response):
    """Runs a request for as long as its client is connected. Until the first piece is sent, an
    error still gets its own HTTP status."""

    def __init__(
        self, backend: Backend, request: GenerationRequest, protocol: type[ProtocolRequest]
    ) -> None:
        super().__init__()
        self._backend, self._request, self._protocol = backend, request, protocol
        self._has_begun = False
        self._events_sent = 0

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        async with asyncio.TaskGroup() as group:
            work = group.create_task(self._run(scope, receive, send))
            watch = group.create_task(_until_disconnect(receive))
            await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
            work.cancel()
            watch.cancel()

    async def _run(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        lock = asyncio.Lock()

        async def send_whole(body: bytes) -> None:
            await Response(body, media_type=_JSON)(scope, receive, send)

        async def send_piece(body: bytes, more: bool = True) -> None:
            async with lock:
                if not self._has_begun:
                    self._has_begun = True
                    await send(
                        {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                    )
                self._events_sent += body.count(b"\n\n")
                await send({"type": "http.response.body", "body": body, "more_body": more})

        last = b""
        try:
            await self._backend.answer(
                self._request, send_piece if self._request.stream else send_whole
            )
        except Exception as error:
            api_error = APIError.from_exception(error)
            if not self._has_begun:
                await _error_response(self._protocol, api_error)(scope, receive, send)
            last = self._protocol.error_events(api_error, self._events_sent)
        if self._has_begun:
            await send_piece(last, more=False)


class _EndConversationRequest(Fields):
    conversation: ConversationName
    cache_salt: CacheSalt | None = Field(None, repr=False)


class _TokenizeRequest(Fields):
    """vLLM's request to tokenise text. `answer` is a `Query`."""

    model: str | None = Field(None, max_length=1024)
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False

    @classmethod
    def parse_either(cls, body: bytes) -> "_TokenizeRequest | _TokenizeChatRequest":
        """Parse a request for text, or one for a chat."""
        try:
            is_chat = from_json(body).get("messages") is not None
        except (ValueError, AttributeError):
            is_chat = False  # `parse` reports what is wrong.
        return _TokenizeChatRequest.parse(body) if is_chat else cls.parse(body)

    async def answer(self, engine: Engine, tenant: Tenant) -> bytes:
        return await _tokenized(
            engine, self.prompt, self.return_token_strs, self.add_special_tokens
        )


class _TokenizeChatRequest(ChatRequest):
    """A chat completion's request, which gets the tokens that it would run on."""

    neutral = {**ChatRequest.neutral, "add_special_tokens": [False]}

    model: str | None = Field(None, max_length=1024)  # type: ignore[assignment]
    return_token_strs: bool = False

    async def answer(self, engine: Engine, tenant: Tenant) -> bytes:
        (chat,) = await anyio.to_thread.run_sync(self.prompts)
        return await _tokenized(
            engine, chat, self.return_token_strs, salt=tenant.salt(self.cache_salt)
        )


class _DetokenizeRequest(Fields):
    model: str | None = Field(None, max_length=1024)
    tokens: Annotated[list[int], Field(max_length=_MAX_DETOKENIZED_TOKENS, fail_fast=True)]

    async def answer(self, engine: Engine) -> bytes:
        tokenizer, token_ids = _tokenizer_of(engine), await engine.tokenize(self.tokens)
        return await anyio.to_thread.run_sync(
            lambda: to_json({"prompt": tokenizer.decode(token_ids, skip_special_tokens=False)})
        )


async def _tokenizer_info(engine: Engine) -> bytes:
    return to_json(_tokenizer_of(engine).describe())


async def _tokenized(
    engine: Engine,
    prompt: Prompt,
    with_names: bool,
    add_special_tokens: bool = True,
    salt: bytes | None = None,
) -> bytes:
    tokenizer = _tokenizer_of(engine)
    token_ids = await engine.tokenize(prompt, add_special_tokens=add_special_tokens, salt=salt)
    answer: Json = {"count": len(token_ids), "max_model_len": engine.max_request_tokens}

    def write() -> bytes:
        names = tokenizer.token_names(token_ids) if with_names else None
        return to_json(answer | {"tokens": token_ids, "token_strs": names})

    return await anyio.to_thread.run_sync(write)


def _tokenizer_of(engine: Engine) -> Tokenizer:
    if engine.tokenizer is None:
        raise APIError(400, "the model has no tokenizer")
    return engine.tokenizer


@dataclass
class _Collected:
    """Presents metrics as the collector that `generate_latest` takes."""

    metrics: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


async def _parsed(parse: Callable[[], T], body: bytes) -> T:
    """Call `parse`, in a thread if `body` is large."""
    return parse() if len(body) <= _INLINE_BYTES else await anyio.to_thread.run_sync(parse)


async def _until_disconnect(receive: asgi.Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _protocol_of(request: Request) -> type[ProtocolRequest]:
    """Return a protocol whose errors have the shape that the client expects."""
    is_anthropic = "/v1/messages" in request.scope["path"] or "anthropic-version" in request.headers
    return MessagesRequest if is_anthropic else ChatRequest


def _error_response(
    protocol: type[ProtocolRequest], error: APIError, headers: Mapping[str, str] | None = None
) -> Response:
    return JSONResponse(
        protocol.error_body(error), error.status, headers or _ERROR_HEADERS.get(error.status)
    )
