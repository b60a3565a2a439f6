"""What the trainer learns from y: one `Head` for each tensor that is compared with a target."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._graph.types import INT64, Type
from ..errors import InputError
from .columns import Column, as_array


@dataclass
class Head:
    """`name` is the key in a dict `y`, and `type` that of the target that the graph reads.

    `kind` is "values"; "classes", where the graph reads class numbers, or one-hot rows if `type` is
    not an integer; or "multilabel", where it reads a zero or a one for each column.
    """

    name: str
    type: Type
    kind: str = "values"
    class_count: int = 0
    declared_classes: np.ndarray | None = None

    def classes_for(self, labels: Any) -> np.ndarray | None:
        """The model's own labels; failing that, the numbers from 0 if `labels` are such, or else `labels`."""
        if self.kind == "values" or self.declared_classes is not None:
            return self.declared_classes
        numbers = np.arange(self.class_count)
        if labels is None or self.kind == "multilabel":
            return numbers
        found = _unique(as_array(labels, "y"), "y")[0]
        if len(found) == self.class_count:
            return found
        if found.dtype.kind in "biuf" and np.isin(found, numbers).all():
            return numbers
        raise InputError(
            f"the model has {self.class_count} classes, but y has {len(found)} different labels; number them from "
            "0, or give all of them to partial_fit as classes="
        )

    def column(self, y: Any, classes: np.ndarray | None, name: str) -> Column:
        if self.kind == "values":
            return Column(y, self.type, name)
        labels = as_array(y, name)
        if self.kind == "multilabel":
            if labels.dtype.kind not in "biuf" or not np.isin(labels, (0, 1)).all():
                raise InputError(f"{name} must hold a 0 or a 1 for each of the model's {self.class_count} sigmoids")
            return Column(labels, self.type, name)
        assert classes is not None
        if self.type.dtype == INT64:
            return Column(_numbered(labels, classes, name), self.type, name)
        if labels.shape[1:] != (len(classes),):
            labels = _numbered(labels, classes, name).reshape(-1, 1) == np.arange(len(classes))
        return Column(labels, self.type, name)


def _unique(labels: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    if labels.dtype.kind == "f" and not np.isfinite(labels).all():
        raise InputError(f"{name} contains NaN or infinity")
    if labels.dtype.kind == "f" and (labels % 1).any():
        raise InputError(f"{name} holds continuous values, but a classifier needs class labels")
    try:
        return np.unique(labels.reshape(-1), return_inverse=True)
    except TypeError as error:
        raise InputError(f"{name} has missing labels, or labels of several types") from error


def _numbered(labels: np.ndarray, classes: np.ndarray, name: str) -> np.ndarray:
    found, positions = _unique(labels, name)
    numbers = {label: number for number, label in enumerate(classes.tolist())}
    if unknown := [label for label in found.tolist() if label not in numbers]:
        raise InputError(f"{name} has the label {unknown[0]!r}, but the classes are {classes[:20].tolist()}")
    return np.array([numbers[label] for label in found.tolist()], np.int64)[positions].reshape(labels.shape)
