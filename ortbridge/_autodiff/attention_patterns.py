"""Finding attention over many tokens: a product, a Softmax and a product, with whatever lies between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, reduce
from typing import Any

from .._ir.builder import emit, op, vector
from .._ir.dims import Dim, Expression, InputSize, symbols_in, typical_size
from .._ir.graph import Graph, Node, Value, downstream, ordered_nodes
from .._ir.rewriting import behind_aliases, readers, rewrite
from .._ir.tensors import count, scalar, squeeze
from .._ir.traits import ELEMENTWISE, REDUCTIONS, RESHAPES
from .._ir.types import DOUBLE, FLOAT
from .._tracing.tracer import function_body

# Up to here, a matrix of tokens by tokens is little larger than the queries, and is saved like any other tensor.
MOST_SHORT_TOKENS = 128

_BETWEEN_PRODUCTS = ELEMENTWISE | RESHAPES | REDUCTIONS | {"Concat", "Slice", "Softmax"}
# These change a score by no more than their input changes.
_GENTLE = RESHAPES | {"Add", "Cast", "Clip", "Identity", "Max", "Min", "Neg", "Sub", "Tanh"}
_LARGEST_FACTOR = 1e3

Typical = Callable[[Dim], int]


def typical_sizes(nodes: Iterable[Node]) -> Typical:
    """A size that inference lost track of is taken to be as large as the largest of the inputs' open sizes."""
    shapes = {value.type.shape or () for node in nodes for value in node.operands if value.node is None}
    symbols = {symbol for shape in shapes for dim in shape for symbol in symbols_in(dim)}
    largest = max((symbol.typical for symbol in symbols if isinstance(symbol, InputSize)), default=1)
    return lambda dim: largest if (size := typical_size(dim)) is None else size


def _is_long(value: Value, typical: Typical, least_rank: int = 3) -> bool:
    shape = value.type.shape or ()
    return len(shape) >= least_rank and 0 not in shape and min(map(typical, shape[-2:])) > MOST_SHORT_TOKENS


def _is_long_fused(node: Node, typical: Typical) -> bool:
    shapes: list[Any] = [value.type.shape or () for value in node.inputs[:2]] if node.kind == "Attention" else [()]
    return all(len(shape) > 2 and typical(shape[-2]) > MOST_SHORT_TOKENS for shape in shapes)


def may_hold_long_attention(nodes: Sequence[Node]) -> bool:
    candidates = [node for node in nodes if node.kind in ("Softmax", "Attention")]
    typical = typical_sizes(nodes if candidates else ())
    return any(_is_long_fused(node, typical) or _is_long(node.outputs[0], typical) for node in candidates)


def written_out(graph: Graph, typical: Typical) -> Graph:
    """Long Attention nodes as their definitions, and no long matrix computed only so that its shape can be read."""
    graph = rewrite(graph, lambda node: function_body(node) if _is_long_fused(node, typical) else None)
    first_seen: dict[Dim, tuple[Value, int]] = {}

    def size(dim: Dim) -> Any:
        if isinstance(dim, Expression) and dim.function in ("+", "*", "|"):
            combine = {"+": op.Add, "*": op.Mul, "|": op.Max}[dim.function]
            return reduce(combine, [vector([size(operand)]) for operand in dim.operands])
        return dim if isinstance(dim, int) else first_seen[dim][0].dim(first_seen[dim][1])

    def from_elsewhere(node: Node) -> Value | None:
        for value in node.operands:
            for axis, dim in enumerate(value.type.shape or ()):
                first_seen.setdefault(dim, (value, axis))
        if node.kind not in ("Shape", "Size") or not _is_long(node.inputs[0], typical, 2):
            return None
        try:
            sizes = list(map(size, node.inputs[0].shape[node.attrs.get("start", 0) : node.attrs.get("end")]))
        except KeyError:
            return None
        return vector(sizes) if node.kind == "Shape" else scalar(count(sizes))

    return rewrite(graph, from_elsewhere)


