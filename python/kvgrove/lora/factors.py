"""Checks the tensors of an adapter's file, and copies them into the model's dtypes."""

from collections.abc import Mapping

import torch

from kvgrove.errors import AdapterLoadError, UnsupportedAdapterError
from kvgrove.lora.config import PeftConfig
from kvgrove.models.lora import Factors


def read_factors(
    name: str,
    tensors: Mapping[str, torch.Tensor],
    config: PeftConfig,
    sizes: tuple[int, int],
    is_embedding: bool = False,
    experts: int = 1,
) -> Factors:
    """Return PEFT's A and B in float32, with the scale. `sizes` are the widths of A and of B."""
    rank = config.rank(name) * experts

    def take(letter: str, *shape: int) -> torch.Tensor:
        key = f"embedding_{letter}" if is_embedding else letter
        label = f"{name}.lora_{key}" if is_embedding else f"{name}.lora_{key}.weight"
        return checked(label, tensors.get(key), *shape).float()

    return Factors(take("A", rank, sizes[0]), take("B", sizes[1], rank).T * config.scale(name))


def checked(
    name: str, tensor: torch.Tensor | None, *shape: int, is_float: bool = True
) -> torch.Tensor:
    if tensor is None or tensor.is_floating_point() != is_float:
        raise AdapterLoadError(f"it has no {'floating-point' if is_float else 'integer'} {name}")
    if tensor.shape != shape:
        raise UnsupportedAdapterError(
            f"it is for another model or rank: {name} has the shape {list(tensor.shape)}, not "
            f"{list(shape)}"
        )
    return tensor


def compact(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a contiguous copy."""
    copy = torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor)
    if not copy.isfinite().all():  # Other requests' rows meet factors too, times zero.
        raise AdapterLoadError(f"its weights for {name} are not finite in {dtype}")
    return copy


def compact_factors(name: str, factors: Factors, dtype: torch.dtype) -> Factors:
    return Factors(*(compact(name, factor, dtype) for factor in factors))
