"""Time ortbridge against its peers; print Markdown tables; write JSON and plots."""

import argparse
import fnmatch
import json
import os
import platform
import re
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from ortbridge import ProviderError
from ortbridge._runtime.target import make_target, usable_cores

from . import plots, report
from .catalogue import PEERS, WORKLOADS
from .contenders import OURS, TRAINING_RUNTIME, Settings
from .measure import Method, Race
from .overhead import overhead
from .sweep import sweep

_PARTS = [*WORKLOADS, "overhead", "sweep"]
# The two with the least arithmetic per hook check.
_OVERHEAD_WORKLOADS = ("many-weights", "fit-linear")


def _parser():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"names or patterns among {', '.join(_PARTS)} (default: all but the sweep)")
    add("--peers", nargs="+", choices=["eager", *PEERS], default=["eager"], help="eager: each workload's usual")
    add("--device", default="cpu", help="cpu, webgpu, cuda or cuda:<number>")
    add("--gradients", choices=["ortbridge", "onnxruntime"], default="ortbridge", help="whose gradient graph we run")
    add("--threads", type=int, default=usable_cores(), help="for every contender (default: all cores)")
    add("--rounds", type=int, help="exactly this many (default: 3 to 9, fewer for long workloads)")
    add("--cpu-time", action="store_true", help="for a busy machine, with --threads 1: count CPU time")
    add("--small", action="store_true", help="tiny sizes, only to see that everything runs")
    add("--training-python", default=".venv-training/bin/python", help="a Python that has onnxruntime-training")
    add("--out", type=Path, default=Path("out/benchmarks"), help="the folder for results.json and the plots")
    add("--report", nargs="+", type=Path, metavar="JSON", help="measure nothing: tabulate and plot these results")
    return parser


def _processor():
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    vectors = " with AVX-512" if " avx512f" in text else " with AVX2" if " avx2" in text else ""
    return (name[1] if name else platform.machine()) + vectors


def _progress(text):
    print(text, file=sys.stderr, flush=True)


def _method(options):
    method = Method(
        Settings(options.threads, options.device, options.gradients),
        os.path.abspath(options.training_python),
        "process_time" if options.cpu_time else "perf_counter",
    )
    if options.small:
        method = replace(method, round_seconds=0.01, most_rounds=method.fewest_rounds)
    return replace(method, fewest_rounds=options.rounds, most_rounds=options.rounds) if options.rounds else method


def _measure(parts, options):
    """Yield (section, record) for each part."""
    method = _method(options)
    workloads = {name: workload.shrunk() if options.small else workload for name, workload in WORKLOADS.items()}
    for workload in (workloads[name] for name in parts if name in workloads):
        wanted = {*options.peers, *(workload.eager_peers if "eager" in options.peers else ())}
        if peers := [name for name in PEERS if name in wanted and name in workload.makers]:
            _progress(f"{workload.name} against {', '.join(peers)}")
            with Race(peers, method) as race:
                yield "workloads", race.run(workload)
    if "sweep" in parts:
        yield from (("sweep", record) for record in sweep(method, options.small, _progress))
    if "overhead" in parts:
        with tempfile.TemporaryDirectory() as folder:
            for name in _OVERHEAD_WORKLOADS:
                _progress(f"overhead on {name}")
                yield "overhead", overhead(workloads[name], method, folder)


def _run(parser, options):
    if unknown := [pattern for pattern in options.parts if not fnmatch.filter(_PARTS, pattern)]:
        parser.error(f"nothing is called {unknown[0]!r}; choose among {', '.join(_PARTS)}")
    if options.threads < 1 or (options.rounds is not None and options.rounds < 1):
        parser.error("--threads and --rounds must be at least 1")
    needs_training = TRAINING_RUNTIME in options.peers or options.gradients == "onnxruntime"
    if needs_training and not Path(options.training_python).exists():
        parser.error(f"{options.training_python} does not exist; run `make setup-training` or give --training-python")
    try:
        make_target(options.device)
    except ProviderError as error:
        sys.exit(f"ProviderError: {error}")
    default = [*WORKLOADS, *["overhead"] * ("eager" in options.peers)]
    parts = [name for name in _PARTS if any(fnmatch.fnmatch(name, pattern) for pattern in options.parts or default)]
    method = _method(options)
    run = {"settings": asdict(method.settings), "small": options.small, "clock": method.clock}
    run |= {"processor": _processor(), "python": platform.python_version()}
    run |= {"workloads": [], "sweep": [], "overhead": []}
    options.out.mkdir(parents=True, exist_ok=True)
    for section, record in _measure(parts, options):
        run[section].append(record)
        # After each record, so that an interrupted run keeps what it has measured.
        (options.out / "results.json").write_text(json.dumps(run, indent=1))
    return run


def main():
    parser = _parser()
    options = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in options.report] if options.report else [_run(parser, options)]
    if reason := report.incomparable(runs):
        parser.error(reason)
    print(report.markdown(runs))
    options.out.mkdir(parents=True, exist_ok=True)
    plots.draw(runs, options.out)
    # A peer that cannot run is a finding, not a fault; so is onnxruntime-training, with its wrong gradients.
    failures = report.failures(runs)
    return int(any(name == OURS or ("disagrees" in own and name != TRAINING_RUNTIME) for _, name, own in failures))


if __name__ == "__main__":
    sys.exit(main())
