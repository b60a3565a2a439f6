"""Speed rewrites that pay, or are safe, only inside a training step."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .._ir.builder import emit
from .._ir.dims import static_size
from .._ir.graph import Graph, Node, Value, building
from .._ir.tensors import reshape
from .._ir.types import DOUBLE, FLOAT
from .._runtime.target import Target
from .matching import fuse, made_by
from .scans import LARGEST_STACKED

_Test = Callable[[Value], bool]


def tune_step(graph: Graph, state_count: int, target: Target) -> Graph:
    """The graph's first inputs are the state."""
    if not target.tuned:
        return graph
    for fuser in (_double_the_factor, _scale_the_data):
        graph = _fuse_with_data(graph, graph.inputs[state_count:], fuser)
    return fuse(graph, _for_cpu_kernels) if target.is_plain_cpu else graph


def _fuse_with_data(graph: Graph, data: Sequence[Value], fuser: Callable[[Node, _Test, _Test], Value | None]) -> Graph:
    """`fuser(node, is_private, is_known)` can also ask whether a value follows from the data, without the state."""
    known = set(data)

    def is_known(value: Value) -> bool:
        return value in known or value.data is not None

    def fused(node: Node, is_private: _Test) -> Value | None:
        if not all(map(is_known, node.operands)):
            return fuser(node, is_private, is_known)
        known.update(node.outputs)
        return None

    return fuse(graph, fused)


def _double_the_factor(node: Node, is_private: _Test, is_known: _Test) -> Value | None:
    """The gradient of a square, `g * (d + d)`, as `(g + g) * d`, where `g + g` can be done for all steps at once."""
    if node.kind != "Mul":
        return None
    g, twice = node.inputs
    double = made_by(twice, "Add")
    if double is None or double.inputs[0] is not double.inputs[1] or not is_private(twice) or not is_known(g):
        return None
    return (g + g) * double.inputs[0]


def _scale_the_data(node: Node, is_private: _Test, is_known: _Test) -> Value | None:
    """Move signs and factors of a product onto an operand that is known before the step.

    They are then applied to all steps at once. The runtime's matrix-vector kernel also takes no factors.
    """

    def is_small_data(value: Value) -> bool:
        is_small = 0 < (static_size(value.type.shape) or 0) <= LARGEST_STACKED
        return is_known(value) and value.data is None and is_small and value.dtype in (FLOAT, DOUBLE)

    if node.kind != "Gemm":
        return None
    if node.attrs.get("beta") == -1 and len(node.inputs) == 3 and is_small_data(node.inputs[2]):
        return node.copy([*node.inputs[:2], -node.inputs[2]], {**node.attrs, "beta": 1.0}).outputs[0]
    for position in (0, 1):
        x, product = node.inputs[1 - position], made_by(node.inputs[position], "Mul")
        if product and is_private(product.outputs[0]) and is_small_data(x):
            for factor, other in (product.inputs, product.inputs[::-1]):
                if factor.type.shape == () and is_known(factor):
                    pair = [other, x * factor]
                    return node.copy([pair[position], pair[1 - position], *node.inputs[2:]]).outputs[0]
    return None


def _for_cpu_kernels(node: Node, is_private: _Test) -> Value | None:
    if node.kind == "Mul" and node.inputs[0].type.shape == () and (node.inputs[1].type.shape or ())[1:] == (1,):
        # A number of lower rank would meet the column one element at a time.
        return reshape(node.inputs[0], [1, 1]) * node.inputs[1]
    return _relu_into_product(node, is_private) if node.kind == "Relu" else None


def _relu_into_product(node: Node, is_private: _Test) -> Value | None:
    product = made_by(node.inputs[0], "Gemm")
    if product is None or not is_private(node.inputs[0]) or node.outputs[0].dtype != FLOAT:
        return None
    with building(origin=product.origin):
        attrs = {**product.attrs, "activation": "Relu"}
        return emit("FusedGemm", product.inputs, attrs, domain="com.microsoft", types=[node.outputs[0].type])[0]
