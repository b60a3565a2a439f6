"""Looking at the nodes behind a value."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from ..._graph.ir import Graph, Node, Value, building
from ..._graph.rewriting import mapped, rewrite_node


def made_by(value: Value | None, *kinds: str) -> Node | None:
    node = None if value is None else value.node
    return node if node is not None and node.kind in kinds and node.body is None else None


def number(value: Value | None) -> float | None:
    """The value of a constant with one element."""
    if value is None or value.data is None or value.data.size != 1 or value.data.dtype.kind not in "fi":
        return None
    return float(value.data.item())


def scaled(value: Value) -> tuple[Value, float] | None:
    """`(x, c)` if the value is `x * c` or `x / (1 / c)` for a number that leaves the shape alone."""
    node = made_by(value, "Mul", "Div")
    if node is None or not value.is_float:
        return None
    a, b = node.inputs
    for x, factor in [(a, number(b))] + ([(b, number(a))] if node.kind == "Mul" else []):
        if factor and x.type.shape == value.type.shape is not None:
            return x, factor if node.kind == "Mul" else 1 / factor
    return None


Fuser = Callable[[Node, Callable[[Value], bool]], Value | Sequence[Value] | None]


def fuse(graph: Graph, fuser: Fuser) -> Graph:
    """Like `rewrite`, and `fuser(node, is_private)` can ask whether a value has just one reader."""
    nodes = graph.nodes()
    uses = Counter(value for node in nodes for value in node.operands)
    uses.update(graph.outputs)
    current: Counter[Value] = Counter({value: uses[value] for value in graph.inputs})
    mapping: dict[Value, Value] = {}

    def is_private(value: Value) -> bool:
        return current[value] <= 1

    def fused(node: Node) -> Value | Sequence[Value] | None:
        return None if node.body else fuser(node, is_private)

    with building(graph.opsets):
        for node in nodes:
            rewrite_node(node, mapping, fused)
            for value in node.outputs:
                current[mapping.get(value, value)] += uses[value]
    return mapped(graph, mapping)
