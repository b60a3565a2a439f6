"""A session that takes many training steps in one call."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from ..._ir.builder import emit, op
from ..._ir.control import scan
from ..._ir.dims import fresh_dim
from ..._ir.graph import Graph, Node, Value, building, placeholder
from ..._ir.rewriting import inline
from ..._ir.types import DOUBLE, INT64, Type
from ..._runtime.session import Session
from ..._runtime.workload import threads_for, work_of
from ..._tuning import may_restate, tune
from ..._tuning.columns import columns_as_rows
from ..._tuning.masks import multiply_by_masks_in_step
from ..._tuning.scans import lean_scan, split_body
from ..._tuning.steps import tune_step
from ..._tuning.weight_layouts import WeightLayout, layouts_for_products
from .definition import UPDATE, BatchTypes, StepDefinition, overflow_signal
from .updates import counts_steps

# A slow machine's pace. Estimates, unlike timings, give every run the same calls.
_SECONDS_PER_NODE = 3e-6
_SECONDS_PER_MULTIPLY_ADD = 2e-10
SECONDS_OF_A_SMALL_STEP = 0.002
SECONDS_PER_CALL = 0.1  # short enough for Ctrl-C


class Repeats(NamedTuple):
    """What the epochs of one call have in common, and is therefore prepared only once."""

    order: bool
    rate: bool


class StepSession:
    """Inputs: the state; the columns; then, with an entry for each step and where they apply, row numbers,
    sample weights, their inverse sums, Dropout's keys and step numbers; the rate, for all steps or for each.
    Outputs: the state; each step's objective. With `repeats`, all but state and columns has an axis of epochs.
    """

    def __init__(self, definition: StepDefinition, types: BatchTypes) -> None:
        self._definition, self._types, target = definition, types, definition.target
        with building(definition.objective.opsets):
            self._step, self._layouts = _tuned_step(definition, types)
        before, inside, after = _split(self._step, self._layouts, definition)
        self.seconds = estimated_seconds(self._step) - _SECONDS_PER_NODE * (len(before) + len(after))
        # Looking up a plan costs each step about as much as two allocations.
        self._plans_memory = self.seconds < SECONDS_OF_A_SMALL_STEP and len(inside) > len(self._step.outputs) + 2
        self.is_single = self.seconds > SECONDS_PER_CALL or not target.has_loops
        self._loaded: dict[Repeats | None, Session] = {}

    def loaded(self, repeats: Repeats | None = None) -> Session:
        if repeats not in self._loaded:
            step, definition = self._step, self._definition
            with building(definition.objective.opsets):
                graph = _many_steps(step, self._layouts, definition, self._types, self.is_single, repeats)
            # The step decides: the graph around it has dynamic sizes, which would count as much work.
            target = replace(definition.target, threads=threads_for(step, definition.target.threads))
            self._loaded[repeats] = Session(graph, target, plans_memory=self._plans_memory)
        return self._loaded[repeats]


def _tuned_step(definition: StepDefinition, types: BatchTypes) -> tuple[Graph, list[WeightLayout]]:
    target = definition.target
    step, layouts = _step(definition, types)
    step = tune_step(tune(multiply_by_masks_in_step(step, target), target), len(layouts), target)
    if not (target.tuned and target.is_plain_cpu and definition.is_plain_descent):
        return step, layouts
    # Rows are faster than columns, unless they add nodes to the Scan.
    forms = columns_as_rows(step, layouts, target), (step, layouts)
    return min(forms, key=lambda form: len(_split(form[0], form[1], definition)[1]))


def _split(step: Graph, layouts: list[WeightLayout], definition: StepDefinition) -> tuple[list[Node], ...]:
    """The nodes before, inside and after the Scan. A rate for all steps is its one shared input."""
    return split_body(step, len(layouts), 0 if definition.rate_per_step else 1, definition.target)


def _step(definition: StepDefinition, types: BatchTypes) -> tuple[Graph, list[WeightLayout]]:
    """From the state in the returned layouts, one step's data and the rate, to the new state and the objective."""
    batch, rate = definition.batch(types), placeholder(Type(definition.dtype, ()))
    number = [placeholder(Type(DOUBLE, ()))] if counts_steps(definition.chain) else []
    objective, state_types = definition.objective_on(batch), definition.state_types
    layouts = [WeightLayout({position: type_.shape or ()}) for position, type_ in enumerate(state_types)]
    if definition.packs and definition.is_plain_descent and may_restate(objective, definition.target):
        count = len(definition.layout.types)
        objective, layouts[:count] = layouts_for_products(objective, count)
        state_types = [value.type for value in objective.inputs[: len(layouts)]]
    state = list(map(placeholder, state_types))
    loss, updated = definition.step(objective, state, batch, rate, number[0] if number else None)
    return Graph([*state, *batch.fed, *number, rate], [*updated, loss]), layouts


