"""The tensors that training changes, on the device, and how far it has come."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._runtime.binding import Buffer
from ..._runtime.target import Device
from ...errors import ConvergenceError


class Cursor(NamedTuple):
    """It is replaced as a whole, so that an interrupt never finds it half changed."""

    copy: int  # which copy of the state is the present one
    steps: int
    rows: int = 0  # of the present epoch
    batches: int = 0  # likewise, for a stream
    loss_sum: float = 0.0  # over those rows


class DeviceState:
    """Three copies take turns: a call reads one and writes another, and the third keeps the epoch's start."""

    def __init__(self, arrays: Sequence[np.ndarray], cursor: Cursor, device: Device) -> None:
        self.copies = [[Buffer(array, device) for array in arrays]]
        self.copies += [[Buffer(np.empty_like(array), device) for array in arrays] for _ in range(2)]
        self.cursor = self._start = cursor
        self.failed_step, self.failed_rows = 0, slice(0)  # of the call that last raised ConvergenceError

    @property
    def buffers(self) -> list[Buffer]:
        return self.copies[self.cursor.copy]

    @property
    def spare(self) -> int:
        """The copy that the next call writes."""
        first = (self._start.copy + 1) % 3
        return (first + 1) % 3 if self.cursor.copy == first else first

    def next_epoch(self) -> None:
        self.cursor = self._start = Cursor(self.cursor.copy, self.cursor.steps)

    def finish_epochs(self, steps: int) -> None:
        """Make the spare copy the present one, after whole epochs."""
        self.cursor = self._start = Cursor(self.spare, self.cursor.steps + steps)

    def advance(self, steps: int, rows: int, batches: int, loss_sum: float) -> None:
        """Make the spare copy the present one; or, if the loss is not finite, undo the epoch."""
        now = self.cursor
        if not math.isfinite(loss_sum):
            self.cursor = self._start
            self.failed_step, self.failed_rows = now.steps + steps - 1, slice(now.rows, now.rows + rows)
            raise ConvergenceError(f"the loss or the weights stopped being finite by step {now.steps + steps}")
        self.cursor = Cursor(
            self.spare, now.steps + steps, now.rows + rows, now.batches + batches, now.loss_sum + loss_sum
        )
