"""Copy a transformers model for an engine, and replace the copy's weights.

The copy has its own submodules and config, which is where the attention implementation and eval
mode are set. Nothing here writes to the user's model, even where the copy shares its memory.

The names in an update need not be the module's. They may lack the base model's prefix, be older
spellings, or name parts of one weight, such as each expert's. transformers' own conversion tables
say which. First every name is matched to a weight, and each conversion is tried on meta tensors.
Then the conversions run one by one, so only one joined weight exists at a time.
"""

import copy
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from kvgrove.errors import ArgumentTypeError, InvalidArgumentError
from kvgrove.models import quantized_layers
from kvgrove.models.hooks import copy_model
from kvgrove.models.identity import is_plain
from kvgrove.models.packed_weight import PackedWeight, unpacked
from kvgrove.models.quantized_layers import inner_tensors, is_quantized_weight
from kvgrove.models.wrappers import gather, is_sharded, plain_name

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.core_model_loading import WeightConverter


# Masks and tables that old checkpoints saved, and that models now compute.
_OBSOLETE_BUFFER = re.compile(
    r"(^|\.)((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq|position_ids)$"
)

_PEFT_NAME = re.compile(r"\.(base_layer|lora_\w+|modules_to_save|original_module|token_adapter)\.")
_PEFT_HINT = ": PEFT's tensors do not say how its adapters are scaled, so pass the module itself"

# Sources whose tensors all exist at once.
_CONTAINERS: tuple[type, ...] = (list, tuple, type({}.items()), type(OrderedDict().items()))


def main_dtype(module: "PreTrainedModel") -> torch.dtype:
    """Return the dtype of most unquantized weights. `module.dtype` looks only at the first."""
    sizes: Counter[torch.dtype] = Counter()
    parts = filter(quantized_layers.is_quantized, module.modules())
    quantized = {id(weight) for part in parts for weight in part.parameters(recurse=False)}
    for weight in module.parameters():
        if weight.is_floating_point() and id(weight) not in quantized:
            sizes[weight.dtype] += weight.numel()
    return max(sizes, key=sizes.__getitem__)


def replicate(
    module: "PreTrainedModel",
    device: torch.device | None,
    dtype: torch.dtype,
    share: bool,
    views: Mapping[int, torch.nn.Module] | None = None,
) -> "PreTrainedModel":
    """Return a copy in eval mode, with the dtypes that `from_pretrained` would give it.

    With `share`, a weight that keeps its device and dtype stays in the same memory. `views` are
    those that `unwrap_model` gave with `module`.
    """
    # `module.to(dtype)` would round rotary frequencies too, which spoils distant positions.
    stays_float32 = re.compile("|".join(["inv_freq", *module._get_dtype_plan(dtype)]))  # noqa: SLF001
    casts = dtype != main_dtype(module)

    def convert(name: str, tensor: torch.Tensor, copies: bool) -> torch.Tensor:
        wanted = tensor.dtype
        if casts and tensor.is_floating_point():
            wanted = torch.float32 if stays_float32.search(name) else dtype
        return tensor.detach().to(device or tensor.device, wanted, copy=copies)

    tensors = quantized_layers.copy_weights(module, share) | {
        id(weight): torch.nn.Parameter(convert(name, weight, not share), requires_grad=False)
        for name, weight in module.named_parameters()
        if not is_quantized_weight(weight)
    }
    # Buffers are never shared, since a forward pass may overwrite them, as longrope's does.
    tensors |= {id(buffer): convert(name, buffer, True) for name, buffer in module.named_buffers()}
    return _copy_modules(module, tensors, views or {})


def shallow_copy(module: "PreTrainedModel") -> "PreTrainedModel":
    """Return new submodules that hold the very same parameters and buffers."""
    tensors = (*module.parameters(), *module.buffers(), *inner_tensors(module).values())
    return _copy_modules(module, {id(tensor): tensor for tensor in tensors}, {})


def _copy_modules(
    module: "PreTrainedModel", memo: dict[int, Any], views: Mapping[int, torch.nn.Module]
) -> "PreTrainedModel":
    # Tensors come from `memo`, so ties stay.
    replica: PreTrainedModel = copy_model(module, memo, views)
    replica.train(False)
    quantized_layers.relink(replica)
    return replica


