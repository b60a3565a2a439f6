"""What the two trainers share: fitting, resuming, checkpoints and pickles."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state

from .._events import phase
from .._graph.source import Source
from ..errors import InputError, ModelError
from .checkpoint import VERSION, read_checkpoint, require_version, write_checkpoint
from .columns import as_array
from .data import column_names
from .fitting import Fit, Plan
from .initialisation import fresh_weights
from .parameters import Arrays
from .portable import training_step
from .predictor import Learned, Predictor
from .problem import Problem
from .program import Program, Signature
from .progress import Progress
from .rates import resolve_rate
from .settings import PUBLIC_CLASSES, choice, number, whole
from .step import Recipe


class Trainer(Predictor):
    max_iter: int
    batch_size: int
    learning_rate: Any
    warm_start: bool | str
    verbose: int
    validation_every: float
    shuffle: bool
    random_state: Any
    early_stopping: bool
    validation_fraction: float
    n_iter_no_change: int
    tol: float
    callbacks: Any
    checkpoint: str | os.PathLike[str] | None
    checkpoint_every: int

    # The settings that a Problem is made from.
    _PROBLEM_SETTINGS: tuple[str, ...] = ("weights_to_train", "device")

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, X_val: Any = None, y_val: Any = None) -> Self:
        """Train for `max_iter` epochs, from where `warm_start` says.

        After Ctrl-C or a `ConvergenceError` the trainer keeps the weights that it had reached.

        Args:
            X: an array, list, DataFrame or sparse matrix; a dict or DataFrame for a model with several inputs.
            y: values or class labels; a dict by output name if several outputs have a loss.
            sample_weight: one number for each row.
            X_val, y_val: data for `validation_losses_` and for early stopping.
        """
        return self._train("fit", X, y, sample_weight, X_val, y_val)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one epoch on these rows, going on from the last fit.

        `classes` lists all labels, for a first call on a classifier that does not name its own.
        """
        return self._train("partial_fit", X, y, sample_weight, classes=classes)

    def resume(self, X: Any, y: Any = None, sample_weight: Any = None, X_val: Any = None, y_val: Any = None) -> Self:
        """Finish an interrupted fit, given its data again. The result is that of a fit that never stopped."""
        return self if self._fitted().finished else self._train("resume", X, y, sample_weight, X_val, y_val)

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

    def _train(
        self, mode: str, X: Any, y: Any, sample_weight: Any, X_val: Any = None, y_val: Any = None, classes: Any = None
    ) -> Self:
        began = time.perf_counter()
        plan, callbacks = self._plan(mode), self._callbacks()
        warm_start = choice("warm_start", self.warm_start, ("model", True, False))
        previous = self._learned if mode != "fit" or (warm_start and warm_start != "model") else None
        key = _snapshot([getattr(self, name) for name in self._PROBLEM_SETTINGS])
        with phase("build", plan.name):
            problem = self._problem_after(previous, key)
        with phase("data", plan.name):
            targets = problem.targets(y)
            progress = self._starting_point(problem, previous, X, targets, classes)
            data = problem.dataset(X, targets, progress.classes, sample_weight)
            if X_val is None and y_val is not None:
                raise InputError("got y_val without X_val")
            validation = None
            if X_val is not None:
                self._check_feature_names(X_val, problem, progress)
                validation = problem.dataset(X_val, problem.targets(y_val, "y_val"), progress.classes, suffix="_val")
            elif plan.patience is not None:
                fraction = number("validation_fraction", self.validation_fraction, positive=True, below=1)
                data, validation = data.split(fraction, progress.seed or 0)
        if mode != "resume":
            progress = progress.for_new_fit(self.max_iter if mode == "fit" else 1, len(data))
        elif len(data) != progress.rows or progress.rows_done % plan.batch_size not in (0, len(data) % plan.batch_size):
            raise InputError(f"resume needs the data and the batch size of the fit, which had {progress.rows} rows")
        fit = Fit(problem, self._recipe(problem, progress), progress, data, validation, plan)
        self._learned = learned = Learned(self.model_onnx, problem.source, progress, problem, key)

        def after_epoch() -> bool:
            is_due = self.checkpoint is not None and progress.epochs % self.checkpoint_every == 0
            if is_due or callbacks:
                fit.sync()
            if is_due:
                self._save_checkpoint()
            answers = [callback(self) for callback in callbacks]
            if self._learned is not learned or learned.progress is not progress:
                raise InputError("a callback may read the trainer, but not fit it or set its state")
            return any(isinstance(answer, bool | np.bool_) and answer for answer in answers)

        try:
            fit.run(after_epoch if callbacks or self.checkpoint is not None else None)
        except KeyboardInterrupt:
            self._save_checkpoint()
            raise
        finally:
            learned.elapsed_time = time.perf_counter() - began
        self._save_checkpoint()
        return self

    def _plan(self, mode: str) -> Plan:
        max_iter = whole("max_iter", self.max_iter)
        every = number("validation_every", self.validation_every, positive=True)
        if every > 1 and every % 1:
            raise InputError(f"validation_every must be a number of epochs or a fraction below 1, not {every}")
        stops = choice("early_stopping", self.early_stopping, (True, False)) and mode != "partial_fit"
        whole("checkpoint_every", self.checkpoint_every)
        if (path := self.checkpoint) is not None and (
            not isinstance(path, str | os.PathLike) or Path(path).is_dir() or not Path(path).parent.is_dir()
        ):
            raise InputError(f"checkpoint must be the path of a file in a folder that exists, not {path!r}")
        return Plan(
            name=type(self).__name__,
            batch_size=whole("batch_size", self.batch_size),
            shuffle=bool(choice("shuffle", self.shuffle, (True, False))),
            schedule=resolve_rate(self.learning_rate)._schedule(max_iter),
            validation_every=1 if stops else max(1, int(every if every >= 1 else every * max_iter + 1e-9)),
            patience=whole("n_iter_no_change", self.n_iter_no_change) if stops else None,
            tolerance=number("tol", self.tol),
            verbose=bool(self.verbose),
        )

    def _callbacks(self) -> list[Callable[[Self], Any]]:
        given = self.callbacks
        callbacks = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
        if not all(map(callable, callbacks)):
            raise InputError(f"callbacks must be a function of the trainer, or a list of them, not {given!r}")
        return callbacks

    def _problem_after(self, previous: Learned | None, key: Any) -> Problem:
        """A fit that goes on keeps the model as it was read, and the sessions too if the settings allow."""
        if previous is None or previous.model is not self.model_onnx:
            return self._new_problem()
        if previous.problem is not None and previous.key == key:
            return previous.problem
        return self._new_problem(previous.source)

    def _starting_point(
        self, problem: Problem, previous: Learned | None, X: Any, targets: Mapping[str, Any], classes: Any
    ) -> Progress:
        if previous is None:
            progress = Progress(dict(problem.model_weights))
        else:
            problem.check_weights(previous.progress.weights)
            self._check_feature_names(X, problem, previous.progress)
            progress = previous.progress.continued()
            progress.weights = problem.model_weights | progress.weights
        is_first = progress.seed is None
        if is_first:
            progress.seed = _seed(self.random_state)
            progress.feature_names = column_names(X)
            shape: Any = as_array(X[:1], "X").shape if isinstance(X, list | tuple) else getattr(X, "shape", ())
            progress.feature_count = int(shape[1]) if len(shape) > 1 else None
        if previous is None and not self.warm_start:
            random = np.random.default_rng([progress.seed or 0, 1])
            progress.weights = fresh_weights(problem.source, problem.parameters, random)
        if is_first or set(progress.classes) != {h.name for h in problem.objective.heads if h.kind != "values"}:
            progress.classes = problem.classes_for(targets if classes is None else problem.targets(classes, "classes"))
        progress.flat_targets = problem.flat_targets(targets)
        return progress

    def _recipe(self, problem: Problem, progress: Progress) -> tuple[Recipe, dict[Signature, Program]]:
        penalty, gradients = getattr(self, "learning_penalty", None), getattr(self, "gradients", "ortbridge")
        return problem.recipe(resolve_rate(self.learning_rate)._chain(), penalty, gradients, progress.weights)

    def export_training_step(self, *, sample_weight: bool = False) -> tuple[ModelProto, Arrays]:
        """One training step as a model of standard operators, and the state to start it from.

        Its inputs are the model's, `label`, `weight` if `sample_weight` is true, `learning_rate`, and the
        state. Its outputs are `loss`, then the new state, in the same order, as `<name>.next`. The state
        is the trainer's present one: the weights under their own names, and the update rule's tensors.
        """
        problem, progress = self._current()
        return training_step(self._recipe(problem, progress)[0], progress, sample_weight)

    def _save_checkpoint(self) -> None:
        if self.checkpoint is not None:
            self.save(self.checkpoint)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, settings, weights, optimiser state, random state and history to one file.

        The file is replaced only once it is complete. Functions (callbacks, a schedule) are not saved.
        """
        learned = self._learned
        settings = self.get_params(deep=False)
        del settings["model_onnx"], settings["callbacks"], settings["checkpoint"]
        settings["device"] = str(self.device)
        if not isinstance(self.random_state, Real):
            settings["random_state"] = None  # the seed that was drawn from it is part of the progress
        content = {
            "class": next(cls.__name__ for cls in type(self).__mro__ if cls in PUBLIC_CLASSES.values()),
            "settings": settings,
            "model": (Source.load(self.model_onnx) if learned is None else learned.source).to_data(),
            "progress": None if learned is None else learned.progress.to_data(),
            "keeps_saving": self.checkpoint is not None and Path(self.checkpoint) == Path(path),
        }
        write_checkpoint(path, content)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **settings: Any) -> Self:
        """The trainer in a checkpoint, with `settings` in place of the saved ones.

        If the file was the trainer's `checkpoint`, the loaded trainer goes on saving to `path`.
        """
        content = read_checkpoint(path)
        try:
            if not issubclass(cls, PUBLIC_CLASSES[content["class"]]):
                raise ModelError(f"the checkpoint holds an {content['class']}; use that class's load")
            source = Source.from_data(content["model"])
            saved = content["settings"] | {"checkpoint": path if content["keeps_saving"] else None}
            trainer = cls(source.with_values({}), **saved)
            if content["progress"] is not None:
                source = Source.load(trainer.model_onnx)  # which checks it as it would any model
                trainer._learned = Learned(trainer.model_onnx, source, Progress(**content["progress"]), None)
                source.with_values(trainer._learned.progress.weights)
        except (AttributeError, DecodeError, InputError, LookupError, TypeError) as error:
            raise ModelError(f"the checkpoint {os.fspath(path)!r} is damaged: {error!r}") from error
        return trainer.set_params(**settings)

    def __getstate__(self) -> dict[str, Any]:
        state = {"version": VERSION, "attributes": {k: v for k, v in vars(self).items() if k != "_learned"}}
        if (learned := self._learned) is not None:
            is_in_settings = learned.model is self.model_onnx and isinstance(learned.model, ModelProto | bytes)
            state["model"] = None if is_in_settings else learned.source.to_data()
            state["model_is_current"] = learned.model is self.model_onnx
            state["progress"] = learned.progress.to_data()
            state["elapsed_time"] = learned.elapsed_time
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version(state.get("version"), "the pickled trainer")
        self.__dict__.update(state["attributes"])
        if "progress" in state:
            source = Source.load(self.model_onnx) if state["model"] is None else Source.from_data(state["model"])
            model = self.model_onnx if state["model_is_current"] else None
            self._learned = Learned(model, source, Progress(**state["progress"]), None)
            self._learned.elapsed_time = state["elapsed_time"]


def _seed(random_state: Any) -> int:
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**63))
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return int(check_random_state(random_state).randint(2**63, dtype=np.int64))
    return whole("random_state", random_state, least=0)


def _snapshot(setting: Any) -> Any:
    """A value that stays equal only as long as the setting is not changed, in place or otherwise."""
    if isinstance(setting, BaseEstimator):
        return type(setting), _snapshot(setting.get_params(deep=False))
    if isinstance(setting, Mapping):
        return [(key, _snapshot(value)) for key, value in setting.items()]
    if isinstance(setting, list | tuple | np.ndarray):
        return [_snapshot(item) for item in setting]
    return setting.SerializeToString() if isinstance(setting, ModelProto) else setting
