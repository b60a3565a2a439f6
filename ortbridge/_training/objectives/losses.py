"""The loss of each row, and the penalty on the weights.

`add_loss_output` writes these formulas into models of any opset, so they keep to long-lived operators.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from functools import reduce
from numbers import Integral
from typing import Any

from onnx import ModelProto
from sklearn.base import BaseEstimator

from ..._ir.axes import follow
from ..._ir.builder import op
from ..._ir.dims import describe, static_size
from ..._ir.graph import Value
from ..._ir.tensors import cast, cast_like, widen
from ..._ir.types import Type
from ..._model.reading import ModelLike
from ..._model.source import Source
from ..._tracing.tracer import trace
from ...errors import InputError, ModelError
from ..settings import choice, number, public
from .alignment import aligned, sum_of_each_row
from .cross_entropy import CrossEntropy
from .rows import RowAxis


class LearningLoss(BaseEstimator):
    """A loss that is a sum over the differences between prediction and target."""

    def _of_difference(self, d: Value) -> Value:
        raise NotImplementedError

    def _rows(self, prediction: Value, target: Value) -> Value:
        prediction = widen(prediction)
        return sum_of_each_row(self._of_difference(prediction - cast_like(aligned(target, prediction), prediction)))


@public
class SquareLearningLoss(LearningLoss):
    """½Σd² for each row, where d = prediction − target: scikit-learn's convention."""

    def _of_difference(self, d: Value) -> Value:
        return d * d * 0.5


@public
class AbsoluteLearningLoss(LearningLoss):
    """Σ|d| for each row, where d = prediction − target."""

    def _of_difference(self, d: Value) -> Value:
        return op.Abs(d)


@public
@dataclass(eq=False, repr=False)
class ElasticLearningLoss(LearningLoss):
    """Σ(l1_weight·|d| + l2_weight·d²) for each row, where d = prediction − target."""

    l1_weight: float = 0.5
    l2_weight: float = 0.5

    def _of_difference(self, d: Value) -> Value:
        return _elastic(d, number("l1_weight", self.l1_weight), number("l2_weight", self.l2_weight))


@public
@dataclass(eq=False, repr=False)
class HuberLearningLoss(LearningLoss):
    """torch's Huber loss, summed over each row: ½d² up to |d| = delta, and linear beyond."""

    delta: float = 1.0

    def _of_difference(self, d: Value) -> Value:
        size = op.Abs(d)
        capped = op.Min(size, number("delta", self.delta, positive=True))
        return capped * (size - capped * 0.5)


@public
@dataclass(eq=False, repr=False)
class NegLogLearningLoss(LearningLoss):
    """Binary, multi-class or multi-label cross-entropy, computed from the logits.

    Args:
        from_logits: None finds the logits behind the Sigmoid or Softmax that makes the output, or takes the
            output of a linear layer as they are. True says that the output holds logits, and False that it
            holds probabilities, however they are made.
        axis: the output's axis of classes; by default it is read from the graph.
        ignore_index: a label that adds nothing. The loss is then a mean over the other labels, as in torch.
        label_smoothing: the share of each target that is spread evenly over all classes.
    """

    from_logits: bool | None = None
    _: KW_ONLY
    axis: int | None = None
    ignore_index: int | None = None
    label_smoothing: float = 0.0

    def _reading(self) -> tuple[bool | str | None, int | None]:
        """How to read the output: whether it holds logits, and the axis of its classes."""
        return choice("from_logits", self.from_logits, (None, True, False)), _integer("axis", self.axis)

    def _formula(self) -> CrossEntropy:
        if (smoothing := number("label_smoothing", self.label_smoothing)) > 1:
            raise InputError(f"label_smoothing must lie between 0 and 1, not {smoothing}")
        return CrossEntropy(_integer("ignore_index", self.ignore_index), smoothing)


class NextTokenLoss(NegLogLearningLoss):
    """The loss named "next_token": the scores at each position are compared with the next position's label."""

    def __init__(self, *, ignore_index: int = -100, label_smoothing: float = 0.0) -> None:
        super().__init__(axis=-1, ignore_index=ignore_index, label_smoothing=label_smoothing)

    def _reading(self) -> tuple[bool | str | None, int | None]:
        return "else", -1

    def _formula(self) -> CrossEntropy:
        if self.ignore_index is None:
            raise InputError("the next-token loss needs an ignore_index")
        return super()._formula()._replace(shifts=True)


