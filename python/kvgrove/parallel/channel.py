"""Messages between rank 0 and another rank, over a Unix socket in a private folder."""

import io
import os
import pickle
import socket
import struct
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Generic, NamedTuple, TypeVar

import torch

T = TypeVar("T")

_open_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()


class Channels(NamedTuple, Generic[T]):
    """Something for each of the three channels between two ranks. Each has its own threads."""

    steps: T
    """Calls that may use collectives, and so must come in one order."""

    transfers: T
    """Calls that run beside steps, such as copies between tiers."""

    heartbeats: T


class Channel:
    """One end of a connection. `send` and `receive` raise `OSError` or `EOFError` if it is lost."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(True)
        self._socket = connected
        self._connection = Connection(os.dup(connected.fileno()))
        _open_channels.add(self)

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: bytes) -> None:
        self._connection.send_bytes(message)

    def receive(self) -> bytes:
        return self._connection.recv_bytes()

    def poll(self, timeout_s: float) -> bool:
        return self._connection.poll(timeout_s)

    def set_timeout(self, timeout_s: float) -> None:
        """Bound each wait for a peer that has stopped reading, or has stopped in mid-message."""
        timeval = struct.pack("ll", int(timeout_s), int(timeout_s % 1 * 1e6))
        for option in socket.SO_SNDTIMEO, socket.SO_RCVTIMEO:
            self._socket.setsockopt(socket.SOL_SOCKET, option, timeval)

    def shut_down(self) -> None:
        """End the connection, which wakes every thread that waits on either end."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()
        self._socket.close()

    def __del__(self) -> None:
        self.close()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.is_meta:
            return NotImplemented
        # torch would pickle the whole storage of a view, and bind it to the sender's GPU.
        data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        return _tensor_from, (data, value.dtype, tuple(value.shape))


def _tensor_from(data: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not data.size:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(data).view(dtype).view(shape)


def dumps(value: object) -> bytes:
    """Pickle a message. Its tensors arrive on the CPU."""
    _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


def _close_in_child() -> None:
    """A forked child must not keep a connection open, or the ranks would miss its parent's end."""
    for channel in list(_open_channels):
        channel.close()


os.register_at_fork(after_in_child=_close_in_child)
