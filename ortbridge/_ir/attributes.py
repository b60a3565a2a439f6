"""Operator schemas, and attributes as plain Python values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, NodeProto, SparseTensorProto, helper, numpy_helper

from .graph import context


@dataclass(frozen=True)
class Schema:
    """The parts of ONNX's schema that we read often; its own accessors copy on every call."""

    onnx: Any  # an OpSchema, whose type stubs are incomplete
    input_type_names: tuple[str, ...]
    attribute_types: Mapping[str, Any]
    defaults: Mapping[str, Any]
    inputs: range  # the numbers that a node may have
    outputs: range
    optional_inputs: frozenset[int]
    required_attributes: frozenset[str]


def schema_of(op_type: str, domain: str = "") -> Schema | None:
    """The operator's schema in the opset that is being built; None outside ONNX's own domains."""
    return schema_in(op_type, domain, context().opsets.get(domain, 1))


@cache
def schema_in(op_type: str, domain: str, version: int) -> Schema | None:
    try:
        schema = onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None
    attributes: Mapping[str, Any] = schema.attributes
    return Schema(
        schema,
        tuple(formal.type_str for formal in schema.inputs),
        {name: int(attribute.type) for name, attribute in attributes.items()},
        {name: from_proto(a.default_value) for name, a in attributes.items() if a.default_value.type},
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
        frozenset(i for i, formal in enumerate(schema.inputs) if formal.option == formal.option.Optional),
        frozenset(name for name, attribute in attributes.items() if attribute.required),
    )


def dense(sparse: SparseTensorProto) -> np.ndarray:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    array = np.zeros(tuple(sparse.dims), values.dtype)
    if indices.ndim == 1:
        array.reshape(-1)[indices] = values
    else:
        array[tuple(indices.T)] = values
    return array


def from_proto(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    match attribute.type:
        case AttributeProto.STRING:
            return value.decode(errors="surrogateescape")
        case AttributeProto.STRINGS:
            return [text.decode(errors="surrogateescape") for text in value]
        case AttributeProto.TENSOR:
            return numpy_helper.to_array(value)
        case AttributeProto.SPARSE_TENSOR:
            return dense(value)
    return value


def to_proto(name: str, value: Any, declared: Any = None) -> AttributeProto:
    if isinstance(value, np.ndarray):
        value = numpy_helper.from_array(value)
    elif isinstance(value, str):
        value = value.encode(errors="surrogateescape")
    elif isinstance(value, list | tuple) and not value:
        declared = declared or AttributeProto.INTS
    elif isinstance(value, list | tuple) and isinstance(value[0], str):
        value = [text.encode(errors="surrogateescape") for text in value]
    elif declared == AttributeProto.FLOAT:
        value = float(value)
    return helper.make_attribute(name, value, attr_type=declared)


def node_proto(
    op_type: str, domain: str, inputs: Sequence[str], outputs: Sequence[str], attrs: Mapping[str, Any]
) -> NodeProto:
    proto = NodeProto(op_type=op_type, input=inputs, output=outputs)
    if domain:
        proto.domain = domain
    if attrs:
        schema = schema_of(op_type, domain)
        declared = schema.attribute_types if schema else {}
        proto.attribute.extend(to_proto(name, value, declared.get(name)) for name, value in attrs.items())
    return proto
