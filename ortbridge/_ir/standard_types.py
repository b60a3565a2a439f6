"""Output types of standard operators whose inference in ONNX is absent or wrong."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any

from .dims import Dim, Shape, broadcast_shapes, floor_divide, fresh_dim, product, total
from .graph import Value
from .inference import output_types, sizes_in
from .types import Type


def einsum_labels(equation: str, operands: Sequence[Value]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with a letter for every axis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [x.rank - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(hidden)]
    if len(spare) < max(hidden):
        raise NotImplementedError("it has more axes than there are letters")
    if not arrow:
        result = "..." + "".join(letter for letter in sorted(string.ascii_letters) if left.count(letter) == 1)
    terms = [term.replace("...", spare[len(spare) - n :]) for term, n in zip(terms, hidden, strict=True)]
    return terms, result.replace("...", spare)


@output_types("Einsum")
def _einsum_type(*operands: Value, equation: str) -> Type:
    """ONNX's inference overlooks that a label of size 1 broadcasts."""
    terms, result = einsum_labels(equation, operands)
    sizes = [pair for term, x in zip(terms, operands, strict=True) for pair in zip(term, x.shape, strict=True)]
    shapes = [broadcast_shapes([(size,) for label, size in sizes if label == wanted]) or () for wanted in result]
    return Type(operands[0].dtype, tuple(shape[0] for shape in shapes))


@output_types("STFT")
def _stft_type(signal: Value, step: Value, window: Any = None, length: Any = None, onesided: int = 1) -> Type:
    """ONNX's inference rejects signals without the last axis, which the runtime takes."""
    samples, (stride,) = signal.shape[1], sizes_in(step) or [None]
    (size,) = (sizes_in(length) or [None]) if length is not None else (samples,) if window is None else window.shape
    if not isinstance(size, int):
        return Type(signal.dtype, (signal.shape[0], fresh_dim(), fresh_dim(), 2))
    frames: Dim = fresh_dim()
    if isinstance(samples, int) and isinstance(stride, int) and samples >= size and stride > 0:
        frames = (samples - size) // stride + 1
    return Type(signal.dtype, (signal.shape[0], frames, size // 2 + 1 if onesided else size, 2))


@output_types("GroupNormalization", "MeanVarianceNormalization")
def _same_type(x: Value, *parameters: Value, **_: Any) -> Type:
    return x.type


@output_types("Attention")
def _attention_types(
    q: Value, k: Value, v: Value, mask: Any = None, past_key: Any = None, *others: Any, **attrs: Any
) -> list[Type]:
    """ONNX's inference takes unknown sizes for 0."""

    def by_head(x: Value, heads: str) -> Shape:
        if x.rank == 4:
            return x.shape
        batch, length, width = x.shape
        return batch, attrs[heads], length, floor_divide(width, attrs[heads])

    if any(x.type.shape is None for x in (q, k, v)):
        return [Type(q.dtype), Type(q.dtype), Type(v.dtype), Type(q.dtype)]
    batch, heads, queries, _ = by_head(q, "q_num_heads")
    (_, groups, keys, key_width), width = by_head(k, "kv_num_heads"), by_head(v, "kv_num_heads")[3]
    if past_key is not None:
        past = None if past_key.type.shape is None else past_key.shape[2]
        keys = fresh_dim() if past is None else total([past, keys])
    return [
        Type(q.dtype, (batch, heads, queries, width) if q.rank == 4 else (batch, queries, product([heads, width]))),
        Type(q.dtype, (batch, groups, keys, key_width)),
        Type(v.dtype, (batch, groups, keys, width)),
        Type(q.dtype, (batch, heads, queries, keys)),
    ]
