"""ONNX Runtime's rotary position embeddings."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..._ir.builder import op
from ..._ir.graph import Value
from ..._ir.rewriting import assume_shape
from ..._ir.tensors import arange, narrow, reshape, reshape_like, transpose, unsqueeze
from .fused import contributed
from .fused_attention import split_heads


def rotate(x: Value, positions: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """Rotate the leading features of [batch, heads, length, size]; `positions` is [batch or 1, length]."""
    return _rotate_by(x, op.Gather(cos, positions), op.Gather(sin, positions), interleaved)


def _rotate_by(x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    half, cos, sin = cos.dim(2), unsqueeze(cos, [1]), unsqueeze(sin, [1])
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
        heads = split_heads(x, num_heads if rotary_embedding_dim else x.dim(2) // (cos.dim(1) * 2))
    if positions.rank < 2:
        positions = unsqueeze(arange(heads.dim(2)) + positions, [0])
    rotated = rotate(heads, positions, cos, sin, interleaved)
    return reshape_like(transpose(rotated, [0, 2, 1, 3]), x) if x.rank == 3 else rotated


@contributed("MRotaryEmbedding")
def multimodal_rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value | None:
    """Each token has three positions, in time, height and width, and each frequency turns with one of them."""
    half = sum(mrope_section)
    if is_packed_batching or mrope_layout not in (0, 1) or (isinstance(cos.shape[1], int) and cos.shape[1] != half):
        return None
    streams, frequencies = np.repeat(np.arange(3), mrope_section), np.arange(half)
    if mrope_layout:
        streams = np.where(frequencies < np.take(mrope_section, frequencies % 3) * 3, frequencies % 3, 0)
    entries = transpose(op.Gather(positions, streams), [1, 2, 0]) * half + frequencies
    cos, sin = (op.Gather(reshape(assume_shape(t, (t.shape[0], half)), [-1]), entries) * scale for t in (cos, sin))
    if x.rank == 4:
        return _rotate_by(x, cos, sin, interleaved)
    heads = split_heads(x, num_heads if rotary_embedding_dim else x.dim(2) // (half * 2))
    return reshape_like(transpose(_rotate_by(heads, cos, sin, interleaved), [0, 2, 1, 3]), x)
