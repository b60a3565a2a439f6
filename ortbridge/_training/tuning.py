"""Speed rewrites that pay, or are safe, only inside a training step."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .._graph.builder import emit, op
from .._graph.dims import static_size
from .._graph.ir import Graph, Node, Value
from .._graph.tensors import same_shape
from .._graph.types import DOUBLE, FLOAT, numpy_dtype
from .._runtime.target import Target
from .._runtime.tuning.matching import fuse, made_by, number

# Above this many elements the runtime's own sum is the faster one.
_LARGEST_SUMMED_BY_PRODUCT = 2**15


def tune_step(graph: Graph, target: Target) -> Graph:
    def rewritten(node: Node, is_private: Callable[[Value], bool]) -> Value | None:
        return _REWRITES[node.kind](node, is_private) if node.kind in _REWRITES else None

    return fuse(graph, rewritten) if target.tuned else graph


def _mask_by_product(node: Node, is_private: Callable[[Value], bool]) -> Value | None:
    """`Where(relu > 0, g, 0)` as `g * Sign(relu)`, which is several times faster.

    The two differ only where `g` is not finite. If a product made `g`, so were that product's operands, and
    they reach the weights of the layer above as well: the fit fails either way.
    """
    condition, g, otherwise = node.inputs
    test, product = made_by(condition, "Greater"), made_by(g, "Gemm")
    if test is None or product is None or is_private(product.inputs[0]) or g.dtype not in (FLOAT, DOUBLE):
        return None
    y = test.inputs[0]
    if not made_by(y, "Relu") or number(test.inputs[1]) != 0 or number(otherwise) != 0 or y.type != g.type:
        return None
    return g * op.Sign(y) if same_shape(g, node.outputs[0]) else None


def _sum_by_product(node: Node, is_private: Callable[[Value], bool]) -> Value | None:
    """A bias plus the sum of a matrix's rows, as one Gemm with a row of ones."""
    bias, term = node.inputs
    total = made_by(term, "ReduceSum")
    if total is None or len(total.inputs) < 2 or not is_private(term) or term.dtype not in (FLOAT, DOUBLE):
        return None
    matrix, axes = total.inputs
    if axes.data is None or axes.data.tolist() != [0] or not same_shape(bias, term):
        return None
    if not 0 < (static_size(matrix.type.shape) or 0) <= _LARGEST_SUMMED_BY_PRODUCT or (matrix.rank, term.rank) != (
        2,
        2,
    ):
        return None
    ones = np.ones((1, matrix.shape[0]), numpy_dtype(matrix.dtype))
    return emit("Gemm", [ones, matrix, bias], {}, types=[bias.type])[0]


def _double_the_factor(node: Node, is_private: Callable[[Value], bool]) -> Value | None:
    """The gradient of a square, `g * (d + d)`, as `(g + g) * d`: a loss's `g` is known before the step."""
    g, twice = node.inputs
    double = made_by(twice, "Add")
    if double is None or double.inputs[0] is not double.inputs[1] or not is_private(twice):
        return None
    return (g + g) * double.inputs[0] if node.origin is not None and node.origin.direction == "loss" else None


_REWRITES = {"Where": _mask_by_product, "Add": _sum_by_product, "Mul": _double_the_factor}
