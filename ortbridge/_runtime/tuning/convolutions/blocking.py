"""The pass that moves convolutions, their gradients and what lies between them to the blocked layout.

The runtime does this itself only for constant weights, and never for gradients.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...._graph.ir import Graph, Node, Value, building
from ...._graph.rewriting import rewrite
from ...._graph.tensors import move_axis, reshape, same_shape
from ...target import Target
from ..algebra import simplify
from ..matching import fuse, made_by
from . import direct
from .followers import follow
from .geometry import Convolution, as_weight_gradient, has_fitting_weights, window_of
from .layout import DOMAIN, Layouts, block_size, image_shape, is_image, kernel, sizes_of
from .masks import multiply_by_masks
from .weight_gradients import weight_gradient
from .winograd import Winograd, best_tile

# A blocked ConvTranspose takes a kernel call for each position within a stride.
_MOST_PHASES = 9


def block_convolutions(graph: Graph, target: Target) -> Graph:
    if not target.is_plain_cpu or not any(node.kind in ("Conv", "ConvTranspose") for node in graph.nodes()):
        return graph
    if not block_size():
        return graph
    return simplify(rewrite(multiply_by_masks(graph), _Blocker()), target)


def fuse_into_convolutions(graph: Graph, target: Target) -> Graph:
    """The blocked Conv can add a tensor to its result and then apply Relu.

    Not before the cut: dropping the paths of absent gradients needs their sums as Add nodes.
    """
    return fuse(graph, _into_convolution) if any(node.domain == DOMAIN for node in graph.nodes()) else graph


def _fills_a_block(channels: int) -> bool:
    """With fewer output channels, the spare lanes waste what the blocked kernels gain."""
    return 4 * channels >= block_size()


class _Blocker:
    def __init__(self) -> None:
        self._layouts = Layouts()
        self._weight_gradients: dict[Value, tuple[Value, Value, Convolution]] = {}
        self._evaluated: dict[tuple[Value, int], Value] = {}

    def __call__(self, node: Node) -> Value | Sequence[Value] | None:
        if node.body is not None:
            return None
        if node.kind == "Slice" and node.inputs[0] in self._weight_gradients:
            return self._fewer_taps(node)
        if node.kind not in ("Conv", "ConvTranspose"):
            return follow(node, self._layouts)
        window = window_of(node)
        if window is None or not has_fitting_weights(node):
            return None
        (x, w), y, group = node.inputs[:2], node.outputs[0], node.attrs.get("group", 1)
        bias = node.inputs[2] if len(node.inputs) > 2 else None
        if node.kind == "ConvTranspose":
            c = Convolution.between(y, x, window, group)
            if c is None or not _fills_a_block(c.inputs) or math.prod(window.strides) > _MOST_PHASES:
                return None
            return self._layouts.plain(self._transposed(c, x, w, bias), y)
        if found := as_weight_gradient(node, window):
            return self._weight_gradient(*found, y) if _fills_a_block(found[2].outputs) else None
        c = Convolution.between(x, y, window, group)
        return self._layouts.plain(self._forward(c, x, w, bias), y) if c and _fills_a_block(c.outputs) else None

    def _input(self, c: Convolution, x: Value) -> Value:
        return reshape(x, image_shape(x)) if direct.reads_plain_input(c) else self._layouts.blocked(x)

    def _forward(self, c: Convolution, x: Value, w: Value, bias: Value | None) -> Value:
        if tile := best_tile(c):
            return _shifted(Winograd(c, tile, self._evaluated).forward(self._input(c, x), w), bias)
        return direct.forward(c, self._input(c, x), w, bias)

    def _transposed(self, c: Convolution, g: Value, w: Value, bias: Value | None) -> Value:
        g, tile = self._layouts.blocked(g), best_tile(c)
        return _shifted(
            Winograd(c, tile, self._evaluated).transposed(g, w) if tile else direct.transposed(c, g, w), bias
        )

    def _weight_gradient(self, x: Value, g: Value, c: Convolution, like: Value) -> Value:
        images, tile = (self._input(c, x), self._layouts.blocked(g)), best_tile(c)
        w = Winograd(c, tile, self._evaluated).weight_gradient(*images) if tile else weight_gradient(c, *images)
        inputs, outputs, *taps = sizes_of(like)
        swapped = move_axis(reshape(w, [outputs, inputs, *taps]), 0, 1)  # its reader swaps them back
        self._weight_gradients[swapped] = x, g, c
        return swapped

    def _fewer_taps(self, node: Node) -> Value | None:
        """Where strides leave the end of an input unread, its weight gradient comes with taps to cut off."""
        whole, starts, *_ = node.inputs
        y = node.outputs[0]
        if len(node.inputs) > 4 or starts.data is None or starts.data.any():
            return None
        if not is_image(y) or y.shape[:2] != whole.shape[:2]:
            return None
        x, g, c = self._weight_gradients[whole]
        return self._weight_gradient(x, g, replace(c, window=replace(c.window, kernel=image_shape(y)[2:])), y)


def _shifted(x: Value, bias: Value | None) -> Value:
    return x if bias is None else direct.scale_and_shift(x, None, bias)


def _into_convolution(node: Node, is_private: Callable[[Value], bool]) -> Value | None:
    if node.kind not in ("Add", "Relu"):
        return None
    for position, value in enumerate(node.inputs):
        conv = made_by(value, f"{DOMAIN}.Conv")
        if conv is None or "activation" in conv.attrs or not is_private(value):
            continue
        with building(origin=conv.origin):
            if node.kind == "Relu":
                return kernel("Conv", conv.inputs, sizes_of(value), activation="Relu", **conv.attrs)
            other = node.inputs[1 - position]
            if len(conv.inputs) < 4 and same_shape(other, value):
                return kernel("Conv", [*(*conv.inputs, None)[:3], other], sizes_of(value), **conv.attrs)
    return None
