"""Holding a matrix once where a file also stores its transpose, as exporters do with tied embeddings."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

_SMALLEST_BYTES = 2**20
_ROWS_AT_ONCE = 256


def share_transposes(arrays: dict[int, np.ndarray], candidates: Iterable[int]) -> None:
    """Replace each of the `candidates` that is another array's transpose, bit for bit, by a view of that array."""
    large = {key for key, a in arrays.items() if a.ndim == 2 and a.dtype.kind == "f" and a.nbytes >= _SMALLEST_BYTES}
    candidates = large.intersection(candidates)
    by_outline = {_outline(arrays[key]): key for key in sorted(large - candidates)}
    for key in candidates if by_outline else ():
        other = by_outline.get(_outline(arrays[key].T))
        if other is not None and _have_the_same_bits(arrays[other], arrays[key].T):
            arrays[key] = arrays[other].T  # before the copy, to make room for it
            if arrays[other].base is not None:  # a view's `base` is the array that owns the memory
                arrays[other] = arrays[other].copy()
            arrays[key] = arrays[other].T


def transposed_original(array: np.ndarray | None) -> np.ndarray | None:
    """The matrix that this one is a transposed view of, if it is one."""
    base = None if array is None or array.ndim != 2 or array.flags.c_contiguous else array.base
    if array is None or not isinstance(base, np.ndarray) or not base.flags.c_contiguous:
        return None
    return base if (base.T.shape, base.T.strides, base.dtype) == (array.shape, array.strides, array.dtype) else None


def _outline(matrix: np.ndarray) -> tuple[object, ...]:
    return matrix.dtype, matrix.shape, matrix[0].tobytes()


def _have_the_same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    a, b = (x.view(f"u{x.itemsize}") for x in (a, b))
    parts = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(a), _ROWS_AT_ONCE))
    return all(np.array_equal(a[part], b[part]) for part in parts)
