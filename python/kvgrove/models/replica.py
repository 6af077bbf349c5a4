"""A second module on the same weights, so that the one we were handed stays as it is.

The replica has its own submodules and config, which is where the attention implementation and
eval mode are set. A weight is copied only if it has to change its device or dtype.
"""

import copy
import re
from collections import Counter
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def main_dtype(module: "PreTrainedModel") -> torch.dtype:
    """Return the dtype of most weights. `module.dtype` looks only at the first."""
    sizes: Counter[torch.dtype] = Counter()
    for weight in module.parameters():
        if weight.is_floating_point():
            sizes[weight.dtype] += weight.numel()
    return max(sizes, key=sizes.__getitem__)


def replicate(
    module: "PreTrainedModel", device: torch.device, dtype: torch.dtype
) -> "PreTrainedModel":
    """Return `module` in eval mode, with the dtypes that `from_pretrained` would give it."""
    # `module.to(dtype)` would round rotary frequencies too, which spoils distant positions.
    stays_float32 = re.compile("|".join(["inv_freq", *module._get_dtype_plan(dtype)]))
    casts = dtype != main_dtype(module)

    def convert(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if casts and tensor.is_floating_point():
            return tensor.detach().to(
                device, torch.float32 if stays_float32.search(name) else dtype
            )
        return tensor.detach().to(device)

    # `deepcopy` takes what it finds in its memo, so tied weights stay tied.
    memo: dict[int, Any] = {}
    for name, weight in module.named_parameters():
        unchanged = not casts and weight.device == device
        memo[id(weight)] = (
            weight if unchanged else torch.nn.Parameter(convert(name, weight), requires_grad=False)
        )
    saved = module.state_dict().keys()
    for name, buffer in module.named_buffers():
        # A stock pass over a long input overwrites longrope's frequencies in place.
        converted = convert(name, buffer)
        memo[id(buffer)] = converted if name in saved else converted.clone()

    replica = copy.deepcopy(module, memo)
    replica.train(False)
    return replica
