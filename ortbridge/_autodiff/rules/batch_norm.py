"""BatchNormalization by stored statistics. Training mode is expanded as the model is read."""

from __future__ import annotations

from functools import cache
from typing import Any

from ..._ir.builder import op
from ..._ir.graph import Value
from ..._ir.tensors import along, cast_like, reshape_like, widen
from ..registry import gradient
from .convolution import sum_per_channel


@gradient("BatchNormalization")
def batch_normalization(
    gs: tuple[Value, ...],
    ys: tuple[Value, ...],
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    var: Value,
    *,
    epsilon: float,
    momentum: float,
) -> Any:
    g = widen(gs[0])  # sums over a whole batch overflow half precision
    inverse = 1 / op.Sqrt(cast_like(var, g) + epsilon)
    gain = cast_like(scale, g) * inverse

    @cache
    def total() -> Value:
        return sum_per_channel(g)

    @cache
    def moment() -> Value:
        return sum_per_channel(g * (widen(x) - along(cast_like(mean, g), 1, x.rank)))

    def fitted(gradient: Value, peer: Value) -> Value:
        return cast_like(reshape_like(gradient, peer) if x.rank == 1 else gradient, peer)

    return (
        lambda: cast_like(g * along(gain, 1, x.rank), x),
        lambda: fitted(moment() * inverse, scale),
        lambda: fitted(total(), bias),
        lambda: fitted(-(total() * gain), mean),
        lambda: fitted(moment() * gain * (inverse * inverse * -0.5), var),
    )
