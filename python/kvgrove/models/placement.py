"""Choose and check a model's device and dtype."""

import platform

import torch

from kvgrove.errors import ArgumentTypeError, DeviceError, InvalidArgumentError
from kvgrove.kernels.interface import DTYPES

_DTYPES_BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}


def choose_device(device: torch.device | str | None) -> torch.device:
    """Return `device` as tensors report it. None is CUDA if there is a GPU, or else the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if not isinstance(device, torch.device | str):
        raise ArgumentTypeError(f"device must be a torch.device or a str, not {device!r}")
    try:
        device = torch.device(device)
    except RuntimeError:
        raise InvalidArgumentError(f"{device!r} is not a device") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise InvalidArgumentError(f"a model runs on cpu or cuda, not on {device}")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise DeviceError(f"cannot use {device}: torch finds {count} CUDA devices")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def choose_dtype(dtype: torch.dtype | str | None, device: torch.device) -> torch.dtype:
    """Return `dtype`. None is bfloat16 where `device` computes in it natively, or else float32."""
    if dtype is None:
        return torch.bfloat16 if _has_native_bfloat16(device) else torch.float32
    if not isinstance(dtype, torch.dtype | str):
        raise ArgumentTypeError(f"dtype must be a torch.dtype or a str, not {dtype!r}")
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES_BY_NAME:
        raise InvalidArgumentError(f"dtype must be one of {', '.join(_DTYPES_BY_NAME)}, not {name}")
    return _DTYPES_BY_NAME[name]


def _has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if platform.machine() == "aarch64" and torch.backends.mkldnn.is_available():
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    # On x86, oneDNN also claims support where it only emulates the type.
    return torch.cpu._is_avx512_bf16_supported()
