"""Operators that read or write a tensor at computed positions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..._ir.builder import op, vector
from ..._ir.graph import Value
from ..._ir.tensors import (
    along,
    arange,
    cast_like,
    count,
    expand_like,
    full,
    full_like,
    keep_where,
    reshape,
    reshape_like,
    scalar,
    scatter_add,
    widen,
    zeros_like,
)
from ..._ir.types import INT64
from ..registry import gradient, lowering


def _numbered(x: Value) -> Value:
    return reshape_like(arange(op.Size(x)), x)


def put_back(g: Value, x: Value, select: Callable[[Value], Value]) -> Value:
    """The gradient of any function that only picks elements of `x`: apply it to their positions."""
    positions = select(_numbered(x))
    flat = full(vector([op.Size(x)]), 0, g.dtype)
    return reshape_like(scatter_add(flat, reshape(positions, [-1]), reshape(g, [-1]), 0), x)


def ungather(g: Value, x: Value, indices: Value, axis: int) -> Value:
    """The gradient of Gather."""
    axis %= x.rank
    sizes = x.dims()
    sizes[axis] = vector([op.Size(indices)])
    updates = reshape(g, sizes)
    positions = expand_like(along(reshape(indices, [sizes[axis]]), axis, x.rank), updates)
    return scatter_add(zeros_like(x, g.dtype), positions, updates, axis)


def product_of_others(x: Value, total: Callable[[Value], Value], product: Callable[[Value], Value]) -> Value:
    """For each element, the product of the rest of its group, given the group's sum and product functions.

    Nothing is divided by zero. With one other zero the result is that zero, which keeps the second
    derivative right.
    """
    is_zero = op.Equal(x, 0)
    safe, zeros, flags = op.Where(is_zero, 1, x), keep_where(is_zero, x), cast_like(is_zero, x)
    other_zeros = total(flags) - flags
    factor = op.Where(other_zeros < 1, 1, keep_where(other_zeros < 2, total(zeros) - zeros))
    return factor * (product(safe) / safe)


@gradient("Gather")
def gather(g: Value, y: Value, x: Value, indices: Value, *, axis: int) -> Value:
    return ungather(g, x, indices, axis)


@gradient("GatherElements")
def gather_elements(g: Value, y: Value, x: Value, indices: Value, *, axis: int) -> Value:
    return scatter_add(zeros_like(x, g.dtype), indices, g, axis)


def _as_rows(x: Value, indices: Value, depth: int, batch_dims: int = 0) -> tuple[Value, Value]:
    """`x` as a matrix whose rows are what one index tuple selects, and the row that each tuple names."""
    leading = x.dims()[:depth]
    if depth:
        rows = op.GatherND(reshape(arange(count(leading)), leading), indices, batch_dims=batch_dims)
    else:  # an empty tuple selects everything
        rows = full(indices.dims()[:-1], 0, INT64)
    return reshape(x, [count(leading), count(x.dims()[depth:])]), reshape(rows, [count(indices.dims()[:-1])])


@gradient("GatherND")
def gather_nd(g: Value, y: Value, x: Value, indices: Value, *, batch_dims: int) -> Value:
    depth = indices.shape[-1]
    if not isinstance(depth, int):
        return put_back(g, x, lambda positions: op.GatherND(positions, indices, batch_dims=batch_dims))
    matrix, rows = _as_rows(x, indices, batch_dims + depth, batch_dims)
    return reshape_like(ungather(g, matrix, rows, 0), x)


def _survives(shape: Any, indices: Value, axis: int) -> Value:
    """Which updates are not overwritten by another one at the same position."""
    numbers = _numbered(indices)
    winners = op.ScatterElements(full(shape, 0, INT64), indices, numbers, axis=axis)
    return op.Equal(op.GatherElements(winners, indices, axis=axis), numbers)


@gradient("ScatterElements")
def scatter_elements(g: Value, y: Value, x: Value, indices: Value, updates: Value, *, axis: int, reduction: str) -> Any:
    def read(source: Value) -> Value:
        return op.GatherElements(source, indices, axis=axis)

    def total(values: Value) -> Value:
        return scatter_add(zeros_like(x), indices, values, axis)

    def product(values: Value) -> Value:
        ones = widen(full_like(x, 1))
        return cast_like(op.ScatterElements(ones, indices, widen(values), axis=axis, reduction="mul"), x)

    if reduction == "none":
        return (
            lambda: op.ScatterElements(g, indices, zeros_like(updates, g.dtype), axis=axis),
            None,
            lambda: keep_where(_survives(x.dims(), indices, axis), read(g)),
        )
    if reduction == "add":
        return g, None, lambda: read(g)
    if reduction == "mul":
        return (
            lambda: g * product(updates),
            None,
            lambda: read(g * x) * product_of_others(updates, lambda v: read(total(v)), lambda v: read(product(v))),
        )
    if reduction not in ("max", "min"):
        raise NotImplementedError(f"its reduction {reduction!r} is not supported")
    kept, chosen = op.Equal(x, y), op.Equal(updates, read(y))
    share = g / op.Max(cast_like(kept, x) + total(cast_like(chosen, x)), 1)
    return lambda: keep_where(kept, share), None, lambda: keep_where(chosen, read(share))


def _scattered_rows(x: Value, indices: Value, updates: Value) -> tuple[Value, Value]:
    return _as_rows(x, indices, x.rank + indices.rank - 1 - updates.rank)


@lowering("ScatterND")
def scatter_nd_by_elements(x: Value, indices: Value, updates: Value, *, reduction: str) -> Value | None:
    """With several threads, the runtime's ScatterND loses updates that it should combine."""
    if reduction == "none":
        return None
    matrix, rows = _scattered_rows(x, indices, updates)
    updates = reshape(updates, [rows.dim(0), matrix.dim(1)])
    positions = expand_like(along(rows, 0, 2), updates)
    combined = op.ScatterElements(widen(matrix), positions, widen(updates), axis=0, reduction=reduction)
    return reshape_like(cast_like(combined, x), x)


@gradient("ScatterND")
def scatter_nd(g: Value, y: Value, x: Value, indices: Value, updates: Value) -> Any:
    def for_updates() -> Value:
        matrix, rows = _scattered_rows(g, indices, updates)
        survives = along(_survives([matrix.dim(0)], rows, 0), 0, 2)
        return reshape_like(keep_where(survives, op.Gather(matrix, rows)), updates)

    return lambda: op.ScatterND(g, indices, zeros_like(updates, g.dtype)), None, for_updates


@gradient("TensorScatter")
def tensor_scatter(
    g: Value, y: Value, cache: Value, update: Value, starts: Value | None = None, *, axis: int, mode: str
) -> Any:
    def for_update() -> Value:
        positions = along(arange(update.dim(axis)), axis, update.rank)
        if starts is not None:
            positions += along(starts, 0, update.rank)
        if mode == "circular":
            positions %= scalar(cache.dim(axis))
        return op.GatherElements(g, expand_like(positions, update), axis=axis)

    return lambda: op.TensorScatter(g, zeros_like(update, g.dtype), starts, axis=axis, mode=mode), for_update
