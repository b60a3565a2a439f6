"""LSTM and GRU with the provider's own kernel in the forward pass: on CUDA, one call of cuDNN.

The kernels do not put out their gates, and the runtime has no backward ones. But given every step's hidden state, the
gates of all steps are two large products. What is left for each step of the backward pass is linear: one small product
and a few elementwise nodes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ..._autodiff.custom import with_gradient
from ..._autodiff.rules.recurrent import project
from ..._ir import control
from ..._ir.builder import emit, op
from ..._ir.graph import Graph, Node, Value
from ..._ir.rewriting import assume_shape, rewrite
from ..._ir.tensors import as_matrix, full, narrow, reduce_sum, reshape_like, unsqueeze, zeros_like
from ..._ir.types import FLOAT
from ..._runtime.target import Target

_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"]}
_REVERSED = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}


def keep_recurrent_kernels(graph: Graph, target: Target) -> Graph:
    return rewrite(graph, _kept) if target.device.kind != "cpu" and any(map(_is_plain, graph.nodes())) else graph


def _is_plain(node: Node) -> bool:
    """Whether it is the layer of torch and cuDNN, with no sequence lengths."""
    if node.kind not in _ACTIVATIONS or any(value.type.shape is None for value in (*node.operands, *node.outputs)):
        return False
    inputs: list[Any] = [*node.inputs, *[None] * 5]
    attrs, usual = node.attrs, _ACTIVATIONS[node.kind]
    return (
        inputs[0].dtype == FLOAT
        and isinstance(inputs[2].shape[2], int)
        and inputs[4] is inputs[7] is None
        and not any(attrs.get(key) for key in ("input_forget", "layout"))
        and "clip" not in attrs
        and [name.lower() for name in attrs.get("activations", usual)] in (usual, usual * 2)
        and (node.kind == "LSTM" or bool(attrs.get("linear_before_reset")))
    )


def _kept(node: Node) -> Sequence[Value] | None:
    if not _is_plain(node):
        return None
    inputs: list[Any] = [*node.inputs, *[None] * 4]
    x, w, r, b, _, *states = inputs[: 7 if node.kind == "LSTM" else 6]
    reversed_ = _REVERSED[node.attrs.get("direction", "forward")]
    shape = (len(reversed_), x.shape[1], r.shape[2])
    zeros = full([len(reversed_), x.dim(1), r.dim(2)], 0, FLOAT)
    states = [assume_shape(zeros if state is None else state, shape) for state in states]
    b = full([len(reversed_), 2 * r.dim(1)], 0, FLOAT) if b is None else b
    attrs = {"hidden_size": r.shape[2], **node.attrs}

    def layer(inputs: list[Value]) -> list[Value]:
        y, *finals = emit(node.op_type, [*inputs[:4], None, *inputs[4:]], attrs, outputs=1 + len(states))
        return [assume_shape(y, (x.shape[0], *shape)), *(assume_shape(final, shape) for final in finals)]

    return with_gradient(layer, [x, w, r, b, *states], partial(_pullback, node.kind, reversed_))


class _Direction(NamedTuple):
    """One direction's values. Sequences are [steps, batch, width]."""

    is_reversed: int
    from_input: Value  # the two shares of the gates' arguments, each with its bias
    from_state: Value
    r: Value
    previous: Value  # the hidden state before each step
    initial: list[Value]
    arriving: Value  # the gradient of each step's output
    final: list[Value]  # the gradients of the last states


def _pullback(
    kind: str, reversed_: list[int], inputs: list[Value], outputs: list[Value], gradients: Sequence[Any], _: Any
) -> list[Value]:
    x, parts = inputs[0], []
    seeds = [zeros_like(y) if g is None else assume_shape(g, y.shape) for y, g in zip(outputs, gradients, strict=True)]
    for index, is_reversed in enumerate(reversed_):
        w, r, b, *initial = (op.Gather(value, index) for value in inputs[1:])
        previous = _shifted(op.Gather(outputs[0], index, axis=1), initial[0], is_reversed)
        wb, rb = _split(b, 2)
        direction = _Direction(
            *(is_reversed, project(x, w, wb), project(previous, r, rb), r, previous, initial),
            op.Gather(seeds[0], index, axis=1),
            [op.Gather(seed, index) for seed in seeds[1:]],
        )
        by_input, by_state, *d_initial = (_lstm if kind == "LSTM" else _gru)(direction)
        by_input, by_state = as_matrix(by_input), as_matrix(by_state)
        d_w, d_r = op.Gemm(by_input, as_matrix(x), transA=1), op.Gemm(by_state, as_matrix(previous), transA=1)
        d_b = op.Concat(reduce_sum(by_input, [0]), reduce_sum(by_state, [0]), axis=0)
        parts.append([by_input @ w, d_w, d_r, d_b, *d_initial])
    d_x, *others = zip(*parts, strict=True)
    stacked = (op.Concat(*(unsqueeze(part, [0]) for part in both), axis=0) for both in others)
    return list(map(reshape_like, [sum(d_x[1:], d_x[0]), *stacked], inputs))


