"""The collectives of an engine's ranks: gloo on the CPU, and NCCL on GPUs.

The back end is made directly, and is never registered with `torch.distributed`. So a trainer's
default group, its backends and its numbering of groups know nothing of it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


class CollectiveError(RuntimeError):
    """Another rank has left a collective, or has not come to it. The cause lies with that rank."""


class Collectives:
    """One rank's end. Only one thread uses it at a time, and every rank makes the same calls."""

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self._backend: Any = None
        self._is_alone = False

    def connect(self, path: str, timeout_s: float) -> None:
        """Meet the other ranks through a file that does not exist yet."""
        self.disconnect()
        library: Any = dist
        store, timeout = library.FileStore(path, self.size), timedelta(seconds=timeout_s)
        store.set_timeout(timeout)
        if self.device.type == "cuda":
            options = library.ProcessGroupNCCL.Options()
            # At its timeout NCCL ends the process, so rank 0's deadlines must come first.
            options._timeout = 3 * timeout  # noqa: SLF001
            self._backend = library.ProcessGroupNCCL(store, self.rank, self.size, options)
        else:
            gloo = library.ProcessGroupGloo
            options = gloo._Options()  # noqa: SLF001
            options._devices = [gloo.create_device(hostname="127.0.0.1")]  # noqa: SLF001
            options._timeout = timeout  # noqa: SLF001
            self._backend = gloo(store, self.rank, self.size, options)
        self.all_reduce(torch.zeros(1, device=self.device))  # NCCL connects on first use.

    def disconnect(self) -> None:
        """Close the connections, so that the ranks that wait for this one fail at once."""
        self.abort()
        self._backend = None

    def abort(self) -> None:
        """End the kernels of NCCL that wait for other ranks. Any thread may call this."""
        if (backend := self._backend) is not None and self.device.type == "cuda":
            with suppress(RuntimeError):
                backend.abort()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Leave out the other ranks, for a pass that only has to show shapes."""
        self._is_alone = True
        try:
            yield
        finally:
            self._is_alone = False

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the sum over the ranks. A contiguous tensor is overwritten."""
        tensor = tensor.contiguous()
        self._run(tensor, lambda backend: backend.allreduce([tensor]))
        return tensor

    def all_gather(self, tensor: torch.Tensor, widths: Sequence[int]) -> torch.Tensor:
        """Join the ranks' tensors along their last dimension, in which they have these widths."""
        own = torch.nn.functional.pad(tensor, (0, max(widths) - tensor.shape[-1])).contiguous()
        parts = [torch.zeros_like(own) for _ in widths]
        self._run(own, lambda backend: backend.allgather([parts], [own]))
        return torch.cat([part[..., :n] for part, n in zip(parts, widths, strict=True)], dim=-1)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Overwrite a contiguous tensor with rank 0's."""
        self._run(tensor, lambda backend: backend.broadcast(tensor, 0))

    def send(self, tensor: torch.Tensor, rank: int) -> None:
        data = tensor.contiguous().view(-1).view(torch.uint8)
        self._run(data, lambda backend: backend.send([data], rank, 0))

    def receive(self, tensor: torch.Tensor) -> None:
        """Overwrite a contiguous tensor with the one that rank 0 sends."""
        data = tensor.view(-1).view(torch.uint8)
        self._run(data, lambda backend: backend.recv([data], 0, 0))

    def _run(self, tensor: torch.Tensor, start: Callable[[Any], Any]) -> None:
        if self._is_alone or not tensor.numel():
            return
        if self._backend is None:
            raise CollectiveError("the ranks are not connected")
        try:
            start(self._backend).wait()
            return
        except RuntimeError as error:
            reason = str(error)
        # The error's traceback would keep the back end, and with it the connections.
        raise CollectiveError(reason)
