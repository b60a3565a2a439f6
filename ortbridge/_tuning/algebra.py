"""Removing nodes that change nothing, and joining those that undo each other."""

from __future__ import annotations

from .._ir.builder import emit, op
from .._ir.dims import is_static, product
from .._ir.graph import Graph, Node, Value
from .._ir.inference import sizes_in
from .._ir.rewriting import behind_aliases, rewrite
from .._ir.tensors import reshape, same_shape, transpose
from .._ir.traits import RESHAPES
from .._runtime.target import Target
from .matching import made_by, number


def permutation(node: Node) -> list[int] | None:
    shape = node.inputs[0].type.shape
    return node.attrs.get("perm") or (None if shape is None else list(range(len(shape)))[::-1])


def simplify(graph: Graph, target: Target) -> Graph:
    return rewrite(graph, _simplified)


def _simplified(node: Node) -> Value | None:
    if not node.inputs or node.body is not None:
        return None
    x, y, kind = node.inputs[0], node.outputs[0], node.kind
    if _checks_a_size(node):
        return None
    if kind in ("Identity", "Cast") and x.type == y.type:
        return x
    if kind == "Dropout" and len(node.outputs) == 1 and not node.is_random:
        return x
    if kind in (*RESHAPES, "Expand") and same_shape(x, y):
        return x
    if kind == "Slice" and len(node.inputs) < 5 and same_shape(x, y):  # only steps could reverse it
        return x
    if kind in (*RESHAPES, "Expand", "Mul", "Div") and (expanded := _expanded_last(node)) is not None:
        return expanded
    if kind in RESHAPES and (view := made_by(x, *RESHAPES)) and (direct := _one_view(view, node)) is not None:
        return direct
    if kind == "Transpose" and (perm := permutation(node)) is not None:
        if (first := made_by(x, "Transpose")) and (inner := permutation(first)) is not None:
            return transpose(first.inputs[0], [inner[axis] for axis in perm])
        moved = [axis for axis in perm if x.type.shape is None or x.shape[axis] != 1]
        if moved == sorted(moved) and is_static(y.type.shape):
            return reshape(x, list(y.shape))
    if kind == "Concat" and (parts := _non_empty(node)):
        return parts[0] if len(parts) == 1 else node.copy(parts).outputs[0]
    if kind in ("Mul", "Div") and number(node.inputs[1]) == 1 and same_shape(x, y):
        return x
    if kind in ("Add", "Sub", "Mul", "Div") and (operands := _unexpanded(node)):
        return node.copy(operands).outputs[0]
    if kind == "Pow" and number(node.inputs[1]) == 2 and same_shape(x, y):
        return op.Mul(x, x)
    return None


def _checks_a_size(node: Node) -> bool:
    """A Reshape to a size that is not known has an inferred shape only because it fails for any other."""
    return node.kind == "Reshape" and None in (sizes_in(node.inputs[1]) or ())


def _one_view(first: Node, second: Node) -> Value | None:
    x, y = first.inputs[0], second.outputs[0]
    if _checks_a_size(first):
        return None
    if is_static(first.outputs[0].type.shape) and is_static(y.type.shape):
        return reshape(x, list(y.shape))
    shapes = [value.type.shape for value in (x, first.outputs[0], y)]
    if None in shapes or len({product(shape or ()) for shape in shapes}) > 1:
        return None  # the runtime has yet to find out whether the sizes fit
    if same_shape(x, y):
        return x
    if second.kind == "Reshape" and (second.attrs.get("allowzero") or sizes_in(second.inputs[1]) == list(y.shape)):
        return second.copy([x, second.inputs[1]], {"allowzero": 1}).outputs[0]
    sizes = [size if isinstance(size, int) else -1 for size in y.shape]
    return reshape(x, sizes) if sizes.count(-1) <= 1 and 0 not in sizes else None


def _non_empty(concat: Node) -> list[Value]:
    """The operands that add to the result, if some do not, as an empty cache of keys does not."""
    axis, shapes = concat.attrs["axis"], [x.type.shape or () for x in concat.inputs]
    if not all(-len(shape) <= axis < len(shape) == len(shapes[0]) for shape in shapes):
        return []
    parts = [x for x in concat.inputs if x.shape[axis] != 0]
    return parts if len(parts) < len(shapes) else []


def _expanded_last(node: Node) -> Value | None:
    """`f(Expand(c))` as `Expand(f(c))` for a scalar c, such as the gradient of a sum."""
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
