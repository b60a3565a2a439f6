"""Lists of axes that are empty or repeat an axis, restated as the runtime reads them.

The specification is silent on these, and ONNX's inference reads some of them differently.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from ..._ir.builder import emit, op
from ..._ir.graph import Value
from ..._ir.traits import REDUCTIONS
from ..._ir.types import DOUBLE
from .registry import expansion
from .standard import reduce_l2


def _is_empty(listed: Value | None) -> bool:
    return listed is not None and listed.type.shape == (0,)


def _without_repeats(x: Value, axes: Value | None) -> list[int] | None:
    """The distinct axes, if some are listed twice."""
    if axes is None or axes.data is None:
        return None
    rank = len(x.type.shape or ())
    distinct = sorted({axis + rank * (axis < 0) for axis in axes.data.reshape(-1).tolist()})
    return distinct if len(distinct) < axes.data.size else None


@expansion("Squeeze")
def squeeze(x: Value, axes: Value | None = None) -> Value | None:
    if _is_empty(axes):
        return op.Squeeze(x)
    distinct = _without_repeats(x, axes)
    return None if distinct is None else op.Squeeze(x, distinct)


def _reduction(op_type: str, x: Value, axes: Value | None = None, **attrs: Any) -> Value | None:
    distinct = _without_repeats(x, axes)
    if op_type == "ReduceL2" and x.dtype == DOUBLE:
        return reduce_l2(x, distinct or axes, **attrs)
    return None if distinct is None else emit(op_type, [x, distinct], attrs)[0]


for _op_type in REDUCTIONS:
    expansion(_op_type)(partial(_reduction, _op_type))


@expansion("Split")
def split(x: Value, sizes: Value | None = None, *, axis: int, num_outputs: int | None = None, outputs: int) -> Any:
    return op.Split(x, axis=axis, num_outputs=outputs, outputs=outputs) if _is_empty(sizes) else None
