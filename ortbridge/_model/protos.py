"""Walking over a ModelProto, and naming its parts in messages."""

from __future__ import annotations

import difflib
import heapq
from collections.abc import Iterable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from ..errors import ModelError


def domain_of(node: NodeProto) -> str:
    return "" if node.domain == "ai.onnx" else node.domain


def opset_of(model: ModelProto) -> int:
    return next((opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), 0)


def label(node: NodeProto) -> str:
    """The node's name, or one made from its operator and first output."""
    return node.name or f"{node.op_type}_{next(filter(None, node.output), '')}"


def printable(text: str) -> str:
    """Text from a model, with everything a terminal would act on spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def listed(names: Sequence[str], most: int) -> str:
    return printable(", ".join(names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    names = list(known)
    folded = {candidate.casefold(): candidate for candidate in names}
    if nearest := difflib.get_close_matches(str(name).casefold(), folded, n=1, cutoff=0.4):
        return f"the model has no {kind} {name!r}; did you mean {folded[nearest[0]]!r}?"
    some = ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")
    return f"the model has no {kind} {name!r}; it has {some or 'none'}"


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def scopes(root: ModelProto | GraphProto | FunctionProto) -> Iterator[GraphProto | FunctionProto]:
    """The main graph, then every function and subgraph; or one of those, then its subgraphs."""
    pending = [root.graph, *root.functions] if isinstance(root, ModelProto) else [root]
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


def auxiliary_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Those that `tensors` leaves out: the parts of sparse tensors, lists of tensors, functions' defaults."""
    for scope in scopes(model):
        attributes = [attribute for node in scope.node for attribute in node.attribute]
        if isinstance(scope, FunctionProto):
            attributes += scope.attribute_proto
            yield from (attribute.t for attribute in scope.attribute_proto if attribute.HasField("t"))
        sparse = [attribute.sparse_tensor for attribute in attributes if attribute.HasField("sparse_tensor")]
        for item in (*sparse, *getattr(scope, "sparse_initializer", ())):
            yield from (item.values, item.indices)
        yield from (tensor for attribute in attributes for tensor in attribute.tensors)


def defined_in(scope: GraphProto | FunctionProto) -> set[str]:
    """The names of a scope's own tensors."""
    names = {name for node in scope.node for name in node.output}
    if isinstance(scope, FunctionProto):
        names.update(scope.input)
    else:
        names.update(item.name for item in (*scope.input, *scope.initializer))
        names.update(item.values.name for item in scope.sparse_initializer)
    return names - {""}


def constants_in(scope: GraphProto | FunctionProto) -> dict[str, TensorProto]:
    """A scope's own initializers and Constant tensors, of any type."""
    nodes = (node for node in scope.node if node.op_type == "Constant" and node.attribute[0].HasField("t"))
    return {t.name: t for t in getattr(scope, "initializer", ())} | {n.output[0]: n.attribute[0].t for n in nodes}


def names_in(root: ModelProto | GraphProto) -> set[str]:
    return {name for scope in scopes(root) for name in defined_in(scope)}


def reads(node: NodeProto) -> set[str]:
    """The names a node needs, those that its subgraphs capture included."""
    names = set(node.input)
    for graph in subgraphs(node):
        inner = {name for child in graph.node for name in reads(child)} | {o.name for o in graph.output}
        names |= inner - defined_in(graph)
    return names - {""}


def in_running_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """The nodes sorted so that each follows its inputs, otherwise as listed."""
    nodes = list(nodes)
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, index) != index:
                raise ModelError(f"two nodes write the tensor {name!r}")
    needs = ([producers[name] for name in reads(node) if name in producers] for node in nodes)
    sorter = TopologicalSorter(dict(enumerate(needs)))
    try:
        sorter.prepare()
    except CycleError as error:
        raise ModelError(f"the graph has a cycle through node {label(nodes[min(error.args[1])])!r}") from None
    ready, ordered = list[int](), []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        sorter.done(index := heapq.heappop(ready))
        ordered.append(nodes[index])
    return ordered
