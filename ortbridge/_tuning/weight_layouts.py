"""Laying weights out, for the length of a call, in the form in which the model's products read them.

Plain descent then updates each inside the product that computes its gradient. A small layer that reads the
data also gets its bias as one more row of its matrix, against a column of ones.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._ir.builder import emit, like, op
from .._ir.dims import Shape, is_static, static_size
from .._ir.graph import Graph, Node, Value, downstream, ordered_nodes, placeholder
from .._ir.rewriting import mapped, readers, replay
from .._ir.tensors import concat, reshape
from .._ir.traits import VIEWS
from .scans import LARGEST_STACKED

_Readers = Mapping[Value, list[Node | None]]


class WeightLayout(NamedTuple):
    """One tensor: the weights at these positions, in these shapes, joined along `axis`."""

    shapes: dict[int, Shape]
    axis: int = 0

    def join(self, weights: Sequence[Value]) -> Value:
        parts = [reshape(weights[position], shape) for position, shape in self.shapes.items()]
        return concat(parts, self.axis)

    def split(self, tensor: Value, like: Sequence[Value]) -> dict[int, Value]:
        parts = [tensor]
        if len(self.shapes) > 1:
            sizes = [shape[self.axis] for shape in self.shapes.values()]
            parts = op.Split(tensor, sizes, axis=self.axis, outputs=len(sizes))
        return {i: reshape(part, like[i].shape) for i, part in zip(self.shapes, parts, strict=True)}


def layouts_for_products(objective: Graph, count: int) -> tuple[Graph, list[WeightLayout]]:
    """The objective with other tensors in place of its first `count` inputs, which are the weights."""
    read_by, weights = readers(objective), objective.inputs[:count]
    positions = {_last_view(weight, read_by): position for position, weight in enumerate(weights)}
    products = {value: node for value in positions if (node := _only_reader(value, read_by)) and node.kind == "Gemm"}
    trained = downstream(objective.nodes(), weights)

    mapping: dict[Value, Value] = {}
    layouts: dict[Value, WeightLayout] = {}
    for node in dict.fromkeys(products.values()):
        x, matrix, bias = (*node.inputs, None)[:3]
        columns = node.outputs[0].shape[1]
        if bias not in products or bias.shape not in ((columns,), (1, columns)):
            continue
        if matrix in products and x not in trained and _is_small_and_plain(node):
            axis = node.attrs.get("transB", 0)
            joined = tuple(size + (index == axis) for index, size in enumerate(matrix.dims()))
            mapping[matrix] = mapping[bias] = placeholder(matrix.type.with_shape(joined))
            shapes = {positions[matrix]: matrix.shape, positions[bias]: (columns, 1) if axis else (1, columns)}
            layouts[mapping[bias]] = WeightLayout(shapes, axis)
        else:
            mapping[bias] = placeholder(bias.type.with_shape((1, columns)))
            layouts[mapping[bias]] = WeightLayout({positions[bias]: (1, columns)})
    for value, position in positions.items():
        if value not in mapping:
            mapping[value] = placeholder(value.type)
            layouts[mapping[value]] = WeightLayout({position: value.shape})

    def against_ones(node: Node) -> Value | None:
        if node.kind != "Gemm" or node.inputs[1] not in layouts or len(layouts[node.inputs[1]].shapes) == 1:
            return None
        x, matrix, _ = node.inputs
        wider = [x.type.with_shape((x.dim(0), x.dim(1) + 1))]
        (padded,) = emit("Pad", [x, [0, 1], like(1, x), [-1]], {}, types=wider)
        return emit("Gemm", [padded, matrix], node.attrs, types=[node.outputs[0].type])[0]

    replay(ordered_nodes(objective.outputs, stop=positions), mapping, against_ones)
    outputs = mapped(objective, mapping).outputs
    return Graph([*layouts, *objective.inputs[count:]], outputs, objective.opsets), list(layouts.values())


def _only_reader(value: Value, read_by: _Readers) -> Node | None:
    return read_by[value][0] if len(read_by[value]) == 1 else None


def _last_view(value: Value, read_by: _Readers) -> Value:
    while (node := _only_reader(value, read_by)) and node.kind in VIEWS and node.body is None:
        if not is_static(node.outputs[0].type.shape) or node.inputs[0] is not value:
            break
        value = node.outputs[0]
    return value


def _is_small_and_plain(product: Node) -> bool:
    attrs, x = product.attrs, product.inputs[0]
    if attrs.get("transA") or attrs.get("alpha", 1) != 1 or attrs.get("beta", 1) != 1:
        return False
    return bool(static_size(x.type.shape)) and x.dim(0) * (x.dim(1) + 1) <= LARGEST_STACKED
