"""A convolution's weight gradient, in the plain layout, from a blocked input and output gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from ..._ir.builder import op
from ..._ir.control import loop
from ..._ir.dims import fresh_dim, typical_elements
from ..._ir.graph import Value
from ..._ir.rewriting import assume_shape
from ..._ir.tensors import arange, count, full, move_axis, narrow, reduce_sum, reshape, transpose
from ..._ir.types import FLOAT
from ..._ir.windows import Window, all_ints
from .direct import convolve, reads_plain_input
from .geometry import Convolution
from .layout import as_one_image, block_size, channels_last, crop, kernel, pad, unblock, whole_blocks

# Below this many output positions, the kernel's loops are too short, and a matrix product is faster.
_FEWEST_POSITIONS = 128


def weight_gradient(c: Convolution, x: Value, g: Value) -> Value:
    is_small = 0 < typical_elements(c.counts) < _FEWEST_POSITIONS
    if is_small and not c.depthwise and not reads_plain_input(c):
        return _from_patches(c, x, g)
    method = _depthwise if c.depthwise else _images_as_channels
    if all_ints(c.batch):
        return method(c, x, g)
    # For any batch, a Loop adds up the shares of as many images as one call of the kernel can take.
    most = 1 if c.depthwise else block_size() - 1
    some = replace(c, batch=1 if c.depthwise else fresh_dim())
    shape = [c.outputs, 1 if c.depthwise else c.inputs, *c.window.kernel]

    def add_share(index: Value, _: Value, total: list[Value]) -> tuple[None, list[Value], list[Value]]:
        parts = [
            assume_shape(narrow(v, 0, index * most, (index + 1) * most), (some.batch, *v.shape[1:])) for v in (x, g)
        ]
        return None, [total[0] + method(some, *parts)], []

    return loop((g.dim(0) + (most - 1)) // most, None, [full(shape, 0, FLOAT)], add_share)[0][0]


def _reaching(window: Window, c: Convolution, counts: Sequence[int]) -> Window:
    """With no more padding at the ends than so many positions need, where the sizes tell that."""
    return (
        replace(window, tails=[max(n, 0) for n in window.overhangs(c.sizes, counts)]) if c.has_static_sizes else window
    )


def _over_positions(c: Convolution) -> Window:
    """The window whose kernel is the output gradient, and whose outputs are the taps."""
    window = replace(c.window, kernel=c.counts, strides=c.window.dilations, dilations=c.window.strides)
    return _reaching(window, c, c.window.kernel)


def _depthwise(c: Convolution, x: Value, g: Value) -> Value:
    """Each plane of `g` is the filter for the same plane of `x`, and is already laid out as one."""
    channels = whole_blocks(c.inputs)
    filters = reshape(g, [c.batch * channels, 1, *g.dims()[2:]])
    each = convolve(as_one_image(x), filters, _over_positions(c), c.batch * channels)
    total = reduce_sum(reshape(each, [c.batch, channels, *each.dims()[2:]]), [0], keepdims=True)
    return move_axis(crop(unblock(total, c.inputs), [1, c.inputs, *c.window.kernel]), 0, 1)


def _blocks_first(x: Value, images: np.ndarray | None) -> Value:
    """These images of a tensor [N, blocks, H, W], or all, as [blocks, images, H, W]."""
    if images is None:
        return move_axis(x, 0, 1)
    batch, blocks, *sizes = x.dims()
    if len(images) == batch and 1 in (batch, blocks):
        return reshape(x, [blocks, batch, *sizes])
    return op.Gather(reshape(x, [batch * blocks, *sizes]), np.add.outer(np.arange(blocks), images * blocks))


def _images_as_channels(c: Convolution, x: Value, g: Value) -> Value:
    """A few images at a time are the plain input channels of a convolution whose filters are their `g`.

    A block of `x` is read as one plane with the lanes side by side, so neither tensor is reordered inside.
    """
    if c.taps == 1 and c.sizes == c.counts and not any(c.window.pads) and c.inputs > c.outputs >= block_size():
        # The two play the same part here, and the kernel is faster with many filters.
        return move_axis(_images_as_channels(replace(c, inputs=c.outputs, outputs=c.inputs), g, x), 0, 1)
    lanes = 1 if reads_plain_input(c) else block_size()
    blocks, outputs, window = x.dim(1) // lanes, whole_blocks(c.outputs), _over_positions(c)
    (batch, _, height, width), counts = x.dims(), g.dims()[2:]
    (top, left), (bottom, right) = window.heads, window.tails
    # The kernel is several times slower on outputs that reach into padding at the sides.
    x = pad(reshape(x, [batch, blocks, height, width * lanes]), [0, 0, 0, left * lanes], [0, 0, 0, right * lanes])
    g = reshape(g, [batch, outputs // block_size(), counts[0], counts[1] * block_size()])
    steps = [window.dilations[0], window.dilations[1] * lanes]
    flat = Window(c.counts, [window.strides[0], 1], steps, [top, 0], [bottom, 0])
    # A whole block of channels would be taken for blocked input.
    chunks: list[Any] = np.array_split(np.arange(batch), -(-batch // (block_size() - 1))) if all_ints(batch) else [None]
    filters = [_blocks_first(g, images) for images in chunks]
    filters = [reshape(f, [outputs, f.dim(1), *counts]) for f in filters]

    def adjacent_taps(first: int, number: int) -> Value:
        length = ((counts[1] - 1) * window.dilations[1] + number) * lanes
        strip = crop(x, [None, None, None, length], [0, 0, 0, first * lanes]) if number < columns else x
        shares = [convolve(_blocks_first(strip, images), f, flat) for images, f in zip(chunks, filters, strict=True)]
        return crop(unblock(reduce(op.Add, shares), c.outputs), [blocks, c.outputs, rows, number * lanes])

    (rows, columns), dilation = c.window.kernel, c.window.dilations[1]
    if dilation == 1:
        taps = adjacent_taps(0, columns)
    else:
        taps = op.Concat(*(adjacent_taps(column * dilation, 1) for column in range(columns)), axis=3)
    w = transpose(reshape(taps, [blocks, c.outputs, rows * columns, lanes]), [1, 0, 3, 2])
    return crop(reshape(w, [c.outputs, blocks * lanes, rows, columns]), [c.outputs, c.inputs])


def _from_patches(c: Convolution, x: Value, g: Value) -> Value:
    """One matrix product of all patches with all output gradients."""
    window, counts = _reaching(c.window, c, c.counts), g.dims()[2:]
    patches = pad(channels_last(x, c.inputs), [0, *window.heads, 0], [0, *window.tails, 0])
    batch, height, width, _ = patches.dims()
    rows, axes = count([batch, *counts]), zip(counts, window.strides, window.kernel, window.dilations, strict=True)
    down, across = (
        _reads(n, stride, np.arange(taps) * step, axis) for axis, (n, stride, taps, step) in enumerate(axes)
    )
    positions = down * width + across
    if not c.has_static_sizes or not np.array_equal(positions.reshape(-1), np.arange(height * width)):
        patches = op.Gather(reshape(patches, [batch, height * width, c.inputs]), positions, axis=1)
    g = reshape(channels_last(g, c.outputs), [rows, c.outputs])
    product = op.Gemm(g, reshape(patches, [rows, c.taps * c.inputs]), transA=1)
    if c.taps > 1 and c.inputs % block_size() == 0:  # two reorders are three times faster than the Transpose
        w = reshape(product, [c.outputs, *window.kernel, c.inputs])
        return unblock(kernel("ReorderInput", [w], [c.outputs, c.inputs, *window.kernel], channels_last=1), c.inputs)
    w = move_axis(reshape(product, [c.outputs, c.taps, c.inputs]), 1, 2)
    return reshape(w, [c.outputs, c.inputs, *window.kernel])


def _reads(windows: Any, stride: int, offsets: np.ndarray, axis: int) -> Any:
    """The positions that each window reads on one axis, to broadcast over [windows, windows, taps, taps]."""
    shape = [1] * axis + [-1] + [1] * (3 - axis)
    starts = np.arange(windows).reshape(shape) if all_ints(windows) else reshape(arange(windows), shape)
    return starts * stride + offsets.reshape([1, 1, *shape[:2]])
