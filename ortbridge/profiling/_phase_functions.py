"""The Python functions that run inside each phase."""

from __future__ import annotations

import contextlib
import cProfile
import sys
import threading
from collections.abc import Callable
from typing import Any

from .. import _events
from .._events import Event
from ..errors import InputError
from ._recording import FunctionTime

_OWN_FILES = (__file__, _events.__file__, contextlib.__file__)
_OWN_BUILTINS = ("_lsprof", "perf_counter>", "get_native_id>", "builtins.next>")


def require_free_profiler() -> None:
    """Python has room for one profiler. Before 3.12 a second one silently ends the first."""
    monitoring = getattr(sys, "monitoring", None)
    if sys.getprofile() is not None or (monitoring and monitoring.get_tool(monitoring.PROFILER_ID)):
        raise InputError("another Python profiler is running, and Python allows only one at a time")


class PhaseFunctions:
    """Runs cProfile afresh in each phase, on one thread at a time. An inner phase pauses the outer one."""

    def __init__(self) -> None:
        require_free_profiler()
        self.by_event: dict[Event, list[FunctionTime]] = {}
        self._turn = threading.RLock()
        self._stack: list[cProfile.Profile] = []

    def begin(self) -> Callable[[Event | None], None]:
        if not self._turn.acquire(blocking=False):
            return lambda event: None
        if self._stack:
            self._stack[-1].disable()
        self._stack.append(cProfile.Profile())
        self._stack[-1].enable()
        return self._end

    def _end(self, event: Event | None) -> None:
        self._stack[-1].disable()
        entries = self._stack.pop().getstats()
        if event is not None:
            self.by_event[event] = list(filter(None, map(_function_time, entries)))
        if self._stack:
            self._stack[-1].enable()
        self._turn.release()

    def unobserved(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`function`, with its time kept out of the phase it is called in."""

        def call(argument: Any) -> Any:
            end = self.begin()
            try:
                return function(argument)
            finally:
                end(None)

        return call


def _function_time(entry: Any) -> FunctionTime | None:
    code = entry.code
    if isinstance(code, str):
        name, file = code, ""
        if any(part in name for part in _OWN_BUILTINS):
            return None
    else:
        name, file = code.co_qualname, f"{code.co_filename}:{code.co_firstlineno}"
        if code.co_filename in _OWN_FILES:
            return None
    return FunctionTime(name, file, entry.callcount, entry.inlinetime, entry.totaltime)
