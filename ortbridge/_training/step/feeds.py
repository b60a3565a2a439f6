"""The buffers that take batches to the device, and the random keys that go with them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..._ir.types import numpy_dtype
from ..._runtime.binding import Buffer
from ..._tracing.modes import KEY_LIMIT, KEYS_PER_MASK
from ..data.dataset import Dataset
from .definition import BatchTypes, StepDefinition
from .parameters import sizes_of

# Each batch's keys are the last ones times this, modulo the prime: a Lehmer generator for every element of
# every mask, which needs no state to resume and which an exported step can run too. The multiplier is the
# best of Fishman and Moore's search for this modulus.
KEY_MULTIPLIER = 742_938_285


def dropout_keys(masks: int, seed: int, rank: int, batch: int) -> np.ndarray:
    first = np.random.default_rng([seed, 2, rank]).integers(1, KEY_LIMIT, (masks, KEYS_PER_MASK))
    return advanced_keys(first, [batch])[0]


def advanced_keys(keys: np.ndarray, batches: Sequence[int]) -> np.ndarray:
    factors = np.array([pow(KEY_MULTIPLIER, batch, KEY_LIMIT) for batch in batches], np.int64)
    return factors[:, None, None] * keys % KEY_LIMIT


def types_of(data: Dataset, size: int, resident: bool = False) -> BatchTypes:
    columns = tuple([column.type(column.rows if data.is_whole else size) for column in data.columns])
    return BatchTypes(columns, data.weights is not None, resident)


def batch_weights(definition: StepDefinition, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A batch's `weights` and `inverse_total` for each row of `weights`. In float32, the division could overflow."""
    totals = weights.sum(axis=-1, keepdims=True)
    totals[totals == 0] = np.inf
    with np.errstate(over="ignore"):
        dtype = numpy_dtype(definition.dtype)
        shares = weights / totals if definition.objective.has_rows else weights
        return shares.astype(dtype), (1 / totals[..., 0]).astype(dtype)


class Feeds:
    """Buffers for batches of one type, in the order of `StepBatch.fed`. The `leading` axes count the batches."""

    def __init__(self, definition: StepDefinition, types: BatchTypes, leading: tuple[int, ...]) -> None:
        self._definition, self.leading = definition, leading
        shapes = list(map(sizes_of, types.columns))
        self.count, self.size = math.prod(leading), shapes[definition.counted_column][0]
        self._is_resident, dtype = types.resident, numpy_dtype(definition.dtype)
        if types.resident:
            self._columns = [self.buffer((self.size,), np.int64)]
        else:
            self._columns = [self.buffer(s, numpy_dtype(t.dtype)) for s, t in zip(shapes, types.columns, strict=True)]
        self._shapes = [(*self.leading, *shape) for shape in shapes]
        self._weights = [self.buffer((self.size,), dtype), self.buffer((), dtype)] if types.weighted else []
        self._keys = [self.buffer((definition.masks, KEYS_PER_MASK), np.int64)] if definition.masks else []
        self.buffers = [*self._columns, *self._weights, *self._keys]

    def buffer(self, shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> Buffer:
        """One with such a tensor for each batch."""
        return Buffer(np.zeros((*self.leading, *shape), dtype), self._definition.target.device)

    def load(self, data: Dataset, rows: np.ndarray, first_keys: np.ndarray | None, batches_before: int) -> None:
        if self._is_resident:
            self._columns[0].write(rows.reshape(*self.leading, self.size))
        else:
            for buffer, array, shape in zip(self._columns, data.take(rows), self._shapes, strict=True):
                buffer.write(array.reshape(shape))
        if data.weights is not None:
            weights = data.weights[rows].reshape(*self.leading, self.size)
            for buffer, array in zip(self._weights, batch_weights(self._definition, weights), strict=True):
                buffer.write(array)
        if first_keys is not None:
            keys = advanced_keys(first_keys, range(batches_before, batches_before + self.count))
            self._keys[0].write(keys.reshape(*self.leading, *first_keys.shape))
