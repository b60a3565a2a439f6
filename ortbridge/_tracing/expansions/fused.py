"""The fused operators that ONNX Runtime's optimisers leave in saved files, and its legacy ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..._ir.builder import like, op
from ..._ir.graph import Value
from ..._ir.tensors import (
    END,
    along,
    arange,
    cast,
    cast_like,
    full,
    move_axis,
    reduce_mean,
    reduce_sum,
    swap_last,
    widen,
)
from ..._ir.types import INT32
from .registry import expansion

MICROSOFT = "com.microsoft"
contributed = partial(expansion, domain=MICROSOFT)


def plus(x: Value, addend: Value | None) -> Value:
    return x if addend is None else x + addend


@contributed("Gelu", "BiasGelu")
def gelu(x: Value, bias: Value | None = None) -> Value:
    return op.Gelu(plus(x, bias))


@contributed("FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return op.Gelu(plus(x, bias), approximate="tanh")


@contributed("QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return x * op.Sigmoid(x * alpha)


@expansion("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    return op.Tanh(x * beta) * alpha


@expansion("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return op.Softplus(x * beta) * alpha


@expansion("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


@expansion("Scale")
def scale_(x: Value, *, scale: float = 1.0) -> Value:
    return x * scale


@expansion("ImageScaler")
def image_scaler(x: Value, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Value:
    return plus(x * scale, along(like(bias, x), 1, 4) if bias else None)


@expansion("Crop")
def crop(x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    left, top, right, bottom = border
    ends = [top + scale[0], left + scale[1]] if scale else [-bottom or END, -right or END]
    return op.Slice(x, [top, left], ends, [2, 3])


# Each activation's parameters, in the order that FusedConv lists them.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh", "HardSwish"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ParametricSoftplus", "ScaledTanh"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
_NOT_PLAIN_OPERATORS: dict[str, Callable[..., Value]] = {
    "Clip": lambda x, **bounds: op.Clip(x, bounds.get("min"), bounds.get("max")),
    "ParametricSoftplus": parametric_softplus,
    "ScaledTanh": scaled_tanh,
}


def _activate(x: Value, name: str, parameters: dict[str, float]) -> Value | None:
    if name not in _ACTIVATIONS:
        return None if name else x
    activation = _NOT_PLAIN_OPERATORS.get(name) or getattr(op, name)
    return activation(x, **{key: parameters[key] for key in _ACTIVATIONS[name] if key in parameters})


@contributed("FusedGemm")
def fused_gemm(*inputs: Value | None, activation: str = "", **attrs: Any) -> Value | None:
    names = [name for name in attrs if name.startswith("activation_")]
    parameters = {name.removeprefix("activation_"): attrs.pop(name) for name in names}
    return _activate(op.Gemm(*inputs, **attrs), activation, parameters)


@contributed("FusedConv")
def fused_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attrs: Any,
) -> Value | None:
    parameters = dict(zip(_ACTIVATIONS.get(activation, ()), activation_params, strict=False))
    return _activate(plus(op.Conv(x, w, bias, **attrs), residual), activation, parameters)


@contributed("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, transposed: int, batch_in_the_middle: int) -> Value:
        x = move_axis(x, 0, -2) if batch_in_the_middle else x
        return swap_last(x) if transposed and x.rank > 1 else x

    return arranged(a, transA, transBatchA) @ arranged(b, transB, transBatchB) * alpha


@contributed("CDist")
def distances(a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value | None:
    squares = op.Gemm(a, b, reduce_sum(b * b, [1]), alpha=-2.0, transB=1) + reduce_sum(a * a, [1], keepdims=True)
    if metric == "euclidean":
        return op.Sqrt(op.Where(squares <= 0, 0, squares))
    return op.Abs(squares) if metric == "sqeuclidean" else None


@expansion("SimplifiedLayerNormalization")
def rms_normalization(x: Value, gain: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Any:
    wide = widen(x)
    axes = [-1] if axis == -1 else range(axis % x.rank, x.rank)
    inverse = op.Reciprocal(op.Sqrt(reduce_mean(wide * wide, axes, keepdims=True) + epsilon))
    return cast_like(wide * inverse * cast_like(gain, wide), gain), cast(inverse, stash_type)


@contributed("SkipLayerNormalization")
def skip_layer_normalization(
    x: Value, skip: Value, gain: Value, shift: Value | None = None, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = plus(x, bias) + skip
    normalise = partial(op.LayerNormalization, total, gain, shift, epsilon=epsilon)
    # The statistics come from a node of their own, which is dropped unless they are read.
    return [normalise(), *normalise(outputs=3)[1:], total]


@contributed("SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    x: Value, skip: Value, gain: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = plus(x, bias) + skip
    y, inverse = rms_normalization(total, gain, epsilon=epsilon)
    return [y, full(op.Shape(inverse), 0, inverse.dtype), inverse, total]


@contributed("EmbedLayerNormalization")
def embed_layer_normalization(
    word_ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gain: Value,
    shift: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    position_ids = arange(word_ids.dim(1)) if position_ids is None else position_ids
    total = op.Gather(words, word_ids) + op.Gather(positions, position_ids)
    if segment_ids is not None:
        total = total + op.Gather(segments, segment_ids)
    lengths = full([word_ids.dim(0)], 0, INT32) if mask is None else reduce_sum(cast(op.Equal(mask, 1), INT32), [1])
    return [op.LayerNormalization(total, gain, shift, epsilon=epsilon), lengths, total]
