"""The pass that moves convolutions, their gradients and what lies between them to the blocked layout.

The runtime does this itself only for constant weights, and never for gradients.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

from ..._ir.dims import is_static, least_size, want_static
from ..._ir.graph import Graph, Node, Value, building
from ..._ir.rewriting import rewrite
from ..._ir.size_sources import read_sizes_early
from ..._ir.tensors import move_axis, reshape, same_shape
from ..._ir.types import FLOAT
from ..._runtime.target import Target
from ..algebra import simplify
from ..matching import IsPrivate, fuse, made_by
from . import direct
from .geometry import Convolution, as_weight_gradient, growth_of, has_fitting_weights, window_of
from .layout import DOMAIN, Layouts, block_size, in_rows, kernel
from .max_pooling import MaxPools
from .propagation import propagate_layout
from .weight_gradients import weight_gradient
from .winograd import Winograd, best_tile

# A blocked ConvTranspose takes a kernel call for each position within a stride.
_MOST_PHASES = 9
_MOST_TAPS = 2**16  # a larger end of a Slice stands for all there is


def block_convolutions(graph: Graph, target: Target) -> Graph:
    if not target.is_plain_cpu or not any(node.kind in ("Conv", "ConvTranspose") for node in graph.nodes()):
        return graph
    if not block_size():
        return graph
    # A plain value of which only the shape is read would have to be converted for that.
    return simplify(read_sizes_early(rewrite(graph, _Blocker(graph))), target)


def fuse_into_convolutions(graph: Graph, target: Target) -> Graph:
    """The blocked Conv can add a tensor to its result and then apply Relu.

    Not before the cut: dropping the paths of absent gradients needs their sums as Add nodes.
    """
    return fuse(graph, _into_convolution) if any(node.domain == DOMAIN for node in graph.nodes()) else graph


def _fills_a_block(channels: int) -> bool:
    """With fewer output channels, the spare lanes waste what the blocked kernels gain."""
    return 4 * channels >= block_size()


class _Blocker:
    def __init__(self, graph: Graph) -> None:
        self._layouts = Layouts()
        self._max_pools = MaxPools(graph, self._layouts)
        self._weight_gradients: dict[Value, tuple[Value, Value, Convolution]] = {}
        self._winograds: dict[Hashable, Winograd] = {}
        self._filters: set[Value] = set()  # a ConvTranspose by one of these is the gradient of a Conv

    def __call__(self, node: Node) -> Value | Sequence[Value] | None:
        if node.body is not None:
            return None
        if node.kind == "Slice" and node.inputs[0] in self._weight_gradients:
            return self._fewer_taps(node)
        if node.kind not in ("Conv", "ConvTranspose"):
            pooled = self._max_pools(node)
            return propagate_layout(node, self._layouts) if pooled is None else pooled
        if node.inputs[0].dtype == FLOAT:
            want_static(node.inputs[0].type.shape)
        if found := as_weight_gradient(node):
            if not _fills_a_block(found[2].outputs):
                return None
            if is_static(node.outputs[0].type.shape):
                return self._weight_gradient(*found, node.outputs[0].dims())
            self._weight_gradients[node.outputs[0]] = found
            return None
        window = window_of(node)
        if window is None or not has_fitting_weights(node):
            return None
        (x, w), y, group = node.inputs[:2], node.outputs[0], node.attrs.get("group", 1)
        bias = node.inputs[2] if len(node.inputs) > 2 else None
        if node.kind == "ConvTranspose":
            c = Convolution.between(y, x, window, group)
            if c is None or not _fills_a_block(c.inputs) or math.prod(window.strides) > _MOST_PHASES:
                return None
            if not (x in self._layouts.blocked_forms or w in self._filters or all(map(least_size, x.shape))):
                return None  # unlike a Conv, it accepts an empty image
            return self._layouts.plain(self._transposed(c, x, w, bias, growth_of(node, c)), y)
        c = Convolution.between(x, y, window, group)
        if c is None or not _fills_a_block(c.outputs):
            return None
        self._filters.add(w)
        return self._layouts.plain(direct.forward(c, self._input(c, x), w, bias), y)

    def _input(self, c: Convolution, x: Value) -> Value:
        return in_rows(x) if direct.reads_plain_input(c) else self._summand(c, x)

    def _summand(self, c: Convolution, x: Value) -> Value:
        return self._layouts.blocked(x) if c.depthwise else self._layouts.zero_filled(x)

    def _winograd(self, c: Convolution, g: Value) -> Winograd | None:
        """Both gradients of a convolution share its transform of `g`."""
        key = g, c.inputs, c.sizes, tuple(c.window.heads)
        if (tile := best_tile(c)) and key not in self._winograds:
            self._winograds[key] = Winograd(c, tile, self._layouts.blocked(g))
        return self._winograds[key] if tile else None

    def _transposed(self, c: Convolution, g: Value, w: Value, bias: Value | None, growth: list[int]) -> Value:
        exact = partial(direct.transposed, c, self._summand(c, g), w, growth)
        winograd = self._winograd(c, g) if w in self._filters else None
        x = winograd.transposed(w, exact) if winograd else exact()
        return x if bias is None else direct.scale_and_shift(x, None, bias)

    def _weight_gradient(self, x: Value, g: Value, c: Convolution, shape: list[int]) -> Value:
        images, winograd = self._input(c, x), self._winograd(c, g)
        exact = partial(weight_gradient, c, images, self._layouts.blocked(g))
        w = winograd.weight_gradient(images, exact) if winograd else exact()
        inputs, outputs, *taps = shape
        swapped = move_axis(reshape(w, [outputs, inputs, *taps]), 0, 1)  # cancels the Transpose that follows
        self._weight_gradients[swapped] = x, g, c
        return swapped

    def _fewer_taps(self, node: Node) -> Value | None:
        """Where strides leave the end of an input unread, or may, its weight gradient comes with taps to cut off."""
        whole, *bounds = node.inputs
        if len(bounds) != 3 or any(bound is None or bound.data is None for bound in bounds):
            return None
        starts, taps, axes = (bound.data.tolist() for bound in bounds)
        sizes = zip(taps, whole.shape[2:], strict=False)
        if (
            any(starts)
            or axes != list(range(2, whole.rank))
            or not all(0 < n <= (size if isinstance(size, int) else _MOST_TAPS) for n, size in sizes)
        ):
            return None
        x, g, c = self._weight_gradients[whole]
        c = replace(c, window=replace(c.window, kernel=[1, *taps][-2:]))
        return self._weight_gradient(x, g, c, [*whole.dims()[:2], *taps])


def _into_convolution(node: Node, is_private: IsPrivate) -> Value | None:
    if node.kind not in ("Add", "Relu"):
        return None
    for position, value in enumerate(node.inputs):
        conv = made_by(value, f"{DOMAIN}.Conv")
        if conv is None or "activation" in conv.attrs or not is_private(value):
            continue
        with building(origin=conv.origin):
            if node.kind == "Relu":
                return kernel("Conv", conv.inputs, value.shape, activation="Relu", **conv.attrs)
            other = node.inputs[1 - position]
            if len(conv.inputs) < 4 and same_shape(other, value):
                return kernel("Conv", [*(*conv.inputs, None)[:3], other], value.shape, **conv.attrs)
    return None
