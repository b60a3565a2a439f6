"""A model joined with its objective, and the sessions that have been built for the two."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping
from functools import cache, cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from ..._autodiff import sweep
from ..._compile.forward import Forward
from ..._compile.memory import frugal
from ..._compile.padding.packing import token_inputs
from ..._ir.graph import constant, placeholder
from ..._ir.traits import CASTS, REARRANGING
from ..._ir.types import numpy_dtype
from ..._model.protos import scopes, unknown_name
from ..._model.source import Source
from ..._model.weights import running_statistics, select_weights
from ..._runtime.session import require_opsets
from ..._runtime.target import Target
from ..._tracing.modes import Mode
from ..._tracing.user_rules import UserRules
from ...errors import InputError, ModelError
from ..data.columns import as_array, column_names
from ..data.dataset import Dataset, by_name, feature_columns, make_dataset, names_held
from ..data.missing import NanProbe
from ..data.streams import Stream
from ..objectives.losses import ElasticLearningPenalty
from ..objectives.objective import Objective
from ..objectives.targets import ClassWeights
from ..step.batch_shapes import BuiltSessions
from ..step.definition import Features, StepDefinition
from ..step.parameters import Arrays, Layout, Parameter, parameters_of
from ..step.updates import Chain
from .evaluation import Evaluator

_MOST_DEFINITIONS = 8


class StepOptions(NamedTuple):
    """The checked settings that a step's graph depends on, beside the problem."""

    chain: Chain
    first_steps: tuple[tuple[str, int], ...]
    rate_per_step: bool
    penalty: tuple[float, float]
    penalised: frozenset[str]
    class_weights: ClassWeights
    mode: Mode
    recompute: bool
    gradients: str


class Problem:
    """Trainers with the same model and settings share one, so it holds nothing of any fit."""

    def __init__(
        self, objective: Objective, weights_to_train: Any, target: Target, rules: UserRules, padding_mask: str | None
    ) -> None:
        self.objective, self.target, self.rules, self.padding_mask = objective, target, rules, padding_mask
        if padding_mask is not None:
            token_inputs(objective.source, padding_mask)
        self.source = source = objective.source
        require_opsets(objective.opsets)
        self.parameters = parameters_of(source, select_weights(source, weights_to_train))
        if not self.parameters:
            raise ModelError("there are no weights to train; name some with weights_to_train")
        if not objective.inputs:
            raise ModelError("the model has no input for X")
        if wrapped := [name for name, type_ in source.inputs.items() if type_.containers]:
            raise ModelError(f"the input {wrapped[0]!r} is not a tensor, so it cannot be split into batches")
        self.evaluator = Evaluator(objective, target, padding_mask)
        trained = [parameter.name for parameter in self.parameters]
        self._nan_probe = NanProbe(source, trained, self.target) if "Imputer" in operators_in(source) else None
        self.built = BuiltSessions()
        self._training_mode = cache(partial(_in_training_mode, source, rules, frozenset(trained)))
        self._definitions = lru_cache(_MOST_DEFINITIONS)(
            partial(_define, self.parameters, target, rules, padding_mask, self._training_mode)
        )
        self._variants: dict[tuple[str, ...], Problem] = {}

    def for_data(self, X: Any) -> Problem:
        """The problem with just those inputs that X holds. The others are filled in, or not needed."""
        names = self.objective.all_inputs
        return self if len(names) < 2 else self.with_inputs(names_held(X, names, "X"))

    def with_inputs(self, names: Collection[str] | None) -> Problem:
        objective = self.objective.with_inputs(names)
        if (key := tuple(objective.inputs)) == tuple(self.objective.inputs):
            return self
        if key not in self._variants:
            variant = copy.copy(self)
            variant.objective, variant._variants = objective, {}
            variant.evaluator = Evaluator(objective, self.target, self.padding_mask)
            self._variants[key] = variant
        return self._variants[key]

    @cached_property
    def model_weights(self) -> Arrays:
        return {parameter.name: self.source.value(parameter.name) for parameter in self.parameters}

    @cached_property
    def may_have_frozen_part(self) -> bool:
        """A quick look, before any tracing: whether a node computes something from the data and nothing trained."""
        source = self.source
        trained, from_data = set(self.model_weights), set(self.objective.all_inputs)
        for node in source.proto.graph.node:
            if not trained.isdisjoint(node.input):
                trained.update(node.output)
            elif not from_data.isdisjoint(node.input):
                if node.op_type not in REARRANGING | CASTS and not trained.intersection(
                    f"{o}.coefficients" for o in node.output
                ):
                    return True
                from_data.update(node.output)
        return False

    def in_model_types(self, weights: Arrays) -> Arrays:
        stored = self.source.stored
        return {name: np.asarray(w, numpy_dtype(stored[name].type.dtype), order="C") for name, w in weights.items()}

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
        self,
        X: Any,
        targets: Mapping[str, Any],
        classes: Arrays,
        sample_weight: Any = None,
        suffix: str = "",
        is_whole: bool = False,
    ) -> Dataset:
        """With `is_whole` it is one batch of a stream."""
        objective = self.objective
        columns = feature_columns(X, objective.inputs, f"X{suffix}", allow_nan=self._nan_probe is not None)
        if self._nan_probe is not None:
            self._nan_probe.check(
                dict(zip(objective.inputs, columns.values(), strict=True)), column_names(X), f"X{suffix}"
            )
        for head in objective.heads if targets else ():
            name = f"y{suffix}" if len(targets) == 1 else f"y{suffix}[{head.name!r}]"
            columns[name] = head.column(targets[head.name], classes.get(head.name), name)
        if sample_weight is not None and not objective.has_rows and objective.weight_type is None:
            raise InputError("got sample_weight, but the model has no input for it; name one with sample_weight_name")
        counted = list(columns)[len(objective.inputs) :] if objective.has_rows and targets else list(columns)[:1]
        return make_dataset(columns, sample_weight, counted if is_whole else None)

    def classes_for(self, targets: Mapping[str, Any]) -> Arrays:
        found = {head.name: head.classes_for(targets.get(head.name)) for head in self.objective.heads}
        return {name: classes for name, classes in found.items() if classes is not None}

    def flat_targets(self, targets: Mapping[str, Any]) -> list[str]:
        shapes = {name: y.shape if hasattr(y, "shape") else as_array(y, "y").shape for name, y in targets.items()}
        return [name for name, shape in shapes.items() if len(shape) == 1]

    def stream(self, given: Any, argument: str, batch_size: int, order_of: Callable[[int, int], np.ndarray]) -> Stream:
        heads = [head.name for head in self.objective.heads]
        return Stream(given, argument, self.objective.all_inputs, heads, batch_size, order_of)

    def definition(self, options: StepOptions, weights: Arrays, features: Features | None = None) -> StepDefinition:
        """The same object as long as the options last, since sessions are kept by it."""
        moved = {*self.model_weights, *self.moved_statistics(options.mode)}
        frozen = _SameArrays({name: array for name, array in weights.items() if name not in moved})
        return self._definitions(self.objective, options, frozen, features)

    def moved_statistics(self, mode: Mode) -> list[str]:
        return self._training_mode(mode)[1]

    def trained_among(self, wanted: Any, setting: str) -> frozenset[str]:
        names = frozenset(select_weights(self.source, wanted)) & frozenset(self.model_weights)
        if not names:
            raise InputError(f"{setting}, {wanted!r}, names no weight that is trained")
        return names


