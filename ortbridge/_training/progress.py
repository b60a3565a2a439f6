"""Everything that training has produced so far, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from .parameters import Arrays


@dataclass
class Progress:
    """Checkpoints and pickles hold these fields by name. Arrays are replaced, never changed in place."""

    weights: Arrays
    slots: dict[str, Arrays] = field(default_factory=dict)
    steps: int = 0
    seed: int | None = None  # with the number of an epoch, it fixes that epoch's order
    train_losses: list[float] = field(default_factory=list)
    validation_losses: list[float] = field(default_factory=list)
    validation_epochs: list[int] = field(default_factory=list)  # counted from 1

    # What the data looked like.
    classes: dict[str, np.ndarray] = field(default_factory=dict)
    flat_targets: list[str] = field(default_factory=list)
    feature_names: list[str] | None = None
    feature_count: int | None = None

    # The latest fit, so that it can be resumed.
    rows: int = 0
    first_epoch: int = 0
    last_epoch: int = 0
    rows_done: int = 0  # of an epoch that was interrupted
    loss_sum: float = 0.0
    finished: bool = True
    best_loss: float | None = None
    best_epoch: int | None = None
    best_weights: Arrays | None = None
    stale_epochs: int = 0

    @property
    def epochs(self) -> int:
        return len(self.train_losses)

    def continued(self) -> Progress:
        return replace(
            self,
            train_losses=list(self.train_losses),
            validation_losses=list(self.validation_losses),
            validation_epochs=list(self.validation_epochs),
        )

    def for_new_fit(self, epochs: int, rows: int) -> Progress:
        return replace(
            self.continued(),
            rows=rows,
            first_epoch=self.epochs,
            last_epoch=self.epochs + epochs,
            rows_done=0,
            loss_sum=0.0,
            finished=False,
            best_loss=None,
            best_epoch=None,
            best_weights=None,
            stale_epochs=0,
        )

    def to_data(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}
