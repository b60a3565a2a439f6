"""Pooling over regions of interest."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ..._ir.builder import op
from ..._ir.graph import Node, Value
from ..._ir.tensors import (
    arange,
    cast,
    keep_where,
    move_axis,
    reduce_sum,
    reshape,
    scalar,
    scatter_add,
    size_like,
    squeeze,
    unsqueeze,
    widen,
    zeros_like,
)
from ..._ir.types import FLOAT, INT64
from ..interpolation import (
    Taps,
    as_rows,
    clamp,
    clamp_position,
    gradients_of,
    linear_taps,
    weighted_neighbours,
)
from ..registry import gradient


@gradient("RoiAlign", takes_node=True)
def roi_align(node: Node, gradients: list[Value], wanted: list[bool]) -> Any:
    return gradients_of(partial(_roi_align, **node.attrs), gradients[0], node.inputs, wanted)


def _roi_align(
    x: Value,
    rois: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    is_half_pixel = coordinate_transformation_mode == "half_pixel"
    corners = rois * spatial_scale - (0.5 if is_half_pixel else 0)
    # Samples are [rows within a bin, columns within a bin, regions, rows of bins, columns of bins].
    axes, used, counts = [], [], []
    for axis, bins in enumerate((output_height, output_width)):
        size = x.dim(2 + axis)
        start, end = (_along(op.Gather(corners, at - axis, axis=1), 2) for at in (1, 3))
        width = (end - start if is_half_pixel else op.Max(end - start, 1)) / bins
        samples = size_like(sampling_ratio, x) if sampling_ratio > 0 else op.Ceil(width)
        most = sampling_ratio if sampling_ratio > 0 else _longest(cast(samples, INT64))
        within = _along(cast(arange(most), x.dtype), axis)
        position = start + _along(cast(arange(bins), x.dtype), 3 + axis) * width
        position += (within + 0.5) * width / op.Max(samples, 1)
        index, weight = linear_taps(clamp_position(position, size))
        used.append(within < samples)
        counts.append(op.Max(samples, 1))
        is_near = (position >= -1) & (position <= size_like(size, x))
        axes.append(Taps(clamp(index, size), keep_where(used[-1] & is_near, weight)))
    terms = weighted_neighbours(x, _along(images, 2), axes)
    if mode == "avg":
        return move_axis(reduce_sum(terms, range(4)) / reshape(counts[0] * counts[1], [-1, 1, 1, 1]), -1, 1)
    # The maximum is over the weighted neighbours, not over their sums.
    terms = op.Where(unsqueeze(used[0] & used[1], [-1]), terms, np.finfo(np.float32).min)
    return move_axis(op.ReduceMax(terms, [0, 1, 2, 3], keepdims=0), -1, 1)


def _along(vector: Value, axis: int) -> Value:
    return unsqueeze(vector, [other for other in range(5) if other != axis])


def _longest(lengths: Value) -> Value:
    """At least 1, also where there are no regions."""
    return op.ReduceMax(op.Concat(reshape(lengths, [-1]), [1], axis=0), keepdims=0)


@gradient("MaxRoiPool")
def max_roi_pool(g: Value, y: Value, x: Value, rois: Value, *, pooled_shape: list[int], spatial_scale: float) -> Any:
    rois = cast(rois, FLOAT)
    scaled = rois * spatial_scale
    corners = op.Sign(scaled) * op.Floor(op.Abs(scaled) + 0.5)
    # Candidates are [rows within a bin, columns within a bin, regions, rows of bins, columns of bins].
    rows, filled = _along(cast(op.Gather(rois, 0, axis=1), INT64), 2), []
    for axis, bins in enumerate(pooled_shape):
        size = x.dim(2 + axis)
        start, last = (_along(op.Gather(corners, at - axis, axis=1), 2) for at in (2, 4))
        width = op.Max(last - start + 1, 1) / bins
        numbers = _along(cast(arange(bins), FLOAT), 3 + axis)
        edges = (op.Floor(numbers * width), op.Ceil((numbers + 1) * width))
        first, end = (clamp(cast(start + edge, INT64), size + 1) for edge in edges)
        # Short bins repeat their last element, which leaves the first maximum where it is.
        index = op.Min(first + _along(arange(_longest(end - first)), axis), end - 1)
        rows = rows * scalar(size) + clamp(index, size)
        filled.append(end > first)
    table = as_rows(widen(x))
    rows = reshape(rows, [rows.dim(0) * rows.dim(1), rois.dim(0) * pooled_shape[0] * pooled_shape[1]])
    best = op.ArgMax(op.Gather(table, rows), axis=0, keepdims=0)
    winners = op.GatherElements(move_axis(rows, 0, 1), best, axis=1)
    updates = as_rows(keep_where(move_axis(squeeze(filled[0] & filled[1], [0]), 0, 1), g))
    summed = scatter_add(zeros_like(table, g.dtype), winners, updates, 0)
    # The regions are rounded to whole pixels, so their derivative is zero.
    return move_axis(reshape(summed, [x.dim(0), *x.dims()[2:], x.dim(1)]), -1, 1), None
