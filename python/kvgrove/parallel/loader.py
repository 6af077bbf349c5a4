"""From a name, a folder or a loaded model to a checked `ParallelModel`, on ranks that are running.

Cheap refusals come before any process starts. Rank 0 then reads each weight, and sends every rank
its part. The load-time check compares the ranks' logits with those of the undivided model, which
rank 0 runs one layer at a time.
"""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from kvgrove import checks
from kvgrove.errors import (
    ArgumentTypeError,
    DeviceError,
    InvalidArgumentError,
    ModelLoadError,
    UnsupportedModelError,
)
from kvgrove.models import loader
from kvgrove.models.footprint import probe_on_meta
from kvgrove.models.identity import checkpoint_id
from kvgrove.models.image_text import takes_images
from kvgrove.models.kv_scales import by_cache_layer
from kvgrove.models.probe import refuse_by_config
from kvgrove.models.quantization import quantization_method, refuse_quantized
from kvgrove.models.quantized_layers import has_quantized_layers
from kvgrove.models.self_check import check_against_stock, paged_logits
from kvgrove.models.tokenizer import Tokenizer
from kvgrove.models.trainer import unwrap_model
from kvgrove.models.weights import main_dtype, replicate
from kvgrove.parallel import launch, worker
from kvgrove.parallel import model as shards
from kvgrove.parallel.channel import dumps
from kvgrove.parallel.collectives import Collectives
from kvgrove.parallel.group import RankGroup
from kvgrove.parallel.model import ParallelModel
from kvgrove.parallel.plan import apply_plan, plan_shards
from kvgrove.parallel.rank import Rank
from kvgrove.parallel.skeleton import (
    Skeleton,
    add_placeholders,
    reading_layers,
    skeleton_of_checkpoint,
    skeleton_of_module,
)
from kvgrove.sizing import Costs
from kvgrove.storage.memory import resolve_device
from kvgrove.storage.pool import lay_out

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_REFUSED_OPTIONS = {
    "deterministic": "a sum over ranks is rounded in an order that depends on the batch",
    "share_weights": "each rank holds its own part of the weights",
    "quantization": "quantized layers are not divided",
}


@contextmanager
def model_loader(size: object, timeout_s: object, cuda_graphs: list[int] | None) -> Iterator[Any]:
    """Give a function like `models.loader.load`. If the block raises, its ranks are let go."""
    count = checks.integer("tensor_parallel_size", size, 1, checks.MAX_RANKS)
    deadline_s = checks.real("distributed_timeout_s", timeout_s, 1, 86_400)
    if count == 1:
        yield loader.load
        return
    if cuda_graphs:
        raise InvalidArgumentError("tensor parallelism runs without CUDA graphs: drop cuda_graphs")
    serve_if_follower(count)
    own = _Loader(count, deadline_s)
    try:
        yield own.load
    except BaseException:
        if own.group is not None:
            own.group.release()
        raise


def serve_if_follower(size: int) -> None:
    """In one of torchrun's other ranks, serve rank 0 and then exit. The script is that rank's."""
    if index := launch.torchrun_rank(size):
        worker.serve(launch.torchrun_folder(), index, size)
        raise SystemExit(0)


