"""`kvgrove plan`. Functions import what they need, so that `--help` loads no dependency."""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING

from kvgrove import checks
from kvgrove.cli import terminal
from kvgrove.cli.terminal import counted, format_bytes, format_table, parse_size
from kvgrove.config import CacheConfig
from kvgrove.errors import InvalidArgumentError

if TYPE_CHECKING:
    from kvgrove.models.footprint import Footprint
    from kvgrove.sizing import Costs, Group

_SLOTS_PER_SEQUENCE = 2
_USUAL_LENGTHS = [1024 * 4**power for power in range(6)]


@dataclass(frozen=True, slots=True, kw_only=True)
class Rate:
    """What each further token adds to a sequence that has `from_length` or more."""

    from_length: int
    bytes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Row:
    length: int
    sequence_bytes: int
    sequences: int
    state_slots: int | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    model: str
    memory_bytes: int
    tensor_parallel_size: int
    dtype: str
    kv_dtype: str
    tokens_per_block: int
    block_bytes: int
    state_bytes: int
    groups: Sequence["Group"]
    token_bytes: Sequence[Rate]
    max_context: int | None
    max_length: int | None
    """The longest sequence that the memory holds, whatever the model's context is."""

    rows: Sequence[Row]
    notes: Sequence[str]

    def as_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def as_text(self) -> str:
        ranks = self.tensor_parallel_size
        facts = {
            "Model": [f"{self.model}, in {self.dtype}"],
            "Memory": [f"{format_bytes(self.memory_bytes)} for the cache, without the weights"],
            "Ranks": [f"{ranks}, and every size of the cache is one rank's"] if ranks > 1 else [],
            "Groups": list(self._kinds()),
            "Block": [self._block()] if self.groups else [],
            "Token": list(self._rates()) if self.groups else [],
            "State": [self._state()] if self.state_bytes else [],
            "Longest": [self._longest()],
            "Note": list(self.notes),
        }
        lines = [
            f"{'' if index else label:<9}{text}"
            for label, texts in facts.items()
            for index, text in enumerate(texts)
        ]
        return "\n".join([*lines, "", self._table()])

    def _kinds(self) -> Iterator[str]:
        kinds = groupby(self.groups, attrgetter("window", "sink_tokens", "chunked"))
        for (window, sinks, chunked), kind in kinds:
            sizes = [len(group.layers) for group in kind]
            reach = "full attention"
            if window:
                reach = f"{'chunks' if chunked else 'a window'} of {window:,}"
            if sinks:
                reach += f" and {counted(sinks, 'sink token')}"
            yield f"{len(sizes)} for {counted(sum(sizes), 'layer')} with {reach}"

    def _block(self) -> str:
        tokens = counted(self.tokens_per_block, "token")
        return f"{format_bytes(self.block_bytes)} for {tokens} of one group, in {self.kv_dtype}"

    def _rates(self) -> Iterator[str]:
        first, *later = self.token_bytes
        within = f" up to {counted(later[0].from_length, 'token')}" if later else ""
        yield format_bytes(first.bytes) + within
        for rate in later:
            yield f"{format_bytes(rate.bytes)} past {counted(rate.from_length, 'token')}"

    def _state(self) -> str:
        return f"{format_bytes(self.state_bytes)} a slot, and a running sequence counts as two"

    def _longest(self) -> str:
        fits = "any length" if self.max_length is None else counted(self.max_length, "token")
        context = f"; the model's context is {self.max_context:,}" if self.max_context else ""
        return f"one sequence of {fits} fits{context}"

    def _table(self) -> str:
        columns = [
            ["Length", *(f"{row.length:,}" for row in self.rows)],
            ["Each", *(format_bytes(row.sequence_bytes) for row in self.rows)],
            ["Sequences", *(f"{row.sequences:,}" for row in self.rows)],
        ]
        if any(row.state_slots for row in self.rows):
            return format_table(columns, ["Config", *map(self._config, self.rows)])
        return format_table(columns)

    def _config(self, row: Row) -> str:
        if row.state_slots is None:
            return ""
        options = [f"max_bytes={self.memory_bytes}", f"state_slots={row.state_slots}"]
        if self.tokens_per_block != CacheConfig().tokens_per_block:
            options.append(f"tokens_per_block={self.tokens_per_block}")
        if self.kv_dtype != self.dtype:
            options.append(f"kv_dtype=torch.{self.kv_dtype}")
        return f"CacheConfig({', '.join(options)})"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Show what a model's tokens take in the cache, and how many sequences of what length fit. "
        "Only the model's config is read."
    )
    parser.set_defaults(run=plan)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name or a folder")
    add(
        "--memory",
        required=True,
        metavar="SIZE",
        help="for the cache alone, such as 24GiB; weights and activations come on top",
    )
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="of the model (default: the config's, or else bfloat16)",
    )
    add("--quantization", choices=["int8"], help="also show what the weights take, rounded so")
    add("--kv-dtype", choices=["fp8"], help="store K and V in a byte each (default: as --dtype)")
    add(
        "--tokens-per-block",
        type=int,
        default=CacheConfig().tokens_per_block,
        metavar="N",
        help="a power of two up to 1,024 (default: %(default)s)",
    )
    add(
        "--lengths",
        metavar="LIST",
        help="of a prompt with its answer, in tokens, such as 4096,30k "
        "(default: 1024, 4096 and so on, up to the model's context)",
    )
    add(
        "--tensor-parallel-size",
        "-tp",
        type=int,
        default=1,
        metavar="N",
        help="divide the cache among so many ranks; --memory and all sizes are then each rank's",
    )
    add("--json", action="store_true", help="print one object")


