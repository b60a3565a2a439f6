"""Activations' gradients between convolutions as products, which are several times faster than Where.

Where also silences a gradient that is not finite, as in `sqrt(relu(x))`, and a product does not. So this is
only for gradients that come out of a convolution, where such a number has already spread to its neighbours
and to the weights.
"""

from __future__ import annotations

from ...._graph.builder import op
from ...._graph.ir import Graph, Node, Value
from ...._graph.rewriting import rewrite
from ...._graph.tensors import same_shape
from ...._graph.types import FLOAT
from ..matching import made_by, number


def multiply_by_masks(graph: Graph) -> Graph:
    convolved: set[Value] = set()
    entered: set[Value] = set()

    def visit(node: Node) -> Value | None:
        y = node.outputs[0]
        if node.origin is None or node.origin.direction != "backward" or y.dtype != FLOAT:
            return None
        if node.kind in ("Conv", "ConvTranspose"):
            scaling = made_by(node.inputs[0], "Mul")
            entered.update([node.inputs[0], *(scaling.inputs if scaling else ())])
            convolved.add(y)
        elif node.kind == "Add" and not convolved.isdisjoint(node.inputs):
            # A residual connection adds the gradient that entered the branch.
            if all(term in convolved or term in entered for term in node.inputs):
                convolved.add(y)
        elif node.kind == "Where" and node.inputs[1] in convolved:
            mask, g, otherwise = node.inputs
            if number(otherwise) == 0 and same_shape(g, y):
                return g * op.Cast(mask, to=FLOAT)
        return None

    return rewrite(graph, visit)
