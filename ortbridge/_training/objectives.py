"""What a trainer minimises: a plain model with loss objects, or a graph that ends in its own loss."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from .._graph.builder import op
from .._graph.dims import Shape, describe, fresh_dim, static_size
from .._graph.ir import Origin, Value, building, placeholder
from .._graph.protos import unknown_name
from .._graph.source import Source
from .._graph.tensors import cast, cast_like, reshape, widen
from .._graph.tracing import look_up, trace
from .._graph.types import FLOATS, INT64, UNDEFINED, Type, dtype_name, type_from_proto
from ..errors import InputError, ModelError
from .classification import Logits, declared_classes, find_scores, labelling
from .losses import GraphLoss, LearningLoss, NegLogLearningLoss, resolve_loss
from .settings import choice, number
from .targets import Head

LOSS = Origin("loss", "Loss", "loss")

_PROBE_ROWS = 7


class Losses(NamedTuple):
    """The loss of each row and perhaps a penalty; or, where the rows cannot be told apart, a `total`."""

    rows: Value | None = None
    penalty: Value | None = None
    total: Value | None = None


class Objective:
    """`given` holds the `inputs` and the weights by name; `targets` has a value for each of `heads`."""

    inputs: dict[str, Type]
    heads: list[Head]
    has_rows = True
    total_is_mean = False
    weight_type: Type | None = None  # that of the graph's own input for sample weights, if it has to be fed

    def __init__(self, source: Source) -> None:
        self.source = source
        self.opsets = source.opsets

    def losses(self, given: Mapping[str, Value], targets: Sequence[Value], weights: Value | None) -> Losses:
        raise NotImplementedError

    def predictions(self, given: Mapping[str, Value]) -> list[Value]:
        """For each head, its values or its class probabilities."""
        raise NotImplementedError

    def target_types(self) -> list[Type]:
        """The heads' types, with whatever the model tells about their shapes."""
        return [head.type for head in self.heads]

    @cached_property
    def fixed_rows(self) -> int | None:
        """The batch size that the model declares, if it does."""
        return fixed_rows(self.inputs)


def fixed_rows(inputs: Mapping[str, Type]) -> int | None:
    sizes = [type_.shape[0] for type_ in inputs.values() if type_.shape]
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


