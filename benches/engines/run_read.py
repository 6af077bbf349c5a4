"""No engine, but a bound for one: each step only reads as many bytes as the weights have.

The bytes lie in huge pages. The option `by` names the reduction of torch that reads them.
"""

import mmap
import time
from pathlib import Path

import torch

from benches.engines.jobs import Job, Timing, serve, settings


def main() -> None:
    given = settings()
    torch.set_num_threads(given.threads)
    size = sum(file.stat().st_size for file in Path(given.model).glob("*.safetensors"))
    if given.is_int8:  # 32 weights of two bytes become 32 bytes and a scale of two.
        size = size * 34 // 64
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    weights = torch.frombuffer(memory, dtype=torch.float32, count=len(memory) // 4).fill_(1)
    read = getattr(weights, given.options["by"])

    def run(job: Job) -> Timing:
        start_s = time.perf_counter()
        for _ in range(job.new_tokens - 1):
            read()
        return Timing(0, time.perf_counter() - start_s, [])

    serve(run)


if __name__ == "__main__":
    main()
