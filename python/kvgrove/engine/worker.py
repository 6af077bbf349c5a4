"""The one thread that runs the model, and waiting that a cancellation cannot cut short."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import anyio

T = TypeVar("T")


async def join(future: "asyncio.Future[T]") -> T:
    """Wait for a future to end, and only then let a cancellation through.

    anyio's shield holds against anyio's cancellation alone. asyncio's own cuts through it.
    """
    cancellation = None
    with anyio.CancelScope(shield=True):
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as error:
                cancellation = error
    if cancellation:
        if not future.cancelled():
            future.exception()  # Marks it as seen.
        raise cancellation
    return future.result()


class Worker:
    """Runs functions off the event loop, one at a time.

    It is always the same thread, because OpenMP keeps a pool of threads for each that calls it.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="kvgrove")

    async def run(self, function: Callable[[], T]) -> T:
        """Return what `function` returns. Even when cancelled, it waits for the function to end."""
        return await join(asyncio.wrap_future(self._executor.submit(function)))

    def close(self) -> None:
        self._executor.shutdown()
