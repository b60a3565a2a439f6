"""The user's X, y and sample weights, as columns with a common number of rows."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from .._graph.dims import static_size
from .._graph.types import DOUBLE, Type
from ..errors import InputError
from .columns import Column


@dataclass
class Dataset:
    """`columns` holds the model's inputs, then the targets. `subset` picks rows without copying them."""

    columns: list[Column]
    weights: np.ndarray | None = None
    subset: np.ndarray | None = None

    def __len__(self) -> int:
        return self.columns[0].rows if self.subset is None else len(self.subset)

    @property
    def row_bytes(self) -> int:
        return max(1, sum(column.row_bytes for column in self.columns))

    def order(self) -> np.ndarray:
        return np.arange(len(self), dtype=np.int64) if self.subset is None else self.subset

    def split(self, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
        """The rows to train on, and a random share held out."""
        held = max(1, round(fraction * len(self)))
        if held >= len(self):
            raise InputError(f"early stopping cannot hold out {held} of {len(self)} rows; pass X_val and y_val")
        order = np.random.default_rng(seed).permutation(len(self))
        kept, held_out = (Dataset(self.columns, self.weights, np.sort(rows)) for rows in (order[held:], order[:held]))
        if self.weights is not None and not (self.weights[kept.subset].any() and self.weights[held_out.subset].any()):
            raise InputError("early stopping would leave only rows of weight zero on one side; pass X_val and y_val")
        return kept, held_out


def make_dataset(columns: Mapping[str, Column], sample_weight: Any = None) -> Dataset:
    counts = {name: column.rows for name, column in columns.items()}
    weights = None
    if sample_weight is not None:
        weights = Column(sample_weight, Type(DOUBLE, ("rows",)), "sample_weight").take(slice(None))
        counts["sample_weight"] = len(weights)
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{count} in {name}" for name, count in counts.items())
        raise InputError(f"the data has inconsistent numbers of samples: {listed}")
    if not all(counts.values()):
        raise InputError("the data has 0 rows, but at least 1 is required")
    if weights is not None and (weights.min() < 0 or not weights.any()):
        raise InputError("sample_weight must have no negative weight, and not all weights may be zero")
    return Dataset(list(columns.values()), weights)


def column_names(table: Any) -> list[str] | None:
    """The column names of a DataFrame, if they are all strings."""
    names = list(getattr(table, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def by_name(data: Any, names: Collection[str], argument: str) -> dict[str, Any]:
    """One array for each name, out of a dict, a DataFrame's columns, or a lone array."""
    if isinstance(data, Mapping) and not sparse.issparse(data):  # a DOK matrix is a dict
        keys = {key: key for key in data}
        if unknown := [key for key in data if key not in names]:
            raise InputError(f"{argument} has an entry {unknown[0]!r}, but the model takes {list(names)}")
    elif len(names) == 1:
        return dict.fromkeys(names, data)
    elif columns := column_names(data):
        # skl2onnx turns column names into identifiers.
        keys = {re.sub(r"^(?=\d)|\W", "_", column): column for column in columns} | {c: c for c in columns}
    else:
        raise InputError(f"{argument} must be a dict or a DataFrame with {list(names)}, not {type(data).__name__}")
    if missing := [name for name in names if name not in keys]:
        raise InputError(f"{argument} lacks {missing}; it has {list(dict.fromkeys(keys.values()))}")
    return {name: data[keys[name]] for name in names}


def feature_columns(X: Any, inputs: Mapping[str, Type], argument: str, allow_nan: bool) -> dict[str, Column]:
    if len(inputs) == 1:
        ((name, type_),) = inputs.items()
        if name in (column_names(X) or ()) and type_.shape and static_size(type_.shape[1:]) == 1:
            X = {name: X[name]}
    columns = {}
    for name, data in by_name(X, inputs, argument).items():
        described = f"{argument} (input {name!r})"
        shape = inputs[name].shape or ()
        if len(shape) == 2 and static_size(shape[1:]) is None and getattr(data, "ndim", 2) == 1:
            raise InputError(f"{described} is 1-D, which could be one row or one column. Reshape your data to 2-D")
        columns[described] = Column(data, inputs[name], described, allow_nan=allow_nan)
    return columns
