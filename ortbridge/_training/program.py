"""A session that takes many training steps in one call."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from .._graph.builder import emit, literal
from .._graph.dims import fresh_dim
from .._graph.ir import Graph, Value, building, placeholder
from .._graph.tensors import cast, full
from .._graph.types import DOUBLE, INT64, Type
from .._runtime.session import Session
from .._runtime.tuning import may_restate, tune
from .._runtime.tuning.scans import lean_scan
from .._runtime.workload import threads_for, work_of
from .holding import Holding, hold_as_read
from .step import UPDATE, Batch, Recipe
from .tuning import tune_step
from .updates import counts_steps, slots_of

# A slow machine's pace. Estimates, unlike timings, give every run the same calls.
_SECONDS_PER_NODE = 3e-6
_SECONDS_PER_MULTIPLY_ADD = 2e-10
_SECONDS_OF_A_SMALL_STEP = 0.002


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
            step, holdings = _step(recipe, signature)
            step = tune_step(tune(step, recipe.target), len(holdings), recipe.target)
            graph = _many_steps(step, holdings, recipe, signature)
        self.seconds_per_step = _seconds(step)
        is_small = self.seconds_per_step < _SECONDS_OF_A_SMALL_STEP
        # The step decides: the graph around it has dynamic sizes, which would count as much work.
        target = replace(recipe.target, threads=threads_for(step, recipe.target.threads))
        self.session = Session(graph, target, plans_memory=is_small)


def _step(recipe: Recipe, signature: Signature) -> tuple[Graph, list[Holding]]:
    """From the state as it is held, one step's data and the rate, to the new state and the objective."""
    columns = [placeholder(type_) for type_ in signature.columns]
    rate, rows = placeholder(Type(recipe.dtype, ())), columns[0].dim(0)
    weights = [placeholder(Type(recipe.dtype, shape)) for shape in ((rows,), ()) if signature.weighted]
    count = [placeholder(Type(DOUBLE, ()))] if counts_steps(recipe.chain) else []
    if weights:
        batch = Batch(columns, *weights)
    else:
        ones = None if recipe.objective.weight_type is None else full([rows], 1, recipe.dtype)
        batch = Batch(columns, ones, literal(1 / rows, recipe.dtype))
    objective, types = recipe.objective_on(batch), _state_types(recipe)
    holdings = [Holding({position: type_.shape or ()}) for position, type_ in enumerate(types)]
    if recipe.packs and recipe.is_plain_descent and may_restate(objective, recipe.target):
        objective, holdings = hold_as_read(objective, len(types))
        types = [value.type for value in objective.inputs[: len(holdings)]]
    state = list(map(placeholder, types))
    loss, updated = recipe.step(objective, state, batch, rate, count[0] if count else None)
    return Graph([*state, *columns, *weights, *count, rate], [*updated, loss]), holdings


def _state_types(recipe: Recipe) -> list[Type]:
    return recipe.layout.types * (1 + len(slots_of(recipe.chain)))


def _many_steps(step: Graph, holdings: list[Holding], recipe: Recipe, signature: Signature) -> Graph:
    steps, all_rows, size = fresh_dim(), fresh_dim(), len(holdings)
    *state, rate = map(placeholder, [*_state_types(recipe), step.inputs[-1].type])
    data = sequences = [placeholder(value.type.with_shape((steps, *value.shape))) for value in step.inputs[size:-1]]
    if signature.resident:
        batches, rest = sequences[: len(signature.columns)], sequences[len(signature.columns) :]
        columns = [placeholder(batch.type.with_shape((all_rows, *batch.shape[2:]))) for batch in batches]
        picks = placeholder(Type(INT64, batches[0].shape[:2]))
        picked = [emit("Gather", [c, picks], {}, types=[b.type])[0] for c, b in zip(columns, batches, strict=True)]
        data, sequences = [*columns, picks, *rest], [*picked, *rest]
    with building(origin=UPDATE):
        held = [holding.join(state) for holding in holdings]
    *final, losses = lean_scan(step, held, sequences, [rate], recipe.target)
    with building(origin=UPDATE):
        parts: dict[int, Value] = {}
        for holding, value in zip(holdings, final, strict=True):
            parts |= holding.split(value, state)
        # Zero, unless the last update overflowed, which no loss would show until the next call.
        sums = [emit("ReduceSum", [value], {"keepdims": 0}, types=[Type(value.dtype, ())])[0] for value in final]
        sums = [cast(total, recipe.dtype) for total in sums]
        health = (emit("Sum", sums, {}, types=[rate.type])[0] if sums[1:] else sums[0]) * 0
        return Graph([*state, rate, *data], [*(parts[position] for position in range(len(state))), losses + health])


def _seconds(graph: Graph) -> float:
    """Roughly the time of one run; infinite where it has loops or unknown sizes."""
    total = 0.0
    for node in graph.nodes():
        if node.op_type in ("Loop", "Scan", "RNN", "GRU", "LSTM"):
            return math.inf
        total += max(map(_seconds, node.subgraphs)) if node.subgraphs else work_of(node) * _SECONDS_PER_MULTIPLY_ADD
        total += _SECONDS_PER_NODE
    return total
