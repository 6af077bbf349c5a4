"""The changes to what a cache holds. Applied in order, they keep a mirror equal to it."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias


@dataclass(frozen=True, slots=True, kw_only=True)
class BlocksStored:
    """A chain of blocks can now be reused."""

    id: int
    """A stream numbers its events from 0."""

    digests: tuple[bytes, ...]
    """32 bytes for each block, which cover all the tokens up to it, its scope and the model."""

    parent: bytes | None
    """The block before the first, or `None` at the start of a prompt."""

    tokens: tuple[int, ...]
    """The blocks' tokens, end to end. A block that is not full comes in an event of its own."""

    tier: str
    priority: int

    salt: bytes | None = field(repr=False)
    """Text is in UTF-8."""

    adapter: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class BlocksUpdated:
    """Blocks have another tier or priority."""

    id: int
    digests: tuple[bytes, ...]
    tier: str
    priority: int


@dataclass(frozen=True, slots=True, kw_only=True)
class BlocksRemoved:
    """Blocks are gone. Any that continued them have gone before."""

    id: int
    digests: tuple[bytes, ...]
    tier: str


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheCleared:
    """All blocks are gone."""

    id: int


@dataclass(frozen=True, slots=True, kw_only=True)
class EventGap:
    """The reader fell behind, and events were lost. A mirror needs `EventStream.snapshot` now."""

    id: int
    """That of the first event that was lost."""

    missed: int


CacheEvent: TypeAlias = BlocksStored | BlocksUpdated | BlocksRemoved | CacheCleared | EventGap

_KINDS: dict[str, type[CacheEvent]] = {
    "stored": BlocksStored,
    "updated": BlocksUpdated,
    "removed": BlocksRemoved,
    "cleared": CacheCleared,
    "gap": EventGap,
}


def from_native(kind: str, fields: dict[str, Any]) -> CacheEvent:
    if fields.get("adapter") is not None:
        fields["adapter"] = fields["adapter"].decode(errors="surrogatepass")
    return _KINDS[kind](**fields)
