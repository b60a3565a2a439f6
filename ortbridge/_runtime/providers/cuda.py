"""What the CUDA provider would leave to the CPU, upload at every run, or sum in no fixed order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..._ir.builder import op
from ..._ir.graph import Node, Value
from ..._ir.tensors import cast, reshape, scalar, zeros_like
from ..._ir.types import DOUBLE, FLOAT
from ..._ir.windows import all_ints
from .restatements import Restatement, crop, explicit_pads, transposed_window

_LONG_VECTOR = 256


def equal_pads(node: Node) -> Value | None:
    """The provider leaves a ConvTranspose to the CPU unless both ends of each axis have the same padding."""
    if (geometry := transposed_window(node)) is None or geometry[0].heads == geometry[0].tails:
        return explicit_pads(node)
    window, pads, extras, heads, tails = geometry[0], [], [], [], []
    for head, tail, extra, stride in zip(window.heads, window.tails, geometry[1], window.strides, strict=True):
        # Output padding makes up for a longer tail, as far as it goes; whatever is then too much is cut off.
        pad = min(head, tail - extra + stride - 1)
        pads.append(pad)
        extras.append(max(extra + pad - tail, 0))
        heads.append(head - pad)
        tails.append(max(tail - extra - pad, 0))
    if min(pads) < 0:
        return None
    attributes = replace(window, heads=pads, tails=pads).attributes()
    y = op.ConvTranspose(*node.inputs, group=node.attrs.get("group"), output_padding=extras, **attributes)
    return crop(y, heads, tails)


def _row_length(node: Node, parts: Sequence[Value]) -> int | None:
    """For row vectors of unequal lengths, Split and Concat upload a table of 8 bytes an element at every run, as for a
    trainer's buffer of small weights. Seen as rows of a common length, the table has an entry for each row.
    """
    sizes: list[Any] = [part.shape[1] if part.shape[:-1] == (1,) else None for part in parts]
    if node.attrs.get("axis") not in (1, -1):
        return None
    if not all_ints(*sizes) or len(set(sizes)) == 1 or 0 in sizes or sum(sizes) < _LONG_VECTOR:
        return None
    return length if (length := math.gcd(*sizes)) > 1 else None


def concat_rows(node: Node) -> Value | None:
    if (length := _row_length(node, node.inputs)) is None:
        return None
    return reshape(op.Concat(*(reshape(x, [-1, length]) for x in node.inputs), axis=0), [1, -1])


def split_rows(node: Node) -> list[Value] | None:
    if (length := _row_length(node, node.outputs)) is None:
        return None
    rows = [y.dim(1) // length for y in node.outputs]
    return [reshape(y, [1, -1]) for y in op.Split(reshape(node.inputs[0], [-1, length]), rows, outputs=len(rows))]


def exact_scatter_sum(node: Node) -> Value | None:
    """Atomic additions come in any order. That makes no difference to whole numbers whose sums fit in float64."""
    data, indices, updates = node.inputs
    if node.attrs.get("reduction") != "add" or data.dtype != FLOAT:
        return None
    wide = cast(updates, DOUBLE)
    sizes = op.Abs(wide)
    largest = op.Max(op.ReduceMax(op.Where(sizes < np.inf, sizes, 0), keepdims=0), np.finfo(np.float32).tiny.item())
    unit = largest * cast(scalar(updates.dim(node.attrs.get("axis", 0)) + 1), DOUBLE) * 2.0**-52
    sums = op.ScatterElements(zeros_like(data, DOUBLE), indices, op.Round(wide / unit), **node.attrs)
    return data + cast(sums * unit, FLOAT)


RESTATEMENTS: dict[str, Restatement] = {"Concat": concat_rows, "ConvTranspose": equal_pads, "Split": split_rows}
FOR_DETERMINISM: dict[str, Restatement] = {"ScatterElements": exact_scatter_sum}
