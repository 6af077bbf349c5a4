"""An engine in a Ray actor. Each replica runs the whole HTTP app, and asks the others only for what
concerns them all, such as metrics."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

import ray
from prometheus_client import Metric
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette import types as asgi

from kvgrove.connector.nixl.connector import NixlConnector
from kvgrove.errors import InvalidArgumentError
from kvgrove.serve import OpenEngine
from kvgrove.serve.app import PROTOCOL, Gate, build_app
from kvgrove.serve.diagnostics import PromptRecord, RecordKey
from kvgrove.serve.forwarding import DIED, ERROR_EVENTS
from kvgrove.serve.held_prefixes import HeldPrefixes
from kvgrove.serve.prefix_index import PrefixKeys, Report
from kvgrove.serve.router import ASK_TIMEOUT_S, Settings
from kvgrove.serve.service import APIError, GenerationRequest, Query, Send, Service, T
from kvgrove.serve.tenants import Tenant

_log = logging.getLogger("kvgrove")

_PREFILL_TIMEOUT_S = 300.0
"""After so long without a prefill replica's answer, the decoder computes the prompt."""

_STREAM_INTERVAL_S = 0.1
"""The time between a stream's messages. Each is a call through Ray."""


def rank() -> int:
    """Return the number of the replica that calls this. One that takes over inherits it."""
    return serve.get_replica_context().rank.rank


def node_address() -> str:
    """Return the address at which the cluster's other machines reach this one."""
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


class _EngineActor:
    """What Ray, the routers and the other replicas call on either kind of replica."""

    async def _open(
        self, open_engine: OpenEngine, model_name: str | Sequence[str], label: int | str
    ) -> None:
        self._stack = AsyncExitStack()
        self._engine = await self._stack.enter_async_context(open_engine())
        self._held = HeldPrefixes(self._engine)
        self._service = Service(self._engine, model_name, label, self._held.add)
        self._deadlines: set[asyncio.Timeout] = set()
        self._is_draining = False

    async def __del__(self) -> None:
        await self._stack.aclose()

    async def report(self, version: int | None) -> Report:
        return self._held.report(version, len(self._deadlines))

    async def own_metrics(self) -> list[Metric]:
        return await self._service.metrics()

    async def end_own_conversation(self, name: str, tenant: Tenant, cache_salt: str | None) -> None:
        self._held.end_conversation(name, tenant, cache_salt)
        await self._service.end_conversation(name, tenant, cache_salt)

    async def check_health(self) -> None:
        """Raise if the engine has stopped, so that Ray replaces the replica."""
        if not await self._service.is_healthy():
            raise RuntimeError("the engine has stopped")

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        """Count a request towards the load, and let `drain` end it."""
        if self._is_draining:
            raise APIError(503, "the server is closing")
        self._deadlines.add(deadline := asyncio.timeout(None))
        try:
            async with deadline:
                yield
        except TimeoutError:
            raise APIError(503, "the server was closed before the request ended") from None
        finally:
            self._deadlines.remove(deadline)

    def _connector(self, role: str) -> NixlConnector:
        connector = self._engine.connector
        if not (isinstance(connector, NixlConnector) and connector.role == role):
            raise InvalidArgumentError(f"a {role} replica's engine needs NixlConnector({role!r})")
        return connector


class PrefillReplica(_EngineActor):
    """Computes prompts for the other replicas, which fetch the blocks over NIXL."""

    async def __init__(  # type: ignore[misc]
        self, open_engine: OpenEngine, model_name: str | Sequence[str]
    ) -> None:
        await self._open(open_engine, model_name, f"prefill-{rank()}")
        self._connector("prefill")

    async def prefill(self, request: GenerationRequest, keys: PrefixKeys) -> dict[str, Any] | None:
        """Return the `kv_transfer_params`, or `None` if the request is refused. The router reads
        `keys`."""
        try:
            async with self._running():
                return await self._service.prefill(request)
        except Exception as error:
            APIError.from_exception(error)  # It logs what is not the client's fault.
            return None


