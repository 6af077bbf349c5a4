"""Layers of bitsandbytes, torchao, compressed-tensors and transformers' FP8, inside an engine.

They run their libraries' own code, but keep state where torch does not look for it: in a weight's
attributes, or in an object beside it. Several also rewrite that state when they are first called.
So this module says what such a layer holds, copies it, and brings the copy to its final form.
"""

import copy
import inspect
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch

from kvgrove.errors import UnsupportedModelError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_FP8_HOMES = (
    "transformers.integrations.finegrained_fp8",
    "transformers.integrations.compressed_tensors",
)

_INT8_STATE = ("CB", "SCB", "threshold", "has_fp16_weights", "force_no_igemmlt")
"""The rest of bitsandbytes' `MatmulLtState` is left over from the last call."""

_PACKED_ROWS = 32
"""bitsandbytes can pack a 4-bit weight for the CPU only if its rows are a multiple of this."""

_NOT_SETTINGS = {
    *("forward", "extra_repr", "_save_to_state_dict", "_hf_quantized_needs_local_tp"),
    *("state", "quant_state", "attn_module", "config"),
}
"""These bear on no result, or are described elsewhere."""


def _package(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def is_quantized_weight(tensor: torch.Tensor) -> bool:
    return _package(tensor) in ("bitsandbytes", "torchao")


def is_fp8_layer(part: torch.nn.Module) -> bool:
    weights = part.parameters(recurse=False)
    return type(part).__module__ in _FP8_HOMES and any(weight.itemsize == 1 for weight in weights)


def is_quantized(part: torch.nn.Module) -> bool:
    """Say whether a module itself, and not a submodule, is a library's quantized layer."""
    return (
        "compressed_tensors" in (_package(vars(part).get("quantization_scheme")), _package(part))
        or any(map(is_quantized_weight, part.parameters(recurse=False)))
        or is_fp8_layer(part)
    )


def has_quantized_layers(module: torch.nn.Module) -> bool:
    return any(map(is_quantized, module.modules()))


def quantized_names(module: torch.nn.Module) -> set[str]:
    """Return the names of the quantized layers' weights and scales."""
    return {
        name
        for path, part in module.named_modules(remove_duplicate=False)
        if is_quantized(part)
        for name, _ in part.named_parameters(path, recurse=False)
        if not name.endswith("bias")
    }


def inner_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the plain tensors, codes and scales alike, that quantized weights consist of."""
    return {
        f"{path}.{name}": value
        for path, part in module.named_modules()
        for name, value in _state(part)
        if isinstance(value, torch.Tensor)
    }


def in_plain_tensors(
    named: Mapping[str, torch.Tensor], module: torch.nn.Module
) -> dict[str, torch.Tensor]:
    """Replace the quantized weights among a module's tensors with their parts."""
    plain = {name: tensor for name, tensor in named.items() if not is_quantized_weight(tensor)}
    # LLM.int8's `CB` is its weight's data again.
    return plain | {name: x for name, x in inner_tensors(module).items() if name[-3:] != ".CB"}


def settings(part: torch.nn.Module) -> dict[str, object]:
    """Return all that decides a quantized layer's output, but for its tensors."""
    own = {name: value for name, value in vars(part).items() if name not in _NOT_SETTINGS}
    return own | {name: item for name, item in _state(part) if not isinstance(item, torch.Tensor)}


def _state(part: torch.nn.Module) -> Iterator[tuple[str, object]]:
    for name, weight in part.named_parameters(recurse=False):
        if is_quantized_weight(weight):
            yield from _flatten(name, weight)
    if _is_int8_linear(part):
        yield from ((f"state.{name}", getattr(part.state, name)) for name in _INT8_STATE)


def _flatten(path: str, value: Any) -> Iterator[tuple[str, object]]:
    is_tensor = isinstance(value, torch.Tensor)
    if not (is_quantized_weight(value) if is_tensor else _package(value) == "bitsandbytes"):
        yield path, value
        return
    yield path, type(value)
    if is_tensor and _package(value) == "bitsandbytes":
        yield f"{path}.data", value.data
    for name, item in _attributes(value).items():
        yield from _flatten(f"{path}.{name}", item)


def _attributes(value: object) -> dict[str, Any]:
    """A `Params4bit` also points back at its module, in case FSDP replaces the weight."""
    return {name: item for name, item in vars(value).items() if name != "module" and name[0] != "_"}


def _is_int8_linear(part: torch.nn.Module) -> bool:
    return _package(vars(part).get("state")) == "bitsandbytes"


def copy_weights(module: torch.nn.Module, share: bool) -> dict[int, Any]:
    """Return a `deepcopy` memo for the quantized weights. With `share` they stay in their memory.

    The objects around that memory are always new, since a first call changes them.
    """
    copies: dict[object, torch.Tensor] = {}

    def own(tensor: torch.Tensor) -> torch.Tensor:
        place = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if place not in copies:  # LLM.int8 holds its codes under two names.
            copies[place] = tensor.detach() if share else tensor.detach().clone()
        return copies[place]

    originals = list(inner_tensors(module).values())
    memo: dict[int, Any] = {id(tensor): own(tensor) for tensor in originals}
    memo[id(originals)] = originals  # No other object may get the id of one of them.
    for weight in filter(is_quantized_weight, module.parameters()):
        if _package(weight) == "bitsandbytes":
            new = torch.Tensor._make_subclass(type(weight), own(weight.data), False)  # noqa: SLF001
            vars(new)["module"] = None
        else:
            new = torch.nn.Parameter(weight.detach(), requires_grad=False)
        vars(new).update(copy.deepcopy(_attributes(weight), memo))
        memo[id(weight)] = new
    return memo


def relink(module: torch.nn.Module) -> None:
    """Point a copy's KV quantizers at its own scales. `deepcopy` leaves weak references alone."""
    for part in module.modules():
        for child in part.children():
            if _package(child) == "compressed_tensors" and "attn_module" in vars(child):
                vars(child)["attn_module"] = weakref.ref(part)


def has_library_forward(part: torch.nn.Module) -> bool:
    """Say whether the `forward` that is set on a layer is the quantization's, and not a user's."""
    function = getattr(vars(part).get("forward"), "__func__", None)
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return function is _int8_by_token or home == "compressed_tensors.quantization.lifecycle.forward"


@torch.no_grad()
def prepare_layers(module: "PreTrainedModel", dtype: torch.dtype) -> None:
    """Bring an engine's own copy to the form in which no later call changes it.

    Raises `UnsupportedModelError` if a token's output would depend on the others in its step.
    """
    if any("quantization_scheme" in vars(part) for part in module.modules()):
        _decompress(module, dtype)
    for path, part in module.named_modules():
        if any(_package(weight) == "bitsandbytes" for weight in part.parameters(recurse=False)):
            # bitsandbytes' own undoes the CPU's packing, and rounds the scales again in doing so.
            plain = torch.nn.Module._save_to_state_dict  # noqa: SLF001
            vars(part)["_save_to_state_dict"] = MethodType(plain, part)
        if getattr(part, "support_avx512bf16_for_cpu", False) and part.out_features % _PACKED_ROWS:
            vars(part)["support_avx512bf16_for_cpu"] = False  # Its first call would raise.
        if _is_int8_linear(part):
            _split_outliers_by_token(part)
        if is_quantized(part) and _shares_a_scale(part, dtype, module.device):
            raise UnsupportedModelError(
                f"{path} rounds activations with one scale for all tokens of a step, so an answer "
                "would depend on other requests: use static scales, or one for each token"
            )


def _decompress(module: Any, dtype: torch.dtype) -> None:
    """Do what compressed-tensors does in a model's first call, without its offloading wrappers."""
    from compressed_tensors.compressors.base import decompress_module
    from compressed_tensors.offload.module import remove_module_offload
    from compressed_tensors.quantization import QuantizationMetadata, QuantizationStatus

    if hook := vars(module).pop("ct_decompress_hook", None):
        hook.remove()
    if quantizer := vars(module).get("hf_quantizer"):
        quantizer.remove_quantization_config(module)  # From here on each layer has its own.
    for part in module.modules():
        remove_module_offload(part, onload_tensors=True)
        vars(part).pop("is_staged", None)
        scheme = vars(part).get("quantization_scheme")
        if scheme and part.quantization_status == QuantizationStatus.COMPRESSED:
            decompress_module(part)
        if (
            scheme
            and scheme.weights
            and part.quantization_status == QuantizationStatus.DECOMPRESSED
        ):
            part.weight.data = part.weight.data.to(dtype)  # 4-bit floats come out in bfloat16.
            if not (scheme.input_activations or scheme.output_activations):
                QuantizationMetadata.clear_quantization(part)  # It is a plain layer now.
                del part.quantization_status
        if "forward" in vars(part) and _codes(part.forward) == _codes(type(part).forward):
            del part.forward


def _codes(function: Any) -> list[object]:
    """Identify a function, of which a decorated one's copy is another object."""
    return [getattr(each, "__code__", each) for each in (function, inspect.unwrap(function))]


def _split_outliers_by_token(part: Any) -> None:
    if part.state.threshold > 0 and "forward" not in vars(part):
        part.outlier_threshold, part.state.threshold = part.state.threshold, 0.0
        part.forward = MethodType(_int8_by_token, part)


def _int8_by_token(part: Any, x: torch.Tensor) -> torch.Tensor:
    """Return what LLM.int8 gives for each token alone, as it does when it decodes one sequence.

    It multiplies outliers without rounding them. Given several tokens, it would take a column for
    an outlier in all of them if it is one in any.
    """
    is_outlier = x.half().abs() >= part.outlier_threshold
    y = type(part).forward(part, x.masked_fill(is_outlier, 0))
    columns = is_outlier.reshape(-1, x.shape[-1]).any(dim=0).nonzero()[:, 0]
    weights = part.state.CB[:, columns] * (part.state.SCB[:, None] / 127)
    return torch.add(y, (x * is_outlier)[..., columns] @ weights.to(x.dtype).T)


def _is_linear(part: torch.nn.Module) -> bool:
    """A model's own subclass, such as Llama 4's router, may take and return anything."""
    is_own = type(part).forward.__module__.startswith("transformers.models.")
    return isinstance(part, torch.nn.Linear) and not (is_own or hasattr(part, "n_groups"))


def skip_empty_inputs(module: "PreTrainedModel") -> None:
    """Keep a step that wants no logits from a quantized head, whose kernel may end the process."""
    head = module.get_output_embeddings() if has_quantized_layers(module) else None
    for part in head.modules() if head is not None else ():
        if is_quantized(part) and _is_linear(part):
            vars(part)["forward"] = partial(_unless_empty, part.forward, part.out_features)


def _unless_empty(forward: Any, outputs: Any, x: torch.Tensor) -> Any:
    return forward(x) if x.numel() else x.new_empty(*x.shape[:-1], outputs)


def _shares_a_scale(part: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """Call a linear layer, which is also its first call. Other layers only say what they do."""
    scheme = vars(part).get("quantization_scheme")
    for side in "input_activations", "output_activations":
        rounding = getattr(scheme, side, None)
        if rounding and rounding.dynamic and rounding.strategy == "tensor":
            return True
    if _is_linear(part):
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(1, 2, part.in_features, generator=generator, device="cpu").to(device, dtype)
        beside_large = torch.cat((x[:, :1], 99 * x[:, 1:]), dim=1)
        first, second = (part.forward(rows)[0, 0].float() for rows in (x, beside_large))
        product = first if part.bias is None else first - part.bias
        return bool((first - second).abs().mean() > 0.01 * product.abs().mean())
    return any(
        type(getattr(getattr(weight, "act_quant_kwargs", None), "granularity", None)).__name__
        == "PerTensor"
        for weight in part.parameters(recurse=False)
    )
