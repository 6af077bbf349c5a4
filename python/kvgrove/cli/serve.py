"""`kvgrove serve`. What loads torch or an extra is imported late, so that `--help` is quick."""

from __future__ import annotations

import argparse
import asyncio
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
)
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from kvgrove import checks
from kvgrove._native import __version__
from kvgrove.cli import kv_transfer, options, vllm_flags
from kvgrove.cli.terminal import format_bytes
from kvgrove.config import AdapterConfig, CacheConfig, SchedulerConfig, TenantConfig
from kvgrove.errors import EngineClosedError, InvalidArgumentError

if TYPE_CHECKING:
    from kvgrove.engine.engine import Engine
    from kvgrove.serve.app import Gate

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
_KEY_VARIABLES = "KVGROVE_API_KEY", "VLLM_API_KEY"

_LINGER_S = 10
"""How long after the drain a client may take to read its last bytes."""


def declare(parser: argparse.ArgumentParser) -> None:
    parser.description = "Serve a model over HTTP, until SIGTERM or Ctrl-C."
    parser.set_defaults(run=serve)
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="a hub name or a folder")
    add("--host", default="127.0.0.1", help="(default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes any that is free (default: %(default)s)")
    add(
        "--served-model-name",
        nargs="+",
        metavar="NAME",
        help="what clients call it (default: MODEL)",
    )
    add(
        "--allowed-origins",
        type=vllm_flags.json_or_text,
        default=[],
        metavar="JSON",
        help='the web pages that may call it, such as ["https://example.com"] (default: none)',
    )
    add("--max-body-bytes", default="4MiB", metavar="SIZE", help="(default: %(default)s)")
    add(
        "--drain-s",
        "--shutdown-timeout",
        type=int,
        default=30,
        metavar="SECONDS",
        help="how long requests may go on after SIGTERM (default: %(default)s)",
    )
    add("--replicas", type=int, metavar="N", help="run N engines on Ray Serve, routed by prefix")
    add("--prefill-replicas", type=int, metavar="N", help="run N more, which compute the prompts")
    add(
        "--log-stats-s",
        type=float,
        default=10,
        metavar="SECONDS",
        help="how often a busy engine prints its load and hit rate (default: %(default)s)",
    )
    add("--disable-log-stats", action="store_true", help="never print them")

    add = parser.add_argument_group("tenants").add_argument
    add(
        "--api-key",
        nargs="+",
        action="append",
        metavar="KEY",
        help="the bearer tokens that clients need, each of which is a tenant with a cache of its "
        "own (default: those in $KVGROVE_API_KEY and $VLLM_API_KEY)",
    )
    add("--share-cache", action="store_true", help="let tenants hit each other's prompts")
    add("--min-priority", type=int, metavar="N", help="the most urgent that counts (default: 0)")
    add(
        "--max-retention-s",
        type=float,
        metavar="SECONDS",
        help="how long a client's raised retention may last (default: 3600)",
    )
    add(
        "--max-retention-share",
        type=float,
        metavar="SHARE",
        help="how much of the pool all those may cover; 1 sets no limit (default: 0.5)",
    )

    add = parser.add_argument_group("model").add_argument
    options.declare_model(add)
    detected = "as vLLM names it (default: what the chat template shows)"
    add("--tool-call-parser", metavar="FORMAT", help=f"the format of tool calls, {detected}")
    add("--reasoning-parser", metavar="FORMAT", help=f"the format of reasoning, {detected}")
    add(
        "--adapter",
        action="append",
        default=[],
        metavar="NAME=FOLDER",
        help="a LoRA adapter, which clients ask for as the model NAME; may be repeated",
    )
    add("--adapter-device-bytes", metavar="SIZE", help="the most that adapters take on the device")
    add("--adapter-host-bytes", metavar="SIZE", help="and in host memory (default: 1GiB)")

    add = parser.add_argument_group("cache").add_argument
    options.declare_cache(add)
    add("--cache-tokens", type=int, metavar="N", help="the size of the KV cache, in tokens")
    add(
        "--gpu-memory-utilization",
        "--device-memory-utilization",
        type=float,
        metavar="SHARE",
        help="of a GPU's memory, for weights, steps and cache; on the CPU, of what is free",
    )
    add(
        "--enable-prefix-caching",
        action=argparse.BooleanOptionalAction,
        help="let a prompt skip what earlier ones computed (default: on)",
    )
    add("--tokens-per-block", "--block-size", type=int, metavar="N", help="(default: 16)")
    add("--eviction", choices=["adaptive", "lru"], help="(default: adaptive)")
    add(
        "--offload-min-priority",
        type=int,
        metavar="N",
        help="the least priority that goes to the host and to stores (default: 30)",
    )
    add("--kv-fp8", action="store_true", help="store K and V in a byte each")

    add = parser.add_argument_group("scheduler").add_argument
    add(
        "--max-model-len",
        type=vllm_flags.length_or_auto,
        metavar="N",
        help="the most tokens of a prompt and its answer (default: the model's context)",
    )
    add("--seed", type=int, help="make the draws of requests without a seed repeatable")
    add(
        "--max-batch-size",
        "--max-num-seqs",
        type=int,
        metavar="N",
        help="requests that run at once (default: 256)",
    )
    add(
        "--max-step-tokens",
        "--max-num-batched-tokens",
        type=vllm_flags.length,
        metavar="N",
        help="tokens in a step (default: 2048)",
    )
    add("--max-waiting", type=int, metavar="N", help="past so many, a 429 (default: 4096)")
    add(
        "--admit-conversations",
        action=argparse.BooleanOptionalAction,
        help="when conversations outgrow the cache, hold some back so that the others hit "
        "(default: on)",
    )

    add = parser.add_argument_group("KV events, in vLLM's format").add_argument
    add("--kv-events", metavar="ENDPOINT", help="tcp://*:5557 binds, and tcp://HOST:5557 connects")
    add("--kv-events-replay", metavar="ENDPOINT", help="where subscribers ask for what they missed")
    add("--kv-events-topic", default="", metavar="TEXT", help="llm-d expects kv@POD@MODEL")
    add("--kv-events-clear-salts", action="store_true", help="send salts, and not their digests")
    add(
        "--kv-events-expose-tokens",
        action="store_true",
        help="allow a socket that gives prompts' tokens to anybody who connects",
    )
    kv_transfer.declare(parser)
    vllm_flags.declare(parser)


