"""The requests of a file, in a compact form and in order of arrival.

A prompt is a list of int32 ids, each of which stands for a run of equal tokens: one token in a log
of prompts, a whole block in a trace. The ids are cut into chunks, and equal chunks are stored once,
so a prefix that many prompts share costs each of them only pointers.
"""

import re
import reprlib
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, NamedTuple

import dateutil.parser
import numpy as np

from kvgrove.checks import MAX_TOKEN
from kvgrove.errors import InvalidArgumentError
from kvgrove.replay.logs import (
    BlockTrace,
    ChunkTrace,
    Encoder,
    Ids,
    logged_prompts,
    prompt_key,
    request_fields,
)
from kvgrove.replay.readers import (
    REQUEST_KEYS,
    Fields,
    as_integer,
    fields_of,
    is_number,
    located,
    read_records,
    snake_case,
    unexpected,
)

_CHUNK_BYTES = 512
_MAX_CELLS = 16
_OUTPUT_KEYS = "output_length", "output_tokens", "completion_tokens"

# The names of a request's time, the most certain first. Any of them may have a unit or a zone.
_TIME_NAMES = """timestamp time_stamp arrival_time arrival_timestamp arrived_at arrival
    request_timestamp created_at start_time started_at received_at created datetime date_time ts
    time date t""".split()  # noqa: SIM905
_TIME_UNIT = re.compile(
    r"^(unix|epoch)_|(_(in|[mun]?s|secs?|(milli)?seconds|unix|epoch|utc|iso))+$"
)
_UNIT_IN_NAME = re.compile(r"(?:^|_)(?:([mun]?s)|secs?|(milli)?seconds)(?:$|_)")
_TIME_WORD = re.compile(r"time|date|epoch|(^|_)(at|ts|t)($|_)")
_VAGUE_TIME_WORD = re.compile(r"(^|_)(time|when|sent|start|offset|elapsed|ts|at)($|_)")
_DURATION_WORD = re.compile(r"latency|duration|response|total|process|queue|wait|token|ttft")
_TIME_OF_DAY = re.compile(r"\s*\d\d?:\d\d")
_UNIX_TIME = re.compile(r"[12]\d{9}(\d{3}){0,3}([.,]\d+)?")
_DATE = re.compile(
    r"(?i)\s*([a-z]{3,9},? )?(\d{1,4}[/.-]\d\d?[/.-]\d\d?|\d{8}T\d|"
    r"(\d\d?(st|nd|rd|th)?[ /.-]+[a-z]{3,9}|[a-z]{3,9}\.? +\d\d?(st|nd|rd|th)?)[ /.,-]+\d\d)"
)
_NUMERIC_DATE = re.compile(r"(?<![\d:./-])(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)(?!\d)")
_ROUNDED_BY_SPREADSHEET = re.compile(r"\d([.,]\d{1,5})?E\+(09|1\d)")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NO_YEAR = datetime(4, 1, 1)

TIME_UNITS_S = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}


class Prompt(NamedTuple):
    """One request. Sorting prompts puts those next to each other that have most in common."""

    salt: str
    """Only prompts with equal salts share anything."""

    chunks: tuple[bytes, ...]
    length: int
    """The number of tokens. The last id may stand for fewer of them than the others do."""

    def ids(self) -> Ids:
        return np.frombuffer(b"".join(self.chunks), np.int32)


class ChunkStore:
    """Keeps one copy of each chunk."""

    def __init__(self) -> None:
        self._chunks: dict[bytes, bytes] = {}

    def cut(self, ids: Ids) -> tuple[bytes, ...]:
        data = ids.tobytes()
        chunks = [data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES)]
        return tuple(map(self._chunks.setdefault, chunks, chunks))


@dataclass(frozen=True, slots=True)
class Workload:
    """Prompts in order of arrival."""

    prompts: list[Prompt]
    tokens_per_id: int
    empty_records: int
    """The records of the file that gave no request."""

    time_field: str | None
    """The field by which the requests were ordered. Without one they keep the file's order."""

    times: list[Decimal | None]
    """Each prompt's time, if it has one of its own."""

    time_unit: str | None
    """A key of `TIME_UNITS_S`, if the file shows the unit of its times."""

    output_tokens: list[int | None]
    """The length of each prompt's answer, if its record has that."""

    @property
    def total_tokens(self) -> int:
        return sum(prompt.length for prompt in self.prompts)

    def tokens(self, prompt: Prompt) -> Ids:
        """Return tokens that agree with another prompt's exactly as far as the ids do."""
        ids = prompt.ids()
        tokens = np.empty((len(ids), min(self.tokens_per_id, prompt.length)), np.int32)
        tokens[:] = ids[:, None]
        return tokens.reshape(-1)[: prompt.length]


