"""Running epochs: the state and the data sit in buffers that are bound once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._events import phase
from .._graph.types import numpy_dtype
from .._runtime.binding import Binding, Buffer
from ..errors import ConvergenceError
from .data import Dataset
from .program import Program, Signature
from .step import Recipe
from .updates import counts_steps

# One call is short enough for Ctrl-C, and its batches stay in the processor's cache.
_SECONDS_PER_CALL = 0.1
_BYTES_PER_CALL = 2**20
_LARGEST_UPLOAD_BYTES = 2**31


class Cursor(NamedTuple):
    """How far training has come. It is replaced as a whole, so that an interrupt never finds it half changed."""

    bank: int  # the set of buffers that holds the state
    steps: int
    rows: int = 0  # of the present epoch
    loss_sum: float = 0.0  # over those rows


class _Call:
    """The buffers for some number of batches of one size."""

    def __init__(self, program: Program, shape: tuple[int, int], recipe: Recipe, data: Dataset, streams: bool) -> None:
        def buffer(shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> Buffer:
            return Buffer(np.zeros(shape, dtype), recipe.target.device)

        dtype = numpy_dtype(recipe.dtype)
        self.program = program
        self.count, self.size = shape
        self.columns = [buffer((*shape, *column.row_shape), column.dtype) for column in data.columns if streams]
        self.picks = [] if streams else [buffer(shape, np.int64)]
        self.weights = [] if data.weights is None else [buffer(shape, dtype), buffer(shape[:1], dtype)]
        self.step_numbers = [buffer(shape[:1], np.float64)] if counts_steps(recipe.chain) else []
        self.losses = buffer(shape[:1], dtype)
        self.bindings: dict[tuple[int, int], Binding] = {}

    def load(self, data: Dataset, rows: np.ndarray, steps_before: int) -> None:
        shape = (self.count, self.size)
        if self.picks:
            self.picks[0].write(rows.reshape(shape))
        else:
            for buffer, column in zip(self.columns, data.columns, strict=True):
                buffer.write(column.take(rows).reshape(*shape, *column.row_shape))
        if data.weights is not None:
            weights = data.weights[rows].reshape(shape)
            totals = weights.sum(axis=1)
            self.weights[0].write(weights)
            self.weights[1].write(1 / np.where(totals > 0, totals, np.inf))
        if self.step_numbers:
            self.step_numbers[0].write(np.arange(steps_before + 1, steps_before + 1 + self.count))


class Engine:
    """Three banks of state take turns: a call reads one and writes another, and the third keeps the epoch's start."""

    def __init__(
        self,
        recipe: Recipe,
        programs: dict[Signature, Program],
        data: Dataset,
        batch_size: int,
        state: Sequence[np.ndarray],
        steps: int,
        name: str,
    ) -> None:
        self._recipe, self._data, self._name = recipe, data, name
        self._batch_size = min(batch_size, len(data))
        device = recipe.target.device
        resident = all(column.is_ready for column in data.columns) and (
            device.kind == "cpu" or data.row_bytes * data.columns[0].rows <= _LARGEST_UPLOAD_BYTES
        )
        self._programs = {}
        for size in batch_sizes(len(data), batch_size):
            signature = Signature(tuple(c.type(size) for c in data.columns), data.weights is not None, resident)
            if signature not in programs:
                with phase("build", name):
                    programs[signature] = Program(recipe, signature)
            self._programs[size] = programs[signature]
        with phase("bind", name):
            self._resident = [Buffer(column.take(slice(None)), device) for column in data.columns if resident]
            self._banks = [[Buffer(array, device) for array in state]]
            self._banks += [[Buffer(np.empty_like(array), device) for array in state] for _ in range(2)]
            self._rate = Buffer(np.zeros((), numpy_dtype(recipe.dtype)), device)
        self._calls: dict[tuple[int, int], _Call] = {}
        self.cursor = Cursor(0, steps)

    @property
    def state(self) -> list[Buffer]:
        return self._banks[self.cursor.bank]

    def run_epoch(self, order: np.ndarray, rate: float) -> None:
        """Go on from the cursor to the end of `order`. A ConvergenceError undoes all of it."""
        start = self.cursor
        first, second = (start.bank + 1) % 3, (start.bank + 2) % 3
        self._rate.write(rate)
        while (now := self.cursor).rows < len(order):
            call = self._next_call(len(order) - now.rows)
            end = now.rows + call.count * call.size
            bank = second if now.bank == first else first
            binding = call.bindings.get((now.bank, bank)) or self._bind(call, now.bank, bank)
            with phase("data", self._name, now.steps):
                call.load(self._data, order[now.rows : end], now.steps)
            with phase("step", self._name, now.steps, call.count):
                binding.run(interruptible=call.program.seconds_per_step > _SECONDS_PER_CALL)
            loss_sum = now.loss_sum + sum(call.losses.read().tolist()) * call.size
            if not math.isfinite(loss_sum):
                self.cursor = start
                raise ConvergenceError(
                    f"the loss or the weights stopped being finite by step {now.steps + call.count}, at a rate of "
                    f"{rate:g}; the weights are those from the start of that epoch. Lower the rate, scale X and y, "
                    "or set clip_norm"
                )
            self.cursor = Cursor(bank, now.steps + call.count, end, loss_sum)

    def _next_call(self, rows_left: int) -> _Call:
        size = min(self._batch_size, rows_left)
        program = self._programs[size]
        limit = min(_SECONDS_PER_CALL / program.seconds_per_step, _BYTES_PER_CALL / (size * self._data.row_bytes))
        shape = (max(1, min(rows_left // size, int(limit))), size)
        if shape not in self._calls:
            self._calls[shape] = _Call(program, shape, self._recipe, self._data, streams=not self._resident)
        return self._calls[shape]

    def _bind(self, call: _Call, old: int, new: int) -> Binding:
        with phase("bind", self._name, self.cursor.steps):
            data = [*self._resident, *call.columns, *call.picks, *call.weights, *call.step_numbers]
            inputs, outputs = [*self._banks[old], self._rate, *data], [*self._banks[new], call.losses]
            binding = call.bindings[old, new] = Binding(call.program.session, inputs, outputs)
        return binding


def batch_sizes(rows: int, batch_size: int) -> list[int]:
    """The size of a full batch if there is one, and that of a short last batch if there is one."""
    return [size for size in (batch_size * (rows >= batch_size), rows % batch_size) if size]
