"""Chooses the steps that replay as CUDA graphs, so that the host need not launch each kernel.

A step is padded to the next of a few numbers of tokens. Decoding, beams and drafts replay as full
graphs. Other short steps, and all under a connector, replay piecewise.

A capture freezes what Python does. So a model that runs the user's own code gets graphs only if the
user asks, only for plain decode steps, and is checked against each graph's first real step too.
"""

import logging
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Literal, NamedTuple, TypeAlias

import torch

from kvgrove import checks
from kvgrove.cache.forward import ForwardStep
from kvgrove.cache.metadata import MAX_PADDED_ROWS, AttentionMetadata, padded_columns
from kvgrove.errors import ArgumentTypeError
from kvgrove.kernels.backend import RAGGED_TABLES, StepKind
from kvgrove.layers import Indexer
from kvgrove.lora.stacks import FixedStacks, Stacks
from kvgrove.models.hf import TransformersModel
from kvgrove.models.protocol import Model
from kvgrove.runner.graph import Buffers, FullGraph, Graph, PiecewiseGraph, Recorder
from kvgrove.spec_decode import ModelProposer
from kvgrove.storage.pool import KVPool

_log = logging.getLogger("kvgrove")

GraphKind: TypeAlias = StepKind | Literal["piecewise"]

_Adapters: TypeAlias = Literal["lora", "dora"]
"""DoRA has graphs of its own, so that steps without it do not pay for its scales."""

_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 128, 16), *range(128, 256, 32), 256, 320, 384, 448)
_MAX_SIZE = 512
"""A larger step keeps the GPU busy for longer than the host takes to launch it."""

_MAX_STATE_BYTES = 2 << 30
"""Full graphs keep a new recurrent state for each row of the largest, so this limits their rows."""

_MAX_COLUMNS = 16_384
_MAX_BEAM_TOKENS = 4096


class GraphLimits(NamedTuple):
    """The steps that an engine can make."""

    rows: int
    """The most rows of a step without beams."""

    tokens: int
    draft_tokens: int
    """The most tokens of a step with drafts, or 0."""

    has_connector: bool


class _Key(NamedTuple):
    kind: GraphKind
    size: int
    adapters: _Adapters | None

    columns: int | None
    """The width of the block tables that the user's own code may read."""


