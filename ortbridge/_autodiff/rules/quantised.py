"""Straight-through gradients: rounding counts as the identity, and saturation stops the gradient.

The gradient of a quantised integer is per step of that integer, in float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes

from ..._ir.builder import emit, op
from ..._ir.graph import Node, Value
from ..._ir.rewriting import alias, inline
from ..._ir.tensors import cast, keep_where
from ..._ir.types import FLOAT, UNDEFINED, dtype_name, numpy_dtype
from ..._tracing.expansions.fused import MICROSOFT, plus
from ..._tracing.expansions.quantised import MEANINGS, Rounded, meaning_of, real
from ..cotangents import cotangent_type
from ..custom import OWN_DOMAIN
from ..registry import QUANTISERS, gradient, lowering
from ..sweep import Gradients, vjp


def _unrounded(result: Value | Rounded, dtype: int) -> Value:
    if isinstance(result, Value):
        return result
    steps, zero_point, _ = result
    is_integer = "int" in dtype_name(dtype)
    limits = (ml_dtypes.iinfo if is_integer else ml_dtypes.finfo)(numpy_dtype(dtype))
    unclamped = plus(op.Round(steps) if is_integer else steps, zero_point)
    return keep_where((unclamped >= float(limits.min)) & (unclamped <= float(limits.max)), plus(steps, zero_point))


def straight_through(node: Node, gradients: Gradients, wanted: Sequence[bool]) -> list[Value | None]:
    """The gradient of what the node means. Of that computation, only what the gradient reads is run."""
    inputs = [alias(real(x)) if is_wanted else x for x, is_wanted in zip(node.inputs, wanted, strict=True)]
    results = meaning_of((node.domain, node.op_type), inputs, node.attrs, len(node.outputs))
    if any(y.dtype == UNDEFINED for y in node.outputs):
        raise NotImplementedError("the type of its output is not known")
    outputs = [_unrounded(result, y.dtype) for result, y in zip(results, node.outputs, strict=False)]
    _, pull_back = vjp(outputs, [x for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted])
    found = iter(pull_back([None if g is None else cast(g, FLOAT) for g in gradients]))
    spread = [next(found) if is_wanted else None for is_wanted in wanted]
    return [g if g is None else cast(g, cotangent_type(x).dtype) for g, x in zip(spread, node.inputs, strict=True)]


for _domain, _op_type in MEANINGS:
    gradient(_op_type, domain=_domain, takes_node=True)(straight_through)
QUANTISERS.update(MEANINGS, {("", "DynamicQuantizeLinear")})


@gradient("DynamicQuantizeLinear")
def dynamic_quantize_linear(g: tuple[Value | None, ...], y: tuple[Value, ...], x: Value) -> Value | None:
    """Where the result is dequantised again, the two paths through the scale cancel."""
    (q, scale, zero_point), (for_q, for_scale, _) = y, g
    direct = None
    if for_q is not None:
        direct = for_q / scale
        through_q = -op.ReduceSum(direct * (real(q) - real(zero_point)), keepdims=0)
        for_scale = plus(through_q, for_scale)
    if for_scale is None:
        return None
    x = alias(x)
    extent = op.Relu(op.ReduceMax(x, keepdims=0)) + op.Relu(-op.ReduceMin(x, keepdims=0))
    (through_scale,) = vjp([extent], [x])[1]([for_scale / 255])
    assert through_scale is not None
    return plus(through_scale, direct)


@lowering("NBitsWeights", domain=OWN_DOMAIN, takes_node=True)
def expand_step_by_step(node: Node, active: Sequence[bool]) -> Any:
    assert node.body is not None
    return inline(node.body, node.inputs)


@lowering("DynamicQuantizeMatMul", domain=MICROSOFT, takes_node=True)
def quantise_separately(node: Node, active: Sequence[bool]) -> Any:
    """A gradient for the weights' scale is a product with the rounded input, which the fused node hides."""
    if not any(active[1:4]):
        return None
    a, b, b_scale, *rest = node.inputs
    q, scale, zero_point = op.DynamicQuantizeLinear(a, outputs=3)
    return emit("MatMulIntegerToFloat", [q, b, scale, b_scale, zero_point, *rest], {}, domain=MICROSOFT)
