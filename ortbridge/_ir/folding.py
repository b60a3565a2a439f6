"""Evaluating shape arithmetic while a graph is built, on numbers and on symbols."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .dims import Expression, difference, floor_divide, minimum, product, static_size, total
from .graph import Value
from .types import BOOL, DOUBLE, FLOAT, INT32, INT64, numpy_dtype

# Shapes, axes and pads fit in this; anything larger is left to the runtime.
LARGEST_FOLDED = 64

# NumPy and the runtime round these alike.
_EXACT_TYPES = frozenset({BOOL, INT32, INT64, FLOAT, DOUBLE})
_Array = np.ndarray


def fold(op_type: str, inputs: Sequence[Value | None], attrs: Mapping[str, Any]) -> _Array | None:
    """The output's elements: a numeric array if all are known, an object array if some are, else None."""
    if op_type in ("Shape", "Size"):
        shape = inputs[0].type.shape if inputs and inputs[0] is not None else None
        if shape is None:
            return None
        known = product(shape) if op_type == "Size" else shape[attrs.get("start", 0) : attrs.get("end")]
        return _settle(np.array(known, object), INT64)
    if op_type not in _EVALUATORS:
        return None
    present = [value for value in inputs if value is not None]
    if not all(map(_is_small, present)) or all(value.content is None for value in present):
        return None
    arrays: list[Any] = [None if value is None else _elements(value) for value in inputs]
    symbolic = any(array is not None and array.dtype == object for array in arrays)
    evaluate = (_SYMBOLIC_EVALUATORS if symbolic else _EVALUATORS).get(op_type)
    if evaluate is None or (symbolic and any(value.dtype in (FLOAT, DOUBLE) for value in present)):
        return None
    try:
        with np.errstate(all="raise"):
            result = evaluate(*arrays, **attrs)
    except (ArithmeticError, IndexError, TypeError, ValueError):
        return None  # the runtime decides what an invalid node means, if it is ever reached
    if result is None or (result := np.asarray(result, object if symbolic else None)).size > LARGEST_FOLDED:
        return None
    if not symbolic:
        return result
    typed_like = present[-1] if op_type == "Where" else present[0]
    return _settle(result, attrs.get("to", BOOL if op_type == "Equal" else typed_like.dtype))


def _is_small(value: Value) -> bool:
    size = static_size(value.type.shape)
    return size is not None and size <= LARGEST_FOLDED and value.dtype in _EXACT_TYPES


def _elements(value: Value) -> _Array:
    return value.content if value.content is not None else np.full(value.dims(), None)


def _settle(array: _Array, dtype: int) -> _Array:
    unknown = any(item is None or _is_symbolic(item) for item in array.flat)
    return array if unknown else array.astype(numpy_dtype(dtype))


def _ints(array: _Array) -> tuple[int, ...]:
    if array.dtype == object:
        raise ValueError("not known yet")
    return tuple(int(item) for item in array.flat)


def _bounded(shape: tuple[int, ...]) -> tuple[int, ...]:
    if math.prod(shape) > LARGEST_FOLDED:
        raise ValueError("too large to fold")
    return shape


def slice_of(size: int, start: int, end: int, step: int) -> slice:
    """ONNX's Slice as Python's: going backwards, a start before the first element still takes it."""
    return slice(max(start, -size) if step < 0 else start, end, step)


def _slice(x: _Array, starts: _Array, ends: _Array, axes: Any = None, steps: Any = None) -> _Array:
    axes = range(starts.size) if axes is None else _ints(axes)
    steps = [1] * starts.size if steps is None else _ints(steps)
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, _ints(starts), _ints(ends), steps, strict=True):
        if step < 0 and end >= 2**31 - 1:
            raise ValueError("the runtime and the specification disagree here")
        index[axis] = slice_of(x.shape[axis], start, end, step)
    return x[tuple(index)]


def _reshape(x: _Array, shape: _Array, allowzero: int = 0) -> _Array:
    return x.reshape([x.shape[i] if d == 0 and not allowzero else d for i, d in enumerate(_ints(shape))])


