"""Runs single parts on random float32 weights and inputs, to find what each computes."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from kvgrove.models.layer_parts import Activation, Norm, ShortConv
from kvgrove.models.recurrent import Mixer
from kvgrove.models.tracing import TOKENS, Tracer, UnrecognizedError, is_close, replaced

ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
_EXPERT_WIDTH = 8


def probe_norm(path: str, part: Any) -> Norm:
    tracer, width = Tracer(), len(part.weight)
    weight, x = tracer.random(width), tracer.random(1, TOKENS, width)
    x *= torch.logspace(-5, 2, TOKENS)[:, None]  # Only small rows show the epsilon.
    with replaced(vars(part)["_parameters"], weight=weight), tracer:
        y = part.forward(x.clone())
    epsilons = [value for value in vars(part).values() if isinstance(value, float)]
    for epsilon in epsilons if not tracer.calls else ():
        unit = x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        for offset in (0.0, 1.0):
            if is_close(y, unit * (offset + weight)):
                return Norm(path, offset, epsilon)
    raise UnrecognizedError(f"{path} is not an RMS norm")


def probe_experts(path: str, part: Any) -> Activation:
    """Return the activation of experts that are gated MLPs, and whose outputs are summed."""
    tracer, count, width = Tracer(), len(part.down_proj), _EXPERT_WIDTH
    gate_up, down = tracer.random(count, 2 * width, width), tracer.random(count, width, width)
    x, weights = tracer.random(TOKENS, width), tracer.random(TOKENS, min(2, count))
    chosen = tracer.random(TOKENS, count).topk(weights.shape[1]).indices
    config = copy.copy(part.config)
    vars(config)["_experts_implementation_internal"] = "eager"  # The others only speed it up.
    with (
        replaced(vars(part)["_parameters"], gate_up_proj=gate_up, down_proj=down),
        replaced(vars(part), config=config),
        tracer,
    ):
        y = part.forward(x.clone(), chosen, weights.clone())
    gate, up = torch.einsum("tkoi,ti->tko", gate_up[chosen], x).chunk(2, dim=-1)
    for name, activation in ACTIVATIONS.items():
        expected = torch.einsum("tkoi,tki,tk->to", down[chosen], activation(gate) * up, weights)
        if not tracer.calls and is_close(y.flatten(), expected.flatten()):
            return name
    raise UnrecognizedError(f"{path} are not gated MLPs")


def probe_convolution(path: str, mixer: Mixer) -> ShortConv:
    """Check both the output and the new state, for one token and for several."""
    children = {f"{path}.{name}": part for name, part in mixer.module.named_children()}
    linears = {name: part for name, part in children.items() if type(part) is torch.nn.Linear}
    convs = [name for name, part in children.items() if type(part) is torch.nn.Conv1d]
    refusal = UnrecognizedError(f"{path} is not a gated short convolution")
    if (len(linears), len(convs), len(children)) != (2, 1, 3):
        raise refusal
    conv = children[convs[0]]
    channels, _, taps = conv.weight.shape
    for length in (1, 2, TOKENS):
        tracer = Tracer()
        tracer.linears = {id(part.weight): ("linear", name) for name, part in linears.items()}
        own = {name: tracer.random(*weight.shape) for name, weight in conv.named_parameters()}
        x, old = tracer.random(1, length, channels), tracer.random(1, channels, taps)
        with replaced(vars(conv)["_parameters"], **own), tracer:
            y, state = mixer.run(x.clone(), [old.clone()])
        first, last = tracer.calls
        b, c, value = first.output.mT.chunk(3, dim=1)
        inputs, weight = torch.cat([old, b * value], dim=-1), own["weight"]
        mixed = c * functional.conv1d(inputs[..., 1:], weight, own.get("bias"), groups=channels)
        if not (
            all(call.details is linears[call.path].bias for call in tracer.calls)
            and is_close(first.inputs[0], x)
            and is_close(last.inputs[0], mixed.mT)
            and is_close(y, last.output)
            and len(state) == 1
            and is_close(state[0], inputs[..., -taps:])
        ):
            raise refusal
    return ShortConv(first.path, convs[0], last.path)
