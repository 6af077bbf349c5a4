"""One adapter's weights, and the digest by which every tier knows it."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from kvgrove.models.lora import Factors, Override


@dataclass(frozen=True, slots=True, eq=False)
class Weights:
    """One adapter, in host memory and in the model's dtypes. All mappings are by module path."""

    modules: Mapping[str, Factors]
    """Those of linear layers and embeddings, which are stacked."""

    magnitudes: Mapping[str, torch.Tensor]
    """DoRA's, in float32."""

    overrides: Mapping[str, Override]

    unapplied: str | None
    """A module of a tower that the adapter changes, and that cannot take the change."""

    size_bytes: int
    stacked_bytes: int

    key: str
    """A digest of all that bears on a result, and of no name or folder."""

    @classmethod
    def of(
        cls,
        modules: Mapping[str, Factors],
        magnitudes: Mapping[str, torch.Tensor] | None = None,
        overrides: Mapping[str, Override] | None = None,
        unapplied: str | None = None,
    ) -> "Weights":
        magnitudes, overrides = magnitudes or {}, overrides or {}
        digest, sizes = hashlib.sha256(), {}
        for label, tensor in _labelled(modules, magnitudes, overrides):
            digest.update(json.dumps([label, str(tensor.dtype), tensor.shape]).encode())
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
            sizes[id(tensor)] = tensor.nbytes  # Tied modules share one.
        if unapplied is not None:  # It refuses images, unlike one with the same weights for text.
            digest.update(json.dumps(["unapplied", unapplied]).encode())
        # The device has DoRA's scales twice: by adapter, and in the stack's table.
        size_bytes = sum(sizes.values()) + sum(tensor.nbytes for tensor in magnitudes.values())
        stacked_bytes = sum(down.nbytes + up.nbytes for down, up in modules.values())
        key = f"lora-{digest.hexdigest()}"
        return cls(modules, magnitudes, overrides, unapplied, size_bytes, stacked_bytes, key)

    @property
    def saved_names(self) -> frozenset[str]:
        """The model's weights that it has its own values for."""
        return frozenset(
            f"{path}.{name}" for path, own in self.overrides.items() for name in own.saved
        )


def _labelled(
    modules: Mapping[str, Factors],
    magnitudes: Mapping[str, torch.Tensor],
    overrides: Mapping[str, Override],
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor with a label. Stored blocks depend on these, and on their order."""
    for path in sorted(modules):
        yield from ((path, factor) for factor in modules[path])
    for path in sorted(magnitudes):
        yield f"{path}/magnitude", magnitudes[path]
    for path in sorted(overrides):
        yield from ((f"{path}/{name}", tensor) for name, tensor in overrides[path].named_tensors())
