"""Steps whose gradient is a sum over several batches, or over several processes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import numpy as np

from ..._compile.plan import load
from ..._events import phase
from ..._ir.builder import like
from ..._ir.graph import Graph, Value, building, placeholder
from ..._ir.tensors import cast, cast_like
from ..._ir.types import DOUBLE, Type, numpy_dtype
from ..._runtime.binding import Binding, Buffer
from ...errors import InputError
from ..data.dataset import Dataset
from ..data.streams import Batches
from .batch_shapes import SessionChoice
from .definition import UPDATE, BatchTypes, StepBatch, StepDefinition, overflow_signal
from .engine import Engine, EngineSettings, StepCall, batch_sizes
from .feeds import types_of
from .parameters import sizes_of
from .session import estimated_seconds
from .state import DeviceState
from .updates import counts_steps

# Sums of sample weights beyond this, or below its inverse, leave float32 no room for the gradients.
_LARGEST_TOTAL = 1e20


def summed_gradients(
    definition: StepDefinition, weights: Sequence[Value], statistics: Sequence[Value], batch: StepBatch, total: Value
) -> tuple[list[Value], list[Value]]:
    """A batch's gradients, loss and denominator as terms of sums, and the moved statistics. `total` is its Σs."""
    objective = definition.objective_on(batch, with_penalty=False)
    # The gradient is that of the mean, which half precision can hold, and is scaled only once it is wide.
    evaluated, gradients = definition.gradients(objective, weights, statistics, batch, like(1, total))
    with building(origin=UPDATE):
        denominator = evaluated.mean_count * total
        terms = [value * cast_like(denominator, value) for value in (*gradients, evaluated.objective)]
        return [*terms, denominator], evaluated.statistics


class GradientSession:
    """From the weights, the statistics, a batch and its Σs, to what `summed_gradients` gives."""

    def __init__(self, definition: StepDefinition, types: BatchTypes) -> None:
        with building(definition.objective.opsets):
            weights, statistics = (list(map(placeholder, x.types)) for x in (definition.layout, definition.statistics))
            batch, total = definition.batch(types), placeholder(Type(definition.dtype, ()))
            terms, moved = summed_gradients(definition, weights, statistics, batch, total)
            outputs = [cast(value, definition.dtype) for value in (*terms, *moved)]
            graph = Graph([*weights, *statistics, *batch.fed, total], outputs)
            self.seconds, self.session = estimated_seconds(graph), load(graph, definition.target)


class UpdateSession:
    """From the weights and slots, the sums, a row's weight in them, the rate and the step's number.

    Returns the new weights and slots, and the objective.
    """

    def __init__(self, definition: StepDefinition, _: BatchTypes) -> None:
        with building(definition.objective.opsets):
            count = len(definition.state_types) - len(definition.statistics.types)
            state = list(map(placeholder, definition.state_types[:count]))
            gradients = [placeholder(Type(definition.dtype, type_.shape)) for type_ in definition.layout.types]
            loss, denominator, unit, rate = (placeholder(Type(definition.dtype, ())) for _ in range(4))
            number = [placeholder(Type(DOUBLE, ()))] if counts_steps(definition.chain) else []
            sums = [*map(cast_like, gradients, state), loss]
            objective, updated = definition.update_from_sums(
                state, sums, denominator, unit, rate, number[0] if number else None
            )
            with building(origin=UPDATE):
                objective = objective + overflow_signal(updated, definition.dtype)
            graph = Graph([*state, *gradients, loss, denominator, unit, rate, *number], [*updated, objective])
            self.seconds, self.session = estimated_seconds(graph), load(graph, definition.target)


class _Sums:
    """One array, so that one all-reduce takes it: gradients, loss, denominator, statistics, rows and processes."""

    def __init__(self, definition: StepDefinition) -> None:
        types = [*definition.layout.types, *[Type(definition.dtype, ())] * 2, *definition.statistics.types]
        shapes = [sizes_of(type_) for type_ in types]
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        self.array = np.zeros(ends[-1] + 2, numpy_dtype(definition.dtype))
        self._parts = [part.reshape(shape) for part, shape in zip(np.split(self.array, ends), shapes, strict=False)]
        self.buffers = [Buffer(part, definition.target.device) for part in self._parts]
        self.count = len(definition.layout.types) + 2  # the parts that add up over batches
        self.terms, self.statistics = self.array[: ends[self.count - 1]], self._parts[self.count :]

    def download(self) -> None:
        for buffer, part in zip(self.buffers, self._parts, strict=True):
            if buffer.host is None:
                part[...] = buffer.read()

    def upload(self) -> None:
        for buffer, part in zip(self.buffers, self._parts, strict=True):
            if buffer.host is None:
                buffer.write(part)


