"""Reading a tensor between its elements, in operators that have gradient rules.

Resize, GridSample, RoiAlign and DeformConv keep the runtime's kernels for the forward pass, and take their
gradients from restatements that are written with these functions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from .._ir.builder import like, op
from .._ir.graph import Value
from .._ir.rewriting import alias
from .._ir.tensors import (
    cast,
    cast_like,
    count,
    keep_where,
    move_axis,
    reduce_sum,
    reshape,
    scalar,
    size_like,
    unsqueeze,
    widen,
)
from .._ir.types import INT64
from .sweep import vjp


class Taps(NamedTuple):
    """The elements that each sample blends. Both tensors have shape [taps, *samples]."""

    indices: Value
    weights: Value


def gradients_of(restate: Callable[..., Value], g: Value, inputs: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    """A rule's result, from a function of the node's inputs that computes its output."""
    arguments: list[Any] = [value if value is None else widen(value) for value in inputs]
    arguments = [alias(value) if is_wanted else value for value, is_wanted in zip(arguments, wanted, strict=True)]

    @cache
    def found() -> dict[Value, Value | None]:
        wrt = [value for value, is_wanted in zip(arguments, wanted, strict=True) if is_wanted]
        _, pull_back = vjp([restate(*arguments)], wrt)
        return dict(zip(wrt, pull_back([widen(g)]), strict=True))

    def for_input(index: int) -> Value | None:
        result = found()[arguments[index]]
        return None if result is None else cast_like(result, inputs[index])

    return [partial(for_input, index) for index in range(len(inputs))]


def clamp(index: Value, size: Any) -> Value:
    return op.Max(op.Min(index, scalar(size) - 1), 0)


def is_inside(index: Value, size: Any) -> Value:
    return (index >= 0) & (index < scalar(size))


def clamp_position(position: Value, size: Any) -> Value:
    """As in torch, a position on the border has no gradient."""
    last = size_like(size - 1, position)
    return op.Where(position <= 0, 0, op.Where(position >= last, last, position))


def cubic_kernel(distance: Value, a: float) -> Value:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return op.Where(distance < 1, near, keep_where(distance < 2, far))


def _per_tap(numbers: Sequence[int], position: Value) -> Value:
    return like(np.reshape(numbers, (-1, *[1] * position.rank)), position)


def linear_taps(position: Value) -> Taps:
    below = op.Floor(position)
    weight = (position - below) * _per_tap([-1, 1], position) + _per_tap([1, 0], position)
    return Taps(cast(below + _per_tap([0, 1], position), INT64), weight)


def cubic_taps(position: Value, a: float) -> Taps:
    index = op.Floor(position) + _per_tap([-1, 0, 1, 2], position)
    return Taps(cast(index, INT64), cubic_kernel((position - index) * _per_tap([1, 1, -1, -1], position), a))


def nearest_taps(position: Value) -> Taps:
    return Taps(cast(unsqueeze(op.Round(position), [0]), INT64), _per_tap([1], position))


def zero_outside(taps: Taps, size: Any) -> Taps:
    return Taps(clamp(taps.indices, size), keep_where(is_inside(taps.indices, size), taps.weights))


def as_rows(x: Value) -> Value:
    """[images, channels, *sizes] as a table with a row for each position of each image."""
    return reshape(move_axis(x, 1, -1), [count([x.dim(0), *x.dims()[2:]]), x.dim(1)])


def weighted_neighbours(x: Value, image: Value, axes: Sequence[Taps]) -> Value:
    """The terms of each interpolation in `x[image]`, as [*taps of each axis, *samples, channels]."""
    row, weight = image, like(1, x)
    for axis, taps in enumerate(axes):
        others = [other for other in range(len(axes)) if other != axis]
        row = row * scalar(x.dim(2 + axis)) + unsqueeze(taps.indices, others)
        weight = weight * unsqueeze(taps.weights, others)
    return op.Gather(as_rows(x), row) * unsqueeze(weight, [-1])


def interpolate(x: Value, image: Value, axes: Sequence[Taps]) -> Value:
    """Samples of `x[image]`, as [*samples, channels]."""
    return reduce_sum(weighted_neighbours(x, image, axes), range(len(axes)))