class _Loader:
    def __init__(self, size: int, timeout_s: float) -> None:
        self._size = size
        self._timeout_s = timeout_s
        self.group: RankGroup | None = None

    def load(
        self,
        source: object,
        *,
        revision: str | None,
        device: torch.device | str | None,
        dtype: torch.dtype | str | None,
        tokenizer: Any,
        model_id: str | None,
        is_stored: bool,
        language_model_only: bool,
        **refused: object,
    ) -> tuple[ParallelModel, Tokenizer | None]:
        loader.check_names(source, revision, model_id)
        checks.instance("language_model_only", language_model_only, bool)
        for option, value in refused.items():
            if value not in (None, False):
                raise InvalidArgumentError(
                    f"{option} does not work with tensor parallelism, since "
                    f"{_REFUSED_OPTIONS[option]}"
                )
        uncast = None
        if isinstance(source, str | os.PathLike):
            devices = _devices(loader.choose_device(device), self._size)
            name = loader.locate(source)
            config = loader.read_config(name, revision)
            _refuse(name, config, language_model_only)
            dtype = loader.choose_dtype(dtype, devices[0])
            skeleton = skeleton_of_checkpoint(name, revision, config, dtype, language_model_only)
            text = loader.tokenizer_for(name, revision, tokenizer)
        else:
            module, name, views = _unwrapped(source)
            _refuse(name, module.config, language_model_only)
            devices = _devices(loader.choose_device(device or module.device), self._size)
            dtype = loader.choose_dtype(dtype or main_dtype(module), devices[0])
            with loader.checking(name):
                skeleton = skeleton_of_module(module, dtype, language_model_only, views)
                if dtype != main_dtype(module):
                    uncast = replicate(module, None, main_dtype(module), True, views)
            text = loader.load_tokenizer(tokenizer)

        with loader.checking(f"{name} on {self._size} ranks"):
            model = self._divide(skeleton, devices, model_id, uncast)
            if uncast is not None and is_stored:  # Stores know it by its weights before the cast.
                model.digest.reset(checkpoint_id(module))
        return model, text

    def _divide(
        self, skeleton: Skeleton, devices: list[torch.device], model_id: str | None, uncast: Any
    ) -> ParallelModel:
        whole, readers, kv_scales = skeleton
        if not whole.can_generate():
            raise UnsupportedModelError(f"{type(whole).__name__} is not a causal language model")
        plan = plan_shards(whole, self._size)
        layers = probe_on_meta(whole.config).layers
        try:
            pickled = dumps(whole)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UnsupportedModelError(f"it cannot be sent to other ranks: {error}") from None

        self.group = group = RankGroup.acquire(self._size)
        group.set_up(devices, max(self._timeout_s, launch.STARTUP_TIMEOUT_S))
        group.run(shards.build_shard, pickled, plan)
        for name, _ in whole.named_parameters():
            shards.scatter_weight(group, name, readers[name]())
        found, *others = group.run(shards.probe_shard)
        if any(other.layers != found.layers for other in others):
            raise UnsupportedModelError("its plan gives the ranks unequal shares of its heads")
        layers = shards.whole_layers(found.layers, layers, self._size)
        add_placeholders(whole, devices[0])
        model = ParallelModel(group, found, whole, model_id)
        group.rank.model = model
        group.run(shards.finish_shard, pickled, found, own=lambda: None)

        def run_paged(_: object, tokens: torch.Tensor) -> torch.Tensor:
            return group.run(_paged_logits, tokens)[0]

        with reading_layers(whole, readers):
            check_against_stock(model, whole, uncast, run_paged)
        model.layers = layers
        model.kv_scales = by_cache_layer(kv_scales, layers, found.decoder_layers)
        group.set_timeout(self._timeout_s)
        return model


def _paged_logits(rank: Rank, tokens: torch.Tensor) -> torch.Tensor:
    with rank.model.packed.keeping_reads():
        logits = paged_logits(rank.model, tokens)
    return logits[:0] if rank.index else logits


def _unwrapped(source: object) -> tuple[Any, str, dict[int, torch.nn.Module]]:
    from transformers import PreTrainedModel

    module = source
    views: dict[int, torch.nn.Module] = {}
    if isinstance(source, torch.nn.Module):
        module, _, views = unwrap_model(source, False)
    if not isinstance(module, PreTrainedModel):
        raise ArgumentTypeError(
            f"a model must be a name, a folder or a transformers model, not {type(module).__name__}"
        )
    name = module.name_or_path or type(module).__name__
    if any(weight.is_meta for weight in module.parameters()):
        raise ModelLoadError(f"cannot load {name}: it has weights on the meta device")
    with loader.checking(name):
        refuse_by_config(module.config)
        refuse_quantized(module)
        if has_quantized_layers(module):
            raise UnsupportedModelError("tensor parallelism does not divide its quantized layers")
    return module, name, views


def _refuse(name: str, config: "PreTrainedConfig", language_model_only: bool) -> None:
    with loader.checking(name):
        if method := quantization_method(config):
            raise UnsupportedModelError(
                f"it is quantized with {method}, and tensor parallelism divides only plain weights"
            )
        if takes_images(config) and not language_model_only:
            raise UnsupportedModelError(
                "it takes images, and tensor parallelism serves only text: give "
                "language_model_only=True"
            )


def _devices(first: torch.device, size: int) -> list[torch.device]:
    """Return each rank's device. GPUs are counted from rank 0's."""
    if first.type != "cuda":
        return [first] * size
    if (count := torch.cuda.device_count()) < first.index + size:
        raise DeviceError(
            f"tensor_parallel_size={size} needs {size} GPUs from {first} on, but there are {count}"
        )
    return [resolve_device(f"cuda:{first.index + rank}") for rank in range(size)]


def block_bytes_on_each_rank(source: str, size: int, costs: Costs, element_bytes: int) -> int:
    """Return one rank's part of a block, from a model's config alone."""
    config = loader.read_config(name := loader.locate(source))
    _refuse(name, config, language_model_only=True)
    collectives = Collectives(0, size, torch.device("meta"))

    def divide(module: Any) -> None:
        apply_plan(module, plan_shards(module, size), collectives)

    with loader.checking(f"{name} on {size} ranks"), collectives.alone():
        layers = probe_on_meta(config, divide).layers
    return sum(lay_out(layers, costs.groups, element_bytes, costs.tokens_per_block)[0])
