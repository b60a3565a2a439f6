"""One array of the user's data, checked against the model and read a few rows at a time."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy import sparse

from .._graph.dims import Shape, describe, is_static, static_size
from .._graph.types import STRING, Type, dtype_name, numpy_dtype
from ..errors import InputError

_BLOCK_ELEMENTS = 2**18
_LARGEST_CONVERTED_BYTES = 2**28


class Column:
    """Rows of the type that a graph input wants. Large, read-only, mapped and sparse data stays where it is."""

    def __init__(self, data: Any, wanted: Type, name: str, *, allow_nan: bool = False) -> None:
        self._name = name
        self._onnx_dtype = wanted.dtype
        self.dtype = numpy_dtype(wanted.dtype)
        self._data: Any = data.tocsr() if sparse.issparse(data) else as_array(data, name)
        if self._data.ndim == 0:
            raise InputError(f"{name} must have one entry for each row, but got {data!r}")
        self.rows: int = self._data.shape[0]
        self.row_shape = self._fitted_shape(wanted.shape)
        self.row_bytes = math.prod(self.row_shape) * self.dtype.itemsize
        self.is_lazy = sparse.issparse(data) or isinstance(data, np.memmap)
        self.is_lazy |= isinstance(data, np.ndarray) and not data.flags.writeable
        self._check(allow_nan)
        if not self.is_lazy and self.rows * self.row_bytes <= _LARGEST_CONVERTED_BYTES:
            self._data = self.take(slice(None))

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
        block: Any = self._data[rows]
        block = block.toarray() if sparse.issparse(block) else block
        return np.ascontiguousarray(block, self.dtype).reshape(len(block), *self.row_shape)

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
        if len(row) == len(given) and all(isinstance(a, str) or a == b for a, b in zip(row, given, strict=True)):
            return given
        if not given and len(row) == 1 and not is_static(row):
            return (1,)
        # Flat rows may stand for images; any other change of shape could hide swapped axes.
        if len(given) <= 1 and static_size(row) == math.prod(given):
            return tuple(map(int, row))
        raise InputError(f"{self._name} must have shape {describe((None, *row))}, but got {list(self._data.shape)}")

    def _check(self, allow_nan: bool) -> None:
        data: Any = self._data
        name = self._name
        if self._onnx_dtype == STRING:
            if sparse.issparse(data) or not (data.dtype.kind == "U" or all(isinstance(x, str) for x in data.flat)):
                raise InputError(f"{name} must hold strings only, with none missing")
            return
        if data.dtype == object:
            try:
                data = self._data = data.astype(np.float64)
            except (TypeError, ValueError) as error:
                raise InputError(f"{name} must hold {dtype_name(self._onnx_dtype)}: {error}") from error
        if data.dtype.kind not in "biuf" and data.dtype != self.dtype:
            raise InputError(f"{name} must hold {dtype_name(self._onnx_dtype)}, but got {data.dtype}")
        values: Any = data.data if sparse.issparse(data) else data
        step = max(1, _BLOCK_ELEMENTS // max(1, math.prod(values.shape[1:])))
        for start in range(0, len(values), step):
            block = values[start : start + step]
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


def as_array(data: Any, name: str) -> np.ndarray:
    if np.ma.is_masked(data):
        raise InputError(f"{name} has masked entries; fill them or drop their rows")
    try:
        array = np.asarray(data.toarray() if sparse.issparse(data) else data)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not a rectangular array: {error}") from error
    if array.dtype.kind == "c":
        raise InputError(f"Complex data not supported: {name} holds {array.dtype}")
    return array
