"""Elementwise operators of several inputs, and casts."""

from __future__ import annotations

from functools import reduce
from typing import Any

from ..._ir.builder import op
from ..._ir.graph import Value
from ..._ir.tensors import cast, cast_like, keep_where
from ..cotangents import cotangent_type
from ..registry import gradient, lowering, zero_derivative

zero_derivative("Ceil", "Floor", "Round", "Sign", "Hardmax", "EyeLike", "Shape", "Size")
zero_derivative("RandomNormalLike", "RandomUniformLike", "Bernoulli", "Multinomial")


@gradient("Identity")
def identity(g: Value, y: Value, x: Value) -> Any:
    return g


@gradient("Cast")
def cast_(g: Value, y: Value, x: Value, **_: Any) -> Any:
    return cast(g, cotangent_type(x).dtype) if cotangent_type(x).dtype else op.CastLike(g, x)


@gradient("CastLike")
def cast_like_(g: Value, y: Value, x: Value, peer: Value, **_: Any) -> Any:
    return cast_like(g, x), None


@gradient("Add", broadcasts=True)
def add(g: Value, y: Value, a: Value, b: Value) -> Any:
    return g, g


@gradient("Sub", broadcasts=True)
def sub(g: Value, y: Value, a: Value, b: Value) -> Any:
    return g, lambda: -g


@gradient("Mul", broadcasts=True)
def mul(g: Value, y: Value, a: Value, b: Value) -> Any:
    if a is b:
        return lambda: g * (a + a), None
    return lambda: g * b, lambda: g * a


@gradient("Div", broadcasts=True)
def div(g: Value, y: Value, a: Value, b: Value) -> Any:
    scaled = g / b
    return scaled, lambda: -(scaled * y)


@gradient("Mod", broadcasts=True)
def mod(g: Value, y: Value, a: Value, b: Value, *, fmod: int) -> Any:
    return g, lambda: g * op.Round((y - a) / b)


@gradient("Pow", broadcasts=True)
def power(g: Value, y: Value, x: Value, exponent: Value) -> Any:
    p = cast_like(exponent, x)

    def base() -> Value | None:
        if exponent.data is not None and exponent.data.size == 1:
            n = float(exponent.data.item())
            return None if n == 0 else g if n == 1 else g * (x ** (n - 1) * n)
        # 0 * x^-1 would be NaN at x = 0.
        return g * p * x ** op.Where(op.Equal(p, 0) & op.Equal(x, 0), 0, p - 1)

    def power() -> Value:
        vanishes = op.Equal(x, 0) & (p >= 0)
        return cast_like(g * y * op.Log(op.Where(vanishes, 1, x)), exponent)

    return base, power


@gradient("Sum", broadcasts=True)
def sum_(g: Value, y: Value, *xs: Value) -> Any:
    return [g] * len(xs)


@gradient("Mean", broadcasts=True)
def mean(g: Value, y: Value, *xs: Value) -> Any:
    return [g / len(xs)] * len(xs)


@lowering("Max")
def max_in_pairs(*xs: Value) -> Any:
    return None if len(xs) == 2 else reduce(op.Max, xs)


@lowering("Min")
def min_in_pairs(*xs: Value) -> Any:
    return None if len(xs) == 2 else reduce(op.Min, xs)


@gradient("Max", broadcasts=True)
def maximum(g: Value, y: Value, a: Value, b: Value) -> Any:
    shared = op.Where(op.Equal(a, b), g / 2, g)
    return lambda: op.Where(a < b, 0, shared), lambda: op.Where(a > b, 0, shared)


@gradient("Min", broadcasts=True)
def minimum(g: Value, y: Value, a: Value, b: Value) -> Any:
    return maximum(g, y, b, a)


@gradient("Where", broadcasts=True)
def where(g: Value, y: Value, condition: Value, a: Value, b: Value) -> Any:
    return None, lambda: keep_where(condition, g), lambda: op.Where(condition, 0, g)


@gradient("Clip", broadcasts=True)
def clip(g: Value, y: Value, x: Value, low: Value | None = None, high: Value | None = None) -> Any:
    if low is None or high is None:
        inside = x >= low if low is not None else x <= high if high is not None else None
        return (g,) if inside is None else (keep_where(inside, g), *[lambda: op.Where(inside, 0, g)] * 2)
    return (
        lambda: keep_where((x >= low) & (x <= high), g),
        lambda: keep_where((x < low) & (low <= high), g),
        lambda: keep_where((x > high) | (high < low), g),
    )
