"""Folding transposes, factors and sums into matrix products."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._ir.builder import emit, op
from .._ir.dims import typical_elements, typical_size
from .._ir.graph import Graph, Node, Value, building
from .._ir.rewriting import behind_aliases, rewrite_each
from .._ir.tensors import reshape, same_shape, transpose
from .._ir.types import FLOAT
from .._runtime.target import CPU_PROVIDER, CUDA_PROVIDER, Target
from .algebra import permutation
from .matching import IsPrivate, fuse, is_moderate, made_by, scaled

_FLAGS = ("transA", "transB")
_FEW_ROWS = range(8, 49)
_LARGE_MATRIX = 100_000
_LONG = 192
_WIDE = 384
_BATCHED = "com.microsoft.FusedMatMul"


def fuse_products(graph: Graph, target: Target) -> Graph:
    """Products with a matrix become Gemm, which takes transposes, a factor and a term to add."""
    return fuse(graph, _as_gemm)


def fold_factors(graph: Graph) -> Graph:
    """The part of `fuse_products` that leaves each Gemm with two operands."""
    return fuse(graph, lambda node, is_private: _as_gemm(node, is_private) if node.kind in ("Mul", "Div") else None)


def fuse_batched_products(graph: Graph, target: Target) -> Graph:
    """Batched products become the runtime's FusedMatMul, which takes transposes and a factor."""
    return fuse(graph, _as_fused_matmul) if _batched_products(graph, target) else graph


def read_bare_operands(graph: Graph, target: Target) -> Graph:
    """Batched products read what FusedMatMul will, so that no scaled or flipped copy is made just to be saved."""
    return rewrite_each(graph, dict.fromkeys(_batched_products(graph, target), _with_bare_operands))


def turn_thin_products(graph: Graph, target: Target) -> Graph:
    """x·Wᵀ as (W·xᵀ)ᵀ for a few rows. The runtime repacks the right operand, which should be the small one."""
    return rewrite_each(graph, {node: _turned for node in graph.nodes() if target.is_plain_cpu and _is_thin(node)})


def transpose_ahead(graph: Graph, target: Target) -> Graph:
    """xᵀ·g with xᵀ written out. The runtime transposes x anew for each panel of g, which costs more if g is wide."""
    long = list(filter(_is_long, graph.nodes() if target.is_plain_cpu else ()))
    columns: Counter[Value] = Counter()
    for node in long:
        columns[node.inputs[0]] += typical_elements(node.outputs[0].shape[1:])
    return rewrite_each(graph, {node: _transposed_ahead for node in long if columns[node.inputs[0]] >= _WIDE})


def _transposed_ahead(node: Node) -> Sequence[Value]:
    return node.copy([op.Transpose(node.inputs[0]), *node.inputs[1:]], {**node.attrs, "transA": 0}).outputs


def _is_long(node: Node) -> bool:
    if node.kind != "Gemm" or not node.attrs.get("transA") or node.outputs[0].dtype != FLOAT:
        return False
    shape = node.inputs[0].type.shape
    return _rank(node.outputs[0]) == 2 and bool(shape) and typical_elements(shape[:1]) >= _LONG and shape[1] != 1


def _is_thin(node: Node) -> bool:
    if node.kind != "Gemm" or not node.attrs.get("transB") or node.outputs[0].dtype != FLOAT:
        return False
    weights, rows = node.inputs[1].type.shape, typical_size((node.outputs[0].type.shape or (0,))[0]) or 0
    if typical_elements(weights) < _LARGE_MATRIX or rows not in _FEW_ROWS:
        return False
    return all(typical_elements((size,)) > 4 * rows for size in weights)


def _turned(node: Node) -> Value:
    x, weights, *term = node.inputs
    product = op.Transpose(op.Gemm(weights, x, alpha=node.attrs.get("alpha"), **_swapped(node)))
    beta = node.attrs.get("beta", 1.0)
    return product + term[0] * beta if term and beta else product


def _rank(value: Value) -> int:
    return len(value.type.shape or ())


def _rows(x: Value) -> Value:
    if x.rank == 2:
        return x
    view = made_by(behind_aliases(x), "Reshape")
    if view and _rank(view.inputs[0]) == 2 and view.inputs[0].shape[1] == x.shape[-1] != 0:
        return view.inputs[0]
    return op.Flatten(x, axis=x.rank - 1)


def _gemm(node: Node, inputs: list[Any], **attrs: Any) -> Value:
    with building(origin=node.origin):  # the product is where the time goes
        return op.Gemm(*inputs, **{**node.attrs, **attrs})


def _swapped(node: Node) -> dict[str, int]:
    """The flags for the transpose of a product, whose operands change places."""
    return {"transA": 1 - node.attrs.get("transB", 0), "transB": 1 - node.attrs.get("transA", 0)}


