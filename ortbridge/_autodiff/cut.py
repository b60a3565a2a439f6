"""The joint graph of a function and its gradient, and its cut into a forward and a backward half."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from .._ir.builder import op
from .._ir.graph import Graph, Node, Origin, Value, building, ordered_nodes, placeholder
from .._ir.rewriting import replay
from .._ir.tensors import cast, same_shape, widen
from .._ir.traits import VIEWS
from .activity import carries_gradient
from .cotangents import zero
from .custom import BARRIER, DETACH
from .refusals import Blocked, Blocker
from .sweep import Pullback, vjp

Differentiator = Callable[..., tuple[list[Value], Pullback]]


class Joint(NamedTuple):
    """Inputs: the function's, then a gradient for each output in `seeded`.

    Outputs: the function's, then a gradient for each input in `reached`.
    """

    graph: Graph
    seeded: list[int]
    reached: list[int]

    @property
    def input_count(self) -> int:
        return len(self.graph.inputs) - len(self.seeded)

    @property
    def output_count(self) -> int:
        return len(self.graph.outputs) - len(self.reached)


def reached_inputs(graph: Graph, wanted: Sequence[int], seeded: Sequence[int]) -> list[int]:
    of = [graph.outputs[index] for index in seeded]
    read = {*of, *(value for node in ordered_nodes(of) for value in node.operands)}
    return [index for index in wanted if graph.inputs[index] in read]


def join(graph: Graph, wanted: Sequence[int], seeded: Sequence[int], differentiate: Differentiator = vjp) -> Joint:
    """Differentiate the float outputs among `seeded`. Wanted inputs that these never read are not reached."""
    seeded = [index for index in seeded if carries_gradient(graph.outputs[index])]
    of = [graph.outputs[index] for index in seeded]
    reached = reached_inputs(graph, wanted, seeded)
    if not reached:
        return Joint(graph, [], [])
    wrt = [graph.inputs[index] for index in reached]
    with building(graph.opsets):
        values, pull_back = differentiate(of, wrt, also=graph.outputs)
        seeds = [placeholder(value.type) for value in of]
        gradients = [zero(x) if g is None else g for g, x in zip(pull_back(seeds), wrt, strict=True)]
        return Joint(Graph([*graph.inputs, *seeds], [*values[len(of) :], *gradients]), seeded, reached)


class Cut(NamedTuple):
    """`forward` returns the function's outputs, then the other values that must be saved.

    `backward` takes what `reads` picks from the forward half's inputs and outputs, then the gradients.
    """

    forward: Graph
    backward: Graph
    reads: list[int]


def cut(joint: Joint, can_save: Callable[[Value], bool]) -> Cut:
    graph = joint.graph
    inputs, seeds = graph.inputs[: joint.input_count], graph.inputs[joint.input_count :]
    outputs, gradients = graph.outputs[: joint.output_count], graph.outputs[joint.output_count :]
    computed = {*inputs, *(value for node in ordered_nodes(outputs) for value in node.outputs)}
    available = {*inputs, *outputs}
    crossing: dict[Value, None] = {}
    pending, seen = list(gradients), set(gradients)
    while pending:
        value = pending.pop()
        node = value.node
        # Of a tensor whose shape alone is read, only the shape is kept.
        is_shape = node is not None and node.kind in ("Shape", "Size") and node.inputs[0] in computed
        if is_shape or value in available or (value in computed and can_save(value) and not _is_redone(value)):
            crossing[value] = None
        elif node is not None:
            if value in computed and node.is_random:
                origin = node.origin or Origin(node.op_type, node.op_type)
                reason = "not implemented: its random result cannot be saved"
                # With static shapes, a Loop may keep in a tensor what it otherwise keeps in a sequence.
                raise Blocked([Blocker(origin.node, node.kind, reason, needs_shapes=node.kind == "Loop")])
            pending.extend(operand for operand in node.operands if operand not in seen)
            seen.update(node.operands)
    saved = sorted((v for v in crossing if v not in available), key=lambda value: value.serial)
    positions: dict[Value, int] = {}
    for position, value in enumerate([*inputs, *outputs, *saved]):
        positions.setdefault(value, position)
    read = sorted((v for v in crossing if v.data is None), key=positions.__getitem__)
    with building(graph.opsets):
        backward = _backward_half([*read, *seeds], gradients, computed)
        return Cut(Graph(inputs, [*outputs, *saved]), backward, [positions[value] for value in read])


def _backward_half(inputs: list[Value], gradients: list[Value], computed: set[Value]) -> Graph:
    """Forward values that were not saved are made again just before their first use, to live briefly."""
    mapping = {value: placeholder(value.type, value.name) for value in inputs}
    parameters = list(mapping.values())
    for node in ordered_nodes(gradients, stop=mapping):
        if node.outputs[0] not in computed:
            replay(ordered_nodes(node.outputs, stop=mapping), mapping)
    replay(ordered_nodes(gradients, stop=mapping), mapping)
    return Graph(parameters, [mapping.get(value, value) for value in gradients])


def _is_redone(value: Value) -> bool:
    """A view is free to make again, where saving it would take a copy."""
    return value.node is not None and value.node.kind in VIEWS | {BARRIER, DETACH}


def without_seeds(backward: Graph, seed_count: int, absent: Collection[int]) -> tuple[Graph, list[int]]:
    """The backward half when some outputs got no gradient, and which of its results remain.

    The absent gradients must still be fed, as zeros, but what is computed from them alone is dropped:
    multiplied by an infinite derivative on an unused path, they would spread NaN to the used ones.
    """
    seeds = backward.inputs[len(backward.inputs) - seed_count :]
    zeros = {seeds[index] for index in absent}
    live = set(seeds) - zeros

    def without_nan(value: Value) -> Value:
        """Not plain zeros, since a rule may have packed other values in with a gradient."""
        if value.node is None or not value.is_tensor or not value.is_float:
            return value
        wide = widen(value)
        return cast(op.Where(op.IsNaN(wide), 0, wide), value.dtype)

    def prune(node: Node) -> Value | Sequence[Value] | None:
        carried = [value for value in node.outputs if carries_gradient(value)]
        if any(value in live for value in node.operands):
            live.update(carried)
            if node.kind == "Add":
                for term, other in (node.inputs, node.inputs[::-1]):
                    if other in zeros and same_shape(term, node.outputs[0]):
                        return term
            if not zeros.isdisjoint(node.operands):
                cleaned = node.copy([without_nan(value) if value in zeros else value for value in node.inputs])
                live.update(filter(carries_gradient, cleaned.outputs))
                return cleaned.outputs
        elif any(value in zeros for value in node.operands):
            zeros.update(carried)  # the backward pass is linear in its gradients
        return None

    mapping: dict[Value, Value] = {}
    with building(backward.opsets):
        replay(backward.nodes(), mapping, prune)
    results = [mapping.get(value, value) for value in backward.outputs]
    kept = [index for index, value in enumerate(results) if value not in zeros]
    return Graph(backward.inputs, [results[index] for index in kept], backward.opsets), kept
