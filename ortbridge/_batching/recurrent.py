"""The rule of recurrent layers, whose rows are on the second axis."""

from __future__ import annotations

from .._ir.builder import emit
from .._ir.graph import Value
from .._ir.tensors import move_axis, reshape
from .batch import BatchedNode, batching

_SEQUENCE, _LENGTHS, _STATES = 0, 4, (5, 6)


@batching("GRU", "LSTM", "RNN")
def recurrent(call: BatchedNode) -> list[Value] | None:
    batch, node = call.batch, call.node
    if not call.only(_SEQUENCE, _LENGTHS, *_STATES) or call.attr("layout"):
        return None
    inputs, rows = list(call.inputs), call.dims(_SEQUENCE)[1]
    for position in (_SEQUENCE, *_STATES):
        if call.optional(position) is not None:
            first, _, width = call.dims(position)
            inputs[position] = reshape(move_axis(call.stack(position), 0, 1), [first, batch.size * rows, width])
    if call.optional(_LENGTHS) is not None:
        inputs[_LENGTHS] = batch.fold(call.stack(_LENGTHS))
    return [
        move_axis(reshape(y, [*y.dims()[:-2], batch.size, rows, y.dim(-1)]), -3, 0)
        for y in emit(node.op_type, inputs, node.attrs, len(node.outputs))
    ]
