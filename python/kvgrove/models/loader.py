"""From a name, a folder or a loaded transformers model to a checked `TransformersModel`.

Cheap refusals come first: the arguments, then the config, and only then are weights read. Code
from a model's repository is never run.
"""

import copy
import json
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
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
from kvgrove.kernels.backend import DTYPES
from kvgrove.models import determinism, int8
from kvgrove.models.hf import TransformersModel, redirect
from kvgrove.models.identity import ModelDigest, checkpoint_id
from kvgrove.models.image_text import auto_class, remove_towers, takes_images
from kvgrove.models.kv_scales import Scales, by_cache_layer, module_kv_scales, read_kv_scales
from kvgrove.models.layer_parts import DecoderParts
from kvgrove.models.probe import probe, refuse_by_config
from kvgrove.models.quantization import (
    LIBRARY_METHODS,
    fixed_dtype,
    prepare_config,
    refuse_lost_scales,
    refuse_quantized,
)
from kvgrove.models.quantized_layers import has_quantized_layers, prepare_layers
from kvgrove.models.recognition import recognize
from kvgrove.models.self_check import check_against_stock
from kvgrove.models.tokenizer import Tokenizer
from kvgrove.models.tracing import UnrecognizedError
from kvgrove.models.trainer import unwrap_model
from kvgrove.models.weights import SharedWeights, main_dtype, replicate, shallow_copy
from kvgrove.storage.memory import resolve_device

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")


def load(
    source: str | os.PathLike[str] | torch.nn.Module,
    *,
    revision: str | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    tokenizer: "str | os.PathLike[str] | PreTrainedTokenizerBase | None" = None,
    share_weights: bool = False,
    model_id: str | None = None,
    is_stored: bool = False,
    language_model_only: bool = False,
    deterministic: bool = False,
    quantization: str | None = None,
) -> tuple[TransformersModel, Tokenizer | None]:
    """Return the model, and its tokenizer if it has one or `tokenizer` gives one.

    By default a name or folder is loaded onto CUDA if there is a GPU, in the dtype that is fast
    there. A loaded model keeps its device and dtype, and is copied: the result shares nothing with
    it, or with `share_weights` only the weights' memory. `is_stored` says that stores or a
    connector will need the model's digest. `language_model_only` leaves out a model's towers.

    Raises `ModelLoadError` if something cannot be found or read, and `UnsupportedModelError` if
    the model's answers could differ from transformers' own.
    """
    from transformers import PreTrainedModel

    checks.instance("share_weights", share_weights, bool)
    checks.instance("language_model_only", language_model_only, bool)
    checks.instance("deterministic", deterministic, bool)
    is_int8 = int8.is_chosen(quantization)
    check_names(source, revision, model_id)
    is_users, original, views = isinstance(source, torch.nn.Module), None, None
    if isinstance(source, torch.nn.Module):
        source, original, views = unwrap_model(source, share_weights)
    if isinstance(source, PreTrainedModel):
        name = source.name_or_path or type(source).__name__
        if any(weight.is_meta for weight in source.parameters()):
            raise ModelLoadError(f"cannot load {name}: it has weights on the meta device")
        with checking(name):
            refuse_by_config(source.config)
            refuse_quantized(source)
        device = choose_device(source.device if device is None else device)
        dtype = choose_dtype(main_dtype(source) if dtype is None else dtype, device)
        text = load_tokenizer(tokenizer)
        is_converted = (device, dtype) != (source.device, main_dtype(source))
        if is_converted and (share_weights or has_quantized_layers(source)):
            what = "share_weights" if share_weights else "a loaded, quantized model"
            raise InvalidArgumentError(
                f"{what} needs the model's own device and dtype, not {device} and {dtype}"
            )
        module, kv_scales = source, Scales()
    elif isinstance(source, str | os.PathLike):
        device = choose_device(device)
        if deterministic:  # Before the weights are read.
            determinism.refuse_device(device)
        if is_int8:
            int8.refuse_device(device)
        is_default, dtype = dtype is None, choose_dtype(dtype, device)
        name = locate(source)
        config = read_config(name, revision)
        if (fixed := fixed_dtype(config)) and fixed != dtype and not is_default:
            raise InvalidArgumentError(f"{name} was quantized for {fixed}, and not for {dtype}")
        dtype = fixed or dtype
        module, kv_scales = read_module(name, revision, config, device, dtype, language_model_only)
        text = tokenizer_for(name, revision, tokenizer)
    else:
        raise ArgumentTypeError(
            f"a model must be a name, a folder or a transformers model, not {type(source).__name__}"
        )

    with checking(name):
        if not module.can_generate():
            raise UnsupportedModelError(f"{type(module).__name__} is not a causal language model")
        if is_int8:
            int8.refuse_device(device)
            int8.refuse_module(module)
        replica = replicate(module, device, dtype, share_weights or not is_users, views)
        if language_model_only:
            remove_towers(replica)
        prepare_layers(replica, dtype)
        if deterministic:
            determinism.refuse_device(device)
        stock = shallow_copy(replica)
        parts = _fused_parts(replica, deterministic) if device.type == "cpu" else None
        redirect(replica)
        with _RefuseReads(module) if is_users else nullcontext():
            found = probe(replica)
        shared = SharedWeights(module, replica) if share_weights and is_users else None
        is_cast = dtype != main_dtype(module)
        # Or the weights that fused layers move would exist twice.
        if not (is_users or is_cast or has_quantized_layers(module)):
            module.to_empty(device="meta")
        suffix = int8.ID_SUFFIX * is_int8 + determinism.id_suffix() * deterministic
        digest = ModelDigest(stock, model_id, suffix)
        model = TransformersModel(
            replica,
            found,
            parts,
            digest,
            shared,
            model_id,
            original or module,
            deterministic,
            is_int8,
        )
        kv_scales |= module_kv_scales(replica)
        model.kv_scales = by_cache_layer(kv_scales, found.layers, found.decoder_layers)
        uncast = replicate(module, None, main_dtype(module), True, views) if is_cast else None
        check_against_stock(model, stock, uncast)
        if is_cast and is_stored:  # Stores know a checkpoint by its weights before the cast.
            model.digest.reset(checkpoint_id(module))
    return model, text


