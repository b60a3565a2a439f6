"""Nodes that treat their first axis as rows: the batch is folded into that axis, and the node stays as it is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._ir import traits
from .._ir.axis_labels import axis_labels
from .._ir.dims import product
from .._ir.graph import Value
from .._ir.inference import sizes_in
from .._ir.tensors import along, arange, count, narrow, scalar
from .batch import BatchedNode

# Of any other operator the stack serves as well, so it is folded only where a neighbour has been.
_BETTER_FOLDED = frozenset({*traits.BATCH_FIRST, *traits.ON_TABLE_ROWS, "Attention", "Gemm", "Resize"})
# Whether these keep the rows of their first input apart follows from their axes' labels.
_BY_LABELS = traits.UNARY | traits.REDUCTIONS | {"CumProd", "CumSum", "Dropout", "Gather", "MatMul", "Pad"}
_BY_LABELS |= {"Squeeze", "Transpose", "Unsqueeze"}


def with_rows_folded(call: BatchedNode) -> list[Value] | None:
    batch, node = call.batch, call.node
    if node.kind not in _BETTER_FOLDED and all(batch.folded(x) is None for x in call.inputs):
        return None
    positions = _inputs_with_rows(call)
    if not positions or not call.only(*positions):
        return None
    examples = [*(node.inputs[position] for position in positions), *node.outputs]
    if not all(x.rank for x in examples):
        return None
    inputs = [batch.fold(call.stack(p)) if p in positions else x for p, x in enumerate(call.inputs)]
    rows = call.dims(positions[0])[0]
    if node.kind == "AffineGrid" or (node.kind == "Resize" and _given_sizes(call) and not call.attr("axes")):
        inputs[-1] = [batch.size * rows, narrow(inputs[-1], 0, 1)]
    results = call.same(inputs, [(product([batch.dim, y.shape[0]]), *y.shape[1:]) for y in node.outputs])
    stacks = [batch.unfold(new, old, rows) for new, old in zip(results, node.outputs, strict=True)]
    if node.kind == "MaxPool" and len(stacks) > 1:  # its indices count from the start of the whole tensor
        stacks[1] -= along(arange(batch.size) * scalar(count(call.dims(0))), 0, stacks[1].rank)
    return stacks


def _inputs_with_rows(call: BatchedNode) -> Sequence[int]:
    """The inputs whose first axis is the outputs' first, if the node computes each row of it apart."""
    node, kind = call.node, call.node.kind
    x, y = node.inputs[0] if node.inputs else None, node.outputs[0]
    if x is None or not y.rank:
        return ()
    if kind in traits.BROADCASTING:
        return _broadcast_rows(call, range(len(node.inputs)), y)
    if kind == "Gather" and x.rank and call.attr("axis") % x.rank == 0:
        return (1,)
    if not x.rank:
        return ()
    if kind in traits.BATCH_FIRST:
        present = [position for position in traits.BATCH_FIRST[kind] if call.optional(position) is not None]
        return () if node.attrs.get("training_mode") else present
    if kind == "Gemm":
        added = _broadcast_rows(call, range(2, len(node.inputs)), y)
        return () if call.attr("transA") or added is None or not call.varies[0] else (0, *added)
    if kind == "Attention":
        masks = _broadcast_rows(call, [3] * (call.optional(3) is not None), y, rank=4)
        rest = [position for position in range(len(node.inputs)) if position != 3 and node.inputs[position] is not None]
        return () if masks is None else (*rest, *masks)
    if kind in traits.ALONG_AXIS:
        default, tensors, _ = traits.ALONG_AXIS[kind]
        positions = range(len(node.inputs) if tensors is None else tensors)
        fits = all(node.inputs[position].shape[:1] == x.shape[:1] for position in positions)
        # Scales and biases may have rows of their own.
        fits = fits and not (kind.endswith("Normalization") and any(v.rank == x.rank for v in node.operands[1:]))
        return positions if fits and node.attrs.get("axis", default) % x.rank else ()
    return (0,) if _keeps_rows(call, x) else ()


def _broadcast_rows(call: BatchedNode, positions: Sequence[int], y: Value, rank: int | None = None) -> Any:
    """Those of the inputs that vary, if they have all of the rows and the shared ones have none; else None."""
    rank = rank or y.rank
    for position in positions:
        x = call.node.inputs[position]
        rows = x.shape[0] if x.rank == rank else None
        if rows != y.shape[0] if call.varies[position] else rows not in (None, 1):
            return None
    varying = [position for position in positions if call.varies[position]]
    return varying if varying or call.node.kind not in traits.BROADCASTING else None


def _keeps_rows(call: BatchedNode, x: Value) -> bool:
    kind = call.node.kind
    if kind in _BY_LABELS and (labels := axis_labels(call.node)):
        (own, *others), rows = [list(own or ()) for own in labels.inputs], labels.outputs[0][0]
        return own[0] == rows and rows not in labels.along and not any(rows in other for other in others)
    if kind in ("DequantizeLinear", "QuantizeLinear"):
        scale = call.node.inputs[1]
        return scale.shape in ((), (1,)) or (scale.rank == 1 and call.attr("axis") % x.rank > 0)
    if kind in traits.ON_TABLE_ROWS:
        return x.rank == 2
    if kind == "Slice":  # even one that keeps all rows would cut off those of the other examples
        return (axes := call.optional(3)) is not None and axes.data is not None and bool(np.all(axes.data % x.rank))
    if kind == "Flatten":
        return call.attr("axis") in (1, 1 - x.rank) and call.attr("axis") != 0
    return kind == "Resize" and _resizes_rows_apart(call, x)


def _given_sizes(call: BatchedNode) -> bool:
    return (sizes := call.optional(3)) is not None and sizes.shape != (0,)


def _resizes_rows_apart(call: BatchedNode, x: Value) -> bool:
    if axes := call.attr("axes"):
        return all(axis % x.rank for axis in axes)
    if call.attr("coordinate_transformation_mode") == "tf_crop_and_resize":
        return False
    if _given_sizes(call):
        is_kept = (sizes_in(call.inputs[3]) or [None])[0] == x.shape[0]
        return is_kept and call.attr("keep_aspect_ratio_policy") == "stretch"
    return call.inputs[2].data is not None and call.inputs[2].data[0] == 1
