"""Running epochs: the state and the data sit in buffers that are bound once."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._events import phase
from ..._ir.types import numpy_dtype
from ..._runtime.binding import Binding, Buffer
from ..._runtime.session import Session
from ..data.dataset import Dataset
from ..data.streams import Batches
from .batch_shapes import SessionChoice
from .definition import BatchTypes
from .feeds import Feeds, dropout_keys, types_of
from .processes import Processes
from .rates import Schedule
from .session import SECONDS_OF_A_SMALL_STEP, SECONDS_PER_CALL, Repeats, StepSession
from .state import DeviceState
from .updates import counts_steps

# One call is short enough for Ctrl-C, and its batches stay in the processor's cache.
_SECONDS_PER_CALL = SECONDS_PER_CALL
_BYTES_PER_CALL = 2**20
_LARGEST_UPLOAD_BYTES = 2**31
_MOST_CALLS = 8


class EngineSettings(NamedTuple):
    name: str
    batch_size: int
    accumulate: int
    schedule: Schedule  # of the epoch, or of the step if the definition says so
    seed: int
    processes: Processes
    unwatched_epochs: int = 0  # how many may pass with no look at the weights


class StepCall:
    """A session with buffers for its batches, and its bindings to the state."""

    def __init__(self, session: Session, seconds: float, feeds: Feeds) -> None:
        self.session, self.seconds, self.feeds = session, seconds, feeds
        self.bindings: dict[tuple[int, int], Binding] = {}
        self.own: list[Buffer] = []  # whatever else the engine keeps for each batch


class Engine:
    """Each `run` goes on from the state's cursor to the end of an epoch."""

    def __init__(self, sessions: SessionChoice, state: DeviceState, settings: EngineSettings) -> None:
        self._sessions, self._state, self._settings = sessions, state, settings
        self._definition = definition = sessions.definition
        self._dtype = numpy_dtype(definition.dtype)
        self._calls: dict[tuple[BatchTypes, tuple[int, ...]], StepCall] = {}
        rank = settings.processes.rank
        self._keys = dropout_keys(definition.masks, settings.seed, rank, 0) if definition.masks else None

    def prepare(self, data: Dataset) -> None:
        """Build all that these arrays, or this batch of a stream, will need."""
        raise NotImplementedError

    def run_rows(self, data: Dataset, order: np.ndarray, epoch: int) -> None:
        raise NotImplementedError

    def run_batches(self, batches: Batches, epoch: int) -> None:
        raise NotImplementedError

    def _call(self, session: Session, seconds: float, types: BatchTypes, leading: tuple[int, ...]) -> StepCall:
        call = self._calls.get((types, leading))
        if call is None or call.session is not session:
            if len(self._calls) >= _MOST_CALLS:
                del self._calls[next(iter(self._calls))]
            call = self._calls[types, leading] = StepCall(session, seconds, Feeds(self._definition, types, leading))
        return call

    def _run(self, call: StepCall, binding: Binding, meanwhile: Callable[[], None] | None) -> None:
        seconds = call.seconds
        if meanwhile is not None and seconds > SECONDS_OF_A_SMALL_STEP:  # a small step is over before a thread starts
            binding.run(meanwhile=meanwhile)
        else:
            binding.run(interruptible=seconds > _SECONDS_PER_CALL)