def _fused_parts(module: "PreTrainedModel", deterministic: bool) -> DecoderParts | None:
    try:
        return recognize(module)
    except UnrecognizedError as error:
        if deterministic:
            determinism.refuse_module(str(error))
        return None


def check_names(source: object, revision: str | None, model_id: str | None) -> None:
    if model_id is not None:
        checks.instance("model_id", model_id, str)
    if revision is not None:
        checks.instance("revision", revision, str)
        if not isinstance(source, str) or Path(source).expanduser().is_dir():
            raise InvalidArgumentError("only a model on the hub has a revision")


class _RefuseReads(torch.overrides.TorchFunctionMode):
    """Refuses a copy that still computes with the original's weights, which the user may change."""

    def __init__(self, original: torch.nn.Module) -> None:
        self._names = {id(weight): name for name, weight in original.named_parameters()}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for argument in (*args, *(kwargs or {}).values()):
            if name := self._names.get(id(argument)):
                raise UnsupportedModelError(
                    f"a hook or a patch holds on to {name}, so the model cannot be copied: "
                    "reach weights through the module that is passed in"
                )
        return func(*args, **(kwargs or {}))


def locate(source: "str | os.PathLike[str]") -> str:
    """Return a hub name or an existing folder. What can only be a path is never sent to the hub."""
    name = os.fspath(source)
    if not name:
        raise ModelLoadError("cannot load '': the name is empty")
    with reading(name):
        path = Path(name).expanduser()
        if path.is_dir():
            return str(path)
        if path.exists() or not isinstance(source, str) or name.startswith(("/", ".", "~")):
            raise NotADirectoryError("there is no such folder")
    return name


