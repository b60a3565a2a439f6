"""The bias of an integer convolution, as older versions of the runtime's dynamic quantiser wrote it."""

from __future__ import annotations

from typing import Any

from ..._ir.builder import op
from ..._ir.graph import Value
from ..._ir.tensors import cast
from ..._ir.types import FLOAT, INT32
from .registry import expansion


@expansion("Cast")
def biased_integer_product(total: Value, *, to: int, **_: Any) -> Value | None:
    """Cast(product + Reshape(Cast(Floor(bias / scale)))), added in floats so that a gradient reaches the bias."""
    terms = _inputs_of(total, "Add") if to == FLOAT and total.dtype == INT32 else []
    for product, bias in zip(terms, reversed(terms), strict=True):
        whole, *shape = _inputs_of(bias, "Reshape") or [bias]
        floors = _inputs_of(whole, "Cast")
        if floors and (steps := _inputs_of(floors[0], "Floor")) and _inputs_of(product, "ConvInteger", "MatMulInteger"):
            rounded = _floor_straight_through(cast(steps[0], FLOAT))
            return op.Cast(product, to=FLOAT) + (op.Reshape(rounded, *shape) if shape else rounded)
    return None


def _inputs_of(value: Value, *kinds: str) -> list[Value]:
    return list(value.node.inputs) if value.node is not None and value.node.kind in kinds else []


def _floor_straight_through(x: Value) -> Value:
    # A second Floor, below float32's last digit, keeps the fraction's value and takes away its derivative.
    return x - op.Floor((x - op.Floor(x)) * 2.0**24) * 2.0**-24
