"""Rotary embeddings, as transformers writes them out, on the runtime's kernel in both passes."""

from __future__ import annotations

from collections.abc import Sequence

from .._autodiff.custom import with_gradient
from .._ir.builder import emit, op
from .._ir.graph import Graph, Node, Value
from .._ir.inference import output_types
from .._ir.rewriting import behind_aliases, rewrite_each
from .._ir.tensors import arange, count, narrow, reshape, same_shape
from .._ir.traits import UNARY
from .._ir.types import BOOL, FLOAT, INT64, Type
from .._runtime.target import Target
from .._tracing.expansions.fused import MICROSOFT
from .matching import made_by, match, scaled

_HALF_TURN = ("as", "turned", ("Concat", ("Neg", "second"), "first"))
_ROTARY = ("Add", ("Mul", "x", "cosines"), ("Mul", _HALF_TURN, "sines"))


def rotate_by_the_kernel(graph: Graph, target: Target) -> Graph:
    """Just before differentiating. The result has a first derivative only."""
    ends = [node for node in graph.nodes() if target.is_plain_cpu and node.kind == "Add" and _operands(node)]
    return rewrite_each(graph, dict.fromkeys(ends, _rotated))


def _operands(node: Node) -> tuple[Value, Value, Value] | None:
    """The input [batch, heads, tokens, width] and the two tables, if the node ends a rotary embedding."""
    y = node.outputs[0]
    if y.dtype != FLOAT or len(y.type.shape or ()) != 4 or 0 in y.shape or not (found := match(y, _ROTARY)):
        return None
    x, cosines, turn = found["x"], found["cosines"], found["turned"].node
    x, cosines = (x, cosines) if _half(found["first"], x) else (cosines, x)  # the factors come in either order
    is_turn = turn is not None and turn.attrs["axis"] in (-1, 3) and same_shape(x, y)
    if not is_turn or (_half(found["first"], x), _half(found["second"], x)) != ("first", "second"):
        return None
    tables = cosines, found["sines"]
    fits = same_shape(*tables) and cosines.shape in ((rows, 1, *x.shape[2:]) for rows in (1, x.shape[0]))
    return (x, *tables) if fits and all(map(_repeats_its_half, tables)) and _are_fixed(tables) else None


def _half(part: Value, x: Value) -> str | None:
    """Which half of the last axis of `x` this is."""
    node = made_by(part, "Slice")
    if node is None or node.inputs[0] is not x or len(x.type.shape or ()) != 4 or len(node.inputs) < 4:
        return None
    if not isinstance(width := x.shape[-1], int) or any(v is None or v.data is None for v in node.inputs[1:]):
        return None
    start, end, axis, *step = (v.data.tolist() for v in node.inputs[1:])
    if axis not in ([3], [-1]) or step not in ([], [[1]]) or width % 2:
        return None
    return {range(width // 2): "first", range(width // 2, width): "second"}.get(range(width)[start[0] : end[0]])


def _repeats_its_half(table: Value) -> bool:
    while (node := table.node) is not None and node.body is None and table.type.shape:
        if node.kind == "Concat":
            parts = list(map(behind_aliases, node.inputs))
            return len(parts) == 2 and parts[0] is parts[1] and node.attrs["axis"] in (-1, table.rank - 1)
        source = scaling[0] if (scaling := scaled(table)) else node.inputs[0]
        is_by_element = scaling or node.kind in UNARY or node.kind in ("Reshape", "Unsqueeze")
        if not is_by_element or (source.type.shape or ())[-1:] != table.shape[-1:]:
            break
        table = source
    return False


def _are_fixed(tables: Sequence[Value]) -> bool:
    """Whether no gradient can reach them: they come from constants, whole numbers and sizes."""
    pending, seen = list(tables), set(tables)
    while pending:
        value = pending.pop()
        if value.node is None and value.data is None and value.is_float:
            return False
        if value.node is not None and value.dtype not in (BOOL, INT64):
            pending += set(value.node.operands) - seen
            seen.update(value.node.operands)
    return True


def _rotated(node: Node) -> Value | None:
    if (operands := _operands(node)) is None:
        return None
    x, *tables = operands
    sizes, half = [tables[0].dim(0), tables[0].dim(2)], x.dim(3) // 2
    positions = op.Expand(reshape(arange(count(sizes)), sizes), [x.dim(0), 1])
    cosines, sines = (reshape(narrow(table, 3, 0, half), [-1, half]) for table in tables)

    def turn_back(inputs: list[Value], _: object, gradients: list[Value | None], __: object) -> list[Value | None]:
        (g,), (positions, cosines, sines) = gradients, inputs[1:]
        return [None if g is None else _kernel([g, positions, cosines, -sines])[0], None, None, None]

    return with_gradient(_kernel, [x, positions, cosines, sines], turn_back)[0]


def _kernel(inputs: list[Value]) -> Sequence[Value]:
    return emit("RotaryEmbedding", inputs, {}, domain=MICROSOFT)


@output_types("RotaryEmbedding", domain=MICROSOFT)
def _like_its_input(x: Value, *tables: Value, **attrs: object) -> Type:
    return x.type
