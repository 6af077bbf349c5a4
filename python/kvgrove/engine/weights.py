"""Keeps the cache in step with a model's weights: their label, their id, and their replacement."""

import itertools
import secrets
from collections.abc import ItemsView, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from kvgrove import checks
from kvgrove.cache.core import ModelId
from kvgrove.cache.manager import KVCacheManager
from kvgrove.errors import (
    ArgumentTypeError,
    InvalidArgumentError,
    KVGroveError,
    ModelError,
    UnsupportedModelError,
)
from kvgrove.models.hf import TransformersModel
from kvgrove.models.identity import is_plain, json_digest, tensor_digest, tensor_digests
from kvgrove.models.protocol import Model
from kvgrove.models.trainer import module_weights, read_weights, require_same_base

WeightSource = Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor]

_SAMPLES_PER_TENSOR = 256


class _Label(str):
    """The `model_id` that an update leaves on a model, for other engines to find.

    It equals the user's label, which may be used again, and carries a name that is not.
    """

    unique_name: str


class WeightsManager:
    """Gives the cache its `ModelId`, replaces weights, and notices when others change them.

    `is_stored` says whether stores or a connector keep the blocks, which needs a digest at once.
    """

    def __init__(self, model: Model, is_stored: bool) -> None:
        if is_stored and isinstance(model, TransformersModel):
            _require_identity(model)
        self._model: Any = model
        self._name: str | None = getattr(model, "model_id", None)
        if self._name is not None:
            checks.instance("model_id", self._name, str)
        self._num_updates = 0
        self.model_id = self._new_id(self._name, is_stored)
        self._take_sample()

    def check(self, cache: KVCacheManager, was_idle: bool) -> None:
        """Before a step is scheduled, make sure that the cache belongs to the present weights.

        Shared weights are compared only if the engine `was_idle` or paused since the last call.
        """
        name = getattr(self._model, "model_id", None)
        if isinstance(name, _Label) and name is not self._name:  # Another engine has updated it.
            self._name = name
            self.model_id = self._new_id(name, cache.identity.is_needed)
            cache.reset(model_id=self.model_id)
            self._take_sample()
        elif cache.core.model_id is not self.model_id and not isinstance(
            self._model, TransformersModel
        ):
            self.model_id = cache.identity  # The user has reset the cache, as new weights require.
            self._take_sample()
        elif was_idle and self._sample and not _is_same(self._sample, sample_values(self._shared)):
            raise ModelError(
                "the weights that the engine shares with you have changed: call update_weights"
            )

    def prepare(self, named_tensors: object, label: str | None) -> WeightSource:
        """Refuse wrong arguments, and gather and merge a trainer's weights, before the pause.

        This runs in the call itself, so that the ranks' collectives come in their program's order.
        """
        if label is not None:
            checks.instance("model_id", label, str)
        if not isinstance(named_tensors, Iterable | torch.nn.Module):
            kind = type(named_tensors).__name__
            raise ArgumentTypeError(
                f"named_tensors must be a module, pairs or a mapping, not {kind}"
            )
        if not hasattr(self._model, "load_weights"):
            raise InvalidArgumentError("the model has no `load_weights` to update it with")
        if isinstance(self._model, TransformersModel):
            return read_weights(named_tensors, self._model.module)
        if isinstance(named_tensors, torch.nn.Module):
            is_module = isinstance(self._model, torch.nn.Module)
            return module_weights(named_tensors, self._model if is_module else None)
        return named_tensors

    def check_base_of(self, adapter: object) -> None:
        """Refuse a live adapter that was trained over other weights."""
        if isinstance(adapter, torch.nn.Module) and isinstance(self._model, TransformersModel):
            require_same_base(adapter, self._model.stock, self._model.digest.read)

    def update(self, cache: KVCacheManager, named_tensors: WeightSource, label: str | None) -> None:
        """Replace the weights and reset the cache. Call it where the model runs, between steps."""
        digests: list[str] | None = None
        if not isinstance(self._model, TransformersModel):
            self.check(cache, was_idle=False)
            named_tensors = _nonempty(named_tensors)
            if cache.identity.is_needed:
                named_tensors, digests = _digesting(named_tensors)
        try:
            self._model.load_weights(named_tensors)
        except Exception as error:
            if not isinstance(error, KVGroveError):  # It may have stopped halfway.
                self._rename(cache, None, None)
            raise
        self._rename(cache, label, digests)

    def _rename(self, cache: KVCacheManager, label: str | None, digests: list[str] | None) -> None:
        """Name the new weights. An update may be partial, so the name depends on the old one."""
        self._num_updates += 1
        name = _Label(f"update-{self._num_updates}" if label is None else label)
        if digests is None:
            name.unique_name = secrets.token_hex(16)
        else:
            name.unique_name = json_digest([cache.identity.key, label, sorted(digests)])
        with suppress(AttributeError):  # A read-only one follows the weights by itself.
            self._model.model_id = name
        self._name = name
        self.model_id = self._new_id(name, cache.identity.is_needed)
        cache.reset(model_id=self.model_id)
        self._take_sample()

    def _new_id(self, name: str | None, is_needed: bool) -> ModelId:
        model, label = self._model, None if name is None else str(name)
        if isinstance(model, TransformersModel):
            return ModelId(label, model.digest, is_needed, placeholder=model.name)
        return ModelId(label, partial(_digest_custom, model, name), is_needed)

    def _take_sample(self) -> None:
        self._shared: list[torch.Tensor] = []
        if isinstance(self._model, TransformersModel):
            self._shared += self._model.shared_weights()
        elif isinstance(self._model, torch.nn.Module):
            self._shared += filter(is_plain, self._model.parameters())
        self._sample = sample_values(self._shared)


