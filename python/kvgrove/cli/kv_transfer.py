"""The flags of `kvgrove serve` that split prefill from decode."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from kvgrove import checks
from kvgrove.cli import options
from kvgrove.errors import InvalidArgumentError

if TYPE_CHECKING:
    from kvgrove.connector.nixl.connector import NixlConnector

_ONLY_FOR = {"port": "prefill", "max_held_share": "prefill", "peers": "decode"}


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("prefill and decode in different servers").add_argument
    add("--kv-role", choices=["prefill", "decode"], help="pass prompts' blocks over NIXL")
    add("--kv-host", metavar="IP", help="this machine's address for peers (default: 127.0.0.1)")
    add("--kv-port", type=int, metavar="N", help="where a prefiller listens (default: 5600)")
    add(
        "--kv-peers",
        nargs="+",
        metavar="IP:PORT",
        help="the prefillers that a decoder may connect to, such as 10.0.0.0/24:5600-5607 "
        "(default: 127.0.0.1:5600)",
    )
    add(
        "--kv-timeout-s",
        type=float,
        metavar="SECONDS",
        help="how long blocks are held, and how long their transfer may take (default: 30)",
    )
    add(
        "--kv-max-held-share",
        type=float,
        metavar="SHARE",
        help="how much of its pool a prefiller holds for decoders (default: 0.5)",
    )


def connector(args: argparse.Namespace, rank: int = 0) -> NixlConnector | None:
    """Return the connector that the flags ask for. A replica's `rank` is added to its port."""
    from kvgrove.connector.nixl.connector import NixlConnector

    given = options.given(args, "host", "timeout_s", *_ONLY_FOR, prefix="kv_")
    for name in given:
        if args.kv_role is None or _ONLY_FOR.get(name, args.kv_role) != args.kv_role:
            role = _ONLY_FOR.get(name, "")
            raise InvalidArgumentError(f"--kv-{name.replace('_', '-')} needs --kv-role {role}")
    if args.kv_role is None:
        return None
    made = NixlConnector(args.kv_role, **given)
    made.port += rank if made.port else 0
    return made


def for_replica(args: argparse.Namespace, role: str, node_address: str) -> argparse.Namespace:
    """Return the flags of one replica, which `--prefill-replicas` gives a role and an address."""
    if args.prefill_replicas is None:
        return args
    checks.integer("--prefill-replicas", args.prefill_replicas, 1)
    if args.replicas is None or options.given(args, "role", "port", "peers", prefix="kv_"):
        raise InvalidArgumentError(
            "--prefill-replicas needs --replicas, and takes the place of --kv-role, --kv-port and "
            "--kv-peers"
        )
    own = {"kv_port": 0} if role == "prefill" else {"kv_max_held_share": None}
    shared = {"kv_role": role, "kv_host": args.kv_host or node_address}
    return argparse.Namespace(**vars(args) | shared | own)
