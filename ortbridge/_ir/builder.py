"""The typed node builder: `op.Add(x, 1)` makes a node, infers its type and folds shape arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .attributes import schema_of
from .folding import fold
from .graph import Node, Value, constant
from .inference import infer
from .types import BOOL, FLOAT, INT64, UNDEFINED, Type, numpy_dtype

# Their inputs share a type with the first one here, though the schema allows another.
_TYPED_LIKE_FIRST = frozenset({"Pow", "BatchNormalization", "LayerNormalization"})


def emit(
    op_type: str,
    inputs: Sequence[Any],
    attrs: Mapping[str, Any],
    outputs: int = 1,
    domain: str = "",
    types: Sequence[Type] | None = None,
) -> Sequence[Value]:
    """Make one node. `types` states the output types of an operator that ONNX does not know."""
    values = _as_values(op_type, domain, inputs)
    attrs = {name: value for name, value in attrs.items() if value is not None}
    content = None if domain or outputs != 1 else fold(op_type, values, attrs)
    if content is not None and content.dtype != object:
        return [constant(content)]
    types = types or infer(op_type, domain, values, attrs, outputs)
    node = Node(op_type, values, attrs, types, domain=domain)
    node.outputs[0].content = content
    return node.outputs


def _as_values(op_type: str, domain: str, inputs: Sequence[Any]) -> list[Value | None]:
    values = list(inputs)
    while values and values[-1] is None:
        values.pop()
    for index, item in enumerate(values):
        if item is None or isinstance(item, Value):
            continue
        if isinstance(item, list | tuple) and any(isinstance(part, Value) for part in item):
            values[index] = vector(item)
        elif (peer := _peer(op_type, domain, values, index)) is not None:
            values[index] = like(item, peer)
        else:
            values[index] = literal(item)
    return values


def _peer(op_type: str, domain: str, inputs: Sequence[Any], index: int) -> Value | None:
    """An input whose element type the one at `index` must share."""
    if op_type in _TYPED_LIKE_FIRST and isinstance(inputs[0], Value):
        return inputs[0]
    schema = schema_of(op_type, domain)
    if schema is None or not (names := schema.input_type_names):
        return None
    last = len(names) - 1
    for position, other in enumerate(inputs):
        if isinstance(other, Value) and names[min(position, last)] == names[min(index, last)]:
            return other
    return None


def literal(data: Any, dtype: int | None = None) -> Value:
    """A constant. Python ints become int64 and floats float32, unless `dtype` says otherwise."""
    if dtype is None and not isinstance(data, np.ndarray | np.generic):
        array = np.asarray(data)
        dtype = {"b": BOOL, "f": FLOAT if array.size else INT64}.get(array.dtype.kind, INT64)
    with np.errstate(over="ignore"):
        return constant(np.asarray(data, None if dtype is None else numpy_dtype(dtype)))


def like(data: Any, peer: Value) -> Value:
    """A constant with the element type of `peer`."""
    if peer.dtype == UNDEFINED:
        return op.CastLike(constant(np.asarray(data, np.float64)), peer)
    return literal(data, peer.dtype)


def vector(items: Sequence[Any]) -> Value:
    """One int64 vector out of ints, scalar values and vector values."""
    parts = [item if isinstance(item, Value) else literal([item], INT64) for item in items]
    parts = [op.Unsqueeze(part, [0]) if part.type.shape == () else part for part in parts]
    if not parts:
        return literal([], INT64)
    return parts[0] if len(parts) == 1 else op.Concat(*parts, axis=0)


class _Operators:
    """Every ONNX operator as a function: `op.Clip(x, 0, 1)`, `op.Softmax(x, axis=-1)`.

    Numbers, lists and arrays become constants of the type the operator expects, and None omits an input
    or attribute. `outputs=n` asks for a sequence of n outputs in place of the first one.
    """

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)

        def make(*inputs: Any, outputs: int | None = None, **attrs: Any) -> Any:
            values = emit(op_type, inputs, attrs, outputs or 1)
            return values[0] if outputs is None else values

        setattr(self, op_type, make)
        return make


op = _Operators()
Value.emit = emit
