"""The half of a trainer that holds a model and its weights: state, predictions and scores."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from onnx import ModelProto
from sklearn.base import BaseEstimator
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import ClassifierTags, RegressorTags, Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from .._graph.protos import unknown_name
from .._graph.reading import Model
from .._graph.source import Source
from .._graph.types import numpy_dtype
from ..errors import InputError, ModelError, OrtBridgeError
from .columns import as_array
from .data import column_names
from .objectives import Objective
from .parameters import Arrays
from .problem import Problem
from .progress import Progress
from .targets import Head


class Learned:
    """What a fitted trainer holds beside its settings. After unpickling, `problem` is made when first used."""

    def __init__(
        self, model: Any, source: Source, progress: Progress, problem: Problem | None, key: Any = None
    ) -> None:
        self.model = model  # the `model_onnx` that `source` was read from
        self.source = source
        self.progress = progress
        self.problem = problem
        self.key = key  # the settings that `problem` was made for
        self.elapsed_time = 0.0


class Predictor(BaseEstimator):
    model_onnx: Model
    weights_to_train: Any
    device: Any

    _learned: Learned | None = None

    def _objective(self, source: Source) -> Objective:
        raise NotImplementedError

    def _new_problem(self, source: Source | None = None) -> Problem:
        return Problem(self._objective(source or Source.load(self.model_onnx)), self.weights_to_train, self.device)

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
        self._fitted()
        return self.get_state()

    def get_state(self) -> Arrays:
        """A copy of the weights by name; before any fit, those of the model."""
        problem, progress = self._current()
        return {name: array.copy() for name, array in problem.in_model_types(progress.weights).items()}

    def set_state(self, state: Mapping[str, Any]) -> Self:
        """Replace some or all of the weights. A fit with `warm_start=True` goes on from them."""
        if not isinstance(state, Mapping):
            raise InputError(f"the state is a dict from weight names to arrays, not {type(state).__name__}")
        problem, progress = self._current()
        parameters, arrays = {parameter.name: parameter for parameter in problem.parameters}, {}
        for name, value in state.items():
            if name not in progress.weights:
                raise ModelError(unknown_name("trained weight", name, progress.weights))
            array, dtype = as_array(value, f"the weight {name!r}"), problem.source.stored[name].type.dtype
            problem.check_weights({name: array})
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

    def get_trained_onnx(self, model: Model | None = None, *, path: str | os.PathLike[str] | None = None) -> ModelProto:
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

    def _check_feature_names(self, X: Any, problem: Problem, progress: Progress) -> None:
        names, expected = column_names(X), progress.feature_names
        if names and expected and names != expected and len(problem.objective.inputs) == 1:
            raise InputError(f"the columns of X must be those of the fit, in order: {expected}, but got {names}")

    def _outputs(self, X: Any) -> list[tuple[Head, np.ndarray]]:
        self._fitted()
        problem, progress = self._current()
        self._check_feature_names(X, problem, progress)
        arrays = problem.evaluator.predictions(problem.in_model_types(progress.weights), problem.dataset(X, {}, {}))
        return list(zip(problem.objective.heads, arrays, strict=True))

    def _predictions(self, X: Any) -> Arrays:
        progress, results = self._fitted(), {}
        for head, array in self._outputs(X):
            if head.kind == "classes":
                array = progress.classes[head.name][array.argmax(axis=-1)]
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
        results = {head.name: array for head, array in self._outputs(X) if head.kind != "values"}
        return next(iter(results.values())) if len(results) == 1 else results

    def losses(self, X: Any, y: Any, sample_weight: Any = None) -> np.ndarray:
        """The loss of each row, times its sample weight, without any penalty."""
        problem, progress = self._current()
        self._check_feature_names(X, problem, progress)
        targets = problem.targets(y)
        classes = problem.classes_for(targets) if self._learned is None else progress.classes
        data = problem.dataset(X, targets, classes, sample_weight)
        rows = problem.evaluator.row_losses(problem.in_model_types(progress.weights), data)
        return rows if data.weights is None else rows * data.weights.astype(rows.dtype)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² for regression and accuracy for classification; their mean if several outputs have a loss."""
        predictions = self._predictions(X)
        problem, scores = self._current()[0], []
        targets = problem.targets(y)
        for head in problem.objective.heads:
            predicted, truth = predictions[head.name], as_array(targets[head.name], "y")
            if truth.size != predicted.size or len(truth) != len(predicted):
                raise InputError(f"y must have shape {list(predicted.shape)}, but got {list(truth.shape)}")
            truth, predicted = (array.reshape(len(array), -1) for array in (truth, predicted))
            if head.kind == "classes":
                scores.append(np.average((truth == predicted).mean(axis=1), weights=sample_weight))
            else:
                metric = r2_score if head.kind == "values" else accuracy_score
                scores.append(metric(truth, predicted, sample_weight=sample_weight))
        return float(np.mean(scores))


def _brief(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_brief(item)}" for key, item in value.items()) + "}"
    return "<ONNX model>" if isinstance(value, ModelProto | bytes) else repr(value)