class SharedWeights:
    """The parameters of the user's model whose memory a copy uses too."""

    def __init__(self, original: torch.nn.Module, replica: torch.nn.Module) -> None:
        self._original = original
        self._replica = replica
        used = {_storage(tensor) for tensor in _plain_weights(replica).values()}
        self.parameters: dict[str, torch.Tensor] = {
            name: weight
            for name, weight in _plain_weights(original).items()
            if _storage(weight) in used
        }
        """Those that are still shared, by name. A quantized one is here in its parts."""

    def holds(self) -> Callable[[torch.Tensor], bool]:
        """Return a test of whether a tensor lies in one of the user's parameters."""
        storages = {_storage(weight) for weight in _plain_weights(self._original).values()}
        return lambda tensor: _storage(tensor) in storages

    def require_same_adapters(self) -> None:
        """Raise if PEFT has merged an adapter into shared weights. The copy would add it again."""
        for path, part in self._replica.named_modules():
            merged = getattr(part, "merged_adapters", None)
            if merged is not None and merged != self._original.get_submodule(path).merged_adapters:
                raise InvalidArgumentError(
                    "an adapter of the shared model has been merged or unmerged: undo that first"
                )

    def prepare_writes(self, values: dict[str, torch.Tensor | None]) -> None:
        """Share each weight whose new value is the user's parameter, and stop sharing the rest."""
        first_names = {id(weight): name for name, weight in self._replica.named_parameters()}
        ours = dict(self._replica.named_parameters(remove_duplicate=False))
        theirs = dict(self._original.named_parameters(remove_duplicate=False))
        for target in values.keys() & ours.keys():
            weight, value, name = ours[target], values[target], first_names[id(ours[target])]
            if (
                value is not None
                and target in theirs
                and _is_same_memory(value, theirs[target])
                and (value.device, value.dtype) == (weight.device, weight.dtype)
            ):
                weight.data, self.parameters[name] = value, theirs[target]
            elif self.parameters.pop(name, None) is not None:
                weight.data = weight.data.clone()


@dataclass(slots=True)
class _Conversion:
    """The tensors of a checkpoint that transformers joins, splits or reorders together."""

    converter: "WeightConverter"
    first_target: str
    parts: list[tuple[str, str, torch.Tensor]] = field(default_factory=list)
    """Each one's name, the converter's pattern that it matched, and its value."""

    def run(self, module: "PreTrainedModel", device: torch.device) -> dict[str, torch.Tensor]:
        converter: Any = copy.deepcopy(self.converter)  # It takes tensors, despite its annotation.
        for name, pattern, tensor in self.parts:
            converter.add_tensor(self.first_target, name, pattern, tensor.to(device))
        results = converter.convert(self.first_target, model=module, config=module.config)
        return {
            name: value[0] if isinstance(value, list) else value for name, value in results.items()
        }


def replace_weights(
    module: "PreTrainedModel",
    named_tensors: Iterable[tuple[str, torch.Tensor]],
    shared: SharedWeights | None,
    original: torch.nn.Module | None,
    write: Callable[[str, torch.Tensor], object] | None = None,
) -> None:
    """Copy `named_tensors` into `module`, or raise and change nothing. Other weights stay.

    `original` is the model that `module` was copied from, if that still exists. `write` takes the
    new values in place of a module that has only the weights' shapes.
    """
    given = _collect(named_tensors, shared.holds() if shared else lambda _: False)
    weights: dict[str, torch.Tensor] = module.state_dict(keep_vars=True)
    with torch.no_grad():
        copies, conversions = _match(module, weights, given)
        if not (copies or conversions):
            raise InvalidArgumentError(
                "named_tensors holds no weights (an iterator can be used only once)"
            )
        _refuse_quantized_targets(
            module, [*(c[1] for c in copies), *(c.first_target for c in conversions)]
        )
        _check_copies(weights, copies)
        converted = [
            target for group in conversions for target in _check_conversion(module, weights, group)
        ]
        if original is not None:
            _require_same_merges(module, original, {target: value for _, target, value in copies})
        if shared:
            shared.require_same_adapters()
            values = {target: tensor for _, target, tensor in copies}
            shared.prepare_writes(dict.fromkeys(converted) | values)

    write = write or (lambda target, tensor: weights[target].copy_(tensor))
    with torch.inference_mode():
        copies = [entry for entry in copies if not _is_same_memory(entry[2], weights[entry[1]])]
        # A value that is another of our weights must be read before that one is overwritten.
        ours = {_storage(weights[target]) for target in (*converted, *(c[1] for c in copies))}
        values = {
            target: tensor.clone() if _storage(tensor) in ours else tensor
            for _, target, tensor in copies
        }
        for conversion in conversions:
            for target, tensor in conversion.run(module, module.device).items():
                write(target, tensor)
        for target, tensor in values.items():
            write(target, tensor)