class Replica(_EngineActor):
    """`Backend` for one of several engines, and the app over it."""

    async def __init__(  # type: ignore[misc]
        self,
        open_engine: OpenEngine,
        model_name: str | Sequence[str],
        gate: Gate,
        prefillers: DeploymentHandle[Any] | None,
    ) -> None:
        await self._open(open_engine, model_name, rank())
        context = serve.get_replica_context()
        self._replicas = DeploymentHandle[Any](context.deployment, context.app_name)
        self._gate, self._prefillers = gate, prefillers
        if prefillers is not None:
            self._connector("decode")

    def __serve_build_asgi_app__(self) -> asgi.ASGIApp:
        return _Batching(build_app(self, self._gate))

    async def record_replica_metadata(self) -> Settings:
        gate = self._gate
        return {
            "tenants": gate.tenants.ids,
            "share_cache": gate.config.share_cache,
            "max_body_bytes": gate.max_body_bytes,
        }

    async def answer(self, request: GenerationRequest, send: Send) -> None:
        async with self._running():
            request = await self._prefilled(await self._with_comparison(request))
            await self._service.answer(request, send)

    async def query(self, model: str | None, query: Query[T]) -> T:
        return await self._service.query(model, query)

    async def end_conversation(self, name: str, tenant: Tenant, cache_salt: str | None) -> None:
        """Tell every replica, since a name is only one of the things that turns are routed by."""
        await self._ask_both_kinds("end_own_conversation", name, tenant, cache_salt)

    async def models(self) -> list[str]:
        lists = await _ask(self._replicas, "own_models")
        return list(dict.fromkeys(name for names in lists for name in names))

    async def metrics(self) -> list[Metric]:
        merged: dict[str, Metric] = {}
        for metrics in await self._ask_both_kinds("own_metrics"):
            for metric in metrics:
                if merged.setdefault(metric.name, metric) is not metric:
                    merged[metric.name].samples += metric.samples
        return list(merged.values())

    async def is_healthy(self) -> bool:
        return not self._is_draining and await self._service.is_healthy()

    async def own_models(self) -> list[str]:
        return await self._service.models()

    async def prompt_record(self, key: RecordKey) -> PromptRecord | None:
        return self._service.history.find(key)

    async def max_request_tokens(self) -> int | None:
        return self._engine.max_request_tokens

    async def drain(self, timeout_s: float) -> None:
        """Take no more requests, and end the others in time: Ray closes only an idle replica."""
        self._is_draining = True
        for deadline in self._deadlines:
            deadline.reschedule(asyncio.get_running_loop().time() + timeout_s)
        while self._deadlines:  # noqa: ASYNC110
            await asyncio.sleep(_STREAM_INTERVAL_S)

    async def _with_comparison(self, request: GenerationRequest) -> GenerationRequest:
        """Fetch the earlier response's record. A changed prompt can go to any replica."""
        if request.comparison_id is None:
            return request
        key = request.record_key(request.comparison_id)
        records = [self._service.history.find(key)]
        if records[0] is None:
            records = await _ask(self._replicas, "prompt_record", key)
        return replace(request, comparison=next(filter(None, records), None))

    async def _prefilled(self, request: GenerationRequest) -> GenerationRequest:
        """Have a prefill replica compute the first prompt. If none does, this engine will."""
        if self._prefillers is None:
            return request
        response = self._prefillers.prefill.remote(request, keys=request.prefix_keys)
        try:
            async with asyncio.timeout(_PREFILL_TIMEOUT_S):
                params = await response
        except asyncio.CancelledError:
            response.cancel()  # type: ignore[no-untyped-call]
            raise
        except Exception as error:
            response.cancel()  # type: ignore[no-untyped-call]
            _log.warning("no prefill replica took a prompt: %s", type(error).__name__)
            params = None
        if params is not None:
            connector = self._connector("decode")
            host, port = params["remote_host"], params["remote_port"]
            address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            if address not in connector.peers:  # Prefill replicas come and go.
                try:
                    connector.peers = [*connector.peers, address]
                except InvalidArgumentError as error:  # The decoder then computes the prompt.
                    _log.warning("cannot fetch from a prefill replica: %s", error)
        return replace(request, kv_transfer_params=params)

    async def _ask_both_kinds(self, method: str, *args: object) -> list[Any]:
        answers = await _ask(self._replicas, method, *args)
        if self._prefillers is not None:
            with suppress(APIError):  # The others serve without them.
                answers += await _ask(self._prefillers, method, *args)
        return answers


async def _ask(replicas: DeploymentHandle[Any], method: str, *args: object) -> list[Any]:
    """Return the answers of the replicas that are alive."""
    try:
        asked = replicas.broadcast(method, *args)
        answers = await asked.results_async(timeout_s=ASK_TIMEOUT_S, return_exceptions=True)
    except Exception as error:
        raise APIError(503, "the replicas do not answer") from error
    return [answer for answer in answers if not isinstance(answer, BaseException)]


class _Batching:
    """Middleware that sends a stream's first token at once, and the later ones in batches."""

    def __init__(self, app: asgi.ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        batch = _Batch(scope, send)
        try:
            await self._app(scope, receive, batch.add)
        finally:
            batch.cancel_timer()


class _Batch:
    """The messages of one response that have not been sent."""

    def __init__(self, scope: asgi.Scope, send: asgi.Send) -> None:
        self._scope, self._send = scope, send
        self._start: asgi.Message | None = None
        self._pieces: list[bytes] = []
        self._events_sent, self._lock = 0, asyncio.Lock()
        self._timer: asyncio.Task[None] | None = None

    async def add(self, message: asgi.Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
            return
        self._pieces.append(body := message.get("body", b""))
        more = message.get("more_body", False)
        if not more or (body and not self._events_sent):
            self.cancel_timer()
            await self._flush(more)
        elif self._timer is None:
            self._timer = asyncio.create_task(self._flush_later())

    def cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None

    async def _flush_later(self) -> None:
        await asyncio.sleep(_STREAM_INTERVAL_S)
        self._timer = None
        await self._flush(more=True)

    async def _flush(self, more: bool) -> None:
        start, body, self._start, self._pieces = self._start, b"".join(self._pieces), None, []
        message = {"type": "http.response.body", "body": body, "more_body": more}
        self._events_sent += body.count(b"\n\n")
        if more:
            error = APIError(503, DIED)
            message[ERROR_EVENTS] = self._scope[PROTOCOL].error_events(error, self._events_sent)
        async with self._lock:
            if start is not None:
                await self._send(start)
            await self._send(message)
