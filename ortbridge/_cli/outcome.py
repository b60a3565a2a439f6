"""What a command hands back."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple


class Status(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    NOT_DIFFERENTIABLE = 3
    INSTALLATION = 4
    INTERRUPTED = 130


class Outcome(NamedTuple):
    data: dict[str, Any]  # for --json
    text: str
    status: Status = Status.OK
