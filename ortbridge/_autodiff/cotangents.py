"""The gradient of a value: its type, its zero, and the sum of two.

A sequence's gradient is a sequence with the same length and shapes, and an optional's is an optional that
is empty when it is.
"""

from __future__ import annotations

from collections.abc import Callable

from .._ir import control
from .._ir.builder import literal, op
from .._ir.containers import is_optional, unwrapped
from .._ir.graph import Graph, Value
from .._ir.tensors import cast, keep_where, wrap_indices, zeros_like
from .._ir.types import BFLOAT16, FLOAT, UNDEFINED, Type, type_to_proto


class _Zeros(Graph):
    """The body of a Loop that makes a sequence of zeros, which `add` need not read."""


def cotangent_type(value: Value) -> Type:
    """That of the value, but float32 for quantised integers."""
    return value.type if value.is_float or value.dtype == UNDEFINED else value.type._replace(dtype=FLOAT)


def zero(value: Value) -> Value:
    if value.is_tensor:
        return zeros_like(value, cotangent_type(value).dtype)
    if value.type.containers == ("optional",):
        # Not from a constant: onnxruntime 1.19 fails when it folds an Optional.
        return _elementwise(lambda x: keep_where(literal(False), cast(x, cotangent_type(x).dtype)), value)
    zeros = _elementwise(zero, value)
    if (node := zeros.node) is None or node.kind != "Loop":
        return zeros
    body = node.attrs["body"]
    return node.copy(node.inputs, {"body": _Zeros(body.inputs, body.outputs)}).outputs[0]


def or_zero(gradient: Value | None, value: Value) -> Value:
    return zero(value) if gradient is None else gradient


def only_at(sequence: Value, position: Value, gradient: Value) -> Value:
    """The gradient of a sequence of which one element is used."""
    return _replaced(zero(sequence), wrap_indices(position, op.SequenceLength(sequence)), gradient)


def add(a: Value, b: Value) -> Value:
    if a.is_tensor:
        # The CPU provider can move and cast bfloat16, but not add it.
        return cast(cast(a, FLOAT) + cast(b, FLOAT), BFLOAT16) if a.dtype == BFLOAT16 else a + b
    for total, term in ((a, b), (b, a)):
        # Reading each of n elements then costs n additions, not n * n.
        if (single := _single_element(term)) is not None:
            position, gradient = single
            return _replaced(total, position, op.SequenceAt(total, position) + gradient)
    return _elementwise(add, a, b)


def _replaced(sequence: Value, position: Value, element: Value) -> Value:
    return op.SequenceInsert(op.SequenceErase(sequence, position), element, position)


def _single_element(gradient: Value) -> tuple[Value, Value] | None:
    """The position and the element, if `only_at` made this gradient."""
    insert = gradient.node
    if insert is None or insert.kind != "SequenceInsert" or len(insert.inputs) != 3:
        return None
    rest, element, position = insert.inputs
    if rest.node is None or rest.node.kind != "SequenceErase" or rest.node.inputs[-1] is not position:
        return None
    source = rest.node.inputs[0].node
    return (position, element) if source is not None and isinstance(source.attrs.get("body"), _Zeros) else None


def _elementwise(function: Callable[..., Value], *containers: Value) -> Value:
    """A gradient for the first container, made by applying `function` to the contents of all."""
    first, type_ = containers[0], cotangent_type(containers[0])
    if is_optional(first):
        return control.cond(
            op.OptionalHasElement(first),
            lambda: [op.Optional(function(*map(op.OptionalGetElement, containers)))],
            lambda: [op.Optional(type=type_to_proto(unwrapped(type_), symbols=False))],
        )[0]
    if type_.containers != ("sequence",):
        raise NotImplementedError("gradients of maps are not implemented")

    def append(index: Value, _: Value, done: list[Value]) -> tuple[None, list[Value], list[Value]]:
        element = function(*(op.SequenceAt(sequence, index) for sequence in containers))
        return None, [op.SequenceInsert(done[0], element)], []

    return control.loop(op.SequenceLength(first), None, [op.SequenceEmpty(dtype=type_.dtype)], append)[0][0]
