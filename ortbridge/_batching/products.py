"""Rules for products and convolutions. Each stays one kernel, whichever operands vary."""

from __future__ import annotations

import string
from collections.abc import Sequence

from .._ir.builder import emit
from .._ir.dims import want_static
from .._ir.graph import Value
from .._ir.standard_types import einsum_labels
from .._ir.tensors import along, move_axis, reshape, squeeze, swap_last, unsqueeze
from .batch import BatchedNode, batching


def _product(a: Value, a_varies: bool, b: Value, b_varies: bool) -> Value:
    """Of matrices, or of examples that are matrices."""
    rank = max(a.rank + (not a_varies), b.rank + (not b_varies))
    a, b = (unsqueeze(x, range(1, 1 + rank - x.rank)) if varies else x for x, varies in ((a, a_varies), (b, b_varies)))
    if a.shape[-1] == 1 and b.shape[-2] == 1 and 1 in (a.shape[-2], b.shape[-1]):
        return a * b  # a vector times a number
    if not a_varies and a.rank == 2 and b.shape[-1] == 1:
        return unsqueeze(squeeze(b, [-1]) @ swap_last(a), [-1])  # one product, in place of one for each column
    return a @ b


def _swapped(x: Value) -> Value:
    """A row becomes a column, and back, without moving anything."""
    return reshape(x, [*x.dims()[:-2], x.dim(-1), x.dim(-2)]) if 1 in x.shape[-2:] else swap_last(x)


@batching("MatMul")
def matmul(call: BatchedNode) -> Value:
    (a, b), (is_row, is_column) = call.inputs, (x.rank == 1 for x in call.node.inputs)
    if is_row and call.only(0) and b.rank == 2:
        return a @ b
    y = _product(unsqueeze(a, [-2] * is_row), call.varies[0], unsqueeze(b, [-1] * is_column), call.varies[1])
    return squeeze(y, [-2] * is_row + [-1] * is_column)


@batching("Gemm")
def gemm(call: BatchedNode) -> Value:
    a, b = (_swapped(x) if call.attr(f"trans{side}") else x for x, side in zip(call.inputs, "AB", strict=False))
    y = (a @ b if call.only(2) else _product(a, call.varies[0], b, call.varies[1])) * call.attr("alpha")
    if call.optional(2) is None or call.attr("beta") == 0:
        return call.batch.repeat(y) if call.only(2) else y
    return y + call.aligned(2, 2) * call.attr("beta")


@batching("Einsum")
def einsum(call: BatchedNode) -> Sequence[Value] | None:
    terms, result = einsum_labels(call.attr("equation"), call.node.inputs)
    # Older runtimes take lower case only.
    label = next((letter for letter in string.ascii_letters if letter not in "".join(terms)), None)
    if label is None:
        return None
    terms = [label * varies + term for term, varies in zip(terms, call.varies, strict=True)]
    return call.same(call.inputs, equation=f"{','.join(terms)}->{label}{result}")


@batching("Conv", "ConvTranspose")
def convolution(call: BatchedNode) -> Value | None:
    """Where the weights vary, each example becomes a group of channels. With shared ones it is folded."""
    batch, node, (x, w) = call.batch, call.node, call.inputs[:2]
    rows, channels, *sizes = call.dims(0)
    if call.only(2):
        y = emit(node.op_type, [x, w], node.attrs)[0]
    elif not call.varies[1]:
        y = batch.unfold(emit(node.op_type, [batch.fold(x), w], node.attrs)[0], node.outputs[0], rows)
    else:
        group = call.attr("group")
        if call.varies[0] or group != 1 or node.kind == "ConvTranspose":
            if not isinstance(batch.size, int):
                want_static((batch.dim,))
                return None  # the number of groups is an attribute
            x, group = (
                reshape(move_axis(call.stack(0), 0, 1), [rows, batch.size * channels, *sizes]),
                batch.size * group,
            )
        y = emit(node.op_type, [x, batch.fold(w)], {**node.attrs, "group": group})[0]
        filters = call.dims(1)[0] if node.kind == "Conv" else call.dims(1)[1] * call.attr("group")
        y = move_axis(reshape(y, [rows, batch.size, filters, *y.dims()[2:]]), 1, 0)
    if (bias := call.optional(2)) is None:
        return y
    rank = node.outputs[0].rank
    return y + (unsqueeze(bias, [1, *range(3, rank + 1)]) if call.varies[2] else along(bias, 1, rank))
