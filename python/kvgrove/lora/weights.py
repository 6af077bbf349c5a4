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

    towers: "Weights | None"
    """What it has for the modules that only images go through."""

    image_refusal: str | None
    """Why it takes no images, if it changes a tower in a way that cannot be applied."""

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
        towers: "Weights | None" = None,
        image_refusal: str | None = None,
    ) -> "Weights":
        magnitudes, overrides = magnitudes or {}, overrides or {}
        digest, sizes = hashlib.sha256(), {}
        for label, tensor in _labelled(modules, magnitudes, overrides):
            digest.update(json.dumps([label, str(tensor.dtype), tensor.shape]).encode())
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
            sizes[id(tensor)] = tensor.nbytes  # Tied modules share one.
        if towers is not None:
            digest.update(json.dumps(["towers", towers.key]).encode())
            sizes[id(towers)] = towers.size_bytes
        if image_refusal is not None:  # Equal keys must mean equal behaviour.
            digest.update(json.dumps(["no images"]).encode())
        # The device has DoRA's scales twice: by adapter, and in the stack's table.
        size_bytes = sum(sizes.values()) + sum(tensor.nbytes for tensor in magnitudes.values())
        stacked_bytes = sum(down.nbytes + up.nbytes for down, up in modules.values())
        key = f"lora-{digest.hexdigest()}"
        return cls(
            modules, magnitudes, overrides, towers, image_refusal, size_bytes, stacked_bytes, key
        )

    @property
    def saved_names(self) -> frozenset[str]:
        """The model's weights that it has its own values for."""
        names = (f"{path}.{name}" for path, own in self.overrides.items() for name in own.saved)
        return frozenset(names).union(self.towers.saved_names if self.towers else ())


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