class FusedEngine(Engine):
    """Gradient and update are one graph, which takes many steps in a call."""

    builder = StepSession

    def __init__(self, sessions: SessionChoice, state: DeviceState, settings: EngineSettings) -> None:
        super().__init__(sessions, state, settings)
        self._epoch_rate = (-1, 0.0)
        self._resident: list[Buffer] = []
        self._by_size: dict[int, tuple[StepSession, BatchTypes, int]] = {}

    def prepare(self, data: Dataset) -> None:
        name, device = self._settings.name, self._definition.target.device
        if data.is_whole:
            self._sessions.get(types_of(data, len(data))).loaded()
            return
        is_resident = all(column.is_ready for column in data.columns) and (
            device.kind == "cpu" or data.row_bytes * data.columns[0].rows <= _LARGEST_UPLOAD_BYTES
        )
        for size in batch_sizes(len(data), self._settings.batch_size):
            types = types_of(data, size, is_resident)
            with phase("build", name):
                built = self._sessions.get(types)
            most_steps = min(_SECONDS_PER_CALL / built.seconds, _BYTES_PER_CALL / (size * data.row_bytes))
            self._by_size[size] = built, types, 1 if built.is_single else max(1, int(most_steps))
        if not self.most_epochs(len(data)):  # what the runtime refuses must be found before the fit begins
            with phase("build", name):
                for built, _, _ in self._by_size.values():
                    built.loaded()
        with phase("bind", name):
            self._resident = [Buffer(column.take(slice(None)), device) for column in data.columns if is_resident]

    def run_rows(self, data: Dataset, order: np.ndarray, epoch: int) -> None:
        batch_size = self._settings.batch_size
        for window, rows in data.windows(order[self._state.cursor.rows :], batch_size):
            done = 0
            while left := len(rows) - done:
                size = min(batch_size, left)
                built, types, most_steps = self._by_size[size]
                count = min(left // size, most_steps)
                self._steps(
                    self._call_of(built, types, (count,)), window, rows[done : done + count * size], epoch, None
                )
                done += count * size

    def run_batches(self, batches: Batches, epoch: int) -> None:
        for batch in batches:
            self.run_batch(batch, epoch, batches.read_ahead)

    def run_batch(self, batch: Dataset, epoch: int, meanwhile: Callable[[], None] | None = None) -> None:
        types = types_of(batch, len(batch))
        self._steps(self._call_of(self._sessions.get(types), types, (1,)), batch, batch.order(), epoch, meanwhile)

    def most_epochs(self, rows: int) -> int:
        """How many epochs of that many rows `run_epochs` should take at once; 0 where it does not pay."""
        built, types, most_steps = next(iter(self._by_size.values()))
        steps = rows // min(rows, self._settings.batch_size)
        is_one_call = types.resident and len(self._by_size) == 1 and steps <= most_steps and not built.is_single
        most = min(self._settings.unwatched_epochs, int(_SECONDS_PER_CALL / built.seconds / steps))
        return most if is_one_call and most > 1 and not self._state.cursor.rows else 0

    def run_epochs(self, data: Dataset, orders: np.ndarray, epoch: int, same_order: bool) -> list[float] | None:
        """Small epochs spend much of their time in Python, so this takes one for each of `orders` in one call.

        Returns each epoch's mean loss; or None, having changed nothing, if any is not finite.
        """
        state, ((size, (built, types, _)),) = self._state, self._by_size.items()
        leading = (len(orders), orders.shape[1] // size)
        rates = self._rates(leading, epoch)
        with phase("build", self._settings.name):
            call = self._call_of(built, types, leading, Repeats(same_order, bool((rates == rates[0]).all())))
        losses = self._losses_of(call, data, orders.reshape(-1), rates, None).tolist()
        means = [sum(own) * size / orders.shape[1] for own in losses]
        if not math.isfinite(sum(means)):
            return None
        state.finish_epochs(call.feeds.count)
        return means

    def _call_of(
        self, built: StepSession, types: BatchTypes, leading: tuple[int, ...], repeats: Repeats | None = None
    ) -> StepCall:
        return self._call(built.loaded(repeats), built.seconds, types, leading)

    def _rates(self, leading: tuple[int, ...], epoch: int) -> np.ndarray:
        """The rate of each step of a call, or of each of its epochs."""
        first, shape = (self._state.cursor.steps, leading) if self._definition.rate_per_step else (epoch, leading[:-1])
        return np.array([self._settings.schedule(first + t) for t in range(math.prod(shape))]).reshape(shape)

    def _steps(
        self, call: StepCall, data: Dataset, rows: np.ndarray, epoch: int, meanwhile: Callable[[], None] | None
    ) -> None:
        feeds = call.feeds
        rates = self._rates(feeds.leading, epoch) if self._definition.rate_per_step else self._rate_of(epoch)
        losses = self._losses_of(call, data, rows, rates, meanwhile)
        self._state.advance(feeds.count, len(rows), feeds.count, sum(losses.tolist()) * feeds.size)

    def _rate_of(self, epoch: int) -> float:
        if self._epoch_rate[0] != epoch:
            self._epoch_rate = epoch, self._settings.schedule(epoch)
        return self._epoch_rate[1]

    def _losses_of(
        self, call: StepCall, data: Dataset, rows: np.ndarray, rates: Any, meanwhile: Callable[[], None] | None
    ) -> np.ndarray:
        """Takes the steps, which leaves their result in the spare copy of the state."""
        state, feeds, name = self._state, call.feeds, self._settings.name
        before, copies = state.cursor.steps, (state.cursor.copy, state.spare)
        binding = call.bindings.get(copies) or self._bind(call, *copies)
        rate, losses, *numbers = call.own
        with phase("data", name, before):
            feeds.load(data, rows, self._keys, before)
            rate.write(rates)
            for buffer in numbers:
                buffer.write(np.arange(before + 1, before + 1 + feeds.count).reshape(feeds.leading))
        with phase("step", name, before, feeds.count):
            self._run(call, binding, meanwhile)
        return losses.read()

    def _bind(self, call: StepCall, old: int, new: int) -> Binding:
        definition, feeds, copies = self._definition, call.feeds, self._state.copies
        with phase("bind", self._settings.name, self._state.cursor.steps):
            if not call.own:
                rates = np.zeros(feeds.leading if definition.rate_per_step else feeds.leading[:-1], self._dtype)
                numbers = [feeds.buffer((), np.float64)] if counts_steps(definition.chain) else []
                call.own = [Buffer(rates, definition.target.device), feeds.buffer((), self._dtype), *numbers]
            rate, losses, *numbers = call.own
            inputs = [*copies[old], *self._resident, *feeds.buffers, *numbers, rate]
            binding = call.bindings[old, new] = Binding(call.session, inputs, [*copies[new], losses])
        return binding


def batch_sizes(rows: int, batch_size: int) -> list[int]:
    """The size of a full batch if there is one, and that of a short last batch if there is one."""
    return [size for size in (batch_size * (rows >= batch_size), rows % batch_size) if size]
