"""Replicas on Ray Serve: a gateway that speaks HTTP, the engines behind it, and a router between.

Ray's own proxy routes before it has read a body, so the gateway is a deployment of its own.

The router remembers where prompts were sent, and is told nothing by the replicas. It works on text,
so it needs no tokenizer. If it is wrong, a request misses the cache, and gets the same answer.
"""

import asyncio
import logging
import os
import random
from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import replace
from hashlib import blake2b
from typing import Any, Generic, NamedTuple, TypeVar

import ray
from fastapi import FastAPI
from prometheus_client import Metric
from pydantic_core import to_json
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from kvgrove.errors import InvalidArgumentError, KVGroveError
from kvgrove.params import Chat
from kvgrove.serve import OpenEngine
from kvgrove.serve.app import Gate, build_app
from kvgrove.serve.diagnostics import PromptRecord, RecordKey
from kvgrove.serve.service import APIError, GenerationRequest, Query, Send, Service, T
from kvgrove.serve.tenants import Tenant

Name = TypeVar("Name", bound=Hashable)

_STREAM_INTERVAL_S = 0.1
"""The time between a stream's messages. Each costs the gateway and the proxy a millisecond."""

_APP = "kvgrove"
_QUIET = {"log_level": "WARNING", "enable_access_log": False}
_ATTEMPTS = 3
_ASK_TIMEOUT_S = 5.0
_SHARED_OPTIONS: dict[str, Any] = {
    # The engines' own queues refuse what is too much.
    "max_ongoing_requests": 1 << 16,
    "graceful_shutdown_timeout_s": 60,
    "logging_config": {"enable_access_log": False},
}

_DIGESTS_PER_IMAGE = 32
_CHUNK_BYTES = 128
_MAX_CHUNKS = 4096
_MAX_ENTRIES = 1 << 19

_MEMORY_WEIGHT = 0.5
"""The share of a prompt worth computing again, to move from the fullest replica to an empty one."""

_LOAD_SLACK = 8
"""A whole hit outweighs a difference in load of up to the mean load plus this many requests."""


def bind(
    open_engine: OpenEngine, model_name: str | Sequence[str], gate: Gate, options: Mapping[str, Any]
) -> serve.Application:
    router = {"request_router_class": f"{__name__}.{PrefixRouter.__name__}"}
    settings = {**_SHARED_OPTIONS, "name": "Engine", "request_router_config": router, **options}
    engines = serve.deployment(Replica, **settings).bind(open_engine, model_name)
    gateway = serve.deployment(**_SHARED_OPTIONS, name="Gateway", ray_actor_options={"num_cpus": 0})
    return gateway(serve.ingress()(Gateway)).bind(engines, gate)


class RunningReplicas(NamedTuple):
    """Replicas that are running."""

    max_request_tokens: int | None

    drain: Callable[[float], object]
    """Ends their requests within so many seconds."""


@contextmanager
def serving(
    open_engine: OpenEngine,
    model_name: str | Sequence[str],
    gate: Gate,
    *,
    count: int,
    device: str | None,
    ranks: int,
    host: str,
    port: int,
) -> Iterator[RunningReplicas]:
    """Run `count` replicas on a local cluster, or on the one in `$RAY_ADDRESS`."""
    is_local = "RAY_ADDRESS" not in os.environ
    with ExitStack() as stack:
        if is_local:
            ray.init(
                "local",
                include_dashboard=False,
                logging_level=logging.WARNING,
                _node_ip_address="127.0.0.1",
            )
        else:
            ray.init(logging_level=logging.WARNING)
        stack.callback(ray.shutdown)
        if not is_local and serve.status().proxies:
            raise InvalidArgumentError(
                "Ray Serve runs on this cluster already, at an address of its own: deploy "
                "kvgrove.create_ray_app there"
            )
        options = {
            "num_replicas": count,
            "ray_actor_options": _actor_options(count, ranks, device, is_local),
            "max_constructor_retry_count": 1,
        }
        app = bind(open_engine, model_name, gate, options)
        serve.start(http_options={"host": host, "port": port}, logging_config=_QUIET)
        stack.callback(_shut_down)
        try:
            gateway = serve.run(app, name=_APP, logging_config=_QUIET)
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            raise KVGroveError(f"the replicas did not start: {cause}") from error
        yield RunningReplicas(
            gateway.max_request_tokens.remote().result(),
            lambda timeout_s: gateway.drain.remote(timeout_s).result(),
        )


