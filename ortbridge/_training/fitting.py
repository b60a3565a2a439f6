"""The loop over epochs: shuffling, validation, early stopping, and keeping what has been reached."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
from tqdm.auto import tqdm

from .._events import phase
from ..errors import ConvergenceError, InputError, ModelError
from .data import Dataset
from .engine import Cursor, Engine, batch_sizes
from .parameters import Arrays
from .problem import Problem
from .program import Program, Signature
from .progress import Progress
from .rates import Schedule
from .step import Recipe
from .updates import slots_of


@dataclass(frozen=True)
class Plan:
    """The checked settings of one fit. `patience` is None without early stopping."""

    name: str
    batch_size: int
    shuffle: bool
    schedule: Schedule
    validation_every: int
    patience: int | None
    tolerance: float
    verbose: bool


class Fit:
    """Building it checks everything and changes nothing; `run` advances `progress`."""

    def __init__(
        self,
        problem: Problem,
        built: tuple[Recipe, dict[Signature, Program]],
        progress: Progress,
        data: Dataset,
        validation: Dataset | None,
        plan: Plan,
    ) -> None:
        self._problem, self._progress, self._data, self._validation, self._plan = (
            problem,
            progress,
            data,
            validation,
            plan,
        )
        self._recipe = recipe = built[0]
        self._slots = slots_of(recipe.chain)
        if set(progress.slots) != set(self._slots):
            progress.slots, progress.steps = {}, 0  # another update rule's state means nothing to this one
        free = {p.name: p.free_part(progress.weights[p.name]) for p in recipe.parameters}
        parts = [free, *(progress.slots.get(slot, {}) for slot in self._slots)]
        state = [array for part in parts for array in recipe.layout.pack(part)]
        if bad := [name for name, array in free.items() if not np.isfinite(array).all()]:
            raise ModelError(f"the weight {bad[0]!r} is not finite before training; leave it out of weights_to_train")
        fixed = problem.objective.fixed_rows
        for size in batch_sizes(len(data), plan.batch_size):
            if fixed not in (None, size):
                problem.evaluator.try_batch(data, size)
        try:
            self._engine = Engine(*built, data, plan.batch_size, state, progress.steps, plan.name)
        except (InputError, ModelError):
            problem.evaluator.try_batch(data, min(len(data), plan.batch_size))  # it may know the cause better
            raise
        self._engine.cursor = Cursor(0, progress.steps, progress.rows_done, progress.loss_sum)
        self._synced = self._engine.cursor
        self._order = data.order()
        self._bits = np.random.PCG64(progress.seed)
        self._random, self._origin = np.random.Generator(self._bits), self._bits.state
        if validation is not None:
            first = Dataset(validation.columns, None, validation.order()[: plan.batch_size])
            self._mean_loss(progress.weights, first)

    def run(self, after_epoch: Callable[[], bool] | None) -> None:
        """`after_epoch` may call `sync`, and returns whether to stop."""
        progress, plan = self._progress, self._plan
        done, total = progress.epochs - progress.first_epoch, progress.last_epoch - progress.first_epoch
        try:
            with tqdm(total=total, initial=done, unit="epoch") if plan.verbose else nullcontext() as bar:
                while progress.epochs < progress.last_epoch and not self._is_out_of_patience():
                    self._epoch()
                    if bar is not None:
                        shown = {"loss": progress.train_losses[-1]}
                        if self._validation is not None and progress.validation_losses:
                            shown["validation"] = progress.validation_losses[-1]
                        bar.set_postfix(shown, refresh=False)
                        bar.update()
                    if after_epoch is not None and after_epoch():
                        break
        finally:
            self.sync()
        progress.weights = progress.best_weights or progress.weights
        progress.best_weights, progress.finished = None, True

    def sync(self) -> None:
        """Copy the state from the device into `progress`."""
        progress, cursor = self._progress, self._engine.cursor
        if cursor is self._synced:
            return
        layout, size = self._recipe.layout, len(self._recipe.layout.types)
        arrays = [buffer.read() for buffer in self._engine.state[size:]]
        progress.weights = self._weights()
        progress.slots = {slot: layout.unpack(arrays[i * size : (i + 1) * size]) for i, slot in enumerate(self._slots)}
        _, progress.steps, progress.rows_done, progress.loss_sum = self._synced = cursor

    def _weights(self) -> Arrays:
        layout = self._recipe.layout
        free = layout.unpack([buffer.read() for buffer in self._engine.state[: len(layout.types)]])
        return self._progress.weights | {p.name: p.whole(free[p.name]) for p in self._recipe.parameters}

    def _epoch(self) -> None:
        progress, plan, engine = self._progress, self._plan, self._engine
        engine.run_epoch(self._order_of(progress.epochs), plan.schedule(progress.epochs))
        end = engine.cursor
        is_due = (
            self._validation is not None and (progress.epochs + 1 - progress.first_epoch) % plan.validation_every == 0
        )
        if is_due:
            assert self._validation is not None
            with phase("validation", plan.name, end.steps):
                weights = self._weights()
                loss = self._mean_loss(weights, self._validation)
            if not math.isfinite(loss):
                raise ConvergenceError(f"the validation loss is not finite after epoch {progress.epochs + 1}")
        # The epoch counts from here on; nothing slow may come between these lines.
        engine.cursor = Cursor(end.bank, end.steps)
        progress.train_losses.append(end.loss_sum / end.rows)
        if is_due:
            progress.validation_losses.append(loss)
            progress.validation_epochs.append(progress.epochs)
            if plan.patience is not None:
                self._compare_with_best(loss, weights)

    def _order_of(self, epoch: int) -> np.ndarray:
        if not self._plan.shuffle:
            return self._order
        # Each epoch has its own stretch of one stream, so it can be drawn again without those before it.
        self._bits.state = self._origin
        self._bits.advance((epoch + 1) * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128)
        return self._random.permutation(self._order)

    def _mean_loss(self, weights: Arrays, data: Dataset) -> float:
        return self._problem.evaluator.mean_loss(self._problem.in_model_types(weights), data, self._plan.batch_size)

    def _compare_with_best(self, loss: float, weights: Arrays) -> None:
        progress = self._progress
        best = math.inf if progress.best_loss is None else progress.best_loss
        progress.stale_epochs = 0 if loss < best - self._plan.tolerance else progress.stale_epochs + 1
        if loss < best:
            progress.best_loss, progress.best_epoch, progress.best_weights = loss, progress.epochs, weights

    def _is_out_of_patience(self) -> bool:
        return self._plan.patience is not None and self._progress.stale_epochs >= self._plan.patience
