"""A transformers model behind the `Model` protocol."""

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from kvgrove.cache.step import Step
from kvgrove.errors import ModelError
from kvgrove.models.attention import PAGED, forward_packed, select_attention
from kvgrove.models.limits import context_limits
from kvgrove.models.packing import PackedLinears
from kvgrove.models.survey import survey
from kvgrove.models.weights import replace_weights

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class TransformersModel:
    """Runs a module's own code, with the step's attention. `loading.load` makes and checks one.

    A call keeps no state here, so threads may run different steps at once.
    """

    def __init__(self, module: "PreTrainedModel", model_id: str) -> None:
        select_attention(module, PAGED)
        found = survey(module)
        limit = min((*context_limits(module.config), *found.limits), default=None)

        self.module = module
        self.model_id = model_id
        self.device = module.device
        self.dtype = found.dtype
        self.layers = found.layers
        self.vocab_size = found.vocab_size
        self.eos_token_ids = _eos_token_ids(module)
        self.max_context = limit.positions if limit else None
        self.context_limit_reason = limit.reason if limit else "the model sets no limit"
        """What `max_context` is, as a phrase such as "the model's context length"."""

        self._packed = PackedLinears(module)

    def __call__(self, step: Step, /) -> torch.Tensor:
        """Return `[len(step.logit_rows), vocab_size]` logits, made in inference mode."""
        layer_indices = itertools.count()

        def attend(
            q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any]
        ) -> torch.Tensor:
            return step.attend(
                next(layer_indices),
                q[0].transpose(0, 1),
                k[0].transpose(0, 1),
                v[0].transpose(0, 1),
                scale=options.get("scaling"),
                softcap=options.get("softcap"),
            )

        logits = forward_packed(self.module, attend, step.tokens, step.positions, step.logit_rows)
        if (calls := next(layer_indices)) != len(self.layers):
            raise ModelError(f"the model attended in {calls} of its {len(self.layers)} layers")
        return logits

    def load_weights(self, named_tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Replace the named weights, or raise and change none. No step may be running.

        Names are those of the checkpoint's files or of the `state_dict`. The tensors may have any
        floating-point dtype and be on any device.
        """
        try:
            replace_weights(self.module, named_tensors)
        finally:
            self._packed.refresh()


def _eos_token_ids(module: "PreTrainedModel") -> tuple[int, ...]:
    generation = getattr(module, "generation_config", None)
    for config in (generation, module.config, module.config.get_text_config()):
        if (eos := getattr(config, "eos_token_id", None)) is not None:
            return (eos,) if isinstance(eos, int) else tuple(eos)
    return ()
