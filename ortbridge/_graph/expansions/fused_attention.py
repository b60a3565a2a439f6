"""ONNX Runtime's own attention operators. Forms that its CPU kernels do not run stay as they are."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..builder import op, vector
from ..dims import fresh_shape
from ..inference import output_types
from ..ir import Value
from ..rewriting import assume_shape
from ..tensors import (
    arange,
    cast,
    cast_like,
    full,
    keep_where,
    narrow,
    reshape,
    reshape_like,
    scalar,
    squeeze,
    swap_last,
    transpose,
    unsqueeze,
)
from ..types import FLOAT, INT64, Type, numpy_dtype
from .fused import MICROSOFT, contributed, plus

_MASKED = -10000.0


def _split_heads(x: Value, heads: int) -> Value:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    return transpose(reshape(x, [x.dim(0), x.dim(1), heads, x.dim(2) // heads]), [0, 2, 1, 3])


def _join_heads(x: Value) -> Value:
    return reshape(transpose(x, [0, 2, 1, 3]), [x.dim(0), x.dim(2), x.dim(1) * x.dim(3)])


def _scores(q: Value, k: Value, scale: float) -> Value:
    size = q.dim(3)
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
        offsets = op.Where(seen, cast_like(0, q) if offsets is None else offsets, _lowest(q))
    scores = _scores(q, k, scale)
    scores = assume_shape(plus(plus(scores, bias), offsets), scores.shape)
    return _join_heads(op.Softmax(scores, axis=-1) @ v)


def _lowest(x: Value) -> float:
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
    q, k, v = (_split_heads(part, num_heads) for part in op.Split(plus(x @ weights, bias), sizes, axis=2, outputs=3))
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
    if k is None or v is None or q.rank != 3 or outputs > 3 or _any_given(shared_cache):
        return None
    # Keys and values that come split into heads have had their bias.
    biases = [None] * 3 if bias is None else op.Split(bias, [q.dim(2), q.dim(2), bias.dim(0) - q.dim(2) * 2], outputs=3)
    q, k, v = (
        x if x.rank == 4 else _split_heads(plus(x, b), num_heads) for x, b in zip((q, k, v), biases, strict=True)
    )
    if past_k is not None:
        k, v = op.Concat(past_k, k, axis=2), op.Concat(past_v, v, axis=2)
    causal_after = (0 if past_k is None else past_k.dim(2)) if unidirectional else None
    y = _attend(q, k, v, mask, attention_bias, causal_after=causal_after, scale=scale, masked=mask_filter_value)
    return [y, k, v]


def _any_given(inputs: tuple[Value | None, ...]) -> bool:
    return any(value is not None for value in inputs)


def _rotate(x: Value, positions: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """Rotate the leading features of [batch, heads, length, size]; `positions` is [batch or 1, length]."""
    half = cos.dim(1)
    cos, sin = (unsqueeze(op.Gather(cache, positions), [1]) for cache in (cos, sin))
    if interleaved:
        a, b = (narrow(x, 3, start, half * 2, 2) for start in (0, 1))
    else:
        a, b = narrow(x, 3, 0, half), narrow(x, 3, half, half * 2)
    pair = [a * cos - b * sin, a * sin + b * cos]
    if interleaved:
        pair = [reshape(op.Concat(*(unsqueeze(part, [4]) for part in pair), axis=4), [*x.dims()[:3], half * 2])]
    rest = narrow(x, 3, half * 2)
    return assume_shape(op.Concat(*pair, *([] if rest.shape[3] == 0 else [rest]), axis=3), x.shape)


@contributed("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value | None:
    if scale != 1 or is_packed_batching:
        return None
    if rotary_embedding_dim:
        # The runtime reads a wider table as if its rows had this length.
        half = rotary_embedding_dim // 2
        cos, sin = (
            c if c.shape[1] == half else reshape(narrow(reshape(c, [-1]), 0, 0, c.dim(0) * half), [c.dim(0), half])
            for c in (cos, sin)
        )
    heads = x
    if x.rank == 3:
        heads = _split_heads(x, num_heads if rotary_embedding_dim else x.dim(2) // (cos.dim(1) * 2))
    if positions.rank < 2:
        positions = unsqueeze(arange(heads.dim(2)) + positions, [0])
    rotated = _rotate(heads, positions, cos, sin, interleaved)
    return reshape_like(transpose(rotated, [0, 2, 1, 3]), x) if x.rank == 3 else rotated


def _cached(past: Value | None, new: Value, starts: Value, length: Value) -> Value:
    """A cache of the given length: each row's past up to its start, then the new entries, then zeros."""
    batch, heads, count, size = new.dims()
    zeros = full([batch, heads, 1, size], 0, new.dtype)
    pool = op.Concat(new, zeros, *([] if past is None else [past]), axis=2)
    slots = arange(length)
    sources = op.Where(slots < starts, slots + count + 1, op.Min(slots - starts, scalar(count)))
    return op.GatherElements(pool, op.Expand(unsqueeze(sources, [1, 3]), [batch, heads, length, size]), axis=2)


