"""The loop over epochs: shuffling, validation, early stopping, and keeping what has been reached."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
from tqdm.auto import tqdm

from ..._events import phase
from ...errors import ConvergenceError, InputError, ModelError
from ..data.dataset import Dataset
from ..step.accumulation import AccumulatingEngine
from ..step.batch_shapes import SessionChoice
from ..step.definition import FeaturesDoNotFitError
from ..step.engine import EngineSettings, FusedEngine, batch_sizes
from ..step.features import FrozenPart
from ..step.feeds import types_of
from ..step.parameters import Arrays
from ..step.state import Cursor, DeviceState
from ..step.updates import slots_of
from ..step.validation import BatchLosses
from .fit_data import EpochOrders, StreamedData, naming_batch
from .problem import Problem, StepOptions
from .progress import Progress


@dataclass(frozen=True)
class FitSettings:
    """The checked settings of the loop. `patience` is None without early stopping."""

    shuffle: bool
    validation_every: int
    patience: int | None
    tolerance: float
    verbose: bool
    is_partial: bool


class Fit:
    """Building it checks everything but a validation stream, and changes nothing; `run` advances `progress`."""

    def __init__(
        self,
        problem: Problem,
        options: StepOptions,
        progress: Progress,
        data: Dataset | StreamedData,
        validation: Dataset | StreamedData | None,
        settings: FitSettings,
        engine_settings: EngineSettings,
        earlier_sessions: SessionChoice | None,
    ) -> None:
        self._problem, self._progress, self._settings, self._engine_settings = (
            problem,
            progress,
            settings,
            engine_settings,
        )
        self._data = self._given_data = data
        self._validation = validation
        self._validation_features: Dataset | None = None
        self._processes = processes = engine_settings.processes
        self._definition = self._whole_definition = problem.definition(options, progress.weights)
        self._slots = slots_of(options.chain)
        if set(progress.slots) != set(self._slots):
            progress.slots, progress.steps = {}, 0  # another update rule's state means nothing to this one
        self._untrained = problem.model_weights if progress.steps else progress.weights
        self._orders = EpochOrders(engine_settings.seed)
        arrays = self._packed(progress.weights, progress.slots)
        for array in arrays:
            processes.take_from_first(array)
        cursor = Cursor(0, progress.steps, progress.rows_done, progress.batches_done, progress.loss_sum)
        self._state, self._synced = DeviceState(arrays, cursor, problem.target.device), cursor
        self._history = [*progress.batch_shapes, *[[]] * processes.count][processes.rank].copy()
        if isinstance(data, Dataset):
            self._prepare_arrays(data, options, earlier_sessions)
        else:
            with naming_batch(lambda: data.first_place):
                self._start_engine(data.first, earlier_sessions)
        # A stream is not opened before its time: it may share its workers or its buffers with the training data.
        if isinstance(validation, Dataset):
            self._loss_sums(
                progress.weights, Dataset(validation.columns, None, validation.order()[: engine_settings.batch_size])
            )

    def _prepare_arrays(self, data: Dataset, options: StepOptions, earlier_sessions: SessionChoice | None) -> None:
        problem, batch_size = self._problem, self._engine_settings.batch_size
        problem.objective.warn_of_mixed_rows(batch_size)
        sizes = [len(self._processes.share(np.arange(size))) for size in batch_sizes(len(data), batch_size)]
        for size in filter(None, sizes):
            if problem.objective.fixed_rows not in (None, size):
                problem.evaluator.try_batch(data, size)
        try:
            self._compute_features(data, options)
            assert isinstance(self._data, Dataset)
            self._start_engine(self._data, earlier_sessions)
        except FeaturesDoNotFitError:
            self._data, self._definition, self._validation_features = data, self._whole_definition, None
            self._start_engine(data, earlier_sessions)
        except (InputError, ModelError):
            problem.evaluator.try_batch(data, max(sizes[0], 1))  # it may know the cause better
            raise

    def _compute_features(self, data: Dataset, options: StepOptions) -> None:
        """The choice rests on the whole fit, not on what is left of it, so that a resumed fit rounds alike."""
        problem, progress, settings = self._problem, self._progress, self._engine_settings
        passes_saved = (progress.last_epoch - progress.first_epoch) / self._processes.count - 1
        if passes_saved <= 0 or problem.padding_mask is not None or not problem.may_have_frozen_part:
            return
        with phase("build", settings.name):
            types = types_of(data, max(2, min(len(data), settings.batch_size)))  # one row could not show mixing
            try:
                part = problem.built.get(FrozenPart, self._definition, types)
            except InputError:
                return  # the model does not take that many rows, or the step will say what is wrong
        rows, validation = data.columns[0].rows, self._validation
        if not part.pays(rows, passes_saved):
            return
        self._definition = problem.definition(options, progress.weights, part.features)
        with phase("data", settings.name):
            self._data = features = part.applied_to(data)
            if not isinstance(validation, Dataset) or not problem.objective.can_accumulate(options.class_weights):
                return
            if problem.objective.fixed_rows is not None:
                return  # its batches might have a size that the features do not fit
            if problem.objective.has_rows and problem.objective.rows_mixed_by is not None:
                return  # each row is validated alone, as it is predicted
            if validation.columns is data.columns:
                self._validation_features = replace(validation, columns=features.columns)
            elif types_of(validation, part.size).columns == types.columns and part.pays(
                rows + len(validation), passes_saved
            ):
                self._validation_features = part.applied_to(validation)

    def _start_engine(self, data: Dataset, earlier: SessionChoice | None) -> None:
        settings, definition = self._engine_settings, self._definition
        is_fused = settings.accumulate == self._processes.count == 1
        if not is_fused and not definition.objective.can_accumulate(definition.class_weights):
            raise InputError(
                "losses that are means over different things (rows, tokens or class weights) cannot be added up "
                "across batches; use accumulate=1 in one process"
            )
        engine: type[FusedEngine | AccumulatingEngine] = FusedEngine if is_fused else AccumulatingEngine
        is_partial = self._settings.is_partial
        if not is_partial or earlier is None or (earlier.builder, earlier.definition) != (engine.builder, definition):
            is_static, history = not (is_partial or data.is_whole), None if is_partial else self._history
            earlier = SessionChoice(
                self._problem.built, engine.builder, definition, settings.name, is_static=is_static, history=history
            )
        self.sessions, self._engine = earlier, engine(earlier, self._state, settings)
        self._engine.prepare(data)

    def _packed(self, weights: Arrays, slots: dict[str, Arrays]) -> list[np.ndarray]:
        layout, statistics, source = self._definition.layout, self._definition.statistics, self._problem.source
        free = {p.name: p.free_part(weights[p.name]) for p in layout.parameters}
        if bad := [name for name, array in free.items() if not np.isfinite(array).all()]:
            raise ModelError(f"the weight {bad[0]!r} is not finite before training; leave it out of weights_to_train")
        running = {
            p.name: weights[p.name] if p.name in weights else source.value(p.name) for p in statistics.parameters
        }
        parts = [free, *(slots.get(slot, {}) for slot in self._slots)]
        return [array for part in parts for array in layout.pack(part)] + statistics.pack(running)

    def run(self, after_epoch: Callable[[], bool] | None) -> None:
        """`after_epoch` may call `sync`, and returns whether to stop."""
        progress, processes = self._progress, self._processes
        done, total = progress.epochs - progress.first_epoch, progress.last_epoch - progress.first_epoch
        shows = self._settings.verbose and processes.rank == 0
        try:
            self._run_small_epochs()
            with tqdm(total=total, initial=done, unit="epoch") if shows else nullcontext() as bar:
                while progress.epochs < progress.last_epoch and not self._is_out_of_patience():
                    self._epoch()
                    if bar is not None:
                        shown = {"loss": progress.train_losses[-1]}
                        if self._validation is not None and progress.validation_losses:
                            shown["validation"] = progress.validation_losses[-1]
                        bar.set_postfix(shown, refresh=False)
                        bar.update()
                    if any(processes.gather(after_epoch is not None and after_epoch())):
                        break
        finally:
            self.sync()
        progress.weights = progress.best_weights or progress.weights
        progress.best_weights, progress.finished = None, True

    def _run_small_epochs(self) -> None:
        """As many as pays, several in each call. One that diverges is left to be run, and explained, by itself."""
        progress, data, engine = self._progress, self._data, self._engine
        if not isinstance(engine, FusedEngine) or not isinstance(data, Dataset):
            return
        left, most, shuffles = (
            progress.last_epoch - progress.epochs,
            engine.most_epochs(len(data)),
            self._settings.shuffle,
        )
        if not most or not left:
            return
        count = math.ceil(left / math.ceil(left / most))  # calls of one length can share their buffers
        while epochs := range(progress.epochs, min(progress.epochs + count, progress.last_epoch)):
            if shuffles:
                orders = np.stack([data.shuffled(self._orders.generator(epoch)) for epoch in epochs])
            else:
                orders = np.tile(data.order(), (len(epochs), 1))
            if (losses := engine.run_epochs(data, orders, progress.epochs, not shuffles)) is None:
                return
            progress.train_losses += losses

    def sync(self) -> None:
        """Copy the state from the device into `progress`."""
        progress, cursor = self._progress, self._state.cursor
        if cursor is self._synced:
            return
        layout, size = self._definition.layout, len(self._definition.layout.types)
        arrays = [buffer.read() for buffer in self._state.buffers[size : size * (1 + len(self._slots))]]
        progress.weights = self._weights(self._read_model_state())
        progress.slots = {slot: layout.unpack(arrays[i * size : (i + 1) * size]) for i, slot in enumerate(self._slots)}
        progress.first_steps = dict(self._definition.first_steps)
        if self._processes.count == 1:
            progress.batch_shapes = [self._history.copy()]
        _, progress.steps, progress.rows_done, progress.batches_done, progress.loss_sum = self._synced = cursor

    def _read_model_state(self) -> list[np.ndarray]:
        """The tensors of the weights, then those of the running statistics."""
        buffers, size = self._state.buffers, len(self._definition.layout.types)
        return [buffer.read() for buffer in (*buffers[:size], *buffers[size * (1 + len(self._slots)) :])]

    def _weights(self, arrays: Sequence[np.ndarray]) -> Arrays:
        layout, size = self._definition.layout, len(self._definition.layout.types)
        free, running = layout.unpack(arrays[:size]), self._definition.statistics.unpack(arrays[size:])
        return self._progress.weights | {p.name: p.whole(free[p.name]) for p in layout.parameters} | running

    def _epoch(self) -> None:
        progress, settings, data = self._progress, self._settings, self._data
        if isinstance(data, Dataset):
            self._run_rows(data, progress.epochs)
        else:
            self._run_stream(data, progress.epochs)
        end = self._state.cursor
        is_due = (
            self._validation is not None
            and (progress.epochs + 1 - progress.first_epoch) % settings.validation_every == 0
        )
        if is_due:
            with phase("validation", self._engine_settings.name, end.steps):
                arrays = self._read_model_state()
                weights = self._weights(arrays)
                loss = self._validation_loss(weights, arrays)
            if not math.isfinite(loss):
                raise ConvergenceError(f"the validation loss is not finite after epoch {progress.epochs + 1}")
        # The epoch counts from here on; nothing slow may come between these lines.
        self._state.next_epoch()
        progress.train_losses.append(end.loss_sum / end.rows)
        if is_due:
            progress.validation_losses.append(loss)
            progress.validation_epochs.append(progress.epochs)
            if settings.patience is not None:
                self._compare_with_best(loss, weights)

    def _run_rows(self, data: Dataset, epoch: int) -> None:
        order = data.shuffled(self._orders.generator(epoch)) if self._settings.shuffle else data.order()
        try:
            self._engine.run_rows(data, order, epoch)
        except ConvergenceError as error:
            assert isinstance(self._given_data, Dataset)
            self._explain(error, [replace(self._given_data, subset=order[self._state.failed_rows])], "")

    def _run_stream(self, data: StreamedData, epoch: int) -> None:
        batches, cursor = data.batches(epoch, kept=self._engine_settings.accumulate), self._state.cursor
        try:
            with naming_batch(lambda: batches.place):
                if batches.skip(cursor.batches) != cursor.rows and self._processes.count == 1:
                    raise InputError("to resume, the stream must give the batches that it gave in this epoch before")
                self._engine.run_batches(batches, epoch)
        except ConvergenceError as error:
            self._explain(error, batches.latest, f" in {batches.place}")
        data.require_some(batches.count > 0)
        if self._processes.count > 1:
            self._progress.batch_shapes = self._processes.gather(self._history)

    def _explain(self, error: ConvergenceError, suspects: Sequence[Dataset], place: str) -> NoReturn:
        """The rate is not to blame for data that fails at a rate of zero, from weights that no step has moved."""
        settings = self._engine_settings
        kept = "the weights are those from the start of that epoch"
        cause = next(
            filter(None, self._processes.gather(next(filter(None, map(self._fault_in, suspects)), None))), None
        )
        if cause is not None:
            raise ConvergenceError(f"{error}{place}; {kept}. The rate is not the cause: {cause}") from None
        rate = settings.schedule(self._state.failed_step if self._definition.rate_per_step else self._progress.epochs)
        raise ConvergenceError(
            f"{error}{place}, at a rate of {rate:g}; {kept}. Lower the rate, scale X and y, or set clip_norm"
        ) from None

    def _fault_in(self, data: Dataset) -> str | None:
        problem, definition = self._problem, self._whole_definition
        settings = self._engine_settings._replace(schedule=lambda _: 0.0, accumulate=1, unwatched_epochs=0)
        sessions = SessionChoice(problem.built, FusedEngine.builder, definition, settings.name, is_static=True)
        weights = self._progress.weights | self._untrained
        start = Cursor(0, max(definition.layout.first_steps))  # no weight has a step before its first
        engine = FusedEngine(sessions, DeviceState(self._packed(weights, {}), start, problem.target.device), settings)
        try:
            engine.prepare(data)
            if data.is_whole:
                engine.run_batch(data, 0)
            else:
                engine.run_rows(data, data.order(), 0)
        except InputError:
            return None  # the model may take a process's share of a batch, but not the whole
        except ConvergenceError:
            if problem.objective.has_rows and not data.is_whole:
                losses = problem.evaluator.row_losses(problem.in_model_types(weights), data)
                counts = True if data.weights is None else data.weights[data.order()] > 0
                if len(rows := data.order()[~np.isfinite(losses) & counts]):
                    return f"the loss of row {rows.min()} is not finite even before training"
            return "the loss or its gradient is not finite on this data even before training"
        return None

    def _validation_loss(self, weights: Arrays, arrays: Sequence[np.ndarray]) -> float:
        validation, sums = self._validation, np.zeros(2)
        if isinstance(validation, StreamedData):
            losses = BatchLosses(self._problem.built, self._whole_definition, arrays, self._engine_settings.name)
            batches = validation.batches(self._progress.epochs)
            with naming_batch(lambda: batches.place):
                for batch in batches:
                    sums += losses.sums(batch, batch.order())
            validation.require_some(batches.count > 0)
        elif validation is not None and len(rows := self._processes.share(validation.order())):
            sums += self._sums_from_features(arrays, rows) or self._loss_sums(weights, replace(validation, subset=rows))
        self._processes.add_up(sums)
        return float(sums[0] / sums[1]) if sums[1] else 0.0

    def _sums_from_features(self, arrays: Sequence[np.ndarray], rows: np.ndarray) -> tuple[float, float] | None:
        if (features := self._validation_features) is None:
            return None
        size = self._engine_settings.batch_size
        losses = BatchLosses(self._problem.built, self._definition, arrays, self._engine_settings.name)
        try:
            parts = [losses.sums(features, rows[start : start + size]) for start in range(0, len(rows), size)]
        except FeaturesDoNotFitError:  # the last batch may have a size that training does not
            self._validation_features = None
            return None
        return sum(loss for loss, _ in parts), sum(count for _, count in parts)

    def _loss_sums(self, weights: Arrays, data: Dataset) -> tuple[float, float]:
        problem, size = self._problem, self._engine_settings.batch_size
        return problem.evaluator.loss_sums(problem.in_model_types(weights), data, size, self._progress.class_weights)

    def _compare_with_best(self, loss: float, weights: Arrays) -> None:
        progress = self._progress
        best = math.inf if progress.best_loss is None else progress.best_loss
        progress.stale_epochs = 0 if loss < best - self._settings.tolerance else progress.stale_epochs + 1
        if loss < best:
            progress.best_loss, progress.best_epoch, progress.best_weights = loss, progress.epochs, weights

    def _is_out_of_patience(self) -> bool:
        return self._settings.patience is not None and self._progress.stale_epochs >= self._settings.patience