def serve(args: argparse.Namespace) -> None:
    from kvgrove.utils import needing

    with needing("serve"):
        import uvicorn  # noqa: F401  # A missing extra shows before the model loads.

        from kvgrove.serve.app import Gate
        from kvgrove.serve.kv_events import require_private
    vllm_flags.translate(args)
    _find_model(args)
    limits = options.given(
        args, "share_cache", "min_priority", "max_retention_s", "max_retention_share"
    )
    max_body_bytes = checks.byte_size("--max-body-bytes", args.max_body_bytes)
    gate = Gate(_take_api_keys(args), TenantConfig(**limits), max_body_bytes, args.allowed_origins)
    server_args = ServerArgs(args)
    if args.kv_events is not None and not args.kv_events_expose_tokens:
        require_private(args.kv_events, args.kv_events_replay)
    if args.tensor_parallel_size > 1:
        from kvgrove.parallel.loader import serve_if_follower

        serve_if_follower(args.tensor_parallel_size)  # Only rank 0 takes the port.
    with _bound(args) as listener:
        if args.replicas is None:
            asyncio.run(_serve_here(server_args, gate, listener))
            return
        port = listener.getsockname()[1]
    checks.integer("--replicas", args.replicas, 1)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_worker_niceness", "0")  # Or replicas yield to every other program.
    with needing("ray"):
        from kvgrove.serve.replicas import serving
    with serving(
        partial(server_args.open_replica, "decode"),
        partial(server_args.open_replica, "prefill"),
        server_args.names,
        gate,
        count=args.replicas,
        prefill_count=args.prefill_replicas or 0,
        ranks=args.tensor_parallel_size,
        device=args.device,
        host=args.host,
        port=port,
    ) as replicas:
        stopping = threading.Event()
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda *_: stopping.set())
        server_args.announce(port, replicas.max_request_tokens)
        stopping.wait()
        replicas.drain(args.drain_s)