class ReplicaError(NamedTuple):
    error: APIError
    replica: ReplicaID


class Replica:
    """A `Service` in an actor. Its errors travel as values, which Ray leaves as they are."""

    async def __init__(  # type: ignore[misc]
        self, open_engine: OpenEngine, model_name: str | Sequence[str]
    ) -> None:
        self._stack = AsyncExitStack()
        engine = await self._stack.enter_async_context(open_engine())
        self._service = Service(engine, model_name, rank())
        self._max_request_tokens = engine.max_request_tokens

    async def __del__(self) -> None:
        await self._stack.aclose()

    async def answer(
        self, request: GenerationRequest, **for_router: object
    ) -> AsyncIterator[bytes | ReplicaError]:
        """Yield the answer's pieces. Those that are ready together are sent as one message."""
        pieces: list[bytes] = []
        wakeup = asyncio.Event()

        async def send(piece: bytes) -> None:
            pieces.append(piece)
            wakeup.set()

        task = asyncio.create_task(self._service.answer(request, send))
        task.add_done_callback(lambda _: wakeup.set())
        try:
            while pieces or not task.done():
                await wakeup.wait()
                wakeup.clear()
                if pieces:
                    ready, pieces[:] = b"".join(pieces), []
                    yield ready
                    if ready:
                        await asyncio.wait([task], timeout=_STREAM_INTERVAL_S)
            await task
        except Exception as error:
            yield ReplicaError(
                APIError.from_exception(error), serve.get_replica_context().replica_id
            )
        finally:
            task.cancel()

    async def query(self, model: str | None, query: Query[T]) -> T | APIError:
        try:
            return await self._service.query(model, query)
        except Exception as error:
            return APIError.from_exception(error)

    async def end_conversation(self, name: str, tenant: Tenant, cache_salt: str | None) -> None:
        await self._service.end_conversation(name, tenant, cache_salt)

    async def prompt_record(self, key: RecordKey) -> PromptRecord | None:
        return self._service.history.find(key)

    async def models(self) -> list[str]:
        return await self._service.models()

    async def metrics(self) -> list[Metric]:
        return await self._service.metrics()

    async def max_request_tokens(self) -> int | None:
        return self._max_request_tokens

    async def check_health(self) -> None:
        """Raise if the engine has stopped, so that Ray replaces the replica."""
        if not await self._service.is_healthy():
            raise RuntimeError("the engine has stopped")