def _require_identity(model: TransformersModel) -> None:
    if reason := model.digest.missing_name():
        raise UnsupportedModelError(
            f"stores and connectors cannot tell {model.name} from other models, since {reason}: "
            "give from_pretrained a model_id that changes whenever that does"
        )


def _digest_custom(model: Model, name: str | None) -> str | None:
    """Identify a model of the user's own by its name, and by its tensors if it is a module."""
    name = name.unique_name if isinstance(name, _Label) else name
    if not name or not isinstance(model, torch.nn.Module):
        return name
    named = itertools.chain(model.named_parameters(), model.named_buffers())
    tensors = {path: tensor for path, tensor in named if is_plain(tensor)}
    return f"{name}+{json_digest(tensor_digests(tensors))}" if tensors else name


def _nonempty(named_tensors: WeightSource) -> WeightSource:
    if isinstance(named_tensors, Iterator):
        first = list(itertools.islice(named_tensors, 1))
        named_tensors, is_empty = itertools.chain(first, named_tensors), not first
    else:
        is_empty = isinstance(named_tensors, Sized) and not len(named_tensors)
    if is_empty:
        raise InvalidArgumentError(
            "named_tensors holds no weights (an iterator can be used only once)"
        )
    return named_tensors


def _digesting(named_tensors: Any) -> tuple[WeightSource, list[str] | None]:
    """Return the same weights, and a list that has their digests once they have been read."""
    digests: list[str] = []

    def note(pair: Any) -> Any:
        match pair:
            case (str() as name, tensor) if is_plain(tensor):
                digests.append(f"{name} {tensor_digest(tensor)}")
            case _:
                digests.append(secrets.token_hex(16))
        return pair

    if isinstance(named_tensors, Iterator):
        return map(note, named_tensors), digests
    if not isinstance(named_tensors, dict | list | tuple | ItemsView):
        return named_tensors, None  # Reading it runs the user's code, which may not work twice.
    for pair in named_tensors.items() if isinstance(named_tensors, dict) else named_tensors:
        note(pair)
    return named_tensors, digests


def sample_values(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copy evenly spaced values of each tensor, with one transfer for each device and dtype."""
    pieces: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for tensor in tensors:
        stride = tensor.numel() // _SAMPLES_PER_TENSOR | 1  # An odd stride visits many columns.
        values = tensor.detach().reshape(-1)[::stride]
        pieces.setdefault((tensor.device, tensor.dtype), []).append(values)
    return [torch.cat(group).cpu().view(torch.uint8) for group in pieces.values()]


def _is_same(a: list[torch.Tensor], b: list[torch.Tensor]) -> bool:
    return len(a) == len(b) and all(map(torch.equal, a, b))
