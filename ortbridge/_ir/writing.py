"""Turning a graph into a ModelProto."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, helper, numpy_helper

from .attributes import node_proto, schema_of
from .dims import is_static
from .folding import LARGEST_FOLDED
from .graph import Graph, Node, Origin, Value, building
from .rewriting import behind_aliases
from .types import UNDEFINED, type_to_proto

_IR_VERSION_OF_OPSET = {20: 9, 21: 10, 22: 10, 23: 11, 24: 12, 25: 13, 26: 13, 27: 13}


class Written(NamedTuple):
    model: ModelProto
    origins: dict[str, Origin]  # by the name of the written node


class Names:
    """Hands out unused names: the one asked for, or that with the first free number from 2."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._tried: Counter[str] = Counter()

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._tried[wanted] += 1
            name = f"{wanted}{self._tried[wanted] + 1}"
        self._taken.add(name)
        return name


def write(
    graph: Graph,
    input_names: Sequence[str],
    output_names: Sequence[str],
    *,
    stored: Mapping[Value, np.ndarray] | None = None,
    name: str = "ortbridge",
    slashes: bool = True,
) -> Written:
    """Write `graph`. `stored` gives values to placeholders that are not among its inputs. Without `slashes`,
    the names of inner tensors have none.

    Every output is written by a node of its own, unless it has the name of the input that it is: the
    runtime would otherwise hand out one buffer twice, or leave a bound one unwritten.
    """
    model = ModelProto(producer_name="ortbridge")
    model.graph.name = name
    writer = _Writer(model.graph, [*input_names, *output_names], stored or {}, slashes)
    with building(graph.opsets):
        writer.write_graph(graph, model.graph, input_names, output_names)
    for domain in sorted(writer.domains):
        model.opset_import.add(domain=domain, version=graph.opsets.get(domain, 1))
    model.ir_version = _IR_VERSION_OF_OPSET.get(graph.opsets[""]) or helper.find_min_ir_version_for(
        model.opset_import, ignore_unknown=True
    )
    return Written(model, writer.origins)


class _Writer:
    def __init__(
        self, main: GraphProto, reserved: list[str], stored: Mapping[Value, np.ndarray], slashes: bool
    ) -> None:
        self.domains = {""}
        self.origins: dict[str, Origin] = {}
        self._main = main
        self._stored = stored
        self._slashes = slashes
        self._value_names = Names(reserved)
        self._node_names = Names()
        self._initializers: dict[Any, str] = {}

    def write_graph(
        self,
        graph: Graph,
        proto: GraphProto,
        input_names: Sequence[str],
        output_names: Sequence[str],
        captured: Sequence[str] = (),
        origin: Origin | None = None,
    ) -> None:
        is_main = proto is self._main
        names = dict(zip(graph.inputs, [*input_names, *captured], strict=True))
        if is_main:  # a constant that is listed as an input is fed, and subgraphs read that input too
            self._initializers |= {value: name for value, name in names.items() if value.data is not None}
        for value, name in zip(graph.inputs, input_names, strict=False):
            proto.input.add(name=name, type=type_to_proto(value.type, symbols=is_main))
        wanted: dict[Value, str] = {}
        for value, name in zip(graph.outputs, output_names, strict=True):
            wanted.setdefault(behind_aliases(value), name)
        self._write_nodes(graph, proto, names, wanted)
        for value, name in zip(graph.outputs, output_names, strict=True):
            if (written := self._name_of(value, names)) != name:
                identity = proto.node.add(op_type="Identity", input=[written], output=[name])
                identity.name = self._node_name("Identity", value.node.origin if value.node else origin)
            output = proto.output.add(name=name)
            if value.dtype != UNDEFINED:
                output.type.CopyFrom(type_to_proto(value.type, symbols=False))

    def _write_nodes(
        self, graph: Graph, proto: GraphProto, names: dict[Value, str], wanted: Mapping[Value, str]
    ) -> None:
        for node in graph.nodes():
            inputs = ["" if value is None else self._name_of(value, names) for value in node.inputs]
            if node.kind == "Identity":
                names[node.outputs[0]] = inputs[0]
            elif node.body is not None:
                inner = dict(zip(node.body.inputs, filter(None, inputs), strict=True))
                self._write_nodes(node.body, proto, inner, {})
                results = [self._name_of(value, inner) for value in node.body.outputs]
                names.update(zip(node.outputs, results, strict=True))
            else:
                for value in node.outputs:
                    names[value] = wanted.get(value) or self._value_name(value.name or f"{node.op_type}_")
                self._write_node(node, proto, inputs, [names[value] for value in node.outputs])

    def _write_node(self, node: Node, proto: GraphProto, inputs: list[str], outputs: list[str]) -> None:
        declared = len(inputs) - node.captures
        attrs = {
            key: self._subgraph(key, attr, inputs[declared:], node.origin) if isinstance(attr, Graph) else attr
            for key, attr in node.attrs.items()
        }
        written = node_proto(node.op_type, node.domain, inputs[:declared], outputs, attrs)
        written.name = self._node_name(node.op_type, node.origin)
        proto.node.append(written)
        self.domains.add(node.domain)
        if not node.domain and schema_of(node.op_type) is None:  # such kernels may read their shapes from here
            for name, value in zip(outputs, node.outputs, strict=True):
                if is_static(value.type.shape):
                    proto.value_info.add(name=name, type=type_to_proto(value.type))

    def _subgraph(self, name: str, graph: Graph, captured: Sequence[str], origin: Origin | None) -> GraphProto:
        proto = GraphProto(name=name)
        inputs = [self._value_names.claim(f"{name}_in") for _ in graph.inputs[len(captured) :]]
        outputs = [self._value_names.claim(f"{name}_out") for _ in graph.outputs]
        self.write_graph(graph, proto, inputs, outputs, captured, origin)
        return proto

    def _value_name(self, wanted: str) -> str:
        return self._value_names.claim(wanted if self._slashes else wanted.replace("/", "."))

    def _node_name(self, op_type: str, origin: Origin | None) -> str:
        if origin is None:
            return self._node_names.claim(op_type)
        if origin.direction == "forward" and origin.op_type == op_type:
            name = self._node_names.claim(origin.node)
        else:
            name = self._node_names.claim(f"{origin.node}/{origin.direction}/{op_type}")
        self.origins[name] = origin
        return name

    def _name_of(self, value: Value, names: Mapping[Value, str]) -> str:
        if value in names:
            return names[value]
        data = self._stored.get(value, value.data)
        if data is None:
            raise AssertionError(f"{value!r} is neither an input of the graph nor computed in it")
        shareable = value.data is not None and data.size <= LARGEST_FOLDED and data.dtype != object
        key = (data.dtype, data.shape, data.tobytes()) if shareable else value
        if key not in self._initializers:
            name = self._initializers[key] = self._value_name(value.name or "constant")
            self._main.initializer.append(numpy_helper.from_array(data, name))
        return self._initializers[key]
