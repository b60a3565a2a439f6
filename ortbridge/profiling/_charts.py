"""Charts of operator times and of the timeline."""

from __future__ import annotations

import io
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from .._model.saving import replacing
from ..errors import InputError
from ._optional import require
from ._recording import Recording
from ._reports import operator_table
from ._table import Row, Table, shortened

COLOURS = {
    "forward": "#0072b2",
    "backward": "#d55e00",
    "loss": "#cc79a7",
    "update": "#009e73",
    "step": "#56b4e9",
    "build": "#e69f00",
}
_OTHER_COLOUR = "#8c8c8c"
_MOST_BARS = 20
_TIMELINE_RESOLUTION = 20_000


def plain(text: str, width: int = 60) -> str:
    """Text that matplotlib draws as it is, and not as a formula."""
    return shortened(text, width).replace("$", r"\$")


def plot_ort_profile(df: Any, ax0: Any = None, ax1: Any = None, title: str | None = None) -> Any:
    """Draw the time (on `ax0`) and the number of calls (on `ax1`) of each operator type, and return `ax0`.

    `df` comes from `js_profile_to_dataframe`, aggregated or not, or from `Profiler.operators`. Without axes
    both charts go into a new figure.
    """
    table = Table.from_frame(df)
    if {"op_type", "direction", "dur"} <= set(table.columns):
        rows = table.rows
    elif {"args_op_name", "event_name", "dur"} <= set(table.columns):
        rows = [
            {"op_type": row["args_op_name"], "dur": row.get("self_dur", row["dur"]), "calls": row.get("calls", 1)}
            for row in table.rows
            if row["event_name"] == "kernel_time"
        ]
    else:
        raise InputError("expected a table from js_profile_to_dataframe or Profiler.operators")
    if ax0 is None and ax1 is None:
        _, (ax0, ax1) = require("matplotlib.pyplot").subplots(1, 2, figsize=(11, 5), layout="constrained")
    draw_operators(rows, ax0, ax1, title)
    return ax0


def draw_operators(rows: Iterable[Row], time_axes: Any, count_axes: Any, title: str | None = None) -> None:
    times: dict[str, Counter[str]] = defaultdict(Counter)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        times[row["op_type"]][row.get("direction", "")] += row["dur"] / 1e3
        counts[row["op_type"]][row.get("direction", "")] += row.get("calls", 1)
    order = sorted(times, key=lambda name: -times[name].total())
    heading = plain(title, 80) if title else "Time by operator"
    for axes, amounts, unit, name in ((time_axes, times, "ms", heading), (count_axes, counts, "calls", "Calls")):
        if axes is not None:
            bars = {op_type: amounts[op_type] for op_type in order[:_MOST_BARS]}
            if rest := order[_MOST_BARS:]:
                bars[f"({len(rest)} others)"] = sum((amounts[op_type] for op_type in rest), Counter())
            _draw_bars(axes, bars)
            axes.set(xlabel=unit, title=name)
    if count_axes is not None:
        count_axes.locator_params(axis="x", integer=True)
    first = count_axes if time_axes is None else time_axes
    if len(first.containers) > 1:
        first.legend(frameon=False, loc="lower right")


def _in_order(directions: Collection[str]) -> list[str]:
    return [name for name in COLOURS if name in directions] + sorted(set(directions) - set(COLOURS))


def _draw_bars(axes: Any, bars: Mapping[str, Mapping[str, float]]) -> None:
    present = {direction for amounts in bars.values() for direction in amounts}
    left = [0.0] * len(bars)
    for direction in _in_order(present):
        widths = [amounts.get(direction, 0) for amounts in bars.values()]
        colour = COLOURS.get(direction or "forward", _OTHER_COLOUR)
        axes.barh(range(len(bars)), widths, left=left, color=colour, label=plain(direction))
        left = [a + b for a, b in zip(left, widths, strict=True)]
    axes.set_yticks(range(len(bars)), [plain(name, 36) for name in bars])
    axes.set(xlim=(0, 1.05 * max(left, default=0) or 1), ylim=(max(len(bars), 1) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)


def draw_timeline(recording: Recording, axes: Any) -> None:
    """A lane for each phase, and below them one for the kernels of each direction."""
    lanes: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
    several = len({phase.event.source for phase in recording.phases}) > 1
    for phase in recording.phases:
        event = phase.event
        label = f"{event.source}.{event.name}" if several else event.name
        lanes[label, event.name].append((event.start, event.duration))
    by_direction = defaultdict(list)
    for kernel in recording.kernels:
        if kernel.own == kernel.span.duration:  # a loop would cover the kernels inside it
            by_direction[kernel.origin.direction].append(kernel.span[:2])
    for direction in _in_order(by_direction):
        lanes[f"{direction} kernels", direction] = by_direction[direction]
    for load in recording.loads:
        lanes["profiler", ""].append(load[:2])
    gap = (recording.end - recording.start) / _TIMELINE_RESOLUTION
    for lane, ((_, kind), spans) in enumerate(lanes.items()):
        scaled = [((start - recording.start) * 1e3, duration * 1e3) for start, duration in _joined(spans, gap)]
        colour = COLOURS.get(kind, _OTHER_COLOUR)
        axes.broken_barh(scaled, (lane - 0.4, 0.8), facecolor=colour, edgecolor=colour, linewidth=0.1)
    axes.set_yticks(range(len(lanes)), [plain(label, 48) for label, _ in lanes])
    axes.set(xlabel="ms", ylim=(max(len(lanes), 1) - 0.4, -0.6))
    axes.set_title("Timeline" if recording.cut_at is None else "Timeline (the runtime's event limit was reached)")
    axes.spines[["top", "right"]].set_visible(False)


def _joined(spans: Iterable[tuple[float, float]], gap: float) -> list[tuple[float, float]]:
    """Spans that no picture could tell apart become one, so that a million kernels draw quickly."""
    joined: list[tuple[float, float]] = []
    for start, duration in sorted(spans):
        if joined and start - sum(joined[-1]) < gap:
            first, length = joined[-1]
            joined[-1] = first, max(length, start + duration - first)
        else:
            joined.append((start, duration))
    return joined


def draw_recording(recording: Recording, figure: Any) -> None:
    if not recording.kernels:
        figure.set_size_inches(12, 3.5)
        draw_timeline(recording, figure.add_subplot())
        return
    figure.set_size_inches(12, 9)
    top, bottom = figure.subfigures(2, 1, height_ratios=(5, 3))
    draw_operators(operator_table(recording, "op_type").rows, *top.subplots(1, 2))
    draw_timeline(recording, bottom.add_subplot())


def picture_format(path: str | os.PathLike[str]) -> str:
    kind = Path(path).suffix.lower().removeprefix(".") or "png"
    known = require("matplotlib.backend_bases").FigureCanvasBase.get_supported_filetypes()
    if kind not in known:
        raise InputError(f"cannot save a picture as {kind!r}; use one of {', '.join(sorted(known))}")
    return kind


def save_figure(figure: Any, path: str | os.PathLike[str]) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format=picture_format(path))
    with replacing(path) as file:
        file.write(picture.getvalue())
