"""Runs an unmodified model through transformers' attention interface and its mixers' `forward`.

A step's sequences are packed into one row, with their own positions. Everything in a decoder but
attention and mixers treats each token alone, so only those have to know where sequences begin and
what came before them. transformers builds no mask for an implementation that has no mask function,
and keeps no cache with `use_cache=False`.

Each such call goes to the `Handler` of the pass in progress. That is found in a context variable,
since not every model forwards its keywords to its layers, and each thread has its own.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, cast

import torch

from kvgrove.cache.forward import ForwardStep
from kvgrove.errors import KVGroveError, ModelError
from kvgrove.layers import Layer, kv_source_of
from kvgrove.models import (
    cpu_fused,
    determinism,
    gpu_fused,
    quantized_layers,
    query_scaling,
    sparse,
)
from kvgrove.models.cpu_fused import FusedModel
from kvgrove.models.cpu_linear import PackedWeights
from kvgrove.models.hooks import forward_hooks
from kvgrove.models.identity import ModelDigest, user_code
from kvgrove.models.image_text import language_modules
from kvgrove.models.indexer import Arguments, IndexerForward
from kvgrove.models.layer_parts import DecoderParts
from kvgrove.models.llama_like import is_llama_like
from kvgrove.models.lora import AdaptedForward, Stack, fits_fused_layers
from kvgrove.models.recurrent import Mixer, find_mixers
from kvgrove.models.vision import ImageInputs, attend_bidirectional
from kvgrove.models.weights import SharedWeights, replace_weights

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from kvgrove.models.image_support import ImageSupport
    from kvgrove.models.probe import ModelProbe

PAGED = "kvgrove"
PROBED = "kvgrove_probe"  # `PAGED`, with masks that say which window they stand for.


class Handler(sparse.IndexHandler, Protocol):
    """Serves the layers of one pass, in the order in which they run."""

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor | None, options: dict[str, Any]
    ) -> torch.Tensor:
        """Attend with Q, K and V, each `[1, heads, tokens, dim]`. Return `[tokens, heads, dim]`.

        A latent has no V: its values are the first `options["value_dim"]` elements of K.
        `options["given_kv"]` is the model's own two tensors, which show whether layers share them.
        """

    def mix(self, mixer: Mixer, hidden: torch.Tensor) -> torch.Tensor:
        """Return a mixer's output for its input, each `[1, tokens, width]`."""


_handler: ContextVar[Handler | None] = ContextVar("handler", default=None)


def _current_handler() -> Handler | None:
    return _handler.get()


def redirect(module: "PreTrainedModel") -> None:
    """Make the mixers and latents of `module` reach the handler. Call it once for a module."""
    for mixer in find_mixers(module):
        vars(mixer.module)["forward"] = partial(_mix, mixer)
    query_scaling.redirect(module)
    quantized_layers.skip_empty_inputs(module)
    sparse.redirect(module, _current_handler)
    for part in module.modules():
        if _can_fold(part):
            vars(part)["expand_kv"] = partial(_expand_kv, cast(Any, part).expand_kv)


def select_attention(module: "PreTrainedModel", implementation: str) -> None:
    """Switch every part of `module` to an attention implementation, such as `PAGED`."""
    from transformers import AttentionInterface, PreTrainedConfig

    AttentionInterface.register(PAGED, _attention)
    AttentionInterface.register(PROBED, _attention)
    # `set_attn_implementation` guesses from the source text whether it can, and only logs if not.
    for part in module.modules():
        if isinstance(config := getattr(part, "config", None), PreTrainedConfig):
            config._attn_implementation = implementation  # noqa: SLF001


