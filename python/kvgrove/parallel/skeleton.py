"""A model without its weights, and the functions that read those one at a time.

So no process holds more than its own part of the model, and the one weight that is being divided.
"""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import safetensors.torch
import torch

from kvgrove.errors import UnsupportedModelError
from kvgrove.models import loader
from kvgrove.models.hooks import HOOK_TABLES
from kvgrove.models.identity import user_code
from kvgrove.models.image_text import auto_class, remove_towers
from kvgrove.models.kv_scales import Scales, read_kv_scales
from kvgrove.models.quantization import refuse_lost_scales
from kvgrove.models.weights import checkpoint_readers, replicate

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

Readers: TypeAlias = Mapping[str, Callable[[], torch.Tensor]]

_META = torch.device("meta")


class Skeleton(NamedTuple):
    module: "PreTrainedModel"
    """Its parameters are on the meta device, and its buffers on the CPU."""

    readers: Readers
    """By the name of each parameter. They give any dtype, on any device."""

    kv_scales: Scales


def skeleton_of_module(
    source: "PreTrainedModel",
    dtype: torch.dtype,
    language_model_only: bool,
    views: Mapping[int, torch.nn.Module] | None = None,
) -> Skeleton:
    _refuse_user_code(source)
    module = replicate(source, _META, dtype, False, views)
    if language_model_only:
        remove_towers(module)
    for part in module.modules():  # Only those that watch a pass are left, and they do not pickle.
        for table in HOOK_TABLES:
            vars(part)[table].clear()
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        _set(module, name, source.get_buffer(name).detach().to("cpu", buffer.dtype, copy=True))
    readers = {name: source.get_parameter(name).detach for name, _ in module.named_parameters()}
    return Skeleton(module, readers, Scales())


def skeleton_of_checkpoint(
    name: str,
    revision: str | None,
    config: "PreTrainedConfig",
    dtype: torch.dtype,
    language_model_only: bool,
) -> Skeleton:
    """Build what `from_pretrained` would, and map the files. Their pages are read only on use."""
    with loader.reading(name):
        files = loader.safetensors_files(name, revision, config)
    if not files:  # Other formats cannot be read in parts.
        cpu = torch.device("cpu")
        loaded, scales = loader.read_module(name, revision, config, cpu, dtype, language_model_only)
        with loader.checking(name):
            return skeleton_of_module(loaded, dtype, False)._replace(kv_scales=scales)
    with loader.checking(name):
        module = _build(config, dtype)
        _refuse_user_code(module)
    if language_model_only:
        remove_towers(module)
    with loader.reading(f"the generation_config.json of {name}"):
        if file := loader.find_file(name, revision, "generation_config.json"):
            module.generation_config = type(module.generation_config).from_pretrained(file.parent)
    with loader.reading(name), torch.no_grad():
        tensors = {
            key: own for path in files for key, own in safetensors.torch.load_file(path).items()
        }
        readers, unused = checkpoint_readers(module, tensors)
        _resolve_ties(module, readers)
        saved = module.state_dict(keep_vars=True)
        if missing := saved.keys() - readers.keys():
            raise ValueError(f"the checkpoint lacks {len(missing)} weights, such as {min(missing)}")
        for key, buffer in list(module.named_buffers(remove_duplicate=False)):
            if key in saved:
                _set(module, key, readers[key]().to(buffer.dtype, copy=True))
    with loader.checking(name):
        refuse_lost_scales(files, None, unused)
        return Skeleton(module, readers, read_kv_scales(files))


def _build(config: "PreTrainedConfig", dtype: torch.dtype) -> "PreTrainedModel":
    with _META:
        module: PreTrainedModel = auto_class(config).from_config(
            copy.deepcopy(config), dtype=dtype, attn_implementation="eager", trust_remote_code=False
        )
    vars(module)["name_or_path"] = config.name_or_path
    saved = module.state_dict(keep_vars=True)
    for pattern, wanted in module._get_dtype_plan(dtype).items():  # noqa: SLF001
        for name in filter(re.compile(pattern).search, saved):
            saved[name].data = saved[name].data.to(wanted)
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        if name not in saved:
            _set(module, name, torch.zeros_like(buffer, device="cpu"))
    module.initialize_weights()  # It computes the buffers that no checkpoint holds.
    module.train(False)
    return module


def _resolve_ties(module: torch.nn.Module, readers: dict[str, Callable[[], torch.Tensor]]) -> None:
    """Read a tied weight under any of its names. As in transformers, unequal ones are untied."""
    tied: dict[torch.Tensor, list[str]] = {}
    for name, weight in module.named_parameters(remove_duplicate=False):
        tied.setdefault(weight, []).append(name)
    for like, names in tied.items():
        first, *others = [name for name in names if name in readers] or [""]
        for name in names if first else ():
            if name in others and not readers[name]().equal(readers[first]()):
                _set(module, name, torch.nn.Parameter(torch.empty_like(like)))
            readers.setdefault(name, readers[first])


def _refuse_user_code(module: torch.nn.Module) -> None:
    for place, _ in user_code(module):
        raise UnsupportedModelError(f"{place}, and the other ranks run none of your code")


def _set(module: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(path), attribute, tensor)


def add_placeholders(module: torch.nn.Module, device: torch.device) -> None:
    """Put a skeleton on a device, where each parameter has its shape and just one element."""
    made: dict[torch.Tensor, torch.Tensor] = {}
    with torch.inference_mode(False):
        for name, weight in list(module.named_parameters(remove_duplicate=False)):
            if weight not in made:
                element = torch.zeros((), dtype=weight.dtype, device=device)
                made[weight] = torch.nn.Parameter(element.expand(weight.shape), False)
            _set(module, name, made[weight])
        module.to(device)


@contextmanager
def reading_layers(module: torch.nn.Module, readers: Readers) -> Iterator[None]:
    """Let a module with placeholders run: each layer has its real weights only while it runs."""
    names: dict[torch.Tensor, str] = {weight: name for name, weight in module.named_parameters()}
    placeholders = {weight: weight.data for weight in names}

    def fill(weights: list[torch.Tensor], *_: object) -> None:
        with torch.inference_mode(False):
            for weight in weights:
                weight.data = readers[names[weight]]().to(weight.device, weight.dtype)

    def empty(weights: list[torch.Tensor], *_: object) -> None:
        for weight in weights:
            weight.data = placeholders[weight]

    with ExitStack() as hooks:
        hooks.callback(empty, list(names))
        for part, weights in _layers_of(module):
            hooks.enter_context(part.register_forward_pre_hook(partial(fill, weights)))
            hooks.enter_context(part.register_forward_hook(partial(empty, weights)))
        yield


def _layers_of(module: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, list[Any]]]:
    """Yield each decoder layer with all its weights, and each other module with its own."""
    yield module, list(module.parameters(recurse=False))
    for child in module.children():
        if isinstance(child, torch.nn.ModuleList):
            yield from ((layer, list(layer.parameters())) for layer in child)
        else:
            yield from _layers_of(child)
