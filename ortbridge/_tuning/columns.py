"""A step's products with one column, as products with one row.

Both hold the same numbers, but Gemm adds a column element by element, and a row all at once.
"""

from __future__ import annotations

from collections.abc import Sequence

from .._ir.builder import op
from .._ir.dims import is_static
from .._ir.graph import Graph, Node, Value, placeholder
from .._ir.rewriting import inline, rewrite
from .._ir.tensors import reshape
from .._runtime.target import Target
from .algebra import simplify
from .weight_layouts import WeightLayout


def columns_as_rows(step: Graph, layouts: Sequence[WeightLayout], target: Target) -> tuple[Graph, list[WeightLayout]]:
    """The step's first inputs and outputs are the state. Columns that other nodes read cost a Reshape each."""
    inputs, layouts = list(step.inputs), list(layouts)
    for position, layout in enumerate(layouts):
        if _is_column(state := inputs[position]):
            inputs[position] = placeholder(state.type.with_shape(state.shape[::-1]))
            layouts[position] = WeightLayout({i: shape[::-1] for i, shape in layout.shapes.items()}, 1)
    if inputs == step.inputs:
        return step, layouts
    outputs = inline(step, list(map(_shaped_like, inputs, step.inputs)))
    outputs[: len(layouts)] = map(_shaped_like, outputs[: len(layouts)], inputs)
    return simplify(rewrite(Graph(inputs, outputs, step.opsets), _as_row_product), target), layouts


def _is_column(x: Value) -> bool:
    return is_static(x.type.shape) and x.shape[1:] == (1,) and x.dim(0) > 1


def _shaped_like(x: Value, like: Value) -> Value:
    return x if x.type.shape == like.type.shape else reshape(x, like.dims())


def _as_row_product(node: Node) -> Value | None:
    y = node.outputs[0]
    if node.kind != "Gemm" or not _is_column(y) or not all(is_static(x.type.shape) for x in node.operands):
        return None
    matrix, *columns = node.operands
    vector, *term = (reshape(column, [1, -1]) for column in columns)
    attrs = {**node.attrs, "transA": 0, "transB": 1 - node.attrs.get("transA", 0)}
    return reshape(op.Gemm(vector, matrix, *term, **attrs), y.dims())
