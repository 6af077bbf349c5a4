"""An HTTP request on its way from a proxy's router to a replica, and the response on its way back.

Ray sends the router's module to a proxy by value, so the classes that are pickled there, and all
that depends on the process, must be here.
"""

import asyncio
import pickle
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json
from ray._private.worker import global_worker
from ray.exceptions import RayActorError
from ray.serve._private.common import ReplicaQueueLengthInfo, RequestMetadata
from ray.serve._private.constants import RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP
from ray.serve._private.request_router.common import RequestRoutingContext

from kvgrove.serve.prefix_index import PrefixKeys, ReplicaView

ERROR_EVENTS = "kvgrove.error_events"
"""In each message of a stream, the bytes that end the stream if the replica dies after it."""

DIED = "the replica that had the request has died"

_ATTEMPTS = 3

_DISCARDED_BYTES = 64 << 20
"""So much is read past the limit, since many clients see no answer until they have sent it all."""


@dataclass
class Routing(RequestRoutingContext):
    keys: PrefixKeys = field(default_factory=PrefixKeys)
    failed: list[ReplicaView] = field(default_factory=list)


async def read_body(proxy: Any, metadata: RequestMetadata, limit: int) -> bytes:
    """Take the body from the proxy's actor, as a replica would. Keep a byte past the limit."""
    if RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP:
        receive = proxy.receive_asgi_messages.remote
    else:  # On the proxy's own loop, a plain call saves one through Ray.
        [proxy] = global_worker.actors.values()
        receive = proxy.receive_asgi_messages
    body, size = bytearray(), 0
    while size <= limit + _DISCARDED_BYTES:
        messages = pickle.loads(await receive(metadata))
        for message in messages:
            size += len(piece := message.get("body", b""))
            body += piece[: limit + 1 - len(body)]
        if not (messages and messages[-1].get("more_body")):
            break
    return bytes(body)


class Body:
    """Gives a replica the body that the router has read. Ray cancels the request if its client
    disconnects, so no other message needs to follow."""

    def __init__(self, body: bytes) -> None:
        self._messages = [{"type": "http.request", "body": body, "more_body": False}]

    async def __call__(self, metadata: RequestMetadata) -> bytes:
        if not self._messages:
            await asyncio.Event().wait()
        return pickle.dumps([self._messages.pop()])


class Response:
    """Ray's `ReplicaResult` for an HTTP request, whose items are pickled lists of ASGI messages.

    Ray routes a request again until a replica accepts it. Here a replica has accepted only once it
    begins to answer, with a status other than 429 or 503.
    """

    def __init__(self, result: Any, routing: Routing, view: ReplicaView, is_limited: bool) -> None:
        self._result, self._routing, self._view = result, routing, view
        self._is_limited = is_limited
        self._latest, self._is_unread, self._has_died = b"", True, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._result, name)

    async def get_rejection_response(self) -> ReplicaQueueLengthInfo:
        may_retry = len(self._routing.failed) + 1 < _ATTEMPTS
        try:
            if self._is_limited:
                info: ReplicaQueueLengthInfo = await self._result.get_rejection_response()
                if not info.accepted:
                    return info
            self._latest = await anext(self._result)
        except RayActorError:
            if may_retry:
                self._routing.failed.append(self._view)
                raise
            self._latest, self._has_died = pickle.dumps(_unavailable()), True
        is_refused = may_retry and pickle.loads(self._latest)[0].get("status") in (429, 503)
        if is_refused:
            self._routing.failed.append(self._view)
        return ReplicaQueueLengthInfo(not is_refused, self._view.load)

    async def __anext__(self) -> bytes:
        if self._is_unread:
            self._is_unread = False
        elif self._has_died:
            raise StopAsyncIteration
        else:
            try:
                self._latest = await anext(self._result)
            except RayActorError:
                if (events := pickle.loads(self._latest)[-1].get(ERROR_EVENTS)) is None:
                    raise
                self._has_died = True
                return pickle.dumps([{"type": "http.response.body", "body": events}])
        return self._latest


def _unavailable() -> list[dict[str, Any]]:
    """Return a 503 whose body has both OpenAI's and Anthropic's fields."""
    error = {"message": DIED, "type": "api_error", "param": None, "code": None}
    headers = [(b"content-type", b"application/json"), (b"retry-after", b"1")]
    return [
        {"type": "http.response.start", "status": 503, "headers": headers},
        {"type": "http.response.body", "body": to_json({"type": "error", "error": error})},
    ]
