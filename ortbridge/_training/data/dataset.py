"""The user's X, y and sample weights, as columns with a common number of rows."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from ..._ir.dims import static_size
from ..._ir.types import DOUBLE, Type
from ...errors import InputError
from .columns import Column, column_names

# Chunked files are read this much at a time, and a shuffle mixes that many stretches of the file into each.
_WINDOW_BYTES = 2**26
_STRETCHES_PER_WINDOW = 64


@dataclass
class Dataset:
    """`columns` holds the model's inputs, then the targets. `subset` picks rows without copying them.

    A dataset that `is_whole` is one batch of a stream. Its columns may differ in their rows, and it has `size` rows.
    """

    columns: list[Column]
    weights: np.ndarray | None = None
    subset: np.ndarray | None = None
    size: int | None = None

    @property
    def is_whole(self) -> bool:
        return self.size is not None

    def __len__(self) -> int:
        if self.size is not None:
            return self.size
        return self.columns[0].rows if self.subset is None else len(self.subset)

    @property
    def row_bytes(self) -> int:
        return max(1, sum(column.row_bytes for column in self.columns))

    def order(self) -> np.ndarray:
        return np.arange(len(self), dtype=np.int64) if self.subset is None else self.subset

    def take(self, rows: np.ndarray) -> list[np.ndarray]:
        """Those rows of each column; but all of a whole batch."""
        return [column.take(slice(None) if self.is_whole else rows) for column in self.columns]

    @cached_property
    def _rows_per_window(self) -> int | None:
        is_on_disk = any(column.is_on_disk for column in self.columns)
        return max(1, _WINDOW_BYTES // self.row_bytes) if is_on_disk else None

    def shuffled(self, random: np.random.Generator) -> np.ndarray:
        """A new order. Beyond one window, rows of a chunked file move in stretches, or each would cost a chunk."""
        order, window = self.order(), self._rows_per_window
        if window is None or len(order) <= window:
            return random.permutation(order)
        stretches = np.array_split(order, min(len(order), -(-len(order) // window) * _STRETCHES_PER_WINDOW))
        order = np.concatenate([stretches[number] for number in random.permutation(len(stretches))])
        for start in range(0, len(order), window):
            random.shuffle(order[start : start + window])
        return order

    def windows(self, order: np.ndarray, multiple: int) -> Iterable[tuple[Dataset, np.ndarray]]:
        """Datasets in memory, and the rows of each that make up `order`, in whole multiples up to the last."""
        if (rows := self._rows_per_window) is None or not len(order):
            return [(self, order)]
        size = max(1, rows // multiple) * multiple
        return self._read_ahead([order[start : start + size] for start in range(0, len(order), size)])

    def _read_ahead(self, parts: list[np.ndarray]) -> Iterator[tuple[Dataset, np.ndarray]]:
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(self.take, parts[0])
            for number, rows in enumerate(parts, 1):
                columns = list(map(Column.of_checked, reading.result()))
                if number < len(parts):
                    reading = pool.submit(self.take, parts[number])
                yield Dataset(columns, None if self.weights is None else self.weights[rows]), np.arange(len(rows))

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


def make_dataset(
    columns: Mapping[str, Column], sample_weight: Any = None, counted: Collection[str] | None = None
) -> Dataset:
    """With `counted`, it is one batch of a stream, in which only those columns must agree on the number of rows."""
    counts = {name: column.rows for name, column in columns.items() if counted is None or name in counted}
    weights = None
    if sample_weight is not None:
        weights = Column(sample_weight, Type(DOUBLE, ("rows",)), "sample_weight").take(slice(None))
        counts["sample_weight"] = len(weights)
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{count} in {name}" for name, count in counts.items())
        raise InputError(f"the data has inconsistent numbers of samples: {listed}")
    if not all(counts.values()):
        raise InputError("the data has 0 rows, but at least 1 is required")
    if weights is not None and (weights.min() < 0 or not (weights.any() or counted)):
        raise InputError("sample_weight must have no negative weight, and not all weights may be zero")
    return Dataset(list(columns.values()), weights, size=None if counted is None else next(iter(counts.values())))


def _by_input_name(columns: list[str]) -> dict[str, str]:
    # skl2onnx turns column names into identifiers.
    return {re.sub(r"^(?=\d)|\W", "_", column): column for column in columns} | {c: c for c in columns}


def names_held(data: Any, names: Collection[str], argument: str) -> list[str] | None:
    """Which of the names a dict or a table has entries for; None for a lone array."""
    if isinstance(data, Mapping) and not sparse.issparse(data):
        if unknown := [key for key in data if key not in names]:
            raise InputError(f"{argument} has an entry {unknown[0]!r}, but the model takes {list(names)}")
        return list(data)
    return [name for name in _by_input_name(column_names(data) or []) if name in names] or None


def by_name(data: Any, names: Collection[str], argument: str) -> dict[str, Any]:
    """One array for each name, out of a dict, a DataFrame's columns, or a lone array."""
    if isinstance(data, Mapping) and not sparse.issparse(data):  # a DOK matrix is a dict
        keys = {key: key for key in names_held(data, names, argument) or ()}
    elif len(names) == 1:
        return dict.fromkeys(names, data)
    elif columns := column_names(data):
        keys = _by_input_name(columns)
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
