"""Recurrent layers with the batch first, which the runtime has no kernel for."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..._ir.builder import emit
from ..._ir.graph import Value
from ..._ir.tensors import transpose
from .registry import expansion

_BATCHED_INPUTS = (0, 5, 6)  # X, initial_h, initial_c


def _time_first(op_type: str, *inputs: Any, outputs: int, layout: int = 0, **attrs: Any) -> list[Value] | None:
    if not layout:
        return None
    swapped = [transpose(x, [1, 0, 2]) if x is not None and i in _BATCHED_INPUTS else x for i, x in enumerate(inputs)]
    y, *states = emit(op_type, swapped, attrs, outputs)
    return [transpose(y, [2, 0, 1, 3]), *(transpose(state, [1, 0, 2]) for state in states)]


for _name in ("RNN", "GRU", "LSTM"):
    expansion(_name)(partial(_time_first, _name))
