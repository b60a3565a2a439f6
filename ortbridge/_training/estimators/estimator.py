"""What the two trainers share: from their settings and data to a running fit."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from onnx import ModelProto
from sklearn.utils import check_random_state

from ..._events import phase
from ..._model.saving import check_output
from ..._model.source import Source
from ..._runtime.target import make_target
from ..._tracing.modes import Mode
from ..._tracing.user_rules import UserRules
from ...errors import InputError
from ..data.dataset import Dataset
from ..data.streams import RawBatch, is_stream
from ..objectives.losses import ElasticLearningPenalty
from ..objectives.targets import balanced_weights, class_weights
from ..settings import choice, number, whole
from ..step.batch_shapes import SessionChoice
from ..step.engine import EngineSettings
from ..step.parameters import Arrays
from ..step.portable import training_step
from ..step.processes import Processes, joined
from ..step.rates import resolve_rate
from ..step.updates import counts_steps, slots_of
from .fit_data import EpochOrders, StreamedData, check_feature_names, describe_data, require_agreement
from .fitting import Fit, FitSettings
from .initialisation import fresh_weights
from .predictor import Learned
from .problem import Problem, StepOptions, check_weights
from .progress import Progress
from .reuse import keep, shared_problem, snapshot
from .storage import Storable


class Trainer(Storable):
    _relatives: deque[Problem] | None = None  # what this trainer and its clones have built last
    _sessions: SessionChoice | None = None  # which goes on from one `partial_fit` to the next

    # The settings that a Problem is made from.
    _PROBLEM_SETTINGS: tuple[str, ...] = ("weights_to_train", "device", "padding_mask")

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, X_val: Any = None, y_val: Any = None) -> Self:
        """Train for `max_iter` epochs, from where `warm_start` says.

        After Ctrl-C or a `ConvergenceError` the trainer keeps the weights that it had reached.

        Args:
            X: an array, list, DataFrame or sparse matrix; a dict or DataFrame for a model with several inputs.
                Or, without `y`, a stream: anything that can be iterated once per epoch, or a function that returns
                such a thing, giving `(X, y)`, `(X, y, sample_weight)` or dicts that include `labels`.
            y: values or class labels; a dict by output name if several outputs have a loss.
            sample_weight: one number for each row.
            X_val, y_val: data for `validation_losses_` and for early stopping. `X_val` may be a stream.
        """
        return self._train("fit", RawBatch(X, y, sample_weight), RawBatch(X_val, y_val))

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one epoch on these rows, going on from the last fit.

        `classes` lists all labels, for a first call on a classifier that does not name its own.
        """
        return self._train("partial_fit", RawBatch(X, y, sample_weight), classes=classes)

    def resume(self, X: Any, y: Any = None, sample_weight: Any = None, X_val: Any = None, y_val: Any = None) -> Self:
        """Finish an interrupted fit, given its data again. The result is that of a fit that never stopped."""
        if self._fitted().finished:
            return self
        return self._train("resume", RawBatch(X, y, sample_weight), RawBatch(X_val, y_val))

    @property
    def train_losses_(self) -> list[float]:
        """The objective of each epoch: the mean over its batches, weighted by their rows."""
        return list(self._fitted().train_losses)

    loss_curve_ = train_losses_

    @property
    def validation_losses_(self) -> list[float]:
        """The mean loss on the validation data, without penalty, every `validation_every` epochs."""
        return list(self._fitted().validation_losses)

    @property
    def n_iter_(self) -> int:
        """The number of epochs behind the present weights, earlier warm-started fits included."""
        return self._fitted().epochs

    @property
    def best_iter_(self) -> int | None:
        """With early stopping, the number of the epoch, from 1, whose weights were kept."""
        return self._fitted().best_epoch

    @property
    def elapsed_time_(self) -> float:
        """The seconds that the last call of `fit`, `partial_fit` or `resume` took, building included."""
        self._fitted()
        return self._learned.elapsed_time if self._learned else 0.0

    def _train(self, mode: str, given: RawBatch, validation: RawBatch | None = None, classes: Any = None) -> Self:
        began = time.perf_counter()
        with joined(bool(choice("distributed", self.distributed, (True, False)))) as processes:
            callbacks, checkpoint = self._callbacks(), self._checkpoint_path()
            saves = self.checkpoint is not None and processes.rank == 0
            fit, learned = self._prepared(mode, given, validation, classes, processes)
            self._learned, progress = learned, learned.progress

            def after_epoch() -> bool:
                is_due = saves and progress.epochs % self.checkpoint_every == 0
                if is_due or callbacks:
                    fit.sync()
                if is_due:
                    self.save(checkpoint)
                answers = [callback(self) for callback in callbacks]
                if self._learned is not learned or learned.progress is not progress:
                    raise InputError("a callback may read the trainer, but not fit it or set its state")
                return any(isinstance(answer, bool | np.bool_) and answer for answer in answers)

            try:
                fit.run(after_epoch if callbacks or saves else None)
            except KeyboardInterrupt:
                if saves:
                    self.save(checkpoint)
                raise
            finally:
                keep(self._current()[0], self._relatives)
                learned.elapsed_time = time.perf_counter() - began
            if saves:
                self.save(checkpoint)
            processes.gather(None)  # so that no process returns before the checkpoint is there
        return self

    def _prepared(
        self, mode: str, given: RawBatch, given_validation: RawBatch | None, classes: Any, processes: Processes
    ) -> tuple[Fit, Learned]:
        """Checks everything, and leaves the trainer as it was."""
        settings, rate, name = self._fit_settings(mode), resolve_rate(self.learning_rate), type(self).__name__
        batch_size, accumulate = whole("batch_size", self.batch_size), whole("accumulate", self.accumulate)
        warm_start = choice("warm_start", self.warm_start, ("model", True, False))
        previous = self._learned if mode != "fit" or (warm_start and warm_start != "model") else None
        with phase("build", name):
            key = self._problem_key()
            problem = whole_problem = self._problem_after(previous, key)
        progress, is_first = self._starting_point(problem, previous, processes)
        if mode != "resume":
            progress = progress.for_new_fit(self.max_iter if mode == "fit" else 1)
        with phase("data", name):
            data = self._training_data(problem, progress, given, classes, is_first)
            problem, heads = problem.with_inputs(progress.inputs), problem.objective.heads
            progress.class_weights = class_weights(self.class_weight, heads, progress.classes, progress.balanced)
            data, validation = self._with_validation(problem, progress, data, given_validation, settings)
        rows, per_step = len(data) if isinstance(data, Dataset) else 0, batch_size * accumulate
        if mode == "resume" and (
            rows != progress.rows or (rows and progress.rows_done % per_step not in (0, rows % per_step))
        ):
            had = f"{progress.rows} rows" if progress.rows else "a stream"
            raise InputError(f"resume needs the data and the batch size of the fit, which had {had}")
        progress.rows, options = rows, self._step_options(problem, progress)
        require_agreement(
            processes,
            progress,
            data,
            batch_size=batch_size if rows else 0,
            accumulate=accumulate,
            shuffle=settings.shuffle,
            validation=validation is not None and (settings.validation_every, settings.patience),
        )
        lengths = processes.gather(-(-rows // batch_size) if isinstance(data, Dataset) else data.stream.length)
        schedule = rate._schedule(self.max_iter, None if None in lengths else -(-max(lengths) // accumulate))
        is_watched = (
            bool(self._callbacks()) or self.checkpoint is not None or validation is not None or settings.verbose
        )
        unwatched = 0 if is_watched else progress.last_epoch - progress.epochs
        engine_settings = EngineSettings(
            name, batch_size, accumulate, schedule, progress.seed or 0, processes, unwatched
        )
        fit = Fit(problem, options, progress, data, validation, settings, engine_settings, self._sessions)
        self._sessions = fit.sessions if settings.is_partial else None
        return fit, Learned(self.model_onnx, problem.source, progress, whole_problem, key)

    def _training_data(
        self, problem: Problem, progress: Progress, given: RawBatch, classes: Any, is_first: bool
    ) -> Dataset | StreamedData:
        heads, progress.balanced = problem.objective.heads, {}

        def look(batch: RawBatch) -> None:
            describe_data(problem, progress, batch.X, problem.targets(batch.y), classes, is_first)

        if not is_stream(given.X, given.y, bool(heads)):
            look(given)
            targets = problem.targets(given.y)
            data = problem.for_data(given.X).dataset(given.X, targets, progress.classes, given.sample_weight)
            progress.balanced = balanced_weights(self.class_weight, heads, progress.classes, data)
            return data
        if given.sample_weight is not None:
            raise InputError("a stream brings its own sample weights, as the third item of each batch")
        orders, shuffles = EpochOrders(progress.seed or 0), self.shuffle
        stream = problem.stream(
            given.X,
            "X",
            self.batch_size,
            lambda epoch, n: orders.generator(epoch).permutation(n) if shuffles else np.arange(n),
        )
        stream.require_passes(progress.last_epoch - progress.epochs)
        streamed = StreamedData(problem, progress, stream)
        streamed.read_first(look)
        return streamed

    def _with_validation(
        self,
        problem: Problem,
        progress: Progress,
        data: Dataset | StreamedData,
        given: RawBatch | None,
        settings: FitSettings,
    ) -> tuple[Dataset | StreamedData, Dataset | StreamedData | None]:
        if given is None or given.X is None:
            if given is not None and given.y is not None:
                raise InputError("got y_val without X_val")
            if settings.patience is None:
                return data, None
            if not isinstance(data, Dataset):
                raise InputError("early stopping cannot hold out part of a stream; pass X_val")
            fraction = number("validation_fraction", self.validation_fraction, positive=True, below=1)
            return data.split(fraction, progress.seed or 0)
        if not is_stream(given.X, given.y, bool(problem.objective.heads)):
            check_feature_names(given.X, problem, progress)
            return data, problem.dataset(given.X, problem.targets(given.y, "y_val"), progress.classes, suffix="_val")
        stream = problem.stream(given.X, "X_val", self.batch_size, lambda _, count: np.arange(count))
        stream.require_passes((progress.last_epoch - progress.epochs) // settings.validation_every)
        return data, StreamedData(problem, progress, stream)

    def _fit_settings(self, mode: str) -> FitSettings:
        max_iter = whole("max_iter", self.max_iter)
        every = number("validation_every", self.validation_every, positive=True)
        if every > 1 and every % 1:
            raise InputError(f"validation_every must be a number of epochs or a fraction below 1, not {every}")
        stops = choice("early_stopping", self.early_stopping, (True, False)) and mode != "partial_fit"
        return FitSettings(
            shuffle=bool(choice("shuffle", self.shuffle, (True, False))),
            validation_every=1 if stops else max(1, int(every if every >= 1 else every * max_iter + 1e-9)),
            patience=whole("n_iter_no_change", self.n_iter_no_change) if stops else None,
            tolerance=number("tol", self.tol),
            verbose=bool(self.verbose),
            is_partial=mode == "partial_fit",
        )

    def _checkpoint_path(self) -> Any:
        whole("checkpoint_every", self.checkpoint_every)
        if (path := self.checkpoint) is None:
            return None
        if not isinstance(path, str | os.PathLike) or Path(path).is_dir() or not Path(path).parent.is_dir():
            raise InputError(f"checkpoint must be the path of a file in a folder that exists, not {path!r}")
        check_output(path, self.model_onnx)
        return path

    def _callbacks(self) -> list[Callable[[Self], Any]]:
        given = self.callbacks
        callbacks = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
        if not all(map(callable, callbacks)):
            raise InputError(f"callbacks must be a function of the trainer, or a list of them, not {given!r}")
        return callbacks

    def _problem_key(self) -> Hashable:
        return snapshot([getattr(self, name) for name in self._PROBLEM_SETTINGS])

    def _new_problem(self, source: Source | None = None) -> Problem:
        learned, target = self._learned, make_target(self.device)
        has_gradients = learned is not None and learned.problem is not None and learned.progress.steps > 0
        rules = learned.problem.rules if learned and learned.problem and has_gradients else UserRules()
        rules.pin()

        def make(source: Source) -> Problem:
            return Problem(self._objective(source), self.weights_to_train, target, rules, self.padding_mask)

        return shared_problem(
            source or self.model_onnx, (type(self).__name__, self._problem_key()), target, rules, make
        )

    def _problem_after(self, previous: Learned | None, key: Hashable) -> Problem:
        """A fit that goes on keeps the model as it was read."""
        if previous is None or previous.model is not self.model_onnx:
            return self._new_problem()
        if previous.problem is not None and previous.key == key:
            return previous.problem
        return self._new_problem(previous.source)

    def __sklearn_clone__(self) -> Self:
        """A search drops each clone before it makes the next, so the original holds on to what they build."""
        clone = super().__sklearn_clone__()
        if self._relatives is None:
            self._relatives = deque(maxlen=2)
        clone._relatives = self._relatives
        return clone

    def _starting_point(
        self, problem: Problem, previous: Learned | None, processes: Processes
    ) -> tuple[Progress, bool]:
        """The progress to go on from, and whether no fit has seen data before."""
        if previous is None:
            progress = Progress(dict(problem.model_weights))
        else:
            progress = _carried_over(previous.progress, problem)
        is_first = progress.seed is None
        progress.seed = processes.gather(_seed(self.random_state) if is_first else progress.seed)[0]
        if previous is None and not self.warm_start:
            random = np.random.default_rng([progress.seed or 0, 1])
            progress.weights = fresh_weights(problem.source, problem.parameters, random)
        return progress, is_first

    def _step_options(self, problem: Problem, progress: Progress) -> StepOptions:
        rate, penalty = resolve_rate(self.learning_rate), getattr(self, "learning_penalty", None)
        if penalty is not None and not isinstance(penalty, ElasticLearningPenalty):
            raise InputError(f"learning_penalty must be an ElasticLearningPenalty or None, not {penalty!r}")
        names = None if penalty is None else penalty.weights
        gradients = choice("gradients", getattr(self, "gradients", "ortbridge"), ("ortbridge", "onnxruntime"))
        if choice("recompute", self.recompute, (True, False)) and gradients == "onnxruntime":
            raise InputError("recompute needs gradients='ortbridge'")
        chain = rate._chain(problem.trained_among)
        return StepOptions(
            chain=chain,
            first_steps=progress.late_starts(slots_of(chain), problem.model_weights) if counts_steps(chain) else (),
            rate_per_step=rate._is_per_step,
            penalty=(0, 0) if penalty is None else penalty._strengths(),
            penalised=frozenset(problem.model_weights)
            if names is None
            else problem.trained_among(names, "the penalty's weights"),
            class_weights=progress.class_weights,
            mode=Mode.for_training(self.batch_norm, self.dropout),
            recompute=bool(self.recompute),
            gradients=gradients,
        )

    def export_training_step(self, *, sample_weight: bool = False) -> tuple[ModelProto, Arrays]:
        """One training step as a model of standard operators, and the state to start it from.

        Its inputs are the model's, `label`, `weight` if `sample_weight` is true, `learning_rate`, and the
        state. Its outputs are `loss`, then the new state, in the same order, as `<name>.next`. The state
        is the trainer's present one: the weights under their own names, and the update rule's tensors.
        With `accumulate`, it takes a batch in each run, and changes the weights once it has that many.
        """
        problem = self._problem_after(self._learned, self._problem_key())
        progress = _carried_over(self._learned.progress if self._learned else Progress({}), problem)
        problem = problem if progress.inputs is None else problem.with_inputs(progress.inputs)
        objective, progress.classes = problem.objective, problem.classes_for({}) | progress.classes
        if progress.seed is None:
            progress.seed = _seed(self.random_state)
        progress.class_weights = class_weights(self.class_weight, objective.heads, progress.classes, progress.balanced)
        definition = problem.definition(self._step_options(problem, progress), progress.weights)
        targets, accumulate = objective.target_types(progress.soft_targets), whole("accumulate", self.accumulate)
        return training_step(definition, progress, targets, sample_weight, accumulate)


def _carried_over(progress: Progress, problem: Problem) -> Progress:
    """A copy to go on from in this problem, which may train weights that the last one did not."""
    check_weights(problem.source, progress.weights)
    return replace(progress.continued(), weights=problem.model_weights | progress.weights)


def _seed(random_state: Any) -> int:
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**63))
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return int(check_random_state(random_state).randint(2**63, dtype=np.int64))
    return whole("random_state", random_state, least=0)
