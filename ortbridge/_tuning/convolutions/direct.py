"""Convolutions and their transposes on the blocked kernels. Weights arrive in their plain layout."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

from ..._ir.builder import op
from ..._ir.graph import Value
from ..._ir.rewriting import assume_shape
from ..._ir.tensors import concat, full, move_axis, reshape
from ..._ir.types import FLOAT
from ..._ir.window_types import window_counts
from ..._ir.windows import Window, all_ints
from .geometry import Convolution
from .layout import block, block_size, crop, kernel, pad, pad_to, planes, whole_blocks

_LONGEST_SHORT_ROW = 7
_FEWEST_UNCACHED_WEIGHTS = 2**19


def convolve(x: Value, filters: Value, window: Window, group: int = 1, bias: Value | None = None) -> Value:
    """The blocked Conv. `filters` declares the plain shape of what it holds."""
    shape = [x.shape[0], filters.shape[0], *window_counts("conv", x, window.kernel, window.attributes())]
    return kernel("Conv", [x, filters, bias], shape, group=group, **window.attributes())


def _apply_filters(c: Convolution, x: Value, filters: Value, window: Window, bias: Value | None = None) -> Value:
    (batch, channels, height, width), (outputs, *_), lanes = x.dims(), filters.dims(), block_size()
    if c.depthwise:
        return convolve(x, filters, window, outputs, bias)
    has_short_rows = all_ints(batch, height, width) and batch > 1 and width <= _LONGEST_SHORT_ROW
    has_short_rows = has_short_rows and window.kernel[1] > 1 and window.strides[1] == 1
    if not has_short_rows or channels < lanes or math.prod(filters.dims()) < _FEWEST_UNCACHED_WEIGHTS:
        return convolve(x, filters, window, bias=bias)
    # The kernel reads all filters again for each row. With the images interleaved in it, a row is long.
    (top, left), (bottom, right) = window.heads, window.tails
    x = reshape(move_axis(reshape(x, [batch, -1, lanes]), 0, 1), [-1, width * batch * lanes])
    x = reshape(pad(x, [0, left * batch * lanes], [0, right * batch * lanes]), [1, channels, height, -1])
    apart = [window.dilations[0], window.dilations[1] * batch]
    y = convolve(x, filters, replace(window, dilations=apart, heads=[top, 0], tails=[bottom, 0]), bias=bias)
    return reshape(move_axis(reshape(y, [-1, batch, lanes]), 1, 0), [batch, outputs, y.dim(2), y.dim(3) // batch])


def scale_and_shift(x: Value, scale: Value | None, shift: Value | None) -> Value:
    """Apply a vector of factors and one of offsets to the channels, several times faster than broadcasting."""
    channels = x.dim(1)
    scale = full([channels], 1, FLOAT) if scale is None else pad_to(scale, [channels])
    shift = None if shift is None else pad_to(shift, [channels])
    return convolve(x, reshape(scale, [channels, 1, 1, 1]), Window.explicit([1, 1]), channels, shift)


def reads_plain_input(c: Convolution) -> bool:
    """With less than a block of input channels, the kernel takes them in the plain layout."""
    return not c.depthwise and c.inputs < block_size()


def forward(c: Convolution, x: Value, w: Value, bias: Value | None) -> Value:
    lanes, outputs = block_size(), whole_blocks(c.outputs)
    inputs = 1 if c.depthwise else c.inputs if reads_plain_input(c) else whole_blocks(c.inputs)
    filters = pad_to(w, [c.outputs, inputs])
    # Blocking the inputs and then the outputs is three times faster than any Transpose of the lanes.
    filters = block(filters) if inputs >= lanes else filters
    filters = reshape(block(reshape(filters, [1, c.outputs, inputs, c.taps])), [outputs, inputs, *c.window.kernel])
    bias = None if bias is None else pad_to(bias, [outputs])
    return _apply_filters(c, x, filters, c.window, bias)


class _Phase(NamedTuple):
    """Along one axis, what adds up to every stride-th element of a transposed convolution."""

    taps: list[int]  # in the order of the elements that they multiply
    first: int  # the offset of the first of those elements
    step: int


def _phases(window: Window, axis: int) -> list[_Phase]:
    stride, dilation = window.strides[axis], window.dilations[axis]
    phases = []
    for start in range(window.heads[axis], window.heads[axis] + stride):
        taps = [tap for tap in reversed(range(window.kernel[axis])) if (start - tap * dilation) % stride == 0]
        offsets = [(start - tap * dilation) // stride for tap in taps] or [0]
        phases.append(_Phase(taps, offsets[0], offsets[1] - offsets[0] if len(taps) > 1 else 1))
    return phases


def _transposed_filters(c: Convolution, w: Value) -> Value:
    """Blocked filters with inputs and outputs exchanged, as [pairs of blocks, taps, lanes]."""
    lanes, inputs, outputs = block_size(), whole_blocks(c.inputs), whole_blocks(c.outputs)
    if c.depthwise:
        return reshape(block(reshape(w, [1, c.inputs, 1, c.taps])), [inputs // lanes, c.taps, lanes])
    blocked = block(reshape(pad_to(w, [outputs]), [outputs // lanes, lanes, c.inputs, c.taps]))
    blocked = block(reshape(blocked, [outputs // lanes, c.inputs, c.taps, lanes]))
    pairs = move_axis(reshape(blocked, [outputs // lanes, inputs // lanes, c.taps * lanes**2]), 0, 1)
    return reshape(pairs, [inputs * outputs // lanes**2, c.taps, lanes**2])


def transposed(c: Convolution, g: Value, w: Value, growth: list[int]) -> Value:
    """One convolution of stride 1 for each position within a stride, interleaved. See `growth_of` for `growth`."""
    lanes, inputs = block_size(), whole_blocks(c.inputs)
    (batch, _, *counts), strides = g.dims(), c.window.strides
    filters, blocks = _transposed_filters(c, w), batch * (inputs // lanes)
    extras = [-(-more // stride) for more, stride in zip(growth, strides, strict=True)]
    lengths = [count + extra if extra else count for count, extra in zip(counts, extras, strict=True)]

    def part(*phases: _Phase) -> Value:
        taps = [row * c.window.kernel[1] + column for row, column in itertools.product(*(p.taps for p in phases))]
        if not taps:
            return full([blocks, *lengths, lanes], 0, FLOAT)
        shape = [len(phase.taps) for phase in phases]
        heads = [max(-phase.first, 0) for phase in phases]
        tails = [max(n + p.first + (len(p.taps) - 1) * p.step, 0) for n, p in zip(extras, phases, strict=True)]
        window = Window(shape, [1, 1], [phase.step for phase in phases], heads, tails)
        chosen = filters if c.taps == 1 else op.Gather(filters, taps, axis=1)
        chosen = reshape(chosen, [inputs, 1 if c.depthwise else whole_blocks(c.outputs), *shape])
        y = _apply_filters(c, g, chosen, window)
        return crop(planes(y), [None, *lengths], [0, *(max(phase.first, 0) for phase in phases)])

    rows = [concat([part(row, column) for column in _phases(c.window, 1)], 3) for row in _phases(c.window, 0)]
    x = reshape(concat(rows, 2), [blocks, lengths[0] * strides[0], lengths[1] * strides[1], lanes])
    sizes = [
        n * stride + more if more % stride else None for n, stride, more in zip(counts, strides, growth, strict=True)
    ]
    x = crop(x, [None, *sizes])
    return assume_shape(reshape(x, [batch, inputs, x.dim(1), x.dim(2)]), (c.batch, inputs, *c.sizes))