class AccumulatingEngine(Engine):
    """Gradient and update are two graphs. Between them, the sums are added up on the host."""

    builder = GradientSession

    def __init__(self, sessions: SessionChoice, state: DeviceState, settings: EngineSettings) -> None:
        super().__init__(sessions, state, settings)
        definition, device = self._definition, self._definition.target.device
        with phase("build", settings.name):
            self._update = sessions.built.get(UpdateSession, definition, BatchTypes((), False))
        # The first batch of a step writes the sums, and each later one writes terms to add to them.
        self._sums = [_Sums(definition) for _ in range(min(settings.accumulate, 2))]
        self._end = len(definition.state_types) - len(definition.statistics.types)
        self._statistics = [Buffer(buffer.read(), device) for buffer in state.buffers[self._end :]]
        self._total, self._unit, self._rate, self._loss = (Buffer(np.zeros((), self._dtype), device) for _ in range(4))
        self._number = [Buffer(np.zeros(()), device)] if counts_steps(definition.chain) else []
        self._update_bindings: dict[tuple[int, int], Binding] = {}

    def prepare(self, data: Dataset) -> None:
        share = self._settings.processes.share
        sizes = [len(share(np.arange(size))) for size in batch_sizes(len(data), self._settings.batch_size)]
        for size in filter(None, [len(data)] if data.is_whole else sizes):
            with phase("build", self._settings.name):
                self._sessions.get(types_of(data, size))

    def run_rows(self, data: Dataset, order: np.ndarray, epoch: int) -> None:
        batch_size, share = self._settings.batch_size, self._settings.processes.share
        per_step = batch_size * self._settings.accumulate
        for window, all_rows in data.windows(order[self._state.cursor.rows :], per_step):
            for start in range(0, len(all_rows), per_step):
                rows = all_rows[start : start + per_step]
                shares = [share(rows[first : first + batch_size]) for first in range(0, len(rows), batch_size)]
                # Every process knows the step's sample weights, so they can be scaled to a sum of 1.
                total = 1.0 if window.weights is None else float(window.weights[rows].sum()) or 1.0
                self._step([(window, own) for own in shares if len(own)], total, epoch, None)

    def run_batches(self, batches: Batches, epoch: int) -> None:
        accumulate = self._settings.accumulate
        while self._step(((b, b.order()) for b in islice(batches, accumulate)), 1.0, epoch, batches.read_ahead):
            pass

    def _step(
        self,
        parts: Iterable[tuple[Dataset, np.ndarray]],
        scale: float,
        epoch: int,
        meanwhile: Callable[[], None] | None,
    ) -> bool:
        """Returns False, and changes nothing, if no process had any rows."""
        state, settings, sums = self._state, self._settings, self._sums[0]
        before, own_rows = state.cursor.steps, 0
        for buffer, present in zip(self._statistics, state.buffers[self._end :], strict=True):
            buffer.write(present.read())
        for position, (data, rows) in enumerate(parts):
            self._add_batch(data, rows, scale, position, meanwhile)
            own_rows += len(rows)
        if own_rows:
            sums.array[-2:] = own_rows, 1
        else:
            sums.array[...] = 0
        settings.processes.add_up(sums.array)
        all_rows, process_count = map(int, sums.array[-2:])
        if not all_rows:
            return False
        copies = (state.cursor.copy, state.spare)
        with phase("step", settings.name, before):
            sums.upload()
            with np.errstate(over="ignore"):
                self._unit.write(np.array(1 / scale).astype(self._dtype))
            self._rate.write(settings.schedule(before if self._definition.rate_per_step else epoch))
            for buffer in self._number:
                buffer.write(before + 1)
            (self._update_bindings.get(copies) or self._bind_update(*copies)).run()
            for buffer, total in zip(state.copies[state.spare][self._end :], sums.statistics, strict=True):
                buffer.write(total / process_count)
        state.advance(1, all_rows, settings.accumulate, float(self._loss.read()) * all_rows)
        return True

    def _add_batch(
        self, data: Dataset, rows: np.ndarray, scale: float, position: int, meanwhile: Callable[[], None] | None
    ) -> None:
        cursor, settings, types = self._state.cursor, self._settings, types_of(data, len(rows))
        built, which = self._sessions.get(types), min(position, 1)
        call = self._call(built.session, built.seconds, types, ())
        binding = call.bindings.get((cursor.copy, which)) or self._bind(call, cursor.copy, which)
        total = len(rows) if data.weights is None else float(data.weights[rows].sum()) / scale
        if data.is_whole and total and not 1 / _LARGEST_TOTAL < total < _LARGEST_TOTAL:
            raise InputError(f"its sample weights add up to {total:g}; to be added across batches, bring them nearer 1")
        with phase("data", settings.name, cursor.steps):
            call.feeds.load(data, rows, self._keys, cursor.steps * settings.accumulate + position)
            self._total.write(total)
        with phase("backward", settings.name, cursor.steps):
            self._run(call, binding, meanwhile)
            sums, terms = self._sums[0], self._sums[which]
            terms.download()
            if which:
                with np.errstate(all="ignore"):  # the update reports what is not finite
                    sums.terms += terms.terms
            for buffer, kept, moved in zip(self._statistics, sums.statistics, terms.statistics, strict=True):
                buffer.write(moved)
                kept[...] = moved

    def _bind(self, call: StepCall, copy: int, which: int) -> Binding:
        weights = self._state.copies[copy][: len(self._definition.layout.types)]
        inputs = [*weights, *self._statistics, *call.feeds.buffers, self._total]
        with phase("bind", self._settings.name, self._state.cursor.steps):
            binding = call.bindings[copy, which] = Binding(call.session, inputs, self._sums[which].buffers)
        return binding

    def _bind_update(self, old: int, new: int) -> Binding:
        copies, sums = self._state.copies, self._sums[0]
        inputs = [*copies[old][: self._end], *sums.buffers[: sums.count], self._unit, self._rate, *self._number]
        binding = Binding(self._update.session, inputs, [*copies[new][: self._end], self._loss])
        self._update_bindings[old, new] = binding
        return binding
