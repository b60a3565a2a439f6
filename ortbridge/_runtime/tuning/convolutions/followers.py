"""The operators between convolutions, computed in the blocked layout when an input already has it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...._graph.builder import emit, op
from ...._graph.dims import static_size
from ...._graph.ir import Node, Value
from ...._graph.tensors import reduce_sum, reshape
from ...._graph.types import FLOAT
from .direct import scale_and_shift
from .geometry import in_two_dimensions, window_of
from .layout import Layouts, as_one_image, block_size, image_shape, is_image, kernel, pad_to, sizes_of, unblock

# These keep the spare lanes of a last block finite, so that zero weights silence them.
_TAME = {
    *("Abs", "Add", "Cast", "Clip", "Identity", "Max", "Min", "Mul", "Neg", "Sign", "Sub", "Sum", "Where"),
    *("Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Tanh"),
    *("And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "Or"),
}
_ELEMENTWISE = _TAME | {"Div", "Exp", "Log", "Mish", "Pow", "Reciprocal", "Sqrt"}


def follow(node: Node, layouts: Layouts) -> Value | Sequence[Value] | None:
    if not any(value in layouts.twins for value in node.operands):
        return None
    if node.kind in _ELEMENTWISE:
        result = _per_channel(node, layouts)
        return _elementwise(node, layouts) if result is None else result
    if node.kind in _FOLLOWERS and node.inputs[0].dtype == FLOAT and is_image(node.inputs[0]):
        return _FOLLOWERS[node.kind](node, layouts)
    return None


def _elementwise(node: Node, layouts: Layouts) -> Value | None:
    y = node.outputs[0]
    if not is_image(y) or not any(value in layouts.twins and value.shape == y.shape for value in node.operands):
        return None
    numbers = [value for value in node.operands if value.type.shape != y.shape]
    if any(static_size(value.type.shape) != 1 for value in numbers):
        return None
    if any(value not in numbers and value not in layouts.twins and value.dtype != FLOAT for value in node.operands):
        return None
    if sizes_of(y)[1] % block_size() and not _is_tame(node, numbers):
        return None
    inputs = [value if value is None or value in numbers else layouts.blocked(value) for value in node.inputs]
    (twin,) = emit(node.op_type, inputs, node.attrs)
    if y.dtype == FLOAT:
        return layouts.plain(twin, y)
    layouts.twins[y] = twin  # masks cannot be reordered, so a plain reader has its own computed
    return None


def _is_tame(node: Node, numbers: Sequence[Value]) -> bool:
    finite = all(value.data is not None and math.isfinite(value.data.item()) for value in numbers)
    return finite and (node.kind in _TAME or (node.kind == "Div" and node.inputs[1] in numbers))


def _per_channel(node: Node, layouts: Layouts) -> Value | None:
    """Arithmetic with one number per channel, or per channel and image."""
    y = node.outputs[0]
    if node.kind not in ("Add", "Sub", "Mul", "Div") or y.dtype != FLOAT or not is_image(y):
        return None
    x, other = node.inputs
    if node.kind in ("Add", "Mul") and x.type.shape != y.shape:
        x, other = other, x
    if x not in layouts.twins or x.shape != y.shape or other.shape == y.shape or not static_size(other.shape):
        return None
    batch, channels, *area = [1] * (y.rank - other.rank) + sizes_of(other)
    if channels != y.shape[1] or math.prod(area) != 1:
        return None
    twin = layouts.twins[x]
    numbers = -other if node.kind == "Sub" else op.Reciprocal(other) if node.kind == "Div" else other
    padded = [batch, sizes_of(twin)[1]]
    numbers = reshape(pad_to(reshape(numbers, [batch, channels]), padded), [math.prod(padded)])
    scale, shift = (numbers, None) if node.kind in ("Mul", "Div") else (None, numbers)
    result = scale_and_shift(twin if batch == 1 else as_one_image(twin), scale, shift)
    return layouts.plain(reshape(result, sizes_of(twin)), y)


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
    twin, (batch, channels, height, width) = layouts.blocked(x), image_shape(x)
    means = unblock(kernel("GlobalAveragePool", [twin], [*sizes_of(twin)[:2], 1, 1]), channels)
    if axes != spatial:
        means = reduce_sum(means, [0])
    factor = height * width if node.kind == "ReduceSum" else 1 if axes == spatial else 1 / batch
    return reshape(means * factor, sizes_of(y))


def _pool(node: Node, layouts: Layouts) -> Value | None:
    window, y = window_of(node), node.outputs[0]
    if window is None or len(node.outputs) != 1 or node.attrs.get("ceil_mode") or max(window.dilations) > 1:
        return None
    window, twin = in_two_dimensions(window), layouts.blocked(node.inputs[0])
    pooled = kernel(
        node.op_type,
        [twin],
        [*sizes_of(twin)[:2], *image_shape(y)[2:]],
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
    if not all(is_image(x) and sizes_of(x)[1] % block_size() == 0 for x in (*images, *node.outputs)):
        return None
    sections = [[sizes_of(y)[1] for y in node.outputs]] if node.kind == "Split" else []
    twins = emit(node.op_type, [*map(layouts.blocked, images), *sections], {"axis": 1}, len(node.outputs))
    return [layouts.plain(twin, y) for twin, y in zip(twins, node.outputs, strict=True)]


_FOLLOWERS = {
    "AveragePool": _pool,
    "BatchNormalization": _batch_norm,
    "Concat": _along_channels,
    "GlobalAveragePool": _reduction,
    "MaxPool": _pool,
    "ReduceMean": _reduction,
    "ReduceSum": _reduction,
    "Split": _along_channels,
}