@contributed("GroupQueryAttention")
def group_query_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    past_k: Value | None,
    past_v: Value | None,
    last_positions: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    sinks: Value | None = None,
    *extras: Value | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    smooth_softmax: int = -1,
    causal: int = 1,
    outputs: int,
) -> list[Value] | None:
    if not causal or outputs > 3 or _any_given(extras):
        return None
    if k is None or v is None:
        packed = _split_heads(q, num_heads + 2 * kv_num_heads)
        q, k, v = op.Split(packed, [num_heads, kv_num_heads, kv_num_heads], axis=1, outputs=3)
    else:
        q, k, v = _split_heads(q, num_heads), _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    assert k is not None and v is not None
    batch, _, count, size = q.dims()
    total = reshape(cast(total_length, INT64), [1])
    lasts = reshape(cast(last_positions, INT64), [batch, 1])
    starts = op.Where(op.Equal(total, scalar(count)), 0, lasts + 1 - count)
    positions = starts + arange(count)
    if do_rotary and cos is not None and sin is not None:
        angles = positions
        if position_ids is not None:
            # A first prompt counts on from the first id, whatever the others are.
            counted = narrow(reshape(position_ids, [-1]), 0, 0, 1) + arange(count)
            angles = op.Where(op.Equal(total, scalar(count)), counted, narrow(position_ids, 1, 0, count))
        q, k = (_rotate(x, angles, cos, sin, rotary_interleaved) for x in (q, k))
    length = total if past_k is None else op.Max(total, scalar(past_k.dim(2)))
    k, v = _cached(past_k, k, starts, length), _cached(past_v, v, starts, length)
    # The queries that share a key head become further rows of one product.
    group = num_heads // kv_num_heads
    scores = _scores(reshape(q, [batch, kv_num_heads, count * group, size]), k, scale)
    scores = reshape(scores, [batch, num_heads, count, length])
    scores, shape = op.Tanh(scores / softcap) * softcap if softcap > 0 else scores, scores.shape
    if attention_bias is not None:
        scores = scores + op.Gather(attention_bias, op.Min(arange(length), scalar(attention_bias.dim(3) - 1)), axis=3)
    visible = arange(length) <= unsqueeze(op.Min(positions, lasts), [1, 3])
    if local_window_size >= 0:
        visible = visible & (arange(length) > unsqueeze(positions, [1, 3]) - local_window_size)
    scores = assume_shape(op.Where(visible, scores, _lowest(q)), shape)
    if sinks is None and smooth_softmax != 1:
        weights = op.Softmax(scores, axis=-1)
    else:
        # A sink is one more score, with no value behind it.
        sink = op.Expand(cast_like(0, q) if sinks is None else unsqueeze(sinks, [1, 2]), [batch, num_heads, count, 1])
        weights = narrow(op.Softmax(op.Concat(sink, scores, axis=3), axis=-1), 3, 1)
    if local_window_size >= 0:
        weights = keep_where(visible, weights)  # the window of a padded query may be empty
    y = reshape(weights, [batch, kv_num_heads, count * group, length]) @ v
    return [_join_heads(reshape_like(y, q)), k, v]


@output_types("Attention", domain=MICROSOFT)
def _attention_types(x: Value, *_: Any, **__: Any) -> list[Type]:
    return [Type(x.dtype, fresh_shape(3)), Type(x.dtype, fresh_shape(5))]


@output_types("MultiHeadAttention", "GroupQueryAttention", domain=MICROSOFT)
def _cached_attention_types(q: Value, *inputs: Value | None, **attrs: Any) -> list[Type]:
    shape = fresh_shape(3)
    past = inputs[2] if "kv_num_heads" in attrs else None
    caches = [Type(q.dtype if past is None else past.dtype, fresh_shape(4)) for _ in range(2)]
    return [Type(q.dtype, shape), *caches, Type(q.dtype, fresh_shape(4))]
