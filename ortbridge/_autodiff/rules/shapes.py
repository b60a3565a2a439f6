"""Operators that rearrange, repeat, join or cut a tensor."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._ir.builder import op, vector
from ..._ir.folding import slice_of
from ..._ir.graph import Value
from ..._ir.rewriting import assume_shape
from ..._ir.tensors import (
    along,
    arange,
    cast,
    expand_like,
    full,
    narrow,
    reduce_sum,
    reshape,
    reshape_like,
    zeros_like,
)
from ..._ir.types import INT64
from ..cotangents import or_zero
from ..registry import gradient
from .indexing import put_back


@gradient("Reshape", "Flatten")
def reshape_(g: Value, y: Value, x: Value, shape: Value | None = None, **_: Any) -> Value:
    return reshape_like(g, x)


@gradient("Squeeze")
def squeeze(g: Value, y: Value, x: Value, axes: Value | None = None) -> Value:
    return op.Unsqueeze(g, axes) if _lists_axes(axes) else reshape_like(g, x)


@gradient("Unsqueeze")
def unsqueeze(g: Value, y: Value, x: Value, axes: Value) -> Value:
    return op.Squeeze(g, axes) if _lists_axes(axes) else reshape_like(g, x)


def _lists_axes(axes: Value | None) -> bool:
    return axes is not None and axes.data is not None and axes.data.ndim == 1 and axes.data.size > 0


@gradient("Transpose")
def transpose(g: Value, y: Value, x: Value, *, perm: list[int] | None = None) -> Value:
    if perm is not None and perm == sorted(perm):
        return g
    return op.Transpose(g, perm=perm and np.argsort(perm).tolist())


@gradient("Expand", broadcasts=True)
def expand(g: Value, y: Value, x: Value, shape: Value) -> Value:
    return g


@gradient("Tile")
def tile(g: Value, y: Value, x: Value, repeats: Value) -> Value:
    pairs = [size for axis in range(x.rank) for size in (narrow(repeats, 0, axis, axis + 1), x.dim(axis))]
    return reduce_sum(reshape(g, pairs), range(0, 2 * x.rank, 2))


@gradient("Concat")
def concat(g: Value, y: Value, *xs: Value, axis: int) -> Any:
    # The runtime lets an empty input differ in its other sizes too.
    parts = op.Split(g, vector([x.dim(axis) for x in xs]), axis=axis, outputs=len(xs))
    return [zeros_like(x, g.dtype) if 0 in (x.type.shape or ()) else part for x, part in zip(xs, parts, strict=True)]


@gradient("Split")
def split(g: tuple[Value | None, ...], y: tuple[Value, ...], x: Value, *sizes: Value, axis: int, **_: Any) -> Value:
    return op.Concat(*map(or_zero, g, y), axis=axis)


@gradient("Slice")
def slice_(g: Value, y: Value, x: Value, starts: Value, ends: Value, axes: Any = None, steps: Any = None) -> Value:
    if axes is not None and axes.data is None:
        return put_back(g, x, lambda positions: op.Slice(positions, starts, ends, axes, steps))
    if axes is None and not isinstance(starts.shape[0], int):
        return put_back(g, x, lambda positions: op.Slice(positions, starts, ends, None, steps))
    chosen = range(starts.dim(0)) if axes is None else axes.data.tolist()
    for position, axis in enumerate(chosen):
        bounds = [
            None if v is None else cast(narrow(v, 0, position, position + 1), INT64) for v in (starts, ends, steps)
        ]
        g = _unslice(g, x, axis % x.rank, *bounds)
    return g


def _unslice(g: Value, x: Value, axis: int, start: Any, end: Any, step: Any) -> Value:
    """Spread `g` back over one axis of `x`."""
    size = x.dim(axis)
    shape = (*g.shape[:axis], x.shape[axis], *g.shape[axis + 1 :])
    if step is None or (step.data is not None and step.data.item() == 1):
        if start.data is not None and isinstance(size, int):
            before = slice_of(size, start.data.item(), size, 1).indices(size)[0]
        else:
            before = op.Min(op.Max(op.Where(start < 0, start + size, start), 0), vector([size]))
        after = size - before - g.dim(axis)
        if isinstance(before, int) and isinstance(after, int) and before == after == 0:
            return g
        # Concat, since Pad fails on an empty tensor.
        margins = [full([*g.dims()[:axis], n, *g.dims()[axis + 1 :]], 0, g.dtype) for n in (before, after)]
        parts = [part for part in (margins[0], g, margins[1]) if part is g or part.shape[axis] != 0]
        return assume_shape(op.Concat(*parts, axis=axis), shape)
    positions = op.Slice(arange(size), start, end, [0], step)
    target = assume_shape(full([*g.dims()[:axis], size, *g.dims()[axis + 1 :]], 0, g.dtype), shape)
    return op.ScatterElements(target, expand_like(along(positions, axis, g.rank), g), g, axis=axis)


@gradient("Trilu")
def trilu(g: Value, y: Value, x: Value, k: Value | None = None, *, upper: int) -> Value:
    return op.Trilu(g, k, upper=upper)
