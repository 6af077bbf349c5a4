"""Faster steps on the CPU: packed linear layers, and Llama-style layers in one native call.

A matrix product first rearranges its weights for the processor's registers, and with few rows that
costs as much as the product. kvgrove's own kernel keeps them rearranged. The packed weights are a
second copy, so they are made only where memory is ample.

A small model's decode step is otherwise spent in Python and in torch's dispatch, some forty
operations a layer, and after each of them the thread must win the GIL back from the event loop.
In a fused model the embedding, the rotary angles and the head stay the model's own modules,
and the load-time check compares the whole with stock.
"""

import math
import sys
from collections.abc import Iterable
from functools import cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, cast

import torch

from kvgrove._native import (
    CpuDecoderLayer,
    CpuLinear,
    CpuStep,
    cpu_forward,
    cpu_isas,
    cpu_normalize,
)
from kvgrove.cache.forward import ForwardStep
from kvgrove.kernels.backend import DTYPES, StepKernels
from kvgrove.kernels.cpu import CpuStepKernels
from kvgrove.models import lora
from kvgrove.models.hooks import forward_hooks
from kvgrove.models.identity import user_code
from kvgrove.models.rotary import RotaryTable
from kvgrove.storage.memory import free_bytes
from kvgrove.storage.pool import LayerLocation

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from kvgrove._native import _Stack as NativeStack

_FEW_ROWS = 128
"""With more, rearranging is a small part of the work."""

_MIN_WEIGHTS = 1 << 16
"""With fewer, the cost of a call outweighs the gain."""

_MAX_SHARE_OF_FREE_MEMORY = 0.25


class PackedForward:
    """Becomes the `forward` of one linear layer."""

    def __init__(self, linear: torch.nn.Module, is_deterministic: bool = False) -> None:
        self._linear, self._stock = linear, linear.forward
        self._is_deterministic = is_deterministic
        vars(linear)["forward"] = self
        self.refresh()

    def refresh(self) -> None:
        """Pack the weights again, since they have changed."""
        weight, bias = weight_and_bias(self._linear)
        self._packed = CpuLinear((weight, bias), cpu_isas()[0], torch.get_num_threads())
        self._dtype, (self._outputs, self._inputs) = weight.dtype, weight.shape

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        rows = math.prod(x.shape[:-1])
        is_plain = x.dtype == self._dtype and not x.requires_grad and x.shape[-1] == self._inputs
        if not (is_plain and rows and (self._is_deterministic or rows <= max_rows(self._dtype))):
            stock: torch.Tensor = self._stock(x)
            return stock
        y = self._packed.apply(x.reshape(rows, -1), torch.get_num_threads())
        return torch.from_numpy(y).view(self._dtype).view(*x.shape[:-1], self._outputs)


def pack(parts: Iterable[torch.nn.Module]) -> list[PackedForward]:
    """Give the large linear layers among `parts` a packed `forward`, if there is room."""
    linears = [part for part in parts if is_packable(part) and _size(part) >= _MIN_WEIGHTS]
    return list(map(PackedForward, linears)) if has_room(linears) else []


def is_packable(part: torch.nn.Module) -> bool:
    return _is_plain(part) and part.get_parameter("weight").is_cpu


def _is_plain(part: torch.nn.Module) -> bool:
    """Say whether a module is a linear layer that does no more than its dense weight says."""
    from transformers.pytorch_utils import Conv1D

    return (
        type(part) in (torch.nn.Linear, Conv1D)
        and "forward" not in vars(part)
        and type(weight := part.weight) is torch.nn.Parameter
        and weight.layout == torch.strided
        and weight.numel() > 0
        and weight.dtype in DTYPES
    )


def has_room(linears: Iterable[torch.nn.Module]) -> bool:
    size_bytes = sum(linear.get_parameter("weight").nbytes for linear in linears)
    return size_bytes <= _MAX_SHARE_OF_FREE_MEMORY * free_bytes(torch.device("cpu"))


@cache
def max_rows(dtype: torch.dtype) -> int:
    """Return the most rows for which our kernel is the faster: torch's may have matrix units."""
    is_matched = cpu_isas()[0] != "portable"
    has_units = dtype != torch.float32 and torch.cpu._is_amx_tile_supported()  # noqa: SLF001
    return sys.maxsize if is_matched and not has_units else _FEW_ROWS


def weight_and_bias(linear: torch.nn.Module) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return `[outputs, inputs]`, and the bias in float32."""
    weight, bias = linear.get_parameter("weight").detach(), getattr(linear, "bias", None)
    weight = weight if isinstance(linear, torch.nn.Linear) else weight.T
    return weight, None if bias is None else bias.detach().float()


def _size(linear: torch.nn.Module) -> int:
    return linear.get_parameter("weight").numel()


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
    return all(map(is_packable, linears)) and has_room(linears)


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
        all(map(_is_plain, linears))
        and len(set(linears)) == len(linears)  # An adapter knows a shared one by one path only.
        and len({weight.dtype for weight in module.parameters()}) == 1
    )


class FusedModel:
    """A module that `can_fuse`, as a function from a step to its logits."""

    def __init__(
        self, module: "PreTrainedModel", max_context: int | None, is_deterministic: bool
    ) -> None:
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
        self.max_tokens = sys.maxsize if is_deterministic else max_rows(self._dtype)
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
        return CpuDecoderLayer(
            list(map(weight_and_bias, _linears(layer))),
            [_norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)],
            [_norm(attention.q_norm), _norm(attention.k_norm)] if has_head_norms else None,
            self._head_dim,
            cpu_isas()[0],
            torch.get_num_threads(),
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
