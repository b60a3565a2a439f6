"""From the arguments of `fit` to checked data, and what a first fit learns from looking at it."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...errors import InputError
from ..data.columns import as_array, column_names
from ..data.dataset import Dataset
from ..data.streams import Batches, RawBatch, Stream
from ..step.processes import Processes
from .problem import Problem
from .progress import Progress


class EpochOrders:
    """Each epoch has its own stretch of one random stream, so it can be drawn again without those before it."""

    def __init__(self, seed: int) -> None:
        self._bits = np.random.PCG64(seed)
        self._generator, self._origin = np.random.Generator(self._bits), self._bits.state

    def generator(self, epoch: int) -> np.random.Generator:
        self._bits.state = self._origin
        self._bits.advance((epoch + 1) * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128)
        return self._generator


@contextmanager
def naming_batch(place: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place()}: {error}") from error
    except Exception as error:
        error.add_note(f"(at {place()})")
        raise


class StreamedData:
    """A stream whose batches are checked against the problem."""

    def __init__(self, problem: Problem, progress: Progress, stream: Stream) -> None:
        self._problem, self._progress, self.stream = problem, progress, stream
        self._suffix = stream.argument.removeprefix("X")
        self.first_place = f"batch 1 of {stream.argument}"
        self._has_given = False

    def read_first(self, look: Callable[[RawBatch], None]) -> None:
        """Begins the first pass, so no other stream may be read until it ends. `look` sees the batch unchecked."""
        with naming_batch(lambda: self.first_place):
            if (first := self.stream.first(self._progress.epochs)) is not None:
                look(first)
                self.first = self._checked(first)
        self.require_some(first is not None)

    def _checked(self, batch: RawBatch) -> Dataset:
        problem, progress = self._problem.with_inputs(self._progress.inputs), self._progress
        check_feature_names(batch.X, problem, progress)
        targets = problem.targets(batch.y, f"y{self._suffix}")
        return problem.dataset(batch.X, targets, progress.classes, batch.sample_weight, self._suffix, is_whole=True)

    def batches(self, epoch: int, kept: int = 1) -> Batches:
        return Batches(self.stream, epoch, self._checked, kept)

    def require_some(self, has_given: bool) -> None:
        """After a pass, with whether it gave any batch."""
        self._has_given |= has_given
        if not self._has_given:
            raise InputError(f"{self.stream.argument} is an empty stream: it gave no batch")
        if not has_given:
            raise InputError(
                f"{self.stream.argument} gave no batch in epoch {self._progress.epochs + 1}, so it can be read only "
                "once; pass a function that returns a new iterator each time"
            )


def check_feature_names(X: Any, problem: Problem, progress: Progress) -> None:
    names, expected = column_names(X), progress.feature_names
    if names and expected and names != expected and len(problem.for_data(X).objective.inputs) == 1:
        raise InputError(f"the columns of X must be those of the fit, in order: {expected}, but got {names}")


def describe_data(
    problem: Problem, progress: Progress, X: Any, targets: Mapping[str, Any], classes: Any, is_first: bool
) -> None:
    """Record in `progress` what the data looks like, or hold it to what earlier fits recorded."""
    heads = problem.objective.heads
    check_feature_names(X, problem, progress)
    if is_first:
        progress.feature_names = column_names(X)
        shape: Any = as_array(X[:1], "X").shape if isinstance(X, list | tuple) else getattr(X, "shape", ())
        progress.feature_count = int(shape[1]) if len(shape) > 1 else None
    if is_first or set(progress.classes) != {head.name for head in heads if head.kind != "values"}:
        progress.classes = problem.classes_for(targets if classes is None else problem.targets(classes, "classes"))
    progress.inputs = list(problem.for_data(X).objective.inputs)
    progress.flat_targets = problem.flat_targets(targets)
    progress.soft_targets = [head.name for head in heads if head.holds_probabilities(targets[head.name])]


def require_agreement(processes: Processes, progress: Progress, data: Dataset | StreamedData, **settings: Any) -> None:
    """Processes that differ in any of this would wait for each other for ever, or train different models."""
    if processes.count == 1:
        return
    facts = settings | {
        "the trained weights": [(name, array.shape) for name, array in progress.weights.items()],
        "how far the fit has come": (progress.epochs, progress.last_epoch, progress.steps, progress.rows_done),
        "when each weight began to train": progress.first_steps,
        "the classes": {name: labels.tolist() for name, labels in progress.classes.items()},
        "the inputs": progress.inputs,
        "class_weight": progress.class_weights,
        "the arrays, which every process passes whole": _fingerprint(data) if isinstance(data, Dataset) else None,
    }
    first, *others = processes.gather(facts)
    for rank, other in enumerate(others, 1):
        if differing := [name for name in first if first[name] != other[name]]:
            raise InputError(f"processes 0 and {rank} of the fit disagree on {differing[0]}")


def _fingerprint(data: Dataset) -> list[Any]:
    sample = data.take(data.order()[:: max(1, len(data) // 16)])
    return [len(data), *(array.tolist() if array.dtype == object else zlib.crc32(array.tobytes()) for array in sample)]
