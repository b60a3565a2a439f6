"""`ortbridge profile`."""

from __future__ import annotations

import argparse

import numpy as np

from .._model.protos import printable
from .._model.source import Source
from .._runtime.target import make_target
from .._tracing.sample_inputs import sample_inputs
from ..profiling import Profiler, _reports
from ..profiling._charts import picture_format
from ..profiling._models import run_profiled
from ..profiling._optional import require
from ..profiling._spreadsheets import write_csv, write_xlsx
from .arguments import check_destinations
from .outcome import Outcome


def run(args: argparse.Namespace) -> Outcome:
    files = [path for path in (args.trace, args.csv, args.xlsx, args.plot) if path is not None]
    check_destinations(args.model, *files, are_models=False)
    if args.xlsx:
        require("openpyxl")
    if args.plot:
        picture_format(args.plot)
    target, source = make_target(args.device), Source.load(args.model)
    inputs = sample_inputs(source, dict(args.dim))
    profiler = Profiler(record_shapes=True, profile_memory=True, warmup=args.warmup)
    run_profiled(profiler, source, inputs, args.warmup + args.repeat, args.backward, target)

    recording = profiler._recording
    tables = {
        "operators": profiler._operator_table(args.by),
        "phases": _reports.phase_table(recording),
        "breakdown": _reports.breakdown_table(recording, True),
    }
    if args.trace:
        profiler.export_chrome_trace(args.trace)
    if args.csv:
        write_csv(tables["operators"], args.csv)
    if args.xlsx:
        write_xlsx(tables, args.xlsx)
    if args.plot:
        profiler.plot(args.plot)

    shapes = {name: list(np.shape(value)) for name, value in inputs.items()}
    fed = ", ".join(f"{name} {shape}" for name, shape in shapes.items()) or "no inputs"
    sections = [
        printable(f"{args.repeat} run(s) of {args.model} on {target.device}, with {fed}"),
        _reports.summary(recording, True, _reports.operator_table(recording, args.by), args.limit),
        *([printable(f"Wrote {', '.join(files)}")] if files else []),
    ]
    data = {"model": args.model, "inputs": shapes, "repeat": args.repeat, "truncated": profiler.truncated}
    return Outcome(data | {name: table.records() for name, table in tables.items()}, "\n\n".join(sections))
