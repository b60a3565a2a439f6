"""The gradients of 3x3 convolutions of many channels on small images, with 2.25 or 4 times fewer multiplications.

This is Winograd's minimal filtering: tiles and filters are evaluated at a few points, as polynomials, where
the convolution is one matrix product per pair of points. Both gradients are the transposes of those steps.

The convolution itself is never computed so: it would turn exact zeros and ties into rounding noise, and the
Relu or MaxPool behind it would then take the other side of its kink.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from ..._ir.builder import emit, literal, op
from ..._ir.dims import typical_elements
from ..._ir.graph import Value
from ..._ir.tensors import move_axis, reshape, transpose
from ..._ir.types import FLOAT, Type
from ..guards import all_finite, guarded
from .geometry import Convolution
from .layout import block_size, from_pixels, pixels_of

# By the tile's side; infinity is the last point. These round less than the customary whole numbers.
_POINTS = {2: (0, 1, -1), 4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)}

# Measured costs, in multiplications of the direct kernel.
_PRODUCT_COST, _TRANSFORM_COST, _TRANSFORMED_WEIGHT_COST, _REORDERED_WEIGHT_COST = 1.6, 2.4, 40, 70
_WORTHWHILE = 0.9
_FEWEST_MULTIPLICATIONS = 10**7


def best_tile(c: Convolution) -> int | None:
    """The side of the output tiles, or None where the direct kernels are about as fast."""
    window, weights = c.window, c.inputs * c.outputs
    if (
        c.depthwise
        or not c.has_static_sizes
        or [*window.kernel, *window.strides, *window.dilations] != [3, 3, 1, 1, 1, 1]
    ):
        return None
    batch = typical_elements((c.batch,))
    multiplications = 9 * weights * batch * math.prod(c.counts)
    if c.inputs % block_size() or c.outputs % block_size() or multiplications < _FEWEST_MULTIPLICATIONS:
        return None

    def cost(tile: int) -> float:
        rows, columns = (-(-count // tile) * (tile + 2) for count in c.counts)
        transforms = (c.inputs + c.outputs) * rows * c.sizes[1] * (c.sizes[0] + columns)
        per_image = _PRODUCT_COST * rows * columns * weights + _TRANSFORM_COST * transforms
        return batch * per_image + _TRANSFORMED_WEIGHT_COST * (tile + 2) ** 2 * weights

    tile = min(_POINTS, key=cost)
    return tile if cost(tile) < _WORTHWHILE * (multiplications + _REORDERED_WEIGHT_COST * 9 * weights) else None


def _powers(tile: int, terms: int) -> np.ndarray:
    """Evaluates a polynomial of so many terms at the points."""
    return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])


@cache
def _tiled(tile: int, is_input: bool, count: int, size: int, head: int) -> np.ndarray:
    """The transform of all tiles along one axis, [points, tiles, size]. It pads and overlaps them too."""
    one = np.linalg.inv(_powers(tile, tile + 2)).T if is_input else _powers(tile, tile)
    tiles = -(-count // tile)
    matrix = np.zeros((tile + 2, tiles, head + size + (tiles + 1) * tile + 2), np.float32)
    for index in range(tiles):
        matrix[:, index, index * tile : index * tile + one.shape[1]] = np.where(abs(one) < 1e-12, 0, one)
    return matrix[:, :, head : head + size]


class _Side(NamedTuple):
    """The transforms of a convolution's input or output."""

    down: np.ndarray
    across: np.ndarray

    def evaluate(self, pixels: Value) -> Value:
        """From [height, width, batch, channels] to [points across * points down, tiles * batch, channels]."""
        height, width, batch, channels = pixels.dims()
        (points, rows, _), columns, depth = self.down.shape, self.across.shape[1], batch * channels
        x = literal(self.across.reshape(-1, width)) @ reshape(pixels, [height, width, depth])
        down = literal(np.tile(self.down.reshape(-1, height), [points, 1, 1]))
        x = reshape(x, [height, points, columns * depth])
        # The runtime reads this operand as if its first two axes were swapped, which saves a Transpose.
        types = [Type(FLOAT, (points, points * rows, x.shape[2]))]
        (x,) = emit("FusedMatMul", [down, x], {"transBatchB": 1}, domain="com.microsoft", types=types)
        return reshape(x, [points**2, rows * columns * batch, channels])

    def assemble(self, x: Value) -> Value:
        """The transpose of `evaluate`, to a blocked tensor."""
        (points, rows, height), (_, columns, width) = self.down.shape, self.across.shape
        batch, channels = x.dim(1) // (rows * columns), x.dim(2)
        depth = batch * channels
        x = literal(self.down.reshape(-1, height).T) @ reshape(x, [points, points * rows, columns * depth])
        x = reshape(move_axis(x, 0, 1), [height, points * columns, depth])
        x = literal(self.across.reshape(-1, width).T) @ x
        return from_pixels(reshape(x, [height, width, batch, channels]))


def _product(a: Value, b: Value, transA: int = 0, transB: int = 0) -> Value:
    shape = (*a.shape[:-2], a.shape[-2 + transA], b.shape[-1 - transB])
    flags = {"transA": transA, "transB": transB}
    return emit("FusedMatMul", [a, b], flags, domain="com.microsoft", types=[Type(FLOAT, shape)])[0]


def _is_dense(sums: Value) -> Value:
    """Whether the terms of these sums are all finite, and for none of them all zero."""
    return all_finite(sums) & (op.ReduceMin(op.Abs(sums), keepdims=0) > 0)


class Winograd:
    """Both gradients of one convolution, from blocked images and plain weights.

    A tile would spread an infinity over its image, and noise over the pixels that no gradient reaches because
    `g` or a tap is zero. Where the graph finds either, it takes the `exact` way. Inputs and weights are evaluated
    afresh, since saving them would take up to four times their memory.
    """

    def __init__(self, c: Convolution, tile: int, g: Value) -> None:
        self._c = c
        axes = list(zip(c.counts, c.sizes, c.window.heads, strict=True))
        self._input = _Side(*(_tiled(tile, True, count, size, head) for count, size, head in axes))
        self._filter = np.einsum("pr,qc->qprc", _powers(tile, 3), _powers(tile, 3)).reshape(-1, 9).astype(np.float32)
        pixels = pixels_of(g)
        self._tiles = _Side(*(_tiled(tile, False, count, count, 0) for count in c.counts)).evaluate(pixels)
        self._is_dense = _is_dense(op.ReduceSum(pixels, [3]))

    def transposed(self, w: Value, exact: Callable[[], Value]) -> Value:
        def by_tiles() -> Value:
            c = self._c
            filters = _product(literal(self._filter), reshape(w, [c.outputs * c.inputs, 9]), transB=1)
            return self._input.assemble(self._tiles @ reshape(filters, [len(self._filter), c.outputs, c.inputs]))

        return guarded(self._is_dense & _is_dense(op.ReduceSum(w, [0])), by_tiles, exact)

    def weight_gradient(self, x: Value, exact: Callable[[], Value]) -> Value:
        def by_tiles() -> Value:
            c = self._c
            evaluated = _product(self._tiles, self._input.evaluate(pixels_of(x)), transA=1)
            # A product with only 9 columns would be slower than this one and the Transpose together.
            taps = literal(self._filter.T.copy()) @ reshape(evaluated, [len(self._filter), c.outputs * c.inputs])
            return transpose(reshape(taps, [3, 3, c.outputs, c.inputs]), [2, 3, 0, 1])

        return guarded(self._is_dense & all_finite(x), by_tiles, exact)
