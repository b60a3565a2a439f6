"""What a trainer minimises: a plain model with loss objects, or a graph that ends in its own loss."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np

from ..._compile.forward import Forward
from ..._ir.builder import like, op
from ..._ir.dims import describe, static_size
from ..._ir.graph import Value, building, placeholder
from ..._ir.tensors import cast, cast_like, full_like, keep_where, reshape, scalar, widen
from ..._ir.types import FLOATS, INT64, Type, type_from_proto
from ..._model.protos import unknown_name
from ..._model.source import Source
from ..._tracing.tracer import look_up
from ...errors import InputError, ModelError
from ..settings import choice, number
from .base import CLASS_OUTPUTS, LOSS, Losses, Objective, Tracer
from .chunks import in_chunks
from .classification import declared_classes
from .cross_entropy import Logits, RowLosses
from .losses import GraphLoss, LearningLoss, NegLogLearningLoss, NextTokenLoss, resolve_loss
from .reading import default_output, float_tensor, probabilities_axis, scores_of
from .rows import Tensors, fixed_rows
from .targets import ClassWeights, Head


def _mean(losses: RowLosses, weights: Value | None = None) -> tuple[Value, Value]:
    """The inverse of the weighted count, or 0 if nothing counts; and that count were every row to count once."""
    rows, counts = losses
    weights = None if weights is None else cast_like(weights, rows)
    plain = cast_like(scalar(rows.dim(0)), rows) if weights is None else op.ReduceSum(weights, keepdims=0)
    total = plain if counts is None else op.ReduceSum(counts if weights is None else counts * weights, keepdims=0)
    return keep_where(total > 0, 1 / total), plain


class ChosenLosses(Objective):
    """A plain model, with losses for one or more of its outputs. Making it traces nothing."""

    def __init__(self, source: Source, setting: Any) -> None:
        super().__init__(source)
        self.inputs = self.all_inputs = source.inputs
        if not isinstance(setting, Mapping):
            classifies = isinstance(_terms(setting)[0][0], NegLogLearningLoss)
            setting = {default_output(source, "with a dict {output name: loss}", classifies): setting}
        if not setting:
            raise InputError("learning_loss names no output")
        self._terms = {name: _terms(losses) for name, losses in setting.items()}
        self.names = list(self._terms)
        self._all = [loss for terms in self._terms.values() for loss, _ in terms]
        for other in (loss.source for loss in self._all if isinstance(loss, GraphLoss)):
            self.opsets = other.opsets | self.opsets | {"": max(self.opsets[""], other.opsets[""])}
        self.hides_outputs = any(isinstance(loss, NextTokenLoss) for loss in self._all)
        for name, terms in self._terms.items():
            logs = [loss for loss, _ in terms if isinstance(loss, NegLogLearningLoss)]
            ways = {(log._reading(), log._formula()._replace(smoothing=0)) for log in logs}
            if logs and (len(logs) < len(terms) or len(ways) > 1):
                raise InputError(f"the log loss of {name!r} reads class labels, so no other loss can share its target")

    @cached_property
    def heads(self) -> list[Head]:  # type: ignore[override]
        return [self._head(name) for name in self._terms]

    def wanted(self, tensors: Tensors) -> list[Value]:
        return [look_up(tensors, name) for name in self._terms]

    def _log_loss(self, name: str) -> NegLogLearningLoss | None:
        return loss if isinstance(loss := self._terms[name][0][0], NegLogLearningLoss) else None

    def _head(self, name: str) -> Head:
        if log := self._log_loss(name):
            return self._reading(name, log).classifier_head(name, self._file, name)
        classes = declared_classes(self._file, name)
        declared = {item.name: type_from_proto(item.type).dtype for item in self._file.proto.graph.output}
        dtype = declared[name] if declared.get(name) in FLOATS else self._reading(name, None).type.dtype
        own = [loss.target_type for loss, _ in self._terms[name] if isinstance(loss, GraphLoss)]
        type_ = own[0] if own else widen(placeholder(Type(dtype))).type
        return Head(name, type_) if classes is None else Head(name, type_, "classes", len(classes), classes)

    def target_types(self, soft: Collection[str] = ()) -> list[Type]:
        return [
            type_.with_shape(type_.shape or self._reading(head.name, None).row_type.shape)
            for head, type_ in zip(self.heads, super().target_types(soft), strict=True)
        ]

    def has_counts(self, class_weights: ClassWeights = ()) -> bool:
        return len(self._terms) == 1 and super().has_counts(class_weights)

    def can_accumulate(self, class_weights: ClassWeights = ()) -> bool:
        return len(self._terms) == 1 or not super().has_counts(class_weights)

    def losses(
        self,
        given: Tensors,
        targets: Sequence[Value],
        weights: Value | None,
        class_weights: ClassWeights,
        tracer: Tracer,
    ) -> Losses:
        parts = self._parts(given, targets, class_weights, tracer)
        if len(parts) == 1:
            return Losses(parts[0].rows, counts=parts[0].counts)
        with building(origin=LOSS):
            # Each output has a count of its own, so each is brought to the count of the rows.
            return Losses(_sum([p.rows if p.counts is None else p.rows * op.Mul(*_mean(p, weights)) for p in parts]))

    def parts(
        self, given: Tensors, targets: Sequence[Value], class_weights: ClassWeights, tracer: Tracer
    ) -> list[RowLosses]:
        parts = self._parts(given, targets, class_weights, tracer)
        return [part._replace(counts=full_like(part.rows, 1)) if part.counts is None else part for part in parts]

    def _parts(
        self, given: Tensors, targets: Sequence[Value], class_weights: ClassWeights, tracer: Tracer
    ) -> list[RowLosses]:
        tensors, parts = self._traced(given, targets[0], tracer), []
        with building(origin=LOSS):
            for name, target in zip(self._terms, targets, strict=True):
                reading, by_class = self._reading(name, self._log_loss(name), given), dict(class_weights).get(name)
                if reading.loss is not None:
                    logits = reading.logits(tensors, target)
                    parts.append(
                        self._of_logits(
                            name, logits, target, reading.class_axis, chunks=self.may_loop, class_weights=by_class
                        )
                    )
                    continue
                part = self._of_values(name, reading.values(tensors, target), target)
                if by_class is not None:
                    counts = _weights_of_one_hot(target, by_class, part.rows)
                    part = RowLosses(part.rows * counts, counts)
                parts.append(part)
        return parts

    def mean(self, tensors: Tensors, labels: Sequence[Value]) -> Value:
        """The mean loss, for a label for each of `names` that is laid out as that tensor is, and not yet checked."""
        inputs, means = [tensors[name] for name in self._file.inputs if name in tensors], []
        with building(origin=LOSS):
            for name, target in zip(self._terms, labels, strict=True):
                if (log := self._log_loss(name)) is None:
                    part = self._of_values(name, float_tensor(tensors, name), target)
                else:
                    scores = scores_of(self._file, tensors, name, log)
                    classes = scores.class_axis(scores.value, name, inputs, log._reading()[1])
                    logits, axis = scores.logits(scores.value, classes), probabilities_axis(scores.value, classes)
                    options: dict[str, Any] = {"checks_labels": True}
                    if (
                        log.ignore_index is None
                        and not target.is_float
                        and (logits.is_single or not logits.independent)
                    ):
                        options["ignore_index"] = -100  # these are torch's labels
                    part = self._of_logits(name, logits, target, axis, chunks=self.hides_outputs, **options)
                means.append(op.ReduceSum(part.rows, keepdims=0) * _mean(part)[0])
            return _sum(means)

    def _of_values(self, name: str, values: Value, target: Value) -> RowLosses:
        return RowLosses(_sum([loss._rows(values, target) * factor for loss, factor in self._terms[name]]))

    def _of_logits(
        self, name: str, logits: Logits, target: Value, class_axis: int, *, chunks: bool, **options: Any
    ) -> RowLosses:
        terms: list[Any] = self._terms[name]
        formulas = [loss._formula()._replace(**options) for loss, _ in terms]
        parts = [(chunks and in_chunks(f, logits, target)) or f(logits, target, class_axis) for f in formulas]
        return RowLosses(_sum([part.rows * term[1] for part, term in zip(parts, terms, strict=True)]), parts[0].counts)

    def predictions(self, given: Tensors, kind: str, tracer: Tracer) -> list[Value]:
        batch = given[next(iter(self.inputs))]
        tensors, results = self._traced(given, batch, tracer), []
        for head in self.heads:
            log = self._log_loss(head.name)
            if log is None and head.kind != "values" and kind != "probabilities":
                log = NegLogLearningLoss()
            reading = self._reading(head.name, log, given)
            results.append(
                CLASS_OUTPUTS[kind](reading.logits(tensors, batch)) if log else reading.values(tensors, batch)
            )
        return results


def _weights_of_one_hot(target: Value, by_class: Sequence[float], peer: Value) -> Value:
    return op.ReduceSum(cast_like(target, peer) * by_class, [1], keepdims=0)


def _sum(terms: Sequence[Value]) -> Value:
    return reduce(lambda a, b: a + cast_like(b, a), terms)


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
        self.all_inputs = self.inputs
        self.heads = [self._head(label_name)] if label_name in source.inputs else []

    def _head(self, name: str) -> Head:
        type_ = self._file.inputs[name]
        if "task" not in self._record:
            return Head(name, type_)
        try:
            task = json.loads(self._record["task"])
            classes = None if task["classes"] is None else np.array(task["classes"])
            options = {key: task[key] for key in ("class_axis", "ignore_index", "shifts") if key in task}
            return Head(name, type_, task["kind"], int(task["class_count"]), classes, **options)
        except (KeyError, TypeError, ValueError) as error:
            raise ModelError(f"the model's metadata entry 'ortbridge.task' is damaged: {error}") from error

    def wanted(self, tensors: Tensors) -> list[Value]:
        names = [self._record[key] for key in ("row_losses", "prediction") if key in self._record]
        return [look_up(tensors, name) for name in names or [self._loss_name]]

    def losses(
        self,
        given: Tensors,
        targets: Sequence[Value],
        weights: Value | None,
        class_weights: ClassWeights,
        tracer: Tracer,
    ) -> Losses:
        batch = next((given[name] for name in self.inputs if name in given), None) if not targets else targets[0]
        given = {**given, **{head.name: target for head, target in zip(self.heads, targets, strict=True)}}
        if self.weight_type is not None and weights is not None:
            trailing = [1] * (len(self.weight_type.shape or (1,)) - 1)
            given[self._weight_name] = cast(reshape(weights, [weights.dim(0), *trailing]), self.weight_type.dtype)
        if batch is not None and not self.has_rows:  # whose inputs need not have equal numbers of rows
            batch = next((given[n] for n, type_ in self.inputs.items() if n in given and fixed_rows({n: type_})), batch)
        tensors = self._traced(given, batch, tracer)
        with building(origin=LOSS):
            if self.has_rows:
                return self._recorded(tensors, targets[0], dict(class_weights).get(self.heads[0].name))
            total = float_tensor(tensors, self._loss_name)
            if self.fixed_rows and self.probe(given).is_grouped and total.type.shape:  # it has come for each row
                total = (op.ReduceMean if self.total_is_mean else op.ReduceSum)(total, [0], keepdims=0)
            if static_size(total.type.shape) not in (1, None):
                raise ModelError(
                    f"the loss {self._loss_name!r} must be one number, not of shape {describe(total.shape)}"
                )
            return Losses(total=total if total.type.shape == () else op.Reshape(total, []))

    def _recorded(self, tensors: Tensors, label: Value, by_class: Sequence[float] | None) -> Losses:
        rows, penalty, counts = (
            float_tensor(tensors, self._record[key]) if key in self._record else None
            for key in ("row_losses", "penalty", "row_counts")
        )
        assert rows is not None
        if by_class is None:
            return Losses(rows, penalty, counts=counts)
        if label.dtype != INT64:
            weights = _weights_of_one_hot(label, by_class, rows)
        elif label.rank == 1:
            weights = op.Gather(like(by_class, rows), label if counts is None else keep_where(counts > 0, label))
        else:
            raise InputError(
                "class_weight cannot reach inside a graph that sums over several labels in each row; use "
                "OrtGradientForwardBackwardOptimizer"
            )
        return Losses(rows * weights, penalty, counts=weights if counts is None else weights * counts)

    def penalty(self, given: Tensors) -> Value | None:
        if "penalty" not in self._record:
            return None
        return float_tensor(Forward(self.source)(given).tensors, self._record["penalty"])

    def predictions(self, given: Tensors, kind: str, tracer: Tracer) -> list[Value]:
        if "prediction" not in self._record:
            raise ModelError(
                "the model does not record which tensor is its prediction, as one from add_loss_output does; "
                "run the model that get_trained_onnx returns"
            )
        batch, name = given[next(iter(self.inputs))], self._record["prediction"]
        tensors = self._traced(given, batch, tracer)
        if kind in self._record:
            return [look_up(tensors, self._record[kind])]
        if self.heads[0].kind == "values" or kind == "probabilities":
            return [self._reading(name, None, given).values(tensors, batch)]
        # The loss is not the log loss, or an earlier version recorded the probabilities alone.
        picks = "one" if self.heads[0].kind == "classes" else "several"
        reading = self._reading(self._record.get("probabilities", name), NegLogLearningLoss(), given, picks)
        return [CLASS_OUTPUTS[kind](reading.logits(tensors, batch))]
