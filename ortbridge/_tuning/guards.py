"""Shortcuts that are right only for finite numbers, behind a check that the graph makes as it runs."""

from __future__ import annotations

import math
from collections.abc import Callable

from .._ir.builder import op
from .._ir.control import cond
from .._ir.dims import is_static, typical_elements
from .._ir.graph import Value

# On fewer elements, the check and its If cost more than a shortcut saves.
_SMALLEST_GUARDED = 2048
_SMALLEST_THREADED = 2**17


def is_worth_a_guard(x: Value) -> bool:
    size = typical_elements(x.type.shape)
    return size >= _SMALLEST_GUARDED or (not size and x.type.shape is not None and not is_static(x.shape))


def all_finite(x: Value) -> Value:
    """One fast pass. It may say no to finite numbers whose sum overflows, which only costs time."""
    if typical_elements(x.type.shape) >= _SMALLEST_THREADED and x.rank > 2:
        x = op.ReduceSum(x, list(range(2, x.rank)))  # a sum of everything would run on one thread
    return op.Abs(op.ReduceSum(x, keepdims=0)) < math.inf


def guarded(holds: Value, shortcut: Callable[[], Value], exact: Callable[[], Value]) -> Value:
    return cond(holds, lambda: [shortcut()], lambda: [exact()])[0]
