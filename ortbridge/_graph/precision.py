"""The same model in a wider float type."""

from __future__ import annotations

from onnx import GraphProto, ModelProto, TypeProto, numpy_helper

from .protos import scopes, tensors
from .types import FLOAT, FLOATS, numpy_dtype, type_from_proto, type_to_proto

_TYPE_ATTRIBUTES = frozenset({"to", "dtype", "output_datatype", "output_dtype", "softmax_precision"})


def widen_floats(model: ModelProto, dtype: int) -> None:
    """Change every float type in place. Operators that insist on their old one leave the model invalid."""
    for scope in scopes(model):
        del scope.value_info[:]
        for item in (*scope.input, *scope.output) if isinstance(scope, GraphProto) else ():
            _widen_type(item.type, dtype)
        for node in scope.node:
            for attribute in node.attribute:
                if attribute.name in _TYPE_ATTRIBUTES and attribute.i in FLOATS:
                    attribute.i = dtype
            if node.op_type == "ConstantOfShape" and not node.attribute:
                zero = node.attribute.add(name="value")
                zero.type, zero.t.data_type = zero.TENSOR, FLOAT
                zero.t.dims.append(1)
                zero.t.float_data.append(0)
    for tensor in tensors(model):
        if tensor.data_type in FLOATS:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype(numpy_dtype(dtype)), tensor.name)
            )


def _widen_type(proto: TypeProto, dtype: int) -> None:
    type_ = type_from_proto(proto)
    if type_.dtype in FLOATS:
        proto.CopyFrom(type_to_proto(type_._replace(dtype=dtype), symbols=False))
