"""One array of the user's data, checked against the model and read a few rows at a time."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np
from scipy import sparse

from ..._ir.dims import Shape, describe, is_static, static_size
from ..._ir.types import STRING, Type, dtype_name, numpy_dtype, onnx_dtype
from ...errors import InputError

_BLOCK_ELEMENTS = 2**18
_LARGEST_CONVERTED_BYTES = 2**28
_LARGEST_EXACT_FLOAT64 = 2**53


class Column:
    """Rows of the type that a graph input wants. Large, read-only, on-disk and sparse data stays where it is."""

    def __init__(
        self, data: Any, wanted: Type, name: str, *, allow_nan: bool = False, is_checked: bool = False
    ) -> None:
        self._name = name
        self._onnx_dtype = wanted.dtype
        self.dtype = numpy_dtype(wanted.dtype)
        self.is_on_disk = _is_chunked(data) and wanted.dtype != STRING
        self._data: Any = data if self.is_on_disk else data.tocsr() if sparse.issparse(data) else as_array(data, name)
        self.nan_entries: np.ndarray | None = None  # where, within a row, some row holds NaN
        if self._data.ndim == 0:
            raise InputError(f"{name} must have one entry for each row, but got {data!r}")
        self.rows: int = self._data.shape[0]
        self.row_shape = self._fitted_shape(wanted.shape)
        self.row_bytes = math.prod(self.row_shape) * self.dtype.itemsize
        self.is_lazy = self.is_on_disk or sparse.issparse(data) or isinstance(data, np.memmap)
        self.is_lazy |= isinstance(data, np.ndarray) and not data.flags.writeable
        if is_checked:
            return
        if wanted.dtype != STRING and not self.is_on_disk:
            self._data = _as_numbers(self._data, data, self.dtype, name)
        self._check(allow_nan)
        if not self.is_lazy and self.rows * self.row_bytes <= _LARGEST_CONVERTED_BYTES:
            self._data = self.take(slice(None))

    @classmethod
    def of_checked(cls, array: np.ndarray) -> Column:
        return cls(array, Type(onnx_dtype(array.dtype)), "X", is_checked=True)

    def type(self, *leading: int | str) -> Type:
        return Type(self._onnx_dtype, (*leading, *self.row_shape))

    @property
    def is_ready(self) -> bool:
        """Whether the runtime can read all rows where they are."""
        data = self._data
        if not isinstance(data, np.ndarray) or self._onnx_dtype == STRING:
            return False
        return data.dtype == self.dtype and data.flags.c_contiguous and data.flags.aligned

    def take(self, rows: np.ndarray | slice) -> np.ndarray:
        block: Any = self._read(rows) if self.is_on_disk and not isinstance(rows, slice) else self._data[rows]
        block = block.toarray() if sparse.issparse(block) else block
        return np.ascontiguousarray(block, self.dtype).reshape(len(block), *self.row_shape)

    def _read(self, rows: np.ndarray) -> np.ndarray:
        """Chunked files are fast only at slices, so each block that holds any of the rows is read as one."""
        result = np.empty((len(rows), *self._data.shape[1:]), self.dtype)
        positions = np.argsort(rows)
        blocks = rows[positions] // self._rows_per_block()
        for own in np.split(positions, np.flatnonzero(np.diff(blocks)) + 1) if len(rows) else ():
            first, last = int(rows[own[0]]), int(rows[own[-1]])
            result[own] = np.asarray(self._data[first : last + 1])[rows[own] - first]
        return result

    def _rows_per_block(self) -> int:
        rows = max(1, _BLOCK_ELEMENTS // math.prod(self._data.shape[1:]))
        chunk = self._data.chunks[0] if self.is_on_disk and self._data.chunks else 1
        return -(-rows // chunk) * chunk if isinstance(chunk, int) else rows

    def _fitted_shape(self, wanted: Shape | None) -> tuple[int, ...]:
        given = self._data.shape[1:]
        if 0 in given:
            raise InputError(
                f"{self._name} has 0 feature(s) (shape={self._data.shape}) while a minimum of 1 is required."
            )
        if wanted is None:
            return given
        if not wanted:
            raise InputError(f"{self._name} is a scalar in the model, so it cannot be split into batches")
        row = wanted[1:]
        if len(row) == len(given) and all(not isinstance(a, int) or a == b for a, b in zip(row, given, strict=True)):
            return given
        if not given and len(row) == 1 and not is_static(row):
            return (1,)
        # Flat rows may stand for images; any other change of shape could hide swapped axes.
        if len(given) <= 1 and static_size(row) == math.prod(given):
            return tuple(size for size in row if isinstance(size, int))
        raise InputError(f"{self._name} must have shape {describe((None, *row))}, but got {list(self._data.shape)}")

    def _check(self, allow_nan: bool) -> None:
        data: Any = self._data
        name = self._name
        if self._onnx_dtype == STRING:
            if sparse.issparse(data) or not (data.dtype.kind == "U" or all(isinstance(x, str) for x in data.flat)):
                raise InputError(f"{name} must hold strings only, with none missing")
            return
        if data.dtype.kind not in "biuf" and data.dtype != self.dtype:
            raise InputError(f"{name} must hold {dtype_name(self._onnx_dtype)}, but got {data.dtype}")
        values: Any = data.data if sparse.issparse(data) else data
        step = _BLOCK_ELEMENTS if sparse.issparse(data) else self._rows_per_block()
        for start in range(0, values.shape[0], step):
            block = np.asarray(values[start : start + step])
            with np.errstate(all="ignore"):
                converted = block.astype(self.dtype, copy=False)
            if self.dtype.kind in "biu":
                good, fault = converted == block, "a value that is not a whole number that fits"
            else:
                good = ~np.isinf(converted) if allow_nan else np.isfinite(converted)
                fault = "NaN, infinity or a value too large for"
            if not good.all():
                position = start + int(np.argwhere(~good)[0][0])
                row = np.searchsorted(data.indptr, position, "right") - 1 if sparse.issparse(data) else position
                raise InputError(f"{name} contains {fault} {self.dtype}, first in row {row}")
            if allow_nan and self.dtype.kind == "f" and (missing := np.isnan(converted)).any():
                if self.nan_entries is None:
                    self.nan_entries = np.zeros(data.shape[1:], bool)
                if sparse.issparse(data):
                    self.nan_entries[data.indices[start : start + step][missing]] = True
                else:
                    self.nan_entries |= missing.any(axis=0)


def _is_chunked(data: Any) -> bool:
    """Whether it is an array of numbers in a file, such as h5py's and zarr's."""
    dtype = getattr(data, "dtype", None) if hasattr(type(data), "chunks") else None
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf" and bool(getattr(data, "shape", ()))


def _as_numbers(array: Any, original: Any, dtype: np.dtype[Any], name: str) -> Any:
    """`array`, which was made from `original`, without Python objects and without rounded integers."""
    try:
        numbers = array
        if array.dtype == object:
            pandas = sys.modules.get("pandas")  # whose NA, unlike None, does not convert to NaN
            numbers = (array if pandas is None else np.where(pandas.isna(array), np.nan, array)).astype(np.float64)
        if dtype.kind not in "iu" or numbers.dtype != np.float64 or numbers is original or not numbers.size:
            return numbers
        if not max(numbers.max(), -numbers.min()) >= _LARGEST_EXACT_FLOAT64:
            return numbers
        # Tables and lists that mix types pass through float64, so read the entries themselves.
        exact = _entries(original).reshape(array.shape) if array.dtype != object else array
        integers = exact.astype(dtype)
        return integers if (integers == exact).all() else np.where(integers == exact, 0, np.nan)
    except (OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{name} must hold {dtype}: {error}") from error


def _entries(data: Any) -> np.ndarray:
    if not hasattr(data, "columns"):
        return np.array(data, object)
    columns = (
        [column for _, column in data.items()]
        if hasattr(data, "items")
        else [data[n] for n in column_names(data) or ()]
    )
    return np.stack([np.asarray(column).astype(object) for column in columns], axis=1)


def column_names(table: Any) -> list[str] | None:
    """The column names of a pandas, polars or Arrow table, if they are all strings."""
    names = list(getattr(table, "column_names" if hasattr(type(table), "column_names") else "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def as_array(data: Any, name: str) -> np.ndarray:
    if np.ma.is_masked(data):
        raise InputError(f"{name} has masked entries; fill them or drop their rows")
    try:
        array = np.asarray(data.toarray() if sparse.issparse(data) else data)
        if array.dtype == object and array.size and isinstance(array.flat[0], list | np.ndarray):
            rows = np.array([list(row) for row in array.flat])  # a table's column of vectors
            array = rows if array.size == len(array) else rows.reshape(*array.shape, *rows.shape[1:])
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{name} is not a rectangular array: {error}") from error
    if array.dtype.kind == "c":
        raise InputError(f"Complex data not supported: {name} holds {array.dtype}")
    return array
