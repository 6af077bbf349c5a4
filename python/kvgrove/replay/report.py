"""The results of a replay, as a table and as JSON."""

import json
from dataclasses import dataclass

from kvgrove.replay.ceiling import Ceiling
from kvgrove.replay.sizes import format_bytes, format_tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    sizes: list[int]
    """In tokens."""

    hit_rates: dict[str, list[float]]
    """For each policy, one for each size."""

    oversized_requests: list[int]
    """For each size, the requests that are larger than the pool."""

    ceiling: Ceiling
    token_bytes: int | None

    def as_json(self) -> str:
        rows = [
            {
                "policy": policy,
                "size_tokens": size,
                **({"size_bytes": size * self.token_bytes} if self.token_bytes else {}),
                "hit_rate": rate,
                "ceiling": self.ceiling.hit_rate,
                "oversized_requests": oversized,
            }
            for policy, rates in self.hit_rates.items()
            for size, rate, oversized in zip(
                self.sizes, rates, self.oversized_requests, strict=True
            )
        ]
        return json.dumps(rows, indent=2)

    def as_table(self) -> str:
        columns = [["Tokens", *map(format_tokens, self.sizes), "unlimited"]]
        if self.token_bytes:
            sizes = (format_bytes(size * self.token_bytes) for size in self.sizes)
            columns.append(["Memory", *sizes, ""])
        for policy, rates in self.hit_rates.items():
            columns.append([policy, *(f"{rate:.2%}" for rate in [*rates, self.ceiling.hit_rate])])
        if any(self.oversized_requests):
            columns.append(["Too large", *(f"{it:,}" for it in self.oversized_requests), ""])
        padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
        return "\n".join("   ".join(row).rstrip() for row in zip(*padded, strict=True))