def _as_gemm(node: Node, is_private: IsPrivate) -> Value | None:
    y = node.outputs[0]
    if not y.is_float or _rank(y) < 2:
        return None
    if node.kind in ("MatMul", "Gemm") and _rank(node.inputs[0]) >= 2 and _rank(node.inputs[1]) == 2:
        inputs, attrs = [_rows(node.inputs[0]), *node.inputs[1:]], {}
        for position, flag in enumerate(_FLAGS):
            if (flip := made_by(inputs[position], "Transpose")) and permutation(flip) == [1, 0]:
                inputs[position], attrs[flag] = flip.inputs[0], 1 - node.attrs.get(flag, 0)
        if node.kind == "Gemm" and not attrs:
            return None
        rows = _gemm(node, inputs, **attrs)
        columns = inputs[1].dim(1 - attrs.get("transB", 0))
        return rows if y.rank == 2 else reshape(rows, [*node.inputs[0].dims()[:-1], columns])

    def bare_product(value: Value) -> tuple[Node, Callable[[Value], Value]] | None:
        """The Gemm behind a value that has one reader, and the Reshape that gives another Gemm the value's shape."""
        if not is_private(value):
            return None
        view = made_by(behind_aliases(value), "Reshape") if _rank(value) > 2 else None
        rows = view.inputs[0] if view else value
        product = made_by(rows, "Gemm")
        if product is None or len(product.inputs) != 2 or not is_private(rows) or rows.shape[1] != value.shape[-1]:
            return None
        return product, lambda new: view.copy([new, view.inputs[1]]).outputs[0] if view else new

    if node.kind == "Transpose" and permutation(node) == [1, 0] and (found := bare_product(node.inputs[0])):
        return _gemm(found[0], list(found[0].inputs[::-1]), **_swapped(found[0]))
    # The factor is a float32 attribute.
    if y.dtype == FLOAT and (scaling := scaled(y)) and (found := bare_product(scaling[0])):
        product, unfold = found
        alpha = product.attrs.get("alpha", 1.0) * scaling[1]
        return unfold(_gemm(product, list(product.inputs), alpha=alpha)) if is_moderate(alpha) else None
    if node.kind in ("Add", "Sub"):
        signs = [1.0, -1.0 if node.kind == "Sub" else 1.0]
        for position in (1, 0):
            term, other = node.inputs[position], node.inputs[1 - position]
            fits = y.rank == 2 or _rank(other) <= 1 or same_shape(other, y)
            if fits and same_shape(term, y) and (found := bare_product(term)):
                product, unfold = found
                inputs = [*product.inputs, _rows(other) if other.rank > 2 else other]
                alpha = product.attrs.get("alpha", 1.0) * signs[position]
                return unfold(_gemm(product, inputs, alpha=alpha, beta=signs[1 - position]))
    return None


def _batched_products(graph: Graph, target: Target) -> list[Node]:
    has_kernel = set(target.providers) <= {CPU_PROVIDER, CUDA_PROVIDER}
    return list(filter(_is_batched_product, graph.nodes() if has_kernel else ()))


def _is_batched_product(node: Node) -> bool:
    y = node.outputs[0]
    return bool(made_by(y, "MatMul")) and y.dtype == FLOAT and _rank(y) >= 3 and min(map(_rank, node.inputs)) >= 2


class _Operand(NamedTuple):
    matrices: Value
    is_flipped: bool


def _bare_operands(product: Node) -> tuple[list[_Operand], float]:
    """A product's operands without the factors and transposes that the kernel takes, and the factor of the whole."""
    operands, factor = [], 1.0
    for x in product.inputs:
        order = unmoved = list(range(x.rank))
        while True:
            if (scaling := scaled(x)) and is_moderate(factor * scaling[1]):
                x, factor = scaling[0], factor * scaling[1]
            elif (move := made_by(x, "Transpose")) and (perm := permutation(move)):
                x, order = move.inputs[0], [perm[axis] for axis in order]
            else:
                break
        # Moving whole rows is much faster than moving the last axis.
        is_flipped = order[-2] == unmoved[-1]
        order = _flipped(order) if is_flipped else order
        operands.append(_Operand(x if order == unmoved else transpose(x, order), is_flipped))
    return operands, factor


def _flipped(axes: Sequence[int]) -> list[int]:
    return [*axes[:-2], axes[-1], axes[-2]]


def _with_bare_operands(node: Node) -> Value:
    operands, factor = _bare_operands(node)
    inputs = [transpose(x, _flipped(range(x.rank))) if is_flipped else x for x, is_flipped in operands]
    product = node.copy(inputs).outputs[0]
    return product if factor == 1 else product * factor


def _fused_matmul(node: Node, inputs: list[Value], shape: Any, **attrs: Any) -> Value:
    with building(origin=node.origin):
        types = [node.outputs[0].type.with_shape(shape)]
        return emit("FusedMatMul", inputs, {**node.attrs, **attrs}, domain="com.microsoft", types=types)[0]


def _as_fused_matmul(node: Node, is_private: IsPrivate) -> Value | None:
    y = node.outputs[0]
    if y.dtype != FLOAT or _rank(y) < 3:
        return None
    if _is_batched_product(node):
        operands, factor = _bare_operands(node)
        flags = {flag: 1 for flag, operand in zip(_FLAGS, operands, strict=True) if operand.is_flipped}
        return _fused_matmul(node, [operand.matrices for operand in operands], y.shape, alpha=factor, **flags)
    if (scaling := scaled(y)) and is_private(scaling[0]) and (product := made_by(scaling[0], _BATCHED)):
        alpha = product.attrs.get("alpha", 1.0) * scaling[1]
        return _fused_matmul(product, list(product.inputs), y.shape, alpha=alpha) if is_moderate(alpha) else None
    if node.kind == "Transpose" and (perm := permutation(node)) and perm[-1] == y.rank - 2:
        x = node.inputs[0]
        product = made_by(x, _BATCHED)
        if product and is_private(x) and set(product.attrs) <= {"alpha", *_FLAGS}:
            shape = (*x.shape[:-2], x.shape[-1], x.shape[-2])
            flipped = _fused_matmul(product, list(product.inputs[::-1]), shape, **_swapped(product))
            return transpose(flipped, [axis if axis < y.rank - 2 else 2 * y.rank - 3 - axis for axis in perm])
    return None
