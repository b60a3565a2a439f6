"""Sequence operators that the runtime and ONNX's checker read differently."""

from __future__ import annotations

from ..._ir.builder import op
from ..._ir.graph import Value
from .registry import expansion


@expansion("SplitToSequence")
def unbind(x: Value, split: Value | None = None, *, axis: int, keepdims: int) -> Value | None:
    """With a split of 1 the runtime drops the axis and the checker keeps it. Without one, both drop it."""
    if keepdims or split is None or split.data is None or split.data.shape != () or split.data != 1:
        return None
    return op.SplitToSequence(x, axis=axis, keepdims=0)