def read_workload(
    file: IO[bytes],
    encoder: Encoder,
    trace_block_tokens: int,
    *,
    folder: Path | None = None,
    time_field: str | None = None,
    on_record: Callable[[], None] = lambda: None,
) -> Workload:
    """Read all requests, and order them by their times. Ties keep the order of the file.

    The first record tells whether the file is a trace or a log, and which field has the time.
    `folder` is where the file lies. A `time_field` of "none" keeps the order of the file.
    """
    prompts_by_record: list[list[Prompt]] = []
    outputs: list[int | None] = []
    store, times = ChunkStore(), ArrivalTimes(time_field)
    trace: BlockTrace | ChunkTrace | None = None
    first_place, has_only_numbers = "", True
    with closing(read_records(file)) as records:
        for place, record in records:
            fields = request_fields(record)
            if not first_place:
                first_place = place
                if isinstance(fields.get("hash_ids"), dict):
                    trace = ChunkTrace(folder)
                elif "hash_ids" in fields:
                    trace = BlockTrace(trace_block_tokens)
            with located(place):
                if len(prompts_by_record) < _MAX_CELLS:
                    _refuse_table_row(record)
                if trace:
                    prompts = [trace.read(fields)]
                elif "hash_ids" in fields:
                    raise InvalidArgumentError(f"it has hash_ids, but {first_place} is a prompt")
                else:
                    prompts = [(ids, len(ids)) for ids in logged_prompts(fields, encoder)]
                    prompt = fields[prompt_key(fields)]
                    has_only_numbers = has_only_numbers and (not prompt or is_number(prompt))
                times.add(place, fields)
                model = str(fields.get("model", "")).strip()
                salt = sys.intern(repr((model, str(fields.get("cache_salt", "")))))
            prompts_by_record.append(
                [Prompt(salt, store.cut(ids), length) for ids, length in prompts if length]
            )
            outputs.append(_output_tokens(fields))
            on_record()
    if not any(prompts_by_record):
        raise InvalidArgumentError("it holds no requests")
    if has_only_numbers and not trace:
        raise InvalidArgumentError(
            "every prompt is a number, such as a length: a replay needs the prompts themselves"
        )
    order = times.order()
    # A record with several prompts does not say which of them its time and its answer belong to.
    records_of = [(index, prompts_by_record[index]) for index in order]
    owners = [index if len(own) == 1 else None for index, own in records_of for _ in own]
    return Workload(
        [prompt for _, own in records_of for prompt in own],
        trace.tokens_per_id if trace else 1,
        prompts_by_record.count([]),
        " and ".join(times.keys) or None,
        [None if index is None or not times.values else times.values[index] for index in owners],
        times.unit(),
        [None if index is None else outputs[index] for index in owners],
    )


def _output_tokens(fields: Fields) -> int | None:
    """Return the length of a record's answer, which may be in the `usage` of its response."""
    places = [fields]
    for key in "response", "body", "usage":
        places += [fields_of(part) for place in places if isinstance(part := place.get(key), dict)]
    counts = (as_integer(place[key]) for place in places for key in _OUTPUT_KEYS if key in place)
    return next((count for count in counts if count is not None and 0 <= count <= MAX_TOKEN), None)


