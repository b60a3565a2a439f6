"""Speed rewrites that pay, or are safe, only inside a training step."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .._graph.builder import emit
from .._graph.dims import static_size
from .._graph.ir import Graph, Node, Value, building
from .._graph.tensors import same_shape
from .._graph.types import DOUBLE, FLOAT, numpy_dtype
from .._runtime.target import Target
from .._runtime.tuning.matching import fuse, made_by

# Above this many elements the runtime's own sum is the faster one.
_LARGEST_SUMMED_BY_PRODUCT = 2**15


def tune_step(graph: Graph, target: Target) -> Graph:
    def rewritten(node: Node, is_private: Callable[[Value], bool]) -> Value | None:
        return _REWRITES[node.kind](node, is_private) if node.kind in _REWRITES else None

    if not target.tuned:
        return graph
    graph = fuse(graph, rewritten)
    has_relu = any(node.kind == "Relu" for node in graph.nodes())
    return fuse(graph, _relu_into_product) if has_relu and target.is_plain_cpu else graph


def _relu_into_product(node: Node, is_private: Callable[[Value], bool]) -> Value | None:
    product = made_by(node.inputs[0], "Gemm") if node.kind == "Relu" else None
    if product is None or not is_private(node.inputs[0]) or node.outputs[0].dtype != FLOAT:
        return None
    with building(origin=product.origin):
        attrs = {**product.attrs, "activation": "Relu"}
        return emit("FusedGemm", product.inputs, attrs, domain="com.microsoft", types=[node.outputs[0].type])[0]


def _sum_by_product(node: Node, is_private: Callable[[Value], bool]) -> Value | None:
    """The sum of a matrix's rows, as a product with a row of ones."""
    matrix, y = node.inputs[0], node.outputs[0]
    if len(node.inputs) < 2 or node.inputs[1].data is None or node.inputs[1].data.tolist() != [0]:
        return None
    if y.dtype not in (FLOAT, DOUBLE) or not 0 < (static_size(matrix.type.shape) or 0) <= _LARGEST_SUMMED_BY_PRODUCT:
        return None
    if (matrix.rank, y.rank) != (2, 2):
        return None
    return emit("Gemm", [np.ones((1, matrix.dim(0)), numpy_dtype(y.dtype)), matrix], {}, types=[y.type])[0]


def _add_inside_product(node: Node, is_private: Callable[[Value], bool]) -> Value | None:
    """A bias plus such a sum, as one Gemm."""
    bias, term = node.inputs
    product = made_by(term, "Gemm")
    if product is None or product.attrs or len(product.inputs) > 2 or not is_private(term):
        return None
    return emit("Gemm", [*product.inputs, bias], {}, types=[bias.type])[0] if same_shape(bias, term) else None


def _double_the_factor(node: Node, is_private: Callable[[Value], bool]) -> Value | None:
    """The gradient of a square, `g * (d + d)`, as `(g + g) * d`: a loss's `g` is known before the step."""
    g, twice = node.inputs
    double = made_by(twice, "Add")
    if double is None or double.inputs[0] is not double.inputs[1] or not is_private(twice):
        return None
    return (g + g) * double.inputs[0] if node.origin is not None and node.origin.direction == "loss" else None


_REWRITES = {
    "ReduceSum": _sum_by_product,
    "Add": _add_inside_product,
    "Mul": _double_the_factor,
}
