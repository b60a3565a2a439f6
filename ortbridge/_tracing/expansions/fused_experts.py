"""ONNX Runtime's mixtures of experts, in the forms that its CPU kernels run."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..._ir import control
from ..._ir.builder import op
from ..._ir.dims import is_static
from ..._ir.graph import Value
from ..._ir.tensors import (
    arange,
    cast,
    cast_like,
    full,
    keep_where,
    narrow,
    reduce_sum,
    reshape,
    reshape_like,
    scalar,
    unsqueeze,
)
from ..._ir.types import INT64
from .fused import contributed
from .fused_attention import any_given
from .quantised import _unpacked, n_bits_weights

_Layer = Callable[[Value, Value], Value]  # from some tokens and the number of their expert

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "gelu": lambda x: op.Gelu(x, approximate="tanh"),
    "identity": lambda x: x,
    "relu": lambda x: op.Relu(x),
    "silu": lambda x: x * op.Sigmoid(x),
}


@contributed("GatedAdd")
def gated_add(x: Value, y: Value, gate: Value, gate_weight: Value | None = None) -> Value:
    return x + y * (gate if gate_weight is None else op.Sigmoid(gate @ gate_weight))


def _activation(
    activation_type: str = "relu",
    swiglu_fusion: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_limit: float = math.inf,
    **others: int,
) -> Callable[[Value], Value]:
    if any(value for name, value in others.items() if name != "accuracy_level"):
        raise NotImplementedError
    if activation_type in _ACTIVATIONS:
        return _ACTIVATIONS[activation_type]
    if (activation_type, swiglu_fusion) != ("swiglu", 1):
        raise NotImplementedError

    def swiglu(x: Value) -> Value:
        pairs = reshape(x, [x.dim(0), x.dim(1) // 2, 2])
        gate, linear = (op.Gather(pairs, position, axis=2) for position in (0, 1))
        if math.isfinite(swiglu_limit):
            gate, linear = op.Min(gate, swiglu_limit), op.Max(op.Min(linear, swiglu_limit), -swiglu_limit)
        return gate * op.Sigmoid(gate * activation_alpha) * (linear + activation_beta if activation_beta else linear)

    return swiglu


def _layer(matrix: Callable[[Value, Any], Value], bias: Value | None) -> _Layer:
    def apply(x: Value, expert: Value) -> Value:
        weights = cast_like(matrix(expert, x.dim(1)), x)
        return op.Gemm(x, weights, bias if bias is None else op.Gather(bias, expert), transB=1)

    return apply


def _mixture(x: Value, chosen: Value, shares: Value, experts: Any, apply: _Layer) -> Value:
    """Each token through its `chosen` experts, [tokens, k], with their results weighted by `shares`.

    The tokens are sorted by expert into blocks of one size, which a Scan takes in turn. With blocks of the
    average load, padding at most doubles the work, and only one expert's matrices exist at a time.
    """
    tokens = op.Flatten(x, axis=x.rank - 1)
    owners = reshape(chosen, [-1])
    size = scalar((owners.dim(0) + experts - 1) // experts)
    is_owner = cast(op.Equal(unsqueeze(owners, [1]), arange(experts)), INT64)
    blocks = (reduce_sum(is_owner, [0]) + size - 1) // size
    ends = op.CumSum(blocks, 0)
    turns = reduce_sum(op.CumSum(is_owner, 0, exclusive=1) * is_owner, [1])
    slots = op.Gather(ends - blocks, owners) * size + turns
    count = op.Gather(ends, -1)
    # A slot of padding takes the first token. Nothing reads its result, so it gets no gradient.
    sources = op.ScatterElements(full([count * size], 0, INT64), slots, arange(owners.dim(0)) // scalar(chosen.dim(1)))
    sorted_tokens = op.Gather(tokens, reshape(sources, [count, size]))
    block_owners = reduce_sum(cast(unsqueeze(arange(count), [1]) >= ends, INT64), [1])
    _, (results,) = control.scan([], [sorted_tokens, block_owners], lambda _, block: ([], [apply(*block)]))
    own = op.Gather(op.Flatten(results, axis=2), reshape_like(slots, chosen))
    return reshape_like(reduce_sum(own * unsqueeze(shares, [2]), [1]), x)


def _route(logits: Value, k: int, normalises: bool) -> tuple[Value, Value]:
    best, chosen = op.TopK(logits, [k], axis=1, outputs=2)
    return chosen, op.Softmax(best, axis=1) if normalises else op.GatherElements(
        op.Softmax(logits, axis=1), chosen, axis=1
    )


@contributed("MoE")
def mixture_of_experts(
    x: Value,
    logits: Value,
    first: Value,
    first_bias: Value | None,
    second: Value,
    second_bias: Value | None = None,
    *third: Value | None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    **attrs: Any,
) -> Value | None:
    if any_given(third):
        return None
    activate = _activation(**attrs)
    # Older files declare the two last axes the other way round, over the same data.
    up, down = (
        _layer(lambda expert, width, stack=stack: reshape(op.Gather(stack, expert), [-1, width]), bias)  # type: ignore[misc]
        for stack, bias in ((first, first_bias), (second, second_bias))
    )
    chosen, shares = _route(logits, k, bool(normalize_routing_weights))
    return _mixture(x, chosen, shares, logits.dim(1), lambda block, expert: down(activate(up(block, expert)), expert))


@contributed("QMoE")
def quantised_mixture_of_experts(
    x: Value,
    logits: Value,
    first: Value,
    first_scales: Value | None,
    first_bias: Value | None,
    second: Value,
    second_scales: Value | None,
    second_bias: Value | None = None,
    *rest: Value | None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **attrs: Any,
) -> Value | None:
    first_zeros, second_zeros, _, router_weights = (*rest[3:7], *[None] * 4)[:4]
    if any_given((*rest[:3], *rest[7:])) or quant_type != "int" or weights_prepacked == 1:
        return None

    def layer(packed: Value, scales: Value | None, zeros: Value | None, bias: Value | None, bits: int) -> _Layer:
        if scales is None or bits not in (2, 4, 8) or not is_static(packed.type.shape):
            raise NotImplementedError

        def matrix(expert: Value, _: Any) -> Value:
            width = packed.dim(2) * (8 // bits)
            rows, own_zeros = scales.dim(1), zeros if zeros is None else op.Gather(zeros, expert)
            if own_zeros is not None and own_zeros.rank == 1:  # those of several rows share a byte
                own_zeros = narrow(_unpacked(own_zeros, bits), 0, 0, rows)
            block = width if scales.rank == 2 else block_size or width // scales.dim(2)
            own = (op.Gather(packed, expert), op.Gather(scales, expert), own_zeros)
            return n_bits_weights(*own, None, K=width, N=rows, block_size=block, bits=bits)

        return _layer(matrix, bias)

    activate = _activation(**attrs)
    up = layer(first, first_scales, first_zeros, first_bias, fc1_expert_weight_bits or expert_weight_bits)
    down = layer(second, second_scales, second_zeros, second_bias, fc2_expert_weight_bits or expert_weight_bits)
    chosen, shares = _route(logits, k, normalises=True)  # the CPU kernel does so whatever the attribute says
    if router_weights is not None:
        shares = op.GatherElements(router_weights, chosen, axis=1)
        shares = shares / reduce_sum(shares, [1], keepdims=True) if normalize_routing_weights else shares
        shares = keep_where(shares > 0, shares)
    return _mixture(x, chosen, shares, logits.dim(1), lambda block, expert: down(activate(up(block, expert)), expert))
