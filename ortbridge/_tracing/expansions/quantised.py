"""What the quantised operators mean in real numbers.

They are never replaced: the forward pass keeps the integer kernels. The meanings give the output types of
the runtime's own operators, and straight-through gradients to all.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from onnx import TensorProto

from ..._ir.builder import literal, op
from ..._ir.dims import static_size
from ..._ir.folding import LARGEST_FOLDED
from ..._ir.graph import Graph, Node, Value, constant, placeholder
from ..._ir.inference import output_types
from ..._ir.rewriting import assume_shape
from ..._ir.tensors import along, arange, cast, move_axis, narrow, reshape, reshape_like, swap_last, unsqueeze
from ..._ir.types import FLOAT, INT32, UNDEFINED, Type, dtype_name
from .fused import MICROSOFT, plus
from .fused_attention import attention
from .registry import keyword_arguments


class Rounded(NamedTuple):
    """An integer output: `steps` is rounded, moved by `zero_point` and clamped to its type's range."""

    steps: Value
    zero_point: Value | None
    dtype: int


N_BITS_WEIGHTS = "ortbridge.NBitsWeights"
_MOST_OUTPUTS = 3
_Meaning = Callable[..., Value | Rounded | Sequence[Value]]
_Function = TypeVar("_Function", bound=_Meaning)
MEANINGS: dict[tuple[str, str], _Meaning] = {}


def meaning_of(
    key: tuple[str, str], inputs: Sequence[Value | None], attrs: Any, outputs: int
) -> Sequence[Value | Rounded]:
    results = MEANINGS[key](*inputs, **keyword_arguments(MEANINGS[key], attrs, {}, outputs))
    return [results] if isinstance(results, Value | Rounded) else results


def _types(op_type: str, float_like: int | None, *inputs: Any, **attrs: Any) -> list[Type]:
    try:
        results = meaning_of((MICROSOFT, op_type), inputs, attrs, _MOST_OUTPUTS)
    except (NotImplementedError, ValueError):
        return [Type(UNDEFINED)] * _MOST_OUTPUTS  # the node may still run, but no gradient passes
    dtype = FLOAT if float_like is None else inputs[float_like].dtype
    return [Type(r.dtype, r.steps.type.shape) if isinstance(r, Rounded) else Type(dtype, r.type.shape) for r in results]


def _means(*op_types: str, domain: str = "", float_like: int | None = None) -> Callable[[_Function], _Function]:
    """Register a meaning, in float32. The operator's own float outputs have the type of input `float_like`."""

    def register(meaning: _Function) -> _Function:
        for op_type in op_types:
            MEANINGS[domain, op_type] = meaning
            if domain:
                output_types(op_type, domain=domain)(partial(_types, op_type, float_like))
        return meaning

    return register


def _contributed(op_type: str, float_like: int | None = None) -> Callable[[_Function], _Function]:
    return _means(op_type, domain=MICROSOFT, float_like=float_like)


def real(x: Value) -> Value:
    """The same numbers in float32."""
    if x.data is not None and x.data.size <= LARGEST_FOLDED:
        return constant(x.data.astype(np.float32))
    if dtype_name(x.dtype).startswith(("int4", "uint4", "int2", "uint2", "float4")):
        return op.DequantizeLinear(x, literal(1.0))  # not every runtime can cast these
    return cast(x, FLOAT)


def _spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point for the whole of `x`, each index of an axis or each block, ready to broadcast."""
    parameter = real(parameter)
    if static_size(parameter.type.shape) == 1:
        return reshape(parameter, [])
    if block_size:
        return op.Gather(parameter, arange(x.dim(axis)) // block_size, axis=axis)
    return along(parameter, axis, x.rank) if parameter.rank == 1 else parameter


def _dequantised(x: Value, scale: Value | None, zero_point: Value | None, axis: int = 1, block_size: int = 0) -> Value:
    y = real(x)
    y = y if zero_point is None else y - _spread(zero_point, x, axis, block_size)
    return assume_shape(y if scale is None else y * _spread(scale, x, axis, block_size), x.type.shape)


def _quantised(
    x: Value, scale: Value, zero_point: Value | None, dtype: int, axis: int = 1, block_size: int = 0
) -> Rounded:
    """`dtype` is the output's type where no zero point tells it."""
    steps = assume_shape(real(x) / _spread(scale, x, axis, block_size), x.type.shape)
    if zero_point is None:
        return Rounded(steps, None, dtype)
    return Rounded(steps, _spread(zero_point, x, axis, block_size), zero_point.dtype)