def forward_packed(
    module: "PreTrainedModel",
    handler: Handler,
    tokens: torch.Tensor,
    positions: torch.Tensor,
    logit_rows: torch.Tensor,
) -> torch.Tensor:
    """Run a redirected module on packed tokens, and return the logits of some rows."""
    outer = _handler.set(handler)
    try:
        with torch.inference_mode(), query_scaling.at_positions(positions):
            output = module(
                input_ids=tokens[None],
                position_ids=positions[None],
                logits_to_keep=logit_rows,
                use_cache=False,
                return_dict=True,
            )
            return cast(torch.Tensor, output.logits[0])
    finally:
        _handler.reset(outer)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    handler = cast(Handler, _handler.get())
    options["attention_mask"], options["given_kv"] = attention_mask, (key, value)
    options["layer_idx"] = getattr(module, "layer_idx", None)
    if options.get("is_causal") is None:
        options["is_causal"] = getattr(module, "is_causal", True)
    if sparse.take_selection(options) and key is value:
        return handler.attend(query, key, None, options | {"value_dim": key.shape[-1]})[None], None
    if "expand_kv" not in vars(module):
        return handler.attend(query, key, value, options)[None], None

    # `_expand_kv` has left the latent in K's place, and the rotary key in V's.
    options["value_dim"] = key.shape[-1]
    if options.get("scaling") is None:
        options["scaling"] = query.shape[-1] ** -0.5
    folded = _fold_query(module, query)
    output = handler.attend(folded, torch.cat((key, value), dim=-1), None, options)
    return _unfold_output(module, output)[None], None


