"""A recording in the Trace Event format that Perfetto and chrome://tracing open."""

from __future__ import annotations

import gzip
import json
import os
from pathlib import Path
from typing import Any

from .._model.protos import printable
from .._model.saving import replacing
from ..errors import InputError
from ._recording import Recording, Span
from ._reports import TRUNCATED

_Path = str | os.PathLike[str]

# torch's clock agrees with ours only to some microseconds, and spans that overlap on one track are not drawn.
_OWN_TRACKS = 1 << 30


def write_trace(recording: Recording, path: _Path, merge_with: _Path | None, wall_clock_offset: int) -> None:
    if merge_with is None:
        trace = {"traceEvents": _trace_events(recording, -recording.origin * 1e6, 0), "displayTimeUnit": "ms"}
    else:
        trace = _read_torch_trace(merge_with)
        shift = (wall_clock_offset - trace.get("baseTimeNanoseconds", 0)) / 1e3
        trace["traceEvents"] += _trace_events(recording, shift, _OWN_TRACKS)
    data = json.dumps(trace).encode()
    with replacing(path) as file:
        file.write(gzip.compress(data) if os.fspath(path).endswith(".gz") else data)


def _read_torch_trace(path: _Path) -> Any:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"merge_with is the path of a trace that torch.profiler exported, not {type(path).__name__}")
    try:
        data = Path(path).read_bytes()
        trace = json.loads(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data, strict=False)
    except (EOFError, OSError, ValueError) as error:
        raise InputError(f"cannot read the trace {os.fspath(path)!r}: {error}") from error
    if not isinstance(trace, dict) or not isinstance(trace.get("traceEvents"), list):
        raise InputError(f"{os.fspath(path)!r} is not a trace that torch.profiler exported")
    return trace


def _trace_events(recording: Recording, shift: float, first_track: int) -> list[dict[str, Any]]:
    process = os.getpid()

    def event(name: str, category: str, span: Span, **args: Any) -> dict[str, Any]:
        return {
            **{"name": printable(name), "cat": category, "ph": "X", "pid": process, "tid": first_track + span.thread},
            **{"ts": round(span.start * 1e6 + shift, 3), "dur": round(span.duration * 1e6, 3), "args": args},
        }

    events = []
    for phase in recording.phases:
        seen = phase.event
        span = Span(seen.start, seen.duration, seen.thread)
        events.append(event(f"{seen.source}.{seen.name}", "phase", span, iteration=phase.iteration, count=seen.count))
    events += [event("profiler: loading a session", "profiler", span) for span in recording.loads]
    events += [event("ONNX Runtime", "runtime", span) for span in recording.runs]
    for kernel in recording.kernels:
        args = {**kernel.origin._asdict(), "kernel_type": kernel.kind.op_type, "output_bytes": kernel.output_bytes}
        if any(kernel.shapes):
            args["input_shapes"], args["output_shapes"] = kernel.shapes
        events.append(event(kernel.kind.name, "kernel", kernel.span, **args))
    tracks = sorted({item["tid"] for item in events})
    if recording.cut_at is not None:
        events.append(event(TRUNCATED, "profiler", Span(recording.cut_at, 0.0, 0)) | {"ph": "i", "s": "g"})
    for track in tracks:
        name = {"name": f"ortbridge, thread {track - first_track}"}
        events.append({"name": "thread_name", "ph": "M", "pid": process, "tid": track, "args": name})
    return events
