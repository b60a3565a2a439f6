"""Operators that read an image at positions which are themselves computed."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ..._ir.builder import like, op
from ..._ir.graph import Node, Value
from ..._ir.tensors import (
    along,
    arange,
    cast,
    cast_like,
    count,
    move_axis,
    narrow,
    reshape,
    scalar,
    size_like,
    swap_last,
    widen,
)
from ..._ir.windows import Window
from ..interpolation import (
    Taps,
    clamp,
    clamp_position,
    cubic_taps,
    gradients_of,
    interpolate,
    linear_taps,
    nearest_taps,
    zero_outside,
)
from ..registry import gradient


@gradient("GridSample", takes_node=True)
def grid_sample(node: Node, gradients: list[Value], wanted: list[bool]) -> Any:
    return gradients_of(partial(_grid_sample, **node.attrs), gradients[0], node.inputs, wanted)


def _grid_sample(
    x: Value, grid: Value, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Value:
    axes = []
    # The grid lists the last axis first.
    for axis, size in enumerate(x.dims()[2:]):
        unit = cast_like(op.Gather(grid, x.rank - 3 - axis, axis=-1), x) + 1
        position = unit / 2 * size_like(size - 1, x) if align_corners else (unit * size_like(size, x) - 1) / 2
        axes.append(_grid_taps(position, size, mode, padding_mode, align_corners))
    return move_axis(interpolate(x, along(arange(x.dim(0)), 0, x.rank - 1), axes), -1, 1)


def _grid_taps(position: Value, size: Any, mode: str, padding: str, align_corners: int) -> Taps:
    if mode not in ("linear", "cubic", "nearest") or padding not in ("zeros", "border", "reflection"):
        raise NotImplementedError(f"mode {mode!r} with padding {padding!r} is not supported")
    if mode == "linear" and padding != "zeros":
        # Moving the position, not its taps, gives the same values, and torch's gradients on the border.
        position = _reflect(position, size, align_corners) if padding == "reflection" else position
        position, padding = clamp_position(position, size), "border"
    if mode == "cubic":
        taps = cubic_taps(position, a=-0.75)
    else:
        taps = linear_taps(position) if mode == "linear" else nearest_taps(position)
    if padding == "zeros":
        return zero_outside(taps, size)
    index = taps.indices
    if padding == "reflection":
        period = op.Max(scalar(size - align_corners) * 2, 1)
        index = index % period
        index = op.Min(index, period - (1 - align_corners) - index)
    return Taps(clamp(index, size), taps.weights)


def _reflect(position: Value, size: Any, align_corners: int) -> Value:
    low = 0.0 if align_corners else -0.5
    span = op.Max(size_like(size - align_corners, position), 1)
    distance = op.Abs(position - low)
    phase = distance - op.Floor(distance / (2 * span)) * (2 * span)
    return op.Where(phase < span, phase, 2 * span - phase) + low


@gradient("AffineGrid")
def affine_grid(g: Value, y: Value, theta: Value, size: Value, *, align_corners: int) -> Value:
    n = theta.shape[1] if isinstance(theta.shape[1], int) else size.dim(0) - 2
    if not isinstance(n, int):
        raise NotImplementedError("its number of dimensions is not known before the model runs")
    identity = like(np.eye(n, n + 1)[None], widen(theta))
    base = reshape(op.AffineGrid(identity, [1, narrow(size, 0, 1)], align_corners=align_corners), [-1, n])
    points = reshape(widen(g), [theta.dim(0), base.dim(0), n])
    return cast(swap_last(points) @ op.Pad(base, [0, 0, 0, 1], 1), g.dtype)


@gradient("DeformConv", takes_node=True)
def deform_conv(node: Node, gradients: list[Value], wanted: list[bool]) -> Any:
    return gradients_of(partial(_deform_conv, **node.attrs), gradients[0], node.inputs, wanted)


def _deform_conv(
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: list[int] | None = None,
    **attrs: Any,
) -> Value:
    n = x.rank - 2
    batch, channels, *sizes = x.dims()
    kernel, places = kernel_shape or w.dims()[2:], offset.dims()[2:]
    # Each offset group counts as an image of its own. Samples are [images, *kernel, *places].
    images = batch * offset_group
    offset = reshape(offset, [images, *kernel, n, *places])
    window, axes = Window.explicit(kernel, **attrs), []
    for axis in range(n):
        within = along(arange(kernel[axis]) * window.dilations[axis], axis, 2 * n)
        corner = along(arange(places[axis]) * window.strides[axis] - window.heads[axis], axis, n)
        position = op.Gather(offset, axis, axis=1 + n) + cast(within + corner, x.dtype)
        axes.append(zero_outside(linear_taps(position), sizes[axis]))
    grouped = reshape(x, [images, channels // offset_group, *sizes])
    samples = interpolate(grouped, along(arange(images), 0, 1 + 2 * n), axes)
    if mask is not None:
        samples *= reshape(mask, [images, *kernel, *places, 1])
    depth = w.dim(1) * count(kernel)
    columns = reshape(move_axis(samples, -1, 1), [batch, group, depth, count(places)])
    y = reshape(reshape(w, [group, w.dim(0) // group, depth]) @ columns, [batch, w.dim(0), *places])
    return y if bias is None else y + along(bias, 1, x.rank)
