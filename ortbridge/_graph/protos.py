"""Walking over a ModelProto, and naming its parts in messages."""

from __future__ import annotations

import difflib
import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from ..errors import ModelError


def domain_of(node: NodeProto) -> str:
    return "" if node.domain == "ai.onnx" else node.domain


def label(node: NodeProto) -> str:
    """The node's name, or one made from its operator and first output."""
    return node.name or f"{node.op_type}_{next(filter(None, node.output), '')}"


def printable(text: str) -> str:
    """Text from a model, with everything a terminal would act on spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    names = list(known)
    folded = {candidate.casefold(): candidate for candidate in names}
    if nearest := difflib.get_close_matches(str(name).casefold(), folded, n=1, cutoff=0.4):
        return f"the model has no {kind} {name!r}; did you mean {folded[nearest[0]]!r}?"
    listed = ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")
    return f"the model has no {kind} {name!r}; it has {listed or 'none'}"


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def scopes(model: ModelProto) -> Iterator[GraphProto | FunctionProto]:
    """The main graph, then every function and subgraph."""
    pending: list[GraphProto | FunctionProto] = [model.graph, *model.functions]
    for scope in pending:
        yield scope
        pending.extend(graph for node in scope.node for graph in subgraphs(node))


def tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every dense tensor in the model. Stored models rely on this order."""
    for scope in scopes(model):
        if isinstance(scope, GraphProto):
            yield from scope.initializer
        for node in scope.node:
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def names_in(model: ModelProto) -> set[str]:
    names: set[str] = set()
    for scope in scopes(model):
        if isinstance(scope, GraphProto):
            names.update(item.name for item in (*scope.input, *scope.initializer))
        for node in scope.node:
            names.update(node.output)
    return names


def reads(node: NodeProto) -> set[str]:
    """The names a node needs, those that its subgraphs capture included."""
    names = set(node.input)
    for graph in subgraphs(node):
        inner = {name for child in graph.node for name in reads(child)} | {o.name for o in graph.output}
        inner -= {item.name for item in (*graph.input, *graph.initializer)}
        names |= inner - {name for child in graph.node for name in child.output}
    return names - {""}


def in_running_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """The nodes sorted so that each follows its inputs, otherwise as listed."""
    nodes = list(nodes)
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, index) != index:
                raise ModelError(f"two nodes write the tensor {name!r}")
    waiting = [{producers[name] for name in reads(node) if name in producers} for node in nodes]
    followers = defaultdict(list)
    for index, needed in enumerate(waiting):
        for producer in needed:
            followers[producer].append(index)
    ready = [index for index, needed in enumerate(waiting) if not needed]
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(nodes[index])
        for follower in followers[index]:
            waiting[follower].remove(index)
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    if len(ordered) < len(nodes):
        index, seen = next(i for i, needed in enumerate(waiting) if needed), set()
        while index not in seen:
            seen.add(index)
            index = min(waiting[index])
        raise ModelError(f"the graph has a cycle through node {label(nodes[index])!r}")
    return ordered
