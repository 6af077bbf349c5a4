"""The digests of API keys. Ray's proxies import this, so it must not import torch."""

from collections.abc import Iterable
from hashlib import blake2b

HEADERS = (b"authorization", b"x-api-key")

SCOPE_KEY = "kvgrove.key_digests"
"""Where a router puts the digests in an ASGI scope, from which it has removed the keys."""


def digest(api_key: str) -> str:
    """Return a key's digest. Stored blocks are found by it, so it must never change."""
    return blake2b(api_key.encode(), digest_size=32, person=b"kvgrove tenant").hexdigest()


def digests(headers: Iterable[tuple[bytes, bytes]]) -> list[str]:
    """Return the digests of a request's bearer token and of its `x-api-key`."""
    firsts = dict(reversed(list(headers)))
    authorization, key = (firsts.get(name, b"").decode("latin-1") for name in HEADERS)
    scheme, _, token = authorization.partition(" ")
    return [digest(token.strip() if scheme.lower() == "bearer" else ""), digest(key.strip())]
