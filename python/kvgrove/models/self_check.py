"""Compare a model on the paged cache with the same model under stock attention.

A few short sequences go through a real cache together, in uneven pieces, and every token's logits
are compared with those of one stock pass. A model fails if anything but attention and mixers looks
at other tokens, if it takes positions from anywhere but `position_ids`, if its attention does more
than the cache's, or if a mixer that is resumed goes on differently.

How far rounding alone moves logits depends on the dtype and, by orders of magnitude, on the
weights. So it is measured: a second stock pass has one rounding error added to its embeddings,
after which it rounds differently everywhere. We may differ from stock by a few times as much.

The stock model is a copy that nothing has redirected or fused: torch multiplies its weights, and
unpacks those that are packed. If the weights were cast to another dtype, that copy is in turn
compared with one that has the original weights.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, cast

import torch

from kvgrove.cache.manager import KVCacheManager
from kvgrove.config import CacheConfig
from kvgrove.errors import UnsupportedModelError
from kvgrove.models.hf import TransformersModel, select_attention
from kvgrove.models.quantized_layers import has_quantized_layers

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_LENGTH = 8
# Where each sequence stands after its first three steps. The fourth takes it to `_LENGTH`. Each is
# soon resumed both with one token and with several, so a fault in either reaches most tokens.
_CUTS = ((1, 2, 7), (2, 3, 5), (1, 3, 4), (3, 4, 6), (1, 2, 3), (2, 4, 5))
_NOISE_MULTIPLE = 3.0
# A difference this small is never a reason to refuse.
_NEGLIGIBLE = 1e-4
# An 8-bit step is 1/127 of the largest value, which is several times a typical one.
_INT8_ERROR = 1 / 64
_EAGER_IN_FLOAT32 = "kvgrove_reference"


def check_against_stock(
    model: TransformersModel,
    stock: "PreTrainedModel",
    uncast: "PreTrainedModel | None",
    run_paged: Callable[[TransformersModel, torch.Tensor], torch.Tensor] | None = None,
) -> None:
    """Raise `UnsupportedModelError` unless `model` gives stock logits, rounding aside.

    Fused layers that do not are dropped, since the module's own code still may, unless the
    model must be deterministic. `run_paged` stands in for `paged_logits`.
    """
    generator = torch.Generator().manual_seed(0)
    shape = len(_CUTS), min(_LENGTH, model.max_context or _LENGTH)
    tokens = torch.randint(model.vocab_size, shape, generator=generator, device="cpu")
    expected = _stock_logits(stock, tokens)
    if not _is_finite(expected):
        raise UnsupportedModelError(f"its own logits are not finite in {model.dtype}")
    epsilon = rounding_error(model)

    # A cast to float32 may be what keeps the logits finite.
    if uncast is not None and _is_finite(original := _stock_logits(uncast, tokens)):
        # A cast rounds in every layer, which noise in the embeddings alone does not match.
        leaves = _leaves(uncast)
        coarser = max(epsilon, _epsilon(uncast.dtype, uncast.device))
        compare_logits(
            f"in {model.dtype}",
            expected,
            original,
            lambda: _noisy_logits(uncast, tokens, leaves, coarser),
        )

    def compare_paged() -> None:
        with model.packed.keeping_reads():
            logits = (run_paged or paged_logits)(model, tokens).cpu()
        # With 8-bit weights every linear layer rounds its inputs.
        parts = _leaves(stock) if model.packed.is_int8 else [stock.get_input_embeddings()]
        compare_logits(
            "on the paged cache",
            logits,
            expected,
            lambda: _noisy_logits(stock, tokens, parts, epsilon),
        )

    if model.fused and not model.is_deterministic:
        with suppress(UnsupportedModelError):
            return compare_paged()
        model.fused = None
    return compare_paged()


def compare_logits(
    where: str, logits: torch.Tensor, stock: torch.Tensor, noisy: Callable[[], torch.Tensor]
) -> None:
    # Rounding can send a token to other experts, which also moves the rest of its sequence. So the
    # worst tokens say little, and the quantiles leave room for that to strike one side more often.
    difference = _errors(logits, stock).quantile(0.5)
    if difference <= _NEGLIGIBLE:
        return
    noise = _errors(noisy(), stock).quantile(0.75)
    if not difference <= _NOISE_MULTIPLE * noise:
        raise UnsupportedModelError(
            f"its logits {where} differ from its own by {difference:.2%},"
            f" where rounding explains {noise:.2%}"
        )


def _leaves(module: torch.nn.Module) -> list[torch.nn.Module]:
    return [part for part in module.modules() if list(part.parameters(recurse=False))]


def _is_finite(logits: torch.Tensor) -> bool:
    return bool(logits.amax(dim=-1).isfinite().all())


def _errors(logits: torch.Tensor, stock: torch.Tensor) -> torch.Tensor:
    """Return each token's error, relative to the spread of its logits. Shifts do not count."""
    # Some models forbid tokens, with minus infinity or the least float.
    allowed = (stock > torch.finfo(stock.dtype).min).flatten(0, 1).all(dim=0)
    logits, stock = logits[..., allowed].float(), stock[..., allowed].float()
    return (logits - stock).std(dim=-1) / stock.std(dim=-1).clamp(min=torch.finfo().tiny)


