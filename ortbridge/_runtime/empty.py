"""Sums over nothing and products with an empty batch, which older runtimes refuse or give the wrong shape."""

from __future__ import annotations

from .._graph.dims import is_static
from .._graph.ir import Graph, Node, Value
from .._graph.rewriting import rewrite
from .._graph.tensors import expand_like, zeros_like


def settle_empty_sums(graph: Graph) -> Graph:
    is_affected = any(0 in (value.type.shape or ()) for value in graph.inputs)
    return rewrite(graph, _settled) if is_affected else graph


def _settled(node: Node) -> Value | None:
    y = node.outputs[0]
    if node.op_type not in ("Gemm", "MatMul", "FusedMatMul", "ReduceSum") or not is_static(y.type.shape):
        return None
    factors = node.inputs[: 1 if node.op_type == "ReduceSum" else 2]
    if not any(0 in (factor.type.shape or ()) for factor in factors):
        return None
    if node.op_type == "Gemm" and len(node.inputs) > 2:
        return expand_like(node.inputs[2] * node.attrs.get("beta", 1.0), y)
    return zeros_like(y)