def _lstm(d: _Direction) -> list[Value]:
    """The gradients of `from_input`, `from_state` and the initial states."""
    *gates, candidate = _split(d.from_input + d.from_state, 4)
    (admit, show, keep), candidate = map(op.Sigmoid, gates), op.Tanh(candidate)

    def accumulate(state: list[Value], slices: list[Value]) -> tuple[list[Value], list[Value]]:
        cell = slices[0] * state[0] + slices[1]
        return [cell], [cell]

    _, (cells,) = _scan(d.initial[1:], [keep, admit * candidate], accumulate, d.is_reversed)
    squashed, before = op.Tanh(cells), _shifted(cells, d.initial[1], d.is_reversed)
    slopes = [candidate * _slope(admit), squashed * _slope(show), before * _slope(keep)]
    slopes.append(admit * (1 - candidate * candidate))

    def step(state: list[Value], slices: list[Value]) -> tuple[list[Value], list[Value]]:
        arriving, to_cell, to_gates, kept = slices
        d_hidden = state[0] + arriving
        d_cell = state[1] + d_hidden * to_cell
        d_gates = op.Concat(d_cell, d_hidden, d_cell, d_cell, axis=1) * to_gates
        return [d_gates @ d.r, d_cell * kept], [d_gates]

    sequences = [d.arriving, show * (1 - squashed * squashed), op.Concat(*slopes, axis=2), keep]
    d_initial, (d_gates,) = _scan(d.final, sequences, step, 1 - d.is_reversed)
    return [d_gates, d_gates, *d_initial]


def _gru(d: _Direction) -> list[Value]:
    outer, inner = _split(d.from_input, 3), _split(d.from_state, 3)
    update, reset = op.Sigmoid(outer[0] + inner[0]), op.Sigmoid(outer[1] + inner[1])
    candidate = op.Tanh(outer[2] + reset * inner[2])
    to_candidate = (1 - update) * (1 - candidate * candidate)
    to_gates = [(d.previous - candidate) * _slope(update), to_candidate * inner[2] * _slope(reset)]
    to_inner = op.Concat(*to_gates, to_candidate * reset, axis=2)

    def step(state: list[Value], slices: list[Value]) -> tuple[list[Value], list[Value]]:
        d_hidden = state[0] + slices[0]
        return [op.Gemm(op.Concat(*[d_hidden] * 3, axis=1) * slices[1], d.r, d_hidden * slices[2])], [d_hidden]

    d_initial, (d_hidden,) = _scan(d.final, [d.arriving, to_inner, update], step, 1 - d.is_reversed)
    thrice = op.Concat(*[d_hidden] * 3, axis=2)
    return [thrice * op.Concat(*to_gates, to_candidate, axis=2), thrice * to_inner, *d_initial]


def _scan(initial: list[Value], sequences: list[Value], body: Any, is_reversed: int) -> tuple[list[Value], list[Value]]:
    directions = {"scan_input_directions": [is_reversed] * len(sequences), "scan_output_directions": [is_reversed]}
    return control.scan(initial, sequences, body, **directions)


def _shifted(states: Value, initial: Value, is_reversed: int) -> Value:
    first = unsqueeze(initial, [0])
    parts = (narrow(states, 0, 1), first) if is_reversed else (first, narrow(states, 0, 0, -1))
    return assume_shape(op.Concat(*parts, axis=0), states.shape)


def _split(x: Value, parts: int) -> Sequence[Value]:
    return op.Split(x, axis=-1, num_outputs=parts, outputs=parts)


def _slope(sigmoid: Value) -> Value:
    return sigmoid * (1 - sigmoid)