class Gateway:
    """`Backend` for all the replicas, and the app over it."""

    def __init__(self, engines: DeploymentHandle[Any], gate: Gate) -> None:
        self._engines, self._gate = engines, gate
        self._streams = engines.options(stream=True)
        self._deadlines: set[asyncio.Timeout] = set()
        self._is_draining = False

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_app(self, self._gate)

    async def answer(self, request: GenerationRequest, send: Send) -> None:
        if self._is_draining:
            raise APIError(503, "the server is closing")
        self._deadlines.add(deadline := asyncio.timeout(None))
        try:
            async with deadline:
                await self._forward(await self._with_comparison(request), send)
        except TimeoutError:
            raise APIError(503, "the server was closed before the request ended") from None
        except BackPressureError:
            raise APIError(429, "the replicas' queue is full", code="queue_full") from None
        except DeploymentUnavailableError:
            raise APIError(503, "the replicas did not start") from None
        finally:
            self._deadlines.remove(deadline)

    async def query(self, model: str | None, query: Query[T]) -> T:
        try:
            answer: T | APIError = await self._engines.query.remote(model, query)
        except (RayActorError, BackPressureError, DeploymentUnavailableError) as error:
            raise APIError(503, "the replicas do not answer") from error
        if isinstance(answer, APIError):
            raise answer
        return answer

    async def end_conversation(self, name: str, tenant: Tenant, cache_salt: str | None) -> None:
        """Tell every replica, since turns are routed by their prompts and not by their names."""
        await self._ask_all("end_conversation", name, tenant, cache_salt)

    async def drain(self, timeout_s: float) -> None:
        """Take no more requests, and end the others in time: Ray closes only an idle replica."""
        self._is_draining = True
        for deadline in self._deadlines:
            deadline.reschedule(asyncio.get_running_loop().time() + timeout_s)
        while self._deadlines:  # noqa: ASYNC110
            await asyncio.sleep(_STREAM_INTERVAL_S)

    async def models(self) -> list[str]:
        return list(
            dict.fromkeys(name for names in await self._ask_all("models") for name in names)
        )

    async def metrics(self) -> list[Metric]:
        merged: dict[str, Metric] = {}
        for metrics in await self._ask_all("metrics"):
            for metric in metrics:
                if merged.setdefault(metric.name, metric) is not metric:
                    merged[metric.name].samples += metric.samples
        return list(merged.values())

    async def max_request_tokens(self) -> int | None:
        """Return the limit that holds on every replica. Their default pools can differ in size."""
        return min(filter(None, await self._ask_all("max_request_tokens")), default=None)

    async def is_healthy(self) -> bool:
        if self._is_draining:
            return False
        try:
            await asyncio.wait_for(self._engines.check_health.remote(), _ASK_TIMEOUT_S)
        except Exception:
            return False
        return True

    async def _with_comparison(self, request: GenerationRequest) -> GenerationRequest:
        """Fetch the earlier response's record. A changed prompt can go to any replica."""
        if request.comparison_id is None:
            return request
        records = await self._ask_all("prompt_record", request.record_key(request.comparison_id))
        return replace(request, comparison=next(filter(None, records), None))

    async def _forward(self, request: GenerationRequest, send: Send) -> None:
        """Send a request to a replica. If that is dead or full and nothing is sent, try another."""
        keys, has_sent = prefix_keys(request), False
        tried: list[ReplicaID] = []
        for _ in range(_ATTEMPTS):
            pieces: Any = self._streams.answer.remote(request, keys=keys, tried=tuple(tried))
            try:
                async for piece in pieces:
                    if isinstance(piece, ReplicaError):
                        error = piece.error
                        tried.append(piece.replica)
                        break
                    has_sent |= bool(piece)
                    await send(piece)
                else:
                    return
            except RayActorError:
                error = APIError(503, "the replica that had the request has died")
            except asyncio.CancelledError:
                pieces.cancel()
                raise
            if has_sent or error.status not in (429, 503):
                break
        raise error

    async def _ask_all(self, method: str, *args: object) -> list[Any]:
        """Return the answers of the replicas that are alive."""
        try:
            asked = self._engines.broadcast(method, *args)
            answers = await asked.results_async(timeout_s=_ASK_TIMEOUT_S, return_exceptions=True)
        except Exception as error:
            raise APIError(503, "the replicas do not answer") from error
        return [answer for answer in answers if not isinstance(answer, BaseException)]


def prefix_keys(request: GenerationRequest) -> list[int]:
    """Return a key for each whole chunk of the first prompt, which covers all that comes before."""
    prompt = request.prompts[0]
    parts: Any = prompt
    if isinstance(prompt, Chat):
        parts = [prompt.tools, list(map(_with_digests, prompt.messages))]
    text = to_json(parts)[: _CHUNK_BYTES * _MAX_CHUNKS]
    chain, keys = blake2b(repr((request.model, request.salt)).encode(), digest_size=8), []
    for end in range(_CHUNK_BYTES, len(text) + 1, _CHUNK_BYTES):
        chain.update(text[end - _CHUNK_BYTES : end])
        keys.append(int.from_bytes(chain.digest()))
    return keys


