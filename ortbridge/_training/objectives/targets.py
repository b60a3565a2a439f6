"""What the trainer learns from y: one `Head` for each tensor that is compared with a target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._ir.types import INT64, Type
from ...errors import InputError
from ..data.columns import Column, as_array
from ..data.dataset import Dataset
from ..settings import number

ClassWeights = tuple[tuple[str, tuple[float, ...]], ...]  # for each head, by class number

_SUM_TOLERANCE = 1e-2  # probabilities are often stored with few digits


@dataclass
class Head:
    """`name` is the key in a dict `y`, and `type` that of the target that the graph reads.

    `kind` is "values"; "classes", where the graph reads class numbers, or one-hot rows if `type` is
    not an integer; or "multilabel", where it reads a zero or a one for each entry. Where y gives
    probabilities in place of labels, it has the classes on `class_axis`, and a graph can read them
    if there is a `probability_type`. With `shifts`, each position predicts the next one's label.
    """

    name: str
    type: Type
    kind: str = "values"
    class_count: int = 0
    declared_classes: np.ndarray | None = None
    class_axis: int = -1
    probability_type: Type | None = None
    ignore_index: int | None = None
    shifts: bool = False

    @property
    def numbers_its_classes(self) -> bool:
        """Whether labels must be class numbers: tokens are, and so are labels of which one class is ignored."""
        return self.shifts or (self.ignore_index is not None and 0 <= self.ignore_index < self.class_count)

    def classes_for(self, labels: Any) -> np.ndarray | None:
        """The model's own labels; failing that, the numbers from 0 if `labels` are such, or else `labels`."""
        if self.kind == "values" or self.declared_classes is not None:
            return self.declared_classes
        numbers = np.arange(self.class_count)
        if labels is None or self.kind == "multilabel" or self.numbers_its_classes:
            return numbers
        labels = as_array(labels, "y")
        if self._has_class_axis(labels) or self._are_fractions(labels):
            return numbers
        found = _unique(labels if self.ignore_index is None else labels[labels != self.ignore_index], "y")[0]
        if len(found) == self.class_count:
            return found
        if found.dtype.kind in "biuf" and np.isin(found, numbers).all():
            return numbers
        raise InputError(
            f"the model has {self.class_count} classes, but y has {len(found)} different labels; number them from "
            "0, or give all of them to partial_fit as classes="
        )

    def holds_probabilities(self, y: Any) -> bool:
        """Whether `column` gives probabilities for `y`. One-hot rows are read as the labels that they stand for."""
        return self.probability_type is not None and self._are_fractions(as_array(y, "y"))

    def labels_of(self, y: Any, classes: np.ndarray | None) -> np.ndarray:
        """`y` as labels: the likeliest, where it holds probabilities."""
        labels = as_array(y, "y")
        if self.kind == "classes" and classes is not None and self._has_class_axis(labels):
            return classes[labels.argmax(axis=self.class_axis)]
        if self.kind != "values" and self._are_fractions(labels):
            return (np.arange(2) if classes is None or self.kind != "classes" else classes)[(labels > 0.5) * 1]
        return labels

    def column(self, y: Any, classes: np.ndarray | None, name: str) -> Column:
        if self.kind == "values":
            return Column(y, self.type, name)
        labels = as_array(y, name)
        if self.kind == "classes" and self.type.dtype != INT64:
            assert classes is not None
            if labels.shape[1:] != (len(classes),):
                labels = self._numbered(labels, classes, name).reshape(-1, 1) == np.arange(len(classes))
            return Column(labels, self.type, name)
        type_ = self.type
        if self._are_fractions(labels):
            if self.probability_type is None:
                raise InputError(
                    f"{name} holds continuous values, but this loss reads class labels; a log loss without "
                    "ignore_index takes probabilities, in OrtGradientForwardBackwardOptimizer"
                )
            type_ = self.probability_type
        if self._has_class_axis(labels):
            sums = labels.sum(axis=self.class_axis)
            if not (labels.min(initial=0) >= 0 and np.all(abs(sums - 1) <= _SUM_TOLERANCE)):
                raise InputError(
                    f"{name} has an entry for each of the {self.class_count} classes, so it must hold probabilities, "
                    "which are not negative and sum to 1"
                )
            if type_ is self.type:
                labels = labels.argmax(axis=self.class_axis)
            elif type_.shape is not None and len(type_.shape) < labels.ndim:  # one logit, for the second class
                labels = labels.take(1, axis=self.class_axis)
        elif self.kind == "multilabel":
            allowed = (0, 1) if self.ignore_index is None else (0, 1, self.ignore_index)
            if type_ is self.type and (labels.dtype.kind not in "biuf" or not np.isin(labels, allowed).all()):
                raise InputError(f"{name} must hold a 0, a 1 or a probability for each of the model's sigmoids")
        elif type_ is self.type:
            assert classes is not None
            labels = self._numbered(labels, classes, name)
        return Column(_without_unit_axes(labels, type_), type_, name)

    def _has_class_axis(self, y: np.ndarray) -> bool:
        if self.kind != "classes" or y.dtype.kind not in "biuf" or self.shifts:
            return False
        rank = len(self.type.shape or ()) if self.type.dtype == INT64 else 1
        return y.ndim > max(rank, self.class_axis) and y.shape[self.class_axis] == self.class_count

    def _are_fractions(self, y: np.ndarray) -> bool:
        """Whether `y` gives probabilities, not all of them 0 or 1."""
        if y.dtype.kind != "f" or self.kind == "values" or not y.size:
            return False
        if not (self._has_class_axis(y) or self.kind == "multilabel" or self._is_one_logit):
            return False
        return bool(y.min() >= 0 and y.max() <= 1 and (y % 1).any())

    @property
    def _is_one_logit(self) -> bool:
        return self.probability_type is not None and self.probability_type.shape == self.type.shape

    def _numbered(self, labels: np.ndarray, classes: np.ndarray, name: str) -> np.ndarray:
        """The position of each label in `classes`. Ignored labels stay as they are."""
        is_kept = np.full(labels.shape, True) if self.ignore_index is None else labels != self.ignore_index
        found, positions = _unique(labels[is_kept], name)
        if classes.dtype.kind == found.dtype.kind == "i" and (classes == np.arange(len(classes))).all():
            numbers = {label: label for label in found.tolist() if 0 <= label < len(classes)}  # a vocabulary is large
        else:
            numbers = {label: number for number, label in enumerate(classes.tolist())}
        if unknown := [label for label in found.tolist() if label not in numbers]:
            raise InputError(f"{name} has the label {unknown[0]!r}, but the classes are {_listed(classes)}")
        result = np.full(labels.shape, self.ignore_index or 0, np.int64)
        result[is_kept] = np.array([numbers[label] for label in found.tolist()], np.int64)[positions]
        return result

    def _weighted_labels(self, classes: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.arange(2) if self.kind == "multilabel" else classes[self.name]

    def _balanced(self, column: np.ndarray, count: int, sample_weights: np.ndarray | None) -> np.ndarray:
        """As in scikit-learn: every class gets the same total weight, sample weights included."""
        column = column[:, 1:] if self.shifts else column
        shares = np.broadcast_to(1.0 if sample_weights is None else sample_weights, column.T.shape).T
        if column.dtype.kind == "f" and column.ndim > len(self.type.shape or ()) - (self.type.dtype != INT64):
            totals = np.moveaxis(column * shares, self.class_axis, -1).reshape(-1, count).sum(axis=0)
        elif column.dtype.kind == "f":
            totals = np.array([((1 - column) * shares).sum(), (column * shares).sum()])
        else:
            is_kept = column != self.ignore_index
            totals = np.bincount(column[is_kept], shares[is_kept], minlength=count)
        return totals.sum() / max(1, np.count_nonzero(totals)) / np.where(totals > 0, totals, np.inf)


def _by_output(setting: Any, heads: Sequence[Head]) -> Mapping[str, Any]:
    """From "balanced" or a dict by label; with several classifying outputs, also a dict of those by output name."""
    if setting is None:
        return {}
    if not (classifying := [head.name for head in heads if head.kind != "values"]):
        raise InputError("class_weight needs a classifier")
    if not (isinstance(setting, Mapping) and all(isinstance(own, Mapping | str) for own in setting.values())):
        return dict.fromkeys(classifying, setting)
    if unknown := [name for name in setting if name not in classifying]:
        raise InputError(f"class_weight names the output {unknown[0]!r}, but those with classes are {classifying}")
    return setting


def balanced_weights(
    setting: Any, heads: Sequence[Head], classes: Mapping[str, np.ndarray], data: Dataset
) -> dict[str, list[float]]:
    """What "balanced" comes to on this data, for each output that asks for it."""
    wanted = [name for name, own in _by_output(setting, heads).items() if isinstance(own, str)]
    return {
        head.name: head._balanced(column.take(slice(None)), len(head._weighted_labels(classes)), data.weights).tolist()
        for head, column in zip(heads, data.columns[len(data.columns) - len(heads) :], strict=True)
        if head.name in wanted
    }


def class_weights(
    setting: Any, heads: Sequence[Head], classes: Mapping[str, np.ndarray], balanced: Mapping[str, list[float]]
) -> ClassWeights:
    found, by_name = [], {head.name: head for head in heads}
    for name, own in _by_output(setting, heads).items():
        labels = by_name[name]._weighted_labels(classes)
        if isinstance(own, Mapping):
            known = labels.tolist()
            if unknown := set(own) - set(known):
                raise InputError(f"class_weight has the label {unknown.pop()!r}, but the classes are {_listed(labels)}")
            weights = [number(f"the class weight of {label!r}", own.get(label, 1)) for label in known]
        elif not isinstance(own, str) or own != "balanced":
            raise InputError(f"class_weight must be 'balanced' or a dict from labels to weights, not {own!r}")
        elif name not in balanced:
            raise InputError(
                "class_weight='balanced' needs all of y at once; pass a dict, such as one made with "
                "scikit-learn's compute_class_weight"
            )
        else:
            weights = balanced[name]
        if not any(weights):
            raise InputError("class_weight gives every class the weight 0")
        found.append((name, tuple(weights)))
    return tuple(found)


def _without_unit_axes(y: np.ndarray, wanted: Type) -> np.ndarray:
    """A mask [N, 1, H, W] for labels [N, H, W], for one."""
    if wanted.shape is None or y.ndim <= len(wanted.shape):
        return y
    return y.squeeze(tuple(axis for axis in range(1, y.ndim) if y.shape[axis] == 1)[: y.ndim - len(wanted.shape)])


def _listed(classes: np.ndarray) -> str:
    return str(classes.tolist()) if len(classes) <= 20 else f"{classes[:3].tolist()} to {classes[-1:].tolist()[0]!r}"


def _unique(labels: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    if labels.dtype.kind == "f" and not np.isfinite(labels).all():
        raise InputError(f"{name} contains NaN or infinity")
    if labels.dtype.kind == "f" and (labels % 1).any():
        raise InputError(f"{name} holds continuous values, but a classifier needs class labels or their probabilities")
    try:
        return np.unique(labels.reshape(-1), return_inverse=True)
    except TypeError as error:
        raise InputError(f"{name} has missing labels, or labels of several types") from error
