"""Runs as Markdown tables."""

import statistics

from .catalogue import CONTENDERS, WORKLOADS
from .contenders import OURS


def median(figures):
    return statistics.median(figures["times"])


def spread(figures):
    return (max(figures["times"]) - min(figures["times"])) / median(figures)


def timed(record):
    return {name: figures for name, figures in record["contenders"].items() if figures.get("times")}


def speedup(record, peer):
    """The peer's median over ours, within one record; None if either has no figure."""
    figures = timed(record)
    return median(figures[peer]) / median(figures[OURS]) if {peer, OURS} <= figures.keys() else None


def merged(runs):
    """{workload: {contender: the record it is reported from}}: the first run that has it, and each ratio's own."""
    chosen = {}
    for record in (record for run in runs for record in run["workloads"]):
        sources = chosen.setdefault(record["workload"], {})
        for name in record["contenders"]:
            if name not in sources or name not in timed(sources[name]):
                sources[name] = record
    return {name: chosen[name] for name in WORKLOADS if name in chosen}


def incomparable(runs):
    """Why these runs must not share a table, if they must not."""
    for key in ("settings", "small", "clock", "processor"):
        if any(run[key] != runs[0][key] for run in runs):
            return f"the runs differ in {key}"
    return None


def duration(seconds):
    unit, scale = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def _ratio(value):
    return "" if value is None else f"{value:.2f}×" if value < 10 else f"{value:.1f}×"


def _table(title, header, rows):
    if not rows:
        return []
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return [f"### {title}", "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)]


def _by_contender(title, chosen, cell):
    names = [name for name in CONTENDERS if any(name in sources for sources in chosen.values())]

    def entry(sources, name):
        if name not in sources:
            return ""
        if "error" in sources[name]["contenders"][name]:
            return "failed"
        return cell(sources[name], name) if name in timed(sources[name]) else ""

    rows = [[workload, *(entry(sources, name) for name in names)] for workload, sources in chosen.items()]
    return _table(title, ["Workload", *names], rows)


def _speed(record, name):
    return duration(median(timed(record)[name])) if name == OURS else _ratio(speedup(record, name))


def _time(record, name):
    figures = timed(record)[name]
    return f"{duration(median(figures))} ({spread(figures):.0%}, {len(figures['times'])})"


def _first_call(record, name):
    return duration(timed(record)[name]["first_call"])


def _first_epoch(record, name):
    ours, own = (timed(record)[each]["first_call"] - timed(record)[each]["loading"] for each in (OURS, name))
    return duration(ours) if name == OURS else _ratio(own / ours)


def _memory(record, name):
    figures = timed(record)[name]
    return f"{figures['working_memory'] / 2**20:.0f} ({figures['peak_memory'] / 2**20:.0f})"


def grids(runs):
    """{kind: {(batch, width): speed-up over torch}}"""
    found = {}
    for record in (record for run in runs for record in run["sweep"] if "batch" in record):
        found.setdefault(record["kind"], {})[record["batch"], record["width"]] = speedup(record, "torch")
    return found


def growths(runs):
    """{what grows: {factor: record}}"""
    found = {}
    for record in (record for run in runs for record in run["sweep"] if "grows" in record and OURS in timed(record)):
        found.setdefault(record["grows"], {})[record["factor"]] = record
    return found


def _sweep_tables(runs):
    for kind, grid in grids(runs).items():
        batches, widths = (sorted(set(axis)) for axis in zip(*grid, strict=True))
        rows = [[batch, *(_ratio(grid.get((batch, width))) for width in widths)] for batch in batches]
        yield from _table(f"Speed-up over torch: MLP {kind}", ["Batch", *(f"width {w}" for w in widths)], rows)
    rows = []
    for name, records in growths(runs).items():
        smallest = median(timed(records[min(records)])[OURS])
        for factor, record in records.items():
            seconds = median(timed(record)[OURS])
            rows.append([name, f"{factor}×", duration(seconds), _ratio(seconds / smallest), _speed(record, "torch")])
    yield from _table("Growth", ["What grows", "Size", "Time", "Over the smallest", "Speed-up over torch"], rows)


def failures(runs):
    records = [record for run in runs for record in (*run["workloads"], *run["sweep"])]
    return [
        (record["workload"], name, figures)
        for record in records
        for name, figures in record["contenders"].items()
        if "error" in figures
    ]


def _conditions(runs):
    records = [record for run in runs for record in (*run["workloads"], *run["sweep"])]
    versions = {pair for r in records for figures in timed(r).values() for pair in figures["versions"].items()}
    run, settings = runs[0], runs[0]["settings"]
    facts = [
        run["processor"],
        f"threads: {settings['threads']}",
        f"device: {settings['device']}",
        f"gradients: {settings['gradients']}",
        *["**small sizes**"] * run["small"],
        *["**CPU time**"] * (run["clock"] == "process_time"),
        f"Python {run['python']}",
        *(f"{library} {version}" for library, version in sorted(versions)),
    ]
    return "; ".join(facts) + "."


def markdown(runs):
    chosen = merged(runs)
    loops = {name: sources for name, sources in chosen.items() if WORKLOADS[name].kind == "loop"}
    overheads = [
        [o["workload"], duration(o["call"]), o["questions"], duration(o["asking"]), f"{o['asking'] / o['call']:.3%}"]
        for run in runs
        for o in run["overhead"]
    ]
    blocks = [
        _conditions(runs),
        *_by_contender("Our time, and each peer's over ours", chosen, _speed),
        *_by_contender("Our first epoch, with building, and each peer's over ours", loops, _first_epoch),
        *_by_contender("Median time (spread, rounds)", chosen, _time),
        *_by_contender("First call, with building or compiling", chosen, _first_call),
        *_by_contender("Peak memory in MiB above the imports (whole process)", chosen, _memory),
        *_table("Cost of hooks while none is installed", ["Workload", "Call", "Checks", "Cost", "Share"], overheads),
        *_sweep_tables(runs),
    ]
    if failed := failures(runs):
        lines = [f"- {workload}, {name}: `{own['error'].splitlines()[0][:200]}`" for workload, name, own in failed]
        blocks += ["### No figure", "\n".join(lines)]
    return "\n\n".join(blocks)
