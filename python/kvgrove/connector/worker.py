"""The runner's half of a connector: the calls around a forward pass, and around each layer."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from queue import SimpleQueue
from typing import Any, Literal, TypeAlias, TypeVar

import torch

from kvgrove import checks
from kvgrove.batch import ConnectorMetadata
from kvgrove.cache.forward import ForwardStep
from kvgrove.cache.metadata import AttentionMetadata
from kvgrove.connector.base import KVConnector
from kvgrove.connector.ranks import RankPools
from kvgrove.errors import InvalidArgumentError
from kvgrove.layers import Recurrent
from kvgrove.storage.pool import KVPool

T = TypeVar("T")

TransferKey: TypeAlias = tuple[Literal["save", "load"], int]
"""The direction of an asynchronous transfer, and its request's id."""

_log = logging.getLogger("kvgrove")


class LoadFailed(Exception):
    """A pass has read tokens that failed to load. It is run again, and computes them."""


class ConnectorGuard:
    """Makes the calls to a connector, so that none can fail a request or hold one up for ever.

    A connector that hangs in a call is not called again, except to abort its transfers.
    """

    def __init__(self, connector: KVConnector) -> None:
        self.connector = checks.instance("connector", connector, KVConnector)
        self.timeout_s = checks.positive("the connector's timeout_s", connector.timeout_s)
        self.has_hung = False
        self.counts: Counter[str] = Counter()
        self._logged: set[str] = set()
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def ask(self, name: str, *arguments: object, read: Callable[[Any], T]) -> T | None:
        """Call a method, and return what `read` makes of its answer, or `None` if either raises."""
        if self.has_hung and name != "abort_transfers":
            return None
        try:
            return read(getattr(self.connector, name)(*arguments))
        except Exception as error:
            self.report(name, f"failed in {name} with {type(error).__name__}: {error}")
            return None

    def tell(self, name: str, *arguments: object) -> bool:
        """Call a method, and return whether it has succeeded."""
        return bool(self.ask(name, *arguments, read=lambda _: True))

    def wait(self, name: str, *arguments: object) -> bool:
        """Do as `tell` does, for a method that may block."""
        if not self.overrides(name):
            return not self.has_hung
        return bool(self.wait_for(name, *arguments, read=lambda _: True))

    def wait_for(self, name: str, *arguments: object, read: Callable[[Any], T]) -> T | None:
        """Do as `ask` does, in a thread that can be left behind if the method hangs."""
        if self.has_hung:
            return None
        if self._thread is None:
            self._thread = threading.Thread(None, self._serve, "kvgrove connector", daemon=True)
            self._thread.start()
        future: Future[T | None] = Future()
        self._calls.put((future, lambda: self.ask(name, *arguments, read=read)))
        try:
            return future.result(self.timeout_s)
        except TimeoutError:
            self.has_hung = True
            self.report("hung", f"has spent {self.timeout_s:g} s in {name}, and is left out now")
            return None

    def overrides(self, name: str) -> bool:
        method = getattr(self.connector, name)
        return getattr(method, "__func__", None) is not getattr(KVConnector, name)

    def report(self, kind: str, text: str) -> None:
        """Count a fault, and log the first of each kind."""
        self.counts["errors"] += 1
        if kind not in self._logged:
            self._logged.add(kind)
            _log.warning("the connector %s", text)

    def close(self) -> None:
        self._calls.put(None)
        if self._thread is not None and not self.has_hung:
            self._thread.join()

    def _serve(self) -> None:
        for future, call in iter(self._calls.get, None):
            future.set_result(call())


