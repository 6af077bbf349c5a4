"""Pool sizes, as people write and read them."""

import re
from fractions import Fraction

from kvgrove import checks
from kvgrove.errors import InvalidArgumentError

_TOKENS = re.compile(r"(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})\s*([km]?)", re.IGNORECASE)
_SCALES = {"": 1, "k": 10**3, "m": 10**6}
_ROUND_SIZES = [digit * 10**power for power in range(19) for digit in (1, 2, 5)]


def parse_size(text: str, token_bytes: int | None) -> int:
    """Return the tokens in "500k", "1.5M" or, if a token's bytes are known, "40GiB"."""
    if re.match(r"0\d", text):
        raise InvalidArgumentError(
            f"the size {text} begins with a zero: commas separate sizes, so write 131072, "
            f"not 131,072"
        )
    if parts := _TOKENS.fullmatch(text):
        return int(Fraction(parts[1]) * _SCALES[parts[2].lower()])
    if not text.lower().endswith("b"):
        raise InvalidArgumentError(
            f"a size must be tokens, such as 65536, 500k or 2M, or bytes, such as 40GiB, "
            f"not {text!r}"
        )
    size_bytes = checks.byte_size("each of --sizes", text)
    if token_bytes is None:
        raise InvalidArgumentError(f"the size {text} is in bytes, which needs --model")
    return size_bytes // token_bytes


def sizes_up_to(tokens: int, tokens_per_block: int) -> list[int]:
    """Return up to six round sizes, of which the last is the first that holds `tokens`."""
    sizes = [size for size in _ROUND_SIZES if size >= tokens_per_block]
    return sizes[: sum(size < tokens for size in sizes) + 1][-6:]


def format_tokens(tokens: int) -> str:
    for suffix, scale in ("M", 10**6), ("k", 10**3):
        if tokens >= scale and tokens % (scale // 10) == 0:
            return f"{tokens / scale:,.1f}".removesuffix(".0") + suffix
    return f"{tokens:,}"


def format_bytes(size_bytes: int) -> str:
    for power, unit in (4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB"):
        if (amount := round(size_bytes / 1024**power, 2)) >= 1:
            return f"{amount:,.1f} {unit}"
    return f"{size_bytes} B"
