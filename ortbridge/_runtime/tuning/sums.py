"""Sums over leading axes, such as a bias's gradient, as products with ones. The CPU does those much faster."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from ..._graph.builder import emit
from ..._graph.dims import static_size
from ..._graph.ir import Graph, Node, Value, constant
from ..._graph.rewriting import rewrite
from ..._graph.tensors import reshape
from ..._graph.types import FLOAT, Type
from ..target import Target

_MOST_ROWS = 2**16  # the ones are stored in the graph
_SMALLEST_RESHAPED = 4096  # below this, the further nodes cost more than the product saves


def sum_by_products(graph: Graph, target: Target) -> Graph:
    @cache
    def ones(*shape: int) -> Value:
        return constant(np.ones(shape, np.float32))

    def product(node: Node) -> Value | None:
        if not (rows := _rows_summed(node)):
            return None
        x, y = node.inputs[0], node.outputs[0]
        columns = math.prod(y.dims())
        matrix = reshape(x, [rows, columns])
        if y.rank == 1:
            return ones(rows) @ matrix
        return reshape(emit("Gemm", [ones(1, rows), matrix], {}, types=[Type(FLOAT, (1, columns))])[0], y.dims())

    return rewrite(graph, product) if target.is_plain_cpu and any(map(_rows_summed, graph.nodes())) else graph


def _rows_summed(node: Node) -> int:
    """How many slices a ReduceSum over the first axes adds up; 0 for a node that is to stay."""
    if node.kind != "ReduceSum" or node.body is not None or len(node.inputs) != 2:
        return 0
    x, axes = node.inputs
    size = static_size(x.type.shape)
    if axes.data is None or x.dtype != FLOAT or not size or (x.rank != 2 and size < _SMALLEST_RESHAPED):
        return 0
    leading = sorted(axes.data.reshape(-1).tolist())
    if not 0 < len(leading) < x.rank or leading != list(range(len(leading))):
        return 0
    rows = math.prod(x.dims()[: len(leading)])
    return rows if rows <= _MOST_ROWS else 0
