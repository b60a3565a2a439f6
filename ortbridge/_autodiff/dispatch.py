"""Finding one node's lowering and gradient rule, calling them, and checking what they return."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from onnx import TensorProto

from .._ir.attributes import schema_of
from .._ir.dims import contradict, describe
from .._ir.graph import Node, Value, building
from .._ir.rewriting import adopt
from .._ir.tensors import cast, sum_to
from .._ir.types import FLOAT, UNDEFINED, dtype_name
from .._tracing.expansions.registry import keyword_arguments
from .._tracing.tracer import function_body
from .._tracing.user_rules import REGISTERED
from ..errors import ModelError, OrtBridgeError
from .cotangents import cotangent_type
from .registry import LOWERINGS, NOT_DIFFERENTIABLE, RULES, ZERO_DERIVATIVE, NotDifferentiableError, Rule

_QUANTISED = frozenset({TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16})


def lower(node: Node, active: list[bool]) -> list[Value] | None:
    """The node's outputs, restated for differentiation by its lowering or its ONNX function; None to keep it."""
    key = (node.domain, node.op_type)
    lowering = LOWERINGS.get(key)
    if node.rule or (not lowering and (key in RULES or key in ZERO_DERIVATIVE or key in NOT_DIFFERENTIABLE)):
        return None
    with building(origin=node.origin), _refusing_invalid(node):
        if not lowering:
            result = function_body(node)
        elif lowering.takes_node:
            result = lowering.function(node, active)
        else:
            result = lowering.function(*node.inputs, **_keywords(lowering, node))
        return None if result is None else adopt(node, [result] if isinstance(result, Value) else result)


def apply_rule(node: Node, arriving: list[Value | None], wanted: list[bool]) -> list[tuple[Value, Value]]:
    """The wanted inputs whose gradients are not zero, each with its gradient."""
    if (rule := _rule_of(node)) is None:
        return []
    with _refusing_invalid(node):
        results = rule.function(node, arriving, wanted) if rule.takes_node else _call(rule, node, arriving, wanted)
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


def _rule_of(node: Node) -> Rule | None:
    key = (node.domain, node.op_type)
    if node.rule:
        return Rule(node.rule, broadcasts=True)
    if key in ZERO_DERIVATIVE:
        return None
    if key in NOT_DIFFERENTIABLE:
        raise NotDifferentiableError(NOT_DIFFERENTIABLE[key])
    if key not in RULES and key not in REGISTERED:
        raise NotImplementedError("it has no gradient rule")
    # A node that we made keeps its true derivative, and takes the user's only where we have none.
    return RULES.get(key) or Rule(REGISTERED[key], broadcasts=True)


def _call(rule: Rule, node: Node, arriving: list[Value | None], wanted: Sequence[bool]) -> Any:
    schema = schema_of(node.op_type, node.domain)
    several = len(arriving) > 1 or (schema is not None and schema.outputs[-1] > 1)
    inputs, outputs = node.inputs[: len(node.inputs) - node.captures], node.outputs
    if any(is_wanted and value.dtype in _QUANTISED for value, is_wanted in zip(inputs, wanted, strict=False)):
        # Rules are written for floats, and see quantised integers as such.
        inputs, outputs = tuple(map(_as_float, inputs)), tuple(map(_as_float, outputs))
    g, y = (tuple(arriving), outputs) if several else (arriving[0], outputs[0])
    return rule.function(g, y, *inputs, **_keywords(rule, node))


@contextmanager
def _refusing_invalid(node: Node) -> Iterator[None]:
    """Our rules assume a valid node with known types. What a user's own rule raises is theirs to see."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        if isinstance(error, OrtBridgeError) or node.rule:
            raise
        raise NotImplementedError(f"its inputs or attributes are invalid or of unknown type ({error!r})") from error


def _as_float(value: Any) -> Any:
    return cast(value, FLOAT) if value is not None and value.is_tensor and value.dtype in _QUANTISED else value


def _keywords(rule: Rule, node: Node) -> dict[str, Any]:
    schema = schema_of(node.op_type, node.domain)
    return keyword_arguments(rule.function, node.attrs, schema.defaults if schema else {}, len(node.outputs))


def _fitted(gradient: Any, node: Node, index: int, broadcasts: bool) -> Value:
    """A rule's result for one input, with broadcasting undone and its type checked."""
    value = node.inputs[index]
    expected = cotangent_type(value)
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
