"""RNN, GRU and LSTM, restated as one Scan per direction.

The runtime's kernels do not put out their gates, and deriving those again would repeat both of the
products. The inputs are projected for all steps at once, and Scan's rule makes each weight's gradient one
product too, which leaves a single product per step in each pass. Where the specification is silent, this
follows the runtime's CPU kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..._ir import control
from ..._ir.builder import op
from ..._ir.dims import fresh_shape
from ..._ir.graph import Value
from ..._ir.rewriting import assume_shape
from ..._ir.tensors import (
    arange,
    as_matrix,
    cast,
    concat,
    full,
    keep_where,
    reshape,
    squeeze,
    swap_last,
    unsqueeze,
    widen,
)
from ..._ir.types import INT64
from ..registry import lowering

_Activation = Callable[[Value], Value]
_Cell = Callable[[list[Value], list[Value]], list[Value]]  # (states, projected inputs) -> states

# Each function of (x, alpha, beta), and the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, (0.0, 0.0)),
    "elu": (lambda x, alpha: op.Elu(x, alpha=alpha), (1.0,)),
    "hardsigmoid": (lambda x, alpha, beta: op.HardSigmoid(x, alpha=alpha, beta=beta), (0.2, 0.5)),
    "leakyrelu": (lambda x, alpha: op.LeakyRelu(x, alpha=alpha), (0.01,)),
    "relu": (op.Relu, ()),
    "scaledtanh": (lambda x, alpha, beta: op.Tanh(x * beta) * alpha, (0.0, 0.0)),
    "sigmoid": (op.Sigmoid, ()),
    "softplus": (op.Softplus, ()),
    "softsign": (op.Softsign, ()),
    "tanh": (op.Tanh, ()),
    "thresholdedrelu": (lambda x, alpha: op.ThresholdedRelu(x, alpha=alpha), (0.0,)),
}


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[_Activation]:
    """Each function takes the next alpha and beta, if it has a use for them."""
    supplies, functions = {"alpha": iter(alphas), "beta": iter(betas)}, []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise NotImplementedError(f"its activation {name!r} is unknown")
        function, defaults = _ACTIVATIONS[name.lower()]
        taken = {key: next(supplies[key], default) for key, default in zip(supplies, defaults, strict=False)}
        functions.append(partial(function, **taken))
    return list(functions)


def _parts(x: Value, sizes: Sequence[int], axis: int = -1) -> list[Value]:
    return [x] if len(sizes) == 1 else list(op.Split(x, list(sizes), axis=axis, outputs=len(sizes)))


class _Layer:
    """What the three operators share. It computes half-precision layers in float32."""

    def __init__(
        self,
        x: Value,
        r: Value,
        lengths: Value | None,
        activations: Sequence[str],
        *,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        hidden_size: int | None = None,
        direction: str = "forward",
        layout: int = 0,
        clip: float | None = None,
    ) -> None:
        if layout:  # an expansion has removed it from every node that was read from a model
            raise NotImplementedError("its layout has the batch first")
        size = hidden_size or r.shape[-1]
        if not isinstance(size, int):
            raise NotImplementedError("its hidden_size is not given")
        self.size, self._dtype, self._clip = size, x.dtype, clip
        self.functions = _activations(activations, activation_alpha, activation_beta)
        self.reversed = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}[direction]
        self.x = x = widen(x if x.type.shape is not None else assume_shape(x, fresh_shape(3)))
        self._masks, self._has_steps = [], None
        if lengths is not None:
            lengths = assume_shape(unsqueeze(cast(lengths, INT64), [1]), (x.shape[1], 1))
            self._masks = [assume_shape(unsqueeze(arange(x.dim(0)), [1, 2]) < lengths, (*x.shape[:2], 1))]
            self._has_steps = lengths > 0
            self.x = keep_where(self._masks[0], x)  # padding may hold anything, even NaN

    def by_direction(self, x: Value | None, *shape: Any) -> list[Any]:
        if x is None:
            return [None] * len(self.reversed)
        x = assume_shape(widen(x), (len(self.reversed), *shape))
        return [squeeze(part, [0]) for part in _parts(x, [1] * len(self.reversed), axis=0)]

    def weights(self, w: Value, r: Value, b: Value | None, gates: int) -> list[tuple[Value, Value, Any, Any]]:
        """For each direction: both matrices and both biases."""
        rows = gates * self.size
        biases = [[None, None] if v is None else _parts(v, [rows, rows]) for v in self.by_direction(b, 2 * rows)]
        matrices = zip(self.by_direction(w, rows, self.x.shape[2]), self.by_direction(r, rows, self.size), strict=True)
        return [(*pair, *bias) for pair, bias in zip(matrices, biases, strict=True)]

    def clipped(self, z: Value) -> Value:
        return z if self._clip is None else op.Clip(z, -self._clip, self._clip)

    def run(self, initial: Sequence[Value | None], cells: Sequence[tuple[list[Value], _Cell]]) -> list[Value]:
        """The operator's outputs, given for each direction the projected inputs and the cell."""
        shape = (self.x.shape[1], self.size)
        zeros = assume_shape(full([self.x.dim(1), self.size], 0, self.x.dtype), shape)
        states = zip(*(self.by_direction(value, *shape) for value in initial), strict=True)
        runs = [
            self._scan([zeros if value is None else value for value in state], inputs, cell, reverse)
            for state, (inputs, cell), reverse in zip(states, cells, self.reversed, strict=True)
        ]
        y, *finals = zip(*runs, strict=True)
        return [cast(value, self._dtype) for value in (_stack(y, 1), *(_stack(final, 0) for final in finals))]

    def _scan(self, state: list[Value], inputs: list[Value], cell: _Cell, reverse: int) -> list[Value]:
        def step(old: list[Value], slices: list[Value]) -> tuple[list[Value], list[Value]]:
            new = cell(old, slices[: len(inputs)])
            if self._masks:
                new = [op.Where(slices[-1], a, b) for a, b in zip(new, old, strict=True)]
            return new, new[:1]

        sequences = [*inputs, *self._masks]
        finals, (y,) = control.scan(
            state, sequences, step, scan_input_directions=[reverse] * len(sequences), scan_output_directions=[reverse]
        )
        if self._has_steps is None:
            return [y, *finals]
        return [keep_where(self._masks[0], y), *(keep_where(self._has_steps, value) for value in finals)]


