"""Keys, numbers and times, however a file spells them."""

import math
import re
import reprlib
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache

from kvgrove.errors import InvalidArgumentError

_NUMBER = re.compile(r"\s*[+-]?\d{1,100}(?:\.\d{0,100})?(?:e[+-]?\d{1,2})?\s*", re.I | re.ASCII)
_WORD_BREAK = re.compile(r"[\s_-]+|(?<=[a-z])(?=[A-Z][A-Za-z])")


def fields_of(record: dict[str, object]) -> dict[str, object]:
    """Return the fields that are not null, with their keys in snake case."""
    return {_snake_case(key): value for key, value in record.items() if value is not None}


@lru_cache(maxsize=1024)
def _snake_case(key: str) -> str:
    return _WORD_BREAK.sub("_", key.strip()).lower()


def is_message(value: object) -> bool:
    """Whether it is one turn of a conversation, in OpenAI's form or ShareGPT's."""
    if not isinstance(value, dict):
        return False
    keys = set(map(_snake_case, value))
    has_content = bool(keys & {"content", "tool_calls", "function_call"})
    return keys >= {"from", "value"} or ("role" in keys and has_content)


def is_number(value: object) -> bool:
    """Whether it is a finite number, or one in quotes."""
    if isinstance(value, str):
        return _NUMBER.fullmatch(value) is not None
    return type(value) is int or (type(value) is float and math.isfinite(value))


def as_integer(value: object) -> int | None:
    """Return the integer that `7`, `7.0` or `"7"` stands for, and None for anything else."""
    if not is_number(value):
        return None
    number = Decimal(str(value))
    return int(number) if number == int(number) else None


def as_time(name: str, value: object) -> Decimal:
    """Return a number as it is, and an ISO 8601 date as Unix time. Only the order matters."""
    if is_number(value):
        return Decimal(str(value))
    try:
        moment = datetime.fromisoformat(str(value).strip())
    except ValueError:
        raise unexpected(name, "a number or an ISO 8601 date", value) from None
    return Decimal(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())


def unexpected(name: str, expected: str, value: object) -> InvalidArgumentError:
    """Return the error for a field that is missing or has the wrong value."""
    if value is None:
        return InvalidArgumentError(f"{name} is missing: it must be {expected}")
    return InvalidArgumentError(f"{name} must be {expected}, not {reprlib.repr(value)}")
