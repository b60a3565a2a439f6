"""Masks as products. The CPU's Where branches on every element, and is ten times slower than Mul.

Where also silences what is not finite, such as the gradient of `sqrt(relu(x))` at a negative x, and a product
does not. So a product is used only where the numbers are finite: by a check, or because a step would fail anyway.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from .._ir.builder import op
from .._ir.dims import static_size
from .._ir.graph import Graph, Node, Value
from .._ir.rewriting import Rewriter, rewrite_each
from .._ir.tensors import same_shape
from .._ir.traits import COPYING, ELEMENTWISE, REARRANGING, REDUCTIONS
from .._ir.types import FLOAT
from .._runtime.target import Target
from .guards import all_finite, guarded, is_worth_a_guard
from .matching import made_by, number

# With this slope, the CPU's HardSigmoid is 0 up to zero and 1 for every normal float above, in one vector pass.
_STEEPEST = 3e38
_PRODUCTS = ("Gemm", "MatMul")
# An infinity or NaN in any operand of these is one in their result.
_KEEP_NON_FINITE = REARRANGING | {"Add", "Concat", "Mul", "Neg", "ReduceSum", "Sub", "Sum", *_PRODUCTS}
_KEEP_SIGN_OF_ZERO = (ELEMENTWISE | COPYING | REDUCTIONS) - {"Abs", "Exp", "ReduceL2", "ReduceSumSquare", "Sigmoid"}
_KEEP_SIGN_OF_ZERO |= {"Concat", "CumSum", "Gather", "GatherElements", "GatherND", "MaxPool", "Pad", "TopK", "Trilu"}


def multiply_by_masks(graph: Graph, target: Target) -> Graph:
    masks = [node for node in _masks(graph, target) if is_worth_a_guard(node.outputs[0])]
    signed = _where_sign_of_zero_counts(graph) if masks else set()
    return rewrite_each(graph, {node: _guarded_product for node in masks if node.outputs[0] not in signed})


def multiply_by_masks_in_step(graph: Graph, target: Target) -> Graph:
    """For a graph whose caller refuses results that are not finite, as the trainers do. It needs no checks."""
    masks = _masks(graph, target)
    if not masks:
        return graph
    finite, signed = _finite_if_outputs_are(graph), _where_sign_of_zero_counts(graph)

    def is_finite(x: Value) -> bool:
        moved = made_by(x, *COPYING)
        return x in finite or (moved is not None and is_finite(moved.inputs[0]))

    chosen: dict[Node, Rewriter] = {}
    for node in masks:
        product, test = made_by(_kept(node), *_PRODUCTS), made_by(node.inputs[0], "Greater")
        if product and all(map(is_finite, product.operands)) and node.outputs[0] not in signed:
            is_relu = test and number(test.inputs[1]) == 0 and test.inputs[0].type == node.outputs[0].type
            is_relu = is_relu and _kept(node) is node.inputs[1]
            chosen[node] = _product_with_step if test and is_relu and is_finite(test.inputs[0]) else _product
    return rewrite_each(graph, chosen)


def skip_absent_nans(graph: Graph, target: Target) -> Graph:
    """Attention blanks the NaN of rows that see no key, in both passes. One sum shows that there is none."""
    blanks = [n for n in _masks(graph, target) if made_by(n.inputs[0], "IsNaN") and _kept(n) is n.inputs[2]]
    is_finite = cache(all_finite)

    @cache
    def blanked(tested: Value, x: Value) -> Value:
        return guarded(is_finite(tested), lambda: x, lambda: op.Where(op.IsNaN(tested), 0, x))

    def skipped(node: Node) -> Value | None:
        condition, _, x = node.inputs
        (tested,) = condition.node.inputs
        return blanked(tested, x) if tested.type == x.type and is_worth_a_guard(x) else None

    return rewrite_each(graph, dict.fromkeys(blanks, skipped))


def _product(node: Node) -> Value:
    condition, x = node.inputs[0], _kept(node)
    return x * op.Cast(condition if x is node.inputs[1] else ~condition, to=FLOAT)


def _product_with_step(node: Node) -> Value:
    condition, x, _ = node.inputs
    return x * op.HardSigmoid(condition.node.inputs[0], alpha=_STEEPEST, beta=0.0)


def _guarded_product(node: Node) -> Value:
    return guarded(all_finite(_kept(node)), lambda: _product(node), lambda: op.Where(*node.inputs))


def _masks(graph: Graph, target: Target) -> list[Node]:
    """The nodes `Where(condition, x, 0)` and `Where(condition, 0, x)`."""
    return [
        node
        for node in (graph.nodes() if target.tuned and target.is_plain_cpu else ())
        if made_by(node.outputs[0], "Where")
        and node.outputs[0].dtype == FLOAT
        and 0 in map(number, node.inputs[1:])
        and same_shape(_kept(node), node.outputs[0])
    ]


def _kept(mask: Node) -> Value:
    return mask.inputs[1 if number(mask.inputs[2]) == 0 else 2]


def _where_sign_of_zero_counts(graph: Graph) -> set[Value]:
    """A product with zero may be -0, which a later division turns into the other infinity."""
    signed = set[Value]()
    for node in reversed(graph.nodes()):
        if node.kind == "Reciprocal" or (node.kind == "Pow" and (number(node.inputs[1]) or 0) <= 0):
            signed.add(node.inputs[0])
        elif node.kind == "Div":
            signed.add(node.inputs[1])
        if node.kind in _KEEP_SIGN_OF_ZERO and not signed.isdisjoint(node.outputs):
            is_square = node.kind == "Mul" and node.inputs[0] is node.inputs[1]
            if not is_square and not (node.kind in ("Add", "Sub") and any(map(number, node.inputs))):
                signed.update(x for x in node.operands if x.is_float)
    return signed


def _finite_if_outputs_are(graph: Graph) -> set[Value]:
    finite = set(graph.outputs)
    for node in reversed(graph.nodes()):
        if node.body is None and all(y in finite and static_size(y.type.shape) for y in node.outputs):
            finite.update(_passed_on(node))
    return finite


def _passed_on(node: Node) -> Sequence[Value]:
    if node.kind == "Gemm" and 0 in (node.attrs.get("alpha"), node.attrs.get("beta")):
        return ()
    if node.kind in ("Div", "Split"):
        return node.inputs[:1]
    return node.operands if node.kind in _KEEP_NON_FINITE else ()
