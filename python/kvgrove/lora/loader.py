"""Reads a saved or a live adapter into weights that fit a model. Nothing is ever unpickled."""

import json
from collections.abc import Set
from pathlib import Path

import safetensors.torch
import torch

from kvgrove.errors import AdapterLoadError, UnsupportedAdapterError
from kvgrove.lora.config import PeftConfig
from kvgrove.lora.conversion import Converter
from kvgrove.lora.names import by_module
from kvgrove.lora.snapshot import Snapshot
from kvgrove.lora.targets import Targets
from kvgrove.lora.weights import Weights


def describe(source: Path | Snapshot) -> str:
    return f"the adapter in {source}" if isinstance(source, Path) else "the model's adapter"


def read_adapter(
    source: Path | Snapshot, targets: Targets, saved_names: Set[str] | None
) -> Weights:
    """Return weights that no longer depend on the source, or raise an `AdapterLoadError`.

    A new adapter keeps those of the file's base weights that differ from the model's. The model may
    be updated under it later, so one that is read again keeps the `saved_names` that it had.
    """
    try:
        if isinstance(source, Path):
            config, tensors = _read_config(source), _read_tensors(source)
        else:
            config, tensors = source
        return Converter(config, targets, saved_names).convert(by_module(tensors))
    except AdapterLoadError as error:
        raise type(error)(f"cannot load {describe(source)}: {error}") from error.__cause__
    except Exception as error:  # Files that are missing or malformed have no common type.
        raise AdapterLoadError(f"cannot load {describe(source)}: {error}") from error


def _read_config(folder: Path) -> PeftConfig:
    if not folder.is_dir():
        raise AdapterLoadError("there is no such folder")
    if not (file := folder / "adapter_config.json").is_file():
        raise AdapterLoadError(f"the folder has no {file.name}")
    try:
        fields = json.loads(file.read_bytes())
    except ValueError as error:
        raise AdapterLoadError(f"{file.name} is cut or damaged: {error}") from error
    return PeftConfig(fields)


def _read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    if not (file := folder / "adapter_model.safetensors").is_file():
        if (folder / "adapter_model.bin").exists():
            raise UnsupportedAdapterError("adapter_model.bin is a pickle: save it as safetensors")
        raise AdapterLoadError(f"the folder has no {file.name}")
    try:
        # Not mapped: a trainer that cut the file meanwhile would kill this process.
        return safetensors.torch.load(file.read_bytes())
    except safetensors.SafetensorError as error:
        raise AdapterLoadError(f"{file.name} is cut or damaged: {error}") from error