class Probe:
    """The model traced for some number of rows, to learn the types of its tensors."""

    def __init__(self, source: Source, stored: Sequence[str] = ()) -> None:
        self.rows = fixed_rows(source.inputs) or _PROBE_ROWS
        types = {n: t.with_shape((self.rows, *t.shape[1:])) if t.shape else t for n, t in source.inputs.items()}
        types |= {name: source.stored[name].type for name in stored}
        self.tensors = trace(source, {name: placeholder(type_, name) for name, type_ in types.items()})

    def batch_shape(self, shape: Shape | None) -> Shape | None:
        """A probed shape, with one leading entry for each of any number of rows."""
        if not shape:
            return None
        size = static_size(shape)
        if size is not None and shape[0] != self.rows and size % self.rows == 0:
            return (fresh_dim(), size // self.rows)
        return (fresh_dim(), *shape[1:])

    def classifier_head(self, name: str, logits: Logits, classes: np.ndarray | None) -> Head:
        shape, width = logits.value.shape, logits.width
        if logits.independent and width > 1:
            return Head(name, Type(INT64, self.batch_shape(shape)), "multilabel", width, classes)
        if classes is not None and len(classes) != max(width, 2):
            raise ModelError(f"the model names {len(classes)} classes, but {name!r} has scores for {max(width, 2)}")
        return Head(name, Type(INT64, self.batch_shape(shape[:-1] or shape)), "classes", max(width, 2), classes)


def default_output(source: Source, how_to_choose: str) -> str:
    """The one output that holds floats. A classifier's label does not."""
    types = {item.name: type_from_proto(item.type).dtype for item in source.proto.graph.output}
    candidates = [name for name, dtype in types.items() if dtype in FLOATS or dtype == UNDEFINED]
    if not candidates:
        raise ModelError(f"none of the model's outputs, {list(types)}, holds floats, so there is nothing to train")
    if len(candidates) > 1:
        raise ModelError(f"the model has several float outputs, {candidates}; choose {how_to_choose}")
    return candidates[0]


def float_tensor(tensors: Mapping[str, Value], name: str) -> Value:
    value = look_up(tensors, name)
    if not value.is_float or not value.is_tensor:
        held = dtype_name(value.dtype) if value.is_tensor else f"a {value.type.containers[0]}"
        raise ModelError(f"a loss needs a float tensor, but {name!r} holds {held}")
    return value


class ChosenLosses(Objective):
    """A plain model, with losses for one or more of its outputs."""

    def __init__(self, source: Source, setting: Any) -> None:
        super().__init__(source)
        self.inputs = source.inputs
        if not isinstance(setting, Mapping):
            setting = {default_output(source, "with learning_loss={output name: loss}"): setting}
        if not setting:
            raise InputError("learning_loss names no output")
        self._terms = {name: _terms(losses) for name, losses in setting.items()}
        own = [loss.source for terms in self._terms.values() for loss, _ in terms if isinstance(loss, GraphLoss)]
        for other in own:
            self.opsets = other.opsets | self.opsets | {"": max(self.opsets[""], other.opsets[""])}
        self.heads = [self._head(name) for name in self._terms]

    @cached_property
    def _probe(self) -> Probe:
        return Probe(self.source)

    def _log_loss(self, name: str) -> NegLogLearningLoss | None:
        return next((loss for loss, _ in self._terms[name] if isinstance(loss, NegLogLearningLoss)), None)

    def _logits(self, tensors: Mapping[str, Value], name: str, loss: NegLogLearningLoss) -> Logits:
        float_tensor(tensors, name)
        from_logits = choice("from_logits", loss.from_logits, (None, True, False))
        return find_scores(self.source, tensors, name, from_logits, labelling(self.source, name)).logits()

    def _head(self, name: str) -> Head:
        classes = declared_classes(self.source, name)
        losses = [loss for loss, _ in self._terms[name]]
        if log := self._log_loss(name):
            if not all(isinstance(loss, NegLogLearningLoss) for loss in losses):
                raise InputError(f"the log loss of {name!r} reads class labels, so no other loss can share its target")
            with building(self.opsets):
                return self._probe.classifier_head(name, self._logits(self._probe.tensors, name, log), classes)
        declared = {item.name: type_from_proto(item.type).dtype for item in self.source.proto.graph.output}
        dtype = declared[name] if declared.get(name) in FLOATS else float_tensor(self._probe.tensors, name).dtype
        type_ = widen(placeholder(Type(dtype))).type
        type_ = next((loss.target_type for loss in losses if isinstance(loss, GraphLoss)), type_)
        return Head(name, type_) if classes is None else Head(name, type_, "classes", len(classes), classes)

    def target_types(self) -> list[Type]:
        shapes = [self._probe.batch_shape(look_up(self._probe.tensors, head.name).type.shape) for head in self.heads]
        return [head.type.with_shape(head.type.shape or shape) for head, shape in zip(self.heads, shapes, strict=True)]

    def losses(self, given: Mapping[str, Value], targets: Sequence[Value], weights: Value | None) -> Losses:
        tensors = trace(self.source, given)
        parts = []
        with building(origin=LOSS):
            for (name, terms), target in zip(self._terms.items(), targets, strict=True):
                for loss, factor in terms:
                    if isinstance(loss, NegLogLearningLoss):
                        rows = self._logits(tensors, name, loss).cross_entropy(target)
                    else:
                        rows = loss._rows(float_tensor(tensors, name), target)
                    parts.append(rows * factor)
            return Losses(reduce(lambda a, b: a + cast_like(b, a), parts))

    def predictions(self, given: Mapping[str, Value]) -> list[Value]:
        tensors = trace(self.source, given)
        return [
            self._logits(tensors, name, log).probabilities()
            if (log := self._log_loss(name))
            else look_up(tensors, name)
            for name in self._terms
        ]


def _terms(setting: Any) -> list[tuple[LearningLoss, float]]:
    """From a loss, a (loss, factor) pair, or a list of either."""
    items = setting if isinstance(setting, list) and setting else [setting]
    pairs = [item if isinstance(item, tuple) and len(item) == 2 else (item, 1) for item in items]
    return [(resolve_loss(loss), number("a loss's factor", factor)) for loss, factor in pairs]


class GraphWithLoss(Objective):
    """A model that computes its loss. `add_loss_output` also records what the parts of that loss are."""

    def __init__(self, source: Source, loss_name: str, label_name: str, weight_name: str, reduction: str) -> None:
        super().__init__(source)
        choice("loss_reduction", reduction, ("sum", "mean"))
        record = {
            entry.key.removeprefix("ortbridge."): entry.value
            for entry in source.proto.metadata_props
            if entry.key.startswith("ortbridge.")
        }
        if loss_name == "loss" and loss_name not in source.output_names:
            loss_name = record.get("loss", loss_name)
        if loss_name not in source.output_names:
            raise ModelError(
                f"{unknown_name('output', loss_name, source.output_names)} (for a model without a loss, use "
                "add_loss_output or OrtGradientForwardBackwardOptimizer)"
            )
        self._loss_name = loss_name
        self._record = record if record.get("loss") == loss_name and "row_losses" in record else {}
        self.has_rows = bool(self._record)
        self.total_is_mean = reduction == "mean"
        if self.has_rows and self.total_is_mean:
            raise InputError("the loss from add_loss_output is a sum, so loss_reduction must be 'sum'")
        if self.has_rows:
            label_name, weight_name = self._record.get("label", label_name), self._record.get("weight", "")
        if label_name not in source.inputs and (label_name != "label" or self.has_rows):
            raise ModelError(unknown_name("input", label_name, source.inputs))
        self._weight_name = weight_name
        self.weight_type = None if self.has_rows else source.inputs.get(weight_name)
        self.inputs = {name: type_ for name, type_ in source.inputs.items() if name not in (label_name, weight_name)}
        self.heads = [self._head(label_name)] if label_name in source.inputs else []

    def _head(self, name: str) -> Head:
        type_ = self.source.inputs[name]
        if "task" not in self._record:
            return Head(name, type_)
        try:
            task = json.loads(self._record["task"])
            classes = None if task["classes"] is None else np.array(task["classes"])
            return Head(name, type_, task["kind"], int(task["class_count"]), classes)
        except (KeyError, TypeError, ValueError) as error:
            raise ModelError(f"the model's metadata entry 'ortbridge.task' is damaged: {error}") from error

    def _trace(self, given: Mapping[str, Value]) -> dict[str, Value]:
        unused = {name: placeholder(type_) for name, type_ in self.source.inputs.items() if name not in given}
        return trace(self.source, {**unused, **given})

    def losses(self, given: Mapping[str, Value], targets: Sequence[Value], weights: Value | None) -> Losses:
        given = {**given, **{head.name: target for head, target in zip(self.heads, targets, strict=True)}}
        if self.weight_type is not None and weights is not None:
            trailing = [1] * (len(self.weight_type.shape or (1,)) - 1)
            given[self._weight_name] = cast(reshape(weights, [weights.dim(0), *trailing]), self.weight_type.dtype)
        tensors = self._trace(given)
        with building(origin=LOSS):
            if self.has_rows:
                penalty = float_tensor(tensors, self._record["penalty"]) if "penalty" in self._record else None
                return Losses(float_tensor(tensors, self._record["row_losses"]), penalty)
            total = float_tensor(tensors, self._loss_name)
            if static_size(total.type.shape) not in (1, None):
                raise ModelError(
                    f"the loss {self._loss_name!r} must be one number, not of shape {describe(total.shape)}"
                )
            return Losses(total=total if total.type.shape == () else op.Reshape(total, []))

    def predictions(self, given: Mapping[str, Value]) -> list[Value]:
        if "prediction" not in self._record:
            raise ModelError(
                "the model does not record which tensor is its prediction, as one from add_loss_output does; "
                "run the model that get_trained_onnx returns"
            )
        return [look_up(self._trace(given), self._record.get("probabilities", self._record["prediction"]))]
