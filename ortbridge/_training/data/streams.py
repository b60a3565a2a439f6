"""Data that comes as batches: DataLoaders, generators, lists, and Hugging Face datasets."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..._ir.types import Type
from ...errors import InputError
from .dataset import Dataset

_LABEL_KEYS = ("labels", "label")
_WEIGHT_KEY = "sample_weight"
_END = object()
_WRAPPED = ("sampler", "batch_sampler", "dataset")
_DEEPEST_WRAPPING = 4


def is_stream(X: Any, y: Any, has_targets: bool) -> bool:
    if y is not None or isinstance(X, str | bytes):
        return False
    if _is_hugging_face(X):
        return True
    if isinstance(X, Mapping) or hasattr(X, "shape") or hasattr(X, "__array__") or sparse.issparse(X):
        return False
    if not isinstance(X, list | tuple):
        return callable(X) or isinstance(X, Iterable) or (hasattr(X, "__getitem__") and isinstance(X, Sized))
    # A list may also hold the rows of an array.
    if not X or isinstance(first := X[0], Mapping):
        return bool(X) or has_targets
    if not isinstance(first, list | tuple) or not first:
        return False
    if has_targets:
        return len(first) > 1 and not np.isscalar(first[0])
    return isinstance(first[0], Mapping) or any(part is None for part in first[1:2])


def _is_hugging_face(data: Any) -> bool:
    return hasattr(type(data), "column_names") and hasattr(data, "iter") and hasattr(data, "select_columns")


class RawBatch(NamedTuple):
    X: Any
    y: Any = None
    sample_weight: Any = None


class Stream:
    """Reads `given` once for each epoch. `own_names` are the keys of a dict that hold targets, beside "labels"."""

    def __init__(
        self,
        given: Any,
        argument: str,
        inputs: Mapping[str, Type],
        own_names: Collection[str],
        batch_size: int,
        order_of: Callable[[int, int], np.ndarray],
    ) -> None:
        self.argument, self._given, self._inputs, self._own_names = argument, given, inputs, own_names
        self._batch_size, self._order_of = batch_size, order_of
        self._opened: Iterator[Any] | None = None
        self.length: int | None = None  # in batches, where the stream tells

    def require_passes(self, count: int) -> None:
        if count > 1 and _cannot_restart(self._given):
            raise InputError(
                f"{self.argument} is an iterator, which can be read only once, but the fit reads it {count} times; "
                "pass a function that returns a new one"
            )

    def first(self, epoch: int) -> RawBatch | None:
        """The next `open` goes on with this pass, since a loader may draw a new order for each."""
        items = self._items(epoch)
        head = list(islice(items, 1))
        self._opened = chain(head, items)
        return self.unpack(head[0]) if head else None

    def open(self, epoch: int) -> Iterator[Any]:
        items, self._opened = self._opened or self._items(epoch), None
        return items

    def _items(self, epoch: int) -> Iterator[Any]:
        given = self._given
        data = given() if callable(given) and not isinstance(given, Iterable) else given
        _set_epoch(data, epoch)
        if _is_hugging_face(data):
            return self._from_hugging_face(data, epoch)
        try:
            self.length = len(data)
        except TypeError:
            self.length = None
        if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
            raise InputError(f"{self.argument} must give batches, but it returned {type(data).__name__}")
        return _read_through(iter(data))

    def _from_hugging_face(self, data: Any, epoch: int) -> Iterator[Any]:
        """Such a dataset has more columns than the model reads, and its entries are usually single rows."""
        sample = next(iter(data), None)
        if sample is None:
            return iter(())
        names = [name for name in sample if name in (*self._inputs, *self._own_names, *_LABEL_KEYS, _WEIGHT_KEY)]
        if (name := next((name for name in self._inputs if name in names), None)) is None:
            raise InputError(
                f"{self.argument} has the columns {list(sample)}, but the model takes {list(self._inputs)}"
            )
        data = data.select_columns(names)
        type_ = self._inputs[name]
        holds_batches = type_.shape is not None and _rank(sample[name]) == len(type_.shape)
        if not hasattr(data, "__len__"):
            data.set_epoch(epoch)
            return iter(data if holds_batches else data.iter(self._batch_size))
        order, size = self._order_of(epoch, len(data)), 1 if holds_batches else self._batch_size
        picks = [order[start : start + size] for start in range(0, len(order), size)]
        self.length, data = len(picks), data if data.format["type"] else data.with_format("numpy", dtype=None)
        return (data[int(rows[0]) if holds_batches else rows.tolist()] for rows in picks)

    def unpack(self, item: Any) -> RawBatch:
        if isinstance(item, Mapping):
            X = dict(item)
            own = {name: X.pop(name) for name in self._own_names if name in X}
            keys = [key for key in _LABEL_KEYS if key in X and key not in self._inputs]
            y = own or (X.pop(keys[0]) if keys else None)
            if y is None and self._own_names:
                raise InputError(f"a batch that is a dict must have the entry 'labels'; this one has {list(item)}")
            return RawBatch(X, y, None if _WEIGHT_KEY in self._inputs else X.pop(_WEIGHT_KEY, None))
        if isinstance(item, list | tuple) and bool(self._own_names) < len(item) <= 3:
            return RawBatch(*item)
        if not self._own_names and hasattr(item, "shape"):
            return RawBatch(item)
        found = f"{len(item)} items" if isinstance(item, list | tuple) else type(item).__name__
        raise InputError(f"a batch must be (X, y), (X, y, sample_weight) or a dict with 'labels', not {found}")


def _cannot_restart(given: Any) -> bool:
    """Whether it is an iterator whose `__iter__` is built in, or only returns it. Another may go back to its start."""
    code = getattr(getattr(given, "__iter__", None), "__code__", None)
    return isinstance(given, Iterator) and (code is None or not code.co_names)


def _read_through(items: Iterator[Any]) -> Iterator[Any]:
    """Shields `items` from further calls of `iter`, which might restart it."""
    while (item := next(items, _END)) is not _END:
        yield item


def _set_epoch(data: Any, epoch: int) -> None:
    """Samplers and streaming datasets that shuffle by the epoch's number expect to be told it, however wrapped."""
    parts = {id(data): data}
    for _ in range(_DEEPEST_WRAPPING):
        inner = [getattr(part, name, None) for part in parts.values() for name in _WRAPPED]
        parts |= {id(part): part for part in inner}
    for part in parts.values():
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)


