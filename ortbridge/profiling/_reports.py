"""The tables that a recording is summed into."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from ..errors import InputError
from ._recording import Kernel, Phase, Recording
from ._table import Row, Table

_OPERATOR_KEYS = {
    "node": ("node", "op_type", "direction"),
    "op_type": ("op_type", "direction"),
    "kernel": ("node", "op_type", "direction", "kernel", "kernel_type"),
}
TRUNCATED = (
    "ONNX Runtime's event limit was reached, so later kernels are missing from the operator tables and the "
    "trace; profile fewer steps, or pass operators=False"
)


def _phase_row(phase: Phase) -> Row:
    return {"source": phase.event.source, "phase": phase.event.name, "iteration": phase.iteration}


def event_table(recording: Recording) -> Table:
    rows = [
        _phase_row(phase)
        | {"count": phase.event.count, "start": phase.event.start - recording.origin, "duration": phase.duration}
        for phase in recording.phases
    ]
    return Table(("source", "phase", "iteration", "count", "start", "duration"), rows)


def phase_keys(per_iter: bool) -> list[str]:
    return ["source", "iteration", "phase"] if per_iter else ["source", "phase"]


def _grouped(phases: Iterable[Phase], keys: Sequence[str]) -> Iterable[tuple[Row, list[Phase]]]:
    groups = defaultdict(list)
    for phase in phases:
        row = _phase_row(phase)
        groups[tuple(row[key] for key in keys)].append(phase)
    return [(dict(zip(keys, values, strict=True)), members) for values, members in groups.items()]


def phase_table(recording: Recording, per_iter: bool = False) -> Table:
    keys, rows = phase_keys(per_iter), []
    for row, phases in _grouped(recording.phases, keys):
        durations = [phase.duration for phase in phases]
        row |= {"calls": len(phases), "count": sum(phase.event.count for phase in phases), "sum": sum(durations)}
        rows.append(row | {"mean": row["sum"] / len(phases), "max": max(durations)})
    return Table((*keys, "calls", "count", "sum", "mean", "max"), rows)


def function_table(recording: Recording, per_iter: bool = False) -> Table:
    keys, rows = phase_keys(per_iter), []
    for row, phases in _grouped(recording.phases, keys):
        functions = defaultdict(list)
        for phase in phases:
            for function in phase.functions:
                functions[function.name, function.file].append(function)
        for (name, file), times in functions.items():
            calls, own = sum(time.calls for time in times), sum(time.own for time in times)
            amounts = {"calls": calls, "sum": own, "mean": own / max(calls, 1)}
            rows.append(row | {"function": name, "file": file, **amounts, "total": sum(t.total for t in times)})
    return Table((*keys, "function", "calls", "sum", "mean", "total", "file"), rows)


def operator_table(recording: Recording, by: str = "node", shapes: bool = False, memory: bool = False) -> Table:
    """Slowest first. Rows of nodes keep the sources apart, since two models may use the same names."""
    if by not in _OPERATOR_KEYS:
        raise InputError(f"by must be one of {', '.join(map(repr, _OPERATOR_KEYS))}, but got {by!r}")
    keys = _OPERATOR_KEYS[by]
    nodes: dict[tuple[str, ...], list[Kernel]] = defaultdict(list)
    # A session may also run outside any phase, as for a prediction.
    sources = {kernel.kind.session: kernel.phase.event.source for kernel in recording.kernels if kernel.phase}
    for kernel in recording.kernels:
        exact = (kernel.kind.name, kernel.kind.op_type) if by == "kernel" else ()
        nodes[sources.get(kernel.kind.session, ""), *kernel.origin, *exact].append(kernel)
    total = sum(kernel.own for kernel in recording.kernels) or 1.0
    rows = [
        dict(zip(("source", *_OPERATOR_KEYS["kernel"]), key, strict=False)) | _amounts(kernels, total)
        for key, kernels in nodes.items()
    ]
    extras = [
        *(("input_shapes", "output_shapes") if shapes else ()),
        *(("input_bytes", "output_bytes") if memory else ()),
    ]
    if by == "op_type":
        extras = [name for name in extras if name.endswith("bytes")]
        rows = _summed(rows, keys, ("calls", "dur", "share", *extras))
    columns = (*keys, "calls", "dur", "share", *extras, *(() if by == "op_type" else ("source",)))
    return Table(columns, rows).sorted_by("dur")


def _amounts(kernels: Sequence[Kernel], total: float) -> Row:
    """A node may run as several kernels, and in several sessions as graphs are rebuilt for a shape."""
    runs = Counter(kernel.kind for kernel in kernels)
    calls: dict[int, int] = defaultdict(int)
    for kind, count in runs.items():
        calls[kind.session] = max(calls[kind.session], count)
    own, count = sum(kernel.own for kernel in kernels), sum(calls.values())
    largest = max(kernels, key=lambda kernel: kernel.input_bytes + kernel.output_bytes)
    return {
        "calls": count,
        "dur": round(own * 1e6),
        "share": own / total,
        "input_shapes": largest.shapes[0],
        "output_shapes": largest.shapes[1],
        "input_bytes": sum(kernel.input_bytes for kernel in kernels) // count,
        "output_bytes": sum(kernel.output_bytes for kernel in kernels) // count,
    }


def _summed(rows: Iterable[Row], keys: Sequence[str], amounts: Sequence[str]) -> list[Row]:
    sums: dict[tuple[str, ...], Row] = {}
    for row in rows:
        group = sums.setdefault(tuple(row[key] for key in keys), row | dict.fromkeys(amounts, 0))
        for name in amounts:
            group[name] += row[name]
    return list(sums.values())


def breakdown_table(recording: Recording, has_kernels: bool) -> Table:
    """The profiled time in parts that add up to it. Where the runtime stopped recording, it ends there."""
    start, end = recording.start, max(recording.cut_at or recording.end, recording.start)

    def covered(*groups: Iterable[tuple[float, float]]) -> float:
        """Time in any of the spans, so that threads and nested phases count once."""
        seconds, reached = 0.0, start
        for begin, duration in sorted(span for group in groups for span in group):
            finish = min(begin + duration, end)
            seconds += max(finish - max(begin, reached), 0.0)
            reached = max(reached, finish)
        return seconds

    loads, runs = ([span[:2] for span in spans] for spans in (recording.loads, recording.runs))
    kernels = [kernel.span[:2] for kernel in recording.kernels]
    events = [phase.event for phase in recording.phases]
    builds = [(event.start, event.duration) for event in events if event.name == "build"]
    phases = [(event.start, event.duration) for event in events]
    # Each layer holds the ones before it.
    own, running, building, inside = (covered(*[loads, runs + kernels, builds, phases][:n]) for n in (1, 2, 3, 4))
    computing = min(sum(k.own for k in recording.kernels if k.span.start < end), running - own)
    parts = {"kernels": computing, "runtime, between kernels": running - own - computing} if has_kernels else {}
    parts["crossing and Python" if has_kernels else "phases"] = inside - building
    parts |= {"building graphs": building - running, "other code": end - start - inside}
    total = sum(parts.values()) or 1.0
    rows = [{"part": part, "seconds": max(s, 0.0), "share": max(s, 0.0) / total} for part, s in parts.items()]
    return Table(("part", "seconds", "share"), rows)


def summary(recording: Recording, has_kernels: bool, operators: Table, limit: int | None) -> str:
    """The breakdown, the phases and the slowest nodes, for a terminal."""
    if not recording.phases and not recording.kernels:
        after = " after the warm-up" if recording.start > recording.origin else ""
        return f"No ortbridge call was recorded{after}."
    seconds = dict.fromkeys(("seconds", "sum", "mean", "max"), ".6f") | {"share": ".1%"}
    sections = [
        "Time\n" + breakdown_table(recording, has_kernels).to_text(seconds),
        "Phases (seconds)\n" + phase_table(recording).sorted_by("sum").to_text(seconds),
    ]
    if operators.rows:
        hidden = () if len({row.get("source") for row in operators.rows}) > 1 else ("source",)
        shown = Table([name for name in operators.columns if name not in hidden], operators.rows).limited(limit)
        title = f"Slowest operators ({len(shown.rows)} of {len(operators.rows)}; dur in microseconds)"
        sections.append(f"{title}\n{shown.to_text(seconds)}")
    if recording.cut_at is not None:
        sections.append(f"{TRUNCATED}.")
    return "\n\n".join(sections)
