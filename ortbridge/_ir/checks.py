"""Conditions that a graph checks as it runs."""

from __future__ import annotations

from .builder import op
from .graph import Origin, Value, building
from .tensors import cast, full, reshape
from .types import INT32, INT64


def zero_if_all(holds: Value, origin: Origin) -> Value:
    """An int64 zero. Computing it fails, at a node of this origin, unless every element holds."""
    with building(origin=origin):
        broken = op.ReduceMax(op.Concat(cast(reshape(~holds, [-1]), INT32), full([1], 0, INT32), axis=0))
        # Every provider refuses a negative size; not every one refuses a bad index.
        return op.Size(full(-cast(broken, INT64), 0, INT64))
