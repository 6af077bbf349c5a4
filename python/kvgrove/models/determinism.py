"""What `deterministic=True` refuses: whatever would leave a sum to torch.

torch's matrix products, on any device, choose their order of summation by the number of rows.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from kvgrove._native import cpu_arithmetic, cpu_isas
from kvgrove.errors import UnsupportedAdapterError, UnsupportedModelError
from kvgrove.models.cpu_fused import FAMILIES, is_llama_like

if TYPE_CHECKING:
    from transformers import PreTrainedModel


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


def refuse_module(module: "PreTrainedModel") -> None:
    if not is_llama_like(module):
        raise UnsupportedModelError(
            "deterministic=True needs layers that run in kvgrove's own kernels, as torch's order "
            f"of summation depends on the batch. Those are {', '.join(FAMILIES)}, unquantized and "
            "without hooks or patches"
        )


def refuse_adapter(stacked: Iterable[str], overridden: Iterable[str]) -> None:
    """Take the paths of the modules that an adapter has factors for, and weights of its own."""
    outside = [path for path in stacked if not path.startswith("model.layers.")]
    if paths := [*outside, *overridden]:
        raise UnsupportedAdapterError(
            f"with deterministic=True an adapter cannot change {paths[0]}: torch would apply that, "
            "in an order of summation that depends on the batch"
        )