def _integer(name: str, value: Any) -> int | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise InputError(f"{name} must be a whole number or None, not {value!r}")
    return None if value is None else int(value)


@public
@dataclass(eq=False, repr=False)
class ElasticLearningPenalty(BaseEstimator):
    """l1·Σ|w| + l2·Σw², added to the summed loss of each batch.

    Args:
        weights: names or glob patterns of the weights to penalise; by default all that are trained.
    """

    l1: float = 0.0
    l2: float = 0.0
    _: KW_ONLY
    weights: Iterable[str] | str | None = None

    def _strengths(self) -> tuple[float, float]:
        return number("l1", self.l1), number("l2", self.l2)

    def _of(self, weight: Value) -> Value:
        return op.ReduceSum(_elastic(widen(weight), *self._strengths()), keepdims=0)


def _elastic(x: Value, l1: float, l2: float) -> Value:
    terms = ([op.Abs(x) * l1] if l1 else []) + ([x * x * l2] if l2 or not l1 else [])
    return reduce(op.Add, terms)


class GraphLoss(LearningLoss):
    """The user's own loss: an ONNX model from (prediction, target) to the loss of each row."""

    def __init__(self, model: ModelLike) -> None:
        self.source = Source.load(model)
        if len(self.source.inputs) != 2 or len(self.source.output_names) != 1:
            raise ModelError(
                "a loss graph has two inputs, the prediction and the target, and one output, but this one has "
                f"inputs {list(self.source.inputs)} and outputs {self.source.output_names}"
            )

    @property
    def target_type(self) -> Type:
        return list(self.source.inputs.values())[1]

    def _rows(self, prediction: Value, target: Value) -> Value:
        if static_size(prediction.shape) == static_size(target.shape) is not None:
            target = aligned(target, prediction)
        arguments = zip(self.source.inputs.items(), (prediction, target), strict=True)
        given = {name: cast(value, type_.dtype) for (name, type_), value in arguments}
        loss, rows = trace(self.source, given)[self.source.output_names[0]], target.shape[0]
        if rows != 1 and (place := follow([loss], {prediction: 0, target: 0}).place(loss)):
            loss = RowAxis(place, loss.type.shape).first(loss, target)
        if not loss.type.shape or (isinstance(rows, int) and isinstance(loss.shape[0], int) and loss.shape[0] != rows):
            raise ModelError(
                "a loss graph must keep the rows apart, so that they can be weighted, but its output has shape "
                f"{describe(loss.type.shape)}; leave out the sum over the rows"
            )
        return sum_of_each_row(widen(loss))


_BY_NAME: dict[str, tuple[type[LearningLoss], dict[str, float]]] = {
    "half_squared_error": (SquareLearningLoss, {}),
    **dict.fromkeys(("squared_error", "l2"), (ElasticLearningLoss, {"l1_weight": 0.0, "l2_weight": 1.0})),
    **dict.fromkeys(("absolute_error", "l1"), (AbsoluteLearningLoss, {})),
    "elastic": (ElasticLearningLoss, {}),
    "huber": (HuberLearningLoss, {}),
    "log": (NegLogLearningLoss, {}),
    "next_token": (NextTokenLoss, {}),
}


def resolve_loss(setting: Any, **options: Any) -> LearningLoss:
    if isinstance(setting, str):
        cls, fixed = _BY_NAME[choice("the loss", setting, _BY_NAME)]
        if unknown := set(options) - (set() if fixed else set(cls._get_param_names())):
            raise InputError(f"the loss {setting!r} has no option {min(unknown)!r}")
        return cls(**fixed, **options)
    if options:
        raise InputError(f"the option {min(options)!r} goes with a loss's name, not with a loss object")
    if isinstance(setting, LearningLoss):
        return setting
    if isinstance(setting, ModelProto | bytes | os.PathLike):
        return GraphLoss(setting)
    raise InputError(f"a loss is a name, a loss object or an ONNX model, not {setting!r}")
