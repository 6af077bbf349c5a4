"""Devices, and their memory."""

import mmap
import os
import re
from contextlib import suppress
from pathlib import Path

import torch

from kvgrove.errors import DeviceError, InvalidArgumentError

_HUGE_PAGE_BYTES = 2 << 20


def resolve_device(device: str | torch.device) -> torch.device:
    """Return the device as its tensors report it, if it is there and kvgrove runs on it."""
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError):
        resolved = None
    if resolved is None or resolved.type not in ("cpu", "cuda", "meta"):
        raise InvalidArgumentError(f'device must be "cpu", "cuda" or "meta", not {device!r}')
    if resolved.type != "cuda":
        return torch.device(resolved.type)
    count = torch.cuda.device_count()
    if (resolved.index or 0) >= count:
        raise DeviceError(f"there is no device {resolved}: torch sees {count} CUDA devices")
    index: int | None = resolved.index
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def free_bytes(device: torch.device) -> int:
    """Return the memory that a pool could take now."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    limits = [_host_bytes()]
    with suppress(OSError):
        found = re.findall(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
        limits += [int(kibibytes) * 1024 for kibibytes in found]
    with suppress(OSError, ValueError):  # A container's limit, which reads "max" if there is none.
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def allocate(size_bytes: int, device: torch.device) -> torch.Tensor:
    """Return zeroed bytes. On the host they take memory only once they are written."""
    refusal = f"cannot allocate {size_bytes:,} bytes for the KV pool on {device}"
    if device.type == "cpu" and size_bytes > _host_bytes():
        raise DeviceError(f"{refusal}: the machine has {_host_bytes():,}")
    try:
        if device.type == "cuda":
            return torch.zeros(size_bytes, dtype=torch.uint8, device=device)
        region = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, torch.OutOfMemoryError) as error:
        raise DeviceError(f"{refusal}: {error}") from error
    # Attention jumps from block to block, and with small pages each jump misses the TLB.
    if size_bytes >= _HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)


def _host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
