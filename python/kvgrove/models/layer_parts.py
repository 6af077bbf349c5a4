"""The parts that the CPU's fused layers are made of. Weights are named by their modules' paths."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

Activation: TypeAlias = Literal["silu", "gelu_tanh"]


class Norm(NamedTuple):
    """An RMS norm that multiplies by `offset + weight`."""

    path: str
    offset: float
    epsilon: float


class Rotary(NamedTuple):
    """A rotary embedding, and what its module takes besides the positions, such as a layer type."""

    path: str
    args: tuple[str, ...]
    kwargs: tuple[tuple[str, str], ...]


class Rotation(NamedTuple):
    """Turns the first `2 * angles` elements of each head."""

    table: int
    """An index into `DecoderParts.rotaries`."""

    angles: int
    is_interleaved: bool
    """Whether a pair is two neighbours, and not one element of each half."""


class SelfAttention(NamedTuple):
    qkv: tuple[str, ...]
    """Three linear layers, or one with their outputs side by side."""

    q_norm: Norm | None
    k_norm: Norm | None
    rotation: Rotation | None
    heads: tuple[int, int]
    """Of Q, and of K and V."""

    scale: float
    softcap: float | None
    output: str


class ShortConv(NamedTuple):
    """`b, c, x = input(hidden)`, and then `output(c * conv(b * x))`."""

    input: str
    conv: str
    output: str


class GatedMLP(NamedTuple):
    gate_up: tuple[str, ...]
    """Two linear layers, or one with their outputs side by side."""

    activation: Activation
    down: str


class Router(NamedTuple):
    """Takes the `top_k` experts by score plus bias, and weighs them by score."""

    path: str
    scoring: Literal["softmax", "sigmoid"]
    bias: str | None
    """The path of a parameter or a buffer."""

    top_k: int
    epsilon: float | None
    """If set, the weights are divided by their sum plus this."""

    scale: float


class RoutedExperts(NamedTuple):
    router: Router
    experts: str
    """A module with `gate_up_proj` and `down_proj`, each `[experts, outputs, inputs]`."""

    activation: Activation
    shared: GatedMLP | None
    shared_gate: str | None
    """A linear layer whose one output, after a sigmoid, weighs the shared expert."""


class Residual(NamedTuple):
    """`hidden += scale * after(branch(before(hidden)))`."""

    before: Norm | None
    after: Norm | None
    scale: float


class LayerParts(NamedTuple):
    mixer: SelfAttention | ShortConv
    mixer_residual: Residual
    mlp: GatedMLP | RoutedExperts
    mlp_residual: Residual

    def linear_groups(self) -> Iterator[tuple[str, ...]]:
        """Yield the linear layers in the kernel's order. Those of a group take the same input."""
        mixer, mlp = self.mixer, self.mlp
        yield mixer.qkv if isinstance(mixer, SelfAttention) else (mixer.input,)
        yield (mixer.output,)
        if dense := mlp if isinstance(mlp, GatedMLP) else mlp.shared:
            yield from (dense.gate_up, (dense.down,))
        if isinstance(mlp, RoutedExperts) and mlp.shared_gate:
            yield (mlp.shared_gate,)

    def linears(self) -> list[str]:
        return [path for group in self.linear_groups() for path in group]


class DecoderParts(NamedTuple):
    """A whole model. Its embedding, its rotary embeddings and its head stay its own modules."""

    embedding: str
    embedding_scale: float
    rotaries: tuple[Rotary, ...]
    layers: tuple[LayerParts, ...]
    norm: Norm
    head: str
    logit_scale: float
    logit_softcap: float | None
