"""Pooling. Among equal maxima the first takes the whole gradient, as in torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._ir.builder import op, vector
from ..._ir.graph import Value
from ..._ir.rewriting import assume_shape
from ..._ir.tensors import (
    along,
    arange,
    cast_like,
    count,
    expand_like,
    full,
    keep_where,
    reduce_sum,
    reshape,
    reshape_like,
    scalar,
    scatter_add,
    widen,
)
from ..._ir.types import DOUBLE, INT64
from ..._ir.windows import Window
from ..registry import gradient, lowering
from .convolution import spread


def _flat(x: Value) -> Value:
    return reshape(x, [count(x.dims())] if x.type.shape is not None else [-1])


@lowering("MaxPool")
def max_pool_with_indices(x: Value, *, outputs: int, **attrs: Any) -> Value | None:
    return None if outputs == 2 else op.MaxPool(x, outputs=2, **attrs | {"storage_order": None})[0]


@gradient("MaxPool")
def max_pool(gs: tuple[Value, ...], ys: tuple[Value, ...], x: Value, *, storage_order: int, **attrs: Any) -> Value:
    y, indices = op.MaxPool(x, outputs=2, **attrs) if storage_order else ys
    # A window that holds only padding or -inf has no maximum, and its index points elsewhere.
    lowest = np.finfo(np.float64 if y.dtype == DOUBLE else np.float32).min
    g = op.Where(y <= float(lowest), 0, gs[0])
    zeros = full(vector([op.Size(x)]), 0, g.dtype)
    return reshape_like(scatter_add(zeros, _flat(op.Max(indices, 0)), _flat(g), 0), x)


@gradient("MaxUnpool")
def max_unpool(g: Value, y: Value, x: Value, indices: Value, shape: Value | None = None, **_: Any) -> Value:
    # Of the elements that share an index, the last overwrites the others.
    indices, order = _flat(indices), arange(op.Size(indices))
    writers = op.ScatterElements(full(vector([op.Size(g)]), 0, INT64), indices, order, reduction="max")
    is_kept = op.Equal(op.GatherElements(writers, indices), order)
    return reshape_like(keep_where(is_kept, op.GatherElements(_flat(g), indices)), x)


def _spread_evenly(g: Value, x: Value, window: Window) -> Value:
    """Add each element of `g` to every element of its window."""
    channels, sizes = x.shape[1], x.dims()[2:]
    if isinstance(channels, int) and channels:
        summed = spread(g, full([channels, 1, *window.kernel], 1, g.dtype), window, sizes, channels)
        return assume_shape(summed, x.shape)
    planes = reshape(g, [g.dim(0) * g.dim(1), 1, *g.dims()[2:]])
    return reshape_like(spread(planes, full([1, 1, *window.kernel], 1, g.dtype), window, sizes), x)


def _taps_inside(window: Window, x: Value, y: Value) -> Value:
    """How many elements of the input each window holds."""
    inside: Any = 1
    for axis, (size, windows) in enumerate(zip(x.dims()[2:], y.dims()[2:], strict=True)):
        starts = arange(windows) * window.strides[axis] - window.heads[axis]
        positions = op.Unsqueeze(starts, [1]) + np.arange(window.kernel[axis]) * window.dilations[axis]
        taps = reduce_sum(op.Cast((positions >= 0) & (positions < size), to=INT64), [1])
        inside = along(taps, axis, len(window.kernel)) * inside
    return inside


@gradient("AveragePool")
def average_pool(g: Value, y: Value, x: Value, *, kernel_shape: list[int], **attrs: Any) -> Value:
    window = Window.sliding(x.dims()[2:], kernel_shape, **attrs)
    # Runtimes differ in what they count at the edges, so pool ones to learn each window's divisor.
    ones = full([1, 1, *x.dims()[2:]], 1, g.dtype)
    averages = assume_shape(op.AveragePool(ones, kernel_shape=kernel_shape, **attrs), (1, 1, *y.shape[2:]))
    shares = averages / cast_like(op.Max(_taps_inside(window, x, y), 1), g)
    return _spread_evenly(assume_shape(g * shares, y.shape), x, window)


def _norm_gradient(g: Value, y: Value, x: Value, p: int, spread_out: Callable[[Value], Value]) -> Value:
    if p == 1:
        return op.Sign(x) * spread_out(g)
    is_zero, wide = op.Equal(y, 0), widen(x)
    shares = op.Where(is_zero, 0, widen(g) / widen(op.Where(is_zero, 1, y)) ** (p - 1))
    slope = wide if p == 2 else wide * op.Abs(wide) ** (p - 2)
    return cast_like(slope * spread_out(shares), x)


@gradient("LpPool")
def lp_pool(g: Value, y: Value, x: Value, *, kernel_shape: list[int], p: int, **attrs: Any) -> Value:
    window = Window.sliding(x.dims()[2:], kernel_shape, **attrs)
    return _norm_gradient(g, y, x, p, lambda shares: _spread_evenly(shares, x, window))


@gradient("GlobalLpPool")
def global_lp_pool(g: Value, y: Value, x: Value, *, p: int) -> Value:
    return _norm_gradient(g, y, x, p, lambda shares: shares)


@gradient("GlobalAveragePool")
def global_average_pool(g: Value, y: Value, x: Value) -> Value:
    wide = widen(g)  # a count may not fit in half precision
    return expand_like(cast_like(wide / cast_like(scalar(count(x.dims()[2:])), wide), g), x)


@gradient("GlobalMaxPool")
def global_max_pool(g: Value, y: Value, x: Value) -> Value:
    batch, channels, area = x.dim(0), x.dim(1), count(x.dims()[2:])
    first = op.ArgMax(reshape(x, [batch, channels, area]), axis=2)
    return reshape_like(keep_where(op.Equal(first, arange(area)), reshape(g, [batch, channels, 1])), x)
