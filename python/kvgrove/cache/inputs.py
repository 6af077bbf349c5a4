"""What callers hand to the cache: token ids in any form, drafts, salts and spans of media."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove import checks
from kvgrove._native import DraftHandle, copy_tokens
from kvgrove.errors import ArgumentTypeError, InvalidArgumentError

Integers: TypeAlias = Sequence[int] | NDArray[np.integer[Any]] | torch.Tensor
NativeIntegers: TypeAlias = list[int] | NDArray[np.integer[Any]]
Accepted: TypeAlias = Iterable[Integers | None]
Context: TypeAlias = tuple[bytes | None, bytes | None, list[tuple[int, int, bytes]]]
"""The salt, the adapter and the media, as the core takes them."""

_NATIVE_DTYPES = (np.dtype(np.int64), np.dtype(np.int32))


def for_native(name: str, values: Integers) -> NativeIntegers:
    """Return a list or a flat int64 or int32 array. The core checks the items as it reads them."""
    if isinstance(values, list) or (type(values) is np.ndarray and _is_native(values)):
        if len(values) > checks.MAX_LENGTH:
            checks.length(name, len(values))
        return values
    checks.bounded(name, values)
    if isinstance(values, tuple | range):
        return list(values)
    if isinstance(values, torch.Tensor):
        require_dense(name, values)
        if values.numel() and (values.is_floating_point() or values.is_meta):
            raise ArgumentTypeError(
                f"{name} must be integers, not {values.dtype} on {values.device}"
            )
        array = values.numpy(force=True) if values.numel() else np.empty(values.shape, np.int64)
    elif isinstance(values, str | bytes) or not hasattr(values, "__getitem__"):
        raise ArgumentTypeError(
            f"{name} must be a list, array or tensor of integers, not {type(values).__name__}"
        )
    else:
        array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise ArgumentTypeError(f"{name} must be integers, not {array.dtype}")
    if array.ndim != 1:
        raise InvalidArgumentError(f"{name} must have one dimension, not the shape {array.shape}")
    return array if _is_native(array) else array.astype(np.int64)


def token_array(values: Integers) -> NDArray[np.int32]:
    """Return a checked, read-only copy of token ids."""
    array = copy_tokens(for_native("token ids", values))
    array.flags.writeable = False
    return array


def _is_native(array: NDArray[Any]) -> bool:
    return array.dtype in _NATIVE_DTYPES and array.ndim == 1 and array.flags.carray


def require_dense(name: str, tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided:
        raise ArgumentTypeError(f"{name} must be a dense tensor, not {tensor.layout}")


@dataclass(frozen=True, slots=True)
class Media:
    """The positions `start` to `end` hold placeholders for content such as an image.

    Prompts share K and V from `start` on only if they have the same span with the same digest.
    """

    start: int
    end: int
    """The position after the last."""

    digest: bytes
    """Stands for the content, and for all else that its embeddings depend on."""

    def __post_init__(self) -> None:
        start, end = checks.integer("start", self.start), checks.integer("end", self.end)
        if end <= start:
            raise InvalidArgumentError(f"the media span from {start} to {end} is empty or reversed")
        if not checks.instance("digest", self.digest, bytes):
            raise InvalidArgumentError("digest is empty, and so tells no media apart")
        checks.set_fields(self, start=start, end=end)


def context(
    salt: str | bytes | None, adapter: str | None, media: Iterable[Media] | None
) -> Context:
    if salt is not None and not isinstance(salt, bytes):
        salt = _encode("salt", salt)
    spans = []
    if media is not None:
        given = checks.items("media", media)
        checked = (checks.instance("each of media", span, Media) for span in given)
        spans = [(span.start, span.end, span.digest) for span in checked]
    return salt, None if adapter is None else _encode("adapter", adapter), spans


def _encode(name: str, text: str) -> bytes:
    return checks.instance(name, text, str).encode(errors="surrogatepass")


class Draft:
    """Up to 64 guesses at what follows a sequence's last known token.

    They are a chain, or with `parents` a tree: `parents[j]` is the earlier token that token `j`
    continues, or -1 for the last known token.
    """

    __slots__ = ("_parents", "_tokens", "handle")

    def __init__(self, tokens: Integers, parents: Integers | None = None) -> None:
        self._tokens: tuple[int, ...] = tuple(token_array(tokens).tolist())
        given = (
            range(-1, len(self._tokens) - 1) if parents is None else for_native("parents", parents)
        )
        self._parents = tuple(checks.integer("each parent", parent, -1) for parent in given)
        self.handle = DraftHandle(
            list(self._tokens), [None if parent < 0 else parent for parent in self._parents]
        )

    def __len__(self) -> int:
        return len(self._tokens)

    def __reduce__(self) -> tuple[object, ...]:
        return Draft, (self._tokens, self._parents)

    def __repr__(self) -> str:
        return f"Draft({list(self._tokens)}, {list(self._parents)})"

    @property
    def tokens(self) -> tuple[int, ...]:
        return self._tokens

    @property
    def parents(self) -> tuple[int, ...]:
        return self._parents


def draft_handles(drafts: Iterable[Draft | None]) -> list[DraftHandle | None]:
    given = checks.items("drafts", drafts)
    for draft in given:
        if draft is not None:
            checks.instance("each draft", draft, Draft)
    return [draft.handle if draft else None for draft in given]


def paths_of(accepted: Accepted) -> list[NativeIntegers]:
    given = checks.items("accepted", accepted)
    paths = [[] if path is None else for_native("each of accepted", path) for path in given]
    # As an index, the `False` of a rejected first token would accept it.
    if any(isinstance(path[0], bool) for path in paths if len(path)):
        raise ArgumentTypeError("each of accepted must list indices of draft tokens, not be a mask")
    return paths
