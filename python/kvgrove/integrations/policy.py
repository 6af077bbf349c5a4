"""An engine that follows a model under training, and leaves the memory to it between rollouts."""

import logging
import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from kvgrove.engine.input_processor import Prompt
from kvgrove.engine.llm import LLM
from kvgrove.engine.weights import sample_values
from kvgrove.errors import EngineClosedError, UnsupportedAdapterError
from kvgrove.models.identity import is_plain
from kvgrove.models.wrappers import is_a, reshard, saved_tensors
from kvgrove.outputs import Result
from kvgrove.params import BeamSearch, Sampling

_log = logging.getLogger("kvgrove")

_ADAPTER = "policy"


class Policy:
    """The engine's copy of `model`, at a `version`. `options` go to `LLM.from_pretrained`.

    A version is any value that changes when the weights may have, such as the trainer's step.
    If only a LoRA adapter is trained, the engine keeps the base model and takes only the adapter.
    """

    def __init__(self, model: Any, options: Mapping[str, Any], version: object) -> None:
        self._model, self._version = model, version
        self._pause = ExitStack()
        self._adapter: str | None = None
        self._llm: LLM | None = None
        if _trains_only_adapter(model):
            try:
                self._llm, self._adapter = _load_with_adapter(model, options), _ADAPTER
            except UnsupportedAdapterError as error:
                _log.warning("each update takes all the merged weights, because %s", error)
        self._llm = self._llm or LLM.from_pretrained(model, **options)
        self._base, self._trained = self._fingerprints()
        self._finalizer = weakref.finalize(self, _close, self._llm, self._pause)

    def follow(self, model: Any, version: object) -> bool:
        """Take the weights if they or the version changed. `False` asks for a new `Policy`."""
        if model is not self._model or self._llm is None:
            return False
        base, trained = self._fingerprints()
        if base != self._base or (self._adapter and not _trains_only_adapter(model)):
            return False
        if (version, trained) != (self._version, self._trained):
            if self._adapter:
                self._llm.load_adapter(self._adapter, model)
            else:
                self._llm.update_weights(model)
            self._version, self._trained = version, trained
        return True

    def generate(
        self, prompts: list[Prompt], decodings: list[Sampling | BeamSearch]
    ) -> list[Result]:
        """Take the pool's memory back, if it has been released, and answer."""
        if self._llm is None:
            raise EngineClosedError("the engine is closed")
        self._pause.close()
        return self._llm.generate(prompts, decodings, adapter=self._adapter, progress=False)

    def release_memory(self) -> None:
        """Give the pool's memory back until the next `generate`."""
        if self._llm is not None:
            self._pause.enter_context(self._llm.paused(release_memory=True))

    def close(self) -> None:
        self._llm = None
        self._finalizer()

    def _fingerprints(self) -> tuple[object, object]:
        """Return those of the weights that an update leaves out, and of those that it takes."""
        reshard(self._model)
        state = saved_tensors(self._model)
        base = {name for name in state if self._adapter and not _in_adapter(self._model, name)}
        return (
            _fingerprint(value for name, value in state.items() if name in base),
            _fingerprint(value for name, value in state.items() if name not in base),
        )


def _fingerprint(values: Iterable[torch.Tensor]) -> object:
    """Use both torch's counters, which miss writes through `data`, and a sample of the values."""
    tensors = list(values)
    versions = [tensor._version for tensor in tensors if not tensor.is_inference()]  # noqa: SLF001
    sample = sample_values([tensor for tensor in tensors if is_plain(tensor)])
    return versions, [part.numpy().tobytes() for part in sample]


def _trains_only_adapter(model: Any) -> bool:
    return is_a(model, "peft.PeftModel") and all(
        _in_adapter(model, name)
        for name, weight in model.named_parameters()
        if weight.requires_grad
    )


def _in_adapter(model: Any, weight_name: str) -> bool:
    return model.active_adapter in weight_name.split(".")


def _load_with_adapter(model: Any, options: Mapping[str, Any]) -> LLM:
    flags = {name: weight.requires_grad for name, weight in model.named_parameters()}
    try:
        with model.disable_adapter():
            llm = LLM.from_pretrained(model, **options)
    finally:  # PEFT unfreezes the whole adapter when it enables it again.
        for name, weight in model.named_parameters():
            weight.requires_grad_(flags[name])
    try:
        llm.load_adapter(_ADAPTER, model)
    except BaseException:
        llm.close()
        raise
    return llm


def _close(llm: LLM, pause: ExitStack) -> None:
    with pause:  # Ending the pause first would take the pool's memory back for nothing.
        llm.close()
