"""Computing only what is read: a Gather or Slice of a few positions moves ahead of the nodes that treat them apart.

A head on the first token then pays for one token in most of the last layer.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from .._ir import traits
from .._ir.axes import Place, reshaped
from .._ir.axis_labels import axis_labels
from .._ir.builder import emit, op
from .._ir.dims import typical_size
from .._ir.graph import Graph, Node, Value, building
from .._ir.rewriting import adopt, mapped, replay
from .._ir.size_sources import SizeSources, read_sizes_early
from .._ir.tensors import reshape, squeeze

PRODUCTS = frozenset({"Gemm", "MatMul", "com.microsoft.MatMulNBits"})
# Along an axis that they do not act on, these take any size with the same attributes and settings.
ANY_SIZE = traits.ELEMENTWISE | traits.REDUCTIONS | PRODUCTS | {"Concat", "Dropout", "Split"}
ANY_SIZE |= {"LayerNormalization", "LogSoftmax", "LpNormalization", "RMSNormalization", "Softmax"}


class _Demand(NamedTuple):
    """Only some positions of an axis are read: those that the same `positions` select in a Gather or Slice."""

    positions: Hashable
    axis: int


def select_early(graph: Graph, target: object = None) -> Graph:
    if not any(node.kind in PRODUCTS for node in graph.nodes()) or not any(map(_own_demand, graph.nodes())):
        return graph
    # A node that reads only the shape of a value would demand all of it.
    if not _moved_nodes(graph, ignore_shapes=True):
        return graph
    graph = read_sizes_early(graph)
    moved, sizes = _moved_nodes(graph), SizeSources(graph.inputs)
    origins = {inputs[0].positions: node.origin for node, (demand, inputs) in moved.items() if demand is None}
    mapping: dict[Value, Value] = {}
    parts: dict[tuple[Value, _Demand], Value] = {}

    def part(value: Value, demand: _Demand) -> Value:
        if (value, demand) not in parts:
            with building(origin=origins[demand.positions]):
                parts[value, demand] = _selected(mapping.get(value, value), demand)
        return parts[value, demand]

    with building(graph.opsets):
        for node in graph.nodes():
            if node not in moved:
                replay([node], mapping)
                sizes.note(mapping[value] for value in node.outputs)
                continue
            demand, demands = moved[node]
            with building(origin=node.origin):
                inputs = [part(x, d) if d else mapping.get(x, x) for x, d in zip(node.inputs, demands, strict=True)]
                if demand is None:
                    is_scalar = node.outputs[0].rank < node.inputs[0].rank
                    result = squeeze(inputs[0], [demands[0].axis]) if is_scalar else inputs[0]
                    mapping[node.outputs[0]] = adopt(node, [result])[0]
                elif node.kind in traits.RESHAPES:
                    shape, size = node.outputs[0].shape, inputs[0].dim(demands[0].axis)
                    new = [size if axis == demand.axis else sizes.size(dim) for axis, dim in enumerate(shape)]
                    parts[node.outputs[0], demand] = reshape(inputs[0], new)
                else:
                    outputs = emit(node.op_type, inputs, node.attrs, len(node.outputs), node.domain)
                    parts.update({(old, demand): new for old, new in zip(node.outputs, outputs, strict=True)})
    return mapped(graph, mapping)


def _moved_nodes(graph: Graph, ignore_shapes: bool = False) -> dict[Node, tuple[_Demand | None, list[Any]]]:
    """Each node that is to give only a part, with that part (None for a selection itself) and those of its inputs."""
    demands: dict[Value, _Demand | None] = dict.fromkeys(graph.outputs)
    moved: dict[Node, tuple[_Demand | None, list[Any]]] = {}
    sizes = SizeSources(graph.inputs)
    for node in reversed(graph.nodes()):
        if ignore_shapes and node.kind in ("Shape", "Size"):
            continue
        wanted = {demands[value] for value in node.outputs if value in demands}
        passed: list[Any] = [None] * len(node.inputs)
        if own := _own_demand(node):
            passed[0] = own
            moved[node] = None, passed
        elif len(wanted) == 1 and (demand := wanted.pop()) and (found := _passed_on(node, demand, sizes)):
            passed = found
            moved[node] = demand, passed
        for value, demand in zip(node.inputs, passed, strict=True):
            demands[value] = demand if demands.get(value, demand) == demand else None
    worthwhile = {demand.positions for node, (demand, _) in moved.items() if demand and node.kind in PRODUCTS}
    return {node: found for node, found in moved.items() if (found[0] or found[1][0]).positions in worthwhile}


def _own_demand(node: Node) -> _Demand | None:
    if node.kind not in ("Gather", "Slice") or node.body or not node.inputs[0].is_float:
        return None
    x, *settings = node.inputs
    if x.type.shape is None or any(value is None or value.data is None for value in settings):
        return None
    numbers = [tuple(value.data.reshape(-1).tolist()) for value in settings]
    if node.kind == "Gather":
        if settings[0].rank > 1:
            return None
        demand, count = _Demand(("Gather", numbers[0]), node.attrs.get("axis", 0) % x.rank), len(numbers[0])
    else:
        if len(numbers[0]) != 1:
            return None
        start, end, axis, step = [own[0] for own in numbers] + [0, 1][len(numbers) - 2 :]
        demand = _Demand(("Slice", start, end, step), axis % x.rank)
        count = len(range(typical_size(x.shape[axis]) or 2**16)[start:end:step])
    return demand if 0 < 2 * count <= (typical_size(x.shape[demand.axis]) or 2**16) else None


def _selected(x: Value, demand: _Demand) -> Value:
    positions: Any = demand.positions
    if positions[0] == "Gather":
        return op.Gather(x, list(positions[1]), axis=demand.axis)
    return op.Slice(x, [positions[1]], [positions[2]], [demand.axis], [positions[3]])


def _passed_on(node: Node, demand: _Demand, sizes: SizeSources) -> list[_Demand | None] | None:
    x, y = node.inputs[0] if node.inputs else None, node.outputs[0]
    if x is None or node.body or node.is_random or any(v.type.shape is None for v in (*node.operands, *node.outputs)):
        return None
    size, passed = y.shape[demand.axis], list[_Demand | None]([None] * len(node.inputs))
    if node.kind in traits.RESHAPES:
        place = reshaped(Place(demand.axis), size, y.shape, x.shape)
        others = [dim for axis, dim in enumerate(y.shape) if axis != demand.axis]
        if place is None or place != Place(place.axis) or not sizes.has(others):
            return None
        return [demand._replace(axis=place.axis), *passed[1:]]
    labels = axis_labels(node) if node.kind in ANY_SIZE or node.kind == "Transpose" else None
    if labels is None or any(list(own) != list(labels.outputs[0]) for own in labels.outputs):
        return None
    label = labels.outputs[0][demand.axis]
    for position, (value, own) in enumerate(zip(node.inputs, labels.inputs, strict=False)):
        if value is not None and own and label in own and value.shape[axis := list(own).index(label)] != 1:
            if value.shape[axis] != size:
                return None
            passed[position] = demand._replace(axis=axis)
    return passed if any(passed) and label not in labels.along else None
