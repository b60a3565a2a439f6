"""Loop and Scan. The gradient of each is another one, which visits the iterations last to first."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..._ir import control
from ..._ir.builder import literal, op
from ..._ir.containers import wrapped
from ..._ir.dims import fresh_dim
from ..._ir.graph import Graph, Node, Value, placeholder, values_read
from ..._ir.rewriting import alias, assume_shape, behind_aliases, inline
from ..._ir.tensors import flip, move_axis, scalar
from ..._ir.types import INT64, STRING, UNDEFINED, Type
from .. import cotangents
from ..bodies import Deferred, Linearised, evaluate, reached, refuse_to_redraw, seed_for
from ..registry import gradient, lowering
from ..steady_loops import is_measuring, with_steady_shapes
from ..sweep import Gradients, vjp

_Known = dict[Value, Value]
_Step = Callable[[list[Value], _Known], tuple[list[Value], list[Value]]]


class _Recurrence:
    """A Loop or a Scan. The node's inputs match the body's one to one; the ranges here index both."""

    def __init__(self, node: Node, active: Sequence[bool]) -> None:
        self.node, self.is_loop = node, node.op_type == "Loop"
        self.body: Graph = node.attrs["body"]
        self.captured = range(len(node.inputs) - node.captures, len(node.inputs))
        self.sliced = range(self.captured.start - node.attrs.get("num_scan_inputs", 0), self.captured.start)
        self.carried = range(2 if self.is_loop else 0, self.sliced.start)
        self.captures = self.body.inputs[self.captured.start :]
        self.is_steady_size = control.steady_sizes([*node.inputs, *self.captures])
        self.active = self._spread(list(active))
        self.step = Linearised(self.body, self.active, self._deferrable)
        self.condition = self.step.outputs[: self.is_loop]
        self.results = self.step.outputs[self.is_loop :]  # these match the node's outputs

    def _spread(self, active: list[bool]) -> list[bool]:
        """A carried value is active if it is so in any iteration."""
        while True:
            flags = reached(self.body, active)[self.is_loop :]
            fresh = [index for index, flag in zip(self.carried, flags, strict=False) if flag and not active[index]]
            if not fresh:
                return active
            for index in fresh:
                active[index] = True

    def can_stack(self, value: Value) -> bool:
        shape = value.type.shape
        return shape is not None and value.dtype not in (UNDEFINED, STRING) and all(map(self.is_steady_size, shape))

    def changing_shape(self) -> list[int]:
        """Which of the carried tensors have a known rank, but sizes that may differ between iterations."""
        carried = [self.body.inputs[index] for index in self.carried]
        ranked = [(k, x) for k, x in enumerate(carried) if x.type.shape and x.dtype not in (UNDEFINED, STRING)]
        return [k for k, x in ranked if not self.can_stack(x)]

    def _deferrable(self, node: Node) -> int | None:
        """One product or scatter over all iterations is far cheaper than one, and a sum, in each."""
        if node.kind not in ("Gather", "Gemm", "MatMul") or node.attrs.get("transA"):
            return None
        position = 0 if node.kind == "Gather" else 1
        weight, operand = node.inputs[position], node.inputs[1 - position]
        if weight not in self.captures or not weight.is_float or weight.type.shape is None:
            return None
        fits = node.kind == "Gather" or weight.rank == 2
        return position if fits and self.can_stack(operand) and self.can_stack(node.outputs[0]) else None

    def stacks(self) -> _Known:
        """For inner values, the tensors that hold them for every iteration."""
        count = len(self.carried)
        found = dict(zip(map(behind_aliases, self.results[count:]), self.node.outputs[count:], strict=True))
        found.update((self.body.inputs[index], self.node.inputs[index]) for index in self.sliced)
        return {inner: outer for inner, outer in found.items() if inner.data is None and inner not in self.captures}

    def histories(self) -> _Known:
        """For inner values, the sequences that every iteration appends them to."""
        found = {}
        for index, result, final in zip(self.carried, self.results, self.node.outputs, strict=False):
            append = behind_aliases(result).node
            if append is not None and append.kind == "SequenceInsert" and len(append.inputs) == 2:
                sequence, element = map(behind_aliases, append.inputs)
                if sequence is self.body.inputs[index] and element.data is None and element not in self.captures:
                    found[element] = final
        return found


@lowering("Loop", "Scan", takes_node=True)
def save_from_iterations(node: Node, active: list[bool]) -> list[Value] | None:
    """Also put out what the gradient reads: in stacks, or in sequences what cannot be given a steady shape."""
    if node.op_type == "Scan" and (plain := _along_first_axis(node)) is not None:
        return plain
    if is_measuring(node):
        return None
    it = _Recurrence(node, active)
    if it.is_loop and not node.is_random and (changing := it.changing_shape()):
        return with_steady_shapes(node, changing)

    def can_save(value: Value) -> bool:
        source = behind_aliases(value).node
        return it.can_stack(value) or (it.is_loop and _is_plain(value) and source is not None and source.is_random)

    states = [value for index in it.carried if _is_plain(value := it.body.inputs[index]) or not it.is_loop]
    # What a Scan's index picks out of its captures, such as one expert's matrix, is picked again.
    indices = [x for index in it.sliced if (x := it.body.inputs[index]).type == Type(INT64, ())]
    wanted = [*it.body.inputs[: it.is_loop], *states, *it.step.worth_saving(can_save, [*it.captures, *indices])]
    saved = {*it.stacks(), *it.histories()}
    missing = [value for value in wanted if behind_aliases(value) not in saved]
    if it.is_loop and it.body.inputs[0] not in [*it.stacks(), *missing]:
        missing.append(it.body.inputs[0])  # its stack counts the trips
    if not missing:
        return None
    stacked = [value for value in missing if it.can_stack(value) or not it.is_loop]
    listed = [value for value in missing if value not in stacked]
    lists = [placeholder(wrapped(value.type, "sequence")) for value in listed]
    count, end = len(it.carried), it.carried.stop
    body = Graph(
        [*it.body.inputs[:end], *lists, *it.body.inputs[end:]],
        [*it.condition, *it.results[:count], *map(op.SequenceInsert, lists, listed), *it.results[count:], *stacked],
    )
    attrs = {**node.attrs, "body": body}
    if it.is_loop:
        length, keeps = fresh_dim(), control.steady_sizes([])
    else:
        length, keeps = (node.inputs[end].type.shape or [fresh_dim()])[0], it.is_steady_size
        attrs.pop("scan_output_axes", None)
        attrs["scan_output_directions"] = [_direction(node)] * (len(body.outputs) - count)
    types = [value.type for value in (*node.outputs[:count], *lists, *node.outputs[count:])]
    types += [control.stacked_type(value, length, keeps) for value in stacked]
    inputs = [*node.inputs[:end], *(op.SequenceEmpty(dtype=value.dtype) for value in listed), *node.inputs[end:]]
    outputs = Node(node.op_type, inputs, attrs, types, captures=node.captures).outputs
    return [*outputs[:count], *outputs[count + len(lists) :]]


def _is_plain(value: Value) -> bool:
    return value.is_tensor and value.dtype != UNDEFINED


def _direction(scan: Node) -> int:
    return int(scan.attrs.get("scan_input_directions", [0])[0])


def _along_first_axis(node: Node) -> list[Value] | None:
    """A Scan whose inputs and outputs all run along axis 0 in one direction; None if it is one already."""
    body, sliced, direction = node.attrs["body"], node.attrs["num_scan_inputs"], _direction(node)
    count = len(node.inputs) - node.captures - sliced
    stacked = len(node.outputs) - count
    ins, outs = (
        list(zip(*(node.attrs.get(f"scan_{side}_{what}") or [0] * n for what in ("axes", "directions")), strict=True))
        for side, n in (("input", sliced), ("output", stacked))
    )
    if all(layout == (0, direction) for layout in (*ins, *outs)):
        return None
    sequences = [
        flip(move_axis(x, axis, 0) if axis else x, [0] * (order != direction))
        for x, (axis, order) in zip(node.inputs[count:], ins, strict=False)
    ]

    def step(carried: list[Value], slices: list[Value]) -> tuple[list[Value], list[Value]]:
        results = inline(body, [*carried, *slices, *node.inputs[count + sliced :]])
        return results[:count], results[count:]

    finals, stacks = control.scan(
        node.inputs[:count],
        sequences,
        step,
        scan_input_directions=[direction] * sliced,
        scan_output_directions=[direction] * stacked,
    )
    stacks = [flip(y, [0] * (order != direction)) for y, (_, order) in zip(stacks, outs, strict=True)]
    return [*finals, *(move_axis(y, 0, axis) if axis else y for y, (axis, _) in zip(stacks, outs, strict=True))]


@gradient("Loop", "Scan", takes_node=True)
def recurrence(node: Node, gradients: Gradients, wanted: list[bool]) -> list[Value | None]:
    it = _Recurrence(node, wanted)
    count, first, stacks = len(it.carried), it.carried.start, it.stacks()
    seeds, for_inputs, for_deferred = _pull_back_one_step(it, gradients)
    stacks.update(
        (seed, g)
        for seed, g in zip(seeds[count:], gradients[count:], strict=True)
        if seed is not None and g is not None
    )
    live = {first + k: seed for k, seed in enumerate(seeds[:count]) if seed is not None}
    summed = {index: g for index in it.captured if (g := for_inputs[index]) is not None}
    sliced = {index: g for index in it.sliced if (g := for_inputs[index]) is not None}
    deferred = [(item, g) for item, g in zip(it.step.deferred, for_deferred, strict=True) if g is not None]
    needed = [*sliced.values(), *(value for item, g in deferred for value in (item.operand, g))]
    to_stack = list({behind_aliases(value): value for value in needed if behind_aliases(value) not in stacks}.values())
    passed_on = [cotangents.or_zero(for_inputs[index], it.body.inputs[index]) for index in live]
    results = [*passed_on, *summed.values(), *to_stack]

    def step(carried: list[Value], known: _Known) -> tuple[list[Value], list[Value]]:
        known.update(zip(it.captures, node.inputs[it.captured.start :], strict=True))
        values = evaluate(results, known | dict(zip(live.values(), carried, strict=False)))
        totals = map(cotangents.add, carried[len(live) :], values[len(live) :])
        return [*values[: len(live)], *totals], values[len(carried) :]

    initial = [cotangents.or_zero(gradients[index - first], node.outputs[index - first]) for index in live]
    initial += [cotangents.zero(node.inputs[index]) for index in summed]
    run = _loop_backwards if it.is_loop else _scan_backwards
    finals, new_stacks = run(it, stacks, results, initial, step) if results else ([], [])
    stacks.update(zip(map(behind_aliases, to_stack), new_stacks, strict=True))
    found = dict(zip([*live, *summed], finals, strict=True)) | {
        index: stacks[behind_aliases(g)] for index, g in sliced.items()
    }
    for item, g in deferred:
        term = _deferred_gradient(it, item, stacks, g)
        found[item.parameter] = found[item.parameter] + term if item.parameter in found else term
    return [found.get(index) for index in range(len(node.inputs))]


def _pull_back_one_step(it: _Recurrence, gradients: Gradients) -> tuple[Gradients, Gradients, Gradients]:
    """Placeholders for the gradients that reach an iteration's results, and what they are pulled back to."""
    flags = [g is not None for g in gradients]
    for k, index in enumerate(it.carried):
        flags[k] = flags[k] and it.active[index]
    while True:
        seeds = [seed_for(value) if flag else None for value, flag in zip(it.results, flags, strict=True)]
        for_inputs, for_deferred = it.step.pull_back([None] * it.is_loop + seeds)
        fresh = [k for k, index in enumerate(it.carried) if for_inputs[index] is not None and not flags[k]]
        if not fresh:
            return seeds, for_inputs, for_deferred
        for k in fresh:
            flags[k] = True


