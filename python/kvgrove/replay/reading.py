"""From a file to a workload. The first record tells whether it is a trace or a log of prompts."""

import io
import sys
from collections.abc import Callable
from decimal import Decimal

from kvgrove.errors import InvalidArgumentError
from kvgrove.replay.encoders import Encoder
from kvgrove.replay.fields import as_time
from kvgrove.replay.logs import logged_prompts, request_fields
from kvgrove.replay.records import broken, read_records
from kvgrove.replay.traces import TraceRows
from kvgrove.replay.workload import ChunkStore, Prompt, Workload


def read_workload(
    file: io.BufferedReader,
    encoder: Encoder,
    trace_block_tokens: int,
    on_record: Callable[[], None] = lambda: None,
) -> Workload:
    """Read all requests, and order them by their times. Ties keep the order of the file."""
    arrivals: list[tuple[Decimal | int, Prompt]] = []
    rows, store = TraceRows(trace_block_tokens), ChunkStore()
    first_line, is_trace, is_timed = 0, False, False
    empty_records = 0
    for line, record in read_records(file):
        fields = request_fields(record)
        if not first_line:
            first_line, is_trace, is_timed = line, "hash_ids" in fields, "timestamp" in fields
        try:
            if is_trace:
                prompts = [rows.read(fields)]
            elif "hash_ids" in fields:
                raise InvalidArgumentError(f"it has hash_ids, but line {first_line} is a prompt")
            else:
                prompts = [(ids, len(ids)) for ids in logged_prompts(fields, encoder)]
            if is_timed != ("timestamp" in fields):
                raise InvalidArgumentError(
                    f"it has {'no' if is_timed else 'a'} timestamp, unlike the first record, on "
                    f"line {first_line}: all need one, or none"
                )
            time = as_time("timestamp", fields["timestamp"]) if is_timed else 0
            salt = sys.intern(repr((fields.get("model"), str(fields.get("cache_salt", "")))))
        except InvalidArgumentError as error:
            raise broken(line, error) from None
        except RecursionError:
            raise broken(line, "it is nested too deep") from None
        empty_records += not any(size for _, size in prompts)
        arrivals += [(time, Prompt(salt, store.cut(ids), size)) for ids, size in prompts if size]
        on_record()
    if not arrivals:
        raise InvalidArgumentError("it holds no requests")
    arrivals.sort(key=lambda arrival: arrival[0])
    tokens_per_id = trace_block_tokens if is_trace else 1
    return Workload([prompt for _, prompt in arrivals], tokens_per_id, empty_records)
