"""If, Loop and Scan, built by calling Python functions. Bodies may read any outer value."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .builder import literal, op
from .containers import common_type, is_optional
from .dims import Dim, Shape, fresh_dim, symbols_in
from .graph import Graph, Node, Value, next_serial, ordered_nodes, placeholder
from .rewriting import assume_shape, replay
from .tensors import reshape, scalar
from .types import BOOL, INT64, Type

_Values = Sequence[Value]

# These cannot fail, so they may run before a Loop that turns out to make no trips.
_HARMLESS = frozenset({"Cast", "Identity", "Transpose"})


def _close(
    traces: Sequence[tuple[_Values, _Values]], start: int, may_hoist: Callable[[Node], bool] = lambda node: False
) -> tuple[list[Graph], list[Value]]:
    """Turn (parameters, results) into closed graphs, and list the outer values that they capture.

    Those are the values older than `start`, and what the nodes that `may_hoist` compute from them alone.
    """
    bodies, outer = [], {}
    for parameters, results in traces:
        local, nodes = set(parameters), []
        for node in ordered_nodes(results, after=start):
            if not may_hoist(node) or node.is_random or not local.isdisjoint(node.operands):
                local.update(node.outputs)
                nodes.append(node)
        read = [*(value for node in nodes for value in node.operands), *results]
        outer.update(dict.fromkeys(value for value in read if value not in local and value.data is None))
        bodies.append(nodes)
    captures, graphs = list(outer), []
    for (parameters, results), nodes in zip(traces, bodies, strict=True):
        inner = [placeholder(value.type) for value in captures]
        mapping = dict(zip(captures, inner, strict=True))
        replay(nodes, mapping)
        graphs.append(Graph([*parameters, *inner], [mapping.get(value, value) for value in results]))
    return graphs, captures


def closed(arguments: _Values, body: Callable[[list[Value]], _Values]) -> tuple[Graph, list[Value]]:
    """`body` as a graph of the arguments and then of the outer values that it reads, and those values."""
    start = next_serial()
    parameters = [placeholder(value.type) for value in arguments]
    (graph,), captures = _close([(parameters, body(parameters))], start)
    return graph, captures


def _optional_like(value: Value, peer: Value) -> Value:
    return op.Optional(value) if is_optional(peer) and not is_optional(value) else value


def cond(condition: Value, then: Callable[[], _Values], otherwise: Callable[[], _Values]) -> list[Value]:
    if condition.data is not None:
        return list(then() if condition.data.all() else otherwise())
    start = next_serial()
    pairs = list(zip(then(), otherwise(), strict=True))
    results = [_optional_like(a, b) for a, b in pairs], [_optional_like(b, a) for a, b in pairs]
    (first, second), captures = _close([((), results[0]), ((), results[1])], start)
    types = [common_type(a.type, b.type) for a, b in zip(first.outputs, second.outputs, strict=True)]
    attrs = {"then_branch": first, "else_branch": second}
    return list(Node("If", [condition, *captures], attrs, types, captures=len(captures)).outputs)


def steady_sizes(outer: Iterable[Value | None]) -> Callable[[Dim], bool]:
    """A test for sizes that are the same in every iteration of a body that is given the `outer` values."""
    known = {s for value in outer if value is not None for dim in value.type.shape or () for s in symbols_in(dim)}
    return lambda dim: symbols_in(dim) <= known


def stacked_type(value: Value, length: Dim, keeps: Callable[[Dim], bool], axis: int = 0) -> Type:
    """The type of a stack of `value`. Only the sizes that `keeps` accepts mean anything outside the body."""
    if value.type.shape is None:
        return value.type
    shape = [dim if keeps(dim) else fresh_dim() for dim in value.shape]
    shape.insert(axis % (len(shape) + 1), length)
    return value.type.with_shape(tuple(shape))


def _widen(assumed: Type, initial: Type, result: Type) -> Type:
    """The type of a carried value, given up where an iteration does not preserve it."""
    if assumed.containers:
        return common_type(assumed, result)
    if assumed.shape is None or initial.shape is None or result.shape is None:
        return assumed.with_shape(None)
    if len(result.shape) != len(assumed.shape):
        return assumed.with_shape(None)
    sizes = zip(assumed.shape, initial.shape, result.shape, strict=True)
    return assumed.with_shape(tuple(fresh_dim() if dim == first and dim != last else dim for dim, first, last in sizes))


def loop(
    trips: Any,
    condition: Value | None,
    initial: _Values,
    body: Callable[[Value, Value, list[Value]], tuple[Value | None, _Values, _Values]],
) -> tuple[list[Value], list[Value]]:
    """`body(iteration, condition, carried)` returns (go on, or None for yes; carried; values to stack).

    Returns the final carried values and the stacks. `body` is called until its types hold in every iteration.
    """
    limit = None if trips is None else scalar(trips)
    first = literal(True) if condition is None else reshape(condition, [])
    types = [value.type for value in initial]
    while True:
        start = next_serial()
        iteration, going = placeholder(Type(INT64, ())), placeholder(Type(BOOL, ()))
        carried = [placeholder(type_) for type_ in types]
        go_on, updated, stacked = body(iteration, going, list(carried))
        if any(is_optional(new) and not is_optional(old) for old, new in zip(initial, updated, strict=True)):
            initial = list(map(_optional_like, initial, updated))
            types = [value.type for value in initial]
            continue
        widened = [_widen(type_, old.type, new.type) for type_, old, new in zip(types, initial, updated, strict=True)]
        if widened == types:
            break
        types = widened
    results = [going if go_on is None else reshape(go_on, []), *map(_optional_like, updated, initial), *stacked]
    (graph,), captures = _close([([iteration, going, *carried], results)], start, lambda node: node.kind in _HARMLESS)
    types = [common_type(type_, value.type) for type_, value in zip(types, initial, strict=True)]
    # After no trips, the runtime gives a stack the size 0 along every axis that is not static.
    length = fresh_dim()
    types += [stacked_type(value, length, steady_sizes([])) for value in stacked]
    node = Node("Loop", [limit, first, *initial, *captures], {"body": graph}, types, captures=len(captures))
    finals = [
        op.OptionalGetElement(final) if is_optional(final) and not is_optional(new) else final
        for final, new in zip(node.outputs, updated, strict=False)
    ]
    return finals, list(node.outputs[len(initial) :])


def scan(
    initial: _Values,
    sequences: _Values,
    body: Callable[[list[Value], list[Value]], tuple[_Values, _Values]],
    **attrs: Any,
) -> tuple[list[Value], list[Value]]:
    """`body(carried, slices)` returns (carried, values to stack). The runtime fails on zero slices.

    `attrs` are Scan's axes and directions. Carried values keep their shapes. What does not depend on the
    body's arguments is computed once, before the Scan. Returns the final carried values and the stacks.
    """
    start, lengths, slices = next_serial(), [], []
    for value, axis in zip(sequences, attrs.get("scan_input_axes") or [0] * len(sequences), strict=True):
        shape: Shape | None = value.type.shape
        if shape is not None:
            axis = range(len(shape))[axis]
            lengths.append(shape[axis])
            shape = shape[:axis] + shape[axis + 1 :]
        slices.append(placeholder(value.type.with_shape(shape)))
    carried = [placeholder(value.type) for value in initial]
    updated, stacked = body(list(carried), list(slices))
    updated = [assume_shape(new, old.type.shape) for old, new in zip(initial, updated, strict=True)]
    (graph,), captures = _close([([*carried, *slices], [*updated, *stacked])], start, lambda node: not node.domain)
    inputs = [*initial, *sequences, *captures]
    length = min(lengths, key=lambda size: not isinstance(size, int), default=fresh_dim())
    axes = attrs.get("scan_output_axes") or [0] * len(stacked)
    types = [value.type for value in initial]
    types += [stacked_type(v, length, steady_sizes(inputs), axis) for v, axis in zip(stacked, axes, strict=True)]
    attrs = {name: value for name, value in attrs.items() if value}
    node = Node(
        "Scan", inputs, {**attrs, "body": graph, "num_scan_inputs": len(sequences)}, types, captures=len(captures)
    )
    return list(node.outputs[: len(initial)]), list(node.outputs[len(initial) :])
