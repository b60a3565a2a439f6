"""Making new graphs out of old ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial

from .dims import Shape
from .graph import Graph, Node, Value, building, ordered_nodes, placeholder

Rewriter = Callable[[Node], Value | Sequence[Value] | None]


def alias(value: Value, shape: Shape | None = None) -> Value:
    """A distinct value that equals `value`, optionally with a shape the caller vouches for. Free to run."""
    type_ = value.type if shape is None else value.type.with_shape(shape)
    return Node("Identity", [value], {}, [type_]).outputs[0]


def behind(value: Value, kinds: Container[str]) -> Value:
    """The value that a chain of nodes of these kinds, each reading the last as its first input, starts from."""
    while value.node is not None and value.node.kind in kinds:
        value = value.node.inputs[0]
    return value


behind_aliases = partial(behind, kinds=("Identity",))


def assume_shape(value: Value, shape: Shape | None) -> Value:
    """`value`, known from here on to have `shape`. Static sizes that were already known are kept."""
    known = value.type.shape
    if shape is None or known == shape or not value.is_tensor:
        return value
    if known is not None and len(known) == len(shape):
        shape = tuple(old if isinstance(old, int) else new for old, new in zip(known, shape, strict=True))
    return value if known == shape else alias(value, shape)


def replay(nodes: Iterable[Node], mapping: dict[Value, Value], rewriter: Rewriter | None = None) -> None:
    """Copy `nodes` onto the values in `mapping`, and add their outputs to it.

    The rewriter sees each copy, whose inputs are already rewritten, and returns its replacement or None.
    """
    for old in nodes:
        node = old.copy([mapping.get(value, value) for value in old.inputs])
        outputs = node.outputs if rewriter is None else _rewritten(node, rewriter) or node.outputs
        for before, after in zip(old.outputs, outputs, strict=True):
            mapping.setdefault(before, after)


def _rewritten(node: Node, rewriter: Rewriter) -> list[Value] | None:
    with building(origin=node.origin):
        replacement = rewriter(node)
        if replacement is None:
            return None
        return adopt(node, [replacement] if isinstance(replacement, Value) else replacement)


def rewrite_node(node: Node, mapping: dict[Value, Value], rewriter: Rewriter) -> None:
    """One step of `rewrite`. Up to the first change nothing is copied; after it all is, to keep the order."""
    if mapping:
        replay([node], mapping, rewriter)
    elif outputs := _rewritten(node, rewriter):
        mapping.update(zip(node.outputs, outputs, strict=True))


def adopt(node: Node, replacement: Sequence[Value]) -> list[Value]:
    """Give the values that replace a node's outputs the names and shapes that those had."""
    adopted = []
    for old, new in zip(node.outputs, replacement[: len(node.outputs)], strict=True):
        new = assume_shape(new, old.type.shape)
        if new.name is None and new.serial > node.serial:
            new.name = old.name
        adopted.append(new)
    return adopted


def rewrite(graph: Graph, rewriter: Rewriter) -> Graph:
    """Apply `rewriter` to every node of `graph`, but not to those of its subgraphs."""
    return rewrite_each(graph, dict.fromkeys(graph.nodes(), rewriter))


def rewrite_each(graph: Graph, rewriters: Mapping[Node, Rewriter]) -> Graph:
    """Like `rewrite`, for nodes that were chosen by looking at the whole graph, each with its own rewriter."""
    mapping: dict[Value, Value] = {}
    with building(graph.opsets):
        for node in graph.nodes() if rewriters else ():
            if node in rewriters:
                rewrite_node(node, mapping, rewriters[node])
            elif mapping:
                replay([node], mapping)
    return mapped(graph, mapping)


def with_subgraphs(node: Node, change: Callable[[Graph], Graph]) -> Sequence[Value]:
    """The outputs of a copy of `node` whose graph attributes went through `change`."""
    return node.copy(node.inputs, {k: change(a) if isinstance(a, Graph) else a for k, a in node.attrs.items()}).outputs


def mapped(graph: Graph, mapping: Mapping[Value, Value]) -> Graph:
    """The graph whose outputs are those that `mapping` gives for this one's."""
    return Graph(graph.inputs, [mapping.get(v, v) for v in graph.outputs], graph.opsets) if mapping else graph


def inline(graph: Graph, arguments: Sequence[Value]) -> list[Value]:
    """The outputs of `graph` on arguments that have the shapes of its inputs."""
    mapping = {
        parameter: assume_shape(argument, parameter.type.shape)
        for parameter, argument in zip(graph.inputs, arguments, strict=True)
    }
    replay(graph.nodes(), mapping)
    return [mapping.get(value, value) for value in graph.outputs]


def extract(inputs: Sequence[Value], outputs: Sequence[Value], after: int = -1) -> Graph:
    """The part of a computation between `inputs`, which may be any values, and `outputs`."""
    parameters = [value if value.node is None else placeholder(value.type, value.name) for value in inputs]
    mapping = dict(zip(inputs, parameters, strict=True))
    replay(ordered_nodes(outputs, stop=set(inputs), after=after), mapping)
    return Graph(parameters, [mapping.get(value, value) for value in outputs])


def readers(graph: Graph) -> dict[Value, list[Node | None]]:
    """Who reads each value; None stands for the graph's caller."""
    found: dict[Value, list[Node | None]] = defaultdict(list)
    for node in graph.nodes():
        for value in node.operands:
            found[value].append(node)
    for value in graph.outputs:
        found[value].append(None)
    return found
