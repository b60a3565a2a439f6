"""A convolution's weight gradient as a matrix product.

The rule states it as a convolution whose kernel is a whole feature map, up to 112×112 in a ResNet, and whose result is
as small as a kernel. cuDNN's algorithms divide the work by output position, of which there are then 9.
"""

from __future__ import annotations

import itertools

from ..._ir.builder import op
from ..._ir.dims import is_static, static_size
from ..._ir.graph import Graph, Node, Value
from ..._ir.rewriting import rewrite
from ..._ir.tensors import concat, count, reshape, swap_last, transpose
from ..._ir.windows import SAME, Window
from ..._runtime.target import Target

_MOST_POSITIONS = 49
_MOST_COPIED_ELEMENTS = 2**26  # at one time


def weight_gradients_as_products(graph: Graph, target: Target) -> Graph:
    applies = target.device.kind == "cuda" and any(map(_has_a_huge_kernel, graph.nodes()))
    return rewrite(graph, _product) if applies else graph


def _has_a_huge_kernel(node: Node) -> bool:
    if node.kind != "Conv" or len(node.operands) != 2 or node.attrs.get("auto_pad") in SAME:
        return False
    shapes = [value.type.shape for value in (*node.operands, *node.outputs)]
    if not all(shape is not None and is_static(shape[2:]) and 0 not in shape for shape in shapes):
        return False
    taps, positions = (static_size(value.shape[2:]) or 0 for value in (node.inputs[1], node.outputs[0]))
    return positions <= _MOST_POSITIONS and positions < taps


def _product(node: Node) -> Value | None:
    if not _has_a_huge_kernel(node):
        return None
    (x, w), groups = node.operands, node.attrs.get("group", 1)
    rows, filters, counts = x.dim(0), w.dim(0), node.outputs[0].dims()[2:]
    window, depth = Window.explicit(w.shape[2:], **node.attrs), count(w.dims()[1:])
    if any(window.pads):
        x = op.Pad(x, [0, 0, *window.heads, 0, 0, *window.tails])

    def patch(position: tuple[int, ...]) -> Value:
        starts = [index * stride for index, stride in zip(position, window.strides, strict=True)]
        ends = [start + span for start, span in zip(starts, window.spans, strict=True)]
        return op.Slice(x, starts, ends, list(range(2, x.rank)), list(window.dilations))

    def product(patches: list[Value]) -> Value:
        """[patches × rows, filters]"""
        stacked, height = concat(patches, 0), len(patches) * rows
        if groups == 1:
            return op.Gemm(reshape(stacked, [height, depth]), reshape(w, [filters, depth]), transB=1)
        by_group = transpose(reshape(stacked, [height, groups, depth]), [1, 0, 2])
        products = by_group @ swap_last(reshape(w, [groups, filters // groups, depth]))
        return reshape(transpose(products, [1, 0, 2]), [height, filters])

    patches = list(map(patch, itertools.product(*map(range, counts))))
    step = max(1, _MOST_COPIED_ELEMENTS // (static_size(patches[0].type.shape) or 1))
    products = concat([product(patches[start : start + step]) for start in range(0, len(patches), step)], 0)
    return reshape(transpose(reshape(products, [len(patches), rows, filters]), [1, 2, 0]), [rows, filters, *counts])
