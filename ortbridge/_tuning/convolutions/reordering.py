"""Moving work from large activations to smaller tensors. The gradient then follows it there."""

from __future__ import annotations

from ..._ir.builder import op
from ..._ir.dims import static_size, typical_elements
from ..._ir.graph import Graph, Node, Value, building
from ..._ir.tensors import along
from ..._ir.types import DOUBLE, FLOAT
from ..._runtime.target import Target
from ..matching import IsPrivate, fuse, made_by


def fold_batch_norms(graph: Graph, target: Target) -> Graph:
    """Scale a Conv's weights in place of its output, which then need not be saved."""
    return fuse(graph, _folded)


def _folded(node: Node, is_private: IsPrivate) -> Value | None:
    if node.kind != "BatchNormalization" or len(node.outputs) != 1 or node.attrs.get("training_mode"):
        return None
    x, scale, shift, mean, variance = node.inputs
    conv = made_by(x, "Conv")
    if conv is None or not is_private(x) or {value.dtype for value in node.inputs} not in ({FLOAT}, {DOUBLE}):
        return None
    images, w, *bias = conv.inputs
    weights, outputs = static_size(w.type.shape), typical_elements(x.type.shape)
    if weights is None or 0 < outputs < weights:
        return None
    gain = scale / op.Sqrt(variance + node.attrs.get("epsilon", 1e-5))
    w, shift = w * along(gain, 0, w.rank), shift - (mean - bias[0] if bias else mean) * gain
    with building(origin=conv.origin):
        return op.Conv(images, w, shift, **conv.attrs)


def pool_before_relu(graph: Graph, target: Target) -> Graph:
    """Relu commutes with a maximum, and has less to do after it."""
    return fuse(graph, _pooled_first)


def _pooled_first(node: Node, is_private: IsPrivate) -> Value | None:
    if node.kind != "MaxPool" or len(node.outputs) != 1:
        return None
    relu = made_by(node.inputs[0], "Relu")
    if relu is None or not is_private(node.inputs[0]):
        return None
    (pooled,) = node.copy(relu.inputs).outputs
    pooled.name = None
    with building(origin=relu.origin):
        return op.Relu(pooled)
