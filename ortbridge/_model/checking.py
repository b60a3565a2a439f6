"""What must hold of a ModelProto before anything reads it.

ONNX's checker is of no use here: it refuses files that the runtime runs, such as those with unsorted nodes
or outputs without a shape, and it cannot take a model over 2 GB.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto

from .._ir.attributes import schema_in
from .._ir.types import type_from_proto
from ..errors import ModelError
from .protos import defined_in, domain_of, label, printable, scopes

_ELEMENT_TYPES = frozenset(TensorProto.DataType.values()) - {TensorProto.UNDEFINED}


def check_model(model: ModelProto) -> None:
    functions = {(f.domain, f.name) for f in model.functions}
    for item in model.graph.input:
        _check_input(item.name, item.type)
    for item in (*model.graph.input, *model.graph.output):
        _require_text(*(dim.dim_param for dim in item.type.tensor_type.shape.dim))
    _require_text(*(entry.key for entry in model.metadata_props))
    opsets = _opsets(model.opset_import)
    for scope in scopes(model):
        _check_names(scope)
        if isinstance(scope, FunctionProto):
            _require_text(scope.domain, scope.name, scope.overload)
    for root in (model.graph, *model.functions):
        own = opsets | _opsets(root.opset_import) if isinstance(root, FunctionProto) else opsets
        for scope in scopes(root):
            for node in scope.node:
                _require_text(node.name, node.op_type, node.domain, *node.input, *(a.name for a in node.attribute))
                if (node.domain, node.op_type) not in functions and (fault := _fault(node, own)):
                    raise ModelError(printable(f"node {label(node)!r} ({node.op_type}) is invalid: {fault}"))


def _require_text(*names: Any) -> None:
    """Protobuf hands out bytes for a string that is not UTF-8."""
    for name in names:
        if not isinstance(name, str):
            raise ModelError(f"the model is damaged: the name {name[:60]!r} is not text")


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {}
    for opset in imports:
        _require_text(opset.domain)
        if not 0 <= opset.version < 2**31:
            raise ModelError(f"the model is damaged: {opset.version} is not a version of an opset")
        opsets["" if opset.domain == "ai.onnx" else opset.domain] = opset.version
    return opsets


def _check_input(name: str, type_: TypeProto) -> None:
    if type_from_proto(type_).dtype not in _ELEMENT_TYPES:
        raise ModelError(f"the input {name!r} has no element type that ortbridge knows")


def _check_names(scope: GraphProto | FunctionProto) -> None:
    _require_text(scope.name, *defined_in(scope), *(getattr(item, "name", item) for item in scope.output))
    inputs = [getattr(item, "name", item) for item in scope.input]
    stored = [] if isinstance(scope, FunctionProto) else [tensor.name for tensor in scope.initializer]
    for kind, names in (("inputs", inputs), ("initializers", stored)):
        seen = set()
        for name in names:
            if name in seen:
                raise ModelError(f"the model has two {kind} named {name!r}")
            seen.add(name)
    given = {*inputs, *stored} - {""}
    for node in scope.node:
        if clashing := given.intersection(node.output):
            raise ModelError(f"node {label(node)!r} writes {min(clashing)!r}, which is an input or an initializer")


def _fault(node: NodeProto, opsets: dict[str, int]) -> str | None:
    domain = domain_of(node)
    if not any(node.output):
        return "it has no output"
    if not domain and domain not in opsets:
        return "the model declares no standard opset"
    schema = schema_in(node.op_type, domain, opsets[domain]) if domain in opsets else None
    if schema is None:
        return None
    if len(node.input) not in schema.inputs or len(node.output) not in schema.outputs:
        return f"the operator cannot have {len(node.input)} input(s) and {len(node.output)} output(s)"
    for index, name in enumerate(node.input):
        if not name and index not in schema.optional_inputs:
            return f"its input {index} is missing"
    for attribute in node.attribute:
        if schema.attribute_types.get(attribute.name, attribute.type) != attribute.type:
            return f"its attribute {attribute.name!r} has the wrong type"
    if missing := schema.required_attributes.difference(attribute.name for attribute in node.attribute):
        return f"its attribute {min(missing)!r} is missing"
    return None