class CudaGraphRunner:
    """Replays a graph in the model's place where a step allows that.

    A graph that is missing is captured when a step needs it. After any failure there are none.
    """

    def __init__(self, model: Model, pool: KVPool, sizes: Mapping[GraphKind, list[int]]) -> None:
        self._model = model
        self._pool = pool
        self._sizes = {kind: own for kind, own in sizes.items() if own}
        self._has_user_code = _has_user_code(model)
        full = [own[-1] for kind, own in self._sizes.items() if kind != "piecewise"]
        self._max_rows = max(full, default=0)
        self._max_tokens = max(own[-1] for own in self._sizes.values())
        context = getattr(model, "max_context", None) or checks.MAX_TOKEN
        columns = min(padded_columns(-(-context // pool.tokens_per_block)), _MAX_COLUMNS)
        # Dropped beams keep their rows of the block table for as long as others read them.
        self._table_shape = 2 * self._max_rows, columns
        self._beam_tokens = min(context, _MAX_BEAM_TOKENS)
        self.forget()

    @torch.inference_mode()
    def capture_all(self) -> str | None:
        """Capture the graphs for all steps without adapters. Return a warning if that fails."""
        columns = padded_columns(1) if self._has_user_code else None
        keys = [
            _Key(kind, size, None, columns) for kind in self._sizes for size in self._sizes[kind]
        ]
        try:
            # The largest come first, so that the others fit into their working memory.
            for key in sorted(keys, key=lambda key: -key.size):
                self._graph(key)
        except Exception as error:
            return self._turn_off(error)
        return None

    @torch.inference_mode()
    def replay(self, step: ForwardStep, stacks: Stacks | None = None) -> torch.Tensor | None:
        """Return the logits of `logit_rows`, or `None` if the model has to run the step itself."""
        if stacks is not None and stacks.overrides:  # Their weights have no fixed addresses.
            return None
        adapters: _Adapters | None = None
        if stacks is not None and stacks.modules:
            adapters = "dora" if stacks.has_scales else "lora"
        if (key := self._key_for(step.metadata, adapters)) is None:
            return None
        try:
            if stacks and adapters and not self._load_adapters(stacks, adapters):
                return None
            graph = self._graph(key)
            if key in self._unverified and isinstance(graph, FullGraph):
                graph.verify(step)
                self._unverified.remove(key)
            graph.load(step)
        except Exception as error:
            _log.warning(self._turn_off(error))
            return None
        return graph.replay(step)

    def check_weights(self, are_new: bool) -> None:
        """Drop the graphs if the weights may have moved. `are_new` says that they have changed."""
        has_moved = self._addresses != [tensor.data_ptr() for tensor in self._weights]
        if has_moved or (are_new and self._has_user_code):
            self.forget()

    def forget(self) -> None:
        """Drop the graphs and their memory, since what they point to may move. No step may run."""
        shapes = self._table_shape, (self._max_rows, self._beam_tokens)
        tables = dict(zip(RAGGED_TABLES, shapes, strict=True))
        self._buffers = Buffers(self._pool.device, self._max_tokens, self._max_rows, tables)
        self._recorder: Recorder | None = None
        self._graphs: dict[_Key, Graph] = {}
        self._unverified: set[_Key] = set()
        self._known_capturable: set[_Key] = set()
        self._stacks: dict[_Adapters, FixedStacks] = {}
        self._weights: list[torch.Tensor] = []
        self._addresses: list[int] = []

    def _key_for(self, metadata: AttentionMetadata, adapters: _Adapters | None) -> _Key | None:
        for kind in self._kinds_for(metadata):
            sizes = self._sizes.get(kind, ())
            if (index := bisect_left(sizes, len(metadata.tokens))) < len(sizes):
                widths = (table.shape[1] for table in metadata.block_tables)
                columns = padded_columns(max(widths)) if self._has_user_code else None
                return _Key(kind, sizes[index], adapters, columns)
        return None

    def _kinds_for(self, metadata: AttentionMetadata) -> tuple[GraphKind, ...]:
        """Return the kinds of graph that can run a step, the fastest first."""
        if not len(metadata.tokens):
            return ()
        if not self._fits_tables(metadata):
            return ("piecewise",)
        kind = max(map(StepKind.of, map(metadata.kernel_rows, range(len(metadata.slots)))))
        if kind is StepKind.MIXED or metadata.indirection is not None:
            return kind, "piecewise"
        return kind, StepKind.DECODE, StepKind.SHARED, "piecewise"

    def _fits_tables(self, metadata: AttentionMetadata) -> bool:
        for table in metadata.block_tables:
            dropped_beams = len(table) - len(metadata.seq_lens)
            if dropped_beams > self._max_rows or table.shape[1] > self._table_shape[1]:
                return False
        return metadata.indirection is None or metadata.indirection[0].shape[1] <= self._beam_tokens

    def _load_adapters(self, stacks: Stacks, adapters: _Adapters) -> bool:
        """Copy the step's adapters to where graphs read them. Return whether they fit there."""
        if (fixed := self._stacks.get(adapters)) is None or not fixed.load(stacks):
            if (larger := FixedStacks.with_room_for(stacks, fixed)) is None:
                return False
            self._graphs = {
                key: own for key, own in self._graphs.items() if key.adapters != adapters
            }
            self._stacks[adapters] = larger
            return larger.load(stacks)
        return True

    def _graph(self, key: _Key) -> Graph:
        if key not in self._graphs:
            self._graphs[key] = self._capture(key)
            if self._has_user_code:
                self._unverified.add(key)
        return self._graphs[key]

    def _capture(self, key: _Key) -> Graph:
        if self._recorder is None:
            self._recorder = Recorder(self._pool.device)
            self._weights = _weights_of(self._model)
            self._addresses = [tensor.data_ptr() for tensor in self._weights]
        stacks = self._stacks[key.adapters].modules if key.adapters else {}
        common = self._model, self._pool, self._buffers, key.size, stacks
        graph: Graph
        if key.kind == "piecewise":
            graph = PiecewiseGraph(*common)
        else:
            graph = FullGraph(*common, key.kind, key.columns)
        graph.warm_up()
        # The check is slow, and a library's model does the same at all sizes above one token.
        alike = key if self._has_user_code else key._replace(size=min(key.size, 2))
        if alike not in self._known_capturable:
            graph.check_capturable()
            self._known_capturable.add(alike)
        graph.capture(self._recorder)
        return graph

    def _turn_off(self, error: Exception) -> str:
        """Stop using graphs, and return a warning. Logging the error itself would keep them."""
        self._sizes = {}
        self.forget()
        return f"the model will run without CUDA graphs, which is slower: {error!r}"


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def new_graph_runner(
    model: Model, pool: KVPool, sizes: list[int] | None, limits: GraphLimits
) -> CudaGraphRunner | None:
    """Return a runner for the user's `sizes` or the defaults, or `None` if no step has a graph."""
    if not has_graphs(pool.device) or pool.num_ranks > 1:
        return None
    by_kind = _default_sizes(pool, limits) if sizes is None else _given_sizes(sizes, limits)
    if pool.slot_bytes:  # Only the host knows how a mixer's rows of several tokens are batched.
        del by_kind[StepKind.MIXED]
    if _has_user_code(model):
        by_kind = {StepKind.DECODE: sizes or []}
        if sizes is None:
            _log.info("the model runs code of yours, so it gets CUDA graphs only with cuda_graphs=")
    # A connector's hooks run in each layer, and an indexer's shapes follow the contexts.
    if limits.has_connector or any(isinstance(layer, Indexer) for layer in pool.layers):
        by_kind = {"piecewise": by_kind.get("piecewise", [])}
    return CudaGraphRunner(model, pool, by_kind) if any(by_kind.values()) else None


def new_draft_graph_runner(
    proposer: ModelProposer, sizes: list[int] | None, target: GraphLimits
) -> CudaGraphRunner | None:
    """Have a draft model replay its own steps. Each row of those becomes two tokens or more."""
    rows = max(1, target.draft_tokens // 2)
    limits = GraphLimits(min(rows, target.rows), rows, draft_tokens=0, has_connector=False)
    if graphs := new_graph_runner(proposer.model, proposer.cache.pool, sizes, limits):
        proposer.replay = graphs.replay
    return graphs


def checked_sizes(sizes: object) -> list[int] | None:
    """Return batch sizes in ascending order."""
    if sizes is None:
        return None
    if not isinstance(sizes, Iterable):
        raise ArgumentTypeError(f"cuda_graphs must list batch sizes, such as (1, 8), not {sizes!r}")
    name = "each of cuda_graphs"
    return sorted({checks.integer(name, size, 1, MAX_PADDED_ROWS) for size in sizes})


def _default_sizes(pool: KVPool, limits: GraphLimits) -> dict[GraphKind, list[int]]:
    def up_to(*bounds: int) -> list[int]:
        largest = min(_MAX_SIZE, limits.tokens, *bounds)
        return [size for size in _SIZES if size < largest] + [largest] * (largest > 0)

    state_rows = _MAX_STATE_BYTES // max(1, pool.slot_bytes)
    return {
        StepKind.DECODE: up_to(limits.rows, state_rows),
        StepKind.SHARED: up_to(state_rows)[1:],  # Beams and shared prefixes have several rows.
        StepKind.MIXED: up_to(limits.draft_tokens)[1:],
        "piecewise": up_to(),
    }


def _given_sizes(sizes: list[int], limits: GraphLimits) -> dict[GraphKind, list[int]]:
    several = [size for size in sizes if size > 1]
    return {
        StepKind.DECODE: sizes,
        StepKind.SHARED: several,
        StepKind.MIXED: several if limits.draft_tokens else [],
        "piecewise": sizes,
    }


def _has_user_code(model: Model) -> bool:
    return not isinstance(model, TransformersModel) or model.digest.has_user_code


def _weights_of(model: Model) -> list[torch.Tensor]:
    module = model.module if isinstance(model, TransformersModel) else model
    if not isinstance(module, torch.nn.Module):
        return []
    return list(chain(module.parameters(), module.buffers()))
