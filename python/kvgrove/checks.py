"""Checks of arguments. Each returns the value in its plain form, or raises an error naming it."""

import math
import numbers
import operator
import re
from collections.abc import Iterable, Mapping, Sized
from fractions import Fraction
from typing import Any, TypeVar

from kvgrove.errors import ArgumentTypeError, InvalidArgumentError

T = TypeVar("T")

MAX_INTEGER = 2**63 - 1
MAX_RANKS = 64
MAX_TOKEN = 2**31 - 1
MAX_LENGTH = 2**30
"""The most tokens in a sequence or a trie, and the most items in any list."""

_BYTE_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?)b|b)?\s*", re.IGNORECASE)


def integer(name: str, value: object, low: int = 0, high: int = MAX_INTEGER) -> int:
    """Return an integer from `low` to `high`."""
    if not low <= (number := any_integer(name, value)) <= high:
        bounds = f"at least {low}" if number < low and high == MAX_INTEGER else f"{low} to {high}"
        raise InvalidArgumentError(f"{name} must be {bounds}, not {number}")
    return number


def any_integer(name: str, value: object) -> int:
    """Return any integer. NumPy's and torch's integers count, and booleans do not."""
    try:
        if not isinstance(value, bool):
            return operator.index(value)  # type: ignore[arg-type]
    except (TypeError, RuntimeError):  # torch raises RuntimeError for a meta tensor.
        pass
    raise ArgumentTypeError(f"{name} must be an integer, not {value!r}")


def real(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    """Return a finite number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, float | numbers.Real):
        raise ArgumentTypeError(f"{name} must be a number, not {value!r}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not math.isfinite(number):
        raise InvalidArgumentError(f"{name} must be finite, not {number}")
    if not low <= number <= high:
        bounds = f"at least {low:g}" if high == math.inf else f"{low:g} to {high:g}"
        raise InvalidArgumentError(f"{name} must be {bounds}, not {value}")
    return number


def positive(name: str, value: object, high: float = math.inf) -> float:
    """Return a finite number above 0, and up to `high`."""
    if (number := real(name, value)) <= 0:
        raise InvalidArgumentError(f"{name} must be above 0, not {value}")
    return real(name, number, 0, high)


def instance(name: str, value: object, kind: type[T]) -> T:
    """Return an instance of `kind`."""
    if not isinstance(value, kind):
        raise ArgumentTypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
    return value


def choice(name: str, value: T, *choices: object) -> T:
    """Return one of `choices`."""
    for option in choices:
        if type(value) is type(option) and value == option:
            return value
    raise InvalidArgumentError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def length(name: str, count: int) -> int:
    """Return a count of items that is at most `MAX_LENGTH`."""
    if count > MAX_LENGTH:
        raise InvalidArgumentError(
            f"the length of {name} is {count:,}, above the limit of {MAX_LENGTH:,}"
        )
    return count


def bounded(name: str, values: T) -> T:
    """Return `values`, unless it is too long to copy, as a range or a view can be."""
    if isinstance(shape := getattr(values, "shape", None), tuple):
        length(name, math.prod(shape))
    elif isinstance(values, range):  # Its `len` may overflow.
        length(name, -((values.start - values.stop) // values.step))
    elif isinstance(values, Sized):
        length(name, len(values))
    return values


def items(name: str, values: Iterable[T]) -> tuple[T, ...]:
    """Return the items of any iterable except a string."""
    is_single = isinstance(values, str) or getattr(values, "ndim", None) == 0
    if is_single or not isinstance(values, Iterable):
        raise ArgumentTypeError(f"{name} must be a list, not {type(values).__name__}")
    return tuple(bounded(name, values))


def is_keyed(value: object) -> bool:
    """Say whether iterating gives a value's keys, as a dict's and a data frame's does."""
    return isinstance(value, Mapping) or (getattr(value, "ndim", 1) == 2 and hasattr(value, "keys"))


def values_of(name: str, values: Iterable[T]) -> tuple[T, ...]:
    """Return `items`, unless they would be keys, which could pass for the texts meant."""
    if is_keyed(values):
        raise ArgumentTypeError(f"{name} must be a list, not {type(values).__name__}")
    return items(name, values)


def plain(name: str, values: object) -> Any:
    """Return an array or a tensor as Python's numbers and lists, and anything else unchanged."""
    if not hasattr(bounded(name, values), "tolist"):
        return values
    try:
        return values.tolist()  # type: ignore[attr-defined]
    except RuntimeError as error:
        raise ArgumentTypeError(f"{name} must be a tensor that holds its numbers") from error


def integers(name: str, values: object, high: int = MAX_TOKEN) -> tuple[int, ...]:
    """Return one or more integers from 0 to `high`, sorted and without repeats."""
    given = plain(name, values)
    found = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if set(map(type, found)) != {int} or min(found) < 0 or max(found) > high:
        found = [integer(f"each of {name}", item, 0, high) for item in found]
    return tuple(sorted(set(found)))


def byte_size(name: str, value: object) -> int:
    """Return a number of bytes, given as an integer or as text such as "4GiB" or "1.5 GB"."""
    if not isinstance(value, str):
        return integer(name, value)
    if not (parts := _BYTE_SIZE.fullmatch(value)):
        raise InvalidArgumentError(f'{name} must be a size such as "4GiB", not {value!r}')
    number, prefix, binary = parts.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return integer(name, int(Fraction(number) * (1024 if binary else 1000) ** power))


def set_fields(frozen: object, **fields: object) -> None:
    """Store checked values in a frozen dataclass, from its `__post_init__`."""
    for name, value in fields.items():
        object.__setattr__(frozen, name, value)
