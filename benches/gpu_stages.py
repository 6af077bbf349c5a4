"""What each stage of `benches.gpu` does: `python -m benches.gpu_stages STAGE DEVICE REPORT`.

A stage is a list of parts. A part gives sentences and rows of a table, and raises if an answer is
wrong. The sides of a comparison take turns, and each keeps its best time.
"""

import asyncio
import faulthandler
import gc
import inspect
import os
import platform
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, TypeAlias

import torch

import kvgrove as kg
from benches import gpu_attention, gpu_checks, gpu_copies, gpu_engine
from benches.gpu import NO_DEVICE, append
from benches.gpu_timing import Timer, rate
from benches.table import HEADER, Row, line
from kvgrove.storage.memory import free_bytes

Part: TypeAlias = partial[Any]
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def machine(timer: Timer) -> Iterator[Part]:
    yield partial(_describe, timer)


def self_checks(timer: Timer) -> Iterator[Part]:
    check, llama = partial(gpu_checks.self_check, timer.device), kg.Attention(2, 128)
    yield partial(check, llama, 4, BF16)
    yield partial(gpu_checks.sampling, timer.device)
    yield partial(check, llama, 8, BF16)
    yield partial(check, llama, 4, BF16, FP8)
    yield partial(check, kg.Attention(2, 64, window=128), 1, torch.float16)
    yield partial(check, kg.Attention(2, 64), 2, torch.float32)
    yield partial(check, kg.Latent(576, 512), 16, BF16)


def parity(timer: Timer) -> Iterator[Part]:
    compare = partial(gpu_checks.parity, timer.device, _size(timer, 100, 8), "llama")
    yield partial(compare, BF16, num_attention_heads=8, head_dim=128)
    yield partial(compare, torch.float32, speculative=kg.NGramDraft())


def models(timer: Timer) -> Iterator[Part]:
    compare = partial(gpu_checks.parity, timer.device, _size(timer, 100, 8))
    yield partial(compare, "gemma2", BF16)
    yield partial(compare, "qwen2_moe", torch.float16)
    yield partial(compare, "deepseek_v3", torch.float32)
    yield partial(compare, "qwen3_next", torch.float32)
    yield partial(compare, "gpt2", torch.float32)


def decode(timer: Timer) -> Iterator[Part]:
    batch, context, steps = _size(timer, (64, 1024, 64), (3, 20, 4))
    yield partial(gpu_engine.decode_steps, timer, batch, context, steps)


