"""ONNX Runtime's own attention operators. Forms that its CPU kernels do not run stay as they are."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..._ir.builder import op, vector
from ..._ir.dims import fresh_shape
from ..._ir.graph import Value
from ..._ir.inference import output_types
from ..._ir.rewriting import assume_shape
from ..._ir.tensors import (
    arange,
    cast,
    cast_like,
    narrow,
    reshape,
    scalar,
    squeeze,
    swap_last,
    transpose,
    unsqueeze,
)
from ..._ir.types import FLOAT, INT64, Type, numpy_dtype
from .fused import MICROSOFT, contributed, plus

_MASKED = -10000.0


def split_heads(x: Value, heads: int) -> Value:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    return transpose(reshape(x, [x.dim(0), x.dim(1), heads, x.dim(2) // heads]), [0, 2, 1, 3])


def join_heads(x: Value) -> Value:
    return reshape(transpose(x, [0, 2, 1, 3]), [x.dim(0), x.dim(2), x.dim(1) * x.dim(3)])


def scaled_scores(q: Value, k: Value, scale: float) -> Value:
    size = q.dim(-1)
    if scale or isinstance(size, int):
        return (q * (scale or 1 / math.sqrt(size))) @ swap_last(k)
    return (q / cast_like(op.Sqrt(cast(size, FLOAT)), q)) @ swap_last(k)


def _visible(mask: Value, batch: Any, keys: Any) -> Value:
    """Which keys a mask lets through, shaped to broadcast over [batch, heads, queries, keys]."""
    if mask.rank == 3:
        return unsqueeze(mask > 0, [1])
    if mask.rank == 2:
        # A single column is the runtime's way to say "no mask".
        return unsqueeze((mask > 0) | op.Equal(scalar(mask.dim(1)), 1), [1, 2])
    if mask.rank != 1:
        raise NotImplementedError
    # The end of each row, then perhaps the start of each.
    bounds, positions = cast(mask, INT64), arange(keys)
    visible = positions < unsqueeze(narrow(bounds, 0, 0, batch), [1, 2, 3])
    if not isinstance(batch, Value) and mask.shape == (batch,):
        return visible
    starts = narrow(op.Concat(bounds, bounds, axis=0), 0, batch, batch * 2)
    starts = op.Where(op.Equal(scalar(mask.dim(0)), scalar(batch * 2)), starts, 0)
    return visible & (positions >= unsqueeze(starts, [1, 2, 3]))


def _attend(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    *,
    causal_after: Any,
    scale: float,
    masked: float,
) -> Value:
    """`causal_after` is the number of keys that precede the first query, or None if all keys are seen."""
    offsets = None
    if mask is not None:
        offsets = op.Where(_visible(mask, q.dim(0), k.dim(2)), cast_like(0, q), masked)
    if causal_after is not None:
        # The runtime never masks the last query, even where there are keys after it.
        queries = unsqueeze(arange(q.dim(2)), [1])
        seen = (arange(k.dim(2)) <= queries + scalar(causal_after)) | op.Equal(queries + 1, scalar(q.dim(2)))
        offsets = op.Where(seen, cast_like(0, q) if offsets is None else offsets, lowest(q))
    scores = scaled_scores(q, k, scale)
    scores = assume_shape(plus(plus(scores, bias), offsets), scores.shape)
    return join_heads(op.Softmax(scores, axis=-1) @ v)


def lowest(x: Value) -> float:
    return float(np.finfo(numpy_dtype(x.dtype)).min)


@contributed("Attention")
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float = 0.0,
    mask_filter_value: float = _MASKED,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    outputs: int = 1,
) -> list[Value]:
    if do_rotary or past_present_share_buffer:
        raise NotImplementedError
    sizes = vector(qkv_hidden_sizes or [weights.dim(1) // 3] * 3)
    q, k, v = (split_heads(part, num_heads) for part in op.Split(plus(x @ weights, bias), sizes, axis=2, outputs=3))
    if past is not None:
        k, v = (op.Concat(squeeze(narrow(past, 0, i, i + 1), [0]), new, axis=2) for i, new in enumerate((k, v)))
    causal_after = (0 if past is None else past.dim(3)) if unidirectional else None
    y = _attend(q, k, v, mask, attention_bias, causal_after=causal_after, scale=scale, masked=mask_filter_value)
    return [y] if outputs == 1 else [y, op.Concat(unsqueeze(k, [0]), unsqueeze(v, [0]), axis=0)]


@contributed("MultiHeadAttention")
def multi_head_attention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    *shared_cache: Value | None,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASKED,
    outputs: int,
) -> list[Value] | None:
    if k is None or v is None or q.rank != 3 or outputs > 3 or any_given(shared_cache):
        return None
    # Keys and values that come split into heads have had their bias.
    biases = [None] * 3 if bias is None else op.Split(bias, [q.dim(2), q.dim(2), bias.dim(0) - q.dim(2) * 2], outputs=3)
    q, k, v = (x if x.rank == 4 else split_heads(plus(x, b), num_heads) for x, b in zip((q, k, v), biases, strict=True))
    if past_k is not None:
        k, v = op.Concat(past_k, k, axis=2), op.Concat(past_v, v, axis=2)
    causal_after = (0 if past_k is None else past_k.dim(2)) if unidirectional else None
    y = _attend(q, k, v, mask, attention_bias, causal_after=causal_after, scale=scale, masked=mask_filter_value)
    return [y, k, v]


def any_given(inputs: tuple[Value | None, ...]) -> bool:
    return any(value is not None for value in inputs)


@output_types("Attention", domain=MICROSOFT)
def _attention_types(x: Value, *_: Any, **__: Any) -> list[Type]:
    return [Type(x.dtype, fresh_shape(3)), Type(x.dtype, fresh_shape(5))]


@output_types("MultiHeadAttention", "GroupQueryAttention", domain=MICROSOFT)
def _cached_attention_types(q: Value, *inputs: Value | None, **attrs: Any) -> list[Type]:
    shape = fresh_shape(3)
    past = inputs[2] if "kv_num_heads" in attrs else None
    caches = [Type(q.dtype if past is None else past.dtype, fresh_shape(4)) for _ in range(2)]
    return [Type(q.dtype, shape), *caches, Type(q.dtype, fresh_shape(4))]
