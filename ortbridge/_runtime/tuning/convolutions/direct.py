"""Convolutions and their transposes on the blocked kernels. Weights arrive in their plain layout."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from ...._graph.builder import op
from ...._graph.ir import Value
from ...._graph.tensors import full, reshape, transpose
from ...._graph.types import FLOAT
from ...._graph.windows import Window
from .geometry import Convolution
from .layout import block, block_size, crop, kernel, pad_to, planes, sizes_of, whole_blocks


def convolve(x: Value, filters: Value, window: Window, group: int = 1, bias: Value | None = None) -> Value:
    """The blocked Conv. `filters` declares the plain shape of what it holds."""
    batch, _, *sizes = sizes_of(x)
    parts = zip(sizes, window.heads, window.tails, window.spans, window.strides, strict=True)
    counts = [(size + head + tail - span) // stride + 1 for size, head, tail, span, stride in parts]
    shape = [batch, sizes_of(filters)[0], *counts]
    return kernel("Conv", [x, filters, bias], shape, group=group, **window.attributes())


def scale_and_shift(x: Value, scale: Value | None, shift: Value | None) -> Value:
    """Apply a vector of factors and one of offsets to the channels, several times faster than broadcasting."""
    channels = sizes_of(x)[1]
    scale = full([channels], 1, FLOAT) if scale is None else pad_to(scale, [channels])
    shift = None if shift is None else pad_to(shift, [channels])
    return convolve(x, reshape(scale, [channels, 1, 1, 1]), Window.explicit([1, 1]), channels, shift)


def reads_plain_input(c: Convolution) -> bool:
    """With less than a block of input channels, the kernel takes them in the plain layout."""
    return not c.depthwise and c.inputs < block_size()


def forward(c: Convolution, x: Value, w: Value, bias: Value | None) -> Value:
    lanes, outputs = block_size(), whole_blocks(c.outputs)
    inputs = 1 if c.depthwise else c.inputs if reads_plain_input(c) else whole_blocks(c.inputs)
    filters = block(reshape(pad_to(w, [c.outputs, inputs]), [1, c.outputs, inputs, c.taps]))
    if inputs >= lanes:
        filters = transpose(reshape(filters, [outputs * inputs // lanes**2, lanes, c.taps, lanes]), [0, 2, 1, 3])
    filters = reshape(filters, [outputs, inputs, *c.window.kernel])
    bias = None if bias is None else pad_to(bias, [outputs])
    return convolve(x, filters, c.window, outputs if c.depthwise else 1, bias)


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
    blocked = block(reshape(pad_to(w, [outputs]), [outputs, c.inputs, 1, c.taps]))
    blocked = reshape(blocked, [outputs // lanes, lanes, inputs // lanes, c.taps, lanes])
    return reshape(transpose(blocked, [2, 0, 3, 1, 4]), [inputs * outputs // lanes**2, c.taps, lanes**2])


def transposed(c: Convolution, g: Value, w: Value) -> Value:
    """One convolution of stride 1 for each position within a stride, interleaved."""
    lanes, inputs = block_size(), whole_blocks(c.inputs)
    filters, blocks = _transposed_filters(c, w), c.batch * inputs // lanes
    lengths = [-(-size // stride) for size, stride in zip(c.sizes, c.window.strides, strict=True)]

    def part(*phases: _Phase) -> Value:
        taps = [row * c.window.kernel[1] + column for row, column in itertools.product(*(p.taps for p in phases))]
        if not taps:
            return full([blocks, *lengths, lanes], 0, FLOAT)
        shape = [len(phase.taps) for phase in phases]
        ends = [n + p.first + (len(p.taps) - 1) * p.step for n, p in zip(lengths, phases, strict=True)]
        heads = [max(-phase.first, 0) for phase in phases]
        tails = [max(end - count, 0) for end, count in zip(ends, c.counts, strict=True)]
        window = Window(shape, [1, 1], [phase.step for phase in phases], heads, tails)
        chosen = filters if c.taps == 1 else op.Gather(filters, taps, axis=1)
        chosen = reshape(chosen, [inputs, 1 if c.depthwise else whole_blocks(c.outputs), *shape])
        y = convolve(g, chosen, window, inputs if c.depthwise else 1)
        return crop(planes(y), [blocks, *lengths], [0, *(max(phase.first, 0) for phase in phases)])

    def joined(parts: list[Value], axis: int) -> Value:
        return parts[0] if len(parts) == 1 else op.Concat(*parts, axis=axis)

    rows = [joined([part(row, column) for column in _phases(c.window, 1)], 3) for row in _phases(c.window, 0)]
    height, width = (length * stride for length, stride in zip(lengths, c.window.strides, strict=True))
    whole = reshape(joined(rows, 2), [blocks, height, width, lanes])
    return reshape(crop(whole, [blocks, *c.sizes]), [c.batch, inputs, *c.sizes])
