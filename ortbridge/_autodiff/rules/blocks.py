"""Operators that move blocks between an image and its channels."""

from __future__ import annotations

from typing import Any

from ..._ir.builder import op
from ..._ir.graph import Value
from ..._ir.tensors import arange, narrow, reshape, reshape_like, transpose, unsqueeze
from ..._ir.windows import Window
from ..registry import gradient


@gradient("DepthToSpace")
def depth_to_space(g: Value, y: Value, x: Value, *, blocksize: int, mode: str) -> Value:
    blocks = reshape(g, [x.dim(0), y.dim(1), x.dim(2), blocksize, x.dim(3), blocksize])
    return reshape_like(transpose(blocks, [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]), x)


@gradient("SpaceToDepth")
def space_to_depth(g: Value, y: Value, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return op.DepthToSpace(g, blocksize=blocksize, mode=mode)


@gradient("Col2Im")
def col2im(g: Value, y: Value, x: Value, image_shape: Value, block_shape: Value, **attrs: Any) -> Value:
    n = g.rank - 2
    window = Window.explicit([narrow(block_shape, 0, axis, axis + 1) for axis in range(n)], **attrs)
    if any(window.pads):
        g = op.Pad(g, window.pads, None, list(range(2, 2 + n)))
    # From the last axis on, each becomes two: the place within a block, and the block.
    for axis in reversed(range(n)):
        block, dilation, stride = window.kernel[axis], window.dilations[axis], window.strides[axis]
        blocks = (g.dim(2 + axis) - window.spans[axis]) // stride + 1
        g = op.Gather(g, unsqueeze(arange(block) * dilation, [1]) + arange(blocks) * stride, axis=2 + axis)
    return reshape_like(transpose(g, [0, 1, *range(2, 2 + 2 * n, 2), *range(3, 2 + 2 * n, 2)]), x)
