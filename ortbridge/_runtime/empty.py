"""Sums over nothing and products with an empty batch, which older runtimes refuse or give the wrong shape."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from .._graph.builder import op
from .._graph.dims import is_static
from .._graph.expansions.standard_types import einsum_labels
from .._graph.ir import Graph, Node, Value
from .._graph.rewriting import rewrite, with_subgraphs
from .._graph.tensors import count, expand_like, full, narrow, zeros_like
from .installation import ort

# The first release seen to sum over an empty axis. Earlier ones keep a NaN that the memory held, fail or crash.
_RIGHT_SINCE = {"Conv": (1, 32)} | dict.fromkeys(("Einsum", "Gemm", "MatMul", "com.microsoft.FusedMatMul"), (1, 31))
_RELEASE = tuple(map(int, ort.__version__.split(".")[:2]))
_GUARDED = {kind for kind, release in _RIGHT_SINCE.items() if release > _RELEASE}


def settle_empty_sums(graph: Graph) -> Graph:
    if any(0 in (value.type.shape or ()) for value in graph.inputs):
        graph = rewrite(graph, _settled)
    return rewrite(graph, _never_empty) if _GUARDED else graph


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


def _never_empty(node: Node) -> Sequence[Value] | Value | None:
    """A mask can select no rows whatever the input shapes. Such an axis gets one zero to sum instead."""
    if node.subgraphs:
        return with_subgraphs(node, lambda inner: rewrite(inner, _never_empty))
    if node.kind not in _GUARDED or any(x.type.shape is None for x in node.operands):
        return None
    if node.kind == "Einsum":
        return _filled_einsum(node)
    (a, b, *rest), axes = node.inputs, [_summed_axis(node, side) for side in "AB"]
    if not (_may_be_empty(a, axes[0]) and _may_be_empty(b, axes[1])):
        return None
    return node.copy([_filled(a, axes[0], node.attrs.get("group", 1)), _filled(b, axes[1]), *rest]).outputs


def _summed_axis(product: Node, side: str) -> int:
    if product.kind == "Conv":
        return 1
    rank = product.inputs["AB".index(side)].rank
    if rank == 1 or bool(product.attrs.get(f"trans{side}")) == (side == "B"):
        return rank - 1
    return 0 if product.attrs.get(f"transBatch{side}") else rank - 2


def _filled_einsum(node: Node) -> Value | None:
    """Here the kept axes must not be empty either, so they are filled too and cut back afterwards."""
    terms, result = einsum_labels(node.attrs["equation"], node.inputs)
    operands = list(node.inputs)
    sizes: dict[str, list[Any]] = defaultdict(list)
    for index, (term, x) in enumerate(zip(terms, node.inputs, strict=True)):
        for axis, label in enumerate(term):
            if _may_be_empty(x, axis):
                operands[index] = _filled(operands[index], axis)
                sizes[label].append(_at_most_one(x.dim(axis)))
    if not sizes:
        return None
    y = op.Einsum(*operands, **node.attrs)
    for axis, label in enumerate(result):
        if label in sizes:
            y = narrow(y, axis, 0, count([y.dim(axis), *sizes[label]]))
    return y


def _may_be_empty(x: Value, axis: int) -> bool:
    return not isinstance(x.shape[axis], int) or x.shape[axis] == 0


def _at_most_one(size: Any) -> Any:
    return op.Min(size, 1) if isinstance(size, Value) else min(size, 1)


def _filled(x: Value, axis: int, zeros: int = 1) -> Value:
    sizes = x.dims()
    sizes[axis] = (1 - _at_most_one(sizes[axis])) * zeros
    return op.Concat(x, full(sizes, 0, x.dtype), axis=axis)