def checkpoint_readers(
    module: "PreTrainedModel", tensors: dict[str, torch.Tensor]
) -> tuple[dict[str, Callable[[], torch.Tensor]], set[str]]:
    """Return a function for each weight that a checkpoint has, and the names that none reads."""
    weights: dict[str, torch.Tensor] = module.state_dict(keep_vars=True)
    unused: set[str] = set()
    copies, conversions = _match(module, weights, tensors, unused)

    def convert(conversion: _Conversion, target: str) -> torch.Tensor:
        return conversion.run(module, torch.device("cpu"))[target]

    readers: dict[str, Callable[[], torch.Tensor]] = {}
    for name, target, tensor in copies:
        _check_shape(f"weight {name!r}", tensor, weights[target])
        readers[target] = tensor.detach
    for conversion in conversions:
        for target in _check_conversion(module, weights, conversion):
            readers[target] = partial(convert, conversion, target)
    return readers, unused


def is_streamed(pairs: object) -> bool:
    """Say whether code runs between two of a source's tensors, which may then reuse a buffer."""
    return type(pairs) not in _CONTAINERS and (
        getattr(pairs, "gi_code", None) is not torch.nn.Module.named_parameters.__code__
    )


def _collect(
    named_tensors: object, is_shared: Callable[[torch.Tensor], bool]
) -> dict[str, torch.Tensor]:
    if isinstance(named_tensors, Mapping):
        named_tensors = named_tensors.items()
    if not isinstance(named_tensors, Iterable):
        found = type(named_tensors).__name__
        raise ArgumentTypeError(f"weights must be (name, tensor) pairs, not {found}")
    may_reuse = is_streamed(named_tensors)
    given: dict[str, torch.Tensor] = {}
    for index, pair in enumerate(named_tensors):
        match pair:
            case (str() as name, torch.Tensor() as tensor):
                if (name := plain_name(name)) in given:
                    raise InvalidArgumentError(f"weight {name!r} is given twice")
                tensor = gather(tensor).cpu() if is_sharded(tensor) else tensor.detach()
                tensor = unpacked(tensor)
                if tensor.is_meta:
                    raise InvalidArgumentError(f"weight {name!r} is on the meta device")
                if not is_plain(tensor):
                    raise ArgumentTypeError(f"weight {name!r} must be a plain, dense tensor")
                if tensor.is_floating_point() and tensor.itemsize == 1:
                    raise ArgumentTypeError(
                        f"weight {name!r} is quantized to {tensor.dtype}: dequantize it first"
                    )
                # The copy is on the host, since the pool has taken most of a GPU's memory.
                needs_copy = may_reuse and not is_shared(tensor)
                given[name] = tensor.to("cpu", copy=True) if needs_copy else tensor
            case _:
                raise ArgumentTypeError(f"item {index} of the weights is not a (name, tensor) pair")
    return given


