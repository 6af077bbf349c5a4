"""Explains each call of a traced pass as a part of a fused layer, or refuses the model.

It follows the hidden state from the embedding to the logits. At each point it looks for the calls
that took the value which a fused layer would have there. No call may be left over.
"""

from itertools import permutations, product
from typing import Literal

import torch

from kvgrove.models.layer_parts import (
    DecoderParts,
    GatedMLP,
    LayerParts,
    Norm,
    Residual,
    Rotation,
    RoutedExperts,
    Router,
    SelfAttention,
    ShortConv,
)
from kvgrove.models.part_probes import ACTIVATIONS
from kvgrove.models.tracing import TOKENS, Call, Tracer, UnrecognizedError, is_close

_LOOKAHEAD = 12
"""The most calls that one branch makes."""

_Branch = SelfAttention | ShortConv | GatedMLP | RoutedExperts


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    """Return `[tokens, width]`, also for `[1, heads, tokens, dim]`."""
    if tensor.ndim == 4 and tensor.shape[1] != TOKENS:
        tensor = tensor.transpose(1, 2)
    return tensor.reshape(TOKENS, -1)


class Wiring:
    """The calls of one pass that have yet to be explained."""

    def __init__(self, tracer: Tracer) -> None:
        self._rotaries = [call for call in tracer.calls if call.kind == "rotary"]
        self._calls = [call for call in tracer.calls if call.kind != "rotary"]
        self._factors = sorted(tracer.factors)

    def decoder(self, logits: torch.Tensor, softcap: float | None) -> DecoderParts:
        """`softcap` is the one that the logits may have."""
        embedding, layers = self._next("embedding"), []
        embedding_scale, hidden = self._join(0.0, _rows(embedding.output))
        while len(self._calls) > 2:
            mixer, mixer_residual, hidden = self._block(hidden)
            mlp, mlp_residual, hidden = self._block(hidden)
            if isinstance(mixer, GatedMLP | RoutedExperts) or not isinstance(
                mlp, GatedMLP | RoutedExperts
            ):
                raise UnrecognizedError("a layer is not attention or a convolution, then an MLP")
            layers.append(LayerParts(mixer, mixer_residual, mlp, mlp_residual))
        norm, hidden = self._norm(hidden)
        head = self._one("linear", hidden)
        for scale, cap in product(self._factors, (None, softcap)):
            scaled = scale * _rows(head.output)
            if norm and is_close(logits, cap * (scaled / cap).tanh() if cap else scaled):
                rotaries = tuple(call.details for call in self._rotaries)
                body = embedding.path, embedding_scale, rotaries, tuple(layers), norm
                return DecoderParts(*body, head.path, scale, cap)
        raise UnrecognizedError("its logits are not those of a norm and a linear layer")

    def _block(self, hidden: torch.Tensor) -> tuple[_Branch, Residual, torch.Tensor]:
        before, x = self._norm(hidden)
        branch, y = self._branch(x)
        after, y = self._norm(y)
        scale, hidden = self._join(hidden, y)
        return branch, Residual(before, after, scale), hidden

    def _join(self, hidden: torch.Tensor | float, y: torch.Tensor) -> tuple[float, torch.Tensor]:
        """Return the scale with which the next call took `hidden + scale * y`, and that sum."""
        following = self._calls[0]
        joined = _rows(following.inputs[0])
        for scale in self._factors:
            if is_close(joined, hidden + scale * y):
                return scale, joined
        raise UnrecognizedError(f"{following.path} does not take the residual stream")

    def _branch(self, x: torch.Tensor) -> tuple[_Branch, torch.Tensor]:
        for call in self._take("convolution", x):
            return call.details, _rows(call.output)
        linears = self._take("linear", x)
        if self._find("experts", x):
            return self._experts(x, linears)
        if self._calls[0].kind == "linear":
            return self._mlp(linears)
        return self._attention(linears)

    def _mlp(self, linears: list[Call]) -> tuple[GatedMLP, torch.Tensor]:
        for order in permutations(linears) if len(linears) in (1, 2) else ():
            gate, up = torch.cat([_rows(call.output) for call in order], dim=1).chunk(2, dim=1)
            for name, activation in ACTIVATIONS.items():
                for down in self._take("linear", activation(gate) * up):
                    paths = tuple(call.path for call in order)
                    return GatedMLP(paths, name, down.path), _rows(down.output)
        raise UnrecognizedError(f"{self._calls[0].path} is not part of a gated MLP")

    def _attention(self, linears: list[Call]) -> tuple[SelfAttention, torch.Tensor]:
        call = self._next("attention")
        heads, dim = [x.shape[1] for x in call.inputs], call.inputs[0].shape[-1]
        q, k, v = (x.transpose(1, 2).reshape(TOKENS, -1) for x in call.inputs)
        widths = [count * dim for count in heads]
        for order in permutations(linears) if len(linears) in (1, 3) else ():
            outputs = [_rows(linear.output) for linear in order]
            if [y.shape[1] for y in outputs] not in (widths, [sum(widths)]):
                continue
            plain_q, plain_k, plain_v = torch.cat(outputs, dim=1).split(widths, dim=1)
            if not is_close(v, plain_v):
                continue
            pending = self._calls.copy()
            (q_norm, plain_q), (k_norm, plain_k) = self._norm(plain_q), self._norm(plain_k)
            for rotation in self._rotations(dim):
                if all(
                    is_close(given, self._rotated(plain, rotation, dim))
                    for given, plain in ((q, plain_q), (k, plain_k))
                ):
                    output = self._one("linear", call.output.reshape(TOKENS, -1))
                    paths, (scale, softcap) = tuple(part.path for part in order), call.details
                    inner = q_norm, k_norm, rotation, (heads[0], heads[1]), scale, softcap
                    return SelfAttention(paths, *inner, output.path), _rows(output.output)
            self._calls = pending
        raise UnrecognizedError("its Q, K and V are more than projected, normalized and rotated")

    def _rotations(self, dim: int) -> list[Rotation | None]:
        angles = [call.output.shape[-1] for call in self._rotaries]
        tables = [(table, count) for table, count in enumerate(angles) if 2 * count <= dim]
        return [*(Rotation(*table, style) for style in (False, True) for table in tables), None]

    def _rotated(self, x: torch.Tensor, rotation: Rotation | None, dim: int) -> torch.Tensor:
        if rotation is None:
            return x
        table, angles, is_interleaved = rotation
        (cos, sin), heads = self._rotaries[table].output[:, :, None], x.unflatten(1, (-1, dim))
        first, second = slice(angles), slice(angles, 2 * angles)
        if is_interleaved:
            first, second = slice(0, 2 * angles, 2), slice(1, 2 * angles, 2)
        a, b, turned = heads[..., first], heads[..., second], heads.clone()
        turned[..., first], turned[..., second] = a * cos - b * sin, b * cos + a * sin
        return torch.flatten(turned, 1)

    def _experts(self, x: torch.Tensor, linears: list[Call]) -> tuple[RoutedExperts, torch.Tensor]:
        experts = self._find("experts", x)[0]
        router = self._router(self._one("router", x), experts)
        self._calls.remove(experts)
        y, shared, gate_path = _rows(experts.output), None, None
        if linears:
            gate = next((call for call in linears if call.output.shape[-1] == 1), None)
            shared, extra = self._mlp([call for call in linears if call is not gate])
            y = y + (extra * _rows(gate.output).sigmoid() if gate else extra)
            gate_path = gate.path if gate else None
        return RoutedExperts(router, experts.path, experts.details, shared, gate_path), y

    def _router(self, router: Call, experts: Call) -> Router:
        earlier = self._calls[: self._calls.index(experts)]
        *groups, choice = (call for call in earlier if call.kind == "topk")
        bias = next((call for call in earlier if call.kind == "bias"), None)
        self._calls = [call for call in self._calls if call not in (*groups, choice, bias)]
        if bias and bias.path == f"{router.path}.bias":  # Packing takes that for a linear layer's.
            raise UnrecognizedError(f"{bias.path} is added after the scoring")
        logits, (_, chosen, weights) = _rows(router.output), experts.inputs
        # A router may first choose among groups of experts, which is nothing if it keeps them all.
        keeps_all = not groups or (
            len(groups) == 2 and groups[1].output.shape == groups[1].inputs[0].shape
        )
        scorings: dict[Literal["softmax", "sigmoid"], torch.Tensor] = {
            "softmax": logits.softmax(-1),
            "sigmoid": logits.sigmoid(),
        }
        for scoring, scores in scorings.items() if keeps_all else ():
            keys = [scores + bias.output] if bias else [scores, logits]
            if not any(is_close(_rows(choice.inputs[0]), key) for key in keys):
                continue
            best = scores.gather(1, _rows(choice.output))
            for epsilon, scale in product((None, 0.0, 1e-20, 1e-6), self._factors):
                total = 1.0 if epsilon is None else best.sum(-1, keepdim=True) + epsilon
                if chosen.equal(_rows(choice.output)) and is_close(weights, best / total * scale):
                    bias_path = bias.path if bias else None
                    return Router(router.path, scoring, bias_path, best.shape[1], epsilon, scale)
        raise UnrecognizedError(f"{router.path} routes in a way of its own")

    def _norm(self, x: torch.Tensor) -> tuple[Norm | None, torch.Tensor]:
        """Return the norm that took `x` and its output, or else `x` itself."""
        for call in self._take("norm", x):
            return call.details, _rows(call.output)
        return None, x

    def _find(self, kind: str, x: torch.Tensor) -> list[Call]:
        near = (call for call in self._calls[:_LOOKAHEAD] if call.kind == kind)
        return [call for call in near if is_close(_rows(call.inputs[0]), x)]

    def _take(self, kind: str, x: torch.Tensor) -> list[Call]:
        """Return the calls of a kind that took `x`, which are thereby explained."""
        found = self._find(kind, x)
        for call in found:
            self._calls.remove(call)
        return found

    def _one(self, kind: str, x: torch.Tensor) -> Call:
        if len(found := self._take(kind, x)) != 1:
            raise UnrecognizedError(f"a {kind} part is missing, or takes something else")
        return found[0]

    def _next(self, kind: str) -> Call:
        for call in self._calls[:_LOOKAHEAD]:
            if call.kind == kind:
                self._calls.remove(call)
                return call
        raise UnrecognizedError(f"{self._calls[0].path} is not part of {kind}")
