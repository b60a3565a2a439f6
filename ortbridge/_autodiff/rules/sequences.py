"""Sequences and optionals."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..._ir import control
from ..._ir.builder import op
from ..._ir.containers import drops_axis, is_optional
from ..._ir.graph import Value
from ..._ir.tensors import scalar, wrap_indices, zeros_like
from ..cotangents import only_at, zero
from ..registry import gradient


@gradient("SequenceConstruct")
def construct(g: Value, y: Value, *xs: Value) -> Any:
    return [partial(op.SequenceAt, g, position) for position in range(len(xs))]


@gradient("SequenceAt")
def at(g: Value, y: Value, sequence: Value, position: Value) -> Value:
    return only_at(sequence, scalar(position), g)


@gradient("SequenceInsert")
def insert(g: Value, y: Value, sequence: Value, x: Value, position: Value | None = None) -> Any:
    index = -1 if position is None else wrap_indices(scalar(position), op.SequenceLength(g) - 1)
    return lambda: op.SequenceErase(g, index), lambda: op.SequenceAt(g, index)


@gradient("SequenceErase")
def erase(g: Value, y: Value, sequence: Value, position: Value | None = None) -> Value:
    index = wrap_indices(scalar(-1 if position is None else position), op.SequenceLength(g) + 1)
    return op.SequenceInsert(g, zeros_like(op.SequenceAt(sequence, index), g.dtype), index)


@gradient("SplitToSequence")
def split(g: Value, y: Value, x: Value, sizes: Value | None = None, *, axis: int, keepdims: int) -> Value:
    def joined() -> list[Value]:
        return [op.ConcatFromSequence(g, axis=axis, new_axis=int(drops_axis(sizes, keepdims)))]

    # The runtime cannot join an empty sequence.
    return control.cond(scalar(x.dim(axis)) > 0, joined, lambda: [zero(x)])[0]


@gradient("ConcatFromSequence")
def concat(g: Value, y: Value, sequence: Value, *, axis: int, new_axis: int) -> Value:
    if new_axis:
        return op.SplitToSequence(g, axis=axis, keepdims=0)

    def measure(index: Value, going: Value, carried: list[Value]) -> tuple[None, list[Value], list[Value]]:
        return None, [], [scalar(op.SequenceAt(sequence, index).dim(axis))]

    _, (sizes,) = control.loop(op.SequenceLength(sequence), None, [], measure)
    return op.SplitToSequence(g, sizes, axis=axis)


@gradient("Optional")
def optional(g: Value, y: Value, x: Value, **_: Any) -> Value:
    return op.OptionalGetElement(g)


@gradient("OptionalGetElement")
def get_element(g: Value, y: Value, x: Value) -> Value:
    return op.Optional(g) if is_optional(x) else g
