"""What the WebGPU provider lacks or gets wrong."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import ModelProto

from ..._ir.builder import literal, op
from ..._ir.dims import is_static
from ..._ir.graph import Node, Value, constant
from ..._ir.rewriting import assume_shape
from ..._ir.tensors import along, arange, cast, count, flip, reshape, reshape_like, scalar, transpose, unsqueeze, widen
from ..._ir.types import numpy_dtype
from ..._ir.windows import Window, all_ints
from ..._model.protos import scopes
from .restatements import (
    Restatement,
    crop,
    explicit_pads,
    layer_norm,
    log_softmax,
    single_iteration,
    standardised,
    transposed_window,
)

_MARK = "ortbridge_on_cpu"
_MOST_OUTPUTS = 7  # with the input, the 8 storage buffers that every device has


def _on_cpu(node: Node) -> Sequence[Value] | None:
    """For rare cases that the provider takes on and then fails."""
    return None if _MARK in node.attrs else node.copy(node.inputs, {**node.attrs, _MARK: 1}).outputs


def options_for(model: ModelProto) -> dict[str, str]:
    """Takes the marks off the model's nodes, and returns the provider option that keeps those nodes on the CPU."""
    names = []
    for node in (node for scope in scopes(model) for node in scope.node):
        for attribute in [attribute for attribute in node.attribute if attribute.name == _MARK]:
            node.attribute.remove(attribute)
            names.append(node.name)
    return {"forceCpuNodeNames": "\n".join(names)} if names else {}


def _convolution(node: Node) -> Any:
    """A convolution of no images fails to launch."""
    return _on_cpu(node) if 0 in (*node.inputs[0].shape, *node.outputs[0].shape) else None


def _transposed_convolution(node: Node) -> Any:
    """Wrong where a group has several input channels, and missing in 3-D: convolve a spread-out input instead."""
    x, w, *bias = node.operands
    group = node.attrs.get("group", 1)
    if 0 in (*x.shape, *node.outputs[0].shape):
        return _on_cpu(node)
    if x.rank < 5 and group in (1, w.shape[0]):
        return explicit_pads(node)
    if (geometry := transposed_window(node)) is None:
        return _on_cpu(node)
    (window, extras), axes = geometry, range(2, x.rank)
    for axis, stride in zip(axes, window.strides, strict=True):
        if stride > 1:
            sizes = x.dims()
            flat = reshape(x, [count(sizes[: axis + 1]), 1, count(sizes[axis + 1 :])])
            sizes[axis] *= stride
            x = reshape(op.Pad(flat, [0, 0, 0, 0, stride - 1, 0]), sizes)
    heads = [span - 1 - head for span, head in zip(window.spans, window.heads, strict=True)]
    parts = zip(window.spans, window.tails, extras, window.strides, strict=True)
    tails = [span - tail + extra - stride for span, tail, extra, stride in parts]
    inner, outer, kernel = w.dim(0) // group, w.dim(1), list(window.kernel)
    swapped = transpose(reshape(w, [group, inner, outer, count(kernel)]), [0, 2, 1, 3])
    w = reshape(flip(swapped, [3]), [outer * group, inner, *kernel])
    pads = [max(pad, 0) for pad in (*heads, *tails)]
    y = op.Conv(x, w, *bias, group=group, dilations=list(window.dilations), pads=pads)
    return crop(y, [max(-head, 0) for head in heads], [max(-tail, 0) for tail in tails])


def _max_pool(node: Node) -> Any:
    """It has no indices. They are the first of each window's elements that is largest."""
    if len(node.outputs) == 1:
        return (
            op.MaxPool(*node.inputs, **{**node.attrs, "storage_order": None}) if "storage_order" in node.attrs else None
        )
    (x,), kernel = node.inputs, node.attrs["kernel_shape"]
    y = assume_shape(op.MaxPool(x, **{**node.attrs, "storage_order": None}), node.outputs[0].type.shape)
    sizes, counts, rank = x.dims()[2:], y.dims()[2:], len(kernel)
    window = Window.sliding(sizes, kernel, **node.attrs)
    # Along each axis, the position that each tap of each window reads, shaped to broadcast to [*kernel, *counts].
    reads, inside = [], []
    for axis in range(rank):
        starts = arange(counts[axis]) * window.strides[axis] - window.heads[axis]
        taps = literal(np.arange(kernel[axis]) * window.dilations[axis])
        reads.append(along(taps, axis, 2 * rank) + along(starts, axis, rank))
        inside.append((reads[-1] >= 0) & (reads[-1] < sizes[axis]))

    def table(axes: Sequence[int]) -> Value:
        positions = reduce(lambda outer, axis: outer * sizes[axis] + reads[axis], axes[1:], reads[axes[0]])
        return reshape(op.Where(reduce(operator.and_, inside), positions, area), [count(kernel), count(counts)])

    area, planes = scalar(count(sizes)), x.dim(0) * x.dim(1)
    padded = op.Pad(reshape(x, [planes, area]), [0, 0, 0, 1], -np.inf)
    first = op.ArgMax(op.Gather(padded, table(range(rank)), axis=1), axis=1, keepdims=0)
    positions = op.GatherElements(table(range(rank)[:: -1 if node.attrs.get("storage_order") else 1]), first)
    return [y, reshape_like(op.Min(positions, area - 1) + unsqueeze(arange(planes) * area, [1]), y)]