class ServerArgs:
    """Checked flags, from which any process can open the engine."""

    def __init__(self, args: argparse.Namespace) -> None:
        import torch

        from kvgrove.params import Sampling

        checks.integer("--drain-s", args.drain_s)
        checks.positive("--log-stats-s", args.log_stats_s)
        self.args, self._joins_cluster = args, "RAY_ADDRESS" in os.environ
        for role in "prefill", "decode":  # A bad flag shows before any replica starts.
            kv_transfer.connector(kv_transfer.for_replica(args, role, "127.0.0.1"))
        self.names: list[str] = list(filter(None, args.served_model_name or ())) or [args.model]
        self._cache = CacheConfig(
            **options.given(
                args, "host_bytes", "tokens_per_block", "eviction", "offload_min_priority"
            ),
            max_tokens=args.cache_tokens,
            max_bytes=args.cache_bytes,
            memory_utilization=args.gpu_memory_utilization,
            reuse=args.enable_prefix_caching is not False,
            kv_dtype=torch.float8_e4m3fn if args.kv_fp8 else None,
        )
        self._scheduler = SchedulerConfig(
            **options.given(
                args, "max_batch_size", "max_step_tokens", "max_waiting", "admit_conversations"
            ),
            max_model_len=args.max_model_len,
            seed=args.seed,
        )
        self._sampling = dict(args.override_generation_config)
        if self._sampling.get("top_k") == -1:
            self._sampling["top_k"] = 0
        Sampling(**self._sampling)  # A bad value shows before the model loads.
        self._adapters = AdapterConfig(
            **options.given(args, "device_bytes", "host_bytes", prefix="adapter_")
        )
        self._folders: dict[str, str] = {}
        for name, _, folder in (adapter.partition("=") for adapter in args.adapter):
            if not (name and folder) or name in (*self.names, *self._folders):
                raise InvalidArgumentError(f"the adapter {name} needs NAME=FOLDER, with a new name")
            self._folders[name] = folder
        event_flags = options.given(
            args, "replay", "topic", "clear_salts", "expose_tokens", prefix="kv_events_"
        )
        if any(event_flags.values()) and args.kv_events is None:
            raise InvalidArgumentError("the other --kv-events flags need --kv-events")

    def open_replica(self, role: str) -> AbstractAsyncContextManager[Engine]:
        """Open the engine of the Ray replica that calls this. Prefillers are numbered last."""
        from kvgrove.serve.replica import node_address, rank

        host = node_address() if self._joins_cluster else "127.0.0.1"
        self.args = kv_transfer.for_replica(self.args, role, host)
        return self.open_engine(rank() + (self.args.replicas if role == "prefill" else 0))

    @asynccontextmanager
    async def open_engine(self, rank: int = 0) -> AsyncIterator[Engine]:
        from kvgrove.serve import publish_kv_events

        args, scheduler = self.args, self._scheduler
        if scheduler.seed is not None:  # Or all replicas would make the same draws.
            scheduler = replace(scheduler, seed=scheduler.seed ^ (rank << 32))
        connector = kv_transfer.connector(args, rank)
        engine = options.load_engine(args, self._cache, scheduler, self._adapters, connector)
        if self._sampling:
            engine.default_sampling = replace(engine.default_sampling, **self._sampling)
        async with AsyncExitStack() as stack:
            if args.kv_events is not None:  # The publisher outlasts the engine's last writes.
                events = publish_kv_events(
                    engine,
                    args.kv_events,
                    replay_endpoint=args.kv_events_replay,
                    topic=args.kv_events_topic,
                    rank=rank,
                    clear_salts=args.kv_events_clear_salts,
                    expose_tokens=args.kv_events_expose_tokens,
                )
                await stack.enter_async_context(events)
            await stack.enter_async_context(engine)
            for name, folder in self._folders.items():
                await engine.load_adapter(name, folder)
            _log(_describe(engine))
            if connector is not None and connector.role == "prefill":
                _log(f"Decoders fetch its blocks from {connector.address}")
            if not args.disable_log_stats:
                stack.callback(asyncio.create_task(_log_stats(engine, args.log_stats_s)).cancel)
            yield engine

    def announce(self, port: int, max_request_tokens: int | None) -> None:
        _log(options.describe_limit(max_request_tokens))
        host = f"[{self.args.host}]" if ":" in self.args.host else self.args.host
        _log(f"Serving {self.names[0]} at http://{host}:{port}/v1")


