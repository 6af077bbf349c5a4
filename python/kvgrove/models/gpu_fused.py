"""Llama-style layers on a GPU, in eight launches each besides attention.

The model's own code takes about forty. Here the norms are torch's fused kernel, a residual is
added by the matrix product that ends its branch, and the rotation with the cache write and the
activation are one kernel each. The embedding, the rotary angles and the head stay the model's own
modules, and the load-time check compares the whole with stock.
"""

import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from torch.nn.functional import linear, rms_norm

from kvgrove.cache.forward import ForwardStep
from kvgrove.kernels.backend import FusedStepKernels, RmsNorm, StepKernels
from kvgrove.models.lora import FusedTargets, add_adapter, has_scales
from kvgrove.storage.pool import LayerLocation

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def runs_on(device: torch.device) -> bool:
    """Say whether the device's back end has `FusedStepKernels`."""
    return device.type == "cuda"


class GpuFusedModel:
    """A module that `is_llama_like`, as a function from a step to its logits.

    If it `owns_weights`, those of Q, K and V move into one matrix, as do those of gate and up, and
    the module's parameters become views of these. Weights that a user also holds stay where they
    are, which costs three more launches a layer. Neither way keeps a second copy.
    """

    max_tokens = sys.maxsize
    targets = FusedTargets()

    def __init__(self, module: "PreTrainedModel", owns_weights: bool) -> None:
        self._module: Any = module
        layers = self._module.model.layers[: module.config.num_hidden_layers]
        # A weight that two modules share cannot be a view of two matrices.
        addresses = [w.data_ptr() for _, w in layers.named_parameters(remove_duplicate=False)]
        merge = owns_weights and len(set(addresses)) == len(addresses)
        self._layers = [_DecoderLayer(layer, index, merge) for index, layer in enumerate(layers)]

    def refresh(self) -> None:
        """New weights need no work, as they are copied into the memory that the layers read."""

    @torch.inference_mode()
    def __call__(self, step: ForwardStep, /) -> torch.Tensor:
        body = self._module.model
        hidden = body.embed_tokens(step.tokens[None])[0]
        cos, sin = body.rotary_emb(hidden, step.positions[None])
        rotation = cos[0].contiguous(), sin[0].contiguous()
        for layer in self._layers:
            layer(step, hidden, rotation)
        last = _normalize(hidden.index_select(0, step.logit_rows), body.norm)
        return cast(torch.Tensor, self._module.lm_head(last))


class _DecoderLayer:
    def __init__(self, layer: Any, index: int, merge: bool) -> None:
        def linears(*names: str) -> "_Linears":
            modules = [layer.get_submodule(f"{name}_proj") for name in names]
            return _Linears(modules, [f"model.layers.{index}.{name}_proj" for name in names], merge)

        self._index = index
        self._layer = layer
        self._qkv = linears("self_attn.q", "self_attn.k", "self_attn.v")
        self._output = linears("self_attn.o")
        self._gate_up = linears("mlp.gate", "mlp.up")
        self._down = linears("mlp.down")

    def __call__(
        self, step: ForwardStep, hidden: torch.Tensor, rotation: tuple[torch.Tensor, torch.Tensor]
    ) -> None:
        """Add the layer's two branches to `hidden`, in place."""
        layer = self._layer
        projected = self._qkv(_normalize(hidden, layer.input_layernorm))
        self._output.add_to(hidden, step.run_eagerly(partial(self._attend, rotation), *projected))

        gate, up = self._gate_up(_normalize(hidden, layer.post_attention_layernorm))
        kernels = cast(FusedStepKernels, step.planned(self._index)[0])
        self._down.add_to(hidden, kernels.silu_and_mul(gate, up))

    def _attend(
        self,
        rotation: tuple[torch.Tensor, torch.Tensor],
        step: ForwardStep,
        *projected: torch.Tensor,
    ) -> torch.Tensor:
        """Rotate, write and attend. Rows of `rotation` that only pad a graph are not read."""
        attention, outputs = self._layer.self_attn, []
        q, k, v = (x.unflatten(1, (-1, attention.head_dim)) for x in projected)
        has_norms = hasattr(attention, "q_norm")
        norms = (_norm(attention.q_norm), _norm(attention.k_norm)) if has_norms else None

        def run(layers: list[tuple[int, StepKernels, LayerLocation]]) -> None:
            ((_, kernels, location),) = layers
            fused = cast(FusedStepKernels, kernels)
            rotated = fused.rotate_and_write(location.index_in_group, q, k, v, rotation, norms)
            outputs.append(
                kernels.attend(location.index_in_group, rotated, attention.scaling, None)
            )

        step.run_layers(range(self._index, self._index + 1), run)
        return outputs[0].flatten(1)


class _Linears:
    """Linear layers that have one input, with the step's adapters."""

    def __init__(
        self, modules: Sequence[torch.nn.Linear], paths: Sequence[str], merge: bool
    ) -> None:
        self._modules = modules
        self._paths = paths
        self._widths = [module.weight.shape[0] for module in modules]
        self._merged: tuple[torch.Tensor, torch.Tensor | None] | None = None
        biases = [module.bias for module in modules if module.bias is not None]
        if merge and len(modules) > 1 and len(biases) in (0, len(modules)):
            weight = _merge([module.weight for module in modules])
            self._merged = weight, _merge(biases) if biases else None

    def __call__(self, x: torch.Tensor) -> Sequence[torch.Tensor]:
        """Return each layer's output."""
        if self._merged is None:
            outputs = [linear(x, module.weight, module.bias) for module in self._modules]
        else:
            outputs = list(linear(x, *self._merged).split_with_sizes(self._widths, dim=1))
        for path, output in zip(self._paths, outputs, strict=True):
            add_adapter(path, x, output)
        return outputs

    def add_to(self, residual: torch.Tensor, x: torch.Tensor) -> None:
        """Add the output of the only layer to `residual`."""
        (module,), (path,) = self._modules, self._paths
        if has_scales(path):
            residual += self(x)[0]
            return
        residual.addmm_(x, module.weight.T)
        if module.bias is not None:
            residual += module.bias
        add_adapter(path, x, residual)


def _merge(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    """Move parameters into one tensor, end to end, and return it."""
    # A parameter breaks if its new data is an inference tensor and it is not, or the reverse.
    with torch.inference_mode(parameters[0].is_inference()):
        merged = torch.cat([parameter.detach() for parameter in parameters])
        views = merged.split_with_sizes([len(parameter) for parameter in parameters])
        for parameter, view in zip(parameters, views, strict=True):
            parameter.data = view
    return merged


def _norm(module: Any) -> RmsNorm:
    return RmsNorm(module.weight, module.variance_epsilon)


def _normalize(x: torch.Tensor, module: Any) -> torch.Tensor:
    return rms_norm(x, [x.shape[1]], *_norm(module))
