"""A Scan whose body keeps only the recurrence: the rest runs once, for all iterations, before or after it."""

from __future__ import annotations

from collections.abc import Sequence

from .._ir.builder import emit
from .._ir.dims import Dim, static_size
from .._ir.graph import Graph, Node, Value, building, constant, placeholder
from .._ir.rewriting import readers, replay
from .._ir.traits import RESHAPES
from .._ir.types import DOUBLE
from .._runtime.target import Target

# Each element is rounded alike wherever it lies, so the number of iterations cannot change a result.
_ELEMENTWISE = frozenset({"Abs", "Add", "Cast", "Div", "Equal", "Mul", "Neg", "Pow", "Sub"})
# Beyond this many elements, a node's work outweighs its overhead, and a stack of them leaves the cache.
LARGEST_STACKED = 4096


def lean_scan(
    body: Graph, initial: Sequence[Value], sequences: Sequence[Value], shared: Sequence[Value], target: Target
) -> list[Value]:
    """The final carried values, then the stacks, of a body whose outputs have static shapes.

    The body takes the carried values, a slice of each sequence, and the shared values; it returns the
    carried values and then those to stack. There must be at least one slice.
    """
    count, steps = len(initial), sequences[0].shape[0]
    carried = body.inputs[:count]
    stacks = dict(zip(body.inputs[count:], sequences, strict=False))  # a value of the body -> that of all iterations
    outer = dict(zip(body.inputs[count + len(sequences) :], shared, strict=True))
    first_slice = next(iter(stacks))
    before, inside, after = split_body(body, count, len(shared), target)
    for node in before:
        if stacks.keys().isdisjoint(node.operands):
            replay([node], outer)
        else:
            stacks[node.outputs[0]] = _for_all_steps(node, stacks, outer, steps)
    is_known = {*stacks, *outer, *(node.outputs[0] for node in after)}
    wanted = [value for node in after for value in node.operands if value.data is None and value not in is_known]
    wanted += [value for value in body.outputs[count:] if value not in is_known or value in outer]
    results = [*body.outputs[:count], *dict.fromkeys(wanted)]

    read = dict.fromkeys([*(value for node in inside for value in node.operands), *results])
    sliced = [value for value in read if value in stacks] or [first_slice]
    captured = [value for value in read if value in outer and outer[value].data is None]
    inner = {value: outer[value] for value in read if value in outer}
    inner |= {value: placeholder(value.type) for value in (*carried, *sliced, *captured)}
    replay(inside, inner)
    graph = Graph([inner[v] for v in (*carried, *sliced, *captured)], [inner.get(v, v) for v in results], body.opsets)
    scan = Node(
        "Scan",
        [*initial, *(stacks[value] for value in sliced), *(outer[value] for value in captured)],
        {"body": graph, "num_scan_inputs": len(sliced)},
        [*(value.type for value in initial), *(v.type.with_shape((steps, *v.shape)) for v in results[count:])],
        captures=len(captured),
    )
    stacks.update(zip(results[count:], scan.outputs[count:], strict=True))
    for node in after:
        stacks[node.outputs[0]] = _for_all_steps(node, stacks, outer, steps)
    return [*scan.outputs[:count], *(stacks[value] for value in body.outputs[count:])]


def split_body(body: Graph, carried: int, shared: int, target: Target) -> tuple[list[Node], list[Node], list[Node]]:
    """The nodes that run before the Scan, inside it and after it, given how many inputs are carried and shared."""
    if not target.tuned:
        return [], list(body.nodes()), []
    end = len(body.inputs) - shared
    stacked, steady, before, inside = set(body.inputs[carried:end]), set(body.inputs[end:]), [], []
    for node in body.nodes():
        varying = [value for value in node.operands if value.data is None and value not in steady]
        if (stacked.issuperset(varying) and _moves_before(node)) if varying else not node.is_random:
            before.append(node)
            (stacked if varying else steady).update(node.outputs)
        else:
            inside.append(node)
    after = _only_reported(body, inside, carried)
    return before, [node for node in inside if node not in after], after


def _is_small(node: Node) -> bool:
    sizes = [static_size(value.type.shape) for value in (*node.operands, *node.outputs)]
    return node.body is None and all(size and size <= LARGEST_STACKED for size in sizes)


def _moves_before(node: Node) -> bool:
    if node.kind == "Sqrt":  # vector units may approximate it in float32
        return node.inputs[0].type.shape == () and node.inputs[0].dtype == DOUBLE
    if node.kind == "Pad":  # axes that count from the end mean the same in a stack
        known = [value is not None and value.data is not None for value in node.inputs[1:]]
        return known == [True] * 3 and (node.inputs[3].data < 0).all() and _is_small(node)
    if node.kind in (*RESHAPES, "Expand"):
        return all(value.data is not None for value in node.inputs[1:]) and _is_small(node)
    return node.kind in _ELEMENTWISE and _is_small(node)


def _only_reported(body: Graph, nodes: list[Node], count: int) -> list[Node]:
    """The nodes that lead to nothing but the stacked outputs, and can be applied to stacks."""
    read_by, carried, found = readers(body), set(body.outputs[:count]), set()
    for node in reversed(nodes):
        is_sum = node.kind == "ReduceSum" and all(axes.data is not None for axes in node.inputs[1:])
        is_sum = is_sum and not node.attrs.get("noop_with_empty_axes") and _is_small(node) and node.inputs[0].rank > 0
        y = node.outputs[0]
        if (is_sum or _moves_before(node)) and y not in carried and all(r is None or r in found for r in read_by[y]):
            found.add(node)
    return [node for node in nodes if node in found]


def _for_all_steps(node: Node, stacks: dict[Value, Value], outer: dict[Value, Value], steps: Dim) -> Value:
    (y,) = node.outputs
    types = [y.type.with_shape((steps, *y.shape))]

    def reshaped(value: Value, shape: Sequence[Dim]) -> Value:
        if value.shape == tuple(shape):
            return stacks[value]
        return emit("Reshape", [stacks[value], [0, *shape]], {}, types=[value.type.with_shape((steps, *shape))])[0]

    def broadcastable(value: Value) -> Value:
        if value.data is not None and value.data.size == 1:
            # With fewer axes, the runtime takes a last axis of size 1 one element at a time.
            return constant(value.data.reshape([1] * (y.rank + 1)))
        if value not in stacks:
            return outer.get(value, value)
        return reshaped(value, [1] * (y.rank - value.rank) + list(value.shape))

    x = node.inputs[0]
    with building(origin=node.origin):
        if node.kind in RESHAPES:
            return reshaped(x, y.shape)
        if node.kind == "Pad":
            return emit("Pad", [stacks[x], *node.inputs[1:]], node.attrs, types=types)[0]
        if node.kind == "Expand":
            return emit("Expand", [broadcastable(x), [1, *y.shape]], {}, types=types)[0]
        if node.kind == "ReduceSum":
            axes = (node.inputs[1].data.reshape(-1).tolist() if node.inputs[1:] else []) or range(x.rank)
            return emit("ReduceSum", [stacks[x], [axis % x.rank + 1 for axis in axes]], node.attrs, types=types)[0]
        return emit(node.op_type, list(map(broadcastable, node.inputs)), node.attrs, types=types)[0]