def _slice(node: Node) -> Any:
    """Wrong for some negative steps."""
    padded: list[Any] = [*node.inputs, None, None]
    x, *settings = padded[:5]
    steps = settings[3]
    if steps is None or (steps.data is not None and (steps.data > 0).all()):
        return None
    if any(setting is None or setting.data is None for setting in settings):
        return _on_cpu(node)
    for start, end, axis, step in zip(*(setting.data.tolist() for setting in settings), strict=True):
        if not isinstance(size := x.shape[axis], int):
            return _on_cpu(node)
        # Going backwards, ONNX moves a start before the first element onto it.
        x = op.Gather(x, np.arange(size)[max(start, -size) : end : step], axis=axis)
    return x


def _split(node: Node) -> Sequence[Value] | None:
    """A shader has room for few buffers, so a wide Split goes in stages."""
    if len(node.outputs) <= _MOST_OUTPUTS:
        return None
    axis = node.attrs.get("axis", 0)
    sizes: list[Any] = [part.shape[axis] for part in node.outputs]
    if not all_ints(*sizes):
        return _on_cpu(node)
    step = -(-len(sizes) // _MOST_OUTPUTS)
    groups = [sizes[start : start + step] for start in range(0, len(sizes), step)]
    wholes = op.Split(node.inputs[0], list(map(sum, groups)), axis=axis, outputs=len(groups))
    pairs = zip(wholes, groups, strict=True)
    return [part for whole, group in pairs for part in op.Split(whole, group, axis=axis, outputs=len(group))]


def _resize(node: Node) -> Any:
    """It has no antialiasing, and interpolates along the last two axes alone."""
    leading = zip(node.inputs[0].shape[:-2], node.outputs[0].shape, strict=False)
    is_wider = any(isinstance(old, int) and isinstance(new, int) and old != new for old, new in leading)
    is_wrong = node.attrs.get("antialias") or (is_wider and node.attrs.get("mode", "nearest") != "nearest")
    return _on_cpu(node) if is_wrong else None


def _layer_norm(node: Node) -> Sequence[Value] | None:
    """Its scale and bias cannot broadcast."""
    x, axis = node.inputs[0], node.attrs.get("axis", -1)
    fits = all(value.shape == x.shape[axis:] for value in node.operands[1:])
    return None if fits else layer_norm(node)


def _instance_norm(node: Node) -> Value | None:
    """It can use the epsilon of an earlier node, in any session."""
    (x, scale, bias), epsilon = node.inputs, node.attrs.get("epsilon", 1e-5)
    y = cast(standardised(x, range(2, x.rank), epsilon)[0], x.dtype)
    return y * along(scale, 1, x.rank) + along(bias, 1, x.rank)


def _batch_norm(node: Node) -> Value | None:
    """With channels first, it is wrong for some shapes."""
    if node.attrs.get("training_mode"):
        return None
    x, scale, bias, mean, variance = node.inputs[0], *map(widen, node.inputs[1:])
    gain = scale / op.Sqrt(variance + node.attrs.get("epsilon", 1e-5))
    return cast((widen(x) - along(mean, 1, x.rank)) * along(gain, 1, x.rank) + along(bias, 1, x.rank), x.dtype)


def _constant_of_shape(node: Node) -> Value | None:
    y = node.outputs[0]
    if not y.is_float or (is_static(y.type.shape) and 0 in y.shape):
        return None
    fill = np.asarray(node.attrs.get("value", 0), numpy_dtype(y.dtype))
    return op.Expand(constant(fill.reshape(())), node.inputs[0])


def _sign(node: Node) -> Value | None:
    (x,) = node.inputs
    return op.Where(x > 0, 1, op.Where(x < 0, -1, x)) if x.is_float else None


RESTATEMENTS: dict[str, Restatement] = {
    # These fail or are wrong.
    "BatchNormalization": _batch_norm,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "com.microsoft.MatMulNBits": lambda node: _on_cpu(node) if [*node.inputs, None, None][4] is not None else None,
    "MaxPool": _max_pool,
    "Pad": lambda node: _on_cpu(node) if node.attrs.get("mode") == "wrap" else None,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
    # These would run on the CPU, and take their operands there.
    "ConstantOfShape": _constant_of_shape,
    "LogSoftmax": log_softmax,
    "Or": lambda node: ~(~node.inputs[0] & ~node.inputs[1]),
    "Scan": single_iteration,
    "Sign": _sign,
    "Sum": lambda node: reduce(operator.add, node.inputs),
}
