"""The walk over a graph: a rule for each node that has one, and a loop over the examples for the rest."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from .._ir import control
from .._ir.builder import op, vector
from .._ir.graph import Graph, Node, Value, building, next_serial, ordered_nodes, placeholder
from .._ir.rewriting import assume_shape, behind_aliases, replay
from .._ir.tensors import count, move_axis, narrow, reshape, scalar
from .._ir.types import UNDEFINED
from .._tracing.tracer import function_body
from ..errors import UnsupportedOperatorError
from .batch import RULES, Batch, BatchedNode, shifted
from .folding import with_rows_folded
from .variation import CONTROL_FLOW, Inside, find_variation, look_inside

# Where no rule applies to these, the ONNX function that defines them is batched instead.
_DEFINED_BY_FUNCTIONS = frozenset(
    {"Attention", "GroupNormalization", "MeanVarianceNormalization", "RMSNormalization"}
    | {"NegativeLogLikelihoodLoss", "RotaryEmbedding", "SoftmaxCrossEntropyLoss"}
)


def vmap(function: Callable[[list[Value]], Sequence[Value]], stacks: Sequence[Value]) -> list[Value]:
    """Apply `function` to each example along the first axis of `stacks`, and stack its results.

    It may read any outer value, which all examples then share.
    """
    batch, start = Batch(stacks[0]), next_serial()
    examples = [placeholder(x.type.with_shape(x.type.shape and x.shape[1:])) for x in stacks]
    results = function(examples)
    batched = batch_nodes(batch, ordered_nodes(results, after=start), dict(zip(examples, stacks, strict=True)), results)
    return list(map(batched.stack, results))


def batch_nodes(
    batch: Batch,
    nodes: Sequence[Node],
    stacks: Mapping[Value, Value],
    results: Collection[Value],
    shared: Mapping[Value, Value] | None = None,
    also: Collection[Value] = (),
) -> Batched:
    """Copy `nodes` with `stacks` in place of those values, and `shared` in place of those.

    The copy is sure to hold `results`. If one is ragged, and its shapes do differ, the runtime reports that.
    It holds the values in `also` unless they are ragged.
    """
    batched = Batched(batch, nodes, stacks, shared or {})
    before, looped, after = _around_ragged(nodes, batched.ragged)
    for node in before:
        batched.visit(node)
    if looped:
        read = {*results, *(x for node in after for x in node.operands), *(x for x in also if x not in batched.ragged)}
        batched.loop_over(looped, [y for node in looped for y in node.outputs if y in read])
    for node in after:
        batched.visit(node)
    return batched


def _around_ragged(nodes: Sequence[Node], ragged: set[Value]) -> tuple[Sequence[Node], list[Node], list[Node]]:
    """The nodes before, from and after the first ragged value to the last. Those between share one loop."""
    if not ragged:
        return nodes, [], []
    later: set[Node | None] = set()
    for node in nodes:
        if not ragged.isdisjoint(node.outputs) or any(x.node in later for x in node.operands):
            later.add(node)
    needed: set[Node | None] = set()
    for node in reversed(nodes):
        if node in needed or not ragged.isdisjoint((*node.operands, *node.outputs)):
            needed.update((node, *(x.node for x in node.operands)))
    return (
        [node for node in nodes if node not in later],
        [node for node in nodes if node in later and node in needed],
        [node for node in nodes if node in later and node not in needed],
    )


class Batched:
    """What has become of each value: `batched[value]` is its stack if it is `varying`, else its copy."""

    def __init__(
        self, batch: Batch, nodes: Sequence[Node], stacks: Mapping[Value, Value], shared: Mapping[Value, Value]
    ) -> None:
        self.batch = batch
        self.varying, self.ragged = find_variation(nodes, stacks)
        self._made = {old: assume_shape(new, old.type.shape) for old, new in shared.items()}
        self._made |= {old: assume_shape(new, batch.shape(old)) for old, new in stacks.items()}

    def __getitem__(self, value: Value) -> Value:
        return self._made.get(value, value)

    def stack(self, value: Value) -> Value:
        return self[value] if value in self.varying else self.batch.repeat(self[value])

    def same_node(self, node: Node) -> Node | None:
        """The one node of the same operator that does this one's work for all examples, if there is one."""
        y = self[node.outputs[0]]
        made = (behind_aliases(value).node for value in (y, self.batch.folded(y)) if value is not None)
        return next((new for new in made if new is not None and new.kind == node.kind), None)

    def visit(self, node: Node) -> None:
        varies = [value in self.varying for value in node.inputs]
        if not any(varies) and self.varying.isdisjoint(node.outputs):
            replay([node], self._made)
            return
        with building(origin=node.origin):
            made = _restated(BatchedNode(self.batch, node, [self[value] for value in node.inputs], varies))
            if made is None:
                self.loop_over([node], node.outputs)
                return
            for old, new in zip(node.outputs, [made] if isinstance(made, Value) else made, strict=False):
                shape = self.batch.shape(old) if old in self.varying else old.type.shape
                new = self._made[old] = assume_shape(new, shape)
                named = new if (folded := self.batch.folded(new)) is None else folded
                if named.name is None and named.node is not None:
                    named.name = old.name

    def loop_over(self, nodes: Sequence[Node], wanted: Sequence[Value]) -> None:
        """Run the nodes as they are, on one example after the other."""
        if (held := next((value for value in wanted if not value.is_tensor), None)) is not None:
            raise UnsupportedOperatorError(f"{held.name!r} is a {held.type.containers[0]}, which cannot be batched")
        made = {value for node in nodes for value in node.outputs}
        read = dict.fromkeys(value for node in nodes for value in node.operands if value not in made)

        def for_example(index: Value, *_: object) -> tuple[None, list[Value], list[Value]]:
            inner = {x: self[x] for x in read}
            inner |= {x: assume_shape(op.Gather(self[x], index), x.type.shape) for x in read if x in self.varying}
            replay(nodes, inner)
            return None, [], [inner[value] for value in wanted]

        with building(origin=nodes[0].origin):
            stacks = control.loop(self.batch.size, None, [], for_example)[1]
            for old, stack in zip(wanted, stacks, strict=True):
                if old not in self.varying:
                    self._made[old] = assume_shape(op.Gather(stack, 0), old.type.shape)
                elif old in self.ragged and stack.type.shape is not None:
                    self._made[old] = assume_shape(stack, (self.batch.dim, *stack.shape[1:]))
                else:
                    self._made[old] = assume_shape(stack, self.batch.shape(old))