@_means("QuantizeLinear")
@_contributed("QuantizeLinear")
def quantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Rounded:
    return _quantised(x, scale, zero_point, output_dtype or TensorProto.UINT8, axis, block_size)


@_means("DequantizeLinear")
@_contributed("DequantizeLinear", float_like=1)
def dequantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    return _dequantised(x, scale, zero_point, axis, block_size)


@_means("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return matmul_integer_to_float(a, b, None, None, a_zero, b_zero)


@_contributed("MatMulIntegerToFloat", float_like=2)
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value | None,
    b_scale: Value | None,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    # Scales broadcast against the product. A single number can go first, where its gradient is cheaper.
    early = a_scale is not None and a_scale.type.shape == ()
    product = _dequantised(a, a_scale if early else None, a_zero, -2) @ _dequantised(b, None, b_zero, -1)
    for scale in (None if early else a_scale, b_scale):
        product = product if scale is None else product * real(scale)
    return plus(product, None if bias is None else real(bias))


@_contributed("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    return matmul_integer_to_float(a, b, None, b_scale, None, b_zero, bias)


@_means("QLinearMatMul")
def qlinear_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, scale: Value, zero: Value
) -> Rounded:
    product = _dequantised(a, a_scale, a_zero, -2) @ _dequantised(b, b_scale, b_zero, -1)
    return _quantised(product, scale, zero, a.dtype, -2)


@_contributed("QGemm")
def qgemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value | Rounded:
    left, right = _dequantised(a, a_scale, a_zero), _dequantised(b, b_scale, b_zero, 0 if transB else 1)
    shift = None if bias is None else real(bias) * (real(a_scale) * real(b_scale))
    y = op.Gemm(left, right, shift, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return y if scale is None else _quantised(y, scale, zero, a.dtype)


@_means("ConvInteger")
def conv_integer(x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attrs: Any) -> Value:
    return op.Conv(_dequantised(x, None, x_zero), _dequantised(w, None, w_zero, 0), **attrs)


def _channels_first(apply: Callable[[Value], Value], x: Value, channels_last: int) -> Value:
    return move_axis(apply(move_axis(x, -1, 1)), 1, -1) if channels_last else apply(x)


@_means("QLinearConv")
@_contributed("QLinearConv")
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    channels_last: int = 0,
    **attrs: Any,
) -> Rounded:
    kernel = _dequantised(w, w_scale, w_zero, 0)
    shift = None if bias is None else real(bias) * (real(x_scale) * real(w_scale))
    y = _channels_first(lambda x: op.Conv(x, kernel, shift, **attrs), _dequantised(x, x_scale, x_zero), channels_last)
    return _quantised(y, scale, zero, x.dtype)


def _softmax(x: Value, axis: int = -1, opset: int = 13) -> Value:
    return op.Softmax(x, axis=axis) if opset >= 13 else reshape_like(op.Softmax(op.Flatten(x, axis=axis)), x)


def _in_real_numbers(operation: Callable[..., Value], *inputs: Any, channels_last: int = 0, **attrs: Any) -> Rounded:
    """For operators that take (tensor, scale, zero point) for each operand, then the output's two."""
    count = len(inputs) // 3
    first, *rest = (_dequantised(*inputs[3 * i : 3 * i + 3]) for i in range(count))
    scale, zero = [*inputs[3 * count :], None][:2]
    y = _channels_first(lambda x: operation(x, *rest, **attrs), first, channels_last)
    return _quantised(y, scale, zero, inputs[0].dtype)  # type: ignore[arg-type]


for _name in ("Add", "Mul", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"):
    _contributed(f"QLinear{_name}")(partial(_in_real_numbers, getattr(op, _name)))
_contributed("QLinearSoftmax")(partial(_in_real_numbers, _softmax))


@_contributed("QLinearConcat")
def qlinear_concat(scale: Value, zero: Value, *operands: Value, axis: int) -> Rounded:
    return _in_real_numbers(op.Concat, *operands, scale, zero, axis=axis)


@_contributed("QLinearWhere")
def qlinear_where(condition: Value, *operands: Value) -> Rounded:
    return _in_real_numbers(partial(op.Where, condition), *operands)


@_contributed("QAttention", float_like=2)
def qattention(
    x: Value,
    w: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
    *,
    outputs: int,
    **attrs: Any,
) -> list[Value]:
    x, w = _dequantised(x, x_scale, x_zero), _dequantised(w, w_scale, w_zero)
    return attention(x, w, real(bias), mask, None if past is None else real(past), outputs=outputs, **attrs)


@_contributed("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(x: Value, w: Value, r: Value, *others: Any, **attrs: Any) -> Sequence[Value]:
    """The states are rounded inside the kernel, out of reach: this is the recurrence without that rounding."""
    *optional, w_scale, w_zero, r_scale, r_zero = others

    def matrices(q: Value, scale: Value, zero: Value) -> Value:
        scale, zero = (reshape(real(parameter), [q.dim(0), -1, 1]) for parameter in (scale, zero))
        return (swap_last(real(q)) - zero) * scale

    return op.LSTM(x, matrices(w, w_scale, w_zero), matrices(r, r_scale, r_zero), *optional, outputs=3, **attrs)


def _unpacked(packed: Value, bits: int) -> Value:
    """Each byte as the numbers it holds, lowest bits first, along the last axis."""
    if packed.dtype != TensorProto.UINT8 or 8 % bits:
        raise NotImplementedError(f"it packs {bits}-bit numbers into {dtype_name(packed.dtype)}")
    table = (np.arange(256)[:, None] >> np.arange(0, 8, bits)) % 2**bits
    numbers = op.Gather(literal(table, FLOAT), cast(packed, INT32))
    return reshape(numbers, [*packed.dims()[:-1], packed.dim(-1) * (8 // bits)])


def n_bits_weights(
    packed: Value,
    scales: Value,
    zeros: Value | None,
    groups: Value | None,
    *,
    K: int,
    N: Any,
    block_size: int,
    bits: int,
) -> Value:
    """The float32 matrix [N, K] of a MatMulNBits, or some of its rows. `N` may be a size known only at run time.

    In the usual layouts it is one node, which is written out as its body unless tuning has a kernel for it.
    """
    layout = {"K": K, "N": N, "block_size": block_size, "bits": bits}
    stored = [x for x in (packed, scales, zeros) if x is not None]
    is_usual = groups is None and scales.dtype == FLOAT and (zeros is None or zeros.dtype == TensorProto.UINT8)
    if not is_usual or not isinstance(N, int):
        return _expanded(packed, scales, zeros, groups, **layout)
    inner = [placeholder(x.type) for x in stored]
    body = Graph(inner, [_expanded(inner[0], inner[1], None if zeros is None else inner[2], None, **layout)])
    domain, op_type = N_BITS_WEIGHTS.split(".")
    return Node(op_type, stored, layout, [body.outputs[0].type], domain=domain, body=body).outputs[0]


def _expanded(
    packed: Value, scales: Value, zeros: Value | None, groups: Value | None, K: int, N: Any, block_size: int, bits: int
) -> Value:
    blocks = -(-K // block_size)
    if zeros is None:
        zeros = literal(2.0 ** (bits - 1))
    elif zeros.is_float:
        zeros = reshape(real(zeros), [N, blocks])
    else:
        zeros = narrow(_unpacked(reshape(zeros, [N, -(-blocks * bits // 8)]), bits), 1, 0, blocks)

    def per_weight(table: Value) -> Value:
        if table.rank == 0:
            return table
        return unsqueeze(table, [2]) if groups is None else op.Gather(table, narrow(groups, 0, 0, K), axis=1)

    def rows(numbers: Value) -> Value:
        numbers = reshape(numbers, [N, blocks * block_size])
        return numbers if blocks * block_size == K else narrow(numbers, 1, 0, K)

    numbers = _unpacked(reshape(packed, [N, blocks, block_size * bits // 8]), bits)
    numbers = numbers if groups is None else rows(numbers)
    weights = (numbers - per_weight(zeros)) * per_weight(reshape(real(scales), [N, blocks]))
    return rows(weights) if groups is None else weights


@_contributed("MatMulNBits", float_like=0)
def matmul_n_bits(
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    if weight_prepacked:
        raise NotImplementedError("its weights are laid out for one kind of GPU")
    product = real(a) @ swap_last(
        n_bits_weights(packed, scales, zeros, groups, K=K, N=N, block_size=block_size, bits=bits)
    )
    return plus(product, None if bias is None else real(bias))


@_contributed("GatherBlockQuantized", float_like=2)
def gather_block_quantized(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Value:
    if table.dtype == TensorProto.UINT8:
        table = _unpacked(table, bits)
        zeros = literal(2.0 ** (bits - 1)) if zeros is None else _unpacked(zeros, bits)
    return op.Gather(_dequantised(table, scales, zeros, quantize_axis, block_size), indices, axis=gather_axis)