class ConnectorWorker:
    """Calls a connector's worker side. All its methods run in the runner's thread."""

    def __init__(
        self, guard: ConnectorGuard, pool: KVPool, step_type: type[ForwardStep] = ForwardStep
    ) -> None:
        self._step_type = step_type
        self._guard = guard
        self._pool = pool
        self._recurrent = {
            index: layer for index, layer in enumerate(pool.layers) if isinstance(layer, Recurrent)
        }
        self._is_bound = False
        self._loading: frozenset[int] = frozenset()
        self.failed_loads: set[int] = set()
        """The requests whose loads were reported as failed during the last pass."""

    def register(self) -> None:
        if self._guard.overrides("register_ranks"):
            self._guard.connector.register_ranks(RankPools(self._pool))
            return
        if self._pool.num_ranks > 1 and self._guard.overrides("register_kv_caches"):
            raise InvalidArgumentError(
                f"{type(self._guard.connector).__name__} takes tensors with all KV heads, which no "
                "process has under tensor parallelism: it needs a register_ranks method"
            )
        layers = range(len(self._pool.layers))
        without_kv = self._recurrent.keys() | self._pool.kv_sources.keys()
        self._guard.connector.register_kv_caches(
            [None if layer in without_kv else self._pool.kv(layer) for layer in layers]
        )

    @contextmanager
    def around_pass(self, step: ForwardStep, metadata: ConnectorMetadata) -> Iterator[None]:
        """Load and save around a forward pass. Raise `LoadFailed` if a load has failed."""
        step.hooks = self
        self._begin(metadata)
        try:
            self._load_states(step, metadata)
            yield
            self._save_states(step, metadata)
        except Exception as error:
            if self._has_failed_load:  # A model may well raise on what lay in place of the loads.
                raise LoadFailed from error
            raise
        finally:
            self._end()
            for request_id in metadata.loading if self._guard.has_hung else ():
                self._guard.tell("abort_transfers", request_id)
        if self._has_failed_load:
            raise LoadFailed

    def before_layer(self, layer: int) -> None:
        if self._is_bound:
            self._note_loads(self._guard.wait("wait_for_layer_load", layer, self._stream()))

    def after_layer(self, layer: int) -> None:
        if self._is_bound and not self._has_failed_load:
            self._guard.tell("save_kv_layer", layer, self._stream())

    def start_load(self, attention: AttentionMetadata, metadata: ConnectorMetadata) -> bool:
        """Start an asynchronous load in a pass without layers, and return whether it started."""
        with closing(self._step_type(attention, self._pool)) as step:
            step.begin()
            has_started = self._begin(metadata)
            self._end()
        return has_started

    def finish_load(
        self, attention: AttentionMetadata, metadata: ConnectorMetadata
    ) -> list[int] | None:
        """Add the recurrent state to a load that has ended.

        Return `None` if that fails, and otherwise `non_finite` for the commit.
        """
        self._loading, self.failed_loads = frozenset(), set()
        with closing(self._step_type(attention, self._pool)) as step:
            self._load_states(step, metadata)
            if self.failed_loads:
                return None
            flags = step.check_writes()
            step.finish()
        return [] if flags is None else attention.non_finite_seqs(flags.numpy(force=True))

    def poll(self, new: list[TransferKey]) -> tuple[set[TransferKey], set[int]]:
        """Return the asynchronous transfers that have ended, and the loads that have failed."""

        def read(answer: Any) -> set[TransferKey]:
            saved, loaded = answer
            return {*(("save", each) for each in saved), *(("load", each) for each in loaded)}

        saving = [request_id for kind, request_id in new if kind == "save"]
        loading = [request_id for kind, request_id in new if kind == "load"]
        ended = self._guard.ask("get_finished", saving, loading, read=read) or set()
        if (failed := self._guard.ask("get_failed_loads", read=set)) is None:
            # Without an answer, no load is known to have succeeded.
            failed = {request_id for kind, request_id in ended if kind == "load"}
        return ended, failed

    @property
    def _has_failed_load(self) -> bool:
        return not self.failed_loads.isdisjoint(self._loading)

    def _begin(self, metadata: ConnectorMetadata) -> bool:
        guard = self._guard
        self._loading, self.failed_loads = metadata.loading, set(metadata.stale)
        self._is_bound = metadata.is_built and guard.tell("bind_connector_meta", metadata.meta)
        has_started = self._is_bound and guard.tell("start_load_kv", self._stream())
        self._note_loads(has_started)
        return has_started

    def _end(self) -> None:
        if self._is_bound:
            self._guard.wait("wait_for_save", self._stream())
            self._note_loads(True)

    def _note_loads(self, has_succeeded: bool) -> None:
        if self._loading:
            failed = self._guard.ask("get_failed_loads", read=set) if has_succeeded else None
            self.failed_loads |= self._loading if failed is None else failed

    def _load_states(self, step: ForwardStep, metadata: ConnectorMetadata) -> None:
        """Have rows start from the connector's states, and end on them if they compute nothing."""
        for request_id, position, row in metadata.state_loads:
            if self._has_failed_load:
                return
            state = self._guard.wait_for(
                "wait_for_state", request_id, position, self._stream(), read=self._checked_state
            )
            if state is None:
                self.failed_loads.add(request_id)
                continue
            for layer, parts in state.items():
                for old, new, part in zip(*step.state(layer), parts, strict=True):
                    new[row] = old[row].copy_(part)

    def _save_states(self, step: ForwardStep, metadata: ConnectorMetadata) -> None:
        if not self._is_bound or self._has_failed_load:
            return
        for request_id, position, row in metadata.state_saves:
            state = {
                layer: tuple(part[row] for part in step.state(layer)[1])
                for layer in self._recurrent
            }
            self._guard.tell("save_state", request_id, position, state, self._stream())

    def _checked_state(self, answer: Any) -> dict[int, list[torch.Tensor]]:
        state = {}
        for index, layer in self._recurrent.items():
            parts = [checks.instance("a state", part, torch.Tensor) for part in answer[index]]
            found = [(tuple(part.shape), part.dtype) for part in parts]
            if found != (wanted := list(zip(layer.shapes, layer.dtypes, strict=True))):
                raise ValueError(f"the state of layer {index} is {found}, not {wanted}")
            state[index] = [part.detach() for part in parts]
        return state

    def _stream(self) -> torch.cuda.Stream | None:
        device = self._pool.device
        return torch.cuda.current_stream(device) if device.type == "cuda" else None
