"""An index of who writes and reads each tensor of a model."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from onnx import FunctionProto, GraphProto

from .protos import defined_in, subgraphs
from .source import Source
from .writing import Names

ANY_INPUT = range(1_000_000)

# Inputs whose values an operator merely rearranges.
_PASSED_ON = {
    **dict.fromkeys(("Cast", "CastLike", "Expand", "Flatten", "Identity", "Reshape", "Slice"), (0,)),
    **dict.fromkeys(("Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"), (0,)),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), (0,)),
    "Concat": ANY_INPUT,
}


class FlatNode(NamedTuple):
    """A node whose tensors have names that are unique in the whole model."""

    op_type: str
    input: list[str]
    output: list[str]
    function: tuple[str, str, str]


Use = tuple[FlatNode, int]


class Uses:
    """Who writes and reads each tensor, through calls of the model's functions.

    Functions and sibling subgraphs reuse names, so theirs are made unique; a stored tensor gets its entry's.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.stored = set(source.stored)
        self._parameters: dict[tuple[str, str, str], list[str]] = {}
        self.readers: dict[str, list[Use]] = defaultdict(list)
        self.writers: dict[str, FlatNode] = {}
        self.results: set[str] = set()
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

    def _add_scope(self, scope: GraphProto | FunctionProto, outer: ChainMap[str, str]) -> ChainMap[str, str]:
        own = {name: self._entry_names.get((id(scope), name)) or self._names.claim(name) for name in defined_in(scope)}
        names = outer.new_child(own)
        results = (getattr(output, "name", output) for output in scope.output)
        self.results.update(names.get(name, name) for name in results)
        self._add_nodes(scope, names)
        return names

    def _add_nodes(self, scope: GraphProto | FunctionProto, names: ChainMap[str, str]) -> None:
        for proto in scope.node:
            inputs = [self._separated.get((id(proto), i)) or names.get(n, n) for i, n in enumerate(proto.input)]
            outputs = [names.get(name, name) for name in proto.output]
            node = FlatNode(proto.op_type, inputs, outputs, (proto.domain, proto.op_type, proto.overload))
            self.writers.update(dict.fromkeys(filter(None, outputs), node))
            for index, name in enumerate(inputs):
                if name:
                    self.readers[name].append((node, index))
            for graph in subgraphs(proto):
                self._add_scope(graph, names)

    def final(self, name: str) -> Iterator[Use]:
        """The uses of a tensor that do more than rearrange it."""
        pending, seen = [name], {name}
        while pending:
            for node, index in self.readers.get(pending.pop(), ()):
                if node.function in self._parameters:
                    onward = self._parameters[node.function][index : index + 1]
                elif index in _PASSED_ON.get(node.op_type, ()):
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
        while (node := self.writers.get(name)) and node.op_type in _PASSED_ON and node.input and name not in seen:
            seen.add(name)
            name = node.input[0]
        return name, node