def _restated(call: BatchedNode) -> Value | Sequence[Value] | None:
    node = call.node
    if node.kind in ("Shape", "Size"):
        return _measure(call)
    if node.kind in CONTROL_FLOW:
        inside = look_inside(node, call.varies)
        return None if inside is None else _control_flow(call, inside)
    is_typed = all(x.type.shape is not None and x.dtype != UNDEFINED for x in (*node.operands, *node.outputs))
    if not is_typed or node.subgraphs or node.rule is not None:
        return None
    for rule in (with_rows_folded, RULES.get(node.kind), _through_function):
        if rule is not None and (made := rule(call)) is not None:
            return made
    return None


def _measure(call: BatchedNode) -> Value:
    x, attrs = call.inputs[0], call.node.attrs
    if x.type.shape is None:
        sizes = narrow(op.Shape(x), 0, 1)
        if call.node.kind == "Size":
            return op.ReduceProd(sizes, keepdims=0)
        return narrow(sizes, 0, attrs.get("start", 0), attrs.get("end", 2**62))
    if call.node.kind == "Size":
        return scalar(count(call.dims(0)))
    return vector(call.dims(0)[attrs.get("start", 0) : attrs.get("end")])


def _through_function(call: BatchedNode) -> list[Value] | None:
    node = call.node
    if node.kind not in _DEFINED_BY_FUNCTIONS:
        return None
    parameters = [None if x is None else x if x.data is not None else placeholder(x.type) for x in node.inputs]
    if (results := function_body(node.copy(parameters))) is None:
        return None
    given = [position for position, x in enumerate(parameters) if x is not None and x.data is None]
    graph = Graph([x for x in parameters if x is not None and x.data is None], results)
    arguments, varies = ([items[position] for position in given] for items in (call.inputs, call.varies))
    return _apply(call.batch, graph, arguments, varies, [True] * len(results))  # type: ignore[arg-type]


