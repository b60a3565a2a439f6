"""An index of who writes and reads each tensor of a model."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from onnx import FunctionProto, GraphProto, NodeProto, TensorProto, defs

from .._ir.traits import CASTS, COPYING, SHAPE_READERS
from .._ir.writing import Names
from .protos import defined_in, subgraphs
from .source import Source

ANY_INPUT = range(1_000_000)

# Inputs whose values an operator merely rearranges.
PASSED_ON = {**dict.fromkeys(COPYING | CASTS | {"QuantizeLinear", "DequantizeLinear"}, (0,)), "Concat": ANY_INPUT}

PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "FusedMatMul", "FusedGemm", "FusedConv", "Einsum")


class FlatNode(NamedTuple):
    """A node whose tensors have names that are unique in the whole model."""

    op_type: str
    input: list[str]
    output: list[str]
    function: tuple[str, str, str]
    proto: NodeProto
    scope: GraphProto | FunctionProto


Use = tuple[FlatNode, int]


class Uses:
    """Who writes and reads each tensor, through calls of the model's functions.

    Functions and sibling subgraphs reuse names, so theirs are made unique; a stored tensor gets its entry's.
    """

    def __init__(self, source: Source) -> None:
        self.stored = set(source.stored)
        self.nodes: list[FlatNode] = []
        self.tensors: dict[str, TensorProto] = {}  # initializers and Constants, of any type
        self._parameters: dict[tuple[str, str, str], list[str]] = {}
        self.readers: dict[str, list[Use]] = defaultdict(list)
        self.writers: dict[str, FlatNode] = {}
        self.results: set[str] = set()
        self._onward: dict[str, list[str]] = defaultdict(list)
        self._backward: dict[str, list[str]] = defaultdict(list)
        self._entry_names = {(id(e.scope), e.reads_as): name for name, e in source.stored.items() if not e.reader}
        self._separated = {(id(e.reader[0]), e.reader[1]): name for name, e in source.stored.items() if e.reader}
        main = source.proto.graph
        self._names = Names(defined_in(main) | self.stored)
        self._add_nodes(main, ChainMap())
        for function in source.proto.functions:
            names = self._add_scope(function, ChainMap())
            self._parameters[function.domain, function.name, function.overload] = [
                names[n] for n in function.input if n
            ]
        for node in self.nodes:
            for argument, parameter in zip(node.input, self._parameters.get(node.function, ()), strict=False):
                self._connect([argument], [parameter])

    def _connect(self, sources: list[str], results: list[str]) -> None:
        for name in filter(None, sources):
            self._onward[name] += filter(None, results)
        for name in filter(None, results):
            self._backward[name] += filter(None, sources)

    def _add_scope(self, scope: GraphProto | FunctionProto, outer: ChainMap[str, str]) -> ChainMap[str, str]:
        own = {name: self._entry_names.get((id(scope), name)) or self._names.claim(name) for name in defined_in(scope)}
        names = outer.new_child(own)
        results = (getattr(output, "name", output) for output in scope.output)
        self.results.update(names.get(name, name) for name in results)
        self._add_nodes(scope, names)
        return names

    def _add_nodes(self, scope: GraphProto | FunctionProto, names: ChainMap[str, str]) -> None:
        self.tensors.update((names.get(t.name, t.name), t) for t in getattr(scope, "initializer", ()))
        for proto in scope.node:
            inputs = [self._separated.get((id(proto), i)) or names.get(n, n) for i, n in enumerate(proto.input)]
            outputs = [names.get(name, name) for name in proto.output]
            node = FlatNode(_kind(proto), inputs, outputs, (proto.domain, proto.op_type, proto.overload), proto, scope)
            self.nodes.append(node)
            if node.op_type == "Constant" and outputs:
                self.tensors.update((outputs[0], a.t) for a in proto.attribute if a.HasField("t"))
            self.writers.update(dict.fromkeys(filter(None, outputs), node))
            for index, name in enumerate(inputs):
                if name:
                    self.readers[name].append((node, index))
            self._connect([] if node.op_type in SHAPE_READERS else inputs, outputs)
            for graph in subgraphs(proto):
                inner = self._add_scope(graph, names)
                self._connect([*inputs, *outputs], [inner.get(item.name, "") for item in graph.input])
                self._connect([inner.get(item.name, "") for item in graph.output], outputs)

    def is_call(self, node: FlatNode) -> bool:
        return node.function in self._parameters

    def downstream(self, names: Iterable[str]) -> set[str]:
        """These tensors, and all whose values depend on them."""
        return _closure(names, self._onward, lambda _: True)

    def upstream(self, names: Iterable[str], passes: Callable[[str], bool] = lambda _: True) -> set[str]:
        """These tensors and all that they depend on, looking only behind those that `passes` accepts."""
        return _closure(names, self._backward, passes)

    def final(self, name: str) -> Iterator[Use]:
        """The uses of a tensor that do more than rearrange it."""
        pending, seen = [name], {name}
        while pending:
            for node, index in self.readers.get(pending.pop(), ()):
                if node.function in self._parameters:
                    onward = self._parameters[node.function][index : index + 1]
                elif index in PASSED_ON.get(node.op_type, ()):
                    onward = list(node.output)
                else:
                    onward = []
                if not onward or self.results.intersection(onward):
                    yield node, index
                pending.extend(item for item in onward if item not in seen)
                seen.update(onward)

    def origin(self, name: str) -> tuple[str, FlatNode | None]:
        """The tensor that `name` is a rearrangement of, and the node that computes that."""
        seen = set()
        while (node := self.writers.get(name)) and node.op_type in PASSED_ON and node.input and name not in seen:
            seen.add(name)
            name = node.input[0]
        return name, node


def _kind(node: NodeProto) -> str:
    """Another domain may use a standard operator's name for one with other operands, which is then not taken for it."""
    if node.domain in ("", "com.microsoft") or not defs.has(node.op_type):
        return node.op_type
    schema = defs.get_schema(node.op_type)
    fits = schema.min_input <= len(node.input) <= schema.max_input and len(node.output) >= schema.min_output
    return node.op_type if fits else f"{node.domain}.{node.op_type}"


def _closure(names: Iterable[str], edges: Mapping[str, list[str]], passes: Callable[[str], bool]) -> set[str]:
    found = set(names)
    pending = list(found)
    while pending:
        if passes(name := pending.pop()):
            new = set(edges.get(name, ())) - found
            found |= new
            pending += new
    return found
