"""Prefix routing as Ray Serve's request router. One runs in each proxy, and in each caller of the
prefill replicas. They share nothing: each asks the replicas what they hold.

Ray's routing stats do not carry that, because the controller sends those of all replicas to every
router whenever one of them changes. Ray's proxies import this, so it must not import torch.
"""

import asyncio
import pickle
import uuid
from contextlib import suppress
from contextvars import Context
from typing import Any, TypedDict

from ray.serve._private.common import RequestMetadata, StreamingHTTPRequest
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from kvgrove.serve import api_keys, prefix_index
from kvgrove.serve.forwarding import Body, Response, Routing, read_body
from kvgrove.serve.prefix_index import PrefixIndex, PrefixKeys, ReplicaView, prefix_keys

UNLIMITED_REQUESTS = 1 << 16
"""A `max_ongoing_requests` that leaves refusals to the engines' own queues."""

ASK_TIMEOUT_S = 5.0

_POLL_PERIOD_S = 1.0
_MAX_POLLS_PER_S = 50
_GENERATING_PATHS = ("/completions", "/responses", "/messages")


class Settings(TypedDict):
    """What a router must know of the server's `Gate`. Each replica has it as its metadata."""

    tenants: list[str] | None
    share_cache: bool
    max_body_bytes: int