def project(x: Value, w: Value, bias: Value | None) -> Value:
    """A linear layer on [steps, batch, width], as one product."""
    rows = op.Gemm(as_matrix(x), w, bias, transB=1)
    return assume_shape(reshape(rows, [x.dim(0), x.dim(1), w.dim(0)]), (*x.shape[:2], w.shape[0]))


def _stack(values: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(value, [axis]) for value in values], axis)


def _plus(a: Value | None, b: Value | None) -> Any:
    return a if b is None else b if a is None else a + b


@lowering("RNN")
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h0: Value | None = None,
    *,
    activations: Sequence[str] = ("Tanh", "Tanh"),
    **attrs: Any,
) -> list[Value]:
    layer = _Layer(x, r, lengths, activations, **attrs)

    def direction(index: int, w: Value, r: Value, wb: Value | None, rb: Value | None) -> tuple[list[Value], _Cell]:
        f = layer.functions[index]
        return [project(layer.x, w, _plus(wb, rb))], lambda h, z: [f(layer.clipped(h[0] @ swap_last(r) + z[0]))]

    return layer.run([h0], [direction(index, *weights) for index, weights in enumerate(layer.weights(w, r, b, 1))])


@lowering("GRU")
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h0: Value | None = None,
    *,
    activations: Sequence[str] = ("Sigmoid", "Tanh") * 2,
    linear_before_reset: int = 0,
    **attrs: Any,
) -> list[Value]:
    layer = _Layer(x, r, lengths, activations, **attrs)
    n = layer.size

    def direction(index: int, *weights: Any) -> tuple[list[Value], _Cell]:
        f, g = layer.functions[2 * index : 2 * index + 2]
        halves: list[Any] = [[None, None] if v is None else _parts(v, [2 * n, n], axis=0) for v in weights]
        w, r, wb, rb = halves  # each for the two gates, then for the candidate
        inner_bias, outer_bias = (rb[1], wb[1]) if linear_before_reset else (None, _plus(wb[1], rb[1]))

        def cell(state: list[Value], inputs: list[Value]) -> list[Value]:
            (h,) = state
            update, reset = _parts(f(layer.clipped(h @ swap_last(r[0]) + inputs[0])), [n, n])
            if linear_before_reset:
                recurrent = reset * _plus(h @ swap_last(r[1]), inner_bias)
            else:
                recurrent = (reset * h) @ swap_last(r[1])
            candidate = g(layer.clipped(recurrent + inputs[1]))
            return [candidate + update * (h - candidate)]

        return [project(layer.x, w[0], _plus(wb[0], rb[0])), project(layer.x, w[1], outer_bias)], cell

    return layer.run([h0], [direction(index, *weights) for index, weights in enumerate(layer.weights(w, r, b, 3))])


@lowering("LSTM")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h0: Value | None = None,
    c0: Value | None = None,
    p: Value | None = None,
    *,
    activations: Sequence[str] = ("Sigmoid", "Tanh", "Tanh") * 2,
    input_forget: int = 0,
    **attrs: Any,
) -> list[Value]:
    layer = _Layer(x, r, lengths, activations, **attrs)
    n = layer.size
    peepholes = layer.by_direction(p, 3 * n)

    def direction(index: int, w: Value, r: Value, wb: Value | None, rb: Value | None) -> tuple[list[Value], _Cell]:
        f, g, squash = layer.functions[3 * index : 3 * index + 3]

        def cell(state: list[Value], inputs: list[Value]) -> list[Value]:
            h, c = state
            z = h @ swap_last(r) + inputs[0]
            if p is None:
                gates, candidate = _parts(layer.clipped(z), [3 * n, n])
                admit, show, keep = _parts(f(gates), [n] * 3)
                c = (1 - admit if input_forget else keep) * c + admit * g(candidate)
                return [show * squash(c), c]
            (zi, zo, zf, zc), (pi, po, pf) = _parts(z, [n] * 4), _parts(peepholes[index], [n] * 3)
            admit = f(layer.clipped(zi + pi * c))
            keep = 1 - admit if input_forget else f(layer.clipped(zf + pf * c))
            c = keep * c + admit * g(layer.clipped(zc))
            return [f(layer.clipped(zo + po * c)) * squash(c), c]

        return [project(layer.x, w, _plus(wb, rb))], cell

    return layer.run([h0, c0], [direction(index, *weights) for index, weights in enumerate(layer.weights(w, r, b, 4))])