def _mix(mixer: Mixer, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if (handler := _handler.get()) is None:
        return mixer.forward(hidden_states, *args, **kwargs)
    return handler.mix(mixer, hidden_states)


class TransformersModel:
    """Runs a module's own code, on the step's cache. `loader.load` makes and checks one.

    A call keeps no state here, so threads may run different steps at once.
    """

    def __init__(
        self,
        module: "PreTrainedModel",
        found: "ModelProbe",
        recognized: DecoderParts | None,
        digest: ModelDigest,
        shared: SharedWeights | None,
        model_id: str | None,
        original: torch.nn.Module,
        is_deterministic: bool,
        is_int8: bool,
    ) -> None:
        limit = found.limit

        self.module = module
        self.name: str = module.name_or_path or type(module).__name__
        self.model_id = model_id
        self.digest = digest
        self.stock = digest.module
        self.weights_version = 0
        """It grows whenever the weights change."""

        self._shared = shared
        self._original = weakref.ref(original)
        self.device = module.device
        self.dtype = found.dtype
        self.layers = found.layers
        self.kv_scales: list[tuple[float, float]] | None = None
        """The checkpoint's scales for an FP8 cache, if it has any."""

        self.vocab_size = found.vocab_size
        self.eos_token_ids = _eos_token_ids(module)
        self.generation_config = module.generation_config
        self.max_context = limit.positions if limit else None
        self.context_limit_reason = limit.reason if limit else "the model sets no limit"
        """What `max_context` is, as a phrase such as "the model's context length"."""

        self.images: ImageSupport | None = None
        self.image_inputs: ImageInputs | None = None
        self.image_refusal: str | None = "it is a model of text alone"
        """Why it takes no images, unless `add_image_support` has given it the two above."""

        self.is_deterministic = is_deterministic
        # Shared weights are the user's, and their hooks may do anything with a parameter.
        replaces = shared is None and not any(user_code(self.stock))
        self.packed = PackedWeights(module, replaces, is_int8)
        parts = language_modules(module)
        packs = is_deterministic or self.packed.has_room(parts)
        self.fused = self._fuse(recognized if packs else None)
        """The same layers in native code. Setting this to `None` leaves the module's own."""

        if packs and not isinstance(self.fused, gpu_fused.GpuFusedModel):
            self.packed.redirect(parts, is_deterministic)

    def __call__(self, step: ForwardStep, /) -> torch.Tensor:
        """Return `[len(step.logit_rows), vocab_size]` logits, made in inference mode."""
        if (
            (fused := self.fused)
            and len(step.tokens) <= fused.max_tokens
            and step.images is None
            and not (self.image_inputs and self.image_inputs.has_position_axes)
            and fits_fused_layers(fused.targets)
        ):
            return fused(step)
        handler = _StepHandler(step, self.layers)
        with self.image_inputs.of(step) if self.image_inputs else nullcontext():
            logits = forward_packed(
                self.module, handler, step.tokens, step.positions, step.logit_rows
            )
        if handler.calls != len(self.layers):
            raise ModelError(f"the model ran {handler.calls} of its {len(self.layers)} layers")
        return logits

    def load_weights(self, named_tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Replace the named weights, or raise and change none. No step may be running.

        Names are those of the checkpoint's files or of the `state_dict`. The tensors may have any
        floating-point dtype and be on any device.
        """
        try:
            replace_weights(self.module, named_tensors, self._shared, self._original())
        except BaseException as error:
            if not isinstance(error, KVGroveError):  # It may have stopped halfway.
                self._refresh()
            raise
        self._refresh()

    def shared_weights(self) -> list[torch.Tensor]:
        """Return the user's parameters whose memory this model reads."""
        return list(self._shared.parameters.values()) if self._shared else []

    def _fuse(self, parts: DecoderParts | None) -> FusedModel | gpu_fused.GpuFusedModel | None:
        module, owns_weights = self.module, self._shared is None
        if gpu_fused.runs_on(module.device):
            return gpu_fused.GpuFusedModel(module, owns_weights) if is_llama_like(module) else None
        if parts is None or not cpu_fused.fits(module, parts, self.layers):
            if self.is_deterministic:
                determinism.refuse_module("its weights are not all plain and of one dtype")
            return None
        return FusedModel(module, parts, self.packed, self.max_context, self.is_deterministic)

    def _refresh(self) -> None:
        self.weights_version += 1
        self.digest.reset()
        if self.images:
            self.images.forget_features()
        self.packed.refresh()
        if self.fused:
            self.fused.refresh()


class _StepHandler:
    """Serves the `n`-th call of a pass from layer `n` of a step."""

    def __init__(self, step: ForwardStep, layers: Sequence[Layer]) -> None:
        self._step = step
        self._layers = layers
        self.calls = 0

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor | None, options: dict[str, Any]
    ) -> torch.Tensor:
        layer, sinks = self._next_layer(), options.get("s_aux")
        scale, softcap = options.get("scaling"), options.get("softcap")
        has_indices, entries = options.get("indices") is not None, options.get("entries")

        def attend(step: ForwardStep, *tensors: Any) -> torch.Tensor:
            qkv, indices = (tensors[:-1], tensors[-1]) if has_indices else (tensors, None)
            return step.attend(
                layer,
                *qkv,
                scale=scale,
                softcap=softcap,
                sinks=sinks,
                indices=indices,
                entries=entries,
            )

        is_shared = layer < len(self._layers) and kv_source_of(self._layers[layer]) is not None
        tensors = (q,) if is_shared else (q, k, v)
        by_token = [x[0].transpose(0, 1) for x in tensors if x is not None]
        if has_indices:
            by_token.append(options["indices"][0])
        output = self._step.run_eagerly(attend, *by_token)
        if self._step.images is not None:
            attend_bidirectional(self._step, layer, by_token[0], options, output)
        return output

    def index(
        self, indexer: IndexerForward, arguments: Arguments, tensors: Sequence[torch.Tensor]
    ) -> tuple[int, torch.Tensor]:
        layers = [self._next_layer() for _ in indexer.layers]
        run = partial(indexer.run_packed, layers[0], arguments)
        return layers[-1], self._step.run_eagerly(run, *tensors)

    def mix(self, mixer: Mixer, hidden: torch.Tensor) -> torch.Tensor:
        run = partial(mixer.run_packed, self._next_layer())
        return self._step.run_eagerly(run, hidden[0])[None]

    def _next_layer(self) -> int:
        self.calls += 1
        return self.calls - 1


def _eos_token_ids(module: "PreTrainedModel") -> tuple[int, ...]:
    generation = getattr(module, "generation_config", None)
    for config in (generation, module.config, module.config.get_text_config()):
        if (eos := getattr(config, "eos_token_id", None)) is not None:
            return (eos,) if isinstance(eos, int) else tuple(eos)
    return ()


# Attention runs on DeepSeek's latent, without expanding it to keys and values.
#
# A head's key is `[A c, r]` and its value `B c`, where the latent `c` and the rotary key `r` are
# the same for all heads. Since `q . A c = (q A) . c`, and a weighted sum of values is `B` times
# that sum of latents, `A` can move into the query and `B` behind attention. Both are read from the
# module's own weight at each call, so there is no copy to keep fresh.
#
# An adapter adds a product of two factors to `A` and `B`, and those move in the same way: a token
# attends only to its own sequence, all of which has its adapter. DoRA scales the rows of `A` and
# `B`, which is to scale the query before it is folded, and the value after.


def _can_fold(module: torch.nn.Module) -> bool:
    """Return whether `module` expands a latent by a plain product. If not, K and V are cached."""
    expansion = getattr(module, "kv_b_proj", None)
    return (
        all(hasattr(module, name) for name in ("expand_kv", "qk_nope_head_dim", "v_head_dim"))
        and type(expansion) is torch.nn.Linear
        and type(expansion.weight) is torch.nn.Parameter
        and getattr(expansion, "bias", None) is None
        and "forward" not in vars(expansion)
        and not forward_hooks(expansion)
    )


def _expand_kv(stock: Callable[..., Any], latent: torch.Tensor, rotary: torch.Tensor) -> Any:
    return stock(latent, rotary) if _handler.get() is None else (latent, rotary)


def _fold_query(module: Any, query: torch.Tensor) -> torch.Tensor:
    """Turn `[1, heads, tokens, key width]` into queries for the latent and the rotary key."""
    plain, rotary = query.tensor_split([module.qk_nope_head_dim], dim=-1)
    if scales := _dora_scales(module):
        plain = (plain * scales[0].mT).to(plain.dtype)
    folded = plain @ _by_head(module, module.kv_b_proj.weight)[0]
    if adapters := _adapters(module):
        (down, up, *_), is_other_adapter = adapters
        folded += (plain @ _by_head(module, up.T)[0]).masked_fill_(is_other_adapter, 0) @ down
    return torch.cat((folded, rotary), dim=-1)


def _unfold_output(module: Any, output: torch.Tensor) -> torch.Tensor:
    """Turn `[tokens, heads, latent width]` into `[tokens, heads, value width]`."""
    latents = output.transpose(0, 1)
    values = latents @ _by_head(module, module.kv_b_proj.weight)[1].mT
    if adapters := _adapters(module):
        (down, up, *_), is_other_adapter = adapters
        values += (latents @ down.T).masked_fill_(is_other_adapter, 0) @ _by_head(module, up.T)[
            1
        ].mT
    if scales := _dora_scales(module):
        values *= scales[1].mT
    return values.transpose(0, 1).contiguous()


def _adapters(module: Any) -> tuple[Stack, torch.Tensor] | None:
    forward = module.kv_b_proj.forward
    return forward.current_factors() if isinstance(forward, AdaptedForward) else None


def _dora_scales(module: Any) -> tuple[torch.Tensor, ...]:
    """Return those for the rows of `A` and `B`, each `[heads, width, tokens]`, or nothing."""
    forward = module.kv_b_proj.forward
    scales = forward.current_scales() if isinstance(forward, AdaptedForward) else None
    return () if scales is None else _by_head(module, scales.T)


def _by_head(module: Any, weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Split the rows of an expansion into `A` and `B`, each `[heads, width, columns]`."""
    widths = module.qk_nope_head_dim, module.v_head_dim
    return tuple(weight.unflatten(0, (-1, sum(widths))).split(widths, dim=1))
