"""Recognising a convolution, its transpose and its weight gradient."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._ir.axes import exact_quotient
from ..._ir.dims import Dim, static_size
from ..._ir.graph import Node, Value
from ..._ir.traits import VIEWS
from ..._ir.types import FLOAT
from ..._ir.windows import SAME, Window, all_ints
from ..algebra import permutation
from ..matching import made_by
from .layout import image_shape, is_image

_STAND_IN_BATCH = 131  # a prime, so that no rearrangement fits by chance


@dataclass(frozen=True)
class Convolution:
    """A 2-D convolution from [batch, inputs, *sizes] to [batch, outputs, *counts], with static channels."""

    batch: Any
    inputs: int
    outputs: int
    sizes: tuple[Any, ...]
    counts: tuple[Any, ...]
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

    @property
    def has_static_sizes(self) -> bool:
        return all_ints(*self.sizes, *self.counts)


def in_two_dimensions(window: Window) -> Window:
    if len(window.kernel) == 2:
        return window
    return Window(
        [1, *window.kernel], [1, *window.strides], [1, *window.dilations], [0, *window.heads], [0, *window.tails]
    )


def window_of(node: Node) -> Window | None:
    """The window of a Conv, ConvTranspose or pool on float32 images, if that is the same for all of their sizes."""
    x, y = node.inputs[0], node.outputs[0]
    if (
        x.dtype != FLOAT
        or not is_image(x)
        or not is_image(y)
        or not all(static_size(w.type.shape) for w in node.inputs[1:2])
    ):
        return None
    kernel = node.inputs[1].dims()[2:] if len(node.inputs) > 1 else node.attrs["kernel_shape"]
    if len(kernel) != x.rank - 2 or list(node.attrs.get("kernel_shape", kernel)) != list(kernel):
        return None
    try:
        make = Window.transposed if node.kind == "ConvTranspose" else Window.sliding
        window = make(x.dims()[2:], kernel, **node.attrs)
    except NotImplementedError:
        return None
    if all_ints(*x.shape[2:], *y.shape[2:]):
        return window
    if not all_ints(*window.pads) or node.attrs.get("output_shape"):
        return None
    # The blocked kernels take no empty image, which a Conv with this much padding does.
    is_padded_too_much = any(h + t >= span for h, t, span in zip(window.heads, window.tails, window.spans, strict=True))
    is_known = all(isinstance(a, int) == isinstance(b, int) for a, b in zip(x.shape[2:], y.shape[2:], strict=True))
    return window if is_known and not is_padded_too_much else None


def growth_of(node: Node, c: Convolution) -> list[int]:
    """For a ConvTranspose, by how much each size of its output exceeds the stride times that of its input."""
    window, extras = c.window, [0, 0, *node.attrs.get("output_padding", ())][-2:]
    return [
        size - count * stride if all_ints(size, count) else span + extra - head - tail - stride
        for size, count, stride, span, extra, head, tail in zip(
            c.sizes, c.counts, window.strides, window.spans, extras, window.heads, window.tails, strict=True
        )
    ]


def has_fitting_weights(node: Node) -> bool:
    """If not, the plain kernel is the one to say so."""
    channels, (first, second, *_) = node.inputs[0].shape[1], node.inputs[1].dims()
    fits = channels == (first if node.kind == "ConvTranspose" else second * node.attrs.get("group", 1))
    return fits and all(bias.type.shape == node.outputs[0].shape[1:2] for bias in node.inputs[2:])


def as_weight_gradient(node: Node) -> tuple[Value, Value, Convolution] | None:
    """`(x, g, convolution)` if a Conv sums over the batch of two tensors whose first axes were swapped.

    Unless their sizes are static, nor is the convolution's kernel: the Slice that follows gives it.
    """
    images, filters, y = *node.inputs[:2], node.outputs[0]
    if node.kind != "Conv" or len(node.inputs) != 2 or images.dtype != FLOAT or node.attrs.get("auto_pad") in SAME:
        return None
    if any(len(v.type.shape or ()) not in (3, 4) for v in (images, filters, y)) or images.rank != filters.rank:
        return None
    group, (outputs, batch, *_), inputs = node.attrs.get("group", 1), filters.shape, images.shape[0]
    if not isinstance(inputs, int) or not isinstance(outputs, int) or "kernel_shape" in node.attrs:
        return None
    x, g = _before_swap(images, batch, inputs * group), _before_swap(filters, batch, outputs)
    if x is None or g is None or not is_image(x) or not is_image(g) or 0 in y.shape:
        return None
    window = Window.explicit(y.shape[2:], **node.attrs)
    convolution = Convolution.between(x, g, replace(window, strides=window.dilations, dilations=window.strides), group)
    return None if convolution is None else (x, g, convolution)


def _before_swap(value: Value, batch: Dim, channels: int) -> Value | None:
    """The earlier value [batch, channels, ...] whose image planes this one holds, with those two axes swapped."""
    plane, rows = value.shape[2:], batch if isinstance(batch, int) else _STAND_IN_BATCH

    def leading(x: Value) -> list[int]:
        """The sizes before the planes, with 0 for those that the batch does not decide."""
        pairs = [
            (size, 1) if isinstance(size, int) else (exact_quotient(size, batch), rows)
            for size in x.shape[: -len(plane)]
        ]
        return [size * factor if isinstance(size, int) else 0 for size, factor in pairs]

    order = np.arange(math.prod(leading(value)))
    swapped = np.arange(rows * channels).reshape(rows, channels).T.reshape(-1)
    while node := made_by(value, "Transpose", *VIEWS):
        value = node.inputs[0]
        if (value.type.shape or ())[-len(plane) :] != plane or math.prod(sizes := leading(value)) != order.size:
            return None
        if node.kind == "Transpose":
            perm = list(permutation(node) or ())
            if perm[len(sizes) :] != list(range(len(sizes), value.rank)):
                return None
            order = np.arange(order.size).reshape(sizes).transpose(perm[: len(sizes)]).reshape(-1)[order]
        if value.shape == (batch, channels, *plane) and np.array_equal(order, swapped):
            return value
    return None
