"""The engine without `async`, for scripts and notebooks."""

import asyncio
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

from kvgrove.cache.manager import KVCacheManager
from kvgrove.engine.engine import Engine
from kvgrove.engine.engine_thread import EngineThread
from kvgrove.engine.input_processor import Prompt
from kvgrove.engine.weights import WeightSource
from kvgrove.errors import KVGroveError
from kvgrove.models.protocol import Model
from kvgrove.models.tokenizer import Tokenizer
from kvgrove.outputs import EngineStats, Result
from kvgrove.params import BeamSearch, Sampling

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class LLM:
    """An `Engine` behind plain calls. It takes the same model and options."""

    def __init__(self, model: Model, **options: Any) -> None:
        self._start(Engine(model, **options))

    @classmethod
    def from_pretrained(
        cls, name_or_folder: "str | os.PathLike[str] | PreTrainedModel", **options: Any
    ) -> Self:
        """Load a transformers model, with the options of `Engine.from_pretrained`."""
        llm = cls.__new__(cls)
        llm._start(Engine.from_pretrained(name_or_folder, **options))  # noqa: SLF001
        return llm

    def _start(self, engine: Engine) -> None:
        self._engine = engine
        self._pausing_threads: list[int] = []
        self._thread = EngineThread(engine)
        weakref.finalize(self, self._thread.stop).atexit = False
        self._thread.start()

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

    def generate(
        self,
        prompts: Iterable[Prompt],
        decoding: Sampling | BeamSearch | list[Sampling | BeamSearch] | None = None,
        *,
        salt: str | bytes | None = None,
        adapter: str | None = None,
        progress: bool = True,
    ) -> list[Result]:
        """Answer each prompt, and return the results in the prompts' order."""
        if threading.get_ident() in self._pausing_threads:
            raise KVGroveError("no answer can come inside `paused`: leave the block first")
        prompts = list(prompts)
        decodings = decoding if isinstance(decoding, list) else [decoding] * len(prompts)
        generate = partial(self._engine.generate, salt=salt, adapter=adapter)
        return self._thread.call(lambda: asyncio.gather(*map(generate, prompts, decodings)))

    @contextmanager
    def paused(self, release_memory: bool = False) -> Iterator[None]:
        """Hold the engine between two steps. `release_memory` gives the pool's memory back."""
        pause, thread = AsyncExitStack(), threading.get_ident()
        self._pausing_threads.append(thread)
        try:
            self._thread.call(
                lambda: pause.enter_async_context(self._engine.paused(release_memory))
            )
            yield
        finally:
            self._pausing_threads.remove(thread)
            if self._engine.is_running:
                self._thread.call(pause.aclose)

    def update_weights(
        self,
        source: WeightSource,
        *,
        model_id: str | None = None,
        running: Literal["continue", "recompute"] = "continue",
    ) -> None:
        """Replace weights between two steps and reset the cache, as `Engine.update_weights`."""
        self._thread.call(
            partial(self._engine.update_weights, source, model_id=model_id, running=running)
        )

    def load_adapter(self, name: str, source: Any) -> None:
        """Load a LoRA adapter for prompts to name, as `Engine.load_adapter` does."""
        self._thread.call(partial(self._engine.load_adapter, name, source))

    def unload_adapter(self, name: str) -> None:
        """Forget an adapter's name. Its memory goes when its last request ends."""
        self._thread.call(partial(self._engine.unload_adapter, name))

    def stats(self) -> EngineStats:
        """Count steps, tokens and requests. `llm.cache.stats()` counts blocks and hits."""
        return self._engine.stats()
