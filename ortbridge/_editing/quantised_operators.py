"""Each quantised operator as a float one, between DequantizeLinear and QuantizeLinear nodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto

from .._ir.attributes import from_proto
from .._model.draft import Draft, Scope
from .observing import refusal

MICROSOFT = "com.microsoft"


class Lowering:
    """Writes the nodes that stand for one. `value` gives a stored tensor, or None for a computed one."""

    def __init__(
        self, draft: Draft, scope: Scope, node: NodeProto, value: Callable[[str], np.ndarray | None], opset: int
    ) -> None:
        self.draft, self.scope, self.node, self.opset = draft, scope, node, opset
        self.value, self.attrs = value, {attribute.name: from_proto(attribute) for attribute in node.attribute}
        self.inputs = [*node.input, *[""] * 12]
        self.results = list(node.output)
        self.replaced = [node]

    def stored(self, name: str) -> np.ndarray:
        if (array := self.value(name)) is None:
            raise refusal(self.node, f"reads {name!r}, which is computed and not stored, so it has no float form")
        return array

    def add(self, op_type: str, inputs: Sequence[str], **attrs: Any) -> str:
        name = self.draft.names.claim(f"{self.node.output[0]}/{op_type}")
        self.draft.add_node(op_type, inputs, [name], self.scope, **attrs)
        return name

    def real(self, x: str, scale: str, zero: str, axis: int = 1) -> str:
        per_axis = (scales := self.value(scale)) is not None and scales.size > 1
        return self.add("DequantizeLinear", [x, scale, zero], **({"axis": axis} if per_axis else {}))

    def weight(self, name: str, array: np.ndarray) -> str:
        return self.draft.add_tensor(float_name(name), array, self.scope)

    def bias(self, name: str, x_scale: str, w_scale: str) -> str:
        if not name:
            return ""
        scale = self.stored(x_scale) * self.stored(w_scale)
        return self.weight(name, (self.stored(name) * scale.astype(np.float64)).astype(scale.dtype))

    def finish(
        self, op_type: str, inputs: Sequence[str], rounding: Sequence[str] = (), bias: str = "", **attrs: Any
    ) -> None:
        """The float operator, under the node's name; then its bias, or the scale and zero point of its result."""
        inputs = list(inputs)
        while not inputs[-1]:
            inputs.pop()
        follows = bias or any(rounding)
        outputs = [self.draft.names.claim(float_name(self.results[0]))] if follows else self.results
        node = self.draft.add_node(op_type, inputs, outputs, self.scope, **attrs)
        if self.node.name:
            node.name = self.draft.node_names.claim(float_name(self.node.name)) if follows else self.node.name
        if bias:
            self.draft.add_node("Add", [outputs[0], bias], self.results, self.scope)
        elif follows:
            self.draft.add_node("QuantizeLinear", [outputs[0], *rounding], self.results, self.scope)


def float_name(name: str) -> str:
    """Without the ending that the runtime's quantisers add."""
    for ending in ("_quantized", "_quant", "_Q2", "_Q4", "_Q8"):
        name = name.removesuffix(ending)
    return name