def _with_digests(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Spell each image as its digest, at about the length that text of as many tokens has."""
    if isinstance(content := message["content"], str):
        return message
    parts = [
        part["image"].digest * _DIGESTS_PER_IMAGE if part["type"] == "image" else part
        for part in content
    ]
    return {**message, "content": parts}


class PrefixIndex(Generic[Name]):
    """The chunks that were sent to each replica, as many of the newest as there is room for."""

    def __init__(self, max_entries: int = _MAX_ENTRIES) -> None:
        self._max_entries = max_entries
        self._entries: OrderedDict[tuple[Name, int], None] = OrderedDict()
        self._sizes: Counter[Name] = Counter()

    def ranked(self, keys: Sequence[int], loads: Mapping[Name, int]) -> list[Name]:
        """Return the replicas, best first, given how many requests each has."""
        fullest = max([1, *(self._sizes[replica] for replica in loads)])
        usual_load = sum(loads.values()) / max(1, len(loads)) + _LOAD_SLACK

        def cost(replica: Name) -> float:
            # A replica that has a chunk has all before it, so a binary search finds the end.
            held = bisect_left(keys, True, key=lambda key: (replica, key) not in self._entries)
            if not keys:
                return loads[replica]
            crowding = _MEMORY_WEIGHT * self._sizes[replica] / fullest
            return crowding + loads[replica] / usual_load - held / len(keys)

        return sorted(loads, key=cost)

    def record(self, keys: Sequence[int], replica: Name) -> None:
        for key in reversed(keys):  # The end of a prompt is forgotten before its start.
            self._sizes[replica] += (replica, key) not in self._entries
            self._entries[replica, key] = None
            self._entries.move_to_end((replica, key))
        while len(self._entries) > self._max_entries:
            (oldest, _), _ = self._entries.popitem(last=False)
            self._sizes[oldest] -= 1
            if not self._sizes[oldest]:
                del self._sizes[oldest]


class PrefixRouter(RequestRouter):
    """Ranks replicas by a `PrefixIndex`, and by the loads that Ray has last heard of."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._index: PrefixIndex[ReplicaID] = PrefixIndex()

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # If none of them takes it.
        shuffled = random.sample(candidate_replicas, len(candidate_replicas))
        replicas = {replica.replica_id: replica for replica in shuffled}
        loads = {name: self.replica_queue_len_cache.get(name) or 0 for name in replicas}
        keys, tried = (pending_request.kwargs.get(name, ()) for name in ("keys", "tried"))
        ranked = sorted(self._index.ranked(keys, loads), key=lambda name: name in tried)
        return [[replicas[name]] for name in ranked]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: object
    ) -> None:
        self._index.record(pending_request.kwargs.get("keys", ()), replica_id)


def rank() -> int:
    """Return the number of the replica that calls this. One that takes over inherits it."""
    return serve.get_replica_context().rank.rank


def _shut_down() -> None:
    """Close the engines, and stop Serve unless others have come to use it."""
    serve.delete(_APP)
    if not serve.status().applications:
        serve.shutdown()  # type: ignore[no-untyped-call]


def _actor_options(count: int, ranks: int, device: str | None, is_local: bool) -> dict[str, float]:
    """Give each rank a GPU if there are any, and on a local cluster an equal share of the cores."""
    resources = ray.cluster_resources()
    gpus = 0 if device == "cpu" else resources.get("GPU", 0)
    if is_local and 0 < gpus < count * ranks:
        raise InvalidArgumentError(
            f"{count} replicas need {count * ranks} GPUs, and there are {gpus:g}"
        )
    cores = resources.get("CPU", 0) / count if is_local else 1
    return {"num_cpus": int(cores), "num_gpus": ranks if gpus else 0}
