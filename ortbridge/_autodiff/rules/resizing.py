"""Resize. It is linear in its image and separable, so each axis is a product with a small matrix."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

from ..._ir.builder import like, op
from ..._ir.dims import product
from ..._ir.graph import Value
from ..._ir.image_types import is_given
from ..._ir.tensors import (
    arange,
    cast,
    cast_like,
    count,
    full,
    keep_where,
    narrow,
    reduce_sum,
    reshape,
    reshape_like,
    scalar,
    scatter_add,
    size_like,
    swap_last,
    unsqueeze,
    widen,
)
from ..._ir.types import FLOAT, INT32, INT64
from ..interpolation import Taps, clamp, cubic_kernel, cubic_taps, gradients_of, is_inside, linear_taps
from ..registry import gradient

_CROP = "tf_crop_and_resize"

# With a whole factor k, these copy element i to the k elements from i * k on.
_REPEATING = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    *(
        (transformation, rounding)
        for transformation in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
        for rounding in ("round_prefer_floor", "round_prefer_ceil")
    ),
}


@dataclass(frozen=True)
class _Attributes:
    antialias: int = 0
    axes: list[int] | None = None
    coordinate_transformation_mode: str = "half_pixel"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0
    keep_aspect_ratio_policy: str = "stretch"
    mode: str = "nearest"
    nearest_mode: str = "round_prefer_floor"


@gradient("Resize")
def resize(g: Value, y: Value, x: Value, roi: Any = None, scales: Any = None, sizes: Any = None, **attrs: Any) -> Any:
    if unknown := attrs.keys() - vars(_Attributes()).keys():
        raise NotImplementedError(f"its attribute {min(unknown)!r} is not supported")
    roi, scales, sizes = (value if is_given(value) else None for value in (roi, scales, sizes))
    if scales is not None and sizes is not None:
        raise NotImplementedError("which of its scales and sizes is empty is not known before the model runs")
    options = _Attributes(**attrs)
    resizing = _Resizing(x, y, roi, scales, sizes, options)
    if options.mode == "nearest":
        return lambda: resizing.undo_nearest(g), None, None
    resizing.refuse_runtime_faults()

    def for_image() -> Value:
        result = widen(g)
        for axis in resizing.axes:
            result = _multiply_axis(result, axis, resizing.weights(axis))
        return cast(result, g.dtype)

    def restate(roi: Value | None, scales: Value | None) -> Value:
        varied, result = _Resizing(x, y, roi, scales, sizes, options), widen(x)
        for axis in varied.axes:
            result = _multiply_axis(result, axis, swap_last(varied.weights(axis)))
        return result

    for_roi = gradients_of(restate, g, [roi, scales], [True, False])[0] if roi is not None else None
    for_scales = gradients_of(restate, g, [roi, scales], [False, True])[1] if scales is not None else None
    return for_image, for_roi, for_scales


def _multiply_axis(x: Value, axis: int, matrix: Value) -> Value:
    """Contract one axis of `x` with the first of `matrix`."""
    sizes, matrix = x.dims(), cast_like(matrix, x)
    before, after = sizes[:axis], sizes[axis + 1 :]
    if after:
        result = swap_last(matrix) @ reshape(x, [count(before), sizes[axis], count(after)])
    else:
        result = reshape(x, [count(before), sizes[axis]]) @ matrix
    return reshape(result, [*before, matrix.dim(1), *after])


@dataclass(eq=False)
class _Resizing:
    x: Value
    y: Value
    roi: Any
    scales: Any
    sizes: Any
    options: _Attributes

    def __post_init__(self) -> None:
        self.listed = [axis % self.x.rank for axis in self.options.axes or range(self.x.rank)]
        self.keeps_ratio = self.sizes is not None and self.options.keep_aspect_ratio_policy != "stretch"
        self.crops = self.options.coordinate_transformation_mode == _CROP
        self.axes = sorted(axis for axis in self.listed if self._may_change(axis))

    def _may_change(self, axis: int) -> bool:
        if self.crops and (self.roi.data is None or [bound.data for bound in self._bounds(axis)] != [0, 1]):
            return True
        return self._whole_factor(axis) != 1

    def _whole_factor(self, axis: int) -> int | None:
        old, new = self.x.shape[axis], self.y.shape[axis]
        if self.sizes is not None and not self.keeps_ratio:
            # Dividing the symbols would do, but few factors occur.
            factors = [new // old] if isinstance(old, int) and isinstance(new, int) and old else range(1, 33)
            return next((k for k in factors if k and product([old, k]) == new), None)
        scale = self._scale(axis).data
        return int(scale) if scale is not None and scale >= 1 and scale % 1 == 0 else None

    def _bounds(self, axis: int) -> list[Value]:
        position = self.listed.index(axis)
        return [op.Gather(cast(self.roi, FLOAT), at) for at in (position, position + len(self.listed))]

    def _scale(self, axis: int) -> Value:
        if self.sizes is None:
            return op.Gather(self.scales, self.listed.index(axis))
        ratios = cast(self.sizes, FLOAT) / cast(op.Gather(op.Shape(self.x), self.listed), FLOAT)
        if not self.keeps_ratio:
            return op.Gather(ratios, self.listed.index(axis))
        choose = op.ReduceMin if self.options.keep_aspect_ratio_policy == "not_larger" else op.ReduceMax
        return choose(ratios, keepdims=0)

    def undo_nearest(self, g: Value) -> Value:
        if not self.axes:
            return g
        factors = [self._whole_factor(axis) if axis in self.axes else 1 for axis in range(self.x.rank)]
        if all(factors) and (self.options.coordinate_transformation_mode, self.options.nearest_mode) in _REPEATING:
            return _sum_blocks(g, self.x, factors)
        # Resizing the positions themselves gives the runtime's own rounding. Extrapolation reads position -1.
        first, end = self.axes[0], self.axes[-1] + 1
        old, new = self.x.dims(), self.y.dims()
        area = count(old[first:end])
        positions = reshape(cast(arange(area), INT32), [*[1] * first, *old[first:end], *[1] * (len(old) - end)])
        sizes = self.sizes
        if sizes is not None:
            sizes = [narrow(sizes, 0, at, at + 1) if first <= axis < end else 1 for at, axis in enumerate(self.listed)]
        attrs = vars(self.options) | {"extrapolation_value": -1.0}
        roi = cast(self.roi, FLOAT) if self.crops else None
        sources = cast(op.Resize(positions, roi, self.scales, sizes, **attrs), INT64)
        shape = [count(old[:first]), count(new[first:end]), count(old[end:])]
        sources, g = reshape(sources, [shape[1], 1]), reshape(g, shape)
        if self.crops:
            g = keep_where(sources >= 0, g)
        zeros = full([shape[0], area, shape[2]], 0, g.dtype)
        return reshape_like(scatter_add(zeros, op.Expand(sources, shape), g, 1), self.x)

    def weights(self, axis: int) -> Value:
        """How much each input element adds to each output element, as [outputs, inputs]."""
        old, new, scale = self.x.dim(axis), self.y.dim(axis), self._scale(axis)
        steps = cast(arange(new), FLOAT)
        position = op.Where(self._is_copied(axis, scale), steps, self._position(axis, steps, scale))
        index, weight = self._taps(position, scale)
        if self.options.exclude_outside:
            weight = keep_where(is_inside(index, old), weight)
        if self.options.exclude_outside or self.options.antialias:
            total = reduce_sum(weight, [0])
            weight = weight / op.Where(op.Equal(total, 0), 1, total)
        if self.crops:
            weight = keep_where((position >= 0) & (position <= size_like(old - 1, position)), weight)
        return scatter_add(full([new, old], 0, FLOAT), swap_last(clamp(index, old)), swap_last(weight), 1)

    def _is_copied(self, axis: int, scale: Value) -> Value:
        """Where the runtime skips the coordinate transformation."""
        kept = {other: op.Equal(scalar(self.x.dim(other)), scalar(self.y.dim(other))) for other in self.axes}
        # Its antialiasing kernel copies each axis that keeps its size; the others copy only whole tensors.
        copied = kept[axis] if self.options.antialias else functools.reduce(op.And, kept.values())
        if self.options.mode == "cubic" and self._may_be_channels_last:
            copied |= kept[axis] & ~op.Equal(self._scale(1), 1)  # these go to the antialiasing kernel
        return copied | op.Equal(scale, 1)

    @property
    def _may_be_channels_last(self) -> bool:
        return self.x.rank == 4 and 1 in self.axes and self._whole_factor(1) != 1

    def refuse_runtime_faults(self) -> None:
        """Where the runtime does not compute what ONNX defines, no gradient would fit both."""
        antialias, transformation = self.options.antialias, self.options.coordinate_transformation_mode
        if antialias and transformation == "tf_half_pixel_for_nn":
            raise NotImplementedError("the runtime's antialiasing is wrong with tf_half_pixel_for_nn")
        if self.crops and self._may_be_channels_last and (antialias or self.options.mode == "cubic"):
            raise NotImplementedError("the runtime's cubic and antialiased crops are wrong with channels last")

    def _position(self, axis: int, steps: Value, scale: Value) -> Value:
        """Where each output element lies in the input."""
        old, new = size_like(self.x.dim(axis), steps), size_like(self.y.dim(axis), steps)
        gaps = op.Max(new - 1, 1)
        match self.options.coordinate_transformation_mode:
            case "half_pixel":
                return (steps + 0.5) / scale - 0.5
            case "half_pixel_symmetric":
                return old / 2 * (1 - new / (scale * old)) + (steps + 0.5) / scale - 0.5
            case "pytorch_half_pixel":
                return keep_where(new > 1, (steps + 0.5) / scale - 0.5)
            case "tf_half_pixel_for_nn":
                return (steps + 0.5) / scale
            case "asymmetric":
                return steps / scale
            case "align_corners":
                return steps * (old - 1) / gaps
            case "tf_crop_and_resize":
                start, end = self._bounds(axis)
                spread = start * (old - 1) + steps * (end - start) * (old - 1) / gaps
                return op.Where(new > 1, spread, 0.5 * (start + end) * (old - 1))
        raise NotImplementedError(f"{self.options.coordinate_transformation_mode!r} is not supported")

    def _taps(self, position: Value, scale: Value) -> Taps:
        is_cubic, a = self.options.mode == "cubic", self.options.cubic_coeff_a
        if self.options.mode not in ("linear", "cubic"):
            raise NotImplementedError(f"mode {self.options.mode!r} is not supported")
        if not self.options.antialias:
            return cubic_taps(position, a) if is_cubic else linear_taps(position)
        # Shrinking stretches the kernel.
        shrink = op.Min(scale, 1)
        reach = op.Ceil(like(2 if is_cubic else 1, shrink) / shrink)
        offsets = cast(arange(cast(reach, INT64) * 2), FLOAT) + 1 - reach
        index = op.Floor(position) + unsqueeze(offsets, [1])
        distance = op.Abs(index - position) * shrink
        return Taps(cast(index, INT64), cubic_kernel(distance, a) if is_cubic else op.Relu(1 - distance))


def _sum_blocks(g: Value, x: Value, factors: list[Any]) -> Value:
    if 3 <= x.rank <= 5 and factors[:2] == [1, 1]:
        # Several times faster than ReduceSum over axes that are apart.
        block = factors[2:]
        return op.AveragePool(g, kernel_shape=block, strides=block) * math.prod(block)
    pairs = [size for pair in zip(x.dims(), factors, strict=True) for size in pair]
    return reduce_sum(reshape(g, pairs), range(1, 2 * x.rank, 2))
