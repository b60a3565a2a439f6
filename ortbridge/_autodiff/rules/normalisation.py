"""Normalisations within one sample, and Dropout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._ir.builder import like, op
from ..._ir.graph import Value
from ..._ir.tensors import (
    along,
    cast,
    cast_like,
    count,
    expand_like,
    full,
    full_like,
    keep_where,
    narrow,
    reduce_mean,
    reduce_sum,
    reshape,
    reshape_like,
    size_like,
    sum_to,
    widen,
)
from ..._ir.types import BOOL, DOUBLE, FLOAT
from ..._tracing.expansions.standard import normalise_instances
from ..registry import gradient, lowering


def _axes_from(axis: int, x: Value) -> range:
    return range(axis % x.rank, x.rank)


def _size(x: Value, axes: Sequence[int]) -> Value:
    return size_like(count([x.dim(axis) for axis in axes]), x)


def _inverse_rms(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return 1 / op.Sqrt(op.ReduceSumSquare(x, list(axes), keepdims=1) / _size(x, axes) + epsilon)


@lowering("LayerNormalization")
def layer_normalization_with_statistics(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float, stash_type: int, outputs: int
) -> list[Value] | None:
    if x.dtype == FLOAT and stash_type == FLOAT and outputs == 3:
        return None
    if x.dtype == DOUBLE:  # the operator's own statistics are float32 at best
        mean = reduce_mean(x, _axes_from(axis, x), keepdims=True)
        centred = x - mean
        inverse = _inverse_rms(centred, _axes_from(axis, x), epsilon)
        y = centred * inverse * scale
        y = y if bias is None else y + bias
    else:
        operands = [cast(value, FLOAT) for value in (x, scale, bias) if value is not None]
        y, mean, inverse = op.LayerNormalization(*operands, axis=axis, epsilon=epsilon, outputs=3)
    return [cast_like(y, x), cast(mean, stash_type), cast(inverse, stash_type)]


def _is_one_row(scale: Value, x: Value, axis: int) -> bool:
    """Whether `scale` is known to have exactly the shape of the normalised axes."""
    row = x.shape[axis:]
    return scale.rank == len(row) and all(
        size == wanted or (isinstance(size, int) and size != 1) for size, wanted in zip(scale.shape, row, strict=True)
    )


@gradient("LayerNormalization")
def layer_normalization(
    gs: Sequence[Any], ys: Sequence[Value], x: Value, scale: Value, bias: Any = None, *, axis: int, **_: Any
) -> Any:
    # With r the inverse deviation and c = x - mean:  dx = r (g scale - offset - c slope).
    # Offset and slope have one value per row, and the statistics' gradients only add to them.
    (g, g_mean, g_inverse), (y, mean, inverse) = gs, ys
    g = full_like(y, 0) if g is None else g
    axis %= x.rank
    axes, centred = _axes_from(axis, x), x - mean
    product = g * centred
    is_one_row = _is_one_row(scale, x, axis)

    def weighted_sum(t: Value) -> Value:
        if not is_one_row:
            return reduce_sum(t * scale, axes, keepdims=True)
        # A matrix product weights and sums in one pass, and writes nothing large.
        return reshape_like(op.Flatten(t, axis=axis) @ op.Flatten(scale, axis=scale.rank), mean)

    def for_x() -> Value:
        offset, slope = weighted_sum(g), weighted_sum(product)
        offset = offset if g_mean is None else offset - g_mean / inverse
        slope = slope if g_inverse is None else slope + g_inverse
        size = _size(x, axes)
        return (g * scale - offset / size - centred * (slope * (inverse * inverse / size))) * inverse

    def for_scale() -> Value:
        if not is_one_row:
            return sum_to(product * inverse, scale)
        return reshape_like(op.Flatten(inverse, axis=0) @ op.Flatten(product, axis=axis), scale)

    return for_x, for_scale, lambda: sum_to(g, bias)


@gradient("RMSNormalization")
def rms_normalization(g: Value, y: Value, x: Value, scale: Value, *, axis: int, epsilon: float, stash_type: int) -> Any:
    wide, axes = widen(x), _axes_from(axis, x)
    g, gain = cast_like(g, wide), cast_like(scale, wide)
    inverse = _inverse_rms(wide, axes, epsilon)
    scaled = g * inverse
    product = scaled * wide

    def for_x() -> Value:
        slope = reduce_mean(product * gain, axes, keepdims=True) * (inverse * inverse)
        return cast_like(scaled * gain - wide * slope, x)

    return for_x, lambda: cast_like(sum_to(product, scale), scale)


@gradient("InstanceNormalization")
def instance_normalization(g: Value, y: Value, x: Value, scale: Value, bias: Value, *, epsilon: float) -> Any:
    wide, g, axes = widen(x), widen(g), range(2, x.rank)
    centred = wide - reduce_mean(wide, axes, keepdims=True)
    inverse = _inverse_rms(centred, axes, epsilon)
    g_bias = reduce_sum(g, axes, keepdims=True)
    g_scale = reduce_sum(g * centred, axes, keepdims=True) * inverse

    def for_x() -> Value:
        size, gain = _size(wide, axes), inverse * along(widen(scale), 1, x.rank)
        return cast_like((g - g_bias / size - centred * (g_scale * inverse / size)) * gain, x)

    def per_channel(t: Value) -> Value:
        return cast_like(reduce_sum(t, [0, *axes]), x)

    return for_x, lambda: per_channel(g_scale), lambda: per_channel(g_bias)


@lowering("GroupNormalization")
def group_normalization(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float, stash_type: int
) -> Value:
    groups = reshape(widen(x), [x.dim(0), num_groups, count(x.dims()[1:]) // num_groups])
    groups = normalise_instances(groups, like([1] * num_groups, groups), like([0] * num_groups, groups), epsilon)
    return cast_like(reshape_like(groups, x), x) * along(scale, 1, x.rank) + along(bias, 1, x.rank)


@gradient("LpNormalization")
def lp_normalization(g: Value, y: Value, x: Value, *, axis: int, p: int) -> Value:
    wide, g, y = widen(x), widen(g), widen(y)
    total = reduce_sum(op.Abs(wide) if p == 1 else wide * wide, [axis], keepdims=True)
    # The operator maps a zero vector to zero, as a special case.
    is_zero = op.Equal(total, 0)
    total = op.Where(is_zero, 1, total)
    norm, direction = (total, op.Sign(wide)) if p == 1 else (op.Sqrt(total), y)
    return cast_like((g - direction * reduce_sum(g * y, [axis], keepdims=True)) * op.Where(is_zero, 0, 1 / norm), x)


@lowering("MeanVarianceNormalization")
def mean_variance_normalization(x: Value, *, axes: list[int], epsilon: float = 1e-9) -> Value:
    wide = widen(x)
    # The runtime passes over axes that the tensor lacks, as it does the default ones below rank 4.
    axes = sorted({axis % x.rank for axis in axes or range(x.rank) if -x.rank <= axis < x.rank})
    if not axes:
        raise NotImplementedError("its input has none of its axes")
    centred = wide - reduce_mean(wide, axes, keepdims=True)
    variance = reduce_mean(centred * centred, axes, keepdims=True)
    is_flat = op.Equal(variance, 0)  # where the root's slope is infinite
    return cast_like(centred / (op.Where(is_flat, 0, op.Sqrt(op.Where(is_flat, 1, variance))) + epsilon), x)


def _channel_window_sum(x: Value, before: int, after: int) -> Value:
    margins = [full([x.dim(0), n, *x.dims()[2:]], 0, x.dtype) for n in (before, after)]
    padded = op.Concat(margins[0], x, margins[1], axis=1)
    shifted = [narrow(padded, 1, shift, shift + x.dim(1)) for shift in range(before + after + 1)]
    return op.Sum(*(reshape_like(part, x) for part in shifted))


@gradient("LRN")
def local_response_normalization(
    g: Value, y: Value, x: Value, *, alpha: float, beta: float, bias: float, size: int
) -> Value:
    wide, g = widen(x), widen(g)
    before, after = (size - 1) // 2, size // 2
    base = _channel_window_sum(wide * wide, before, after) * (alpha / size) + bias
    through_base = _channel_window_sum(g * widen(y) / base, after, before)
    return cast_like(g * base**-beta - wide * through_base * (2 * alpha * beta / size), x)


@lowering("Dropout")
def dropout_with_mask(
    x: Value, ratio: Value | None = None, training: Value | None = None, *, seed: int | None = None, outputs: int
) -> Sequence[Value] | None:
    if training is None or (training.data is not None and not training.data.any()):
        return [op.Identity(x), full_like(x, 1, BOOL)]
    return None if outputs == 2 else op.Dropout(x, ratio, training, seed=seed, outputs=2)


@gradient("Dropout")
def dropout(gs: Sequence[Any], ys: Sequence[Value], x: Value, ratio: Any, training: Value, **_: Any) -> Any:
    g, (y, mask) = gs[0], ys
    training = reshape(training, [])
    kept_share = 1 - (like(0.5, x) if ratio is None else reshape(cast_like(ratio, x), []))

    def for_ratio() -> Value:
        through_scale = keep_where(training, op.ReduceSum(g * y, keepdims=0) / kept_share)
        return expand_like(cast_like(through_scale, ratio), ratio)

    return lambda: keep_where(mask, g / op.Where(training, kept_share, 1)), for_ratio
