"""Removing nodes that change nothing, and joining those that undo each other."""

from __future__ import annotations

from ..._graph.builder import emit, op
from ..._graph.dims import is_static
from ..._graph.ir import Graph, Node, Value
from ..._graph.rewriting import behind_aliases, rewrite
from ..._graph.tensors import reshape, same_shape, transpose
from ..target import Target
from .matching import made_by, number

VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def permutation(node: Node) -> list[int] | None:
    shape = node.inputs[0].type.shape
    return node.attrs.get("perm") or (None if shape is None else list(range(len(shape)))[::-1])


def simplify(graph: Graph, target: Target) -> Graph:
    return rewrite(graph, _simplified)


def _simplified(node: Node) -> Value | None:
    if not node.inputs or node.body is not None:
        return None
    x, y, kind = node.inputs[0], node.outputs[0], node.kind
    if kind in ("Identity", "Cast") and x.type == y.type:
        return x
    if kind == "Dropout" and len(node.outputs) == 1 and not node.is_random:
        return x
    if kind in (*VIEWS, "Expand") and same_shape(x, y):
        return x
    if kind in (*VIEWS, "Expand", "Mul", "Div") and (spread := _spread_last(node)) is not None:
        return spread
    if kind in VIEWS and is_static(y.type.shape) and is_static(x.type.shape) and (view := made_by(x, *VIEWS)):
        return reshape(view.inputs[0], list(y.shape))
    if kind == "Transpose" and (perm := permutation(node)) is not None:
        if (first := made_by(x, "Transpose")) and (inner := permutation(first)) is not None:
            return transpose(first.inputs[0], [inner[axis] for axis in perm])
        moved = [axis for axis in perm if x.type.shape is None or x.shape[axis] != 1]
        if moved == sorted(moved) and is_static(y.type.shape):
            return reshape(x, list(y.shape))
    if kind in ("Mul", "Div") and number(node.inputs[1]) == 1 and same_shape(x, y):
        return x
    if kind in ("Add", "Sub", "Mul", "Div") and (operands := _unexpanded(node)):
        return node.copy(operands).outputs[0]
    if kind == "Pow" and number(node.inputs[1]) == 2 and same_shape(x, y):
        return op.Mul(x, x)
    return None


def _spread_last(node: Node) -> Value | None:
    """A node on a number that was expanded, such as the gradient of a sum, as a node on that number."""
    expand, y = made_by(behind_aliases(node.inputs[0]), "Expand"), node.outputs[0]
    if expand is None or expand.inputs[0].type.shape != ():
        return None
    if not is_static(expand.outputs[0].type.shape) or not is_static(y.type.shape):
        return None  # the runtime has yet to find out whether the sizes fit
    element = expand.inputs[0]
    if node.kind in ("Mul", "Div"):
        if node.inputs[1].type.shape != ():
            return None
        element = emit(node.kind, [element, node.inputs[1]], {})[0]
    return op.Expand(element, list(y.shape))


def _unexpanded(node: Node) -> list[Value] | None:
    """The operands without an Expand that broadcasting against the other one would do anyway."""
    for position in (0, 1):
        expand = made_by(behind_aliases(node.inputs[position]), "Expand")
        if (
            expand
            and same_shape(node.inputs[1 - position], node.outputs[0])
            and is_static(expand.outputs[0].type.shape)
        ):
            return [expand.inputs[0] if index == position else value for index, value in enumerate(node.inputs)]
    return None