def paged_logits(model: TransformersModel, tokens: torch.Tensor) -> torch.Tensor:
    rows = len(_CUTS)
    # A window may span a block more than its length needs.
    config = CacheConfig(max_tokens=32 * rows, state_slots=2 * rows, reuse=False)
    cache = KVCacheManager(model.layers, config, device=model.device, dtype=model.dtype)
    pieces: list[list[torch.Tensor]] = [[] for _ in tokens]
    with ExitStack() as stack:
        # One more token is known than is computed, so that no step has to choose one.
        sequences = [stack.enter_context(cache.open([*row, 0])) for row in tokens.tolist()]
        for ends in (*zip(*_CUTS, strict=True), [_LENGTH] * rows):
            counts = {
                row: count
                for row, end in enumerate(ends)
                if (count := min(end, tokens.shape[1]) - sequences[row].num_computed)
            }
            if not counts:
                break
            batch, sizes = [sequences[row] for row in counts], list(counts.values())
            with cache.prepare(batch, sizes, logits="all") as step:
                for row, logits in zip(counts, torch.split(model(step), sizes), strict=True):
                    pieces[row].append(logits)
                step.commit()
    return torch.stack([torch.cat(row) for row in pieces])


def _stock_logits(stock: "PreTrainedModel", tokens: torch.Tensor) -> torch.Tensor:
    """Run `"eager"` attention, the only implementation that has softcaps, sinks and all else."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import eager_mask

    AttentionInterface.register(_EAGER_IN_FLOAT32, _eager_in_float32)
    AttentionMaskInterface.register(_EAGER_IN_FLOAT32, eager_mask)
    is_half = any(weight.itemsize == 2 for weight in stock.parameters())
    select_attention(stock, _EAGER_IN_FLOAT32 if is_half else "eager")
    with torch.inference_mode():
        output = stock(input_ids=tokens.to(stock.device), use_cache=False, return_dict=True)
    return cast(torch.Tensor, output.logits.cpu())


def _eager_in_float32(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *args: Any,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Attend in float32, as fused kernels do, since half precision makes scores overflow."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    homes = (vars(sys.modules[cls.__module__]) for cls in type(module).__mro__)
    functions = (home.get("eager_attention_forward") for home in homes)
    eager: Any = next(filter(None, functions), sdpa_attention_forward)
    output, _ = eager(module, query.float(), key.float(), value.float(), *args, **options)
    return output.to(query.dtype), None


def rounding_error(model: TransformersModel) -> float:
    if model.packed.is_int8:
        return _INT8_ERROR
    epsilon = _epsilon(model.dtype, model.device)
    if has_quantized_layers(model.stock):  # They round their inputs, where a last bit can tip it.
        return max(epsilon, torch.finfo(torch.float16).eps)
    return epsilon


def _epsilon(dtype: torch.dtype, device: torch.device) -> float:
    # Users may have allowed float32 matrix products to round their inputs, as TF32 does.
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    rounds_like = {"tf32": torch.float16, "bf16": torch.bfloat16}
    matmul_dtype = rounds_like.get(backend.matmul.fp32_precision, torch.float32)
    return torch.finfo(matmul_dtype if dtype == torch.float32 else dtype).eps


def _noisy_logits(
    stock: "PreTrainedModel", tokens: torch.Tensor, parts: Iterable[torch.nn.Module], epsilon: float
) -> torch.Tensor:
    """Return stock logits, with one rounding error added to the output of each of `parts`."""
    generator = torch.Generator().manual_seed(1)

    def add_noise(_module: torch.nn.Module, _inputs: object, output: object) -> object:
        if not (isinstance(output, torch.Tensor) and output.is_floating_point()):
            return output
        noise = torch.empty(output.shape, device="cpu").uniform_(-1, 1, generator=generator)
        return (output * (1 + epsilon * noise.to(output.device))).to(output.dtype)

    with ExitStack() as hooks:
        for part in parts:
            hooks.enter_context(part.register_forward_hook(add_noise))
        return _stock_logits(stock, tokens)
