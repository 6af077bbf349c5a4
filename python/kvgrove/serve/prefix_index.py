"""Which replica holds which prefix, as far as a router knows, and the choice that follows.

The index works on text, so it needs no tokenizer. If it is wrong, a request misses the cache, and
gets the same answer. Ray's proxies import this, so it must not import torch.
"""

import random
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import islice
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

SCOPE_KEY = "kvgrove.prefix_keys"
"""Where a router puts a request's `PrefixKeys` in its ASGI scope."""

_MIN_CHUNK_BYTES = 128
_CHUNK_GROWTH = 16
"""A chunk is at least a sixteenth of what precedes it, so a long prompt has few keys."""

_MAX_TEXT_BYTES = 512 << 10
_MAX_VALUES = 1 << 15
_DIGESTS_PER_IMAGE = 128
"""An image is spelled as its digest, at about the length that text of as many tokens has."""

_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt")
_SCHEMA_FIELDS = frozenset({"parameters", "input_schema"})
_UNRENDERED_FIELDS = frozenset({"cache_control", "type", "id", "status", "signature"})
_IMAGE_FIELDS = frozenset({"image_url", "source"})

_CANDIDATES = 8
"""So many replicas that hold a prefix are compared with so many others, in any fleet."""

_MEMORY_WEIGHT = 0.5
"""The share of a prompt worth computing again, to move from the fullest replica to an empty one."""

_CONVERSATION_WEIGHT = 0.25
"""Less than `_MEMORY_WEIGHT`, so that conversations which all have one name still spread."""

_LOAD_SLACK = 8
"""A whole hit outweighs a difference in load of up to the mean load plus this many requests."""


class PrefixKeys(NamedTuple):
    """What a request is routed by."""

    chunks: Sequence[int] = ()
    """A key for each whole chunk of the first prompt's text, which covers all that comes before."""

    ends: Sequence[int] = ()
    """Where each chunk ends in the text."""

    size: int = 0
    """The text's length in bytes."""

    conversation: int | None = None

    def all(self) -> Sequence[int]:
        return self.chunks if self.conversation is None else [*self.chunks, self.conversation]

    def hit(self, held: Collection[int]) -> int:
        """Return where the last chunk that is held ends."""
        pairs = zip(reversed(self.chunks), reversed(self.ends), strict=True)
        return next((end for key, end in pairs if key in held), 0)


