"""One GPU, used as torch uses it: its primary context, and the calling thread's current stream."""

import contextlib
import functools
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from ctypes import Structure
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.errors import DeviceError, InvalidArgumentError
from kvgrove.kernels.backend import is_capturing
from kvgrove.kernels.cuda.compiler import build, call
from kvgrove.kernels.cuda.programs import Kernel, Program
from kvgrove.utils import needing

with needing("cuda"):
    from cuda.bindings import driver

Library = Mapping[str, object]
"""The driver's handles of a program's kernels, by name."""

_UPLOAD_ALIGNMENT_BYTES = 16

_LEGACY_STREAM = driver.CU_STREAM_LEGACY
"""torch's default stream, which it calls 0. cuda-python can be set to take 0 for another."""


@dataclass(slots=True)
class Upload:
    """Host arrays on their way to the device. They stay there while this object lives."""

    tensors: Mapping[str, torch.Tensor]
    """Each array, or its bytes."""

    buffer: torch.Tensor
    stream: torch.cuda.Stream
    """A stream on which they have arrived before any later work."""

    is_fixed: bool = False
    """Whether the addresses outlive this object, so that a graph may hold on to them."""

    @property
    def addresses(self) -> dict[str, int]:
        return {name: tensor.data_ptr() for name, tensor in self.tensors.items()}

    def use_on(self, stream: torch.cuda.Stream) -> None:
        """Make another stream wait for the arrays, and torch's allocator for that stream."""
        if stream.cuda_stream != self.stream.cuda_stream:
            stream.wait_stream(self.stream)
            self.buffer.record_stream(stream)
            self.stream = stream


class Gpu:
    """Loads and launches kernels. Any thread may call it, and no launch waits for one."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        call(driver.cuInit, 0)
        self._handle = call(driver.cuDeviceGet, device.index or 0)
        names = driver.CUdevice_attribute
        major, minor, multiprocessors, shared_bytes = (
            call(driver.cuDeviceGetAttribute, name, self._handle)
            for name in (
                names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                names.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                names.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )
        )
        self.architecture = f"sm_{major}{minor}"
        self.multiprocessors: int = multiprocessors
        self.max_shared_bytes: int = shared_bytes
        self._context = call(driver.cuDevicePrimaryCtxRetain, self._handle)
        self._to_unpin = deque[tuple[int, object, int]]()

    def load(self, program: Program) -> Library:
        """Compile a program, or find it on disk, and load it for the life of the process."""
        cubin = build(program.text, self.architecture, program.options)
        with self.as_current():
            library = call(driver.cuLibraryLoadData, cubin, [], [], 0, [], [], 0)
            return {kernel.name: self._find(library, kernel) for kernel in program.kernels}

    def upload(self, **arrays: NDArray[Any]) -> Upload:
        """Send contiguous arrays in one copy, which torch's pinned allocator sees to its end."""
        _refuse_capture()
        self._unpin_pending()
        spans, size = {}, 0
        for name, array in arrays.items():
            spans[name] = slice(size, size + array.nbytes)
            size += array.nbytes + -array.nbytes % _UPLOAD_ALIGNMENT_BYTES
        pinned = self._pinned(size)
        host = pinned.numpy()
        for name, array in arrays.items():
            host[spans[name]] = array.ravel().view(np.uint8)
        buffer = pinned.to(self.device, non_blocking=True)
        tensors = {name: buffer[span] for name, span in spans.items()}
        return Upload(tensors, buffer, self.current_stream())

    def adopt(self, tensors: Mapping[str, torch.Tensor]) -> Upload:
        """Describe views of one lasting buffer, which the current stream has just filled."""
        stream, buffer = self.current_stream(), next(iter(tensors.values()))
        self.keep_for(stream, buffer)
        return Upload(tensors, buffer, stream, is_fixed=True)

    def launch(
        self,
        library: Library,
        grids: Mapping[Kernel, int],
        arguments: Structure,
        upload: Upload | None = None,
    ) -> None:
        """Queue kernels in order, each on so many thread blocks. `arguments` refer to `upload`."""
        stream = self.current_stream()
        if upload is not None:
            if not upload.is_fixed:
                _refuse_capture()
            if not is_capturing():
                upload.use_on(stream)
        with self.as_current():
            for kernel, thread_blocks in grids.items():
                if thread_blocks:
                    call(
                        driver.cuLaunchKernel,
                        library[kernel.name],
                        *(thread_blocks, 1, 1),
                        *(kernel.threads, 1, 1),
                        kernel.shared_bytes,
                        stream.cuda_stream or _LEGACY_STREAM,
                        ((arguments,), (None,)),  # A struct is its own type.
                        0,
                    )

    def pin(self, address: int, size_bytes: int) -> None:
        """Lock host pages, so that copies with them need not wait."""
        self._unpin_pending()
        # Through the runtime, a refusal would linger and fail torch's next kernel.
        with self._beside_captures():
            call(driver.cuMemHostRegister, address, size_bytes, driver.CU_MEMHOSTREGISTER_PORTABLE)

    def unpin(self, address: int, mapping: object, stream: torch.cuda.Stream) -> None:
        """Undo `pin` once `stream` has finished its copies, and keep `mapping` alive until then.

        A finalizer may call this at any time. If the thread is capturing a graph or the driver
        refuses, the pages stay mapped and locked, and the next upload or `pin` tries again.
        """
        self._to_unpin.append((address, mapping, stream.cuda_stream or _LEGACY_STREAM))
        self._unpin_pending()

    def require_alive(self) -> None:
        """Raise `DeviceError` if a kernel has faulted. This waits for the current stream."""
        try:
            with self._beside_captures():
                call(
                    driver.cuStreamSynchronize, self.current_stream().cuda_stream or _LEGACY_STREAM
                )
        except DeviceError as error:
            raise DeviceError(
                f"{self.device} has failed, and only a new process can use it again: {error}"
            ) from error

    def current_stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self.device)

    def keep_for(self, stream: torch.cuda.Stream, tensor: torch.Tensor) -> None:
        """Stop torch from reusing a tensor's memory, once freed, until `stream` is done."""
        tensor.record_stream(stream)

    def _find(self, library: object, kernel: Kernel) -> object:
        handle = call(driver.cuLibraryGetKernel, library, kernel.name.encode())
        if kernel.shared_bytes:  # Unless it asks, a kernel gets at most 48 KiB.
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(driver.cuKernelSetAttribute, limit, kernel.shared_bytes, handle, self._handle)
        return handle

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        """Have the calling thread's calls of the driver go to this GPU."""
        # A new thread has no context, and any other may have that of another device. It gets its
        # own back, because that is what torch takes for the thread's current device.
        call(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            call(driver.cuCtxPopCurrent)

    @contextlib.contextmanager
    def _beside_captures(self) -> Iterator[None]:
        """Permit calls that would otherwise fail during another thread's capture, and break it."""
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self.as_current():
            mode = call(driver.cuThreadExchangeStreamCaptureMode, relaxed)
            try:
                yield
            finally:
                call(driver.cuThreadExchangeStreamCaptureMode, mode)

    def _unpin_pending(self) -> None:
        # A finalizer can interrupt this loop on its own thread, so the loop takes no lock.
        with contextlib.suppress(IndexError):
            while self._to_unpin and not is_capturing():
                address, _, stream = pending = self._to_unpin.popleft()
                try:
                    with self._beside_captures():
                        # A wait for the whole context would break a capture in any mode.
                        call(driver.cuStreamSynchronize, stream)
                        call(driver.cuMemHostUnregister, address)
                except DeviceError:
                    self._to_unpin.append(pending)
                    return

    def _pinned(self, size_bytes: int) -> torch.Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)


