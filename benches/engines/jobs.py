"""What every engine is asked to do, and how it answers: one line of JSON each way.

Each engine has a process of its own, so that no two thread pools meet.
"""

import json
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Job(NamedTuple):
    """Prompts that arrive together, each to get exactly `new_tokens` greedy tokens or beams."""

    prompts: list[list[int]]
    new_tokens: int
    width: int = 1


class Timing(NamedTuple):
    first_s: float
    """Until every prompt has its first token."""

    total_s: float
    tokens: list[list[int]]
    """Each prompt's answer, or its best beam."""


class Settings(NamedTuple):
    model: str
    dtype: str
    is_int8: bool
    threads: int
    folder: str
    """Where the peers' copies of the weights lie."""

    way: str
    """Which of an engine's set-ups to run, as `option=value` with spaces between."""

    @property
    def options(self) -> dict[str, str]:
        return dict(option.split("=") for option in self.way.split())


def settings() -> Settings:
    return Settings(*json.loads(sys.argv[1]))


def serve(run: Callable[[Job], Timing]) -> None:
    with os.fdopen(int(sys.argv[2]), "w") as answers:
        for line in sys.stdin:
            print(json.dumps(run(Job(*json.loads(line)))), file=answers, flush=True)