def _match(
    module: "PreTrainedModel",
    weights: dict[str, torch.Tensor],
    given: dict[str, torch.Tensor],
    unknown: set[str] | None = None,
) -> tuple[list[tuple[str, str, torch.Tensor]], list[_Conversion]]:
    """Return the plain copies, as name, target and value, and the conversions.

    A name that stands for no weight raises, unless there is a set of `unknown` ones to add it to.
    """
    from transformers import core_model_loading as tables
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(module)
    renamings = [rule for rule in transforms if isinstance(rule, tables.WeightRenaming)]
    converters = [rule for rule in transforms if isinstance(rule, tables.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    unused = module._keys_to_ignore_on_load_unexpected or ()  # noqa: SLF001

    copies = []
    conversions: dict[str, _Conversion] = {}
    for name in sorted(given, key=tables.dot_natural_key):  # Expert 2 goes before expert 10.
        target, pattern = name, None
        if name not in weights:
            target, pattern = tables.rename_source_key(
                name, renamings, converters, module.base_model_prefix, weights
            )
        if target not in weights:
            if _OBSOLETE_BUFFER.search(name) or any(re.search(ignored, name) for ignored in unused):
                continue
            if unknown is not None:
                unknown.add(name)
                continue
            hint = _PEFT_HINT if _PEFT_NAME.search(name) else ""
            raise InvalidArgumentError(f"the model has no weight {name!r}{hint}")
        if weights[target].is_floating_point() and not given[name].is_floating_point():
            raise ArgumentTypeError(f"weight {name!r} must hold floats, not {given[name].dtype}")
        if pattern is None:
            copies.append((name, target, given[name]))
        else:
            conversion = conversions.setdefault(target, _Conversion(by_pattern[pattern], target))
            conversion.parts.append((name, pattern, given[name]))
    return copies, list(conversions.values())


def _check_copies(
    weights: dict[str, torch.Tensor], copies: list[tuple[str, str, torch.Tensor]]
) -> None:
    writers: dict[tuple[torch.device, int], tuple[str, torch.Tensor]] = {}
    for name, target, tensor in copies:
        weight = weights[target]
        _check_shape(f"weight {name!r}", tensor, weight)
        has_memory = weight.numel() and not isinstance(weight, PackedWeight)
        address = weight.data_ptr() if has_memory else id(weight)
        other_name, other = writers.setdefault((weight.device, address), (name, tensor))
        if not _is_same_memory(tensor, other) and not tensor.to(weight).equal(other.to(weight)):
            raise InvalidArgumentError(
                f"{other_name!r} and {name!r} are one weight in this model, but their values "
                "differ: make the engine from a model that does not tie them"
            )


def _refuse_quantized_targets(module: torch.nn.Module, targets: list[str]) -> None:
    if names := quantized_layers.quantized_names(module).intersection(targets):
        raise InvalidArgumentError(
            f"weight {min(names)!r} is part of a quantized layer, which cannot be updated: "
            "give only the other weights, or make a new engine"
        )


def _require_same_merges(
    module: torch.nn.Module, original: torch.nn.Module, values: dict[str, torch.Tensor]
) -> None:
    """Refuse weights that PEFT has merged an adapter into, which the copy would apply again."""
    layers: dict[str, Any] = dict(original.named_modules())
    for path, part in module.named_modules():
        value, layer = values.get(f"{path}.base_layer.weight"), layers.get(path)
        merged = getattr(layer, "merged_adapters", None)
        if value is None or layer is None or merged in (None, getattr(part, "merged_adapters", 0)):
            continue
        if value.to(weight := layer.base_layer.weight).equal(weight):
            raise InvalidArgumentError(
                f"an adapter of {path} has been merged or unmerged since the engine was made: "
                "undo that first"
            )


def _check_conversion(
    module: "PreTrainedModel", weights: dict[str, torch.Tensor], conversion: _Conversion
) -> list[str]:
    """Try a conversion on meta tensors, and return the names of the weights that it makes."""
    names = [name for name, _, _ in conversion.parts]
    what = f"{conversion.first_target!r}, made from {len(names)} tensors such as {names[0]!r},"
    for pattern in conversion.converter.source_patterns:
        # transformers stacks numbered parts in order, without reading their numbers.
        numbers = [
            re.findall(r"\d+", name) for name, matched, _ in conversion.parts if matched == pattern
        ]
        counters = [list(map(int, col)) for col in zip(*numbers, strict=False) if len(set(col)) > 1]
        if not numbers or any(counter != list(range(len(numbers))) for counter in counters):
            raise InvalidArgumentError(f"{what} lacks some of its parts")
    try:
        results = conversion.run(module, torch.device("meta"))
    except Exception as error:  # Each kind of conversion fails in its own way.
        raise InvalidArgumentError(f"{what} has parts whose shapes do not fit") from error
    for target, tensor in results.items():
        _check_shape(what, tensor, weights[target])
    return list(results)


def _check_shape(what: str, tensor: torch.Tensor, weight: torch.Tensor) -> None:
    if tensor.shape != weight.shape:
        raise InvalidArgumentError(
            f"{what} has shape {list(tensor.shape)}, but the model's has {list(weight.shape)}"
        )


def _plain_weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return quantized_layers.in_plain_tensors(dict(module.named_parameters()), module)


def _storage(tensor: torch.Tensor) -> tuple[torch.device, int]:
    if isinstance(tensor, PackedWeight):
        return tensor.device, id(tensor)
    return tensor.device, tensor.untyped_storage().data_ptr()


def _is_same_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    if isinstance(b, PackedWeight):
        return False
    return a.device == b.device and a.dtype == b.dtype and a.is_set_to(b)
