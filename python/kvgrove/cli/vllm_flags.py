"""The flags of `vllm serve`, except for plain aliases of ours, which `cli/serve.py` declares.

Each is translated to ours, or ignored with a notice because it only tunes vLLM, or refused.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from kvgrove import checks
from kvgrove.errors import InvalidArgumentError

_ALWAYS_ON = """--enable-auto-tool-choice --enable-lora --enable-prompt-tokens-details
--enable-tokenizer-info-endpoint"""

# In these tables, a comma joins a flag's spellings.
_TUNING_SWITCHES = """--aggregate-engine-logging --async-scheduling --disable-cascade-attn
--disable-custom-all-reduce --disable-fastapi-docs --disable-hybrid-kv-cache-manager
--disable-log-requests --disable-uvicorn-access-log --enable-chunked-prefill --enable-dbo
--enable-eplb --enable-expert-parallel,-ep --enable-flashinfer-autotune --enable-log-requests
--fully-sharded-loras --skip-mm-profiling --trust-remote-code
--use-tqdm-on-load"""

_TUNING_VALUES = """--all2all-backend --attention-backend --attention-config,-ac
--compilation-config,-cc --cudagraph-capture-sizes --distributed-executor-backend --eplb-config
--gdn-prefill-backend --kernel-config --linear-backend --long-prefill-token-threshold
--mamba-backend --mamba-block-size --mamba-cache-mode --max-cpu-loras --max-cudagraph-capture-size
--max-lora-rank --max-loras --mm-encoder-attn-backend --mm-encoder-tp-mode --mm-processor-cache-gb
--mm-processor-cache-type --moe-backend --optimization-level,-O --performance-mode
--prefix-caching-hash-algo --safetensors-load-strategy --stream-interval --swap-space
--uvicorn-log-level"""

_REFUSED = {
    "--pipeline-parallel-size,-pp": ("use --tensor-parallel-size", "1"),
    "--nnodes": ("an engine's ranks are on one machine", "1"),
    "--cpu-offload-gb": ("all weights stay on the devices", "0"),
    "--tokenizer-mode --load-format --config-format --model-impl --runner --convert": (
        "models load as transformers loads a causal language model",
        "auto",
    ),
    "--hf-overrides --rope-scaling": ("edit the config.json of a copy of the model", None),
    "--hf-token --download-dir": ("set $HF_TOKEN or $HF_HUB_CACHE", None),
    "--logits-processors --middleware --tool-parser-plugin --reasoning-parser-plugin": (
        "the command loads no plugins",
        None,
    ),
    "--kv-transfer-config": ("use --kv-role, or share blocks through --store", None),
    "--kv-events-config": ("use --kv-events", None),
    "--limit-mm-per-prompt": ("the limits are fixed; --language-model-only turns images off", None),
    "--allowed-local-media-path": ("the server reads no path: send images as data URLs", None),
    "--ssl-keyfile --ssl-certfile --ssl-ca-certs": ("put a proxy with TLS in front", None),
    "--default-chat-template-kwargs": ("send chat_template_kwargs in each request", None),
    "--config": ("give the file's entries as flags", None),
}
"""Flags for what we lack, with the reason, and the value that asks for none of it."""

_DRAFT_TUNING = {
    "disable_by_batch_size",
    "disable_padded_drafter_batch",
    "draft_tensor_parallel_size",
    "enforce_eager",
    "max_model_len",
    "prompt_lookup_max",
    "prompt_lookup_min",
}
_SAMPLING_KEYS = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"

_FLAG = re.compile(r"(--[\w-]+|-[acs]c)(?:\.([\w.+-]+))?(?:=(.*))?", re.DOTALL)


def declare(parser: argparse.ArgumentParser) -> None:
    about = (
        "A `vllm serve` command line works as it is. Flags that only tune vLLM are accepted, and "
        "those for what kvgrove lacks are refused by name."
    )
    add = parser.add_argument_group("vLLM's flags", about).add_argument
    add("--model", dest="model_flag", metavar="MODEL", help="in place of the argument")
    add("--data-parallel-size", "-dp", type=int, metavar="N", help="--replicas, if N is above 1")
    add("--kv-cache-memory-bytes", type=length, metavar="N", help="--cache-bytes")
    add("--kv-offloading-size", type=float, metavar="GIB", help="--host-bytes")
    add("--kv-cache-dtype", metavar="auto|fp8", help="fp8 is --kv-fp8")
    add("--generation-config", metavar="auto|vllm", help="vllm is --ignore-generation-config")
    add("--lora-modules", nargs="+", action="extend", metavar="NAME=FOLDER", help="--adapter")
    add(
        "--speculative-config",
        "-sc",
        type=json_object,
        action="append",
        metavar="JSON",
        help='--draft, such as {"method": "ngram", "num_speculative_tokens": 4}',
    )
    add(
        "--override-generation-config",
        type=json_object,
        action="append",
        metavar="JSON",
        help=f"defaults for {', '.join(_SAMPLING_KEYS)}",
    )
    for names in _spellings(f"{_ALWAYS_ON} {_TUNING_SWITCHES}"):
        add(*names, action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
    for names in _spellings(" ".join([_TUNING_VALUES, *_REFUSED])):
        is_list = names[0] in ("--cudagraph-capture-sizes", "--logits-processors")
        add(*names, nargs="+" if is_list else None, help=argparse.SUPPRESS)


def normalize(arguments: Sequence[str]) -> list[str]:
    """Write `--a_b` as `--a-b`, and gather each `--flag.key VALUE` into its flag's JSON."""
    plain: list[str] = []
    objects: dict[str, dict[str, object]] = {}
    for argument in (rest := iter(arguments)):
        if not (parts := _FLAG.fullmatch(argument)):
            plain.append(argument)
            continue
        flag, key, value = parts[1].replace("_", "-"), parts[2], parts[3]
        if key is None:
            plain.append(flag if value is None else f"{flag}={value}")
            continue
        text = next(rest, "") if value is None else value
        objects.setdefault(flag, {})[key] = json_or_text(text)
    return plain + [f"{flag}={json.dumps(entries)}" for flag, entries in objects.items()]