def _apply(
    batch: Batch, graph: Graph, arguments: Sequence[Value], varies: Sequence[bool], stacked: Sequence[bool]
) -> list[Value]:
    """The outputs of a subgraph, as stacks where `stacked`."""
    given = list(zip(graph.inputs, arguments, varies, strict=True))
    stacks, shared = ({old: new for old, new, flag in given if flag == wanted} for wanted in (True, False))
    batched = batch_nodes(batch, graph.nodes(), stacks, graph.outputs, shared)
    return [batched.stack(y) if flag else batched[y] for y, flag in zip(graph.outputs, stacked, strict=True)]


def _control_flow(call: BatchedNode, inside: Inside) -> list[Value]:
    batch, node = call.batch, call.node
    inputs = [call.stack(p) if flag else x for p, (x, flag) in enumerate(zip(call.inputs, inside.inputs, strict=True))]
    if node.kind == "If":
        then, otherwise = (
            partial(_apply, batch, node.attrs[name], inputs[1:], inside.inputs[1:], inside.outputs)
            for name in ("then_branch", "else_branch")
        )
        return control.cond(inputs[0], then, otherwise)
    end = len(inputs) - node.captures

    def run(arguments: list[Value], stacked: list[bool]) -> list[Value]:
        return _apply(batch, node.attrs["body"], [*arguments, *inputs[end:]], inside.inputs, stacked)

    if node.kind == "Loop":

        def iterate(index: Value, going: Value, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
            go_on, *results = run([index, going, *carried], [False, *inside.outputs])
            return go_on, results[: len(carried)], results[len(carried) :]

        finals, stacks = control.loop(inputs[0], inputs[1], inputs[2:end], iterate)
        flags = inside.outputs[len(finals) :]
        return [*finals, *(_batch_first(batch, y) if flag else y for y, flag in zip(stacks, flags, strict=True))]
    state = end - node.attrs["num_scan_inputs"]

    def step(carried: list[Value], slices: list[Value]) -> tuple[list[Value], list[Value]]:
        results = run([*carried, *slices], inside.outputs)
        return results[:state], results[state:]

    attrs = {name: value for name, value in node.attrs.items() if name.endswith("_directions")}
    for name, flags in (("scan_input_axes", inside.inputs[state:end]), ("scan_output_axes", inside.outputs[state:])):
        axes = node.attrs.get(name) or [0] * len(flags)
        attrs[name] = [shifted(axis) if flag else axis for axis, flag in zip(axes, flags, strict=True)]
    finals, stacks = control.scan(inputs[:state], inputs[state:end], step, **attrs)
    return finals + stacks


def _batch_first(batch: Batch, trips_first: Value) -> Value:
    """After no trips, the runtime gives the batch axis of a Loop's stack the size 0."""
    sizes = op.Shape(trips_first)
    trips, rest = narrow(sizes, 0, 0, 1), narrow(sizes, 0, 2)
    if trips_first.type.shape is not None:
        return reshape(move_axis(trips_first, 1, 0), [batch.size, trips, rest])
    flat = reshape(trips_first, [trips, batch.size, op.ReduceProd(rest)])
    return reshape(op.Transpose(flat, perm=[1, 0, 2]), [batch.size, trips, rest])
