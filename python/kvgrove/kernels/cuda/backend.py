"""The CUDA back end. It runs a program only once that has passed a self-check on the device.

The first use of a program in a process loads it, checks it, and so waits for the device. Threads
that get there together may each do so, which is harmless.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from kvgrove.errors import DeviceError, InvalidArgumentError
from kvgrove.kernels.backend import DTYPES, FP8, Pages
from kvgrove.kernels.cuda.driver import Gpu, Library, open_gpu
from kvgrove.kernels.cuda.launch import Launcher, MoveLauncher
from kvgrove.kernels.cuda.programs import (
    PAGES,
    PLAIN,
    SAMPLER,
    Program,
    Shape,
    Tiling,
    fused_layer,
    quantizer,
)
from kvgrove.kernels.cuda.self_check import (
    Backend,
    check_attention,
    check_determinism,
    check_fused_layer,
    check_mover,
    check_quantizer,
    check_slots,
)

_FIRST_MMA_ARCHITECTURE = 80


class CudaKernels(Launcher):
    """Implements `Kernels` for pages on a CUDA device. `dtype` is by default the pages'."""

    def __init__(self, pages: Sequence[Pages], dtype: torch.dtype | None = None) -> None:
        stored = {p.data.dtype for p in pages}
        dtype = dtype or pages[0].data.dtype
        if dtype not in DTYPES or stored not in ({dtype}, {FP8}):
            raise InvalidArgumentError(f"pages of {stored} cannot serve Q, K and V of {dtype}")
        if heads := [p.num_heads for p in pages if p.is_latent and p.num_heads != 1]:
            raise InvalidArgumentError(f"a latent has one head, not {heads[0]}")
        gpu = open_gpu(pages[0].data.device)
        super().__init__(gpu, _Checked(gpu), pages, dtype)


class CudaMover(MoveLauncher):
    """Implements `Mover` for planes on a CUDA device."""

    def __init__(self, planes: Sequence[torch.Tensor]) -> None:
        gpu = open_gpu(planes[0].device)
        super().__init__(gpu, planes, _checked_pages(gpu))


def load_sampler(
    device: torch.device, self_check: Callable[[Gpu, Library], None]
) -> tuple[Gpu, Library]:
    """Return the sampling program. Its caller brings the self-check, as it has the reference."""
    gpu = open_gpu(device)
    return gpu, _checked_sampler(gpu, self_check)


@dataclass(frozen=True, slots=True)
class _Unchecked:
    """The `Libraries` that the self-checks run."""

    gpu: Gpu
    tiling: Tiling = PLAIN

    def pages(self) -> Library:
        return _load(self.gpu, PAGES)

    def quantizer(self, dtype: torch.dtype) -> Library:
        return _load(self.gpu, quantizer(dtype))

    def fused_layer(self, dtype: torch.dtype, is_fp8: bool) -> Library:
        return _load(self.gpu, fused_layer(dtype, is_fp8))

    def attention(self, shape: Shape) -> tuple[Library, Tiling]:
        return _load(self.gpu, shape.program(self.tiling)), self.tiling


@dataclass(frozen=True, slots=True)
class _Checked:
    """The `Libraries` that users run."""

    gpu: Gpu

    def pages(self) -> Library:
        return _checked_pages(self.gpu)

    def quantizer(self, dtype: torch.dtype) -> Library:
        return _checked_quantizer(self.gpu, dtype)

    def fused_layer(self, dtype: torch.dtype, is_fp8: bool) -> Library:
        return _checked_fused_layer(self.gpu, dtype, is_fp8)

    def attention(self, shape: Shape) -> tuple[Library, Tiling]:
        return _checked_attention(self.gpu, shape)


@functools.cache
def _load(gpu: Gpu, program: Program) -> Library:
    return gpu.load(program)


@contextlib.contextmanager
def _checking(gpu: Gpu, tiling: Tiling = PLAIN) -> Iterator[Backend]:
    """Give a self-check its back end, and report a kernel's fault as the end of the device."""
    try:
        yield functools.partial(Launcher, gpu, _Unchecked(gpu, tiling))
    except (DeviceError, RuntimeError):  # torch may be the first to meet the fault.
        gpu.require_alive()
        raise


@functools.cache
def _checked_pages(gpu: Gpu) -> Library:
    library = _load(gpu, PAGES)
    with _checking(gpu) as backend:
        check_mover(lambda planes: MoveLauncher(gpu, planes, library), gpu.device)
        check_slots(backend, gpu.device)
    return library


@functools.cache
def _checked_quantizer(gpu: Gpu, dtype: torch.dtype) -> Library:
    with _checking(gpu) as backend:
        check_quantizer(backend, gpu.device, dtype)
    return _load(gpu, quantizer(dtype))


@functools.cache
def _checked_fused_layer(gpu: Gpu, dtype: torch.dtype, is_fp8: bool) -> Library:
    with _checking(gpu) as backend:
        check_fused_layer(backend, gpu.device, dtype, is_fp8)
    return _load(gpu, fused_layer(dtype, is_fp8))


@functools.cache
def _checked_sampler(gpu: Gpu, self_check: Callable[[Gpu, Library], None]) -> Library:
    library = _load(gpu, SAMPLER)
    with _checking(gpu):
        self_check(gpu, library)
    return library


@functools.cache
def _checked_attention(gpu: Gpu, shape: Shape) -> tuple[Library, Tiling]:
    """Prefer tensor cores, where they take the shape and the GPU has the shared memory."""
    tiling = shape.tensor_tiling()
    if tiling is None or any(
        kernel.shared_bytes > gpu.max_shared_bytes for kernel in shape.program(tiling).kernels
    ):
        return _checked_tiling(gpu, shape, PLAIN)
    if shape.is_deterministic:  # A fallback would change the bits that `arithmetic` stands for.
        has_instructions = int(gpu.architecture.removeprefix("sm_")) >= _FIRST_MMA_ARCHITECTURE
        return _checked_tiling(gpu, shape, tiling if has_instructions else PLAIN)
    try:
        return _checked_tiling(gpu, shape, tiling)
    except DeviceError as error:
        gpu.require_alive()  # After a fault, the plain kernels cannot run either.
        plain = _checked_tiling(gpu, shape, PLAIN)
        text = f"attention does without tensor cores, so it will be slow: {error}"
        warnings.warn(text, RuntimeWarning, stacklevel=1)
        return plain


def _checked_tiling(gpu: Gpu, shape: Shape, tiling: Tiling) -> tuple[Library, Tiling]:
    with _checking(gpu, tiling) as backend:
        check_attention(backend, gpu.device, shape, tiling)
        if shape.is_deterministic:
            check_determinism(backend, gpu.device, shape, tiling)
    return _load(gpu, shape.program(tiling)), tiling