def _log(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _describe(engine: Engine) -> str:
    cache = engine.cache
    blocks, dtype = cache.stats().total_blocks, str(cache.dtype).removeprefix("torch.")
    return (
        f"kvgrove {__version__} runs in {dtype} on {cache.device}. Its cache has {blocks:,} blocks "
        f"of {cache.config.tokens_per_block} tokens, in "
        f"{format_bytes(blocks * cache.pool.block_bytes)}, and prefix caching is "
        f"{'on' if cache.config.reuse else 'off'}."
    )


async def _log_stats(engine: Engine, interval_s: float) -> None:
    """Print the load and the hit rate of each interval in which the engine had work."""
    while True:
        old, old_cache, start_s = engine.stats(), engine.cache.stats(), time.monotonic()
        await asyncio.sleep(interval_s)
        new, cache = engine.stats(), engine.cache.stats()
        if new.steps == old.steps and not (new.running or new.waiting):
            continue
        speed = (new.computed_tokens - old.computed_tokens) / (time.monotonic() - start_s)
        held = f" ({new.conversations_held:,} held back)" if new.conversations_held else ""
        line = (
            f"{time.strftime('%Y-%m-%d %H:%M:%S')} Running: {new.running:,}, "
            f"waiting: {new.waiting:,}{held}, preempted: {new.preemptions - old.preemptions:,}, "
            f"computed: {speed:,.1f} tokens/s, "
            f"KV cache usage: {cache.live_blocks / cache.total_blocks:.1%}"
        )
        if queried := cache.query_tokens - old_cache.query_tokens:
            hit_rate = (cache.hit_tokens - old_cache.hit_tokens) / queried
            line += f", prefix cache hit rate: {hit_rate:.1%} of {queried:,} prompt tokens"
        _log(line)


def _find_model(args: argparse.Namespace) -> None:
    """Take MODEL back from a flag with several values, as in `--api-key KEY MODEL`."""
    if args.model is not None:
        return
    names = args.served_model_name or []
    lists = [names] if len(names) == 2 else [names, *(args.api_key or [])]
    candidates = [values for values in lists if len(values) > 1]
    if len(candidates) != 1:
        raise InvalidArgumentError("the model is missing: kvgrove serve MODEL [flags]")
    args.model = candidates[0].pop()


def _take_api_keys(args: argparse.Namespace) -> list[str] | None:
    """Return the keys, and remove them from `args`, which goes to the replicas."""
    groups = vars(args).pop("api_key") or []
    if groups:
        return [key for group in groups for key in group]
    keys = []
    for name in filter(os.environ.__contains__, _KEY_VARIABLES):
        if not os.environ[name].split():  # A secret that failed to load must not open the server.
            raise InvalidArgumentError(f"${name} is empty: give it a key, or unset it")
        keys += os.environ[name].split()
    return keys or None


async def _serve_here(server_args: ServerArgs, gate: Gate, listener: socket.socket) -> None:
    import uvicorn

    from kvgrove.serve.app import build_app
    from kvgrove.serve.service import Service

    async with server_args.open_engine() as engine:
        config = uvicorn.Config(
            build_app(Service(engine, server_args.names), gate),
            log_level="warning",
            lifespan="off",
            timeout_graceful_shutdown=server_args.args.drain_s + _LINGER_S,
        )
        server = uvicorn.Server(config)
        # uvicorn raises a signal again when it has drained, which must not skip the last flush.
        for number in _STOP_SIGNALS:
            signal.signal(number, server.handle_exit)
        with _naming_address(server_args.args):
            listener.listen(config.backlog)
        server_args.announce(listener.getsockname()[1], engine.max_request_tokens)
        serving = asyncio.create_task(server.serve([listener]))
        while engine.is_running and not (server.should_exit or serving.done()):
            await asyncio.wait([serving], timeout=0.1)
        server.should_exit, has_failed = True, not engine.is_running
        await asyncio.wait([serving], timeout=server_args.args.drain_s)
    await serving  # The engine has closed first, so that those who are left get a 503.
    if has_failed:
        raise EngineClosedError("the engine has failed: the log has the cause")


@contextmanager
def _bound(args: argparse.Namespace) -> Iterator[socket.socket]:
    """Take the port before the model loads, so that a mistake shows at once."""
    checks.integer("--port", args.port, 0, 65535)
    with ExitStack() as stack:
        with _naming_address(args):
            *kind, _, address = socket.getaddrinfo(args.host, args.port, type=socket.SOCK_STREAM)[0]
            listener = stack.enter_context(socket.socket(*kind))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        yield listener


@contextmanager
def _naming_address(args: argparse.Namespace) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(f"cannot listen on {args.host}:{args.port}: {error}") from None