def _many_steps(
    step: Graph,
    layouts: list[WeightLayout],
    definition: StepDefinition,
    types: BatchTypes,
    is_single: bool,
    repeats: Repeats | None,
) -> Graph:
    """A slow step gets a call to itself and no Scan, which would keep all that it hoists in memory at once."""
    steps, all_rows, count = 1 if is_single else fresh_dim(), fresh_dim(), len(types.columns)
    state, fed = list(map(placeholder, definition.state_types)), step.inputs[len(layouts) :]
    data = [value.type.with_shape((steps, *value.shape)) for value in fed]
    if not definition.rate_per_step:
        data[-1] = fed[-1].type
    batches, columns = data[:count], []
    if types.resident:
        columns = [placeholder(value.type.with_shape((all_rows, *value.shape[1:]))) for value in fed[:count]]
        data[:count] = [Type(INT64, (steps, fed[0].shape[0]))]

    def run(initial: list[Value], sequences: list[Value]) -> tuple[list[Value], list[Value]]:
        shared = [] if definition.rate_per_step else [sequences.pop()]
        if columns:
            pairs = zip(columns, batches, strict=True)
            sequences[:1] = [emit("Gather", [column, sequences[0]], {}, types=[type_])[0] for column, type_ in pairs]
        if not is_single:
            *final, losses = lean_scan(step, initial, sequences, shared, definition.target)
            return final, [losses]
        *final, loss = inline(step, [*initial, *(op.Squeeze(sequence, [0]) for sequence in sequences), *shared])
        return final, [op.Unsqueeze(loss, [0])]

    with building(origin=UPDATE):
        initial = [layout.join(state) for layout in layouts]
    if repeats is None:
        inputs = list(map(placeholder, data))
        final, (losses,) = run(initial, list(inputs))
    else:
        epochs = fresh_dim()
        inputs = [placeholder(type_.with_shape((epochs, *(type_.shape or ())))) for type_ in data]
        # The row numbers come first, then any sample weights. What is computed from these alone leaves the Scan.
        same = [*range((1 + 2 * types.weighted) * repeats.order), *[len(data) - 1] * repeats.rate]
        first = {position: op.Gather(inputs[position], 0) for position in same}
        final, (losses,) = scan(
            initial, inputs, lambda now, own: run(now, [first.get(i, x) for i, x in enumerate(own)])
        )
    with building(origin=UPDATE):
        parts: dict[int, Value] = {}
        for layout, value in zip(layouts, final, strict=True):
            parts |= layout.split(value, state)
        outputs = [parts[position] for position in range(len(state))]
        return Graph([*state, *columns, *inputs], [*outputs, losses + overflow_signal(final, definition.dtype)])


def estimated_seconds(graph: Graph) -> float:
    """Roughly the time of one run; infinite where it has loops or unknown sizes."""
    total = 0.0
    for node in graph.nodes():
        if node.op_type in ("Loop", "Scan", "RNN", "GRU", "LSTM"):
            return math.inf
        if node.subgraphs:
            total += max(map(estimated_seconds, node.subgraphs))
        else:
            total += work_of(node) * _SECONDS_PER_MULTIPLY_ADD
        total += _SECONDS_PER_NODE
    return total
