"""The engine without `async`, for scripts and notebooks."""

import os
import threading
import weakref
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NoReturn, Self, TypeAlias, overload

import torch

from kvgrove import checks
from kvgrove.cache.inputs import Integers
from kvgrove.cache.manager import KVCacheManager
from kvgrove.engine.engine_thread import EngineThread
from kvgrove.engine.input_processor import Prompt
from kvgrove.engine.offline_batch import OfflineBatch
from kvgrove.engine.offline_engine import OfflineEngine
from kvgrove.engine.weights import WeightSource
from kvgrove.errors import ArgumentTypeError, KVGroveError
from kvgrove.lora.manager import PeftCacheManager
from kvgrove.models.protocol import Model
from kvgrove.models.tokenizer import Tokenizer
from kvgrove.outputs import EngineStats, Result, Score
from kvgrove.params import BeamSearch, Sampling

Continuations: TypeAlias = Iterable[str | Integers]
Decoding: TypeAlias = Sampling | BeamSearch | None
Salt: TypeAlias = str | bytes | None


class LLM:
    """An `Engine` behind plain calls. It takes the same model and options.

    Any thread may call it, with or without a running event loop. It is closed by `close`, by
    leaving a `with`, by garbage collection, or when the interpreter exits.
    """

    def __init__(self, model: Model, **options: Any) -> None:
        self._start(OfflineEngine(model, **options))

    @classmethod
    def from_pretrained(
        cls, name_or_folder: str | os.PathLike[str] | torch.nn.Module, **options: Any
    ) -> Self:
        """Load a transformers model, with the options of `Engine.from_pretrained`."""
        llm = cls.__new__(cls)
        llm._start(OfflineEngine.from_pretrained(name_or_folder, **options))  # noqa: SLF001
        return llm

    def _start(self, engine: OfflineEngine) -> None:
        self._engine = engine
        self._caller = threading.local()
        self._pausing_threads: list[int] = []
        self._thread = EngineThread(engine)
        weakref.finalize(self, self._thread.stop).atexit = False
        self._thread.start()

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError("an LLM cannot be pickled or copied: make one in each process")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Fail the calls that other threads have under way, flush, and free the cache's memory."""
        self._thread.close()

    @property
    def cache(self) -> KVCacheManager:
        return self._engine.cache

    @property
    def adapters(self) -> PeftCacheManager:
        return self._engine.adapters

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._engine.tokenizer

    @property
    def default_sampling(self) -> Sampling:
        """What the model's generation config asks for. It serves where no decoding is given."""
        return self._engine.default_sampling

    @default_sampling.setter
    def default_sampling(self, sampling: Sampling) -> None:
        self._engine.default_sampling = sampling

    @property
    def max_request_tokens(self) -> int | None:
        """The most tokens of a prompt and its answer, or `None` if there is no limit."""
        return self._engine.max_request_tokens

    @property
    def partial_results(self) -> list[Any] | None:
        """If this thread's last list of prompts was stopped by an error or Ctrl-C, its results.

        A prompt that had not ended has `None`.
        """
        results: list[Any] | None = getattr(self._caller, "partial_results", None)
        return results

    @overload
    def generate(
        self,
        prompts: Iterable[Prompt],
        decoding: Decoding | Iterable[Decoding] = None,
        *,
        salt: Salt | Iterable[Salt] = None,
        adapter: str | Iterable[str | None] | None = None,
        progress: bool = True,
        return_exceptions: Literal[False] = False,
    ) -> list[Result]: ...

    @overload
    def generate(
        self,
        prompts: Iterable[Prompt],
        decoding: Decoding | Iterable[Decoding] = None,
        *,
        salt: Salt | Iterable[Salt] = None,
        adapter: str | Iterable[str | None] | None = None,
        progress: bool = True,
        return_exceptions: bool,
    ) -> list[Result | KVGroveError]: ...

    def generate(
        self,
        prompts: Iterable[Prompt],
        decoding: Decoding | Iterable[Decoding] = None,
        *,
        salt: Salt | Iterable[Salt] = None,
        adapter: str | Iterable[str | None] | None = None,
        progress: bool = True,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """Answer each prompt, in an order that reuses prefixes. The results are in their order.

        `decoding`, `salt` and `adapter` are each one value, or a list with one for each prompt.

        A prompt's error has its `prompt_index`. It stops the call, as Ctrl-C does, and leaves
        `partial_results`. With `return_exceptions`, it takes the place of the result instead.
        """
        engine = self._engine

        def answer(
            prompt: Prompt, decoding: Decoding, salt: Salt, adapter: str | None, tenant: bytes
        ) -> Awaitable[Result]:
            return engine.generate(prompt, decoding, salt=salt, adapter=adapter, tenant=tenant)

        batch = OfflineBatch(self._thread, engine.check, answer, return_exceptions)
        options = {"decoding": decoding, "salt": salt, "adapter": adapter}
        return self._run(batch, "prompts", prompts, options, progress)

    def score(
        self,
        context: Prompt,
        continuations: Continuations,
        *,
        salt: Salt = None,
        adapter: str | None = None,
    ) -> list[Score]:
        """Return how likely each continuation is after one context, as `Engine.score` does."""
        self._require_unpaused()
        given = checks.values_of("continuations", continuations)
        return self._thread.call(
            partial(self._engine.score, context, given, salt=salt, adapter=adapter)
        )

    @overload
    def score_batch(
        self,
        contexts: Iterable[Prompt],
        continuations: Iterable[Continuations],
        *,
        salt: Salt | Iterable[Salt] = None,
        adapter: str | Iterable[str | None] | None = None,
        progress: bool = True,
        return_exceptions: Literal[False] = False,
    ) -> list[list[Score]]: ...

    @overload
    def score_batch(
        self,
        contexts: Iterable[Prompt],
        continuations: Iterable[Continuations],
        *,
        salt: Salt | Iterable[Salt] = None,
        adapter: str | Iterable[str | None] | None = None,
        progress: bool = True,
        return_exceptions: bool,
    ) -> list[list[Score] | KVGroveError]: ...

    def score_batch(
        self,
        contexts: Iterable[Prompt],
        continuations: Iterable[Continuations],
        *,
        salt: Salt | Iterable[Salt] = None,
        adapter: str | Iterable[str | None] | None = None,
        progress: bool = True,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """Score a list of continuations for each context. All else is as in `generate`."""
        engine = self._engine

        def answer(
            context: Prompt, given: Continuations, salt: Salt, adapter: str | None, tenant: bytes
        ) -> Awaitable[list[Score]]:
            return engine.score(context, given, salt=salt, adapter=adapter, tenant=tenant)

        batch = OfflineBatch(self._thread, engine.check_scoring, answer, return_exceptions)
        options = {"continuations": continuations, "salt": salt, "adapter": adapter}
        return self._run(batch, "contexts", contexts, options, progress)

    @contextmanager
    def paused(self, release_memory: bool = False) -> Iterator[None]:
        """Hold the engine between two steps. `release_memory` gives the pool's memory back."""
        self._pausing_threads.append(thread := threading.get_ident())
        try:
            with self._thread.entered(partial(self._engine.paused, release_memory)):
                yield
        finally:
            self._pausing_threads.remove(thread)

    def update_weights(
        self,
        named_tensors: WeightSource | torch.nn.Module,
        *,
        model_id: str | None = None,
        running: Literal["continue", "recompute"] = "continue",
    ) -> None:
        """Replace weights between two steps and reset the cache, as `Engine.update_weights`."""
        self._thread.call(
            partial(self._engine.update_weights, named_tensors, model_id=model_id, running=running)
        )

    def load_adapter(self, name: str, folder: str | os.PathLike[str] | torch.nn.Module) -> None:
        """Load a LoRA adapter for prompts to name, as `Engine.load_adapter` does."""
        self._thread.call(partial(self._engine.load_adapter, name, folder))

    def unload_adapter(self, name: str) -> None:
        """Forget an adapter's name. Its memory goes when its last request ends."""
        self._thread.call(partial(self._engine.unload_adapter, name))

    def stats(self) -> EngineStats:
        """Count steps, tokens and requests. `llm.cache.stats()` counts blocks and hits."""
        return self._engine.stats()

    def _run(
        self,
        batch: OfflineBatch,
        name: str,
        prompts: Iterable[Any],
        options: Mapping[str, Any],
        progress: bool,
    ) -> list[Any]:
        self._caller.partial_results = None
        self._require_unpaused()
        try:
            batch.run(name, prompts, options, checks.instance("progress", progress, bool))
        except BaseException as error:
            self._caller.partial_results = batch.results
            if batch.num_ended:
                error.add_note(f"{batch.num_ended:,} results are in the LLM's `partial_results`.")
            raise
        return batch.results

    def _require_unpaused(self) -> None:
        self._thread.require_callable()
        if not self._engine.is_running:
            raise self._engine.closed_error()
        if threading.get_ident() in self._pausing_threads:
            raise KVGroveError("no answer can come inside `paused`: leave the block first")
