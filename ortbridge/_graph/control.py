"""If, Loop and Scan, built by calling Python functions. Bodies may read any outer value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .builder import literal
from .dims import Shape, common_shape, forget_symbols, fresh_dim
from .ir import Graph, Node, Value, next_serial, ordered_nodes, placeholder
from .rewriting import replay
from .tensors import reshape, scalar
from .types import BOOL, INT64, Type

_Values = Sequence[Value]


def _close(traces: Sequence[tuple[_Values, _Values]], start: int) -> tuple[list[Graph], list[Value]]:
    """Turn (parameters, results) into closed graphs; values older than `start` become captures."""
    bodies = [ordered_nodes(results, after=start) for _, results in traces]
    read = [value for nodes in bodies for node in nodes for value in node.operands]
    read += [value for _, results in traces for value in results]
    captures = list(dict.fromkeys(value for value in read if value.serial < start and value.data is None))
    graphs = []
    for (parameters, results), nodes in zip(traces, bodies, strict=True):
        inner = [placeholder(value.type) for value in captures]
        mapping = dict(zip(captures, inner, strict=True))
        replay(nodes, mapping)
        graphs.append(Graph([*parameters, *inner], [mapping.get(value, value) for value in results]))
    return graphs, captures


def cond(condition: Value, then: Callable[[], _Values], otherwise: Callable[[], _Values]) -> list[Value]:
    if condition.data is not None:
        return list(then() if condition.data.all() else otherwise())
    start = next_serial()
    (first, second), captures = _close([((), then()), ((), otherwise())], start)
    types = [
        a.type.with_shape(common_shape(a.type.shape, b.type.shape))
        for a, b in zip(first.outputs, second.outputs, strict=True)
    ]
    attrs = {"then_branch": first, "else_branch": second}
    return list(Node("If", [condition, *captures], attrs, types, captures=len(captures)).outputs)


def _trace_recurrence(
    initial: _Values, trace: Callable[[list[Value]], tuple[_Values, _Values]], offset: int
) -> tuple[Graph, list[Value], list[Type]]:
    """Trace a body until the types of its carried values hold in every iteration."""
    types = [value.type for value in initial]
    while True:
        start = next_serial()
        parameters, results = trace([placeholder(type_) for type_ in types])
        widened = [
            type_.with_shape(_widen(type_.shape, first.type.shape, result.type.shape))
            for type_, first, result in zip(types, initial, results[offset:], strict=False)
        ]
        if widened == types:
            (body,), captures = _close([(parameters, results)], start)
            finals = [
                result.type.with_shape(common_shape(type_.shape, first.type.shape))
                for type_, first, result in zip(types, initial, results[offset:], strict=False)
            ]
            return body, captures, finals
        types = widened


def _widen(assumed: Shape | None, initial: Shape | None, result: Shape | None) -> Shape | None:
    if assumed is None or initial is None or result is None or len(result) != len(assumed):
        return None
    return tuple(
        fresh_dim() if dim == first and dim != last else dim
        for dim, first, last in zip(assumed, initial, result, strict=True)
    )


def _stacked(value: Value, length: Any, axis: int = 0) -> Type:
    shape = forget_symbols(value.type.shape)
    if shape is None:
        return value.type
    axis %= len(shape) + 1
    return value.type.with_shape((*shape[:axis], length, *shape[axis:]))


def loop(
    trips: Any,
    condition: Value | None,
    initial: _Values,
    body: Callable[[Value, Value, list[Value]], tuple[Value | None, _Values, _Values]],
) -> tuple[list[Value], list[Value]]:
    """`body(iteration, condition, carried)` returns (go on, or None for yes; carried; values to stack).

    Returns the final carried values and the stacks.
    """

    def trace(carried: list[Value]) -> tuple[_Values, _Values]:
        iteration, going = placeholder(Type(INT64, ())), placeholder(Type(BOOL, ()))
        go_on, updated, stacked = body(iteration, going, carried)
        return [iteration, going, *carried], [going if go_on is None else reshape(go_on, []), *updated, *stacked]

    limit = None if trips is None else scalar(trips)
    first = literal(True) if condition is None else reshape(condition, [])
    graph, captures, types = _trace_recurrence(initial, trace, offset=1)
    length = fresh_dim()
    types += [_stacked(value, length) for value in graph.outputs[1 + len(initial) :]]
    node = Node("Loop", [limit, first, *initial, *captures], {"body": graph}, types, captures=len(captures))
    return list(node.outputs[: len(initial)]), list(node.outputs[len(initial) :])


def scan(
    initial: _Values,
    sequences: _Values,
    body: Callable[[list[Value], list[Value]], tuple[_Values, _Values]],
    **attrs: Any,
) -> tuple[list[Value], list[Value]]:
    """`body(carried, slices)` returns (carried, values to stack). The runtime fails on zero slices.

    `attrs` are Scan's axes and directions. Returns the final carried values and the stacks.
    """
    slice_types, length = [], fresh_dim()
    for value, axis in zip(sequences, attrs.get("scan_input_axes") or [0] * len(sequences), strict=True):
        shape = None if value.type.shape is None else list(value.shape)
        if shape is not None:
            length = shape.pop(axis)  # type: ignore[assignment]
        slice_types.append(value.type.with_shape(None if shape is None else tuple(shape)))

    def trace(carried: list[Value]) -> tuple[_Values, _Values]:
        slices = [placeholder(type_) for type_ in slice_types]
        updated, stacked = body(carried, slices)
        return [*carried, *slices], [*updated, *stacked]

    graph, captures, _ = _trace_recurrence(initial, trace, offset=0)
    stacked = graph.outputs[len(initial) :]
    axes = attrs.get("scan_output_axes") or [0] * len(stacked)
    types = [value.type for value in initial]
    types += [_stacked(value, length, axis) for value, axis in zip(stacked, axes, strict=True)]
    attrs = {**attrs, "body": graph, "num_scan_inputs": len(sequences)}
    node = Node("Scan", [*initial, *sequences, *captures], attrs, types, captures=len(captures))
    return list(node.outputs[: len(initial)]), list(node.outputs[len(initial) :])
