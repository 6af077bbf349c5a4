"""The entry point. Each command declares its flags here cheaply, and imports its work when run."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence

from kvgrove._native import __version__
from kvgrove.cli import generate, plan, replay, serve, store, vllm_flags
from kvgrove.errors import KVGroveError


def new_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvgrove", description="A paged, prefix-reusing KV cache and its async scheduler."
    )
    parser.add_argument("--version", action="version", version=f"kvgrove {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    generate.declare(commands.add_parser("generate", help="answer prompts with a model"))
    serve.declare(commands.add_parser("serve", help="serve a model over HTTP"))
    plan.declare(commands.add_parser("plan", help="find how many sequences fit in a cache"))
    replay.declare(commands.add_parser("replay", help="find how much cache a workload needs"))
    store.declare(commands.add_parser("store", help="report on a store on disk"))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["serve"]:
        arguments = vllm_flags.normalize(arguments)
    args = new_parser().parse_args(arguments)
    # transformers imports torchao wherever it is installed, and that logs deprecations here.
    logging.getLogger("torch.utils._pytree").disabled = True
    try:
        args.run(args)
    except KVGroveError as error:
        print(f"kvgrove: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone. Without this, Python complains as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
