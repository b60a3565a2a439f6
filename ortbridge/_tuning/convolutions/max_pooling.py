"""MaxPool and its gradient in the blocked layout, without indices, which only a scalar kernel finds and scatters.

A window's gradient goes to its first maximum: in the first row that holds one, the first column. So it is handed
down one axis at a time, by comparing each tap with the maximum. That takes finite numbers; others go the plain way.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ..._ir.builder import literal, op
from ..._ir.dims import static_size, typical_elements
from ..._ir.graph import Graph, Node, Value
from ..._ir.rewriting import assume_shape, behind
from ..._ir.tensors import concat, full, narrow, reshape
from ..._ir.traits import VIEWS
from ..._ir.types import FLOAT
from ..._ir.window_types import window_counts
from ..._ir.windows import Window
from ..guards import all_finite, guarded
from ..matching import made_by, number
from .direct import convolve
from .geometry import in_two_dimensions, window_of
from .layout import Layouts, block, block_size, image_shape, kernel, unblock

_FEWEST_OUTPUTS = 2**15
_LONGEST_WINDOW = 3  # each tap costs several passes


class _Pooled(NamedTuple):
    x: Value
    y: Value
    window: Window
    is_finite: Value


class MaxPools:
    """A rewriter for the pools of a graph that has their gradients too."""

    def __init__(self, graph: Graph, layouts: Layouts) -> None:
        self._has_gradients, self._layouts = any(map(_as_gradient, graph.nodes())), layouts
        self._pooled: dict[Node, _Pooled] = {}

    def __call__(self, node: Node) -> Value | Sequence[Value] | None:
        if not self._has_gradients:
            return None
        if node.kind == "MaxPool" and len(node.outputs) == 2 and node.inputs[0] in self._layouts.blocked_forms:
            return self._forward(node)
        found = _as_gradient(node)
        return self._backward(*found) if found and found[0] in self._pooled else None

    def _forward(self, node: Node) -> Sequence[Value] | None:
        (plain,), (result, indices), window = node.inputs, node.outputs, window_of(node)
        if window is None or node.attrs.get("ceil_mode") or node.attrs.get("storage_order"):
            return None
        if max(window.dilations) > 1 or max(window.kernel) > _LONGEST_WINDOW or plain.dim(1) % block_size():
            return None
        if not static_size(plain.shape[1:]) or typical_elements(result.shape) < _FEWEST_OUTPUTS:
            return None
        x, window = self._layouts.blocked(plain), in_two_dimensions(window)
        is_finite = all_finite(x)
        y = guarded(is_finite, lambda: _maxima(x, window), lambda: block(_plain_pool(x, window)[0]))
        y = assume_shape(y, tuple(image_shape(result)))
        self._pooled[node] = _Pooled(x, y, window, is_finite)
        return self._layouts.plain(y, result), indices

    def _backward(self, pool: Node, plain: Value) -> Value:
        (x, y, window, is_finite), g = self._pooled[pool], self._layouts.blocked(plain)

        def by_axes() -> Value:
            down, across = _along(window, 0), _along(window, 1)
            rows = _maxima(x, across)
            return _hand_down(_hand_down(g, y, rows, down, 0), rows, x, across, 1)

        def by_indices() -> Value:
            indices, updates = op.Max(_plain_pool(x, window)[1], 0), unblock(g, g.dim(1))
            zeros = full([math.prod(x.dims())], 0, FLOAT)
            sums = op.ScatterElements(zeros, reshape(indices, [-1]), reshape(updates, [-1]), reduction="add")
            return block(reshape(sums, x.dims()))

        return self._layouts.plain(guarded(is_finite & all_finite(g), by_axes, by_indices), pool.inputs[0])


def _as_gradient(node: Node) -> tuple[Node, Value] | None:
    """The MaxPool and the gradient of its result, if this node gives the gradient of its input."""
    scatter = made_by(behind(node.outputs[0], VIEWS), "ScatterElements") if node.kind in VIEWS else None
    if scatter is None or scatter.attrs.get("reduction") != "add" or len(scatter.outputs[0].type.shape or ()) != 1:
        return None
    zeros, flat = made_by(scatter.inputs[0], "ConstantOfShape"), made_by(scatter.inputs[2], "Reshape")
    clamp = made_by(behind(scatter.inputs[1], VIEWS), "Max")
    if not zeros or not flat or not clamp or np.any(zeros.attrs.get("value", 0)):
        return None
    pool, g = made_by(clamp.inputs[0], "MaxPool"), flat.inputs[0]
    if not pool or [number(bound) for bound in clamp.inputs[1:]] != [0]:
        return None
    return (pool, g) if (g.type, node.outputs[0].type) == (pool.outputs[0].type, pool.inputs[0].type) else None


def _plain_pool(x: Value, window: Window) -> Sequence[Value]:
    return op.MaxPool(unblock(x, x.dim(1)), kernel_shape=list(window.kernel), outputs=2, **window.attributes())


def _maxima(x: Value, window: Window) -> Value:
    shape = [*x.shape[:2], *window_counts("pool", x, window.kernel, window.attributes())]
    return kernel("MaxPool", [x], shape, kernel_shape=list(window.kernel), **window.attributes())


def _along(window: Window, axis: int) -> Window:
    def only(values: Sequence[int], neutral: int) -> list[int]:
        return [value if other == axis else neutral for other, value in enumerate(values)]

    return Window(only(window.kernel, 1), only(window.strides, 1), [1, 1], only(window.heads, 0), only(window.tails, 0))


def _hand_down(g: Value, y: Value, x: Value, window: Window, axis: int) -> Value:
    """The gradient of `x`, of which `y` has the maxima along one axis, and `g` their gradient."""
    taps, stride, head = window.kernel[axis], window.strides[axis], window.heads[axis]
    channels, size, count, lanes = x.dim(1), x.dim(2 + axis), y.dim(2 + axis), block_size()
    step, length = lanes * (1 if axis else x.dim(3)), -(-size // stride)
    lines = x.dim(0) * (channels // lanes * (x.dim(2) if axis else 1))
    g, y = (reshape(value, [lines, count * step]) for value in (g, y))

    def is_maximum(tap: int) -> Value:
        picker = np.zeros((channels // lanes, taps, lanes), np.float32)
        picker[:, tap] = 1
        picked = convolve(x, literal(picker.reshape(channels, 1, *window.kernel)), window, channels)
        is_equal, is_inside = op.Equal(reshape(picked, y.dims()), y), np.arange(count) * stride + tap >= head
        return is_equal if is_inside.all() else is_equal & literal(is_inside.repeat(step))

    def shifted(share: Value, by: int) -> Value:
        first = min(max(-by, 0), count)
        kept = max(min(count, length - by) - first, 0)
        before = min(max(by, 0), length - kept)
        zeros = [[full([lines, n * step], 0, FLOAT)] if n else [] for n in (before, length - before - kept)]
        share = share if kept == count else narrow(share, 1, first * step, (first + kept) * step)
        return concat([*zeros[0], share, *zeros[1]], 1)

    phases: list[list[Value]] = [[] for _ in range(stride)]  # what goes to each position within a stride
    for tap in range(taps):
        share = g if tap == taps - 1 else g * op.Cast(is_maximum(tap), to=FLOAT)
        g = g - share
        by, phase = divmod(tap - head, stride)
        phases[phase].append(shifted(share, by))
    sums = [reduce(op.Add, shares or [full([lines, length * step], 0, FLOAT)]) for shares in phases]
    result = reshape(concat([reshape(s, [lines * length, step]) for s in sums], 1), [lines, length * stride * step])
    return reshape(result if length * stride == size else narrow(result, 1, 0, size * step), x.dims())