def _scan_backwards(
    it: _Recurrence, stacks: _Known, results: list[Value], initial: list[Value], step: _Step
) -> tuple[list[Value], list[Value]]:
    read = values_read(results, stacks)
    keys = [inner for inner in stacks if inner in read] or [it.body.inputs[it.sliced.start]]
    backwards = 1 - _direction(it.node)
    return control.scan(
        initial,
        [stacks[key] for key in keys],
        lambda carried, slices: step(carried, dict(zip(keys, slices, strict=True))),
        scan_input_directions=[backwards] * len(keys),
        scan_output_directions=[backwards] * (len(results) - len(initial)),
    )


def _trips(it: _Recurrence) -> Value:
    return scalar(it.stacks()[it.body.inputs[0]].dim(0))


def _loop_backwards(
    it: _Recurrence, stacks: _Known, results: list[Value], initial: list[Value], step: _Step
) -> tuple[list[Value], list[Value]]:
    trips, histories = _trips(it), it.histories()
    saved = {*stacks, *histories}
    read = values_read(results, saved)
    unsaved = [index for index in it.carried if it.body.inputs[index] in read - saved]
    last = trips - 1

    def iterate(done: Value, _: Value, carried: list[Value]) -> tuple[None, list[Value], list[Value]]:
        iteration = last - done
        known = {inner: op.SequenceAt(outer, -1 - done) for inner, outer in histories.items() if inner in read}
        known |= {inner: op.Gather(outer, iteration) for inner, outer in stacks.items() if inner in read}
        known |= {it.body.inputs[0]: iteration, it.body.inputs[1]: literal(True)}
        if unsaved:
            state = _state_before(it, iteration)
            known |= {it.body.inputs[index]: state[index - it.carried.start] for index in unsaved}
        return None, *step(carried, known)

    finals, new_stacks = control.loop(trips, None, initial, iterate)
    return finals, [flip(stack, [0]) for stack in new_stacks]


