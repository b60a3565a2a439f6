"""Which values a gradient can flow through."""

from __future__ import annotations

import re
from collections.abc import Container

from onnx import TensorProto

from .._ir.graph import Node, Value
from .._ir.types import UNDEFINED
from .custom import DETACH
from .registry import QUANTISERS

# What these types hold is counted or chosen, never quantised.
_DISCRETE = frozenset({TensorProto.BOOL, TensorProto.INT64, TensorProto.UINT64, TensorProto.STRING})
# Rounding to float8 and below is quantising too, whichever operator does it.
_NARROW_FLOATS = frozenset(n for name, n in TensorProto.DataType.items() if re.match(r"FLOAT\dE", name))


def carries_gradient(value: Value) -> bool:
    return value.is_float or value.dtype == UNDEFINED


def active_outputs(node: Node, active: Container[Value]) -> list[Value]:
    """The outputs of a node that a gradient may reach the `active` values from."""
    inputs = [value for value in node.inputs if value in active]
    if not inputs or node.kind == DETACH:
        return []
    nodes = (node, *(inner for graph in node.subgraphs for inner in graph.all_nodes()))
    quantised = not all(map(carries_gradient, inputs)) or any((n.domain, n.op_type) in QUANTISERS for n in nodes)
    return [
        value
        for value in node.outputs
        if carries_gradient(value) or value.dtype in _NARROW_FLOATS or (quantised and value.dtype not in _DISCRETE)
    ]
