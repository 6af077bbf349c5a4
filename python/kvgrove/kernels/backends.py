"""The choice of a back end."""

from collections.abc import Sequence

from kvgrove.kernels.cpu import CpuKernels
from kvgrove.kernels.interface import Kernels, Pages


def kernels_for(pages: Sequence[Pages]) -> Kernels:
    """Return the kernels of the device that the pages lie on."""
    if pages[0].data.is_cuda:
        from kvgrove.kernels.cuda.backend import CudaKernels  # It needs the `cuda` extra.

        return CudaKernels(pages)
    return CpuKernels(pages)
