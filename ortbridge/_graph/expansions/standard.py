"""Standard operators that are better not handed to the runtime as they are."""

from __future__ import annotations

from ..builder import op
from ..ir import Value
from ..tensors import along, cast_like, reduce_mean, reshape, widen
from ..types import UNDEFINED
from .registry import expansion


@expansion("CastLike")
def cast_to_peer(x: Value, peer: Value, **attrs: object) -> Value | None:
    return None if peer.dtype == UNDEFINED else op.Cast(x, to=peer.dtype, **attrs)


def normalise_batch(x: Value, scale: Value, bias: Value, epsilon: float) -> tuple[Value, Value, Value]:
    """Batch normalisation by the batch's own statistics: the output, the mean, the biased variance."""
    wide = widen(x)
    axes = [0, *range(2, x.rank)]
    mean = reduce_mean(wide, axes, keepdims=True)
    centred = wide - mean
    variance = reshape(reduce_mean(centred * centred, axes), [-1])
    gain = cast_like(scale, wide) / op.Sqrt(variance + epsilon)
    y = centred * along(gain, 1, x.rank) + along(cast_like(bias, wide), 1, x.rank)
    return cast_like(y, x), reshape(mean, [-1]), variance


@expansion("BatchNormalization")
def batch_normalization(
    x: Value, scale: Value, bias: Value, mean: Value, var: Value, *, epsilon: float, momentum: float, training_mode: int
) -> list[Value] | None:
    """In training mode the runtime's kernel overwrites its running statistics, which are our inputs."""
    if not training_mode:
        return None
    y, batch_mean, batch_var = normalise_batch(x, scale, bias, epsilon)
    pairs = ((mean, batch_mean), (var, batch_var))
    running = [old * momentum + cast_like(new, old) * (1 - momentum) for old, new in pairs]
    return [y, *running, batch_mean, 1 / op.Sqrt(batch_var + epsilon)]