def _refuse_capture() -> None:
    if is_capturing():
        raise InvalidArgumentError(
            "a CUDA graph can capture only a step that was prepared with `pad_to`, and has one "
            "token in each row, no beams and no recurrent layers"
        )


@functools.cache
def open_gpu(device: torch.device) -> Gpu:
    return Gpu(device)


class StreamSerializer:
    """Runs one pool's kernels in call order, by making each stream wait for the last one used."""

    def __init__(self, gpu: Gpu, tensors: Sequence[torch.Tensor]) -> None:
        self._gpu = gpu
        self._tensors = tuple(tensors)
        self._last_stream = gpu.current_stream()  # The caller has just zeroed the pool on it.
        self._lock = threading.Lock()

    def launch(
        self, library: Library, grids: Mapping[Kernel, int], arguments: Structure, upload: Upload
    ) -> None:
        """Queue kernels behind all the earlier work on the pool."""
        # A wait covers only what has been queued, so no thread may come between the two.
        with self._lock:
            self._switch()
            self._gpu.launch(library, grids, arguments, upload)

    def catch_up(self) -> None:
        """Make the current stream the last one used, for work that is queued by other means."""
        with self._lock:
            self._switch()

    def _switch(self) -> None:
        stream = self._gpu.current_stream()
        # A capture runs nothing, and must not wait for work outside it.
        if stream.cuda_stream != self._last_stream.cuda_stream and not is_capturing():
            stream.wait_stream(self._last_stream)
            for tensor in self._tensors:
                self._gpu.keep_for(stream, tensor)
            self._last_stream = stream


_serializers = weakref.WeakValueDictionary[tuple[Gpu, torch.UntypedStorage], StreamSerializer]()


def serializer_for(gpu: Gpu, tensors: Sequence[torch.Tensor]) -> StreamSerializer:
    """Return the serializer of the pool that the tensors view. Its kernels and mover share it."""
    key = gpu, tensors[0].untyped_storage()
    return _serializers.setdefault(key, StreamSerializer(gpu, tensors))