def check_weights(source: Source, weights: Mapping[str, np.ndarray]) -> None:
    for name, array in weights.items():
        if name not in source.stored:
            raise ModelError(unknown_name("weight", name, source.stored))
        if array.shape != (shape := source.stored[name].type.shape):
            raise InputError(f"the weight {name!r} has shape {shape} in the model, but got {array.shape}")


class _SameArrays(dict[str, np.ndarray]):
    """Equal only to a dict of the very same arrays."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __eq__(self, other: Any) -> bool:
        return list(self) == list(other) and all(array is other[name] for name, array in self.items())


def _define(
    parameters: list[Parameter],
    target: Target,
    rules: UserRules,
    padding_mask: str | None,
    training_mode: Callable[[Mode], tuple[int, list[str]]],
    objective: Objective,
    options: StepOptions,
    frozen: Arrays,
    features: Features | None,
) -> StepDefinition:
    source, vjp = objective.source, frugal(sweep.vjp, target, options.recompute)
    forward = Forward(source, options.mode, rules, padding_mask)
    masks, statistics = training_mode(options.mode)
    if options.gradients == "onnxruntime":
        from ..._runtime import ort_gradients

        objective, vjp = copy.copy(objective), ort_gradients.vjp
        objective.may_loop = False
    return StepDefinition(
        objective,
        forward,
        parameters,
        Layout(parameters_of(source, statistics), packed=True),
        masks,
        {name: constant(source.cast_for(name, array, copy=False)) for name, array in frozen.items()},
        ElasticLearningPenalty(*options.penalty) if any(options.penalty) else None,
        options.penalised,
        options.chain,
        dict(options.first_steps),
        options.rate_per_step,
        options.class_weights,
        features,
        target,
        vjp,
        packs=options.gradients != "onnxruntime",
        needs_shapes=options.gradients == "onnxruntime",
    )


def _in_training_mode(source: Source, rules: UserRules, trained: Collection[str], mode: Mode) -> tuple[int, list[str]]:
    """The number of Dropout masks, and the running statistics that a step moves."""
    if not {"BatchNormalization", "Dropout"} & operators_in(source):
        return 0, []
    given = {name: placeholder(source.stored[name].type) for name in running_statistics(source) if name not in trained}
    traced = Forward(source, mode, rules)(given)
    return traced.masks, list(dict.fromkeys(statistic.name for statistic in traced.statistics))


def operators_in(source: Source) -> set[str]:
    return {node.op_type for scope in scopes(source.proto) for node in scope.node}
