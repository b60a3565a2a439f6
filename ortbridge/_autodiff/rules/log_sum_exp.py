"""The log-sum-exp of scores that are too many to exist at once, such as a language model's logits.

The scores are made a slice of the classes at a time, and the sum is rescaled whenever a new maximum turns up.
Where only the rows need a gradient, the same pass accumulates it, so each score is computed once. Otherwise
the backward pass computes the slices again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..._ir import control
from ..._ir.builder import literal, op
from ..._ir.graph import Graph, Node, Value, placeholder
from ..._ir.rewriting import alias, assume_shape, inline
from ..._ir.tensors import cast_like, full, move_axis, narrow, reduce_sum, reshape, widen, zeros_like
from ..._ir.types import numpy_dtype
from ..cotangents import or_zero
from ..custom import OWN_DOMAIN
from ..registry import gradient, lowering
from ..sweep import Gradients, vjp

_Step = Callable[[list[Value], list[Value]], tuple[list[Value], list[Value]]]


class SlicedScores(NamedTuple):
    """`of(rows, slices)` gives [rows, classes] from the tables' slices along their `axes`, each row on its own."""

    of: Callable[[Value, list[Value]], Value]
    axes: tuple[int, ...]
    width: int  # the classes in one slice


def log_sum_exp(scores: SlicedScores, rows: Value, tables: Sequence[Value], *, sums: bool = False) -> Sequence[Value]:
    """A column with the log-sum-exp of each row's scores; with `sums`, also one with their sum."""
    return _node(scores, [rows, *tables], "sums" if sums else "")


def _node(scores: SlicedScores, inputs: Sequence[Value], also: str) -> Sequence[Value]:
    parameters = [placeholder(value.type) for value in inputs]
    body = Graph(parameters, _forward(scores, parameters[0], parameters[1:], also))
    types = [value.type for value in body.outputs]
    return Node("LogSumExp", inputs, {"scores": scores, "also": also}, types, domain=OWN_DOMAIN, body=body).outputs


def _forward(scores: SlicedScores, rows: Value, tables: Sequence[Value], also: str) -> list[Value]:
    def step(state: list[Value], slices: list[Value]) -> tuple[list[Value], list[Value]]:
        old_peak, total, *extra = state
        x = alias(rows)
        (z,), pull_back = vjp([scores.of(x, slices)], [x] * (also == "slopes"))
        peak = op.Max(old_peak, op.ReduceMax(z, [1]))
        shrink, powers = op.Exp(old_peak - peak), op.Exp(z - peak)
        if also == "slopes":
            extra = [extra[0] * shrink + widen(or_zero(pull_back([powers])[0], x))]
        elif also == "sums":
            extra = [extra[0] + reduce_sum(z, [1], keepdims=True)]
        return [peak, total * shrink + reduce_sum(powers, [1], keepdims=True), *extra], []

    dtype = scores.of(rows, list(tables)).dtype
    zeros, lowest = (
        assume_shape(full([rows.dim(0), 1], fill, dtype), (rows.shape[0], 1))
        for fill in (0, np.finfo(numpy_dtype(dtype)).min)  # -inf would make NaN of a slice that is all -inf
    )
    extra = {"": [], "sums": [zeros], "slopes": [zeros_like(rows, dtype)]}[also]
    (peak, total, *extra), _ = _over_slices(scores, tables, [lowest, zeros, *extra], step)
    return [peak + op.Log(total), *([extra[0] / total] if also == "slopes" else extra)]


def _over_slices(
    scores: SlicedScores, tables: Sequence[Value], state: list[Value], step: _Step
) -> tuple[list[Value], list[Value]]:
    """The last state, and the steps' other results, each joined along its first axis."""
    classes, width = tables[0].dim(scores.axes[0]), scores.width

    def slices(start: Value | int, size: int) -> list[Value]:
        return [
            assume_shape(
                narrow(table, axis, start, start + size), (*table.shape[:axis], size, *table.shape[axis + 1 :])
            )
            for table, axis in zip(tables, scores.axes, strict=True)
        ]

    starts = literal(np.arange(0, classes - width + 1, width, dtype=np.int64))
    state, stacks = control.scan(state, [starts], lambda carried, start: step(carried, slices(start[0], width)))
    joined = [reshape(stack, [classes - classes % width, *stack.dims()[2:]]) for stack in stacks]
    if rest := classes % width:
        state, last = step(state, slices(classes - rest, rest))
        joined = [op.Concat(whole, part, axis=0) for whole, part in zip(joined, last, strict=True)]
    return state, joined


@lowering("LogSumExp", domain=OWN_DOMAIN, takes_node=True)
def accumulate_slopes(node: Node, active: list[bool]) -> Sequence[Value] | None:
    return None if node.attrs["also"] or any(active[1:]) else _node(node.attrs["scores"], node.inputs, "slopes")


@gradient("LogSumExp", domain=OWN_DOMAIN, takes_node=True)
def softmax_in_slices(node: Node, gradients: Gradients, wanted: list[bool]) -> Sequence[Value | None]:
    scores, (rows, *tables), (g, *for_extra) = node.attrs["scores"], node.inputs, gradients
    if node.attrs["also"] == "slopes":
        if g is not None and for_extra[0] is None and not any(wanted[1:]):
            return [cast_like(g * node.outputs[1], rows), *[None] * len(tables)]
        # A second derivative, which the body's own operators give.
        assert node.body is not None
        inputs = list(map(alias, node.inputs))
        found = iter(
            vjp(inline(node.body, inputs), [x for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted])[1](
                gradients
            )
        )
        return [next(found) if is_wanted else None for is_wanted in wanted]
    trained = [position for position, is_wanted in enumerate(wanted[1:]) if is_wanted]

    def step(state: list[Value], slices: list[Value]) -> tuple[list[Value], list[Value]]:
        x, slices = alias(rows), list(map(alias, slices))
        variables = [*[x] * wanted[0], *(slices[position] for position in trained)]
        (z,), pull_back = vjp([scores.of(x, slices)], variables)
        seed = op.Exp(z - node.outputs[0]) * (0 if g is None else g)
        found = list(
            map(or_zero, pull_back([seed if not for_extra or for_extra[0] is None else seed + for_extra[0]]), variables)
        )
        parts = [
            move_axis(part, scores.axes[position], 0)
            for position, part in zip(trained, found[wanted[0] :], strict=True)
        ]
        return [total + widen(found[0]) for total in state], parts

    state, joined = _over_slices(scores, tables, [zeros_like(rows, widen(rows).dtype)] * wanted[0], step)
    by_table = {
        position: move_axis(part, 0, scores.axes[position]) for position, part in zip(trained, joined, strict=True)
    }
    return [cast_like(state[0], rows) if state else None, *map(by_table.get, range(len(tables)))]
