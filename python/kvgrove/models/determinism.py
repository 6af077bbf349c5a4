"""What `deterministic=True` refuses: whatever would leave a sum to torch.

torch's matrix products, on any device, choose their order of summation by the number of rows.
"""

from collections.abc import Iterable, Mapping
from typing import NoReturn

import torch

from kvgrove._native import cpu_arithmetic, cpu_isas
from kvgrove.errors import UnsupportedAdapterError, UnsupportedModelError
from kvgrove.models.lora import FusedTargets, Override

IMAGE_REFUSAL = (
    "it was loaded with deterministic=True, and torch would run a step that has an image, in an "
    "order of summation that depends on the batch"
)


def id_suffix() -> str:
    """Keep stores and connectors from serving blocks that were summed in another order."""
    # torch computes the rotary angles.
    parts = "+deterministic", *cpu_arithmetic(cpu_isas()[0]).split(), torch.__version__
    return "-".join(parts)


def refuse_device(device: torch.device) -> None:
    if device.type != "cpu":
        raise UnsupportedModelError(
            f"deterministic=True cannot hold on {device}, where the linear layers are cuBLAS's, "
            "whose order of summation depends on the batch. CacheConfig("
            "deterministic_attention=True) fixes the order of attention alone"
        )


def refuse_module(reason: str) -> NoReturn:
    """Refuse a model that has no fused layers."""
    raise UnsupportedModelError(
        "deterministic=True needs layers that run in kvgrove's own kernels, as torch's order of "
        f"summation depends on the batch, but {reason}"
    )


def refuse_adapter(
    targets: FusedTargets, stacked: Iterable[str], overrides: Mapping[str, Override]
) -> None:
    """Take the paths of the modules that an adapter has factors for, and its overrides."""
    paths = [path for path in stacked if path not in targets.linears]
    paths += [path for path, each in overrides.items() if not targets.is_native(path, each)]
    if paths:
        raise UnsupportedAdapterError(
            f"with deterministic=True an adapter cannot change {paths[0]}: torch would apply that, "
            "in an order of summation that depends on the batch"
        )
