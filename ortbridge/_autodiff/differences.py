"""Judging a gradient by finite differences. Plain numpy: it knows no graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# Tried in turn, since rounding spoils small steps and curvature or kinks spoil large ones.
_FINE_STEPS = (1e-5, 1e-3, 1e-2, 1e-7)
_COARSE_STEPS = (3e-3, 1e-2, 3e-2, 1e-3, 3e-4)
_NOISE_SAMPLES = 8


class Mismatch(NamedTuple):
    where: str
    computed: float
    measured: float


class _Slopes(NamedTuple):
    step: float
    left: float
    right: float
    error: float  # of the values that they were taken from

    @property
    def central(self) -> float:
        return (self.left + self.right) / 2


@dataclass
class Differences:
    """`terms(x)` gives the numbers whose sum is differentiated, or None where the function is not defined.

    `rounding` is their relative error. A derivative may be off by `slack`, plus `tolerance` times the
    size of a typical derivative.
    """

    terms: Callable[[np.ndarray], np.ndarray | None]
    x: np.ndarray
    rounding: float
    tolerance: float
    slack: float = 0.0
    measured: int = 0  # how many derivatives could be compared

    def find_mismatch(self, gradient: np.ndarray, elements: int, rng: np.random.Generator) -> Mismatch | None:
        gradient = gradient.astype(np.float64)
        centre = self.terms(self.x)
        assert centre is not None
        for where, direction, typical in self._directions(gradient, elements, rng):
            moved = direction != 0
            computed = float(gradient[moved] @ direction[moved])
            measured = self._contradict(computed, direction, self.tolerance * typical + self.slack, centre)
            if measured is not None:
                return Mismatch(where, computed, measured)
        return None

    def _directions(
        self, gradient: np.ndarray, elements: int, rng: np.random.Generator
    ) -> Iterator[tuple[str, np.ndarray, float]]:
        """Unit vectors, each with the size of a typical derivative along it.

        They cover every element of a small tensor; of a large one some elements, and two that move all.
        """
        movable, finite = np.isfinite(self.x), np.nan_to_num(gradient, posinf=0, neginf=0)
        chosen = np.flatnonzero(movable)
        is_large = chosen.size > elements
        if is_large:
            steepest = chosen[np.argmax(np.abs(gradient.reshape(-1)[chosen]))]  # or the first NaN
            chosen = np.array([steepest, *rng.choice(chosen, elements - 1, replace=False)])
        largest = float(np.abs(finite).max(initial=0))
        for position in chosen:
            unit = np.zeros(self.x.shape)
            unit.flat[position] = 1
            yield f"at {[int(i) for i in np.unravel_index(position, unit.shape)]}", unit, largest
        if is_large:
            length, root = float(np.linalg.norm(finite[movable])), float(np.sqrt(movable.sum()))
            if length:
                yield "along the gradient", finite * movable / length, length
            yield "along a random direction", rng.choice([-1, 1], self.x.shape) * movable / root, length / root

    def _steps(self, direction: np.ndarray) -> list[float]:
        magnitude = float(np.sqrt(np.mean(np.square(self.x[direction != 0], dtype=np.float64))))
        # The second scale serves large values with fine features, and small ones that a usual step would swamp.
        scales = [max(1.0, magnitude), *([1.0] if magnitude > 3 else [magnitude] if 0 < magnitude < 0.3 else [])]
        return [step * scale for scale in scales for step in (_FINE_STEPS if self.rounding < 1e-10 else _COARSE_STEPS)]

    def _contradict(self, computed: float, direction: np.ndarray, allowed: float, centre: np.ndarray) -> float | None:
        """The measured derivative, if it rules out the computed one."""
        slopes: list[_Slopes] = []
        for step in self._steps(direction):
            up, down = (self.terms(np.asarray(self.x + sign * step * direction, self.x.dtype)) for sign in (1, -1))
            if up is None or down is None:
                continue
            error = self.rounding * max(4 * np.linalg.norm(up[up != down]), np.abs(centre).max(initial=0))
            if not slopes:
                allowed += float(error) / step
                self.measured += 1
            slope = _Slopes(step, float(np.sum(centre - down)) / step, float(np.sum(up - centre)) / step, float(error))
            if abs(slope.central - computed) <= allowed:
                return None
            slopes.append(slope)
        if not slopes:
            return None
        finest = _two_finest(slopes)
        if _is_jump(finest):
            return None
        if all(min(s.left, s.right) - allowed <= computed <= max(s.left, s.right) + allowed for s in finest):
            return None
        # Where several elements sit on kinks at once, the two sides bound nothing.
        if np.count_nonzero(direction) > 1 and np.isfinite(computed) and _is_kink(finest):
            return None
        if all(abs(s.central - computed) <= allowed + 6 * self._noise(direction, s.step) / s.step for s in slopes):
            return None
        return slopes[0].central

    def _noise(self, direction: np.ndarray, step: float) -> float:
        """How far the function's values scatter round a parabola, on the calmer side, so that a kink does not count.

        That is more than `rounding` says where terms cancel, or where a kernel is accurate in absolute terms only.
        """
        places, scatter = np.linspace(0, 1, _NOISE_SAMPLES), []
        for sign in (1, -1):
            samples = [self.terms(np.asarray(self.x + sign * step * t * direction, self.x.dtype)) for t in places]
            found = [terms for terms in samples if terms is not None]
            if len(found) == len(places):
                sums = np.sum(np.array(found) - found[0], axis=1)
                scatter.append(float(np.std(sums - np.polyval(np.polyfit(places, sums, 2), places))))
        return min(scatter, default=0.0)


def _two_finest(slopes: list[_Slopes]) -> list[_Slopes]:
    """Those at the smallest step, and at the next one that is clearly larger if there is one."""
    first = min(slopes)
    return [first, *sorted(s for s in slopes if s.step > 2.5 * first.step)[:1]]


def _is_jump(finest: list[_Slopes]) -> bool:
    """Whether the change in value stays, however small the step."""
    changes = [max(abs(s.left), abs(s.right)) * s.step for s in finest]
    return len(finest) == 2 and changes[0] > max(100 * finest[0].error, 0.9 * changes[-1])


def _is_kink(finest: list[_Slopes]) -> bool:
    """Whether the change in slope stays, however small the step."""
    gaps = [abs(s.left - s.right) for s in finest]
    return len(finest) == 2 and gaps[0] * finest[0].step > 10 * finest[0].error and 0.8 < gaps[1] / gaps[0] < 1.25
