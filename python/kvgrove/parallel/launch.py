"""Finds an engine's other ranks: new processes, or those that `torchrun` has started.

A new process runs only `kvgrove.parallel.worker`, and never the user's script.
"""

import os
import pickle
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from kvgrove.errors import DeviceError, InvalidArgumentError
from kvgrove.parallel.channel import Channel, Channels

STARTUP_TIMEOUT_S = 300.0
"""The least that ranks get to start and to load, however short the engine's deadline is."""

_SOCKET_NAME = "socket"
_MAX_FOLDER_LENGTH = 70  # A socket's whole path has room for 107 bytes.
_STORE_KEY = "kvgrove/tensor_parallel/folder"
_EXIT_GRACE_S = 5.0


@dataclass(slots=True)
class Worker:
    """Rank 0's handle on another rank."""

    rank: int
    pid: int
    channels: Channels[Channel]
    process: "subprocess.Popen[bytes] | None"
    """`None` for one of torchrun's."""

    def how_it_ended(self) -> str:
        if self.process is not None:
            with suppress(subprocess.TimeoutExpired):
                code = self.process.wait(1)
                return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        return "has ended"


def torchrun_rank(size: int) -> int | None:
    """Return this process's rank, if torchrun's processes are to be an engine's ranks.

    They are if there are as many, unless a process group shows that a trainer uses them.
    """
    environment = os.environ
    if "TORCHELASTIC_RUN_ID" not in environment or dist.is_initialized():
        return None
    if environment.get("WORLD_SIZE") != str(size):
        return None
    if environment.get("LOCAL_WORLD_SIZE") != str(size):
        raise InvalidArgumentError(
            "an engine's ranks must be on one machine, but torchrun has spread them over several"
        )
    return int(environment["RANK"])


def new_folder() -> Path:
    """Make the folder in which ranks meet. Only this user can enter it."""
    parent = tempfile.gettempdir()
    is_short = len(os.fsencode(parent)) <= _MAX_FOLDER_LENGTH
    return Path(tempfile.mkdtemp(prefix="kvgrove-", dir=parent if is_short else "/tmp"))


def remove_folder(folder: Path) -> None:
    if _is_private(folder):
        shutil.rmtree(folder, ignore_errors=True)


def find_workers(folder: Path, size: int, joins: bool) -> list[Worker]:
    """Start the other ranks, or with `joins` invite torchrun's, and wait until they connect."""
    processes: dict[int, subprocess.Popen[bytes]] = {}
    try:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(folder / _SOCKET_NAME))
            listener.listen(len(Channels._fields) * size)
            if joins:
                # The store must outlive the wait, in case this process hosts it.
                store = _torchrun_store()
                store.set(_store_key(), str(folder))
            else:
                for rank in range(1, size):
                    processes[rank] = _start(folder, rank, size)
            return _accept(listener, size, processes)
    except BaseException:
        end_processes(list(processes.values()), grace_s=0)
        raise


def torchrun_folder() -> Path:
    """In another of torchrun's ranks, wait until rank 0 has made its folder."""
    try:
        folder = Path(os.fsdecode(_torchrun_store().get(_store_key())))
    except RuntimeError as error:
        text = f"rank 0 has made no engine within {STARTUP_TIMEOUT_S:g} s of this rank"
        raise DeviceError(text) from error
    if not _is_private(folder):  # Anybody can write to the store, and messages are pickles.
        raise DeviceError(f"torchrun's store names {folder}, which is not a private folder of ours")
    return folder


def _is_private(folder: Path) -> bool:
    try:
        status = folder.lstat()
    except OSError:
        return False
    is_own = status.st_uid == os.getuid() and status.st_mode == stat.S_IFDIR | stat.S_IRWXU
    return is_own and folder.name.startswith("kvgrove-")


def connect(folder: Path, rank: int) -> Channels[Channel]:
    """In another rank, open the channels to rank 0."""
    channels = []
    for name in Channels._fields:
        own = socket.socket(socket.AF_UNIX)
        own.settimeout(STARTUP_TIMEOUT_S)
        own.connect(str(folder / _SOCKET_NAME))
        channels.append(Channel(own))
        channels[-1].send(pickle.dumps((rank, name, os.getpid())))
    return Channels(*channels)


def end_processes(
    processes: "list[subprocess.Popen[bytes]]", grace_s: float = _EXIT_GRACE_S
) -> None:
    """Give processes some time to exit, and kill the rest."""
    deadline = time.monotonic() + grace_s
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        process.kill()
    for process in processes:
        with suppress(subprocess.TimeoutExpired):  # A driver can hold even a killed process.
            process.wait(_EXIT_GRACE_S)


def _start(folder: Path, rank: int, size: int) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-P", "-m", "kvgrove.parallel.worker", folder, str(rank), str(size)]
    path = os.pathsep.join(entry or str(Path.cwd()) for entry in map(str, sys.path))
    # In a session of its own, it does not get the Ctrl-C that rank 0 may want to survive.
    return subprocess.Popen(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": path},
        start_new_session=True,
    )


def _accept(
    listener: socket.socket, size: int, processes: "dict[int, subprocess.Popen[bytes]]"
) -> list[Worker]:
    found: dict[int, dict[str, Channel]] = {rank: {} for rank in range(1, size)}
    pids: dict[int, int] = {}
    deadline = time.monotonic() + STARTUP_TIMEOUT_S
    listener.settimeout(0.1)
    while late := [rank for rank, own in found.items() if len(own) < len(Channels._fields)]:
        for rank, process in processes.items():
            if (code := process.poll()) is not None:
                raise DeviceError(f"rank {rank} exited with code {code} while it started")
        if time.monotonic() > deadline:
            raise DeviceError(f"rank {late[0]} has not started within {STARTUP_TIMEOUT_S:g} s")
        with suppress(OSError, EOFError):
            channel = Channel(listener.accept()[0])
            channel.set_timeout(STARTUP_TIMEOUT_S)
            rank, name, pid = pickle.loads(channel.receive())
            found[rank][name], pids[rank] = channel, pid
    return [
        Worker(rank, pids[rank], Channels(**own), processes.get(rank))
        for rank, own in found.items()
    ]


def _torchrun_store() -> Any:
    library: Any = dist
    return next(library.rendezvous("env://", timeout=timedelta(seconds=STARTUP_TIMEOUT_S)))[0]


def _store_key() -> str:
    """torchrun keeps its store when it restarts its processes."""
    return f"{_STORE_KEY}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
