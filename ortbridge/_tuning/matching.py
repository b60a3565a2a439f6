"""Looking at the nodes behind a value."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._ir.graph import Graph, Node, Value, building
from .._ir.rewriting import behind_aliases, mapped, rewrite_node

_LARGEST_MOVED_FACTOR = 2.0**32


def made_by(value: Value | None, *kinds: str) -> Node | None:
    node = None if value is None else value.node
    return node if node is not None and node.kind in kinds and node.body is None else None


def number(value: Value | None) -> float | None:
    """The value of a constant with one element."""
    if value is None or value.data is None or value.data.size != 1 or value.data.dtype.kind not in "fi":
        return None
    return float(value.data.item())


def is_zero(x: Value) -> bool:
    x = behind_aliases(x)
    fill = made_by(x, "ConstantOfShape")
    return fill.attrs.get("value", 0) == 0 if fill else x.data is not None and not x.data.any()


def is_moderate(factor: float | None) -> bool:
    """Whether a factor may be applied earlier or later. An extreme one would overflow or vanish elsewhere."""
    return factor is not None and 1 / _LARGEST_MOVED_FACTOR <= abs(factor) <= _LARGEST_MOVED_FACTOR


def scaled(value: Value) -> tuple[Value, float] | None:
    """`(x, c)` if the value is `x * c` or `x / (1 / c)` for a moderate number that leaves the shape alone."""
    node = made_by(value, "Mul", "Div")
    if node is None or not value.is_float:
        return None
    a, b = node.inputs
    for x, factor in [(a, number(b))] + ([(b, number(a))] if node.kind == "Mul" else []):
        if is_moderate(factor) and factor and x.type.shape == value.type.shape is not None:
            return x, factor if node.kind == "Mul" else 1 / factor
    return None


IsPrivate = Callable[[Value], bool]
Fuser = Callable[[Node, IsPrivate], Value | Sequence[Value] | None]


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


Pattern = str | int | tuple[Any, ...]
Found = dict[str, Value]


def match(value: Value, pattern: Pattern) -> Found | None:
    """The values that the names in a pattern stand for, if `value` is computed as it says.

    A pattern is a name, a number, `(operator, *operands)`, or `("as", name, pattern)`. The operands of Add and Mul
    match in either order. Attributes are not compared.
    """
    return next(_matches([(value, pattern)], {}), None)


def _matches(pending: list[tuple[Value, Pattern]], found: Found) -> Iterator[Found]:
    if not pending:
        yield found
        return
    (value, pattern), *rest = pending
    if isinstance(pattern, str):
        if found.get(pattern, value) is value:
            yield from _matches(rest, {**found, pattern: value})
    elif isinstance(pattern, int):
        if number(value) == pattern:
            yield from _matches(rest, found)
    elif pattern[0] == "as":
        yield from _matches([(value, pattern[1]), (value, pattern[2]), *rest], found)
    elif (node := made_by(value, pattern[0])) and len(node.inputs) == len(pattern) - 1:
        for operands in [node.inputs, node.inputs[::-1]] if node.kind in ("Add", "Mul") else [node.inputs]:
            yield from _matches([*zip(operands, pattern[1:], strict=True), *rest], found)