def _rank(entry: Any) -> int:
    return 1 + _rank(entry[0]) if isinstance(entry, list) and entry else np.ndim(entry)


class Batches:
    """One pass over a stream. It runs on the caller's thread, to which a generator's resources may be tied."""

    def __init__(self, stream: Stream, epoch: int, convert: Callable[[RawBatch], Dataset], kept: int = 1) -> None:
        self._stream, self._epoch, self._convert = stream, epoch, convert
        self._items = stream.open(epoch)
        self._ahead: list[Any] = []
        self.count = 0  # of the batches asked for
        self.latest: deque[Dataset] = deque(maxlen=kept)

    @property
    def place(self) -> str:
        return f"batch {self.count} of {self._stream.argument} in epoch {self._epoch + 1}"

    def skip(self, count: int) -> int:
        """Returns the number of rows passed over."""
        return sum(map(len, islice(self, count)))

    def read_ahead(self) -> None:
        """Any error waits until its batch is asked for, so that the step under way is not lost."""
        if not self._ahead:
            try:
                item = next(self._items, _END)
                self._ahead.append(item if item is _END else self._convert(self._stream.unpack(item)))
            except Exception as error:
                self._ahead.append(error)

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Dataset:
        self.read_ahead()
        if self._ahead[0] is _END:
            raise StopIteration
        self.count += 1
        if isinstance(batch := self._ahead.pop(), Exception):
            raise batch
        self.latest.append(batch)
        return batch
