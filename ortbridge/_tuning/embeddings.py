"""A faster gradient for embedding tables.

The plain form fills a table with zeros, copies it, and adds element by element on one thread.
"""

from __future__ import annotations

from .._ir.builder import op
from .._ir.dims import is_static
from .._ir.graph import Graph, Node, Value
from .._ir.rewriting import behind_aliases, rewrite_each
from .._ir.tensors import arange, expand_like, full, reshape, scatter_add, unsqueeze, wrap_indices, zeros_like
from .._ir.types import FLOAT, INT64
from .._runtime.target import Target
from .guards import all_finite, guarded, is_worth_a_guard
from .matching import is_zero, made_by

_FEW_ROWS = 128
_LARGE_TABLE = 2**18


def sum_rows_sparsely(graph: Graph, target: Target) -> Graph:
    scatters = [node for node in graph.nodes() if node.kind == "ScatterElements" and target.is_plain_cpu]
    return rewrite_each(graph, dict.fromkeys(scatters, _row_sums))


def _row_sums(node: Node) -> Value | None:
    if node.attrs.get("reduction") != "add" or node.attrs.get("axis", 0):
        return None
    table, positions, updates = node.inputs
    spread = made_by(behind_aliases(positions), "Expand")
    if spread is None or table.dtype != FLOAT or not is_zero(table):
        return None
    column, shape = spread.inputs[0], updates.type.shape
    if not is_static(table.type.shape) or table.rank != 2 or shape is None or shape[1:] != table.shape[1:]:
        return None
    if column.type.shape != (shape[0], 1):
        return None
    rows, width, count = table.dim(0), table.dim(1), updates.dim(0)
    indices = reshape(column, [count])
    if rows <= _FEW_ROWS:
        return _by_product(rows, indices, updates) if is_worth_a_guard(updates) else None
    if rows * width < _LARGE_TABLE or (isinstance(count, int) and 2 * count > rows):
        return None
    # Each row that is used gets a slot of a small table, and the others share its last, empty one. The
    # large table is then written once, by whole rows and on every thread.
    slot_of_row = op.ScatterElements(full([rows], -1, INT64), indices, arange(count))
    slots = expand_like(unsqueeze(op.Gather(slot_of_row, indices), [1]), updates)
    return op.Gather(scatter_add(full([count + 1, width], 0, FLOAT), slots, updates, 0), slot_of_row)


def _by_product(rows: int, indices: Value, updates: Value) -> Value:
    """A one-hot matrix checks no index and spreads an infinity to every row, so those are left to the plain form."""
    chosen = op.Cast(op.Equal(unsqueeze(arange(rows), [1]), wrap_indices(indices, rows)), to=FLOAT)
    sums = chosen @ updates
    all_chosen = op.ReduceMin(op.ReduceSum(chosen, [0]), keepdims=0) > 0

    def plain() -> Value:
        return scatter_add(zeros_like(sums), expand_like(unsqueeze(indices, [1]), updates), updates, 0)

    return guarded(all_chosen & all_finite(sums), lambda: sums, plain)
