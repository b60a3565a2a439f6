"""Any number of rows for a file whose batch size is fixed.

The file is traced at its own size, and batched over groups of that many rows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .._batching import Batch, Batched, batch_nodes
from .._ir.axes import AxisFlow, Place, follow
from .._ir.builder import op
from .._ir.dims import describe, fresh_dim, is_static, product
from .._ir.graph import Node, Value, building, downstream, next_serial, ordered_nodes, placeholder
from .._ir.rewriting import assume_shape, replay
from .._ir.tensors import arange, count, move_axis, narrow, reshape, scalar
from .._ir.types import Type
from .._model.protos import printable
from .._model.source import Source
from .._tracing.modes import ModeSwitch
from .._tracing.tracer import Intercept, look_up
from ..errors import InputError

# From the model's inputs and what replaces nodes on the way, to every tensor by name.
Tracing = Callable[[Mapping[str, Value], Intercept | None], dict[str, Value]]


class Rows(NamedTuple):
    tensors: dict[str, Value]
    refused: dict[str, str]  # why a tensor of the model is not among them


def fixed_rows(type_: Type) -> int | None:
    """The size of the first axis, if it is fixed."""
    size = type_.shape[0] if type_.shape else None
    return size if isinstance(size, int) and size > 0 else None


def with_any_rows(inputs: Mapping[str, Type]) -> dict[str, Type]:
    """The types with one symbol for the batch. That is the first axis of the first input that has one."""
    size, rows = next((fixed_rows(type_) for type_ in inputs.values() if type_.shape), None), fresh_dim()
    return {
        name: type_.with_shape((rows, *type_.shape[1:])) if size and type_.shape and type_.shape[0] == size else type_
        for name, type_ in inputs.items()
    }


def trace_rows(tracing: Tracing, source: Source, given: Mapping[str, Value], switch: ModeSwitch | None) -> Rows:
    """Every tensor for all the given rows. Inputs that have the declared size are shared by all of them."""
    shapes = {name: given[name].type.shape for name, t in source.inputs.items() if name in given and fixed_rows(t)}
    names = [name for name, shape in shapes.items() if shape and shape[0] != fixed_rows(source.inputs[name])]
    if not names:
        return Rows(tracing(given, switch), {})
    with building(source.opsets):
        return _trace_groups(tracing, source, given, names, switch)


def _trace_groups(
    tracing: Tracing, source: Source, given: Mapping[str, Value], names: list[str], switch: ModeSwitch | None
) -> Rows:
    declared = source.inputs
    groups = _Groups({name: declared[name] for name in names}, given)
    deferring, start = _Deferring(switch), next_serial()
    tensors = tracing({**given, **groups.examples}, deferring if switch else None)
    tensors = {name: look_up(tensors, name) for name in tensors}
    nodes = ordered_nodes(tensors.values(), after=start)
    flow = follow(tensors.values(), dict.fromkeys(groups.examples.values(), 0)) if groups.size > 1 else None
    results = {tensors[name] for name in source.output_names if tensors[name].is_tensor}
    batched = batch_nodes(groups.batch, nodes, groups.stacks, results, also=set(tensors.values()))
    cause = "a BatchNormalization's running statistics are among the results"
    causes = dict.fromkeys(downstream(nodes, deferring.statistics), cause)  # why a value cannot be had for other rows
    rows = Rows({}, {})
    for name, value in tensors.items():
        if value in batched.ragged and value not in results:
            causes[value] = f"{name!r} may have another shape for each row"
        elif flow is not None and (mixer := flow.mixed_by(value)) is not None:
            causes[value] = f"{mixer.blamed} {'mixes' if flow.mixers.get(mixer) else 'may mix'} the rows"
        elif flow is not None and (found := flow.place(value)) and not any(isinstance(d, int) for d in found[1:]):
            causes[value] = f"the rows of {name!r} lie between two dynamic axes"
        if value in causes:
            needed = f"the input {names[0]!r} must have shape {describe(declared[names[0]].shape)}"
            rows.refused[name] = printable(f"{needed}: the model fixes its batch size, and {causes[value]}")
        elif value not in batched.varying:
            rows.tensors[name] = batched[value]
        elif flow is not None and flow.place(value) is None:
            rows.tensors[name] = op.Gather(batched[value], 0)  # random numbers that belong to no row
        else:
            place = flow.place(value) if flow is not None else None
            with building(origin=value.node.origin if value.node else None):
                rows.tensors[name] = given[name] if name in names else groups.join(batched[value], value, place)
    return rows._replace(tensors=deferring.resolve(rows.tensors, batched, groups, flow, start))


class _Groups:
    """The rows in groups of the file's `size`. The last row is repeated to fill the last group."""

    def __init__(self, declared: Mapping[str, Type], given: Mapping[str, Value]) -> None:
        inputs = {name: given[name] for name in declared}
        first = next(iter(inputs.values()))
        sizes = {fixed_rows(type_) or 0 for type_ in declared.values()}
        if len(sizes) > 1 or len({x.shape[0] for x in inputs.values() if is_static(x.shape[:1])}) > 1:
            shapes = (f"{n!r} has {describe(x.shape)} for {describe(declared[n].shape)}" for n, x in inputs.items())
            raise InputError(f"the inputs must all have the same number of rows, but {', '.join(shapes)}")
        (self.size,), self.dim, self.rows = sizes, first.shape[0], first.dim(0)
        self.is_padded = self.size > 1 and not (isinstance(self.rows, int) and self.rows % self.size == 0)
        self.examples = {n: placeholder(x.type.with_shape((self.size, *x.shape[1:])), n) for n, x in inputs.items()}
        filled = [assume_shape(x, (self.dim, *x.shape[1:])) for x in inputs.values()]
        groups = self.rows if self.size == 1 else (self.rows + self.size - 1) // self.size
        if self.is_padded:
            positions = op.Min(arange(groups * self.size), scalar(self.rows - 1))
            filled = [op.Gather(x, positions) for x in filled]
        self.batch = Batch(first if self.size == 1 else arange(groups))
        pairs = zip(self.examples.values(), filled, strict=True)
        self.stacks = {example: self.batch.unfold(x, example, self.size) for example, x in pairs}

    def join(self, stack: Value, example: Value, place: Place | None) -> Value:
        """All rows on the file's own axis. One row can hide between any two axes, so its rows go first."""
        if place is None:
            return self.batch.fold(stack) if example.type.shape and example.shape[0] == 1 else stack
        axis, sizes = place.axis, self.batch.dims(stack)
        shape = (*example.shape[:axis], product([place.outer, self.dim, place.inner]), *example.shape[axis + 1 :])
        if place[:2] == (0, 1):
            return assume_shape(self.without_padding(self.batch.fold(stack), 0, sizes[0] // self.size), shape)
        rest: Any = sizes[axis] // self.size
        inner: Any
        outer, inner = (
            (place.outer, rest // place.outer) if isinstance(place.outer, int) else (rest // place.inner, place.inner)
        )
        before, after = sizes[:axis], sizes[axis + 1 :]
        apart = move_axis(reshape(stack, [self.batch.size, *before, outer, self.size * inner, *after]), 0, axis + 1)
        merged = reshape(apart, [*before, outer, count([self.batch.size, self.size, inner]), *after])
        merged = self.without_padding(merged, axis + 1, inner)
        return assume_shape(reshape(merged, [*before, count([outer, self.rows, inner]), *after]), shape)

    def without_padding(self, x: Value, axis: int, per_row: Any) -> Value:
        return narrow(x, axis, 0, self.rows * per_row) if self.is_padded else x


class _Deferring:
    """Puts nodes in training mode only after batching: statistics are over all rows, and each row has its own mask."""

    def __init__(self, switch: ModeSwitch | None) -> None:
        self._switch: Any = switch
        self._attrs: dict[Value, dict[str, Any]] = {}  # by the output of the node that stands in until then
        self.statistics: list[Value] = []

    def __call__(self, op_type: str, inputs: list[Any], attrs: dict[str, Any], is_nested: bool) -> list[Value] | None:
        if is_nested or not self._switch.trains(op_type, inputs, attrs):
            return self._switch(op_type, inputs, attrs, is_nested)
        if op_type == "Dropout":
            outputs = list(op.Dropout(*inputs, outputs=2))
        else:
            outputs = [Node(op_type, inputs, {}, [inputs[0].type]).outputs[0]]
            outputs += [placeholder(inputs[3].type) for _ in range(4)]
            self.statistics += outputs[1:]
        self._attrs[outputs[0]] = attrs
        return outputs

    def resolve(
        self, tensors: dict[str, Value], batched: Batched, groups: _Groups, flow: AxisFlow | None, start: int
    ) -> dict[str, Value]:
        waiting: dict[Node, Value] = {}
        for y in self._attrs:
            if y.node is not None and (node := batched.same_node(y.node)) is not None:
                waiting[node] = y
            elif y.node is not None:
                raise InputError(f"{y.node.blamed} cannot be in training mode at another batch size than the model's")
        mapping: dict[Value, Value] = {}
        updates: dict[Value, list[Any]] = {y: [] for y in self._attrs}
        for node in ordered_nodes(tensors.values(), after=start) if waiting else ():
            if node not in waiting:
                replay([node], mapping)
                continue
            y, (x, *rest) = waiting[node], [mapping.get(value, value) for value in node.inputs]
            with building(origin=node.origin):
                if node.kind == "Dropout" or not groups.is_padded or y not in batched.varying:
                    made = self._switch(node.op_type, [x, *rest], self._attrs[y], False)
                else:
                    if flow is None or (place := flow.place(y)) is None or place[:2] != (0, 1):
                        raise InputError(f"{node.blamed} needs a multiple of {groups.size} rows in training mode")
                    real = groups.without_padding(x, 0, groups.batch.dims(batched[y])[0] // groups.size)
                    normalised = self._switch(node.op_type, [real, *rest], self._attrs[y], False)[0]
                    made = [op.Concat(normalised, narrow(x, 0, real.dim(0)), axis=0)]
                pairs = zip(node.outputs, made, strict=False)
                mapping.update((old, assume_shape(new, old.type.shape)) for old, new in pairs)
            updates[y], self._switch.updates = self._switch.updates, []
        if waiting:  # callers match the statistics to buffers by the file's order, which batching need not keep
            self._switch.updates = [update for found in updates.values() for update in found]
        return {name: mapping.get(value, value) for name, value in tensors.items()}
