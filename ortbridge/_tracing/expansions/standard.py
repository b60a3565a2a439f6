"""Standard operators that are better not handed to the runtime as they are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..._ir.attributes import schema_of
from ..._ir.builder import op, vector
from ..._ir.dims import broadcast_shapes
from ..._ir.graph import Graph, Node, Value, ordered_nodes, placeholder
from ..._ir.inference import output_types
from ..._ir.tensors import along, cast, cast_like, reduce_mean, reshape, widen
from ..._ir.types import DOUBLE, FLOATS, INT64, UNDEFINED, Type
from .registry import expansion


@expansion("CastLike")
def cast_to_peer(x: Value, peer: Value, **attrs: object) -> Value | None:
    return None if peer.dtype == UNDEFINED else op.Cast(x, to=peer.dtype, **attrs)


@expansion("Transpose")
def drop_idle_transpose(x: Value, *, perm: list[int] | None = None) -> Value | None:
    """The optimiser of older runtimes takes one that moves nothing for a real one, if a Gemm follows."""
    return op.Identity(x) if perm and perm == list(range(len(perm))) else None


@output_types("PRelu")
def _prelu_type(x: Value, slope: Value) -> Type:
    """The runtime also lets the slope widen `x`. Unknown sizes of `x` are taken to be the full ones."""
    sizes = zip(x.shape[::-1], slope.shape[::-1], strict=False)
    widens = slope.rank > x.rank or any(own == 1 and other != 1 for own, other in sizes)
    return x.type.with_shape(broadcast_shapes([x.shape, slope.shape])) if widens else x.type


@expansion("BitCast")
def float_from_bits(bits: Value, *, to: int) -> Sequence[Value] | None:
    """A float made from another float's bits gets that float as an extra input, to show that it depends on it."""
    if to not in FLOATS or bits.is_float:
        return None
    sources = [n.inputs[0] for n in ordered_nodes([bits]) if n.kind == "BitCast" and n.inputs[0].is_float]
    parameters = [placeholder(value.type) for value in (bits, *sources)]
    result = op.BitCast(parameters[0], to=to)
    return Node("BitCast", [bits, *sources], {"to": to}, [result.type], body=Graph(parameters, [result])).outputs


@expansion("DFT")
def real_inverse_dft(x: Value, length: Any = None, axis: Any = None, *, inverse: int, onesided: int) -> Value | None:
    """Fill up a short spectrum. Left to the runtime, its last bin would count once instead of twice."""
    if not (inverse and onesided) or length is None:
        return None
    axes = op.Reshape(-2 if axis is None else axis, [1])
    missing = op.Max(reshape(cast(length, INT64), [1]) // 2 + 1 - op.Gather(op.Shape(x), axes), 0)
    return op.DFT(op.Pad(x, vector([0, missing]), None, axes), length, axis, inverse=1, onesided=1)


def normalise_batch(
    x: Value, scale: Value, bias: Value, old_mean: Value, old_variance: Value, epsilon: float, momentum: float
) -> tuple[list[Value], Value, Value]:
    """The outputs of a BatchNormalization in training mode; then the batch's mean and biased variance."""
    wide = widen(x)
    axes = [0, *range(2, x.rank)]
    mean = reduce_mean(wide, axes, keepdims=True)
    centred = wide - mean
    variance = reshape(reduce_mean(centred * centred, axes), [-1])
    gain = cast_like(scale, wide) / op.Sqrt(variance + epsilon)
    y = centred * along(gain, 1, x.rank) + along(cast_like(bias, wide), 1, x.rank)
    mean = reshape(mean, [-1])
    pairs = ((old_mean, mean), (old_variance, variance))
    running = [old * momentum + cast_like(new, old) * (1 - momentum) for old, new in pairs]
    return [cast_like(y, x), *running, mean, 1 / op.Sqrt(variance + epsilon)], mean, variance


@expansion("BatchNormalization")
def batch_normalization(
    x: Value, scale: Value, bias: Value, mean: Value, var: Value, *, epsilon: float, momentum: float, training_mode: int
) -> list[Value] | None:
    """In training mode the runtime's kernel overwrites its running statistics, which are our inputs."""
    return normalise_batch(x, scale, bias, mean, var, epsilon, momentum)[0] if training_mode else None


@expansion("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value | None:
    return normalise_instances(x, scale, bias, epsilon) if x.dtype == DOUBLE else None


def normalise_instances(x: Value, scale: Value, bias: Value, epsilon: float = 1e-5) -> Value:
    """InstanceNormalization, also in float64, for which the runtime has no kernel."""
    if x.dtype != DOUBLE:
        return op.InstanceNormalization(x, scale, bias, epsilon=epsilon)
    axes = range(2, x.rank)
    centred = x - reduce_mean(x, axes, keepdims=True)
    gain = along(scale, 1, x.rank) / op.Sqrt(reduce_mean(centred * centred, axes, keepdims=True) + epsilon)
    return centred * gain + along(bias, 1, x.rank)


def _in_float64(op_type: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Register a formula for an operator that has no float64 kernel in some runtime.

    The runtime runs these through their function bodies, but finds those only in some opsets. Each formula
    takes the same side of a kink as the operator's gradient rule.
    """

    def register(formula: Callable[..., Value]) -> Callable[..., Value]:
        @expansion(op_type)
        def expand(x: Value, *others: Value, **attrs: Any) -> Value | None:
            schema = schema_of(op_type)
            return formula(x, *others, **{**schema.defaults, **attrs}) if schema and x.dtype == DOUBLE else None

        return formula

    return register


@_in_float64("PRelu")
@_in_float64("LeakyRelu")
def leaky_relu(x: Value, alpha: Any) -> Value:
    return op.Where(x > 0, x, x * alpha)


@_in_float64("ThresholdedRelu")
def thresholded_relu(x: Value, alpha: float) -> Value:
    return op.Where(x > alpha, x, 0)


@_in_float64("Elu")
def elu(x: Value, alpha: float) -> Value:
    return op.Where(x > 0, x, (op.Exp(op.Where(x > 0, 0, x)) - 1) * alpha)


@_in_float64("Selu")
def selu(x: Value, alpha: float, gamma: float) -> Value:
    return elu(x, alpha) * gamma


@_in_float64("Celu")
def celu(x: Value, alpha: float) -> Value:
    return op.Where(x > 0, x, (op.Exp(op.Where(x > 0, 0, x) / alpha) - 1) * alpha)


@_in_float64("HardSigmoid")
def hard_sigmoid(x: Value, alpha: float, beta: float) -> Value:
    line = x * alpha + beta
    return op.Where(line <= 0, 0, op.Where(line >= 1, 1, line))


@_in_float64("HardSwish")
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


@_in_float64("Softplus")
def softplus(x: Value) -> Value:
    small = op.Exp(op.Where(x > 0, -x, x))
    # 1 + small rounds the far tail away; there, two terms of the series are exact.
    return op.Where(x > 0, x, 0) + op.Where(small < 1e-6, small - small * small / 2, op.Log(1 + small))


@_in_float64("Mish")
def mish(x: Value) -> Value:
    return x * op.Tanh(softplus(x))


def reduce_l2(x: Value, axes: Any, **attrs: Any) -> Value:
    """For float64, in which older runtimes lack the kernel."""
    total = op.ReduceSum(x * x, axes, **attrs)
    is_zero = op.Equal(total, 0)
    return op.Where(is_zero, 0, op.Sqrt(op.Where(is_zero, 1, total)))


@_in_float64("Softsign")
def softsign(x: Value) -> Value:
    return x / (op.Abs(x) + 1)
