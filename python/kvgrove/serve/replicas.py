"""Replicas on Ray Serve: the application, and a cluster for the command to run it on."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import ray
from ray import serve
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from kvgrove.errors import InvalidArgumentError, KVGroveError
from kvgrove.serve import OpenEngine
from kvgrove.serve.app import Gate
from kvgrove.serve.replica import PrefillReplica, Replica
from kvgrove.serve.router import ASK_TIMEOUT_S, UNLIMITED_REQUESTS, PrefixRouter

_APP = "kvgrove"
_QUIET = {"log_level": "WARNING", "enable_access_log": False}
_THREAD_VARIABLES = (
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD",
)
"""Nothing of ours blocks a loop, and handing each message to another thread is slow."""

_DEFAULT_OPTIONS: dict[str, Any] = {
    "max_ongoing_requests": UNLIMITED_REQUESTS,
    "graceful_shutdown_timeout_s": 60,
    "logging_config": {"enable_access_log": False},
    "request_router_config": {
        "request_router_class": f"{PrefixRouter.__module__}.{PrefixRouter.__name__}"
    },
}


class ReplicaSet(NamedTuple):
    """How some replicas open their engines, and Ray's options for them."""

    open_engine: OpenEngine
    options: Mapping[str, Any]


def bind(
    engines: ReplicaSet, prefill: ReplicaSet | None, model_name: str | Sequence[str], gate: Gate
) -> serve.Application:
    def deployment(kind: Any, name: str, options: Mapping[str, Any]) -> Any:
        return serve.deployment(kind, **{**_DEFAULT_OPTIONS, "name": name, **options})

    prefillers = prefill and deployment(PrefillReplica, "Prefill", prefill.options).bind(
        prefill.open_engine, model_name
    )
    ingress = deployment(serve.ingress()(Replica), "Engine", engines.options)
    app: serve.Application = ingress.bind(engines.open_engine, model_name, gate, prefillers)
    return app


class RunningReplicas(NamedTuple):
    """Replicas that are running."""

    max_request_tokens: int | None
    """The limit that holds on every replica. Their default pools can differ in size."""

    drain: Callable[[float], object]
    """Ends their requests within so many seconds."""


@contextmanager
def serving(
    open_engine: OpenEngine,
    open_prefill_engine: OpenEngine,
    model_name: str | Sequence[str],
    gate: Gate,
    *,
    count: int,
    prefill_count: int,
    ranks: int,
    device: str | None,
    host: str,
    port: int,
) -> Iterator[RunningReplicas]:
    """Run replicas on a local cluster, or on the one in `$RAY_ADDRESS`."""
    is_local = "RAY_ADDRESS" not in os.environ
    with ExitStack() as stack:
        if is_local:
            # Only the cluster's processes read these. This one has no loop, and has imported Ray.
            for name in _THREAD_VARIABLES:
                os.environ.setdefault(name, "0")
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
            "ray_actor_options": _actor_options(count + prefill_count, ranks, device, is_local),
            "max_constructor_retry_count": 1,
        }
        engines = ReplicaSet(open_engine, options | {"num_replicas": count})
        prefill = ReplicaSet(open_prefill_engine, options | {"num_replicas": prefill_count})
        app = bind(engines, prefill if prefill_count else None, model_name, gate)
        serve.start(http_options={"host": host, "port": port}, logging_config=_QUIET)
        stack.callback(_shut_down)
        try:
            handle = serve.run(app, name=_APP, logging_config=_QUIET)
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            raise KVGroveError(f"the replicas did not start: {cause}") from error
        yield RunningReplicas(
            min(filter(None, handle.broadcast("max_request_tokens").results()), default=None),
            lambda timeout_s: _drain(handle, timeout_s),
        )


def _drain(handle: DeploymentHandle[Any], timeout_s: float) -> None:
    with suppress(DeploymentUnavailableError):  # No replica is alive.
        drained = handle.broadcast("drain", timeout_s)
        drained.results(timeout_s=timeout_s + ASK_TIMEOUT_S, return_exceptions=True)


def _shut_down() -> None:
    """Close the engines, and stop Serve unless others have come to use it."""
    serve.delete(_APP)
    if not serve.status().applications:
        serve.shutdown()  # type: ignore[no-untyped-call]


def _actor_options(count: int, ranks: int, device: str | None, is_local: bool) -> dict[str, float]:
    """Give each rank a GPU if there are any, and a local replica an equal share of the cores."""
    resources = ray.cluster_resources()
    gpus = 0 if device == "cpu" else resources.get("GPU", 0)
    if is_local and 0 < gpus < (needed := count * ranks):
        raise InvalidArgumentError(f"{count} replicas need {needed} GPUs, and there are {gpus:g}")
    cores = resources.get("CPU", 0) / count if is_local else ranks
    return {"num_cpus": int(cores), "num_gpus": ranks if gpus else 0}
