"""One tensor of a model as a loss reads it: rows first and, for a classifier, as logits with the classes last."""

from __future__ import annotations

from typing import NamedTuple

from ..._ir.dims import forget_symbols, fresh_dim
from ..._ir.graph import Value
from ..._ir.tensors import widen
from ..._ir.types import FLOATS, INT64, UNDEFINED, Type, dtype_name, type_from_proto
from ..._model.source import Source
from ..._tracing.tracer import look_up
from ...errors import InputError, ModelError
from .classification import ClassAxis, Scores, declared_classes, find_scores, labelling
from .cross_entropy import Logits
from .losses import NegLogLearningLoss
from .rows import Probe, RowAxis, Tensors
from .targets import Head


def default_output(source: Source, how_to_choose: str, classifies: bool = False) -> str:
    """The one output that holds floats. A classifier's label does not, and a decoder's caches do not count."""
    types = {item.name: type_from_proto(item.type).dtype for item in source.proto.graph.output}
    candidates = [name for name, dtype in types.items() if dtype in FLOATS or dtype == UNDEFINED]
    if not candidates:
        raise ModelError(f"none of the model's outputs, {list(types)}, holds floats, so there is nothing to train")
    if classifies and "logits" in candidates:
        return "logits"
    if len(candidates := [name for name in candidates if not name.startswith("present.")] or candidates) > 1:
        raise ModelError(f"the model has several float outputs, {candidates}; choose {how_to_choose}")
    return candidates[0]


def float_tensor(tensors: Tensors, name: str) -> Value:
    value = look_up(tensors, name)
    if not value.is_float or not value.is_tensor:
        held = dtype_name(value.dtype) if value.is_tensor else f"a {value.type.containers[0]}"
        raise ModelError(f"a loss needs a float tensor, but {name!r} holds {held}")
    return value


def scores_of(
    source: Source, tensors: Tensors, name: str, loss: NegLogLearningLoss, picks: str | None = None
) -> Scores:
    float_tensor(tensors, name)
    return find_scores(source, tensors, name, loss._reading()[0], picks or labelling(source, name))


def probabilities_axis(z: Value, classes: ClassAxis) -> int:
    """Where a target that is shaped as `z` is, without axes of size 1, has the classes."""
    if (place := classes.place) is None:
        return -1
    return 1 + sum(size != 1 for size in (*z.shape[1 : place.axis], place.outer))


class Reading(NamedTuple):
    """What a probe showed of a tensor. It holds for every trace of the model. `loss` is None for plain values."""

    source: Source
    name: str
    rows: RowAxis
    type: Type  # with the rows first
    loss: NegLogLearningLoss | None = None
    picks: str | None = None
    classes: ClassAxis = ClassAxis()
    probed: Logits | None = None
    class_axis: int = -1

    @classmethod
    def of(
        cls, source: Source, probe: Probe, name: str, loss: NegLogLearningLoss | None, picks: str | None = None
    ) -> Reading:
        scores = loss and scores_of(source, probe.tensors, name, loss, picks)
        value = scores.value if scores else float_tensor(probe.tensors, name)
        rows = probe.row_axis(value, name)
        z = value if rows.place is None else rows.first(value, probe.batch)
        if loss is None or scores is None:
            return cls(source, name, rows, z.type)
        classes = scores.class_axis(z, name, probe.inputs, loss._reading()[1])
        logits = scores.logits(z, classes)
        return cls(source, name, rows, z.type, loss, picks, classes, logits, probabilities_axis(z, classes))

    def values(self, tensors: Tensors, batch: Value) -> Value:
        return self.rows.first(float_tensor(tensors, self.name), batch)

    def scores(self, tensors: Tensors) -> Scores:
        assert self.loss is not None
        return scores_of(self.source, tensors, self.name, self.loss, self.picks)

    def logits(self, tensors: Tensors, batch: Value) -> Logits:
        scores = self.scores(tensors)
        return scores.logits(self.rows.first(scores.value, batch), self.classes)

    @property
    def row_type(self) -> Type:
        """For any number of rows."""
        return _for_any_rows(self.type)

    def classifier_head(self, name: str, model: Source, output: str) -> Head:
        """`model` and `output` are where the classes may be named."""
        assert self.loss is not None and self.probed is not None
        logits, formula, classes = self.probed, self.loss._formula(), declared_classes(model, output)
        scores = _for_any_rows(widen(logits.value).type)
        assert scores.shape is not None
        if logits.independent and not logits.is_single:
            width = scores.shape[-1] if isinstance(scores.shape[-1], int) else 2
            head = Head(name, Type(INT64, scores.shape), "multilabel", width, classes, probability_type=scores)
        else:
            count, labels = max(logits.width, 2), scores.shape[:-1] or scores.shape
            if classes is not None and len(classes) != count:
                raise ModelError(f"the model names {len(classes)} classes, but {output!r} has scores for {count}")
            shape = labels if logits.independent else (*labels[: self.class_axis], count, *labels[self.class_axis :])
            head = Head(name, Type(INT64, labels), "classes", count, classes, self.class_axis, scores.with_shape(shape))
        head.ignore_index, head.shifts = formula.ignore_index, formula.shifts
        if head.ignore_index is not None:
            head.probability_type = None
            if head.numbers_its_classes and classes is not None and classes.tolist() != list(range(len(classes))):
                raise InputError(
                    f"ignore_index={head.ignore_index} could be taken for the number of one of the classes "
                    f"{classes[:20].tolist()}; mark the labels to ignore with a negative number"
                )
        return head


def _for_any_rows(type_: Type) -> Type:
    return type_.with_shape(forget_symbols((fresh_dim(), *type_.shape[1:])) if type_.shape else None)
