"""Which models have the one design of layer that the GPU's fused layers run."""

import sys
from operator import attrgetter
from typing import TYPE_CHECKING, Any, cast

import torch

from kvgrove.models.cpu_linear import is_plain_linear
from kvgrove.models.hooks import forward_hooks
from kvgrove.models.identity import user_code

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_FAMILIES = "Llama", "Mistral", "Qwen2", "Qwen3"

_linears = attrgetter(
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
)


def is_llama_like(module: "PreTrainedModel") -> bool:
    """Return whether the layers are transformers' own, unmodified, and of Llama's design.

    The load-time check cannot be left to find a change: in half precision, it misses small ones.
    """
    import transformers

    name, parts = type(module).__name__, list(module.modules())
    if (
        name not in [f"{family}ForCausalLM" for family in _FAMILIES]
        or module.config.hidden_act != "silu"
    ):
        return False
    homes = getattr(transformers, name).__module__, "transformers.activations", "torch.nn.modules"
    if not all(type(part).__module__.startswith(homes) for part in parts):
        return False
    if any(map(forward_hooks, parts)) or any(user_code(module)):
        return False
    if not _is_as_built(cast(Any, module).model, name.removesuffix("ForCausalLM")):
        return False
    linears = [linear for layer in cast(Any, module).model.layers for linear in _linears(layer)]
    return (
        all(map(is_plain_linear, linears))
        and len(set(linears)) == len(linears)  # An adapter knows a shared one by one path only.
        and len({weight.dtype for weight in module.parameters()}) == 1
    )


def _is_as_built(body: Any, family: str) -> bool:
    """Return whether each layer has transformers' own parts, and all scale attention alike."""
    with torch.device("meta"):
        new = getattr(sys.modules[type(body).__module__], f"{family}DecoderLayer")(body.config, 0)
    return (
        type(body.norm) is type(new.input_layernorm)
        and all(_part_types(layer) == _part_types(new) for layer in body.layers)
        and len({(layer.self_attn.head_dim, layer.self_attn.scaling) for layer in body.layers}) == 1
    )


def _part_types(layer: torch.nn.Module) -> dict[str, type]:
    return {path: type(part) for path, part in layer.named_modules(remove_duplicate=False)}
