"""Computing once, for all epochs, what no trained weight affects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ..._compile.plan import fits_an_array, load
from ..._ir.axes import Place, follow
from ..._ir.dims import fresh_dim, static_size
from ..._ir.graph import Graph, Value, building, placeholder
from ..._ir.types import STRING, UNDEFINED, numpy_dtype
from ..._runtime.session import Session
from ..._runtime.workload import work_of
from ..._tracing.tracer import look_up
from ..data.columns import Column
from ..data.dataset import Dataset
from ..objectives.rows import fixed_rows
from .definition import BatchTypes, Features, StepDefinition
from .parameters import sizes_of
from .session import estimated_seconds

LARGEST_CACHE_BYTES = 2**30
# Less than this, in multiply-adds, does not pay for a session, or for reading a stored element.
_LEAST_WORK_SAVED = 5e7
_LEAST_WORK_PER_ELEMENT = 16


class FrozenPart:
    """The part of a model between its inputs and its trained layers, for blocks of one size above 1.

    It ends at tensors in which each row depends on that row of the data alone: not on the number of rows, nor
    on a random draw.
    """

    def __init__(self, definition: StepDefinition, types: BatchTypes) -> None:
        names = list(definition.objective.inputs)
        with building(definition.objective.opsets):
            objective, tensors = definition.traced_objective(definition.batch(types), with_penalty=False)
            inputs = [tensors[name] for name in names]
            holds = _holds_at_any_size(definition, dict(zip(names, inputs, strict=True)))
            found = _last_fixed_tensors(objective, inputs, tensors, holds)
            graph = Graph(inputs, list(found))
        self.size: int = inputs[0].dim(0)
        self.features = Features(tuple(found.values()), tuple(v.type.with_shape(v.shape[1:]) for v in inputs))
        self._target, self._graph = definition.target, graph
        self._session: Session | None = None
        self._elements = sum(static_size(value.shape) or 0 for value in found) / self.size
        self._bytes = sum((static_size(v.shape) or 0) * numpy_dtype(v.dtype).itemsize for v in found) / self.size
        self._work = sum(map(work_of, graph.nodes())) / self.size
        self.seconds = estimated_seconds(graph)

    def pays(self, rows: int, passes_saved: float) -> bool:
        if any(value.dtype == STRING for value in self._graph.outputs) or rows * self._bytes > LARGEST_CACHE_BYTES:
            return False
        is_heavy = self._work > _LEAST_WORK_PER_ELEMENT * self._elements > 0
        return is_heavy and passes_saved > 0 and self._work * rows * passes_saved >= _LEAST_WORK_SAVED

    def applied_to(self, data: Dataset) -> Dataset:
        """The data with the features in place of the model's inputs."""
        graph, rows, count = self._graph, data.columns[0].rows, len(self._graph.inputs)
        self._session = session = self._session or load(graph, self._target)
        arrays = [np.empty((rows, *sizes_of(value.type)[1:]), numpy_dtype(value.dtype)) for value in graph.outputs]
        for start in range(0, rows, self.size):
            block = np.minimum(np.arange(start, start + self.size), rows - 1)  # the last row fills the last block
            for array, result in zip(arrays, session.run([c.take(block) for c in data.columns[:count]]), strict=True):
                array[start : start + self.size] = result[: rows - start]
        columns = [Column.of_checked(array) for array in arrays]
        return replace(data, columns=[*columns, *data.columns[count:]])


def _holds_at_any_size(definition: StepDefinition, inputs: dict[str, Value]) -> Callable[[str], bool]:
    """Whether a tensor's rows are the same in any batch. A trace at one size cannot tell: that size is a constant."""
    probe, declared = definition.objective.probe(inputs), definition.forward.source.inputs
    is_shown = probe.mixed_by is None and not isinstance(probe.rows, int)
    if is_shown or fixed_rows({name: declared[name] for name in inputs}):  # such a file only ever sees its own size
        return lambda _: True
    rows = fresh_dim()
    given = {name: placeholder(value.type.with_shape((rows, *value.shape[1:]))) for name, value in inputs.items()}
    tensors = definition.forward({**definition.frozen, **given}).tensors
    flow = follow(tensors.values(), dict.fromkeys(given.values(), 0))
    return lambda name: name in tensors and flow.mixed_by(look_up(tensors, name)) is None


def _last_fixed_tensors(
    objective: Graph, inputs: Sequence[Value], tensors: dict[str, Value], holds_at_any_size: Callable[[str], bool]
) -> dict[Value, str]:
    size, names = inputs[0].shape[0], {value: name for name, value in reversed(tensors.items())}
    from_data = set(inputs)
    varying = {value for value in objective.inputs if value not in from_data and value.data is None}
    pending = list(objective.outputs)
    for node in objective.nodes():
        if node.is_random or not varying.isdisjoint(node.operands):
            varying.update(node.outputs)
            pending += node.operands
        elif not from_data.isdisjoint(node.operands):
            from_data.update(node.outputs)
    pending = [value for value in pending if value in from_data]
    flow = follow(pending, dict.fromkeys(inputs, 0))

    def can_be_stored(value: Value) -> bool:
        is_plain = value in names and value.dtype not in (UNDEFINED, STRING) and fits_an_array(value)
        if not is_plain or not static_size(value.type.shape) or value.shape[:1] != (size,):
            return False
        return flow.place(value) == Place(0) and flow.mixed_by(value) is None and holds_at_any_size(names[value])

    found, seen = set(), set()
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if value.node is None or can_be_stored(value):
                found.add(value)
            else:
                pending += filter(from_data.__contains__, value.node.operands)
    return {value: names[value] for value in sorted(found, key=lambda value: value.serial)}
