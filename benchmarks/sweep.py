"""Where ortbridge wins and loses against torch, and how its cost grows."""

from dataclasses import replace

from .measure import Race
from .workloads import Fit, Pass

_FEATURES = 128
_STEPS = 50


def _fit(batch, width, depth=2, steps=_STEPS):
    return Fit("fit", batch * steps, _FEATURES, (width,) * depth, batch, epochs=2, rate=1e-4)


def _pass(batch, width, depth=2):
    return Pass("pass", "mlp", (_FEATURES, *(width,) * depth, 10), (batch, _FEATURES), tolerance=2e-2)


def sweep(method, small, progress):
    """Yield a record for each point. The processes are reused, so these have no first call or memory to speak of."""
    batches, widths, factors = ((2, 8), (8, 16), (1, 2)) if small else ((4, 32, 256), (32, 128, 512, 1024), (1, 3, 10))
    size = 8 if small else 256
    growing = {
        "fit, rows": lambda factor: _fit(size // 2, size, steps=_STEPS * factor),
        "pass, batch": lambda factor: _pass(size * factor, size),
        "pass, layers": lambda factor: _pass(size // 2, size, depth=1 + 2 * factor),
    }
    points = [(make(b, w), {"batch": b, "width": w}) for make in (_fit, _pass) for b in batches for w in widths]
    points += [(make(f), {"grows": name, "factor": f}) for name, make in growing.items() for f in factors]
    brisk = replace(method, round_seconds=min(method.round_seconds, 0.05), enough_seconds=0)
    with Race(["torch"], brisk) as race:
        for workload, place in points:
            progress(f"sweep: {workload.kind} {place}")
            yield race.run(workload) | place
