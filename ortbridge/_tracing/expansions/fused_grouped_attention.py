"""GroupQueryAttention, with its caches of keys and values."""

from __future__ import annotations

from ..._ir.builder import op
from ..._ir.graph import Value
from ..._ir.rewriting import assume_shape
from ..._ir.tensors import arange, cast, cast_like, full, keep_where, narrow, reshape, reshape_like, scalar, unsqueeze
from ..._ir.types import INT64
from .fused import contributed, rms_normalization
from .fused_attention import any_given, join_heads, lowest, scaled_scores, split_heads
from .fused_rotary import rotate


def _entries(pool: Value, sources: Value) -> Value:
    """For each row of [batch, heads, length, size], the entries at its `sources`."""
    batch, heads, _, size = pool.dims()
    return op.GatherElements(pool, op.Expand(unsqueeze(sources, [1, 3]), [batch, heads, sources.dim(1), size]), axis=2)


def _cached(past: Value, new: Value, starts: Value, length: Value) -> Value:
    """A cache of the given length: each row's past up to its start, then the new entries, then zeros."""
    batch, heads, count, size = new.dims()
    pool, slots = op.Concat(new, full([batch, heads, 1, size], 0, new.dtype), past, axis=2), arange(length)
    return _entries(pool, op.Where(slots < starts, slots + count + 1, op.Min(slots - starts, scalar(count))))


def _resident(tokens: Value, capacity: Value, window: int) -> Value:
    """How many of so many tokens a sliding cache holds. Once it is full, it drops all that the window has left."""
    dropped = capacity - window + 1
    return tokens - (op.Max(tokens - capacity, 0) + dropped - 1) // dropped * dropped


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
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_gain: Value | None = None,
    k_gain: Value | None = None,
    *extras: Value | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    causal: int = 1,
    outputs: int,
) -> list[Value] | None:
    if not causal or outputs > 3 or any_given((k_scale, v_scale, *extras)) or (q_gain is None) != (k_gain is None):
        return None
    if sliding_window_cache and local_window_size <= 0:
        return None
    if k is None or v is None:
        packed = split_heads(q, num_heads + 2 * kv_num_heads)
        q, k, v = op.Split(packed, [num_heads, kv_num_heads, kv_num_heads], axis=1, outputs=3)
    else:
        q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    assert k is not None and v is not None
    if q_gain is not None and k_gain is not None:
        q = rms_normalization(q, q_gain, epsilon=q_norm_epsilon or qk_norm_epsilon)[0]
        k = rms_normalization(k, k_gain, epsilon=k_norm_epsilon or qk_norm_epsilon)[0]
    batch, _, count, size = q.dims()
    total = reshape(cast(total_length, INT64), [1])
    lasts = reshape(cast(last_positions, INT64), [batch, 1])
    is_prompt, has_past = op.Equal(total, scalar(count)), past_k is not None and past_k.shape[2] != 0
    starts = op.Where(is_prompt, 0, lasts + 1 - count) if has_past else full([1, 1], 0, INT64)
    positions = starts + arange(count)
    if do_rotary and cos is not None and sin is not None:
        angles = positions
        if position_ids is not None:
            # A first prompt counts on from the first id, whatever the others are.
            counted = narrow(reshape(position_ids, [-1]), 0, 0, 1) + arange(count)
            angles = op.Where(is_prompt, counted, narrow(position_ids, 1, 0, count))
        q, k = (rotate(x, angles, cos, sin, rotary_interleaved) for x in (q, k))
    capacity, held = scalar(0 if past_k is None else past_k.dim(2)), starts
    if sliding_window_cache:
        # An empty cache, as training passes, comes back large enough for the window.
        capacity = op.Max(capacity, local_window_size)
        held = _resident(starts, capacity, local_window_size)
    if has_past and past_k is not None and past_v is not None:
        length = op.Min(total, capacity + count) if sliding_window_cache else op.Max(total, capacity)
        k, v = _cached(past_k, k, held, length), _cached(past_v, v, held, length)
        v = assume_shape(v, (*v.shape[:2], k.shape[2], v.shape[3]))
    else:  # this only checks that the new tokens are all that there are
        k, v = (assume_shape(reshape(x, [batch, kv_num_heads, total, x.dim(3)]), x.shape) for x in (k, v))
    length, forgotten = k.dim(2), starts - held
    keys = arange(length) + unsqueeze(forgotten, [1, 2]) if sliding_window_cache and has_past else arange(length)
    grouped = [batch, kv_num_heads, num_heads // kv_num_heads, count]
    scores = scaled_scores(reshape(q, [*grouped, size]), unsqueeze(k, [2]), scale)
    scores = reshape(scores, [batch, num_heads, count, length])
    scores, shape = op.Tanh(scores / softcap) * softcap if softcap > 0 else scores, scores.shape
    if attention_bias is not None:
        columns = op.Min(keys, scalar(attention_bias.dim(3) - 1))
        if keys.rank == 1:
            scores = scores + op.Gather(attention_bias, columns, axis=3)
        else:
            bias = op.Expand(attention_bias, [batch, 1, 1, 1])
            scores = scores + op.GatherElements(bias, op.Expand(columns, [*bias.dims()[:3], 1]), axis=3)
    visible = keys <= unsqueeze(op.Min(positions, lasts), [1, 3])
    if local_window_size >= 0:
        visible = visible & (keys > unsqueeze(positions, [1, 3]) - local_window_size)
    scores = assume_shape(op.Where(visible, scores, lowest(q)), shape)
    if sinks is None and smooth_softmax != 1:
        weights = op.Softmax(scores, axis=-1)
    else:
        # A sink is one more score, with no value behind it.
        sink = op.Expand(cast_like(0, q) if sinks is None else unsqueeze(sinks, [1, 2]), [batch, num_heads, count, 1])
        weights = narrow(op.Softmax(op.Concat(sink, scores, axis=3), axis=-1), 3, 1)
    if local_window_size >= 0:
        weights = keep_where(visible, weights)  # the window of a padded query may be empty
    y = join_heads(reshape_like(reshape(weights, [*grouped, length]) @ unsqueeze(v, [2]), q))
    if not sliding_window_cache:
        return [y, k, v]
    resident, slots = _resident(lasts + 1, capacity, local_window_size), arange(capacity)
    sources = op.Min(lasts + 1 - resident - forgotten + slots, scalar(length) - 1)
    return [y, *(keep_where(unsqueeze(slots < resident, [1, 3]), _entries(x, sources)) for x in (k, v))]
