"""Recognising a convolution, its transpose and its weight gradient."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ...._graph.dims import static_size
from ...._graph.ir import Node, Value
from ...._graph.types import FLOAT
from ...._graph.windows import Window
from ..algebra import VIEWS, permutation
from ..matching import made_by
from .layout import image_shape, is_image, sizes_of


@dataclass(frozen=True)
class Convolution:
    """A 2-D convolution from [batch, inputs, *sizes] to [batch, outputs, *counts]."""

    batch: int
    inputs: int
    outputs: int
    sizes: tuple[int, ...]
    counts: tuple[int, ...]
    window: Window
    depthwise: bool

    @classmethod
    def between(cls, x: Value, y: Value, window: Window, group: int) -> Convolution | None:
        """None for the groupings and paddings that are left to the plain kernels."""
        (batch, inputs, *sizes), (_, outputs, *counts) = image_shape(x), image_shape(y)
        if (group != 1 and not group == inputs == outputs) or min(window.pads) < 0:
            return None
        return cls(batch, inputs, outputs, tuple(sizes), tuple(counts), in_two_dimensions(window), group != 1)

    @property
    def taps(self) -> int:
        return math.prod(self.window.kernel)


def in_two_dimensions(window: Window) -> Window:
    if len(window.kernel) == 2:
        return window
    return Window(
        [1, *window.kernel], [1, *window.strides], [1, *window.dilations], [0, *window.heads], [0, *window.tails]
    )


def window_of(node: Node) -> Window | None:
    """The window of a Conv, ConvTranspose or pool on float32 images of static shape."""
    x, y = node.inputs[0], node.outputs[0]
    if x.dtype != FLOAT or not all(map(is_image, (*node.inputs[:2], y))):
        return None
    kernel = sizes_of(node.inputs[1])[2:] if len(node.inputs) > 1 else node.attrs["kernel_shape"]
    if len(kernel) != x.rank - 2 or list(node.attrs.get("kernel_shape", kernel)) != list(kernel):
        return None
    try:
        make = Window.transposed if node.kind == "ConvTranspose" else Window.sliding
        return make(sizes_of(x)[2:], kernel, **node.attrs)
    except NotImplementedError:
        return None


def has_fitting_weights(node: Node) -> bool:
    """If not, the plain kernel is the one to say so."""
    (_, channels, *_), (first, second, *_) = sizes_of(node.inputs[0]), sizes_of(node.inputs[1])
    fits = channels == (first if node.kind == "ConvTranspose" else second * node.attrs.get("group", 1))
    return fits and all(bias.type.shape == node.outputs[0].shape[1:2] for bias in node.inputs[2:])


def as_weight_gradient(node: Node, window: Window) -> tuple[Value, Value, Convolution] | None:
    """`(x, g, convolution)` if a Conv sums over the batch of two tensors whose first axes were swapped."""
    if len(node.inputs) != 2:
        return None
    group = node.attrs.get("group", 1)
    (outputs, batch, *_), inputs = sizes_of(node.inputs[1]), sizes_of(node.inputs[0])[0] * group
    x, g = _before_swap(node.inputs[0], batch, inputs), _before_swap(node.inputs[1], batch, outputs)
    if x is None or g is None:
        return None
    swapped = replace(window, kernel=sizes_of(node.outputs[0])[2:], strides=window.dilations, dilations=window.strides)
    convolution = Convolution.between(x, g, swapped, group)
    return None if convolution is None else (x, g, convolution)


def _before_swap(value: Value, batch: int, channels: int) -> Value | None:
    swapped = np.arange(batch * channels).reshape(batch, channels).T.reshape(-1)
    for source, order in _rearranged_from(value):
        if source.shape == (batch, channels, *value.shape[2:]) and np.array_equal(order, swapped):
            return source
    return None


def _rearranged_from(value: Value) -> Iterator[tuple[Value, np.ndarray]]:
    """Earlier values that hold the same image planes, and which of their planes each of ours is."""
    plane = value.shape[2:]
    order = np.arange(math.prod(sizes_of(value)[:2]))
    while node := made_by(value, "Identity", "Transpose", *VIEWS):
        value = node.inputs[0]
        if not static_size(value.type.shape) or value.shape[-len(plane) :] != plane:
            return
        if node.kind == "Transpose":
            leading, perm = sizes_of(value)[: -len(plane)], list(permutation(node) or ())
            if perm[len(leading) :] != list(range(len(leading), value.rank)):
                return
            order = np.arange(order.size).reshape(leading).transpose(perm[: len(leading)]).reshape(-1)[order]
        yield value, order