def attention(timer: Timer) -> Iterator[Part]:
    def tokens(count: int) -> int:
        return _size(timer, count, count // 512 + 2)

    batch = _size(timer, 64 if free_bytes(timer.device) > 12e9 else 16, 2)
    for group, kv_dtype in (4, None), (8, None), (1, None), (4, FP8):
        yield partial(gpu_attention.decode, timer, batch, tokens(8192), group, kv_dtype)
    for cached, new in (0, 4096), (0, 16_384), (8192, 2048):
        yield partial(gpu_attention.prefill, timer, cached and tokens(cached), tokens(new))
    yield partial(gpu_attention.decode, timer, max(1, batch // 8), tokens(32_768), 4, None)
    yield partial(gpu_attention.decode, timer, batch * 4, tokens(1024), 4, None)
    yield partial(gpu_attention.shared_prompt, timer, *_size(timer, (64, 4096), (8, 32)))


def deterministic(timer: Timer) -> Iterator[Part]:
    real = (1, 4096, 4096), (1, 8192, 64), (64, 1024, 1), (1, 1024, 1), (1, 32_768, 1)
    for sizes in _size(timer, real, [(1, 9, 9), (2, 20, 1)]):
        yield partial(gpu_attention.deterministic, timer, *sizes)


def transfers(timer: Timer) -> Iterator[Part]:
    yield partial(gpu_copies.host_transfers, timer, _size(timer, 512, 2))
    yield partial(gpu_copies.block_copies, timer, _size(timer, 512, 2))


def beams(timer: Timer) -> Iterator[Part]:
    yield partial(gpu_engine.beams, timer, *_size(timer, (256, 1000, 32), (4, 20, 3)))


def pool(timer: Timer) -> Iterator[Part]:
    small = kg.SchedulerConfig(max_batch_size=3, max_step_tokens=24)
    yield partial(gpu_engine.default_pool, timer, _size(timer, kg.SchedulerConfig(), small))


def generation(timer: Timer) -> Iterator[Part]:
    yield partial(gpu_engine.generation, timer, *_size(timer, ([1, 64], 128, 64), ([2], 5, 4)))


STAGES: dict[str, Callable[[Timer], Iterator[Part]]] = {
    stage.__name__.replace("_", "-"): stage
    for stage in (
        *(machine, self_checks, parity, decode, attention),
        *(transfers, beams, pool, deterministic, models, generation),
    )
}


def _size(timer: Timer, real: Any, tiny: Any) -> Any:
    return real if timer.device.type == "cuda" else tiny


def _describe(timer: Timer) -> Iterator[str]:
    versions = [f"Python {platform.python_version()}"]
    for name in "kvgrove", "torch", "transformers", "cuda-bindings":
        found = next(metadata.distributions(name=name), None)
        versions.append(f"{name} {found.version if found else 'not installed'}")
    yield f"{', '.join(versions)}. kvgrove is imported from {Path(kg.__file__).parent}."
    yield f"The host has {os.cpu_count()} {platform.machine()} cores."
    if timer.device.type != "cuda":
        yield "**This is a rehearsal on the CPU, at tiny sizes. Its figures mean nothing.**"
    else:
        card = torch.cuda.get_device_properties(timer.device)
        free, total = torch.cuda.mem_get_info(timer.device)
        yield (
            f"{card.name}, sm_{card.major}{card.minor}, {card.multi_processor_count} "
            f"multiprocessors, {free / 1e9:.1f} of {total / 1e9:.1f} GB free. torch was built for "
            f"CUDA {torch.version.cuda}."
        )
    yield f"A copy on the device reads and writes {rate(timer.copy_bytes_per_s)}."
    yield "The targets are for an H100 and a model of Llama 3 8B's shape, in bfloat16."


async def run(name: str, device: torch.device, report: Path) -> bool:
    """Add a stage's results to the report as they come. Return whether no part has failed."""
    timer = Timer(device, *((3, 20) if device.type == "cuda" else (1, 1)))
    has_passed, is_in_table = True, False

    def write(result: str | Row) -> None:
        nonlocal is_in_table
        if isinstance(result, Row):
            append(report, f"{line(result)}\n" if is_in_table else f"\n{HEADER}\n{line(result)}\n")
        else:
            append(report, f"\n- {result}\n" if is_in_table else f"- {result}\n")
        is_in_table = isinstance(result, Row)

    for part in STAGES[name](timer):
        torch.manual_seed(0)
        try:
            if inspect.isasyncgen(results := part()):
                async for result in results:
                    write(result)
            else:
                for result in results:
                    write(result)
        except Exception as error:
            traceback.print_exc()
            sizes = ", ".join(str(value) for value in part.args[1:])
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            write(f"**Failed:** `{part.func.__name__}({sizes})`: {reason}")
            has_passed = False
        if device.type == "cuda":  # A traceback may hold on to the memory that the next part needs.
            gc.collect()
    return has_passed


def main() -> None:
    faulthandler.register(signal.SIGUSR1)
    name, device, report = sys.argv[1], torch.device(sys.argv[2]), Path(sys.argv[3])
    if device.type == "cuda":
        if not torch.cuda.is_available():
            print(f"This needs a CUDA GPU, and torch {torch.__version__} sees none.")
            sys.exit(NO_DEVICE)
        device = torch.device("cuda", device.index or 0)
        torch.cuda.set_device(device)
    sys.exit(0 if asyncio.run(run(name, device, report)) else 1)


if __name__ == "__main__":
    main()
