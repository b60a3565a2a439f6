"""A convolution's weight gradient, in the plain layout, from a blocked input and output gradient."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce

import numpy as np

from ...._graph.builder import op
from ...._graph.ir import Value
from ...._graph.tensors import move_axis, reduce_sum, reshape, transpose
from ...._graph.windows import Window
from .direct import convolve, reads_plain_input
from .geometry import Convolution
from .layout import as_one_image, block_size, channels_last, crop, pad, sizes_of, unblock, whole_blocks

# Below this many output positions, the kernel's loops are too short, and a matrix product is faster.
_FEWEST_POSITIONS = 128


def weight_gradient(c: Convolution, x: Value, g: Value) -> Value:
    if c.depthwise:
        return _depthwise(c, x, g)
    if reads_plain_input(c) or math.prod(c.counts) >= _FEWEST_POSITIONS:
        return _images_as_channels(c, x, g)
    return _from_patches(c, x, g)


def _over_positions(c: Convolution) -> Window:
    """The window whose kernel is the output gradient, and whose outputs are the taps."""
    window = replace(c.window, kernel=c.counts, strides=c.window.dilations, dilations=c.window.strides)
    return replace(window, tails=[max(tail, 0) for tail in window.overhangs(c.sizes, c.window.kernel)])


def _depthwise(c: Convolution, x: Value, g: Value) -> Value:
    """Each plane of `g` is the filter for the same plane of `x`, and is already laid out as one."""
    channels = whole_blocks(c.inputs)
    filters = reshape(g, [c.batch * channels, 1, *c.counts])
    each = convolve(as_one_image(x), filters, _over_positions(c), c.batch * channels)
    total = reduce_sum(reshape(each, [c.batch, channels, *each.shape[2:]]), [0], keepdims=True)
    return move_axis(crop(unblock(total, c.inputs), [1, c.inputs, *c.window.kernel]), 0, 1)


def _blocks_first(x: Value, images: np.ndarray) -> Value:
    """These images of a tensor [N, blocks, H, W], as [blocks, images, H, W]."""
    batch, blocks, *sizes = sizes_of(x)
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
    blocks, outputs, window = sizes_of(x)[1] // lanes, whole_blocks(c.outputs), _over_positions(c)
    (height, width), (top, left), (bottom, right) = c.sizes, window.heads, window.tails
    # The kernel is several times slower on outputs that reach into padding at the sides.
    x = pad(reshape(x, [c.batch, blocks, height, width * lanes]), [0, 0, 0, left * lanes], [0, 0, 0, right * lanes])
    g = reshape(g, [c.batch, outputs // block_size(), c.counts[0], c.counts[1] * block_size()])
    steps = [window.dilations[0], window.dilations[1] * lanes]
    flat = Window(c.counts, [window.strides[0], 1], steps, [top, 0], [bottom, 0])
    # A whole block of channels would be taken for blocked input.
    chunks = np.array_split(np.arange(c.batch), -(-c.batch // (block_size() - 1)))
    filters = [reshape(_blocks_first(g, images), [outputs, len(images), *c.counts]) for images in chunks]

    def adjacent_taps(first: int, count: int) -> Value:
        length = (window.spans[1] + count - 1) * lanes
        strip = crop(x, [c.batch, blocks, height, length], [0, 0, 0, first * lanes]) if count < columns else x
        shares = [convolve(_blocks_first(strip, images), f, flat) for images, f in zip(chunks, filters, strict=True)]
        return crop(unblock(reduce(op.Add, shares), c.outputs), [blocks, c.outputs, rows, count * lanes])

    (rows, columns), dilation = c.window.kernel, c.window.dilations[1]
    if dilation == 1:
        taps = adjacent_taps(0, columns)
    else:
        taps = op.Concat(*(adjacent_taps(column * dilation, 1) for column in range(columns)), axis=3)
    w = transpose(reshape(taps, [blocks, c.outputs, rows * columns, lanes]), [1, 0, 3, 2])
    return crop(reshape(w, [c.outputs, blocks * lanes, rows, columns]), [c.outputs, c.inputs])


def _from_patches(c: Convolution, x: Value, g: Value) -> Value:
    """One matrix product of all patches with all output gradients."""
    window, rows = c.window, c.batch * math.prod(c.counts)
    tails = [max(tail, 0) for tail in window.overhangs(c.sizes, c.counts)]
    patches = pad(channels_last(x, c.inputs), [0, *window.heads, 0], [0, *tails, 0])
    height, width = sizes_of(patches)[1:3]
    down, across = (
        np.add.outer(np.arange(count) * stride, np.arange(taps) * dilation)
        for count, stride, taps, dilation in zip(c.counts, window.strides, window.kernel, window.dilations, strict=True)
    )
    positions = (down[:, None, :, None] * width + across[None, :, None, :]).reshape(-1)
    if not np.array_equal(positions, np.arange(height * width)):
        patches = op.Gather(reshape(patches, [c.batch, height * width, c.inputs]), positions, axis=1)
    g = reshape(channels_last(g, c.outputs), [rows, c.outputs])
    product = op.Gemm(g, reshape(patches, [rows, c.taps * c.inputs]), transA=1)
    w = move_axis(reshape(product, [c.outputs, c.taps, c.inputs]), 1, 2)
    return reshape(w, [c.outputs, c.inputs, *window.kernel])