class PrefixRouter(RequestRouter):
    """Ranks the replicas by a `PrefixIndex`, which their reports keep up to date."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.index = PrefixIndex()
        self._by_view: dict[ReplicaView, _Replica] = {}
        self._views: list[ReplicaView] = []
        self._settings: Any = None
        self._has_settings = asyncio.Event()
        self._polling: asyncio.Task[None] | None = None
        self._is_routing = False

    def create_replica_wrapper(self, replica_info: Any) -> RunningReplica:
        return _Replica(replica_info, self.index)

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._follow_replicas()

    def on_replica_actor_died(self, replica_id: ReplicaID) -> None:
        super().on_replica_actor_died(replica_id)
        self._follow_replicas()

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if not (pending_request and isinstance(pending_request.routing_context, Routing)):
            return [candidate_replicas]
        routing = pending_request.routing_context
        ranked = self.index.ranked(routing.keys, self._views)
        ranked.sort(key=routing.failed.__contains__)
        return [[self._by_view[view]] for view in ranked]

    async def _choose_replica_for_request(
        self, pending_request: PendingRequest, *, is_retry: bool = False
    ) -> RunningReplica:
        """Read the body before the request queues for one of Ray's few routing tasks, which a slow
        client would otherwise hold. Only a request with a body waits long for a replica."""
        request = None
        if pending_request.metadata.is_http_request:
            request = pickle.loads(pending_request.args[0])
        is_patient = request is not None and request.asgi_scope.get("method") == "POST"
        try:
            async with asyncio.timeout(None if is_patient else ASK_TIMEOUT_S):
                if not is_retry:
                    await self._prepare(pending_request, request)
                return await super()._choose_replica_for_request(pending_request, is_retry=is_retry)
        except TimeoutError:
            raise DeploymentUnavailableError(self._deployment_id) from None

    async def _prepare(self, pending: PendingRequest, request: StreamingHTTPRequest | None) -> None:
        keys = pending.kwargs.get("keys", PrefixKeys())
        if request is not None and request.asgi_scope["type"] == "http":
            await self._has_settings.wait()
            limit = self._settings["max_body_bytes"]
            body = await read_body(self._self_actor_handle, pending.metadata, limit)
            scope = self._scope(dict(request.asgi_scope), body)
            keys = scope.get(prefix_index.SCOPE_KEY, keys)
            whole = StreamingHTTPRequest(scope, receive_asgi_messages=Body(body))
            pending.args = [pickle.dumps(whole)]
        pending.routing_context = Routing(keys=keys, should_backoff=True)
        if not self._is_routing:  # A handle that only broadcasts needs no index.
            self._is_routing = True
            self._start_polling()
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_PERIOD_S):
                    await asyncio.gather(*map(self._poll, self._views[:_MAX_POLLS_PER_S]))

    def _scope(self, scope: dict[str, Any], body: bytes) -> dict[str, Any]:
        """Replace the API keys with their digests, and add the prefix keys."""
        settings: Settings = self._settings
        scope[api_keys.SCOPE_KEY] = digests = api_keys.digests(scope["headers"])
        scope["headers"] = [pair for pair in scope["headers"] if pair[0] not in api_keys.HEADERS]
        known = settings["tenants"]
        tenants = [None] if known is None else [digest for digest in digests if digest in known]
        is_valid = tenants and len(body) <= settings["max_body_bytes"]
        if is_valid and scope["path"].endswith(_GENERATING_PATHS):
            scope[prefix_index.SCOPE_KEY] = prefix_keys(body, tenants[0], settings["share_cache"])
        return scope

    def _follow_replicas(self) -> None:
        replicas: Any = self.curr_replicas.values()
        earlier, self._by_view = self._by_view, {replica.view: replica for replica in replicas}
        self._views = list(self._by_view)
        for view in earlier.keys() - self._by_view.keys():
            self.index.forget(view)
            earlier[view].is_removed = True
        for view in self._by_view.keys() - earlier.keys():
            self._settings = self._by_view[view].replica_metadata
            self._has_settings.set()
        self._start_polling()

    def _start_polling(self) -> None:
        if self._is_routing and (self._polling is None or self._polling.done()):
            # Its calls belong to no request, so they must not be cancelled with one.
            self._polling = asyncio.create_task(self._poll_in_turn(), context=Context())

    async def _poll_in_turn(self) -> None:
        async with asyncio.TaskGroup() as group:
            while views := self._views:
                for view in views:
                    await asyncio.sleep(max(_POLL_PERIOD_S / len(views), 1 / _MAX_POLLS_PER_S))
                    group.create_task(self._poll(view))

    async def _poll(self, view: ReplicaView) -> None:
        if (replica := self._by_view.get(view)) is None or replica.is_asked:
            return
        replica.is_asked, ended = True, view.ended()
        try:
            report = await asyncio.wait_for(replica.ask("report", view.version), ASK_TIMEOUT_S)
        except Exception:  # Ray's health checks deal with the replica.
            return
        finally:
            replica.is_asked = False
        if view in self._by_view:
            self.index.update(view, report, ended)
            self.on_new_queue_len_info(replica.replica_id, view.load)


class _Replica(RunningReplica):
    def __init__(self, replica_info: Any, index: PrefixIndex) -> None:
        super().__init__(replica_info)
        self._index, self.view, self.is_asked = index, ReplicaView(), False
        self.is_removed = False

    def ask(self, method: str, *args: object) -> Any:
        name = uuid.uuid4().hex
        request = PendingRequest(list(args), {}, RequestMetadata(name, name, call_method=method))
        result: Any = super().try_send_request(request, False)
        return result.get_async()

    def try_send_request(self, pr: PendingRequest, with_rejection: bool) -> Any:
        if not isinstance(routing := pr.routing_context, Routing):
            return super().try_send_request(pr, with_rejection)
        # A replica without a limit need not send a message to accept the request.
        is_limited = self.max_ongoing_requests < UNLIMITED_REQUESTS
        is_http = pr.metadata.is_http_request
        result = super().try_send_request(pr, with_rejection and (is_limited or not is_http))
        # It may have been removed since it was chosen, and must not come back into the index.
        keys = PrefixKeys() if self.is_removed else routing.keys
        assignment, loop = self._index.assign(keys, self.view), asyncio.get_running_loop()
        result.add_done_callback(lambda _: loop.call_soon_threadsafe(self.view.end, assignment))
        return Response(result, routing, self.view, is_limited) if is_http else result
