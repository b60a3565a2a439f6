"""Mathematical functions of one input."""

from __future__ import annotations

import math

from ..._ir.builder import op
from ..._ir.graph import Value
from ..._ir.types import DOUBLE
from ..registry import gradient


@gradient("Neg")
def neg(g: Value, y: Value, x: Value) -> Value:
    return -g


@gradient("Abs")
def abs_(g: Value, y: Value, x: Value) -> Value:
    return g * op.Sign(x)


@gradient("Reciprocal")
def reciprocal(g: Value, y: Value, x: Value) -> Value:
    return -g * (y * y)


@gradient("Sqrt")
def sqrt(g: Value, y: Value, x: Value) -> Value:
    return g / (y + y)


@gradient("Exp")
def exp(g: Value, y: Value, x: Value) -> Value:
    return g * y


@gradient("Log")
def log(g: Value, y: Value, x: Value) -> Value:
    return g / x


@gradient("Erf")
def erf(g: Value, y: Value, x: Value) -> Value:
    return g * (op.Exp(-(x * x)) * (2 / math.sqrt(math.pi)))


@gradient("Sin")
def sin(g: Value, y: Value, x: Value) -> Value:
    # Older runtimes have a float64 Sin but no such Cos.
    return g * (op.Sin(x + math.pi / 2) if x.dtype == DOUBLE else op.Cos(x))


@gradient("Cos")
def cos(g: Value, y: Value, x: Value) -> Value:
    return -g * op.Sin(x)


@gradient("Tan")
def tan(g: Value, y: Value, x: Value) -> Value:
    return g * (1 + y * y)


@gradient("Asin")
def asin(g: Value, y: Value, x: Value) -> Value:
    return g / op.Sqrt(1 - x * x)


@gradient("Acos")
def acos(g: Value, y: Value, x: Value) -> Value:
    return -g / op.Sqrt(1 - x * x)


@gradient("Atan")
def atan(g: Value, y: Value, x: Value) -> Value:
    return g / (1 + x * x)


@gradient("Sinh")
def sinh(g: Value, y: Value, x: Value) -> Value:
    return g * op.Cosh(x)


@gradient("Cosh")
def cosh(g: Value, y: Value, x: Value) -> Value:
    return g * op.Sinh(x)


@gradient("Tanh")
def tanh(g: Value, y: Value, x: Value) -> Value:
    return g * (1 - y * y)


@gradient("Asinh")
def asinh(g: Value, y: Value, x: Value) -> Value:
    return g / op.Sqrt(x * x + 1)


@gradient("Acosh")
def acosh(g: Value, y: Value, x: Value) -> Value:
    return g / op.Sqrt(x * x - 1)


@gradient("Atanh")
def atanh(g: Value, y: Value, x: Value) -> Value:
    return g / (1 - x * x)