def _state_before(it: _Recurrence, iteration: Value) -> list[Value]:
    """Run a Loop again up to an iteration. ONNX has no container that could keep one sequence per trip."""
    update = Graph(it.body.inputs, it.body.outputs[1 : 1 + len(it.carried)])
    refuse_to_redraw(update.nodes())
    initial, captures = it.node.inputs[2 : it.carried.stop], it.node.inputs[it.carried.stop :]
    return control.loop(
        iteration, None, initial, lambda i, going, carried: (None, inline(update, [i, going, *carried, *captures]), [])
    )[0]


def _deferred_gradient(it: _Recurrence, item: Deferred, stacks: _Known, inner: Value) -> Value:
    """Differentiate the node as if it had been applied to all iterations' operands at once."""
    node, outer = item.node, it.node.inputs[item.parameter]

    def for_all_iterations() -> list[Value]:
        weight, length = alias(assume_shape(outer, it.body.inputs[item.parameter].type.shape)), fresh_dim()
        x, g = (
            assume_shape(stacks[behind_aliases(value)], (length, *like.shape))
            for value, like in ((item.operand, item.operand), (inner, node.outputs[0]))
        )
        if node.kind == "Gather":
            y, g = op.Gather(weight, x, **node.attrs), move_axis(g, 0, node.attrs.get("axis", 0) % weight.rank)
        else:
            x, g = (op.Flatten(value, axis=value.rank - 1) for value in (x, g))
            y = op.Gemm(x, weight, **node.attrs) if node.kind == "Gemm" else x @ weight
        return [cotangents.or_zero(vjp([y], [weight])[1]([g])[0], weight)]

    if not it.is_loop:
        return for_all_iterations()[0]
    return control.cond(_trips(it) > 0, for_all_iterations, lambda: [cotangents.zero(outer)])[0]