def dequantised(
    q: np.ndarray, scale: np.ndarray, zero: np.ndarray | None, axis: int = 1, block_size: int = 0
) -> np.ndarray:
    def spread(parameter: np.ndarray) -> np.ndarray:
        parameter = parameter.astype(np.float32)
        if parameter.size == 1:
            return parameter.reshape(())
        if block_size:
            return np.take(parameter, np.arange(q.shape[axis]) // block_size, axis)
        return parameter.reshape([-1] + [1] * (q.ndim - 1 - axis % q.ndim)) if parameter.ndim == 1 else parameter

    steps = q.astype(np.float32)
    return np.asarray((steps if zero is None else steps - spread(zero)) * spread(scale), scale.dtype)


def unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    """Each byte as the numbers it holds, lowest bits first, along the last axis."""
    numbers = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
    return numbers.reshape(*packed.shape[:-1], -1)


def _triples(lowering: Lowering, start: int, count: int) -> list[str]:
    return [lowering.real(*lowering.inputs[start + 3 * i : start + 3 * i + 3]) for i in range(count)]  # type: ignore[arg-type]


def _channels_first(lowering: Lowering) -> dict[str, Any]:
    if lowering.attrs.pop("channels_last", 0):
        raise refusal(lowering.node, "has its channels last, as a session saves it; start from the original file")
    return lowering.attrs


def _one_to_one(op_type: str, operands: int) -> Callable[[Lowering], None]:
    def lower(this: Lowering) -> None:
        attrs = _channels_first(this)
        if op_type == "Softmax":
            written_for = attrs.pop("opset", 13)
            if (written_for < 13) != (this.opset < 13) and attrs.get("axis", -1) != -1:
                raise refusal(this.node, f"follows opset {written_for}, and the model opset {this.opset}")
            attrs.setdefault("axis", -1)
        this.finish(op_type, _triples(this, 0, operands), this.inputs[3 * operands :][:2], **attrs)

    return lower


def _concat(this: Lowering) -> None:
    this.finish("Concat", _triples(this, 2, len(this.node.input) // 3), this.inputs[:2], **this.attrs)


def _where(this: Lowering) -> None:
    this.finish("Where", [this.inputs[0], *_triples(this, 1, 2)], this.inputs[7:9])


def _conv(this: Lowering) -> None:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = this.inputs[:9]
    operands = [this.real(x, x_scale, x_zero), this.real(w, w_scale, w_zero, 0), this.bias(bias, x_scale, w_scale)]
    this.finish("Conv", operands, [scale, zero], **_channels_first(this))


def _matmul(this: Lowering) -> None:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = this.inputs[:8]
    this.finish("MatMul", [this.real(a, a_scale, a_zero, -2), this.real(b, b_scale, b_zero, -1)], [scale, zero])


def _gemm(this: Lowering) -> None:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = this.inputs[:9]
    right = this.real(b, b_scale, b_zero, 0 if this.attrs.get("transB") else 1)
    operands = [this.real(a, a_scale, a_zero), right, this.bias(bias, a_scale, b_scale)]
    this.finish("Gemm", operands, [scale, zero], beta=this.attrs.get("alpha", 1.0), **this.attrs)


def _matmul_to_float(this: Lowering) -> None:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = this.inputs[:7]
    this.finish("MatMul", [this.real(a, a_scale, a_zero, -2), this.real(b, b_scale, b_zero, -1)], bias=bias)


def _dynamic_matmul(this: Lowering) -> None:
    a, b, b_scale, b_zero, bias = this.inputs[:5]
    this.finish("MatMul", [a, this.real(b, b_scale, b_zero, -1)], bias=bias)


def _attention(this: Lowering) -> None:
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = this.inputs[:9]
    operands = [this.real(x, x_scale, x_zero), this.real(w, w_scale, w_zero), bias, mask, past]
    this.finish("Attention", operands, domain=MICROSOFT, **this.attrs)


def _lstm(this: Lowering) -> None:
    def matrices(name: str, scale: str, zero: str) -> str:
        q, parameters = this.stored(name), (this.stored(scale), this.stored(zero))
        return this.weight(name, dequantised(q.swapaxes(1, 2), *(p.reshape(len(q), -1, 1) for p in parameters)))  # type: ignore[arg-type]

    x, w, r, *optional = this.inputs[:8]
    this.finish("LSTM", [x, matrices(w, *this.inputs[8:10]), matrices(r, *this.inputs[10:12]), *optional], **this.attrs)


def _matmul_n_bits(this: Lowering) -> None:
    a, packed, scale, zero, groups, bias = this.inputs[:6]
    depth, width, block, bits = *(this.attrs[name] for name in ("K", "N", "block_size")), this.attrs.get("bits", 4)
    if this.attrs.get("weight_prepacked") or 8 % bits:
        raise refusal(this.node, "has weights that are packed for one kind of processor")
    scales = this.stored(scale).reshape(width, -1)
    zeros = this.stored(zero).reshape(width, -1) if zero else np.full(scales.shape, 2 ** (bits - 1))
    zeros = unpacked(zeros, bits) if zeros.dtype == np.uint8 else zeros
    blocks = this.stored(groups)[:depth] if groups else np.arange(depth) // block
    steps = unpacked(this.stored(packed).reshape(width, -1), bits)[:, :depth]
    weight = np.ascontiguousarray(dequantised(steps, scales[:, blocks], zeros[:, blocks]).T)
    this.finish("MatMul", [a, this.weight(packed, weight)], bias=bias)


def _gather_blocks(this: Lowering) -> None:
    table, indices, scale, zero = this.inputs[:4]
    steps, zeros, bits = this.stored(table), this.stored(zero) if zero else None, this.attrs.get("bits", 4)
    if steps.dtype == np.uint8:
        steps, zeros = unpacked(steps, bits), np.array(2 ** (bits - 1)) if zeros is None else unpacked(zeros, bits)
    axis, block = this.attrs.get("quantize_axis", 1), this.attrs.get("block_size", 128)
    weight = this.weight(table, dequantised(steps, this.stored(scale), zeros, axis, block))
    this.finish("Gather", [weight, indices], axis=this.attrs.get("gather_axis", 0))


def lower_integer_product(
    this: Lowering, writers: Mapping[str, NodeProto], readers: Mapping[str, list[NodeProto]]
) -> None:
    """MatMulInteger or ConvInteger, with the Cast and the Mul by both operands' scales that follow it."""

    def only_reader(node: NodeProto, op_type: str) -> NodeProto:
        found = readers.get(node.output[0], [])
        if len(found) != 1 or found[0].op_type != op_type:
            raise refusal(this.node, "is not followed by a Cast and a Mul by its scales, so its weight has no scale")
        return found[0]

    a, b, a_zero, b_zero = this.inputs[:4]
    cast = only_reader(this.node, "Cast")
    scaled = only_reader(cast, "Mul")
    factor = writers.get(scaled.input[scaled.input[0] == cast.output[0]])
    scales = list(factor.input) if factor is not None and factor.op_type == "Mul" else []
    # A dynamically quantised operand tells its own scale.
    own = [w.output[1] if (w := writers.get(x)) and w.op_type == "DynamicQuantizeLinear" else None for x in (a, b)]
    if len(scales) != 2 or not any(own) or not set(filter(None, own)) <= set(scales):
        raise refusal(this.node, "is not scaled as dynamic quantisation writes it, so its weight has no scale")
    a_scale, b_scale = scales if scales[0] == own[0] or scales[1] == own[1] else scales[::-1]
    this.results, this.replaced = list(scaled.output), [this.node, cast, scaled]
    is_conv = this.node.op_type == "ConvInteger"
    operands = [this.real(a, a_scale, a_zero, -2), this.real(b, b_scale, b_zero, 0 if is_conv else -1)]
    this.finish("Conv" if is_conv else "MatMul", operands, **this.attrs)


LOWERINGS: dict[str, Callable[[Lowering], None]] = {
    **{f"QLinear{name}": _one_to_one(name, 2) for name in ("Add", "Mul")},
    **{f"QLinear{name}": _one_to_one(name, 1) for name in ("Sigmoid", "LeakyRelu", "Softmax")},
    **{f"QLinear{name}": _one_to_one(name, 1) for name in ("AveragePool", "GlobalAveragePool")},
    "QLinearConcat": _concat,
    "QLinearWhere": _where,
    "QLinearConv": _conv,
    "QLinearMatMul": _matmul,
    "QGemm": _gemm,
    "MatMulIntegerToFloat": _matmul_to_float,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "QAttention": _attention,
    "DynamicQuantizeLSTM": _lstm,
    "MatMulNBits": _matmul_n_bits,
    "GatherBlockQuantized": _gather_blocks,
}