def plan(args: argparse.Namespace) -> None:
    import torch

    from kvgrove.sizing import Costs, element_bytes

    memory = checks.byte_size("--memory", args.memory)
    block = CacheConfig(tokens_per_block=args.tokens_per_block).tokens_per_block
    asked = [] if args.lengths is None else list(map(_length, args.lengths.split(",")))
    ranks = checks.integer("--tensor-parallel-size", args.tensor_parallel_size, 1, checks.MAX_RANKS)

    footprint = load_footprint(args.model, args.dtype)
    kv_dtype = torch.float8_e4m3fn if args.kv_dtype else None
    element = element_bytes(getattr(torch, footprint.dtype), kv_dtype)
    costs = Costs.of(footprint.layers, element, block)
    if ranks > 1:
        from kvgrove.parallel.loader import block_bytes_on_each_rank

        costs = replace(
            costs, block_bytes=block_bytes_on_each_rank(args.model, ranks, costs, element)
        )
    if (least := _running_bytes(costs, 1)) > memory:
        raise InvalidArgumentError(
            f"--memory is {counted(memory, 'byte')}, but a sequence of one token takes {least:,}"
        )
    notes = footprint.notes
    if args.quantization:
        notes += (_weights_note(args.model, footprint.dtype),)
    result = Plan(
        model=args.model,
        memory_bytes=memory,
        tensor_parallel_size=ranks,
        dtype=footprint.dtype,
        kv_dtype="float8_e4m3fn" if kv_dtype else footprint.dtype,
        tokens_per_block=block,
        block_bytes=costs.block_bytes,
        state_bytes=costs.state_bytes,
        groups=costs.groups,
        token_bytes=_rates(costs),
        max_context=footprint.max_context,
        max_length=costs.longest(memory - _extra_state_bytes(costs)),
        rows=[_row(costs, length, memory) for length in _lengths(asked, footprint.max_context)],
        notes=notes,
    )
    terminal.write(f"{result.as_json() if args.json else result.as_text()}\n")


def _weights_note(model: str, dtype: str) -> str:
    from kvgrove.models.footprint import weight_bytes

    plain, rounded = map(format_bytes, weight_bytes(model, dtype))
    return f"The weights take {rounded} with int8, and {plain} without. The cache is the same."


def _length(text: str) -> int:
    try:
        tokens = parse_size(text.strip(), None)
    except InvalidArgumentError:
        raise InvalidArgumentError(
            f"--lengths must be tokens with commas between, such as 4096,30k, but has {text!r}"
        ) from None
    return checks.integer("each of --lengths", tokens, 1)


def load_footprint(model: str, dtype: str | None) -> "Footprint":
    """Read a model's config, with progress on the terminal and none of transformers' output."""

    with terminal.progress(f"Reading the config of {model}"):
        from transformers.utils import logging

        from kvgrove.models.footprint import read_footprint

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        return read_footprint(model, dtype)


def _lengths(asked: Sequence[int], context: int | None) -> list[int]:
    if context is None:
        return sorted(set(asked or _USUAL_LENGTHS))
    if asked and max(asked) > context:
        raise InvalidArgumentError(
            f"--lengths has {max(asked):,}, but the model's context is {context:,} tokens"
        )
    return sorted(set(asked or [context, *(usual for usual in _USUAL_LENGTHS if usual < context)]))


def _rates(costs: "Costs") -> list[Rate]:
    """Return what a token adds. A group stops growing once its window and its sinks are full."""
    ends = [group.window and group.window + group.sink_tokens for group in costs.groups]
    group_bytes = costs.block_bytes // costs.tokens_per_block
    return [
        Rate(from_length=start, bytes=group_bytes * sum(end is None or end > start for end in ends))
        for start in [0, *sorted(set(filter(None, ends)))]
    ]


def _extra_state_bytes(costs: "Costs") -> int:
    """Return the bytes of the state slots that a running sequence has beside its own state."""
    return (_SLOTS_PER_SEQUENCE - 1) * costs.state_bytes


def _running_bytes(costs: "Costs", length: int) -> int:
    return costs.peak_bytes(length) + _extra_state_bytes(costs)


def _row(costs: "Costs", length: int, memory: int) -> Row:
    each = _running_bytes(costs, length)
    count = memory // each
    slots = _SLOTS_PER_SEQUENCE * count if costs.state_bytes and count else None
    return Row(length=length, sequence_bytes=each, sequences=count, state_slots=slots)
