"""Faster linear layers for decode steps on the CPU.

A matrix product first rearranges its weights for the processor's registers, and with few rows that
costs as much as the product. oneDNN can keep them rearranged. The packed weights are a second
copy, so they are made only where memory is ample.
"""

import torch

from kvgrove.storage.memory import free_bytes

_MAX_ROWS = 128
"""With more, rearranging is a small part of the work, and torch's own product is as fast."""

_MIN_WEIGHTS = 1 << 16
"""With fewer, oneDNN's cost for a call outweighs the gain."""

_MAX_SHARE_OF_FREE_MEMORY = 0.25


class _PackedForward:
    """Stands in for the `forward` of one linear layer."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        self._weight, self._bias = linear.weight, linear.bias
        self.refresh()

    def refresh(self) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(self._weight.detach(), 16)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if 0 < x.numel() <= _MAX_ROWS * x.shape[-1]:
            product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(
                x, self._packed, self._bias, "none", [], ""
            )
            return product
        return torch.nn.functional.linear(x, self._weight, self._bias)


class PackedLinears:
    """Packs a module's large linear layers, if that is possible and works."""

    def __init__(self, module: torch.nn.Module) -> None:
        linears = [it for it in module.modules() if type(it) is torch.nn.Linear and _is_plain(it)]
        size_bytes = sum(linear.weight.nbytes for linear in linears)
        has_room = size_bytes <= _MAX_SHARE_OF_FREE_MEMORY * free_bytes(torch.device("cpu"))
        self._forwards: list[_PackedForward] = []
        if has_room and all(map(_works, {linear.weight.dtype for linear in linears})):
            self._forwards = list(map(_PackedForward, linears))
            for linear, forward in zip(linears, self._forwards, strict=True):
                vars(linear)["forward"] = forward

    def refresh(self) -> None:
        """Pack the weights again, since they have changed."""
        for forward in self._forwards:
            forward.refresh()


def _is_plain(linear: torch.nn.Linear) -> bool:
    weight = linear.weight
    return (
        type(weight) is torch.nn.Parameter
        and weight.is_cpu
        and weight.is_contiguous()
        and weight.numel() >= _MIN_WEIGHTS
        and "forward" not in vars(linear)
    )


def _works(dtype: torch.dtype) -> bool:
    """Try the operators, which are private to torch and lack some dtypes on some processors."""
    with torch.inference_mode():
        linear = torch.nn.utils.skip_init(torch.nn.Linear, 8, 8, dtype=dtype)
        linear.weight.copy_(torch.arange(64).view(8, 8) % 5)
        linear.bias.copy_(torch.arange(8))
        x = (torch.arange(16).view(1, 2, 8) % 3).to(dtype)
        try:
            return torch.equal(_PackedForward(linear)(x), linear(x))
        except (AttributeError, RuntimeError):
            return False
