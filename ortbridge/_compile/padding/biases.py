"""Whether masked tokens lie far below the real ones, given all that was added to their scores or selected into them."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import NamedTuple

import numpy as np

from ..._ir import traits
from ..._ir.builder import emit, like, op
from ..._ir.graph import Node, Value
from ..._ir.tensors import cast
from ..._ir.types import DOUBLE, FLOAT, numpy_dtype
from .positions import Positions, TokenLayout

# exp(-104) is zero in float32, so this holds for scores up to thousands apart. Exporters use 10,000 or more.
FAR_DOWN = 5000.0
# Scores start at these, or are bounded by them.
_PLAIN_SCORES = frozenset({"Einsum", "MatMul", "Tanh"})


class Bias(NamedTuple):
    """Scores with zero in place of the data; None if that leaves nothing.

    Unless it `is_complete`, the scores may lie lower still, by a mask that comes from the data or cannot be followed.
    """

    value: Value | None
    is_complete: bool


_NONE, _UNKNOWN = Bias(None, True), Bias(None, False)


class Biases:
    """Values that are not `changed` are the file's own. The bias of one that `is_opaque` cannot be followed."""

    def __init__(
        self,
        positions: Positions,
        changed: Container[Value],
        is_opaque: Callable[[Value], bool],
        rebuilt: Callable[[Value], Value],
    ) -> None:
        self._positions, self._changed, self._is_opaque, self._rebuilt = positions, changed, is_opaque, rebuilt
        self._found: dict[Value, Bias] = {}

    def of(self, scores: Value) -> Bias:
        if scores.node is None or scores not in self._changed:
            return Bias(scores, True)
        if scores not in self._found:
            self._found[scores] = _UNKNOWN if self._is_opaque(scores) else self._after(scores.node)
        return self._found[scores]

    def _after(self, node: Node) -> Bias:
        if node.kind in _PLAIN_SCORES:
            return _NONE
        if node.kind in ("Div", "Mul"):
            return _NONE if all(self.of(x) == _NONE for x in node.inputs if x in self._changed) else _UNKNOWN
        if node.kind in traits.REARRANGING | traits.CASTS:
            return self._moved(node)
        if node.kind not in ("Add", "Max", "Sub", "Where"):
            return _UNKNOWN
        parts = [self.of(x) for x in node.inputs[node.kind == "Where" :]]
        if node.kind == "Sub" and not parts[1].is_complete:
            parts[1] = _UNKNOWN
        is_complete = all(part.is_complete for part in parts)
        values = [like(0, node.outputs[0]) if part.value is None else part.value for part in parts]
        if node.kind == "Where" and node.inputs[0] in self._changed:  # the file may choose either at masked tokens
            return Bias(op.Max(*values), False)
        present = [part.value for part in parts if part.value is not None]
        if not present or (node.kind == "Add" and len(present) == 1):
            return Bias(present[0] if present else None, is_complete)
        return Bias(emit(node.op_type, [*node.inputs[: node.kind == "Where"], *values], {})[0], is_complete)

    def _moved(self, node: Node) -> Bias:
        x, *settings = node.inputs
        value, is_complete = self.of(x)
        if value is None:
            return Bias(None, is_complete)
        if node.kind in traits.CASTS or node.kind == "Identity":
            return Bias(cast(value, node.outputs[0].dtype), is_complete)
        whole = op.Expand(value, self._positions.sizes.sizes(x.shape))
        return Bias(node.copy([whole, *map(self._rebuilt, settings)]).outputs[0], is_complete)

    def hides(self, scores: Value, layout: TokenLayout) -> Value:
        """Booleans, with size 1 on the token axis: whether the masked tokens get no weight."""
        assert layout.token is not None
        axes, real = [layout.token.axis], self._positions.is_real(layout, scores.shape)
        dtype = DOUBLE if scores.dtype == DOUBLE else FLOAT
        lowest = float(np.finfo(numpy_dtype(dtype)).min)

        def halved(x: Value) -> Value:
            """This makes room below the finite numbers: first for -inf, then for no token at all."""
            return op.Max(cast(x, dtype) * 0.5, 0.75 * lowest)

        # A bias is smaller than the scores and often serves every layer, so they are read only if it is not enough.
        bias = self.of(scores)
        at_real = at_masked = halved(like(0, scores) if bias.value is None else bias.value)
        if not bias.is_complete:
            at_real = halved(self._rebuilt(scores))
            at_masked = op.Max(at_masked, at_real)
        seen = op.ReduceMax(op.Where(real, at_real, lowest), axes)
        hidden = op.ReduceMax(op.Where(real, lowest, at_masked), axes)
        is_infinitely_far, is_empty_row = hidden < 0.6 * lowest, seen < 0.9 * lowest
        return (seen - hidden >= FAR_DOWN / 2) | is_infinitely_far | is_empty_row
