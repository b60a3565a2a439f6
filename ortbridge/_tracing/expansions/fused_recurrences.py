"""ONNX Runtime's operators for language models with a recurrent state: linear attention and its convolution."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..._ir import control
from ..._ir.builder import like, op, vector
from ..._ir.graph import Value
from ..._ir.rewriting import assume_shape
from ..._ir.tensors import (
    arange,
    cast_like,
    full,
    keep_where,
    narrow,
    reduce_sum,
    reshape,
    reshape_like,
    scalar,
    swap_last,
    transpose,
    unsqueeze,
    widen,
)
from .fused import contributed, plus, rms_normalization

# Tokens in a chunk; a power of two. A decay for each key feature needs a tensor of chunk × chunk × features.
_CHUNK, _CHUNK_FOR_FEATURE_DECAY = 64, 16
_LOWEST_DECAY = -80.0  # which forgets everything, and keeps sums of logarithms exact enough to subtract


def _channels_first(x: Value, channels: Any) -> Value:
    return swap_last(reshape(x, [x.dim(0), x.dim(1), channels]))


@contributed("CausalConvWithState")
def causal_convolution(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    channels_last: int = 0,
    ndim: int = 1,
    state_window: int = 0,
    outputs: int,
) -> list[Value] | None:
    if ndim != 1 or state_window or outputs > 2 or activation not in ("none", "silu", "swish"):
        return None
    original, taps = x, weight.dim(2)
    if channels_last:
        x = _channels_first(x, weight.dim(0))
        past = None if past is None else _channels_first(past, weight.dim(0))
    length, reach = x.dim(2), (taps - 1) * dilation
    padded = op.Concat(full([x.dim(0), x.dim(1), reach], 0, x.dtype) if past is None else past, x, axis=2)
    if isinstance(taps, int):  # a few shifted products are cheaper than a Conv with thousands of groups
        shifted = [
            assume_shape(narrow(padded, 2, tap * dilation, length + tap * dilation), x.shape) for tap in range(taps)
        ]
        y = op.Sum(*(part * op.Gather(weight, tap, axis=2) for tap, part in enumerate(shifted)))
    else:
        y = reduce_sum(
            op.Gather(padded, unsqueeze(arange(length), [1]) + arange(taps) * dilation, axis=2) * weight, [3]
        )
    y = assume_shape(plus(y, bias if bias is None else unsqueeze(bias, [1])), x.shape)
    y, state = y if activation == "none" else y * op.Sigmoid(y), narrow(padded, 2, length)
    if channels_last:
        return [
            reshape_like(swap_last(y), original),
            reshape(swap_last(state), [x.dim(0), reach, *original.dims()[2:]]),
        ]
    return [y, state]


@contributed("LinearAttentionGate")
def linear_attention_gate(a: Value, bias: Value, scale: Value, b: Value | None = None) -> list[Value]:
    return [cast_like(op.Softplus(cast_like(a, bias) + bias) * scale, a), *([] if b is None else [op.Sigmoid(b)])]


@contributed("GatedRMSNorm")
def gated_rms_normalization(
    x: Value, gain: Value, gate: Value, *, epsilon: float = 1e-5, activation: str = "silu"
) -> Value | None:
    if activation not in ("sigmoid", "silu", "swish"):
        return None
    heads, gate = reshape(x, [*x.dims()[:-1], x.dim(-1) // gain.dim(0), gain.dim(0)]), widen(gate)
    y = reshape_like(rms_normalization(heads, widen(gain), epsilon=epsilon)[0], x) * op.Sigmoid(gate)
    return cast_like(y if activation == "sigmoid" else y * gate, x)


def _inverse_of_identity_plus(lower: Value, size: int) -> Value:
    """For strictly lower triangular matrices. Each round joins pairs of diagonal blocks whose inverses are known."""
    row, column = np.indices((size, size))
    inverse = like(np.eye(size), lower)
    for width in 2 ** np.arange(int(math.log2(size))):
        corners = lower * ((row // width % 2 == 1) & (column // width == row // width - 1))
        inverse = inverse - (corners if width == 1 else inverse @ corners @ inverse)
    return inverse


@contributed("LinearAttention")
def linear_attention(
    query: Value,
    k: Value,
    v: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    state_window: int = 0,
    chunk_size: int = 64,  # a hint for the kernels
) -> list[Value] | None:
    """The state S decays, then gains k ⊗ u; u is v, or under the delta rule β(v − kS). The output is qS.

    Only one state for each chunk of tokens is made, and so saved for the gradient. Within a chunk, what
    earlier tokens added to the state is read through products of pairs of tokens.
    """
    decay, beta = decay if "gated" in update_rule else None, beta if "delta" in update_rule else None
    is_known = update_rule in ("linear", "gated", "delta", "gated_delta") and not state_window
    if not is_known or ("gated" in update_rule and decay is None) or ("delta" in update_rule and beta is None):
        return None
    (batch, length, _), heads = query.dims(), kv_num_heads
    key_size, value_size = query.dim(2) // q_num_heads, v.dim(2) // heads
    is_by_head = decay is None or decay.shape[2] == heads
    size = _CHUNK if is_by_head else _CHUNK_FOR_FEATURE_DECAY
    while isinstance(length, int) and size > 2 and size >= 2 * length:
        size //= 2
    chunks = (length + size - 1) // size

    def in_chunks(x: Value, count: Any, features: Any, group: int = 1) -> Value:
        """As [chunks, batch, heads, group, size, features]. Fewer heads are repeated, and zeros change no state."""
        x = op.Pad(widen(x), vector([0, 0, 0, 0, chunks * size - length, 0]))
        x = transpose(reshape(x, [batch, chunks, size, count, group, features]), [1, 0, 3, 4, 2, 5])
        if not (isinstance(count, int) and count == heads):
            x = op.Gather(x, arange(heads) * scalar(count) // heads, axis=2)
        return x

    q = in_chunks(query, min(q_num_heads, heads), key_size, max(q_num_heads // heads, 1))
    k, u = in_chunks(k, k.dim(2) // key_size, key_size), in_chunks(v, heads, value_size)
    is_seen = np.tri(size, dtype=bool)
    logs = None
    if decay is not None:
        logs = op.CumSum(op.Max(in_chunks(decay, heads, decay.dim(2) // heads), _LOWEST_DECAY), 4)
        gaps = logs - swap_last(logs) if is_by_head else unsqueeze(logs, [5]) - unsqueeze(logs, [4])
        kept = op.Exp(op.Where(is_seen if is_by_head else is_seen[..., None], gaps, -np.inf))

    def pairs(x: Value) -> Value:
        """How much of each key, up to the present one, `x` finds in the state."""
        if logs is None:
            return keep_where(is_seen, x @ swap_last(k))  # type: ignore[arg-type]
        return x @ swap_last(k) * kept if is_by_head else reduce_sum(unsqueeze(x, [5]) * unsqueeze(k, [4]) * kept, [6])

    def decayed(x: Value) -> Value:
        return x if logs is None else x * op.Exp(logs)

    parts = {"keys": swap_last(k)}
    if logs is not None:
        last = narrow(logs, 4, size - 1)
        parts = {"keys": swap_last(k * op.Exp(last - logs)), "decay": swap_last(op.Exp(last))}
    if beta is not None:
        rate = in_chunks(beta, beta.dim(2), 1)
        inverse = _inverse_of_identity_plus(pairs(k) * rate, size)
        u, parts["erased"] = inverse @ (u * rate), inverse @ (decayed(k) * rate)
    parts["values"] = u

    def step(carried: list[Value], slices: list[Value]) -> tuple[list[Value], list[Value]]:
        (state,), part = carried, dict(zip(parts, slices, strict=True))
        added = part["values"] - part["erased"] @ state if "erased" in part else part["values"]
        return [(state * part["decay"] if "decay" in part else state) + part["keys"] @ added], [state, added]

    shape = [batch, heads, 1, key_size, value_size]
    first = full(shape, 0, q.dtype) if past is None else reshape(widen(past), shape)
    (final,), (states, added) = control.scan([first], list(parts.values()), step)
    y = decayed(q) @ states + pairs(q) @ added
    y = y * scale if scale else y / op.Sqrt(cast_like(scalar(key_size), y))
    y = reshape(transpose(y, [1, 0, 4, 2, 3, 5]), [batch, chunks * size, value_size * max(q_num_heads, heads)])
    y = assume_shape(narrow(y, 1, 0, length), (*query.shape[:2], y.shape[2]))
    return [
        cast_like(y, query),
        cast_like(reshape(final, [batch, heads, key_size, value_size]), query if past is None else past),
    ]
