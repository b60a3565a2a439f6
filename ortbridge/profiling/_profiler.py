"""The profiler: one `with` block around any code that uses ortbridge."""

from __future__ import annotations

import numbers
import os
import time
import warnings
from contextlib import ExitStack
from typing import Any

from .. import _events
from .._runtime.forks import ForkSafeLock
from .._runtime.session import stand_ins
from ..errors import InputError
from . import _reports
from ._charts import draw_recording, save_figure
from ._optional import require
from ._phase_functions import PhaseFunctions
from ._profiled_sessions import ProfiledSessions, wall_clock_offset
from ._recording import Phase, Recording
from ._table import Table
from ._traces import write_trace

_starting = ForkSafeLock()


def whole_number(name: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, at least {least}, but got {value!r}")
    return int(value)


class Profiler:
    """Records the phases of every Function, Module and trainer that runs inside its block, on any thread.

    Objects may have been built before it started, and are left as they were. Read the results after the
    block; `print(profiler)` gives an overview. Entering it again starts afresh.

    Args:
        operators: also record ONNX Runtime's kernels, each charged to the model's own node. This loads a
            second copy of each session, and slows small kernels.
        record_shapes: add input and output shapes to `operators()` and the trace.
        profile_memory: add the bytes that each node reads and writes to `operators()`.
        python: run cProfile inside each phase, for `show_profile_info(detailed=True)`.
        warmup: leave out each object's first calls or training steps. A call that runs several steps is
            left out whole if its first step is.
    """

    def __init__(
        self,
        operators: bool = True,
        record_shapes: bool = False,
        profile_memory: bool = False,
        python: bool = False,
        warmup: int = 0,
    ) -> None:
        if (record_shapes or profile_memory) and not operators:
            raise InputError("record_shapes and profile_memory describe kernels, so they need operators=True")
        self._has_kernels, self._shapes, self._memory, self._python = operators, record_shapes, profile_memory, python
        self._warmup = whole_number("warmup", warmup, 0)
        self._installed: ExitStack | None = None
        self._result: Recording | None = None

    def __enter__(self) -> Profiler:
        with _starting, ExitStack() as installed:
            if self._installed is not None or (self._has_kernels and stand_ins):
                raise InputError("a profiler is already running; a second one needs operators=False")
            self._functions = PhaseFunctions() if self._python else None
            if self._functions is not None:
                _events.watchers.append(self._functions.begin)
                installed.callback(_events.watchers.remove, self._functions.begin)
            self._copies = ProfiledSessions(self._shapes) if self._has_kernels else None
            if self._copies is not None:
                stand_ins.append(self._functions.unobserved(self._copies) if self._functions else self._copies)
                installed.callback(stand_ins.remove, stand_ins[-1])
            self._seen: list[_events.Event] = []
            installed.callback(_events.add_hook(self._seen.append).remove)
            self._installed, self._result = installed.pop_all(), None
        self._wall_clock_offset = wall_clock_offset()
        self._start = time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        recording = Recording(self._start, self._start, time.perf_counter())
        assert self._installed is not None
        self._installed.close()
        functions, copies = self._functions.by_event if self._functions else {}, self._copies
        self._installed = self._functions = self._copies = None
        recording.phases = [Phase(event, event.duration, functions.get(event, ())) for event in self._seen]
        if copies is not None:
            copies.close(recording)
        recording.arrange(self._warmup)
        self._result = recording
        if self.truncated:
            warnings.warn(_reports.TRUNCATED, RuntimeWarning, stacklevel=2)

    @property
    def _recording(self) -> Recording:
        if self._result is None:
            raise InputError("a profiler has results only after its `with` block has ended")
        return self._result

    @property
    def elapsed_time(self) -> float:
        """Seconds from the start of the block to its end, the warm-up included."""
        return self._recording.end - self._recording.origin

    @property
    def truncated(self) -> bool:
        """Whether ONNX Runtime's event limit was reached, so that later kernels are missing."""
        return self._recording.cut_at is not None

    @property
    def profile_info(self) -> Any:
        """A DataFrame with a row for each phase of each call, in seconds from the start of the block."""
        return _reports.event_table(self._recording).to_frame()

    def show_profile_info(
        self, per_iter: bool = False, detailed: bool = False, sortby: str | None = None, limit: int | None = 10
    ) -> Any:
        """A DataFrame of the seconds in each phase: `calls`, `count` of steps, `sum`, `mean` and `max`.

        Args:
            per_iter: keep iterations apart.
            detailed: list the Python functions inside each phase instead; needs `python=True`. `sum` is a
                function's own time, and `total` includes what it calls.
            sortby: the column that orders each group; by default `sum`.
            limit: the most rows in each group, or None. A group is a source, an iteration with `per_iter`,
                and a phase with `detailed`.
        """
        if detailed and not self._python:
            raise InputError("detailed=True lists Python functions, so it needs Profiler(python=True)")
        table = (_reports.function_table if detailed else _reports.phase_table)(self._recording, per_iter)
        table = table.sorted_by(sortby or "sum")
        if per_iter:
            table = table.sorted_by("iteration")
        keys = _reports.phase_keys(per_iter)
        return table.limited(limit, keys if detailed else keys[:-1]).to_frame()

    def operators(self, by: str = "node", sortby: str = "dur", limit: int | None = None) -> Any:
        """A DataFrame of kernel time: `node`, `op_type`, `direction`, `calls`, `dur` in microseconds, `share`.

        `node` and `op_type` are those of the model's own node, whatever kernels ran for it. `direction` is
        `forward`, `backward`, `loss` or `update`; `other` is bookkeeping, such as a loop over batches.

        Args:
            by: `"node"`, `"op_type"`, or `"kernel"` to see what each node was turned into.
            sortby: the column to order by.
            limit: the most rows for each direction.
        """
        table = self._operator_table(by).sorted_by(sortby)
        return (table if limit is None else table.limited(limit, ["direction"])).to_frame()

    def _operator_table(self, by: str = "node") -> Table:
        if not self._has_kernels:
            raise InputError("no kernels were recorded; that needs Profiler(operators=True)")
        return _reports.operator_table(self._recording, by, self._shapes, self._memory)

    def breakdown(self) -> Any:
        """A DataFrame of the `seconds` and `share` spent in kernels, around them, and in other code."""
        return _reports.breakdown_table(self._recording, self._has_kernels).to_frame()

    def export_chrome_trace(
        self, path: str | os.PathLike[str], merge_with: str | os.PathLike[str] | None = None
    ) -> None:
        """Write phases and kernels on one clock, for Perfetto or chrome://tracing; `.gz` compresses.

        `merge_with` is a trace that `torch.profiler` exported for the same code; its events are included.
        """
        write_trace(self._recording, path, merge_with, self._wall_clock_offset)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw time and calls by operator above a timeline. Returns the figure, and saves it if given a path."""
        recording = self._recording
        # A figure that pyplot knows of stays in memory until it is shown or closed.
        new_figure = require("matplotlib.pyplot").figure if path is None else require("matplotlib.figure").Figure
        figure = new_figure(layout="constrained")
        draw_recording(recording, figure)
        if path is not None:
            save_figure(figure, path)
        return figure

    def __str__(self) -> str:
        if self._result is None:
            return repr(self)
        operators = _reports.operator_table(self._result, "node", self._shapes, self._memory)
        return _reports.summary(self._result, self._has_kernels, operators, 10)
