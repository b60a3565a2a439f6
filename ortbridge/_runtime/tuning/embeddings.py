"""A faster gradient for embedding tables.

The plain form fills a table with zeros, copies it, and adds element by element on one thread.
"""

from __future__ import annotations

from ..._graph.builder import op
from ..._graph.dims import is_static
from ..._graph.ir import Graph, Node, Value
from ..._graph.rewriting import behind_aliases, rewrite
from ..._graph.tensors import arange, expand_like, full, reshape, scatter_add, unsqueeze, wrap_indices
from ..._graph.types import FLOAT, INT64
from ..target import Target
from .matching import made_by

_FEW_ROWS = 128
_LARGE_TABLE = 2**18


def sum_rows_sparsely(graph: Graph, target: Target) -> Graph:
    has_scatter = any(node.kind == "ScatterElements" for node in graph.nodes())
    return rewrite(graph, _row_sums) if has_scatter and target.is_plain_cpu else graph


def _row_sums(node: Node) -> Value | None:
    if node.kind != "ScatterElements" or node.attrs.get("reduction") != "add" or node.attrs.get("axis", 0):
        return None
    table, positions, updates = node.inputs
    fill, spread = made_by(behind_aliases(table), "ConstantOfShape"), made_by(behind_aliases(positions), "Expand")
    if fill is None or spread is None or table.dtype != FLOAT or fill.attrs.get("value", 0) != 0:
        return None
    column, shape = spread.inputs[0], updates.type.shape
    if not is_static(table.type.shape) or table.rank != 2 or shape is None or shape[1:] != table.shape[1:]:
        return None
    if column.type.shape != (shape[0], 1):
        return None
    rows, width, count = table.dim(0), table.dim(1), updates.dim(0)
    indices = reshape(column, [count])
    # The product checks no index and spreads an infinity to every row, so it is not for the model's own sums.
    if rows <= _FEW_ROWS and node.origin is not None and node.origin.direction == "backward":
        chosen = op.Equal(unsqueeze(arange(rows), [1]), wrap_indices(indices, rows))
        return op.Cast(chosen, to=FLOAT) @ updates
    if rows * width < _LARGE_TABLE or (isinstance(count, int) and 2 * count > rows):
        return None
    # Each row that is used gets a slot of a small table, and the others share its last, empty one. The
    # large table is then written once, by whole rows and on every thread.
    slot_of_row = op.ScatterElements(full([rows], -1, INT64), indices, arange(count))
    slots = expand_like(unsqueeze(op.Gather(slot_of_row, indices), [1]), updates)
    return op.Gather(scatter_add(full([count + 1, width], 0, FLOAT), slots, updates, 0), slot_of_row)
