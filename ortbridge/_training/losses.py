"""The loss of each row, and the penalty on the weights.

`add_loss_output` writes these formulas into models of any opset, so they keep to long-lived operators.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import reduce
from typing import Any

from onnx import ModelProto
from sklearn.base import BaseEstimator

from .._graph.builder import op
from .._graph.dims import describe, is_static, static_size
from .._graph.ir import Value
from .._graph.reading import Model
from .._graph.rewriting import assume_shape
from .._graph.source import Source
from .._graph.tensors import cast, cast_like, reduce_sum, reshape, same_shape, widen
from .._graph.tracing import trace
from .._graph.types import DOUBLE, Type
from ..errors import InputError, ModelError
from .settings import choice, number, public


def sum_of_each_row(x: Value) -> Value:
    return x if x.rank == 1 else reduce_sum(x if x.rank == 2 else op.Flatten(x, axis=1), [1])


def aligned(prediction: Value, target: Value) -> tuple[Value, Value]:
    """Both in one shape. They never broadcast: [N] against [N, 1] would compare every row with every other."""
    if same_shape(prediction, target):
        return prediction, target
    if is_static(prediction.type.shape) and is_static(target.type.shape):
        ours, theirs = ([size for size in x.shape[1:] if size != 1] for x in (prediction, target))
        transposed = len(ours) > 1 and len(theirs) > 1 and ours != theirs
        if transposed or static_size(prediction.shape) != static_size(target.shape):
            raise InputError(
                f"for {target.shape[0]} rows the model gives values of shape {describe(prediction.shape)}, "
                f"but y has shape {describe(target.shape)}"
            )
        if prediction.shape[:1] == target.shape[:1]:
            return prediction, reshape(target, list(prediction.shape))
    # skl2onnx, for one, writes several targets as one long column.
    return assume_shape(op.Reshape(prediction, op.Shape(target)), target.shape), target


def softplus(x: Value) -> Value:
    if x.dtype != DOUBLE:
        return op.Softplus(x)
    # The runtime has no float64 kernel. Max, unlike Relu, has the right slope of ½ at zero.
    return op.Max(x, 0) + op.Log(op.Exp(-op.Abs(x)) + 1)


class LearningLoss(BaseEstimator):
    """A loss that is a sum over the differences between prediction and target."""

    def _of_difference(self, d: Value) -> Value:
        raise NotImplementedError

    def _rows(self, prediction: Value, target: Value) -> Value:
        prediction, target = aligned(widen(prediction), target)
        return sum_of_each_row(self._of_difference(prediction - cast_like(target, prediction)))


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
class ElasticLearningLoss(LearningLoss):
    """Σ(l1_weight·|d| + l2_weight·d²) for each row, where d = prediction − target."""

    def __init__(self, l1_weight: float = 0.5, l2_weight: float = 0.5) -> None:
        self.l1_weight = l1_weight
        self.l2_weight = l2_weight

    def _of_difference(self, d: Value) -> Value:
        return _elastic(d, number("l1_weight", self.l1_weight), number("l2_weight", self.l2_weight))


@public
class HuberLearningLoss(LearningLoss):
    """torch's Huber loss, summed over each row: ½d² up to |d| = delta, and linear beyond."""

    def __init__(self, delta: float = 1.0) -> None:
        self.delta = delta

    def _of_difference(self, d: Value) -> Value:
        size = op.Abs(d)
        capped = op.Min(size, number("delta", self.delta, positive=True))
        return capped * (size - capped * 0.5)


@public
class NegLogLearningLoss(LearningLoss):
    """Binary, multi-class or multi-label cross-entropy, computed from the logits.

    Args:
        from_logits: None finds the logits behind the Sigmoid or Softmax that makes the output, or takes the
            output of a linear layer as they are. True says that the output holds logits, and False that it
            holds probabilities, however they are made.
    """

    def __init__(self, from_logits: bool | None = None) -> None:
        self.from_logits = from_logits


@public
class ElasticLearningPenalty(BaseEstimator):
    """l1·Σ|w| + l2·Σw², added to the summed loss of each batch.

    Args:
        weights: names or glob patterns of the weights to penalise; by default all that are trained.
    """

    def __init__(self, l1: float = 0.0, l2: float = 0.0, *, weights: Iterable[str] | str | None = None) -> None:
        self.l1 = l1
        self.l2 = l2
        self.weights = weights

    def _strengths(self) -> tuple[float, float]:
        return number("l1", self.l1), number("l2", self.l2)

    def _of(self, weight: Value) -> Value:
        return op.ReduceSum(_elastic(widen(weight), *self._strengths()), keepdims=0)


def _elastic(x: Value, l1: float, l2: float) -> Value:
    terms = ([op.Abs(x) * l1] if l1 else []) + ([x * x * l2] if l2 or not l1 else [])
    return reduce(op.Add, terms)


class GraphLoss(LearningLoss):
    """The user's own loss: an ONNX model from (prediction, target) to the loss of each row."""

    def __init__(self, model: Model) -> None:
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
        arguments = zip(self.source.inputs.items(), (prediction, target), strict=True)
        given = {name: cast(value, type_.dtype) for (name, type_), value in arguments}
        if is_static(prediction.type.shape) and static_size(prediction.shape) == static_size(target.shape):
            given = dict(zip(given, aligned(*given.values()), strict=True))
        loss = trace(self.source, given)[self.source.output_names[0]]
        rows = target.shape[0]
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
