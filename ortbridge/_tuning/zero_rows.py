"""Skipping the rows of a gradient that are zero, in the products that read it.

Masked pooling, a head on one token and ignored labels all give such rows, and they stay zero through the layers.
The graph finds them as it runs, so nothing rests on a promise.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import reduce
from typing import NamedTuple

from .._ir import traits
from .._ir.builder import op
from .._ir.control import cond
from .._ir.dims import input_size, typical_size
from .._ir.graph import Graph, Node, Value, building, ordered_nodes
from .._ir.rewriting import assume_shape, behind_aliases, mapped, replay
from .._ir.tensors import arange, cast, reduce_sum, scalar
from .._ir.types import FLOAT, INT64
from .._runtime.target import Target
from .matching import made_by, number
from .products import fold_factors

# With more of the rows in use than this, gathering them costs what skipping the others saves.
MOST_ROWS_KEPT = 0.85
_FEWEST_ROWS = 32
_SMALLEST_MATRIX = 2**15

_ZERO_IF_ANY_IS = frozenset({"Gemm", "MatMul", "Mul"})
_ZERO_IF_ALL_ARE = frozenset({"Add", "Concat", "Sub", "Sum"})
_ZERO_IF_FIRST_IS = traits.COPYING | traits.CASTS | {"Div", "Neg", "ReduceMean", "ReduceSum"}


class _Product(NamedTuple):
    """A Gemm that reads the rows of its input `position`, and either keeps them apart or sums over them."""

    node: Node
    position: int
    is_summed: bool


def skip_zero_rows(graph: Graph, target: Target, sparse_inputs: Collection[Value] = ()) -> Graph:
    """Rows may be zero where the graph selects some, and behind the inputs that the caller has seen to have them."""
    if not (target.tuned and target.is_plain_cpu and _products_by_rows(graph, sparse_inputs)):
        return graph
    graph = fold_factors(graph)  # a product can take none once it is inside a branch
    groups = _products_by_rows(graph, sparse_inputs)
    group_of = {product.node: (rows, group) for rows, group in groups.items() for product in group}
    mapping: dict[Value, Value] = {}
    with building(graph.opsets):
        for node in graph.nodes():
            if node in group_of and node.outputs[0] not in mapping:
                rows, group = group_of[node]
                # The later products' other operands do not depend on these rows, but may not have been made yet.
                others = [product.node.inputs[1 - product.position] for product in group]
                replay(ordered_nodes(others, stop=mapping), mapping)
                copies = [p._replace(node=p.node.copy([mapping.get(x, x) for x in p.node.inputs])) for p in group]
                with building(origin=node.origin):
                    results = _skipping(mapping.get(rows, rows), copies)
                mapping.update(zip((product.node.outputs[0] for product in group), results, strict=True))
            elif node.outputs[0] not in mapping:
                replay([node], mapping)
    return mapped(graph, mapping)


def can_skip_rows(graph: Graph, target: Target, inputs: Collection[Value], known: Collection[Value]) -> bool:
    """Whether zero rows in these inputs would give `skip_zero_rows` more to do than those in the `known` ones."""
    is_tuned = target.tuned and target.is_plain_cpu
    return is_tuned and len(_products_by_rows(graph, {*inputs, *known})) > len(_products_by_rows(graph, known))


def _products_by_rows(graph: Graph, sparse_inputs: Collection[Value]) -> dict[Value, list[_Product]]:
    sparse, groups = set(sparse_inputs), defaultdict(list)
    for node in graph.nodes():
        if _selects(node) or (sparse and _keeps_zeros(node, sparse)):
            sparse.update(node.outputs)
        if made_by(node.outputs[0], "Gemm") and len(node.inputs) == 2 and node.outputs[0].dtype == FLOAT:
            flags = [x in sparse for x in node.inputs]
            if sum(flags) == 1 and (product := _as_product(node, flags.index(True))):
                groups[behind_aliases(node.inputs[product.position])].append(product)
    return {rows: group for rows, group in groups.items() if _is_independent(rows, group)}


def _is_independent(rows: Value, group: Sequence[_Product]) -> bool:
    first = min(product.node.serial for product in group)
    others = [product.node.inputs[1 - product.position] for product in group]
    return {product.node for product in group}.isdisjoint(ordered_nodes(others, after=first - 1))


def _as_product(node: Node, position: int) -> _Product | None:
    rows, other = node.inputs[position], node.inputs[1 - position]
    flips = [bool(node.attrs.get(flag)) for flag in ("transA", "transB")]
    is_summed = flips == [True, False]
    if (not is_summed and (position or flips[0])) or None in (rows.type.shape, other.type.shape):
        return None
    sizes = [typical_size(size) or 0 for size in (*rows.shape, other.shape[0 if flips[1] else 1])]
    return (
        _Product(node, position, is_summed)
        if sizes[0] >= _FEWEST_ROWS and sizes[1] * sizes[2] >= _SMALLEST_MATRIX
        else None
    )


def _selects(node: Node) -> bool:
    """Whether a node is likely to write whole rows of zeros."""
    if node.kind in ("ScatterElements", "ScatterND"):
        zeros, _, updates = node.inputs
        is_by_rows = len(zeros.type.shape or ()) > 1 and zeros.shape[-1:] == (updates.type.shape or ())[-1:]
        return is_by_rows and made_by(behind_aliases(zeros), "ConstantOfShape") is not None
    if node.kind == "Pad":
        return node.inputs[0].is_float and len(node.inputs[0].type.shape or ()) == 3
    if node.kind == "Where" and 0 in map(number, node.inputs[1:]):
        return node.outputs[0].is_float and _is_row_mask(node.inputs[0])
    return node.kind == "Mul" and node.outputs[0].is_float and any(map(_is_row_mask, node.inputs))


def _is_row_mask(value: Value) -> bool:
    """Whole numbers or booleans, each spread along a row."""
    forms = _earlier_forms(value)
    is_column = any(len(shape := form.type.shape or ()) > 1 and shape[-1] == 1 for form in forms)
    return is_column and not forms[-1].is_float and forms[-1].data is None


def is_fed_mask(value: Value) -> bool:
    """An input of whole numbers or booleans, made into floats. A backward pass cannot tell that of what is saved."""
    source = _earlier_forms(value)[-1]
    return value.is_float and not source.is_float and source.node is None and source.data is None


def _earlier_forms(value: Value) -> list[Value]:
    forms = [value]
    while node := made_by(forms[-1], *traits.REARRANGING, *traits.CASTS):
        forms.append(node.inputs[0])
    return forms


def _keeps_zeros(node: Node, sparse: Collection[Value]) -> bool:
    if node.kind in _ZERO_IF_ANY_IS:
        return len(node.inputs) == 2 and any(x in sparse for x in node.inputs)
    if node.kind in _ZERO_IF_ALL_ARE:
        return all(x in sparse for x in node.inputs)
    if node.kind == "Where":
        zeros = [x in sparse or number(x) == 0 for x in node.inputs]
        return zeros[1] + zeros[2] + (zeros[0] and 0 in map(number, node.inputs[1:])) > 1
    return node.kind in _ZERO_IF_FIRST_IS and node.inputs[0] in sparse


def _skipping(rows: Value, products: Sequence[_Product]) -> list[Value]:
    # Zero times a row is NaN unless the row is finite, so such a row stays and spoils the sum as it would have.
    partners = [p.node.inputs[1 - p.position] for p in products if p.is_summed]
    terms = [reduce_sum(op.Abs(rows), [1]), *(reduce_sum(x, [1]) * 0 for x in partners)]
    is_kept = ~op.Equal(reduce(op.Add, terms), 0)
    flags, count = cast(is_kept, INT64), scalar(rows.dim(0))

    def skipping() -> list[Value]:
        # The first zero row is computed too, and stands for all of them: a weight may be infinite.
        first = op.ArgMin(cast(is_kept, FLOAT), keepdims=0)
        taken = is_kept | op.Equal(arange(count), first)
        number = input_size((typical_size(rows.shape[0]) or 2) // 2, least=0)
        kept = assume_shape(op.Squeeze(op.NonZero(taken), [0]), (number,))
        slots = op.Where(is_kept, op.CumSum(cast(taken, INT64), scalar(0)) - 1, first)
        few, results = op.Gather(rows, kept), []
        for node, position, is_summed in products:
            other = node.inputs[1 - position]
            pair = [few, op.Gather(other, kept) if is_summed else other]
            with building(origin=node.origin):
                product = op.Gemm(pair[position], pair[1 - position], **node.attrs)
            results.append(assume_shape(product if is_summed else op.Gather(product, slots), node.outputs[0].shape))
        return results

    is_worthwhile = cast(op.ReduceSum(flags, keepdims=0), FLOAT) < cast(count, FLOAT) * MOST_ROWS_KEPT
    return cond(is_worthwhile, skipping, lambda: [p.node.copy(p.node.inputs).outputs[0] for p in products])
