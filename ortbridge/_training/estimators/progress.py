"""Everything that training has produced so far, as plain data."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from ..objectives.targets import ClassWeights
from ..step.parameters import Arrays


@dataclass
class Progress:
    """Checkpoints and pickles hold these fields by name. Arrays are replaced, never changed in place."""

    weights: Arrays
    slots: dict[str, Arrays] = field(default_factory=dict)
    steps: int = 0
    first_steps: dict[str, int] = field(default_factory=dict)  # `steps` when a weight's slots began, unless 0
    seed: int | None = None  # with the number of an epoch, it fixes that epoch's order
    train_losses: list[float] = field(default_factory=list)
    validation_losses: list[float] = field(default_factory=list)
    validation_epochs: list[int] = field(default_factory=list)  # counted from 1

    # What the data looked like.
    classes: dict[str, np.ndarray] = field(default_factory=dict)
    flat_targets: list[str] = field(default_factory=list)
    feature_names: list[str] | None = None
    feature_count: int | None = None
    inputs: list[str] | None = None  # those of the model's that X held
    soft_targets: list[str] = field(default_factory=list)  # those that held probabilities
    class_weights: ClassWeights = ()
    balanced: dict[str, list[float]] = field(default_factory=dict)  # those of them that "balanced" came to

    # The latest fit, so that it can be resumed.
    rows: int = 0  # or 0 for a stream
    first_epoch: int = 0
    last_epoch: int = 0
    rows_done: int = 0  # of an epoch that was interrupted
    batches_done: int = 0
    loss_sum: float = 0.0
    batch_shapes: list[list[Any]] = field(default_factory=list)  # each process's `SessionChoice.history`
    finished: bool = True
    best_loss: float | None = None
    best_epoch: int | None = None
    best_weights: Arrays | None = None
    stale_epochs: int = 0

    @property
    def epochs(self) -> int:
        return len(self.train_losses)

    def late_starts(self, slots: Sequence[str], trained: Iterable[str]) -> tuple[tuple[str, int], ...]:
        """The `first_steps` of a rule with these slots that goes on from here, on these weights."""
        if not slots or set(slots) != set(self.slots):
            return ()
        held = self.slots[slots[0]]
        starts = {name: self.first_steps.get(name, 0) if name in held else self.steps for name in trained}
        return tuple((name, steps) for name, steps in starts.items() if steps)

    def continued(self) -> Progress:
        return replace(
            self,
            train_losses=list(self.train_losses),
            validation_losses=list(self.validation_losses),
            validation_epochs=list(self.validation_epochs),
        )

    def for_new_fit(self, epochs: int) -> Progress:
        return replace(
            self.continued(),
            first_epoch=self.epochs,
            last_epoch=self.epochs + epochs,
            rows_done=0,
            batches_done=0,
            loss_sum=0.0,
            batch_shapes=[],
            finished=False,
            best_loss=None,
            best_epoch=None,
            best_weights=None,
            stale_epochs=0,
        )

    def to_data(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}
