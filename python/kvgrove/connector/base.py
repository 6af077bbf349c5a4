"""What an outside block manager implements, and what it is told."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kvgrove.cache.inputs import Media
from kvgrove.connector.ranks import RankPools
from kvgrove.request import Request


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupData:
    """A request's new blocks in one group of layers."""

    layers: tuple[int, ...]
    """The layers that read these blocks."""

    new_block_ids: list[int]
    """Between a window and its sink tokens they are 0, the reserved block."""

    priorities: list[int] | None
    """One for each new block, or `None` if the request has no `Retention`."""

    first_position: int
    """The position at which the first of them begins. They replace any that were reported from
    there on, as happens when another request has computed the same block first."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestData:
    """What is new about a request in a step. Of beams and samples, that is full prompt blocks."""

    request_id: int

    new_tokens: list[int]
    """Those not reported before. At first that is the whole prompt, even if it comes in chunks."""

    computed_position: int
    """The tokens whose K and V are there, without those that are about to be loaded."""

    num_load_tokens: int
    """The tokens after those that the connector has said it will load in this pass."""

    num_scheduled_tokens: int
    """The tokens after those that the pass computes."""

    groups: list[GroupData]

    cache_salt: str | bytes | None = None
    """Requests with different salts must share nothing."""

    media: tuple[Media, ...] = ()
    """The prompt's images. From a span's start on, requests share only if they have it alike."""

    @property
    def new_block_ids(self) -> list[int]:
        """Those of the first group."""
        return self.groups[0].new_block_ids

    @property
    def priorities(self) -> list[int] | None:
        """Those of the first group."""
        return self.groups[0].priorities


@dataclass(frozen=True, slots=True, kw_only=True)
class SchedulerOutput:
    """The requests of one step."""

    new_requests: list[RequestData] = field(default_factory=list)
    """Those that are told from their start: the first time, again after a preemption, and again
    when the sample that was described ends before the request's others."""

    cached_requests: list[RequestData] = field(default_factory=list)

    loading_requests: list[RequestData] = field(default_factory=list)
    """Those whose asynchronous load is to start. That is a pass of its own, without layers."""


class KVConnector:
    """Moves K and V to and from an outside system. Subclass it, and override what you need.

    The scheduler side is called on the event loop, and must not block. The worker side is called
    off the loop, one call at a time; `stream` is the pass's CUDA stream, or `None` on the CPU. An
    exception is logged and fails no request: the tokens that were to be loaded are computed.
    """

    timeout_s: float = 30.0
    """The deadline of each `wait_` call, and of each asynchronous load or save."""

    supports_overlap: bool = False
    """Set this if a step may be built while the one before it runs. A sampled token is then
    reported one step after the pass that computes it."""

    supports_media: bool = False
    """Set this if its keys cover `request.media`. Otherwise it never hears of a request with
    images, since all images have the same tokens."""

    # The scheduler side

    def get_num_new_matched_tokens(self, request: Request, num_computed: int) -> tuple[int, bool]:
        """Return how many tokens it can load after the first `num_computed`, and if asynchronously.

        It is asked when a request starts, and when that computes again after a preemption. The
        prompt's last token is computed whatever the answer, and the offer may be declined.
        """
        return 0, False

    def update_state_after_alloc(self, request: Request, block_ids: list[int]) -> None:
        """Take note of the request's blocks so far, which include all that are to be loaded.

        It is not called if an offer has been declined: then load nothing.
        """

    def build_connector_meta(self, output: SchedulerOutput) -> Any:
        """Return what the worker side needs to know for a pass."""
        return output

    def request_finished(self, request: Request, block_ids: list[int]) -> bool:
        """Return whether it is still saving these blocks. They are held until it has done.

        They hold all its tokens but the last that it generated. If it has failed or was cancelled,
        they are its full blocks so far.
        """
        return False

    # The worker side

    def register_kv_caches(self, kv_caches: list[tuple[torch.Tensor, torch.Tensor] | None]) -> None:
        """Take each layer's K and V, `[blocks, tokens, heads, dim]`, or `None` if it has none."""

    def register_ranks(self, ranks: RankPools) -> None:
        """Take the pools of all ranks. If this is overridden, `register_kv_caches` is not called.

        Tensor parallelism needs it, since no process then has tensors with all heads.
        """

    def bind_connector_meta(self, meta: Any) -> None:
        """Take what `build_connector_meta` has returned."""

    def start_load_kv(self, stream: torch.cuda.Stream | None) -> None:
        """Start the loads, without blocking."""

    def wait_for_layer_load(self, layer: int, stream: torch.cuda.Stream | None) -> None:
        """Return when this pass's loads have reached a layer."""

    def save_kv_layer(self, layer: int, stream: torch.cuda.Stream | None) -> None:
        """Start saving a layer whose K and V have been written, without blocking."""

    def wait_for_state(
        self, request_id: int, position: int, stream: torch.cuda.Stream | None
    ) -> Mapping[int, Sequence[torch.Tensor]]:
        """Return each recurrent layer's state after `position` tokens, where a load ends.

        With such layers, an offer is declined unless this is overridden and all of it can be taken.
        """
        raise NotImplementedError

    def save_state(
        self,
        request_id: int,
        position: int,
        state: Mapping[int, Sequence[torch.Tensor]],
        stream: torch.cuda.Stream | None,
    ) -> None:
        """Start copying each recurrent layer's state, where a pass has ended on a block border."""

    def wait_for_save(self, stream: torch.cuda.Stream | None) -> None:
        """Return when this pass's saves no longer read any block.

        If the pass has failed, `save_kv_layer` has not been called for every layer.
        """

    def get_finished(
        self, saving_ids: list[int], loading_ids: list[int]
    ) -> tuple[Iterable[int], Iterable[int]]:
        """Return the requests whose asynchronous saves, and whose loads, have ended.

        It is given each request once, when its save or load has started, and polled until then.
        """
        return [], []

    def get_failed_loads(self) -> Iterable[int]:
        """Return the requests whose loads have failed since the last call, and have ended."""
        return []

    def abort_transfers(self, request_id: int) -> None:
        """Stop using a request's blocks at once. Its deadline has passed, and they are freed."""
