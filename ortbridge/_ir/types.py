"""The type of a value, and its translation to and from ONNX's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, TypeProto, helper

from ..errors import ModelError
from .dims import Dim, Shape, fresh_dim

UNDEFINED: int = TensorProto.UNDEFINED
BOOL: int = TensorProto.BOOL
INT32: int = TensorProto.INT32
INT64: int = TensorProto.INT64
BFLOAT16: int = TensorProto.BFLOAT16
FLOAT16: int = TensorProto.FLOAT16
FLOAT: int = TensorProto.FLOAT
DOUBLE: int = TensorProto.DOUBLE
STRING: int = TensorProto.STRING
FLOATS = frozenset({BFLOAT16, FLOAT16, FLOAT, DOUBLE})


class Type(NamedTuple):
    """An ONNX element type, and a shape unless the rank is unknown.

    `containers` lists what wraps the tensor, outermost first: "sequence", "optional", or "map:<key type>".
    A wrapped tensor has no shape, since each element may have its own; `element` holds the rank and
    the static sizes that all share, with None for the other sizes.
    """

    dtype: int
    shape: Shape | None = None
    containers: tuple[str, ...] = ()
    element: tuple[int | None, ...] | None = None

    def with_shape(self, shape: Shape | None) -> Type:
        return self if self.containers else Type(self.dtype, shape)


def numpy_dtype(dtype: int) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(dtype)


def onnx_dtype(dtype: np.dtype[Any]) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype)


def dtype_name(dtype: int) -> str:
    return {UNDEFINED: "unknown", STRING: "string"}.get(dtype) or numpy_dtype(dtype).name


def type_from_proto(proto: TypeProto, *, symbols: Mapping[str, Dim] | None = None) -> Type:
    """`symbols` holds the dimension names that are ours, and so can be trusted."""
    containers = []
    while (kind := proto.WhichOneof("value")) in ("sequence_type", "optional_type", "map_type"):
        if kind == "map_type":
            containers.append(f"map:{proto.map_type.key_type}")
            proto = proto.map_type.value_type
        else:
            containers.append(kind.removesuffix("_type"))
            proto = getattr(proto, kind).elem_type
    tensor = proto.tensor_type
    if containers or not tensor.HasField("shape"):
        # The runtime does not check the declared sizes of a wrapped tensor.
        element = (None,) * len(tensor.shape.dim) if tensor.shape.dim else None
        return Type(tensor.elem_type, None, tuple(containers), element)
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else (symbols or {}).get(dim.dim_param) or fresh_dim()
        for dim in tensor.shape.dim
    )
    return Type(tensor.elem_type, shape)


def type_to_proto(type_: Type, *, symbols: bool = True) -> TypeProto:
    proto = inner = TypeProto()
    for container in type_.containers:
        if container.startswith("map:"):
            inner.map_type.key_type = int(container.removeprefix("map:"))
            inner = inner.map_type.value_type
        else:
            inner = getattr(inner, f"{container}_type").elem_type
    inner.tensor_type.elem_type = type_.dtype
    if type_.shape is not None:
        inner.tensor_type.shape.SetInParent()
        for size in type_.shape:
            dim = inner.tensor_type.shape.dim.add()
            if isinstance(size, int):
                if size >= 2**63:
                    raise ModelError(f"the model computes a tensor with a size of {size:,}, which no runtime can hold")
                dim.dim_value = size
            elif symbols:
                dim.dim_param = str(size)
    return proto
