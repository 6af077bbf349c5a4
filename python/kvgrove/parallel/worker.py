"""The life of a rank other than 0: it carries out rank 0's calls until that rank ends."""

import os
import pickle
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kvgrove.parallel import launch
from kvgrove.parallel.channel import Channel, dumps
from kvgrove.parallel.rank import Outcome, Rank, attempt

HEARTBEAT_S = 0.25

_EXIT_GRACE_S = 3.0
"""How long a rank that has lost rank 0 may take to exit by itself. It may be stuck in a call."""


def serve(folder: Path, index: int, size: int) -> None:
    """Serve rank 0 until it closes the connection. If it falls silent, end this process."""
    rank, channels = Rank(index, size), launch.connect(folder, index)
    for name, target in (
        ("heartbeats", partial(_answer_heartbeats, channels.heartbeats, folder, index)),
        ("transfers", partial(_serve_calls, rank, channels.transfers, False)),
    ):
        threading.Thread(target=target, name=f"kvgrove {name}", daemon=True).start()
    _serve_calls(rank, channels.steps, True)
    rank.clear()
    launch.remove_folder(folder)


def _serve_calls(rank: Rank, channel: Channel, uses_collectives: bool) -> None:
    with suppress(OSError, EOFError):
        while True:  # No name holds the outcome, which would keep tensors while the rank is idle.
            channel.send(
                _reply(
                    rank, attempt(rank, partial(_call, rank, channel.receive()), uses_collectives)
                )
            )


def _call(rank: Rank, message: bytes) -> Any:
    if (device := vars(rank).get("device")) and device.type == "cuda":
        torch.cuda.set_device(device)  # A thread's current GPU is at first the first.
    function, arguments = pickle.loads(message)
    return function(rank, *arguments)


def _reply(rank: Rank, outcome: Outcome) -> bytes:
    if (error := outcome.error) is not None:
        error.add_note(f"On rank {rank.index}:\n{''.join(traceback.format_exception(error))}")
    try:
        reply = dumps(outcome)
        if error is not None:  # Not every exception can be built again from its arguments.
            pickle.loads(reply)
    except Exception as failure:
        return dumps(Outcome(error=RuntimeError(f"rank {rank.index}: {error or failure!r}")))
    return reply


def _answer_heartbeats(channel: Channel, folder: Path, index: int) -> None:
    """Each heartbeat says how long rank 0 may be silent.

    Silence is counted in beats, so that time in which this process was stopped does not count.
    """
    timeout_s, silent_s = launch.STARTUP_TIMEOUT_S, 0.0
    try:
        while silent_s <= timeout_s:
            silent_s += HEARTBEAT_S
            if channel.poll(HEARTBEAT_S):
                timeout_s, silent_s = float(channel.receive()), 0.0
                channel.send(b"")
    except (OSError, EOFError):
        time.sleep(_EXIT_GRACE_S)
        code = 0
    else:
        text = f"kvgrove: rank {index} exits, since rank 0 has been silent for {timeout_s:g} s"
        with suppress(OSError, ValueError):
            print(text, file=sys.stderr, flush=True)
        code = 1
    launch.remove_folder(folder)
    os._exit(code)


if __name__ == "__main__":
    try:
        serve(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
    except (FileNotFoundError, ConnectionError):  # Rank 0 has ended while this one started.
        launch.remove_folder(Path(sys.argv[1]))
    os._exit(0)  # Nothing needs saving, and rank 0 would wait a second for torch's teardown.