def _divide(a: _Array, b: _Array) -> _Array:
    return a / b if a.dtype.kind == "f" else np.sign(a) * np.sign(b) * (abs(a) // abs(b))


def _range(start: _Array, limit: _Array, delta: _Array) -> _Array | None:
    if start.dtype.kind != "i":
        return None
    items = range(start.item(), limit.item(), delta.item())
    _bounded((len(items),))
    return np.array(items, start.dtype)


def _fill(shape: _Array, value: _Array | None = None) -> _Array:
    return np.full(_bounded(_ints(shape)), np.float32(0) if value is None else value.reshape(()))


def _same_type(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy would promote mixed types, where ONNX refuses them."""
    return lambda *xs: functools.reduce(function, xs) if len({x.dtype for x in xs}) == 1 else None


_MOVES: dict[str, Callable[..., Any]] = {
    "Concat": lambda *xs, axis: np.concatenate(xs, axis),
    "Expand": lambda x, s: np.broadcast_to(x, _bounded(np.broadcast_shapes(x.shape, _ints(s)))).copy(),
    "Gather": lambda x, i, axis=0: np.take(x, np.array(_ints(i), np.int64).reshape(i.shape), axis),
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else _ints(axes) or None),
    "Transpose": lambda x, perm=None: np.transpose(x, perm).copy(),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, _ints(axes)),
}

_EVALUATORS: dict[str, Callable[..., Any]] = {
    **_MOVES,
    "Abs": np.abs,
    "Add": _same_type(np.add),
    "And": np.logical_and,
    "Cast": lambda x, to, **_: x.astype(numpy_dtype(to)) if to in _EXACT_TYPES else None,
    "Ceil": np.ceil,
    "ConstantOfShape": _fill,
    "Div": _same_type(_divide),
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Identity": lambda x: x,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": _same_type(np.maximum),
    "Min": _same_type(np.minimum),
    "Mod": lambda a, b, fmod=0: np.fmod(a, b) if fmod else np.mod(a, b),
    "Mul": _same_type(np.multiply),
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Range": _range,
    "ReduceProd": lambda x, *, keepdims=1: np.prod(x, keepdims=bool(keepdims), dtype=x.dtype),
    "Sqrt": np.sqrt,
    "Sub": _same_type(np.subtract),
    "Where": np.where,
}


def _is_symbolic(item: Any) -> bool:
    return isinstance(item, str | Expression)


def _on_sizes(on_numbers: Callable[[Any, Any], Any], on_dims: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Dimensions are never negative, so what is computed from a negative number is unknown."""

    def evaluate(a: Any, b: Any) -> Any:
        if a is None or b is None:
            return None
        if not _is_symbolic(a) and not _is_symbolic(b):
            return int(on_numbers(np.int64(a), np.int64(b)))
        dims = [x if _is_symbolic(x) else int(x) for x in (a, b)]
        return on_dims(*dims) if all(_is_symbolic(x) or x >= 0 for x in dims) else None

    return np.frompyfunc(evaluate, 2, 1)


def _equal_sizes(a: Any, b: Any) -> bool | None:
    if a is None or b is None:
        return None
    if _is_symbolic(a) == _is_symbolic(b):
        return a == b or (None if _is_symbolic(a) else False)
    return False if (b if _is_symbolic(a) else a) < 0 else None


_SYMBOLIC_EVALUATORS: dict[str, Callable[..., Any]] = {
    **_MOVES,
    "Cast": lambda x, to, **_: x if to == INT64 else None,
    "Equal": np.frompyfunc(_equal_sizes, 2, 1),
    "Identity": lambda x: x,
    "Add": _on_sizes(np.add, lambda a, b: total([a, b])),
    "Div": _on_sizes(_divide, floor_divide),
    "Min": lambda a, b: _on_sizes(np.minimum, minimum)(a, b),
    "Mul": _on_sizes(np.multiply, lambda a, b: product([a, b])),
    "Sub": _on_sizes(np.subtract, difference),
    "Where": np.frompyfunc(lambda chosen, a, b: None if chosen is None else a if chosen else b, 3, 1),
}
