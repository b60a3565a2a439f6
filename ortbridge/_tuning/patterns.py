"""Recognising LayerNormalization and Gelu where an exporter wrote them out.

The forward pass then runs one kernel, and the gradient needs one saved tensor in place of several.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache

import numpy as np

from .._ir.builder import literal, op
from .._ir.graph import LOWEST_WORKING_OPSET, Graph, Node, Value, building, placeholder
from .._ir.tensors import same_shape
from .._ir.types import FLOAT, Type
from .._runtime.session import Session
from .._runtime.target import Target
from .matching import IsPrivate, fuse, made_by, match, number, scaled

_CENTRED = ("as", "centred", ("Sub", "x", ("as", "mean", ("ReduceMean", "x", "axis"))))
_VARIANCE = ("as", "variance", ("ReduceMean", ("Mul", "centred", "centred"), "its axis"))
_CUBES = [("Pow", "x", 3), ("Mul", "x", ("Mul", "x", "x"))]


def recognise_patterns(graph: Graph, target: Target) -> Graph:
    return fuse(graph, _recognised)


def _recognised(node: Node, is_private: IsPrivate) -> Value | None:
    y = node.outputs[0]
    if node.kind not in ("Add", "Mul", "Div") or y.dtype != FLOAT or y.type.shape is None:
        return None
    for recognise in (_normalisation, _affine_part, _gelu):
        if (replacement := recognise(node, is_private)) is not None:
            return replacement
    return None


def _either_way(value: Value, kind: str) -> Iterator[tuple[Value, Value]]:
    if node := made_by(value, kind):
        yield node.inputs[0], node.inputs[1]
        yield node.inputs[1], node.inputs[0]


def _is_close(value: float | None, expected: float) -> bool:
    return value is not None and math.isclose(value, expected, rel_tol=3e-7)


def _is_over_last_axis(mean: Value) -> bool:
    assert mean.node is not None
    x, axis = mean.node.inputs
    return bool(x.type.shape and mean.node.attrs.get("keepdims", 1)) and number(axis) in (-1, x.rank - 1)


def _normalisation(node: Node, is_private: IsPrivate) -> Value | None:
    found = match(node.outputs[0], ("Div", _CENTRED, ("Sqrt", ("Add", _VARIANCE, "epsilon"))))
    if not found or not all(_is_over_last_axis(found[name]) for name in ("mean", "variance")):
        return None
    x, epsilon = found["x"], number(found["epsilon"])
    if not epsilon or not same_shape(x, node.outputs[0]) or not isinstance(x.shape[-1], int):
        return None
    source = x if _kernel_centres_first() else found["centred"]
    return op.LayerNormalization(source, literal(np.ones(x.shape[-1], np.float32)), epsilon=epsilon)


@cache
def _kernel_centres_first() -> bool:
    """Older runtimes take the variance as E[x²] - E[x]², which cancels to noise far from zero."""
    with building({"": LOWEST_WORKING_OPSET}):
        x = placeholder(Type(FLOAT, (1, 2)))
        session = Session(Graph([x], [op.LayerNormalization(x, [1, 1])]), Target(threads=1))
    (y,) = session.own.run(None, {session.input_names[0]: np.array([[1e5 - 1, 1e5 + 1]], np.float32)})
    return bool(np.allclose(y, [-1, 1], atol=1e-3))


def _affine_part(node: Node, is_private: IsPrivate) -> Value | None:
    """The scale and the bias that follow a normalisation which has none."""
    for normalised, row in _either_way(node.outputs[0], node.kind):
        norm = made_by(normalised, "LayerNormalization")
        if norm is None or len(norm.inputs) != 2 or len(norm.outputs) != 1 or not is_private(normalised):
            continue
        x, scale = norm.inputs
        if not same_shape(row, scale) or not same_shape(x, node.outputs[0]):
            continue
        if node.kind == "Add":
            return op.LayerNormalization(x, scale, row, **norm.attrs)
        if node.kind == "Mul" and scale.data is not None and (scale.data == 1).all():
            return op.LayerNormalization(x, row, **norm.attrs)
    return None


def _gelu(node: Node, is_private: IsPrivate) -> Value | None:
    """0.5 x (1 + erf(x / √2)) or its approximation with tanh, the factors in any order."""
    y = node.outputs[0]
    for pair, third in _either_way(y, "Mul"):
        for first, second in _either_way(pair, "Mul"):
            for x, half, gate in ((first, second, third), (third, second, first), (first, third, second)):
                if number(half) == 0.5 and same_shape(x, y) and (approximate := _gate_kind(gate, x)):
                    return op.Gelu(x, approximate=approximate)
    return None


def _gate_kind(gate: Value, x: Value) -> str | None:
    for curve, one in _either_way(gate, "Add"):
        node = made_by(curve, "Erf", "Tanh")
        if node is None or number(one) != 1 or (scaling := scaled(node.inputs[0])) is None:
            continue
        inner, factor = scaling
        if node.kind == "Erf" and inner is x and _is_close(factor, math.sqrt(0.5)):
            return "none"
        if node.kind == "Tanh" and _is_close(factor, math.sqrt(2 / math.pi)) and _is_cubic(inner, x):
            return "tanh"
    return None


def _is_cubic(value: Value, x: Value) -> bool:
    """x + 0.044715 x³"""
    for linear, term in _either_way(value, "Add"):
        if linear is x and (scaling := scaled(term)) and _is_close(scaling[1], 0.044715):
            return any((found := match(scaling[0], cube)) and found["x"] is x for cube in _CUBES)
    return False
