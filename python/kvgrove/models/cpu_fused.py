"""Faster steps on the CPU: Llama-style layers in one native call.

A small model's decode step is otherwise spent in Python and in torch's dispatch, some forty
operations a layer, and after each of them the thread must win the GIL back from the event loop.
In a fused model the embedding, the rotary angles and the head stay the model's own modules,
and the load-time check compares the whole with stock.
"""

import sys
from operator import attrgetter
from typing import TYPE_CHECKING, Any, cast

import torch

from kvgrove._native import (
    CpuDecoderLayer,
    CpuStep,
    cpu_forward,
    cpu_isas,
    cpu_normalize,
)
from kvgrove.cache.forward import ForwardStep
from kvgrove.kernels.backend import StepKernels
from kvgrove.kernels.cpu import CpuStepKernels
from kvgrove.models import lora
from kvgrove.models.cpu_linear import (
    PackedWeights,
    is_packable,
    is_plain_linear,
    max_rows,
)
from kvgrove.models.hooks import forward_hooks
from kvgrove.models.identity import user_code
from kvgrove.models.rotary import RotaryTable
from kvgrove.storage.pool import LayerLocation

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from kvgrove._native import _Stack as NativeStack

FAMILIES = "Llama", "Mistral", "Qwen2", "Qwen3"

_LINEARS = (
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
)
_linears = attrgetter(*_LINEARS)


def can_fuse(module: "PreTrainedModel") -> bool:
    """Say whether the module `is_llama_like`, and its layers can be packed."""
    if not is_llama_like(module):
        return False
    linears = [part for layer in cast(Any, module).model.layers for part in _linears(layer)]
    return all(map(is_packable, linears))


def is_llama_like(module: "PreTrainedModel") -> bool:
    """Return whether the layers are transformers' own, unmodified, and of Llama's design.

    The load-time check cannot be left to find a change: in half precision, it misses small ones.
    """
    import transformers

    name, parts = type(module).__name__, list(module.modules())
    if (
        name not in [f"{family}ForCausalLM" for family in FAMILIES]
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


class FusedModel:
    """A module that `can_fuse`, as a function from a step to its logits."""

    def __init__(
        self,
        module: "PreTrainedModel",
        weights: PackedWeights,
        max_context: int | None,
        is_deterministic: bool,
    ) -> None:
        self._weights = weights
        self._module: Any = module
        self._rotation = RotaryTable(self._module.model.rotary_emb, max_context)
        self._layers = list(self._module.model.layers[: module.config.num_hidden_layers])
        self._dtype, attention = module.dtype, self._layers[0].self_attn
        self._head_dim: int = attention.head_dim
        self._scale: float = attention.scaling
        self._paths = [
            [f"model.layers.{index}.{path}" for path in _LINEARS]
            for index in range(len(self._layers))
        ]
        self.max_tokens = (
            sys.maxsize if is_deterministic or weights.is_int8 else max_rows(self._dtype)
        )
        """A larger step is faster in the module's own code."""

        self._native = list(map(self._packed, self._layers))

    def refresh(self) -> None:
        """Pack the weights again, since they have changed."""
        for index, layer in enumerate(self._layers):
            self._native[index] = self._packed(layer)

    @torch.inference_mode()
    def __call__(self, step: ForwardStep, /) -> torch.Tensor:
        body = self._module.model
        hidden = body.embed_tokens(step.tokens[None])[0].float()
        rotation = list(self._rotation(step.positions.numpy()))

        def run(layers: list[tuple[int, StepKernels, LayerLocation]]) -> None:
            stages = [self._stage(*layer) for layer in layers]
            members, threads = lora.current_members(), torch.get_num_threads()
            cpu_forward(stages, hidden.numpy(), rotation, members, self._scale, threads)

        step.run_layers(range(len(self._native)), run)
        last = hidden[step.logit_rows]
        cpu_normalize(last.numpy(), _norm(body.norm), cpu_isas()[0])
        return cast(torch.Tensor, self._module.lm_head(last.to(self._dtype)))

    def _stage(
        self, layer: int, kernels: StepKernels, location: LayerLocation
    ) -> "tuple[CpuDecoderLayer, CpuStep, int, list[NativeStack | None]]":
        step = cast(CpuStepKernels, kernels).native
        return (
            self._native[layer],
            step,
            location.index_in_group,
            lora.current_stacks(self._paths[layer]),
        )

    def _packed(self, layer: Any) -> CpuDecoderLayer:
        attention = layer.self_attn
        has_head_norms = hasattr(attention, "q_norm")
        q, k, v, output, gate, up, down = _linears(layer)
        linear = self._weights.linear
        return CpuDecoderLayer(
            [linear(q, k, v), linear(output), linear(gate, up), linear(down)],
            [_norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)],
            [_norm(attention.q_norm), _norm(attention.k_norm)] if has_head_norms else None,
            self._head_dim,
        )


def _norm(norm: Any) -> tuple[torch.Tensor, float]:
    return norm.weight.detach().float(), norm.variance_epsilon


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