class LongAttention:
    """`last` multiplies the weights by the values. `inner` holds the matrices on the way there, which only it needs."""

    def __init__(self, last: Node, matrices: set[Value]) -> None:
        self.last = last
        self.inner, pending = set[Value](), [last.inputs[0]]
        while pending:
            value = pending.pop()
            assert value.node is not None
            if value not in self.inner:
                self.inner.add(value)
                pending += [v for v in value.node.operands if v in matrices and value.node.kind != "MatMul"]
        outer = {v for value in self.inner if value.node for v in value.node.operands} - self.inner
        self.nodes = ordered_nodes([last.inputs[0]], stop=outer)
        self.products = [node for node in self.nodes if node.kind == "MatMul"]
        self.softmaxes = [node for node in self.nodes if node.kind == "Softmax"]

    @cached_property
    def can_skip_hidden_keys(self) -> bool:
        """Whether a score far below the others stays so, and a weight of zero stays zero, for finite operands."""
        if len(self.softmaxes) != 1 or self.softmaxes[0].attrs.get("axis", -1) not in (
            -1,
            self.last.inputs[0].rank - 1,
        ):
            return False
        weights = set(self.softmaxes[0].outputs)
        for node in self.nodes:
            is_after = not weights.isdisjoint(node.operands)
            weights.update(node.outputs if is_after else ())
            if node.kind in ("MatMul", "Softmax") or (is_after and node.kind == "IsNaN"):
                continue
            if node.outputs[0].dtype not in (FLOAT, DOUBLE) or not self._is_tame(node, is_after):
                return False
        return True

    def shrinkage_after(self, node: Node) -> float:
        """The least that the later nodes may multiply a node's scores by, if hidden keys can be skipped."""
        later, least = downstream(self.nodes, node.outputs), 1.0
        for step in self.nodes:
            if step.kind in ("Mul", "Div") and step.outputs[0] in later:
                factor = abs(number(step.inputs[1]) or number(step.inputs[0]) or 1)
                least *= min(1.0, factor if step.kind == "Mul" else 1 / factor)
        return least

    def _is_tame(self, node: Node, is_after_softmax: bool) -> bool:
        if node.kind in ("Mul", "Div"):
            factor = number(node.inputs[1]) or (node.kind == "Mul" and number(node.inputs[0])) or 0
            return 1 / _LARGEST_FACTOR <= abs(factor) <= _LARGEST_FACTOR
        if node.kind == "Where":
            return not is_after_softmax or all(x in self.inner or number(x) == 0 for x in node.inputs[1:])
        return node.kind in (RESHAPES | {"Cast", "Identity"} if is_after_softmax else _GENTLE)


def number(value: Value) -> float | None:
    data = behind_aliases(value).data
    return float(data.item()) if data is not None and data.size == 1 else None


def find_attention(graph: Graph, typical: Typical) -> Iterator[LongAttention]:
    matrices, weights, read_by = set[Value](), set[Value](), readers(graph)
    for node in graph.nodes():
        y = node.outputs[0]
        if node.kind == "MatMul" and all(len(x.type.shape or ()) > 1 for x in node.inputs):
            if node.inputs[0] in weights:
                found = LongAttention(node, matrices)
                if {reader for value in found.inner for reader in read_by[value]} <= {node, *found.nodes}:
                    yield found
            elif _is_long(y, typical):
                matrices.add(y)
        elif node.kind in _BETWEEN_PRODUCTS and y.type.shape is not None and not matrices.isdisjoint(node.operands):
            matrices.add(y)
            if node.kind == "Softmax" or not weights.isdisjoint(node.operands):
                weights.add(y)


def without_repeated_heads(x: Value) -> Value | None:
    """Keys or values [batch, heads, ·, ·] before grouped-query attention repeated each head, if it did."""
    node = behind_aliases(x).node
    if node is None or len(x.type.shape or ()) != 4:
        return None
    is_scaling = node.kind in ("Mul", "Div") and number(node.inputs[1]) is not None
    if is_scaling or (node.kind == "Transpose" and node.attrs.get("perm") == [0, 1, 3, 2]):
        source = without_repeated_heads(node.inputs[0])
        return None if source is None else emit(node.kind, [source, *node.inputs[1:]], node.attrs)[0]
    expand = behind_aliases(node.inputs[0]).node if node.kind == "Reshape" else None
    if expand is None or expand.kind != "Expand" or len(expand.inputs[0].type.shape or ()) != 5:
        return None
    (batch, heads, one, *matrix), repeated = expand.inputs[0].shape, expand.outputs[0].type.shape or ()
    fits = one == 1 and (*repeated[:2], *repeated[3:]) == (batch, heads, *matrix)
    fits = fits and (x.shape[0], *x.shape[2:]) == (batch, *matrix) and isinstance(x.shape[1], int)
    return squeeze(expand.inputs[0], [2]) if fits and isinstance(heads, int) else None
