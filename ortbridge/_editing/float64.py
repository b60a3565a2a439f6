"""Operators that the runtime lacks in float64, in terms of those that it has."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .._ir.builder import literal, op
from .._ir.graph import Graph, Node, Value
from .._ir.registry import entered
from .._ir.rewriting import rewrite
from .._ir.tensors import (
    along,
    arange,
    count,
    flip,
    full,
    move_axis,
    reshape,
    size_like,
    swap_last,
    transpose,
    unsqueeze,
)
from .._ir.types import DOUBLE, Type
from .._ir.windows import Window

_FORMULAS: dict[str, Callable[..., Value]] = {}
_formula = partial(entered, _FORMULAS)


def in_float64(graph: Graph) -> Graph:
    """Raises NotImplementedError for a form that no formula covers."""

    def restate(node: Node) -> Sequence[Value] | None:
        if node.kind in _FORMULAS and node.inputs[0].dtype == DOUBLE:
            return [_FORMULAS[node.kind](*node.inputs, **node.attrs)]
        return None

    return rewrite(graph, restate)


def _windows(x: Value, window: Window) -> Value:
    """[batch, channels, *positions, *taps]"""
    rank = len(window.kernel)
    x = op.Pad(x, [0, 0, *window.heads, 0, 0, *window.tails])
    sizes = x.dims()[2:]
    for axis in reversed(range(rank)):
        starts = arange((sizes[axis] - window.spans[axis]) // window.strides[axis] + 1) * window.strides[axis]
        taps = arange(window.kernel[axis]) * window.dilations[axis]
        x = op.Gather(x, unsqueeze(starts, [1]) + taps, axis=axis + 2)
    return transpose(x, [0, 1, *range(2, 2 + 2 * rank, 2), *range(3, 2 + 2 * rank, 2)])


def _convolve(x: Value, w: Value, b: Value | None, window: Window, group: int) -> Value:
    windows, rank = _windows(x, window), x.rank
    positions, depth = windows.dims()[2:rank], count(w.dims()[1:])
    columns = transpose(windows, [0, 1, *range(rank, windows.rank), *range(2, rank)])
    y = reshape(w, [group, w.dim(0) // group, depth]) @ reshape(columns, [x.dim(0), group, depth, count(positions)])
    y = reshape(y, [x.dim(0), w.dim(0), *positions])
    return y if b is None else y + along(b, 1, rank)


@_formula("Conv")
def conv(x: Value, w: Value, b: Value | None = None, *, group: int = 1, **attrs: Any) -> Value:
    return _convolve(x, w, b, Window.sliding(x.dims()[2:], w.dims()[2:], **attrs), group)


@_formula("ConvTranspose")
def conv_transpose(x: Value, w: Value, b: Value | None = None, *, group: int = 1, **attrs: Any) -> Value:
    """A convolution, by the mirrored kernel, of the input with zeros between its elements."""
    kernel, sizes, rank = w.dims()[2:], x.dims()[2:], x.rank
    window = Window.transposed(sizes, kernel, **attrs)
    if attrs.get("output_shape"):
        raise NotImplementedError
    spaced = unsqueeze(x, range(3, 2 * rank - 2, 2))
    gaps = [size for stride in window.strides for size in (0, stride - 1)]
    spaced = op.Pad(spaced, [0] * spaced.rank + [0, 0, *gaps])
    spaced = reshape(spaced, [*x.dims()[:2], *(n * stride for n, stride in zip(sizes, window.strides, strict=True))])
    extras = attrs.get("output_padding") or [0] * len(kernel)
    heads = [span - 1 - head for span, head in zip(window.spans, window.heads, strict=True)]
    parts = zip(window.spans, window.tails, window.strides, extras, strict=True)
    tails = [span - tail - stride + extra for span, tail, stride, extra in parts]
    grouped = move_axis(reshape(w, [group, w.dim(0) // group, w.dim(1), *kernel]), 1, 2)
    mirrored = flip(reshape(grouped, [group * w.dim(1), w.dim(0) // group, *kernel]), range(2, rank))
    return _convolve(spaced, mirrored, b, Window(kernel, [1] * len(kernel), window.dilations, heads, tails), group)


@_formula("AveragePool")
def average_pool(x: Value, *, kernel_shape: list[int], count_include_pad: int = 0, **attrs: Any) -> Value:
    if attrs.get("ceil_mode"):
        raise NotImplementedError
    window = Window.sliding(x.dims()[2:], kernel_shape, **attrs)

    def sums(x: Value) -> Value:
        return op.ReduceSum(_windows(x, window), list(range(x.rank, 2 * x.rank - 2)), keepdims=0)

    return sums(x) / (math.prod(kernel_shape) if count_include_pad else sums(full([1, 1, *x.dims()[2:]], 1, DOUBLE)))


@_formula("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return op.ReduceSum(x, list(range(2, x.rank))) / size_like(count(x.dims()[2:]), x)


@_formula("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return op.ReduceMax(x, list(range(2, x.rank)))


@_formula("LRN")
def local_response_norm(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    squares = swap_last(reshape(x * x, [x.dim(0), x.dim(1), count(x.dims()[2:])]))
    sums = op.ReduceSum(_windows(squares, Window([size], [1], [1], [(size - 1) // 2], [size // 2])), [3], keepdims=0)
    return x / (reshape(swap_last(sums), x.dims()) * (alpha / size) + bias) ** beta


@_formula("Erf")
def erf(x: Value) -> Value:
    """The trapezoid rule on erf(x) = 2/π ∫ exp(−t²) sin(2xt) / t dt, which is exact to rounding for |x| ≤ 6.

    Beyond that, erf is ±1 in float64.
    """
    step, x = math.pi / 12, op.Clip(x, -6, 6)
    # Left to the graph to compute, since a stored vector of floats might be taken for a weight.
    numbers = Node("Cast", [literal(range(1, 24))], {"to": DOUBLE}, [Type(DOUBLE, (23,))]).outputs[0]
    t = numbers * step
    terms = op.Sin(unsqueeze(x, [-1]) * (t * 2)) * (op.Exp(-(t * t)) / numbers)
    return (x * step + op.ReduceSum(terms, [x.rank], keepdims=0)) * (2 / math.pi)


@_formula("Gelu")
def gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * 0.5 * (op.Tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (erf(x * math.sqrt(0.5)) + 1)


@_formula("Mean")
def mean(*xs: Value) -> Value:
    return op.Sum(*xs) / len(xs)


@_formula("Cosh")
def cosh(x: Value) -> Value:
    return (op.Exp(x) + op.Exp(-x)) * 0.5


@_formula("Sinh")
def sinh(x: Value) -> Value:
    return op.Tanh(x) * cosh(x)  # the difference of exponentials would cancel near 0


@_formula("Tan")
def tan(x: Value) -> Value:
    return op.Sin(x) / op.Cos(x)
