"""Speed rewrites that pay, or are safe, only inside a training step."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .._graph.builder import emit
from .._graph.dims import static_size
from .._graph.ir import Graph, Node, Value, building
from .._graph.tensors import reshape
from .._graph.types import DOUBLE, FLOAT
from .._runtime.target import Target
from .._runtime.tuning.matching import fuse, made_by
from .._runtime.tuning.scans import LARGEST_STACKED


def tune_step(graph: Graph, state_count: int, target: Target) -> Graph:
    """The graph's first inputs are the state."""
    if not target.tuned:
        return graph
    graph = _scale_the_data(fuse(graph, _double_the_factor), graph.inputs[state_count:])
    return fuse(graph, _for_cpu_kernels) if target.is_plain_cpu else graph


def _scale_the_data(graph: Graph, data: Sequence[Value]) -> Graph:
    """Move signs and factors of a product onto an operand that is known before the step.

    They are then applied to all steps at once. The runtime's matrix-vector kernel also takes no factors.
    """
    known = set(data)

    def is_known(value: Value) -> bool:
        return value in known or value.data is not None

    def is_small_data(value: Value) -> bool:
        is_small = 0 < (static_size(value.type.shape) or 0) <= LARGEST_STACKED
        return value in known and is_small and value.dtype in (FLOAT, DOUBLE)

    def moved(node: Node, is_private: Callable[[Value], bool]) -> Value | None:
        if all(map(is_known, node.operands)):
            known.update(node.outputs)
        elif node.kind == "Gemm":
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

    return fuse(graph, moved)


def _for_cpu_kernels(node: Node, is_private: Callable[[Value], bool]) -> Value | None:
    if node.kind == "Mul" and node.inputs[0].type.shape == () and (node.inputs[1].type.shape or ())[1:] == (1,):
        # A number of lower rank would meet the column one element at a time.
        return reshape(node.inputs[0], [1, 1]) * node.inputs[1]
    return _relu_into_product(node, is_private) if node.kind == "Relu" else None


def _relu_into_product(node: Node, is_private: Callable[[Value], bool]) -> Value | None:
    product = made_by(node.inputs[0], "Gemm")
    if product is None or not is_private(node.inputs[0]) or node.outputs[0].dtype != FLOAT:
        return None
    with building(origin=product.origin):
        attrs = {**product.attrs, "activation": "Relu"}
        return emit("FusedGemm", product.inputs, attrs, domain="com.microsoft", types=[node.outputs[0].type])[0]


def _double_the_factor(node: Node, is_private: Callable[[Value], bool]) -> Value | None:
    """The gradient of a square, `g * (d + d)`, as `(g + g) * d`: a loss's `g` is known before the step."""
    if node.kind != "Mul":
        return None
    g, twice = node.inputs
    double = made_by(twice, "Add")
    if double is None or double.inputs[0] is not double.inputs[1] or not is_private(twice):
        return None
    return (g + g) * double.inputs[0] if node.origin is not None and node.origin.direction == "loss" else None
