"""A session that takes many training steps in one call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from .._graph.builder import literal, op
from .._graph.control import scan
from .._graph.dims import fresh_dim
from .._graph.ir import Graph, Value, building, placeholder
from .._graph.tensors import cast, full
from .._graph.types import DOUBLE, INT64, Type
from .._runtime.session import Session
from .._runtime.tuning import tune
from .._runtime.workload import work_of
from .step import UPDATE, Batch, Recipe
from .updates import counts_steps, slots_of

# A slow machine's pace. Estimates, unlike timings, give every run the same calls.
_SECONDS_PER_NODE = 3e-6
_SECONDS_PER_MULTIPLY_ADD = 2e-10


class Signature(NamedTuple):
    """The data that a program takes. `resident` data is whole on the device, and rows are picked by number."""

    columns: tuple[Type, ...]  # of one batch
    weighted: bool
    resident: bool


class Program:
    """Inputs: the state; the rate; the columns; then, with an entry for each step and where they apply,
    row numbers, sample weights, their inverse sums and step counts. Outputs: the state; each step's objective.
    """

    def __init__(self, recipe: Recipe, signature: Signature) -> None:
        with building(recipe.objective.opsets):
            graph = tune(_graph(recipe, signature), recipe.target)
        self.session = Session(graph, recipe.target)
        self.seconds_per_step = _seconds(graph)


def _graph(recipe: Recipe, signature: Signature) -> Graph:
    steps, all_rows, rows = fresh_dim(), fresh_dim(), int((signature.columns[0].shape or ())[0])
    state = [placeholder(type_) for type_ in recipe.layout.types * (1 + len(slots_of(recipe.chain)))]
    rate = placeholder(Type(recipe.dtype, ()))
    leading = (all_rows,) if signature.resident else (steps, rows)
    columns = [placeholder(type_.with_shape((*leading, *(type_.shape or ())[1:]))) for type_ in signature.columns]
    picks = [placeholder(Type(INT64, (steps, rows)))] * signature.resident
    extras = [placeholder(Type(recipe.dtype, shape)) for shape in ((steps, rows), (steps,))] * signature.weighted
    extras += [placeholder(Type(DOUBLE, (steps,)))] * counts_steps(recipe.chain)

    def body(carried: list[Value], slices: list[Value]) -> tuple[Sequence[Value], Sequence[Value]]:
        data, rest = slices[: len(columns)], slices[len(columns) :]
        if signature.weighted:
            batch = Batch(data, rest[0], rest[1])
        else:
            ones = None if recipe.objective.weight_type is None else full([rows], 1, recipe.dtype)
            batch = Batch(data, ones, literal(1 / rows, recipe.dtype))
        loss, updated = recipe.step(carried, batch, rate, rest[-1] if counts_steps(recipe.chain) else None)
        return updated, [loss]

    batches = [op.Gather(column, picks[0]) for column in columns] if picks else columns
    final, (losses,) = scan(state, [*batches, *extras], body)
    with building(origin=UPDATE):
        # Zero, unless the last update overflowed, which no loss would show until the next call.
        health = op.Sum(*(cast(op.ReduceSum(value, keepdims=0), recipe.dtype) for value in final)) * 0
        return Graph([*state, rate, *columns, *picks, *extras], [*final, losses + health])


def _seconds(graph: Graph, is_outermost: bool = True) -> float:
    """Roughly the time of one step; infinite where the model has loops of its own, or unknown sizes."""
    total = 0.0
    for node in graph.nodes():
        if node.subgraphs:
            is_bounded = is_outermost or node.op_type not in ("Loop", "Scan")
            total += max(_seconds(body, False) for body in node.subgraphs) if is_bounded else math.inf
        elif node.op_type in ("RNN", "GRU", "LSTM"):
            return math.inf
        elif not is_outermost:
            total += _SECONDS_PER_NODE + work_of(node) * _SECONDS_PER_MULTIPLY_ADD
    return total