def read_config(name: str, revision: str | None = None) -> "PreTrainedConfig":
    """Return the config of a hub name or a folder, unless it shows that the model cannot run."""
    from transformers import AutoConfig

    is_folder = Path(name).is_dir()
    with reading(name if is_folder else f"{name} (not a folder, so taken as a hub name)"):
        if is_folder and not Path(name, "config.json").is_file():
            raise FileNotFoundError("the folder has no config.json")
        config: PreTrainedConfig = AutoConfig.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )
    with checking(name):
        refuse_by_config(config)
        if auto_class(config) is None:
            raise UnsupportedModelError(f"{config.model_type} is not a causal language model")
    return config


def read_module(
    name: str,
    revision: str | None,
    config: "PreTrainedConfig",
    device: torch.device,
    dtype: torch.dtype,
    language_model_only: bool = False,
    auto: Any = None,
) -> "tuple[PreTrainedModel, Scales]":
    """Return a module on `device` that no longer depends on the files, and their KV scales.

    With `auto`, that class builds it from `config`, which may differ from the checkpoint's.
    """
    with checking(name):
        method = prepare_config(config)
    if method in LIBRARY_METHODS and takes_images(config):
        from transformers import AutoModelForImageTextToText

        auto = AutoModelForImageTextToText  # Its settings name layers by their paths in the whole.
    # transformers takes a damaged file for a missing one, and so loses the EOS tokens in it.
    with reading(f"the generation_config.json of {name}"):
        if file := find_file(name, revision, "generation_config.json"):
            json.loads(file.read_bytes())
    with reading(name):
        loaded: Any = (auto or auto_class(config)).from_pretrained(
            name,
            revision=revision,
            config=config if method or auto else None,
            dtype=dtype,
            device_map={"": device} if method in LIBRARY_METHODS else None,
            trust_remote_code=False,
            attn_implementation="eager",  # A config could name a kernel to fetch from the hub.
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        module, report = loaded
        removed = remove_towers(module) if language_model_only else ()
        # transformers has filled these with random numbers.
        if missing := [key for key in report["missing_keys"] if not key.startswith(removed)]:
            raise ValueError(f"the checkpoint lacks {len(missing)} weights, such as {min(missing)}")
        if mismatched := report["mismatched_keys"]:
            weight, found, wanted = min(mismatched)
            raise ValueError(
                f"{weight} has shape {list(found)}, but the config needs {list(wanted)}"
            )
    with checking(name):
        refuse_quantized(module)
        files = safetensors_files(name, revision, config)
        refuse_lost_scales(files, method, set(report["unexpected_keys"]))
        kv_scales = {} if method == "compressed-tensors" else read_kv_scales(files)
        if method in LIBRARY_METHODS:  # It is on the device, and on the CPU it maps the files.
            return replicate(module, None, dtype, share=device.type != "cpu"), kv_scales
        # transformers maps the files. Replacing one tensor at a time keeps the peak at one copy.
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.data = tensor.data.to(device, copy=True)
    return module, kv_scales


def safetensors_files(name: str, revision: str | None, config: "PreTrainedConfig") -> list[Path]:
    """Return the files that transformers loads, fetched if need be. Shards can have any names."""
    named = getattr(config, "transformers_weights", None)
    for file in [named] if named else ["model.safetensors", "model.safetensors.index.json"]:
        if file.endswith(".safetensors") and (found := find_file(name, revision, file)):
            return [found]
        if file.endswith(".json") and (found := find_file(name, revision, file)):
            shards = sorted(set(json.loads(found.read_bytes())["weight_map"].values()))
            return [find_file(name, revision, shard) or found.parent / shard for shard in shards]
    return []


def tokenizer_for(name: str, revision: str | None, given: object) -> Tokenizer | None:
    """Return the tokenizer that was given, or else the checkpoint's if it has one."""
    if given is None:
        with reading(name):
            if any(find_file(name, revision, file) for file in _TOKENIZER_FILES):
                given = name
    return load_tokenizer(given, revision if given == name else None)


def find_file(name: str, revision: str | None, file: str) -> Path | None:
    from transformers.utils.hub import cached_file

    path = cached_file(
        name,
        file,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(path) if path else None


def load_tokenizer(source: object, revision: str | None = None) -> Tokenizer | None:
    """Return the tokenizer of a name or a folder, or wrap one that is loaded."""
    if source is None or isinstance(source, Tokenizer):
        return source
    from transformers import AutoTokenizer, PreTrainedTokenizerBase

    if isinstance(source, PreTrainedTokenizerBase):
        return Tokenizer(copy.deepcopy(source))
    if not isinstance(source, str | os.PathLike):
        found = type(source).__name__
        raise ArgumentTypeError(
            f"tokenizer must be a name, a folder or a transformers tokenizer, not {found}"
        )
    name = locate(source)
    with reading(f"the tokenizer of {name}"):
        loaded = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        # Without its files, transformers builds a tokenizer that knows only special tokens.
        if not loaded.get_vocab().keys() - loaded.get_added_vocab().keys():
            raise FileNotFoundError("it has no vocabulary")
        return Tokenizer(loaded)


def read_chat_template(source: object) -> str | None:
    """Return a Jinja template that is given as its text, or as a file."""
    if source is None:
        return None
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    if not isinstance(source, str | os.PathLike):
        found = type(source).__name__
        raise ArgumentTypeError(f"chat_template must be a template or its file, not {found}")
    if not (isinstance(source, str) and re.search("{[{%]", source)):
        with reading(f"the chat template {os.fspath(source)!r}"):
            source = Path(source).expanduser().read_text(encoding="utf-8")
            if not source.strip():
                raise ValueError("the file is empty")
    try:
        render_jinja_template([], chat_template=source)
    except TemplateSyntaxError as error:
        raise InvalidArgumentError(f"line {error.lineno} of the chat template: {error}") from None
    return source


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Report any failure to find or parse files, which have no common type, in one line."""
    try:
        yield
    except Exception as error:
        raise ModelLoadError(f"cannot load {what}: {_first_sentence(error)}") from error


@contextmanager
def checking(name: str) -> Iterator[None]:
    """Name the model in a refusal, and take a failure of its code as one."""
    try:
        yield
    except DeviceError:
        raise
    except torch.OutOfMemoryError as error:
        raise DeviceError(f"{name} does not fit the device: {_first_sentence(error)}") from error
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"cannot run {name}: {error}") from None
    except Exception as error:
        reason = f"a trial pass failed with {type(error).__name__}: {_first_sentence(error)}"
        raise UnsupportedModelError(f"cannot run {name}: {reason}") from error


def _first_sentence(error: Exception) -> str:
    """Return an error's first sentence. transformers goes on with advice that is wrong here."""
    # A line that ends in a colon, as a config's validation error does, has its cause in the next.
    line = " ".join(str(error).strip().replace(":\n", ": ").partition("\n")[0].split())
    return line.partition(". ")[0].removesuffix(".") or type(error).__name__


_DTYPES_BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}


def choose_device(device: torch.device | str | None) -> torch.device:
    """Return `device` as tensors report it. None is CUDA if there is a GPU, or else the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = resolve_device(device)
    if device.type == "meta":
        raise InvalidArgumentError("a model cannot run on the meta device")
    return device


def choose_dtype(dtype: torch.dtype | str | None, device: torch.device) -> torch.dtype:
    """Return `dtype`. None is bfloat16 where `device` computes in it natively, or else float32."""
    if dtype is None:
        return torch.bfloat16 if _has_native_bfloat16(device) else torch.float32
    if not isinstance(dtype, torch.dtype | str):
        raise ArgumentTypeError(f"dtype must be a torch.dtype or a str, not {dtype!r}")
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES_BY_NAME:
        raise InvalidArgumentError(f"dtype must be one of {', '.join(_DTYPES_BY_NAME)}, not {name}")
    return _DTYPES_BY_NAME[name]


def _has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if platform.machine() == "aarch64" and hasattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported"):
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())  # noqa: SLF001
    # On x86, oneDNN also claims support where it only emulates the type.
    return torch.cpu._is_avx512_bf16_supported()  # noqa: SLF001
