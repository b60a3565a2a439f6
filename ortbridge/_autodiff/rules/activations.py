"""Activations and softmax. At a kink, each takes the side that torch takes."""

from __future__ import annotations

import math
from typing import Any

from ..._ir.builder import op
from ..._ir.graph import Value
from ..._ir.tensors import keep_where, reduce_sum
from ..registry import gradient


@gradient("Relu")
def relu(g: Value, y: Value, x: Value) -> Value:
    # A product with the mask would turn the infinite gradient of sqrt(relu(x)) into NaN.
    return keep_where(y > 0, g)


@gradient("LeakyRelu")
def leaky_relu(g: Value, y: Value, x: Value, *, alpha: float) -> Value:
    return op.Where(x > 0, g, g * alpha)


@gradient("PRelu", broadcasts=True)
def prelu(g: Value, y: Value, x: Value, slope: Value) -> Any:
    return lambda: op.Where(x > 0, g, g * slope), lambda: op.Where(x > 0, 0, g * x)


@gradient("ThresholdedRelu")
def thresholded_relu(g: Value, y: Value, x: Value, *, alpha: float) -> Value:
    return keep_where(x > alpha, g)


@gradient("Shrink")
def shrink(g: Value, y: Value, x: Value, *, bias: float, lambd: float) -> Value:
    return keep_where(op.Abs(x) > lambd, g)


@gradient("Elu")
def elu(g: Value, y: Value, x: Value, *, alpha: float) -> Value:
    return op.Where(x > 0, g, g * (y + alpha))


@gradient("Selu")
def selu(g: Value, y: Value, x: Value, *, alpha: float, gamma: float) -> Value:
    return g * op.Where(x > 0, gamma, y + alpha * gamma)


@gradient("Celu")
def celu(g: Value, y: Value, x: Value, *, alpha: float) -> Value:
    return op.Where(x > 0, g, g * (y / alpha + 1))


@gradient("Sigmoid")
def sigmoid(g: Value, y: Value, x: Value) -> Value:
    return g * (y - y * y)


@gradient("HardSigmoid")
def hard_sigmoid(g: Value, y: Value, x: Value, *, alpha: float, beta: float) -> Value:
    return keep_where((y > 0) & (y < 1), g * alpha)


@gradient("HardSwish")
def hard_swish(g: Value, y: Value, x: Value) -> Value:
    return keep_where(x > -3, op.Where(x < 3, g * (x / 3 + 0.5), g))


@gradient("Softplus")
def softplus(g: Value, y: Value, x: Value) -> Value:
    # The runtime's Sigmoid is accurate in absolute terms only, and log(softplus(x)) needs the far tail.
    return g * op.Exp(x - y)


@gradient("Softsign")
def softsign(g: Value, y: Value, x: Value) -> Value:
    denominator = op.Abs(x) + 1
    return g / (denominator * denominator)


@gradient("Gelu")
def gelu(g: Value, y: Value, x: Value, *, approximate: str) -> Value:
    if approximate == "tanh":
        scale, cubic = math.sqrt(2 / math.pi), 0.044715
        square = x * x
        t = op.Tanh(x * (square * (scale * cubic) + scale))
        return g * ((1 + t) * (0.5 + (1 - t) * x * (square * (1.5 * scale * cubic) + 0.5 * scale)))
    # Arranged for few passes: one factor is in the exponent, and a product that made g can take the other.
    u = x * math.sqrt(0.5)
    return g * 0.5 * (op.Erf(u) + 1 + u * op.Exp(math.log(2 / math.sqrt(math.pi)) - u * u))


def _is_blanked(g: Value) -> bool:
    """Whether a gradient comes from `Where(condition, something, y)`, which overwrites parts of `y`."""
    pending = [g]
    for _ in range(6):  # past the few casts and sums that may lie between
        nodes = [value.node for value in pending if value.node is not None]
        if any(node.kind == "Where" and node.inputs[1].data is not None for node in nodes):
            return True
        passing = [node for node in nodes if node.kind in ("Add", "Cast", "Identity", "Reshape", "ReduceSum")]
        pending = [value for node in passing for value in node.operands]
    return False


@gradient("Softmax")
def softmax(g: Value, y: Value, x: Value, *, axis: int) -> Value:
    if _is_blanked(g):
        # Attention blanks the NaN of a row that is wholly masked. That row must not poison the gradient.
        y = op.Where(op.IsNaN(y), 0, y)
    return y * (g - reduce_sum(g * y, [axis], keepdims=True))


@gradient("LogSoftmax")
def log_softmax(g: Value, y: Value, x: Value, *, axis: int) -> Value:
    return g - op.Exp(y) * reduce_sum(g, [axis], keepdims=True)
