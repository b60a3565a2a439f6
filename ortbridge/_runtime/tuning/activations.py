"""ReLU's gradient between dense layers as a product, which is several times faster than Where."""

from __future__ import annotations

from collections.abc import Callable

from ..._graph.builder import op
from ..._graph.ir import Graph, Node, Value
from ..._graph.types import FLOAT
from ..target import Target
from .matching import fuse, made_by, number

# With this slope, HardSigmoid is exactly 1 for every normal float above zero. Unlike Sign, it is vectorised.
_STEEPEST = 3e38


def mask_relus_by_products(graph: Graph, target: Target) -> Graph:
    return fuse(graph, _masked) if any(map(_is_relu_gradient, graph.nodes())) else graph


def _is_relu_gradient(node: Node) -> bool:
    return node.kind == "Where" and node.origin is not None and node.origin[1:] == ("Relu", "backward")


def _masked(node: Node, is_private: Callable[[Value], bool]) -> Value | None:
    """The two differ only where the gradient is not finite.

    If a product made it, so was that product's operand. If that has another reader, the gradient of the
    layer above is not finite either way.
    """
    if not _is_relu_gradient(node):
        return None
    condition, g, otherwise = node.inputs
    test, product = made_by(condition, "Greater"), made_by(g, "Gemm")
    if test is None or product is None or is_private(product.inputs[0]) or g.dtype != FLOAT:
        return None
    y = test.inputs[0]
    if number(test.inputs[1]) != 0 or number(otherwise) != 0 or y.type != g.type:
        return None
    return g * op.HardSigmoid(y, alpha=_STEEPEST, beta=0.0)
