"""What a model keeps in the cache, found from its config alone."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from kvgrove.kernels.backend import DTYPES
from kvgrove.layers import Indexer, Layer, Recurrent, token_bytes
from kvgrove.models.hf import redirect
from kvgrove.models.loader import checking, locate, read_config
from kvgrove.models.probe import probe


class Footprint(NamedTuple):
    token_bytes: int
    """One token, in all attention and latent layers."""

    dtype: str
    layers: tuple[Layer, ...]
    max_context: int | None


def read_footprint(source: str, dtype: str | None = None) -> Footprint:
    """Return what a model keeps in the cache, from the config of a name or a folder alone.

    The model is built on the meta device, where its weights have shapes and no bytes, and is then
    probed like one that was loaded. `dtype` defaults to the model's own, or else to bfloat16.
    """
    from transformers import AutoModelForCausalLM

    name = locate(source)
    config = read_config(name)
    own = config.dtype if config.dtype in DTYPES else torch.bfloat16
    dtype = dtype or str(own).removeprefix("torch.")

    with checking(name):
        with torch.device("meta"):
            # Experts run on the meta device only in bfloat16.
            module = AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16, attn_implementation="eager", trust_remote_code=False
            )
        redirect(module)
        with _MetaConditionsAreFalse():
            found = probe(module.eval())
    wanted: torch.dtype = getattr(torch, dtype)
    layers = tuple(_in_dtype(layer, wanted) for layer in found.layers)
    size = sum(token_bytes(x, wanted.itemsize) for x in layers if not isinstance(x, Recurrent))
    max_context = found.limit.positions if found.limit else None
    return Footprint(size, dtype, layers, max_context)


def _in_dtype(layer: Layer, dtype: torch.dtype) -> Layer:
    """Give `dtype` to the states that were probed in bfloat16. Those in float32 stay so."""
    if isinstance(layer, Indexer) and layer.dtype == torch.bfloat16:
        return replace(layer, dtype=dtype)
    if not isinstance(layer, Recurrent):
        return layer
    return Recurrent(
        layer.shapes, [dtype if own == torch.bfloat16 else own for own in layer.dtypes]
    )


class _MetaConditionsAreFalse(torch.overrides.TorchFunctionMode):
    """Take a condition on values, which meta tensors lack, as false.

    Masks ask whether the row holds one sequence, and rotations whether it is long. Neither answer
    changes a shape.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.__bool__ and args[0].is_meta:
            return False
        return func(*args, **(kwargs or {}))
