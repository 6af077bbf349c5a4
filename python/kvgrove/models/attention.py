"""The way into an unmodified model: transformers' attention interface.

A step's sequences are packed into one row, with their own positions. Everything in a decoder but
attention treats each token alone, so only attention has to know where sequences begin and what
came before them. transformers builds no mask for an implementation that has no mask function, and
keeps no cache with `use_cache=False`.

The function that it calls hands each call to the `Handler` of the pass in progress. That is found
in a context variable, since not every model forwards its keywords to its layers, and each thread
has its own.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, cast

import torch

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Handler = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, dict[str, Any]], torch.Tensor]
"""From Q, K and V, each `[1, heads, tokens, dim]`, and the options, to `[tokens, heads, dim]`."""

PAGED = "kvgrove"
STOCK = "eager"  # The only implementation that has every feature: "sdpa" drops `softcap`.

_handler: ContextVar[Handler] = ContextVar("attention handler")


def select_attention(module: "PreTrainedModel", implementation: str) -> None:
    """Switch every part of `module` to `PAGED` or `STOCK` attention."""
    from transformers import AttentionInterface, PreTrainedConfig

    AttentionInterface.register(PAGED, _attention)
    # `set_attn_implementation` guesses from the source text whether it can, and only logs if not.
    for part in module.modules():
        if isinstance(config := getattr(part, "config", None), PreTrainedConfig):
            config._attn_implementation = implementation


def forward_packed(
    module: "PreTrainedModel",
    handler: Handler,
    tokens: torch.Tensor,
    positions: torch.Tensor,
    logit_rows: torch.Tensor,
) -> torch.Tensor:
    """Run a module with `PAGED` attention on packed tokens, and return the logits of some rows."""
    outer = _handler.set(handler)
    try:
        with torch.inference_mode():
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
    options["attention_mask"] = attention_mask
    if options.get("is_causal") is None:
        options["is_causal"] = getattr(module, "is_causal", True)
    return _handler.get()(query, key, value, options)[None], None
