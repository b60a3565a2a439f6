"""Einsum. An operand's gradient is the same sum with that operand and the result exchanged."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..._ir.builder import op
from ..._ir.graph import Value
from ..._ir.standard_types import einsum_labels
from ..._ir.tensors import along, arange, keep_where, shape_of, squeeze, sum_to, unsqueeze
from ..registry import gradient, lowering


@lowering("Einsum")
def einsum_without_broadcasts(*operands: Value, equation: str) -> Value | None:
    terms, result = einsum_labels(equation, operands)
    pairs = list(zip(terms, operands, strict=True))
    return _contract(pairs, result) if any(_stretched_axes(pairs)) else None


def _stretched_axes(operands: Sequence[tuple[str, Value]]) -> list[list[int]]:
    """The axes of size 1 whose label is longer elsewhere. The runtime plans memory as if it were not."""
    longer = {label for labels, x in operands for label, size in zip(labels, x.shape, strict=True) if size != 1}
    return [[i for i, label in enumerate(labels) if x.shape[i] == 1 and label in longer] for labels, x in operands]


@gradient("Einsum")
def einsum(g: Value, y: Value, *operands: Value, equation: str) -> Any:
    terms, result = einsum_labels(equation, operands)

    def for_operand(index: int) -> Value:
        x, term = operands[index], terms[index]
        others = [(result, g), *(pair for i, pair in enumerate(zip(terms, operands, strict=True)) if i != index)]
        elsewhere = "".join(labels for labels, _ in others)
        found = [axis for axis, label in enumerate(term) if label in elsewhere and term.index(label) == axis]
        spread = _contract(others, "".join(term[axis] for axis in found))
        spread = unsqueeze(spread, [axis for axis in range(x.rank) if axis not in found])
        if spread.type.shape != x.shape:
            spread = sum_to(op.Expand(spread, shape_of(x)), x)
        for axis, label in enumerate(term):
            if (first := term.index(label)) != axis:  # a repeated label reads only the diagonal
                steps = arange(x.dim(axis))
                spread = keep_where(op.Equal(along(steps, first, x.rank), along(steps, axis, x.rank)), spread)
        return spread

    return [partial(for_operand, index) for index in range(len(operands))]


def _contract(operands: Sequence[tuple[str, Value]], result: str) -> Value:
    operands = [
        ("".join(label for axis, label in enumerate(labels) if axis not in axes), squeeze(x, axes))
        for (labels, x), axes in zip(operands, _stretched_axes(operands), strict=True)
    ]
    # Scalars stay outside: not every runtime takes them as operands.
    tensors = [(labels, x) for labels, x in operands if labels]
    factors = [x for labels, x in operands if not labels]
    if tensors:
        equation = f"{','.join(labels for labels, _ in tensors)}->{result}"
        factors.append(op.Einsum(*(x for _, x in tensors), equation=equation))
    product = factors[0]
    for factor in factors[1:]:
        product = product * factor
    return product
