"""Fourier transforms. The last axis holds a real part, or a real and an imaginary one."""

from __future__ import annotations

from typing import Any

from ..._ir.builder import literal, op, vector
from ..._ir.graph import Value
from ..._ir.rewriting import assume_shape
from ..._ir.tensors import along, arange, cast, cast_like, narrow, reshape, scalar, unsqueeze
from ..._ir.types import INT64
from ..registry import gradient, lowering


def _length(x: Value, axis: Value) -> Value:
    return op.Gather(op.Shape(x), axis)


def _resized(x: Value, axis: Value, length: Value) -> Value:
    """Cut off, or filled up with zeros, at the end of an axis."""
    kept = op.Slice(x, [0], length, axis)
    return op.Pad(kept, vector([0, length - _length(kept, axis)]), None, axis)


@gradient("DFT")
def dft(g: Value, y: Value, x: Value, length: Any = None, axis: Any = None, *, inverse: int, onesided: int) -> Value:
    axis = reshape(literal(-2) if axis is None else axis, [1]) % x.rank
    if inverse or not onesided:
        size = _length(y, axis)
    else:
        size = _length(x, axis) if length is None else reshape(cast(length, INT64), [1])
        g = _resized(g, axis, size)
    scale = cast_like(scalar(size), g)
    spectrum = op.DFT(g, None, scalar(axis), inverse=1 - inverse)
    spectrum = spectrum / scale if inverse else spectrum * scale
    if inverse and onesided:
        # Each bin also stands for its mirror image, unless it is its own.
        bins = arange(size // 2 + 1)
        weights = cast_like(op.Where(op.Equal(bins * 2 % size, 0), 1, 2), g)
        shape = op.Where(op.Equal(arange(x.rank), axis), size // 2 + 1, 1)
        spectrum = op.Slice(spectrum, [0], size // 2 + 1, axis) * reshape(weights, shape)
    return assume_shape(narrow(_resized(spectrum, axis, _length(x, axis)), -1, 0, x.dim(-1)), x.shape)


@lowering("STFT")
def stft(signal: Value, step: Value, window: Any = None, length: Any = None, *, onesided: int) -> Value:
    signal = unsqueeze(signal, [2] * (signal.rank == 2))
    size = scalar(cast(length, INT64) if length is not None else signal.dim(1) if window is None else window.dim(0))
    starts = op.Range(0, scalar(signal.dim(1)) - size + 1, scalar(cast(step, INT64)))
    frames = op.Gather(signal, along(starts, 0, 2) + arange(size), axis=1)
    return op.DFT(frames if window is None else frames * along(window, 0, 2), None, 2, onesided=onesided)
