"""Horizontal fusion of the like terms of a sum. On small tensors, the number of nodes is what costs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from .._ir.builder import op
from .._ir.dims import static_size
from .._ir.graph import Graph, Node, Value, building
from .._ir.rewriting import readers
from .._ir.tensors import reduce_sum, reshape, same_shape
from .._ir.traits import UNARY
from .._runtime.target import Target
from .matching import IsPrivate, fuse, made_by

_STACKABLE = (UNARY - {"CastLike", "Clip", "Identity"}) | {"Add", "Div", "MatMul", "Mul", "Sub"}
_FEWEST_TERMS = 4
_LARGEST_TERM = 2048
_DEEPEST_TERM = 8


def stack_like_terms(graph: Graph, target: Target) -> Graph:
    if sum(len(node.inputs) - 1 for node in graph.nodes() if node.kind in ("Add", "Sum")) < _FEWEST_TERMS - 1:
        return graph
    read_by = readers(graph)
    # `fuse` visits these nodes or their copies, in this order. Only the last node of a sum is rewritten.
    is_inner = iter([_continues(read_by[node.outputs[0]], node) for node in graph.nodes() if _is_sum(node.outputs[0])])

    def stack(node: Node, is_private: IsPrivate) -> Value | None:
        return _stacked_sum(node, is_private) if _is_sum(node.outputs[0]) and not next(is_inner) else None

    return fuse(graph, stack)


def _is_small(value: Value) -> bool:
    return value.is_float and 0 < (static_size(value.type.shape) or 0) <= _LARGEST_TERM


def _is_sum(value: Value) -> bool:
    return made_by(value, "Add", "Sum") is not None and _is_small(value)


def _continues(its_readers: Sequence[Node | None], node: Node) -> bool:
    reader = its_readers[0] if len(its_readers) == 1 else None
    return reader is not None and _is_sum(reader.outputs[0]) and same_shape(reader.outputs[0], node.outputs[0])


def _form(value: Value, is_private: IsPrivate) -> Hashable:
    """Equal for values that one node can compute together; None for those it cannot."""
    node = made_by(value, *_STACKABLE)
    if node is None or not is_private(value) or not all(map(_is_small, (value, *node.inputs))):
        return None
    if node.kind == "MatMul" and min(operand.rank for operand in node.inputs) < 2:
        return None
    return node.kind, tuple(sorted(node.attrs.items())), tuple(operand.type for operand in node.inputs)


def _stacked_sum(node: Node, is_private: IsPrivate) -> Value | None:
    y, pending = node.outputs[0], list(node.inputs)
    groups: dict[Hashable, list[Value]] = defaultdict(list)
    while pending:
        term = pending.pop()
        if term.node is not None and _is_sum(term) and is_private(term) and same_shape(term, y):
            pending.extend(term.node.inputs)
        else:
            groups[_form(term, is_private)].insert(0, term)
    alike = [
        terms
        for form, terms in groups.items()
        if form is not None and len(terms) >= _FEWEST_TERMS and _all_differ(terms)
    ]
    if not alike:
        return None
    parts = [term for terms in groups.values() if terms not in alike for term in terms]
    parts += [reduce_sum(_stack(terms, terms[0].rank, is_private, _DEEPEST_TERM), [0]) for terms in alike]
    return sum(parts[1:], parts[0])


def _all_differ(terms: Sequence[Value]) -> bool:
    """The terms must differ somewhere, or nothing would give the stack its new axis."""
    return len({term.node.inputs for term in terms if term.node}) == len(terms)


def _stack(values: Sequence[Value], rank: int, is_private: IsPrivate, depth: int) -> Value:
    """The values along a new first axis, before `rank` others; a value that all share is left to broadcast."""
    first = values[0]
    if all(value is first for value in values):
        return first
    nodes = [value.node for value in values if value.node is not None]
    forms = {_form(value, is_private) for value in values}
    if depth and len(forms) == 1 and None not in forms and _all_differ(values):
        with building(origin=nodes[0].origin):
            columns = zip(*(node.inputs for node in nodes), strict=True)
            operands = [_stack(column, rank, is_private, depth - 1) for column in columns]
            return getattr(op, nodes[0].op_type)(*operands, **nodes[0].attrs)
    rows = values if first.rank else [reshape(value, [1]) for value in values]
    return reshape(op.Concat(*rows, axis=0), [len(values), *[1] * (rank - first.rank), *first.shape])
