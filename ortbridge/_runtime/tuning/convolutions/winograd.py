"""3x3 convolutions of many channels on small images, with 2.25 or 4 times fewer multiplications.

This is Winograd's minimal filtering: tiles and filters are evaluated at a few points, as polynomials, where
the convolution is one matrix product per pair of points. Both gradients are the transposes of those steps.
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from ...._graph.builder import emit, literal, op
from ...._graph.ir import Value
from ...._graph.tensors import reshape, transpose
from ...._graph.types import FLOAT, Type
from .geometry import Convolution
from .layout import as_one_image, block_size, channels_last, kernel, sizes_of

# By the tile's side; infinity is the last point. These round less than the customary whole numbers.
_POINTS = {2: (0, 1, -1), 4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)}

# Measured costs, in multiplications of the direct kernel.
_PRODUCT_COST, _TRANSFORM_COST, _TRANSFORMED_WEIGHT_COST, _REORDERED_WEIGHT_COST = 1.6, 2.4, 40, 70
_WORTHWHILE = 0.9
_FEWEST_MULTIPLICATIONS = 10**7


def best_tile(c: Convolution) -> int | None:
    """The side of the output tiles, or None where the direct kernels are about as fast."""
    window, weights = c.window, c.inputs * c.outputs
    if c.depthwise or [*window.kernel, *window.strides, *window.dilations] != [3, 3, 1, 1, 1, 1]:
        return None
    multiplications = 9 * weights * c.batch * math.prod(c.counts)
    if c.inputs % block_size() or c.outputs % block_size() or multiplications < _FEWEST_MULTIPLICATIONS:
        return None

    def cost(tile: int) -> float:
        rows, columns = (-(-count // tile) * (tile + 2) for count in c.counts)
        transforms = (c.inputs + c.outputs) * rows * c.sizes[1] * (c.sizes[0] + columns)
        per_image = _PRODUCT_COST * rows * columns * weights + _TRANSFORM_COST * transforms
        return c.batch * per_image + _TRANSFORMED_WEIGHT_COST * (tile + 2) ** 2 * weights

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

    def evaluate(self, x: Value) -> Value:
        """From a blocked tensor to [pairs of points, tiles * batch, channels]."""
        batch, channels, height, width = sizes_of(x)
        (points, rows, _), columns, depth = self.down.shape, self.across.shape[1], batch * channels
        x = reshape(channels_last(as_one_image(x), depth), [height, width * depth])
        x = reshape(literal(self.down.reshape(-1, height)) @ x, [points * rows, width, depth])
        x = reshape(literal(self.across.reshape(-1, width)) @ x, [points, rows, points, columns * depth])
        return reshape(transpose(x, [0, 2, 1, 3]), [points**2, rows * columns * batch, channels])

    def assemble(self, x: Value) -> Value:
        """The transpose of `evaluate`."""
        (points, rows, height), (_, columns, width) = self.down.shape, self.across.shape
        batch, channels = sizes_of(x)[1] // (rows * columns), sizes_of(x)[2]
        depth = batch * channels
        x = transpose(reshape(x, [points, points, rows, columns * depth]), [0, 2, 1, 3])
        x = literal(self.across.reshape(-1, width).T) @ reshape(x, [points * rows, points * columns, depth])
        x = literal(self.down.reshape(-1, height).T) @ reshape(x, [points * rows, width * depth])
        x = reshape(x, [1, height, width, depth])
        x = kernel("ReorderInput", [x], [1, depth, height, width], channels_last=1)
        return reshape(x, [batch, channels, height, width])


def _product(a: Value, b: Value, transA: int = 0, transB: int = 0) -> Value:
    shape = (*a.shape[:-2], a.shape[-2 + transA], b.shape[-1 - transB])
    flags = {"transA": transA, "transB": transB}
    return emit("FusedMatMul", [a, b], flags, domain="com.microsoft", types=[Type(FLOAT, shape)])[0]


class Winograd:
    """The three products of one convolution, on blocked images and plain weights.

    Both gradients share their evaluation of `g` through `evaluated`. Inputs and weights are evaluated afresh,
    since saving them would take up to four times their memory.
    """

    def __init__(self, c: Convolution, tile: int, evaluated: dict[tuple[Value, int], Value]) -> None:
        self._c, self._tile, self._evaluated = c, tile, evaluated
        axes = list(zip(c.counts, c.sizes, c.window.heads, strict=True))
        self._input = _Side(*(_tiled(tile, True, count, size, head) for count, size, head in axes))
        self._output = _Side(*(_tiled(tile, False, count, count, 0) for count in c.counts))
        self._filter = np.kron(_powers(tile, 3), _powers(tile, 3)).astype(np.float32)

    def _filters(self, w: Value) -> Value:
        c = self._c
        evaluated = _product(literal(self._filter), reshape(w, [c.outputs * c.inputs, 9]), transB=1)
        return reshape(evaluated, [len(self._filter), c.outputs, c.inputs])

    def _gradient_tiles(self, g: Value) -> Value:
        if (g, self._tile) not in self._evaluated:
            self._evaluated[g, self._tile] = self._output.evaluate(g)
        return self._evaluated[g, self._tile]

    def forward(self, x: Value, w: Value) -> Value:
        return self._output.assemble(_product(self._input.evaluate(x), self._filters(w), transB=1))

    def transposed(self, g: Value, w: Value) -> Value:
        return self._input.assemble(self._gradient_tiles(g) @ self._filters(w))

    def weight_gradient(self, x: Value, g: Value) -> Value:
        c = self._c
        evaluated = _product(self._gradient_tiles(g), self._input.evaluate(x), transA=1)
        w = op.Gemm(reshape(evaluated, [len(self._filter), c.outputs * c.inputs]), literal(self._filter), transA=1)
        return reshape(w, [c.outputs, c.inputs, 3, 3])
