"""Operators that read or write a tensor at computed positions."""

from __future__ import annotations

from collections.abc import Callable

from ..._graph.builder import op, vector
from ..._graph.ir import Value
from ..._graph.tensors import along, arange, expand_like, full, reshape, reshape_like, scatter_add, zeros_like
from ..registry import gradient


def put_back(g: Value, x: Value, select: Callable[[Value], Value]) -> Value:
    """The gradient of any function that only picks elements of `x`: apply it to their positions."""
    positions = select(reshape_like(arange(op.Size(x)), x))
    flat = full(vector([op.Size(x)]), 0, g.dtype)
    return reshape_like(scatter_add(flat, reshape(positions, [-1]), reshape(g, [-1]), 0), x)


@gradient("Gather")
def gather(g: Value, y: Value, x: Value, indices: Value, *, axis: int) -> Value:
    axis %= x.rank
    sizes = x.dims()
    sizes[axis] = vector([op.Size(indices)])
    updates = reshape(g, sizes)
    positions = expand_like(along(reshape(indices, [sizes[axis]]), axis, x.rank), updates)
    return scatter_add(zeros_like(x, g.dtype), positions, updates, axis)
