"""All that is replaced in kvgrove: where it starts a thread, blocks, or reads a clock or a file."""

import asyncio
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from tests.simulation.machine import Executor, Loop
from tests.simulation.model import read_adapter


@contextmanager
def simulated(machine):
    def executor(*paces_s):
        pace_s = machine.rng.choice(paces_s)
        return lambda *_, **__: Executor(machine, pace_s)

    stand_ins = {
        "runner.executor.WorkerThread": executor(1e-4, 5e-4),
        "storage.transfers.WorkerThread": executor(1e-6, 2e-4, 3e-3),
        "stores.client.StoreClient._started_loop": lambda link: _loop_of(link, machine),
        "connector.worker.ConnectorGuard.wait": lambda guard, *call: guard.tell(*call),
        "storage.transfers._wait_for_release": lambda lock: machine.wait(
            [SimpleNamespace(done=lambda: not lock.locked())]
        ),
        "stores.client.wait": machine.wait,
        "stores.client.time": machine,
        "cache.store_io.time": machine,
        "lora.manager.PeftCacheManager._read": lambda _, folder, saved_names: read_adapter(folder),
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(f"kvgrove.{name}", stand_in))
        yield


def _loop_of(link, machine):
    """Start a store's loop, which ends as one under `asyncio.Runner` does."""

    async def serve():
        await link._close_when_told()
        others = [task for task in loop.tasks if task is not asyncio.current_task()]
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def end(_):
        loop.has_ended = True
        link._closed.set_result(None)

    if link._loop is None:
        loop = link._loop = Loop(machine, machine.rng.choice([1e-6, 1e-4]))
        loop.create_task(serve()).add_done_callback(end)
    return link._loop
