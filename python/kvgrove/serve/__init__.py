"""The HTTP server, its metrics and events, and its replicas, on the public API.

Each function here imports its extra only when it is called. Ray's proxies import this package for
its router, so it does not import the engine either.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

from kvgrove.config import TenantConfig
from kvgrove.errors import InvalidArgumentError
from kvgrove.utils import needing

if TYPE_CHECKING:
    from fastapi import FastAPI
    from ray.serve import Application

    from kvgrove.engine.engine import Engine

MAX_BODY_BYTES = 4 << 20

OpenEngine = Callable[[], AbstractAsyncContextManager["Engine"]]


def create_app(
    engine: "Engine",
    model_name: str | Sequence[str],
    *,
    api_key: str | Iterable[str] | None = None,
    tenants: TenantConfig | None = None,
    max_body_bytes: int = MAX_BODY_BYTES,
    allowed_origins: str | Sequence[str] = (),
) -> "FastAPI":
    """Return an ASGI app that serves `engine` as `model_name`, and its adapters by their names.

    `model_name` is one name or several. So is `api_key`, and each key is a tenant. Web pages can
    call the app only from `allowed_origins`. The engine stays the caller's to enter, on the event
    loop that runs the app.
    """
    with needing("serve"):
        from kvgrove.serve.app import Gate, build_app
        from kvgrove.serve.service import Service
    gate = Gate(api_key, tenants, max_body_bytes, allowed_origins)
    return build_app(Service(engine, model_name), gate)


def create_ray_app(
    open_engine: OpenEngine,
    model_name: str | Sequence[str],
    *,
    api_key: str | Iterable[str] | None = None,
    tenants: TenantConfig | None = None,
    max_body_bytes: int = MAX_BODY_BYTES,
    allowed_origins: str | Sequence[str] = (),
    deployment: Mapping[str, Any] | None = None,
    open_prefill_engine: OpenEngine | None = None,
    prefill_deployment: Mapping[str, Any] | None = None,
) -> "Application":
    """Return a Ray Serve application with the routes of `create_app`, over replicas of an engine.

    Each replica calls `open_engine`, and enters what that returns: an engine, or a context that
    gives one. `deployment` has Ray's options for the replicas, such as `num_replicas`.

    With `open_prefill_engine`, other replicas compute the prompts, and `prefill_deployment` has
    their options. Each engine then needs a `NixlConnector` for its role.
    """
    with needing("ray"):
        from kvgrove.serve.app import Gate
        from kvgrove.serve.replicas import ReplicaSet, bind
    gate = Gate(api_key, tenants, max_body_bytes, allowed_origins)
    prefill = None
    if open_prefill_engine is not None:
        prefill = ReplicaSet(open_prefill_engine, prefill_deployment or {})
    elif prefill_deployment is not None:
        raise InvalidArgumentError("prefill_deployment needs open_prefill_engine")
    return bind(ReplicaSet(open_engine, deployment or {}), prefill, model_name, gate)


def publish_kv_events(
    engine: "Engine",
    endpoint: str,
    *,
    replay_endpoint: str | None = None,
    topic: str = "",
    rank: int = 0,
    clear_salts: bool = False,
    expose_tokens: bool = False,
) -> AbstractAsyncContextManager[None]:
    """Publish the cache's events over ZeroMQ in vLLM's format, inside an `async with`.

    A replica's `rank` is added to TCP ports. Salts are sent as digests, unless `clear_salts`.
    Events carry prompts' tokens, so a socket that anybody can connect to needs `expose_tokens`.
    """
    with needing("serve"):
        from kvgrove.serve.kv_events import publishing, require_private
    if expose_tokens is not True:
        require_private(endpoint, replay_endpoint)
    return publishing(engine, endpoint, replay_endpoint, topic, rank, clear_salts)
