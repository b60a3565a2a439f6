"""A model joined with its objective, and the sessions that have been built for the two."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from .._autodiff import sweep
from .._graph.ir import constant
from .._graph.protos import unknown_name
from .._graph.types import numpy_dtype
from .._graph.weights import select_weights
from .._runtime.session import require_opsets
from .._runtime.target import make_target
from ..errors import InputError, ModelError
from .columns import as_array
from .data import Dataset, by_name, feature_columns, make_dataset
from .evaluation import Evaluator
from .losses import ElasticLearningPenalty
from .objectives import Objective
from .parameters import Arrays, parameters_of
from .program import Program, Signature
from .settings import choice
from .step import Recipe
from .updates import Chain


class Problem:
    def __init__(self, objective: Objective, weights_to_train: Any, device: Any) -> None:
        self.objective = objective
        self.source = source = objective.source
        self.target = make_target(str(device))
        require_opsets(objective.opsets)
        self.parameters = parameters_of(source, select_weights(source, weights_to_train))
        if not self.parameters:
            raise ModelError("there are no weights to train; name some with weights_to_train")
        if not objective.inputs:
            raise ModelError("the model has no input for X")
        if wrapped := [name for name, type_ in source.inputs.items() if type_.containers]:
            raise ModelError(f"the input {wrapped[0]!r} is not a tensor, so it cannot be split into batches")
        self.evaluator = Evaluator(objective, self.target)
        self._latest: tuple[Any, Recipe, dict[Signature, Program]] | None = None

    @cached_property
    def model_weights(self) -> Arrays:
        return {parameter.name: self.source.value(parameter.name) for parameter in self.parameters}

    def in_model_types(self, weights: Arrays) -> Arrays:
        stored = self.source.stored
        return {name: np.asarray(w, numpy_dtype(stored[name].type.dtype), order="C") for name, w in weights.items()}

    def check_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        for name, array in weights.items():
            if name not in self.source.stored:
                raise ModelError(unknown_name("weight", name, self.source.stored))
            if array.shape != (shape := self.source.stored[name].type.shape):
                raise InputError(f"the weight {name!r} has shape {shape} in the model, but got {array.shape}")

    def targets(self, y: Any, argument: str = "y") -> dict[str, Any]:
        names = [head.name for head in self.objective.heads]
        if y is None and names:
            raise InputError(f"the trainer requires {argument} to be passed, but the target {argument} is None")
        if y is not None and not names:
            raise InputError(
                f"got {argument}, but the model has no input 'label'; name the one among "
                f"{list(self.objective.inputs)} that takes it with label_name"
            )
        return by_name(y, names, argument) if names else {}

    def dataset(
        self, X: Any, targets: Mapping[str, Any], classes: Arrays, sample_weight: Any = None, suffix: str = ""
    ) -> Dataset:
        objective = self.objective
        imputes = any(node.op_type == "Imputer" for node in self.source.proto.graph.node)
        columns = feature_columns(X, objective.inputs, f"X{suffix}", allow_nan=imputes)
        for head in objective.heads if targets else ():
            name = f"y{suffix}" if len(targets) == 1 else f"y{suffix}[{head.name!r}]"
            columns[name] = head.column(targets[head.name], classes.get(head.name), name)
        if sample_weight is not None and not objective.has_rows and objective.weight_type is None:
            raise InputError("got sample_weight, but the model has no input for it; name one with sample_weight_name")
        return make_dataset(columns, sample_weight)

    def classes_for(self, targets: Mapping[str, Any]) -> Arrays:
        found = {head.name: head.classes_for(targets.get(head.name)) for head in self.objective.heads}
        return {name: classes for name, classes in found.items() if classes is not None}

    def flat_targets(self, targets: Mapping[str, Any]) -> list[str]:
        shapes = {name: y.shape if hasattr(y, "shape") else as_array(y, "y").shape for name, y in targets.items()}
        return [name for name, shape in shapes.items() if len(shape) == 1]

    def recipe(
        self, chain: Chain, penalty: Any, gradients: str, weights: Arrays
    ) -> tuple[Recipe, dict[Signature, Program]]:
        """The step for these settings and the programs built for it, both kept while the settings last."""
        if penalty is not None and not isinstance(penalty, ElasticLearningPenalty):
            raise InputError(f"learning_penalty must be an ElasticLearningPenalty or None, not {penalty!r}")
        strengths = penalty._strengths() if penalty is not None else (0, 0)
        trained = frozenset(self.model_weights)
        penalised = trained if penalty is None or penalty.weights is None else self._penalised(penalty.weights)
        frozen = {name: array for name, array in weights.items() if name not in trained}
        key = (chain, strengths, penalised, gradients, [(name, id(array)) for name, array in frozen.items()])
        if self._latest is None or self._latest[0] != key:
            constants = {name: constant(array) for name, array in self.in_model_types(frozen).items()}
            own = ElasticLearningPenalty(*strengths) if any(strengths) else None
            recipe = Recipe(self.objective, self.parameters, constants, own, penalised, chain, self.target, sweep.vjp)
            if choice("gradients", gradients, ("ortbridge", "onnxruntime")) == "onnxruntime":
                from .._runtime import ort_gradients

                recipe = replace(recipe, vjp=ort_gradients.vjp, packs=False)
            self._latest = (key, recipe, {})
        return self._latest[1:]

    def _penalised(self, wanted: Any) -> frozenset[str]:
        names = frozenset(select_weights(self.source, wanted)) & frozenset(self.model_weights)
        if not names:
            raise InputError(f"the penalty's weights, {wanted!r}, include none that are trained")
        return names