class ArrivalTimes:
    """Collects the time of each record, and sorts the records once all of them are known.

    A time such as 01/02/2026 or 1,500 has two readings, and only the whole file can rule one out.
    """

    def __init__(self, field: str | None) -> None:
        self.keys: tuple[str, ...] = ()
        """The field that has the time, or two fields with the date and the time of day."""

        self.values: list[Decimal] = []
        """Each record's time, once `order` has read them."""

        self._field = field and snake_case(field)
        self._times: list[tuple[str, str]] = []
        self._has_text = False  # A JSON number has only one reading.

    def add(self, place: str, fields: Fields) -> None:
        if not self._times and self._field != "none":
            self.keys = (self._field,) if self._field else _find_time_keys(fields)
        if not self.keys and not self._field and (key := _named_time_key(tuple(fields))):
            raise self._unlike_first(f"a {key}")
        parts = []
        for key in self.keys:
            if (part := fields.get(key)) is None and (part := _flattened(fields).get(key)) is None:
                if self._times:
                    raise self._unlike_first(f"no {key}")
                raise InvalidArgumentError(f"it has no {key}, only {reprlib.repr(list(fields))}")
            parts.append(str(part).strip())
            self._has_text |= isinstance(part, str)
        self._times.append((place, " ".join(parts)))

    def order(self) -> list[int]:
        """Return the indices of the records, from the earliest to the latest."""
        indices = range(len(self._times))
        if not self.keys:
            return list(indices)
        name, orders, failures = self.keys[0], [], []
        self._require_one_unit()
        for expected, parse in self._readings():
            times = []
            for place, text in self._times:
                try:
                    times.append(parse(text))
                except (ValueError, ArithmeticError):
                    failures.append((len(times), f"{place}: {unexpected(name, expected, text)}"))
                    break
            else:
                if len(zones := {zone for _, zone in times}) > 1:
                    raise InvalidArgumentError(
                        f"{name} has the zone {max(zones)} among others: write offsets instead, "
                        f"as in 2026-02-13T09:00:00+01:00"
                    )
                orders.append(sorted(indices, key=times.__getitem__))
                self.values = self.values or [time for time, _ in times]
        if not orders:
            _, cause = max(failures, key=lambda failure: failure[0])  # It got the furthest.
            raise InvalidArgumentError(f"{cause} (--time-field names another field, or none)")
        for candidates in zip(*orders, strict=True):
            if len(set(candidates)) > 1:
                ambiguous_times = (self._times[index] for index in candidates)
                place, text = min(ambiguous_times, key=lambda time: time[1].isdigit())
                raise InvalidArgumentError(
                    f"{place}: {name} is {text!r}, and no row tells the day from the month, or a "
                    f"decimal mark from a thousands mark: write times as 2026-02-13 09:00 or 1500"
                )
        return orders[0]

    def unit(self) -> str | None:
        """Return the unit of `values`, if they are dates or Unix times, or their name has it."""
        if not self.keys:
            return None
        if not _is_numeric(text := self._times[0][1]):
            return "us"
        if _UNIX_TIME.fullmatch(text):
            return list(TIME_UNITS_S)[(len(re.split("[.,]", text)[0]) - 10) // 3]
        named = _UNIT_IN_NAME.search(self.keys[0])
        return named and (named[1] or ("ms" if named[2] else "s"))

    def _require_one_unit(self) -> None:
        """Logs that were joined may have Unix times in both seconds and milliseconds."""
        if all(_UNIX_TIME.fullmatch(text) for _, text in self._times):
            by_digits = {len(re.split("[.,]", time[1])[0]): time for time in reversed(self._times)}
            if len(by_digits) > 1:
                (_, one), (place, other), *_ = by_digits.values()
                raise InvalidArgumentError(
                    f"{place}: {self.keys[0]} is {other}, but elsewhere {one}: write all times in "
                    f"one unit"
                )

    def _readings(self) -> list[tuple[str, Callable[[str], tuple[Decimal, str]]]]:
        """Return each way to read the times, with what it expects of them."""
        texts = [text for _, text in self._times]
        if _is_numeric(texts[0]):
            marks = [",.", ".,"] if self._has_text else [",."]
            return [("a number with all its digits", partial(_parse_number, *two)) for two in marks]
        if not any(map(_NUMERIC_DATE.search, texts)):
            return [("a number in all rows, or a date with its year", partial(_parse_date, "mdy"))]
        return [
            (f"a date with the {first} first, as in the rows above", partial(_parse_date, layout))
            for first, layout in (("month", "mdy"), ("day", "dmy"), ("year", "ymd"))
        ]

    def _unlike_first(self, what: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"it has {what}, unlike the first record, on {self._times[0][0]}: all need one, or "
            f"none (--time-field none keeps the order of the file)"
        )


@lru_cache(maxsize=256)
def _named_time_key(keys: tuple[str, ...]) -> str | None:
    by_name = {_TIME_UNIT.sub("", key): key for key in reversed(keys)}
    return next((by_name[name] for name in _TIME_NAMES if name in by_name), None)


def _find_time_keys(fields: Fields) -> tuple[str, ...]:
    """Find the time by its name or, since logs have many names for it, by its value."""
    values = {
        key: str(value).strip()
        for key, value in _flattened(fields).items()
        if key not in REQUEST_KEYS and isinstance(value, str | int | float)
    }
    keys = [
        key
        for key, text in values.items()
        if _is_date(text) or (_TIME_WORD.search(key) and _UNIX_TIME.fullmatch(text))
    ]
    if named := _named_time_key(tuple(fields)):
        text = str(fields[named]).strip()
        if _TIME_OF_DAY.match(text) and "date" in fields:
            return "date", named
        if named in keys and ":" not in text and not is_number(text):
            # A day alone would leave each day's requests in the order of the file.
            keys = [key for key in keys if ":" in values[key] or is_number(values[key])]
            clocks = [key for key, value in values.items() if _TIME_OF_DAY.match(value)]
            return _only_key(keys) if keys else (named, *_only_key(clocks))
        # A small number under the name `time` may be a latency, so a date beside it is a rival.
        if _TIME_UNIT.sub("", named) != "time" or not is_number(text) or _UNIX_TIME.fullmatch(text):
            return (named,)
        keys = [named, *keys]
    for key, text in () if keys else values.items():
        is_vague = _VAGUE_TIME_WORD.search(key) and not _DURATION_WORD.search(key)
        if is_vague and text[:1].isdigit():
            raise InvalidArgumentError(
                f"its time could be {key}: name it with --time-field, or give that none"
            )
    return _only_key(keys)


def _only_key(keys: list[str]) -> tuple[str, ...]:
    if len(keys) > 1:
        raise InvalidArgumentError(
            f"its time could be {' or '.join(keys)}: name one with --time-field"
        )
    return tuple(keys)


def _flattened(fields: Fields) -> Fields:
    """Return the fields, and those of nested objects under names such as `metadata_time`."""
    nested = {
        f"{key}_{inner_key}": inner_value
        for key, value in fields.items()
        if isinstance(value, dict) and key not in REQUEST_KEYS
        for inner_key, inner_value in fields_of(value).items()
    }
    return nested | fields


def _refuse_table_row(record: object) -> None:
    """A row that is saved as a JSON array would otherwise give a prompt for each of its cells."""
    cells = record[:_MAX_CELLS] if isinstance(record, list) else [record]
    if any(isinstance(cell, str) and _is_date(cell) for cell in cells):
        raise InvalidArgumentError(
            "it has a date for a prompt, like a table's row without a header: write each row as "
            '{"timestamp": ..., "prompt": ...}'
        )


def _is_date(text: str) -> bool:
    """Return whether a field of unknown name has a time. A version such as 1.2.30 has none."""
    if ":" in text or re.search(r"\d{4}", text):
        for layout in "mdy", "dmy":
            with suppress(ValueError, ArithmeticError):
                return bool(_DATE.match(text) and _parse_date(layout, text))
    return False


def _is_numeric(text: str) -> bool:
    return is_number(text) or bool(re.fullmatch(r"-?\d[\d,\s]*(\.\d{3})*([.,]\d+)?", text))


def _parse_number(thousands: str, point: str, text: str) -> tuple[Decimal, str]:
    number = "".join(text.split()).replace(thousands, "").replace(point, ".")
    grouped = rf"-?[1-9]\d{{0,2}}([{thousands}\s]\d{{3}})+([{point}]\d*)?"
    if len(number) < len(text) and not re.fullmatch(grouped, text):
        raise ValueError(text)
    if not is_number(number) or _ROUNDED_BY_SPREADSHEET.fullmatch(text):
        raise ValueError(text)
    return Decimal(number), ""


def _parse_date(layout: str, text: str) -> tuple[Decimal, str]:
    """Return Unix time in microseconds, and the zone's name if that does not tell its offset.

    `layout` is the order of the numbers in a date such as 01/02/26.
    """
    zone = ""

    def offset_of(name: str | None, offset: int | None) -> int:
        nonlocal zone
        zone = name if name and offset is None else ""
        return offset or 0

    def as_iso(date: re.Match[str]) -> str:
        parts = dict(zip(layout, map(int, date.group(1, 3, 4)), strict=True))
        year = parts["y"] + 2000 * (parts["y"] < 100)
        return datetime(year, parts["m"], parts["d"]).date().isoformat()

    if len(text) > 100 or is_number(text):
        raise ValueError(text)
    text = _NUMERIC_DATE.sub(as_iso, text, count=1)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        if not (_DATE.match(text) or re.search(r"\d{4}-\d\d-\d\d", text)):
            raise
        # dateutil reads GMT+1 as POSIX does, with the opposite sign. Logs mean +01:00.
        text = re.sub(r"(GMT|UTC)(?=[+-]\d)| \(.*\)$", "", text)
        moment = dateutil.parser.parse(text, default=_NO_YEAR, tzinfos=offset_of)
        if moment.year == _NO_YEAR.year:
            raise
    elapsed = moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH
    return Decimal(elapsed // timedelta(microseconds=1)), zone
