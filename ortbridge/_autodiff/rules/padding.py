"""Operators that add or remove a tensor's margins."""

from __future__ import annotations

from typing import Any

from ..._ir.builder import op, vector
from ..._ir.graph import Value
from ..._ir.tensors import (
    along,
    arange,
    cast,
    expand_like,
    full,
    keep_where,
    narrow,
    reshape_like,
    scatter_add,
    widen,
    wrap_indices,
    zeros_like,
)
from ..._ir.types import BOOL, FLOAT, INT64
from ..registry import gradient


@gradient("Pad")
def pad(g: Value, y: Value, x: Value, pads: Value, fill: Any = None, axes: Any = None, *, mode: str) -> Any:
    if mode != "constant":
        for axis, before, after in _margins(x, pads, axes):
            g = _fold_margins(g, x, axis, before, after, mode)
        return g, None, None

    def for_fill() -> Value:
        is_margin = cast(op.Pad(zeros_like(x, FLOAT), pads, 1, axes), BOOL)
        return reshape_like(cast(op.ReduceSum(keep_where(is_margin, widen(g)), keepdims=0), g.dtype), fill)

    return lambda: op.Pad(g, -pads, None, axes), None, for_fill


def _margins(x: Value, pads: Value, axes: Value | None) -> list[tuple[int, Value, Value]]:
    """(axis, width before, width after) for each axis that may be padded."""
    if axes is not None and axes.data is None:
        starts = wrap_indices(axes, x.rank)
        pads = op.ScatterElements(full([2 * x.rank], 0, INT64), op.Concat(starts, starts + x.rank, axis=0), pads)
        axes = None
    listed = range(x.rank) if axes is None or axes.data is None else axes.data.tolist()
    margins = []
    for position, axis in enumerate(listed):
        before, after = (narrow(pads, 0, at, at + 1) for at in (position, position + len(listed)))
        if not all(width.data is not None and width.data.item() == 0 for width in (before, after)):
            margins.append((axis % x.rank, before, after))
    return margins


def _fold_margins(g: Value, x: Value, axis: int, before: Value, after: Value, mode: str) -> Value:
    """Add the margins of one axis to the elements that they were copied from."""
    sources = op.Pad(arange(x.dim(axis)), [before, after], mode=mode)
    length = vector([g.dim(axis)])
    places = op.Concat(arange(op.Max(before, 0)), arange(op.Max(after, 0)) + (length - after), axis=0)
    margins = op.Gather(g, places, axis=axis)
    targets = expand_like(along(op.Gather(sources, places), axis, g.rank), margins)
    return scatter_add(op.Pad(g, [-before, -after], None, [axis]), targets, margins, axis)


@gradient("CenterCropPad")
def center_crop_pad(g: Value, y: Value, x: Value, shape: Value, *, axes: list[int] | None = None) -> Value:
    sizes = op.Shape(x) if axes is None else op.Gather(op.Shape(x), axes)
    return op.CenterCropPad(g, sizes, axes=axes)