def length(text: str) -> int:
    """Read a number as vLLM does, where 32k is 32,000 and 32K is 32,768."""
    if not (parts := re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?)([kmgt])", text, re.IGNORECASE)):
        return int(text)
    return checks.byte_size(text, f"{text}{'iB' if parts[2].isupper() else 'B'}")


def length_or_auto(text: str) -> int | None:
    return None if text.lower() in ("auto", "-1") else length(text)


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(entries := json_or_text(text), dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
    return entries


def translate(args: argparse.Namespace) -> None:
    """Set our flags in `args` from vLLM's, and name those that change nothing."""
    for name in "speculative_config", "override_generation_config":  # They can come in pieces.
        vars(args)[name] = dict(
            entry for piece in vars(args)[name] or () for entry in piece.items()
        )
    if refusals := list(_refusals(args)):
        raise InvalidArgumentError(f"not supported: {'; '.join(refusals)}")
    _set(args, "model", "--model", args.model_flag)
    if (replicas := args.data_parallel_size) not in (None, 1):
        checks.integer("--data-parallel-size", replicas, 1)
        _set(args, "replicas", "--data-parallel-size", replicas)
    _set(args, "cache_bytes", "--kv-cache-memory-bytes", args.kv_cache_memory_bytes)
    if args.kv_offloading_size is not None:
        gibibytes = checks.real("--kv-offloading-size", args.kv_offloading_size, 0, 2**30)
        _set(args, "host_bytes", "--kv-offloading-size", int(gibibytes * 2**30))
    args.kv_fp8 |= args.kv_cache_dtype in ("fp8", "fp8_e4m3")
    args.ignore_generation_config |= args.generation_config == "vllm"
    args.adapter = [*args.adapter, *map(_adapter, filter(None, args.lora_modules or ()))]
    if args.speculative_config:
        _translate_draft(args)

    ignored = [
        f"--no-{flag[2:]}" if value is False else flag
        for flag, value in _given(args, f"{_TUNING_SWITCHES} {_TUNING_VALUES}")
    ]
    ignored += ["--enable-prefix-caching"] if args.enable_prefix_caching else []
    ignored += [
        f"--speculative-config.{key}" for key in args.speculative_config if key in _DRAFT_TUNING
    ]
    if ignored:
        line = f"These flags only tune vLLM, and change nothing here: {', '.join(ignored)}"
        print(line, file=sys.stderr)


def _refusals(args: argparse.Namespace) -> Iterator[str]:
    for flags, (reason, neutral) in _REFUSED.items():
        for flag, value in _given(args, flags):
            if value != neutral:
                yield f"{flag}{f' other than {neutral}' if neutral else ''} ({reason})"
    for flag, value in _given(args, _ALWAYS_ON):
        if not value:
            yield f"--no-{flag[2:]} (it is always on)"
    if args.kv_cache_dtype not in (None, "auto", "fp8", "fp8_e4m3", args.dtype):
        yield f"--kv-cache-dtype {args.kv_cache_dtype} (it can be auto, fp8, or as --dtype)"
    if args.generation_config not in (None, "auto", "vllm"):
        yield f"--generation-config {args.generation_config} (it can be auto or vllm)"
    for key in args.override_generation_config:
        if key not in _SAMPLING_KEYS:
            yield f"--override-generation-config.{key} (it takes {', '.join(_SAMPLING_KEYS)})"
    for key, value in args.speculative_config.items():
        if key not in {"method", "model", "num_speculative_tokens", *_DRAFT_TUNING}:
            yield f"--speculative-config.{key} (it takes method, model and num_speculative_tokens)"
        elif key == "method" and value not in (None, "ngram", "ngram_gpu", "draft_model"):
            yield f"--speculative-config.method {value} (it can be ngram or draft_model)"


def _translate_draft(args: argparse.Namespace) -> None:
    method, model = map(args.speculative_config.get, ("method", "model"))
    if method in ("ngram", "ngram_gpu") or model in ("ngram", "[ngram]"):
        model = "ngram"
    if not (isinstance(model, str) and model):
        raise InvalidArgumentError('--speculative-config needs a "model", or the "method" ngram')
    _set(args, "draft", "--speculative-config", model)
    tokens = args.speculative_config.get("num_speculative_tokens")
    _set(args, "draft_tokens", "--speculative-config", tokens)


def _adapter(module: str) -> str:
    """Return NAME=FOLDER for an entry of `--lora-modules`, which may also be JSON."""
    if not isinstance(entries := json_or_text(module), dict):
        return module
    name, path = entries.pop("name", None), entries.pop("path", None)
    entries.pop("base_model_name", None)
    if entries or not (isinstance(name, str) and isinstance(path, str)) or "=" in name:
        raise InvalidArgumentError(f'--lora-modules takes a "name" and a "path", unlike {module}')
    return f"{name}={path}"


def _set(args: argparse.Namespace, name: str, flag: str, value: object) -> None:
    """Set our option `name` to the value of vLLM's `flag`, if that was given."""
    if value is not None:
        if vars(args)[name] not in (None, value):
            ours = "MODEL" if name == "model" else f"--{name.replace('_', '-')}"
            raise InvalidArgumentError(f"{flag} and {ours} disagree: give only one of them")
        vars(args)[name] = value


def _given(args: argparse.Namespace, table: str) -> Iterator[tuple[str, object]]:
    """Yield those of a table's flags that were given, with their values."""
    for flag, *_ in _spellings(table):
        if (value := vars(args)[flag[2:].replace("-", "_")]) is not None:
            yield flag, value


def _spellings(table: str) -> list[list[str]]:
    return [entry.split(",") for entry in table.split()]
