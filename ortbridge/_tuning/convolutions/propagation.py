"""Layout propagation: the operators between convolutions stay in the blocked layout."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..._ir.builder import emit, op
from ..._ir.dims import least_size, static_size
from ..._ir.graph import Node, Value
from ..._ir.rewriting import behind
from ..._ir.tensors import count, reduce_mean, reduce_sum, reshape, size_like
from ..._ir.traits import ELEMENTWISE, VIEWS
from ..._ir.types import BOOL, FLOAT
from ..matching import is_moderate, made_by
from .direct import scale_and_shift
from .geometry import in_two_dimensions, window_of
from .layout import Layouts, as_one_image, block_size, image_shape, is_image, kernel, pad_to, unblock


def propagate_layout(node: Node, layouts: Layouts) -> Value | Sequence[Value] | None:
    if not any(value in layouts.blocked_forms for value in node.operands):
        return None
    if node.kind == "Identity" and is_image(y := node.outputs[0]):  # which may give its sizes other symbols
        return layouts.plain(layouts.blocked(node.inputs[0]), y) if y.dtype == FLOAT else None
    if node.kind in ELEMENTWISE and all(value.dtype in (BOOL, FLOAT) for value in (*node.operands, *node.outputs)):
        result = _per_channel(node, layouts)
        return _elementwise(node, layouts) if result is None else result
    if node.kind in _IN_BLOCKED_LAYOUT and node.inputs[0].dtype == FLOAT and is_image(node.inputs[0]):
        return _IN_BLOCKED_LAYOUT[node.kind](node, layouts)
    return None


def _elementwise(node: Node, layouts: Layouts) -> Value | None:
    y = node.outputs[0]
    if not is_image(y) or not any(value in layouts.blocked_forms and value.shape == y.shape for value in node.operands):
        return None
    numbers = [value for value in node.operands if value.type.shape != y.shape]
    if any(static_size(value.type.shape) != 1 for value in numbers):
        return None
    if any(
        value not in numbers and value not in layouts.blocked_forms and value.dtype != FLOAT for value in node.operands
    ):
        return None
    inputs = [value if value is None or value in numbers else layouts.blocked(value) for value in node.inputs]
    (blocked,) = emit(node.op_type, inputs, node.attrs)
    if y.dtype == FLOAT:
        return layouts.plain(blocked, y)
    layouts.blocked_forms[y] = blocked  # no kernel reorders booleans, so the plain node stays for its plain readers
    return None


def _per_channel(node: Node, layouts: Layouts) -> Value | None:
    """Arithmetic with one number per channel, or per channel and image."""
    y = node.outputs[0]
    if node.kind not in ("Add", "Sub", "Mul", "Div") or y.dtype != FLOAT or not is_image(y):
        return None
    x, other = node.inputs
    if node.kind in ("Add", "Mul") and x.type.shape != y.shape:
        x, other = other, x
    if x not in layouts.blocked_forms or x.shape != y.shape or other.shape == y.shape or not static_size(other.shape):
        return None
    batch, channels, *area = [1] * (y.rank - other.rank) + other.dims()
    if channels != y.shape[1] or math.prod(area) != 1 or batch not in (1, y.shape[0]):
        return None
    if node.kind == "Div" and not _has_reciprocal(other):
        return None
    blocked = layouts.blocked_forms[x]
    numbers = -other if node.kind == "Sub" else op.Reciprocal(other) if node.kind == "Div" else other
    padded = [batch, blocked.dim(1)]
    numbers = reshape(pad_to(reshape(numbers, [batch, channels]), padded), [math.prod(padded)])
    scale, shift = (numbers, None) if node.kind in ("Mul", "Div") else (None, numbers)
    result = scale_and_shift(blocked if batch == 1 else as_one_image(blocked), scale, shift)
    return layouts.plain(result if batch == 1 else reshape(result, blocked.dims()), y)


def _has_reciprocal(x: Value) -> bool:
    """That of a subnormal number overflows, where a quotient need not. No square root is so small."""
    x = behind(x, VIEWS)
    return made_by(x, "Sqrt") is not None or (x.data is not None and all(map(is_moderate, x.data.flat)))


def _batch_norm(node: Node, layouts: Layouts) -> Value | None:
    x, scale, shift, mean, variance = node.inputs
    if len(node.outputs) != 1 or any(v.dtype != FLOAT or v.type.shape != x.shape[1:2] for v in node.inputs[1:]):
        return None
    gain = scale / op.Sqrt(variance + node.attrs.get("epsilon", 1e-5))
    return layouts.plain(scale_and_shift(layouts.blocked(x), gain, shift - mean * gain), node.outputs[0])


def _reduction(node: Node, layouts: Layouts) -> Value | None:
    x, y = node.inputs[0], node.outputs[0]
    axes = spatial = list(range(2, x.rank))
    if node.kind != "GlobalAveragePool":
        if len(node.inputs) != 2 or node.inputs[1].data is None:
            return None
        axes = sorted(node.inputs[1].data.reshape(-1) % x.rank)
    if axes not in (spatial, [0, *spatial]):
        return None
    blocked = layouts.blocked(x)
    means = unblock(kernel("GlobalAveragePool", [blocked], [*blocked.shape[:2], 1, 1]), x.dim(1))
    if axes != spatial:
        means = (reduce_sum if node.kind == "ReduceSum" else reduce_mean)(means, [0])
    if node.kind == "ReduceSum":
        means = means * size_like(count(blocked.dims()[2:]), means)
    return reshape(means, [size if isinstance(size, int) else -1 for size in y.shape])


def _pool(node: Node, layouts: Layouts) -> Value | None:
    window, y = window_of(node), node.outputs[0]
    if window is None or len(node.outputs) != 1 or node.attrs.get("ceil_mode") or max(window.dilations) > 1:
        return None
    if not all(map(least_size, y.shape)):  # an image may be smaller than the window
        return None
    window, blocked = in_two_dimensions(window), layouts.blocked(node.inputs[0])
    pooled = kernel(
        node.op_type,
        [blocked],
        [*blocked.shape[:2], *image_shape(y)[2:]],
        kernel_shape=list(window.kernel),
        count_include_pad=node.attrs.get("count_include_pad"),
        **window.attributes(),
    )
    return layouts.plain(pooled, y)


def _along_channels(node: Node, layouts: Layouts) -> Sequence[Value] | None:
    """Concat and Split of whole blocks."""
    images = node.inputs if node.kind == "Concat" else node.inputs[:1]
    if node.attrs.get("axis", 0) % images[0].rank != 1:
        return None
    if not all(is_image(x) and x.dim(1) % block_size() == 0 for x in (*images, *node.outputs)):
        return None
    if len({(x.shape[0], *x.shape[2:]) for x in images}) > 1:  # the runtime has yet to find out whether they fit
        return None
    sections = [[y.dim(1) for y in node.outputs]] if node.kind == "Split" else []
    results = emit(node.op_type, [*map(layouts.blocked, images), *sections], {"axis": 1}, len(node.outputs))
    return [layouts.plain(blocked, y) for blocked, y in zip(results, node.outputs, strict=True)]


_IN_BLOCKED_LAYOUT = {
    "AveragePool": _pool,
    "BatchNormalization": _batch_norm,
    "Concat": _along_channels,
    "GlobalAveragePool": _reduction,
    "MaxPool": _pool,
    "ReduceMean": _reduction,
    "ReduceSum": _reduction,
    "Split": _along_channels,
}
