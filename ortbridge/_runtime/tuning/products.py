"""Folding transposes, factors and sums into matrix products."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..._graph.builder import op
from ..._graph.ir import Graph, Node, Value, building
from ..._graph.tensors import same_shape
from ..._graph.types import DOUBLE
from ..target import Target
from .algebra import permutation
from .matching import fuse, made_by, scaled

_IsPrivate = Callable[[Value], bool]


def fuse_products(graph: Graph, target: Target) -> Graph:
    return fuse(graph, _fused)


def _is_matrix(value: Value) -> bool:
    return value.is_float and value.type.shape is not None and value.rank == 2


def _gemm(node: Node, inputs: list[Any], **attrs: Any) -> Value:
    with building(origin=node.origin):  # the product is where the time goes
        return op.Gemm(*inputs, **{**node.attrs, **attrs})


def _fused(node: Node, is_private: _IsPrivate) -> Value | None:
    y = node.outputs[0]
    if not _is_matrix(y):
        return None
    if node.kind in ("MatMul", "Gemm") and all(map(_is_matrix, node.inputs[:2])):
        inputs, attrs = list(node.inputs), {}
        for position, flag in enumerate(("transA", "transB")):
            if (flip := made_by(inputs[position], "Transpose")) and permutation(flip) == [1, 0]:
                inputs[position], attrs[flag] = flip.inputs[0], 1 - node.attrs.get(flag, 0)
        return _gemm(node, inputs, **attrs)

    def bare_product(value: Value) -> Node | None:
        product = made_by(value, "Gemm")
        return product if product and len(product.inputs) == 2 and is_private(value) else None

    if node.kind == "Transpose" and permutation(node) == [1, 0] and (product := bare_product(node.inputs[0])):
        flags = {"transA": 1 - product.attrs.get("transB", 0), "transB": 1 - product.attrs.get("transA", 0)}
        return _gemm(product, list(product.inputs[::-1]), **flags)
    if (scaling := scaled(y)) and y.dtype != DOUBLE and (product := bare_product(scaling[0])):
        return _gemm(product, list(product.inputs), alpha=product.attrs.get("alpha", 1.0) * scaling[1])
    if node.kind in ("Add", "Sub"):
        for position in (1, 0):
            term, other = node.inputs[position], node.inputs[1 - position]
            if (product := bare_product(term)) and same_shape(term, y):
                signs = [1.0, -1.0 if node.kind == "Sub" else 1.0]
                alpha = product.attrs.get("alpha", 1.0) * signs[position]
                return _gemm(product, [*product.inputs, other], alpha=alpha, beta=signs[1 - position])
    return None
