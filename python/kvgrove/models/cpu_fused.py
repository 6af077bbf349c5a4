"""Faster steps on the CPU: all decoder layers in one native call.

A small model's decode step is otherwise spent in Python and in torch's dispatch, some forty
operations a layer, and after each of them the thread must win the GIL back from the event loop.
The layers are built from the parts that `recognition` has found. The embedding, the rotary angles
and the head stay the model's own modules, and the load-time check compares the whole with stock.
"""

import sys
from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, cast

import torch

from kvgrove._native import (
    CpuDecoderLayer,
    CpuLinear,
    cpu_forward,
    cpu_isas,
    cpu_normalize,
    cpu_softcap,
)
from kvgrove.cache.forward import ForwardStep
from kvgrove.kernels.backend import StepKernels
from kvgrove.kernels.cpu import CpuStepKernels
from kvgrove.layers import Layer, Recurrent, kv_source_of
from kvgrove.models import lora
from kvgrove.models.cpu_linear import PackedWeights, is_packable, max_rows
from kvgrove.models.layer_parts import (
    DecoderParts,
    GatedMLP,
    LayerParts,
    Norm,
    Rotary,
    RoutedExperts,
    SelfAttention,
    ShortConv,
)
from kvgrove.models.rotary import RotaryTable
from kvgrove.storage.pool import LayerLocation

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from kvgrove._native import _MLP, _Attention, _Context, _Conv, _Experts, _Norm


def fits(module: "PreTrainedModel", parts: DecoderParts, layers: Sequence[Layer]) -> bool:
    """Say whether the matrices are plain and of one dtype, and the cache has the same layers."""
    matrices = _matrices(module, parts)
    weights = [weight for part in matrices for weight in part.parameters(recurse=False)]
    linears = [parts.head, *(path for layer in parts.layers for path in layer.linears())]
    return (
        all(is_packable(module.get_submodule(path)) for path in linears)
        and {(type(weight), weight.dtype) for weight in weights}
        == {(torch.nn.Parameter, module.get_input_embeddings().get_parameter("weight").dtype)}
        and [isinstance(layer.mixer, ShortConv) for layer in parts.layers]
        == [isinstance(layer, Recurrent) for layer in layers]
        and all(kv_source_of(layer) is None for layer in layers)
    )


def _matrices(module: "PreTrainedModel", parts: DecoderParts) -> list[torch.nn.Module]:
    paths = [path for layer in parts.layers for path in layer.linears()]
    paths += [layer.mlp.experts for layer in parts.layers if isinstance(layer.mlp, RoutedExperts)]
    return list(map(module.get_submodule, paths))


