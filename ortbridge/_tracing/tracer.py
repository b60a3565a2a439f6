"""From the user's ModelProto to typed values: functions inlined, opsets upgraded, vendors' operators expanded."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, TypeProto

from .._ir import attributes, control
from .._ir.attributes import Schema, node_proto, schema_of
from .._ir.builder import emit
from .._ir.dims import Shape, fresh_shape
from .._ir.graph import Node, Origin, Value, building, constant, context, next_serial, ordered_nodes, placeholder
from .._ir.inference import can_infer
from .._ir.rewriting import alias, assume_shape, behind_aliases
from .._ir.tensors import reshape
from .._ir.types import UNDEFINED, Type, type_from_proto, type_to_proto
from .._model.protos import domain_of, in_running_order, label, printable, unknown_name
from .._model.reading import read_tensor
from .._model.source import Source
from ..errors import ModelError, OrtBridgeError
from .expansions.registry import EXPANSIONS, keyword_arguments
from .old_functions import MENDED_FUNCTIONS
from .upgrades import upgrade
from .user_rules import REGISTERED, Rules

# (operator, inputs, attributes, whether inside a subgraph) -> outputs, or None to leave the node alone
Intercept = Callable[[str, list[Any], dict[str, Any], bool], Sequence[Value] | None]

# Is told each of the model's nodes, in subgraphs and functions too, with the values that it read and wrote.
Observe = Callable[[NodeProto, list[Any], Sequence[Value]], None]

_CONSTANT_DTYPES = {"value_float": np.float32, "value_int": np.int64, "value_string": object}


def trace(
    source: Source,
    given: Mapping[str, Value],
    *,
    exposed: Collection[str] = (),
    intercept: Intercept | None = None,
    rules: Rules = REGISTERED,
    observe: Observe | None = None,
) -> dict[str, Value]:
    """Every tensor of the model's main graph, by name.

    `given` holds a value for each input, and for the stored tensors that are not to be constants; it may
    also cut in at inner tensors. Tensors in `exposed` stay distinct values even where they could be folded.
    """
    tracer = _Tracer(source, given, exposed, intercept, rules)
    tracer.observe = observe
    names: dict[str, Value] = {name: given[name] for name in source.inputs}
    with building(source.opsets):
        tracer.graph(source.proto.graph, _Scope(names, source.declared_opsets, is_main=True))
    return {**given, **names}


def look_up(tensors: Mapping[str, Value], name: str) -> Value:
    """A traced tensor. A ZipMap's list of dictionaries is read as the tensor that it was made from."""
    if name not in tensors:
        raise ModelError(unknown_name("tensor", name, tensors))
    node = behind_aliases(tensors[name]).node
    return node.inputs[0] if node is not None and node.op_type == "ZipMap" else tensors[name]


def placeholders(source: Source, stored: Sequence[str] = ()) -> dict[str, Value]:
    """Placeholders for the model's inputs, then for the named stored tensors."""
    types = source.inputs | {name: source.stored[name].type for name in stored}
    return {name: placeholder(type_, name) for name, type_ in types.items()}


def function_body(node: Node) -> list[Value] | None:
    """The outputs of a standard operator, computed by the function that defines it; None if it has none."""
    schema = schema_of(node.op_type, node.domain)
    if schema is None:
        return None
    if mended := MENDED_FUNCTIONS.get(node.kind):
        count = len(node.outputs)
        return mended(*node.inputs, **keyword_arguments(mended, node.attrs, schema.defaults, count))[:count]
    return _Tracer().standard_function(schema, list(node.inputs), dict(node.attrs), len(node.outputs))


@dataclass
class _Scope:
    names: MutableMapping[str, Value]
    opsets: Mapping[str, int]
    attrs: Mapping[str, Any] = field(default_factory=dict)  # those of the function call being inlined
    prefix: str | None = ""  # None: nodes keep the origin of the operator that they define
    declared: Mapping[str, TypeProto] = field(default_factory=dict)
    is_main: bool = False
    is_subgraph: bool = False


