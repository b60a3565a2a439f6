"""The reverse sweep. It knows no operator."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from onnx import TensorProto

from .._graph.attributes import schema_of
from .._graph.dims import contradict, describe
from .._graph.expansions.registry import keyword_arguments
from .._graph.ir import Graph, Node, Origin, Value, building, next_serial, ordered_nodes, placeholder
from .._graph.rewriting import adopt, assume_shape
from .._graph.tensors import cast, sum_to
from .._graph.tracing import function_body
from .._graph.types import FLOAT, UNDEFINED, dtype_name
from ..errors import ModelError, OrtBridgeError
from . import cotangents
from .refusals import Blocked, Blocker
from .registry import (
    LOWERINGS,
    NOT_DIFFERENTIABLE,
    QUANTISERS,
    RULES,
    USER_RULES,
    ZERO_DERIVATIVE,
    NotDifferentiableError,
    Rule,
)

Gradients = Sequence[Value | None]
Pullback = Callable[[Gradients], list[Value | None]]

# What these types hold is counted or chosen, never quantised.
_DISCRETE = frozenset({TensorProto.BOOL, TensorProto.INT64, TensorProto.UINT64, TensorProto.STRING})
# Rounding to float8 and below is quantising too, whichever operator does it.
_NARROW_FLOATS = frozenset(n for name, n in TensorProto.DataType.items() if re.match(r"FLOAT\dE", name))
_QUANTISED = frozenset({TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16})


def vjp(of: Sequence[Value], wrt: Sequence[Value], *, also: Sequence[Value] = ()) -> tuple[list[Value], Pullback]:
    """Prepare to differentiate `of` with respect to `wrt`.

    Lowering may restate the forward pass, so use the returned values in place of `[*of, *also]`. The
    pullback takes a gradient for each of `of` and gives one for each of `wrt`; None is zero in both. It
    raises `Blocked`, listing every node that a gradient cannot pass.
    """
    from . import rules  # noqa: F401 (registers them; they import this module)

    sweep = _Sweep(of, wrt, also)
    return [sweep.current(value) for value in (*of, *also)], sweep.pull_back


def carries_gradient(value: Value) -> bool:
    return value.is_float or value.dtype == UNDEFINED


def active_outputs(node: Node, active: Container[Value]) -> list[Value]:
    """The outputs of a node that a gradient may reach the `active` values from."""
    inputs = [value for value in node.inputs if value in active]
    if not inputs:
        return []
    quantised = (node.domain, node.op_type) in QUANTISERS or not all(map(carries_gradient, inputs))
    quantised = quantised or any(map(_quantises, node.subgraphs))
    return [
        value
        for value in node.outputs
        if carries_gradient(value) or value.dtype in _NARROW_FLOATS or (quantised and value.dtype not in _DISCRETE)
    ]


class _Sweep:
    def __init__(self, of: Sequence[Value], wrt: Sequence[Value], also: Sequence[Value]) -> None:
        self._of, self._wrt = of, wrt
        self._replaced: dict[Value, Value] = {}
        self._active = set(wrt)
        self._tape: list[Node] = []
        self._failures: dict[Node, Exception] = {}
        oldest = min(((v.node or v).serial for v in wrt), default=next_serial()) - 1
        needed, targets = set(ordered_nodes(of, after=oldest)), set(wrt)
        for node in ordered_nodes([*of, *also], after=oldest):
            self._visit(node, node in needed)
            self._active.update(self.current(value) for value in node.outputs if value in targets)

    def current(self, value: Any) -> Any:
        return self._replaced.get(value, value)

    def _visit(self, original: Node, is_needed: bool) -> None:
        """Move a node onto the lowered values, and if a gradient may pass through it, lower and record it."""
        node = original
        if any(value in self._replaced for value in node.inputs):
            node = node.copy([self.current(value) for value in node.inputs])
            self._replaced.update(zip(original.outputs, node.outputs, strict=True))
        if not is_needed or not (outputs := active_outputs(node, self._active)):
            return
        start = next_serial()
        lowered = self._lower(node)
        if lowered is None:
            self._active.update(outputs)
            self._tape.append(node)
            return
        for inner in ordered_nodes(lowered, after=start):
            self._visit(inner, True)
        self._replaced.update(zip(original.outputs, map(self.current, lowered), strict=True))

    def _lower(self, node: Node) -> list[Value] | None:
        key = (node.domain, node.op_type)
        if _users_rule(node):
            return None
        try:
            with building(origin=node.origin), _refusing_invalid(node):
                if (lowering := LOWERINGS.get(key)) and lowering.takes_node:
                    result = lowering.function(node, [value in self._active for value in node.inputs])
                elif lowering:
                    result = lowering.function(*node.inputs, **_keywords(lowering, node))
                elif key in RULES or key in ZERO_DERIVATIVE or key in NOT_DIFFERENTIABLE:
                    result = None
                else:
                    result = function_body(node)
                if result is not None:
                    return adopt(node, [result] if isinstance(result, Value) else result)
        except (NotImplementedError, NotDifferentiableError, Blocked) as error:
            self._failures[node] = error
        return None

    def pull_back(self, gradients: Gradients) -> list[Value | None]:
        found: dict[Value, Value] = {}
        blockers: list[Blocker] = []

        def accumulate(value: Value, gradient: Value) -> None:
            gradient = assume_shape(gradient, value.type.shape)
            found[value] = cotangents.add(found[value], gradient) if value in found else gradient

        for value, gradient in zip(map(self.current, self._of), gradients, strict=True):
            if gradient is not None and value in self._active:
                accumulate(value, gradient)
        for node in reversed(self._tape):
            arriving = [found.get(value) for value in node.outputs]
            if all(gradient is None for gradient in arriving):
                continue
            origin = node.origin or Origin(node.op_type, node.op_type)
            with building(origin=origin._replace(direction="backward") if origin.direction == "forward" else origin):
                try:
                    with _refusing_invalid(node):
                        for value, gradient in self._apply_rule(node, arriving):
                            accumulate(value, gradient)
                except (NotImplementedError, NotDifferentiableError, Blocked) as error:
                    blockers += reversed(Blocker.explain(node, origin, error))
                    # Stand-ins let the sweep go on to find the blockers further up.
                    for value in filter(self._active.__contains__, node.inputs):
                        found[value] = placeholder(cotangents.cotangent_type(value))
        if blockers:
            raise Blocked(blockers[::-1])
        return [found.get(self.current(value)) for value in self._wrt]

    def _apply_rule(self, node: Node, arriving: list[Value | None]) -> list[tuple[Value, Value]]:
        key = (node.domain, node.op_type)
        if node in self._failures:
            raise self._failures[node]
        if (rule := _users_rule(node)) is None:
            if key in ZERO_DERIVATIVE:
                return []
            if key in NOT_DIFFERENTIABLE:
                raise NotDifferentiableError(NOT_DIFFERENTIABLE[key])
            if (rule := RULES.get(key) or USER_RULES.get(key)) is None:
                raise NotImplementedError("it has no gradient rule")
        wanted = [value in self._active for value in node.inputs]
        if rule.takes_node:
            results = rule.function(node, arriving, wanted)
        else:
            schema = schema_of(node.op_type, node.domain)
            several = len(arriving) > 1 or (schema is not None and schema.max_outputs > 1)
            inputs, outputs = node.inputs[: len(node.inputs) - node.captures], node.outputs
            if any(value in self._active and value.dtype in _QUANTISED for value in inputs):
                # Rules are written for floats, and see quantised integers as such.
                inputs, outputs = tuple(map(_as_float, inputs)), tuple(map(_as_float, outputs))
            g, y = (tuple(arriving), outputs) if several else (arriving[0], outputs[0])
            results = rule.function(g, y, *inputs, **_keywords(rule, node))
        results = results if isinstance(results, tuple | list) else [results]
        pairs = []
        for index, value in enumerate(node.inputs):
            if not wanted[index]:
                continue
            if index >= len(results):
                is_inner = index >= len(node.inputs) - node.captures
                which = f"{value.name!r}, which it reads inside" if is_inner else f"input {index}"
                raise NotImplementedError(f"its rule gives no gradient for {which}")
            gradient = results[index]() if callable(results[index]) else results[index]
            if gradient is not None:
                pairs.append((value, _fitted(gradient, node, index, rule.broadcasts)))
        return pairs


def _users_rule(node: Node) -> Rule | None:
    """Nodes that we made, to restate another operator or its gradient, keep their true derivatives."""
    origin = node.origin
    # The nodes of a SequenceMap's body all have the SequenceMap as their origin.
    is_theirs = origin is not None and origin.direction == "forward" and origin.op_type in (node.op_type, "SequenceMap")
    return USER_RULES.get((node.domain, node.op_type)) if is_theirs else None


@contextmanager
def _refusing_invalid(node: Node) -> Iterator[None]:
    """Our rules assume a valid node with known types. What a user's own rule raises is theirs to see."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        if isinstance(error, OrtBridgeError) or _users_rule(node):
            raise
        raise NotImplementedError(f"its inputs or attributes are invalid or of unknown type ({error!r})") from error


