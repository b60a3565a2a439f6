"""Restating a Loop whose carried tensors change shape as one whose tensors do not.

The gradient reads every iteration's state. States of one shape are stacked; others would have to go in a
sequence, which the runtime copies for each append, in time quadratic in the number of trips.
"""

from __future__ import annotations

from collections.abc import Sequence

from .._ir import control
from .._ir.builder import op, vector
from .._ir.dims import fresh_shape
from .._ir.graph import Graph, Node, Value
from .._ir.rewriting import assume_shape, inline
from .._ir.tensors import full, narrow, reshape, scalar

_Iteration = tuple[Value, list[Value], list[Value]]


class _Measuring(Graph):
    """The body of a Loop of which only sizes are read."""


def is_measuring(loop: Node) -> bool:
    return isinstance(loop.attrs["body"], _Measuring)


def with_steady_shapes(loop: Node, changing: Sequence[int]) -> list[Value]:
    """Each of the `changing` tensors is carried flat, padded to the most elements that it ever has, with its shape.

    A first run of the Loop finds those numbers, so its body must draw no random ones.
    """
    end = len(loop.inputs) - loop.captures
    (trips, condition, *initial), captures, count = loop.inputs[:end], loop.inputs[end:], end - 2

    def iterate(index: Value, going: Value, state: list[Value]) -> _Iteration:
        go_on, *results = inline(loop.attrs["body"], [index, going, *state, *captures])
        return go_on, results[:count], results[count:]

    def measure(index: Value, going: Value, carried: list[Value]) -> _Iteration:
        go_on, state, _ = iterate(index, going, carried[:count])
        most = [op.Max(size, op.Size(state[k])) for k, size in zip(changing, carried[count:], strict=True)]
        return go_on, [*state, *most], []

    first_sizes = [op.Size(initial[k]) for k in changing]
    measuring = control.loop(trips, condition, [*initial, *first_sizes], measure)[0][-1].node
    assert measuring is not None
    body = measuring.attrs["body"]
    sizes = measuring.copy(measuring.inputs, {"body": _Measuring(body.inputs, body.outputs)}).outputs[count:]
    flat_shapes = [fresh_shape(1) for _ in changing]

    def packed(state: Sequence[Value]) -> list[Value]:
        carried = [*state, *(op.Shape(state[k]) for k in changing)]
        for k, size, shape in zip(changing, sizes, flat_shapes, strict=True):
            own = op.Size(state[k])
            padding = full(vector([size - own]), 0, state[k].dtype)
            carried[k] = assume_shape(op.Concat(reshape(state[k], vector([own])), padding, axis=0), shape)
        return carried

    def unpacked(carried: Sequence[Value]) -> list[Value]:
        state = list(carried[:count])
        for k, shape in zip(changing, carried[count:], strict=True):
            state[k] = reshape(narrow(carried[k], 0, 0, scalar(op.ReduceProd(shape))), shape)
        return state

    def step(index: Value, going: Value, carried: list[Value]) -> _Iteration:
        go_on, state, stacked = iterate(index, going, unpacked(carried))
        return go_on, packed(state), stacked

    finals, stacks = control.loop(trips, condition, packed(initial), step)
    return [*unpacked(finals), *stacks]
