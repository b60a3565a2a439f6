"""Cross-entropy from logits, for class numbers and for probabilities, and what a classifier predicts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._ir.builder import like, literal, op
from ..._ir.checks import zero_if_all
from ..._ir.dims import describe
from ..._ir.graph import Origin, Value
from ..._ir.rewriting import assume_shape
from ..._ir.tensors import cast, cast_like, full, keep_where, move_axis, narrow, squeeze
from ..._ir.types import DOUBLE, INT64
from ...errors import InputError, ModelError
from .alignment import aligned, sum_of_each_row

_LABEL_CHECK = Origin("every label must be one of the classes", "Check", "loss")


def softplus(x: Value) -> Value:
    if x.dtype != DOUBLE:
        return op.Softplus(x)
    # The runtime has no float64 kernel. Max, unlike Relu, has the right slope of ½ at zero.
    return op.Max(x, 0) + op.Log(op.Exp(-op.Abs(x)) + 1)


class Logits(NamedTuple):
    """Classes lie along the last axis, unless every entry is an `independent` yes or no.

    With `one_vs_rest`, the sigmoids of the classes are scaled to sum to one.
    """

    value: Value
    independent: bool
    one_vs_rest: bool = False

    @property
    def is_single(self) -> bool:
        """Whether one logit decides between two classes."""
        return self.value.rank == 1 or self.value.shape[-1] == 1

    @property
    def width(self) -> int:
        width = 1 if self.is_single else self.value.shape[-1]
        if not isinstance(width, int):
            raise ModelError("the number of classes cannot be read from the model")
        return width

    @property
    def for_softmax(self) -> Value:
        return -softplus(-self.value) if self.one_vs_rest else self.value

    def _column(self) -> Value:
        return op.Unsqueeze(self.value, [1]) if self.value.rank == 1 else self.value

    def probabilities(self) -> Value:
        if not self.independent:
            return op.Softmax(self.for_softmax, axis=self.value.rank - 1)
        yes = op.Sigmoid(self._column())
        return op.Concat(1 - yes, yes, axis=yes.rank - 1) if self.is_single else yes

    def log_probabilities(self) -> Value:
        if not self.independent:
            return op.LogSoftmax(self.for_softmax, axis=self.value.rank - 1)
        z = self._column()
        return -softplus(op.Concat(z, -z, axis=z.rank - 1) if self.is_single else -z)

    def decisions(self) -> Value:
        """The logits; for two classes, as in scikit-learn, the one log-odds of the second."""
        last = self.value.rank - 1
        if self.is_single:
            return squeeze(self.value, [last] * (last > 0))
        if self.independent or self.width > 2:
            return self.value
        z = self.for_softmax
        return op.Gather(z, 1, axis=last) - op.Gather(z, 0, axis=last)


class RowLosses(NamedTuple):
    """The mean loss is Σ rows / Σ counts. Without `counts`, each row counts once."""

    rows: Value
    counts: Value | None = None


class CrossEntropy(NamedTuple):
    """With `shifts`, position t of the logits is compared with label t + 1."""

    ignore_index: int | None = None
    smoothing: float = 0.0
    shifts: bool = False
    class_weights: Sequence[float] | None = None
    checks_labels: bool = False  # in the graph, where nobody has before

    def __call__(self, logits: Logits, target: Value, class_axis: int = -1) -> RowLosses:
        """`class_axis` is where probabilities have their classes, if the target holds those."""
        if logits.independent:
            return self._of_sigmoids(logits.value, target)
        z, width, last = logits.for_softmax, logits.width, logits.value.rank - 1
        if target.is_float:
            if self.shifts or self.ignore_index is not None:
                raise InputError("a loss that ignores or shifts labels needs class numbers, not floats")
            target = move_axis(target, class_axis, -1) if target.rank > 2 else target
            shares = cast_like(aligned(target, z, "the model gives class scores"), z)
            counts = (
                None if self.class_weights is None else op.ReduceSum(shares * self.class_weights, [last], keepdims=0)
            )
        else:
            positions = assume_shape(full(z.dims()[:-1], 0, z.dtype), z.shape[:-1])
            labels, counts = self.labels_at(positions, target, width)
            chosen = op.Equal(op.Unsqueeze(labels, [last]), literal(np.arange(width, dtype=np.int64)))
            if not self.smoothing:
                # A product would turn the -inf of a class that is ruled out into NaN.
                picked = keep_where(chosen, op.LogSoftmax(z, axis=last))
                return self.summed(picked * (-1 if counts is None else -op.Unsqueeze(counts, [last])), counts)
            shares = cast_like(chosen, z)
        if self.smoothing:
            shares = shares * (1 - self.smoothing) + self.smoothing / width
        if self.class_weights is not None:
            shares = shares * self.class_weights
        if self.ignore_index is not None:
            shares = keep_where(op.Unsqueeze(~op.Equal(labels, self.ignore_index), [last]), shares)
        return self.summed(keep_where(shares > 0, op.LogSoftmax(z, axis=last)) * -shares, counts)

    def labels_at(self, positions: Value, target: Value, width: int) -> tuple[Value, Value | None]:
        """The class number for each of `positions`, and how much each counts, in their type; None if all count once."""
        labels = aligned(cast(target, INT64), positions, "the model's class scores need labels")
        if self.shifts:
            if labels.rank != 2:
                raise ModelError(
                    f"the next-token loss needs scores for [rows, tokens], but these are for {describe(labels.shape)}"
                )
            last = op.Expand(like(self.ignore_index, labels), [labels.dim(0), 1])
            labels = assume_shape(op.Concat(narrow(labels, 1, 1), last, axis=1), labels.shape)
        is_kept = None if self.ignore_index is None else ~op.Equal(labels, self.ignore_index)
        if self.checks_labels:
            is_class = (labels >= 0) & (labels < width)
            labels = labels + zero_if_all(is_class if is_kept is None else is_class | ~is_kept, _LABEL_CHECK)
        counts = None if is_kept is None else cast_like(is_kept, positions)
        if self.class_weights is not None:
            weights = op.Gather(
                like(self.class_weights, positions), labels if is_kept is None else keep_where(is_kept, labels)
            )
            counts = weights if counts is None else weights * counts
        return labels, counts

    def _of_sigmoids(self, z: Value, target: Value) -> RowLosses:
        if self.shifts:
            raise ModelError("the next-token loss needs a score for each token of a vocabulary, not sigmoids")
        target = aligned(target, z)
        truth, counts = cast_like(target, z), None
        if self.ignore_index is not None:
            is_kept = ~op.Equal(target, self.ignore_index)
            z, truth, counts = keep_where(is_kept, z), keep_where(is_kept, truth), cast_like(is_kept, z)
        if self.checks_labels:
            truth = truth + cast_like(zero_if_all((truth >= 0) & (truth <= 1), _LABEL_CHECK), truth)
        yes = truth * (1 - self.smoothing) + self.smoothing / 2 if self.smoothing else truth
        losses, factor = softplus(z), counts
        if self.class_weights is not None:
            for_no, for_yes = self.class_weights
            losses, yes = losses * (yes * (for_yes - for_no) + for_no), yes * for_yes
            weights = truth * (for_yes - for_no) + for_no
            counts = weights if counts is None else weights * counts
        losses = losses - keep_where(yes > 0, z) * yes
        return self.summed(losses if factor is None else losses * factor, counts)

    def summed(self, losses: Value, counts: Value | None) -> RowLosses:
        """From the loss and the count of each position. Unless labels may be ignored, a row counts their mean."""
        if counts is None:
            return RowLosses(sum_of_each_row(losses))
        total = sum_of_each_row(counts)
        if self.ignore_index is None and counts.rank > 1:
            total = total / cast_like(op.Size(counts) // op.Size(total), total)
        return RowLosses(sum_of_each_row(losses), total)
