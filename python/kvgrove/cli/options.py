"""The flags that every command with an engine has, and the engine that they describe."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from kvgrove.errors import InvalidArgumentError

if TYPE_CHECKING:
    from kvgrove.config import AdapterConfig, CacheConfig, SchedulerConfig
    from kvgrove.connector.nixl.connector import NixlConnector
    from kvgrove.engine.engine import Engine

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


def declare_model(add: Callable[..., object]) -> None:
    add("--revision", metavar="NAME", help="the model's branch, tag or commit on the hub")
    add(
        "--chat-template",
        metavar="FILE",
        help="a Jinja template, or its file (default: the model's)",
    )
    add("--tokenizer", metavar="NAME", help="a hub name or a folder (default: the model's)")
    add("--draft", metavar="ngram|MODEL", help="speculate from the text, or with a smaller model")
    add("--draft-tokens", type=int, metavar="N", help="a draft's most tokens (default: 8, or 4)")
    add(
        "--ignore-generation-config",
        action="store_true",
        help="take no sampling defaults from the model",
    )
    add("--language-model-only", action="store_true", help="load no vision tower, and serve text")
    add(
        "--mm-processor-kwargs",
        type=_json_object,
        metavar="JSON",
        help='arguments for the processor of images, such as {"do_image_splitting": false}',
    )
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add(
        "--dtype",
        type=lambda name: _DTYPE_ALIASES.get(name, name),
        choices=["auto", "float32", "bfloat16", "float16"],
        default="auto",
        help="(default: auto, which is what is fast)",
    )
    add(
        "--quantization",
        "-q",
        metavar="int8",
        help="round the weights at load, on the CPU (default: as the checkpoint has them)",
    )
    add(
        "--tensor-parallel-size",
        "-tp",
        type=int,
        default=1,
        metavar="N",
        help="divide the model and its cache among so many GPUs, or processes on the CPU",
    )
    add(
        "--distributed-timeout-seconds",
        type=float,
        default=120,
        metavar="SECONDS",
        help="fail if one of those does not answer for so long (default: %(default)s)",
    )
    add("--deterministic", action="store_true", help="give the same bits whatever else runs")
    add("--enforce-eager", action="store_true", help="on a GPU, capture no CUDA graphs")


def _quantization(name: str | None) -> str | None:
    if name not in (None, "int8"):
        raise InvalidArgumentError(
            f"--quantization must be int8, not {name!r}: a quantized checkpoint needs no flag"
        )
    return name


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError("it must be a JSON object")


def declare_cache(add: Callable[..., object]) -> None:
    add("--cache-bytes", metavar="SIZE", help="the size of the KV cache, such as 4GiB")
    add("--host-bytes", metavar="SIZE", help="the size of a tier in host memory")
    add(
        "--store",
        action="append",
        default=[],
        metavar="PATH_OR_URL",
        help="a folder, or a Valkey or Redis server, that keeps K and V between runs",
    )
    add(
        "--store-bytes",
        metavar="SIZE",
        help="the most that such a folder may take (default: it grows to 8GiB, and never shrinks)",
    )
    add(
        "--store-ttl-s",
        type=float,
        metavar="SECONDS",
        help="how long such a server keeps a block after its last use, or inf (default: a day)",
    )


def given(args: argparse.Namespace, *names: str, prefix: str = "") -> dict[str, Any]:
    """Return the values of the flags that were given, so that the others keep their defaults."""
    return {name: value for name in names if (value := vars(args)[prefix + name]) is not None}


def describe_limit(max_request_tokens: int | None) -> str:
    if max_request_tokens is None:
        return "A request can have any number of tokens."
    return f"A request can have up to {max_request_tokens:,} tokens, prompt and answer together."


def load_engine(
    args: argparse.Namespace,
    cache: CacheConfig,
    scheduler: SchedulerConfig,
    adapters: AdapterConfig,
    connector: NixlConnector | None = None,
) -> Engine:
    # These load torch, which `--help` must not wait for.
    from transformers.utils import logging

    from kvgrove.cli.store import stores_from
    from kvgrove.engine.engine import Engine
    from kvgrove.params import Sampling
    from kvgrove.spec_decode import ModelDraft, NGramDraft

    stores = stores_from(args.store, args.store_bytes, args.store_ttl_s)
    draft_options = given(args, "tokens", prefix="draft_")
    if draft_options and args.draft is None:
        raise InvalidArgumentError("--draft-tokens needs --draft")
    draft_model = None if args.draft in (None, "ngram") else ModelDraft(args.draft, **draft_options)
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    engine = Engine.from_pretrained(
        args.model,
        device=args.device,
        dtype=None if args.dtype == "auto" else args.dtype,
        revision=args.revision,
        language_model_only=args.language_model_only,
        deterministic=args.deterministic,
        quantization=_quantization(args.quantization),
        tensor_parallel_size=args.tensor_parallel_size,
        distributed_timeout_s=args.distributed_timeout_seconds,
        tokenizer=args.tokenizer,
        processor_kwargs=args.mm_processor_kwargs,
        chat_template=args.chat_template,
        tool_call_parser=vars(args).get("tool_call_parser") or None,
        reasoning_parser=vars(args).get("reasoning_parser") or None,
        cache=cache,
        scheduler=scheduler,
        stores=stores,
        connector=connector,
        adapters=adapters,
        speculative=NGramDraft(**draft_options) if args.draft == "ngram" else draft_model,
        cuda_graphs=() if args.enforce_eager else None,
    )
    if args.ignore_generation_config:
        engine.default_sampling = Sampling()
    return engine
