"""The engine: a model, its cache and their loop, behind `generate` and `stream`."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self, TypeAlias, TypeVar

import anyio
import torch

from kvgrove import checks
from kvgrove.cache.inputs import Integers, Media
from kvgrove.cache.manager import KVCacheManager
from kvgrove.cache.retention import Retention
from kvgrove.config import AdapterConfig, CacheConfig, SchedulerConfig
from kvgrove.connector.base import KVConnector
from kvgrove.connector.nixl.connector import NixlConnector
from kvgrove.engine.core import EngineCore
from kvgrove.engine.input_processor import InputProcessor, Prompt, conversation_id
from kvgrove.engine.memory_profile import divide_memory, needs_trial
from kvgrove.engine.output_processor import OutputCollector, Stream, score_of
from kvgrove.engine.weights import WeightsManager, WeightSource
from kvgrove.errors import ArgumentTypeError, EngineClosedError, RequestCancelledError
from kvgrove.lora.manager import PeftCacheManager
from kvgrove.models.generation_config import GenerationConfig
from kvgrove.models.kv_scales import with_kv_scales
from kvgrove.models.loader import load_tokenizer
from kvgrove.models.pretrained import load_pretrained
from kvgrove.models.protocol import Model
from kvgrove.models.tokenizer import Tokenizer
from kvgrove.models.wrappers import without_autocast
from kvgrove.outputs import EngineStats, Result, Score
from kvgrove.parallel.loader import model_loader
from kvgrove.parallel.model import ParallelModel
from kvgrove.parallel.pool import cache_type
from kvgrove.params import BeamSearch, Sampling
from kvgrove.request import Request
from kvgrove.resources.base import BaseResourceManager, ResourceManager
from kvgrove.runner.cuda_graphs import checked_sizes
from kvgrove.runner.executor import Executor
from kvgrove.spec_decode import ModelDraft, NGramDraft, new_proposer
from kvgrove.storage.memory import resolve_device
from kvgrove.stores.base import Store
from kvgrove.utils import join, running_loop

T = TypeVar("T")

Resources: TypeAlias = (
    Mapping[str, BaseResourceManager] | Iterable[BaseResourceManager] | ResourceManager
)

_log = logging.getLogger("kvgrove")

_CANCEL_WAIT_S = 0.25
"""How long a caller who leaves waits for the steps in flight to free the request's blocks."""


