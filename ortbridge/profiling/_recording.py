"""What a profiler saw. All times are seconds on the clock of `time.perf_counter`."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .._events import Event
from .._ir.graph import Origin

_COUNTED = ("forward", "step")


class Span(NamedTuple):
    start: float
    duration: float
    thread: int


class FunctionTime(NamedTuple):
    name: str
    file: str
    calls: int
    own: float
    total: float


@dataclass(slots=True, eq=False)
class Phase:
    """An event. `duration` leaves out the time in which the profiler loaded sessions."""

    event: Event
    duration: float
    functions: Sequence[FunctionTime] = ()
    iteration: int = 0
    parent: Phase | None = None


@dataclass(frozen=True, slots=True, eq=False)
class KernelKind:
    """What all runs of one kernel of one session have in common."""

    name: str
    op_type: str
    origin: Origin | None
    session: int


@dataclass(slots=True, eq=False)
class Kernel:
    """One run of a kernel. `own` leaves out the subgraphs of an If, Loop or Scan."""

    kind: KernelKind
    span: Span
    own: float
    shapes: tuple[str, str] = ("", "")
    input_bytes: int = 0
    output_bytes: int = 0
    phase: Phase | None = None

    @property
    def origin(self) -> Origin:
        origin, phase = self.kind.origin, self.phase.event.name if self.phase else ""
        if origin is not None:
            # What the backward pass computes again, to save memory, is its own cost.
            return origin._replace(direction=phase) if phase == "backward" else origin
        return Origin(self.kind.name, self.kind.op_type, phase if phase in ("forward", "backward") else "other")


@dataclass
class Recording:
    """`start` is where the warm-up ends. `runs` are calls into the runtime; `loads` the profiler's own work."""

    origin: float
    start: float
    end: float
    phases: list[Phase] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    runs: list[Span] = field(default_factory=list)
    loads: list[Span] = field(default_factory=list)
    cut_at: float | None = None  # when the runtime stopped recording

    def arrange(self, warmup: int) -> None:
        """Nest and number the phases, put each kernel in its phase, and drop the warm-up."""
        _number_iterations(self.phases)
        self.phases.sort(key=lambda phase: (phase.event.start, -phase.event.duration))
        finder = _PhaseFinder(self.phases)
        for load in self.loads:
            phase = finder.around(load)
            while phase is not None:
                phase.duration = max(phase.duration - load.duration, 0.0)
                phase = phase.parent
        # A long run is handed to a helper thread, so that Ctrl-C works. It belongs with the thread that waits.
        callers = {run.thread for run in self.runs}
        self.runs = [_moved_into(finder.around(run), run) for run in self.runs]
        for kernel in self.kernels:
            kernel.phase = finder.around(kernel.span)
            if kernel.span.thread in callers:
                kernel.span = _moved_into(kernel.phase, kernel.span)
        if not warmup:
            return
        self.phases = [phase for phase in self.phases if phase.iteration >= warmup]
        self.start = self.phases[0].event.start if self.phases else self.end

        def is_kept(span: Span, phase: Phase | None) -> bool:
            return span.start >= self.start and (phase is None or phase.iteration >= warmup)

        self.kernels = [kernel for kernel in self.kernels if is_kept(kernel.span, kernel.phase)]
        self.runs = [run for run in self.runs if is_kept(run, finder.around(run))]
        self.loads = [load for load in self.loads if load.start >= self.start]


def _moved_into(phase: Phase | None, span: Span) -> Span:
    return span if phase is None or phase.event.thread == span.thread else span._replace(thread=phase.event.thread)


def _number_iterations(phases: Iterable[Phase]) -> None:
    """Count each source's calls or training steps from 0, whatever it did before the profiler started.

    Phases come in the order they ended. One that prepares a call takes the number of that call.
    """
    upcoming: dict[str, int] = defaultdict(int)
    latest: dict[str, int] = defaultdict(int)
    numbers: dict[tuple[str, int], int] = {}
    waiting: dict[str, list[Phase]] = defaultdict(list)
    for phase in phases:
        event, source = phase.event, phase.event.source
        phase.iteration = upcoming[source]
        if event.name in _COUNTED:
            numbers[source, event.step] = latest[source] = phase.iteration
            upcoming[source] += event.count
        elif event.name == "backward":
            phase.iteration = numbers.get((source, event.step), latest[source])
        elif event.name == "validation":
            phase.iteration = latest[source]
        else:
            waiting[source].append(phase)
            continue
        for earlier in waiting.pop(source, ()):
            earlier.iteration = phase.iteration
    for source, closing in waiting.items():
        for phase in closing:
            phase.iteration = latest[source]


class _PhaseFinder:
    """Takes phases sorted by their start, and sets their parents."""

    def __init__(self, phases: Iterable[Phase]) -> None:
        self._by_thread: dict[int, list[Phase]] = defaultdict(list)
        for phase in phases:
            siblings = self._by_thread[phase.event.thread]
            phase.parent = _still_open(siblings[-1] if siblings else None, phase.event.start)
            siblings.append(phase)

    def around(self, span: Span) -> Phase | None:
        """The innermost phase that holds `span`; for a worker thread of the runtime, one of any thread."""
        middle = span.start + span.duration / 2
        own = self._by_thread.get(span.thread)
        for phases in [own] if own else self._by_thread.values():
            position = bisect.bisect_right(phases, middle, key=lambda phase: phase.event.start)
            if position and (phase := _still_open(phases[position - 1], middle)):
                return phase
        return None


def _still_open(phase: Phase | None, moment: float) -> Phase | None:
    while phase is not None and phase.event.start + phase.event.duration <= moment:
        phase = phase.parent
    return phase
