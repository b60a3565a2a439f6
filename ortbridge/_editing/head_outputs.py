"""Where a last layer's outputs lie in the tensors that follow it."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import NodeProto, helper

from .._ir.axes import Place, reshaped
from .._ir.dims import Shape, product
from .._ir.traits import RESHAPES
from .observing import refusal

_REDUCING = ("ArgMax", "ArgMin", "ReduceMax", "ReduceMean")


def place_after(
    node: NodeProto, place: Place, count: int, before: Shape | None, after: Shape | None, axes: Sequence[int]
) -> Place | None:
    """Where `count` outputs lie after a node; None once they are reduced. `axes` is its input of that name."""
    attrs = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    if before is None or after is None:
        raise refusal(node, "follows the last layer, and has a rank that is not known")
    if node.op_type in RESHAPES:
        if (found := _reshaped(place, count, before, after)) is None:
            raise refusal(node, f"follows the last layer, and splits or drops the axis of its {count} outputs")
        return found
    if node.op_type == "Transpose":
        return place._replace(axis=list(attrs.get("perm", range(len(before))[::-1])).index(place.axis))
    if node.op_type in _REDUCING:
        named = [attrs.get("axis", 0)] if node.op_type.startswith("Arg") else attrs.get("axes", axes)
        reduced = {axis % len(before) for axis in named or range(len(before))}
        if place.axis in reduced:
            return None
        return place._replace(axis=place.axis - sum(axis < place.axis for axis in reduced) * (len(after) < len(before)))
    return place._replace(axis=place.axis + len(after) - len(before))


def _reshaped(place: Place, count: int, before: Shape, after: Shape) -> Place | None:
    if count > 1:
        return reshaped(place, count, before, after)
    # One output fits between any two axes. It is never taken to be among the rows, and at best has an axis to itself.
    ahead, behind = product([*before[: place.axis], place.outer]), product([*before[place.axis + 1 :], place.inner])
    for axis in reversed(range(1, len(after))):
        if after[axis] == 1 and (product(after[:axis]) == ahead or product(after[axis:]) == behind):
            return Place(axis)
    starts = (axis for axis in range(1, len(after)) if product(after[:axis]) == ahead)
    return next((Place(axis, 1, after[axis]) for axis in starts), None)
