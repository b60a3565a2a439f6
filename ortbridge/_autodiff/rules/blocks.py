"""Operators that move blocks between an image and its channels."""

from __future__ import annotations

from ..._graph.builder import op
from ..._graph.ir import Value
from ..._graph.tensors import arange, narrow, reshape, reshape_like, transpose, unsqueeze
from ..registry import gradient


@gradient("DepthToSpace")
def depth_to_space(g: Value, y: Value, x: Value, *, blocksize: int, mode: str) -> Value:
    blocks = reshape(g, [x.dim(0), y.dim(1), x.dim(2), blocksize, x.dim(3), blocksize])
    return reshape_like(transpose(blocks, [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]), x)


@gradient("SpaceToDepth")
def space_to_depth(g: Value, y: Value, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return op.DepthToSpace(g, blocksize=blocksize, mode=mode)


@gradient("Col2Im")
def col2im(
    g: Value,
    y: Value,
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    n = g.rank - 2
    if pads and any(pads):
        g = op.Pad(g, pads, None, list(range(2, 2 + n)))
    # From the last axis on, each becomes two: the place within a block, and the block.
    for axis in reversed(range(n)):
        dilation, stride = (values[axis] if values else 1 for values in (dilations, strides))
        block = narrow(block_shape, 0, axis, axis + 1)
        blocks = (g.dim(2 + axis) - (block - 1) * dilation - 1) // stride + 1
        g = op.Gather(g, unsqueeze(arange(block) * dilation, [1]) + arange(blocks) * stride, axis=2 + axis)
    return reshape_like(transpose(g, [0, 1, *range(2, 2 + 2 * n, 2), *range(3, 2 + 2 * n, 2)]), x)
