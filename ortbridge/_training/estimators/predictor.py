"""The half of a trainer that holds a model and its weights: state, predictions and scores."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
from onnx import ModelProto
from sklearn.base import BaseEstimator
from sklearn.metrics import r2_score
from sklearn.utils import ClassifierTags, RegressorTags, Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from ..._editing.model import Model
from ..._ir.types import numpy_dtype
from ..._model.protos import unknown_name
from ..._model.reading import ModelLike
from ..._model.source import Source
from ..._model.weights import running_statistics, select_weights
from ..._tracing.modes import Mode
from ...errors import InputError, ModelError, OrtBridgeError
from ..data.columns import as_array
from ..objectives.base import Objective
from ..objectives.targets import Head
from ..step.parameters import Arrays
from .fit_data import check_feature_names
from .problem import Problem, check_weights
from .progress import Progress


@dataclass(eq=False)
class Learned:
    """What a fitted trainer holds beside its settings. After unpickling, `problem` is made when first used."""

    model: Any  # the `model_onnx` that `source` was read from
    source: Source
    progress: Progress
    problem: Problem | None
    key: Any = None  # the settings that `problem` was made for
    elapsed_time: float = 0.0


@dataclass(eq=False, repr=False)
class TrainerSettings(BaseEstimator):
    """The arguments that both trainers take."""

    model_onnx: ModelLike
    weights_to_train: Iterable[str] | str | None = None
    _: KW_ONLY
    max_iter: int = 100
    batch_size: int = 10
    learning_rate: Any = "SGD"
    device: Any = "cpu"
    warm_start: bool | str = "model"
    verbose: int = 0
    validation_every: float = 0.1
    shuffle: bool = True
    random_state: Any = None
    early_stopping: bool = False
    validation_fraction: float = 0.1
    n_iter_no_change: int = 10
    tol: float = 1e-4
    callbacks: Any = None
    checkpoint: str | os.PathLike[str] | None = None
    checkpoint_every: int = 1
    accumulate: int = 1
    distributed: bool = False
    class_weight: Any = None
    batch_norm: str = "file"
    dropout: str = "file"
    recompute: bool = False
    padding_mask: str | None = None


class Predictor(TrainerSettings):
    _learned: Learned | None = None

    def _objective(self, source: Source) -> Objective:
        raise NotImplementedError

    def _new_problem(self, source: Source | None = None) -> Problem:
        raise NotImplementedError

    def _current(self) -> tuple[Problem, Progress]:
        """Before any fit, these hold the model's own values."""
        learned = self._learned
        if learned is None:
            problem = self._new_problem()
            return problem, Progress(dict(problem.model_weights), classes=problem.classes_for({}))
        if learned.problem is None:
            learned.problem = self._new_problem(learned.source)
        return learned.problem, learned.progress

    def _fitted(self) -> Progress:
        if self._learned is None:
            check_is_fitted(self)  # its error is an AttributeError too, as `hasattr` needs
        assert self._learned is not None
        return self._learned.progress

    def __sklearn_is_fitted__(self) -> bool:
        return self._learned is not None

    def _heads(self) -> list[Head]:
        """Empty where the settings are invalid: `fit` is the place to say so."""
        try:
            if self._learned is not None:
                return self._current()[0].objective.heads
            return self._objective(Source.load(self.model_onnx)).heads
        except OrtBridgeError:
            return []

    def _has_classes(self) -> bool:
        return any(head.kind != "values" for head in self._heads())

    def __sklearn_tags__(self) -> Tags:
        tags, heads = super().__sklearn_tags__(), self._heads()
        tags.input_tags.sparse = True
        tags.target_tags.required = bool(heads)
        if len(heads) == 1 and heads[0].kind != "values":
            tags.estimator_type = "classifier"
            tags.classifier_tags = ClassifierTags(multi_class=heads[0].class_count > 2)
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        # Printing a model would spell out every weight.
        settings = self.get_params(deep=False)
        defaults = type(self)(None).get_params(deep=False)
        changed = [
            f"{name}={_brief(value)}" for name, value in settings.items() if _brief(value) != _brief(defaults[name])
        ]
        return f"{type(self).__name__}({', '.join(changed)})"

    @property
    def classes_(self) -> Any:
        """The class labels, in the order of `predict_proba`'s columns; a dict if several outputs have them."""
        classes = self._fitted().classes
        if not classes:
            raise AttributeError("only a classifier has classes_")
        return next(iter(classes.values())) if len(classes) == 1 else dict(classes)

    @property
    def n_features_in_(self) -> int:
        if (count := self._fitted().feature_count) is None:
            raise AttributeError("the trainer was not fitted on a table")
        return count

    @property
    def feature_names_in_(self) -> np.ndarray:
        if (names := self._fitted().feature_names) is None:
            raise AttributeError("the trainer was not fitted on named columns")
        return np.array(names, object)

    @property
    def trained_coef_(self) -> Arrays:
        """The trained weights by name."""
        weights = self._fitted().weights
        return {name: array.copy() for name, array in self._current()[0].in_model_types(weights).items()}

    def get_state(self) -> Arrays:
        """A copy of the weights and running statistics that training has changed or is set to change, by name."""
        problem, progress = self._current()
        weights = progress.weights | {name: problem.source.value(name) for name in self._yet_to_move(problem, progress)}
        return {name: array.copy() for name, array in problem.in_model_types(weights).items()}

    def _yet_to_move(self, problem: Problem, progress: Progress) -> list[str]:
        """What a step with the present settings changes, and `progress` does not hold."""
        names: list[str] = []
        with suppress(OrtBridgeError):  # `fit` is the place to refuse a setting
            names += select_weights(problem.source, self.weights_to_train)
            names += problem.moved_statistics(Mode.for_training(self.batch_norm, self.dropout))
        return [name for name in names if name not in progress.weights]

    def set_state(self, state: Mapping[str, Any]) -> Self:
        """Replace some or all of the weights and running statistics. A fit with `warm_start=True` goes on from them."""
        if not isinstance(state, Mapping):
            raise InputError(f"the state is a dict from weight names to arrays, not {type(state).__name__}")
        problem, progress = self._current()
        parameters, arrays = {parameter.name: parameter for parameter in problem.parameters}, {}
        known = dict.fromkeys(progress.weights)
        if not known.keys() >= state.keys():
            known |= dict.fromkeys([*self._yet_to_move(problem, progress), *running_statistics(problem.source)])
        for name, value in state.items():
            if name not in known:
                raise ModelError(unknown_name("trained weight", name, known))
            array, dtype = as_array(value, f"the weight {name!r}"), problem.source.stored[name].type.dtype
            check_weights(problem.source, {name: array})
            with np.errstate(over="ignore"):
                if array.dtype.kind not in "biufV" or not np.isfinite(array.astype(numpy_dtype(dtype))).all():
                    raise InputError(f"the weight {name!r} must hold finite numbers")
            arrays[name] = array.astype(numpy_dtype(parameters[name].dtype if name in parameters else dtype))
            if name in parameters:
                parameters[name].free_part(arrays[name])
        progress = replace(progress.continued(), weights=progress.weights | arrays, best_weights=None)
        if self._learned is None:
            self._learned = Learned(self.model_onnx, problem.source, progress, problem)
        self._learned.progress = progress
        return self

    def get_trained_onnx(
        self, model: ModelLike | None = None, *, path: str | os.PathLike[str] | None = None
    ) -> ModelProto:
        """The trainer's model, or another with the same weight names, holding the trained values.

        Args:
            model: for a graph that ends in its loss, the model without the loss.
            path: where to save the result as well.
        """
        problem, progress = self._current()
        source = problem.source if model is None else Source.load(model)
        if path is not None:
            source.save(path, progress.weights)
        return source.with_values(progress.weights)

    def to_model(self, model: ModelLike | None = None) -> Model:
        """The trained model as a `Model`, to edit or save. `model` is as in `get_trained_onnx`."""
        problem, progress = self._current()
        return Model((problem.source if model is None else Source.load(model)).updated(progress.weights))

    def _outputs(self, X: Any, kind: str = "probabilities") -> list[tuple[Head, np.ndarray]]:
        self._fitted()
        problem, progress = self._current()
        check_feature_names(X, problem, progress)
        problem = problem.for_data(X)
        weights = problem.in_model_types(progress.weights)
        arrays = problem.evaluator.predictions(weights, problem.dataset(X, {}, {}), kind)
        return list(zip(problem.objective.heads, arrays, strict=True))

    def _predictions(self, X: Any) -> Arrays:
        progress, results = self._fitted(), {}
        for head, array in self._outputs(X, "labels"):
            if head.kind == "classes":
                array = progress.classes[head.name][array]
            elif head.kind == "multilabel":
                array = (array > 0.5).astype(np.int64)
            elif head.name in progress.flat_targets and array.size == len(array):
                array = array.reshape(-1)
            results[head.name] = array
        return results

    def predict(self, X: Any) -> Any:
        """Values (1-D if `y` was) or class labels; a dict by output name if several outputs have a loss."""
        results = self._predictions(X)
        return next(iter(results.values())) if len(results) == 1 else results

    @available_if(_has_classes)
    def predict_proba(self, X: Any) -> Any:
        """The probability of each of `classes_`; a dict by output name if several outputs have classes."""
        return self._for_classes(X, "probabilities")

    @available_if(_has_classes)
    def predict_log_proba(self, X: Any) -> Any:
        """The logarithm of `predict_proba`, computed from the logits, so that it does not underflow."""
        return self._for_classes(X, "log_probabilities")

    @available_if(_has_classes)
    def decision_function(self, X: Any) -> Any:
        """The logit of each class. With two classes it is one number, which is positive for `classes_[1]`."""
        return self._for_classes(X, "decisions")

    def _for_classes(self, X: Any, kind: str) -> Any:
        results = {head.name: array for head, array in self._outputs(X, kind) if head.kind != "values"}
        return next(iter(results.values())) if len(results) == 1 else results

    def losses(self, X: Any, y: Any, sample_weight: Any = None) -> np.ndarray:
        """The loss of each row, times its sample weight, without any penalty."""
        problem, progress = self._current()
        check_feature_names(X, problem, progress)
        problem = problem.for_data(X)
        targets = problem.targets(y)
        classes = problem.classes_for(targets) if self._learned is None else progress.classes
        data = problem.dataset(X, targets, classes, sample_weight)
        rows = problem.evaluator.row_losses(problem.in_model_types(progress.weights), data)
        return rows if data.weights is None else np.where(data.weights > 0, rows, 0) * data.weights.astype(rows.dtype)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² for regression and accuracy for classification; their mean if several outputs have a loss."""
        predictions = self._predictions(X)
        problem, scores = self._current()[0], []
        targets = problem.targets(y)
        for head in problem.objective.heads:
            truth = head.labels_of(targets[head.name], self._fitted().classes.get(head.name))
            scores.append(_score(head, truth, predictions[head.name], sample_weight))
        return float(np.mean(scores))


def _score(head: Head, truth: np.ndarray, predicted: np.ndarray, sample_weight: Any) -> float:
    ours, theirs = ([size for size in array.shape[1:] if size != 1] for array in (predicted, truth))
    is_transposed = ours != theirs and len(ours) > 1 and len(theirs) > 1
    if truth.size != predicted.size or len(truth) != len(predicted) or is_transposed:
        raise InputError(f"y must have shape {list(predicted.shape)}, but got {list(truth.shape)}")
    truth, predicted = (array.reshape(len(array), -1) for array in (truth, predicted))
    if head.kind == "values":
        return r2_score(truth, predicted, sample_weight=sample_weight)
    if head.shifts:
        truth, predicted = truth[:, 1:], predicted[:, :-1]
    counts = np.full(truth.shape, True) if head.ignore_index is None else truth != head.ignore_index
    if not counts.any():
        raise InputError("every label in y is ignored, so there is no accuracy")
    if head.kind == "multilabel":  # as in scikit-learn, a row must be wholly right
        return np.average(((truth == predicted) | ~counts).all(axis=1), weights=sample_weight)
    right = np.average(((truth == predicted) & counts).sum(axis=1), weights=sample_weight)
    return right / np.average(counts.sum(axis=1), weights=sample_weight)


def _brief(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_brief(item)}" for key, item in value.items()) + "}"
    return "<ONNX model>" if isinstance(value, ModelProto | bytes) else repr(value)