class FusedModel:
    """A module whose `parts` fit, as a function from a step to its logits."""

    def __init__(
        self,
        module: "PreTrainedModel",
        parts: DecoderParts,
        weights: PackedWeights,
        max_context: int | None,
        is_deterministic: bool,
    ) -> None:
        self._module, self._parts, self._weights = module, parts, weights
        self._embedding = module.get_submodule(parts.embedding)
        self._head = module.get_submodule(parts.head)
        self._dtype = self._embedding.get_parameter("weight").dtype
        self._tables = [self._table(rotary, max_context) for rotary in parts.rotaries]
        self._attending = [
            index
            for index, layer in enumerate(parts.layers)
            if isinstance(layer.mixer, SelfAttention)
        ]
        self._paths = [(layer.linears(), _routed_weights(layer)) for layer in parts.layers]
        self.targets = lora.FusedTargets(
            linears=frozenset(path for linears, _ in self._paths for path in linears),
            parameters=frozenset(path for _, routed in self._paths for path, _ in routed),
            called=frozenset((parts.embedding, parts.head)),
        )
        # Large steps stay fused where torch would sum in another order, would not round its
        # inputs, or would have to unpack the experts.
        is_always = is_deterministic or weights.is_int8 or self.targets.parameters
        self.max_tokens = sys.maxsize if is_always else max_rows(self._dtype)
        """A larger step is faster in the module's own code."""

        self._native = list(map(self._packed, parts.layers))
        self._final_norm = self._norm(parts.norm)

    def refresh(self) -> None:
        """Follow a change of the weights. The matrices have followed it already."""
        for index, layer in enumerate(self._parts.layers):
            self._native[index] = self._packed(layer)
        self._final_norm = self._norm(self._parts.norm)

    @torch.inference_mode()
    def __call__(self, step: ForwardStep, /) -> torch.Tensor:
        parts, count = self._parts, len(self._native)
        hidden = self._embedding(step.tokens[None])[0].float()
        if parts.embedding_scale != 1:
            hidden *= parts.embedding_scale
        tables = [list(table(step.positions.numpy())) for table in self._tables]
        starts = step.metadata.query_starts.tolist() if len(self._attending) < count else []
        members, threads, done = lora.current_members(), torch.get_num_threads(), 0

        def run(attending: list[tuple[int, StepKernels, LayerLocation]]) -> None:
            """Run these layers, and the convolutions before them or after the last of all."""
            nonlocal done
            pages = {
                layer: (cast(CpuStepKernels, kernels).native, location.index_in_group)
                for layer, kernels, location in attending
            }
            is_last = not pages or self._attending[-1] in pages
            layers = range(done, done := count if is_last else max(pages) + 1)
            stages = [
                (self._native[layer], *lora.fused_stacks(*self._paths[layer])) for layer in layers
            ]
            contexts = [pages.get(layer) or _states(step, layer) for layer in layers]
            cpu_forward(stages, contexts, hidden.numpy(), tables, starts, members, threads)

        step.run_layers(self._attending, run)
        if done < count:  # No layer attends.
            run([])
        return self._logits(hidden[step.logit_rows])

    def _logits(self, hidden: torch.Tensor) -> torch.Tensor:
        scale, softcap = self._parts.logit_scale, self._parts.logit_softcap
        cpu_normalize(hidden.numpy(), self._final_norm, cpu_isas()[0])
        logits: torch.Tensor = self._head(hidden.to(self._dtype))
        if scale != 1:
            logits = logits * scale
        if softcap:
            logits = logits.float().contiguous()
            cpu_softcap(logits.numpy(), softcap, cpu_isas()[0])
        return logits.to(self._dtype)

    def _table(self, rotary: Rotary, max_context: int | None) -> RotaryTable:
        embed, args, kwargs = self._module.get_submodule(rotary.path), *rotary[1:]
        return RotaryTable(lambda *first: embed(*first, *args, **dict(kwargs)), max_context)

    def _packed(self, layer: LayerParts) -> CpuDecoderLayer:
        first, last, *_ = layer.linear_groups()
        mixer, mlp = layer.mixer, layer.mlp
        return CpuDecoderLayer(
            self._linear(*first),
            self._attention(mixer) if isinstance(mixer, SelfAttention) else self._conv(mixer),
            self._linear(*last),
            self._mlp(mlp) if isinstance(mlp, GatedMLP) else self._experts(mlp),
            [
                (before and self._norm(before), after and self._norm(after), scale)
                for before, after, scale in (layer.mixer_residual, layer.mlp_residual)
            ],
        )

    def _attention(self, part: SelfAttention) -> "_Attention":
        norms = [norm and self._norm(norm) for norm in (part.q_norm, part.k_norm)]
        return part.heads, norms, part.rotation, part.scale, part.softcap

    def _conv(self, part: ShortConv) -> "_Conv":
        conv: Any = self._module.get_submodule(part.conv)
        weight = conv.weight.detach().float()[:, 0]
        bias = weight.new_zeros(len(weight)) if conv.bias is None else conv.bias.detach().float()
        return weight.T.flatten(), bias

    def _mlp(self, part: GatedMLP) -> "_MLP":
        return self._linear(*part.gate_up), part.activation, self._linear(part.down)

    def _experts(self, part: RoutedExperts) -> "_Experts":
        path, scoring, bias, top_k, epsilon, scale = part.router
        gate_up, down = (
            self._weights.experts(self._module.get_parameter(f"{part.experts}.{name}"))
            for name in ("gate_up_proj", "down_proj")
        )
        vector = self._vector(bias) if bias else None
        return (
            (self._linear(path), scoring == "softmax", vector, top_k, epsilon, scale),
            [(first, part.activation, last) for first, last in zip(gate_up, down, strict=True)],
            part.shared and self._mlp(part.shared),
            self._linear(part.shared_gate) if part.shared_gate else None,
        )

    def _linear(self, *paths: str) -> CpuLinear:
        return self._weights.linear(*map(self._module.get_submodule, paths))

    def _norm(self, norm: Norm) -> "_Norm":
        return self._vector(f"{norm.path}.weight") + norm.offset, norm.epsilon

    def _vector(self, path: str) -> torch.Tensor:
        return cast(torch.Tensor, attrgetter(path)(self._module)).detach().float()


def _routed_weights(layer: LayerParts) -> list[tuple[str, str]]:
    """Return the module and name of each parameter of a layer's router and routed experts."""
    if not isinstance(mlp := layer.mlp, RoutedExperts):
        return []
    return [(mlp.router.path, "weight"), (mlp.experts, "gate_up_proj"), (mlp.experts, "down_proj")]


def _states(step: ForwardStep, layer: int) -> "_Context":
    (old,), (new,) = step.state(layer)
    return old.flatten(1), new.flatten(1).view(torch.uint8).numpy()
