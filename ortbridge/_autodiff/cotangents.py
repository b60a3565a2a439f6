"""The gradient of a value: its type, its zero, and the sum of two."""

from __future__ import annotations

from .._graph.ir import Value
from .._graph.tensors import zeros_like
from .._graph.types import FLOAT, UNDEFINED, Type


def cotangent_type(value: Value) -> Type:
    """That of the value, but float32 for quantised integers."""
    return value.type if value.is_float or value.dtype == UNDEFINED else value.type._replace(dtype=FLOAT)


def zero(value: Value) -> Value:
    if not value.is_tensor:
        raise NotImplementedError("gradients of sequences are not implemented")
    return zeros_like(value, cotangent_type(value).dtype)


def or_zero(gradient: Value | None, value: Value) -> Value:
    return zero(value) if gradient is None else gradient


def add(a: Value, b: Value) -> Value:
    if not a.is_tensor:
        raise NotImplementedError("gradients of sequences are not implemented")
    return a + b
