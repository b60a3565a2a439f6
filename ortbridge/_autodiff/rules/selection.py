"""Operators that select, reorder or generate elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._ir.builder import like, op, vector
from ..._ir.graph import Value
from ..._ir.tensors import arange, cast_like, keep_where, reshape, reshape_like, widen, zeros_like
from ..registry import QUANTISERS, NotDifferentiableError, gradient, lowering, zero_derivative
from .indexing import ungather

# Its band edges are rounded to whole bins.
zero_derivative("MelWeightMatrix")

# A float's bits still stand for a real number, so a path through them is refused and not taken for zero.
QUANTISERS.add(("", "BitCast"))


@gradient("BitCast")
def bit_cast(g: Value, y: Value, x: Value, *sources: Value, to: int) -> Value:
    if to != x.dtype:
        raise NotDifferentiableError("it reads the bits of a number as another type")
    return g


@gradient("TopK")
def top_k(gs: Sequence[Value], ys: Sequence[Value], x: Value, k: Value, *, axis: int, **_: Any) -> Value:
    return op.ScatterElements(zeros_like(x, gs[0].dtype), ys[1], gs[0], axis=axis)


def _flat_unless(axis: int | None, x: Value) -> Value:
    return reshape(x, vector([op.Size(x)])) if axis is None else x


@gradient("Compress")
def compress(g: Value, y: Value, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    source = _flat_unless(axis, x)
    kept = op.Compress(arange(source.dim(axis or 0)), condition, axis=0)
    return reshape_like(ungather(g, source, kept, axis or 0), x)


@lowering("Unique")
def unique_with_indices(x: Value, *, outputs: int, axis: int | None = None, sorted: int) -> Sequence[Value] | None:
    return None if outputs > 1 else op.Unique(x, axis=axis, sorted=sorted, outputs=2)


@gradient("Unique")
def unique(gs: Sequence[Value], ys: Sequence[Value], x: Value, *, axis: int | None = None, **_: Any) -> Value:
    return reshape_like(ungather(gs[0], _flat_unless(axis, x), ys[1], axis or 0), x)


@gradient("ReverseSequence")
def reverse_sequence(g: Value, y: Value, x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    return op.ReverseSequence(g, lengths, batch_axis=batch_axis, time_axis=time_axis)


@gradient("OneHot")
def one_hot(g: Value, y: Value, indices: Value, depth: Value, values: Value, *, axis: int) -> Any:
    def for_values() -> Value:
        is_on = op.OneHot(indices, depth, like([0, 1], values), axis=axis) > 0
        sums = [reshape(op.ReduceSum(keep_where(mask, g), keepdims=0), [1]) for mask in (~is_on, is_on)]
        return op.Concat(*sums, axis=0)

    return None, None, for_values


@gradient("Range")
def range_(g: Value, y: Value, start: Value, limit: Value, delta: Value, **_: Any) -> Any:
    def total(terms: Value, peer: Value) -> Value:
        return reshape_like(cast_like(op.ReduceSum(terms, keepdims=0), peer), peer)

    wide = widen(g)
    return lambda: total(wide, start), None, lambda: total(wide * cast_like(arange(y.dim(0)), wide), delta)