class _Tracer:
    observe: Observe | None = None

    def __init__(
        self,
        source: Source | None = None,
        given: Mapping[str, Value] | None = None,
        exposed: Collection[str] = (),
        intercept: Intercept | None = None,
        rules: Rules | None = None,
    ) -> None:
        self._given = given = given or {}
        self._exposed = set(exposed)
        self._intercept = intercept
        self._rules = rules or {}
        self._read = source.read if source else read_tensor
        self._functions = {(f.domain, f.name, f.overload): f for f in source.proto.functions} if source else {}
        self._by_holder: dict[int, Value] = {}
        self._by_reader: dict[tuple[int, int], Value] = {}
        for name, entry in source.stored.items() if source else ():
            if entry.reader is not None:
                value = given[name] if name in given else constant(self._read(entry.holder), name)
                self._by_reader[id(entry.reader[0]), entry.reader[1]] = value
            elif name in given:
                self._by_holder[id(entry.holder)] = given[name]

    def graph(self, graph: GraphProto, scope: _Scope) -> list[Value]:
        for tensor in graph.initializer:
            self._define(scope, tensor.name, self._stored(tensor, tensor.name))
        for sparse in graph.sparse_initializer:
            self._define(scope, sparse.values.name, constant(attributes.dense(sparse), sparse.values.name))
        scope.declared = {item.name: item.type for item in (*graph.value_info, *graph.output)}
        return self._nodes(graph.node, [output.name for output in graph.output], scope)

    def _stored(self, holder: TensorProto, name: str) -> Value:
        variable = self._by_holder.get(id(holder))
        return constant(self._read(holder), name) if variable is None else variable

    def _define(self, scope: _Scope, name: str, value: Value) -> None:
        if scope.is_main and name in self._given:
            value = self._given[name]
        elif scope.is_main and name in self._exposed:
            value = alias(value)
        if value.name is None and scope.prefix is not None and (value.node or value.data is not None):
            value.name = name
        scope.names[name] = value

    def _nodes(self, nodes: Sequence[NodeProto], outputs: Sequence[str], scope: _Scope) -> list[Value]:
        for node in in_running_order(nodes):
            origin = None if scope.prefix is None else Origin(scope.prefix + label(node), node.op_type)
            try:
                with building(origin=origin):
                    start, results = next_serial(), self._node(node, scope)
                if rule := self._rules.get(key := (domain_of(node), node.op_type)):
                    # Of the nodes that restate an old operator, the rule is for the one of the same name.
                    for made in ordered_nodes(results, after=start):
                        if (made.domain, made.op_type) == key:
                            made.rule = rule
                if self.observe is not None:
                    self.observe(node, [scope.names.get(name) for name in node.input], results)
                for position, name in enumerate(node.output):
                    if name:
                        self._define(scope, name, results[position])
            except OrtBridgeError:
                raise
            except (AttributeError, LookupError, NotImplementedError, TypeError, ValueError) as error:
                raise ModelError(printable(f"node {label(node)!r} ({node.op_type}) is invalid: {error}")) from error
        return [self._find(scope, name, "the graph's output") for name in outputs]

    @staticmethod
    def _find(scope: _Scope, name: str, reader: str) -> Value:
        if name not in scope.names:
            raise ModelError(f"{reader} needs the tensor {name!r}, which nothing in the model produces")
        return scope.names[name]

    def _node(self, node: NodeProto, scope: _Scope) -> Sequence[Value]:
        op_type, domain = node.op_type, domain_of(node)
        if op_type == "Constant" and not domain:
            return [self._constant(node, scope)]
        inputs: list[Any] = [
            self._by_reader[id(node), index]
            if (id(node), index) in self._by_reader
            else (self._find(scope, name, f"node {label(node)!r}") if name else None)
            for index, name in enumerate(node.input)
        ]
        attrs = self._attributes(node, scope)
        count = len(node.output)
        while count > 1 and not node.output[count - 1] and op_type not in ("Split", "TopK", "If", "Loop", "Scan"):
            count -= 1
        has_rule = (domain, op_type) in self._rules
        whole = partial(_as_one_node, op_type, domain, inputs, attrs) if has_rule else lambda expand: expand(inputs)
        if function := self._functions.get((node.domain, op_type, node.overload)):
            inner = replace(scope, prefix=f"{scope.prefix}{label(node)}/")
            inner.is_subgraph |= has_rule
            return whole(lambda xs: self._call(function, xs, attrs, inner))
        if not domain:
            if op_type in ("If", "Loop", "Scan"):
                return self._control_flow(op_type, inputs, attrs, scope)
            if op_type == "SequenceMap" and (schema := schema_of(op_type)):
                return self.standard_function(schema, inputs, attrs, count, scope) or []
            results = upgrade(op_type, scope.opsets.get("", 0), inputs, attrs, count)
            if results is None and self._intercept is not None:
                results = self._intercept(op_type, inputs, attrs, scope.is_subgraph)
            if results is not None:
                return [results] if isinstance(results, Value) else results
        if (domain, op_type) in EXPANSIONS and (
            results := whole(lambda xs: _expand(op_type, domain, xs, attrs, count))
        ):
            return results
        if any(isinstance(value, Value) for value in attrs.values()):
            raise NotImplementedError("its coefficients cannot be trained with these attributes")
        if can_infer(op_type, domain):
            return emit(op_type, inputs, attrs, count, domain)
        if not domain and onnx.defs.has(op_type):
            raise ValueError(f"the operator is not part of opset {scope.opsets.get('')}")
        return emit(op_type, inputs, attrs, count, domain, [_declared(scope, n) for n in node.output[:count]])

    def _constant(self, node: NodeProto, scope: _Scope) -> Value:
        (attribute,) = node.attribute
        if attribute.HasField("t"):
            return self._stored(attribute.t, node.output[0])
        (value,) = self._attributes(node, scope).values()
        if isinstance(value, Value):
            return value
        return constant(np.asarray(value, _CONSTANT_DTYPES.get(attribute.name.removesuffix("s"))))

    def _attributes(self, node: NodeProto, scope: _Scope) -> dict[str, Any]:
        attrs: dict[str, Any] = {}
        for attribute in node.attribute:
            if attribute.ref_attr_name:
                if attribute.ref_attr_name in scope.attrs:
                    attrs[attribute.name] = scope.attrs[attribute.ref_attr_name]
            elif id(attribute) in self._by_holder:
                attrs[attribute.name] = self._by_holder[id(attribute)]
            elif attribute.type == AttributeProto.TENSOR:
                attrs[attribute.name] = self._read(attribute.t)
            else:
                attrs[attribute.name] = attributes.from_proto(attribute)
        return attrs

    def _call(self, function: FunctionProto, inputs: list[Any], attrs: Mapping[str, Any], scope: _Scope) -> list[Value]:
        arguments = dict(zip(function.input, inputs, strict=False))
        omitted = {name for name in function.input if arguments.get(name) is None}
        defaults = {attribute.name: attributes.from_proto(attribute) for attribute in function.attribute_proto}
        inner = _Scope(
            ChainMap(arguments | dict.fromkeys(omitted), scope.names),  # type: ignore[arg-type]
            {**scope.opsets, **{opset.domain: opset.version for opset in function.opset_import}},
            {**defaults, **attrs},
            scope.prefix,
            {item.name: item.type for item in function.value_info},
            is_subgraph=scope.is_subgraph,
        )
        return self._nodes(function.node, function.output, inner)

    def standard_function(
        self, schema: Schema, inputs: list[Any], attrs: dict[str, Any], count: int, scope: _Scope | None = None
    ) -> list[Value] | None:
        definition, opsets = schema.onnx, context().opsets
        fixed, dependent = (
            [version for version in versions if version <= opsets[definition.domain]]
            for versions in (definition.function_opset_versions, definition.context_dependent_function_opset_versions)
        )
        attrs = {**schema.defaults, **attrs}
        if dependent:
            names = ["" if value is None else f"in{index}" for index, value in enumerate(inputs)]
            call = node_proto(definition.name, definition.domain, names, [f"out{i}" for i in range(count)], attrs)
            types = [TypeProto() if value is None else type_to_proto(value.type) for value in inputs]
            body = definition.get_context_dependent_function_with_opset_version(
                max(dependent), call.SerializeToString(), [type_.SerializeToString() for type_ in types]
            )
        elif fixed:
            body = definition.get_function_with_opset_version(max(fixed))
        else:
            return None
        function = FunctionProto.FromString(body)
        del function.output[count:]
        if not function.node:
            return None
        return self._call(function, inputs, attrs, replace(scope or _Scope({}, opsets), prefix=None))

    def _control_flow(self, op_type: str, inputs: list[Any], attrs: dict[str, Any], scope: _Scope) -> list[Value]:
        def run(graph: GraphProto, *arguments: Value) -> list[Value]:
            names = {item.name: value for item, value in zip(graph.input, arguments, strict=False)}
            inner = replace(scope, names=ChainMap(names, scope.names), is_main=False, is_subgraph=True)
            return self.graph(graph, inner)

        if op_type == "If":
            return control.cond(inputs[0], lambda: run(attrs["then_branch"]), lambda: run(attrs["else_branch"]))
        body = attrs.pop("body")
        if op_type == "Loop":
            state = len(inputs) - 2

            def iterate(index: Value, going: Value, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
                ranks = [len(item.type.tensor_type.shape.dim) for item in body.input[:2]]
                go_on, *rest = run(body, reshape(index, [1] * ranks[0]), reshape(going, [1] * ranks[1]), *carried)
                return go_on, rest[:state], rest[state:]

            finals, stacks = control.loop(inputs[0], inputs[1], inputs[2:], iterate)
            return finals + stacks
        batched = scope.opsets[""] < 9
        if batched and inputs.pop(0) is not None:
            raise NotImplementedError("opset 8's sequence_lens is not supported; export with opset 9 or newer")
        state = len(inputs) - attrs.pop("num_scan_inputs")

        def ranked(values: list[Value]) -> list[Value]:
            """The runtime needs the rank of each state and result, and holds the body to those it declares."""
            return [
                value if value.type.shape is not None else assume_shape(value, _declared_rank(body.output[i].type))
                for i, value in enumerate(values)
            ]

        def step(carried: list[Value], slices: list[Value]) -> tuple[list[Value], list[Value]]:
            results = ranked(run(body, *carried, *slices))
            return results[:state], results[state:]

        def scan(values: list[Value], **options: Any) -> list[Value]:
            finals, stacks = control.scan(ranked(values[:state]), values[state:], step, **options)
            return finals + stacks

        if batched:
            directions = attrs.get("directions")
            options = {"scan_input_directions": directions} if directions else {}
            return control.scan([], inputs, lambda _, rows: ([], scan(rows, **options)))[1]
        return scan(inputs, **attrs)


def _expand(op_type: str, domain: str, inputs: list[Any], attrs: dict[str, Any], count: int) -> list[Value] | None:
    expand, schema = EXPANSIONS[domain, op_type], schema_of(op_type, domain)
    try:
        results = expand(*inputs, **keyword_arguments(expand, attrs, schema.defaults if schema else {}, count))
    except NotImplementedError:
        return None
    return results if results is None else [results] if isinstance(results, Value) else list(results)[:count]


def _as_one_node(
    op_type: str, domain: str, inputs: list[Any], attrs: dict[str, Any], expand: Callable[[list[Any]], Any]
) -> Sequence[Value]:
    """`expand(inputs)`, wrapped in a single node for the user's gradient rule to apply to."""

    def expand_present(parameters: list[Value]) -> Sequence[Value]:
        remaining = iter(parameters)
        return expand([None if value is None else next(remaining) for value in inputs]) or []

    body, captures = control.closed([value for value in inputs if value is not None], expand_present)
    types = [value.type for value in body.outputs]
    return Node(op_type, [*inputs, *captures], attrs, types, domain=domain, captures=len(captures), body=body).outputs


def _declared(scope: _Scope, name: str) -> Type:
    """What the file says of an unknown operator's output. Its sizes may be stale, so only the rank counts."""
    if name not in scope.declared:
        return Type(UNDEFINED)
    return type_from_proto(scope.declared[name]).with_shape(_declared_rank(scope.declared[name]))


def _declared_rank(proto: TypeProto) -> Shape | None:
    shape = type_from_proto(proto).shape
    return None if shape is None else fresh_shape(len(shape))
