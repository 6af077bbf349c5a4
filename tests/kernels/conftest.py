"""The back end under test."""

import pytest

from kvgrove.kernels.cpu import CpuKernels


@pytest.fixture
def kernels():
    """Make a back end from the `Pages` of every layer."""
    return CpuKernels
