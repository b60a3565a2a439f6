"""Keeping arithmetic on sizes on the host."""

from __future__ import annotations

import numpy as np

from ..._ir.dims import static_size
from ..._ir.folding import LARGEST_FOLDED
from ..._ir.graph import Graph, Node, Value, building, constant
from ..._ir.rewriting import mapped, replay
from ..._ir.traits import REDUCTIONS, SHAPE_READERS
from ..._ir.types import INT64, Type

# The first of the inputs that these read on the host, whatever device they run on.
_FIRST_SETTING = dict.fromkeys(("ConstantOfShape", "Range"), 0) | dict.fromkeys(
    ("Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile", "Unsqueeze", *REDUCTIONS), 1
)


def with_sizes_on_host(graph: Graph) -> Graph:
    """The runtime leaves on the host what is computed from a shape. It cannot tell that an input is one, as in a
    backward pass, and would compute on the device and wait for each result. Adding a size of zero tells it.
    """
    if not (sizes := _sizes_among_inputs(graph)):
        return graph
    with building(graph.opsets):
        # Nodes made directly, since the builder would fold them away.
        zero = Node("Size", [constant(np.zeros(0, np.int64))], {}, [Type(INT64, ())]).outputs[0]
        mapping = {size: Node("Add", [size, zero], {}, [size.type]).outputs[0] for size in sizes}
        replay(graph.nodes(), mapping)
    return mapped(graph, mapping)


def _sizes_among_inputs(graph: Graph) -> list[Value]:
    needed: set[Value] = set()
    for node in reversed(graph.nodes()):
        if node.kind not in SHAPE_READERS and not needed.isdisjoint(node.outputs):
            needed.update(node.operands)
        elif node.kind in _FIRST_SETTING:
            needed.update(node.inputs[_FIRST_SETTING[node.kind] :])
    small = [value for value in graph.inputs if 0 < (static_size(value.type.shape) or 0) <= LARGEST_FOLDED]
    return [value for value in small if value in needed and value.dtype == INT64]
