"""Operators for which older releases of onnx give a wrong function."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np
import onnx

from .._ir.builder import like, op
from .._ir.dims import fresh_shape
from .._ir.graph import Value, context
from .._ir.rewriting import assume_shape
from .._ir.tensors import arange, cast, cast_like, reshape, scalar, unsqueeze
from .._ir.types import BOOL
from .expansions.fused_attention import join_heads, scaled_scores, split_heads


def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> list[Value]:
    """Theirs caps the scores after masking them, which lets hidden keys through. It also gives NaN for a row that
    sees no key, and aligns a causal mask with the start of a padded cache.
    """
    q, k, v = (assume_shape(x, x.type.shape or fresh_shape(3 if q_num_heads else 4)) for x in (q, k, v))
    if is_joined := q.rank == 3:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    k, v = (new if past is None else op.Concat(past, new, axis=2) for past, new in ((past_k, k), (past_v, v)))
    queries, keys = q.dim(2), k.dim(2)

    biases = [] if mask is None else [_bias(mask, q)]
    if biases and context().opsets[""] >= 24 and not (biases[0].type.shape and biases[0].shape[-1] == k.shape[2]):
        biases = [op.Pad(biases[0], [0, keys - biases[0].dim(-1)], like(-np.inf, q), [-1])]
    if lengths is not None:
        lengths = unsqueeze(lengths, [1, 2, 3])
        biases.append(_bias(arange(keys) < lengths, q))
    if is_causal:
        earlier = scalar(0 if past_k is None else past_k.dim(2)) if lengths is None else lengths - queries
        biases.append(_bias(arange(keys) <= unsqueeze(arange(queries), [1]) + earlier, q))

    scores = scaled_scores(q, _for_each_head(k, q), scale)
    capped = op.Tanh(scores / softcap) * softcap if softcap else scores
    bias = reduce(op.Add, biases) if biases else None
    masked = capped if bias is None else capped + bias
    weights = cast_like(op.Softmax(cast(masked, softmax_precision or q.dtype), axis=-1), q)
    if mask is not None or lengths is not None:
        weights = op.Where(op.Equal(op.ReduceMax(bias, [-1]), -np.inf), 0, weights)
    y = weights @ _for_each_head(cast_like(v, q), q)
    return [join_heads(y) if is_joined else y, k, v, (scores, capped, masked, weights)[qk_matmul_output_mode]]


def _bias(mask: Value, q: Value) -> Value:
    return op.Where(mask, like(0, q), like(-np.inf, q)) if mask.dtype == BOOL else cast_like(mask, q)


def _for_each_head(x: Value, q: Value) -> Value:
    """Keys or values, with each head repeated for the heads of `q` that share it."""
    if x.shape[1] == q.shape[1]:
        return x
    batch, groups, length, size = x.dims()
    repeated = op.Expand(unsqueeze(x, [2]), [batch, groups, q.dim(1) // groups, length, size])
    return reshape(repeated, [batch, q.dim(1), length, size])


_RELEASE = tuple(map(int, onnx.__version__.split(".")[:2]))
MENDED_FUNCTIONS: dict[str, Callable[..., list[Value]]] = {"Attention": attention} if _RELEASE < (1, 23) else {}