def prefix_keys(body: bytes, tenant: str | None, share_cache: bool = False) -> PrefixKeys:
    """Return the keys of a request in any of the APIs. A body that makes no sense has none."""
    try:
        fields = from_json(body)
        pieces, size = [], 0
        for piece in islice(_text(list(map(fields.get, _PROMPT_FIELDS))), _MAX_VALUES):
            pieces.append(piece)
            if (size := size + len(piece)) >= _MAX_TEXT_BYTES:
                break
        name = fields.get("prompt_cache_key") or (fields.get("metadata") or {}).get("user_id")
    except (ValueError, TypeError, AttributeError, OverflowError):
        return PrefixKeys()
    text, salt = b"".join(pieces)[:_MAX_TEXT_BYTES], fields.get("cache_salt")
    scope = None if share_cache else tenant, salt, fields.get("model")
    chain, chunks, ends, start = blake2b(to_json(scope), digest_size=8), [], [], 0
    while (end := start + max(_MIN_CHUNK_BYTES, start // _CHUNK_GROWTH)) <= len(text):
        chain.update(text[start:end])
        chunks.append(int.from_bytes(chain.digest()))
        ends.append(start := end)
    named = blake2b(to_json((tenant, salt, name)), digest_size=8, person=b"conversation")
    return PrefixKeys(chunks, ends, len(text), int.from_bytes(named.digest()) if name else None)


def _text(value: Any) -> Iterator[bytes]:
    """Yield the text in some JSON. Its structure is left out, since clients rewrite earlier turns:
    they move `cache_control` marks, and turn a string into a list of parts to carry one."""
    if isinstance(value, str):
        yield value[:_MAX_TEXT_BYTES].encode()
    elif isinstance(value, dict):
        yield b""  # Every value counts towards the limit.
        for name, item in value.items():
            if name in _SCHEMA_FIELDS:
                yield to_json(item)
            elif name in _IMAGE_FIELDS:
                yield blake2b(to_json(item), digest_size=16).digest() * _DIGESTS_PER_IMAGE
            else:
                yield from _text(None if name in _UNRENDERED_FIELDS else item)
    elif isinstance(value, list) and value and isinstance(value[0], int):
        yield array("I", value[: _MAX_TEXT_BYTES // 4]).tobytes()
    else:
        yield b""
        for item in value if isinstance(value, list) else ():
            yield from _text(item)


class Report(NamedTuple):
    """What a replica tells a router about itself."""

    version: int
    """The router sends this back, to get the changes since."""

    is_complete: bool
    """Whether `changes` has all the keys that are held."""

    changes: dict[int, bool]
    """Whether each key is held now."""

    load: int

    written_bytes: float
    """How much new text it has cached lately. This tells how soon it evicts."""


@dataclass(eq=False, slots=True)
class Assignment:
    """A request that was sent to a replica. Its keys count as held until a report can tell."""

    keys: Sequence[int]
    new_bytes: int
    has_ended: bool = False


class ReplicaView:
    """What one router knows of one replica. `PrefixIndex` writes it."""

    def __init__(self) -> None:
        self.version: int | None = None
        self.reported: set[int] = set()
        self.keys: dict[int, int] = {}
        """How often each key is held: once by the reports, and once by each assignment."""

        self.assignments: set[Assignment] = set()
        self.own_load = self.other_load = 0
        self.written_bytes = 0.0

    @property
    def load(self) -> int:
        return self.own_load + self.other_load

    def end(self, assignment: Assignment) -> None:
        assignment.has_ended = True
        self.own_load -= 1

    def ended(self) -> list[Assignment]:
        return [assignment for assignment in self.assignments if assignment.has_ended]


class PrefixIndex:
    """The replicas that hold each key."""

    def __init__(self) -> None:
        self._holders: dict[int, tuple[ReplicaView, ...]] = {}

    def ranked(self, keys: PrefixKeys, views: Sequence[ReplicaView]) -> list[ReplicaView]:
        """Return some of the replicas, best first: those with the longest hits, and others."""
        candidates: dict[ReplicaView, None] = {}
        for key in reversed(keys.all()):
            holders = self._holders.get(key, ())
            candidates |= dict.fromkeys(_some(holders) if len(holders) > _CANDIDATES else holders)
            if len(candidates) >= _CANDIDATES:
                break
        shuffled = list(dict.fromkeys(_some(views)) | candidates)
        if not keys.all():
            return sorted(shuffled, key=lambda view: view.load)
        fullest = max([1.0, *(view.written_bytes for view in shuffled)])
        usual_load = sum(view.load for view in shuffled) / max(1, len(shuffled)) + _LOAD_SLACK

        def cost(view: ReplicaView) -> float:
            crowding = _MEMORY_WEIGHT * view.written_bytes / fullest if keys.chunks else 0
            hit = keys.hit(view.keys) / keys.ends[-1] if keys.chunks else 0
            named = _CONVERSATION_WEIGHT * (keys.conversation in view.keys)
            return view.load / usual_load + crowding - hit - named

        return sorted(shuffled, key=cost)

    def assign(self, keys: PrefixKeys, view: ReplicaView) -> Assignment:
        assignment = Assignment(keys.all(), keys.size - keys.hit(view.keys))
        view.assignments.add(assignment)
        view.own_load += 1
        view.written_bytes += assignment.new_bytes
        self._add(assignment.keys, view)
        return assignment

    def update(self, view: ReplicaView, report: Report, ended: Iterable[Assignment]) -> None:
        """Apply a report. It replaces the assignments that had `ended` when it was asked for."""
        held = {key for key, is_held in report.changes.items() if is_held}
        named = view.reported if report.is_complete else view.reported & report.changes.keys()
        added, removed = held - view.reported, named - held
        view.reported |= added
        view.reported -= removed
        self._add(added, view)
        self._remove(removed, view)
        for assignment in ended:
            view.assignments.remove(assignment)
            self._remove(assignment.keys, view)
        view.version = report.version
        view.other_load = max(0, report.load - len(view.assignments))
        view.written_bytes = report.written_bytes + sum(
            assignment.new_bytes
            for assignment in view.assignments
            if assignment.keys and assignment.keys[-1] not in view.reported
        )

    def forget(self, view: ReplicaView) -> None:
        """Drop a replica that has gone."""
        view.keys = dict.fromkeys(view.keys, 1)
        self._remove(list(view.keys), view)

    def _add(self, keys: Iterable[int], view: ReplicaView) -> None:
        alone = (view,)  # Most keys have one holder, and then they share this tuple.
        for key in keys:
            view.keys[key] = count = view.keys.get(key, 0) + 1
            if count == 1:
                self._holders[key] = self._holders.get(key, ()) + alone

    def _remove(self, keys: Iterable[int], view: ReplicaView) -> None:
        for key in keys:
            if count := view.keys.pop(key) - 1:
                view.keys[key] = count
            elif len(holders := self._holders.pop(key)) > 1:
                self._holders[key] = tuple(other for other in holders if other is not view)


def _some(views: Sequence[ReplicaView]) -> list[ReplicaView]:
    return random.sample(views, min(len(views), _CANDIDATES))