def _as_float(value: Any) -> Any:
    return cast(value, FLOAT) if value is not None and value.is_tensor and value.dtype in _QUANTISED else value


def _quantises(graph: Graph) -> bool:
    return any(
        (node.domain, node.op_type) in QUANTISERS or any(map(_quantises, node.subgraphs)) for node in graph.nodes()
    )


def _keywords(rule: Rule, node: Node) -> dict[str, Any]:
    schema = schema_of(node.op_type, node.domain)
    return keyword_arguments(rule.function, node.attrs, schema.defaults if schema else {}, len(node.outputs))


def _fitted(gradient: Any, node: Node, index: int, broadcasts: bool) -> Value:
    """A rule's result for one input, with broadcasting undone and its type checked."""
    value = node.inputs[index]
    expected = cotangents.cotangent_type(value)
    problem = f"the gradient rule of {node.kind!r} returned, for input {index},"
    if not isinstance(gradient, Value):
        raise ModelError(f"{problem} {type(gradient).__name__} in place of a graph value")
    if UNDEFINED not in (gradient.dtype, expected.dtype) and gradient.dtype != expected.dtype:
        raise ModelError(f"{problem} {dtype_name(gradient.dtype)} in place of {dtype_name(expected.dtype)}")
    shape = gradient.type.shape
    too_few_axes = shape is not None and expected.shape is not None and len(shape) < len(expected.shape)
    if broadcasts and value.is_tensor and not too_few_axes:
        gradient = sum_to(gradient, value)
    if contradict(gradient.type.shape, expected.shape):
        raise ModelError(f"{problem} shape {describe(shape)} in place of {describe(expected.shape)}")
    return gradient
