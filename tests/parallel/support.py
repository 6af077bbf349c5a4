"""What the tests of tensor parallelism share. The other ranks import some of it by name."""

import gc
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch

import kvgrove as kg

ROOT = Path(__file__).parents[2]
SIZE = int(os.environ.get("WORLD_SIZE", "2"))
"""The number of ranks: torchrun's, if it has started this process."""


def new_llm(model, size=SIZE, cache=None, **options):
    config = kg.CacheConfig(**{"max_tokens": 2048} | (cache or {}))
    return kg.LLM.from_pretrained(
        model, tensor_parallel_size=size, cache=config, **{"dtype": "float32"} | options
    )


def tokens_of(llm, prompts, decoding, **options):
    results = llm.generate(prompts, decoding, progress=False, **options)
    return [[output.token_ids for output in result.outputs] for result in results]


def python(*arguments, **options):
    """Start an interpreter that imports what this one does."""
    path = os.pathsep.join([str(ROOT), str(Path(kg.__file__).parents[1])])
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=ROOT, env=environment, text=True, stdout=subprocess.PIPE, **options
    )


def pytest_under_torchrun(size, *arguments):
    """Run tests whose engines all join one set of ranks, which spares each their start."""
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={size}"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    options = "-q", "-p", "no:cacheprovider", *arguments
    with python(
        *torchrun, "tests/parallel/launcher.py", *options, stderr=subprocess.STDOUT
    ) as process:
        try:
            output = process.communicate(timeout=3000)[0]
        finally:
            process.terminate()
    assert process.returncode == 0, output
    assert " passed" in output, output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def has_ended(pid, timeout_s=60):
    """Wait for a process that need not be a child of this one."""
    deadline = time.monotonic() + timeout_s
    try:
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
    except psutil.NoSuchProcess:
        pass
    return True


class Ranks(kg.KVConnector):
    """Moves nothing, and lets a test run a function on each rank."""

    supports_overlap = True

    def register_ranks(self, ranks):
        self.run = ranks.run
        self.pools = ranks


def process_id(_pool):
    return os.getpid()


def weight_bytes(_pool=None):
    """Count the bytes of all parameters in this process that have any."""
    gc.collect()
    weights = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    weights = [each for each in weights if isinstance(each, torch.nn.Parameter)]
    return sum(each.nbytes for each in weights if not each.is_meta and _has_elements(each))


def _has_elements(weight):
    """A placeholder has one, and a packed weight keeps them elsewhere."""
    return type(weight) is not torch.nn.Parameter or any(weight.stride())


def kv_bytes(pool):
    return sum(plane.nbytes for plane in pool.blocks.tensors)


def fail_on_length(pool, rank, length):
    """Have one rank's second MLP raise in each step with so many tokens or more, until undone."""
    calls = []

    def check(module, inputs):
        if type(module).__name__.endswith("MLP") and inputs[0].shape[1] >= length:
            calls.append(module)
            if len(calls) % 2 == 0:
                raise torch.OutOfMemoryError(f"no room on rank {rank}")

    if pool.rank == rank:
        pool.attachments["hook"] = torch.nn.modules.module.register_module_forward_pre_hook(check)


def hang(pool, rank):
    """Have one rank's next step sleep, while its process lives on."""
    if pool.rank == rank:
        torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: time.sleep(600))


def undo(pool):
    if hook := pool.attachments.pop("hook", None):
        hook.remove()
