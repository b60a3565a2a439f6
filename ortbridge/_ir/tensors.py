"""Small tensor functions that rules, lowerings and losses are written in. All take dynamic shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .builder import like, literal, op
from .dims import is_static, may_stretch
from .graph import Value
from .rewriting import assume_shape
from .types import BFLOAT16, FLOAT, FLOAT16, INT64, UNDEFINED, numpy_dtype

END = 2**63 - 1


def cast(x: Value, dtype: int) -> Value:
    return x if x.dtype == dtype else op.Cast(x, to=dtype)


def cast_like(x: Any, peer: Value) -> Value:
    """A value or a number, in the element type of `peer`."""
    if not isinstance(x, Value):
        return like(x, peer)
    return op.CastLike(x, peer) if peer.dtype == UNDEFINED else cast(x, peer.dtype)


def widen(x: Value) -> Value:
    """Half-precision values as float32; others as they are."""
    return cast(x, FLOAT) if x.dtype in (FLOAT16, BFLOAT16) else x


def same_shape(a: Value, b: Value) -> bool:
    return a.type.shape is not None and a.type.shape == b.type.shape


def shape_of(x: Value) -> Value:
    return literal(x.shape, INT64) if is_static(x.type.shape) else op.Shape(x)


def reshape(x: Value, shape: Any) -> Value:
    """Reshape, where 0 means 0. One size may be -1 if the tensor is never empty."""
    if isinstance(shape, list | tuple):
        if all(isinstance(size, int) for size in shape) and x.type.shape == tuple(shape):
            return x
        if any(isinstance(size, int) and size == -1 for size in shape):
            return op.Reshape(x, shape)
    return op.Reshape(x, shape, allowzero=1)


def reshape_like(x: Value, peer: Value) -> Value:
    return x if same_shape(x, peer) else assume_shape(reshape(x, shape_of(peer)), peer.type.shape)


def expand_like(x: Value, peer: Value) -> Value:
    return x if same_shape(x, peer) else assume_shape(op.Expand(x, shape_of(peer)), peer.type.shape)


def full(shape: Any, fill: float, dtype: int) -> Value:
    return op.ConstantOfShape(shape, value=np.array([fill], numpy_dtype(dtype)))


def full_like(x: Value, fill: float, dtype: int | None = None) -> Value:
    dtype = dtype or x.dtype
    if dtype == UNDEFINED:
        return expand_like(like(fill, x), x)
    return assume_shape(full(shape_of(x), fill, dtype), x.type.shape)


def zeros_like(x: Value, dtype: int | None = None) -> Value:
    return full_like(x, 0, dtype)


def scalar(size: Any) -> Value:
    """A size, as `Value.dim` gives it, as an int64 scalar."""
    if not isinstance(size, Value):
        return literal(size, INT64)
    return size if size.type.shape == () else reshape(size, [])


def size_like(size: Any, peer: Value) -> Value:
    """A size as a scalar of the element type of `peer`."""
    return cast_like(scalar(size), peer)


def count(sizes: Sequence[Any]) -> Any:
    """The product of sizes: an int if all are static."""
    static = math.prod(size for size in sizes if not isinstance(size, Value))
    return math.prod((size for size in sizes if isinstance(size, Value)), start=static)


def arange(size: Any) -> Value:
    return op.Range(scalar(0), scalar(size), scalar(1))


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    return op.Unsqueeze(x, list(axes)) if len(axes) else x


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    return op.Squeeze(x, list(axes)) if len(axes) else x


def along(vector: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of a tensor of the given rank."""
    return unsqueeze(vector, range(1, rank - axis % rank))


def transpose(x: Value, perm: Sequence[int]) -> Value:
    perm = [int(axis) for axis in perm]
    return x if perm == sorted(perm) else op.Transpose(x, perm=perm)


def move_axis(x: Value, source: int, target: int) -> Value:
    perm = list(range(x.rank))
    perm.insert(target % x.rank, perm.pop(source))
    return transpose(x, perm)


