"""Sums over leading axes, such as a bias's gradient, as products with ones. The CPU does those much faster."""

from __future__ import annotations

from functools import cache

import numpy as np

from .._ir.builder import emit
from .._ir.dims import is_static, product, typical_elements
from .._ir.graph import Graph, Node, Value, constant
from .._ir.rewriting import rewrite_each
from .._ir.tensors import full, reshape
from .._ir.types import FLOAT, Type
from .._runtime.target import Target

_MOST_ROWS = 2**16  # static ones are stored in the graph
_SMALLEST_RESHAPED = 4096  # below this, the further nodes cost more than the product saves


def sum_by_products(graph: Graph, target: Target) -> Graph:
    @cache
    def stored_ones(*shape: int) -> Value:
        return constant(np.ones(shape, np.float32))

    def ones(*shape: int | Value) -> Value:
        return stored_ones(*shape) if isinstance(shape[-1], int) else full(list(shape), 1, FLOAT)

    def by_product(node: Node) -> Value:
        x, y, count = node.inputs[0], node.outputs[0], _axes_summed(node)
        columns = product(x.shape[count:])
        matrix = x if x.rank == 2 else reshape(x, [product(x.shape[:count]) if is_static(x.shape) else -1, columns])
        rows = matrix.dim(0)
        if y.rank == 1:
            return ones(rows) @ matrix
        return reshape(emit("Gemm", [ones(1, rows), matrix], {}, types=[Type(FLOAT, (1, columns))])[0], y.dims())

    return rewrite_each(
        graph, {node: by_product for node in graph.nodes() if target.is_plain_cpu and _axes_summed(node)}
    )


def _axes_summed(node: Node) -> int:
    """Over how many first axes a ReduceSum adds up; 0 for a node that is to stay."""
    if node.kind != "ReduceSum" or node.body is not None or len(node.inputs) != 2:
        return 0
    x, axes = node.inputs
    if axes.data is None or x.dtype != FLOAT or not is_static(node.outputs[0].type.shape) or x.type.shape is None:
        return 0
    leading = sorted(axes.data.reshape(-1).tolist())
    size, rows = typical_elements(x.shape), typical_elements(x.shape[: len(leading)])
    if not size or rows > _MOST_ROWS or (x.rank != 2 and size < _SMALLEST_RESHAPED):
        return 0
    return len(leading) if len(leading) < x.rank and leading == list(range(len(leading))) else 0