class Engine:
    """Serves concurrent requests from one model, inside an `async with`.

    `model` is any `Model`. `device` and `dtype` are the cache's, and default to the model's. Token
    prompts need no `tokenizer`. `stores` need the model to have a `model_id`. `resources` are
    managers of your own, as a list or by name. `clock` returns the seconds by which retention
    expires and waiting requests age.

    On a GPU, decode steps and short prefills replay as CUDA graphs, which are captured on entry.
    `cuda_graphs` lists the batch sizes to pad them to, and `()` turns graphs off. A replay runs
    none of a model's Python, so a model that has code of yours gets graphs only if you list sizes.

    An engine belongs to the event loop that enters it, and is entered once.
    """

    @without_autocast()
    def __init__(
        self,
        model: Model,
        *,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
        tokenizer: Any = None,
        cache: CacheConfig | None = None,
        scheduler: SchedulerConfig | None = None,
        stores: Iterable[Store] = (),
        connector: KVConnector | NixlConnector | None = None,
        adapters: AdapterConfig | None = None,
        speculative: NGramDraft | ModelDraft | None = None,
        resources: Resources = (),
        cuda_graphs: Iterable[int] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        if not callable(model) or not hasattr(model, "layers"):
            raise ArgumentTypeError(
                f"a model has `layers` and is called with a step, unlike a {type(model).__name__}; "
                "a transformers model goes to Engine.from_pretrained"
            )
        _check_configs(cache, scheduler, adapters)
        graph_sizes, stores = checked_sizes(cuda_graphs), checks.items("stores", stores)
        user_resources = ResourceManager(
            resources.resource_managers if isinstance(resources, ResourceManager) else resources
        )
        self._tokenizer = load_tokenizer(tokenizer)
        self.generation_config = GenerationConfig(model, self._tokenizer)
        device = getattr(model, "device", "cpu") if device is None else device
        dtype = getattr(model, "dtype", torch.float32) if dtype is None else dtype
        proposer = None
        if speculative is not None:
            proposer = new_proposer(speculative, model, self._tokenizer, cache, device, dtype)
        self._weights = WeightsManager(model, is_stored=bool(stores) or connector is not None)
        cache = with_kv_scales(cache or CacheConfig(), model)
        if getattr(model, "is_deterministic", False):
            cache = replace(cache, deterministic_attention=True)
        scheduler = scheduler or SchedulerConfig()
        adapters = adapters or AdapterConfig()
        self._input_processor = InputProcessor(
            model, self._tokenizer, self.generation_config, scheduler, clock, self._run_in_runner
        )
        device = resolve_device(device)
        if needs_trial(cache, device) and not isinstance(model, ParallelModel):
            drafts = NGramDraft() if proposer else None  # It has the graphs of any proposer.
            cache, adapters = divide_memory(
                partial(Engine, model, speculative=drafts, cuda_graphs=graph_sizes),
                model,
                device,
                dtype,
                cache=cache,
                scheduler=scheduler,
                adapters=adapters,
                has_stores=bool(stores),
            )
        self._cache = cache_type(model)(
            model.layers,
            cache,
            device=device,
            dtype=dtype,
            model_id=self._weights.model_id,
            stores=stores,
            clock=clock,
        )
        self._core = EngineCore(
            model,
            self._cache,
            self._tokenizer,
            scheduler,
            executor=self._new_executor(),
            weights=self._weights,
            connector=connector,
            adapters=adapters,
            proposer=proposer,
            user_resources=user_resources,
            graph_sizes=graph_sizes,
            clock=clock,
        )
        self._task: asyncio.Task[None] | None = None

    @classmethod
    @without_autocast()
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str] | torch.nn.Module,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        revision: str | None = None,
        share_weights: bool = False,
        model_id: str | None = None,
        language_model_only: bool = False,
        deterministic: bool = False,
        quantization: str | None = None,
        tensor_parallel_size: int = 1,
        distributed_timeout_s: float = 120.0,
        tokenizer: Any = None,
        processor: Any = None,
        processor_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        cache: CacheConfig | None = None,
        scheduler: SchedulerConfig | None = None,
        stores: Iterable[Store] = (),
        connector: KVConnector | NixlConnector | None = None,
        adapters: AdapterConfig | None = None,
        speculative: NGramDraft | ModelDraft | None = None,
        resources: Resources = (),
        cuda_graphs: Iterable[int] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> Self:
        """Load a transformers model by hub name or folder, or copy one that is loaded.

        `device` defaults to a GPU if there is one, and `dtype` to what is fast there. A model that
        kvgrove could get wrong raises `UnsupportedModelError`.

        `share_weights` saves the memory of the copy. Call `update_weights` after any change then.
        `model_id` labels the weights. Stores need it for a model with hooks or patches.
        `deterministic` makes a request's logits the same, bit for bit, whatever else runs.
        `quantization="int8"` rounds the linear layers' weights at load, on the CPU.
        `language_model_only` leaves out the vision tower of an image-text model. Otherwise
        images go through `processor`, by default the checkpoint's, with `processor_kwargs`.

        `tensor_parallel_size` divides the model and its cache among so many processes. The engine
        fails if one of them ends, or does not answer within `distributed_timeout_s`.

        `revision` is a branch, a tag or a commit on the hub. `chat_template` is a Jinja template
        or its file, in place of the tokenizer's. The parsers name the formats of tool calls and
        of reasoning, as in vLLM, for a model whose chat template does not show them.
        """
        _check_configs(cache, scheduler, adapters)  # Before the load, which may take minutes.
        stores, cuda_graphs = checks.items("stores", stores), checked_sizes(cuda_graphs)
        with model_loader(tensor_parallel_size, distributed_timeout_s, cuda_graphs) as load:
            model, tokenizer = load_pretrained(
                load,
                name_or_folder,
                revision=revision,
                device=device,
                dtype=dtype,
                share_weights=share_weights,
                model_id=model_id,
                is_stored=bool(stores) or connector is not None,
                language_model_only=language_model_only,
                deterministic=deterministic,
                quantization=quantization,
                tokenizer=tokenizer,
                processor=processor,
                processor_kwargs=processor_kwargs,
                chat_template=chat_template,
                tool_call_parser=tool_call_parser,
                reasoning_parser=reasoning_parser,
            )
            return cls(
                model,
                tokenizer=tokenizer,
                cache=cache,
                scheduler=scheduler,
                stores=stores,
                connector=connector,
                adapters=adapters,
                speculative=speculative,
                resources=resources,
                cuda_graphs=cuda_graphs,
                clock=clock,
            )

    async def __aenter__(self) -> Self:
        if self._task is not None:
            raise EngineClosedError("an engine can be entered only once")
        # The loop has a task of its own, and no task group. So users' errors stay unwrapped, and
        # the engine can be entered in one task and left in another.
        self._task = running_loop().create_task(self._core.run(), name="kvgrove engine")
        try:
            await self._core.warm_up()
        except BaseException:
            await self.__aexit__()
            raise
        if (tokens := self.max_request_tokens) is not None:
            _log.info("a request can have up to %s tokens, prompt and answer", f"{tokens:,}")
        return self

    async def __aexit__(self, *exception: object) -> None:
        """Wait for the steps in flight, fail what remains with `EngineClosedError`, and flush.

        The cache's memory is then freed. Its statistics can still be read.
        """
        if self._task is not None:
            self._require_own_loop()
            self._core.close()
            await join(self._task)

    @property
    def cache(self) -> KVCacheManager:
        return self._cache

    @property
    def adapters(self) -> PeftCacheManager:
        return self._core.adapters

    @property
    def connector(self) -> KVConnector | NixlConnector | None:
        return self._core.connector

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    @property
    def default_sampling(self) -> Sampling:
        """What the model's generation config asks for. It serves where no decoding is given."""
        return self.generation_config.sampling

    @default_sampling.setter
    def default_sampling(self, sampling: Sampling) -> None:
        self.generation_config.sampling = sampling

    @property
    def max_request_tokens(self) -> int | None:
        """The most tokens of a prompt and its answer, by the pool's size and the model's context.

        Beams need room for each beam's answer. It is `None` if neither sets a limit.
        """
        limits = self._core.kv.max_request_tokens(), self._input_processor.max_context
        return min((limit for limit in limits if limit is not None), default=None)

    @property
    def is_running(self) -> bool:
        """Whether it has been entered, and has neither been left nor failed."""
        return self._task is not None and not self._core.is_closing

    async def generate(
        self,
        prompt: Prompt,
        decoding: Sampling | BeamSearch | None = None,
        *,
        salt: str | bytes | None = None,
        adapter: str | None = None,
        retention: Retention | None = None,
        urgency: int = 0,
        tenant: str | bytes | None = None,
        conversation: str | None = None,
        wait: bool = True,
        partial_reuse: bool = True,
        kv_transfer_params: Mapping[str, Any] | None = None,
    ) -> Result:
        """Answer text, token ids, messages or a `Chat`. Cancelling the call frees what it holds.

        Only requests with the same `salt` share K and V, and `retention` says how hard those are
        kept afterwards. Without `partial_reuse`, the request shares only whole blocks. `adapter` is
        a name that `load_adapter` was given.

        Higher `urgency` is served first. At equal urgency, tenants take turns, and a request's
        `tenant` defaults to its salt. When `max_waiting` requests are queued the call waits, or
        with `wait=False` raises `QueueFullError`.

        `conversation` names the conversation of which this is a turn, for `end_conversation`.
        `kv_transfer_params` pass the prompt's blocks between engines with a `NixlConnector`.
        """
        request = await self._input_processor.process(
            prompt, decoding, salt, retention, urgency, tenant, partial_reuse, conversation
        )
        self._core.attach_transfer(request, kv_transfer_params)
        async with self._submitted(request, adapter, wait, is_streamed=False) as collector:
            return await collector.result()

    @asynccontextmanager
    async def stream(
        self,
        prompt: Prompt,
        decoding: Sampling | BeamSearch | None = None,
        *,
        salt: str | bytes | None = None,
        adapter: str | None = None,
        retention: Retention | None = None,
        urgency: int = 0,
        tenant: str | bytes | None = None,
        conversation: str | None = None,
        wait: bool = True,
        partial_reuse: bool = True,
        kv_transfer_params: Mapping[str, Any] | None = None,
    ) -> AsyncIterator[Stream]:
        """Like `generate`, but give the answer as deltas. Leaving the block ends the request."""
        request = await self._input_processor.process(
            prompt, decoding, salt, retention, urgency, tenant, partial_reuse, conversation
        )
        self._core.attach_transfer(request, kv_transfer_params)
        async with self._submitted(request, adapter, wait, is_streamed=True) as collector:
            yield Stream(collector)

    async def score(
        self,
        context: Prompt,
        continuations: Iterable[str | Integers],
        *,
        salt: str | bytes | None = None,
        adapter: str | None = None,
        tenant: str | bytes | None = None,
    ) -> list[Score]:
        """Return how likely each text or list of token ids is after a prompt, in their order.

        The context is computed once, and may be a hit. The options are as in `generate`.
        """
        self._require_running()
        request, given = await self._input_processor.process_scoring(
            context, continuations, salt, tenant
        )
        if not given:
            return []
        async with self._submitted(request, adapter, True, is_streamed=False) as collector:
            result = await collector.result()
        return [score_of(continuation, result) for continuation in given]

    def end_conversation(
        self,
        conversation: str,
        *,
        salt: str | bytes | None = None,
        tenant: str | bytes | None = None,
    ) -> None:
        """Say that no more turns will come, so that its own blocks are the first to be evicted.

        Give the `salt` and `tenant` of its turns. A turn that is under way finishes first. A name
        that is unknown to this tenant and salt has no effect.
        """
        self._require_running()
        self._core.scheduler.conversations.end(conversation_id(conversation, salt, tenant))

    async def tokenize(
        self, prompt: Prompt, *, add_special_tokens: bool = True, salt: str | bytes | None = None
    ) -> list[int]:
        """Return the token ids that `generate` would run on. Long text is tokenised in a thread.

        Without `add_special_tokens`, a text gets no BOS or the like. A chat has its template's.
        Images are processed once for each `salt`. The ids have only their placeholders.
        """
        checks.instance("add_special_tokens", add_special_tokens, bool)
        tokens, _ = await self._input_processor.tokenize_with_media(
            prompt, salt, add_special_tokens
        )
        token_ids: list[int] = tokens.tolist()
        return token_ids

    async def media(self, prompt: Prompt, *, salt: str | bytes | None = None) -> list[Media]:
        """Return the spans of a prompt's images, which the cache takes beside its tokens."""
        return list((await self._input_processor.tokenize_with_media(prompt, salt))[1])

    def paused(self, release_memory: bool = False) -> AbstractAsyncContextManager[None]:
        """Hold the loop between two steps. Requests can still be submitted and cancelled.

        `release_memory` gives the pool's memory back meanwhile. Running requests, and then cached
        blocks, move to the host tier as far as it has room. The other requests compute again.
        """
        self._require_running()
        releases = checks.instance("release_memory", release_memory, bool)
        return self._core.memory_released() if releases else self._core.paused()

    async def update_weights(
        self,
        named_tensors: WeightSource | torch.nn.Module,
        *,
        model_id: str | None = None,
        running: Literal["continue", "recompute"] = "continue",
    ) -> None:
        """Take a trainer's module or named tensors between two steps, and reset the cache.

        Running requests go on over their old K and V, or with `"recompute"` build them again. A
        wrong name or shape raises and changes nothing. `model_id` is a label for results.
        """
        checks.choice("running", running, "continue", "recompute")
        weights = self._weights.prepare(named_tensors, model_id)

        async def apply() -> None:
            self._require_running()
            await self._core.executor.submit(self._weights.update, self._cache, weights, model_id)
            if running == "recompute":
                self._core.recompute()

        async with self.paused():
            # It has a task of its own, so that a cancellation cannot stop it halfway.
            await join(asyncio.create_task(apply()))

    async def load_adapter(
        self, name: str, folder: str | os.PathLike[str] | torch.nn.Module
    ) -> None:
        """Read a LoRA adapter that PEFT saved, or copy a live PEFT model's, for requests to name.

        It replaces any of that name, on which earlier requests finish. A failure changes nothing.
        """
        self._require_running()
        self._weights.check_base_of(folder)
        await self.adapters.load(checks.instance("name", name, str), folder)

    async def unload_adapter(self, name: str) -> None:
        """Forget a name at once. The adapter's memory goes when its last request ends."""
        self._require_running()
        await self.adapters.unload(checks.instance("name", name, str))

    def stats(self) -> EngineStats:
        """Count steps, tokens and requests. `engine.cache.stats()` counts blocks and hits."""
        return self._core.stats()

    @asynccontextmanager
    async def _submitted(
        self, request: Request, adapter: str | None, wait: bool, is_streamed: bool
    ) -> AsyncIterator[OutputCollector]:
        self._require_running()
        if adapter is not None:
            checks.instance("adapter", adapter, str)
        request.needs_token_events = bool(
            is_streamed or request.decoding.stop or request.new_parser
        )
        collector = await self._core.add(request, adapter, wait, is_streamed)
        try:
            yield collector
        finally:
            if not collector.has_ended:
                error = RequestCancelledError("the stream was left before its end")
                self._core.abort(request, error)
                with anyio.move_on_after(_CANCEL_WAIT_S, shield=True):
                    await collector.ended.until(lambda: collector.has_ended)

    def _run_in_runner(self, function: Callable[..., T], *arguments: object) -> "asyncio.Future[T]":
        self._require_running()
        return self._core.executor.submit(function, *arguments)

    def _new_executor(self) -> Executor:
        """A simulation overrides this, to answer steps without a model."""
        return Executor(self.cache.device)

    def _require_running(self) -> None:
        if self._task is None:
            raise EngineClosedError("the engine has not started: use it in an `async with`")
        if self._core.is_closing:
            raise self._core.closed_error()
        self._require_own_loop()

    def _require_own_loop(self) -> None:
        loop = running_loop()
        if self._task is not None and self._task.get_loop() is not loop:
            raise EngineClosedError(
                "the engine runs on another event loop, or in the process that forked this one, "
                "and serves only that"
            )


def _check_configs(cache: object, scheduler: object, adapters: object) -> None:
    for name, config, kind in (
        ("cache", cache, CacheConfig),
        ("scheduler", scheduler, SchedulerConfig),
        ("adapters", adapters, AdapterConfig),
    ):
        if config is not None:
            checks.instance(name, config, kind)
