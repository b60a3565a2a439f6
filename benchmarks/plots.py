"""Runs as pictures."""

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from . import report
from .catalogue import CONTENDERS, WORKLOADS
from .contenders import OURS

_COLOURS = {name: f"C{index}" for index, name in enumerate(CONTENDERS)}


def draw(runs, folder):
    """Save each picture that the runs have figures for."""
    chosen = {
        workload: {name: record for name, record in sources.items() if name in report.timed(record)}
        for workload, sources in report.merged(runs).items()
    }
    chosen = {workload: sources for workload, sources in chosen.items() if sources}
    fits = {workload: sources for workload, sources in chosen.items() if WORKLOADS[workload].kind == "fit"}
    pictures = [
        ("times", _times, chosen),
        ("resources", _resources, chosen),
        ("losses", _losses, fits),
        ("sweep", _sweep, report.grids(runs)),
        ("growth", _growth, report.growths(runs)),
    ]
    for name, picture, content in pictures:
        if content:
            picture(content).savefig(folder / f"{name}.png", dpi=100)


def _panels(count, columns=3, height=2.6):
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(4.2 * columns, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _times(chosen):
    figure, panels = _panels(len(chosen), height=2.0)
    for ax, (workload, sources) in zip(panels, chosen.items(), strict=True):
        for name, record in sources.items():
            figures = record["contenders"][name]
            middle, times = report.median(figures), figures["times"]
            extent = [[middle - min(times)], [max(times) - middle]]
            bars = ax.barh(name, middle, xerr=extent, color=_COLOURS[name])
            ax.bar_label(bars, [report.duration(middle)], padding=3)
        ax.set(title=workload, xticks=[], xlim=(0, 1.35 * ax.get_xlim()[1]))
        ax.invert_yaxis()
    figure.suptitle("Median time, and the range of the rounds")
    return figure


def _resources(chosen):
    figure, panels = _panels(2, height=1.5 + 0.3 * len(chosen))
    quantities = [("first_call", 1, "First call (s)"), ("working_memory", 2**20, "Peak MiB above imports")]
    for ax, (key, unit, title) in zip(panels, quantities, strict=True):
        for name, colour in _COLOURS.items():
            rows = [(row, sources[name]) for row, sources in enumerate(chosen.values()) if name in sources]
            if rows:
                values = [record["contenders"][name][key] / unit for _, record in rows]
                ax.plot(values, [row for row, _ in rows], "D" if name == OURS else "o", c=colour, alpha=0.8, label=name)
        ax.set(title=title, xscale="log", yticks=range(len(chosen)), yticklabels=list(chosen))
        ax.grid(alpha=0.3)
        ax.invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def _losses(fits):
    figure, panels = _panels(len(fits), height=3)
    for ax, (workload, sources) in zip(panels, fits.items(), strict=True):
        for index, (name, record) in enumerate(sources.items()):
            losses = record["contenders"][name]["losses"]
            # The curves coincide, so the peers' dashes are staggered over our wide line.
            style = {"lw": 5, "alpha": 0.35} if name == OURS else {"ls": (3 * index, (3, 3 * len(sources) - 6))}
            ax.semilogy(range(1, len(losses) + 1), losses, color=_COLOURS[name], label=name, **style)
        ax.set(title=workload, xlabel="epoch", ylabel="training loss")
        ax.locator_params("x", integer=True)
        ax.legend(fontsize="small")
    return figure


def _sweep(grids):
    figure, panels = _panels(len(grids), height=3.2)
    for ax, (kind, grid) in zip(panels, grids.items(), strict=True):
        batches, widths = (sorted(set(axis)) for axis in zip(*grid, strict=True))
        ratios = np.array([[grid.get((batch, width)) for width in widths] for batch in batches], float)
        ax.imshow(ratios, cmap="RdBu", norm=LogNorm(1 / 20, 20), aspect="auto")
        for (row, column), ratio in np.ndenumerate(ratios):
            ax.text(column, row, f"{ratio:.2f}×", ha="center", va="center", color="white" if ratio > 6 else "black")
        ax.set_xticks(range(len(widths)), widths)
        ax.set_yticks(range(len(batches)), batches)
        ax.set(title=f"MLP {kind}: torch's time over ours", xlabel="width", ylabel="batch")
    return figure


def _growth(growths):
    figure, panels = _panels(len(growths), height=3.2)
    for ax, (what, records) in zip(panels, growths.items(), strict=True):
        for name in (OURS, "torch"):
            times = {f: 1e3 * report.median(own) for f, r in records.items() if (own := report.timed(r).get(name))}
            ax.plot(list(times), list(times.values()), "o-", color=_COLOURS[name], label=name)
            if name == OURS:
                ax.axline((0, 0), next(iter(times.items())), color="grey", ls=":", label="proportional")
        ax.set(title=what, xlabel="size, in multiples of the smallest", ylabel="ms")
        ax.legend(fontsize="small")
    return figure
