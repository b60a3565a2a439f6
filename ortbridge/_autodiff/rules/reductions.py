"""Reductions over axes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ..._ir.builder import literal, op
from ..._ir.graph import Value
from ..._ir.tensors import cast, cast_like, count, expand_like, keep_where, scalar, widen
from ..._ir.types import INT64
from ..registry import gradient
from .indexing import product_of_others


class _Axes:
    """The axes of one reduction, which may be absent, constant or computed."""

    def __init__(self, x: Value, axes: Value | None, keepdims: int, noop_with_empty_axes: int) -> None:
        if axes is not None and axes.type.shape == (0,):
            axes = None
        if axes is not None and axes.data is not None and x.type.shape is not None:
            axes = literal((axes.data.reshape(-1) % max(x.rank, 1)).tolist())
        self._x, self._axes, self._keepdims, self._noop = x, axes, keepdims, noop_with_empty_axes

    def restore(self, reduced: Value) -> Value:
        """A reduced tensor, shaped to broadcast against the input."""
        return reduced if self._keepdims or self._axes is None else op.Unsqueeze(reduced, self._axes)

    def reduce(self, operator: Callable[..., Value], x: Value) -> Value:
        return operator(x, self._axes, keepdims=1, noop_with_empty_axes=self._noop)

    def size(self, y: Value) -> Any:
        """How many elements went into each result."""
        if self._axes is not None and self._axes.data is not None:
            return count([self._x.dim(axis) for axis in self._axes.data.reshape(-1).tolist()])
        return op.Size(self._x) // op.Max(op.Size(y), 1)


_Formula = Callable[[Value, Value, Value, _Axes], Value]


def _reduction(*op_types: str) -> Callable[[_Formula], _Formula]:
    """Register `formula(g, y, x, axes)`, in which `g` and `y` broadcast against `x`."""

    def register(formula: _Formula) -> _Formula:
        @gradient(*op_types)
        def rule(
            g: Value, y: Value, x: Value, axes: Value | None = None, *, keepdims: int, noop_with_empty_axes: int
        ) -> Value:
            over = _Axes(x, axes, keepdims, noop_with_empty_axes)
            return formula(over.restore(g), over.restore(y), x, over)

        return formula

    return register


@_reduction("ReduceSum")
def reduce_sum(g: Value, y: Value, x: Value, axes: _Axes) -> Value:
    return expand_like(g, x)


@_reduction("ReduceMean")
def reduce_mean(g: Value, y: Value, x: Value, axes: _Axes) -> Value:
    wide = widen(g)  # a count may not fit in half precision
    return expand_like(cast_like(wide / cast_like(scalar(axes.size(y)), wide), g), x)


@_reduction("ReduceMax", "ReduceMin")
def reduce_extreme(g: Value, y: Value, x: Value, axes: _Axes) -> Value:
    chosen = op.Equal(x, y)
    return keep_where(chosen, g / op.Max(axes.reduce(op.ReduceSum, cast_like(chosen, g)), 1))


@_reduction("ReduceProd")
def reduce_prod(g: Value, y: Value, x: Value, axes: _Axes) -> Value:
    return g * product_of_others(x, partial(axes.reduce, op.ReduceSum), partial(axes.reduce, op.ReduceProd))


@_reduction("ReduceL1")
def reduce_l1(g: Value, y: Value, x: Value, axes: _Axes) -> Value:
    return g * op.Sign(x)


@_reduction("ReduceL2")
def reduce_l2(g: Value, y: Value, x: Value, axes: _Axes) -> Value:
    is_zero = op.Equal(y, 0)
    return x * op.Where(is_zero, 0, g / op.Where(is_zero, 1, y))


@_reduction("ReduceSumSquare")
def reduce_sum_square(g: Value, y: Value, x: Value, axes: _Axes) -> Value:
    return x * (g + g)


@_reduction("ReduceLogSum")
def reduce_log_sum(g: Value, y: Value, x: Value, axes: _Axes) -> Value:
    return expand_like(g * op.Exp(-y), x)


@_reduction("ReduceLogSumExp")
def reduce_log_sum_exp(g: Value, y: Value, x: Value, axes: _Axes) -> Value:
    return g * op.Exp(x - y)


@gradient("CumSum")
def cumulative_sum(g: Value, y: Value, x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    return op.CumSum(g, axis, exclusive=exclusive, reverse=1 - reverse)


@gradient("CumProd")
def cumulative_product(g: Value, y: Value, x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    onwards = partial(op.CumSum, exclusive=exclusive, reverse=reverse)
    backwards = partial(op.CumSum, exclusive=exclusive, reverse=1 - reverse)
    is_zero = op.Equal(x, 0)
    safe, zeros = op.Where(is_zero, 1, x), keep_where(is_zero, x)
    # A zero cannot be divided out. It gets the products in which it is the only zero; those with one more
    # add nothing here, but do in the second derivative.
    without_zeros = g * op.CumProd(safe, axis, exclusive=exclusive, reverse=reverse)
    seen = onwards(cast(is_zero, INT64), axis)
    one, two = (keep_where(op.Equal(seen, n), without_zeros) for n in (1, 2))
    at_zero = backwards(one + two * onwards(zeros, axis), axis) - zeros * backwards(two, axis)
    return op.Where(is_zero, at_zero, backwards(g * y, axis) / safe)
