"""Compiles programs with NVRTC, and keeps the results on disk.

A cache file is named by a digest of all that decides the machine code, and holds that code behind
a digest of its own. It appears by a rename, so readers never see half of one. Whatever goes wrong
with the cache costs a compilation and nothing more.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kvgrove.errors import DeviceError
from kvgrove.utils import needing

with needing("cuda"):
    from cuda.bindings import nvrtc
    from cuda.pathfinder import find_nvidia_header_directory

SOURCES = Path(__file__).parent / "sources"
"""A folder in a wheel, and a link to cuda/ in a checkout."""

_DIGEST_BYTES = hashlib.sha256().digest_size


def call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """Call the driver or NVRTC. Return the one result, or a list of any other number."""
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # The library is missing, or too old to have the function.
        raise DeviceError(f"{function.__name__} is not available: {error}") from error
    if int(status) != 0:
        raise DeviceError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def build(text: str, architecture: str, more_options: Sequence[str] = ()) -> bytes:
    """Return the machine code of a program for an architecture such as "sm_90"."""
    options = [*options_for(architecture), *more_options]
    identity = (text, _read_sources(), options, version())
    path = _cache_folder() / f"{hashlib.sha256(repr(identity).encode()).hexdigest()}.cubin"
    cubin = _read_cached(path)
    if cubin is None:
        cubin, _ = run_nvrtc(text, options)
        _write_cached(path, cubin)
    return cubin


def version() -> str:
    return "{}.{}".format(*call(nvrtc.nvrtcVersion))


def options_for(architecture: str) -> list[str]:
    headers = find_nvidia_header_directory("cudart")
    if headers is None:
        raise DeviceError(
            "cuda_fp16.h was not found. Install a CUDA build of torch, which brings it, or run: "
            "pip install 'cuda-toolkit[nvrtc,cudart]==13.*'"
        )
    return [f"--gpu-architecture={architecture}", "--std=c++17", f"--include-path={headers}"]


def run_nvrtc(text: str, options: Sequence[str]) -> tuple[bytes, str]:
    """Return a program's machine code, and the compiler's log."""
    sources = _read_sources()
    contents, names = list(sources.values()), list(sources)
    program = call(nvrtc.nvrtcCreateProgram, text.encode(), b"kvgrove", len(names), contents, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(os.fsencode, options)])
        log = bytearray(call(nvrtc.nvrtcGetProgramLogSize, program))
        call(nvrtc.nvrtcGetProgramLog, program, log)
        message = log.rstrip(b"\0").decode(errors="replace")
        if int(status) != 0:
            raise DeviceError(f"the CUDA kernels do not compile ({status.name}):\n{message}")
        cubin = bytearray(call(nvrtc.nvrtcGetCUBINSize, program))
        call(nvrtc.nvrtcGetCUBIN, program, cubin)
        return bytes(cubin), message
    finally:
        call(nvrtc.nvrtcDestroyProgram, program)


def _read_sources() -> dict[bytes, bytes]:
    return {path.name.encode(): path.read_bytes() for path in sorted(SOURCES.glob("*.cu*"))}


def _cache_folder() -> Path:
    # Unlike `Path.home`, this does not raise for a user who has no home.
    default = os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("XDG_CACHE_HOME") or default, "kvgrove", "cuda")


def _read_cached(path: Path) -> bytes | None:
    try:
        record = path.read_bytes()
    except OSError:
        return None
    digest, cubin = record[:_DIGEST_BYTES], record[_DIGEST_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == digest else None


def _write_cached(path: Path, cubin: bytes) -> None:
    if not path.is_absolute():  # No home: leave the working directory alone.
        return
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
            draft.replace(path)