def swap_last(x: Value) -> Value:
    return move_axis(x, -1, -2)


def concat(parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else op.Concat(*parts, axis=axis)


def as_matrix(x: Value) -> Value:
    """With one axis for all but the last."""
    return x if x.rank == 2 else op.Flatten(x, axis=x.rank - 1)


def narrow(x: Value, axis: int, start: Any, end: Any = END, step: int = 1) -> Value:
    return op.Slice(x, [start], [end], [axis], [step] if step != 1 else None)


def flip(x: Value, axes: Sequence[int]) -> Value:
    n = len(axes)
    return assume_shape(op.Slice(x, [-1] * n, [-END] * n, list(axes), [-1] * n), x.type.shape) if n else x


def _non_negative(x: Value, axes: Sequence[int]) -> list[int]:
    # The runtime does not reduce negative axes of an empty tensor.
    return list(axes) if x.type.shape is None else [axis % x.rank for axis in axes]


def reduce_sum(x: Value, axes: Sequence[int], keepdims: bool = False) -> Value:
    return op.ReduceSum(x, _non_negative(x, axes), keepdims=int(keepdims)) if len(axes) else x


def reduce_mean(x: Value, axes: Sequence[int], keepdims: bool = False) -> Value:
    return op.ReduceMean(x, _non_negative(x, axes), keepdims=int(keepdims)) if len(axes) else x


def keep_where(condition: Value, x: Value) -> Value:
    """`x` where the condition holds and exactly zero elsewhere, even if `x` is not finite there."""
    return op.Where(condition, x, 0)


def wrap_indices(indices: Value, size: Any) -> Value:
    """int64 indices with the negative ones counted from the end."""
    indices, size = cast(indices, INT64), scalar(size)
    return assume_shape(op.Where(indices < 0, indices + size, indices), indices.type.shape)


def scatter_add(target: Value, indices: Value, updates: Value, axis: int) -> Value:
    """ScatterElements that sums. ScatterND loses repeated indices across threads, so use this."""
    summed = op.ScatterElements(widen(target), indices, widen(updates), axis=axis, reduction="add")
    return cast(summed, target.dtype)


def sum_to(x: Value, peer: Value) -> Value:
    """Undo broadcasting: sum `x` down to the shape of `peer`."""
    if x.type.shape is None or peer.type.shape is None:
        return _sum_to_unknown_rank(x, peer)
    if x.rank < peer.rank:
        raise ValueError(f"a gradient of rank {x.rank} cannot be summed to rank {peer.rank}")
    leading = x.rank - peer.rank
    certain, possible = [], []
    for axis, (size, wanted) in enumerate(zip(x.shape[leading:], peer.shape, strict=True)):
        if size != wanted and size != 1:
            if wanted == 1:
                certain.append(axis)
            elif may_stretch(wanted, size):
                possible.append(axis)
    if certain:
        x = reduce_sum(x, [*range(leading), *(leading + axis for axis in certain)], keepdims=True)
        x = squeeze(x, range(leading))
    else:
        x = reduce_sum(x, range(leading))
    if possible:
        is_one = op.Equal(op.Gather(op.Shape(peer), possible), 1)
        x = _sum_axes(x, op.Compress(literal(possible), is_one, axis=0), peer)
    return x


def _sum_to_unknown_rank(x: Value, peer: Value) -> Value:
    missing = op.Shape(op.Shape(x)) - op.Shape(op.Shape(peer))
    padded = op.Concat(full(missing, 1, INT64), op.Shape(peer), axis=0)
    return _sum_axes(x, op.Reshape(op.NonZero(op.Equal(padded, 1)), [-1]), peer)


def _sum_axes(x: Value, axes: Value, peer: Value) -> Value:
    # The Reshape tells the shape to whoever reads the written graph.
    return reshape_like(op.ReduceSum(x, axes, keepdims=1, noop_with_empty_axes=1), peer)
