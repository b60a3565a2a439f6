"""Whole Jacobians: one derivative pass, batched over the unit vectors."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from .._autodiff.cotangents import or_zero
from .._autodiff.sweep import Pullback, vjp
from .._autodiff.tangents import jvp
from .._batching import vmap
from .._ir.builder import op
from .._ir.graph import Value
from .._ir.rewriting import assume_shape
from .._ir.tensors import along, arange, cast, count, move_axis, reshape

_GUESSED_SIZE = 64  # of a dynamic axis, when the modes are compared


def jacobians(
    of: Sequence[Value], wrt: Sequence[Value], per_row: bool, also: Sequence[Value]
) -> tuple[list[list[Value]], list[Value]]:
    """A Jacobian for each of `of` and each of `wrt`, and the values to use in place of `also`, as with `vjp`.

    With `per_row`, all have rows on their first axis, and these must not mix: every row gets the same unit
    vectors, so that the cost is linear in their number.
    """
    forward = _elements(wrt, per_row) < _elements(of, per_row)
    values, linear = (jvp if forward else vjp)(of, wrt, also=[*wrt, *also])
    of, wrt = values[: len(of)], values[len(of) : len(of) + len(wrt)]
    sources, targets = (wrt, of) if forward else (of, wrt)
    stacks = [
        vmap(partial(_from_one, linear, position, len(sources), targets), [_unit_vectors(source, per_row)])
        for position, source in enumerate(sources)
    ]

    def arranged(i: int, j: int) -> Value:
        y, x = of[i], wrt[j]
        stack = move_axis(stacks[j][i], 0, -1) if forward else move_axis(stacks[i][j], 0, per_row)
        return assume_shape(reshape(stack, [*y.dims(), *x.dims()[per_row:]]), (*y.shape, *x.shape[per_row:]))

    return [[arranged(i, j) for j in range(len(wrt))] for i in range(len(of))], values[len(of) + len(wrt) :]


def _elements(values: Collection[Value], per_row: bool) -> int:
    return sum(math.prod(d if isinstance(d, int) else _GUESSED_SIZE for d in x.shape[per_row:]) for x in values)


def _from_one(linear: Pullback, position: int, length: int, targets: Sequence[Value], unit: list[Value]) -> list[Value]:
    return list(map(or_zero, linear([unit[0] if index == position else None for index in range(length)]), targets))


def _unit_vectors(x: Value, per_row: bool) -> Value:
    sizes: list[Any] = x.dims()
    steps = arange(count(sizes[per_row:]))
    units = reshape(
        cast(op.Equal(along(steps, 0, 2), steps), x.dtype), [steps.dim(0), *[1] * per_row, *sizes[per_row:]]
    )
    return assume_shape(op.Expand(units, [1, *sizes]) if per_row else units, (steps.shape[0], *x.shape))
