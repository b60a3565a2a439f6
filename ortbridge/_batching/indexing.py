"""Rules for operators that read or write at computed positions."""

from __future__ import annotations

from collections.abc import Sequence

from .._ir.builder import op
from .._ir.graph import Value
from .._ir.tensors import along, arange, cast, move_axis, transpose, unsqueeze
from .._ir.types import INT64
from .batch import BatchedNode, batching, shifted


@batching("Gather")
def gather(call: BatchedNode) -> Value | Sequence[Value]:
    x, indices = call.inputs
    rank, depth = (value.rank for value in call.node.inputs)
    axis = call.attr("axis") % rank
    if call.only(0):
        return call.same(call.inputs, axis=axis + 1)
    if call.only(1):
        return move_axis(op.Gather(x, indices, axis=axis), axis, 0)
    # With offsets into one flat axis, an index out of range would read the next example, and not fail.
    picked = op.GatherND(move_axis(x, axis + 1, 1), unsqueeze(cast(indices, INT64), [-1]), batch_dims=1)
    rest = range(1 + depth, depth + rank)
    return transpose(picked, [0, *rest[:axis], *range(1, 1 + depth), *rest[axis:]])


@batching("GatherND")
def gather_nd(call: BatchedNode) -> Sequence[Value]:
    if call.only(1) and not call.attr("batch_dims"):
        return call.same(call.inputs)
    return call.same([call.stack(0), call.stack(1)], batch_dims=call.attr("batch_dims") + 1)


@batching("ScatterND")
def scatter_nd(call: BatchedNode) -> Sequence[Value]:
    indices = call.stack(1)
    example = op.Expand(along(arange(call.batch.size), 0, indices.rank), [*indices.dims()[:-1], 1])
    return call.same([call.stack(0), op.Concat(example, indices, axis=-1), call.stack(2)])


@batching("Compress")
def compress(call: BatchedNode) -> Sequence[Value] | None:
    axis = call.attr("axis")
    return call.same(call.inputs, axis=shifted(axis)) if call.only(0) and axis is not None else None
